"""`scipy.interpolate`."""

import pickle
from functools import reduce
from importlib import import_module
from itertools import product
from operator import add, mul
from typing import Any

import numpy as np

from gradmend.compiler.frontend.library.axes import one_axis
from gradmend.compiler.frontend.library.calculus import segment
from gradmend.compiler.frontend.library.constants import Traceable
from gradmend.compiler.frontend.library.joining import concatenate, stack
from gradmend.compiler.frontend.library.registry import Namespace, only
from gradmend.compiler.frontend.library.scipy import splines
from gradmend.compiler.frontend.library.scipy.probing import constant
from gradmend.compiler.frontend.library.scipy.splines import BSpline, before, placed
from gradmend.compiler.frontend.library.shapes import broadcast_arrays, moveaxis
from gradmend.compiler.frontend.library.sorting import argsort, searchsorted
from gradmend.compiler.frontend.library.values import Traced, asarray, floats, known, require, select
from gradmend.compiler.frontend.models import lifted

interpolate = Namespace("scipy.interpolate")
# The kinds of `interp1d` that give steps, each with the side that a step's own place belongs to.
_STEPS = {"nearest": "left", "nearest-up": "right", "previous": "right", "next": "left"}


class Interpolator(Traceable):
    def __init__(
        self,
        x: Any,
        y: Any,
        kind: Any = "linear",
        axis: Any = -1,
        copy: bool = True,
        bounds_error: Any = None,
        fill_value: Any = np.nan,
        assume_sorted: bool = False,
    ) -> None:
        only("interp1d: kind", kind, "linear", "slinear", "quadratic", "cubic", 1, 2, 3, *_STEPS)
        self.axis = one_axis(axis, floats(y).ndim)
        x, y = asarray(x), moveaxis(floats(y), axis, 0)
        if copy or not assume_sorted:
            x, y = x[order := argsort(x)], y[order]
        else:
            only("interp1d with `copy=False`: kind", kind, "linear", "cubic", 3)
        # Otherwise SciPy sees later writes to the caller's arrays, except in a spline's coefficients.
        self.x, self.shape, self.rows = x, y.shape, y.reshape(y.shape[0], -1) if y.ndim > 2 else y
        self.kind, self.spline = kind, splines.cubic_spline(x, y) if kind in ("cubic", 3) else None
        if kind in ("quadratic", 2):
            self.spline = make_interp_spline(x, y, 2)
        self.extrapolates = isinstance(fill_value, str)
        self.raises = not self.extrapolates if bounds_error is None else bounds_error
        self.fills = fill_value if isinstance(fill_value, tuple) else (fill_value, fill_value)

    def __call__(self, x: Any) -> Traced:
        x = floats(x)
        if self.spline is not None:
            result = self.spline(x)
        elif self.kind in _STEPS:
            result = self._stepped(x)
        else:
            (index, share), y = segment(x, floats(self.x)), self.rows.reshape(self.shape)
            result = y[index]
            result = result + before(share, result) * (y[index + 1] - result)
        for outside, fill in zip((x < self.x[0], x > self.x[-1]), self.fills, strict=True):
            if self.raises:
                require(~outside, ValueError, "A value in x_new is outside the interpolation range.")
            elif not self.extrapolates:
                result = select(before(outside, result), fill, result)
        return placed(result, x.ndim, self.axis)

    def _stepped(self, x: Traced) -> Traced:
        knots, is_rounded = floats(self.x), self.kind.startswith("nearest")
        edges = knots[1:] / 2 + knots[:-1] / 2 if is_rounded else knots[:-1] if self.kind == "next" else knots[1:]
        result = self.rows.reshape(self.shape)[searchsorted(edges, x, _STEPS[self.kind])]
        undefined = x < knots[0] if self.kind == "previous" else (x > knots[-1]) & (self.kind == "next")
        return select(before(undefined, result), np.nan, result)


class Grid(Traceable):
    def __init__(
        self, points: Any, values: Any, method: str = "linear", bounds_error: bool = True, fill_value: Any = np.nan
    ) -> None:
        only("method", method, "linear")
        self.grid, self.values = [floats(line) for line in points], floats(values)
        self.bounds_error, self.fill_value = bounds_error, fill_value
        for line in self.grid:
            require(line[0] < line[-1], NotImplementedError, "a descending grid is not supported")

    def __call__(self, xi: Any, method: str = "linear") -> Traced:
        only("method", method, "linear")
        if isinstance(xi, tuple) and len(xi) > 1:
            xi = floats(stack(broadcast_arrays(*xi), -1))
        else:
            xi = floats(xi[0] if isinstance(xi, tuple) else xi)
            xi = xi.reshape(-1, len(self.grid)) if xi.ndim == 1 else xi
        sides, outside = [], False
        for line, x in zip(self.grid, moveaxis(xi, -1, 0), strict=True):
            index, share = segment(x, line)
            sides.append([(index, 1 - share), (index + 1, share)])
            outside = outside | (x < line[0]) | (x > line[-1])
        corners = [tuple(zip(*corner, strict=True)) for corner in product(*sides)]
        values = [(self.values[index], reduce(mul, shares)) for index, shares in corners]
        result = reduce(add, (value * before(weight, value) for value, weight in values))
        if self.bounds_error:
            require(~outside, ValueError, "One of the requested xi is out of bounds")
        return result if self.fill_value is None else select(before(outside, result), self.fill_value, result)


def _scipy() -> Any:
    return import_module("scipy.interpolate")


