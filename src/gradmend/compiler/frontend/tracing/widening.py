"""A sum that starts as a scalar and becomes an array only if the data say so, as in `if near: force += pull`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from gradmend.compiler.frontend.dtypes import common_type
from gradmend.compiler.frontend.library import asarray
from gradmend.compiler.frontend.library.values import cast, expanded
from gradmend.compiler.frontend.tracing.arrays import StagedArray
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.layouts import Layout, MapDim, Mismatch, Number, Parts, Slot, layout_of
from gradmend.compiler.frontend.tracing.values import Widened
from gradmend.compiler.ir.types import BOOL


@dataclass(frozen=True)
class ScalarOrArray(Layout):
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
        if (either := scalar_or_array(self, other)) is None:
            raise Mismatch
        return either


def layout_of_widened(value: Widened) -> Layout:
    array = layout_of(value.array)
    assert isinstance(array, Number)
    return ScalarOrArray(array)


def scalar_or_array(a: Layout, b: Layout) -> Layout | None:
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
