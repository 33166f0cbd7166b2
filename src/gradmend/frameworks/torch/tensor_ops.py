"""The tensor route's ops in PyTorch."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import count as forever
from typing import Any

import numpy as np
import torch

from gradmend.compiler.backends.framework.ops import Fused, Size, Step, Tensor
from gradmend.compiler.errors import Unsupported
from gradmend.compiler.ir import sizes
from gradmend.compiler.ir.types import INT, DType
from gradmend.frameworks.torch import kernels
from gradmend.frameworks.torch.backend import BACKEND, looked_at, torch_dtype
from gradmend.frameworks.torch.host_calls import is_transformed

Slopes = Sequence[Callable[..., Tensor] | None]

_ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    "power": torch.pow,
    "equal": torch.eq,
    "rint": torch.round,
    "sign": lambda x: torch.where(x.isnan(), x, x.sign()),
    "ndtri": torch.special.ndtri,
    "gammaln": torch.lgamma,
    "trigamma": partial(torch.polygamma, 1),
    "left_shift": torch.bitwise_left_shift,
    "right_shift": torch.bitwise_right_shift,
    "round_float16": lambda x: x.half().to(x.dtype),
    "round_bfloat16": lambda x: x.bfloat16().to(x.dtype),
}
_REDUCERS = {"sum": torch.sum, "max": torch.amax, "min": torch.amin, "any": torch.any, "all": torch.all}
_LEAST_GRAM = 2**14
_on_device: dict[Hashable, Tensor] = {}


def _fft(real: Tensor, imaginary: Tensor) -> tuple[Tensor, Tensor]:
    spectrum = torch.fft.fft(torch.complex(real, imaginary))
    return spectrum.real.contiguous(), spectrum.imag.contiguous()


_MATRICES: dict[str, Callable[..., Any]] = {"svd": partial(torch.linalg.svd, full_matrices=False), "fft": _fft}


def _scaled(cotangent: Tensor, slope: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return torch.where(cotangent == 0, 0.0, cotangent * slope)
    # Still linear in the cotangent where that is zero, as a second derivative needs.
    return cotangent * torch.where(cotangent == 0, slope.nan_to_num(0.0, 0.0, 0.0), slope)


class _WithSlopes(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(value: Callable[..., Tensor], slopes: Callable[[int], Any], *operands: Tensor) -> Tensor:
        return value(*operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.slopes = [*map(inputs[1], range(len(inputs) - 2))]
        ctx.save_for_backward(output, *inputs[2:])
        ctx.save_for_forward(output, *inputs[2:])

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Any, ...]:
        saved = ctx.saved_tensors
        gradients = (
            _scaled(cotangent, slope(*saved)).sum_to_size(x.shape) if slope and wanted else None
            for slope, x, wanted in zip(ctx.slopes, saved[1:], ctx.needs_input_grad[2:], strict=True)
        )
        return None, None, *gradients

    @staticmethod
    def jvp(ctx: Any, _value: None, _slopes: None, *tangents: Tensor) -> Tensor:
        saved = ctx.saved_tensors
        pairs = zip(ctx.slopes, tangents, strict=True)
        terms = (_scaled(tangent, slope(*saved)) for slope, tangent in pairs if slope and tangent is not None)
        return sum(terms, torch.zeros_like(saved[0]))


class _Gram(torch.autograd.Function):
    """`x @ x.mT`, whose gradient is one product and not two."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x @ x.mT

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Tensor:
        (x,), both = ctx.saved_tensors, cotangent + cotangent.mT
        # In the layout of `x`, which may be a transposed view.
        return both @ x if x.is_contiguous() else (x.mT @ both).mT

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        half = tangent @ ctx.saved_tensors[0].mT
        return half + half.mT


