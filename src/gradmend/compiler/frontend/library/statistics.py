"""Weighted means, covariances, histograms, and the reductions that skip NaN."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradmend.compiler.frontend.library import reductions
from gradmend.compiler.frontend.library.arithmetic import clip, equal, isnan, multiply
from gradmend.compiler.frontend.library.axes import as_dim, flattened, rank_of, some_axes, with_axis
from gradmend.compiler.frontend.library.creation import full, linspace, ones, zeros
from gradmend.compiler.frontend.library.indexing import gathered, write
from gradmend.compiler.frontend.library.joining import concatenate
from gradmend.compiler.frontend.library.matrices import diagonal
from gradmend.compiler.frontend.library.precision import in_double
from gradmend.compiler.frontend.library.products import conjugated
from gradmend.compiler.frontend.library.registry import Namespace, numpy
from gradmend.compiler.frontend.library.shapes import at_least, expand_dims, moveaxis
from gradmend.compiler.frontend.library.sorting import searchsorted
from gradmend.compiler.frontend.library.transcendental import sqrt
from gradmend.compiler.frontend.library.values import (
    INT,
    Traced,
    agreed,
    as_kind,
    asarray,
    cast,
    common_dtype,
    copy,
    detached,
    doubles,
    expanded,
    floats,
    in_precision,
    known,
    operand,
    require,
    sampled,
    select,
    weakly,
)
from gradmend.compiler.ir.sizes import maximum


@numpy()
def average(a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False) -> Any:
    x = floats(a)
    if weights is None and not returned:
        return reductions.mean(x, axis, keepdims=keepdims)
    weights = ones(x.shape, x.dtype) if weights is None else floats(weights)
    if weights.ndim != x.ndim:
        if axis is None:
            raise TypeError("Axis must be specified when shapes of a and weights differ.")
        axes = some_axes(axis, x.ndim)
        weights = moveaxis(expand_dims(weights, range(len(axes), x.ndim)), range(len(axes)), axes)
    total = expanded(weights, x.shape).sum(axis, keepdims=keepdims)
    require(total != 0, ZeroDivisionError, "Weights sum to zero, can't be normalized")
    result = (x * weights).sum(axis, keepdims=keepdims) / total
    return (result, total) if returned else result


@numpy.under(in_double)()
def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    fweights: Any = None,
    aweights: Any = None,
) -> Traced:
    parts = [floats(part) for part in (m, y) if part is not None]
    rows = concatenate([at_least(part, 2) if rowvar or part.ndim < 2 else part.T for part in parts])
    ddof = (0 if bias else 1) if ddof is None else ddof
    if fweights is None and aweights is None:
        centred = weighted = rows - rows.mean(1, keepdims=True)
        freedom = rows.shape[1] - ddof
    else:
        reliability = 1.0 if aweights is None else aweights
        weights = multiply(1.0 if fweights is None else fweights, reliability)
        centred = rows - average(rows, 1, weights, keepdims=True)
        weighted, freedom = centred * weights, weights.sum() - ddof * (weights * reliability).sum() / weights.sum()
    return (centred @ conjugated(weighted).T / freedom).squeeze()


@numpy.under(in_double)()
def corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Traced:
    matrix = cov(x, y, rowvar)
    if not matrix.shape:
        return matrix / matrix
    spread = sqrt(diagonal(matrix).real)
    return clip(matrix / spread[:, None] / spread, -1, 1)


def binned(places: Traced, weights: Any, count: Any) -> Traced:
    """The sum of the weights, or the number of elements, at each of `count` places."""
    totals = zeros(count, INT if weights is None else float)
    write(totals, places, 1 if weights is None else weights, add=True)
    return totals


@numpy()
def bincount(x: Any, weights: Any = None, minlength: Any = 0) -> Traced:
    x = asarray(x)
    if x.kind == "float" or x.ndim != 1:
        raise TypeError("np.bincount needs a one-dimensional array of integers")
    x, least = as_kind(x, "i"), as_dim(minlength)
    require(x >= 0, ValueError, "'list' argument must have no negative elements")
    count = maximum(as_dim(x.max(initial=-1)) + 1, least)
    if known(x) is None and least != 0:
        # A fixed length compiles everywhere. An element past it is left to the recorded route.
        agreed(count, least, "np.bincount: an element is not below minlength")
        count = least
    return binned(x, weights, count)


@numpy()
def histogram_bin_edges(a: Any, bins: Any = 10, range: Any = None) -> Traced:
    if isinstance(bins, str):
        limits = None if range is None else tuple(sampled(range, "the number of bins"))
        bins = len(np.histogram_bin_edges(sampled(a, "the number of bins"), bins, limits)) - 1
    if rank_of(bins):
        return copy(bins)
    low, high = (reductions.min_(a), reductions.max_(a)) if range is None else range
    # The edges are computed in the limits' precision, and then rounded to the data's.
    margin = in_precision(0.5 * equal(low, high), common_dtype(floats(asarray(low)), floats(asarray(high))))
    edges = linspace(low - margin, high + margin, as_dim(bins) + 1)
    return in_precision(edges, common_dtype(floats(a), operand(low), operand(high)))


def _among_even(edges: Traced, x: Traced) -> Traced:
    """How many of the evenly spaced `edges` are at most `x`, or none outside them. The guess is off by one at most."""
    edges, x, bins = detached(edges), detached(x), edges.shape[0] - 1
    is_inside = (edges[0] <= x) & (x <= edges[-1])
    share = select(is_inside & (edges[0] < x), (x - edges[0]) / (edges[-1] - edges[0]), 0)
    guess = clip(as_kind(share * bins, "i"), 0, bins - 1)
    count = guess + (gathered(edges, 0, guess) <= x) + (gathered(edges, 0, guess + 1) <= x)
    return select(is_inside, count, 0)


@numpy()
def histogram(a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    x, edges = flattened(asarray(a)), histogram_bin_edges(a, bins, range)
    # The last bin includes its right edge. What falls outside goes to a spare bin at either end.
    places = (searchsorted(edges, x, "right") if rank_of(bins) else _among_even(edges, x)) - (x == edges[-1])
    totals = binned(places, None if weights is None else flattened(asarray(weights)), edges.shape[0] + 1)[1:-1]
    if density:
        return totals / doubles(edges[1:] - edges[:-1]) / totals.sum(), edges
    return (totals if weights is None else cast(totals, asarray(weights).dtype)), edges


def _replacing_nan(function: Callable[..., Traced], neutral: Any) -> Callable[..., Traced]:
    def call(a: Any, axis: Any = None, *args: Any, **kwargs: Any) -> Traced:
        x = asarray(a)
        return function(select(isnan(x), neutral, x) if x.dtype.kind in "fc" else x, axis, *args, **kwargs)

    call.__wrapped__ = function  # type: ignore[attr-defined]
    return call


def _masking_nan(function: Callable[..., Traced]) -> Callable[..., Traced]:
    def call(a: Any, axis: Any = None, *args: Any, where: Any = True, **kwargs: Any) -> Traced:
        return function(a, axis, *args, where=~isnan(a) & where, **kwargs)

    call.__wrapped__ = function  # type: ignore[attr-defined]
    return call


def _extreme(how: str, neutral: float) -> Callable[..., Traced]:
    def call(a: Any, axis: Any = None, *, keepdims: bool = False) -> Traced:
        x = asarray(a)
        if x.kind != "float":
            return reductions.reduce(how, x, axis, keepdims=keepdims)
        best = reductions.reduce(how, select(isnan(x), neutral, x), axis, keepdims=keepdims)
        return select(isnan(x).all(axis, keepdims=keepdims), np.nan, best)

    return call


def _position(function: Callable[..., Traced], neutral: float) -> Callable[..., Traced]:
    def call(a: Any, axis: Any = None, *, keepdims: bool = False) -> Traced:
        require(~isnan(a).all(axis), ValueError, "All-NaN slice encountered")
        return _replacing_nan(function, neutral)(a, axis, keepdims=keepdims)

    return call


def _cumulative(how: str) -> Callable[..., Traced]:
    def call(x: Any, *, axis: Any = None, dtype: Any = None, include_initial: bool = False) -> Traced:
        x, axis = with_axis(x, axis)
        result = reductions.accumulate(how, x, axis, dtype)
        if not include_initial:
            return result
        first = full((*x.shape[:axis], 1, *x.shape[axis + 1 :]), how == "prod", result.dtype)
        return concatenate([first, result], axis)

    return call


numpy.update(
    {
        "nansum": _replacing_nan(reductions.sum_, 0),
        "nanprod": _replacing_nan(reductions.prod, 1),
        "nancumsum": _replacing_nan(reductions.cumsum, 0),
        "nancumprod": _replacing_nan(reductions.cumprod, 1),
        "nanmean": _masking_nan(reductions.mean),
        "nanvar": _masking_nan(reductions.var),
        "nanstd": _masking_nan(reductions.std),
        "nanmax": _extreme("max", -np.inf),
        "nanmin": _extreme("min", np.inf),
        "nanargmax": _position(reductions.argmax, -np.inf),
        "nanargmin": _position(reductions.argmin, np.inf),
        "cumulative_sum": _cumulative("sum"),
        "cumulative_prod": _cumulative("prod"),
    }
)


def _sample(data: Any) -> Traced:
    return floats(data if hasattr(data, "shape") or hasattr(data, "_as_array") else list(data))


def _spread(function: Callable[..., Traced], ddof: int) -> Callable[[Any], Traced]:
    def call(data: Any) -> Traced:
        values = _sample(data)
        require(asarray(values.shape[0]) > ddof, ValueError, f"at least {ddof + 1} data points are needed")
        return (
            function(values, ddof=ddof) if function is reductions.var else weakly(function(doubles(values), ddof=ddof))
        )

    return call


Namespace("statistics").update(
    {
        "mean": lambda data: _sample(data).mean(),
        "fmean": lambda data, weights=None: weakly(average(doubles(_sample(data)), weights=weights)),
        "variance": _spread(reductions.var, 1),
        "pvariance": _spread(reductions.var, 0),
        "stdev": _spread(reductions.std, 1),
        "pstdev": _spread(reductions.std, 0),
    }
)
