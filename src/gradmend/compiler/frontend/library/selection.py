"""Picking, placing and removing elements by position or by mask."""

from typing import Any

import numpy as np

from gradmend.compiler.frontend.engine import engine
from gradmend.compiler.frontend.library.arithmetic import clip, equal, logical_not
from gradmend.compiler.frontend.library.axes import (
    aligned,
    along,
    as_dim,
    as_int,
    as_shape,
    flattened,
    rank_of,
    replaced,
    with_axis,
)
from gradmend.compiler.frontend.library.creation import array, iota, zeros, zeros_like
from gradmend.compiler.frontend.library.indexing import assign, deliver, gathered, in_range, true_positions, writable
from gradmend.compiler.frontend.library.joining import concatenate, resize, stack
from gradmend.compiler.frontend.library.registry import method, numpy, only
from gradmend.compiler.frontend.library.shapes import at_least, broadcast_arrays, moveaxis
from gradmend.compiler.frontend.library.values import (
    INT,
    Traced,
    as_kind,
    asarray,
    boxed,
    cast,
    copy,
    expanded,
    known,
    needed,
    require,
    sampled,
    select,
)
from gradmend.compiler.ir.sizes import Dim, pinned, product
from gradmend.compiler.ir.types import BOOL


@method()
@numpy()
def nonzero(a: Any) -> tuple[Traced, ...]:
    return true_positions(as_kind(a, "b"))


@numpy()
def where(condition: Any, *choices: Any) -> Any:
    if len(choices) not in (0, 2):
        raise ValueError("either both or neither of x and y should be given")
    return boxed(select(condition, *choices), *choices) if choices else nonzero(condition)


@numpy()
def argwhere(a: Any) -> Traced:
    only("argwhere: an array with axes", bool(asarray(a).shape), True)
    return stack(nonzero(a), 1)


def _positions(indices: Any, size: Dim, mode: str) -> Traced:
    only("mode", mode, "raise", "wrap", "clip")
    indices = asarray(indices)
    if indices.dtype.kind in "fc" and 0 not in indices.shape:
        raise TypeError(f"Cannot cast array data from {indices.dtype!r} to {INT!r} according to the rule 'safe'")
    indices = copy(cast(indices, INT))
    if mode == "raise":
        return in_range(indices, size)
    return indices % size if mode == "wrap" else clip(indices, 0, size - 1)


@method()
@numpy()
def take(a: Any, indices: Any, axis: Any = None, *, mode: str = "raise") -> Traced:
    a, axis = with_axis(a, axis)
    return gathered(a, axis, _positions(indices, a.shape[axis], mode))


def _beside(x: Traced, indices: Any, axis: int) -> tuple[Traced, ...]:
    """The index that picks `indices` along one axis and keeps the place on all others."""
    indices = asarray(indices)
    if indices.ndim != x.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    return tuple(indices if each == axis else aligned(iota(size), each, x.ndim) for each, size in enumerate(x.shape))


@numpy()
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Traced:
    x, axis = with_axis(arr, axis)
    return x[_beside(x, indices, axis)]


@numpy()
def put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    if axis is None:
        writable(arr).flat[indices] = values
    else:
        x, axis = with_axis(writable(arr), axis)
        x[_beside(x, indices, axis)] = values


@method()
@numpy()
def put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    a = writable(a)
    a.flat[flattened(_positions(ind, product(a.shape), mode))] = v


@numpy()
def putmask(a: Any, mask: Any, values: Any) -> None:
    a = writable(a)
    assign(a, select(asarray(mask).reshape(a.shape), cast(resize(values, a.shape), a.dtype), a))


@numpy()
def place(arr: Any, mask: Any, vals: Any) -> None:
    put(arr, nonzero(flattened(asarray(mask)))[0], vals)


@numpy()
def copyto(dst: Any, src: Any, casting: str = "same_kind", where: Any = True) -> None:
    deliver(asarray(src), dst, where, casting)


@numpy()
def compress(condition: Any, a: Any, axis: Any = None) -> Traced:
    return take(a, nonzero(condition)[0], axis)


@method()
@numpy()
def choose(a: Any, choices: Any, *, mode: str = "raise") -> Traced:
    index, *options = broadcast_arrays(a, *choices)
    if mode == "raise":
        require((index >= 0) & (index < len(options)), ValueError, "invalid entry in choice array")
    index = _positions(index, len(options), mode)
    return select_([index == number for number in range(len(options) - 1)], options[:-1], options[-1])


@numpy("select")
def select_(condlist: Any, choicelist: Any, default: Any = 0) -> Traced:
    result = default
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        result = select(condition, choice, result)
    return copy(result) if result is default else result


