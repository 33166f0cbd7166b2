"""Medians and quantiles."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradmend.compiler.frontend.library.arithmetic import clip, isnan, maximum, minimum
from gradmend.compiler.frontend.library.axes import flattened, reshaped, some_axes
from gradmend.compiler.frontend.library.reductions import merged_last
from gradmend.compiler.frontend.library.registry import numpy, only
from gradmend.compiler.frontend.library.rounding import ceil, floor, round_
from gradmend.compiler.frontend.library.selection import take, take_along_axis
from gradmend.compiler.frontend.library.shapes import moveaxis
from gradmend.compiler.frontend.library.sorting import sort
from gradmend.compiler.frontend.library.values import (
    INT,
    Traced,
    asarray,
    cast,
    common_dtype,
    floats,
    in_precision,
    known,
    operand,
    require,
    select,
)

# Where quantile `q` of `n` sorted values lies, counted from 0.
_PLACES: dict[str, Callable[[Any, Any], Any]] = {
    "linear": lambda q, n: q * (n - 1),
    "lower": lambda q, n: floor(q * (n - 1)),
    "higher": lambda q, n: ceil(q * (n - 1)),
    "nearest": lambda q, n: round_(q * (n - 1)),
    "midpoint": lambda q, n: (floor(q * (n - 1)) + ceil(q * (n - 1))) / 2,
    "inverted_cdf": lambda q, n: ceil(q * n - 1),
    "averaged_inverted_cdf": lambda q, n: (ceil(q * n - 1) + floor(q * n)) / 2,
    "interpolated_inverted_cdf": lambda q, n: q * n - 1,
    "hazen": lambda q, n: q * n - 0.5,
    "weibull": lambda q, n: q * (n + 1) - 1,
    "median_unbiased": lambda q, n: q * (n + 1 / 3) - 2 / 3,
    "normal_unbiased": lambda q, n: q * (n + 1 / 4) - 5 / 8,
}
_PICKING = ("lower", "higher", "nearest", "inverted_cdf")


def _quantiles(a: Any, q: Any, axis: Any, method: str, keepdims: bool, skips_nan: bool) -> Traced:
    only("quantile: method", method, *_PLACES)
    x = asarray(a)
    q, dtype = floats(q), common_dtype(floats(x), operand(q))
    require((q >= 0) & (q <= 1), ValueError, "Quantiles must be in the range [0, 1]")
    axes = some_axes(axis, x.ndim)
    rows = sort(merged_last(x if method in _PICKING else floats(x), axes))
    count = maximum((~isnan(rows)).sum(-1, keepdims=True), 1) if skips_nan else asarray(rows.shape[-1])
    place = clip(_PLACES[method](flattened(q), count), 0, count - 1)
    below = cast(floor(place), INT)
    pick = take_along_axis if skips_nan else take
    result = pick(rows, below, -1)
    if method not in _PICKING:
        share, above = in_precision(place - below, dtype), pick(rows, minimum(below + 1, count - 1), -1)
        blend = result * (1 - share) + above * share
        # A neighbour that has no share may be infinite.
        result = blend if known(q) is None else select(share == 0, result, blend)
    if x.kind == "float" and not skips_nan:
        result = select(isnan(rows[..., -1:]), np.nan, result)
    kept = tuple(1 if each in axes else size for each, size in enumerate(x.shape)) if keepdims else rows.shape[:-1]
    return reshaped(moveaxis(result, -1, 0), q.shape + kept)


def _family(prefix: str) -> tuple[Callable[..., Traced], ...]:
    def quantile(a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False) -> Traced:
        return _quantiles(a, q, axis, method, keepdims, bool(prefix))

    def percentile(a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False) -> Traced:
        return quantile(a, operand(q) / 100, axis, method=method, keepdims=keepdims)

    def median(a: Any, axis: Any = None, *, keepdims: bool = False) -> Traced:
        return quantile(a, 0.5, axis, keepdims=keepdims)

    return tuple(numpy(prefix + function.__name__)(function) for function in (quantile, percentile, median))


quantile, percentile, median = _family("")
_family("nan")
