"""PyTorch's tensor methods on traced values, in terms of the NumPy library. Most are functions too."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NamedTuple

import numpy as np

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.array import Array
from gradmend.compiler.frontend.library import activations, reductions, shapes, translating
from gradmend.compiler.frontend.library.arithmetic import clip, isnan, multiply
from gradmend.compiler.frontend.library.axes import along, as_dim, as_dims, as_int, one_axis, rank_of, with_axis
from gradmend.compiler.frontend.library.creation import full
from gradmend.compiler.frontend.library.indexing import assign
from gradmend.compiler.frontend.library.methods import packed
from gradmend.compiler.frontend.library.registry import (
    METHODS,
    Implementation,
    guarded,
    only,
)
from gradmend.compiler.frontend.library.sorting import argsort, top_k
from gradmend.compiler.frontend.library.translating import converted, of_numpy, same_as
from gradmend.compiler.frontend.library.values import (
    Traced,
    agreed,
    as_view,
    asarray,
    cast,
    contiguous,
    copy,
    detached,
    expanded,
    floats,
    primitive,
    select,
)
from gradmend.compiler.frontend.surface import Surface
from gradmend.compiler.ir.sizes import product


class Picked(NamedTuple):
    values: Traced
    indices: Traced


def _reduction(function: Callable[..., Traced]) -> Implementation:
    def call(input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Traced:
        x = input if dtype is None else cast(input, dtype)
        result = function(x, None if isinstance(dim, (list, tuple)) and not dim else dim, keepdims=keepdim)
        return cast(result, dtype or np.int64) if dtype or result.dtype == np.uint64 else result

    return call


def _spread(function: Callable[..., Traced]) -> Implementation:
    def call(
        input: Any, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
    ) -> Any:
        if isinstance(dim, bool):
            dim, unbiased = None, dim
        return function(input, dim, ddof=int(unbiased) if correction is None else correction, keepdims=keepdim)

    return call


def _extreme(name: str) -> Implementation:
    def call(input: Any, dim: Any = None, keepdim: bool = False) -> Any:
        if dim is None:
            return of_numpy(name)(input)
        if isinstance(dim, Surface) and not dim.weak:
            return of_numpy(f"{name}imum")(input, dim)
        return Picked(*(of_numpy(each)(input, dim, keepdims=keepdim) for each in (name, f"arg{name}")))

    return call


def _argsort(input: Any, dim: Any = -1, descending: bool = False, *, stable: bool = False) -> Traced:
    if not descending:
        return argsort(input, dim)
    # Equal elements keep their order, and NaN comes first.
    return asarray(input).shape[dim] - 1 - shapes.flip(argsort(shapes.flip(input, dim), dim), dim)


def _sort(input: Any, dim: Any = -1, descending: bool = False, *, stable: bool = False) -> Picked:
    order = _argsort(input, dim, descending)
    return Picked(of_numpy("take_along_axis")(input, order, dim), order)


def _gather(input: Any, dim: Any, index: Any) -> Traced:
    x, index = asarray(input), asarray(index)
    axis = one_axis(dim, x.ndim)
    beside = tuple(slice(None if each == axis else size) for each, size in enumerate(index.shape))
    return of_numpy("take_along_axis")(x[beside], index, axis)


def flatten(input: Any, start_dim: Any = 0, end_dim: Any = -1) -> Traced:
    x = shapes.at_least(input, 1)
    first, last = one_axis(start_dim, x.ndim), one_axis(end_dim, x.ndim) + 1
    return x.reshape((*x.shape[:first], product(x.shape[first:last]), *x.shape[last:]))


def _squeeze(input: Any, dim: Any = None) -> Traced:
    x = asarray(input)
    return shapes.squeeze(x, None if dim is None else [axis for axis in as_dims(dim) if x.shape[as_int(axis)] <= 1])


def _expand(x: Traced, *sizes: Any) -> Traced:
    wanted = as_dims(packed(sizes))
    own = (1,) * (len(wanted) - x.ndim) + x.shape
    shape = tuple(have if size == -1 else size for size, have in zip(wanted, own, strict=True))
    return as_view(expanded(x, shape), x)


def _split(tensor: Any, split_size_or_sections: Any, dim: Any = 0) -> tuple[Traced, ...]:
    if rank_of(split_size_or_sections):
        return tuple(translating.chunks(tensor, split_size_or_sections, dim))
    size = as_int(split_size_or_sections)
    return tuple(shapes.array_split(tensor, range(size, asarray(tensor).shape[dim], size), dim))


def norm(input: Any, p: Any = 2, dim: Any = None, keepdim: bool = False) -> Traced:
    only("norm: p", isinstance(p, str) and p != "fro", False)
    return of_numpy("linalg.vector_norm")(input, axis=dim, keepdims=keepdim, ord=2 if p in ("fro", None) else p)


def _median(input: Any, dim: Any = None, keepdim: bool = False) -> Any:
    """The lower of the two in the middle, or a NaN if there is one."""
    x, axis = with_axis(input, dim)
    order = argsort(x, axis)
    middle, last = (along(order, axis, slice(at, at + 1)) for at in ((x.shape[axis] - 1) // 2, x.shape[axis] - 1))
    index = select(isnan(x).any(axis, keepdims=True), last, middle)
    picked = [of_numpy("take_along_axis")(x, index, axis), index]
    values, indices = picked if keepdim else (copy(shapes.squeeze(each, axis)) for each in picked)
    return values if dim is None else Picked(values, indices)


def _narrow(input: Any, dim: Any, start: Any, length: Any) -> Traced:
    part = along(along(asarray(input), as_int(dim), slice(start, None)), as_int(dim), slice(length))
    agreed(part.shape[dim], as_dim(length), "narrow: start + length exceeds the size of the dimension")
    return part


def _with_aliases(function: Implementation) -> Implementation:
    """PyTorch takes NumPy's names for these keywords too."""
    names = {"axis": "dim", "keepdims": "keepdim"}

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **{names.get(name, name): value for name, value in kwargs.items()})

    return call


