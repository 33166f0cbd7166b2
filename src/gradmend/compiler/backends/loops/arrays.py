"""Array primitives as loops. An array is a function of the position until something needs it in memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from gradmend.compiler.backends.cpu.failures import EMPTY_REDUCTION
from gradmend.compiler.backends.loops.builder import Builder
from gradmend.compiler.backends.loops.estimates import guess, volume
from gradmend.compiler.backends.loops.products import is_large, strides_of
from gradmend.compiler.backends.loops.statements import If, Load, Memory, Position, Scalar, literal, loop_index, typed
from gradmend.compiler.backends.loops.traversal import values_of, walk
from gradmend.compiler.ir.graph import Index, Span
from gradmend.compiler.ir.sizes import Dim, Shape, floor_divide, product, remainder, symbol
from gradmend.compiler.ir.types import BOOL, INT, DType

# A sum of this many terms adds whole rows of this length to its totals. Shorter ones keep their totals in registers.
_LEAST_STREAMED, _SHORTEST_ROW = 2**14, 64


@dataclass(frozen=True)
class Lazy:
    shape: Shape
    dtype: DType
    # Emits the code for one element.
    at: Callable[[Position], Any]
    # The buffers that it reads, which must not change while it is in use.
    reads: frozenset[Memory] = frozenset()
    # Operations for each element. A view has none.
    cost: int = 0
    # The array that this is a reshape of.
    source: Lazy | None = None
    # Not zero if its elements are a polynomial of their position. Used as indices, they stay open to analysis.
    formula_length: int = 0

    def spread(self, at: Position) -> Any:
        """The element at a position of a shape that this array broadcasts to."""
        own = at[len(at) - len(self.shape) :]
        return self.at(tuple(0 if size == 1 else place for size, place in zip(self.shape, own, strict=True)))

    def view(self, shape: Shape, at: Callable[[Position], Any]) -> Lazy:
        return replace(self, shape=shape, at=at, source=None)


def uniform(scalar: Scalar, dtype: DType, shape: Shape = ()) -> Lazy:
    return Lazy(shape, dtype, lambda _: scalar)


def held_in(b: Builder, memory: Memory) -> Lazy:
    return Lazy(memory.shape, memory.dtype, lambda at: b.load(memory, at))


def copied(b: Builder, x: Lazy) -> Memory:
    memory = b.alloc(Memory(x.dtype, x.shape))
    b.fill(memory, x.at)
    return memory


def settled(b: Builder, x: Lazy) -> Lazy:
    """The present values, worked out once."""
    if all(size == 1 for size in x.shape):
        return uniform(x.at((0,) * len(x.shape)), x.dtype, x.shape)
    if x.source and len(x.source.shape) > len(x.shape):
        return replace(_reshape(b, held_in(b, copied(b, x.source)), x.shape), source=None)
    return held_in(b, copied(b, x))


def reused(b: Builder, x: Lazy, shape: Shape) -> Lazy:
    """`x`, ready to be read once for each element of `shape`."""
    return settled(b, x) if x.cost and product(x.shape) != product(shape) else x


def combined(shape: Shape, dtype: DType, at: Callable[[Position], Any], parts: Sequence[Lazy], cost: int) -> Lazy:
    reads = frozenset().union(*(part.reads for part in parts))
    return Lazy(shape, dtype, at, reads, cost + sum(part.cost for part in parts))


def located(index: Index, at: Position) -> Position:
    """Where a position within a region lies in the whole array."""
    places = iter(at)
    return tuple(entry.start + entry.step * next(places) if isinstance(entry, Span) else entry for entry in index)


def _merged(outer: Position, inner: Position, axes: Sequence[int]) -> Position:
    kept, reduced = iter(outer), dict(zip(axes, inner, strict=True))
    return tuple(reduced[axis] if axis in reduced else next(kept) for axis in range(len(outer) + len(inner)))


def _without(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def _each(b: Builder, shape: Shape, dtype: DType, element: Callable[[Position], Any]) -> Lazy:
    return settled(b, Lazy(shape, dtype, element))


def _broadcast(b: Builder, x: Lazy, shape: Shape) -> Lazy:
    x = reused(b, x, shape)
    return x.view(shape, x.spread)


def _transpose(b: Builder, x: Lazy, axes: tuple[int, ...]) -> Lazy:
    shape = tuple(x.shape[axis] for axis in axes)
    return x.view(shape, lambda at: x.at(tuple(at[axes.index(axis)] for axis in range(len(axes)))))


def _groups(new: Shape, old: Shape) -> list[tuple[range, range]]:
    """Runs of axes that hold the same elements in both shapes."""
    groups, start = [], (0, 0)
    for i in range(1, len(new)):
        for j in range(start[1] + 1, len(old)):
            if product(new[start[0] : i]) == product(old[start[1] : j]):
                groups.append((range(start[0], i), range(start[1], j)))
                start = (i, j)
                break
    return [*groups, (range(start[0], len(new)), range(start[1], len(old)))]


def _reshape(b: Builder, x: Lazy, shape: Shape) -> Lazy:
    x = x.source or x
    if 0 in shape or 0 in x.shape:
        return uniform(literal(0, x.dtype), x.dtype, shape)
    groups = _groups(shape, x.shape)

    def element(at: Position) -> Any:
        places: list[Dim] = []
        for new, old in groups:
            flat: Dim = 0
            for axis in new:
                flat = flat * shape[axis] + at[axis]
            for axis in old:
                stride = product(x.shape[axis + 1 : old.stop])
                places.append(0 if x.shape[axis] == 1 else floor_divide(flat, stride))
                flat = remainder(flat, stride)
        return x.at(tuple(places))

    return replace(x.view(shape, element), source=x)


def _concatenate(b: Builder, *parts: Lazy, axis: int) -> Lazy:
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    memory = b.alloc(Memory(parts[0].dtype, tuple(shape)))
    offset: Dim = 0
    for part in parts:
        with b.loops(part.shape) as at:
            b.store(memory, (*at[:axis], at[axis] + offset, *at[axis + 1 :]), part.at(at))
        offset += part.shape[axis]
    return held_in(b, memory)


def lazily_concatenated(b: Builder, *parts: Lazy, axis: int) -> Lazy:
    """For an array of which only a few slices are read, such as the last row of one that keeps growing."""
    shape = (*parts[0].shape[:axis], sum(part.shape[axis] for part in parts), *parts[0].shape[axis + 1 :])

    def element(at: Position, rest: Sequence[Lazy] = parts) -> Any:
        first, *others = rest
        if not others:
            return first.at(at)
        found = b.cell(literal(0, first.dtype))
        with b.aside() as then:
            b.store(found, (), first.at(at))
        with b.aside() as otherwise:
            b.store(found, (), element((*at[:axis], at[axis] - first.shape[axis], *at[axis + 1 :]), others))
        b.emit(If(b.op("less", at[axis], first.shape[axis]), then, otherwise))
        return b.load(found)

    return combined(shape, parts[0].dtype, element, parts, 0)


def _first_extreme(b: Builder, shape: Shape, dtype: DType, element: Callable[[Position], Any], how: str) -> Position:
    """Found apart from the value, so that the gradient has one element to visit. NaN wins, as in NumPy."""
    b.check(b.op("less", 0, product(shape)), EMPTY_REDUCTION)
    worst = {BOOL: 1, INT: 2**63 - 1}.get(dtype, math.inf)
    best = b.cell(typed(worst if how == "min" else -worst - (dtype == INT), dtype))
    winners = [b.cell(0, narrow=isinstance(size, int) and size < 2**31) for size in shape]
    with b.loops(shape) as at:
        candidate, so_far = b.op("to_int", element(at)) if dtype == BOOL else element(at), b.load(best)
        loses = b.op("less_equal", *((candidate, so_far) if how == "max" else (so_far, candidate)))
        with b.when(b.op("logical_and", b.op("logical_not", loses), b.op("equal", so_far, so_far))):
            b.store(best, (), candidate)
            for winner, place in zip(winners, at, strict=True):
                b.store(winner, (), place)
    return tuple(map(b.load, winners))


_STEPS = {
    "sum": "add",
    "prod": "multiply",
    "any": "logical_or",
    "all": "logical_and",
    "max": "maximum",
    "min": "minimum",
}


def _folded(b: Builder, shape: Shape, dtype: DType, element: Callable[[Position], Any], how: str) -> Any:
    if how in ("max", "min"):
        return element(_first_extreme(b, shape, dtype, element, how))
    if dtype == BOOL:
        # A count, unlike a chain of `and` or `or`, can be taken in any order.
        wants_all = how in ("prod", "all")
        odd = (lambda at: b.op("logical_not", element(at))) if wants_all else element
        count = _folded(b, shape, INT, lambda at: b.op("to_int", odd(at)), "sum")
        return b.op("equal" if wants_all else "not_equal", count, 0)
    total = b.cell(literal(how == "prod", dtype))
    with b.loops(shape) as at:
        if how == "sum":
            b.store(total, (), element(at), add=True)
        else:
            b.store(total, (), b.op(_STEPS[how], b.load(total), element(at)))
    return b.load(total)


def _row_order(b: Builder, shape: Shape, kept: int, term: Callable[[Position], Any]) -> list[int] | None:
    """The order in memory of the axes of a large array that a sum reads once, if it would walk down its columns."""
    axes = {loop_index(size): axis for axis, size in enumerate(shape) if size != 1}
    indices = {axis: symbol(index) for index, axis in axes.items()}
    with b.aside() as block:
        term(tuple(indices.get(axis, 0) for axis in range(len(shape))))
    loads = (s for s in walk(block) if isinstance(s, Load))
    orders = ([axes[value] for place in load.at for value in values_of(place) if value in axes] for load in loads)
    whole = [order for order in orders if sorted(order) == sorted(indices)]
    if not whole or not all(order[-1] < kept and guess(shape[order[-1]]) >= _SHORTEST_ROW for order in whole):
        return None
    return whole[0] if max(whole[0]) >= kept else None


def _summed(b: Builder, outer: Shape, inner: Shape, dtype: DType, term: Callable[[Position, Position], Any]) -> Lazy:
    """For each position of `outer`, the sum over `inner`."""
    shape, kept = outer + inner, len(outer)
    is_large = dtype != BOOL and outer and volume(shape) >= _LEAST_STREAMED
    order = _row_order(b, shape, kept, lambda at: term(at[:kept], at[kept:])) if is_large else None
    if order is None:
        return _each(b, outer, dtype, lambda at: _folded(b, inner, dtype, partial(term, at), "sum"))
    totals = b.alloc(Memory(dtype, outer))
    b.clear(totals)
    with b.loops(tuple(shape[axis] for axis in order)) as places:
        at = tuple(places[order.index(axis)] if axis in order else 0 for axis in range(len(shape)))
        b.store(totals, at[:kept], term(at[:kept], at[kept:]), add=True)
    return held_in(b, totals)


def _reduce(b: Builder, x: Lazy, how: str, axes: tuple[int, ...]) -> Lazy:
    if x.source and len(axes) == len(x.shape):
        axes, x = tuple(range(len(x.source.shape))), x.source
    axes = tuple(sorted(axes))
    inner = tuple(x.shape[axis] for axis in axes)
    if how == "sum":
        return _summed(b, _without(x.shape, axes), inner, x.dtype, lambda at, within: x.at(_merged(at, within, axes)))

    def element(outer: Position) -> Any:
        return _folded(b, inner, x.dtype, lambda at: x.at(_merged(outer, at, axes)), how)

    return _each(b, _without(x.shape, axes), x.dtype, element)


def _argreduce(b: Builder, x: Lazy, how: str, axis: int) -> Lazy:
    def element(outer: Position) -> Any:
        return _first_extreme(b, (x.shape[axis],), x.dtype, lambda at: x.at(_merged(outer, at, (axis,))), how)[0]

    return _each(b, _without(x.shape, (axis,)), INT, element)


def _scan(b: Builder, x: Lazy, how: str, axis: int) -> Lazy:
    memory = b.alloc(Memory(x.dtype, x.shape))
    with b.loops(_without(x.shape, (axis,))) as outer:
        running = b.cell(literal(how == "prod", x.dtype))
        with b.loop(x.shape[axis]) as step:
            at = _merged(outer, (step,), (axis,))
            element = x.at(at)
            value = b.op(_STEPS[how], b.load(running), element)
            if how in ("max", "min"):
                value = b.op("where", b.op("equal", step, 0), element, value)
            b.store(running, (), value)
            b.store(memory, at, value)
    return held_in(b, memory)


def _is_strided(b: Builder, x: Lazy) -> bool:
    """Whether it is an array in memory, with a fixed step for each axis."""
    indices = list(map(loop_index, x.shape))
    with b.aside() as block:
        x.at(tuple(0 if size == 1 else symbol(index) for size, index in zip(x.shape, indices, strict=True)))
    found = strides_of(block[0], indices) if len(block) == 1 and isinstance(block[0], Load) else None
    return found is not None and all(step != 0 or size == 1 for step, size in zip(found[1], x.shape, strict=True))


def _contract(b: Builder, left: Lazy, right: Lazy, spec: str) -> Lazy:
    *words, wanted = spec.replace("->", ",").split(",")
    sizes = dict(zip("".join(words), left.shape + right.shape, strict=True))
    summed = [letter for letter in sizes if letter not in wanted]
    outer, inner = (tuple(sizes[letter] for letter in word) for word in (wanted, summed))
    columns, rows = (volume(tuple(sizes[c] for c in wanted if c not in word)) for word in words)
    is_routine = left.dtype.kind == "f" and is_large(rows, columns, volume(inner))

    def ready(x: Lazy) -> Lazy:
        return settled(b, x) if is_routine and not _is_strided(b, x) else reused(b, x, tuple(sizes.values()))

    operands = [first := ready(left), first if right is left else ready(right)]

    def term(at: Position, within: Position) -> Any:
        places = dict(zip([*wanted, *summed], at + within, strict=True))
        factors = (x.at(tuple(places[c] for c in word)) for x, word in zip(operands, words, strict=True))
        return b.op("multiply", *factors)

    if not is_routine:
        return _summed(b, outer, inner, left.dtype, term)
    # In the form that `products.py` finds again.
    totals = b.alloc(Memory(left.dtype, outer))
    b.clear(totals)
    with b.loops(outer) as at, b.loops(inner) as within:
        b.store(totals, at, term(at, within), add=True)
    return held_in(b, totals)


ARRAY_RULES: dict[str, Callable[..., Lazy]] = {
    "size": lambda b, dim: uniform(dim, INT),
    "iota": lambda b, size: Lazy((size,), INT, lambda at: at[0], formula_length=1),
    "broadcast": _broadcast,
    "reshape": _reshape,
    "transpose": _transpose,
    "concatenate": _concatenate,
    "reduce": _reduce,
    "argreduce": _argreduce,
    "scan": _scan,
    "contract": _contract,
}
