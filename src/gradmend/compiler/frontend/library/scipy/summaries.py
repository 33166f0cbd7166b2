"""The summary statistics of `scipy.stats`."""

import math
from functools import partial
from typing import Any, NamedTuple

from gradmend.compiler.frontend.library.activations import normal_cdf
from gradmend.compiler.frontend.library.arithmetic import clip, maximum, root_of_squares
from gradmend.compiler.frontend.library.axes import along, as_int, with_axis
from gradmend.compiler.frontend.library.calculus import diff
from gradmend.compiler.frontend.library.constants import Traceable
from gradmend.compiler.frontend.library.creation import iota, ones
from gradmend.compiler.frontend.library.decompositions import cholesky
from gradmend.compiler.frontend.library.joining import concatenate
from gradmend.compiler.frontend.library.linalg import inv
from gradmend.compiler.frontend.library.matrices import diagonal
from gradmend.compiler.frontend.library.precision import in_double, like, rounded_to
from gradmend.compiler.frontend.library.quantiles import median, percentile
from gradmend.compiler.frontend.library.registry import only
from gradmend.compiler.frontend.library.scipy.distributions import stats
from gradmend.compiler.frontend.library.scipy.special import betaln, entr, logsumexp, rel_entr, xlogy
from gradmend.compiler.frontend.library.shapes import at_least
from gradmend.compiler.frontend.library.sorting import argsort, sort
from gradmend.compiler.frontend.library.statistics import average
from gradmend.compiler.frontend.library.transcendental import exp, log, sqrt
from gradmend.compiler.frontend.library.values import Traced, doubles, floats, in_precision, require, select
from gradmend.compiler.frontend.models import Model


class PearsonRResult(NamedTuple):
    statistic: Traced
    pvalue: Traced

    @property
    def correlation(self) -> Traced:
        return self.statistic


def _centred(a: Any, axis: Any) -> Traced:
    x = floats(a)
    return x - x.mean(axis, keepdims=True)


def _length(a: Any, axis: Any) -> Any:
    x, axis = with_axis(a, axis)
    return x.shape[axis]


def _count(a: Any, axis: Any) -> Traced:
    return in_precision(_length(a, axis), floats(a).dtype)


@stats()
def moment(a: Any, order: Any = 1, axis: Any = 0) -> Traced:
    return (_centred(a, axis) ** as_int(order)).mean(axis)


@stats()
def skew(a: Any, axis: Any = 0, bias: bool = True) -> Traced:
    result, n = moment(a, 3, axis) / moment(a, 2, axis) ** 1.5, _count(a, axis)
    return result if bias else result * sqrt(n * (n - 1)) / (n - 2)


@stats()
def kurtosis(a: Any, axis: Any = 0, fisher: bool = True, bias: bool = True) -> Traced:
    result, n = moment(a, 4, axis) / moment(a, 2, axis) ** 2, _count(a, axis)
    excess = result - 3 if bias else ((n * n - 1) * result - 3 * (n - 1) ** 2) / ((n - 2) * (n - 3))
    return excess if fisher else excess + 3


@stats.under(like(0, 1))()
def entropy(pk: Any, qk: Any = None, base: Any = None, axis: Any = 0) -> Traced:
    p, *q = (floats(each) / floats(each).sum(axis, keepdims=True) for each in (pk, qk) if each is not None)
    total = (rel_entr(p, q[0]) if q else entr(p)).sum(axis)
    return total if base is None else total / log(base)


@stats.under(rounded_to(0, 1))()
def pearsonr(x: Any, y: Any, *, axis: Any = 0) -> PearsonRResult:
    a, b = _centred(x, axis), _centred(y, axis)
    r = clip((a * b).sum(axis) / sqrt((a * a).sum(axis) * (b * b).sum(axis)), -1.0, 1.0)
    size = _length(x, axis)
    return PearsonRResult(r, 2 * _symmetric_beta_cdf(floats(size) / 2 - 1, (1 - abs(r)) / 2, size + 60))


class LinregressResult(Model):
    def __init__(self, x: Any, y: Any) -> None:
        x, y = doubles(x), doubles(y)
        a, b = _centred(x, 0), _centred(y, 0)
        require(a @ a > 0, ValueError, "Cannot calculate a linear regression if all x values are identical")
        self.slope, (self.rvalue, self.pvalue) = (a @ b) / (a @ a), pearsonr(x, y)
        self.intercept, rest = y.mean() - self.slope * x.mean(), b - self.slope * a
        self.stderr = root_of_squares((rest @ rest) / (a @ a) / maximum(_count(x, 0) - 2, 1.0))
        self.intercept_stderr = self.stderr * sqrt((x * x).mean())

    def _iterated(self) -> tuple[Traced, ...]:
        return self.slope, self.intercept, self.rvalue, self.pvalue, self.stderr

    def __iter__(self) -> Any:
        return iter(self._iterated())

    def __getitem__(self, key: Any) -> Any:
        return self._iterated()[key]


