"""Which loops run each iteration forwards again in the backward pass, in place of saving all that it computes.

What an iteration reads of memory that changes later is its *checkpoints*. Those alone are saved.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from gradmend.compiler.backends.loops.builder import Builder
from gradmend.compiler.backends.loops.estimates import trips
from gradmend.compiler.backends.loops.flow import decisive_sums, may_decide_otherwise, own_edges, reached
from gradmend.compiler.backends.loops.overlap import shared_sums
from gradmend.compiler.backends.loops.reverse.tape import Path, TapePlan
from gradmend.compiler.backends.loops.schedule.costs import in_simple_steps
from gradmend.compiler.backends.loops.statements import (
    Block,
    Call,
    Check,
    For,
    If,
    Let,
    Load,
    Memory,
    Statement,
    Store,
    in_strips,
)
from gradmend.compiler.backends.loops.traversal import (
    blocks_of,
    free_in,
    loaded_in,
    made_in,
    reindexed,
    rewrite,
    walk,
    written_in,
)

# Checkpoints must spare this many elements, and leave at most this share. A tape that small stays in the caches.
_LEAST_SPARED, _MOST_LEFT = 2_000_000, 0.4
# Writing an element to a long tape and reading it back takes as long as this many statements in vector lanes.
_STEPS_AN_ELEMENT = 40
_SMALL_ITEM, _FEWEST_ITEMS = 2**16, 8
_LONG_ROW, _STRETCH = 4096, 256


def _loads(block: Block, path: Path) -> Iterator[tuple[Load, Path]]:
    for statement in block:
        if isinstance(statement, Load):
            yield statement, (*path, statement)
        for inner in blocks_of(statement):
            yield from _loads(inner, (*path, statement))


def checkpoints(path: Path, can_reload: Callable[[Load], bool]) -> dict[Load, Path]:
    """Of the loop that `path` ends at."""
    (body,) = blocks_of(path[-1])
    inside = made_in(body)
    return {load: way for load, way in _loads(body, path) if load.memory not in inside and not can_reload(load)}


def _steps(block: Block, weight: Callable[[Statement], float] = lambda _: 1) -> float:
    inner = ((trips(s) if isinstance(s, For) else 1) * _steps(each, weight) for s in block for each in blocks_of(s))
    return sum(map(weight, block)) + sum(inner)


def is_quick_to_replay(loop: For, saved: int) -> bool:
    """Whether running it again takes less time than saving that many elements."""
    return _steps([loop], in_simple_steps) < _STEPS_AN_ELEMENT * saved


def is_costly_batch(loop: For, tape: TapePlan) -> bool:
    """Whether it runs recurrences side by side that compute much, and save so little that any batch can afford it."""
    saved, inner = tape.volumes[loop], [s for s in walk(loop.body) if isinstance(s, For) and tape.volumes[s]]
    if loop.is_checkpointed or saved > _SMALL_ITEM * trips(loop) or trips(loop) < _FEWEST_ITEMS:
        return False
    if any(s in tape.first_rows for s in walk([loop])) or is_quick_to_replay(loop, saved):
        return False
    return bool(inner) and shared_sums(loop) is not None and all(shared_sums(each) is None for each in inner)


def is_worth_replaying(loop: For, points: dict[Load, Path], tape: TapePlan) -> bool:
    """`tape` holds what the loop saves if it is not replayed."""
    inside = made_in(loop.body)
    if any(isinstance(s, For) and s.running and s.running not in inside for s in walk(loop.body)):
        return False
    if any(isinstance(s, Call) and s.has_token for s in walk(loop.body)) or may_decide_otherwise(loop.body):
        return False
    if not points:
        return True
    wanted = reached((edge[::-1] for edge in own_edges(loop.body)), tape.saved & inside)
    trial = TapePlan(tape.timeline)
    for load in (load for load in points if load.out in wanted):
        trial.save(load, points[load])
    left, spared = trial.volumes[loop], tape.volumes[loop] - trial.volumes[loop]
    for load in (load for load in points if load.out not in wanted):
        trial.save(load, points[load])
    if any(s in trial.first_rows for s in walk(loop.body)):
        return False
    is_cheaper = spared > _LEAST_SPARED and _steps([loop]) < _STEPS_AN_ELEMENT * spared
    return loop.is_checkpointed or not left or (is_cheaper and left < _MOST_LEFT * tape.volumes[loop])


def _is_long_recurrence(loop: For) -> bool:
    """Whether it carries only single numbers through many steps."""
    if loop.count is None or loop.running or trips(loop) < _LONG_ROW:
        return False
    if not all(isinstance(s, (Let, Load, Store, Check, If)) for s in walk(loop.body)):
        return False
    carried = written_in(loop.body) & loaded_in(loop.body)
    return bool(carried) and all(memory.is_cell for memory in carried)


def with_checkpointed_rows(block: Block) -> Block:
    """The rows of a batch are replayed a stretch at a time, so that their tape stays in the caches."""

    def in_stretches(loop: Statement) -> Block:
        if not isinstance(loop, For) or loop.count is None or not _is_long_recurrence(loop):
            return [loop]
        stretches, steps, place = in_strips(loop.count, _STRETCH)
        # With cells of its own, a stretch's only checkpoints are what they start from.
        b, carried = Builder(), written_in(loop.body) & loaded_in(loop.body)
        own = {
            cell: b.cell(b.load(cell), cell.narrow)
            for cell in free_in([loop])
            if isinstance(cell, Memory) and cell in carried
        }

        def redirect(s: Statement) -> Block | None:
            return [replace(s, memory=own[s.memory])] if isinstance(s, (Load, Store)) and s.memory in own else None

        body = reindexed(loop.body, loop.index, place)
        b.emit(replace(steps, body=rewrite(body, redirect)))
        for cell, copy in own.items():
            b.store(cell, (), b.load(copy))
        return [replace(stretches, body=b.block, is_checkpointed=True)]

    def in_batch(loop: Statement) -> Block | None:
        if not isinstance(loop, For) or not any(isinstance(s, For) and _is_long_recurrence(s) for s in loop.body):
            return None
        if trips(loop) < _FEWEST_ITEMS or shared_sums(loop) is None:
            return None
        return [replace(loop, body=[new for old in loop.body for new in in_stretches(old)])]

    return rewrite(block, in_batch)


def with_exact_replays(block: Block) -> Block:
    """Where a checkpointed loop decides by a sum, that sum is added in order, so that a replay decides alike."""

    def in_order(loop: Statement) -> Block | None:
        if not isinstance(loop, For) or not loop.is_checkpointed or not may_decide_otherwise(loop.body):
            return None
        sums = decisive_sums(loop.body)

        def rule(store: Statement) -> Block | None:
            if not isinstance(store, Store) or not store.add or store.memory not in sums:
                return None
            b, store.memory.keeps_order = Builder(), True
            b.store(store.memory, store.at, b.op("add", b.load(store.memory, store.at), store.value))
            return b.block

        return [replace(loop, body=rewrite(loop.body, rule))]

    return rewrite(block, in_order)


def as_replay(block: Block, substitutes: dict[Load, Load]) -> Block:
    """One iteration without its effects and its checks."""
    inside = made_in(block)
    for memory in inside:
        if isinstance(memory, Memory):
            memory.keeps_order = True

    def rule(s: Statement) -> Block | None:
        if isinstance(s, Check) or (isinstance(s, Store) and s.memory not in inside):
            return []
        return [substitutes[s]] if isinstance(s, Load) and s in substitutes else None

    return rewrite(block, rule)
