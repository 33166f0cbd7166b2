"""Reading and writing by NumPy's rules of indexing."""

from typing import Any, NamedTuple

import numpy as np

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.engine import bind
from gradmend.compiler.frontend.library.axes import as_dim, flattened, permuted, require_order, reshaped, size_vector
from gradmend.compiler.frontend.library.values import (
    INT,
    Traced,
    agreed,
    as_kind,
    asarray,
    broadcast_shapes,
    cast,
    check_fits,
    expanded,
    moved,
    require,
    select,
    stretchable,
)
from gradmend.compiler.frontend.surface import Surface
from gradmend.compiler.ir.sizes import Dim, Shape, Sym, product, values_in

_ALL = slice(None)
_OUT_OF_BOUNDS = "index is out of bounds"


class _Fancy(NamedTuple):
    """`view[indices]`, with the picked axes then moved to `position`."""

    view: Traced
    indices: tuple[Traced, ...]
    position: int

    @property
    def picked(self) -> Shape:
        try:
            return broadcast_shapes(*(index.shape for index in self.indices))
        except ValueError as error:
            raise IndexError(f"shape mismatch: indexing {error}") from None

    def order(self) -> list[int]:
        """For each axis of the result, the axis of `view[indices]` that it is."""
        count = len(self.picked)
        rest = range(count, count + self.view.ndim - len(self.indices))
        return [*rest[: self.position], *range(count), *rest[self.position :]]


def _item(item: Any) -> Any:
    """None, Ellipsis, a slice, a position, or an array of integers or bools."""
    if type(item) is int or item is None or item is Ellipsis or isinstance(item, Sym):
        return item
    if isinstance(item, slice):
        return slice(*(None if part is None else as_dim(part) for part in (item.start, item.stop, item.step)))
    if isinstance(item, np.integer):
        return int(item)
    is_empty = isinstance(item, (list, tuple, range)) and not hasattr(item, "_as_array") and not item
    array = asarray(np.zeros(0, int) if is_empty else item)
    if array.dtype.kind in "fc":
        raise IndexError("only integers, slices (`:`), ellipsis (`...`), None and integer or boolean arrays are valid")
    return array if array.shape or array.kind == "bool" else as_dim(array)


def _is_mask(item: Any) -> bool:
    return isinstance(item, Surface) and item.dtype.kind == "b"


def width_of(item: Any) -> int:
    """How many axes an item indexes."""
    return 0 if item is None or item is Ellipsis else item.ndim if _is_mask(item) else 1


