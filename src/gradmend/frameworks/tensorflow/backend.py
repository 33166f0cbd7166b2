"""What the compiler needs of TensorFlow."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager.context import eager_mode
from tensorflow.python.saved_model.save_context import in_save_context

from gradmend import frameworks
from gradmend._usercode import user_line
from gradmend.compiler.backend import Backend, HostFunction, Pullback, Spec
from gradmend.compiler.host import TICKET_DTYPE, Call, Cloakroom, conform, no_second_derivative

Types = Sequence[tuple[Sequence[Any], np.dtype[Any]]]
Gradients = Callable[[list[Any]], list[Any]]


def under_xla() -> bool:
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


@cache
def has_accelerator() -> bool:
    return any(device.device_type in ("GPU", "TPU") for device in tf.config.get_visible_devices())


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
        if not tf.executing_eagerly():
            return None
        tensor = self.read(tensor)
        return None if tf.is_symbolic_tensor(tensor) else np.asarray(_portable(tensor))

    def cast(self, tensor: Any, dtype: Any) -> Any:
        dtype = tf.as_dtype(dtype)
        return tensor if tensor.dtype == dtype else tf.cast(tensor, dtype)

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

    def host_call(self, function: HostFunction, inputs: Sequence[Any], outputs: Types | None) -> list[Any]:
        line = user_line()

        @tf.custom_gradient
        def op(*tensors: Any) -> tuple[list[Any], Callable[..., list[Any]]]:
            if tf.executing_eagerly():
                results, gradients = _run_now(function, tensors, outputs)
            elif outputs is None:
                raise ValueError(f"the op called at {line} is staged, so its output shapes must be given")
            else:
                results, gradients = _stage(function, tensors, outputs, line)
            return results, _backward(gradients, tensors, [result.dtype.is_floating for result in results], line)

        return list(op(*(_portable(self.read(tensor)) for tensor in inputs)))

    def describe_call(
        self, call: Callable[..., list[Any]], inputs: Sequence[Spec], beside: Sequence[Any] = ()
    ) -> list[Spec]:
        traced = tf.function(lambda *tensors: [self.read(result) for result in call(*tensors)], autograph=False)
        signature = [tf.TensorSpec(spec.shape, spec.dtype) for spec in inputs]
        return [self.spec(result) for result in traced.get_concrete_function(*signature).structured_outputs]

    def pullback(
        self, call: Callable[..., list[Any]], inputs: Sequence[np.ndarray]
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


def _run_now(function: HostFunction, tensors: Sequence[Any], outputs: Types | None) -> tuple[list[Any], Gradients]:
    call = Call(function, [np.asarray(tensor) for tensor in tensors])

    def gradients(seeds: list[Any]) -> list[Any]:
        if tf.executing_eagerly():
            return [tf.constant(each) for each in call.gradients([np.asarray(seed) for seed in seeds])]
        # `tape.jacobian` stages the backward pass of an eager op.
        return _staged_gradients(lambda *arrays: call.gradients(arrays), seeds, tensors)

    arrays = call.outputs if outputs is None else conform(call.outputs, outputs)
    return [tf.constant(array) for array in arrays], gradients


def _stage(function: HostFunction, tensors: Sequence[Any], outputs: Types, line: str) -> tuple[list[Any], Gradients]:
    # A ticket outlives its memory only by moving to another device. Passing the inputs costs a copy of each.
    spare = list(tensors) if has_accelerator() else []
    cloakroom = Cloakroom(function, line, repeats=bool(spare))

    def forward(*arrays: Any) -> list[np.ndarray]:
        results, ticket = cloakroom.deposit([np.asarray(array) for array in arrays])
        return [ticket, *conform(results, outputs)]

    dtypes = [tf.as_dtype(dtype) for dtype in (TICKET_DTYPE, *(dtype for _, dtype in outputs))]
    ticket, *results = tf.nest.flatten(tf.numpy_function(forward, tensors, dtypes, name="gradmend_forward"))
    for result, (sizes, _) in zip(results, outputs, strict=True):
        result.set_shape([size if isinstance(size, int) else None for size in sizes])

    def backward(ticket: np.ndarray, *arrays: Any) -> list[np.ndarray]:
        return cloakroom.claim(ticket, map(np.asarray, arrays[: len(spare)])).gradients(arrays[len(spare) :])

    return results, lambda seeds: _staged_gradients(backward, [ticket, *spare, *seeds], tensors)


def _staged_gradients(
    backward: Callable[..., list[np.ndarray]], operands: list[Any], inputs: Sequence[Any]
) -> list[Any]:
    sources = _floats(inputs)
    dtypes = [source.dtype for source in sources]
    found = tf.nest.flatten(tf.numpy_function(backward, operands, dtypes, stateful=False, name="gradmend_backward"))
    for gradient, source in zip(found, sources, strict=True):
        gradient.set_shape(source.shape)
    return list(found)


def _backward(gradients: Gradients, inputs: Sequence[Any], is_float: list[bool], line: str) -> Callable[..., list[Any]]:
    def refuse(*_: Any) -> None:
        raise no_second_derivative(line)

    def backward(*cotangents: Any) -> list[Any]:
        seeds = [tf.convert_to_tensor(seed) for seed, wanted in zip(cotangents, is_float, strict=True) if wanted]
        if not _floats(inputs):
            return [None] * len(inputs)

        # It takes the inputs too, so that a second derivative by them arrives at `refuse`.
        @tf.custom_gradient
        def first_derivative(*operands: Any) -> tuple[list[Any], Callable[..., None]]:
            return gradients(list(operands[: len(seeds)])), refuse

        return _spread(first_derivative(*seeds, *_floats(inputs)), inputs)

    return backward


BACKEND: Backend = TensorFlowBackend()
