"""TensorFlow's functions on traced values, in terms of the NumPy library."""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from gradmend.compiler import trees
from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.engine import engine
from gradmend.compiler.frontend.library import activations, reductions, translating
from gradmend.compiler.frontend.library.arithmetic import add, clip, equal, subtract
from gradmend.compiler.frontend.library.axes import along, as_dims, as_int, one_axis, rank_of, size_vector
from gradmend.compiler.frontend.library.creation import arange, eye, full, full_like, iota, offsets, zeros, zeros_like
from gradmend.compiler.frontend.library.indexing import write
from gradmend.compiler.frontend.library.matrices import diagonal_matrix, last_diagonal
from gradmend.compiler.frontend.library.registry import Implementation, Namespace, method, only
from gradmend.compiler.frontend.library.sorting import argsort, top_k
from gradmend.compiler.frontend.library.tensors import frozen, translated
from gradmend.compiler.frontend.library.translating import Tensors, converted, of_numpy, same_as
from gradmend.compiler.frontend.library.values import (
    Traced,
    agreed,
    as_dtype,
    asarray,
    cast,
    common_dtype,
    copy,
    detached,
    floats,
    primitive,
    require,
    select,
    typed,
)
from gradmend.compiler.ir.sizes import Sym
from gradmend.frameworks.tensorflow.dialect import TensorFlow

DIALECT = TensorFlow()
tf = Tensors(lambda: DIALECT, "tensorflow")

_UNARY = """abs acos=arccos acosh=arccosh asin=arcsin asinh=arcsinh atan=arctan atanh=arctanh cos cosh exp floor
logical_not negative round sign sin sinh sqrt square tan tanh math.ceil=ceil math.expm1=expm1 math.log=log
math.log1p=log1p math.rint=rint math.is_nan=isnan math.is_inf=isinf math.is_finite=isfinite identity=copy
math.reciprocal=reciprocal math.real=real math.imag=imag math.conj=conj math.angle=angle linalg.det linalg.inv
linalg.matrix_transpose=matrix_transpose linalg.trace linalg.cholesky signal.fft=fft.fft signal.ifft=fft.ifft"""
_BINARY = """add subtract multiply maximum minimum pow=power atan2=arctan2 equal not_equal less
less_equal greater greater_equal logical_and logical_or math.logical_xor=logical_xor math.floordiv=floor_divide
math.floormod=remainder scalar_mul=multiply linalg.cross=cross"""
tf.update(same_as(_UNARY, 1) | same_as(_BINARY, 2))


class StaticShape(tuple[Any, ...]):
    def as_list(self) -> list[Any]:
        return list(self)


class TopK(NamedTuple):
    values: Traced
    indices: Traced


def _reduction(function: Callable[..., Traced], of_integers: bool = True) -> Implementation:
    def call(input_tensor: Any, axis: Any = None, keepdims: Any = False) -> Traced:
        if not of_integers and asarray(input_tensor).kind == "int":
            raise Unsupported("this reduction of integers is not supported")
        result = function(input_tensor, axis, keepdims=bool(keepdims))
        return cast(result, asarray(input_tensor).dtype) if result.kind == "int" else result

    return call


_REDUCTIONS = {
    **{f"reduce_{name}": _reduction(of_numpy(name)) for name in ("sum", "prod", "max", "min", "any", "all")},
    "reduce_mean": _reduction(reductions.mean, of_integers=False),
    "reduce_logsumexp": _reduction(reductions.logsumexp),
}
tf.update(_REDUCTIONS | {f"compat.v1.{name}": function for name, function in _REDUCTIONS.items()})


def _converted(value: Any, dtype: Any = None) -> Traced:
    """Python's integers get 32 bits, unless they need more."""
    result, leaves = converted(value, dtype), trees.leaves(value)
    fits = all(isinstance(each, Sym) or (type(each) is int and abs(each) < 2**31) for each in leaves)
    return typed(result, np.dtype(np.int32)) if dtype is None and leaves and fits else result


def _cast(x: Any, dtype: Any, name: Any = None) -> Any:
    """A variable that has the dtype is itself the result, which then sees a later `assign`."""
    is_kept = getattr(x, "dialect", None) is DIALECT and x.dtype == as_dtype(dtype)
    return x if is_kept else translated(DIALECT, converted, x, dtype)


# It must see the dialect, which the registry takes off what it passes on.
_cast.checks_options = True  # type: ignore[attr-defined]
Namespace("tensorflow").update({"cast": _cast})


def _range_type(*bounds: Any) -> Any:
    return common_dtype(*(_converted(each) for each in bounds if each is not None))


