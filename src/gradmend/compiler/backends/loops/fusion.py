"""Joins loops that pass over the same elements, and shrinks the arrays that only carried values between them."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from gradmend.compiler.backends.loops.estimates import trips, volume
from gradmend.compiler.backends.loops.overlap import shared_sums
from gradmend.compiler.backends.loops.products import as_products
from gradmend.compiler.backends.loops.schedule.searches import searches_in
from gradmend.compiler.backends.loops.statements import (
    Alloc,
    Block,
    Call,
    Check,
    For,
    Grow,
    Let,
    Load,
    Memory,
    Statement,
    Store,
)
from gradmend.compiler.backends.loops.traversal import (
    free_in,
    has_loop,
    made_by,
    made_in,
    needs,
    reindexed,
    rewrite,
    values_of,
    walk,
    with_blocks,
    written_in,
)
from gradmend.compiler.ir.graph import Value
from gradmend.compiler.ir.sizes import Dim, symbol

_FARTHEST, _LONGEST = 24, 150
# A smaller array stays in the caches from one loop to the next.
_LEAST_STREAMED = 2**15
# A processor follows only so many streams through memory at once.
_MOST_ARRAYS = 14


def _counts(loop: For) -> tuple[Dim | None, ...] | None:
    """Those of a rectangular nest."""
    counts = [inner.count for inner in walk([loop]) if isinstance(inner, For)]
    inner = [s for s in loop.body if has_loop([s])]
    if loop.running or len(inner) > 1 or not made_in([loop]).isdisjoint(values_of(*counts)):
        return None
    return tuple(counts) if all(isinstance(s, For) and _counts(s) for s in inner) else None


def _used_in(statement: Statement) -> set[Memory]:
    return {each for s in walk([statement]) for each in needs(s) if isinstance(each, Memory)}


def _interfere(first: Statement, second: Statement) -> bool:
    return bool(written_in([first]) & _used_in(second) or written_in([second]) & _used_in(first))


def _sizes(s: Statement) -> list[Value]:
    return values_of(*s.memory.shape) if isinstance(s, Alloc) else values_of(s.count) if isinstance(s, For) else []


def _joined(first: For, second: For) -> For | None:
    # A check covers a whole array before anything relies on it, so nothing may catch up with one.
    if any(isinstance(s, Check) for s in walk(first.body)):
        return None
    if second.running or any(isinstance(s, (Grow, Call)) or second.index in _sizes(s) for s in walk(second.body)):
        return None
    joined = replace(first, body=[*first.body, *reindexed(second.body, second.index, symbol(first.index))])
    is_short = sum(1 for _ in walk(joined.body)) <= _LONGEST
    if not is_short or sum(bool(memory.shape) for memory in _used_in(joined)) > _MOST_ARRAYS:
        return None
    # Where no two iterations meet, only the order within one matters, and that is kept.
    return None if shared_sums(joined) is None else replace(joined, body=_fused(joined.body))


def _streamed_in(loop: For) -> set[Memory]:
    """The arrays that a long nest of vector loops passes over once, a slice for each iteration."""
    loops = [s for s in walk([loop]) if isinstance(s, For)]
    if len(loops) == 1 or any(loop.index in _sizes(s) for s in walk(loop.body)):
        return set()
    sliced = {s.memory for s in walk(loop.body) if isinstance(s, (Load, Store)) and symbol(loop.index) in s.at[:-1]}
    steps = _steps(loop)
    streamed = {memory for memory in sliced if volume(memory.shape) >= max(steps / 2, _LEAST_STREAMED)}
    innermost = (each for each in loops if not has_loop(each.body))
    return (
        streamed
        if streamed and all(shared_sums(each) is not None or searches_in(each) for each in innermost)
        else set()
    )


def _steps(loop: For) -> float:
    return trips(loop) * max((_steps(s) for s in loop.body if isinstance(s, For)), default=1)


def _suit(first: For, second: For) -> bool:
    """Whether they pass over the same elements, or over the same rows of a large array."""
    if first.count != second.count or _used_in(first).isdisjoint(_used_in(second)):
        return False
    if as_products(first) or as_products(second):
        return False
    if (counts := _counts(second)) and _counts(first) == counts and _interfere(first, second):
        return True
    return not _streamed_in(second).isdisjoint(_streamed_in(first))


def _waiting_for(first: For, between: Block) -> Block:
    """The statements that have to stay behind `first`."""
    late: Block = []
    for s in between:
        if any(_interfere(other, s) or made_by(other) in free_in([s]) for other in (first, *late)):
            late.append(s)
    return late


def _absorbed(earlier: Block, loop: For) -> tuple[For, Block] | None:
    """`loop` with the nearest of the `earlier` loops that suits it, and what must follow. Both leave `earlier`."""
    for place in range(len(earlier) - 1, max(len(earlier) - 1 - _FARTHEST, -1), -1):
        first = earlier[place]
        if isinstance(first, For) and _suit(first, loop):
            late = _waiting_for(first, earlier[place + 1 :])
            needed = free_in([loop])
            if any(not isinstance(s, (Let, Load, Store)) or made_by(s) in needed or _interfere(s, loop) for s in late):
                return None
            if not (joined := _joined(first, loop)):
                return None
            earlier[place:] = [s for s in earlier[place + 1 :] if s not in late]
            return joined, late
    return None


def _fused(block: Block) -> Block:
    result: Block = []
    for statement in block:
        after: Block = []
        while isinstance(statement, For) and (found := _absorbed(result, statement)):
            statement, after = found[0], found[1] + after
        result += [statement, *after]
    return result


def _own_axis(memory: Memory, loop: For) -> int | None:
    """The axis along which each iteration has a slice of `memory` to itself."""
    uses = [s for s in walk(loop.body) if memory in needs(s)]
    places = [s.at for s in uses if isinstance(s, (Load, Store))]
    axes = range(len(memory.shape)) if len(places) == len(uses) else ()
    return next((axis for axis in axes if all(at[axis] == symbol(loop.index) for at in places)), None)


def _contracted(block: Block) -> Block:
    used = {statement: _used_in(statement) for statement in block}
    users = Counter(memory for memories in used.values() for memory in memories)
    own = [s.memory for s in block if isinstance(s, Alloc) and s.memory.is_local and users[s.memory] == 1]
    slices: dict[Memory, tuple[Memory, int]] = {}

    def sliced(s: Statement) -> Block | None:
        if not isinstance(s, (Load, Store)) or s.memory not in slices:
            return None
        memory, axis = slices[s.memory]
        return [replace(s, memory=memory, at=s.at[:axis] + s.at[axis + 1 :])]

    result: Block = []
    for statement in block:
        if isinstance(statement, For):
            made: Block = []
            for memory in own:
                if memory in used[statement] and (axis := _own_axis(memory, statement)) is not None:
                    slices[memory] = replace(memory, shape=memory.shape[:axis] + memory.shape[axis + 1 :]), axis
                    made.append(Alloc(slices[memory][0]))
            statement = replace(statement, body=[*made, *rewrite(statement.body, sliced)]) if made else statement
        result.append(with_blocks(statement, _contracted))
    return [s for s in result if not (isinstance(s, Alloc) and s.memory in slices)]


def fuse(block: Block) -> Block:
    def everywhere(statements: Block) -> Block:
        return _fused([with_blocks(statement, everywhere) for statement in statements])

    return _contracted(everywhere(block))
