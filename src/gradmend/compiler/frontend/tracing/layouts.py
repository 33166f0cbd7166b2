"""How a Python value is spread over arrays, so that it can leave a branch or go round a loop in buffers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from gradmend.compiler.frontend.dialect import Dialect, combined, either
from gradmend.compiler.frontend.dtypes import common_type, real_type, rounding_for
from gradmend.compiler.frontend.library import Complex, asarray
from gradmend.compiler.frontend.library.values import as_kind, cast, weakly
from gradmend.compiler.frontend.surface import Surface
from gradmend.compiler.frontend.tracing.arrays import StagedArray
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.facts import CannotRoll, Restart
from gradmend.compiler.frontend.tracing.values import NOTHING, UNBOUND, Maybe, OneOf, Widened, is_same, is_word, settled
from gradmend.compiler.ir.graph import Value, whole
from gradmend.compiler.ir.sizes import Dim, Shape, Sym, maximum, upper_bound, values_in
from gradmend.compiler.ir.types import BOOL, FLOAT64, INT, DType, held_as

Slot = tuple[Shape, DType]
# None stands for a part that nothing will read.
Parts = list[StagedArray | None]
MapDim = Callable[[Dim], Dim]
IsFixed = Callable[[Value], bool]

_SINGLE = np.finfo(np.float32)
_UNBOUNDED = "the size of an array depends on the data or the iteration"


class Mismatch(CannotRoll):
    """Two values that one variable may hold cannot share buffers."""

    def __init__(
        self, reason: str = "a variable changes its type or shape with the data or between iterations"
    ) -> None:
        super().__init__(reason)


class Layout:
    # Made only once capture lets lengths vary, when unrolling has failed already.
    is_last_resort = False

    def slots(self) -> list[Slot]:
        return []

    def spread(self, value: Any) -> Parts:
        """One array for each slot. The value's own layout is this one or a narrower."""
        return [None] * len(self.slots()) if value is NOTHING else self._spread(value)

    def _spread(self, value: Any) -> Parts:
        return []

    def gather(self, parts: Iterator[StagedArray]) -> Any:
        return NOTHING

    def with_dims(self, change: MapDim) -> Layout:
        return self

    def joined(self, other: Any) -> Layout:
        """With another of the same class."""
        return self

    def bounded(self, is_fixed: IsFixed) -> Layout:
        """A wider layout, whose sizes are made only of the values that `is_fixed` accepts."""
        return self

    def store_in(self, buffers: list[Value], value: Any) -> None:
        for buffer, part in zip(buffers, self.spread(value), strict=True):
            if part is not None:
                builder().emit_effect("store", buffer, part.read(), index=whole(buffer.shape))

    def load_from(self, buffers: list[Value]) -> Any:
        return self.gather(loaded(each, each.shape) for each in buffers)


def loaded(buffer: Value, shape: Shape) -> StagedArray:
    """The first `shape` elements."""
    b = builder()
    return b.from_value(b.emit("load", buffer, index=whole(shape)))


def bound_on(size: Dim, is_fixed: IsFixed) -> Dim:
    bound = upper_bound(size, is_fixed)
    if bound is None:
        raise Mismatch(_UNBOUNDED)
    return bound if bound == size else maximum(bound, 0)


def length_in(scalar: StagedArray, room: Dim) -> Dim:
    """A length that was loaded just now."""
    length = builder().size_of(scalar)
    for value in values_in(length):
        value.low, value.high = 0, room
    return length


ANYTHING = Layout()


@dataclass(frozen=True, eq=False)
class Constant(Layout):
    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and is_same(self.value, other.value)

    def __hash__(self) -> int:
        return 0

    def gather(self, parts: Iterator[StagedArray]) -> Any:
        return self.value

    def joined(self, other: Constant) -> Layout:
        if self != other:
            raise Mismatch("which Python object a variable holds depends on the data or the iteration")
        return self


@dataclass(frozen=True)
class Number(Layout):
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
        from gradmend.compiler.frontend.tracing.ragged import Ragged

        return Ragged(self, loose[0]).bounded(is_fixed)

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
class Word(Layout):
    """One of a few strings, members of an enum or functions, such as the state of a state machine."""

    words: tuple[Any, ...]

    def slots(self) -> list[Slot]:
        return [((), INT)] if len(self.words) > 1 else []

    def _spread(self, value: Any) -> Parts:
        if not isinstance(value, OneOf):
            return [builder().lift(self.words.index(value))] if self.slots() else []
        places = asarray([self.words.index(word) for word in value.words])
        return [value.place if value.words == self.words else places[value.place]]

    def gather(self, parts: Iterator[StagedArray]) -> Any:
        return OneOf(self.words, next(parts)._copied()) if self.slots() else self.words[0]

    def joined(self, other: Word) -> Layout:
        return Word(tuple(sorted({*self.words, *other.words}, key=repr)))


