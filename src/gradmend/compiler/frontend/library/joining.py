"""Joining and repeating arrays."""

from typing import Any

import numpy as np

from gradmend.compiler.frontend.engine import bind
from gradmend.compiler.frontend.library.axes import (
    along,
    as_dim,
    as_dims,
    as_shape,
    flattened,
    one_axis,
    rank_of,
    replaced,
    reshaped,
    with_axis,
)
from gradmend.compiler.frontend.library.complex_pair import Complex
from gradmend.compiler.frontend.library.creation import iota, zeros
from gradmend.compiler.frontend.library.indexing import gathered
from gradmend.compiler.frontend.library.registry import method, numpy
from gradmend.compiler.frontend.library.shapes import at_least, expand_dims, moveaxis, transpose
from gradmend.compiler.frontend.library.values import (
    INT,
    Traced,
    agreed,
    asarray,
    cast,
    copy,
    expanded,
    fresh,
    known,
    needed,
    promoted,
    require,
    strong,
    typed,
)
from gradmend.compiler.frontend.surface import Surface
from gradmend.compiler.ir.sizes import product, values_in

_MISMATCH = "all the input array dimensions except for the concatenation axis must match exactly"


def _is_stacked(arrays: Any) -> bool:
    """Whether the parts come as the rows of one array, whose length may be symbolic."""
    return isinstance(arrays, (Surface, np.ndarray)) or hasattr(arrays, "_as_array")


def _join(parts: list[Traced], axis: int) -> Traced:
    parts, dtype = promoted(*parts)
    if dtype.kind == "c":
        return Complex(_join([part.real for part in parts], axis), _join([part.imag for part in parts], axis))
    return typed(bind("concatenate", *parts, axis=axis), dtype) if len(parts) > 1 else copy(parts[0])


def _join_rows(rows: Traced, axis: Any) -> Traced:
    if axis is None:
        return copy(flattened(rows))
    if rows.ndim < 2:
        raise ValueError("zero-dimensional arrays cannot be concatenated")
    axis = one_axis(axis, rows.ndim - 1)
    shape = replaced(rows.shape[1:], axis, rows.shape[0] * rows.shape[axis + 1])
    return copy(reshaped(moveaxis(rows, 0, axis), shape))


@numpy()
def concatenate(arrays: Any, axis: Any = 0, *, dtype: Any = None) -> Traced:
    if dtype is not None:
        return cast(concatenate(arrays, axis), dtype)
    if _is_stacked(arrays):
        return _join_rows(asarray(arrays), axis)
    parts = [asarray(part) if axis is not None else flattened(asarray(part)) for part in arrays]
    if not parts:
        raise ValueError("need at least one array to concatenate")
    first = parts[0]
    if not first.shape:
        raise ValueError("zero-dimensional arrays cannot be concatenated")
    axis = one_axis(0 if axis is None else axis, first.ndim)
    for part in parts[1:]:
        if part.ndim != first.ndim:
            raise ValueError("all the input arrays must have same number of dimensions")
        for other in range(first.ndim):
            if other != axis:
                agreed(first.shape[other], part.shape[other], _MISMATCH)
    return _join(parts, axis)


@numpy()
def stack(arrays: Any, axis: Any = 0, *, dtype: Any = None) -> Traced:
    if _is_stacked(arrays):
        result = copy(moveaxis(arrays, 0, axis))
        return result if dtype is None else cast(result, dtype)
    return concatenate([expand_dims(strong(asarray(part)), axis) for part in arrays], axis, dtype=dtype)


@numpy()
def append(arr: Any, values: Any, axis: Any = None) -> Traced:
    return concatenate((arr, values), axis)


def _raised(tup: Any, rank: int) -> Any:
    """The parts, each with at least `rank` axes."""
    if not _is_stacked(tup):
        return [at_least(part, rank) for part in tup]
    rows = asarray(tup)
    own = rows.shape[1:]
    shape = own if len(own) >= rank else (1,) * (min(rank, 2) - len(own)) + own + (1,) * (rank == 3)
    return reshaped(rows, (rows.shape[0], *shape))


@numpy("vstack row_stack")
def vstack(tup: Any, *, dtype: Any = None) -> Traced:
    return concatenate(_raised(tup, 2), 0, dtype=dtype)


@numpy()
def hstack(tup: Any, *, dtype: Any = None) -> Traced:
    parts = _raised(tup, 1)
    return concatenate(parts, 0 if rank_of(parts) <= 2 else 1, dtype=dtype)


@numpy()
def dstack(tup: Any) -> Traced:
    return concatenate(_raised(tup, 3), 2)


