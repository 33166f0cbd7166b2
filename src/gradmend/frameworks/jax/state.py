"""What keeping a function's state needs of JAX. See `compiler.state.Keeper`."""

from collections.abc import Callable
from typing import Any

import jax

from gradmend import frameworks


def carries_gradient(tensor: Any) -> bool:
    trace = trace_of(tensor)
    return trace is not None and bool(trace.is_valid())


def detached(tensor: Any) -> Any:
    return jax.lax.stop_gradient(tensor)


def can_write(tensor: Any, is_detached: bool) -> bool:
    return is_detached and frameworks.is_keras_variable(tensor)


def write(tensor: Any, value: Any, is_detached: bool) -> None:
    tensor.assign(value)


def copied(tensor: Any) -> Any:
    return tensor


def after_backward(tensor: Any, action: Callable[[], None]) -> bool:
    return False


def trace_of(tensor: Any) -> Any:
    value = tensor.value if frameworks.is_keras_variable(tensor) else tensor
    return value._trace if isinstance(value, jax.core.Tracer) else None
