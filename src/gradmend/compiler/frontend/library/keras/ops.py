"""`keras.ops` and `keras.activations`."""

import sys
from typing import Any

from gradmend.compiler.frontend.dialect import Dialect, dialect_of
from gradmend.compiler.frontend.library import activations, reductions, translating
from gradmend.compiler.frontend.library.arithmetic import clip, equal
from gradmend.compiler.frontend.library.creation import arange, eye, full, full_like
from gradmend.compiler.frontend.library.registry import Implementation, Namespace, only
from gradmend.compiler.frontend.library.sorting import top_k
from gradmend.compiler.frontend.library.translating import Tensors, converted, of_numpy, reduction, same_as
from gradmend.compiler.frontend.library.values import INT, Traced, as_dtype, asarray, cast, detached, primitive, select


def _of_backend() -> Dialect:
    return dialect_of(sys.modules["keras"].backend.backend())


ops = Tensors(_of_backend, "keras.ops")

_UNARY = """abs absolute arccos arccosh arcsin arcsinh arctan arctanh ceil copy cos cosh exp exp2 expm1 floor isfinite
isinf isnan log log10 log1p log2 logical_not negative ravel reciprocal sign sin sinh sqrt square tan tanh trunc
hstack vstack det=linalg.det inv=linalg.inv"""
_BINARY = """add arctan2 broadcast_to divide dot equal floor_divide greater greater_equal inner less less_equal
logaddexp logical_and logical_or logical_xor matmul maximum minimum mod multiply not_equal outer power reshape subtract
tile true_divide"""
ops.update(same_as(_UNARY, 1) | same_as(_BINARY, 2))
_REDUCTIONS = "sum prod mean max amax min amin any all std var median"
ops.update({name: reduction(of_numpy(name)) for name in _REDUCTIONS.split()})
# Their arguments have NumPy's order and, after the first, NumPy's names.
_ALIKE = """append argsort concatenate cumprod cumsum diag diagonal diff einsum expand_dims flip linspace moveaxis
repeat roll round sort split squeeze stack swapaxes take take_along_axis tensordot trace transpose tril triu"""
ops.update({name: of_numpy(name) for name in _ALIKE.split()})


@ops()
def pad(x: Any, pad_width: Any, mode: str = "constant", constant_values: Any = None) -> Traced:
    only("pad: mode", mode, "constant", "reflect", "symmetric")
    return of_numpy("pad")(
        x, pad_width, mode, **{} if constant_values is None else {"constant_values": constant_values}
    )


@ops()
def one_hot(x: Any, num_classes: Any, axis: Any = -1, dtype: Any = None) -> Traced:
    return cast(activations.one_hot(cast(x, INT), num_classes, axis), dtype or float)


def _filled(value: int) -> dict[str, Implementation]:
    name = "ones" if value else "zeros"
    return {
        name: lambda shape, dtype=None: full(shape, value, as_dtype(dtype or float)),
        f"{name}_like": lambda x, dtype=None: full_like(x, value, dtype and as_dtype(dtype)),
    }


FILLED = _filled(0) | _filled(1)
_ACTIVATIONS: dict[str, Any] = {
    "relu": lambda x: activations.relu(x),
    "relu6": activations.relu6,
    "sigmoid": activations.sigmoid,
    "log_sigmoid": activations.log_sigmoid,
    "softplus": activations.softplus,
    "softsign": activations.softsign,
    "silu swish": activations.silu,
    "elu": activations.elu,
    "selu": activations.selu,
    "tanh": of_numpy("tanh"),
    "leaky_relu": lambda x, negative_slope=0.2: activations.leaky_relu(x, negative_slope),
    "softmax": lambda x, axis=-1: activations.softmax(x, axis),
    "log_softmax": lambda x, axis=-1: activations.log_softmax(x, axis),
}
ops.update(FILLED | _ACTIVATIONS)
Tensors(_of_backend, "keras.activations").update(
    {**_ACTIVATIONS, "linear": asarray, "gelu": lambda x, approximate=False: activations.gelu(x, approximate)}
)
ops.update(
    {
        "array convert_to_tensor cast": lambda x, dtype=None: converted(x, dtype),
        "shape": lambda x: asarray(x).shape,
        "ndim": lambda x: asarray(x).ndim,
        "size": lambda x: asarray(x).size,
        "stop_gradient": lambda variable: detached(variable),
        "full": lambda shape, fill_value, dtype=None: full(shape, fill_value, as_dtype(dtype or float)),
        "eye": lambda N, M=None, k=0, dtype=None: eye(N, M, k, dtype),
        "arange": lambda start, stop=None, step=None, dtype=None: arange(start, stop, step, dtype),
        "where": lambda condition, x1, x2: select(condition, x1, x2),
        "clip": lambda x, x_min, x_max: clip(x, x_min, x_max),
        "argmax": reduction(reductions.argmax),
        "argmin": reduction(reductions.argmin),
        "logsumexp": reductions.logsumexp,
        "norm": lambda x, ord=None, axis=None, keepdims=False: of_numpy("linalg.norm")(x, ord, axis, keepdims),
        "rsqrt": translating.reciprocal_root,
        "erf": lambda x: primitive("erf", x),
        "gelu": lambda x, approximate=True: activations.gelu(x, approximate),
        "divide_no_nan": lambda x1, x2: select(equal(x2, 0), 0.0, asarray(x1) / select(equal(x2, 0), 1.0, x2)),
        "top_k": lambda x, k, sorted=True: top_k(x, k),
        "unstack": lambda x, *, axis=0: list(of_numpy("unstack")(x, axis=axis)),
        "cond": translating.cond,
        "fori_loop": translating.fori_loop,
        "while_loop": translating.spread_while_loop,
        "vectorized_map map": translating.map_rows,
    }
)
Namespace("keras.ops").update({"convert_to_numpy": lambda x: converted(x)})
