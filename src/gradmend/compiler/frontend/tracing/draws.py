"""Random numbers. Each draw is a call that is made when the op runs, in the order that Python would make it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradmend.compiler.errors import NeedsValue, Unsupported
from gradmend.compiler.frontend.library.values import called, weakly
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.facts import CannotRoll
from gradmend.compiler.frontend.tracing.objects import adopted, real
from gradmend.compiler.frontend.tracing.operands import parted
from gradmend.compiler.frontend.tracing.regions import Construct
from gradmend.compiler.frontend.tracing.values import settled
from gradmend.compiler.ir import sizes
from gradmend.compiler.ir.graph import Graph, Op, ops_in
from gradmend.compiler.ir.ops.calls import Arrays, Pullback, Routine, no_gradient, routine_of
from gradmend.compiler.ir.sizes import Dim, Shape
from gradmend.compiler.journal import journal, restorer

_MOST_DRAWS = 1_000_000
_ONE_BY_ONE = "draws one by one"
# They stand for sizes in a trial draw, and show where each ends up in the result's shape.
_TRIAL_SIZES = (53, 59, 61, 67)
# NumPy's own give the same numbers for one `size=n` as for n calls.
_BATCHED = {"random", "random_sample", "normal", "standard_normal", "uniform", "exponential", "standard_exponential"}
_PICKING = {"choice", "permutation", "permuted", "shuffle", "sample", "choices"}


class Draw(Routine):
    """The first `depth` operands count the iterations to draw for at once."""

    is_ordered = True

    def __init__(self, generator: Any, function: Any, arguments: Callable[[Arrays], Any], depth: int) -> None:
        super().__init__(function.__name__)
        self.generator, self.function, self.arguments, self.depth = generator, function, arguments, depth
        self.is_batched = self.name in _BATCHED and type(generator).__module__.startswith("numpy")

    def __call__(self, operands: Arrays) -> tuple[Arrays, Pullback]:
        journal().before_changing(self.generator, restorer)
        journal().before_drawing(self.generator, self.name == "seed")
        args, kwargs = self.arguments(operands[self.depth :])
        if not self.depth:
            result = self.function(*args, **kwargs)
            return [] if result is None else [np.asarray(result)], no_gradient
        counts = tuple(map(int, operands[: self.depth]))
        if self.is_batched and not kwargs and all(type(each) in (int, float) for each in args) and len(args) in (0, 2):
            return [self.function(*args, size=counts)], no_gradient
        draws = np.array([self.function(*args, **kwargs) for _ in range(math.prod(counts))])
        return [draws.reshape(*counts, *draws.shape[1:])], no_gradient


def first_draw(graph: Graph) -> Op | None:
    return next((op for op in ops_in(graph.body) if isinstance(routine_of(op), Draw)), None)


def drawn(generator: Any, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    b = builder()
    if id(generator) in b.allocated:
        return _seeded(generator, lambda: function(*real(args), **real(kwargs)))
    around = [region.construct for region in b.regions[1:]]
    operands, arguments = parted((args, kwargs))
    trial, shape = _tried(generator, function, operands, arguments)
    dims = [b.size_of(each) if _is_size(each) else None for each in operands]
    is_ahead = trial is not None and None not in dims and _can_draw_ahead(generator, around, dims)
    if around and not is_ahead:
        _draw_one_by_one(generator, around[0])
    if trial is None:
        called(Draw(generator, function, arguments, 0), operands)
        return None
    if not is_ahead:
        (result,) = called(Draw(generator, function, arguments, 0), operands, (shape, np.asarray(trial).dtype))
        return settled(weakly(result, type(trial) in (int, float)))
    counts: list[Any] = [loop.count for loop in around]
    with b.back_in(b.regions[0]):
        given = [b.lift(each) for each in (*counts, *dims)]
        (table,) = called(
            Draw(generator, function, arguments, len(around)), given, ((*counts, *shape), np.asarray(trial).dtype)
        )
    return _row(table, around, trial)


def _is_size(operand: Any) -> bool:
    return bool(operand.kind == "int" and not operand.shape)


def _tried(generator: Any, function: Any, operands: list[Any], arguments: Callable[[Arrays], Any]) -> tuple[Any, Shape]:
    """A draw on made-up operands that leaves no mark, and the shape of a real one."""
    b, dims, values = builder(), dict[int, Dim](), []
    for operand in operands:
        if _is_size(operand) and len(dims) < len(_TRIAL_SIZES):
            values.append(np.asarray(_TRIAL_SIZES[len(dims)]))
            dims[_TRIAL_SIZES[len(dims)]] = b.size_of(operand)
        else:
            shape = tuple(map(operator.index, operand.shape))
            values.append(np.full(shape, 1 / max((*shape[-1:], 1)) if operand.kind == "float" else 1))
    restore = restorer(generator)
    try:
        args, kwargs = arguments(values)
        trial = function(*args, **kwargs)
    except (ValueError, TypeError, IndexError) as error:
        raise NeedsValue(f"`{function.__name__}` needs real values ({error})") from None
    finally:
        restore()
    if trial is None and function.__name__ == "seed":
        return None, ()
    is_number = isinstance(trial, (int, float, np.generic, np.ndarray)) and np.asarray(trial).dtype.kind in "biuf"
    has_slope = any(each.kind == "float" for each in operands) and is_number and np.asarray(trial).dtype.kind == "f"
    picks_traced = function.__name__ in _PICKING and any(each.shape for each in operands) and not kwargs
    if not is_number or has_slope or picks_traced:
        raise Unsupported(f"this use of `{function.__name__}` is not compiled")
    return trial, tuple(dims.get(size, size) for size in np.shape(trial))


def _can_draw_ahead(generator: Any, around: list[Construct], dims: Sequence[Any]) -> bool:
    """Whether every iteration's draw can be made before the loops, which then stay free to run in any order."""
    b = builder()
    if not around or b.facts.get(_ONE_BY_ONE, around[0].key) or id(generator) in around[0].generators:
        return False
    if not all(loop.is_loop and loop.count is not None and not loop.can_stop for loop in around):
        return False
    needed = [value for dim in (*dims, *(loop.count or 0 for loop in around)) for value in sizes.values_in(dim)]
    if not all(value in b.inputs.sizes for value in needed):
        return False
    around[0].generators.add(id(generator))
    return True


