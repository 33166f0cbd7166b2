"""Describes a call of the user's own `custom_vjp` or `custom_jvp` function, to be repeated on other values."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax._src import core

from gradmend._usercode import is_user_file
from gradmend.diagnose import source
from gradmend.diagnose.causes.bad_custom_gradient import Arrays, Rule
from gradmend.diagnose.flow import Position, Stack
from gradmend.frameworks.jax.recording import primitives
from gradmend.frameworks.jax.recording.program import Op


def definitions(op: Op) -> Stack:
    """The `def` lines of the rule and of the function. Empty unless both are the user's."""
    if op.name not in ("custom_vjp_call", "custom_jvp_call"):
        return ()
    functions = op.params["subfuns"]
    found = (*(primitives.backward_position(op) or _definition(functions[-1])), *_definition(functions[0]))
    return found if len(found) == 2 else ()


def _definition(function: Any) -> Stack:
    info = function.debug_info
    if not info.func_filename or not is_user_file(info.func_filename):
        return ()
    return (source.definition(Position(info.func_filename, info.func_lineno, info.func_name)),)


def reset(op: Op) -> None:
    """JAX's wrapped functions each expect to be called once."""
    for function in op.params.get("subfuns", ()):
        for store in function.stores:
            if store is not None:
                store.reset()


def call(op: Op, params: dict[str, Any], values: Sequence[Any], live: Sequence[int], seeds: Sequence[Any]) -> Rule:
    floats = [index for index, slot in enumerate(op.inputs) if primitives.dtype_name(slot) in ("float32", "float64")]
    results = [index for index, slot in enumerate(op.outputs) if primitives.is_float(slot)]

    def run(*inputs: Any) -> list[Any]:
        reset(op)
        given = dict(zip(floats, inputs, strict=True))
        outputs = op.run(*(given.get(index, value) for index, value in enumerate(values)), **params)  # type: ignore[misc]
        return [outputs[index] for index in results]

    def forward(inputs: Arrays) -> Arrays:
        if any(array.dtype != op.inputs[index].aval.dtype for index, array in zip(floats, inputs, strict=True)):
            raise TypeError("a traced function takes only the types that it was traced with")
        with core.eval_context():
            return [np.asarray(output) for output in run(*inputs)]

    def backward(inputs: Arrays, upstream: Arrays) -> list[Any]:
        with core.eval_context():
            gradients = jax.vjp(run, *inputs)[1](list(upstream))
        return [np.asarray(each) if index in live else None for index, each in zip(floats, gradients, strict=True)]

    inputs, upstream = [np.asarray(values[index]) for index in floats], [np.asarray(seeds[index]) for index in results]
    return Rule(primitives.label(op), definitions(op), inputs, upstream, forward, backward)