@tf("constant compat.v1.constant")
def constant(value: Any, dtype: Any = None, shape: Any = None) -> Traced:
    result = _converted(value, dtype)
    return result if shape is None else full(shape, result.reshape(())) if result.size == 1 else result.reshape(shape)


@tf()
def concat(values: Any, axis: Any) -> Any:
    if isinstance(values, (list, tuple)) and any(getattr(part, "listed_sizes", None) for part in values):
        return size_vector(tuple(size for part in values for size in as_dims(part)))
    return (
        of_numpy("concatenate")(values, axis)
        if isinstance(values, (list, tuple)) or hasattr(values, "_as_array")
        else values
    )


@tf()
def matmul(a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False) -> Traced:
    a, b = asarray(a), asarray(b)
    if min(a.ndim, b.ndim) < 2:
        raise ValueError("tf.matmul needs matrices")
    return (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)


@tf()
def gather(params: Any, indices: Any, *, axis: Any = None, batch_dims: int = 0) -> Traced:
    x, indices = asarray(params), asarray(indices)
    require(indices >= 0, IndexError, "tf.gather: an index is negative")
    if not batch_dims:
        return of_numpy("take")(x, indices, 0 if axis is None else axis)
    only("gather: axis", batch_dims if axis is None else one_axis(axis, x.ndim), batch_dims)
    batch = [iota(size).reshape(-1, *[1] * (indices.ndim - 1 - n)) for n, size in enumerate(x.shape[:batch_dims])]
    return x[(*batch, indices)]


def _coordinates(indices: Any) -> tuple[Traced, ...]:
    return tuple(of_numpy("moveaxis")(indices, -1, 0))


def _scattered(tensor: Any, indices: Any, updates: Any, add: bool) -> Traced:
    result = copy(tensor)
    write(result, _coordinates(indices), updates, add)
    return result


@tf()
def where(condition: Any, x: Any = None, y: Any = None) -> Traced:
    return of_numpy("argwhere")(condition) if x is None and y is None else select(condition, x, y)


@tf()
def split(value: Any, num_or_size_splits: Any, axis: Any = 0) -> list[Traced]:
    pieces = translating.chunks if rank_of(num_or_size_splits) else of_numpy("split")
    return pieces(value, num_or_size_splits, axis)


@tf("slice")
def slice_(input_: Any, begin: Any, size: Any) -> Traced:
    x = asarray(input_)
    for axis, (start, count) in enumerate(zip(as_dims(begin), as_dims(size), strict=True)):
        x = along(x, axis, slice(start, None if count == -1 else start + count))
        agreed(x.shape[axis], x.shape[axis] if count == -1 else count, "tf.slice reaches past the end of an axis")
    return x


@tf()
def pad(tensor: Any, paddings: Any, mode: str = "CONSTANT", constant_values: Any = 0) -> Traced:
    options = {"constant_values": constant_values} if mode.upper() == "CONSTANT" else {}
    return of_numpy("pad")(tensor, paddings, mode.lower(), **options)


def _running(how: str) -> Implementation:
    def call(x: Any, axis: Any = 0, exclusive: bool = False, reverse: bool = False) -> Traced:
        x = along(asarray(x), axis, slice(None, None, -1 if reverse else 1))
        result = of_numpy(f"cumulative_{how}")(x, axis=axis, dtype=x.dtype, include_initial=exclusive)
        result = along(result, axis, slice(-1)) if exclusive else result
        return of_numpy("flip")(result, axis) if reverse else result

    return call


@tf("argsort")
def argsort_(values: Any, axis: Any = -1, direction: str = "ASCENDING", stable: bool = False) -> Traced:
    only("direction", direction, "ASCENDING", "DESCENDING")
    return cast(argsort(values if direction == "ASCENDING" else -asarray(values), axis), "int32")


@tf()
def norm(tensor: Any, ord: Any = "euclidean", axis: Any = None, keepdims: Any = None) -> Traced:
    if ord in ("euclidean", "fro") or not rank_of(axis):
        order = 2 if isinstance(ord, str) else ord
        return of_numpy("linalg.vector_norm")(tensor, axis=axis, keepdims=bool(keepdims), ord=order)
    return of_numpy("linalg.norm")(tensor, ord, axis, bool(keepdims))


@tf()
def one_hot(
    indices: Any, depth: Any, on_value: Any = None, off_value: Any = None, axis: Any = None, dtype: Any = None
) -> Traced:
    hot = activations.one_hot(indices, depth, -1 if axis is None else axis)
    if on_value is None and off_value is None:
        return cast(hot, dtype or float)
    return converted(select(hot, 1 if on_value is None else on_value, 0 if off_value is None else off_value), dtype)


