"""The same elements in another arrangement. Whatever is a view in NumPy is one here."""

from typing import Any

from gradmend.compiler.frontend.library.axes import (
    along,
    as_dim,
    as_dims,
    as_int,
    as_shape,
    flattened,
    one_axis,
    permuted,
    rank_of,
    require_order,
    reshaped,
    some_axes,
)
from gradmend.compiler.frontend.library.registry import method, numpy, only
from gradmend.compiler.frontend.library.values import (
    Traced,
    agreed,
    as_view,
    asarray,
    broadcast_shapes,
    contiguous,
    copy,
    expanded,
    shown,
)
from gradmend.compiler.ir.sizes import Dim, Shape, Sym, floor_divide, product


def _resolved(wanted: Shape, have: Shape) -> Shape:
    """`wanted` with its -1 worked out."""
    total = product(have)
    message = f"cannot reshape an array of shape {shown(have)} into shape {shown(wanted)}"
    unknown = [axis for axis, size in enumerate(wanted) if isinstance(size, int) and size < 0]
    if len(unknown) > 1:
        raise ValueError("can only specify one unknown dimension")
    if unknown:
        others = product(wanted[: unknown[0]] + wanted[unknown[0] + 1 :])
        if others == 0:
            raise ValueError(message)
        if isinstance(floor_divide(total, others), Sym) and floor_divide(total, others) * others != total:
            require_order(1, others, message)
        wanted = (*wanted[: unknown[0]], floor_divide(total, others), *wanted[unknown[0] + 1 :])
    agreed(product(wanted), total, message)
    return wanted


@numpy()
def reshape(a: Any, shape: Any = None, order: str = "C", *, newshape: Any = None) -> Traced:
    only("reshape: order", order, "C", "F")
    a = asarray(a)
    sizes = _resolved(as_dims(newshape if shape is None else shape), a.shape)
    return reshaped(a, sizes) if order == "C" else transpose(reshaped(transpose(a), sizes[::-1]))


@method()
@numpy()
def ravel(a: Any, order: str = "C") -> Traced:
    only("ravel: order", order, "C", "F")
    return contiguous(flattened(asarray(a) if order == "C" else transpose(a)))


@numpy("transpose")
def transpose(a: Any, axes: Any = None) -> Traced:
    a = asarray(a)
    order = some_axes(axes, a.ndim) if axes is not None else range(a.ndim)[::-1]
    if len(order) != a.ndim:
        raise ValueError("axes don't match array")
    return permuted(a, order)


@method()
@numpy()
def swapaxes(a: Any, axis1: Any, axis2: Any) -> Traced:
    a = asarray(a)
    first, second = one_axis(axis1, a.ndim), one_axis(axis2, a.ndim)
    return permuted(a, [second if axis == first else first if axis == second else axis for axis in range(a.ndim)])


@numpy("matrix_transpose linalg.matrix_transpose")
def matrix_transpose(x: Any) -> Traced:
    return swapaxes(x, -1, -2)


@numpy()
def moveaxis(a: Any, source: Any, destination: Any) -> Traced:
    a = asarray(a)
    sources = some_axes(source, a.ndim)
    order = [axis for axis in range(a.ndim) if axis not in sources]
    for place, axis in sorted(zip(some_axes(destination, a.ndim), sources, strict=True)):
        order.insert(place, axis)
    return permuted(a, order)


@numpy()
def rollaxis(a: Any, axis: Any, start: int = 0) -> Traced:
    a = asarray(a)
    axis, start = one_axis(axis, a.ndim), start + a.ndim if start < 0 else start
    return moveaxis(a, axis, start - 1 if axis < start else start)


@numpy()
def expand_dims(a: Any, axis: Any) -> Traced:
    a = asarray(a)
    rank = a.ndim + len(as_dims(axis))
    new = some_axes(axis, rank)
    return a._sliced(tuple(None if each in new else slice(None) for each in range(rank)))


