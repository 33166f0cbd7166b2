"""Arrays as sets. How long each result is depends on the data."""

from typing import Any

import numpy as np

from gradmend.compiler.frontend.library.arithmetic import isnan
from gradmend.compiler.frontend.library.axes import flattened, one_axis
from gradmend.compiler.frontend.library.creation import iota, zeros
from gradmend.compiler.frontend.library.indexing import gathered, true_positions
from gradmend.compiler.frontend.library.joining import concatenate
from gradmend.compiler.frontend.library.registry import numpy
from gradmend.compiler.frontend.library.selection import isin
from gradmend.compiler.frontend.library.sorting import argsort, lexsort
from gradmend.compiler.frontend.library.values import INT, Traced, asarray, detached, known, sampled


def _groups(x: Traced) -> list[Traced]:
    """For elements or rows: where each distinct one is first, which of those each is, and how many there are."""
    size, order = x.shape[0], argsort(x) if x.ndim == 1 else lexsort(x.T[::-1])
    ranked = gathered(detached(x), 0, order)
    before = gathered(ranked, 0, iota(size) - (iota(size) > 0))
    differs = (ranked != before) & ~isnan(before) if x.ndim == 1 else (ranked != before).any(1)
    is_new = (iota(size) == 0) | differs
    (starts,) = true_positions(is_new)
    inverse = zeros((size,), INT)
    inverse._scatter((order,), is_new.cumsum() - 1, False)
    ends = gathered(concatenate([starts, asarray(size)[None]]), 0, iota(starts.shape[0]) + 1)
    return [gathered(order, 0, starts), inverse, ends - starts]


@numpy()
def unique(
    ar: Any, return_index: bool = False, return_inverse: bool = False, return_counts: bool = False, axis: Any = None
) -> Any:
    x = asarray(ar)
    if known(detached(x)) is None and (axis is None or x.ndim == 1):
        first, inverse, counts = _groups(flattened(x))
        inverse = inverse.reshape(x.shape)
    elif known(detached(x)) is None and x.ndim == 2:
        first, inverse, counts = _groups(x.T if one_axis(axis, 2) else x)
    else:
        found = np.unique(sampled(x, "the length of np.unique's result"), True, True, True, axis)
        first, inverse, counts = map(asarray, found[1:])
    source, axis = (flattened(x), 0) if axis is None else (x, one_axis(axis, x.ndim))
    values = gathered(source, axis, first)
    asked = zip((first, inverse, counts), (return_index, return_inverse, return_counts), strict=True)
    extras = [extra for extra, is_wanted in asked if is_wanted]
    return (values, *extras) if extras else values


@numpy()
def setdiff1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Traced:
    kept = flattened(asarray(ar1)) if assume_unique else unique(ar1)
    return kept[isin(kept, ar2, invert=True)]


@numpy()
def intersect1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Traced:
    kept = unique(concatenate([ar1, asarray(ar2).reshape(-1)[:0]], None))
    return kept[isin(kept, ar2)]


@numpy()
def union1d(ar1: Any, ar2: Any) -> Traced:
    return unique(concatenate([ar1, ar2], None))
