"""Diagonals, triangles and grids of positions."""

from functools import partial
from typing import Any

from gradmend.compiler.frontend.engine import engine
from gradmend.compiler.frontend.library.axes import aligned, as_dim, as_int, as_shape, flattened
from gradmend.compiler.frontend.library.creation import iota, offsets, zeros
from gradmend.compiler.frontend.library.indexing import gathered, writable
from gradmend.compiler.frontend.library.joining import concatenate, resize, stack
from gradmend.compiler.frontend.library.registry import method, numpy, only
from gradmend.compiler.frontend.library.shapes import moveaxis
from gradmend.compiler.frontend.library.sorting import argsort
from gradmend.compiler.frontend.library.values import Traced, as_view, asarray, cast, expanded, known, moved, select
from gradmend.compiler.ir.sizes import Dim, maximum, minimum


@method()
@numpy()
def diagonal(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Traced:
    x, offset = moveaxis(a, (axis1, axis2), (0, 1)), as_dim(offset)
    row, column = maximum(-offset, 0), maximum(offset, 0)
    places = iota(maximum(minimum(x.shape[0] - row, x.shape[1] - column), 0))
    return moveaxis(as_view(moved("gather", x, places + row, places + column), x), 0, -1)


@method()
@numpy()
def trace(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None) -> Traced:
    return diagonal(a, offset, axis1, axis2).sum(-1, dtype)


def last_diagonal(x: Any, offset: Any = 0) -> Traced:
    return diagonal(x, offset, -2, -1)


def diagonal_matrix(vectors: Any, k: Any = 0) -> Traced:
    """Square matrices with the last axis of `vectors` on their diagonal `k`."""
    x, k = asarray(vectors), as_int(k)
    if k:
        gap = zeros((*x.shape[:-1], abs(k)), x.dtype)
        x = concatenate([gap, x] if k > 0 else [x, gap], -1)
    return select(offsets(x.shape[-1], x.shape[-1]) == k, x[..., None, :], False)


@numpy()
def diag(v: Any, k: Any = 0) -> Traced:
    x = asarray(v)
    if x.ndim not in (1, 2):
        raise ValueError("Input must be 1- or 2-d.")
    return diagonal_matrix(x, k) if x.ndim == 1 else diagonal(x, k)


def _diagonals_of(x: Traced) -> Traced:
    return offsets(*(x.shape * 2)[-2:])


@numpy()
def tril(m: Any, k: Any = 0) -> Traced:
    return select(_diagonals_of(asarray(m)) <= k, m, False)


@numpy()
def triu(m: Any, k: Any = 0) -> Traced:
    return select(_diagonals_of(asarray(m)) >= k, m, False)


def _triangle(is_upper: bool, n: Any, k: Any = 0, m: Any = None) -> tuple[Traced, ...]:
    (rows, columns), k = as_shape((n, n if m is None else m)), as_int(k)
    mask = offsets(rows, columns) >= k if is_upper else offsets(rows, columns) <= k
    if known(mask) is not None or rows != columns or k not in (0, 1 if is_upper else -1):
        return mask.nonzero()
    # The count follows from the size, so the result's shape does not depend on any values.
    places = gathered(argsort(~flattened(mask)), 0, iota(pairs_among(rows + (k == 0))))
    return places // rows, places % rows


def pairs_among(count: Dim) -> Dim:
    return count * (count - 1) // 2


triu_indices = numpy("triu_indices")(partial(_triangle, True))
tril_indices = numpy("tril_indices")(partial(_triangle, False))


@numpy()
def fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    only("fill_diagonal: wrap", wrap, False)
    a, val = writable(a), asarray(val)
    if a.ndim < 2:
        raise ValueError("array must be at least 2-d")
    count = minimum(*a.shape[:2])
    if a.ndim == 2 and not val.shape:
        a[_diagonals_of(a) == 0] = val
    else:
        a[(iota(count),) * a.ndim] = resize(val, count)


@numpy()
def indices(dimensions: Any, dtype: Any = int, sparse: bool = False) -> Any:
    shape = as_shape(dimensions)
    lines = [aligned(cast(iota(size), dtype), axis, len(shape))[(None,) * axis] for axis, size in enumerate(shape)]
    return tuple(lines) if sparse else stack([expanded(line, shape) for line in lines])


@numpy()
def fromfunction(function: Any, shape: Any, *, dtype: Any = float, **kwargs: Any) -> Any:
    return engine().call(function, *indices(shape, dtype), **kwargs)


numpy.update(
    {
        "diagflat": lambda v, k=0: diagonal_matrix(flattened(asarray(v)), k),
        "diag_indices": lambda n, ndim=2: (iota(as_dim(n)),) * ndim,
        "diag_indices_from": lambda arr: (iota(asarray(arr).shape[0]),) * asarray(arr).ndim,
        "tril_indices_from": lambda arr, k=0: tril_indices(asarray(arr).shape[0], k, asarray(arr).shape[1]),
        "triu_indices_from": lambda arr, k=0: triu_indices(asarray(arr).shape[0], k, asarray(arr).shape[1]),
        "linalg.diagonal": lambda x, *, offset=0: last_diagonal(x, offset),
        "linalg.trace": lambda x, *, offset=0, dtype=None: trace(x, offset, -2, -1, dtype),
    }
)
