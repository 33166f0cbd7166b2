"""Which loops run each iteration forwards again in the backward pass, in place of saving all that it computes.

What an iteration reads of memory that changes later is its *checkpoints*. Those alone are saved.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from gradmend.compiler.native.loops.estimates import trips
from gradmend.compiler.native.loops.flow import Edge, Holder, influence_edges, reached
from gradmend.compiler.native.loops.statements import (
    Block,
    Check,
    For,
    Load,
    Memory,
    Statement,
    Store,
    blocks_of,
    made_in,
    needs,
    rewrite,
    walk,
)
from gradmend.compiler.native.reverse.tape import Path, Tape

# Checkpoints must spare this many elements, and leave at most this share. A tape that small stays in the caches.
_LEAST_SPARED, _MOST_LEFT = 2_000_000, 0.4
# Writing an element to a long tape and reading it back takes as long as this many statements in vector lanes.
_STEPS_AN_ELEMENT = 40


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


def _own_edges(block: Block, inside: set[Holder]) -> list[Edge]:
    """A replay stores nothing outside itself."""
    return [edge for edge in influence_edges(block) if not isinstance(edge[1], Memory) or edge[1] in inside]


def _unsure(block: Block, inside: set[Holder]) -> set[Holder]:
    """What hangs on a sum, which a replay may add up in another order."""
    sums = [s.memory for s in walk(block) if isinstance(s, Store) and s.add and s.memory.kind == "float"]
    return reached(_own_edges(block, inside), inside.intersection(sums))


def _steps(block: Block) -> float:
    return sum(1 + (trips(s) if isinstance(s, For) else 1) * sum(map(_steps, blocks_of(s))) for s in block)


def is_worth_replaying(loop: For, points: dict[Load, Path], tape: Tape) -> bool:
    """`tape` holds what the loop saves if it is not replayed."""
    inside = made_in(loop.body)
    if any(isinstance(s, For) and s.running and s.running not in inside for s in walk(loop.body)):
        return False
    if not points:
        return True
    # A replay that took another way than the forward pass would read a checkpoint that was never saved.
    unsure = _unsure(loop.body, inside)
    if any(unsure.intersection(needs(step)) for path in points.values() for step in path):
        return False
    wanted = reached((edge[::-1] for edge in _own_edges(loop.body, inside)), tape.saved & inside)
    trial = Tape()
    for load in (load for load in points if load.out in wanted):
        trial.save(load, points[load])
    left, spared = trial.volumes[loop], tape.volumes[loop] - trial.volumes[loop]
    for load in (load for load in points if load.out not in wanted):
        trial.save(load, points[load])
    if any(s in trial.first_rows for s in walk(loop.body)):
        return False
    is_cheaper = spared > _LEAST_SPARED and _steps([loop]) < _STEPS_AN_ELEMENT * spared
    return not left or (is_cheaper and left < _MOST_LEFT * tape.volumes[loop])


def as_replay(block: Block, substitutes: dict[Load, Load]) -> Block:
    """One iteration without its effects. It checks for itself only what it might round differently."""
    block = rewrite(block, lambda s: [substitutes[s]] if isinstance(s, Load) and s in substitutes else None)
    inside = made_in(block)
    unsure = _unsure(block, inside)
    checked = (s for s in walk(block) if any(isinstance(inner, Check) for inner in walk([s])))
    checks = any(unsure.intersection(needs(s)) for s in checked)

    def rule(s: Statement) -> Block | None:
        is_effect = s.memory not in inside if isinstance(s, Store) else isinstance(s, Check) and not checks
        return [] if is_effect else None

    return rewrite(block, rule)
