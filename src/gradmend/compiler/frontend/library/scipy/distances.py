"""`scipy.spatial.distance`."""

from collections.abc import Callable
from inspect import signature
from math import isqrt
from typing import Any

import numpy as np

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.engine import engine
from gradmend.compiler.frontend.library.applying import mapped
from gradmend.compiler.frontend.library.arithmetic import clip, maximum, minimum, root_of_squares
from gradmend.compiler.frontend.library.axes import as_int
from gradmend.compiler.frontend.library.creation import iota
from gradmend.compiler.frontend.library.joining import concatenate
from gradmend.compiler.frontend.library.linalg import inv, vector_norm
from gradmend.compiler.frontend.library.matrices import diagonal, pairs_among, triu_indices
from gradmend.compiler.frontend.library.precision import in_double, like
from gradmend.compiler.frontend.library.registry import Namespace, only
from gradmend.compiler.frontend.library.scipy.special import rel_entr
from gradmend.compiler.frontend.library.shapes import at_least, moveaxis
from gradmend.compiler.frontend.library.statistics import cov
from gradmend.compiler.frontend.library.transcendental import log, sqrt
from gradmend.compiler.frontend.library.values import Traced, agreed, asarray, doubles, floats, needed, require, select
from gradmend.compiler.ir.sizes import symbol, values_in

distance = Namespace("scipy.spatial.distance")


def _total(terms: Traced, w: Any) -> Traced:
    return (terms if w is None else terms * w).sum(-1)


def _minkowski(u: Traced, v: Traced, p: Any = 2, w: Any = None) -> Traced:
    order = float(needed(p, "the order of a distance"))
    return vector_norm(u - v if w is None else (u - v) * floats(w) ** (1 / order), axis=-1, ord=order)


def _cosine(u: Traced, v: Traced, w: Any = None) -> Traced:
    return clip(1 - _total(u * v, w) / sqrt(_total(u * u, w) * _total(v * v, w)), 0.0, 2.0)


def _canberra(u: Traced, v: Traced, w: Any = None) -> Traced:
    size = abs(u) + abs(v)
    return _total(abs(u - v) / select(size == 0, 1.0, size), w)


def _jensenshannon(u: Traced, v: Traced) -> Traced:
    u, v = u / u.sum(-1, keepdims=True), v / v.sum(-1, keepdims=True)
    return root_of_squares((rel_entr(u, (u + v) / 2) + rel_entr(v, (u + v) / 2)).sum(-1) / 2)


# Each works along the last axis of two arrays that broadcast.
_METRICS: dict[str, Callable[..., Traced]] = {
    "euclidean": lambda u, v, w=None: root_of_squares(_total((u - v) ** 2, w)),
    "sqeuclidean": lambda u, v, w=None: _total((u - v) ** 2, w),
    "seuclidean": lambda u, v, V: root_of_squares(((u - v) ** 2 / V).sum(-1)),
    "cityblock": lambda u, v, w=None: _total(abs(u - v), w),
    "chebyshev": lambda u, v: abs(u - v).max(-1),
    "minkowski": _minkowski,
    "cosine": _cosine,
    "correlation": lambda u, v: _cosine(u - u.mean(-1, keepdims=True), v - v.mean(-1, keepdims=True)),
    "canberra": _canberra,
    "braycurtis": lambda u, v, w=None: _total(abs(u - v), w) / _total(abs(u + v), w),
    "mahalanobis": lambda u, v, VI: root_of_squares(((u - v) @ VI * (u - v)).sum(-1)),
    "jensenshannon": _jensenshannon,
}


def _between(u: Traced, v: Traced, metric: Any, sample: Callable[[], Traced], options: dict[str, Any]) -> Traced:
    """`sample` gives the points from which a default scale is estimated."""
    only("metric", metric, *_METRICS)
    if metric == "seuclidean" and options.get("V") is None:
        options["V"] = sample().var(0, ddof=1)
    if metric == "mahalanobis" and options.get("VI") is None:
        options["VI"] = inv(at_least(cov(sample().T), 2))
    for name in set(options) - set(signature(_METRICS[metric]).parameters):
        raise Unsupported(f"the option `{name}` of the {metric} distance is not supported")
    return _METRICS[metric](u, v, **options)


