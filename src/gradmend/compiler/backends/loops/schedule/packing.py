"""Transposed copies, so that a vector loop finds its elements side by side in an array that it reuses."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple, TypeVar

from gradmend.compiler.backends.loops.builder import Builder
from gradmend.compiler.backends.loops.estimates import trips, volume
from gradmend.compiler.backends.loops.overlap import shared_sums
from gradmend.compiler.backends.loops.schedule.lanes import Lanes
from gradmend.compiler.backends.loops.statements import Block, For, Load, Memory, Product, Statement, Store, literal
from gradmend.compiler.backends.loops.traversal import blocks_of, made_in, needs, values_of, walk, with_blocks
from gradmend.compiler.ir.graph import Value

_LEAST_REUSE = 6
_LEAST_STREAMED, _SHORTEST_ROW = 2**14, 64
T = TypeVar("T")


class Site(NamedTuple):
    """The loop before which the copy is made, the axis that it has last, and the uses of each element."""

    loop: For
    axis: int
    reuse: float


def _moved_last(items: tuple[T, ...], axis: int) -> tuple[T, ...]:
    return (*items[:axis], *items[axis + 1 :], items[axis])


def _accesses(block: Block, steps: float, index: Value) -> Iterator[tuple[Load | Store, float, Value]]:
    """Each with how often it runs, and the index of the innermost loop around it."""
    for s in block:
        if isinstance(s, (Load, Store)):
            yield s, steps, index
        for inner in blocks_of(s):
            yield from _accesses(inner, *((steps * trips(s), s.index) if isinstance(s, For) else (steps, index)))


class _Usage:
    """How one loop uses one array."""

    def __init__(self) -> None:
        self.accesses: list[Load | Store] = []
        # For each axis, how often an innermost loop steps along it.
        self.walks: dict[int, float] = defaultdict(float)

    @property
    def kinds(self) -> set[str]:
        return {"load" if isinstance(s, Load) else "add" if s.add else "store" for s in self.accesses}

    @property
    def needs_one_copy(self) -> bool:
        """An array that is only read, or only added to, can be in several layouts at once."""
        return self.kinds not in ({"load"}, {"add"})


def _streams_rows(access: Load | Store, nest: tuple[For, ...]) -> bool:
    """Whether `nest` passes once over a large array, along rows that could have the lanes themselves."""
    size, inner = volume(access.memory.shape), nest[-1]
    is_one_pass = size >= _LEAST_STREAMED and math.prod(map(trips, nest)) < 2 * size and trips(inner) >= _SHORTEST_ROW
    return is_one_pass and inner.index in values_of(access.at[-1]) and shared_sums(inner) is not None


class Packing:
    def __init__(self) -> None:
        self._usages: dict[Statement, dict[Memory, _Usage]] = {}

    def _usage(self, memory: Memory, loop: For) -> _Usage | None:
        """None if the array cannot be copied before the loop."""
        if loop not in self._usages:
            found: dict[Memory, _Usage] = defaultdict(_Usage)
            for access, steps, index in _accesses(loop.body, 1.0, loop.index):
                found[access.memory].accesses.append(access)
                for axis, place in enumerate(access.at):
                    found[access.memory].walks[axis] += steps * (index in values_of(place))
            barred = made_in(loop.body).union(*(needs(s) for s in walk(loop.body) if isinstance(s, Product)))
            self._usages[loop] = {m: usage for m, usage in found.items() if m not in barred and m.shape[:1] != (0,)}
        return self._usages[loop].get(memory)

    def site(self, access: Load | Store, lanes: Lanes, nest: tuple[For, ...]) -> Site | None:
        parts = [lanes.split(place) for place in access.at]
        slopes = [None if part is None else part[0] for part in parts]
        if slopes.count(0) != len(slopes) - 1 or not {1, -1}.intersection(slopes[:-1]):
            return None
        if _streams_rows(access, nest[nest.index(lanes.loop) :]):
            return None
        axis = next(axis for axis, slope in enumerate(slopes) if slope != 0)
        around = [
            (loop, usage) for loop in nest[: nest.index(lanes.loop) + 1] if (usage := self._usage(access.memory, loop))
        ]
        for loop, usage in around:
            # A loop further out may be tiled, and its rows would then overwrite each other when copying back.
            suits_most = loop is around[0][0] and 2 * usage.walks[axis] > sum(usage.walks.values())
            if suits_most or not usage.needs_one_copy:
                reuse = math.prod(map(trips, nest[nest.index(loop) :])) / volume(access.memory.shape)
                return Site(loop, axis, reuse) if reuse >= _LEAST_REUSE else None
        return None

    def _sites(self, block: Block, nest: tuple[For, ...], lanes: Lanes | None) -> Iterator[tuple[Load | Store, Site]]:
        for statement in block:
            if lanes and isinstance(statement, (Load, Store)) and (site := self.site(statement, lanes, nest)):
                yield statement, site
            elif isinstance(statement, For):
                inner = Lanes(statement) if statement.lanes > 1 else lanes
                yield from self._sites(statement.body, (*nest, statement), inner)
            else:
                for body in blocks_of(statement):
                    yield from self._sites(body, nest, lanes)

    def apply(self, program: Block, vectorised: Callable[[Block], Block]) -> Block:
        wanted: dict[Statement, dict[tuple[Memory, int], list[Load | Store]]] = defaultdict(lambda: defaultdict(list))
        for access, (loop, axis, _) in self._sites(program, (), None):
            wanted[loop][access.memory, axis].append(access)
        redirected: dict[Statement, Statement] = {}

        def packed(statement: Statement, taken: set[Memory]) -> Block:
            """`taken` has been copied by a loop further out."""
            before, after, moved = Builder(), Builder(), set()
            for (memory, axis), accesses in wanted.get(statement, {}).items():
                usage = self._usages[statement][memory]
                if memory in taken:
                    continue
                copy = _transposed(memory, axis, usage.kinds, before, after)
                moved.add(memory)
                for access in usage.accesses if usage.needs_one_copy else accesses:
                    redirected[access] = replace(access, memory=copy, at=_moved_last(access.at, axis))
            middle = redirected.get(statement) or with_blocks(statement, lambda inner: all_packed(inner, taken | moved))
            return [*vectorised(before.block), middle, *vectorised(after.block)]

        def all_packed(block: Block, taken: set[Memory]) -> Block:
            return [new for statement in block for new in packed(statement, taken)]

        return all_packed(program, set()) if wanted else program


def _transposed(memory: Memory, axis: int, kinds: set[str], before: Builder, after: Builder) -> Memory:
    copy = before.alloc(Memory(memory.dtype, _moved_last(memory.shape, axis), narrow=memory.narrow))
    with before.loops(memory.shape) as at:
        before.store(
            copy, _moved_last(at, axis), literal(0, copy.dtype) if kinds == {"add"} else before.load(memory, at)
        )
    if kinds != {"load"}:
        with after.loops(memory.shape) as at:
            after.store(memory, at, after.load(copy, _moved_last(at, axis)), add=kinds == {"add"})
    return copy