@numpy()
def column_stack(tup: Any) -> Traced:
    if _is_stacked(tup):
        rows = asarray(tup)
        return concatenate(rows, 1) if rows.ndim > 2 else transpose(vstack(rows))
    parts = [asarray(part) for part in tup]
    return concatenate([part if part.ndim > 1 else reshaped(part, (part.size, 1)) for part in parts], 1)


def _depth(blocks: Any) -> tuple[int, int]:
    """How deep the lists go, and the most axes that any block has."""
    if not isinstance(blocks, list):
        return 0, rank_of(blocks)
    depths, ranks = zip(*map(_depth, blocks), strict=True)
    return depths[0] + 1, max(ranks)


@numpy()
def block(arrays: Any) -> Traced:
    depth, rank = _depth(arrays)

    def joined(blocks: Any, level: int) -> Traced:
        if isinstance(blocks, list):
            return concatenate([joined(each, level + 1) for each in blocks], level - depth)
        part = asarray(blocks)
        return reshaped(part, (1,) * (max(depth, rank) - part.ndim) + part.shape)

    return joined(arrays, 0) if depth else copy(arrays)


@numpy()
def tile(A: Any, reps: Any) -> Traced:
    a, counts = asarray(A), as_shape(reps)
    rank = max(a.ndim, len(counts))
    pairs = list(zip((1,) * (rank - len(counts)) + counts, (1,) * (rank - a.ndim) + a.shape, strict=True))
    # An axis is split in two only where both the count and the size matter.
    groups = [(count, size) if count != 1 and size != 1 else (count * size,) for count, size in pairs]
    source = [(1, size)[-len(group) :] for group, (_, size) in zip(groups, pairs, strict=True)]
    spread = reshaped(a, sum(source, ()))
    return reshaped(fresh(expanded(spread, sum(groups, ())), spread), tuple(map(product, groups)))


def _repeated_places(counts: Traced) -> Traced:
    """`np.repeat(np.arange(len(counts)), counts)`."""
    if counts.kind != "int" or counts.ndim != 1 or known(counts) is not None:
        values = needed(counts, "the length of np.repeat's result")
        return asarray(np.repeat(np.arange(len(values)), values))
    require(counts >= 0, ValueError, "repeats may not contain negative values.")
    counts = cast(counts, INT)
    total = as_dim(counts.sum())
    for value in values_in(total):
        value.low = 0
    ends = zeros((total + 1,), INT)
    ends._scatter((counts.cumsum(),), asarray(1), True)
    return ends.cumsum()[:total]


@method()
@numpy()
def repeat(a: Any, repeats: Any, axis: Any = None) -> Traced:
    a, axis = with_axis(a, axis)
    size = a.shape[axis]
    if rank_of(repeats) and asarray(repeats).shape != (1,):
        agreed(asarray(repeats).shape[0], size, "np.repeat needs one count for each element")
        return gathered(a, axis, _repeated_places(asarray(repeats)))
    (count,) = as_shape(repeats)
    spread = expand_dims(a, axis + 1)
    copies = fresh(expanded(spread, replaced(a.shape, axis, size, count)), spread)
    return reshaped(copies, replaced(a.shape, axis, size * count))


@numpy()
def roll(a: Any, shift: Any, axis: Any = None) -> Traced:
    source = result = asarray(a)
    if axis is None:
        return reshaped(roll(flattened(source), shift, 0), source.shape)
    shifts, axes = as_dims(shift), [one_axis(each, source.ndim) for each in as_dims(axis)]
    for by, each in zip(shifts * len(axes) if len(shifts) == 1 else shifts, axes * len(shifts), strict=False):
        size = result.shape[each]
        if not (isinstance(size, int) and isinstance(by, int)):
            result = gathered(result, each, (iota(size) - by) % size)
        elif size and (cut := -by % size):
            result = _join([along(result, each, slice(cut, None)), along(result, each, slice(cut))], each)
    return fresh(result, source)


@numpy()
def resize(a: Any, new_shape: Any) -> Traced:
    a, shape = flattened(asarray(a)), as_shape(new_shape)
    return reshaped(a[iota(product(shape)) % a.shape[0]], shape)


@numpy()
def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Traced, ...]:
    if indexing not in ("xy", "ij"):
        raise ValueError("Valid values for `indexing` are 'xy' and 'ij'.")
    vectors = [flattened(asarray(x)) for x in xi]
    axes = list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    shape = tuple(vectors[axis].shape[0] for axis in axes)
    lines = [expand_dims(x, [each for each in axes if each != axis]) for x, axis in zip(vectors, axes, strict=True)]
    return tuple(fresh(line if sparse else expanded(line, shape), line) for line in lines)
