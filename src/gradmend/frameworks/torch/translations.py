"""PyTorch's functions and tensor methods on traced values, in terms of the NumPy library.

Where NumPy has a method of the same name, PyTorch's meaning holds for what a PyTorch call returned, and for a call
that could only be PyTorch's. The function's own arguments are NumPy arrays.
"""

from collections.abc import Callable
from functools import partial, wraps
from types import MethodType
from typing import Any, NamedTuple

import numpy as np

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.array import Array, stop_gradient
from gradmend.compiler.frontend.library import activations, reductions, shapes, translating
from gradmend.compiler.frontend.library.arithmetic import clip, maximum, multiply
from gradmend.compiler.frontend.library.axes import as_dims, as_int, one_axis, rank_of
from gradmend.compiler.frontend.library.creation import arange, eye, full, full_like, iota
from gradmend.compiler.frontend.library.indexing import assign
from gradmend.compiler.frontend.library.methods import packed
from gradmend.compiler.frontend.library.registry import (
    DIALECTS,
    METHODS,
    PROPERTIES,
    Implementation,
    Namespace,
    guarded,
    method,
    only,
)
from gradmend.compiler.frontend.library.sorting import argsort, top_k
from gradmend.compiler.frontend.library.translating import converted, of_numpy, same_as
from gradmend.compiler.frontend.library.values import (
    Traced,
    as_dtype,
    asarray,
    cast,
    copy,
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


def _as_tensors(result: Any) -> Any:
    if isinstance(result, tuple):
        return getattr(result, "_make", tuple)(map(_as_tensors, result))
    return result._in_dialect("torch") if isinstance(result, Surface) else result


def _giving_tensors(table: dict[str, Implementation]) -> dict[str, Implementation]:
    def marking(function: Implementation) -> Implementation:
        return wraps(function)(lambda *args, **kwargs: _as_tensors(function(*args, **kwargs)))

    return {names: marking(function) for names, function in table.items()}


def _reduction(function: Callable[..., Traced]) -> Implementation:
    def call(input: Any, dim: Any = None, keepdim: bool = False, *, axis: Any = None, keepdims: bool = False) -> Traced:
        dim = axis if dim is None else dim
        return function(
            input, None if isinstance(dim, (list, tuple)) and not dim else dim, keepdims=keepdim or keepdims
        )

    return call


def _spread(function: Callable[..., Traced]) -> Implementation:
    def call(
        input: Any, dim: Any = None, *, unbiased: bool = True, correction: Any = None, keepdim: bool = False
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
    return argsort(-asarray(input) if descending else input, dim)


def _sort(input: Any, dim: Any = -1, descending: bool = False, *, stable: bool = False) -> Picked:
    order = _argsort(input, dim, descending)
    return Picked(of_numpy("take_along_axis")(input, order, dim), order)


def _gather(input: Any, dim: Any, index: Any) -> Traced:
    x, index = asarray(input), asarray(index)
    axis = one_axis(dim, x.ndim)
    beside = tuple(slice(None if each == axis else size) for each, size in enumerate(index.shape))
    return of_numpy("take_along_axis")(x[beside], index, axis)


def _flatten(input: Any, start_dim: Any = 0, end_dim: Any = -1) -> Traced:
    x = shapes.at_least(input, 1)
    first, last = one_axis(start_dim, x.ndim), one_axis(end_dim, x.ndim) + 1
    return x.reshape((*x.shape[:first], product(x.shape[first:last]), *x.shape[last:]))


def _squeeze(input: Any, dim: Any = None) -> Traced:
    x = asarray(input)
    return shapes.squeeze(x, None if dim is None else [axis for axis in as_dims(dim) if x.shape[as_int(axis)] <= 1])


def _expand(x: Traced, *sizes: Any) -> Traced:
    wanted = as_dims(packed(sizes))
    own = (1,) * (len(wanted) - x.ndim) + x.shape
    return expanded(x, tuple(have if size == -1 else size for size, have in zip(wanted, own, strict=True)))


def _split(tensor: Any, split_size_or_sections: Any, dim: Any = 0) -> tuple[Traced, ...]:
    if rank_of(split_size_or_sections):
        return tuple(translating.chunks(tensor, split_size_or_sections, dim))
    size = as_int(split_size_or_sections)
    return tuple(shapes.array_split(tensor, range(size, asarray(tensor).shape[dim], size), dim))


def _norm(input: Any, p: Any = 2, dim: Any = None, keepdim: bool = False) -> Traced:
    only("norm: p", isinstance(p, str) and p != "fro", False)
    return of_numpy("linalg.vector_norm")(input, axis=dim, keepdims=keepdim, ord=2 if p in ("fro", None) else p)


def _scaled(name: str) -> Implementation:
    return lambda input, other, *, alpha=1: of_numpy(name)(input, other if alpha == 1 else multiply(other, alpha))


_UNARY = """abs acos=arccos acosh=arccosh asin=arcsin asinh=arcsinh atan=arctan atanh=arctanh arccos arcsin arctan ceil
cos cosh exp exp2 expm1 floor log log10 log1p log2 neg=negative round sign sin sinh sqrt square tan tanh trunc isnan
isinf isfinite logical_not clone=copy t=transpose det=linalg.det inverse=linalg.inv trace"""
_BINARY = """mul=multiply multiply div=divide divide true_divide pow=power maximum minimum atan2=arctan2 hypot remainder
fmod logaddexp eq=equal ne=not_equal lt=less le=less_equal gt=greater ge=greater_equal logical_and logical_or
logical_xor matmul mm=matmul bmm=matmul mv=matmul dot outer kron reshape tile broadcast_to"""
_REDUCTIONS = "sum mean prod amax amin any all argmax argmin nansum"

# Each is both a function and a method.
_BOTH: dict[str, Implementation] = {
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
    "norm": _norm,
    "argsort": _argsort,
    "sort": _sort,
    "gather": _gather,
    "flatten": _flatten,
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


def _constructor(make: Callable[..., Traced]) -> Implementation:
    """Everything is on the op's own device, and a value's gradient is always followed."""

    def call(*args: Any, dtype: Any = None, device: Any = None, requires_grad: bool = False, **kwargs: Any) -> Traced:
        return make(*args, dtype=None if dtype is None else as_dtype(dtype), **kwargs)

    return call


def _filled(value: int) -> Implementation:
    return _constructor(lambda *size, dtype: full(packed(size), value, dtype or float))


def _filled_like(value: int) -> Implementation:
    return _constructor(lambda input, *, dtype: full_like(input, value, dtype))


def _pad(input: Any, pad: Any, mode: str = "constant", value: Any = None) -> Traced:
    x, pairs = asarray(input), list(zip(pad[::2], pad[1::2], strict=True))
    if any(isinstance(width, int) and width < 0 for width in pad):
        raise Unsupported("negative padding is not supported")
    options = {"constant_values": 0 if value is None else value} if mode == "constant" else {}
    mode = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    return of_numpy("pad")(x, [(0, 0)] * (x.ndim - len(pairs)) + pairs[::-1], mode, **options)


def _loss(of_error: Callable[[Traced], Traced]) -> Implementation:
    def call(input: Any, target: Any, *, reduction: str = "mean") -> Traced:
        only("reduction", reduction, "mean", "sum", "none")
        losses = of_error(floats(input) - target)
        return losses if reduction == "none" else of_numpy(reduction)(losses)

    return call


_FUNCTIONS: dict[str, Implementation] = {
    "tensor": _constructor(lambda data, *, dtype: converted(data, dtype)),
    "as_tensor from_numpy": _constructor(lambda data, *, dtype: cast(data, dtype or asarray(data).dtype)),
    "zeros empty": _filled(0),
    "ones": _filled(1),
    "zeros_like empty_like": _filled_like(0),
    "ones_like": _filled_like(1),
    "full": _constructor(lambda size, fill_value, *, dtype: full(size, fill_value, dtype)),
    "full_like": _constructor(lambda input, fill_value, *, dtype: full_like(input, fill_value, dtype)),
    "arange": _constructor(lambda start, end=None, step=None, *, dtype: arange(start, end, step, dtype)),
    "linspace": _constructor(lambda start, end, steps, *, dtype: of_numpy("linspace")(start, end, steps, dtype=dtype)),
    "eye": _constructor(lambda n, m=None, *, dtype: eye(n, m, 0, dtype)),
    "cat concat concatenate": lambda tensors, dim=0: of_numpy("concatenate")(tensors, dim),
    "stack": lambda tensors, dim=0: of_numpy("stack")(tensors, dim),
    "where": lambda condition, input, other: select(condition, input, other),
    "einsum": lambda equation, *operands: of_numpy("einsum")(equation, *operands),
    "tensordot": lambda a, b, dims=2: of_numpy("tensordot")(a, b, dims),
    "is_tensor": lambda obj: hasattr(obj, "_known"),
    "linalg.norm": lambda A, ord=None, dim=None, keepdim=False: of_numpy("linalg.norm")(A, ord, dim, keepdim),
    "linalg.vector_norm": lambda x, ord=2, dim=None, keepdim=False: _norm(x, ord, dim, keepdim),
    **same_as("hstack vstack linalg.inv linalg.det", 1),
}
_FUNCTIONAL: dict[str, Implementation] = {
    **{name: _BOTH[name] for name in ("softmax", "log_softmax", "sigmoid", "tanh")},
    "relu": lambda input: activations.relu(input),
    "relu6": lambda input: activations.relu6(input),
    "silu": lambda input: activations.silu(input),
    "elu": lambda input, alpha=1.0: activations.elu(input, alpha),
    "leaky_relu": lambda input, negative_slope=0.01: activations.leaky_relu(input, negative_slope),
    "gelu": lambda input, approximate="none": activations.gelu(input, approximate == "tanh"),
    "softplus": lambda input: select(floats(input) > 20, input, activations.softplus(input)),
    "logsigmoid": activations.log_sigmoid,
    "linear": lambda input, weight, bias=None: asarray(input) @ asarray(weight).T + (0 if bias is None else bias),
    "normalize": lambda input, p=2, dim=1, eps=1e-12: input / maximum(_norm(input, p, dim, True), eps),
    "one_hot": lambda tensor, num_classes: cast(
        of_numpy("take")(iota(num_classes), tensor)[..., None] == iota(num_classes), int
    ),
    "pad": _pad,
    "mse_loss": _loss(lambda error: error * error),
    "l1_loss": _loss(abs),
}
Namespace("torch").update(_giving_tensors(_BOTH | _FUNCTIONS))
Namespace("torch.nn.functional").update(_giving_tensors(_FUNCTIONAL))

_IN_PLACE = "add sub mul div clamp masked_fill"
_KEYWORDS = {"dim", "keepdim", "unbiased", "correction", "descending", "start_dim", "end_dim", "dim0"}


def _either(name: str, theirs: Implementation) -> Implementation:
    ours = METHODS[name]
    return lambda x, *args, **kwargs: (theirs if _KEYWORDS & set(kwargs) else ours)(x, *args, **kwargs)


def _transpose(x: Traced, *axes: Any) -> Traced:
    if len(axes) == x.ndim == 2 and [as_int(axis) % 2 for axis in axes] == [0, 1]:
        raise TypeError("x.transpose(0, 1) swaps the axes in PyTorch and keeps them in NumPy. Write x.T, or just x.")
    return shapes.swapaxes(x, *axes) if len(axes) == 2 else shapes.transpose(x, packed(axes) if axes else None)


def _detach(x: Traced) -> Traced:
    """`x.detach().numpy()` is how a tensor becomes an array, so that conversion takes the gradient up again."""
    result: Traced = x._detached() if isinstance(x, Array) else stop_gradient(x)
    result.before_detach = x
    return result


def _to(x: Traced, *targets: Any, dtype: Any = None, device: Any = None, non_blocking: bool = False) -> Traced:
    for target in (*targets, dtype):
        if target is not None and type(target).__name__ not in ("str", "device"):
            x = cast(x, getattr(target, "dtype", target))
    return x


def _in_place(function: Implementation) -> Implementation:
    def call(x: Traced, *args: Any, **kwargs: Any) -> Traced:
        assign(x, function(x, *args, **kwargs))
        return x

    return call


def _new(value: int) -> Implementation:
    return lambda x, *size: full(packed(size), value, x.dtype)


def _ravel(x: Traced, *args: Any, order: str = "C", **kwargs: Any) -> Traced:
    if kwargs or (args and not isinstance(args[0], str)):
        return _flatten(x, *args, **kwargs)
    return copy(shapes.ravel(x, *args or [order]))


_METHODS: dict[str, Implementation] = {
    **{f"{name}_": _in_place(_BOTH[name]) for name in _IN_PLACE.split()},
    "view": lambda x, *shape: _viewed(x, packed(shape)),
    "view_as reshape_as": lambda x, other: x.reshape(other.shape),
    "expand": _expand,
    "expand_as": lambda x, other: expanded(x, other.shape),
    "dim": lambda x: x.ndim,
    "detach": _detach,
    "cpu cuda contiguous": lambda x: x,
    "requires_grad_": lambda x, requires_grad=True: x,
    "to": _to,
    "type type_as": lambda x, other: _to(x, other),
    "float double half": lambda x: cast(x, float),
    "long": lambda x: cast(x, int),
    "int": lambda x: cast(x, "int32"),
    "bool": lambda x: cast(x, bool),
    "new_zeros new_empty": _new(0),
    "new_ones": _new(1),
    "new_full": lambda x, size, fill_value: full(size, fill_value, x.dtype),
    "new_tensor": lambda x, data: converted(data, x.dtype),
    "copy_ fill_": _in_place(lambda x, value: value),
    "zero_": _in_place(lambda x: 0),
}
_SHARED = {name: function for name, function in _BOTH.items() if name in METHODS} | {
    "reshape": METHODS["reshape"],
    "repeat": lambda x, *counts: of_numpy("tile")(x, packed(counts)),
    "size": lambda x, dim=None: x.shape if dim is None else x.shape[dim],
    "nonzero": of_numpy("argwhere"),
}
DIALECTS["torch"] = {
    name: partial(MethodType, guarded(function, f".{name}()")) for name, function in _giving_tensors(_SHARED).items()
} | {name: lambda x, name=name: _as_tensors(PROPERTIES[name](x)) for name in ("T", "mT")}
method.update(
    {
        name: _either(name, function) if name in METHODS else function
        for name, function in _giving_tensors(_BOTH).items()
    }
    | _giving_tensors(_METHODS)
    | {"transpose": _transpose, "flatten": _ravel}
)
PROPERTIES["data"] = lambda x: METHODS["detach"](x)
PROPERTIES.setdefault("device", lambda x: "cpu")


def _viewed(x: Traced, shape: Any) -> Traced:
    if isinstance(shape, (str, type, np.dtype)) or type(shape).__name__ == "dtype":
        raise Unsupported("viewing an array's memory as another dtype is not supported")
    return x.reshape(shape)
