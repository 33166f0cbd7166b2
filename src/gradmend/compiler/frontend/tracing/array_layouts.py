"""The layouts of arrays and numbers, and which layout a value has."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gradmend.compiler.frontend.dialect import Dialect, combined, either
from gradmend.compiler.frontend.dtypes import common_type, real_type, rounding_for
from gradmend.compiler.frontend.library import Complex, asarray
from gradmend.compiler.frontend.library.axes import replaced
from gradmend.compiler.frontend.library.values import as_kind, cast, expanded, weakly
from gradmend.compiler.frontend.origins import offers
from gradmend.compiler.frontend.surface import Surface
from gradmend.compiler.frontend.tracing.arrays import StagedArray
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.layouts import (
    ANYTHING,
    Constant,
    Group,
    IsFixed,
    Layout,
    MapDim,
    Mismatch,
    Optional,
    Parts,
    Slot,
    Word,
    blank,
    bound_on,
    length_in,
    loaded,
)
from gradmend.compiler.frontend.tracing.room import require_room
from gradmend.compiler.frontend.tracing.values import NOTHING, Maybe, OneOf, Widened, is_word, settled
from gradmend.compiler.ir import sizes
from gradmend.compiler.ir.graph import Value, whole
from gradmend.compiler.ir.sizes import Dim, Shape, Sym, values_in
from gradmend.compiler.ir.types import BOOL, FLOAT64, INT, held_as

_SINGLE = np.finfo(np.float32)


class ArrayLayout(Layout):
    def joined_with_unlike(self, other: Layout) -> Layout:
        return _scalar_or_array(self, other) or _of_either_length(self, other)


@dataclass(frozen=True)
class Number(ArrayLayout):
    """An array or a scalar."""

    shape: Shape
    dtype: np.dtype[Any]
    weak: bool
    dialect: Dialect | None = None
    # A Python float that no arithmetic made, such as the `0.0` that starts a sum. It can take any precision.
    is_literal: bool = False
    # It may be a Python number, so an array of such items may be of double precision.
    may_be_weak: bool = False
    may_be_integer: bool = False

    @property
    def is_real_scalar(self) -> bool:
        return not self.shape and self.dtype.kind != "c"

    def slots(self) -> list[Slot]:
        return [(self.shape, held_as(real_type(self.dtype)))] * (2 if self.dtype.kind == "c" else 1)

    def _spread(self, value: Any) -> Parts:
        array = as_kind(value, self.dtype.kind)
        array = cast(array, self.dtype) if self.dtype.kind in "fc" else array
        return list[Any](array.parts) if isinstance(array, Complex) else [array]

    def gather(self, parts: Iterator[StagedArray]) -> Any:
        first = next(parts)._copied()
        if self.dtype.kind == "c":
            return weakly(Complex(first, next(parts)._copied()), self.weak)._in_dialect(self.dialect)
        first.dtype, first.is_literal = self.dtype, self.is_literal
        first.dialect = self.dialect
        if self.may_be_integer and first.storage.value is not None:
            builder().may_be_integers.add(first.storage.value)
        return settled(weakly(first, self.weak))

    def with_dims(self, change: MapDim) -> Layout:
        return replace(self, shape=tuple(map(change, self.shape)))

    def bounded(self, is_fixed: IsFixed) -> Layout:
        loose = [axis for axis, size in enumerate(self.shape) if not all(map(is_fixed, values_in(size)))]
        if not loose or not builder().facts.lets_lengths_vary():
            return self
        return Ragged(self, loose[0]).bounded(is_fixed)

    def is_like(self, other: Layout) -> bool:
        return isinstance(other, Number) and self.shape == other.shape

    def joined(self, other: Number) -> Layout:
        narrow, wide = sorted((self, other), key=lambda each: ("biufc".index(each.dtype.kind), not each.weak))
        differ_as_ints = wide.dtype.kind in "iu" and not narrow.weak and narrow.dtype != wide.dtype
        if (
            self.shape != other.shape
            or differ_as_ints
            or (narrow.dtype.kind == "b" != wide.dtype.kind and not narrow.weak)
        ):
            raise Mismatch
        if self.shape and self.dtype.kind != other.dtype.kind:
            raise Mismatch
        if narrow.weak and narrow.dtype.kind in "bi" and narrow.dtype.kind != wide.dtype.kind:
            builder().widened_types.add(bool if narrow.dtype.kind == "b" else int)
        builder().widened_kinds.add(narrow.dtype.kind + wide.dtype.kind)
        if wide.dtype.kind == "b" and narrow.weak != wide.weak:
            builder().widened_kinds.add("Bb")
        if wide.dtype.kind in "fc":
            may_be_integer = narrow.dtype.kind in "biu" or self.may_be_integer or other.may_be_integer
            return replace(self._joined_floats(other), may_be_integer=may_be_integer)
        dtype = narrow.dtype if wide.weak and wide.dtype.kind in "iu" and not narrow.weak else wide.dtype
        return Number(self.shape, dtype, self.weak and other.weak, self._dialect_with(other))

    def _dialect_with(self, other: Number) -> Dialect | None:
        return (either if self.shape else combined)(self.dialect, other.dialect)

    def _joined_floats(self, other: Number) -> Number:
        """A dtype that loses the digits of neither."""
        sides = (self, other)
        strong, weak = [each.dtype for each in sides if not each.weak], [each for each in sides if each.weak]
        kinds = "".join(each.dtype.kind for each in weak)
        dtype = common_type(strong, kinds)
        if any(map(rounding_for, strong)) and not all(each.dtype is dtype or each.is_literal for each in sides):
            raise Mismatch("the precision of a variable depends on the data or the iteration")
        is_computed = any(each.dtype.kind in "fc" and not each.is_literal for each in weak)
        if not strong or (is_computed and real_type(dtype) != FLOAT64):
            # As a Python number it still adopts the precision of what it meets.
            return Number((), common_type((), kinds + dtype.kind), True, is_literal=not strong and not is_computed)
        may_be_weak = real_type(dtype) != FLOAT64 and any(each.weak or each.may_be_weak for each in sides)
        return Number(self.shape, dtype, False, self._dialect_with(other), may_be_weak=may_be_weak)


@dataclass(frozen=True)
class Ragged(ArrayLayout):
    """An array whose length on `axis` varies, at the start of a buffer with the shape of `longest`.

    If that room `is_guess`, any length is taken, behind a check.
    """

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


def _of_either_length(a: Layout, b: Layout) -> Layout:
    """`join`, where the two are not of one class and shape."""
    # `out = []` before `out = np.append(out, value)`.
    sides = [Number((0,), FLOAT64, False) if each.is_empty_list else each for each in (a, b)]
    arrays = [each.longest if isinstance(each, Ragged) else each for each in sides]
    first, second = arrays
    if not (isinstance(first, Number) and isinstance(second, Number)) or len(first.shape) != len(second.shape):
        raise Mismatch
    axes = {axis for axis, size in enumerate(first.shape) if size != second.shape[axis]}
    axes |= {each.axis for each in sides if isinstance(each, Ragged)}
    if len(axes) != 1 or not builder().facts.lets_lengths_vary():
        raise Mismatch
    if a.is_empty_list or b.is_empty_list:
        builder().widened_types.add(list)
    (axis,) = axes
    one, other = (
        each if isinstance(each, Ragged) else Ragged(array, axis)
        for each, array in zip(sides, (first, second), strict=True)
    )
    return one.joined(other)


@dataclass(frozen=True)
class ScalarOrArray(ArrayLayout):
    """A sum that starts as a scalar and becomes an array only if the data say so, as in `if near: force += pull`."""

    array: Number

    def slots(self) -> list[Slot]:
        return [((), BOOL), *self.array.slots()]

    def _spread(self, value: Any) -> Parts:
        if isinstance(value, Widened):
            return [value.is_array, value.array]
        return [builder().lift(bool(asarray(value).shape)), expanded(cast(value, self.array.dtype), self.array.shape)]

    def gather(self, parts: Iterator[StagedArray]) -> Widened:
        return Widened(next(parts)._copied(), self.array.gather(parts))

    def with_dims(self, change: MapDim) -> Layout:
        return ScalarOrArray(replace(self.array, shape=tuple(map(change, self.array.shape))))

    def joined(self, other: ScalarOrArray) -> Layout:
        if (either := _scalar_or_array(self, other)) is None:
            raise Mismatch
        return either


def _scalar_or_array(a: Layout, b: Layout) -> Layout | None:
    """`join`, if one side is a real scalar and the other an array of floats, or if either may be both."""
    sides = [each.array if isinstance(each, ScalarOrArray) else each for each in (a, b)]
    arrays: list[Any] = [each for each in sides if not (isinstance(each, Number) and each.is_real_scalar)]
    numbers = [each for each in sides if isinstance(each, Number)]
    if not arrays or len(numbers) < 2 or not builder().facts.lets_lengths_vary():
        return None
    if any(each.shape != arrays[0].shape or each.dtype.kind != "f" for each in arrays):
        return None
    dtype = common_type([each.dtype for each in numbers if not each.weak], "f")
    return ScalarOrArray(replace(arrays[0], dtype=dtype))


def layout_of(value: Any) -> Layout:
    value = settled(value)
    if isinstance(value, (Surface, Sym, int, float, complex)) or _is_numeric(value):
        array = asarray(value)
        may_be_integer = isinstance(array, StagedArray) and array.storage.value in builder().may_be_integers
        return Number(array.shape, array.dtype, array.weak, array.dialect, _is_literal(value), False, may_be_integer)
    if isinstance(value, tuple):
        return Group(getattr(value, "_make", type(value)), tuple(map(layout_of, value)))
    if isinstance(value, Maybe):
        return Optional(layout_of(value.value), value.absent)
    if isinstance(value, str) or (is_word(value) and builder().facts.lets_lengths_vary()):
        return Word((value,))
    if isinstance(value, OneOf):
        return Word(value.words)
    if isinstance(value, Widened):
        array = layout_of(value.array)
        assert isinstance(array, Number)
        return ScalarOrArray(array)
    if offers(value, "layout") and not hasattr(value, "maxlen"):
        layout: Layout = value.layout()
        return layout
    if (fields := builder().attributes.get(id(value))) is not None and builder().facts.lets_lengths_vary():
        layout = fields.layout_of(value)
        return layout
    return ANYTHING if value is NOTHING else Constant(value)


def _is_literal(value: Any) -> bool:
    if type(value) is float:
        return not math.isfinite(value) or not value or float(_SINGLE.tiny) <= abs(value) <= float(_SINGLE.max)
    return isinstance(value, StagedArray) and value.is_literal


def _is_numeric(value: Any) -> bool:
    return isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufc"
