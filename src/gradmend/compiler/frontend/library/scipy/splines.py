"""Piecewise polynomials and B-splines, differentiable in their coefficients and in the place."""

from __future__ import annotations

import math
from importlib import import_module
from typing import Any

import numpy as np

from gradmend.compiler.frontend.library.arithmetic import clip, sign
from gradmend.compiler.frontend.library.axes import aligned, as_int, one_axis
from gradmend.compiler.frontend.library.calculus import diff, segment
from gradmend.compiler.frontend.library.constants import Traceable
from gradmend.compiler.frontend.library.creation import zeros, zeros_like
from gradmend.compiler.frontend.library.joining import concatenate, stack
from gradmend.compiler.frontend.library.registry import only
from gradmend.compiler.frontend.library.scipy.systems import solve_bands, solve_sparse
from gradmend.compiler.frontend.library.shapes import broadcast_arrays, moveaxis
from gradmend.compiler.frontend.library.sorting import searchsorted
from gradmend.compiler.frontend.library.values import Traced, asarray, doubles, expanded, floats, require, select


def before(x: Traced, values: Traced) -> Traced:
    """`x` with an axis of size 1 for each axis that `values` has more."""
    return x[(..., *[None] * (values.ndim - x.ndim))]


def placed(values: Traced, rank: int, axis: int) -> Traced:
    """The first `rank` axes, which are the query's, moved to where the samples' axis was."""
    return moveaxis(values, range(rank), range(axis, axis + rank))


class Piecewise(Traceable):
    """A polynomial on each interval, with `c` laid out as `PPoly`'s."""

    def __init__(self, c: Any, x: Any, extrapolate: Any = None, axis: int = 0) -> None:
        self.c, self.x, self.axis = floats(c), floats(x), axis
        self.extrapolate = extrapolate is None or extrapolate

    def __call__(self, x: Any, nu: int = 0, extrapolate: Any = None) -> Traced:
        x, knots, degree = floats(x), self.x, len(self.c) - 1
        extrapolate = self.extrapolate if extrapolate is None else extrapolate
        require(knots[0] < knots[-1], NotImplementedError, "descending breakpoints are not supported")
        if extrapolate == "periodic":
            x = knots[0] + (x - knots[0]) % (knots[-1] - knots[0])
        index = segment(x, knots)[0]
        result = 0 * self.c[0][index]
        for power in range(degree, as_int(nu) - 1, -1):
            result = result * before(x - knots[index], result) + math.perm(power, nu) * self.c[degree - power][index]
        if not extrapolate:
            result = select(before((x < knots[0]) | (x > knots[-1]), result), np.nan, result)
        return placed(result, x.ndim, self.axis)

    def derivative(self, nu: int = 1) -> Piecewise:
        rows = [math.perm(len(self.c) - 1 - row, nu) * self.c[row] for row in range(len(self.c) - nu)]
        return Piecewise(stack(rows or [0 * self.c[0]]), self.x, self.extrapolate, self.axis)

    def antiderivative(self, nu: int = 1) -> Piecewise:
        if not nu:
            return self
        rows, areas = [row / (len(self.c) - place) for place, row in enumerate(self.c)], 0 * self.c[0]
        for row in rows:
            areas = (areas + row) * before(diff(self.x), row)
        start = concatenate([zeros_like(areas[:1]), areas[:-1].cumsum(0)])
        extrapolate = self.extrapolate != "periodic" and self.extrapolate
        return Piecewise(stack([*rows, start]), self.x, extrapolate, self.axis).antiderivative(nu - 1)

    def integrate(self, a: Any, b: Any) -> Traced:
        only("integrate: extrapolate", self.extrapolate, True, False)
        return self.antiderivative()(b) - self.antiderivative()(a)


