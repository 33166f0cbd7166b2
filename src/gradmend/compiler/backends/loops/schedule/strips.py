"""Lets each lane walk along a row of its own, as in a recurrence over a batch, without a gather at every step.

The loop is cut into strips. The rows' elements for one strip are transposed into a window, where the lanes lie side by
side, and those that were written are transposed back.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from gradmend.compiler.backends.loops.builder import Builder
from gradmend.compiler.backends.loops.estimates import trips
from gradmend.compiler.backends.loops.schedule.lanes import Lanes
from gradmend.compiler.backends.loops.simplify import in_range
from gradmend.compiler.backends.loops.statements import (
    Block,
    Check,
    For,
    Let,
    Load,
    Memory,
    Position,
    Statement,
    Store,
    as_dim,
    flat_position,
    in_strips,
    loop_index,
)
from gradmend.compiler.backends.loops.traversal import has_loop, made_in, values_of, walk, with_blocks
from gradmend.compiler.ir.sizes import Dim, linear_in, symbol, terms_of

_STRIP, _SHORTEST_ROW, _WIDEST_REACH = 64, 32, 8


class Window(NamedTuple):
    """The accesses of one row. In iteration `t`, each is `t + offset` places past `start`."""

    memory: Memory
    start: Position
    offsets: dict[Load | Store, int]

    @property
    def stored(self) -> set[int]:
        return {offset for access, offset in self.offsets.items() if isinstance(access, Store)}


def _row_of(access: Load | Store, loop: For, lanes: Lanes) -> tuple[Position, int] | None:
    """Where it starts but for a constant, and that constant."""
    if access.memory.kind != "float" or not access.at or access.memory in lanes.inside:
        return None
    across, along = lanes.split(flat_position(access.memory, access.at)), linear_in(access.at[-1], loop.index)
    if across is None or across[0] in (0, 1, -1) or along is None or along[0] != 1:
        return None
    offset = terms_of(along[1]).get((), 0)
    return (*access.at[:-1], along[1] - offset), offset


def windows(loop: For, lanes: Lanes) -> list[Window]:
    """For an innermost loop within the loop that has the lanes."""
    if loop.count is None or loop.running or lanes.varies(loop) or trips(loop) < _SHORTEST_ROW or has_loop(loop.body):
        return []
    inside, statements = made_in([loop]), walk(loop.body)
    # A window is filled before any check in the strip has run.
    has_checks = any(isinstance(s, Check) for s in statements)
    rows: dict[tuple[Memory, Position], dict[Load | Store, int]] = defaultdict(dict)
    for s in (each for each in loop.body if isinstance(each, (Load, Store))):
        row = _row_of(s, loop, lanes)
        if row and inside.isdisjoint(values_of(*row[0])) and (not has_checks or in_range(s.memory, s.at)):
            rows[s.memory, row[0]][s] = row[1]

    def is_sound(window: Window) -> bool:
        offsets, stored = window.offsets.values(), window.stored
        accesses = [s for s in statements if isinstance(s, (Load, Store)) and s.memory is window.memory]
        is_alone = len(accesses) == len(offsets) or all(isinstance(s, Load) for s in accesses)
        has_gaps = bool(stored) and max(stored) - min(stored) >= len(stored)
        return is_alone and not has_gaps and max(offsets) - min(offsets) <= _WIDEST_REACH

    return list(filter(is_sound, (Window(*row, offsets) for row, offsets in rows.items())))


def _moved(window: Window, room: Memory, first: Dim, count: Dim, offsets: set[int], how: str) -> For:
    """The loop that takes a strip "in" to its room, or "out" of it, or that "adds" it to the row."""
    b, index = Builder(), loop_index(length := count + max(offsets) - min(offsets))
    place = symbol(index) + min(offsets)
    in_row, in_room = (*window.start[:-1], window.start[-1] + first + place), (place - min(window.offsets.values()),)
    if how == "in":
        b.store(room, in_room, b.load(window.memory, in_row))
    else:
        b.store(window.memory, in_row, b.load(room, in_room), add=how == "adds")
    return For(index, length, b.block, is_transposing=True)


def _in_strips(loop: For, found: list[Window]) -> Block:
    assert loop.count is not None
    b, before, after = Builder(), Builder(), Builder()
    strips, steps, place = in_strips(loop.count, _STRIP)
    first, count = place - symbol(steps.index), as_dim(steps.count)
    changed: dict[Statement, Statement] = {}
    for window in found:
        offsets = set(window.offsets.values())
        room = b.alloc(Memory(window.memory.dtype, (_STRIP + max(offsets) - min(offsets),)))
        # Of the stores; a load counts as None.
        adds = {s.add if isinstance(s, Store) else None for s in window.offsets}
        if adds == {True}:
            before.clear(room)
        elif adds != {False}:
            before.emit(_moved(window, room, first, count, offsets, "in"))
        if window.stored:
            after.emit(_moved(window, room, first, count, window.stored, "adds" if adds == {True} else "out"))
        for access, offset in window.offsets.items():
            changed[access] = replace(access, memory=room, at=(symbol(steps.index) + offset - min(offsets),))
    body = [Let(loop.index, "add", (first, symbol(steps.index))), *(changed.get(s, s) for s in loop.body)]
    loops = [*before.block, replace(steps, body=body), *after.block]
    for each in (strips := replace(strips, body=loops), *loops):
        assert isinstance(each, For)
        each.backwards = loop.backwards
    return [*b.block, strips]


def with_strips(block: Block, lanes: Lanes | None = None) -> Block:
    result: Block = []
    for s in block:
        if lanes and isinstance(s, For) and (found := windows(s, lanes)):
            result += _in_strips(s, found)
        else:
            inner = Lanes(s) if isinstance(s, For) and s.lanes > 1 and not s.is_search else lanes
            result.append(with_blocks(s, partial(with_strips, lanes=inner)))
    return result
