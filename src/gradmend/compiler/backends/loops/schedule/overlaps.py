"""Takes apart a vector loop that adds to neighbouring elements, as the gradient of a stencil does.

A processor cannot hand a stored vector to a load that only overlaps it, and waits for the cache. So the terms go
to rows of their own, and a second loop adds to each element all that it gets.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from functools import partial, reduce

from gradmend.compiler.backends.loops.builder import Builder
from gradmend.compiler.backends.loops.estimates import trips
from gradmend.compiler.backends.loops.statements import (
    Block,
    For,
    Load,
    Memory,
    Position,
    Scalar,
    Statement,
    Store,
    literal,
    loop_index,
)
from gradmend.compiler.backends.loops.traversal import has_loop, made_in, rewrite, values_of, walk
from gradmend.compiler.ir.sizes import Dim, linear_in, maximum, minimum, symbol, terms_of

_FEWEST_VECTORS = 4


# An array, and the position in it at which a loop starts, but for a constant on the last axis.
Row = tuple[Memory, Position]


def _clashing(loop: For, width: int) -> dict[Row, dict[Store, int]]:
    """The additions that come too close to one another and could as well follow the loop, with their constants."""
    inside = made_in([loop])
    mixed = {s.memory for s in walk(loop.body) if isinstance(s, Load) or (isinstance(s, Store) and not s.add)}
    rows: dict[Row, dict[Store, int]] = defaultdict(dict)
    for store in (s for s in loop.body if isinstance(s, Store) and s.at and s.memory not in mixed):
        slope, start = linear_in(store.at[-1], loop.index) or (0, 0)
        if slope == 1 and inside.isdisjoint([store.memory, *values_of(*store.at[:-1], start)]):
            offset = terms_of(start).get((), 0)
            rows[store.memory, (*store.at[:-1], start - offset)][store] = offset
    return {row: found for row, found in rows.items() if 0 < max(found.values()) - min(found.values()) < width}


def _gathered(loop: For, count: Dim, rows: dict[Row, dict[Store, int]], width: int) -> Block:
    b, after = Builder(), Builder()
    changes: dict[Statement, Block] = {}
    for (memory, (*leading, start)), offsets in rows.items():
        least = min(offsets.values())
        span, terms = max(offsets.values()) - least, dict[Scalar, Memory]()
        for store in offsets:
            changes[store] = []
            if store.value not in terms:
                # It has zeros on either side, and starts at a whole vector.
                term = terms[store.value] = b.alloc(Memory(memory.dtype, (width + count + span,)))
                for place in (*range(width - span, width), *(width + count + n for n in range(span))):
                    b.store(term, (place,), literal(0, memory.dtype))
                changes[store] = [Store(term, (width + symbol(loop.index),), store.value)]
        reached = count + span * minimum(count, 1)
        place = symbol(index := loop_index(reached))
        with after.aside() as body:
            parts = [after.load(terms[s.value], (width + place + least - offset,)) for s, offset in offsets.items()]
            after.store(memory, (*leading, start + least + place), reduce(partial(after.op, "add"), parts), add=True)
        after.emit(For(index, reached, body, lanes=width))
    return [*b.block, replace(loop, body=[new for s in loop.body for new in changes.get(s, [s])]), *after.block]


def separate_overlaps(block: Block, width: int) -> Block:
    def rule(loop: Statement) -> Block | None:
        if not isinstance(loop, For) or loop.count is None or loop.lanes == 1 or loop.is_search or has_loop(loop.body):
            return None
        if trips(loop) < _FEWEST_VECTORS * width or not (rows := _clashing(loop, width)):
            return None
        return _gathered(loop, maximum(loop.count, 0), rows, width)

    return rewrite(block, rule)