class _Samples:
    def __init__(self, x: Any, y: Any, axis: Any) -> None:
        self.axis = one_axis(axis, doubles(y).ndim)
        self.x, self.y = doubles(x).copy(), moveaxis(doubles(y), axis, 0).copy()
        require(diff(self.x) > 0, ValueError, "`x` must be strictly increasing sequence.")
        self.widths = before(diff(self.x), self.y)
        self.chords = diff(self.y, axis=0) / self.widths

    def hermite(self, slopes: Traced, extrapolate: Any) -> Piecewise:
        bend = (slopes[:-1] + slopes[1:] - 2 * self.chords) / self.widths
        c = [bend / self.widths, (self.chords - slopes[:-1]) / self.widths - bend, slopes[:-1], self.y[:-1]]
        return Piecewise(stack(c), self.x, extrapolate, self.axis)


def cubic_hermite(x: Any, y: Any, dydx: Any, axis: Any = 0, extrapolate: Any = None) -> Piecewise:
    return _Samples(x, y, axis).hermite(moveaxis(doubles(dydx), axis, 0), extrapolate)


def _end_condition(kind: Any, h: Traced, chords: Traced, way: int) -> tuple[Any, Any, Traced]:
    """The equation for the slopes at an end and beside it. `h` and `chords` start from that end."""
    if isinstance(kind, str) and kind == "not-a-knot":
        if len(h) == 1:
            return 1.0, 0.0, chords[0]
        reach = h[0] + h[1]
        return h[1], reach, ((h[0] + 2 * reach) * h[1] * chords[0] + h[0] * h[0] * chords[1]) / reach
    order, value = {"clamped": (1, 0.0), "natural": (2, 0.0)}[kind] if isinstance(kind, str) else kind
    if order == 1:
        return 1.0, 0.0, expanded(doubles(value), chords[0].shape)
    return 2.0, 1.0, 3 * chords[0] - way * h[0] / 2 * doubles(value)


def cubic_spline(x: Any, y: Any, axis: Any = 0, bc_type: Any = "not-a-knot", extrapolate: Any = None) -> Piecewise:
    samples = _Samples(x, y, axis)
    h, widths, chords, count = diff(samples.x), samples.widths, samples.chords, len(samples.x)
    if isinstance(bc_type, str) and bc_type == "periodic":
        only("a periodic spline: whether it has more than three points", count > 3, True)
        rows, earlier = np.arange(count - 1), np.arange(-1, count - 2)
        columns = np.concatenate([earlier, rows, rows + 1]) % (count - 1)
        values = concatenate([h, 2 * (h[earlier] + h), h[earlier]])
        slopes = solve_sparse(
            count - 1, np.tile(rows, 3), columns, values, 3 * (widths * chords[earlier] + widths[earlier] * chords)
        )
        return samples.hermite(concatenate([slopes, slopes[:1]]), "periodic" if extrapolate is None else extrapolate)
    kinds = (bc_type, bc_type) if isinstance(bc_type, str) else bc_type
    first, last = _end_condition(kinds[0], h, chords, 1), _end_condition(kinds[1], h[::-1], chords[::-1], -1)
    if count == 3 and all(isinstance(kind, str) and kind == "not-a-knot" for kind in kinds):
        # The two conditions are one, and the parabola meets it.
        first, last = (1.0, 1.0, 2 * chords[0]), (1.0, 1.0, 2 * chords[1])
    bands = zeros((3, count))
    bands[0, 2:], bands[1, 1:-1], bands[2, :-2] = h[:-1], 2 * (h[:-1] + h[1:]), h[1:]
    bands[1, 0], bands[0, 1], bands[1, -1], bands[2, -2] = *first[:2], *last[:2]
    inner = 3 * (widths[1:] * chords[:-1] + widths[:-1] * chords[1:])
    return samples.hermite(solve_bands(1, 1, bands, concatenate([first[2][None], inner, last[2][None]])), extrapolate)


