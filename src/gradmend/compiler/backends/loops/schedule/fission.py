"""Splits a recurrence into three loops, so that only the part that carries state runs one iteration at a time.

A filter that takes a logarithm of each sample, smooths it and raises the result to a power has a cheap chain
between two costly maps. The maps become independent loops, which then get lanes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeAlias

from gradmend.compiler.backends.loops.overlap import Iterations
from gradmend.compiler.backends.loops.simplify import in_range
from gradmend.compiler.backends.loops.statements import (
    Alloc,
    Block,
    Check,
    For,
    If,
    Let,
    Load,
    Memory,
    Statement,
    Store,
    loop_index,
    use,
)
from gradmend.compiler.backends.loops.traversal import blocks_of, made_by, needs, reindexed, walk, written_in
from gradmend.compiler.ir.graph import Value
from gradmend.compiler.ir.sizes import Dim, floor_divide, minimum, symbol

BEFORE, CHAIN, AFTER = range(3)
# Iterations that go through the three loops together, so that what passes between them stays in the nearest cache.
_STRIP = 256
_LONGEST_BODY = 600
_CHEAP = {"add", "subtract", "multiply", "negative", "logical_not", "stop_gradient", "to_float32", "to_float64"}

Links: TypeAlias = "dict[Statement, set[Statement]]"


def _closure(seeds: set[Statement], links: Links) -> set[Statement]:
    found, pending = set(seeds), list(seeds)
    while pending:
        new = links[pending.pop()] - found
        found |= new
        pending += new
    return found


def _within_branches(block: Block, branch: If | None = None) -> Iterator[tuple[Statement, If | None]]:
    for statement in block:
        yield statement, branch
        if isinstance(statement, If):
            for inner in blocks_of(statement):
                yield from _within_branches(inner, statement)


class _Stages:
    """Which of the three loops each statement goes to."""

    def __init__(self, loop: For) -> None:
        self.statements = list(walk(loop.body))
        self.definitions = {s.out: s for s in self.statements if isinstance(s, (Let, Load))}
        self.written = written_in(loop.body)
        # What each statement must not overtake.
        self.earlier: Links = defaultdict(set)
        carriers = self._tie_memories(Iterations(loop))
        self._link_values(loop)
        later: Links = defaultdict(set)
        for statement, sources in self.earlier.items():
            for source in sources:
                later[source].add(statement)
        follows, leads = _closure(carriers, later), _closure(carriers, self.earlier)
        self.of = {s: (CHAIN if s in follows else BEFORE) if s in leads else AFTER for s in self.statements}

    def _tie_memories(self, iterations: Iterations) -> set[Statement]:
        """All uses of a memory that changes stay together. Gives those that link iterations."""
        uses: dict[Memory, list[Alloc | Load | Store]] = defaultdict(list)
        for s in self.statements:
            if isinstance(s, Alloc) or (isinstance(s, (Load, Store)) and s.memory in self.written):
                uses[s.memory].append(s)
        carriers: set[Statement] = set()
        for memory, group in uses.items():
            for statement, previous in zip(group, [group[-1], *group], strict=False):
                self.earlier[statement].add(previous)
            touches = [s for s in group if not isinstance(s, Alloc)]
            if memory in iterations.inside or all(isinstance(s, Store) and s.add for s in touches):
                continue
            if not iterations.apart({s.at for s in touches if isinstance(s, Store)}, {s.at for s in touches}):
                carriers.update(touches)
        return carriers

    def _link_values(self, loop: For) -> None:
        check: Statement | None = None
        for statement, branch in _within_branches(loop.body):
            sources = self.earlier[statement]
            sources.update(self.definitions[each] for each in needs(statement) if each in self.definitions)
            sources.update([branch] if branch else [])
            is_guarded = isinstance(statement, (Load, Store)) and not in_range(statement.memory, statement.at)
            if check and (is_guarded or isinstance(statement, Check)):
                sources.add(check)
            check = statement if isinstance(statement, Check) else check

    def is_repeatable(self, statement: Let | Load) -> bool:
        """Whether a later loop does better to work it out again than to be handed it."""
        if isinstance(statement, Load) and statement.memory in self.written:
            return False
        if isinstance(statement, Let) and (statement.out.kind == "float" or statement.op not in _CHEAP):
            return False
        sources = (self.definitions[each] for each in needs(statement) if each in self.definitions)
        return all(map(self.is_repeatable, sources))


class _Splitter:
    def __init__(self, loop: For, stages: _Stages) -> None:
        self.loop, self.stages = loop, stages
        self.handed: dict[Value, Memory] = {}

    def body(self, stage: int, place: Dim) -> Block:
        """The later stages must be made first, since they say what the earlier ones have to hand on."""
        return self._part(self.loop.body, stage, place, set())

    def _part(self, block: Block, stage: int, place: Dim, needed: set[Value | Memory]) -> Block:
        backwards: Block = []
        for s in reversed(block):
            kept: Block = []
            if isinstance(s, If):
                sides = [self._part(inner, stage, place, needed) for inner in blocks_of(s)]
                kept = [If(s.condition, *sides)] if any(sides) else []
            elif self.stages.of[s] == stage:
                kept = [replace(s)]
                if isinstance(s, (Let, Load)) and s.out in self.handed:
                    kept.append(Store(self.handed[s.out], (place,), use(s.out)))
            elif isinstance(s, (Let, Load)) and made_by(s) in needed:
                kept = [replace(s) if self.stages.is_repeatable(s) else Load(s.out, self._room(s.out), (place,))]
            needed.update(each for statement in kept for each in needs(statement))
            backwards += reversed(kept)
        return backwards[::-1]

    def _room(self, value: Value) -> Memory:
        return self.handed.setdefault(value, Memory(value.dtype, (_STRIP,)))


def split_recurrence(loop: For) -> Block | None:
    """The same work in up to three loops for each strip of iterations, if `loop` has independent parts."""
    statements = list(walk(loop.body))
    is_plain = all(
        s.memory.is_cell if isinstance(s, Alloc) else isinstance(s, (Let, Load, Store, Check, If)) for s in statements
    )
    if loop.count is None or loop.running or not is_plain or len(statements) > _LONGEST_BODY:
        return None
    stages = _Stages(loop)
    if CHAIN not in stages.of.values() or len(set(stages.of.values())) == 1:
        return None
    is_short = isinstance(loop.count, int) and loop.count <= _STRIP
    strips = 1 if is_short else floor_divide(loop.count + _STRIP - 1, _STRIP)
    strip = loop_index(strips)
    first = 0 if is_short else _STRIP * symbol(strip)
    count = minimum(loop.count - first, _STRIP)
    splitter, loops = _Splitter(loop, stages), list[Statement]()
    for stage in (AFTER, CHAIN, BEFORE):
        place = loop_index(count)
        if body := splitter.body(stage, symbol(place)):
            body = reindexed(body, loop.index, first + symbol(place))
            loops.insert(0, For(place, count, body, backwards=loop.backwards))
    whole = loops if is_short else [For(strip, strips, loops, backwards=loop.backwards)]
    return [*map(Alloc, splitter.handed.values()), *whole]