def parsed(key: Any, rank: int) -> tuple[list[Any], bool]:
    """The items, which cover every axis, and whether any is an array."""
    items = [_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    spare = rank - sum(map(width_of, items))
    if spare < 0:
        raise IndexError(f"too many indices for array: array is {rank}-dimensional, but {rank - spare} were indexed")
    gaps = [place for place, item in enumerate(items) if item is Ellipsis]
    if len(gaps) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    place = gaps[0] if gaps else len(items)
    items[place : place + 1] = [_ALL] * spare
    return items, any(isinstance(item, Surface) for item in items)


def in_range(index: Traced, size: Dim) -> Traced:
    """Integer positions on an axis of `size`, checked and with negative ones wrapped."""
    index = cast(index, INT)
    values = index._known()
    if values is None:
        index = select(index < 0, index + size, index)
        require((index >= 0) & (index < size), IndexError, _OUT_OF_BOUNDS)
        return index
    if not values.size:
        return index
    low, high = int(values.min()), int(values.max())
    message = f"index {high if high >= -low else low} is out of bounds"
    require_order(
        max(high + 1, -low), size, message + ("" if isinstance(size, Sym) else f" for size {size}"), IndexError
    )
    return select(index < 0, index + size, index) if low < 0 else index


def _check_mask(mask: Traced, sizes: Shape) -> None:
    try:
        for given, size in zip(mask.shape, sizes, strict=False):
            agreed(given, size, "boolean index did not match indexed array")
    except ValueError as error:
        raise IndexError(str(error)) from None


def true_positions(mask: Traced) -> tuple[Traced, ...]:
    """`np.nonzero` of a bool array with at least one axis."""
    if (values := mask._known()) is not None:
        return tuple(map(asarray, np.nonzero(values)))
    # `selections` knows this spelling, and takes the unknown count out of most code that uses it.
    flat = flattened(mask)
    order = bind("argsort", bind("to_int", bind("logical_not", flat)))
    count = as_dim(bind("reduce", bind("to_int", flat), how="sum", axes=(0,)))
    for total in values_in(count):
        total.low, total.high = 0, flat.shape[0]
    places = bind("gather", order, bind("iota", size=count))
    if mask.ndim == 1:
        return (places,)
    return tuple(places // product(mask.shape[axis + 1 :]) % size for axis, size in enumerate(mask.shape))


def _with_flat_mask(x: Traced, items: list[Any]) -> tuple[Traced, list[Any]] | None:
    """`x` with the axes of a lone, unknown mask made one, and the items for that."""
    others = [place for place, item in enumerate(items) if not (isinstance(item, slice) and item == _ALL)]
    if len(others) != 1 or not _is_mask(mask := items[others[0]]) or mask.ndim < 2 or mask._known() is not None:
        return None
    start = others[0]
    _check_mask(mask, x.shape[start:])
    shape = (*x.shape[:start], product(mask.shape), *x.shape[start + mask.ndim :])
    return reshaped(x._copied(), shape), [*items[:start], flattened(mask), *items[start + 1 :]]


def _basic_view(x: Traced, items: list[Any]) -> tuple[Traced, list[int]]:
    """`x` with every item applied but the arrays, and the first axis of it that each array indexes."""
    basic: list[Any] = []
    starts: list[int] = []
    for item in items:
        if isinstance(item, Surface):
            starts.append(sum(each is None or isinstance(each, slice) for each in basic))
            basic += [_ALL] * width_of(item) or [None]
        else:
            basic.append(item)
    whole = all(isinstance(item, slice) and item == _ALL for item in basic)
    return x if whole else x._sliced(tuple(basic)), starts


def _fancy(x: Traced, items: list[Any]) -> _Fancy:
    view, starts = _basic_view(x, items)
    axes: list[int] = []
    indices: list[Traced] = []
    for start, array in zip(starts, (item for item in items if isinstance(item, Surface)), strict=True):
        if _is_mask(array):
            mask = reshaped(array, array.shape or (1,))
            _check_mask(mask, view.shape[start:])
            indices += true_positions(mask)
        else:
            indices.append(in_range(array, view.shape[start]))
        axes += range(start, start + len(indices) - len(axes))
    # Beside an array, a single position counts as an array too when the result's axes are placed.
    places = [place for place, item in enumerate(items) if item is not None and not isinstance(item, slice)]
    adjacent = places[-1] - places[0] == len(places) - 1
    rest = [axis for axis in range(view.ndim) if axis not in axes]
    return _Fancy(permuted(view, axes + rest), tuple(indices), axes[0] if adjacent else 0)


def gathered(x: Traced, axis: int, index: Traced) -> Traced:
    """`np.take`, for positions that are known to be in range."""
    rest = [other for other in range(x.ndim) if other != axis]
    return _gather(_Fancy(permuted(x, [axis, *rest]), (index,), axis))


def _gather(fancy: _Fancy) -> Traced:
    order = fancy.order()
    return permuted(moved("gather", fancy.view, *fancy.indices), order)


def read(x: Traced, key: Any, copies_element: bool = True) -> Traced:
    items, has_arrays = parsed(key, x.ndim)
    if x.listed_sizes and len(items) == 1 and not has_arrays and not isinstance(items[0], Sym):
        sizes = x.listed_sizes[items[0]]
        return size_vector(sizes) if isinstance(items[0], slice) else asarray(sizes)
    if has_arrays:
        return _gather(_fancy(*_with_flat_mask(x, items) or (x, items)))
    view = x._sliced(tuple(items))
    return view if view.shape or not copies_element else view._copied()


def _fitted(value: Any, target: Traced, shape: Shape) -> Traced:
    """`value` ready to be written to a region of `target`."""
    value = cast(as_kind(value, target.dtype.kind), target.dtype)
    extra = value.ndim - len(shape)
    if extra > 0:
        check_fits(value.shape[:extra], (1,) * extra)
        value = reshaped(value, value.shape[extra:])
    value = stretchable(value, shape)
    check_fits(value.shape, shape)
    return value


def writable(x: Any) -> Traced:
    if not isinstance(x, Surface):
        raise Unsupported(f"a traced value cannot be written into a {type(x).__name__} that was made elsewhere")
    return x


def assign(view: Traced, value: Any) -> None:
    view._assign(_fitted(value, view, view.shape))


def _write_where(x: Traced, items: list[Any], value: Traced) -> bool:
    """A write through one mask whose count is not needed, if this is one."""
    arrays = [item for item in items if isinstance(item, Surface)]
    if len(arrays) > 1 or not _is_mask(arrays[0]) or not arrays[0].shape:
        return False
    view, (start,) = _basic_view(x, items)
    mask = arrays[0]
    trailing = view.ndim - start - mask.ndim
    if any(size != 1 for size in value.shape) and (start or value.ndim > trailing):
        return False
    _check_mask(mask, view.shape[start:])
    value = _fitted(value, view, view.shape[view.ndim - trailing :])
    view._assign(select(reshaped(mask, mask.shape + (1,) * trailing), value, view))
    return True


def write(x: Traced, key: Any, value: Any, add: bool = False) -> None:
    """`x[key] = value`, or with `add`, `np.add.at`."""
    items, has_arrays = parsed(key, x.ndim)
    value = as_kind(value, x.dtype.kind)
    if not has_arrays:
        view = x._sliced(tuple(items))
        assign(view, view + value if add else value)
    elif add or not _write_where(x, items, value):
        if flat := _with_flat_mask(x, items):
            write(flat[0], tuple(flat[1]), value, add)
            x._assign(reshaped(flat[0], x.shape))
            return
        fancy = _fancy(x, items)
        order, gathered_shape = fancy.order(), fancy.picked + fancy.view.shape[len(fancy.indices) :]
        shape = tuple(gathered_shape[axis] for axis in order)
        value = expanded(_fitted(value, x, shape), shape)
        fancy.view._scatter(fancy.indices, permuted(value, np.argsort(order).tolist()), add)


def deliver(result: Traced, out: Any, where: Any = True, casting: str = "same_kind") -> Traced:
    """What `out=` and the in-place operators do with a result."""
    if isinstance(out, tuple):
        (out,) = out
    out = writable(out)
    if result.dtype != out.dtype and not np.can_cast(result.dtype, out.dtype, casting):  # type: ignore[arg-type]
        raise TypeError(
            f"Cannot cast ufunc output from {result.dtype!r} to {out.dtype!r} with casting rule {casting!r}"
        )
    check_fits(result.shape, out.shape)
    assign(out, result if where is True else select(where, result, out))
    return out