class KernelDensity(Traceable):
    def __init__(self, dataset: Any, bw_method: Any = None, weights: Any = None) -> None:
        self.dataset = at_least(doubles(dataset), 2)
        self.d, count = map(int, self.dataset.shape)
        self.weights = ones(count) / count if weights is None else doubles(weights) / doubles(weights).sum()
        self.neff = 1 / (self.weights @ self.weights)
        if bw_method is None or isinstance(bw_method, str):
            only("gaussian_kde: bw_method", bw_method, None, "scott", "silverman")
            bw_method = (self.neff * ((self.d + 2) / 4 if bw_method == "silverman" else 1)) ** (-1 / (self.d + 4))
        only("gaussian_kde: whether bw_method is a function", callable(bw_method), False)
        self.factor, centred = doubles(bw_method), self.dataset - (self.dataset @ self.weights)[:, None]
        self.covariance = (centred * self.weights) @ centred.T * (self.factor**2 / (1 - 1 / self.neff))

    def _exponents(self, points: Any) -> Traced:
        x, factor = at_least(doubles(points), 2), cholesky(self.covariance)
        x = x.T if x.shape[0] == 1 and self.d > 1 else x
        apart = (inv(factor) @ x)[:, :, None] - (inv(factor) @ self.dataset)[:, None]
        return -(apart * apart).sum(0) / 2 - log(diagonal(factor)).sum() - self.d * math.log(math.tau) / 2

    def __call__(self, points: Any) -> Traced:
        return exp(self._exponents(points)) @ self.weights

    evaluate = pdf = __call__

    def logpdf(self, x: Any) -> Traced:
        return logsumexp(self._exponents(x), 1, self.weights)

    def integrate_box_1d(self, low: Any, high: Any) -> Traced:
        below, above = (normal_cdf((end - self.dataset[0]) / sqrt(self.covariance[0, 0])) for end in (low, high))
        return (above - below) @ self.weights


def _of_density(method: str, real: Any, points: Any) -> Traced:
    return getattr(KernelDensity(real.dataset, real.factor, real.weights), method)(points)


def _symmetric_beta_cdf(a: Traced, x: Traced, terms: Any) -> Traced:
    """By its hypergeometric series, which has converged after `2 * a + 60` terms for `x` up to a half."""
    steps = iota(terms)
    series = 1 + ((2 * a + steps) / (a + 1 + steps) * x[..., None]).cumprod(-1).sum(-1)
    return select(a == 0, 0.5, exp(xlogy(a, x * (1 - x)) - betaln(a, a)) / a * series)


@stats()
def trim_mean(a: Any, proportiontocut: float, axis: Any = 0) -> Traced:
    x, axis = with_axis(floats(a), axis)
    cut = int(proportiontocut * as_int(x.shape[axis]))
    return along(sort(x, axis), axis, slice(cut, x.shape[axis] - cut)).mean(axis)


@stats()
def median_abs_deviation(x: Any, axis: Any = 0, *, scale: Any = 1.0) -> Traced:
    if isinstance(scale, str):
        only("scale", scale, "normal")
        scale = 0.6744897501960817
    return median(abs(x - median(x, axis, keepdims=True)), axis) / scale


def _cdf_gaps(u_values: Any, v_values: Any, u_weights: Any, v_weights: Any) -> tuple[Traced, Traced]:
    """The difference of the two empirical distributions between neighbouring values, and how far apart those are."""
    u, v = floats(u_values), floats(v_values)
    first, second = (ones(x.shape) if w is None else floats(w) for x, w in ((u, u_weights), (v, v_weights)))
    values, masses = concatenate([u, v]), concatenate([first / first.sum(), -second / second.sum()])
    order = argsort(values)
    return masses[order].cumsum()[:-1], diff(values[order])


@stats.under(in_double)()
def wasserstein_distance(u_values: Any, v_values: Any, u_weights: Any = None, v_weights: Any = None) -> Traced:
    gaps, widths = _cdf_gaps(u_values, v_values, u_weights, v_weights)
    return abs(gaps) @ widths


@stats.under(in_double)()
def energy_distance(u_values: Any, v_values: Any, u_weights: Any = None, v_weights: Any = None) -> Traced:
    gaps, widths = _cdf_gaps(u_values, v_values, u_weights, v_weights)
    return root_of_squares(2 * (gaps * gaps) @ widths)


stats.update(
    {
        "linregress": LinregressResult,
        "gaussian_kde": KernelDensity,
        **{f"gaussian_kde.{name}": partial(_of_density, name) for name in ("__call__", "pdf", "logpdf")},
        "zscore": lambda a, axis=0, ddof=0: _centred(a, axis) / floats(a).std(axis, ddof=ddof, keepdims=True),
        "sem": lambda a, axis=0, ddof=1: floats(a).std(axis, ddof=ddof) / sqrt(_count(a, axis)),
        "variation": lambda a, axis=0, *, ddof=0: floats(a).std(axis, ddof=ddof) / floats(a).mean(axis),
        "gmean": lambda a, axis=0, *, weights=None: exp(average(log(a), axis, weights)),
        "hmean": lambda a, axis=0, *, weights=None: 1 / average(1 / floats(a), axis, weights),
        "iqr": lambda x, axis=None, rng=(25, 75): percentile(x, max(rng), axis) - percentile(x, min(rng), axis),
    }
)