def _draw_one_by_one(generator: Any, outermost: Construct) -> None:
    facts = builder().facts
    if id(generator) in outermost.generators:
        raise facts.restart_with(_ONE_BY_ONE, outermost.key)
    facts.known[_ONE_BY_ONE, outermost.key] = True


def _row(table: Any, around: list[Construct], like: Any) -> Any:
    for loop in around:
        assert loop.index is not None
        table = table.leading(sizes.symbol(loop.index))
    return settled(weakly(table._copied(), type(like) in (int, float)))


def _seeded(generator: Any, draw: Callable[[], Any]) -> Any:
    """A generator that the function seeds gives the same at each call, so its draws are constants."""
    b = builder()
    b.note_effect()
    around = [region.construct for region in b.regions_inside(b.allocated[id(generator)][1])]
    if not around:
        return adopted(draw())
    counts = [None if each.count is None or each.can_stop else sizes.pinned(each.count) or None for each in around]
    if None in counts or math.prod(filter(None, counts)) > _MOST_DRAWS:
        raise CannotRoll("how many random numbers are drawn depends on the data")
    if id(generator) in around[0].generators:
        raise CannotRoll("random numbers are drawn at two places in one loop")
    around[0].generators.add(id(generator))
    draws = [draw() for _ in range(math.prod(filter(None, counts)))]
    if not isinstance(draws[0], (int, float, np.generic, np.ndarray)):
        raise CannotRoll("Python objects are drawn inside a loop")
    return _row(b.lift(np.reshape(draws, (*filter(None, counts), *np.shape(draws[0])))), around, draws[0])
