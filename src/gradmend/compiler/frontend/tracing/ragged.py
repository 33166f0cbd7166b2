"""An array whose length on one axis varies. It lies at the start of a buffer that has room for the longest."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from gradmend.compiler.frontend.library.axes import replaced
from gradmend.compiler.frontend.tracing.arrays import StagedArray
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.layouts import (
    ANYTHING,
    IsFixed,
    Layout,
    MapDim,
    Mismatch,
    Number,
    Parts,
    Slot,
    bound_on,
    length_in,
    loaded,
)
from gradmend.compiler.frontend.tracing.room import require_room
from gradmend.compiler.frontend.tracing.rows import Rows, blank
from gradmend.compiler.frontend.tracing.values import NOTHING
from gradmend.compiler.ir import sizes
from gradmend.compiler.ir.graph import Value, whole
from gradmend.compiler.ir.sizes import Dim, Shape
from gradmend.compiler.ir.types import FLOAT64, INT


@dataclass(frozen=True)
class Ragged(Layout):
    """`longest` has the room on `axis`. If that `is_guess`, any length is taken, behind a check."""

    longest: Number
    axis: int
    is_guess: bool = False
    is_last_resort = True

    @property
    def room(self) -> Dim:
        return self.longest.shape[self.axis]

    def with_room(self, room: Dim, is_guess: bool) -> Ragged:
        return Ragged(replace(self.longest, shape=self.shape_at(room)), self.axis, is_guess)

    def shape_at(self, length: Dim) -> Shape:
        return replaced(self.longest.shape, self.axis, length)

    def slots(self) -> list[Slot]:
        return [((), INT), *self.longest.slots()]

    def _parts(self, value: Any) -> tuple[Dim, list[Any]]:
        parts: list[Any] = self.longest.spread(value)
        length = parts[0].shape[self.axis]
        if self.is_guess:
            require_room(length, self.room)
        return length, parts

    def _spread(self, value: Any) -> Parts:
        length, parts = self._parts(value)
        padded = [blank(*slot) for slot in self.longest.slots()]
        for room, part in zip(padded, parts, strict=True):
            StagedArray(room.storage, room.dtype, whole(part.shape))._assign(part)
        return [builder().lift(length), *padded]

    def gather(self, parts: Iterator[StagedArray]) -> Any:
        b, shape = builder(), self.shape_at(length_in(next(parts)._copied(), self.room))
        return self.longest.gather(b.from_value(b.emit("load", part.read(), index=whole(shape))) for part in parts)

    def store_in(self, buffers: list[Value], value: Any) -> None:
        if value is not NOTHING:
            b, (length, parts) = builder(), self._parts(value)
            for buffer, part in zip(buffers, [b.lift(length), *parts], strict=True):
                b.emit_effect("store", buffer, part.read(), index=whole(part.shape))

    def load_from(self, buffers: list[Value]) -> Any:
        shape = self.shape_at(length_in(loaded(buffers[0], ()), self.room))
        return self.longest.gather(loaded(buffer, shape) for buffer in buffers[1:])

    def with_dims(self, change: MapDim) -> Layout:
        return replace(self, longest=replace(self.longest, shape=tuple(map(change, self.longest.shape))))

    def bounded(self, is_fixed: IsFixed) -> Layout:
        return self.with_room(bound_on(self.room, is_fixed), self.is_guess)

    def joined(self, other: Ragged) -> Layout:
        if self.axis != other.axis or len(self.longest.shape) != len(other.longest.shape):
            raise Mismatch
        guess = self if self.is_guess else other if other.is_guess else None
        room = sizes.maximum(self.room, other.room) if guess is None else guess.room
        longest = self.with_room(room, False).longest.joined(other.with_room(room, False).longest)
        assert isinstance(longest, Number)
        return Ragged(longest, self.axis, guess is not None)


def of_either_length(a: Layout, b: Layout) -> Layout:
    """`join`, where the two are not of one class and shape."""
    # `out = []` before `out = np.append(out, value)`.
    sides = [Number((0,), FLOAT64, False) if each == Rows(ANYTHING, 0) else each for each in (a, b)]
    arrays = [each.longest if isinstance(each, Ragged) else each for each in sides]
    first, second = arrays
    if not (isinstance(first, Number) and isinstance(second, Number)) or len(first.shape) != len(second.shape):
        raise Mismatch
    axes = {axis for axis, size in enumerate(first.shape) if size != second.shape[axis]}
    axes |= {each.axis for each in sides if isinstance(each, Ragged)}
    if len(axes) != 1 or not builder().facts.lets_lengths_vary():
        raise Mismatch
    if Rows(ANYTHING, 0) in (a, b):
        builder().widened_types.add(list)
    (axis,) = axes
    one, other = (
        each if isinstance(each, Ragged) else Ragged(array, axis)
        for each, array in zip(sides, (first, second), strict=True)
    )
    return one.joined(other)
