"""A stable `argsort` along the last axis, by whichever way suits the keys."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gradmend.compiler.backends.loops.arrays import Lazy, copied, held_in, settled
from gradmend.compiler.backends.loops.builder import Builder
from gradmend.compiler.backends.loops.statements import If, Memory
from gradmend.compiler.ir.sizes import Dim, at_most, product
from gradmend.compiler.ir.types import INT

_LONGEST_RANKED = 100
# From this many keys on, NumPy's SIMD sort repays the call.
_FEWEST_CALLED_OUT = 400


def _precedes(b: Builder, p: Any, q: Any) -> Any:
    """NaN sorts last."""
    return b.op("logical_and", b.op("logical_not", b.op("less_equal", q, p)), b.op("equal", p, p))


def _sort_by_ranks(b: Builder, keys: Lazy, result: Memory) -> None:
    """Counts what comes before each element. That is more comparisons than merging, but they vectorise."""
    count = keys.shape[-1]
    with b.loops(keys.shape[:-1]) as row:
        ranks = b.alloc(Memory(INT, (count,), narrow=True))
        with b.loop(count) as place:
            own, rank = keys.at((*row, place)), b.cell(0, narrow=True)
            with b.loop(count) as other:
                key = keys.at((*row, other))
                ties_first = b.op(
                    "logical_and", b.op("less", other, place), b.op("logical_not", _precedes(b, own, key))
                )
                b.store(rank, (), b.op("to_int", b.op("logical_or", _precedes(b, key, own), ties_first)), add=True)
            b.store(ranks, (place,), b.load(rank))
        # Apart, since no analysis can see that the ranks differ.
        with b.loop(count) as place:
            b.store(result, (*row, b.load(ranks, (place,))), place)


def _merge(b: Builder, key: Callable[[Dim], Any], order: Memory, merged: Memory, low: Dim, width: Dim) -> None:
    (count,) = order.shape
    middle, high = (b.op("minimum", low + runs * width, count) for runs in (1, 2))
    cursors = b.cell(low), b.cell(middle)
    with b.loop(high - low) as step:
        left, right = map(b.load, cursors)
        first, second = (b.load(order, (b.op("minimum", place, count - 1),)) for place in (left, right))
        wins = b.op("logical_and", b.op("less", right, high), _precedes(b, key(second), key(first)))
        from_right = b.op("logical_or", b.op("less_equal", middle, left), wins)
        b.store(merged, (low + step,), b.op("where", from_right, second, first))
        b.store(cursors[0], (), left + 1 - b.op("to_int", from_right))
        b.store(cursors[1], (), right + b.op("to_int", from_right))


def _sort_by_merging(b: Builder, keys: Lazy, result: Memory) -> None:
    count = keys.shape[-1]
    with b.loops(keys.shape[:-1]) as row:
        order, merged = (b.alloc(Memory(INT, (count,))) for _ in range(2))
        b.fill(order, lambda at: at[0])
        run, unsorted = b.cell(1), b.cell(b.op("less", 1, count))
        with b.loop(None, unsorted):
            width = b.load(run)
            with b.loop(b.op("floor_divide", count + 2 * width - 1, 2 * width)) as pair:
                _merge(b, lambda place: keys.at((*row, place)), order, merged, 2 * width * pair, width)
            b.fill(order, lambda at: b.load(merged, at))
            b.store(run, (), 2 * width)
            b.store(unsorted, (), b.op("less", 2 * width, count))
        with b.loop(count) as place:
            b.store(result, (*row, place), b.load(order, (place,)))


def argsort(b: Builder, x: Lazy, callout: int) -> Lazy:
    keys, result = copied(b, x), b.alloc(Memory(INT, x.shape))
    if at_most(x.shape[-1], _LONGEST_RANKED):
        _sort_by_ranks(b, held_in(b, keys), result)
        return held_in(b, result)
    with b.aside() as merging:
        _sort_by_merging(b, held_in(b, keys), result)
    with b.aside() as calling:
        (order,) = b.call(callout, [copied(b, held_in(b, keys))], [(x.shape, INT)])
        b.fill(result, lambda at: b.load(order, at))
    b.emit(If(b.op("less", product(x.shape), _FEWEST_CALLED_OUT), merging, calling))
    return held_in(b, result)


def zeros_first(b: Builder, x: Lazy) -> Lazy:
    """For keys that are all 0 or 1, as when the positions of a mask are wanted."""
    keys, result = settled(b, x), b.alloc(Memory(INT, x.shape))
    with b.loops(x.shape[:-1]) as row:
        ones = b.cell(0)
        with b.loop(x.shape[-1]) as place:
            b.store(ones, (), keys.at((*row, place)), add=True)
        zeros, seen = x.shape[-1] - b.load(ones), b.cell(0)
        with b.loop(x.shape[-1]) as place:
            key, before = keys.at((*row, place)), b.load(seen)
            b.store(result, (*row, b.op("where", b.op("equal", key, 0), place - before, zeros + before)), place)
            b.store(seen, (), before + key)
    return held_in(b, result)