def _scaled(name: str) -> Implementation:
    return lambda input, other, *, alpha=1: of_numpy(name)(input, other if alpha == 1 else multiply(other, alpha))


_UNARY = """abs acos=arccos acosh=arccosh asin=arcsin asinh=arcsinh atan=arctan atanh=arctanh arccos arcsin arctan ceil
cos cosh exp exp2 expm1 floor log log10 log1p log2 neg=negative round sign sin sinh sqrt square tan tanh trunc isnan
isinf isfinite logical_not clone=copy t=transpose det=linalg.det inverse=linalg.inv trace"""
_BINARY = """mul=multiply multiply div=divide divide true_divide pow=power maximum minimum atan2=arctan2 hypot remainder
fmod logaddexp eq=equal ne=not_equal lt=less le=less_equal gt=greater ge=greater_equal logical_and logical_or
logical_xor matmul mm=matmul bmm=matmul mv=matmul dot outer kron reshape tile broadcast_to"""
_IN_PLACE = "add sub mul div pow neg abs exp log sqrt tanh sigmoid relu clamp clamp_min clamp_max masked_fill"
_TAKE_AXIS = "logsumexp std var max min median argsort sort cumsum cumprod squeeze"
_REDUCTIONS = "sum mean prod amax amin any all argmax argmin nansum"

