"""Machine code as one light `autograd.Function`, for eager tensors on the CPU with no transform or hook around them.

It saves most of the Python that `host_calls` runs for each call, and hands over to that for second derivatives.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from gradmend.compiler.backends.cpu.bound import BoundProgram
from gradmend.compiler.host import HostOp
from gradmend.frameworks.torch.batched_gradients import row_by_row
from gradmend.frameworks.torch.host_calls import Tensors, checks_saved_tensors, gradients_as_op, is_transformed

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_NO_COTANGENT = np.zeros(())


def suits(function: BoundProgram, tensors: Tensors) -> bool:
    return (
        function.has_pullback
        and function.fallback is None
        and not function.is_ordered
        and all(type(tensor) in _PLAIN and tensor.is_cpu for tensor in tensors)
        and not is_transformed()
        and checks_saved_tensors()
    )


def call(function: BoundProgram, tensors: Tensors, general: Callable[[Tensors], HostOp]) -> list[Any]:
    """`general` gives the same function as the op that `host_calls` takes."""
    varied = [place for place, tensor in enumerate(tensors) if tensor.requires_grad] if torch.is_grad_enabled() else []
    if not varied:
        return list(map(torch.from_numpy, function(_arrays(tensors), (), are_unchanging=True)[0]))
    return list(_Plain.apply((function, varied, general), *tensors))


def _arrays(tensors: Tensors) -> list[np.ndarray]:
    return [tensor.numpy(force=True) for tensor in tensors]


@row_by_row
def _gradients(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
    # Reading them raises if one has been changed, or if an earlier backward pass has freed them.
    (_, varied, general), inputs = ctx.wiring, ctx.saved_tensors
    if torch.is_grad_enabled() or is_transformed():
        found = gradients_as_op(general(inputs).wrt(varied), inputs, cotangents)
    else:
        arrays = ctx.pullback([_NO_COTANGENT if each is None else each.numpy(force=True) for each in cotangents])
        found = [None if arrays[place] is None else torch.from_numpy(arrays[place]) for place in varied]
    return None, *map(dict(zip(varied, found, strict=True)).get, range(len(inputs)))


class _Plain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, wiring: tuple[BoundProgram, Sequence[int], Any], *tensors: Any) -> tuple[Any, ...]:
        function, varied, _ = ctx.wiring = wiring
        outputs, ctx.pullback = function(_arrays(tensors), varied, are_unchanging=True)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        return tuple(map(torch.from_numpy, outputs))

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        gradients = _gradients(ctx, *cotangents)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            del ctx.pullback
        return gradients
