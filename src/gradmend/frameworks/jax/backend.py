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
from gradmend.compiler.host import HostOp
from gradmend.frameworks.jax.host_calls import has_64_bits, host_call, is_traced

Types = Sequence[tuple[Sequence[Any], np.dtype[Any]]]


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

    def has_values(self, tensor: Any) -> bool:
        tensor = tensor.value if frameworks.is_keras_variable(tensor) else tensor
        return not is_traced(tensor) or tensor.to_concrete_value() is not None

    def cast(self, tensor: Any, dtype: Any) -> Any:
        dtype = jax.dtypes.canonicalize_dtype(dtype)
        return tensor if tensor.dtype == dtype else tensor.astype(dtype)

    def is_recomputing(self) -> bool:
        return False

    def parts(self, tensor: Any) -> tuple[Any, Any]:
        return self.read(tensor).real, self.read(tensor).imag

    def complex(self, real: Any, imag: Any) -> Any:
        return jax.lax.complex(real, imag)

    def has_64_bits(self) -> bool:
        return has_64_bits()

    def host_barrier(self, tensors: Sequence[Any]) -> str | None:
        if any(jax.export.is_symbolic_dim(size) for tensor in tensors for size in tensor.shape):
            return "an exported function cannot call Python; save the model's weights instead"
        return None

    def on_accelerator(self, tensors: Sequence[Any]) -> bool:
        if jax.default_backend() == "cpu":
            return False
        arrays = [self.read(tensor) for tensor in tensors]
        return any(is_traced(array) or any(d.platform != "cpu" for d in array.devices()) for array in arrays)

    def shortcut(self, function: HostFunction, outputs: Types | None) -> None:
        return None

    def host_call(self, function: HostFunction, inputs: Sequence[Any], outputs: Types | None) -> list[Any]:
        tensors = [_portable(self.read(tensor)) for tensor in inputs]
        op = HostOp(function, list(map(self.spec, tensors)), outputs, user_line())
        return host_call(op, tensors)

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
        self, call: Callable[..., list[Any]], inputs: Sequence[np.ndarray], beside: Sequence[Any] = ()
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


BACKEND: Backend = JaxBackend()
