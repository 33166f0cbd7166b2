"""The functions that older code imports as `K`."""

from functools import partial
from typing import Any

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.dialect import dialect_of
from gradmend.compiler.frontend.library import activations, reductions
from gradmend.compiler.frontend.library.arithmetic import clip, maximum
from gradmend.compiler.frontend.library.keras.ops import FILLED
from gradmend.compiler.frontend.library.registry import Namespace
from gradmend.compiler.frontend.library.transcendental import sqrt
from gradmend.compiler.frontend.library.translating import (
    Tensors,
    converted,
    of_numpy,
    reduction,
    same_as,
    shape_of,
    unit_length,
)
from gradmend.compiler.frontend.library.values import Traced, asarray, cast, detached, floats, select

_MODULES = ("keras._tf_keras.keras.backend", "tensorflow.keras.backend", "tf_keras.backend")
backend = Tensors(partial(dialect_of, "tensorflow"), *_MODULES)

backend.update(same_as("abs cos exp log round sign sin square tanh transpose flatten=ravel", 1))
backend.update(
    same_as("equal greater greater_equal less less_equal maximum minimum not_equal pow=power reshape tile", 2)
    | same_as("permute_dimensions=transpose", 2)
)
backend.update({name: reduction(of_numpy(name)) for name in ["sum", "prod", "max", "min", "any", "all", "std", "var"]})
backend.update({name: FILLED[name] for name in ("zeros_like", "ones_like")})


@backend()
def mean(x: Any, axis: Any = None, keepdims: bool = False) -> Traced:
    if asarray(x).kind == "int":
        raise Unsupported("the mean of integers is not supported")
    return reductions.mean(x, axis, keepdims=keepdims)


@backend()
def switch(condition: Any, then_expression: Any, else_expression: Any) -> Traced:
    if callable(then_expression) or callable(else_expression):
        raise Unsupported("a switch between functions is not supported")
    condition, chosen = asarray(condition), asarray(then_expression)
    return select(condition[(..., *[None] * (chosen.ndim - condition.ndim))], chosen, else_expression)


backend.update(
    {
        "cast": converted,
        "cast_to_floatx": floats,
        "constant": lambda value, dtype=None: converted(value, dtype or float),
        "shape": shape_of,
        "ndim": lambda x: asarray(x).ndim,
        "stop_gradient": lambda variables: (
            [*map(detached, variables)] if type(variables) is list else detached(variables)
        ),
        "sqrt": lambda x: sqrt(maximum(x, 0.0)),
        "clip": lambda x, min_value, max_value: clip(x, min_value, max_value),
        "dot": of_numpy("dot"),
        "gather": lambda reference, indices: of_numpy("take")(reference, indices, 0),
        "concatenate": lambda tensors, axis=-1: of_numpy("concatenate")(tensors, axis),
        "stack": lambda x, axis=0: of_numpy("stack")(x, axis),
        "expand_dims": lambda x, axis=-1: of_numpy("expand_dims")(x, axis),
        "squeeze": lambda x, axis: of_numpy("squeeze")(x, axis),
        "reverse": lambda x, axes: of_numpy("flip")(x, axes),
        "repeat_elements": lambda x, rep, axis: of_numpy("repeat")(x, rep, axis),
        "batch_flatten": lambda x: asarray(x).reshape(asarray(x).shape[0], -1),
        "argmax": lambda x, axis=-1: reductions.argmax(x, axis),
        "argmin": lambda x, axis=-1: reductions.argmin(x, axis),
        "cumsum": lambda x, axis=0: reductions.cumsum(x, axis),
        "cumprod": lambda x, axis=0: reductions.cumprod(x, axis),
        "one_hot": lambda indices, num_classes: cast(activations.one_hot(indices, num_classes), float),
        "relu": lambda x: activations.relu(x),
        "elu": activations.elu,
        "sigmoid": activations.sigmoid,
        "softplus": activations.softplus,
        "softsign": activations.softsign,
        "softmax": lambda x, axis=-1: activations.softmax(x, axis),
        "l2_normalize": lambda x, axis=None: unit_length(x, axis, 1e-12),
    }
)
Namespace(*_MODULES).update({"eval get_value": lambda x: converted(x)})