@numpy()
def piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **kw: Any) -> Traced:
    shape, x = asarray(x).shape, at_least(x, 1)
    masks = [as_kind(at_least(each, 1), "b") for each in (condlist if rank_of(condlist) > len(shape) else [condlist])]
    if len(funclist) == len(masks) + 1:
        masks.append(logical_not(stack(masks).any(0)))
    result = zeros_like(x)
    for mask, piece in zip(masks, funclist, strict=True):
        if not callable(piece):
            result[mask] = piece
        elif mask.any():
            result[mask] = engine().call(piece, x[mask], *args, **kw)
    return result.reshape(shape)


@numpy()
def delete(arr: Any, obj: Any, axis: Any = None) -> Traced:
    x, axis = with_axis(arr, axis)
    size = x.shape[axis]
    if not isinstance(obj, slice) and not rank_of(obj):
        kept = iota(size - 1)
        return gathered(x, axis, kept + (kept >= _positions(obj, size, "raise")))
    if not isinstance(obj, slice) and (known(obj) is None or pinned(size) is None):
        is_gone = zeros((size,), BOOL)
        is_gone[list(obj) if isinstance(obj, tuple) else obj] = True
        return gathered(x, axis, true_positions(logical_not(is_gone))[0])
    gone = obj if isinstance(obj, slice) else needed(obj, "the length of np.delete's result")
    return gathered(
        x, axis, asarray(np.delete(np.arange(as_int(size)), gone if isinstance(gone, slice) or gone.size else []))
    )


@numpy()
def insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Traced:
    x, axis = with_axis(arr, axis)
    size, values = x.shape[axis], array(values, x.dtype, ndmin=x.ndim)
    places = asarray(np.arange(*obj.indices(size)) if isinstance(obj, slice) else obj)
    if product(places.shape) == 1:
        at = as_dim(places.reshape(()))
        require((asarray(at) >= -size) & (asarray(at) <= size), IndexError, "np.insert: the index is out of bounds")
        values = values if places.shape else moveaxis(values, 0, axis)
        values = expanded(values, replaced(x.shape, axis, values.shape[axis]))
        return concatenate([along(x, axis, slice(at)), values, along(x, axis, slice(at, None))], axis)
    count, size = len(places), as_int(size)
    order = np.insert(np.arange(size), needed(places, "where np.insert puts its values"), size + np.arange(count))
    return gathered(concatenate([x, expanded(values, replaced(x.shape, axis, count))], axis), axis, asarray(order))


@numpy()
def trim_zeros(filt: Any, trim: str = "fb") -> Traced:
    x = asarray(filt)
    only("trim_zeros: ndim", x.ndim, 1)
    kept = np.flatnonzero(sampled(x, "the length of np.trim_zeros's result"))
    if not kept.size:
        return x[:0]
    return x[kept[0] if "f" in trim.lower() else None : kept[-1] + 1 if "b" in trim.lower() else None]


@numpy()
def unravel_index(indices: Any, shape: Any) -> tuple[Traced, ...]:
    flat, sizes = copy(cast(indices, INT)), as_shape(shape)
    require((flat >= 0) & (flat < product(sizes)), ValueError, "index is out of bounds for the array's size")
    return tuple(flat // product(sizes[axis + 1 :]) % size for axis, size in enumerate(sizes))


@numpy()
def ravel_multi_index(multi_index: Any, dims: Any, mode: str = "raise") -> Traced:
    flat = zeros((), INT)
    for index, size in zip(map(copy, multi_index), as_shape(dims), strict=True):
        if mode == "raise":
            require((index >= 0) & (index < size), ValueError, "invalid entry in coordinates array")
        flat = flat * size + _positions(index, size, mode)
    return flat


@numpy()
def isin(element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False) -> Traced:
    if (sought := known(element)) is not None and (among := known(test_elements)) is not None:
        return asarray(np.isin(sought, among, invert=invert))
    found = equal(asarray(element)[..., None], flattened(asarray(test_elements))).any(-1)
    return logical_not(found) if invert else found


@numpy("ix_")
def open_mesh(*args: Any) -> tuple[Traced, ...]:
    vectors = [nonzero(x)[0] if x.kind == "bool" else x for x in map(asarray, args)]
    return tuple(aligned(x, axis, len(args))[(None,) * axis] for axis, x in enumerate(vectors))


numpy.update(
    {
        "flatnonzero": lambda a: nonzero(flattened(asarray(a)))[0],
        "extract": lambda condition, arr: compress(flattened(asarray(condition)), arr),
    }
)
method.update({"compress": lambda a, condition, axis=None: compress(condition, a, axis)})
