"""Reads tensors without changing them, their graph or the device's queue."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray

from gradmend.diagnose import host
from gradmend.diagnose.recorder import Weight, sample_stride

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_MOST_ITEMS = 10_000
_MOST_DIGESTED = 1 << 20
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def tensors_in(*values: Any) -> list[torch.Tensor]:
    """The tensors in nested lists, tuples and dicts, in order. A huge list of numbers is read only in part."""
    found, pending = [], list(reversed(values))
    for _ in range(_MOST_ITEMS):
        if not pending:
            break
        value = pending.pop()
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            pending.extend(reversed(value[:_MOST_ITEMS]))
        elif isinstance(value, dict):
            pending.extend(reversed(list(value.values())))
    return found


def is_float(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def is_staging() -> bool:
    """Whether ops are being traced, transformed or captured, so that tensors may have no values to read."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


def grad_fn(tensor: torch.Tensor) -> Any:
    try:
        return tensor.grad_fn
    except RuntimeError:  # a view that was made with gradients off and has since been written to
        return None


def _numbers(tensor: torch.Tensor) -> torch.Tensor | None:
    """The stored numbers that this process holds, as a plain tensor."""
    if type(tensor) not in _PLAIN and hasattr(tensor, "_local_tensor"):
        tensor = tensor._local_tensor
    if type(tensor) not in _PLAIN or tensor.is_meta or tensor.is_nested or not is_float(tensor):
        return None
    if torch._C._functorch.is_legacy_batchedtensor(tensor) or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return None
    tensor = tensor.detach()._values() if tensor.is_sparse else tensor.detach()
    return tensor if tensor.layout == torch.strided and tensor.numel() and tensor.element_size() > 1 else None


def peak(tensor: torch.Tensor) -> torch.Tensor | None:
    """The largest magnitude, left on the device until somebody needs it."""
    numbers = _numbers(tensor)
    return None if numbers is None else numbers.abs().max()


def norms(gradients: Sequence[torch.Tensor | None]) -> list[float | None]:
    """One wait for each device. A gradient that cannot be read counts as healthy."""
    found: list[float | None] = [None if gradient is None else 1.0 for gradient in gradients]
    groups: dict[Any, dict[int, torch.Tensor]] = {}
    for index, gradient in enumerate(gradients):
        if gradient is not None and (numbers := _numbers(gradient)) is not None:
            groups.setdefault((numbers.device, numbers.dtype), {})[index] = numbers
    for group in groups.values():
        lengths = torch.stack(torch._foreach_norm(list(group.values()))).tolist()
        for (index, numbers), length in zip(group.items(), lengths, strict=True):
            # The squares may have overflowed or underflowed where the gradient has not.
            found[index] = length if 0 < length < math.inf else float(numbers.abs().max())
    return found


def array(tensor: torch.Tensor, most: int = _MOST_DIGESTED) -> NDArray[Any] | None:
    """A copy, because a tensor that NumPy has seen can no longer be resized. Half precision is widened."""
    numbers = _numbers(tensor)
    if numbers is None or numbers.is_complex() or numbers.numel() > most:
        return None
    return numbers.to("cpu", torch.promote_types(numbers.dtype, torch.float32), copy=True).numpy()


def digest(tensor: torch.Tensor) -> int | None:
    numbers = array(tensor)
    return None if numbers is None else host.digest(numbers)


def fingerprint(tensor: torch.Tensor) -> int | None:
    """Stands for the values. The version would not do: a write through `.data` leaves it as it was."""
    with torch._C.DisableTorchFunction():
        numbers = _numbers(tensor)
        if numbers is None:
            return None
        numbers = torch.view_as_real(numbers.resolve_conj()) if numbers.is_complex() else numbers
        return int(numbers.view(_BITS[numbers.element_size()]).sum())


def weight(tensor: torch.Tensor) -> Weight | None:
    numbers = _numbers(tensor)
    if numbers is None or numbers.is_complex():
        return None
    sample = numbers.reshape(-1)[:: sample_stride(numbers.numel())].to("cpu").to(torch.float64, copy=True)
    return Weight(sample.numpy(), dtype_name(tensor), tuple(tensor.shape), partial(fingerprint, tensor))


def scalar(tensor: torch.Tensor) -> float | None:
    numbers = _numbers(tensor)
    return float(numbers) if numbers is not None and numbers.numel() == 1 and not numbers.is_complex() else None


def memory(tensor: torch.Tensor) -> int | None:
    """The same for a tensor and all its views."""
    numbers = _numbers(tensor)
    return None if numbers is None else numbers.untyped_storage().data_ptr()


def is_level(tensor: torch.Tensor) -> bool:
    """Whether all its elements are the same, as a gain's or a bias's are at the start."""
    numbers = _numbers(tensor)
    return numbers is not None and bool((numbers == numbers.flatten()[0]).all())
