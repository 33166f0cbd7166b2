"""What the compiler needs of JAX."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.export
import jax.numpy as jnp
import numpy as np

from gradmend import frameworks
from gradmend._usercode import user_line
from gradmend.compiler.backend import Backend, HostFunction, Pullback, Spec, probed_specs
from gradmend.compiler.host import TICKET_DTYPE, TICKET_SHAPE, Call, Cloakroom, conform, no_second_derivative

try:
    from jax.experimental.buffer_callback import buffer_callback
except ImportError:
    buffer_callback = None

Types = Sequence[tuple[Sequence[Any], np.dtype[Any]]]

# Pullbacks kept for each staged op. A longer `scan` or `vmap` runs its earlier steps again.
_KEPT_CALLS = 32
NEEDS_X64 = "needs 64 bits, which JAX has only with `jax_enable_x64`"


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def looked_at(tensor: Any) -> np.ndarray | None:
    """The values, which `jax.grad` has too outside `jax.jit`."""
    value = tensor.to_concrete_value() if is_traced(tensor) else tensor
    if value is None:
        return None
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype == jnp.bfloat16 else array


class JaxBackend:
    def read(self, value: Any) -> Any:
        value = value.value if frameworks.is_keras_variable(value) else value
        return value if isinstance(value, jax.Array) else jnp.asarray(value)

    def spec(self, tensor: Any) -> Spec:
        dtype = jnp.dtype(tensor.dtype)
        shape = tuple(size if isinstance(size, int) else None for size in tensor.shape)
        return Spec(shape, np.dtype(np.float16) if dtype == jnp.bfloat16 else dtype)

    def shape(self, tensor: Any) -> list[Any]:
        return list(tensor.shape)

    def concrete(self, tensor: Any) -> np.ndarray | None:
        return looked_at(tensor.value if frameworks.is_keras_variable(tensor) else tensor)

    def cast(self, tensor: Any, dtype: Any) -> Any:
        dtype = jax.dtypes.canonicalize_dtype(dtype)
        return tensor if tensor.dtype == dtype else tensor.astype(dtype)

    def has_64_bits(self) -> bool:
        return bool(jax.dtypes.canonicalize_dtype(np.float64) == np.float64)

    def host_barrier(self, tensors: Sequence[Any]) -> str | None:
        if any(jax.export.is_symbolic_dim(size) for tensor in tensors for size in tensor.shape):
            return "an exported function cannot call Python; save the model's weights instead"
        return None

    def on_accelerator(self, tensors: Sequence[Any]) -> bool:
        if jax.default_backend() == "cpu":
            return False
        arrays = [self.read(tensor) for tensor in tensors]
        return any(is_traced(array) or any(d.platform != "cpu" for d in array.devices()) for array in arrays)

    def host_call(self, function: HostFunction, inputs: Sequence[Any], outputs: Types | None) -> list[Any]:
        tensors = [_portable(self.read(tensor)) for tensor in inputs]
        host = _HostOp(function, outputs, user_line())
        if not any(map(is_traced, tensors)):
            return host.value(*tensors)
        op = jax.custom_vjp(lambda *operands: host.value(*operands))
        op.defvjp(host.first_order(host.forward), host.backward)
        return list(op(*tensors))

    def describe_call(
        self, call: Callable[..., list[Any]], inputs: Sequence[Spec], beside: Sequence[Any] = ()
    ) -> list[Spec]:
        def describe(unknown: int) -> list[Spec]:
            types = [_type([unknown if size is None else size for size in spec.shape], spec.dtype) for spec in inputs]
            with _state_kept():
                results = jax.eval_shape(lambda *tensors: [self.read(result) for result in call(*tensors)], *types)
            return [self.spec(result) for result in results]

        return probed_specs(describe, inputs)

    def pullback(
        self, call: Callable[..., list[Any]], inputs: Sequence[np.ndarray]
    ) -> tuple[list[np.ndarray], Pullback]:
        with jax.core.eval_context():
            results, vjp = jax.vjp(lambda *tensors: [_portable(self.read(each)) for each in call(*tensors)], *inputs)

        def pull(cotangents: Sequence[np.ndarray]) -> list[np.ndarray | None]:
            seeds = [
                np.asarray(seed, result.dtype) if _is_float(result) else np.zeros(result.shape, jax.dtypes.float0)
                for seed, result in zip(cotangents, results, strict=True)
            ]
            with jax.core.eval_context():
                return [np.asarray(gradient) if _is_float(gradient) else None for gradient in vjp(seeds)]

        return [np.array(result) for result in results], pull

    def untraced(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function


def _state_kept() -> AbstractContextManager[Any]:
    """Keeps tracers out of Keras's variables, which a layer such as dropout assigns to."""
    keras = sys.modules.get("keras")
    return keras.StatelessScope() if keras and keras.backend.backend() == "jax" else nullcontext()


