"""pandas' reductions, which skip NaN. Each works along the last axis, on the elements that `valid` marks."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradmend.compiler.frontend.library.arithmetic import clip, isnan, maximum
from gradmend.compiler.frontend.library.rounding import floor
from gradmend.compiler.frontend.library.selection import take_along_axis
from gradmend.compiler.frontend.library.sorting import sort
from gradmend.compiler.frontend.library.transcendental import sqrt
from gradmend.compiler.frontend.library.values import Traced, cast, floats, select
from gradmend.compiler.ir.types import INT


def _ratio(total: Traced, count: Traced) -> Traced:
    return select(count > 0, total / cast(maximum(count, 1), floats(total).dtype), np.nan)


def _mean(x: Traced, valid: Traced) -> Traced:
    return _ratio(select(valid, x, 0).sum(-1), valid.sum(-1))


def _variance(x: Traced, valid: Traced, ddof: int = 1) -> Traced:
    deviations = select(valid, x - _mean(x, valid)[..., None], 0)
    return _ratio((deviations * deviations).sum(-1), valid.sum(-1) - ddof)


def _deviation(x: Traced, valid: Traced, ddof: int = 1) -> Traced:
    return sqrt(_variance(x, valid, ddof))


def _standard_error(x: Traced, valid: Traced, ddof: int = 1) -> Traced:
    return sqrt(_ratio(_variance(x, valid, ddof), valid.sum(-1)))


def _picked(x: Traced, place: Traced, valid: Traced) -> Traced:
    found = take_along_axis(x, clip(place, 0, x.shape[-1] - 1)[..., None], -1)[..., 0]
    return select(valid.any(-1), found, np.nan)


def _quantile(x: Traced, valid: Traced, q: float = 0.5) -> Traced:
    ordered, place = sort(select(valid, x, np.inf)), (valid.sum(-1) - 1) * float(q)
    below = cast(floor(place), INT)
    low, high = (_picked(ordered, each, valid) for each in (below, below + (place > below)))
    return low + cast(place - below, low.dtype) * (high - low)


REDUCTIONS: dict[str, Callable[..., Traced]] = {
    "sum": lambda x, valid: select(valid, x, 0).sum(-1),
    "prod": lambda x, valid: select(valid, x, 1).prod(-1),
    "count": lambda x, valid: valid.sum(-1),
    "mean": _mean,
    "var": _variance,
    "std": _deviation,
    "sem": _standard_error,
    "max": lambda x, valid: select(valid.any(-1), select(valid, x, -np.inf).max(-1), np.nan),
    "min": lambda x, valid: select(valid.any(-1), select(valid, x, np.inf).min(-1), np.nan),
    "median": lambda x, valid: _quantile(x, valid),
    "quantile": _quantile,
    "first": lambda x, valid: _picked(x, valid.argmax(-1), valid),
    "last": lambda x, valid: _picked(x, x.shape[-1] - 1 - valid[..., ::-1].argmax(-1), valid),
}
SCANS: dict[str, Callable[[Traced], Traced]] = {
    "cumsum": lambda x: _scanned(x, 0, np.add),
    "cumprod": lambda x: _scanned(x, 1, np.multiply),
    "cummax": lambda x: _scanned(x, -np.inf, np.maximum),
    "cummin": lambda x: _scanned(x, np.inf, np.minimum),
}


def _scanned(x: Traced, neutral: Any, combine: np.ufunc) -> Traced:
    if x.kind != "float":
        return combine.accumulate(x, axis=-1)
    return select(isnan(x), np.nan, combine.accumulate(select(isnan(x), neutral, x), axis=-1))
