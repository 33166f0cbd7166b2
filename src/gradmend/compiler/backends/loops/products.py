"""Finds the nests that are large matrix products, which the target has a routine for.

Until the schedule they stay plain loops, so that every analysis and the backward pass see them as such. The passes
that would only disguise them leave them alone.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from gradmend.compiler.backends.loops.builder import Builder
from gradmend.compiler.backends.loops.estimates import trips, volume
from gradmend.compiler.backends.loops.statements import (
    Block,
    For,
    Let,
    Load,
    Matrix,
    Memory,
    Product,
    Scalar,
    Statement,
    Store,
    flat_position,
)
from gradmend.compiler.backends.loops.traversal import (
    loaded_in,
    made_in,
    needs,
    values_of,
    walk,
    with_blocks,
    written_in,
)
from gradmend.compiler.ir.graph import Value
from gradmend.compiler.ir.sizes import Dim, at_most, linear_in, product, symbol

# Below these, the copies into panels are not repaid, and tiles of registers are as fast.
_FEWEST_TERMS, _SHORTEST_SIDE = 2**19, 8


def is_large(rows: float, columns: float, depth: float) -> bool:
    return rows * columns * depth >= _FEWEST_TERMS and min(rows, columns, depth) >= _SHORTEST_SIDE


def strides_of(access: Load | Store, indices: list[Value]) -> tuple[Dim, list[Dim]] | None:
    """Its place where all the indices are zero, and the step for each."""
    place, steps = flat_position(access.memory, access.at), []
    for index in indices:
        if (parts := linear_in(place, index)) is None:
            return None
        step, place = parts
        steps.append(step)
    return (place, steps) if set(indices).isdisjoint(values_of(place, *steps)) else None


class _Axis(NamedTuple):
    """Loops that go through the target and both factors as one would."""

    loops: tuple[For, ...]
    size: Dim
    steps: tuple[Dim, ...]


def _longest(axes: list[_Axis], moves: tuple[bool, ...]) -> _Axis | None:
    """Of the axes that move just those of the three arrays."""
    axes = [axis for axis in axes if tuple(step != 0 for step in axis.steps) == moves]
    for inner in axes:
        for outer in axes:
            if outer is not inner and outer.steps == tuple(step * inner.size for step in inner.steps):
                joined = _Axis(outer.loops + inner.loops, outer.size * inner.size, inner.steps)
                if at_most(0, outer.size):
                    return _longest(
                        [joined, *(each for each in axes if each is not inner and each is not outer)], moves
                    )
    return max(axes, key=lambda axis: volume((axis.size,)), default=None)


def _nest(loop: For) -> Iterator[For]:
    yield loop
    if loop.body and isinstance(loop.body[-1], For):
        yield from _nest(loop.body[-1])


class _Finder:
    def __init__(self, loops: list[For]) -> None:
        self.loops, self.indices = loops, [loop.index for loop in loops]
        self.made = {s.out: s for s in walk(loops[:1]) if isinstance(s, (Let, Load))}  # type: ignore[arg-type]

    def _load(self, scalar: Scalar) -> Load | None:
        found = self.made.get(scalar) if isinstance(scalar, Value) else None
        return found if isinstance(found, Load) else None

    def product(self, store: Store) -> Block | None:
        term = self.made.get(store.value) if isinstance(store.value, Value) else None
        if not isinstance(term, Let) or term.op not in ("multiply", "scale") or term.out.kind != "float":
            return None
        accesses: list[Load | Store] = [store, *filter(None, map(self._load, term.args))]
        if len(accesses) != 3 or not self.made.keys().isdisjoint(v for s in accesses for v in values_of(*s.at)):
            return None
        found = [each for access in accesses if (each := strides_of(access, self.indices))]
        if len(found) != 3:
            return None
        counts = [loop.count for loop in self.loops if loop.count is not None]
        axes = [_Axis((loop,), counts[n], tuple(each[1][n] for each in found)) for n, loop in enumerate(self.loops)]
        rows, columns, depth = (
            _longest(axes, moves) for moves in ((True, True, False), (True, False, True), (False, True, True))
        )
        if not (rows and columns and depth and is_large(*(volume((each.size,)) for each in (rows, columns, depth)))):
            return None
        rest = [loop for loop in self.loops if loop not in rows.loops + columns.loops + depth.loops]

        def matrix(n: int, across: _Axis, along: _Axis) -> Matrix:
            moved = (axis.steps[n] * symbol(axis.loops[0].index) for axis in axes if axis.loops[0] in rest)
            return Matrix(accesses[n].memory, sum(moved, found[n][0]), across.steps[n], along.steps[n])

        left, right = matrix(1, rows, depth), matrix(2, columns, depth)
        cotangent = int(term.op == "scale")
        if rows.steps[0] == 1:
            rows, columns, left, right, cotangent = columns, rows, right, left, 2 * cotangent
        b, target, sizes = Builder(), matrix(0, rows, columns), (rows.size, columns.size, depth.size)
        if target.along == 1 and at_most(columns.size, target.across):
            b.emit(Product(target, left, right, sizes, cotangent))
        elif len(rows.loops) == len(columns.loops) == 1:
            # The routine needs rows that are contiguous and apart.
            room, (down,), (across,) = b.alloc(Memory(store.memory.dtype, sizes[:2])), rows.loops, columns.loops
            b.emit(Product(Matrix(room, 0, columns.size, 1), left, right, sizes, cotangent, adds=False))
            with b.aside() as adding:
                b.store(store.memory, store.at, b.load(room, (symbol(down.index), symbol(across.index))), add=True)
            b.emit(replace(down, body=[replace(across, body=adding)]))
        else:
            return None
        return reduce(lambda body, loop: [replace(loop, body=body)], reversed(rest), b.block)


def as_products(loop: Statement) -> Block | None:
    """What can take the place of a nest that does nothing but add up large products."""
    loops = list(_nest(loop)) if isinstance(loop, For) else []
    if (
        len(loops) < 3
        or math.prod(map(trips, loops)) < _FEWEST_TERMS
        or any(each.running or each.count is None for each in loops)
    ):
        return None
    stores = [s for s in loops[-1].body if isinstance(s, Store) and s.add and s.at]
    others = (s for s in walk([loop]) if s not in stores and s not in loops)
    if not all(isinstance(s, (Let, Load)) for s in others) or written_in([loop]) & loaded_in([loop]):
        return None
    if not made_in([loop]).isdisjoint(values_of(*(each.count for each in loops))):
        return None
    found = list(filter(None, map(_Finder(loops).product, stores)))
    return [s for block in found for s in block] if stores and len(found) == len(stores) else None


def _cleared_by(statement: Statement) -> Memory | None:
    loops = list(_nest(statement)) if isinstance(statement, For) else []
    if not loops or any(len(loop.body) > 1 or loop.running for loop in loops):
        return None
    match loops[-1].body:
        case [Store(memory, at, 0.0, False)]:
            axes = [pair for pair in zip(at, memory.shape, strict=True) if pair != (0, 1)]
            return memory if axes == [(symbol(loop.index), loop.count) for loop in loops] else None
    return None


def _covers(made: Product) -> bool:
    (rows, columns, _), target = made.sizes, made.target
    return (target.start, target.across, rows * columns) == (0, columns, product(target.memory.shape))


def _is_whole_square(x: Matrix) -> bool:
    shape = x.memory.shape
    return len(shape) == 2 and shape[0] == shape[1] and x.start == 0 and {x.across, x.along} == {1, shape[0]}


def _with_one_gradient(found: Block) -> Block:
    """Both factors of `x @ x.T` get their gradient from one product, with `g + g.T`."""
    match found:
        case [Product(cotangent=1 | 2) as one, Product() as other] if one.cotangent == other.cotangent:
            g = one.matrices[one.cotangent]

            def with_cotangent(x: Matrix) -> Product:
                return replace(one, left=x) if one.cotangent == 1 else replace(one, right=x)

            mirrored = with_cotangent(g._replace(across=g.along, along=g.across))
            if (mirrored.matrices, one.sizes) == (other.matrices, other.sizes) and _is_whole_square(g):
                b = Builder()
                both = b.alloc(Memory(g.memory.dtype, g.memory.shape))
                b.fill(both, lambda at: b.op("add", b.load(g.memory, at), b.load(g.memory, at[::-1])))
                return [*b.block, with_cotangent(Matrix(both, 0, 1, both.shape[0]))]
    return found


def _mirrored(made: Product) -> Block:
    """`x @ x.T` is worked out above the diagonal, and copied below it."""
    b, memory = Builder(), made.target.memory
    if made.left != made.right or not _is_whole_square(made.target) or made.sizes[0] != made.sizes[1]:
        return [made]
    upper = b.alloc(Memory(memory.dtype, memory.shape))
    b.emit(replace(made, target=made.target._replace(memory=upper), is_upper=True))
    with b.loop(made.sizes[0]) as i:
        with b.loop(i) as j:
            b.store(memory, (i, j), b.load(upper, (j, i)))
        with b.loop(made.sizes[0] - i) as j:
            b.store(memory, (i, i + j), b.load(upper, (i, i + j)))
    return b.block


def with_products(block: Block) -> Block:
    """A product that fills an array of zeros also takes the place of the loops that cleared it."""
    result: Block = []
    cleared: dict[Memory, Statement] = {}
    for original in block:
        found = as_products(original)
        for statement in _with_one_gradient(found) if found else [with_blocks(original, with_products)]:
            if isinstance(statement, Product) and statement.target.memory in cleared and _covers(statement):
                result.remove(cleared[statement.target.memory])
                result += _mirrored(replace(statement, adds=False))
            else:
                result.append(statement)
            used = {each for s in walk([statement]) for each in needs(s)} if cleared else set()
            cleared = {memory: loop for memory, loop in cleared.items() if memory not in used}
            if memory := _cleared_by(statement):
                cleared[memory] = statement
    return result