def pchip(x: Any, y: Any, axis: Any = 0, extrapolate: Any = None) -> Piecewise:
    samples = _Samples(x, y, axis)
    h, m = samples.widths, samples.chords
    if len(m) == 1:
        return samples.hermite(concatenate([m, m]), extrapolate)

    def end(h: Traced, m: Traced) -> Traced:
        slope = ((2 * h[0] + h[1]) * m[0] - h[0] * m[1]) / (h[0] + h[1])
        overshoots = (sign(m[0]) != sign(m[1])) & (abs(slope) > 3 * abs(m[0]))
        return select(sign(slope) != sign(m[0]), 0.0, select(overshoots, 3 * m[0], slope))[None]

    is_monotone, left, right = sign(m[1:]) * sign(m[:-1]) > 0, 2 * h[1:] + h[:-1], h[1:] + 2 * h[:-1]
    mean = (left + right) * m[:-1] * m[1:] / select(is_monotone, left * m[1:] + right * m[:-1], 1.0)
    return samples.hermite(concatenate([end(h, m), select(is_monotone, mean, 0.0), end(h[::-1], m[::-1])]), extrapolate)


def akima(x: Any, y: Any, axis: Any = 0, *, method: str = "akima", extrapolate: Any = None) -> Piecewise:
    only("Akima1DInterpolator: method", method, "akima", "makima")
    samples = _Samples(x, y, axis)
    m = samples.chords
    only("Akima1DInterpolator: whether it has more than two points", len(m) > 1, True)
    for _ in range(2):
        m = concatenate([2 * m[:1] - m[1:2], m, 2 * m[-1:] - m[-2:-1]])
    weights = abs(diff(m, axis=0)) + (abs(m[1:] + m[:-1]) / 2 if method == "makima" else 0.0)
    total = weights[2:] + weights[:-2]
    is_defined = total > 1e-9 * total.max()
    blend = (weights[2:] * m[1:-2] + weights[:-2] * m[2:-1]) / select(is_defined, total, 1.0)
    return samples.hermite(select(is_defined, blend, (m[3:] + m[:-3]) / 2), bool(extrapolate))


def _basis(knots: Traced, degree: int, x: Traced) -> tuple[Traced, list[Traced]]:
    """The first B-spline that is not zero at `x`, and the values of those that are not, by de Boor's recurrence."""
    last = clip(searchsorted(knots, x, "right") - 1, degree, len(knots) - degree - 2)
    values = [x * 0 + 1]
    for order in range(1, degree + 1):
        ends = [(knots[last + place + 1 - order], knots[last + place + 1]) for place in range(order)]
        shares = [value / (high - low) for value, (low, high) in zip(values, ends, strict=True)]
        falling = [share * (high - x) for share, (_, high) in zip(shares, ends, strict=True)]
        rising = [share * (x - low) for share, (low, _) in zip(shares, ends, strict=True)]
        values = [a + b for a, b in zip([*falling, 0.0], [0.0, *rising], strict=True)]
    return last - degree, values


def _differenced(knots: Traced, c: Traced, degree: int) -> Traced:
    """The coefficients of the derivative, whose knots lack the first and the last."""
    reach = knots[degree + 1 : -1] - knots[1 : -degree - 1]
    return diff(c, axis=0) * aligned(select(reach > 0, degree / select(reach > 0, reach, 1.0), 0.0), 0, c.ndim)