@tf("linalg.band_part")
def band_part(input: Any, num_lower: Any, num_upper: Any) -> Traced:
    diagonals, lower, upper = offsets(*asarray(input).shape[-2:]), as_int(num_lower), as_int(num_upper)
    return select(((diagonals >= -lower) | (lower < 0)) & ((diagonals <= upper) | (upper < 0)), input, False)


@tf("ensure_shape")
def ensure_shape(x: Any, shape: Any) -> Traced:
    x = asarray(x)
    for size, wanted in zip(x.shape, shape, strict=True):
        agreed(size, size if wanted is None else as_dims(wanted)[0], f"the shape is not compatible with {shape}")
    return x


def _called(func: Any, inp: Any, Tout: Any, stateful: bool = True) -> Any:
    """Inside a differentiable function, a callback is just another helper."""
    result = engine().call(func, *map(copy, inp))
    if not isinstance(Tout, (list, tuple)):
        return converted(result[0] if isinstance(result, (list, tuple)) and len(result) == 1 else result, Tout)
    results = result if isinstance(result, (list, tuple)) else [result]
    return [converted(each, dtype) for each, dtype in zip(results, Tout, strict=True)]


def _unless_zero(x: Any, y: Any, function: Callable[[Any, Any], Traced]) -> Traced:
    """`function(x, y)`, or 0 where `x` is, whatever `y` holds there."""
    return select(equal(x, 0), 0.0, function(floats(x), select(equal(x, 0), 1.0, y)))


def _picked(log_probabilities: Traced, labels: Any) -> Traced:
    return of_numpy("take_along_axis")(log_probabilities, asarray(labels)[..., None], -1)[..., 0]


def _like(value: int) -> Implementation:
    return lambda input, dtype=None: full_like(input, value, dtype and as_dtype(dtype))


