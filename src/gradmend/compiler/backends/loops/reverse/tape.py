"""Where a forward sweep saves what the backward sweep cannot work out again.

A tape is an ordinary array with an axis for each enclosing loop, so iterations that were independent
stay so. Where a loop's count has no bound, its iterations are rows that are added as they run.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Container
from typing import NamedTuple, TypeAlias

from gradmend.compiler.backends.loops.builder import Builder
from gradmend.compiler.backends.loops.estimates import trips, volume
from gradmend.compiler.backends.loops.overlap import Timeline
from gradmend.compiler.backends.loops.statements import (
    Alloc,
    Block,
    For,
    Grow,
    If,
    Load,
    Memory,
    Position,
    Statement,
    Store,
    flat_position,
    use,
)
from gradmend.compiler.backends.loops.traversal import (
    blocks_of,
    made_by,
    made_in,
    values_of,
    walk,
    written_by,
    written_in,
)
from gradmend.compiler.ir.bounds import upper_bound
from gradmend.compiler.ir.graph import Value
from gradmend.compiler.ir.sizes import Dim, Shape, maximum, product, symbol
from gradmend.compiler.ir.types import INT

# The statements from the top of a sweep down to one that is inside them all.
Path: TypeAlias = "tuple[Statement, ...]"
_LONGEST_PADDED_BREAK = 64


class Slot(NamedTuple):
    memory: Memory
    at: Position


def _loops(path: Path) -> list[For]:
    return [statement for statement in path[:-1] if isinstance(statement, For)]


def _first_since_change(memory: Memory, loop: For, parent: Statement) -> Statement:
    """The earliest statement beside `loop` that meets the same contents, so that one copy serves them all."""
    block = next(block for block in blocks_of(parent) if loop in block)
    place = block.index(loop)
    while place and made_by(block[place - 1]) is not memory and memory not in written_in([block[place - 1]]):
        place -= 1
    return block[place]


class TapePlan:
    def __init__(self, timeline: Timeline, batches: Container[Statement] = ()) -> None:
        self.timeline = timeline
        # The outermost loops whose axis comes last, because their iterations will run in vector lanes.
        self._batches = batches
        # By the statement at the top of the sweep that fills them.
        self.memories: dict[Statement, list[Memory]] = defaultdict(list)
        # Where the rows begin that the present run of a statement adds: a loop's iterations, or a snapshot before it.
        self.first_rows: dict[Statement, list[Load]] = defaultdict(list)
        # Elements that one run of a loop saves from loops within it.
        self.nested_volumes: Counter[For] = Counter()
        # The same, with what it saves itself.
        self.volumes: Counter[For] = Counter()
        self.saved: set[Value] = set()
        self._cursors: dict[Statement, list[Memory]] = defaultdict(list)
        self._before: dict[Statement, Block] = defaultdict(list)
        self._after: dict[Statement, Block] = defaultdict(list)
        self._openings: dict[Statement, Block] = defaultdict(list)
        self._loop_rows: dict[For, Dim] = {}
        self._snapshots: dict[tuple[Statement, Memory], Callable[[Position], Slot]] = {}
        self._made: dict[Statement, set[Value | Memory]] = {}

    def _inside(self, statement: Statement) -> set[Value | Memory]:
        if statement not in self._made:
            self._made[statement] = made_in([statement])
        return self._made[statement]

    def _bound(self, dim: Dim | None, path: Path) -> Dim | None:
        return None if dim is None else upper_bound(dim, lambda value: value not in self._inside(path[0]))

    def _claim_rows(self, rows: Dim, where: Block, owner: Statement, path: Path) -> Dim:
        """Gives the first of them."""
        cursor, first = Memory(INT), Value((), INT)
        self._cursors[path[0]].append(cursor)
        self.first_rows[owner].append(load := Load(first, cursor, ()))
        self._before[owner].append(load)
        where.append(Store(cursor, (), symbol(first) + rows))
        return symbol(first)

    def _first_row(self, loop: For, path: Path) -> Dim:
        if loop not in self._loop_rows:
            is_outermost = loop is _loops(path)[0]
            self._loop_rows[loop] = 0 if is_outermost else self._claim_rows(*self._rows_of(loop), loop, path)
        return self._loop_rows[loop]

    def _rows_of(self, loop: For) -> tuple[Dim, Block]:
        """How many rows a run of `loop` has, and where that is known. Claiming them ahead keeps iterations apart."""
        if loop.running or loop.count is None:
            return symbol(loop.index) + 1, self._openings[loop]
        return maximum(loop.count, 0), self._before[loop]

    def _reserve(self, like: Memory, element: Shape, path: Path) -> Slot:
        """Room for one `element` each time that the last statement of `path` runs."""
        loops, memory = _loops(path), Memory(like.dtype, element, narrow=like.narrow)
        at: Position = ()
        for loop in reversed(loops):
            bound = self._bound(loop.count, path)
            if bound is None or (loop.running and not (isinstance(bound, int) and bound <= _LONGEST_PADDED_BREAK)):
                first, (rows, where) = self._first_row(loop, path), self._rows_of(loop)
                memory.shape, at = (0, *memory.shape), (first + symbol(loop.index), *at)
                where.append(Grow(memory, first + rows))
                break
            if loop in self._batches and not element:
                memory.shape, at = (*memory.shape, bound), (*at, symbol(loop.index))
            else:
                memory.shape, at = (bound, *memory.shape), (symbol(loop.index), *at)
        self._note(memory, element, path)
        return Slot(memory, at)

    def _note(self, memory: Memory, element: Shape, path: Path) -> None:
        loops = _loops(path)
        for depth, loop in enumerate(loops):
            elements = round(math.prod(map(trips, loops[depth:])) * volume(element))
            self.volumes[loop] += elements
            self.nested_volumes[loop] += elements if element or loop is not loops[-1] else 0
        self.memories[path[0]].append(memory)

    def _room_for_copy(self, source: Memory, path: Path, readers: list[For]) -> Callable[[Position], Slot] | None:
        """Where each element of `source` goes before the last statement of `path`, if `readers` repay a copy."""
        bounds = [self._bound(size, path) for size in source.shape]
        split = max((axis + 1 for axis, bound in enumerate(bounds) if bound is None), default=0)
        loose, fixed = source.shape[:split], tuple(bound for bound in bounds[split:] if bound is not None)
        reads = math.prod(map(trips, readers))
        if not loose:
            if volume(fixed) > reads:
                return None
            copy = self._reserve(source, fixed, path)
            return lambda at: Slot(copy.memory, copy.at + at)
        # Sizes that hang on the data are only guessed, so the readers' counts must hang on the same.
        counted = values_of(*(loop.count for loop in readers))
        if not set(values_of(*loose)) <= set(counted) or 2 * volume(loose + fixed) > reads:
            return None
        memory, before = Memory(source.dtype, (0, *fixed), narrow=source.narrow), self._before[path[-1]]
        rows = product(tuple(maximum(size, 0) for size in loose))
        first = self._claim_rows(rows, before, path[-1], path)
        before.append(Grow(memory, first + rows))
        self._note(memory, loose + fixed, path)
        return lambda at: Slot(memory, (first + flat_position(Memory(source.dtype, loose), at[:split]), *at[split:]))

    def _sees_writes(self, load: Load, loop: For) -> bool:
        writes = (s for s in walk([loop]) if load.memory in written_by(s))
        return any(not isinstance(s, Store) or self.timeline.may_follow(s, load) for s in writes)

    def _snapshot(self, load: Load, path: Path) -> Slot | None:
        """A copy of the whole array, taken before a loop that reads it many times over, ahead of any change."""
        for depth, loop in enumerate(path):
            if not isinstance(loop, For) or load.memory in self._inside(loop) or self._sees_writes(load, loop):
                continue
            anchor = _first_since_change(load.memory, loop, path[depth - 1]) if depth else loop
            if (anchor, load.memory) not in self._snapshots:
                place = self._room_for_copy(load.memory, (*path[:depth], anchor), _loops(path[depth:]))
                if place is None:
                    return None
                self._snapshots[anchor, load.memory], b = place, Builder()
                with b.loops(load.memory.shape) as at:
                    b.store(*place(at), b.load(load.memory, at))
                self._before[anchor] += b.block
            return self._snapshots[anchor, load.memory](load.at)
        return None

    def save(self, load: Load, path: Path) -> Load:
        """The load that gives the same value in the backward sweep. `path` ends at the statement that makes it."""
        self.saved.add(load.out)
        place = self._snapshot(load, path) if load.at else None
        if place is None:
            place = self._reserve(load.memory, (), path)
            self._after[path[-1]].append(Store(*place, use(load.out)))
        return Load(load.out, *place)

    def recording(self, block: Block) -> Block:
        """`block`, saving as it goes."""
        result: Block = []
        for statement in block:
            for cursor in self._cursors.get(statement, ()):
                result += [Alloc(cursor), Store(cursor, (), 0)]
            result += [*map(Alloc, self.memories.get(statement, ())), *self._before.get(statement, ())]
            if isinstance(statement, For):
                body = [*self._openings.get(statement, ()), *self.recording(statement.body)]
                result.append(For(statement.index, statement.count, body, statement.running))
            elif isinstance(statement, If):
                result.append(If(statement.condition, *map(self.recording, (statement.then, statement.otherwise))))
            else:
                result.append(statement)
            result += self._after.get(statement, ())
        return result