class TensorOps:
    size_terms = sizes.TERMS

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.device = next((x.device for x in inputs if x.device.type != "cpu"), torch.device("cpu"))
        self.chunk: int | None = 2**19 if self.device.type == "cpu" else 2**23

    def constant(self, array: np.ndarray, dtype: DType) -> Tensor:
        if not array.ndim:
            return torch.full((), array.item(), dtype=torch_dtype(dtype), device=self.device)
        if self.device.type != "cuda" or not kernels.is_plain_eager():
            return torch.tensor(array, dtype=torch_dtype(dtype), device=self.device)
        # A copy to the device waits for everything queued there, so it is made once.
        key = (id(array), torch_dtype(dtype), self.device)
        if key not in _on_device:
            with torch.inference_mode(False):
                _on_device[key] = torch.tensor(array, dtype=torch_dtype(dtype), device=self.device)
            weakref.finalize(array, _on_device.pop, key, None)
        return _on_device[key]

    def cast(self, x: Tensor, dtype: DType) -> Tensor:
        return x.to(self.device, torch_dtype(dtype))

    def dtype(self, x: Tensor) -> DType:
        return BACKEND.spec(x).dtype

    def shape(self, x: Tensor) -> list[Size]:
        return list(x.shape)

    def to_size(self, x: Tensor) -> Size:
        known = looked_at(x) if isinstance(x, torch.Tensor) else x
        if known is None:
            raise Unsupported("an array's length depends on values, which these tensors do not hold")
        return int(known)

    def from_size(self, size: Size) -> Tensor:
        return self.constant(np.asarray(size), INT)

    def iota(self, size: Size) -> Tensor:
        return torch.arange(size, device=self.device)

    def broadcast(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        return x.expand(tuple(shape))

    def reshape(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        return x.reshape(tuple(shape))

    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return x.permute(tuple(axes))

    def flip(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return x.flip(tuple(axes))

    def concatenate(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return torch.cat(list(parts), axis)

    def slice(self, x: Tensor, slices: Sequence[slice]) -> Tensor:
        return x[tuple(slices)]

    def settled(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        return x

    def handed_over(self, x: Tensor, is_shared: bool) -> Tensor:
        return x.clone(memory_format=torch.contiguous_format) if is_shared else x.contiguous()

    def take(self, x: Tensor, index: Tensor, axis: int) -> Tensor:
        rows = (x.contiguous() if index.numel() > 1 else x).index_select(axis, index.reshape(-1))
        return rows.reshape(x.shape[:axis] + index.shape + x.shape[axis + 1 :])

    def put(self, x: Tensor, values: Tensor, index: Tensor, axis: int, add: bool) -> Tensor:
        if is_transformed():  # Forward mode gives `x[0] * 0.5` a float64 tangent, which these two ops refuse.
            values = values.to(x.dtype, copy=True)
        return (x.index_add if add else x.index_copy)(axis, index, values)

    def claims(self, index: Tensor, size: Size) -> Tensor:
        return index.new_full((size,), -1).scatter_reduce(0, index, self.iota(len(index)), "amax")

    def reduce(self, x: Tensor, how: str, axes: Sequence[int]) -> Tensor:
        return _REDUCERS[how](x, tuple(axes))

    def argreduce(self, x: Tensor, how: str) -> Tensor:
        return (torch.argmax if how == "max" else torch.argmin)(x, -1)

    def cumsum(self, x: Tensor, axis: int) -> Tensor:
        return x.cumsum(axis)

    def argsort(self, x: Tensor) -> Tensor:
        return x.argsort(dim=-1, stable=True)

    def matmul(self, a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> Tensor:
        with torch.autocast(self.device.type, enabled=False) if torch._C._is_any_autocast_enabled() else nullcontext():
            if a is b and transpose_a != transpose_b and a.numel() >= _LEAST_GRAM:
                return _Gram.apply(a.mT if transpose_a else a)
            return torch.matmul(a.mT if transpose_a else a, b.mT if transpose_b else b)

    def stop_gradient(self, x: Tensor) -> Tensor:
        return x.detach()

    def elementwise(self, name: str, *operands: Tensor) -> Tensor:
        return (_ELEMENTWISE.get(name) or getattr(torch, name))(*operands)

    def with_slopes(self, value: Callable[..., Tensor], slopes: Slopes, *operands: Tensor) -> Tensor:
        # A list would be taken apart as a tree of arguments.
        return _WithSlopes.apply(value, slopes.__getitem__, *operands)

    def matrices(self, name: str, *operands: Tensor) -> Sequence[Tensor]:
        results = (_MATRICES.get(name) or getattr(torch.linalg, name))(*operands)
        return list(results) if isinstance(results, tuple) else [results]

    def loop(
        self,
        step: Step,
        carried: list[Tensor],
        rows: list[Tensor],
        count: Size | None,
        stops: bool,
        stacks: Sequence[DType],
    ) -> tuple[list[Tensor], list[Tensor]]:
        unbound, made = [x.unbind() for x in rows], []
        for number in forever() if count is None else range(count):
            goes_on = looked_at(carried[0]) if stops else True
            if goes_on is None and count is None:
                raise Unsupported("a loop with no limit on its iterations needs tensors that hold values")
            if goes_on is not None and not goes_on:
                break
            carried, outputs = step(self.from_size(number), carried, [each[number] for each in unbound])
            made.append(outputs)
        return carried, [torch.stack(column) for column in zip(*made, strict=True)]

    def shortcut(
        self, holds: Tensor, quick: Callable[..., Tensor], general: Callable[..., Tensor], *operands: Tensor
    ) -> Tensor:
        return (quick if looked_at(holds) else general)(*operands)

    def recomputed(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        from torch.utils.checkpoint import checkpoint

        # The transforms of `torch.func` do not allow the hooks that a checkpoint needs.
        if torch._C._are_functorch_transforms_active():
            return function
        return partial(checkpoint, function, use_reentrant=False, preserve_rng_state=False)

    def kernel(self, fused: Fused, operands: Sequence[Tensor]) -> Tensor | None:
        return kernels.run(fused, operands) if kernels.can_run(operands) else None

    def compiled(self, function: Callable[..., Any], cache: dict[Hashable, Any]) -> Callable[..., Any]:
        return function

    def asserted(self, checks: Sequence[tuple[Tensor, str]], outputs: list[Tensor]) -> None:
        return None
