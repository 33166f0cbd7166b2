"""Marks the stores that fill a large array from end to end, so that they go past the caches.

An ordinary store first reads its cache line from memory, which is a third of all the traffic of a copy.
"""

from __future__ import annotations

from dataclasses import replace

from gradmend.compiler.backends.loops.estimates import trips, volume
from gradmend.compiler.backends.loops.statements import Block, For, Memory, Statement, Store, flat_position
from gradmend.compiler.backends.loops.traversal import has_loop, loaded_in, made_in, rewrite, walk
from gradmend.compiler.ir.sizes import linear_in

# In bytes. The machine code tests the true size, of which the guess need only be a part.
LEAST_STREAMED, _GUESSED_PART = 2**24, 4
# A processor gathers such stores into whole lines, in only a few buffers.
_MOST_STREAMS, _SHORTEST_ROW = 4, 128


def _is_large(memory: Memory) -> bool:
    return memory.kind == "float" and _GUESSED_PART * volume(memory.shape) * memory.dtype.itemsize >= LEAST_STREAMED


def _in_nest(nest: Statement) -> Block:
    stores = [s for s in walk([nest]) if isinstance(s, Store) and s.at and _is_large(s.memory)]
    if not stores:
        return [nest]
    revisited = made_in([nest]).union(loaded_in([nest]), (s.memory for s in stores if s.add))
    fills = {s for s in stores if s.memory not in revisited}

    def rule(loop: Statement) -> Block | None:
        if not isinstance(loop, For) or loop.lanes == 1 or has_loop(loop.body) or trips(loop) < _SHORTEST_ROW:
            return None
        own = [s for s in loop.body if s in fills and isinstance(s, Store)]
        own = [s for s in own if (linear_in(flat_position(s.memory, s.at), loop.index) or (0,))[0] == 1]
        # Of several stores to one element, only the last counts.
        last = {(s.memory, s.at): s for s in own}
        others = {s.memory for s in walk(loop.body) if isinstance(s, Store) and s not in own}
        if not 0 < len(last) <= _MOST_STREAMS or any(s.memory in others for s in own):
            return None
        changed: dict[Statement, Block] = {s: [replace(s, is_streamed=True)] * (s in last.values()) for s in own}
        return [replace(loop, body=rewrite(loop.body, changed.get))]

    return rewrite([nest], rule)


def with_streams(block: Block) -> Block:
    return [new for statement in block for new in _in_nest(statement)]
