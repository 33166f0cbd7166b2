"""The distributions of `scipy.stats`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.library.activations import normal_cdf, sigmoid, softplus
from gradmend.compiler.frontend.library.arithmetic import clip
from gradmend.compiler.frontend.library.creation import eye, zeros
from gradmend.compiler.frontend.library.decompositions import cholesky, mirrored
from gradmend.compiler.frontend.library.linalg import inv
from gradmend.compiler.frontend.library.matrices import diagonal
from gradmend.compiler.frontend.library.registry import Namespace, only
from gradmend.compiler.frontend.library.rounding import floor
from gradmend.compiler.frontend.library.scipy.special import (
    betaln,
    by_values,
    erf,
    erfinv,
    gammaln,
    log_ndtr,
    logit,
    ndtri,
    xlog1py,
    xlogy,
)
from gradmend.compiler.frontend.library.shapes import at_least
from gradmend.compiler.frontend.library.transcendental import arctan, exp, expm1, log, log1p, tan
from gradmend.compiler.frontend.library.values import Traced, doubles, select

Formula = Callable[..., Traced]
stats = Namespace("scipy.stats")
_LOG_ROOT_TAU = math.log(math.tau) / 2
_gammainc, _gammaincc, _gammaincinv = map(by_values, ("gammainc", "gammaincc", "gammaincinv"))


@dataclass(frozen=True)
class Family:
    """Formulas in the standardised value and the shape parameters, for values inside the support."""

    log_density: Formula
    cdf: Formula | None = None
    ppf: Formula | None = None
    # The upper tail: left out for a symmetric family, and where `1 - cdf` loses nothing.
    sf: Formula | None = None
    logcdf: Formula | None = None
    shapes: str = ""
    support: tuple[float, float] = (-np.inf, np.inf)
    symmetric: bool = False
    discrete: bool = False


def _t(z: Traced, df: Traced) -> Traced:
    return gammaln((df + 1) / 2) - gammaln(df / 2) - log(df * math.pi) / 2 - (df + 1) / 2 * log1p(z * z / df)


def _gamma(z: Traced, a: Traced) -> Traced:
    return xlogy(a - 1, z) - z - gammaln(a)


def _binomial(k: Traced, n: Any, p: Traced) -> Traced:
    ways = gammaln(n + 1) - gammaln(k + 1) - gammaln(select(k > n, 0.0, n - k) + 1)
    return select(k > n, -np.inf, ways + xlogy(k, p) + xlog1py(n - k, -p))


def _weibull(z: Traced, c: Any) -> Traced:
    return log(c) + xlogy(c - 1, z) - z**c


_POSITIVE = (0, np.inf)
FAMILIES = {
    "norm": Family(lambda z: -z * z / 2 - _LOG_ROOT_TAU, normal_cdf, ndtri, logcdf=log_ndtr, symmetric=True),
    "logistic": Family(lambda z: -z - 2 * softplus(-z), sigmoid, logit, logcdf=lambda z: -softplus(-z), symmetric=True),
    "laplace": Family(
        lambda z: -abs(z) - math.log(2),
        lambda z: select(z > 0, 1 - exp(-z) / 2, exp(z) / 2),
        lambda q: select(q > 0.5, -log(2 - 2 * q), log(2 * q)),
        symmetric=True,
    ),
    "cauchy": Family(
        lambda z: -log1p(z * z) - math.log(math.pi),
        lambda z: 0.5 + arctan(z) / math.pi,
        lambda q: tan(math.pi * (q - 0.5)),
        symmetric=True,
    ),
    "t": Family(
        _t,
        lambda z, df: by_values("stdtr")(df, z),
        lambda q, df: by_values("stdtrit")(df, q),
        shapes="df",
        symmetric=True,
    ),
    "gumbel_r": Family(
        lambda z: -z - exp(-z),
        lambda z: exp(-exp(-z)),
        lambda q: -log(-log(q)),
        lambda z: -expm1(-exp(-z)),
        lambda z: -exp(-z),
    ),
    "uniform": Family(lambda z: 0 * z, lambda z: z, lambda q: q, support=(0, 1)),
    "expon": Family(lambda z: -z, lambda z: -expm1(-z), lambda q: -log1p(-q), lambda z: exp(-z), support=_POSITIVE),
    "halfnorm": Family(
        lambda z: math.log(2) - z * z / 2 - _LOG_ROOT_TAU,
        lambda z: erf(z * math.sqrt(0.5)),
        lambda q: erfinv(q) * math.sqrt(2),
        lambda z: 2 * normal_cdf(-z),
        support=_POSITIVE,
    ),
    "lognorm": Family(
        lambda z, s: select(z == 0, -np.inf, -((log(z) / s) ** 2) / 2 - log(s * z) - _LOG_ROOT_TAU),
        lambda z, s: normal_cdf(log(z) / s),
        lambda q, s: exp(s * ndtri(q)),
        lambda z, s: normal_cdf(-log(z) / s),
        lambda z, s: log_ndtr(log(z) / s),
        "s",
        _POSITIVE,
    ),
    "rayleigh": Family(
        lambda z: log(z) - z * z / 2,
        lambda z: -expm1(-z * z / 2),
        lambda q: (-2 * log1p(-q)) ** 0.5,
        lambda z: exp(-z * z / 2),
        support=_POSITIVE,
    ),
    "weibull_min": Family(
        _weibull,
        lambda z, c: -expm1(-(z**c)),
        lambda q, c: (-log1p(-q)) ** (1 / c),
        lambda z, c: exp(-(z**c)),
        shapes="c",
        support=_POSITIVE,
    ),
    "gamma": Family(
        _gamma,
        lambda z, a: _gammainc(a, z),
        lambda q, a: _gammaincinv(a, q),
        lambda z, a: _gammaincc(a, z),
        shapes="a",
        support=_POSITIVE,
    ),
    "chi2": Family(
        lambda z, df: _gamma(z / 2, df / 2) - math.log(2),
        lambda z, df: _gammainc(df / 2, z / 2),
        lambda q, df: 2 * _gammaincinv(df / 2, q),
        lambda z, df: _gammaincc(df / 2, z / 2),
        shapes="df",
        support=_POSITIVE,
    ),
    "beta": Family(
        lambda z, a, b: xlogy(a - 1, z) + xlog1py(b - 1, -z) - betaln(a, b),
        lambda z, a, b: by_values("betainc")(a, b, z),
        lambda q, a, b: by_values("betaincinv")(a, b, q),
        lambda z, a, b: by_values("betainc")(b, a, 1 - z),
        shapes="a b",
        support=(0, 1),
    ),
    "poisson": Family(lambda k, mu: xlogy(k, mu) - mu - gammaln(k + 1), shapes="mu", support=_POSITIVE, discrete=True),
    "bernoulli": Family(lambda k, p: _binomial(k, 1.0, p), shapes="p", support=(0, 1), discrete=True),
    "binom": Family(_binomial, shapes="n p", support=_POSITIVE, discrete=True),
    "nbinom": Family(
        lambda k, n, p: gammaln(n + k) - gammaln(k + 1) - gammaln(n) + n * log(p) + xlog1py(k, -p),
        shapes="n p",
        support=_POSITIVE,
        discrete=True,
    ),
}


class Distribution:
    """A family with its parameters, as SciPy's frozen distributions are."""

    def __init__(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        only("the distribution", name, *FAMILIES)
        self.family = family = FAMILIES[name]
        names = [*family.shapes.split(), "loc", *([] if family.discrete else ["scale"])]
        given = dict(zip(names, args, strict=False))
        if (
            len(args) > len(names)
            or set(kwargs) - set(names[len(args) :])
            or set(family.shapes.split()) - {*given, *kwargs}
        ):
            raise TypeError(f"the parameters of scipy.stats.{name} are {', '.join(names)}")
        given = {"loc": 0.0, "scale": 1.0} | given | kwargs
        self.loc, self.scale = doubles(given["loc"]), doubles(given["scale"])
        self.shapes = [doubles(given[each]) for each in family.shapes.split()]
        self.is_valid = self.scale > 0
        for each, value in zip(family.shapes.split(), self.shapes, strict=True):
            self.is_valid = (
                self.is_valid & (value >= 0 if family.discrete else value > 0) & ((each != "p") | (value <= 1))
            )

    def _checked(self, result: Traced) -> Traced:
        valid = self.is_valid._known()
        return result if valid is not None and valid.all() else select(self.is_valid, result, np.nan)

    def _within(self, formula: Formula | None, x: Any, below: float, above: float) -> Traced:
        if formula is None:
            raise Unsupported("this method of the distribution is not supported")
        z, (low, high) = (doubles(x) - self.loc) / self.scale, self.family.support
        if low == -np.inf:
            return self._checked(formula(z, *self.shapes))
        result = formula(clip(z, low, high), *self.shapes)
        return self._checked(select(z < low, below, select(z > high, above, result)))

    def logpdf(self, x: Any) -> Traced:
        return self._within(self.family.log_density, x, -np.inf, -np.inf) - log(self.scale)

    def pdf(self, x: Any) -> Traced:
        return exp(self.logpdf(x))

    def logpmf(self, k: Any) -> Traced:
        steps = doubles(k) - self.loc
        return select(floor(steps) < steps, -np.inf, self.logpdf(k))

    def pmf(self, k: Any) -> Traced:
        return exp(self.logpmf(k))

    def cdf(self, x: Any) -> Traced:
        return self._within(self.family.cdf, x, 0.0, 1.0)

    def sf(self, x: Any) -> Traced:
        if self.family.symmetric:
            return self.cdf(2 * self.loc - x)
        return self._within(self.family.sf, x, 1.0, 0.0) if self.family.sf else 1 - self.cdf(x)

    def logcdf(self, x: Any) -> Traced:
        return self._within(self.family.logcdf, x, -np.inf, 0.0) if self.family.logcdf else log(self.cdf(x))

    def logsf(self, x: Any) -> Traced:
        return self.logcdf(2 * self.loc - x) if self.family.symmetric else log(self.sf(x))

    def ppf(self, q: Any) -> Traced:
        if self.family.ppf is None:
            raise Unsupported("the quantiles of this distribution are not supported")
        q = doubles(q)
        return self._checked(
            select((q < 0) | (q > 1), np.nan, self.loc + self.scale * self.family.ppf(q, *self.shapes))
        )

    def isf(self, q: Any) -> Traced:
        return 2 * self.loc - self.ppf(q) if self.family.symmetric else self.ppf(1 - doubles(q))

    def __getattr__(self, name: str) -> Any:
        raise (AttributeError if name.startswith("_") else Unsupported)(f"a distribution's `.{name}` is not supported")


def _unfrozen(name: str, method: str, /, *args: Any, **kwargs: Any) -> Traced:
    first = args[0] if args else kwargs.pop(next((key for key in "xqk" if key in kwargs), "x"))
    return getattr(Distribution(name, *args[1:], **kwargs), method)(first)


def _frozen(method: str, frozen: Any, x: Any) -> Traced:
    only("a subclass of a distribution", type(frozen.dist).__module__.startswith("scipy.stats"), True)
    return getattr(Distribution(frozen.dist.name, *frozen.args, **frozen.kwds), method)(x)


_CONTINUOUS, _DISCRETE = ("pdf", "logpdf", "cdf", "logcdf", "sf", "logsf", "ppf", "isf"), ("pmf", "logpmf")
for _name, _family in FAMILIES.items():
    _methods = _DISCRETE if _family.discrete else _CONTINUOUS
    stats.update(
        {_name: partial(Distribution, _name)} | {f"{_name}.{m}": partial(_unfrozen, _name, m) for m in _methods}
    )
Namespace("scipy.stats._distn_infrastructure").update(
    {f"rv_continuous_frozen.{method}": partial(_frozen, method) for method in _CONTINUOUS}
    | {f"rv_discrete_frozen.{method}": partial(_frozen, method) for method in _DISCRETE}
)


class MultivariateNormal:
    def __init__(self, mean: Any = None, cov: Any = 1) -> None:
        spread = doubles(cov)
        self.mean = zeros(spread.shape[0] if spread.shape else 1) if mean is None else at_least(doubles(mean), 1)
        self.cov = mirrored(spread) if spread.ndim == 2 else spread * eye(self.mean.shape[0])

    def logpdf(self, x: Any) -> Traced:
        x, size, factor = doubles(x), self.mean.shape[0], cholesky(self.cov)
        whitened = ((x[..., None] if size == 1 and x.ndim < 2 else x) - self.mean) @ inv(factor).T
        return (
            -(whitened * whitened).sum(-1) / 2 - log(diagonal(factor)).sum() - doubles(size) * _LOG_ROOT_TAU
        ).squeeze()

    def pdf(self, x: Any) -> Traced:
        return exp(self.logpdf(x))


stats.update(
    {
        "multivariate_normal": lambda mean=None, cov=1: MultivariateNormal(mean, cov),
        "multivariate_normal.pdf": lambda x, mean=None, cov=1: MultivariateNormal(mean, cov).pdf(x),
        "multivariate_normal.logpdf": lambda x, mean=None, cov=1: MultivariateNormal(mean, cov).logpdf(x),
    }
)
Namespace("scipy.stats._multivariate").update(
    {
        "multivariate_normal_frozen.pdf": lambda frozen, x: MultivariateNormal(frozen.mean, frozen.cov).pdf(x),
        "multivariate_normal_frozen.logpdf": lambda frozen, x: MultivariateNormal(frozen.mean, frozen.cov).logpdf(x),
    }
)