def _portable(tensor: Any) -> Any:
    return tensor.astype(np.float32) if tensor.dtype == jnp.bfloat16 else tensor


def _is_float(tensor: Any) -> bool:
    return bool(tensor.dtype.kind == "f")


def _type(shape: Sequence[int], dtype: Any) -> Any:
    return jax.ShapeDtypeStruct(tuple(shape), jax.dtypes.canonicalize_dtype(dtype))


def _callback(function: Callable[..., list[np.ndarray]], types: list[Any], operands: Sequence[Any]) -> list[Any]:
    """`function` of NumPy arrays: now if the operands have values, else when the staged program runs.

    XLA reuses the arrays' memory afterwards, so `function` must copy those that it keeps.
    """
    if not any(map(is_traced, operands)):
        return [jnp.array(array) for array in function(*map(np.asarray, operands))]

    def run(*tensors: Any) -> list[np.ndarray]:
        results = function(*map(np.asarray, tensors))
        return [np.asarray(result, type_.dtype) for result, type_ in zip(results, types, strict=True)]

    def run_in_place(_: Any, buffers: list[Any], *tensors: Any) -> None:
        for buffer, result in zip(buffers, run(*tensors), strict=True):
            np.asarray(buffer)[...] = result

    # This one does not wrap each operand as a JAX array, which costs more than a small kernel does.
    if buffer_callback is not None and jax.default_backend() == "cpu" and jax.device_count() == 1:
        return list(buffer_callback(run_in_place, types, vmap_method="sequential")(*operands))
    return list(jax.pure_callback(run, types, *operands, vmap_method="sequential"))


class _HostOp:
    def __init__(self, function: HostFunction, outputs: Types | None, line: str) -> None:
        self.function = function
        self.outputs = outputs
        self.line = line
        self.integer_type = {kind: jax.dtypes.canonicalize_dtype(np.dtype(f"{kind}8")) for kind in "iu"}
        self.cloakroom = Cloakroom(function, line, _KEPT_CALLS)

    def first_order(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def refuse(*_: Any) -> None:
            raise no_second_derivative(self.line)

        sealed: Any = jax.custom_jvp(lambda *operands: function(*operands))
        sealed.defjvp(refuse)
        return lambda *operands: sealed(*operands)

    def conformed(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        arrays = arrays if self.outputs is None else conform(arrays, self.outputs)
        for array in (each for each in arrays if each.dtype.kind in "iu"):
            if not np.array_equal(array, array.astype(self.integer_type[array.dtype.kind])):
                raise OverflowError(f"the op called at {self.line} returns an integer that {NEEDS_X64}")
        return arrays

    def types(self, operands: Sequence[Any]) -> list[Any]:
        if not any(map(is_traced, operands)):
            return []
        if self.outputs is None or any(size is None or is_traced(size) for shape, _ in self.outputs for size in shape):
            raise ValueError(
                f"the shape that the op called at {self.line} returns depends on values, which JAX cannot stage; "
                "call it outside `jax.jit` and `jax.vmap`, or return a padded array"
            )
        return [_type([int(size) for size in shape], dtype) for shape, dtype in self.outputs]

    def value(self, *operands: Any) -> list[Any]:
        def run(*arrays: np.ndarray) -> list[np.ndarray]:
            return self.conformed(Call(self.function, arrays).outputs)

        return _callback(run, self.types(operands), operands)

    def forward(self, *operands: Any) -> tuple[list[Any], tuple[Any, ...]]:
        def run(*arrays: np.ndarray) -> list[np.ndarray]:
            results, ticket = self.cloakroom.deposit([np.array(array) for array in arrays])
            return [ticket, *self.conformed(results)]

        ticket, *results = _callback(run, [_type(TICKET_SHAPE, TICKET_DTYPE), *self.types(operands)], operands)
        return results, (ticket, *operands)

    def backward(self, saved: tuple[Any, ...], cotangents: Sequence[Any]) -> tuple[Any, ...]:
        # A Python number that `jax.grad` was given is saved as it is.
        inputs = [jnp.asarray(each) for each in saved[1:]]
        types = [_type(tensor.shape, tensor.dtype) for tensor in inputs if _is_float(tensor)]

        def run(ticket: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
            return self.cloakroom.claim(ticket, map(np.array, arrays[: len(inputs)])).gradients(arrays[len(inputs) :])

        gradients = self.first_order(lambda *operands: _callback(run, types, operands))
        found = iter(gradients(saved[0], *inputs, *filter(_is_float, cotangents)))
        return tuple(next(found) if _is_float(tensor) else None for tensor in inputs)


BACKEND: Backend = JaxBackend()
