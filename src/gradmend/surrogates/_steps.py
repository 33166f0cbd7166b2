"""Step functions of single elements."""

import numbers
from typing import Any

import numpy as np

from gradmend.compiler import differentiable
from gradmend.surrogates._common import check_count, check_temperature, constant, floats, joined, sigmoid


def straight_through(hard: Any, soft: Any) -> Any:
    """The value of `hard` with the gradient of `soft`. It is exact even where `soft` is huge or infinite."""
    return _straight_through(hard, soft)


def round(x: Any, temperature: Any = None) -> Any:
    """The nearest integer, with halves to even. The slope is 1, or with a temperature that of a soft staircase."""
    check_temperature(temperature, optional=True)
    return _round(x, temperature)


def floor(x: Any, temperature: Any = None) -> Any:
    """The integer below. The slope is 1, or with a temperature that of a soft staircase."""
    check_temperature(temperature, optional=True)
    return _floor(x, temperature)


def sign(x: Any, temperature: Any = 1.0) -> Any:
    """-1, 0 or 1, with the slope of `tanh(x / temperature)`."""
    check_temperature(temperature)
    return _sign(x, temperature)


def threshold(x: Any, level: Any = 0.0, temperature: Any = 1.0) -> Any:
    """1 where `x > level` and else 0, with the slope of `sigmoid((x - level) / temperature)`. `level` can learn."""
    check_temperature(temperature)
    return _threshold(x, level, temperature)


def clip(x: Any, low: Any = None, high: Any = None, temperature: Any = None) -> Any:
    """`x` held between the bounds, which can learn. The slope is 1; with a temperature it fades outside them."""
    check_temperature(temperature, optional=True)
    _check_bounds(low, high, may_meet=True)
    return _clip(x, low, high, temperature)


def quantize(x: Any, bits: int = 8, low: Any = -1.0, high: Any = 1.0, temperature: Any = None) -> Any:
    """The nearest of `2 ** bits` evenly spaced values from `low` to `high`, which can learn.

    The slope is that of `round` between the bounds, and 0 outside them.
    """
    check_count("bits", bits)
    check_temperature(temperature, optional=True)
    _check_bounds(low, high, may_meet=False)
    return _quantize(x, 2.0**bits - 1, low, high, temperature)


def _check_bounds(low: Any, high: Any, may_meet: bool) -> None:
    if not (isinstance(low, numbers.Real) and isinstance(high, numbers.Real)):
        return
    if not (low < high or (may_meet and low == high)):
        raise ValueError(f"low must be below high, but they are {low} and {high}")


@differentiable
def _straight_through(hard: Any, soft: Any) -> Any:
    soft = floats(soft)
    hard = floats(hard, like=soft)
    if hard.ndim != soft.ndim and soft.ndim != 0:
        raise ValueError(f"straight_through needs values of one shape, not {hard.shape} and {soft.shape}")
    return joined(hard, np.broadcast_to(soft, hard.shape))


def _staircase(x: Any, temperature: Any) -> Any:
    """Smooth, and steepest at the halves. Its mean slope is 1 at every temperature."""
    if temperature is None:
        return x
    return 0.5 * np.tanh((x - np.floor(x) - 0.5) / temperature) / np.tanh(0.5 / temperature) + np.floor(x) + 0.5


@differentiable
def _round(x: Any, temperature: Any) -> Any:
    x = floats(x)
    return joined(np.rint(x), _staircase(x, temperature))


@differentiable
def _floor(x: Any, temperature: Any) -> Any:
    x = floats(x)
    return joined(np.floor(x), _staircase(x - 0.5, temperature))


@differentiable
def _sign(x: Any, temperature: Any) -> Any:
    x = floats(x)
    return joined(np.where(np.isnan(x), x, np.sign(x)), np.tanh(x / temperature))


@differentiable
def _threshold(x: Any, level: Any, temperature: Any) -> Any:
    x = floats(x)
    return joined(x > level, sigmoid((x - level) / temperature))


@differentiable
def _clip(x: Any, low: Any, high: Any, temperature: Any) -> Any:
    x = floats(x)
    hard, soft = constant(x), x
    if low is not None:
        hard = np.maximum(hard, low)
    if high is not None:
        hard = np.minimum(hard, high)
    if temperature is None:
        return joined(hard, x + hard)
    if low is not None:
        soft = soft + temperature * np.logaddexp(0.0, (low - x) / temperature)
    if high is not None:
        soft = soft - temperature * np.logaddexp(0.0, (x - high) / temperature)
    return joined(hard, soft)


@differentiable
def _quantize(x: Any, steps: float, low: Any, high: Any, temperature: Any) -> Any:
    position = (np.minimum(np.maximum(floats(x), low), high) - low) / (high - low) * steps
    share = joined(np.rint(position), _staircase(position, temperature)) / steps
    return low * (1 - share) + high * share
