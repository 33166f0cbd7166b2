"""Finds out, on a few small matrices, whether a product is a step function."""

import inspect
import pickle
import random
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from gradmend.compiler.backends import python as recorded
from gradmend.compiler.errors import NotDifferentiableError

_SCALES = (1.0, 0.02, 50.0)
_REMEDY = 'Pass backward="exact" for the gradient of a true product, or a rule of your own.'


def require_useful_derivative(matmul: Callable[..., Any], description: str) -> None:
    """Raises if the value changes with an operand and yet the gradient is zero wherever it is tried."""
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            stepped = _stepped_operands(matmul)
    except NotDifferentiableError as error:
        raise ValueError(f"{description} has no useful derivative. {_REMEDY} The cause: {error}") from error
    except Exception:  # It may need the layer's real shapes. The first real call reports any fault.
        return
    if stepped:
        raise ValueError(
            f"{description} has no useful derivative: it is a step function of the {' and the '.join(stepped)}, "
            f"so that gradient would be zero. {_REMEDY}"
        )


def is_repeatable(multiply: Callable[..., Any]) -> bool:
    """Whether a function of two scalars gives the same results twice, and leaves every generator in sight as it was."""
    named: list[Any] = list(getattr(multiply, "__dict__", {}).values())
    with suppress(TypeError):  # No Python function.
        scopes = inspect.getclosurevars(inspect.unwrap(multiply))
        named += [*scopes.nonlocals.values(), *scopes.globals.values()]
    generators = [
        each for each in named if isinstance(each, (np.random.Generator, np.random.RandomState, random.Random))
    ]

    def states() -> bytes:
        return pickle.dumps((np.random.get_state(), random.getstate(), generators))

    pairs = np.random.default_rng(0).normal(size=(16, 2))
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            before = states()
            first, second = ([multiply(*pair) for pair in pairs] for _ in range(2))
            return states() == before and np.array_equal(first, second, equal_nan=True)
    except Exception:  # The first real call reports any fault.
        return False


def _stepped_operands(matmul: Callable[..., Any]) -> list[str]:
    rng = np.random.default_rng(0)
    sloped, changes = [False, False], [False, False]
    for scale in _SCALES:
        operands = [scale * rng.normal(size=shape) for shape in ((3, 8), (8, 2))]
        run = recorded.host_function(matmul, operands, {}, operands)
        (value,), pullback = run(operands)
        for side, gradient in enumerate(pullback([rng.uniform(1, 2, value.shape)])):
            sloped[side] |= gradient is not None and _is_slope(gradient, operands[side])
        if all(sloped):
            break
        for side in (0, 1):
            moved = [-0.5 * operand if position == side else operand for position, operand in enumerate(operands)]
            changes[side] |= not np.array_equal(run(moved)[0][0], value, equal_nan=True)
    return [name for side, name in enumerate(("input", "weight")) if changes[side] and not sloped[side]]


def _is_slope(gradient: np.ndarray, operand: np.ndarray) -> bool:
    """A quantiser that scales by the range has a gradient at its extreme elements, and nothing learns from that."""
    inner = (operand != operand.max()) & (operand != operand.min())
    return bool(np.nan_to_num(gradient[inner]).any())
