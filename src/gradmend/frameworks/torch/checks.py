"""PyTorch's side of `gradmend.checks`, and of checking values in a training step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
import torch

from gradmend.frameworks.torch.rules import attach as attach
from gradmend.frameworks.torch.rules import is_all


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def shape(tensor: Any) -> tuple[int | None, ...]:
    return tuple(tensor.shape)


def to_numpy(tensor: Any) -> np.ndarray:
    return tensor.detach().to_dense().cpu().double().numpy().copy()


def to_tensor(value: Any, like: Any = None) -> Any:
    if like is not None:
        return torch.tensor(np.array(value), dtype=like.dtype, device=like.device)
    return value if isinstance(value, torch.Tensor) else torch.tensor(np.array(value))


def as_weight(value: Any) -> Any:
    return value.detach().clone()


def own_weights(layer: Any) -> tuple[dict[str, Any], Callable[..., Any]] | None:
    if not isinstance(layer, torch.nn.Module):
        return None

    def call(weights: dict[str, Any], *args: Any) -> Any:
        frozen = {name: weight for name, weight in layer.named_parameters() if name not in weights}
        state = frozen | {name: buffer.clone() for name, buffer in layer.named_buffers()}
        if any(layer.get_parameter(name).dtype != weight.dtype for name, weight in weights.items()):
            state = {name: value.double() if value.is_floating_point() else value for name, value in state.items()}
        return torch.func.functional_call(layer, (weights, state), args)

    return {name: as_weight(weight) for name, weight in layer.named_parameters() if weight.requires_grad}, call


def vjp(fn: Callable[[Sequence[Any]], list[Any]], tensors: Sequence[Any], upstreams: Sequence[Any]) -> list[Any]:
    nested = any(tensor.requires_grad for tensor in tensors)
    with torch.enable_grad():
        sources = [tensor if tensor.requires_grad else tensor.detach().requires_grad_() for tensor in tensors]
        outputs = fn([source.clone() for source in sources])
        live = [(output, upstream) for output, upstream in zip(outputs, upstreams, strict=True) if output.requires_grad]
        if not live:
            return [None] * len(sources)
        roots, seeds = zip(*live, strict=True)
        return list(torch.autograd.grad(roots, sources, seeds, allow_unused=True, create_graph=nested))


def cast(tensor: Any, like: Any) -> Any:
    return tensor.to(like.dtype)


def as_real(tensor: Any) -> Any:
    return torch.stack([tensor.real, tensor.imag], -1)


def as_complex(tensor: Any) -> Any:
    return torch.complex(tensor[..., 0], tensor[..., 1])


@contextmanager
def full_precision() -> Iterator[None]:
    """PyTorch has two sets of switches. The older ones cannot be read once the newer ones disagree with them."""
    backends: Any = torch.backends
    parts = ((backends.cuda, "matmul"), (backends.mkldnn, "matmul"), (backends.cudnn, "conv"), (backends.cudnn, "rnn"))
    newer = [getattr(*part) for part in parts] if hasattr(backends.cudnn, "conv") else []
    with ExitStack() as restore:
        for switch in newer:
            restore.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
        with suppress(RuntimeError):
            restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            restore.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = False
        for switch in newer:
            switch.fp32_precision = "ieee"
        yield


float64_allowed = nullcontext


def as_float64(tensor: Any) -> Any:
    return tensor.detach().double()


def shield(fn: Callable[..., Any]) -> Callable[..., Any]:
    def uncompiled(*args: Any, **kwargs: Any) -> Any:
        return (torch.compiler.disable(fn) if torch.compiler.is_compiling() else fn)(*args, **kwargs)

    return uncompiled


def require(holds: Any, message: str, value: Any) -> Any:
    """Raises unless `holds`."""
    if torch.compiler.is_compiling():
        torch._assert_async(holds, message)
    elif not holds.is_meta and not is_all(holds):
        raise ValueError(message)
    return value
