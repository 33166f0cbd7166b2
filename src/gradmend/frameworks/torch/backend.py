"""What the compiler needs of PyTorch."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import torch
from torch._C import _functorch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from gradmend import frameworks
from gradmend._usercode import user_line
from gradmend.compiler.backend import Backend, HostFunction, Pullback, Spec, probed_specs
from gradmend.compiler.host import TICKET_SHAPE, Cloakroom, conform, no_second_derivative

Types = Sequence[tuple[Sequence[Any], np.dtype[Any]]]


@cache
def torch_dtype(dtype: Any) -> Any:
    if isinstance(dtype, torch.dtype):
        return dtype
    return getattr(torch, dtype if isinstance(dtype, str) else np.dtype(dtype).name)


@cache
def _numpy_dtype(dtype: Any) -> np.dtype[Any]:
    return np.dtype(np.float16 if dtype == torch.bfloat16 else str(dtype).removeprefix("torch."))


def has_values(tensor: Any) -> bool:
    return not (tensor.is_meta or isinstance(tensor, FakeTensor))


def looked_at(tensor: Any) -> np.ndarray | None:
    """The values behind the wrappers of `torch.func`, unless it is a stand-in for many or for none."""
    while _functorch.is_gradtrackingtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    if _functorch.is_functorch_wrapped_tensor(tensor) or not has_values(tensor):
        return None
    with torch._C._DisableFuncTorch():
        return _array(tensor)


def _is_transformed() -> bool:
    return bool(torch._C._are_functorch_transforms_active())


def _array(tensor: Any) -> np.ndarray:
    array: np.ndarray = _portable(tensor).numpy(force=True)
    return array


def _portable(tensor: Any) -> Any:
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


def _tensor(array: np.ndarray, device: Any) -> Any:
    """A copy, because PyTorch changes tensors in place and a pullback may still need the array."""
    return torch.from_numpy(np.array(array, order="C")).to(device)


class TorchBackend:
    def read(self, value: Any) -> Any:
        value = value.value if frameworks.is_keras_variable(value) else value
        return value if isinstance(value, torch.Tensor) else _tensor(np.asarray(value), "cpu")

    def spec(self, tensor: Any) -> Spec:
        return Spec(tuple(map(int, tensor.shape)), _numpy_dtype(torch_dtype(tensor.dtype)))

    def shape(self, tensor: Any) -> list[Any]:
        return list(map(int, tensor.shape))

    def concrete(self, tensor: Any) -> np.ndarray | None:
        return looked_at(self.read(tensor))

    def cast(self, tensor: Any, dtype: Any) -> Any:
        return tensor.to(torch_dtype(dtype))

    def has_64_bits(self) -> bool:
        return True

    def host_barrier(self, tensors: Sequence[Any]) -> str | None:
        if torch.compiler.is_exporting() or torch.jit.is_tracing():
            return "an exported program cannot call Python; save the model's `state_dict()` instead"
        return None

    def on_accelerator(self, tensors: Sequence[Any]) -> bool:
        return any(self.read(tensor).device.type not in ("cpu", "meta") for tensor in tensors)

    def host_call(self, function: HostFunction, inputs: Sequence[Any], outputs: Types | None) -> list[Any]:
        results: list[Any] = self.untraced(self._host_call)(function, inputs, outputs)
        return results

    def _host_call(self, function: HostFunction, inputs: Sequence[Any], outputs: Types | None) -> list[Any]:
        tensors = [_portable(self.read(tensor)) for tensor in inputs]
        device = next((tensor.device for tensor in tensors if tensor.device.type != "cpu"), torch.device("cpu"))
        line = user_line()
        if not all(map(has_values, tensors)):
            # Keras finds a layer's output shape this way, and tries real tensors if it fails.
            if outputs is None or any(size is None for sizes, _ in outputs for size in sizes):
                raise ValueError(f"the op called at {line} needs tensors that hold values")
            return [torch.empty(tuple(sizes), dtype=torch_dtype(dtype), device=device) for sizes, dtype in outputs]
        return list(_Forward.apply(_Site(Cloakroom(function, line), outputs, device, line), *tensors)[1:])

    def describe_call(
        self, call: Callable[..., list[Any]], inputs: Sequence[Spec], beside: Sequence[Any] = ()
    ) -> list[Spec]:
        device = next((x.device for x in map(self.read, beside) if x.device.type != "cpu"), torch.device("cpu"))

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
        self, call: Callable[..., list[Any]], inputs: Sequence[np.ndarray]
    ) -> tuple[list[np.ndarray], Pullback]:
        with torch._C._DisableFuncTorch(), torch.inference_mode(False), torch.enable_grad():
            tensors = [_tensor(array, "cpu").requires_grad_(array.dtype.kind == "f") for array in inputs]
            results = [self.read(result) for result in call(*(tensor.clone() for tensor in tensors))]
            arrays = [_array(result).copy() for result in results]

        def pull(cotangents: Sequence[np.ndarray]) -> list[np.ndarray | None]:
            pairs = [(result, seed) for result, seed in zip(results, cotangents, strict=True) if result.requires_grad]
            sources = [tensor for tensor in tensors if tensor.requires_grad]
            if not pairs or not sources:
                return [None] * len(tensors)
            seeds = [_tensor(seed, result.device).to(result.dtype) for result, seed in pairs]
            found = iter(
                torch.autograd.grad([r for r, _ in pairs], sources, seeds, retain_graph=True, allow_unused=True)
            )
            gradients = [next(found) if tensor.requires_grad else None for tensor in tensors]
            return [None if gradient is None else _array(gradient) for gradient in gradients]

        return arrays, pull

    def untraced(self, function: Callable[..., Any]) -> Callable[..., Any]:
        # Nothing can be compiling before the compiler is imported, which takes seconds.
        hidden: Callable[..., Any] = torch.compiler.disable(function) if "torch._dynamo" in sys.modules else function
        return hidden


@dataclass
class _Site:
    cloakroom: Cloakroom
    outputs: Types | None
    device: Any
    line: str
    # `vmap` stacks copies of the tickets, so the originals are held here.
    mapped: list[Any] = field(default_factory=list)


def _each_row(op: Any, info: Any, in_dims: Sequence[int | None], site: _Site, *tensors: Any) -> tuple[Any, Any]:
    pairs = list(zip(tensors, in_dims[1:], strict=True))
    rows = [
        op.apply(site, *(tensor if axis is None else tensor.select(axis, row) for tensor, axis in pairs))
        for row in range(info.batch_size)
    ]
    if op is _Forward:
        site.mapped.extend(row[0] for row in rows)
    stacked = tuple(torch.stack(column) for column in zip(*rows, strict=True))
    return stacked, (0,) * len(stacked)


class _Forward(torch.autograd.Function):
    """Gives a ticket, then the outputs."""

    @staticmethod
    def forward(site: _Site, *tensors: Any) -> tuple[Any, ...]:
        results, ticket = site.cloakroom.deposit([_array(tensor) for tensor in tensors])
        results = results if site.outputs is None else conform(results, site.outputs)
        return torch.from_numpy(ticket), *(_tensor(result, site.device) for result in results)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        ctx.site = inputs[0]
        ctx.is_float = [result.is_floating_point() for result in output]
        ctx.mark_non_differentiable(*(result for result in output if not result.is_floating_point()))
        ctx.save_for_backward(output[0], *inputs[1:])

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        ticket, *inputs = ctx.saved_tensors
        seeds = [seed for seed, wanted in zip(cotangents, ctx.is_float, strict=True) if wanted]
        # The ticket stands between the two, which tells `_Backward` where the inputs start.
        run = _Backward.apply if torch.is_grad_enabled() or _is_transformed() else _Backward.forward
        found = iter(run(ctx.site, *seeds, ticket, *inputs))
        return None, *(next(found) if tensor.is_floating_point() else None for tensor in inputs)

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> None:
        raise no_second_derivative(ctx.site.line)

    @staticmethod
    def vmap(*arguments: Any) -> tuple[Any, Any]:
        return _each_row(_Forward, *arguments)


class _Backward(torch.autograd.Function):
    """Takes the float outputs' cotangents, the ticket and the inputs. Gives the float inputs' gradients."""

    @staticmethod
    def forward(site: _Site, *tensors: Any) -> tuple[Any, ...]:
        at = next(place for place, tensor in enumerate(tensors) if not tensor.is_floating_point())
        call = site.cloakroom.claim(_array(tensors[at]).reshape(TICKET_SHAPE), map(_array, tensors[at + 1 :]))
        sources = [tensor for tensor in tensors[at + 1 :] if tensor.is_floating_point()]
        gradients = call.gradients([_array(tensor) for tensor in tensors[:at]])
        return tuple(_tensor(gradient, source.device) for gradient, source in zip(gradients, sources, strict=True))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        ctx.site = inputs[0]

    @staticmethod
    def backward(ctx: Any, *_: Any) -> None:
        raise no_second_derivative(ctx.site.line)

    jvp = backward

    @staticmethod
    def vmap(*arguments: Any) -> tuple[Any, Any]:
        return _each_row(_Backward, *arguments)


BACKEND: Backend = TorchBackend()
