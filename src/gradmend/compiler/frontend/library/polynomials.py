"""Polynomials: NumPy's `poly*` functions, highest power first, and the series of `numpy.polynomial`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gradmend.compiler.frontend.library.arithmetic import root_of_squares
from gradmend.compiler.frontend.library.axes import as_int
from gradmend.compiler.frontend.library.convolution import convolve
from gradmend.compiler.frontend.library.creation import eye, iota, ones, ones_like, zeros, zeros_like
from gradmend.compiler.frontend.library.decompositions import eig
from gradmend.compiler.frontend.library.joining import concatenate, stack
from gradmend.compiler.frontend.library.linalg import lstsq
from gradmend.compiler.frontend.library.padding import extended
from gradmend.compiler.frontend.library.precision import like, rounded_to
from gradmend.compiler.frontend.library.registry import Namespace, numpy, only
from gradmend.compiler.frontend.library.shapes import at_least
from gradmend.compiler.frontend.library.values import (
    Traced,
    asarray,
    cast,
    common_dtype,
    copy,
    doubles,
    floats,
    require,
    select,
)
from gradmend.compiler.ir.sizes import maximum


class Poly1d:
    """`np.poly1d` of differentiated coefficients: it can be evaluated, differentiated and integrated."""

    def __init__(self, c_or_r: Any) -> None:
        self.c = self.coef = self.coeffs = self.coefficients = at_least(c_or_r, 1)

    def __call__(self, val: Any) -> Traced:
        return polyval(self, val)

    def deriv(self, m: Any = 1) -> "Poly1d":
        return Poly1d(polyder(self.c, m))

    def integ(self, m: Any = 1, k: Any = 0) -> "Poly1d":
        return Poly1d(polyint(self.c, m, k))


@numpy("polyval poly1d.__call__")
def polyval(p: Any, x: Any) -> Traced:
    x = copy(x)
    result = zeros_like(x)
    for coefficient in at_least(p.coeffs if isinstance(p, (np.poly1d, Poly1d)) else p, 1):
        result = result * x + coefficient
    return result


@numpy()
def polyadd(a1: Any, a2: Any) -> Traced:
    a, b = at_least(a1, 1), at_least(a2, 1)
    size = maximum(a.shape[0], b.shape[0])
    return extended(a, 0, size - a.shape[0], 0) + extended(b, 0, size - b.shape[0], 0)


@numpy()
def polyder(p: Any, m: Any = 1) -> Traced:
    p = copy(p)
    for _ in range(as_int(m)):
        p = p[:-1] * (p.shape[0] - 1 - iota(p.shape[0] - 1))
    return p


@numpy()
def polyint(p: Any, m: Any = 1, k: Any = None) -> Traced:
    p, constants = copy(p), zeros(1) if k is None else at_least(k, 1)
    for step in range(as_int(m)):
        constant = constants if constants.shape == (1,) else constants[step][None]
        p = concatenate([p / (p.shape[0] - iota(p.shape[0])), constant])
    return p


@numpy.under(like(0))()
def poly(seq_of_zeros: Any) -> Traced:
    only("poly: ndim", asarray(seq_of_zeros).ndim, 1)
    only("poly: dtype", asarray(seq_of_zeros).dtype.kind, "f", "i")
    result = ones(1)
    for root in asarray(seq_of_zeros):
        result = convolve(result, [1.0, -root])
    return result


@numpy.under(rounded_to(0))()
def roots(p: Any) -> Traced:
    p = floats(p)
    only("roots: a zero at either end", bool((p[0] == 0) | (p[-1] == 0)), False)
    return eig(concatenate([-p[None, 1:] / p[0], eye(len(p) - 2, len(p) - 1)])).eigenvalues


# Each family's recurrence: `(a, b, c)` in `P[n + 1] = (a * x + b) * P[n] - c * P[n - 1]`.
FAMILIES: dict[str, Callable[[int], tuple[float, float, float]]] = {
    "polynomial.poly": lambda n: (1, 0, 0),
    "chebyshev.cheb": lambda n: (2 if n else 1, 0, 1),
    "legendre.leg": lambda n: ((2 * n + 1) / (n + 1), 0, n / (n + 1)),
    "hermite.herm": lambda n: (2, 0, 2 * n),
    "hermite_e.herme": lambda n: (1, 0, n),
    "laguerre.lag": lambda n: (-1 / (n + 1), (2 * n + 1) / (n + 1), n / (n + 1)),
}


def basis(family: str, x: Traced, degree: int) -> list[Traced]:
    """The polynomials of a family up to `degree`, at `x`."""
    terms = [ones_like(x)]
    for n in range(degree):
        a, b, c = FAMILIES[family](n)
        term = (x if (a, b) == (1, 0) else a * x + b) * terms[-1]
        terms.append(term - c * terms[-2] if n and c else term)
    return terms


@numpy()
def vander(x: Any, N: Any = None, increasing: bool = False) -> Traced:
    x = cast(x, common_dtype(asarray(x), asarray(np.int64(0))))
    powers = basis("polynomial.poly", x, (len(x) if N is None else as_int(N)) - 1)
    return stack(powers if increasing else powers[::-1], -1)


def _series(family: str, x: Any, c: Any, tensor: bool = True) -> Traced:
    x, c = floats(x), at_least(c, 1)
    c = c[(..., *[None] * x.ndim)] if tensor else c
    return sum(coefficient * term for coefficient, term in zip(c, basis(family, x, len(c) - 1), strict=True))


def _table(family: str, x: Any, deg: Any) -> Traced:
    return stack(basis(family, at_least(floats(x), 1), as_int(deg)), -1)


def _fit(family: str, x: Any, y: Any, deg: Any, rcond: Any = None, *, w: Any = None) -> Traced:
    table, y = _table(family, x, deg), floats(y)
    require(np.asarray(table.ndim == 2 and y.ndim in (1, 2)), TypeError, "expected 1D x, and 1D or 2D y")
    if w is not None:
        table, y = table * floats(w)[:, None], (y.T * w).T
    scale = root_of_squares((table * table).sum(0))
    scale = select(scale == 0, 1.0, scale)
    return (rounded_to(0, 1)(lstsq)(table / scale, y, rcond)[0].T / scale).T


def _evaluate(family: str, series: Any, arg: Any) -> Traced:
    shift, scale = series.mapparms()
    return _series(family, shift + scale * floats(arg), series.coef)


_polynomial = Namespace("numpy.polynomial")
_OF_A_FAMILY: dict[str, Callable[..., Traced]] = {"val": _series, "vander": _table, "fit": _fit}
for _name, _function in _OF_A_FAMILY.items():
    _polynomial.update({family + _name: partial(_function, family) for family in FAMILIES})


@_polynomial("Polynomial.__call__")
def _of_series(series: Any, arg: Any) -> Traced:
    """All the classes of series share this method."""
    module = type(series).__module__.rpartition(".")[2]
    return _evaluate(next(family for family in FAMILIES if family.startswith(f"{module}.")), series, arg)


numpy.update(
    {
        "poly1d": Poly1d,
        "polysub": lambda a1, a2: polyadd(a1, -asarray(a2)),
        "polymul": lambda a1, a2: convolve(a1, a2),
        "polyfit": lambda x, y, deg, rcond=None, *, w=None: _fit("polynomial.poly", doubles(x), y, deg, rcond, w=w)[
            ::-1
        ],
    }
)