@interpolate()
def make_interp_spline(x: Any, y: Any, k: int = 3, *, bc_type: Any = None, axis: Any = 0) -> Any:
    if bc_type is not None or (k == 3 and known(x) is None):
        only("make_interp_spline with `bc_type`: k", k, 3)
        only("make_interp_spline: bc_type", bc_type, None, "not-a-knot", "natural", "clamped", "periodic")
        return splines.cubic_spline(x, y, axis, bc_type or "not-a-knot")
    points, values = constant(x, "x"), moveaxis(floats(y), axis, 0)
    knots = _scipy().make_interp_spline(points, np.zeros(len(points)), k).t
    return BSpline(knots, splines.coefficients(points, knots, k, values), k, 0, one_axis(axis, values.ndim))


@interpolate()
def splrep(x: Any, y: Any, *, k: int = 3, s: Any = None) -> tuple[Any, Traced, int]:
    only("a smoothing spline chooses its knots by the data, so s", s, None, 0)
    points = constant(x, "x")
    knots = _scipy().splrep(points, np.zeros(len(points)), k=k, s=0)[0]
    return knots, concatenate([splines.coefficients(np.asarray(points), knots, k, y), np.zeros(k + 1)]), k


@interpolate("UnivariateSpline")
def _smoothing_spline(x: Any, y: Any, *, k: int = 3, s: Any = None, ext: Any = 0) -> BSpline:
    knots, c, _ = splrep(x, y, k=k, s=1 if s is None else s)
    return BSpline(knots, c, k, ext)


@interpolate("RectBivariateSpline")
def _surface(x: Any, y: Any, z: Any, *, kx: int = 3, ky: int = 3, s: Any = 0) -> splines.Surface:
    only("RectBivariateSpline: s", s, 0)
    lines = [np.asarray(constant(each, "the grid")) for each in (x, y)]
    knots = _scipy().RectBivariateSpline(*lines, np.zeros(list(map(len, lines))), kx=kx, ky=ky).get_knots()
    for line, t, k in zip(lines, knots, (kx, ky), strict=True):
        z = splines.coefficients(line, t, k, z).T
    return splines.Surface(knots, z, (kx, ky))


@interpolate()
def griddata(points: Any, values: Any, xi: Any, method: str = "linear", fill_value: Any = np.nan) -> Traced:
    only("griddata: method", method, "linear", "nearest")
    only("griddata: the number of axes of the values", floats(values).ndim, 1)
    weights = _scipy().griddata(constant(points, "points"), np.eye(len(values)), constant(xi, "xi"), method)
    return select(np.isnan(weights[..., 0]), fill_value, np.nan_to_num(weights) @ floats(values))


def _b_spline(t: Any, c: Any, k: Any, extrapolate: Any = True, axis: Any = 0) -> BSpline:
    beyond = {True: 0, False: "nan", "periodic": "periodic"}[extrapolate]
    return BSpline(t, moveaxis(floats(c), axis, 0), k, beyond, one_axis(axis, floats(c).ndim))


def _from_tck(tck: Any) -> Any:
    return BSpline(*tck) if isinstance(tck, (tuple, list)) else lifted(tck)


def is_modelled(value: Any) -> bool:
    return callable(value)


def contents_of(real: Any) -> list[Any]:
    try:
        return [pickle.dumps(real)]
    except (pickle.PicklingError, AttributeError, TypeError):
        # It equals nothing, so the function is traced again.
        return [object()]


def model_of(real: Any) -> Any:
    scipy = _scipy()
    if isinstance(real, scipy.PPoly):
        return splines.Piecewise(real.c, real.x, real.extrapolate, real.axis)
    if isinstance(real, scipy.BSpline):
        return _b_spline(real.t, np.moveaxis(real.c, 0, real.axis), real.k, real.extrapolate, real.axis)
    if isinstance(real, scipy.UnivariateSpline):
        knots, c, degree = real._eval_args
        return BSpline(knots, c, degree, real.ext)
    if isinstance(real, scipy.BivariateSpline):
        return splines.Surface(real.get_knots(), real.get_coeffs(), real.degrees)
    if isinstance(real, scipy.RegularGridInterpolator):
        return Grid(real.grid, real.values, real.method, real.bounds_error, real.fill_value)
    only("the interpolator", type(real).__name__, "interp1d")
    kind = real._spline.k if real._kind == "spline" else real._kind
    return Interpolator(real.x, real.y, kind, real.axis, bounds_error=real.bounds_error, fill_value=real.fill_value)


interpolate.update(
    {
        "interp1d": Interpolator,
        "RegularGridInterpolator": Grid,
        "interpn": lambda points, values, xi, method="linear", bounds_error=True, fill_value=np.nan: Grid(
            points, values, method, bounds_error, fill_value
        )(xi),
        "CubicSpline": splines.cubic_spline,
        "CubicHermiteSpline": splines.cubic_hermite,
        "PchipInterpolator": splines.pchip,
        "pchip_interpolate": lambda xi, yi, x, der=0, axis=0: splines.pchip(xi, yi, axis)(x, der),
        "Akima1DInterpolator": splines.akima,
        "PPoly": lambda c, x, extrapolate=None: splines.Piecewise(c, x, extrapolate),
        "BSpline": _b_spline,
        "InterpolatedUnivariateSpline": lambda x, y, *, k=3, ext=0: _smoothing_spline(x, y, k=k, s=0, ext=ext),
        "splev": lambda x, tck, der=0, ext=0: _from_tck(tck)(x, der, ext),
        "splint": lambda a, b, tck: _from_tck(tck).integral(a, b),
    }
)
