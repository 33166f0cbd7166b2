"""Extending arrays past their edges, and sliding windows over them."""

from typing import Any

import numpy as np

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.library.arithmetic import clip, minimum
from gradmend.compiler.frontend.library.axes import (
    aligned,
    along,
    as_shape,
    rank_of,
    replaced,
    require_order,
    some_axes,
)
from gradmend.compiler.frontend.library.creation import iota
from gradmend.compiler.frontend.library.indexing import gathered
from gradmend.compiler.frontend.library.joining import concatenate
from gradmend.compiler.frontend.library.quantiles import median
from gradmend.compiler.frontend.library.reductions import max_, mean, min_
from gradmend.compiler.frontend.library.registry import Namespace, numpy, only
from gradmend.compiler.frontend.library.rounding import floor, round_
from gradmend.compiler.frontend.library.shapes import moveaxis
from gradmend.compiler.frontend.library.values import (
    Traced,
    as_view,
    asarray,
    cast,
    contiguous,
    expanded,
    fresh,
    needed,
)
from gradmend.compiler.ir.sizes import Dim, maximum

_STATISTICS = {"maximum": max_, "minimum": min_, "mean": mean, "median": median}
_OPTIONS = {
    "constant": "constant_values",
    "linear_ramp": "end_values",
    "reflect": "reflect_type",
    "symmetric": "reflect_type",
    **dict.fromkeys(("edge", "wrap", "empty"), ""),
    **dict.fromkeys(_STATISTICS, "stat_length"),
}


def folded_in(places: Traced, size: Dim, mode: str) -> Traced:
    """The element that stands at each position, inside the axis or not, by one of `np.pad`'s modes."""
    if mode == "edge":
        return clip(places, 0, size - 1)
    if mode == "wrap":
        return places % size
    period = 2 * size if mode == "symmetric" else maximum(2 * size - 2, 1)
    places = places % period
    return minimum(places, period - (mode == "symmetric") - places)


def _between(x: Traced, axis: int, widths: tuple[Dim, Dim], fills: Any) -> Traced:
    before, after = (
        [expanded(cast(fill, x.dtype), replaced(x.shape, axis, width))] if width != 0 else []
        for fill, width in zip(fills, widths, strict=True)
    )
    return concatenate([*before, x, *after], axis)


def extended(x: Traced, axis: int, before: Dim, after: Dim, mode: str = "constant", value: Any = 0) -> Traced:
    """`x` padded along one axis. It is `x` itself if nothing is added."""
    if before == 0 and after == 0:
        return x
    if mode == "constant":
        return _between(x, axis % x.ndim, (before, after), (value, value))
    size = x.shape[axis]
    require_order(1, size, "can't extend an empty axis with a mode other than 'constant'")
    return gathered(x, axis % x.ndim, folded_in(iota(before + size + after) - before, size, mode))


def _pairs(given: Any, rank: int) -> list[list[Any]]:
    """What holds before and after each axis, from any of the forms that `np.pad` takes."""
    if not rank_of(given):
        return [[given, given]] * rank
    rows = [list(row) for row in given] if rank_of(given) == 2 else [list(given)]
    if len(rows) not in (1, rank) or any(len(row) not in (1, 2) for row in rows):
        raise ValueError(f"np.pad needs one or two values for each of {rank} axes")
    return [[row[0], row[-1]] for row in (rows * rank)[:rank]]


def _ramps(x: Traced, axis: int, widths: tuple[Dim, Dim], ends: list[Any]) -> list[Traced]:
    ramps = []
    for width, end, edge, step in zip(widths, ends, (slice(1), slice(-1, None)), (1, -1), strict=True):
        ramp = end + (along(x, axis, edge) - end) * aligned(iota(width)[::step] / maximum(width, 1), axis, x.ndim)
        ramps.append(ramp if x.kind == "float" else floor(ramp))
    return ramps