@dataclass(frozen=True)
class Group(Layout):
    """A tuple."""

    make: Callable[[Any], Any]
    items: tuple[Layout, ...]

    def slots(self) -> list[Slot]:
        return [slot for item in self.items for slot in item.slots()]

    def _spread(self, value: Any) -> Parts:
        return [part for item, each in zip(self.items, value, strict=True) for part in item.spread(each)]

    def gather(self, parts: Iterator[StagedArray]) -> Any:
        return self.make([item.gather(parts) for item in self.items])

    def with_dims(self, change: MapDim) -> Layout:
        return replace(self, items=tuple(item.with_dims(change) for item in self.items))

    def bounded(self, is_fixed: IsFixed) -> Layout:
        return replace(self, items=tuple(item.bounded(is_fixed) for item in self.items))

    def joined(self, other: Group) -> Layout:
        if self.make != other.make or len(self.items) != len(other.items):
            raise Mismatch
        return replace(self, items=tuple(map(join, self.items, other.items)))


@dataclass(frozen=True)
class Optional(Layout):
    inner: Layout
    absent: Any

    def slots(self) -> list[Slot]:
        return [((), BOOL), *self.inner.slots()]

    def _spread(self, value: Any) -> Parts:
        if isinstance(value, Maybe):
            return [value.tag, *self.inner.spread(value.value)]
        is_there = value is not self.absent
        return [builder().lift(is_there), *self.inner.spread(value if is_there else NOTHING)]

    def gather(self, parts: Iterator[StagedArray]) -> Any:
        return Maybe(next(parts)._copied(), self.inner.gather(parts), self.absent)

    def with_dims(self, change: MapDim) -> Layout:
        return replace(self, inner=self.inner.with_dims(change))

    def bounded(self, is_fixed: IsFixed) -> Layout:
        return replace(self, inner=self.inner.bounded(is_fixed))


def is_absent(value: Any) -> bool:
    return value is None or value is UNBOUND


def _as_optional(layout: Layout) -> tuple[Layout, set[Any]]:
    if isinstance(layout, Optional):
        return layout.inner, {layout.absent}
    if isinstance(layout, Constant) and is_absent(layout.value):
        return ANYTHING, {layout.value}
    return layout, set()


def join(a: Layout, b: Layout) -> Layout:
    """The narrowest layout that both fit."""
    if a is ANYTHING or b is ANYTHING or a == b:
        return b if a is ANYTHING else a
    (a, absent), (b, also_absent) = _as_optional(a), _as_optional(b)
    absent |= also_absent
    if len(absent) == 1:
        return Optional(join(a, b), *absent)
    if absent:
        raise Mismatch
    if type(a) is type(b) and not (isinstance(a, Number) and isinstance(b, Number) and a.shape != b.shape):
        return a.joined(b)
    from gradmend.compiler.frontend.tracing.ragged import of_either_length
    from gradmend.compiler.frontend.tracing.widening import scalar_or_array

    return scalar_or_array(a, b) or of_either_length(a, b)


def join_all(layouts: Iterator[Layout]) -> Layout:
    return reduce(join, layouts, ANYTHING)


def fits(narrow: Layout, wide: Layout) -> bool:
    try:
        return join(wide, narrow) == wide
    except Mismatch:
        return False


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
    if isinstance(value, list) and hasattr(value, "layout") and not hasattr(value, "maxlen"):
        layout: Layout = value.layout()
        return layout
    from gradmend.compiler.frontend.tracing import chains, pools, records, widening

    if isinstance(value, Widened):
        return widening.layout_of_widened(value)
    if isinstance(value, (pools.Row, chains.Chain)):
        return value.layout()
    if (fields := builder().attributes.get(id(value))) is not None and builder().facts.lets_lengths_vary():
        return records.layout_of_record(value, fields)
    return ANYTHING if value is NOTHING else Constant(value)


def _is_literal(value: Any) -> bool:
    if type(value) is float:
        return not math.isfinite(value) or not value or float(_SINGLE.tiny) <= abs(value) <= float(_SINGLE.max)
    return isinstance(value, StagedArray) and value.is_literal


def _is_numeric(value: Any) -> bool:
    return isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufc"


def _carried_over(convert: Callable[[Dim], Dim | None]) -> MapDim:
    def change(dim: Dim) -> Dim:
        converted = convert(dim)
        if converted is None:
            raise Mismatch(_UNBOUNDED)
        return converted

    return change


def remember(layout: Layout, *key: Any) -> None:
    """Note that a place needs a wider layout than its first value shows."""
    b = builder()
    if b.facts.is_news and any(shape for shape, _ in layout.slots()):
        # Sizes seen in a pass that is lost already may be wrong.
        raise Restart
    if b.facts.times_learnt(*key) >= 4:
        raise Mismatch
    layout = layout.bounded(b.inputs.sizes.__contains__)
    b.facts.learn(*key, value=layout.with_dims(_carried_over(b.inputs.portable)))


def recalled(layout: Layout, *key: Any) -> Layout:
    """`layout`, widened by what was noted for the place, if that applies here."""
    b = builder()
    noted = b.facts.get(*key)
    try:
        return layout if noted is None else join(layout, noted.with_dims(_carried_over(b.inputs.restored)))
    except Mismatch:
        return layout