# Each is both a function and a method.
BOTH: dict[str, Implementation] = {
    **same_as(_UNARY, 1),
    **same_as(_BINARY, 2),
    **{name: _reduction(of_numpy(name)) for name in _REDUCTIONS.split()},
    "logsumexp": _reduction(reductions.logsumexp),
    "std": _spread(reductions.std),
    "var": _spread(reductions.var),
    "max": _extreme("max"),
    "min": _extreme("min"),
    "add": _scaled("add"),
    "sub": _scaled("subtract"),
    "norm": norm,
    "argsort": _argsort,
    "sort": _sort,
    "median": _median,
    "narrow": _narrow,
    "nonzero": lambda input, *, as_tuple=False: of_numpy("nonzero" if as_tuple else "argwhere")(input),
    "gather": _gather,
    "flatten": flatten,
    "squeeze": _squeeze,
    "split": _split,
    "chunk": lambda input, chunks, dim=0: _split(input, -(-asarray(input).shape[dim] // chunks), dim),
    "topk": lambda input, k, dim=-1, largest=True, sorted=True: Picked(*top_k(input, as_int(k), dim, largest)),
    "cumsum": lambda input, dim: reductions.cumsum(input, dim),
    "cumprod": lambda input, dim: reductions.cumprod(input, dim),
    "clamp": lambda input, min=None, max=None: clip(input, min, max),
    "clip": lambda input, min=None, max=None: clip(input, min, max),
    "clamp_min": lambda input, min: clip(input, min, None),
    "clamp_max": lambda input, max: clip(input, None, max),
    "unsqueeze": lambda input, dim: shapes.expand_dims(input, dim),
    "transpose": lambda input, dim0, dim1: shapes.swapaxes(input, dim0, dim1),
    "permute": lambda input, *dims: shapes.transpose(input, packed(dims)),
    "movedim": shapes.moveaxis,
    "unbind": lambda input, dim=0: shapes.unstack(input, axis=dim),
    "flip": lambda input, dims: copy(shapes.flip(input, dims)),
    "roll": lambda input, shifts, dims=None: of_numpy("roll")(input, shifts, dims),
    "diff": lambda input, n=1, dim=-1: of_numpy("diff")(input, n, dim),
    "repeat_interleave": lambda input, repeats, dim=None: of_numpy("repeat")(input, repeats, dim),
    "index_select": lambda input, dim, index: of_numpy("take")(input, index, dim),
    "masked_fill": lambda input, mask, value: select(mask, cast(value, asarray(input).dtype), input),
    "diag": lambda input, diagonal=0: of_numpy("diag")(input, diagonal),
    "tril": lambda input, diagonal=0: of_numpy("tril")(input, diagonal),
    "triu": lambda input, diagonal=0: of_numpy("triu")(input, diagonal),
    "numel": lambda input: asarray(input).size,
    "reciprocal": lambda input: 1 / floats(input),
    "rsqrt": translating.reciprocal_root,
    "erf": lambda input: primitive("erf", input),
    "lgamma": lambda input: primitive("gammaln", input),
    "relu": activations.relu,
    "sigmoid": activations.sigmoid,
    "softmax": lambda input, dim: activations.softmax(input, dim),
    "log_softmax": lambda input, dim: activations.log_softmax(input, dim),
}
BOTH |= {name: _with_aliases(BOTH[name]) for name in [*_REDUCTIONS.split(), *_TAKE_AXIS.split()]}


def keeps(x: Traced, axes: tuple[Any, ...]) -> bool:
    """Whether it is `transpose(0, 1)` of a matrix, which changes nothing in NumPy."""
    return len(axes) == x.ndim == 2 and [as_int(axis) % 2 for axis in axes] == [0, 1]


def _detach(x: Traced) -> Traced:
    """`x.detach().numpy()` is how a tensor becomes an array, so that conversion takes the gradient up again."""
    result: Traced = x._detached() if isinstance(x, Array) else detached(x)
    result.before_detach = x
    return result


def in_place(function: Implementation) -> Implementation:
    def call(x: Traced, *args: Any, **kwargs: Any) -> Traced:
        assign(x, function(x, *args, **kwargs))
        return x

    # The write must reach the very object, which the registry would pass on under another name.
    call.checks_options = True  # type: ignore[attr-defined]
    return call


def _size(x: Traced, dim: Any = None) -> Any:
    return x.shape if dim is None else x.shape[dim]


def _put(x: Traced, index: Any, source: Any) -> Traced:
    of_numpy("put")(result := copy(x), index, source)
    return result


def _to(x: Traced, *targets: Any, dtype: Any = None, device: Any = None, non_blocking: bool = False) -> Traced:
    for target in (*targets, dtype):
        if target is not None and type(target).__name__ not in ("str", "device"):
            x = cast(x, getattr(target, "dtype", target))
    return x


def _new(value: int) -> Implementation:
    return lambda x, *size: full(packed(size), value, x.dtype)


def _viewed(x: Traced, shape: Any) -> Traced:
    if isinstance(shape, (str, type, np.dtype)) or type(shape).__name__ == "dtype":
        raise Unsupported("viewing an array's memory as another dtype is not supported")
    return x.reshape(shape)


def _cast(dtype: str, x: Traced) -> Traced:
    return cast(x, dtype)


_CASTS = {"float": "float32", "double": "float64", "half": "float16", "bfloat16": "bfloat16", "bool": "bool"} | {
    "long": "int64",
    "int": "int32",
    "short": "int16",
    "byte": "uint8",
}
OWN: dict[str, Implementation] = {
    **{f"{name}_": in_place(guarded(BOTH[name], f".{name}_()")) for name in _IN_PLACE.split()},
    "view": lambda x, *shape: _viewed(x, packed(shape)),
    "view_as reshape_as": lambda x, other: x.reshape(other.shape),
    "expand": _expand,
    "expand_as": lambda x, other: _expand(x, other.shape),
    "dim": lambda x: x.ndim,
    "detach": _detach,
    "cpu cuda": lambda x: x,
    "contiguous": contiguous,
    "requires_grad_": lambda x, requires_grad=True: x,
    "to": _to,
    "type type_as": lambda x, other: _to(x, other),
    **{name: partial(_cast, dtype) for name, dtype in _CASTS.items()},
    "is_floating_point": lambda x: x.kind == "float",
    "new_zeros new_empty": _new(0),
    "new_ones": _new(1),
    "new_full": lambda x, size, fill_value: full(size, fill_value, x.dtype),
    "new_tensor": lambda x, data: converted(data, x.dtype),
    "copy_ fill_": in_place(lambda x, value: value),
    "zero_": in_place(lambda x: 0),
}
_ONLY_METHODS: dict[str, Implementation] = {
    "repeat": lambda x, *counts: of_numpy("tile")(x, packed(counts)),
    "size": _size,
    "put": _put,
}
# NumPy's arrays have attributes of these names too. Its `reshape` serves for both.
SHARED = {
    name: guarded(function, f".{name}()")
    for name, function in (BOTH | _ONLY_METHODS).items()
    if (name in METHODS or name in _ONLY_METHODS) and name != "reshape"
}
