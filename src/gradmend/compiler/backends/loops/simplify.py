"""Merges repeated work, moves it out of loops, unrolls tiny loops and drops what nothing needs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np

from gradmend.compiler.backends.loops.builder import Builder
from gradmend.compiler.backends.loops.statements import (
    Alloc,
    Block,
    Call,
    Check,
    For,
    Grow,
    If,
    Let,
    Load,
    Matrix,
    Memory,
    Position,
    Product,
    Scalar,
    Statement,
    Store,
    loop_index,
    typed,
    use,
)
from gradmend.compiler.backends.loops.traversal import (
    blocks_of,
    made_by,
    made_in,
    needs,
    rewrite,
    values_of,
    walk,
    with_blocks,
    written_by,
    written_in,
)
from gradmend.compiler.ir.graph import Value
from gradmend.compiler.ir.sizes import Dim, Sym, at_most, substitute, symbol
from gradmend.compiler.ir.types import DType

# A loop is unrolled if its count and its unrolled length are within one of these pairs.
_UNROLLED = ((4, 800), (7, 100))
# A program that would grow by more statements than this keeps the loops that run least often.
_MOST_GROWTH = 3000
_LARGEST_SPLIT = 64


def in_range(memory: Memory, at: Position) -> bool:
    return all(at_most(0, place) and at_most(place + 1, size) for place, size in zip(at, memory.shape, strict=True))


def distinct(a: Position, b: Position) -> bool:
    return any(map(_differ_by_a_constant, a, b))


@lru_cache(maxsize=4096)
def _differ_by_a_constant(p: Dim, q: Dim) -> bool:
    return isinstance(gap := p - q, int) and gap != 0


@dataclass
class _Frame:
    block: Block
    # What it writes, if it is the body of a loop.
    loop_writes: set[Memory] | None
    contents: dict[Memory, dict[Position, Scalar]]
    computed: dict[tuple[Any, ...], Scalar] = field(default_factory=dict)


class Copier(Builder):
    """Copies a block with fresh values. A value that the source defines twice gets two."""

    def __init__(self, unrolled_depth: float = math.inf) -> None:
        """Tiny loops are unrolled where at least that many loops remain around them."""
        super().__init__()
        self.unrolled_depth = unrolled_depth
        self.frames = [_Frame(self.block, None, {})]
        self.depth: dict[Value | Memory, int] = {}
        self.copies: dict[Any, Any] = {}

    def _hoisted(self, depth: int, memory: Memory | None = None) -> int:
        """The outermost frame, not above `depth`, that lies just outside a loop which leaves `memory` alone."""
        for level in range(depth + 1, len(self.frames)):
            writes = self.frames[level].loop_writes
            if writes is not None and memory not in writes:
                return level - 1
        return len(self.frames) - 1

    def _deepest(self, *scalars: Scalar) -> int:
        return max((self.depth[value] for value in values_of(*scalars)), default=0)

    def _place(self, statement: Let | Load, level: int) -> Scalar:
        self.frames[level].block.append(statement)
        self.depth[statement.out] = level
        return use(statement.out)

    def _let(self, name: str, args: tuple[Scalar, ...], dtype: DType) -> Scalar:
        key = (name, dtype, *(repr(arg) if isinstance(arg, (int, float)) else arg for arg in args))
        for frame in self.frames:
            if key in frame.computed:
                return frame.computed[key]
        level = self._hoisted(self._deepest(*args))
        result = self.frames[level].computed[key] = self._place(Let(Value((), dtype), name, args), level)
        return result

    def load(self, memory: Memory, at: Position = (), low: int | None = None) -> Any:
        known = self.frames[-1].contents.get(memory, {})
        if at in known:
            return known[at]
        level = self._hoisted(max(self.depth[memory], self._deepest(*at)), memory)
        if level < len(self.frames) - 1 and not in_range(memory, at):
            level = len(self.frames) - 1
        result = self._place(Load(Value((), memory.dtype, low), memory, at), level)
        for frame in self.frames[level:]:
            frame.contents[memory] = {**frame.contents.get(memory, {}), at: result}
        return result

    def store(self, memory: Memory, at: Position, value: Scalar, add: bool = False) -> None:
        value, contents = typed(value, memory.dtype), self.frames[-1].contents
        known = contents.get(memory, {})
        if add and value == 0:
            return
        if add and at in known:
            value, add = value if known[at] == 0 else self.op("add", known[at], value), False
        elif not add and at in known and known[at] is value:
            return
        recent = list(known.items())[-_LARGEST_SPLIT:]
        contents[memory] = {place: held for place, held in recent if distinct(place, at)}
        if not add:
            contents[memory][at] = value
        super().store(memory, at, value, add)

    def check(self, holds: Scalar, code: int) -> None:
        if not any(("check", holds) in frame.computed for frame in self.frames):
            self.frames[-1].computed["check", holds] = True
            super().check(holds, code)

    def _writes(self, block: Block) -> set[Memory]:
        return {self.copies.get(memory, memory) for memory in written_in(block)}

    def _forget(self, memories: set[Memory]) -> None:
        for memory in memories:
            self.frames[-1].contents.pop(memory, None)

    @contextmanager
    def _nested(self, loop_writes: set[Memory] | None) -> Iterator[Block]:
        outer_copies = self.copies
        with self.aside() as block:
            self.frames.append(_Frame(block, loop_writes, dict(self.frames[-1].contents)))
            yield block
            self.frames.pop()
        self.copies = outer_copies

    def scalar(self, scalar: Any) -> Any:
        if isinstance(scalar, Sym):
            return substitute(scalar, self.copies)
        return self.copies[scalar] if isinstance(scalar, Value) else scalar

    def position(self, at: Position) -> Position:
        return tuple(map(self.scalar, at))

    def copy(self, block: Block) -> None:
        for statement in block:
            match statement:
                case Let(out, name, args):
                    self.copies[out] = self.op(name, *map(self.scalar, args))
                case Load(out, memory, at):
                    low = out.low if isinstance(out.low, int) else None
                    self.copies[out] = self.load(self.copies[memory], self.position(at), low)
                case Store(memory, at, value, add):
                    self.store(self.copies[memory], self.position(at), self.scalar(value), add)
                case Alloc(memory):
                    self.copies[memory] = self.alloc(replace(memory, shape=self.position(memory.shape)))
                    self.depth[self.copies[memory]] = len(self.frames) - 1
                case Grow(memory, rows):
                    self.emit(Grow(self.copies[memory], self.scalar(rows)))
                case Check(holds, code):
                    self.check(self.scalar(holds), code)
                case Call(_, operands, results):
                    operands, results = (tuple(map(self.copies.__getitem__, each)) for each in (operands, results))
                    self.emit(replace(statement, operands=operands, results=results))
                case Product(sizes=sizes):
                    target, left, right = (
                        Matrix(self.copies[x.memory], *self.position(x[1:])) for x in statement.matrices
                    )
                    self.emit(replace(statement, target=target, left=left, right=right, sizes=self.position(sizes)))
                    self._forget({target.memory})
                case For() | If():
                    hidden = {made: self.copies[made] for made in made_in([statement]) if made in self.copies}
                    self.copy_loop(statement) if isinstance(statement, For) else self._copy_branch(statement)
                    self.copies.update(hidden)

    def copy_loop(self, loop: For) -> None:
        count = self.scalar(loop.count)
        plain = isinstance(count, int) and loop.running is None
        unrolls = sum(frame.loop_writes is not None for frame in self.frames) >= self.unrolled_depth
        if plain and (count <= 1 or (unrolls and _unrolled_length(loop, count) < math.inf)):
            for step in range(count)[:: -1 if loop.backwards else 1]:
                self.copies[loop.index] = step
                self.copy(loop.body)
            return
        with self.loop_like(loop, count) as index:
            self.copies[loop.index] = index
            self.copy(loop.body)

    @contextmanager
    def loop_like(self, loop: For, count: Dim | None, writes: set[Memory] | None = None) -> Iterator[Dim]:
        index, writes = loop_index(count), self._writes(loop.body) if writes is None else writes
        self._forget(writes)
        with self._nested(writes) as body:
            self.depth[index] = len(self.frames) - 1
            yield symbol(index)
        self.emit(
            replace(loop, index=index, count=count, body=body, running=loop.running and self.copies[loop.running])
        )

    def _copy_branch(self, branch: If) -> None:
        condition = self.scalar(branch.condition)
        if isinstance(condition, bool):
            self.copy(branch.then if condition else branch.otherwise)
            return
        with self._nested(None) as then:
            self.copy(branch.then)
        with self._nested(None) as otherwise:
            self.copy(branch.otherwise)
        self._forget(self._writes([branch]))
        if self.block and isinstance(last := self.block[-1], If) and last.condition is condition:
            self.block[-1] = If(condition, last.then + then, last.otherwise + otherwise)
        else:
            self.emit(If(condition, then, otherwise))


def _length(block: Block) -> float:
    return sum(
        _unrolled_length(s, s.count) if isinstance(s, For) else 1 + sum(map(_length, blocks_of(s))) for s in block
    )


def _unrolled_length(loop: For, count: Dim | None) -> float:
    """Infinite if the loop should stay a loop."""
    if not isinstance(count, int) or loop.running or count > _UNROLLED[-1][0]:
        return math.inf
    length = count and count * _length(loop.body)
    return length if any(count <= most and length <= longest for most, longest in _UNROLLED) else math.inf


def _growth(block: Block, unrolled_depth: float) -> float:
    """The statements that unrolling would add."""
    added = 0.0
    for s in block:
        if isinstance(s, For) and unrolled_depth <= 0 and (length := _unrolled_length(s, s.count)) < math.inf:
            added += length - sum(1 for _ in walk([s]))
        else:
            added += sum(_growth(inner, unrolled_depth - isinstance(s, For)) for inner in blocks_of(s))
    return added


def prune(block: Block) -> Block:
    """Without the statements that no check and no result depends on. Each value must have one definition."""
    parent: dict[Statement, Statement | None] = dict.fromkeys(block)
    sources: dict[Value | Memory | None, list[Statement]] = defaultdict(list)
    pending: list[Statement | None] = []
    for statement in walk(block):
        parent.update((child, statement) for inner in blocks_of(statement) for child in inner)
        changes = written_by(statement)
        for holder in changes or [made_by(statement)]:
            sources[holder].append(statement)
        if isinstance(statement, Check) or not all(memory.is_local for memory in changes):
            pending.append(statement)
    live: set[Statement] = set()
    while pending:
        if (current := pending.pop()) is not None and current not in live:
            live.add(current)
            pending.append(parent[current])
            for needed in needs(current):
                pending += sources.pop(needed, [])

    def kept(inner: Block) -> Block:
        return [with_blocks(statement, kept) for statement in inner if statement in live]

    return kept(block)


def _split(block: Block) -> Block | None:
    """With a cell for each element of the small arrays whose every position is constant, if there are any."""
    small = {
        s.memory
        for s in walk(block)
        if isinstance(s, Alloc) and s.memory.is_local and s.memory.shape
        if all(isinstance(size, int) for size in s.memory.shape) and math.prod(s.memory.shape) <= _LARGEST_SPLIT
    }
    for s in walk(block):
        if isinstance(s, Grow):
            small.discard(s.memory)
        elif isinstance(s, Call):
            small -= {*s.operands, *s.results}
        elif isinstance(s, (Load, Store)) and s.memory in small and (values_of(*s.at) or not in_range(s.memory, s.at)):
            small.remove(s.memory)
    cells = {m: {at: replace(m, shape=()) for at in np.ndindex(*m.shape)} for m in small}

    def rule(statement: Statement) -> Block | None:
        if isinstance(statement, Alloc) and statement.memory in cells:
            return [Alloc(cell) for cell in cells[statement.memory].values()]
        if isinstance(statement, (Load, Store)) and statement.memory in cells:
            return [replace(statement, memory=cells[statement.memory][statement.at], at=())]
        return None

    return rewrite(block, rule) if cells else None


def simplify(block: Block, unroll: bool = False) -> Block:
    depths = (depth for depth in (0, 1, 2) if unroll and _growth(block, depth) <= _MOST_GROWTH)
    copier = Copier(next(depths, math.inf))
    copier.copy(block)
    block = prune(copier.block)
    split = _split(block) if unroll else None
    return block if split is None else simplify(split, unroll and copier.unrolled_depth == 0)