@numpy()
def squeeze(a: Any, axis: Any = None) -> Traced:
    a = asarray(a)
    message = "cannot select an axis to squeeze out which has size not equal to one"
    if axis is None:
        # A symbolic size that may be 1 decides the rank, so comparing it asks for its value.
        axes = tuple(axis for axis, size in enumerate(a.shape) if size == 1 or (isinstance(size, Sym) and size <= 1))
    else:
        axes = some_axes(axis, a.ndim)
    for each in axes:
        agreed(a.shape[each], 1, message)
    return a._sliced(tuple(0 if each in axes else slice(None) for each in range(a.ndim))) if axes else a


def at_least(a: Any, rank: int) -> Traced:
    a = asarray(a)
    if a.ndim >= rank:
        return a
    if rank == 3 and a.shape:
        return a[None, :, None] if a.ndim == 1 else a[:, :, None]
    return a[(None,) * (rank - a.ndim)] if a.shape else copy(reshaped(a, (1,) * rank))


def _at_least(rank: int) -> Any:
    return lambda *arys: at_least(arys[0], rank) if len(arys) == 1 else tuple(at_least(a, rank) for a in arys)


numpy.update({f"atleast_{rank}d": _at_least(rank) for rank in (1, 2, 3)})


@numpy()
def broadcast_to(array: Any, shape: Any) -> Traced:
    x = asarray(array)
    return as_view(expanded(x, as_shape(shape)), x)


@numpy()
def broadcast_arrays(*args: Any) -> tuple[Traced, ...]:
    arrays = [asarray(x) for x in args]
    shape = broadcast_shapes(*(x.shape for x in arrays))
    return tuple(as_view(expanded(x, shape), x) for x in arrays)


@numpy()
def flip(m: Any, axis: Any = None) -> Traced:
    m = asarray(m)
    axes = some_axes(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if each in axes else 1) for each in range(m.ndim))]


@numpy()
def rot90(m: Any, k: Any = 1, axes: Any = (0, 1)) -> Traced:
    turns = as_int(k) % 4
    if turns % 2 == 0:
        return flip(m, axes if turns else ())
    return swapaxes(flip(m, axes[1] if turns == 1 else axes[0]), *axes)


def _pieces(a: Traced, axis: int, cuts: list[Dim]) -> list[Traced]:
    return [along(a, axis, slice(start, stop)) for start, stop in zip([None, *cuts], [*cuts, None], strict=True)]


@numpy()
def array_split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Traced]:
    a = asarray(ary)
    axis = one_axis(axis, a.ndim)
    if rank_of(indices_or_sections):
        return _pieces(a, axis, list(as_dims(indices_or_sections)))
    count = as_int(indices_or_sections)
    if count <= 0:
        raise ValueError("number sections must be larger than 0.")
    cuts: list[Dim] = [0]
    for piece in range(count - 1):
        cuts.append(cuts[-1] + (a.shape[axis] + count - 1 - piece) // count)
    return _pieces(a, axis, cuts[1:])


@numpy()
def split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Traced]:
    a = asarray(ary)
    if rank_of(indices_or_sections):
        return array_split(a, indices_or_sections, axis)
    axis = one_axis(axis, a.ndim)
    count = as_int(int(indices_or_sections) if isinstance(indices_or_sections, float) else indices_or_sections)
    size = as_dim(a.shape[axis] // count)
    agreed(size * count, a.shape[axis], "array split does not result in an equal division")
    return [along(a, axis, slice(size * piece, size * (piece + 1))) for piece in range(count)]


@numpy()
def unstack(x: Any, *, axis: Any = 0) -> tuple[Traced, ...]:
    return tuple(moveaxis(x, axis, 0))


numpy.update(
    {
        "fliplr": lambda m: flip(m, 1),
        "flipud": lambda m: flip(m, 0),
        "vsplit": lambda ary, indices_or_sections: split(ary, indices_or_sections, 0),
        "hsplit": lambda ary, indices_or_sections: split(ary, indices_or_sections, min(rank_of(ary) - 1, 1)),
        "dsplit": lambda ary, indices_or_sections: split(ary, indices_or_sections, 2),
        "broadcast_shapes": lambda *shapes: broadcast_shapes(*map(as_shape, shapes)),
    }
)
