"""The formulas of the distributions of `scipy.stats`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gradmend.compiler.frontend.library.activations import normal_cdf, sigmoid, softplus
from gradmend.compiler.frontend.library.rounding import floor
from gradmend.compiler.frontend.library.scipy.special import (
    betaln,
    erf,
    erfinv,
    exprel,
    gammaln,
    log_ndtr,
    logit,
    ndtri,
    xlog1py,
    xlogy,
)
from gradmend.compiler.frontend.library.scipy.tabulated import tabulated
from gradmend.compiler.frontend.library.transcendental import arctan, exp, expm1, log, log1p, tan
from gradmend.compiler.frontend.library.values import Traced, select

Formula = Callable[..., Traced]
LOG_ROOT_TAU = math.log(math.tau) / 2
_gammainc, _gammaincc, _gammaincinv, _betainc, _betaincinv = (
    partial(tabulated, name) for name in ("gammainc", "gammaincc", "gammaincinv", "betainc", "betaincinv")
)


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
    # Its ends, or a function that gives them.
    support: Any = (-np.inf, np.inf)
    symmetric: bool = False
    discrete: bool = False
    # The shape parameters that may have either sign.
    signed: str = ""


def _t(z: Traced, df: Traced) -> Traced:
    return gammaln((df + 1) / 2) - gammaln(df / 2) - log(df * math.pi) / 2 - (df + 1) / 2 * log1p(z * z / df)


def _gamma(z: Traced, a: Traced) -> Traced:
    return xlogy(a - 1, z) - z - gammaln(a)


def _binomial(k: Traced, n: Any, p: Traced) -> Traced:
    ways = gammaln(n + 1) - gammaln(k + 1) - gammaln(select(k > n, 0.0, n - k) + 1)
    return select(k > n, -np.inf, ways + xlogy(k, p) + xlog1py(n - k, -p))


def _weibull(z: Traced, c: Any) -> Traced:
    return log(c) + xlogy(c - 1, z) - z**c


def _shrunk(z: Traced, c: Traced) -> Traced:
    """`log1p(c * z) / c`, which is smooth where `c` is zero."""
    u = c * z
    is_small = abs(u) < 1e-4
    safe = select(is_small, 1.0, u)
    return z * select(is_small, 1 - u * (1 / 2 - u * (1 / 3 - u / 4)), log1p(safe) / safe)


def _mass(a: Traced, b: Traced) -> Traced:
    """Of the standard normal distribution between `a` and `b`, from the nearer tail."""
    return select(a > 0, normal_cdf(-a) - normal_cdf(-b), normal_cdf(b) - normal_cdf(a))


def _binomial_cdf(k: Traced, n: Traced, p: Traced) -> Traced:
    return select(k >= n, 1.0, _betainc(select(k >= n, 1.0, floor(n - k)), k + 1, 1 - p))


_POSITIVE = (0, np.inf)
FAMILIES = {
    "norm": Family(lambda z: -z * z / 2 - LOG_ROOT_TAU, normal_cdf, ndtri, logcdf=log_ndtr, symmetric=True),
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
        lambda z, df: tabulated("stdtr", df, z),
        lambda q, df: tabulated("stdtrit", df, q),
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
        lambda z: math.log(2) - z * z / 2 - LOG_ROOT_TAU,
        lambda z: erf(z * math.sqrt(0.5)),
        lambda q: erfinv(q) * math.sqrt(2),
        lambda z: 2 * normal_cdf(-z),
        support=_POSITIVE,
    ),
    "lognorm": Family(
        lambda z, s: select(z == 0, -np.inf, -((log(z) / s) ** 2) / 2 - log(s * z) - LOG_ROOT_TAU),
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
        lambda z, a, b: _betainc(a, b, z),
        lambda q, a, b: _betaincinv(a, b, q),
        lambda z, a, b: _betainc(b, a, 1 - z),
        shapes="a b",
        support=(0, 1),
    ),
    "invgamma": Family(
        lambda z, a: select(z == 0, -np.inf, -(a + 1) * log(z) - 1 / z - gammaln(a)),
        lambda z, a: _gammaincc(a, 1 / z),
        lambda q, a: 1 / _gammaincinv(a, 1 - q),
        lambda z, a: _gammainc(a, 1 / z),
        shapes="a",
        support=_POSITIVE,
    ),
    "f": Family(
        lambda z, m, n: (
            xlogy(m / 2 - 1, z) + m / 2 * log(m / n) - (m + n) / 2 * log1p(m * z / n) - betaln(m / 2, n / 2)
        ),
        lambda z, m, n: _betainc(m / 2, n / 2, 1 / (1 + n / (m * z))),
        lambda q, m, n: n / m / (1 / _betaincinv(m / 2, n / 2, q) - 1),
        lambda z, m, n: _betainc(n / 2, m / 2, n / (n + m * z)),
        shapes="dfn dfd",
        support=_POSITIVE,
    ),
    "pareto": Family(
        lambda z, b: log(b) - (b + 1) * log(z),
        lambda z, b: -expm1(-b * log(z)),
        lambda q, b: (1 - q) ** (-1 / b),
        lambda z, b: z**-b,
        shapes="b",
        support=(1, np.inf),
    ),
    "fisk": Family(
        lambda z, c: log(c) + xlogy(c - 1, z) - 2 * log1p(z**c),
        lambda z, c: sigmoid(c * log(z)),
        lambda q, c: exp(logit(q) / c),
        lambda z, c: sigmoid(-c * log(z)),
        shapes="c",
        support=_POSITIVE,
    ),
    "halfcauchy": Family(
        lambda z: math.log(2 / math.pi) - log1p(z * z),
        lambda z: arctan(z) * (2 / math.pi),
        lambda q: tan(math.pi / 2 * q),
        support=_POSITIVE,
    ),
    "gumbel_l": Family(
        lambda z: z - exp(z), lambda z: -expm1(-exp(z)), lambda q: log(-log1p(-q)), lambda z: exp(-exp(z))
    ),
    "genpareto": Family(
        lambda z, c: -(1 + c) * _shrunk(z, c),
        lambda z, c: -expm1(-_shrunk(z, c)),
        lambda q, c: -log1p(-q) * exprel(-c * log1p(-q)),
        lambda z, c: exp(-_shrunk(z, c)),
        shapes="c",
        support=lambda c: (0.0, select(c < 0, -1 / c, np.inf)),
        signed="c",
    ),
    "genextreme": Family(
        lambda z, c: -(1 - c) * _shrunk(z, -c) - exp(-_shrunk(z, -c)),
        lambda z, c: exp(-exp(-_shrunk(z, -c))),
        lambda q, c: -log(-log(q)) * exprel(c * log(-log(q))),
        lambda z, c: -expm1(-exp(-_shrunk(z, -c))),
        lambda z, c: -exp(-_shrunk(z, -c)),
        "c",
        lambda c: (select(c < 0, 1 / c, -np.inf), select(c > 0, 1 / c, np.inf)),
        signed="c",
    ),
    "truncnorm": Family(
        lambda z, a, b: -z * z / 2 - LOG_ROOT_TAU - log(_mass(a, b)),
        lambda z, a, b: _mass(a, z) / _mass(a, b),
        lambda q, a, b: select(a > 0, -ndtri(normal_cdf(-a) - q * _mass(a, b)), ndtri(normal_cdf(a) + q * _mass(a, b))),
        lambda z, a, b: _mass(z, b) / _mass(a, b),
        shapes="a b",
        support=lambda a, b: (a, b),
        signed="a b",
    ),
    "skewnorm": Family(lambda z, a: math.log(2) - z * z / 2 - LOG_ROOT_TAU + log_ndtr(a * z), shapes="a", signed="a"),
    "invgauss": Family(
        lambda z, mu: select(z == 0, -np.inf, -((z / mu - 1) ** 2) / (2 * z) - 1.5 * log(z) - LOG_ROOT_TAU),
        lambda z, mu: normal_cdf((z / mu - 1) / z**0.5) + exp(2 / mu + log_ndtr(-(z / mu + 1) / z**0.5)),
        shapes="mu",
        support=_POSITIVE,
    ),
    "poisson": Family(
        lambda k, mu: xlogy(k, mu) - mu - gammaln(k + 1),
        lambda k, mu: _gammaincc(k + 1, mu),
        sf=lambda k, mu: _gammainc(k + 1, mu),
        shapes="mu",
        support=_POSITIVE,
        discrete=True,
    ),
    "bernoulli": Family(
        lambda k, p: _binomial(k, 1.0, p),
        lambda k, p: select(k >= 1, 1.0, 1 - p),
        shapes="p",
        support=(0, 1),
        discrete=True,
    ),
    "binom": Family(_binomial, _binomial_cdf, shapes="n p", support=_POSITIVE, discrete=True),
    "nbinom": Family(
        lambda k, n, p: gammaln(n + k) - gammaln(k + 1) - gammaln(n) + n * log(p) + xlog1py(k, -p),
        lambda k, n, p: _betainc(n, k + 1, p),
        shapes="n p",
        support=_POSITIVE,
        discrete=True,
    ),
    "geom": Family(
        lambda k, p: xlog1py(k - 1, -p) + log(p),
        lambda k, p: -expm1(k * log1p(-p)),
        sf=lambda k, p: exp(k * log1p(-p)),
        shapes="p",
        support=(1, np.inf),
        discrete=True,
    ),
    "betabinom": Family(
        lambda k, n, a, b: betaln(k + a, n - k + b) - betaln(a, b) - betaln(n - k + 1, k + 1) - log(n + 1),
        shapes="n a b",
        support=lambda n, a, b: (0.0, n),
        discrete=True,
    ),
}
# The mean and the variance of the standardised value.
MOMENTS: dict[str, Callable[..., tuple[Any, Any]]] = {
    "norm": lambda: (0.0, 1.0),
    "logistic": lambda: (0.0, math.pi**2 / 3),
    "laplace": lambda: (0.0, 2.0),
    "gumbel_r": lambda: (np.euler_gamma, math.pi**2 / 6),
    "uniform": lambda: (0.5, 1 / 12),
    "expon": lambda: (1.0, 1.0),
    "halfnorm": lambda: (math.sqrt(2 / math.pi), 1 - 2 / math.pi),
    "rayleigh": lambda: (math.sqrt(math.pi / 2), 2 - math.pi / 2),
    "lognorm": lambda s: (exp(s * s / 2), exp(s * s) * expm1(s * s)),
    "weibull_min": lambda c: (exp(gammaln(1 + 1 / c)), exp(gammaln(1 + 2 / c)) - exp(2 * gammaln(1 + 1 / c))),
    "gamma": lambda a: (a, a),
    "chi2": lambda df: (df, 2 * df),
    "beta": lambda a, b: (a / (a + b), a * b / ((a + b) ** 2 * (a + b + 1))),
    "poisson": lambda mu: (mu, mu),
    "bernoulli": lambda p: (p, p * (1 - p)),
    "binom": lambda n, p: (n * p, n * p * (1 - p)),
    "nbinom": lambda n, p: (n * (1 - p) / p, n * (1 - p) / (p * p)),
    "geom": lambda p: (1 / p, (1 - p) / (p * p)),
}
