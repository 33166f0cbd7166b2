"""The distributions of `scipy.stats`."""

from functools import partial
from typing import Any

import numpy as np

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.library.arithmetic import clip
from gradmend.compiler.frontend.library.creation import eye, zeros
from gradmend.compiler.frontend.library.decompositions import cholesky, mirrored
from gradmend.compiler.frontend.library.linalg import inv
from gradmend.compiler.frontend.library.matrices import diagonal
from gradmend.compiler.frontend.library.registry import Namespace, only
from gradmend.compiler.frontend.library.rounding import floor
from gradmend.compiler.frontend.library.scipy.families import FAMILIES, LOG_ROOT_TAU, MOMENTS, Formula
from gradmend.compiler.frontend.library.scipy.special import (
    gammaln,
    xlogy,
)
from gradmend.compiler.frontend.library.shapes import at_least
from gradmend.compiler.frontend.library.transcendental import exp, log
from gradmend.compiler.frontend.library.values import Traced, agreed, doubles, require, select
from gradmend.compiler.frontend.models import MissingAttribute, Model

stats = Namespace("scipy.stats")


class Distribution(Model):
    """A family with its parameters, as SciPy's frozen distributions are."""

    def __init__(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        only("the distribution", name, *FAMILIES)
        self.name, self.family = name, (family := FAMILIES[name])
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
            if each not in family.signed.split():
                self.is_valid = (
                    self.is_valid & (value >= 0 if family.discrete else value > 0) & ((each != "p") | (value <= 1))
                )

    def _checked(self, result: Traced) -> Traced:
        valid = self.is_valid._known()
        return result if valid is not None and valid.all() else select(self.is_valid, result, np.nan)

    def _within(self, formula: Formula | None, x: Any, below: float, above: float) -> Traced:
        if formula is None:
            raise Unsupported("this method of the distribution is not supported")
        z, support = (doubles(x) - self.loc) / self.scale, self.family.support
        if support == (-np.inf, np.inf):
            return self._checked(formula(z, *self.shapes))
        low, high = support(*self.shapes) if callable(support) else support
        z = floor(z) if self.family.discrete and formula is not self.family.log_density else z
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

    def median(self) -> Traced:
        return self.ppf(0.5)

    def interval(self, confidence: Any) -> tuple[Traced, Traced]:
        return self.ppf((1 - doubles(confidence)) / 2), self.ppf((1 + doubles(confidence)) / 2)

    def _moments(self) -> tuple[Any, Any]:
        only("the moments of the distribution", self.name, *MOMENTS)
        return MOMENTS[self.name](*self.shapes)

    def mean(self) -> Traced:
        return self._checked(self.loc + self.scale * self._moments()[0])

    def var(self) -> Traced:
        return self._checked(self.scale * self.scale * self._moments()[1])

    def std(self) -> Traced:
        return self.var() ** 0.5

    def __getattr__(self, name: str) -> Any:
        raise MissingAttribute(f"a distribution's `.{name}` is not supported")


def _unfrozen(name: str, method: str, /, *args: Any, **kwargs: Any) -> Traced:
    if method in _SUMMARIES:
        return getattr(Distribution(name, *args, **kwargs), method)()
    first = args[0] if args else kwargs.pop(next((key for key in (*"xqk", "confidence") if key in kwargs), "x"))
    return getattr(Distribution(name, *args[1:], **kwargs), method)(first)


def _frozen(method: str, frozen: Any, x: Any) -> Traced:
    only("a subclass of a distribution", type(frozen.dist).__module__.startswith("scipy.stats"), True)
    return getattr(Distribution(frozen.dist.name, *frozen.args, **frozen.kwds), method)(x)


_TAILS, _SUMMARIES = ("cdf", "logcdf", "sf", "logsf"), ("mean", "var", "std", "median")
_CONTINUOUS, _DISCRETE = ("pdf", "logpdf", *_TAILS, "ppf", "isf", "interval"), ("pmf", "logpmf", *_TAILS)
for _name, _family in FAMILIES.items():
    _methods = (*(_DISCRETE if _family.discrete else _CONTINUOUS), *_SUMMARIES)
    stats.update(
        {_name: partial(Distribution, _name)} | {f"{_name}.{m}": partial(_unfrozen, _name, m) for m in _methods}
    )
Namespace("scipy.stats._distn_infrastructure").update(
    {f"rv_continuous_frozen.{method}": partial(_frozen, method) for method in _CONTINUOUS}
    | {f"rv_discrete_frozen.{method}": partial(_frozen, method) for method in _DISCRETE}
)


class MultivariateNormal(Model):
    def __init__(self, mean: Any = None, cov: Any = 1) -> None:
        spread = doubles(cov)
        self.mean = zeros(spread.shape[0] if spread.shape else 1) if mean is None else at_least(doubles(mean), 1)
        self.cov = mirrored(spread) if spread.ndim == 2 else spread * eye(self.mean.shape[0])

    def logpdf(self, x: Any) -> Traced:
        x, size, factor = doubles(x), self.mean.shape[0], cholesky(self.cov)
        whitened = ((x[..., None] if size == 1 and x.ndim < 2 else x) - self.mean) @ inv(factor).T
        return (
            -(whitened * whitened).sum(-1) / 2 - log(diagonal(factor)).sum() - doubles(size) * LOG_ROOT_TAU
        ).squeeze()

    def pdf(self, x: Any) -> Traced:
        return exp(self.logpdf(x))


def _dirichlet(x: Any, alpha: Any) -> Traced:
    x, alpha = doubles(x), doubles(alpha)
    agreed(x.shape[0], alpha.shape[0], "`x` needs an entry for each of `alpha`")
    require((abs(x.sum(0) - 1) <= 1e-9) & (x >= 0) & (alpha > 0).all(), ValueError, "`x` must lie within the simplex")
    return xlogy(alpha - 1, x.T).sum(-1) + gammaln(alpha.sum()) - gammaln(alpha).sum()


stats.update(
    {
        "dirichlet.logpdf": _dirichlet,
        "dirichlet.pdf": lambda x, alpha: exp(_dirichlet(x, alpha)),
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
