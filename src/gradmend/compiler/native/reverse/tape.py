"""Where a forward sweep saves what the backward sweep cannot work out again.

A tape is an ordinary array with an axis for each enclosing loop, so iterations that were independent
stay so. Where a loop's count has no bound, its iterations are rows that are added as they run.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from typing import NamedTuple, TypeAlias

from gradmend.compiler.ir.graph import Value
from gradmend.compiler.ir.sizes import Dim, Shape, symbol, upper_bound
from gradmend.compiler.native.loops.builder import Builder
from gradmend.compiler.native.loops.estimates import trips, volume
from gradmend.compiler.native.loops.statements import (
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
    blocks_of,
    made_by,
    made_in,
    use,
    written_in,
)

# The statements from the top of a sweep down to one that is inside them all.
Path: TypeAlias = "tuple[Statement, ...]"
_LONGEST_PADDED_BREAK = 64


class Place(NamedTuple):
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


class Tape:
    def __init__(self) -> None:
        # By the statement at the top of the sweep that fills them.
        self.memories: dict[Statement, list[Memory]] = defaultdict(list)
        # The first row of the present run of each loop that adds rows and runs more than once.
        self.first_rows: dict[For, Load] = {}
        # Elements that one run of a loop saves from loops within it.
        self.nested_volumes: Counter[For] = Counter()
        # The same, with what it saves itself.
        self.volumes: Counter[For] = Counter()
        self.saved: set[Value] = set()
        self._cursors: dict[Statement, list[Memory]] = defaultdict(list)
        self._before: dict[Statement, Block] = defaultdict(list)
        self._after: dict[Statement, Block] = defaultdict(list)
        self._openings: dict[Statement, Block] = defaultdict(list)
        self._snapshots: dict[tuple[Statement, Memory], Place] = {}
        self._made: dict[Statement, set[Value | Memory]] = {}

    def _inside(self, statement: Statement) -> set[Value | Memory]:
        if statement not in self._made:
            self._made[statement] = made_in([statement])
        return self._made[statement]

    def _bound(self, dim: Dim | None, path: Path) -> Dim | None:
        return None if dim is None else upper_bound(dim, lambda value: value not in self._inside(path[0]))

    def _row(self, loop: For, path: Path) -> Dim:
        if loop is _loops(path)[0]:
            return symbol(loop.index)
        if loop not in self.first_rows:
            cursor, first = Memory("int"), Value((), "int")
            self._cursors[path[0]].append(cursor)
            self.first_rows[loop] = Load(first, cursor, ())
            self._before[loop].append(self.first_rows[loop])
            self._openings[loop].append(Store(cursor, (), symbol(first) + symbol(loop.index) + 1))
        return symbol(self.first_rows[loop].out) + symbol(loop.index)

    def _reserve(self, like: Memory, element: Shape, path: Path) -> Place:
        """Room for one `element` each time that the last statement of `path` runs."""
        loops, memory = _loops(path), Memory(like.kind, element, narrow=like.narrow)
        at: Position = ()
        for loop in reversed(loops):
            bound = self._bound(loop.count, path)
            if bound is None or (loop.running and not (isinstance(bound, int) and bound <= _LONGEST_PADDED_BREAK)):
                row = self._row(loop, path)
                memory.shape, at = (0, *memory.shape), (row, *at)
                self._openings[loop].append(Grow(memory, row + 1))
                break
            memory.shape, at = (bound, *memory.shape), (symbol(loop.index), *at)
        for depth, loop in enumerate(loops):
            elements = round(math.prod(map(trips, loops[depth:])) * volume(element))
            self.volumes[loop] += elements
            self.nested_volumes[loop] += elements if element or loop is not loops[-1] else 0
        self.memories[path[0]].append(memory)
        return Place(memory, at)

    def _snapshot(self, load: Load, path: Path) -> Place | None:
        """A copy of the whole array, taken before a loop that reads it many times over and does not change it."""
        for depth, loop in enumerate(path):
            if not isinstance(loop, For) or load.memory in self._inside(loop) or load.memory in written_in([loop]):
                continue
            anchor = _first_since_change(load.memory, loop, path[depth - 1]) if depth else loop
            if (anchor, load.memory) not in self._snapshots:
                bounds = tuple(bound for size in load.memory.shape if (bound := self._bound(size, path)) is not None)
                if len(bounds) < len(load.at) or volume(bounds) > math.prod(map(trips, _loops(path[depth:]))):
                    return None
                copy = self._reserve(load.memory, bounds, (*path[:depth], anchor))
                self._snapshots[anchor, load.memory], b = copy, Builder()
                with b.loops(load.memory.shape) as at:
                    b.store(copy.memory, copy.at + at, b.load(load.memory, at))
                self._before[anchor] += b.block
            copy = self._snapshots[anchor, load.memory]
            return Place(copy.memory, copy.at + load.at)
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
