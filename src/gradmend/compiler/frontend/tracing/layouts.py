"""How a Python value is spread over arrays, so that it can leave a branch or go round a loop in buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from gradmend.compiler.frontend.library import asarray
from gradmend.compiler.frontend.tracing.arrays import StagedArray
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.facts import CannotRoll, Restart
from gradmend.compiler.frontend.tracing.values import NOTHING, UNBOUND, Maybe, OneOf, is_same
from gradmend.compiler.ir.bounds import upper_bound
from gradmend.compiler.ir.graph import Value, whole
from gradmend.compiler.ir.sizes import Dim, Shape, maximum, values_in
from gradmend.compiler.ir.types import BOOL, INT, DType

Slot = tuple[Shape, DType]
# None stands for a part that nothing will read.
Parts = list[StagedArray | None]
MapDim = Callable[[Dim], Dim]
IsFixed = Callable[[Value], bool]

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

    @property
    def is_empty_list(self) -> bool:
        return False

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
        """With another that is like it."""
        return self

    def joined_with_unlike(self, other: Layout) -> Layout | None:
        """With one that is not like it. None if this class knows of no layout that both fit."""
        return None

    def is_like(self, other: Layout) -> bool:
        return type(self) is type(other)

    def bounded(self, is_fixed: IsFixed) -> Layout:
        """A wider layout, whose sizes are made only of the values that `is_fixed` accepts."""
        return self

    def store_in(self, buffers: list[Value], value: Any) -> None:
        for buffer, part in zip(buffers, self.spread(value), strict=True):
            if part is not None:
                builder().emit_effect("store", buffer, part.read(), index=whole(buffer.shape))

    def load_from(self, buffers: list[Value]) -> Any:
        return self.gather(loaded(each, each.shape) for each in buffers)


def blank(shape: Shape, dtype: DType) -> StagedArray:
    b = builder()
    return b.from_value(b.emit("broadcast", b.constant(np.zeros((), dtype)), shape=shape))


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
    if a.is_like(b):
        return a.joined(b)
    if (either := a.joined_with_unlike(b) or b.joined_with_unlike(a)) is None:
        raise Mismatch
    return either


def join_all(layouts: Iterator[Layout]) -> Layout:
    return reduce(join, layouts, ANYTHING)


def fits(narrow: Layout, wide: Layout) -> bool:
    try:
        return join(wide, narrow) == wide
    except Mismatch:
        return False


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
    if b.facts.has_changed and any(shape for shape, _ in layout.slots()):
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
