"""Functions whose gradient is NaN or infinite at one point, with 0 there instead. A NaN input still gives NaN."""

from typing import Any

import numpy as np

from gradmend.compiler import differentiable
from gradmend.surrogates._common import constant, floats


@differentiable
def safe_sqrt(x: Any) -> Any:
    """The square root. At zero and below, the value and the gradient are 0."""
    return _root(floats(x))


@differentiable
def safe_norm(x: Any, axis: int | tuple[int, ...] | None = None, keepdims: bool = False) -> Any:
    """The Euclidean norm, whose gradient is 0 at the zero vector."""
    x = floats(x)
    # Squares of very small or very large elements would leave the dtype's range.
    largest = constant(np.max(np.abs(x), axis=axis, keepdims=True, initial=0.0))
    scale = np.where((largest > 0) & np.isfinite(largest), largest, 1.0)
    norm = scale * _root(np.sum(np.square(x / scale), axis=axis, keepdims=True))
    return norm if keepdims else np.sum(norm, axis=axis)


@differentiable
def safe_divide(numerator: Any, denominator: Any) -> Any:
    """The quotient. Where the denominator is zero, the value and the gradient are 0."""
    denominator = floats(denominator)
    undefined = denominator == 0
    return np.where(undefined, 0.0, floats(numerator) / np.where(undefined, 1.0, denominator))


def _root(x: Any) -> Any:
    return np.where(x <= 0, 0.0, np.sqrt(np.where(x <= 0, 1.0, x)))