def _statistics(x: Traced, axis: int, mode: str, lengths: list[Any]) -> list[Traced]:
    first, last = lengths
    parts = (along(x, axis, slice(first)), along(x, axis, slice(None if last is None else -last, None)))
    values = [_STATISTICS[mode](part, axis, keepdims=True) for part in parts]
    return values if x.kind == "float" else [round_(value) for value in values]


def _odd_reflection(x: Traced, axis: int, widths: tuple[Dim, Dim], mode: str) -> Traced:
    for width in widths:
        if width > x.shape[axis] - (mode == "reflect"):
            raise Unsupported("an odd reflection that is wider than the array is not supported")
    mirrored, edges = (extended(x, axis, *widths, each) for each in (mode, "edge"))
    return 2 * edges - mirrored


@numpy()
def pad(array: Any, pad_width: Any, mode: Any = "constant", **kwargs: Any) -> Traced:
    only("pad: mode", mode, *_OPTIONS)
    if set(kwargs) - {_OPTIONS[mode]}:
        raise ValueError(f"unsupported keyword arguments for mode '{mode}': {set(kwargs) - {_OPTIONS[mode]}}")
    source = x = asarray(array)
    if isinstance(pad_width, dict):
        by_axis = dict(zip(some_axes(list(pad_width), x.ndim), pad_width.values(), strict=True))
        pad_width = [_pairs(by_axis.get(axis, 0), 1)[0] for axis in range(x.ndim)]
    option = kwargs.get(_OPTIONS[mode], None if mode in _STATISTICS else 0)
    for axis, (sides, values) in enumerate(zip(_pairs(pad_width, x.ndim), _pairs(option, x.ndim), strict=True)):
        before, after = as_shape(sides)
        if before == 0 and after == 0:
            continue
        if mode == "linear_ramp":
            x = _between(x, axis, (before, after), _ramps(x, axis, (before, after), values))
        elif mode in _STATISTICS:
            x = _between(x, axis, (before, after), _statistics(x, axis, mode, values))
        elif mode in ("constant", "empty"):
            x = _between(x, axis, (before, after), values)
        elif isinstance(option, str) and option == "odd":
            x = _odd_reflection(x, axis, (before, after), mode)
        else:
            x = extended(x, axis, before, after, mode)
    return fresh(x, source)


def windows(x: Traced, axis: int, width: Dim, step: int = 1) -> Traced:
    """Each run of `width` elements along `axis`, on a new last axis."""
    require_order(width, x.shape[axis], "window shape cannot be larger than input array shape")
    starts = iota((x.shape[axis] - width) // step + 1) * step
    return moveaxis(gathered(x, axis, starts[:, None] + iota(width)), axis + 1, -1)


_strides = Namespace("numpy.lib.stride_tricks")


@_strides()
def sliding_window_view(x: Any, window_shape: Any, axis: Any = None, *, writeable: bool = False) -> Traced:
    only("sliding_window_view: writeable", writeable, False)
    x = asarray(x)
    axes = range(x.ndim) if axis is None else [some_axes(each, x.ndim)[0] for each in np.atleast_1d(axis)]
    for each, width in zip(axes, as_shape(window_shape), strict=True):
        x = as_view(windows(x, each, width), x)
    return x


@_strides()
def as_strided(x: Any, shape: Any = None, strides: Any = None, *, writeable: bool = True) -> Traced:
    """A copy, read as if `x` were in C order. That is the layout that `.strides` reports."""
    x = asarray(x)
    if contiguous(x) is not x:
        raise Unsupported("as_strided of a view with gaps reads the memory of its base")
    steps = needed(x.strides if strides is None else strides, "a stride")
    if (steps % x.itemsize).any() or (steps < 0).any():
        raise Unsupported("strides that are negative or split an element are not supported")
    sizes = x.shape if shape is None else as_shape(shape)
    lines = (aligned(iota(size), axis, len(sizes)) for axis, size in enumerate(sizes))
    places = sum(line * int(step // x.itemsize) for line, step in zip(lines, steps, strict=True))
    return as_view(x.ravel()[places], x)
