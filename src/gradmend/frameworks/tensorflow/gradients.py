"""A gradient of our own that still works inside a staged loop."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.ops.control_flow_v2_func_graphs import ControlFlowFuncGraph
from tensorflow.python.saved_model.save_context import in_save_context

from gradmend.frameworks.tensorflow.vectorizing import custom_gradient

_serials = itertools.count()


def in_a_body() -> bool:
    return not tf.executing_eagerly() and isinstance(tf.compat.v1.get_default_graph(), ControlFlowFuncGraph)


def in_a_saved_body() -> bool:
    """A loaded loop cannot reach what a saved gradient closes over."""
    return in_a_body() and in_save_context()


@custom_gradient
def probed(*operands: Any) -> tuple[list[Any], Callable[..., list[Any]]]:
    """The operands of an elementwise op, which have one shape, and zeros to subtract from its result.

    Through those zeros the gradient learns the result's cotangent without closing over anything. Where that is zero,
    it clears the NaN that the framework's own rule makes of an infinite slope.
    """

    def backward(*cotangents: Any) -> list[Any]:
        unused = tf.equal(cotangents[-1], 0)
        return [tf.where(unused & ~tf.math.is_finite(g), tf.zeros_like(g), g) for g in cotangents[:-1]]

    return [*map(tf.identity, operands), tf.zeros_like(operands[0])], backward


def with_gradient(forward: Callable[..., Any], backward: Callable[..., list[Any]], operands: Sequence[Any]) -> Any:
    """`result = forward(*operands)`, whose gradients are `backward(cotangent, result, *operands)`."""
    if in_a_saved_body():
        return forward(*operands)

    result: Any = None

    def closed(cotangent: Any) -> list[Any]:
        return backward(tf.convert_to_tensor(cotangent), result, *operands)

    def run(*tensors: Any) -> tuple[Any, Callable[[Any], list[Any]]]:
        # Forward mode asks for the gradient before `custom_gradient` has returned.
        nonlocal result
        result = forward(*tensors)
        return result, closed

    result = custom_gradient(run)(*operands)
    if not in_a_body():
        return result

    # A loop's body is copied for a second derivative, and only the op knows the copy's tensors.
    name = f"GradmendGradient-{next(_serials)}"

    @tf.RegisterGradient(name)
    def from_the_op(op: Any, cotangent: Any, *_: Any) -> list[Any]:
        if cotangent is None:
            return [None] * (1 + len(operands))
        if op is None:
            return [None, *closed(cotangent)]
        return [None, *backward(tf.convert_to_tensor(cotangent), op.outputs[0], *op.inputs[1:])]

    with tf.compat.v1.get_default_graph().gradient_override_map({"IdentityN": name}):
        return tf.identity_n([result, *operands])[0]
