"""Takes apart a vector loop that adds to neighbouring elements, as the gradient of a stencil does.

A processor cannot hand a stored vector to a load that only overlaps it, and waits for the cache. In a loop of its
own, each addition finds the earlier ones long finished.
"""

from __future__ import annotations

from dataclasses import replace

from gradmend.compiler.backends.loops.builder import Builder
from gradmend.compiler.backends.loops.estimates import trips
from gradmend.compiler.backends.loops.statements import (
    Block,
    For,
    Load,
    Memory,
    Statement,
    Store,
    flat_position,
    has_loop,
    made_in,
    rewrite,
    values_of,
    walk,
)
from gradmend.compiler.ir.sizes import symbol

_FEWEST_VECTORS = 4


def _clashing(loop: For, width: int) -> list[Store]:
    """The additions that come too close after another one, and could as well be made after the loop."""
    inside = made_in(loop.body)
    mixed = {s.memory for s in walk(loop.body) if isinstance(s, Load) or (isinstance(s, Store) and not s.add)}
    sums = [s for s in loop.body if isinstance(s, Store) and s.memory not in mixed and loop.index in values_of(*s.at)]

    def clashes(first: Store, second: Store) -> bool:
        gap = flat_position(first.memory, first.at) - flat_position(second.memory, second.at)
        return first.memory is second.memory and isinstance(gap, int) and 0 < abs(gap) < width

    kept: list[Store] = []
    for store in sums:
        if inside.intersection([store.memory, *values_of(*store.at)]) or not any(clashes(s, store) for s in kept):
            kept.append(store)
    return [store for store in sums if store not in kept]


def separate_overlaps(block: Block, width: int) -> Block:
    def rule(loop: Statement) -> Block | None:
        if not isinstance(loop, For) or loop.count is None or loop.lanes == 1 or loop.is_search or has_loop(loop.body):
            return None
        if trips(loop) < _FEWEST_VECTORS * width or not (moved := _clashing(loop, width)):
            return None
        b, place = Builder(), (symbol(loop.index),)
        terms = {store: b.alloc(Memory(store.memory.dtype, (loop.count,))) for store in moved}
        b.emit(replace(loop, body=[Store(terms[s], place, s.value) if s in terms else s for s in loop.body]))
        for store, term in terms.items():
            with b.aside() as body:
                b.store(store.memory, store.at, b.load(term, place), add=True)
            b.emit(replace(loop, body=body))
        return b.block

    return rewrite(block, rule)
