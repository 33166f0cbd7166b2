"""What keeping a function's state needs of PyTorch. See `compiler.state.Keeper`."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from gradmend import frameworks


def _tensor(value: Any) -> Any:
    return value.value if frameworks.is_keras_variable(value) else value


def carries_gradient(tensor: Any) -> bool:
    value = _tensor(tensor)
    # A transform's wrapper hides whether the tensor inside requires grad, and forward mode needs none to.
    if torch._C._functorch.is_functorch_wrapped_tensor(value) or forward_ad.unpack_dual(value).tangent is not None:
        return True
    return bool(value.requires_grad and torch.is_grad_enabled())


def detached(tensor: Any) -> Any:
    return _tensor(tensor).detach()


def can_write(tensor: Any, is_detached: bool) -> bool:
    if is_detached or frameworks.is_keras_variable(tensor):
        return is_detached
    if tensor.requires_grad and (tensor.is_leaf or (tensor._base is not None and tensor._base.is_leaf)):
        return False
    return not any(step == 0 and size > 1 for step, size in zip(tensor.stride(), tensor.shape, strict=True))


def write(tensor: Any, value: Any, is_detached: bool) -> None:
    if frameworks.is_keras_variable(tensor):
        tensor.assign(value.detach())
    elif is_detached:
        tensor.data.copy_(value.detach())
    else:
        # A view learns only when it is asked that a write to another view has given their base a history.
        _ = tensor.grad_fn
        tensor.copy_(value)


def copied(tensor: Any) -> Any:
    return _tensor(tensor).clone()


def after_backward(tensor: Any, action: Callable[[], None]) -> bool:
    is_plain = tensor.grad_fn is not None and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    if is_plain:
        tensor.register_hook(torch.utils.hooks.unserializable_hook(lambda _: action()))
    return is_plain


def trace_of(tensor: Any) -> None:
    return None
