"""A host op as two `autograd.Function`s, with rules for both modes and for `vmap`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch._C import _functorch

from gradmend.compiler.host import HostOp, floats_in, mapped_in
from gradmend.frameworks.torch.batched_gradients import row_by_row

Tensors = Sequence[Any]
Axes = Sequence[int | None]


def to_array(tensor: Any) -> np.ndarray:
    array: np.ndarray = portable(tensor).numpy(force=True)
    return array


def portable(tensor: Any) -> Any:
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


def to_tensor(array: np.ndarray, device: Any) -> Any:
    """A copy, because PyTorch changes tensors in place and a pullback may still need the array."""
    return torch.from_numpy(np.array(array, order="C")).to(device)


def _result(op: HostOp, array: np.ndarray, device: Any) -> Any:
    return torch.from_numpy(array).to(device) if op.gives_fresh_arrays else to_tensor(array, device)


def checks_saved_tensors() -> bool:
    """Whether the backward pass is refused if a saved input has changed. Hooks, as of a checkpoint, turn that off."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is None


def is_transformed() -> bool:
    """Whether `torch.func` or forward mode is at work."""
    return bool(torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0)


def device_of(tensors: Tensors) -> Any:
    return next((tensor.device for tensor in tensors if tensor.device.type != "cpu"), torch.device("cpu"))


def _needs_gradient(tensor: Any) -> bool:
    """At any level of `torch.func`."""
    while not tensor.requires_grad and _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return bool(tensor.requires_grad)


def host_call(op: HostOp, tensors: Tensors) -> list[Any]:
    varied = [place for place, x in enumerate(tensors) if torch.is_grad_enabled() and _needs_gradient(x)]
    return list(_Forward.apply(op.wrt(varied), *tensors)[1:])


def _in_rows(x: Any, axis: int | None, size: int) -> Any:
    return x.expand(size, *x.shape) if axis is None else x.movedim(axis, 0)


def _batched(op: HostOp, tensors: Tensors, axes: Axes, size: int) -> tuple[HostOp, list[Any]]:
    batched, with_rows = op.batched(mapped_in(axes), size)
    return batched, [_in_rows(x, axes[n], size) if n in with_rows else x for n, x in enumerate(tensors)]


def _tangents(op: HostOp, inputs: Tensors, tangents: Tensors) -> list[Any]:
    given = {n: each for n, each in enumerate(tangents) if each is not None and each.is_floating_point()}
    return host_call(op.tangent(list(given)), [*inputs, *given.values()])


def _seeds(op: HostOp, cotangents: Tensors, device: Any) -> list[Any]:
    """Those of the float outputs."""

    def zeros(place: int) -> Any:
        shape, dtype = op.outputs[place]
        return torch.zeros(shape, dtype=getattr(torch, dtype.name), device=device)

    return [zeros(place) if cotangents[place] is None else cotangents[place] for place in floats_in(op.outputs)]


def gradients_as_op(op: HostOp, inputs: Tensors, cotangents: Tensors) -> list[Any]:
    """Those of the varied inputs, from an op that makes both passes and can itself be differentiated."""
    return host_call(op.adjoint(op.varied), [*inputs, *_seeds(op, cotangents, device_of(inputs))])


class _Forward(torch.autograd.Function):
    """Gives a ticket, then the outputs."""

    @staticmethod
    def forward(op: HostOp, *tensors: Any) -> tuple[Any, ...]:
        ticket, outputs = op.forward(list(map(to_array, tensors)), are_unchanging=checks_saved_tensors())
        if not op.has_static_shapes:
            op.fix_shapes(outputs)
        device = device_of(tensors)
        return torch.from_numpy(ticket), *(_result(op, output, device) for output in outputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        ctx.op = inputs[0]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(result for result in output if not result.is_floating_point()))
        ctx.save_for_backward(output[0], *inputs[1:])
        ctx.save_for_forward(*inputs[1:])

    @staticmethod
    @row_by_row
    def backward(ctx: Any, _: Any, *cotangents: Any) -> tuple[Any, ...]:
        op, (ticket, *inputs) = ctx.op, ctx.saved_tensors
        if op.has_pullback:
            run = _Backward.apply if torch.is_grad_enabled() or is_transformed() else _Backward.forward
            found = run(op, ticket, *inputs, *_seeds(op, cotangents, device_of(inputs)))
        else:
            found = gradients_as_op(op, inputs, cotangents)
        return None, *map(dict(zip(op.varied, found, strict=True)).get, range(len(inputs)))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        found = iter(_tangents(ctx.op, ctx.saved_tensors, tangents))
        return None, *(next(found) if spec.dtype.kind == "f" else None for spec in ctx.op.outputs)

    @staticmethod
    def vmap(info: Any, axes: Axes, op: HostOp, *tensors: Any) -> tuple[Any, Any]:
        batched, rows = _batched(op, tensors, axes[1:], info.batch_size)
        if batched.depth:
            return _Forward.apply(batched, *rows), 0
        results = host_call(batched, rows)
        return (torch.zeros(1, dtype=torch.int32), *results), (None, *[0] * len(results))


class _Backward(torch.autograd.Function):
    """Takes the ticket, the inputs and the float outputs' cotangents. Gives the varied inputs' gradients."""

    @staticmethod
    def forward(op: HostOp, ticket: Any, *tensors: Any) -> tuple[Any, ...]:
        inputs, cotangents = tensors[: len(op.inputs)], list(map(to_array, tensors[len(op.inputs) :]))
        # The inputs are copied from a device only if the forward pass has to be repeated.
        serials = to_array(ticket)
        gradients = op.backward(
            serials, () if all(map(op.residuals.claim, serials.flat)) else list(map(to_array, inputs)), cotangents
        )
        return tuple(_result(op, each, inputs[place].device) for each, place in zip(gradients, op.varied, strict=True))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        ctx.op = inputs[0]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[2:])
        ctx.save_for_forward(*inputs[2:])

    @staticmethod
    @row_by_row
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        adjoint, operands = ctx.op.adjoint(ctx.op.varied), ctx.saved_tensors
        varied = [place for place, is_needed in enumerate(ctx.needs_input_grad[2:]) if is_needed]
        found = host_call(adjoint.adjoint(varied), [*operands, *_seeds(adjoint, cotangents, device_of(operands))])
        return None, None, *map(dict(zip(varied, found, strict=True)).get, range(len(operands)))

    @staticmethod
    def jvp(ctx: Any, _: None, __: Any, *tangents: Any) -> tuple[Any, ...]:
        return tuple(_tangents(ctx.op.adjoint(ctx.op.varied), ctx.saved_tensors, tangents))

    @staticmethod
    def vmap(info: Any, axes: Axes, op: HostOp, *tensors: Any) -> tuple[Any, Any]:
        size = info.batch_size
        if op.is_one_kernel(mapped_in(axes[2 : 2 + len(op.inputs)])) and mapped_in(axes[2:]):
            return tuple(host_call(*_batched(op.adjoint(op.varied), tensors[1:], axes[2:], size))), 0
        rows = [_in_rows(x, axis, size) for x, axis in zip(tensors, axes[1:], strict=True)]
        return _Backward.apply(op.row_by_row(size), *rows), 0