def _points(x: Any) -> Traced:
    x = doubles(x)
    if x.ndim != 2:
        raise ValueError("the points must be a 2-dimensional array.")
    return x


def _called(metric: Any, u: Traced, v: Traced, options: dict[str, Any]) -> Traced:
    return mapped(lambda place: asarray(engine().call(metric, u[place], v[place], **options)), u.shape[0])


@distance()
def cdist(XA: Any, XB: Any, metric: Any = "euclidean", **options: Any) -> Traced:
    a, b = _points(XA), _points(XB)
    agreed(a.shape[1], b.shape[1], "XA and XB must have the same number of columns (i.e. feature dimension.)")
    if callable(metric):
        rows, columns = a.shape[0], b.shape[0]
        return _called(metric, a.repeat(columns, 0), concatenate([b] * rows), options).reshape(rows, columns)
    return _between(a[:, None], b[None], metric, lambda: concatenate([a, b]), options)


@distance()
def pdist(X: Any, metric: Any = "euclidean", **options: Any) -> Traced:
    x = _points(X)
    u, v = (x[index] for index in triu_indices(x.shape[0], 1))
    return _called(metric, u, v, options) if callable(metric) else _between(u, v, metric, lambda: x, options)


@distance()
def squareform(X: Any, force: str = "no", checks: bool = True) -> Traced:
    x = asarray(X)
    only("squareform: force", force, "no", "tomatrix" if x.ndim == 1 else "tovector")
    if x.ndim == 2:
        if checks:
            require(
                (x == x.T) & (diagonal(x) == 0), ValueError, "Distance matrix must be symmetric, with a zero diagonal."
            )
        return x[triu_indices(x.shape[0], 1)]
    (count,) = x.shape
    matching = [symbol(value) for value in values_in(count) if pairs_among(symbol(value)) == count]
    size = matching[0] if matching else (1 + isqrt(1 + 8 * len(x))) // 2
    agreed(pairs_among(size), count, "Incompatible vector size. It must be a binomial coefficient n choose 2.")
    rows, columns = iota(size)[:, None], iota(size)
    first, second = minimum(rows, columns), maximum(rows, columns)
    places = first * size - first * (first + 1) // 2 + second - first
    return concatenate([np.zeros(1, x.dtype), x])[select(first == second, 0, places)]


@distance()
def directed_hausdorff(u: Any, v: Any) -> tuple[Traced, Traced, Traced]:
    table = cdist(u, v)
    farthest = table.min(1).argmax()
    return table[farthest].min(), farthest, table[farthest].argmin()


@distance.under(like(0, 1))()
def jensenshannon(p: Any, q: Any, base: Any = None, *, axis: Any = 0) -> Traced:
    result = _jensenshannon(moveaxis(floats(p), as_int(axis), -1), moveaxis(floats(q), as_int(axis), -1))
    return result if base is None else result / sqrt(log(base))


def _of_vectors(metric: Callable[..., Traced]) -> Callable[..., Traced]:
    def call(u: Any, v: Any, *args: Any, **kwargs: Any) -> Traced:
        if floats(u).ndim != 1 or floats(v).ndim != 1:
            raise ValueError("Input vector should be 1-D.")
        return metric(floats(u), floats(v), *args, **kwargs)

    call.__wrapped__ = metric  # type: ignore[attr-defined]
    return call


for _name in _METRICS.keys() - {"jensenshannon"}:
    _policy = in_double if _name in ("euclidean", "canberra", "braycurtis") else None
    distance.under(_policy)(_name)(_of_vectors(_METRICS[_name]))
Namespace("scipy.spatial").update(
    {
        "distance_matrix": lambda x, y, p=2: cdist(x, y, "minkowski", p=p),
        "minkowski_distance": lambda x, y, p=2: _minkowski(floats(x), floats(y), p),
    }
)
