"""Reductions and running totals, spelt so that their derivatives are exact at zeros and ties."""

from typing import Any

import numpy as np

from gradmend.compiler.backends.framework import fusion, products
from gradmend.compiler.backends.framework.builder import DialectBuilder, along
from gradmend.compiler.ir.graph import Span, Value
from gradmend.compiler.ir.sizes import at_most, product
from gradmend.compiler.ir.types import BOOL, INT, DType

COMBINERS = {
    "sum": "add",
    "prod": "multiply",
    "max": "maximum",
    "min": "minimum",
    "any": "logical_or",
    "all": "logical_and",
}
# A framework with narrower integers takes this for the end of its own range.
WIDEST_INT = np.iinfo(np.int64).max
_LONGEST_UNKNOWN_AXIS = 2**30


def neutral(how: str, dtype: DType) -> Any:
    if how in ("max", "min"):
        top = {INT: WIDEST_INT, BOOL: True}.get(dtype, np.inf)
        return top if how == "min" else False if dtype == BOOL else -top
    return how in ("prod", "all")


def reduced(builder: DialectBuilder, x: Value, how: str, axes: tuple[int, ...]) -> Value:
    kept = tuple(dim for axis, dim in enumerate(x.shape) if axis not in axes)
    if x.kind == "bool":
        how = "any" if how in ("sum", "max", "any") else "all"
    if how == "sum":
        return products.total(builder, x, axes)
    if all(x.shape[axis] == 1 for axis in axes):
        return builder.reshape(x, kept)
    if builder.filling(x) == neutral(how, x.dtype):
        return builder.broadcast(builder.constant(neutral(how, x.dtype), x.dtype), kept)
    if how in ("any", "all") or (how != "prod" and all(at_most(1, x.shape[axis]) for axis in axes)):
        return fusion.reduced(builder, x, how, axes)
    rows = never_empty(builder, as_rows(builder, x, axes), how)
    return _product(builder, rows) if how == "prod" else builder.op("reduce", rows, how=how, axes=(len(kept),))


def as_rows(builder: DialectBuilder, x: Value, axes: tuple[int, ...]) -> Value:
    """`x` with `axes` merged into one, the last."""
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    moved = builder.transpose(x, [*kept, *sorted(axes)])
    return builder.reshape(moved, (*moved.shape[: len(kept)], product(moved.shape[len(kept) :])))


def never_empty(builder: DialectBuilder, rows: Value, how: str) -> Value:
    if at_most(1, rows.shape[-1]):
        return rows
    spare = builder.broadcast(builder.constant(neutral(how, rows.dtype), rows.dtype), (*rows.shape[:-1], 1))
    return builder.concatenate([rows, spare], len(rows.shape) - 1)


def _product(builder: DialectBuilder, rows: Value) -> Value:
    """By halves, because the frameworks' own second derivatives divide by the elements."""
    axis = len(rows.shape) - 1
    while isinstance(length := rows.shape[axis], int) and length > 1:
        half = length // 2
        spans = Span(0, 1, half), Span(half, 1, half), Span(2 * half, 1, length % 2)
        first, second, odd = (builder.load(rows, along(rows.shape, axis, span)) for span in spans)
        rows = builder.concatenate([builder.each("multiply", first, second), odd], axis)
    return builder.load(running(builder, rows, "prod", axis), along(rows.shape, axis, rows.shape[axis] - 1))


def running(builder: DialectBuilder, x: Value, how: str, axis: int) -> Value:
    if how == "sum" and x.kind != "bool":
        return builder.op("scan", x, how=how, axis=axis)
    length, reach = x.shape[axis], 1
    combine = COMBINERS[how if x.kind != "bool" else "any" if how in ("sum", "max") else "all"]
    places = builder.op("iota", size=length)
    while reach < (length if isinstance(length, int) else _LONGEST_UNKNOWN_AXIS):
        back = builder.each("subtract", places, builder.size(reach))
        earlier = builder.take(x, builder.each("maximum", back, builder.size(0)), axis)
        exists = builder.each("less_equal", builder.size(0), back)
        exists = builder.reshape(exists, (length, *(1,) * (len(x.shape) - axis - 1)))
        x, reach = builder.each("where", exists, builder.each(combine, earlier, x), x), 2 * reach
    return x
