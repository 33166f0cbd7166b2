"""Moves a time loop inside the loop over independent rows, where time is the arrays' last axis.

`x[:, t]` touches one element of each cache line. With a few rows at a time, the next steps find the rest still
there, and the threads share the rows once for the whole run.
"""

from __future__ import annotations

from dataclasses import replace

from gradmend.compiler.backends.loops.estimates import trips, volume
from gradmend.compiler.backends.loops.overlap import shared_sums
from gradmend.compiler.backends.loops.statements import (
    Alloc,
    Block,
    Check,
    For,
    If,
    Let,
    Load,
    Statement,
    Store,
    in_strips,
)
from gradmend.compiler.backends.loops.traversal import (
    has_loop,
    made_in,
    needs,
    reindexed,
    values_of,
    walk,
    with_blocks,
    written_in,
)
from gradmend.compiler.ir.sizes import linear_in

# Rows that go through time together, which fill the lanes and each other's waits.
_STRIP = 32
# Smaller arrays stay in the caches anyway.
_LEAST_VOLUME = 2**14


def _walks_columns(time: For, rows: For) -> bool:
    accesses = [s for s in walk(rows.body) if isinstance(s, (Load, Store)) and time.index in values_of(*s.at)]
    large = [s for s in accesses if rows.index in values_of(*s.at) and volume(s.memory.shape) >= _LEAST_VOLUME]
    steps = [(linear_in(s.at[-1], time.index) or (0,))[0] for s in large]
    return 2 * sum(step in (1, -1) for step in steps) > len(large)


def _rows_outside(time: For) -> For | None:
    *before, rows = time.body or [time]
    if rows is time or time.running or not isinstance(rows, For) or rows.running or rows.count is None:
        return None
    written = written_in([rows])
    if not all(isinstance(s, Let) or (isinstance(s, Load) and s.memory not in written) for s in before):
        return None
    if not made_in([time]).isdisjoint(values_of(rows.count)) or not _walks_columns(time, rows):
        return None
    swapped = replace(rows, body=[replace(time, body=[*before, *rows.body])])
    if shared_sums(swapped) is None:
        return None
    if has_loop(rows.body):
        return swapped
    # `reindexed` leaves these as they are.
    unchanged = (s for s in walk(rows.body) if isinstance(s, (Alloc, Check, If)))
    if trips(rows) < 2 * _STRIP or any(rows.index in needs(s) for s in unchanged):
        return None
    strips, steps, place = in_strips(rows.count, _STRIP)
    steps = replace(steps, body=reindexed(rows.body, rows.index, place))
    return replace(strips, body=[replace(time, body=[*before, steps])])


def with_rows_outside(block: Block) -> Block:
    def changed(s: Statement) -> Statement:
        return (isinstance(s, For) and _rows_outside(s)) or with_blocks(s, with_rows_outside)

    return list(map(changed, block))
