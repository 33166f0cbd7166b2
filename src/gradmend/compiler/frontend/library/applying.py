"""Applying a function across an array: the methods of ufuncs, `np.vectorize` and `np.apply_along_axis`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.engine import engine
from gradmend.compiler.frontend.library import prelude, reductions
from gradmend.compiler.frontend.library.axes import as_ints, flattened, one_axis, reshaped, some_axes
from gradmend.compiler.frontend.library.creation import arange, array, linspace
from gradmend.compiler.frontend.library.indexing import writable, write
from gradmend.compiler.frontend.library.joining import column_stack, concatenate, meshgrid, stack
from gradmend.compiler.frontend.library.registry import numpy, only
from gradmend.compiler.frontend.library.shapes import at_least, broadcast_arrays, expand_dims, moveaxis
from gradmend.compiler.frontend.library.ufuncs import UFUNCS
from gradmend.compiler.frontend.library.values import Traced, as_kind, asarray, cast, copy, expanded, promoted, require

_REDUCTIONS = {
    "add": "sum",
    "multiply": "prod",
    "maximum": "max",
    "minimum": "min",
    "logical_or": "any",
    "logical_and": "all",
}
_ORDERED = ("subtract", "divide", "power")
_ASSOCIATIVE = "logaddexp logaddexp2 hypot fmax fmin logical_xor bitwise_and bitwise_or bitwise_xor"
_COMPARISONS = "equal not_equal less less_equal greater greater_equal"


def _running(name: str, x: Traced) -> Traced:
    """Each running result along the first axis. Doubling the reach each round needs an associative function."""
    combine = UFUNCS[name]
    if name in _ORDERED:
        return stack(reductions.folded(combine, x, 0))
    reach, x = 1, copy(x)
    while reach < x.shape[0]:
        x, reach = concatenate([x[:reach], combine(x[:-reach], x[reach:])]), 2 * reach
    return x


def _accumulate(name: str, array: Any, axis: Any = 0, dtype: Any = None) -> Traced:
    if name in _REDUCTIONS:
        return reductions.accumulate(_REDUCTIONS[name], array, axis, dtype)
    return moveaxis(_running(name, moveaxis(array if dtype is None else cast(array, dtype), axis, 0)), 0, axis)


def _reduce(name: str, array: Any, axis: Any = 0, dtype: Any = None, *, keepdims: Any = False, **more: Any) -> Traced:
    if name in _REDUCTIONS and set(more) <= {"initial", "where"}:
        return reductions.reduce(_REDUCTIONS[name], array, axis, dtype, keepdims, **more)
    if more:
        raise Unsupported(f"this form of {name}.reduce is not supported")
    x = asarray(array) if dtype is None else cast(array, dtype)
    if name == "logaddexp":
        return reductions.logsumexp(x, axis, keepdims)
    axes = some_axes(axis, x.ndim)
    last = _running(name, moveaxis(reductions.merged_last(x, axes), -1, 0))[-1]
    return reductions.keeping(last, x, axes, keepdims)


def _reduceat(name: str, array: Any, indices: Any, axis: Any = 0) -> Traced:
    x, starts = asarray(array), as_ints(indices)
    if not all(0 <= start < x.shape[axis] for start in starts):
        raise IndexError(f"an index is out of bounds in {name}.reduceat")
    x, firsts = moveaxis(x, axis, -1), np.array(starts, int)
    lengths = np.maximum(np.diff(firsts), 1)
    # The runs of each length are reduced together. The last one reaches to the end, wherever that is.
    groups = {int(length): np.flatnonzero(lengths == length) for length in np.unique(lengths)}
    runs = [x[..., firsts[members, None] + np.arange(length)] for length, members in groups.items()]
    results = concatenate([_reduce(name, run, -1) for run in (*runs, x[..., None, starts[-1] :])], -1)
    return moveaxis(results[..., np.argsort(np.concatenate([*groups.values(), [len(lengths)]]))], -1, axis)


def _outer(name: str, a: Any, b: Any) -> Traced:
    return UFUNCS[name](asarray(a)[(..., *[None] * asarray(b).ndim)], b)


def _at(name: str, a: Any, indices: Any, b: Any) -> None:
    a = writable(a)
    if name in ("add", "subtract") and a.kind != "bool":
        write(a, indices, b if name == "add" else -asarray(b), add=True)
        return
    flat = copy(flattened(a))
    places = arange(flat.shape[0]).reshape(a.shape)[indices]
    engine().call(prelude.one_by_one, UFUNCS[name], flat, flattened(places), flattened(expanded(b, places.shape)))
    a[...] = reshaped(flat, a.shape)


_WAYS: dict[str, Callable[..., Any]] = {
    "reduce": _reduce,
    "accumulate": _accumulate,
    "reduceat": _reduceat,
    "outer": _outer,
    "at": _at,
}
for _name in (*_REDUCTIONS, *_ORDERED, *_ASSOCIATIVE.split()):
    numpy.update({f"{_name}.{way}": partial(function, _name) for way, function in _WAYS.items()})
numpy.update({f"{name}.outer": partial(_outer, name) for name in _COMPARISONS.split()})


def mapped(function: Callable[[Any], Any], count: Any) -> Traced:
    """`function` of each position, stacked. The engine runs the loop, so that it need not be unrolled."""
    return stack(engine().call(prelude.each, function, count))


@numpy()
def apply_along_axis(func1d: Any, axis: Any, arr: Any, *args: Any, **kwargs: Any) -> Traced:
    x = asarray(arr)
    axis = one_axis(axis, x.ndim)
    x = moveaxis(x, axis, -1)
    rows = x.reshape(-1, x.shape[-1])
    results = mapped(lambda place: asarray(engine().call(func1d, rows[place], *args, **kwargs)), rows.shape[0])
    results = reshaped(results, x.shape[:-1] + results.shape[1:])
    extra = results.ndim - x.ndim + 1
    return moveaxis(results, range(x.ndim - 1, results.ndim), range(axis, axis + extra))


@numpy()
def apply_over_axes(func: Any, a: Any, axes: Any) -> Traced:
    x = asarray(a)
    for axis in some_axes(axes, x.ndim):
        result = asarray(engine().call(func, x, axis))
        x = result if result.ndim == x.ndim else expand_dims(result, axis)
    return x


@numpy("vectorize.__call__")
def vectorized(self: np.vectorize, *args: Any, **kwargs: Any) -> Traced:
    only("vectorize: signature", self.signature, None)
    given: dict[Any, Any] = dict([*enumerate(args), *kwargs.items()])
    varying = [key for key in given if key not in self.excluded]
    arrays = broadcast_arrays(*(given[key] for key in varying))
    vectors = dict(zip(varying, map(flattened, arrays), strict=True))

    def element(place: Any) -> Traced:
        values = given | {key: vector[place] for key, vector in vectors.items()}
        result = engine().call(self.pyfunc, *(values.pop(number) for number in range(len(args))), **values)
        if isinstance(result, tuple):
            raise Unsupported("np.vectorize of a function with several results is not supported")
        return asarray(result)

    count = vectors[varying[0]].shape[0]
    if self.otypes:
        return array(mapped(element, count).reshape(arrays[0].shape), self.otypes[0])
    # NumPy makes one more call, and gives all results the type of that one's.
    require(asarray(count) > 0, ValueError, "cannot call `vectorize` on size 0 inputs unless `otypes` is set")
    first = element(0)
    results = mapped(element, count)
    if first.kind == "float":
        message = "np.vectorize may truncate its results, since the first may be an integer; give it `otypes=[float]`"
        engine().unless_types_are_exact(lambda: (first % 1 != 0) | (results % 1 == 0).all(), message)
    return array(results.reshape(arrays[0].shape), first.dtype)


def _steps(item: slice) -> Traced:
    start = 0 if item.start is None else item.start
    if isinstance(item.step, complex):
        return linspace(start, item.stop, int(abs(item.step)))
    return arange(start, item.stop, item.step)


def _spelt_out(key: Any) -> list[Traced]:
    """The arrays that the items of `np.r_[...]` stand for."""

    def spelt(item: Any) -> Traced:
        if isinstance(item, str):
            raise Unsupported("a directive in np.r_ or np.c_ is not supported")
        return _steps(item) if isinstance(item, slice) else asarray(item)

    parts, _ = promoted(*map(spelt, key if isinstance(key, tuple) else (key,)))
    return [at_least(part, 1) for part in parts]


def _grid(key: Any, sparse: bool) -> Any:
    if isinstance(key, slice):
        return _steps(key)
    for item in () if sparse else (each for each in key if not isinstance(each.step, complex)):
        step = 1 if item.step is None else item.step
        count = asarray(item.stop - (0 if item.start is None else item.start)) / step
        require(count > -1, ValueError, "negative dimensions are not allowed")
    axes = list(map(_steps, key))
    kind = "f" if any(axis.dtype.kind == "f" for axis in axes) else "i"
    grids = meshgrid(*(as_kind(axis, kind) for axis in axes), indexing="ij", sparse=sparse)
    return tuple(grids) if sparse else stack(grids)


def _columns(key: Any) -> Traced:
    parts = _spelt_out(key)
    return column_stack(parts) if all(part.ndim < 3 for part in parts) else concatenate(parts, -1)


numpy.update(
    {
        "vectorize": lambda *args, **kwargs: np.vectorize(*args, **kwargs),
        "r_.__getitem__": lambda key: concatenate(_spelt_out(key)),
        "c_.__getitem__": _columns,
        "mgrid.__getitem__": lambda key: _grid(key, sparse=False),
        "ogrid.__getitem__": lambda key: _grid(key, sparse=True),
    }
)
