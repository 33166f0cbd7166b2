"""Sorting and searching. The order carries no gradient; the sorted values carry their own."""

from typing import Any

import numpy as np

from gradmend.compiler.frontend.engine import bind
from gradmend.compiler.frontend.library.arithmetic import isnan, less, less_equal, minimum
from gradmend.compiler.frontend.library.axes import with_axis
from gradmend.compiler.frontend.library.creation import zeros
from gradmend.compiler.frontend.library.indexing import assign, gathered
from gradmend.compiler.frontend.library.joining import concatenate
from gradmend.compiler.frontend.library.registry import method, numpy, only
from gradmend.compiler.frontend.library.selection import take, take_along_axis
from gradmend.compiler.frontend.library.shapes import moveaxis
from gradmend.compiler.frontend.library.values import (
    INT,
    UINT,
    Traced,
    as_kind,
    asarray,
    detached,
    known,
    real_only,
    require,
    select,
)
from gradmend.compiler.ir.bounds import constant_bound
from gradmend.compiler.ir.sizes import at_most

# Up to this many, comparing with every element is quicker than bisection.
_FEW = 16
# The steps of a bisection in a table of unknown length. No memory holds a longer one.
_MOST_BITS = 40


@method()
@numpy()
def argsort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Traced:
    x, axis = with_axis(detached(real_only(a, "sorting")), axis)
    if x.dtype == UINT:
        x = bind("bitwise_xor", x, asarray(-(2**63)))
    return moveaxis(bind("argsort", moveaxis(as_kind(x, "i") if x.kind == "bool" else x, axis, -1)), -1, axis)


@numpy()
def sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Traced:
    return take_along_axis(a, argsort(a, axis), axis)


@method()
@numpy()
def argpartition(a: Any, kth: Any, axis: Any = -1, kind: str = "introselect") -> Traced:
    """NumPy promises no order on either side of `kth`, so a full sort is one of the right answers."""
    x, axis = with_axis(a, axis)
    require((asarray(kth) >= -x.shape[axis]) & (asarray(kth) < x.shape[axis]), ValueError, "kth is out of bounds")
    return argsort(x, axis)


@numpy()
def partition(a: Any, kth: Any, axis: Any = -1, kind: str = "introselect") -> Traced:
    return take_along_axis(a, argpartition(a, kth, axis), axis)


@numpy()
def lexsort(keys: Any, axis: Any = -1) -> Traced:
    first, *others = keys
    order = argsort(first, axis)
    for key in others:
        order = take_along_axis(order, argsort(take_along_axis(key, order, axis), axis), axis)
    return order


def _precedes(entry: Traced, value: Traced, side: str) -> Traced:
    """Whether `value` goes after `entry`, with NaN last."""
    before = less(entry, value) if side == "left" else less_equal(entry, value)
    if value.kind != "float":
        return before
    return before | (isnan(value) & ~isnan(entry) if side == "left" else isnan(value))


@method()
@numpy()
def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Traced:
    only("searchsorted: side", side, "left", "right")
    table, values = detached(a if sorter is None else take(a, sorter)), detached(v)
    if table.ndim != 1:
        raise ValueError("searchsorted needs a one-dimensional array to search")
    if (entries := known(table)) is not None and (sought := known(values)) is not None:
        return asarray(np.searchsorted(entries, sought, "left" if side == "left" else "right"))
    (size,) = table.shape
    if at_most(size, _FEW):
        return _precedes(table, values[..., None], side).sum(-1)
    most, count = constant_bound(size), zeros(values.shape, INT)
    # A table that may turn out empty still needs an entry to look at.
    first = 0 if at_most(1, size) else 1
    table = concatenate([zeros(1, table.dtype), table]) if first else table
    for bit in reversed(range(_MOST_BITS if most is None else most.bit_length())):
        further = minimum(count + 2**bit, size)
        count = select(_precedes(gathered(table, 0, further + (first - 1)), values, side), further, count)
    return count


@numpy()
def digitize(x: Any, bins: Any, right: bool = False) -> Traced:
    bins, side = asarray(bins), "left" if right else "right"
    rising = searchsorted(bins, x, side)
    return select(bins[0] <= bins[-1], rising, bins.shape[0] - searchsorted(bins[::-1], x, side))


def top_k(x: Any, k: Any, axis: Any = -1, largest: bool = True) -> tuple[Traced, Traced]:
    """The values and positions of the `k` largest, in order, with the earlier of equals first."""
    x = asarray(x)
    keys = (-x if x.kind == "float" else ~x) if largest else x
    order = take(argsort(keys, axis), np.arange(k), axis)
    return take_along_axis(x, order, axis), order


method.update(
    {
        "sort": lambda a, axis=-1, kind=None, *, stable=None: assign(a, sort(a, axis)),
        "partition": lambda a, kth, axis=-1: assign(a, partition(a, kth, axis)),
    }
)
