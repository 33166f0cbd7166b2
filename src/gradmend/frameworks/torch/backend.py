"""What the compiler needs of PyTorch."""

import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch._C import _functorch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from gradmend import frameworks
from gradmend._usercode import user_line
from gradmend.compiler.backend import Backend, HostFunction, Pullback, Shortcut, Spec, probed_specs
from gradmend.compiler.backends.cpu.bound import BoundProgram
from gradmend.compiler.host import HostOp
from gradmend.frameworks.torch import plain_calls
from gradmend.frameworks.torch.checkpointing import is_repeating, run_once
from gradmend.frameworks.torch.host_calls import device_of, host_call, portable, to_array, to_tensor

Types = Sequence[tuple[Sequence[Any], np.dtype[Any]]]


@cache
def torch_dtype(dtype: Any) -> Any:
    if isinstance(dtype, torch.dtype):
        return dtype
    return getattr(torch, dtype if isinstance(dtype, str) else np.dtype(dtype).name)


@cache
def _numpy_dtype(dtype: Any) -> np.dtype[Any]:
    dtype = torch_dtype(dtype)
    return np.dtype(np.float16 if dtype == torch.bfloat16 else str(dtype).removeprefix("torch."))


def _holds_values(tensor: Any) -> bool:
    return not (tensor.is_meta or isinstance(tensor, FakeTensor))


def _with_values(tensor: Any) -> Any:
    """The tensor behind the wrappers of `torch.func`. None if it is a stand-in for many values or for none."""
    while _functorch.is_gradtrackingtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return None if _functorch.is_functorch_wrapped_tensor(tensor) or not _holds_values(tensor) else tensor


def looked_at(tensor: Any) -> np.ndarray | None:
    if (tensor := _with_values(tensor)) is None:
        return None
    with torch._C._DisableFuncTorch():
        return to_array(tensor)


class TorchBackend:
    def read(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value
        return value.value if frameworks.is_keras_variable(value) else to_tensor(np.asarray(value), "cpu")

    def spec(self, tensor: Any) -> Spec:
        return Spec(tuple(map(int, tensor.shape)), _numpy_dtype(tensor.dtype))

    def shape(self, tensor: Any) -> list[Any]:
        return list(map(int, tensor.shape))

    def concrete(self, tensor: Any) -> np.ndarray | None:
        return looked_at(self.read(tensor))

    def has_values(self, tensor: Any) -> bool:
        return _with_values(self.read(tensor)) is not None

    def cast(self, tensor: Any, dtype: Any) -> Any:
        return tensor.to(torch_dtype(dtype))

    def is_recomputing(self) -> bool:
        # PyTorch's own checkpoint is given the first run again. Those of other libraries are not.
        return torch._C._current_graph_task_id() != -1 and torch.is_grad_enabled() and not is_repeating()

    def parts(self, tensor: Any) -> tuple[Any, Any]:
        return (plain := self.read(tensor).resolve_conj()).real, plain.imag

    def complex(self, real: Any, imag: Any) -> Any:
        return torch.complex(real, imag)

    def has_64_bits(self) -> bool:
        return True

    def host_barrier(self, tensors: Sequence[Any]) -> str | None:
        if torch.compiler.is_exporting() or torch.jit.is_tracing():
            return "an exported program cannot call Python; save the model's `state_dict()` instead"
        return None

    def on_accelerator(self, tensors: Sequence[Any]) -> bool:
        return not all(tensor.is_cpu or tensor.is_meta for tensor in map(self.read, tensors))

    def shortcut(self, function: HostFunction, outputs: Types | None) -> Shortcut | None:
        if not isinstance(function, BoundProgram) or not plain_calls.suits(function):
            return None
        line = user_line()
        call = plain_calls.PlainCall(
            function, lambda given: HostOp(function, list(map(self.spec, given)), outputs, line)
        )
        return lambda inputs: None if self.host_barrier(()) else call([portable(self.read(each)) for each in inputs])

    def host_call(self, function: HostFunction, inputs: Sequence[Any], outputs: Types | None) -> list[Any]:
        if (shortcut := self.shortcut(function, outputs)) and (results := shortcut(inputs)) is not None:
            return results
        tensors, line = [portable(self.read(tensor)) for tensor in inputs], user_line()
        if not all(map(_holds_values, tensors)):
            device = device_of(tensors)
            # Keras finds a layer's output shape this way, and tries real tensors if it fails.
            if outputs is None or any(size is None for sizes, _ in outputs for size in sizes):
                raise ValueError(f"the op called at {line} needs tensors that hold values")
            return [torch.empty(tuple(sizes), dtype=torch_dtype(dtype), device=device) for sizes, dtype in outputs]
        function = run_once(function) if getattr(function, "is_ordered", True) else function
        return host_call(HostOp(function, list(map(self.spec, tensors)), outputs, line), tensors)

    def describe_call(
        self, call: Callable[..., list[Any]], inputs: Sequence[Spec], beside: Sequence[Any] = ()
    ) -> list[Spec]:
        device = device_of(list(map(self.read, beside)))

        def describe(unknown: int) -> list[Spec]:
            with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
                shapes = [[unknown if size is None else size for size in spec.shape] for spec in inputs]
                fakes = [
                    torch.empty(s, dtype=torch_dtype(spec.dtype), device=device)
                    for s, spec in zip(shapes, inputs, strict=True)
                ]
                return [self.spec(result) for result in call(*fakes)]

        return probed_specs(describe, inputs)

    def pullback(
        self, call: Callable[..., list[Any]], inputs: Sequence[np.ndarray], beside: Sequence[Any] = ()
    ) -> tuple[list[np.ndarray], Pullback]:
        device = device_of(list(map(self.read, beside)))
        with torch._C._DisableFuncTorch(), torch.inference_mode(False), torch.enable_grad():
            tensors = [to_tensor(array, device).requires_grad_(array.dtype.kind == "f") for array in inputs]
            results = [self.read(result) for result in call(*(tensor.clone() for tensor in tensors))]
            arrays = [to_array(result).copy() for result in results]

        def pull(cotangents: Sequence[np.ndarray]) -> list[np.ndarray | None]:
            pairs = [(result, seed) for result, seed in zip(results, cotangents, strict=True) if result.requires_grad]
            sources = [tensor for tensor in tensors if tensor.requires_grad]
            if not pairs or not sources:
                return [None] * len(tensors)
            seeds = [to_tensor(seed, result.device).to(result.dtype) for result, seed in pairs]
            found = iter(
                torch.autograd.grad([r for r, _ in pairs], sources, seeds, retain_graph=True, allow_unused=True)
            )
            gradients = [next(found) if tensor.requires_grad else None for tensor in tensors]
            return [None if gradient is None else to_array(gradient) for gradient in gradients]

        return arrays, pull

    def untraced(self, function: Callable[..., Any]) -> Callable[..., Any]:
        # Nothing can be compiling before the compiler is imported, which takes seconds.
        hidden: Callable[..., Any] = torch.compiler.disable(function) if "torch._dynamo" in sys.modules else function
        return hidden


BACKEND: Backend = TorchBackend()
