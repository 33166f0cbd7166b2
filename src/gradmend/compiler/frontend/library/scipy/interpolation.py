"""`scipy.interpolate`."""

from functools import reduce
from importlib import import_module
from itertools import product
from operator import add, mul
from typing import Any

import numpy as np

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.library.axes import as_int, one_axis
from gradmend.compiler.frontend.library.calculus import segment
from gradmend.compiler.frontend.library.joining import stack
from gradmend.compiler.frontend.library.registry import Namespace, only
from gradmend.compiler.frontend.library.scipy.probing import constant, through_matrix
from gradmend.compiler.frontend.library.shapes import broadcast_arrays, moveaxis
from gradmend.compiler.frontend.library.sorting import argsort
from gradmend.compiler.frontend.library.values import Traced, asarray, doubles, floats, needed, require, select

interpolate = Namespace("scipy.interpolate")


def _before(x: Traced, values: Traced) -> Traced:
    """`x` with an axis of size 1 for each axis that `values` has more."""
    return x[(..., *[None] * (values.ndim - x.ndim))]


def _placed(values: Traced, rank: int, axis: int) -> Traced:
    """The first `rank` axes, which are the query's, moved to where the samples' axis was."""
    return moveaxis(values, range(rank), range(axis, axis + rank))


class Piecewise:
    """A polynomial on each interval, with `c` laid out as `PPoly`'s."""

    def __init__(self, c: Any, x: Any, extrapolate: Any, axis: int) -> None:
        self.c, self.x, self.extrapolate, self.axis = floats(c), floats(x), extrapolate, axis

    def __call__(self, x: Any, nu: int = 0) -> Traced:
        x, knots, degree = floats(x), self.x, len(self.c) - 1
        require(knots[0] < knots[-1], NotImplementedError, "descending breakpoints are not supported")
        if self.extrapolate == "periodic":
            x = knots[0] + (x - knots[0]) % (knots[-1] - knots[0])
        index = segment(x, knots)[0]
        result = 0 * self.c[0][index]
        for power in range(degree, as_int(nu) - 1, -1):
            factor = np.prod(np.arange(power, power - nu, -1))
            result = result * _before(x - knots[index], result) + factor * self.c[degree - power][index]
        if not self.extrapolate:
            result = select(_before((x < knots[0]) | (x > knots[-1]), result), np.nan, result)
        return _placed(result, x.ndim, self.axis)


@interpolate("CubicSpline")
def cubic_spline(x: Any, y: Any, axis: Any = 0, bc_type: Any = "not-a-knot", extrapolate: Any = None) -> Piecewise:
    only("CubicSpline: bc_type", bc_type, "not-a-knot", "natural", "clamped")
    knots, y = constant(x, "x"), doubles(y)

    def coefficients(rows: np.ndarray) -> np.ndarray:
        spline = import_module("scipy.interpolate").CubicSpline(knots, rows, -1, bc_type)
        return np.reshape(spline.c, (-1, len(rows))).T

    c = through_matrix(coefficients, moveaxis(y, axis, 0), 0)
    return Piecewise(c.reshape(4, -1, *c.shape[1:]), knots, extrapolate is None or extrapolate, one_axis(axis, y.ndim))


class Interpolator:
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
        only("interp1d: kind", kind, "linear", "slinear", "cubic", 1, 3)
        self.axis = one_axis(axis, floats(y).ndim)
        x, y = asarray(x), moveaxis(floats(y), axis, 0)
        if copy or not assume_sorted:
            x, y = x[order := argsort(x)], y[order]
        else:
            only("interp1d with `copy=False`: kind", kind, "linear", "cubic", 3)
        # Otherwise SciPy sees later writes to the caller's arrays, except in a spline's coefficients.
        self.x, self.shape, self.rows = x, y.shape, y.reshape(y.shape[0], -1) if y.ndim > 2 else y
        self.spline = (
            cubic_spline(needed(floats(x), "a cubic spline's `x`").copy(), y) if kind in ("cubic", 3) else None
        )
        self.extrapolates = isinstance(fill_value, str)
        self.raises = not self.extrapolates if bounds_error is None else bounds_error
        self.fills = fill_value if isinstance(fill_value, tuple) else (fill_value, fill_value)

    def __call__(self, x: Any) -> Traced:
        x = floats(x)
        if self.spline:
            result = self.spline(x)
        else:
            (index, share), y = segment(x, floats(self.x)), self.rows.reshape(self.shape)
            result = y[index]
            result = result + _before(share, result) * (y[index + 1] - result)
        for outside, fill in zip((x < self.x[0], x > self.x[-1]), self.fills, strict=True):
            if self.raises:
                require(~outside, ValueError, "A value in x_new is outside the interpolation range.")
            elif not self.extrapolates:
                result = select(_before(outside, result), fill, result)
        return _placed(result, x.ndim, self.axis)


def _of_interp1d(made: Any, x: Any) -> Traced:
    """One that SciPy made, from constants."""
    only("the interpolator", type(made).__name__, "interp1d")
    kind = made._spline.k if made._kind == "spline" else made._kind
    return Interpolator(made.x, made.y, kind, made.axis, bounds_error=made.bounds_error, fill_value=made.fill_value)(x)


class Grid:
    def __init__(
        self, points: Any, values: Any, method: str = "linear", bounds_error: bool = True, fill_value: Any = np.nan
    ) -> None:
        only("method", method, "linear")
        self.grid, self.values = [floats(line) for line in points], floats(values)
        self.bounds_error, self.fill_value = bounds_error, fill_value
        for line in self.grid:
            if not line[0] < line[-1]:
                raise Unsupported("a descending grid is not supported")

    def __call__(self, xi: Any) -> Traced:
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
        result = reduce(add, (value * _before(weight, value) for value, weight in values))
        if self.bounds_error:
            require(~outside, ValueError, "One of the requested xi is out of bounds")
        return result if self.fill_value is None else select(_before(outside, result), self.fill_value, result)


def _of_grid(made: Any, xi: Any) -> Traced:
    return Grid(made.grid, made.values, made.method, made.bounds_error, made.fill_value)(xi)


def _of_piecewise(made: Any, x: Any, nu: int = 0) -> Traced:
    only("the polynomial's basis", isinstance(made, import_module("scipy.interpolate").PPoly), True)
    return Piecewise(made.c, made.x, made.extrapolate, made.axis)(x, nu)


interpolate.update(
    {
        "interp1d": Interpolator,
        "RegularGridInterpolator": Grid,
        "interpn": lambda points, values, xi, method="linear", bounds_error=True, fill_value=np.nan: Grid(
            points, values, method, bounds_error, fill_value
        )(xi),
        "interp1d.__call__": _of_interp1d,
        "RegularGridInterpolator.__call__": _of_grid,
        "PPoly.__call__": _of_piecewise,
    }
)
