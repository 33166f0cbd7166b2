"""Runs a call again in double precision where single precision's range was not enough.

NumPy code makes float64 arrays whatever it is given, so its author never saw a product of probabilities underflow.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from gradmend.compiler.backend import Pullback
from gradmend.compiler.backends.cpu.kernel import Kernel, KernelPullback
from gradmend.compiler.errors import Unsupported

# A function that means its infinities is left alone after this many second runs in a row have changed nothing.
_PATIENCE = 3


def _are_finite(arrays: Sequence[np.ndarray | None]) -> bool:
    for array in arrays:
        if array is not None and array.size and not -math.inf < array.min() <= array.max() < math.inf:
            return False
    return True


def _narrowed(arrays: Sequence[np.ndarray | None]) -> list[Any]:
    with np.errstate(over="ignore"):
        return [each.astype(np.float32) if each is not None and each.dtype.kind == "f" else each for each in arrays]


def _finite_count(arrays: Sequence[np.ndarray | None]) -> int:
    return sum(int(np.isfinite(array).sum()) for array in arrays if array is not None)


class _Watch:
    """Over one of the two passes."""

    def __init__(self) -> None:
        self.futile = 0

    def doubts(self, results: Sequence[np.ndarray | None]) -> bool:
        if _are_finite(results):
            self.futile = 0
            return False
        return self.futile < _PATIENCE

    def prefers(self, second: Sequence[np.ndarray | None], first: Sequence[np.ndarray | None]) -> bool:
        is_better = _finite_count(second) > _finite_count(first)
        self.futile = 0 if is_better else self.futile + 1
        return is_better


class SingleFirst:
    """A `HostFunction` with results in single precision. Once it has needed double, it stays there."""

    def __init__(self, single: Kernel, compile_double: Callable[[], Kernel]) -> None:
        self.single, self._compile_double = single, compile_double
        self._values, self._gradients = _Watch(), _Watch()
        self._has_needed_double = False

    @cached_property
    def _double(self) -> Kernel:
        return self._compile_double()

    def _in_double(self, inputs: Sequence[Any]) -> tuple[list[np.ndarray], Pullback]:
        outputs, pullback = self._double(inputs)
        return _narrowed(outputs), lambda cotangents: _narrowed(pullback(cotangents))

    def __call__(self, inputs: Sequence[Any]) -> tuple[list[np.ndarray], Pullback]:
        if self._has_needed_double:
            return self._in_double(inputs)
        try:
            outputs, pullback = self.single(inputs)
        except (ArithmeticError, IndexError, ValueError, Unsupported):
            # Such as the logarithm of what has underflowed. A true error comes again.
            return self._in_double(inputs)
        if self._values.doubts(outputs) and self._values.prefers((second := self._in_double(inputs))[0], outputs):
            self._has_needed_double = True
            return second
        return outputs, partial(self._pulled_back, pullback)

    def _pulled_back(self, pullback: KernelPullback, cotangents: Sequence[np.ndarray]) -> Sequence[np.ndarray | None]:
        gradients = pullback(cotangents)
        # A loss scale that has overflowed on purpose is not this function's trouble.
        if self._gradients.doubts(gradients) and _are_finite(cotangents):
            second = self._in_double(pullback.inputs)[1](cotangents)
            if self._gradients.prefers(second, gradients):
                self._has_needed_double = True
                return second
        return gradients
