"""How a list lies in buffers: its layout, the room that it needs, and the array that it makes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gradmend.compiler.frontend.library import Complex
from gradmend.compiler.frontend.library.joining import stack
from gradmend.compiler.frontend.library.values import cast
from gradmend.compiler.frontend.tracing.array_layouts import Number
from gradmend.compiler.frontend.tracing.arrays import StagedArray
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.layouts import (
    ANYTHING,
    Group,
    IsFixed,
    Layout,
    MapDim,
    Mismatch,
    Optional,
    Parts,
    Slot,
    blank,
    bound_on,
    join,
    length_in,
    loaded,
)
from gradmend.compiler.frontend.tracing.mixed import Places, places_of
from gradmend.compiler.frontend.tracing.room import require_room
from gradmend.compiler.frontend.tracing.values import NOTHING
from gradmend.compiler.ir import sizes
from gradmend.compiler.ir.graph import Span, Value, whole
from gradmend.compiler.ir.sizes import Dim
from gradmend.compiler.ir.types import FLOAT64, INT


@dataclass(frozen=True)
class Rows(Layout):
    """A list's items. If `ragged`, `length` is only a bound, or even a guess, and the true one has a slot."""

    item: Layout
    length: Dim
    ragged: bool = False
    is_guess: bool = False
    places: Places = ()

    @property
    def room(self) -> Dim:
        return self.length

    @property
    def is_empty_list(self) -> bool:
        return self == type(self)(ANYTHING, 0)

    def with_room(self, room: Dim, is_guess: bool) -> Rows:
        return type(self)(self.item, room, True, is_guess)

    def slots(self) -> list[Slot]:
        rows: list[Slot] = [((self.length, *shape), dtype) for shape, dtype in self.item.slots()]
        return [((), INT), *rows] if self.ragged else rows

    def _spread(self, value: Any) -> Parts:
        value.item_aliases.before_copying()
        count = value.length
        columns = value.columns_as(self.item, count)
        if not self.ragged:
            return list(columns)
        if self.is_guess:
            require_room(count, self.length)
        padded = [blank(*slot) for slot in self.slots()[1:]]
        for room, column in zip(padded, columns, strict=True):
            room.leading(Span(0, 1, count))._assign(column)
        return [builder().lift(count), *padded]

    def store_in(self, buffers: list[Value], value: Any) -> None:
        if not self.is_guess or value is NOTHING:
            super().store_in(buffers, value)
            return
        value.item_aliases.before_copying()
        b, count = builder(), value.length
        require_room(count, self.length)
        for buffer, part in zip(buffers, [b.lift(count), *value.columns_as(self.item, count)], strict=True):
            b.emit_effect("store", buffer, part.read(), index=whole(part.shape))

    def load_from(self, buffers: list[Value]) -> Any:
        """A guess is generous, so only the rows in use are moved."""
        if not self.is_guess:
            return super().load_from(buffers)
        count = length_in(loaded(buffers[0], ()), self.length)
        return type(self)(self.item, count).gather(loaded(each, (count, *each.shape[1:])) for each in buffers[1:])

    def bounded(self, is_fixed: IsFixed) -> Layout:
        rows = replace(self, item=self.item.bounded(is_fixed))
        if all(map(is_fixed, sizes.values_in(self.length))) or not builder().facts.lets_lengths_vary():
            return rows
        return rows.with_room(bound_on(self.length, is_fixed), self.is_guess)

    def with_dims(self, change: MapDim) -> Layout:
        return replace(self, item=self.item.with_dims(change), length=change(self.length))

    def joined(self, other: Rows) -> Layout:
        if self.is_guess or other.is_guess:
            return replace(self if self.is_guess else other, item=join(self.item, other.item))
        ragged = self.ragged or other.ragged or self.length != other.length
        rows = type(self)(join(self.item, other.item), sizes.maximum(self.length, other.length), ragged)
        if ragged or not (count := len(self.places or other.places)):
            return rows
        ours, theirs = (each.places or (each.item,) * count for each in (self, other))
        return replace(rows, places=places_of(list(map(join, ours, theirs))))


def columns_of(items: list[Any], item: Layout) -> list[StagedArray]:
    """One array for each slot of `item`, with a row for each of the `items`."""
    slots = item.slots()
    if len(slots) == 1 and isinstance(item, Number) and all(isinstance(each, (int, float)) for each in items):
        return [builder().from_known(np.array(items, slots[0][1]))]
    by_slot = zip(*(item.spread(each) for each in items), strict=True)
    return [
        stack([blank(*slot) if part is None else part for part in parts])
        for slot, parts in zip(slots, by_slot, strict=True)
    ]


def is_numeric(item: Layout) -> bool:
    if isinstance(item, Group):
        return all(map(is_numeric, item.items))
    return is_numeric(item.item) if isinstance(item, Rows) else isinstance(item, Number) or item.is_last_resort


def refers(item: Layout) -> bool:
    """Whether it may hold an object or a chain, which a copy of its slots would still share."""
    if isinstance(item, (Rows, Optional)):
        return refers(item.item if isinstance(item, Rows) else item.inner)
    return (
        any(map(refers, item.items))
        if isinstance(item, Group)
        else not isinstance(item, Number) and item is not ANYTHING
    )


def width_of(item: Layout) -> Dim:
    return sum(sizes.product(shape) for shape, _ in item.slots())


def holds_arrays(item: Layout) -> bool:
    return any(shape for shape, _ in item.slots())


def stacked(item: Layout, columns: Iterator[StagedArray], depth: int) -> Any:
    """What `np.array` makes of rows of `item`, whose columns have `depth` leading axes."""
    if isinstance(item, Rows) and not item.ragged:
        return stacked(item.item, columns, depth + 1)
    if isinstance(item, Group):
        return stack([stacked(each, columns, depth) for each in item.items], depth)
    if item is ANYTHING and depth == 1:
        return blank((0,), FLOAT64)
    if not isinstance(item, Number):
        raise Mismatch("a list of uneven or missing items is made into an array")
    first = next(columns)._copied()
    if item.dtype.kind == "c":
        first = Complex(first, next(columns)._copied())  # type: ignore[assignment]
    first.dtype = item.dtype
    if item.may_be_integer and item.dtype.kind == "f":
        builder().may_be_integers.add(first.read())
    if item.dtype.kind in "iu" and item.weak and depth == 1:
        builder().refuse_if_widened({"bi"}, "an array is made of what may be integers or a mask")
    return cast(first, np.promote_types(item.dtype, FLOAT64)) if item.may_be_weak else first
