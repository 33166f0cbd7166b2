"""`scipy.special`."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.library import activations, reductions
from gradmend.compiler.frontend.library.arithmetic import equal, isfinite, isnan, sign
from gradmend.compiler.frontend.library.axes import as_int, reshaped
from gradmend.compiler.frontend.library.polynomials import basis
from gradmend.compiler.frontend.library.precision import in_double
from gradmend.compiler.frontend.library.registry import Namespace, only
from gradmend.compiler.frontend.library.scalar_math import gamma, gamma_sign
from gradmend.compiler.frontend.library.scipy.tabulated import tabulated
from gradmend.compiler.frontend.library.shapes import broadcast_arrays
from gradmend.compiler.frontend.library.transcendental import cbrt, exp, exp2, expm1, log, log1p, power, sqrt
from gradmend.compiler.frontend.library.ufuncs import ufunc
from gradmend.compiler.frontend.library.values import (
    Traced,
    doubles,
    floats,
    known,
    primitive,
    real_only,
    select,
)

MODULE = "scipy.special"
special = Namespace(MODULE)
_ufunc = partial(ufunc, space=special)

erf, erfc, ndtri, gammaln, digamma = (
    _ufunc(names, 1)(partial(primitive, names.split()[0]))
    for names in ("erf", "erfc", "ndtri", "gammaln", "digamma psi")
)


@_ufunc()
def erfcx(x: Any) -> Traced:
    """Past 5 the product underflows in float32, and the continued fraction has converged."""
    x = floats(x)
    near, far = select(x < 5, x, 0.0), select(x < 5, 5.0, x)
    fraction = far
    for depth in range(16, 0, -1):
        fraction = far + depth / 2 / fraction
    return select(x < 5, exp(near * near) * erfc(near), 1 / math.sqrt(math.pi) / fraction)


@_ufunc()
def log_ndtr(x: Any) -> Traced:
    x = floats(x)
    below = select(x < 0, x, 0.0)
    tail = log(erfcx(below * -math.sqrt(0.5)) / 2) - below * below / 2
    return select(x < 0, tail, log1p(-activations.normal_cdf(select(x < 0, 0.0, -x))))


@_ufunc()
def erfinv(y: Any) -> Traced:
    """One Newton step restores the digits that `1 - y` loses near 0."""
    y = floats(y)
    rough = select(y < 0, 1.0, -1.0) * ndtri(select(y < 0, 1 + y, 1 - y) / 2) * math.sqrt(0.5)
    small = select(abs(y) < 0.5, rough, 0.0)
    return select(abs(y) < 0.5, small - (erf(small) - y) * exp(small * small) * (math.sqrt(math.pi) / 2), rough)


@_ufunc()
def logit(p: Any) -> Traced:
    return log(p) - log1p(-floats(p))


def _times(function: Callable[[Any], Traced], x: Any, y: Any) -> Traced:
    """`x * function(y)`, which is 0 where `x` is, even if `function(y)` is infinite."""
    vanishes = equal(x, 0) & ~isnan(y) & ~isfinite(function(y))
    return floats(x) * function(select(vanishes, 1.0, y))


xlogy = _ufunc("xlogy", 2)(partial(_times, log))
xlog1py = _ufunc("xlog1py", 2)(partial(_times, log1p))


@_ufunc()
def entr(x: Any) -> Traced:
    return select(floats(x) < 0, -np.inf, -xlogy(x, x))


@_ufunc()
def rel_entr(x: Any, y: Any) -> Traced:
    x, y = floats(x), floats(y)
    inside = (x > 0) & (y > 0)
    outside = select(isnan(x + y), np.nan, select((x == 0) & (y >= 0), 0.0, np.inf))
    return select(inside, x * log(select(inside, x, 1.0) / select(inside, y, 1.0)), outside)


@_ufunc()
def huber(delta: Any, r: Any) -> Traced:
    delta, r = floats(delta), floats(r)
    return select(delta < 0, np.inf, select(abs(r) <= delta, r * r / 2, delta * (abs(r) - delta / 2)))


@_ufunc()
def pseudo_huber(delta: Any, r: Any) -> Traced:
    delta, r = floats(delta), floats(r)
    return select(delta < 0, np.inf, r * r / (sqrt(1 + (r / delta) ** 2) + 1))


@_ufunc()
def exprel(x: Any) -> Traced:
    x = floats(x)
    small = abs(x) < 0.05
    series, safe = 1.0, select(small, 1.0, x)
    for order in range(9, 1, -1):
        series = 1 + x / order * series
    return select(small, series, expm1(safe) / safe)


def _boxcox(logarithm: Traced, lmbda: Any) -> Traced:
    at_zero = logarithm == -np.inf
    finite = select(at_zero, 0.0, logarithm)
    return select(at_zero, select(floats(lmbda) > 0, -1 / floats(lmbda), -np.inf), finite * exprel(finite * lmbda))


@_ufunc()
def betaln(a: Any, b: Any) -> Traced:
    a, b = doubles(a), doubles(b)
    return gammaln(a) + gammaln(b) - gammaln(a + b)


def _gamma_ratio(above: list[Any], below: list[Any]) -> Traced:
    """A ratio of gamma functions, none of which need be finite as a float."""
    signs = math.prod(gamma_sign(floats(x)) for x in above + below)
    return signs * exp(sum(gammaln(doubles(x)) for x in above) - sum(gammaln(doubles(x)) for x in below))


@_ufunc()
def binom(n: Any, k: Any) -> Traced:
    return _gamma_ratio([doubles(n) + 1], [doubles(k) + 1, doubles(n) - k + 1])


@special.under(in_double)()
def comb(N: Any, k: Any, *, exact: bool = False) -> Traced:
    only("comb: exact", exact, False)
    n, k = floats(N), floats(k)
    return select((k <= n) & (k >= 0), binom(n, k), 0.0)


@special()
def factorial(n: Any, exact: bool = False) -> Traced:
    only("factorial: exact", exact, False)
    return select(floats(n) < 0, 0.0, gamma(floats(n) + 1))


@special()
def logsumexp(a: Any, axis: Any = None, b: Any = None, keepdims: bool = False, return_sign: bool = False) -> Any:
    if b is None and not return_sign:
        return reductions.logsumexp(a, axis, keepdims)
    x, weights = broadcast_arrays(floats(real_only(a, "logsumexp")), floats(1.0 if b is None else b))
    shift = reductions.finite_peak(select(weights == 0, -np.inf, x), axis)
    # An element with no weight may be too large to exponentiate.
    terms = weights * exp(select((weights == 0) & ~isfinite(exp(x - shift)), 0.0, x - shift))
    total = terms.sum(axis, keepdims=keepdims)
    result = log(abs(total) if return_sign else total) + reshaped(shift, total.shape)
    return (result, sign(total)) if return_sign else result


@special()
def polygamma(n: Any, x: Any) -> Traced:
    return digamma(x) if isinstance(n, int) and n == 0 else tabulated("polygamma", n, x)


def _orthogonal(family: str) -> Callable[[Any, Any], Traced]:
    def function(n: Any, x: Any) -> Traced:
        degree = known(n)
        if degree is None or degree.shape or degree.dtype.kind not in "iu" or degree < 0:
            raise Unsupported("the degree has to be one whole number")
        return basis(family, doubles(x), int(degree))[-1]

    return function


_ELEMENTWISE: dict[str, Callable[..., Traced]] = {
    "expit": activations.sigmoid,
    "log_expit": activations.log_sigmoid,
    "ndtr": activations.normal_cdf,
    "gamma": gamma,
    "rgamma": lambda x: gamma_sign(floats(x)) * exp(-gammaln(x)),
    "gammasgn": lambda x: gamma_sign(floats(x)),
    "loggamma": lambda x: select(real_only(floats(x), "loggamma") < 0, np.nan, gammaln(x)),
    "beta": lambda a, b: _gamma_ratio([a, b], [doubles(a) + b]),
    "poch": lambda z, m: _gamma_ratio([doubles(z) + m], [z]),
    "erfcinv": lambda y: ndtri(floats(y) / 2) * -math.sqrt(0.5),
    "kl_div": lambda x, y: rel_entr(x, y) - x + y,
    "boxcox": lambda x, lmbda: _boxcox(log(x), lmbda),
    "boxcox1p": lambda x, lmbda: _boxcox(log1p(x), lmbda),
    "expm1": expm1,
    "log1p": log1p,
    "exp2": exp2,
    "exp10": lambda x: power(10.0, x),
    "cbrt": cbrt,
}
_ORTHOGONAL = {
    "eval_legendre": _orthogonal("legendre.leg"),
    "eval_chebyt": _orthogonal("chebyshev.cheb"),
    "eval_hermite": _orthogonal("hermite.herm"),
    "eval_hermitenorm": _orthogonal("hermite_e.herme"),
    "eval_laguerre": _orthogonal("laguerre.lag"),
}
for _name, _function in _ELEMENTWISE.items():
    _ufunc(_name)(_function)
special.update(_ORTHOGONAL)
special.update(
    {
        "softmax": lambda x, axis=None: activations.softmax(x, axis),
        "log_softmax": lambda x, axis=None: activations.log_softmax(x, axis),
        "softplus": lambda x: activations.softplus(x),
        "multigammaln": lambda a, d: (
            d * (d - 1) / 4 * math.log(math.pi) + sum(gammaln(doubles(a) - step / 2) for step in range(as_int(d)))
        ),
    }
)
