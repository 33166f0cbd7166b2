"""What the surrogates share: the check of a temperature, and a few pieces of NumPy."""

import math
import numbers
from typing import Any

import numpy as np

from gradmend.compiler.frontend.engine import running_engine
from gradmend.compiler.frontend.library.values import detached, primitive


def check_temperature(temperature: Any, optional: bool = False) -> None:
    """A tensor passes unseen, so that a schedule can anneal it inside a graph."""
    if temperature is None and optional:
        return
    if temperature is None or (isinstance(temperature, numbers.Real) and not 0 < float(temperature) < math.inf):
        raise ValueError(f"temperature must be a positive number, not {temperature!r}")


def check_count(name: str, value: Any, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")


def floats(x: Any, like: Any = None) -> Any:
    """`x` in floats of at least single precision. A mask or integers get the dtype of `like`, or else float64."""
    x = np.asarray(x)
    if x.dtype.kind != "f":
        return x.astype(float if like is None else like.dtype)
    return x if x.dtype == np.float64 else x.astype(np.float32)


def sigmoid(x: Any) -> Any:
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def constant(x: Any) -> Any:
    return x if running_engine() is None else detached(x)


def joined(hard: Any, soft: Any) -> Any:
    """The value of `hard` with the gradient of `soft`."""
    soft = floats(soft)
    hard = floats(hard, like=soft)
    dtype = np.result_type(hard.dtype, soft.dtype)
    return hard if running_engine() is None else primitive("straight_through", hard.astype(dtype), soft.astype(dtype))