class BSpline(Traceable):
    """`beyond` is FITPACK's `ext`, or "nan" or "periodic"."""

    def __init__(self, t: Any, c: Any, k: Any, beyond: Any = 0, axis: int = 0) -> None:
        self.t, self.k, self.axis = doubles(t), as_int(k), axis
        self.c = doubles(c)[: len(self.t) - self.k - 1]
        self._beyond = {"extrapolate": 0, "zeros": 1, "raise": 2, "const": 3}.get(beyond, beyond)

    def __call__(self, x: Any, nu: int = 0, ext: Any = None) -> Traced:
        if nu or ext is not None:
            spline = self.derivative(nu)
            return BSpline(spline.t, spline.c, spline.k, self._beyond if ext is None else ext, self.axis)(x)
        x, low, high = doubles(x), self.t[self.k], self.t[-self.k - 1]
        outside = (x < low) | (x > high)
        if self._beyond == 2:
            require(~outside, ValueError, "x is out of the spline's bounds")
        x = (
            clip(x, low, high)
            if self._beyond == 3
            else low + (x - low) % (high - low)
            if self._beyond == "periodic"
            else x
        )
        first, values = _basis(self.t, self.k, x)
        terms = [self.c[first + place] for place in range(self.k + 1)]
        result = sum(term * before(value, term) for term, value in zip(terms, values, strict=True))
        if self._beyond in (1, "nan"):
            result = select(before(outside, result), 0.0 if self._beyond == 1 else np.nan, result)
        return placed(result, x.ndim, self.axis)

    def derivative(self, nu: int = 1, n: int | None = None) -> BSpline:
        t, c, k = self.t, self.c, self.k
        for _ in range(nu if n is None else n):
            t, c, k = (t[1:-1], _differenced(t, c, k), k - 1) if k else (t, 0 * c, k)
        return BSpline(t, c, k, 1 if self._beyond == 3 and k < self.k else self._beyond, self.axis)

    def antiderivative(self) -> BSpline:
        only("the antiderivative of a spline: what it does beyond its ends", self._beyond, 0, 1, 2, 3, "nan")
        t, k = self.t, self.k
        areas = (self.c * aligned((t[k + 1 :] - t[: -k - 1]) / (k + 1), 0, self.c.ndim)).cumsum(0)
        return BSpline(
            concatenate([t[:1], t, t[-1:]]), concatenate([zeros_like(areas[:1]), areas]), k + 1, self._beyond, self.axis
        )

    def integral(self, a: Any, b: Any) -> Traced:
        """FITPACK's, which takes the spline as zero beyond its ends."""
        return self.antiderivative()(b, ext=3) - self.antiderivative()(a, ext=3)

    def integrate(self, a: Any, b: Any) -> Traced:
        return self.integral(a, b) if self._beyond else self.antiderivative()(b) - self.antiderivative()(a)


def coefficients(x: np.ndarray, knots: np.ndarray, degree: int, y: Any) -> Traced:
    """Of the spline on `knots` through the points."""
    design = import_module("scipy.interpolate").BSpline.design_matrix(x, knots, degree).tocoo()
    return solve_sparse(len(x), design.row, design.col, asarray(design.data), doubles(y))


class Surface(Traceable):
    """A `RectBivariateSpline`, which is constant beyond its edges."""

    def __init__(self, knots: Any, c: Any, degrees: Any) -> None:
        self._knots, self._degrees = [doubles(each) for each in knots], tuple(degrees)
        self._c = doubles(c).reshape([len(t) - k - 1 for t, k in zip(self._knots, degrees, strict=True)])

    def ev(self, xi: Any, yi: Any, dx: int = 0, dy: int = 0) -> Traced:
        c, bases = self._c, []
        places = broadcast_arrays(doubles(xi), doubles(yi))
        for t, k, x, order in zip(self._knots, self._degrees, places, (dx, dy), strict=True):
            line = BSpline(t, c, k).derivative(order)
            bases.append(_basis(line.t, line.k, clip(x, t[0], t[-1])))
            c = line.c.T
        (row, across), (column, down) = bases
        return sum(c[row + i, column + j] * (a * b) for i, a in enumerate(across) for j, b in enumerate(down))

    def __call__(self, x: Any, y: Any, dx: int = 0, dy: int = 0, grid: bool = True) -> Traced:
        return self.ev(doubles(x).reshape(-1, 1), doubles(y).reshape(-1), dx, dy) if grid else self.ev(x, y, dx, dy)
