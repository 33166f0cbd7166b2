"""A sum that starts as a scalar and becomes an array only if the data say so, as in `if near: force += pull`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from gradmend.compiler.frontend.library import asarray
from gradmend.compiler.frontend.library.values import expanded, inexact
from gradmend.compiler.frontend.tracing.arrays import StagedArray
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.layouts import Layout, MapDim, Mismatch, Number, Parts, Slot, layout_of
from gradmend.compiler.frontend.tracing.values import Widened


@dataclass(frozen=True)
class ScalarOrArray(Layout):
    array: Number

    def slots(self) -> list[Slot]:
        return [((), "bool"), *self.array.slots()]

    def _spread(self, value: Any) -> Parts:
        if isinstance(value, Widened):
            return [value.is_array, value.array]
        return [builder().lift(bool(asarray(value).shape)), expanded(inexact(value), self.array.shape)]

    def gather(self, parts: Iterator[StagedArray]) -> Widened:
        return Widened(next(parts)._copied(), self.array.gather(parts))

    def with_dims(self, change: MapDim) -> Layout:
        return ScalarOrArray(replace(self.array, shape=tuple(map(change, self.array.shape))))

    def joined(self, other: ScalarOrArray) -> Layout:
        raise Mismatch


def layout_of_widened(value: Widened) -> Layout:
    array = layout_of(value.array)
    assert isinstance(array, Number)
    return ScalarOrArray(array)


def scalar_or_array(a: Layout, b: Layout) -> Layout | None:
    """`join`, if one side is a real scalar and the other an array of floats, or if either may be both."""
    sides = [each.array if isinstance(each, ScalarOrArray) else each for each in (a, b)]
    arrays = [each for each in sides if not (isinstance(each, Number) and each.is_real_scalar)]
    array = arrays[0] if arrays and arrays[0] == arrays[-1] else None
    if isinstance(array, Number) and array.shape and array.dtype.kind == "f" and builder().facts.lets_lengths_vary():
        return ScalarOrArray(array)
    return None