tf.update(
    {
        "convert_to_tensor": _converted,
        "divide truediv": lambda x, y: asarray(x)._in_dialect(DIALECT) / y,
        "complex": lambda real, imag: asarray(real) + asarray(imag) * 1j,
        "stop_gradient": lambda input: detached(input),
        "shape compat.v1.shape": translating.shape_of,
        "size": lambda input: asarray(input).size,
        "rank": lambda input: asarray(input).ndim,
        "zeros": lambda shape, dtype=float: full(shape, 0, as_dtype(dtype)),
        "ones": lambda shape, dtype=float: full(shape, 1, as_dtype(dtype)),
        "zeros_like": _like(0),
        "ones_like": _like(1),
        "fill": lambda dims, value: full(dims, _converted(value)),
        "eye": lambda num_rows, num_columns=None, *, dtype=float: eye(num_rows, num_columns, 0, dtype),
        "range": lambda start, limit=None, delta=1, dtype=None: arange(
            start, limit, delta, dtype or _range_type(start, limit, delta)
        ),
        "linspace": lambda start, stop, num: of_numpy("linspace")(start, stop, num),
        "meshgrid": lambda *args, indexing="xy": list(of_numpy("meshgrid")(*args, indexing=indexing)),
        "reshape": lambda tensor, shape: of_numpy("reshape")(tensor, shape),
        "transpose": lambda a, perm=None: of_numpy("transpose")(a, perm),
        "expand_dims compat.v1.expand_dims": lambda input, axis: of_numpy("expand_dims")(input, axis),
        "squeeze": lambda input, axis=None: of_numpy("squeeze")(input, axis if axis != [] else None),
        "broadcast_to": lambda input, shape: of_numpy("broadcast_to")(input, shape),
        "stack": lambda values, axis=0: of_numpy("stack")(values, axis),
        "unstack": lambda value, *, axis=0: list(of_numpy("unstack")(value, axis=axis)),
        "tile": lambda input, multiples: of_numpy("tile")(input, multiples),
        "repeat": lambda input, repeats, axis=None: of_numpy("repeat")(input, repeats, axis),
        "roll": lambda input, shift, axis: of_numpy("roll")(input, shift, axis),
        "reverse": lambda tensor, axis: of_numpy("flip")(tensor, axis),
        "gather_nd": lambda params, indices: asarray(params)[_coordinates(indices)],
        "boolean_mask": lambda tensor, mask: asarray(tensor)[cast(mask, bool)],
        "scatter_nd": lambda indices, updates, shape: _scattered(
            zeros(shape, asarray(updates).dtype), indices, updates, True
        ),
        "tensor_scatter_nd_update": lambda tensor, indices, updates: _scattered(tensor, indices, updates, False),
        "tensor_scatter_nd_add": lambda tensor, indices, updates: _scattered(tensor, indices, updates, True),
        "tensordot": lambda a, b, axes: of_numpy("tensordot")(a, b, axes),
        "einsum": lambda equation, *inputs: of_numpy("einsum")(equation, *inputs),
        "linalg.matvec": lambda a, b: of_numpy("matvec")(a, b),
        "linalg.solve": lambda matrix, rhs: of_numpy("linalg.solve")(matrix, rhs),
        "linalg.diag": lambda diagonal: diagonal_matrix(diagonal),
        "linalg.diag_part": lambda input: last_diagonal(input),
        "add_n": lambda inputs: reduce(add, inputs, zeros_like(inputs[0])),
        "clip_by_value": lambda t, clip_value_min, clip_value_max: clip(t, clip_value_min, clip_value_max),
        "argmax": lambda input, axis=None, output_type=int: cast(reductions.argmax(input, axis or 0), output_type),
        "argmin": lambda input, axis=None, output_type=int: cast(reductions.argmin(input, axis or 0), output_type),
        "sort": lambda values, axis=-1, direction="ASCENDING": of_numpy("take_along_axis")(
            values, argsort_(values, axis, direction), axis
        ),
        "math.top_k": lambda input, k=1, sorted=True: TopK(*top_k(input, as_int(k))),
        "cumsum": _running("sum"),
        "math.cumprod": _running("prod"),
        "math.reduce_std": _reduction(reductions.std),
        "math.reduce_variance": _reduction(reductions.var),
        "math.count_nonzero": lambda input, axis=None: reductions.count_nonzero(input, axis),
        "math.rsqrt": translating.reciprocal_root,
        "math.squared_difference": lambda x, y: subtract(x, y) ** 2,
        "math.divide_no_nan": lambda x, y: _unless_zero(y, x, lambda y, x: x / select(y == 0, 1.0, y)),
        "math.xlogy": lambda x, y: _unless_zero(x, y, lambda x, y: x * of_numpy("log")(y)),
        "math.erf": lambda x: primitive("erf", x),
        "math.erfc": lambda x: primitive("erfc", x),
        "math.lgamma": lambda x: primitive("gammaln", x),
        "math.digamma": lambda x: primitive("digamma", x),
        "math.l2_normalize": lambda x, axis=None, epsilon=1e-12: translating.unit_length(x, axis, epsilon),
        "math.log_sigmoid": activations.log_sigmoid,
        "sigmoid": activations.sigmoid,
        "nn.softplus": activations.softplus,
        "nn.softsign": activations.softsign,
        "nn.relu": activations.relu,
        "nn.relu6": activations.relu6,
        "nn.elu": lambda features: activations.elu(features),
        "nn.selu": activations.selu,
        "nn.silu": activations.silu,
        "nn.leaky_relu": lambda features, alpha=0.2: activations.leaky_relu(features, alpha),
        "nn.gelu": lambda features, approximate=False: activations.gelu(features, approximate),
        "nn.softmax": lambda logits, axis=None: activations.softmax(logits, -1 if axis is None else axis),
        "nn.log_softmax": lambda logits, axis=None: activations.log_softmax(logits, -1 if axis is None else axis),
        "nn.bias_add": lambda value, bias: add(value, bias),
        "nn.l2_loss": lambda t: (floats(t) ** 2).sum() / 2,
        "nn.sigmoid_cross_entropy_with_logits": activations.binary_cross_entropy,
        "nn.softmax_cross_entropy_with_logits": lambda labels, logits, axis=-1: (
            -(activations.log_softmax(logits, axis) * labels).sum(axis)
        ),
        "nn.sparse_softmax_cross_entropy_with_logits": lambda labels, logits: (
            -_picked(activations.log_softmax(logits, -1), labels)
        ),
        "cond": translating.cond,
        "while_loop": translating.spread_while_loop,
        "map_fn vectorized_map": lambda fn, elems, dtype=None, *, fn_output_signature=None: translating.map_rows(
            fn, elems
        ),
        "numpy_function py_function": _called,
    }
)
Namespace("tensorflow").update({"is_tensor": translating.is_tensor})


@method()
def set_shape(x: Traced, shape: Any) -> None:
    ensure_shape(x, shape)


method.update({"get_shape": lambda x: StaticShape(x.shape), "read_value": lambda x: frozen(DIALECT, x)})
