"""The implicit function theorem: the derivative of whatever makes a residual zero, however that was found."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradmend.compiler import trees
from gradmend.compiler.errors import NotDifferentiableError
from gradmend.compiler.frontend.callback import Callback
from gradmend.compiler.frontend.engine import engine
from gradmend.compiler.frontend.library.creation import iota
from gradmend.compiler.frontend.library.transcendental import sin
from gradmend.compiler.frontend.library.values import (
    Traced,
    called,
    detached,
    doubles,
    is_plain,
    primitive,
    real_only,
    select,
)
from gradmend.compiler.frontend.models import Model
from gradmend.compiler.ir.ops.calls import Pure, Routine
from gradmend.compiler.ir.sizes import Shape
from gradmend.compiler.ir.types import FLOAT64

# Each Newton step from the solution makes one more order of derivative exact.
_NEWTON_STEPS = 3


def callback(function: Callable[..., Any], *examples: Any) -> Callback:
    """`function` is the library's own, and is given arrays like `examples`. Its result is made an array of doubles."""

    def numeric(*args: Traced) -> Traced:
        return doubles(real_only(function(*args), "a solver's callback")._in_dialect(None))

    return engine().callback(numeric, [doubles(real_only(each, "solving for a function")) for each in examples])


def with_gradient_of(value: Any, differentiated: Any) -> Traced:
    return primitive("straight_through", value, differentiated)


def arbitrary_change(x: Traced, phase: float = 0.0) -> Traced:
    """A direction without a pattern, in proportion to `x`. It moves the zeros too."""
    x = detached(x)
    largest = abs(x).max(initial=0.0) if x.shape else abs(x)
    weights = 1 + sin(2.4 * (iota(x.size) + phase)).reshape(x.shape) / 2
    return weights * select(x != 0, x, select(largest > 0, largest, 1.0))


class _Solver(Pure):
    """Its function is a closure, so no other routine is like it."""

    __repr__ = Routine.__repr__


def on_host(name: str, run: Callable[[Any], Any], given: Any, *types: tuple[Shape, np.dtype[Any]]) -> list[Traced]:
    """What `run(given)` gives when the op runs, with real arrays and functions in `given`. It has no gradient."""
    operands: list[Traced] = []

    def parted(leaf: Any) -> Callable[[Sequence[np.ndarray]], Any]:
        start = len(operands)
        if isinstance(leaf, Callback):
            operands.extend(leaf.operands)
            host, stop = leaf.on_host(), len(operands)
            return lambda values: host(values[start:stop])
        if isinstance(leaf, Model):
            leaf = leaf._real()
        if is_plain(leaf):
            kept = leaf.copy() if isinstance(leaf, np.ndarray) else leaf
            return lambda _: kept
        operands.append(detached(real_only(leaf, name)))
        return lambda values: values[start].copy()[()]

    template = trees.mapped(parted, given)

    def function(*values: np.ndarray) -> tuple[np.ndarray, ...]:
        results = run(trees.mapped(lambda fill: fill(values), template))
        return tuple(np.asarray(each, dtype) for each, dtype in zip(results, dtypes, strict=True))

    dtypes = [dtype for _, dtype in types]
    return called(_Solver(name, function), operands, *types)


def _inverse(matrix: np.ndarray) -> np.ndarray:
    try:
        return np.linalg.inv(matrix)
    except np.linalg.LinAlgError:
        return np.full(matrix.shape, np.nan)


def inverse(matrix: Traced) -> Traced:
    """Without a gradient. It is not finite where there is none."""
    if matrix.shape == (1, 1):
        return 1 / detached(matrix)
    return called(Pure("inverse", _inverse), [doubles(matrix)], (matrix.shape, FLOAT64))[0]


def at_root(residual: Callback, solution: Traced, slopes: Traced | None = None) -> tuple[Traced, Traced]:
    """`solution` with the derivatives of the root of `residual`, and how far Newton's method would still move it.

    `slopes` is the diagonal of the Jacobian, for equations that are independent of each other.
    """
    x = solution = detached(solution)
    if slopes is None:
        matrix = inverse(residual.jacobian(solution).reshape(solution.size, solution.size))
    for _ in range(_NEWTON_STEPS):
        error = residual(x).reshape(solution.shape)
        step = error / slopes if slopes is not None else (matrix @ error.reshape(-1)).reshape(solution.shape)
        x = with_gradient_of(solution, x - step)
    # Zero, like its derivatives up to the last exact order. The next is infinite, so it cannot pass for right.
    alarm = primitive("power", x - solution, _NEWTON_STEPS + 0.25)
    return with_gradient_of(solution, x + alarm), detached(step)


def without_gradient(value: Traced, problem: str, through: Sequence[Traced] = ()) -> Traced:
    """`value`, which depends on the loop's inputs and on `through` in no known way. Its gradient is an error."""
    sources = engine().steering_inputs(through)
    if not sources or value.kind != "float":
        return value
    results = called(_Refusal(problem), [value, *sources], (value.shape, value.dtype))
    results[0].weak = value.weak
    return results[0]._in_dialect(value.dialect)


class _Refusal(Routine):
    is_differentiable = True

    def __init__(self, problem: str) -> None:
        super().__init__("a bracketing search")
        self.problem = problem

    def __call__(self, operands: Sequence[np.ndarray]) -> Any:
        def pullback(cotangents: Sequence[np.ndarray]) -> list[None]:
            if cotangents[0].any():
                raise NotDifferentiableError(self.problem)
            return [None] * len(operands)

        return [operands[0].copy()], pullback

    def tangents(self, *_: Any) -> Any:
        raise NotDifferentiableError(self.problem)
