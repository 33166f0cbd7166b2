"""What keeping a function's state needs of TensorFlow. See `compiler.state.Keeper`."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import forwardprop_util, record

from gradmend import frameworks


def _is_variable(tensor: Any) -> bool:
    return isinstance(tensor, tf.Variable) or frameworks.is_keras_variable(tensor)


def carries_gradient(tensor: Any) -> bool:
    if _is_variable(tensor) or not tf.executing_eagerly():
        return bool(record.could_possibly_record()) or not tf.executing_eagerly()
    if tf.is_symbolic_tensor(tensor):
        return False
    return bool(record.should_record_backprop([tensor]) or forwardprop_util.pack_tangents([tensor]).tangents)


def detached(tensor: Any) -> Any:
    return tf.stop_gradient(tensor)


def can_write(tensor: Any, is_detached: bool) -> bool:
    return is_detached and _is_variable(tensor)


def write(tensor: Any, value: Any, is_detached: bool) -> None:
    tensor.assign(value)


def copied(tensor: Any) -> Any:
    return tensor


def after_backward(tensor: Any, action: Callable[[], None]) -> bool:
    return False


def trace_of(tensor: Any) -> Any:
    return tf.compat.v1.get_default_graph()
