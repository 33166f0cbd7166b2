"""Reading sizes, shapes and axes from what users pass."""

import operator
from typing import Any

import numpy as np
from numpy.exceptions import AxisError

from gradmend.compiler.frontend.engine import engine
from gradmend.compiler.frontend.library.values import Traced, as_kind, asarray, cast, is_plain, require
from gradmend.compiler.frontend.surface import Surface
from gradmend.compiler.ir.sizes import Dim, Shape, Sym, at_most, product


def as_dim(x: Any) -> Dim:
    """An integer of any sort, as a size or a position."""
    if type(x) is int or isinstance(x, Sym):
        return x
    if is_plain(x):
        return operator.index(x)
    x = asarray(x)
    if x.shape or x.dtype.kind not in "biu":
        raise TypeError(f"'{'numpy.ndarray' if x.shape else x.dtype}' object cannot be interpreted as an integer")
    return engine().size_of(as_kind(x, "i"))


def as_int(x: Any) -> int:
    """An integer whose value is needed now."""
    return operator.index(as_dim(x))


def rank_of(x: Any) -> int:
    if isinstance(x, (list, tuple)):
        return 1 + (rank_of(x[0]) if x else 0)
    return 0 if isinstance(x, Sym) else np.ndim(x) if is_plain(x) else asarray(x).ndim


def size_vector(sizes: Shape) -> Traced:
    """Sizes as a framework's vector of integers, from which they can be read back while they are still symbolic."""
    vector = cast(list(sizes), np.int32)
    vector.listed_sizes = sizes
    return vector


def as_dims(x: Any) -> Shape:
    """One integer or several, as a tuple."""
    if isinstance(x, Surface) and x.listed_sizes:
        return x.listed_sizes
    if isinstance(x, (list, tuple)):
        return tuple(map(as_dim, x))
    return tuple(map(as_dim, x if is_plain(x) else asarray(x))) if rank_of(x) else (as_dim(x),)


def as_ints(x: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, as_dims(x)))


def require_order(low: Dim, high: Dim, message: str, error: type[Exception] = ValueError) -> None:
    """`low <= high`, checked now or when the op runs."""
    if not at_most(low, high):
        if at_most(high + 1, low):
            raise error(message)
        require(asarray(high - low) >= 0, error, message)


def as_shape(x: Any) -> Shape:
    shape = as_dims(x)
    for size in shape:
        require_order(0, size, "negative dimensions are not allowed")
    return shape


def one_axis(axis: Any, rank: int) -> int:
    number = as_int(axis)
    if not -rank <= number < rank:
        raise AxisError(number, rank)
    return number % rank


def some_axes(axis: Any, rank: int) -> tuple[int, ...]:
    """The axes in the order given. None means all."""
    if axis is None:
        return tuple(range(rank))
    axes = tuple(one_axis(each, rank) for each in as_dims(axis))
    if len(set(axes)) < len(axes):
        raise ValueError("duplicate value in 'axis'")
    return axes


def reshaped(x: Traced, shape: Shape) -> Traced:
    return x if x.shape == shape else x._reshaped(shape)


def permuted(x: Traced, axes: Any) -> Traced:
    axes = tuple(axes)
    return x if axes == tuple(range(x.ndim)) else x._transposed(axes)


def flattened(x: Traced) -> Traced:
    return reshaped(x, (product(x.shape),))


def with_axis(x: Any, axis: Any) -> tuple[Traced, int]:
    """An array and one of its axes, where None means that it is flattened first."""
    x = asarray(x)
    if axis is None or not x.shape:
        return flattened(x), 0
    return x, one_axis(axis, x.ndim)


def along(x: Traced, axis: int, item: Any) -> Traced:
    """`x` indexed by `item` on one axis."""
    return x[(slice(None),) * (axis % x.ndim) + (item,)]


def aligned(vector: Traced, axis: int, rank: int) -> Traced:
    """A vector that broadcasts along `axis` of an array with `rank` axes."""
    return reshaped(vector, vector.shape + (1,) * (rank - 1 - axis % rank))


def replaced(shape: Shape, axis: int, *sizes: Dim) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])
