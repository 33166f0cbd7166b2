"""What the compiler needs of TensorFlow."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager.context import eager_mode
from tensorflow.python.saved_model.save_context import in_save_context

from gradmend import frameworks
from gradmend._usercode import user_line
from gradmend.compiler.backend import Backend, HostFunction, Pullback, Spec
from gradmend.compiler.host import HostOp
from gradmend.frameworks.tensorflow.host_calls import has_accelerator, host_call

Types = Sequence[tuple[Sequence[Any], np.dtype[Any]]]


def under_xla() -> bool:
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def sizes_of(tensor: Any) -> list[Any]:
    static = tensor.shape.as_list()
    if None not in static:
        return list(static)
    dynamic = tf.shape(tensor, tf.int64)
    return [dynamic[axis] if size is None else size for axis, size in enumerate(static)]


class TensorFlowBackend:
    def read(self, value: Any) -> Any:
        return tf.convert_to_tensor(value.value if frameworks.is_keras_variable(value) else value)

    def spec(self, tensor: Any) -> Spec:
        shape, dtype = tf.TensorShape(tensor.shape), tf.as_dtype(tensor.dtype)
        if shape.rank is None:
            raise ValueError(
                f"a tensor of unknown rank reached the op called at {user_line()}; "
                "give it one with `tf.ensure_shape(x, [None, ...])`"
            )
        return Spec(tuple(shape.as_list()), np.dtype(np.float16 if dtype == tf.bfloat16 else dtype.as_numpy_dtype))

    def shape(self, tensor: Any) -> list[Any]:
        return sizes_of(tensor)

    def concrete(self, tensor: Any) -> np.ndarray | None:
        return np.asarray(_portable(self.read(tensor))) if self.has_values(tensor) else None

    def has_values(self, tensor: Any) -> bool:
        return bool(tf.executing_eagerly()) and not tf.is_symbolic_tensor(tensor)

    def cast(self, tensor: Any, dtype: Any) -> Any:
        dtype = tf.as_dtype(dtype)
        return tensor if tensor.dtype == dtype else tf.cast(tensor, dtype)

    def is_recomputing(self) -> bool:
        # `tf.recompute_grad` leaves no other sign than its own frame.
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame.f_code.co_name != "inner_recompute_grad":
            frame = frame.f_back
        return frame is not None

    def parts(self, tensor: Any) -> tuple[Any, Any]:
        return tf.math.real(self.read(tensor)), tf.math.imag(self.read(tensor))

    def complex(self, real: Any, imag: Any) -> Any:
        return tf.complex(real, imag)

    def has_64_bits(self) -> bool:
        return True

    def host_barrier(self, tensors: Sequence[Any]) -> str | None:
        if under_xla():
            return "XLA cannot call the host; pass `jit_compile=False` to `model.compile` or `tf.function`"
        if in_save_context():
            return "an exported model cannot call Python; save it with `model.save('model.keras')` instead"
        return None

    def on_accelerator(self, tensors: Sequence[Any]) -> bool:
        if not has_accelerator():
            return False
        # A staged op with no device of its own is placed on the accelerator.
        return any("CPU" not in (getattr(tensor, "device", "") or "") for tensor in tensors)

    def shortcut(self, function: HostFunction, outputs: Types | None) -> None:
        return None

    def host_call(self, function: HostFunction, inputs: Sequence[Any], outputs: Types | None) -> list[Any]:
        tensors = [_portable(self.read(tensor)) for tensor in inputs]
        op = HostOp(function, list(map(self.spec, tensors)), outputs, user_line())
        return host_call(op, tensors)

    def describe_call(
        self, call: Callable[..., list[Any]], inputs: Sequence[Spec], beside: Sequence[Any] = ()
    ) -> list[Spec]:
        traced = tf.function(lambda *tensors: [self.read(result) for result in call(*tensors)], autograph=False)
        signature = [tf.TensorSpec(spec.shape, spec.dtype) for spec in inputs]
        return [self.spec(result) for result in traced.get_concrete_function(*signature).structured_outputs]

    def pullback(
        self, call: Callable[..., list[Any]], inputs: Sequence[np.ndarray], beside: Sequence[Any] = ()
    ) -> tuple[list[np.ndarray], Pullback]:
        with _recording_eagerly():
            tensors = [tf.constant(array) for array in inputs]
            with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
                tape.watch(_floats(tensors))
                results = [_portable(self.read(result)) for result in call(*tensors)]

        def pull(cotangents: Sequence[np.ndarray]) -> list[np.ndarray | None]:
            if not _floats(results) or not _floats(tensors):
                return [None] * len(tensors)
            with _recording_eagerly():
                pairs = zip(cotangents, results, strict=True)
                seeds = [tf.constant(seed, result.dtype) for seed, result in pairs if result.dtype.is_floating]
                found = _spread(tape.gradient(_floats(results), _floats(tensors), seeds), tensors)
                return [None if each is None else np.asarray(tf.convert_to_tensor(each)) for each in found]

        return [np.array(result) for result in results], pull

    def untraced(self, function: Callable[..., Any]) -> Callable[..., Any]:
        hidden: Callable[..., Any] = tf.autograph.experimental.do_not_convert(function)
        return hidden


@contextmanager
def _recording_eagerly() -> Iterator[None]:
    """Leaves any graph that is being built. Where recording is stopped, a new tape would see nothing either."""
    was_stopped = pywrap_tfe.TFE_Py_TapeSetIsStopped()
    pywrap_tfe.TFE_Py_TapeSetRestartOnThread()
    try:
        with eager_mode():
            yield
    finally:
        if was_stopped:
            pywrap_tfe.TFE_Py_TapeSetStopOnThread()


def _portable(tensor: Any) -> Any:
    return tf.cast(tensor, tf.float32) if tensor.dtype == tf.bfloat16 else tensor


def _floats(tensors: Sequence[Any]) -> list[Any]:
    return [tensor for tensor in tensors if tensor.dtype.is_floating]


def _spread(gradients: Sequence[Any], tensors: Sequence[Any]) -> list[Any]:
    remaining = iter(gradients)
    return [next(remaining) if tensor.dtype.is_floating else None for tensor in tensors]


BACKEND: Backend = TensorFlowBackend()
