"""Differences, integrals and linear interpolation of samples."""

import math
from typing import Any

from gradmend.compiler.frontend.library.arithmetic import clip, isnan, maximum
from gradmend.compiler.frontend.library.axes import (
    aligned,
    along,
    as_int,
    flattened,
    one_axis,
    replaced,
    require_order,
    some_axes,
)
from gradmend.compiler.frontend.library.creation import zeros_like
from gradmend.compiler.frontend.library.indexing import gathered
from gradmend.compiler.frontend.library.joining import concatenate
from gradmend.compiler.frontend.library.precision import in_double, like
from gradmend.compiler.frontend.library.registry import Namespace, numpy, only
from gradmend.compiler.frontend.library.shapes import moveaxis
from gradmend.compiler.frontend.library.sorting import argsort, searchsorted
from gradmend.compiler.frontend.library.values import Traced, agreed, asarray, cast, expanded, floats, select
from gradmend.compiler.ir.sizes import minimum

_HEAD, _TAIL = slice(None, -1), slice(1, None)


@numpy()
def diff(a: Any, n: Any = 1, axis: Any = -1, prepend: Any = None, append: Any = None) -> Traced:
    x = asarray(a)
    axis, n = one_axis(axis, x.ndim), as_int(n)
    if n < 0:
        raise ValueError(f"order must be non-negative but got {n}")
    parts = [asarray(part) for part in (prepend, x, append) if part is not None]
    if len(parts) > 1 and n:
        x = concatenate([part if part.shape else expanded(part, replaced(x.shape, axis, 1)) for part in parts], axis)
    for _ in range(n):
        later, earlier = along(x, axis, _TAIL), along(x, axis, _HEAD)
        x = later != earlier if x.kind == "bool" else later - earlier
    return x


@numpy()
def ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Traced:
    steps = diff(flattened(asarray(ary)))
    return concatenate([cast(part, steps.dtype) for part in (to_begin, steps, to_end) if part is not None], None)


def _slopes(f: Traced, spacing: Traced, edge_order: int) -> Traced:
    """Along the last axis. Each slope is that of the parabola through three neighbours."""
    require_order(edge_order + 1, f.shape[-1], "Shape of array too small to calculate a numerical gradient")
    if not spacing.shape and edge_order == 1:
        inner = (f[..., 2:] - f[..., :-2]) / 2
        return concatenate([diff(f[..., :2]), inner, diff(f[..., -2:])], -1) / spacing
    steps = diff(spacing) if spacing.shape else expanded(spacing, (f.shape[-1] - 1,))
    agreed(steps.shape[0] + 1, f.shape[-1], "when 1d, distances must match the length of the corresponding dimension")
    chords = diff(f) / steps
    bends = diff(chords) / (steps[1:] + steps[:-1])
    first, last = chords[..., :1], chords[..., -1:]
    if edge_order == 2:
        first, last = first - bends[..., :1] * steps[0], last + bends[..., -1:] * steps[-1]
    return concatenate([first, chords[..., :-1] + bends * steps[:-1], last], -1)


@numpy.under(like(0))()
def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    only("gradient: edge_order", edge_order, 1, 2)
    x = floats(f)
    axes, spacings = some_axes(axis, x.ndim), [floats(each) for each in varargs or (1.0,)]
    if len(spacings) == 1 and not spacings[0].shape:
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise TypeError("invalid number of arguments")
    slopes = tuple(
        moveaxis(_slopes(moveaxis(x, each, -1), spacing, edge_order), -1, each)
        for each, spacing in zip(axes, spacings, strict=True)
    )
    return slopes[0] if len(slopes) == 1 else slopes


def _strips(y: Any, x: Any, dx: Any, axis: Any) -> Traced:
    y = floats(y)
    if x is not None:
        x = asarray(x)
        dx = aligned(diff(x), axis, y.ndim) if x.ndim == 1 else diff(x, axis=axis)
    return (along(y, axis, _TAIL) + along(y, axis, _HEAD)) * dx / 2


_integrate = Namespace("scipy.integrate")


@_integrate()
@numpy("trapezoid trapz")
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Traced:
    return _strips(y, x, dx, axis).sum(axis)


@_integrate()
def cumulative_trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1, initial: Any = None) -> Traced:
    only("cumulative_trapezoid: initial", initial, None, 0)
    areas = _strips(y, x, dx, axis).cumsum(axis)
    return areas if initial is None else concatenate([zeros_like(along(areas, axis, slice(1))), areas], axis)


def segment(x: Traced, knots: Traced) -> tuple[Traced, Traced]:
    """The interval of `knots` that each `x` is in or nearest to, and how far along it `x` is."""
    agreed(minimum(knots.shape[0], 2), 2, "interpolation needs at least two points")
    index = clip(searchsorted(knots, x, "right") - 1, 0, knots.shape[0] - 2)
    start = gathered(knots, 0, index)
    width = gathered(knots, 0, index + 1) - start
    return index, select(width == 0, 1.0, (x - start) / select(width == 0, 1.0, width))


@numpy.under(in_double)()
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Traced:
    x, xp, fp = floats(x), floats(xp), floats(fp)
    if xp.ndim != 1 or fp.ndim != 1:
        raise ValueError("np.interp needs one-dimensional sample points and values")
    agreed(xp.shape[0], fp.shape[0], "fp and xp are not of the same length.")
    require_order(1, xp.shape[0], "array of sample points is empty")
    if period is not None:
        period, left, right = abs(period), None, None
        order = argsort(xp % period)
        x, xp, fp = x % period, (xp % period)[order], fp[order]
        xp, fp = concatenate([xp[-1:] - period, xp, xp[:1] + period]), concatenate([fp[-1:], fp, fp[:1]])
    if xp.shape[0] == 1:
        inside = select(isnan(x), x, fp[0])
    else:
        index, share = segment(x, xp)
        start = gathered(fp, 0, index)
        inside = start + share * (gathered(fp, 0, index + 1) - start)
    inside = select(x < xp[0], fp[0] if left is None else left, inside)
    return select(x > xp[-1], fp[-1] if right is None else right, inside)


@numpy()
def unwrap(p: Any, discont: Any = None, axis: Any = -1, *, period: Any = 2 * math.pi) -> Traced:
    x = floats(p)
    steps, half = diff(x, axis=axis), period / 2
    wrapped = (steps + half) % period - half
    wrapped = select((wrapped == -half) & (steps > 0), wrapped + period, wrapped)
    jumps = select(abs(steps) < (half if discont is None else maximum(discont, 0)), 0.0, wrapped - steps)
    return concatenate([along(x, axis, slice(1)), along(x, axis, _TAIL) + jumps.cumsum(axis)], axis)
