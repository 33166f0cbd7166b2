"""Machine code as one light `autograd.Function`, for eager tensors on the CPU with no transform or hook around them.

It saves most of the Python that `host_calls` runs for each call, and hands over to that for second derivatives.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from gradmend.compiler.backends.cpu.bound import BoundProgram, Sized
from gradmend.compiler.host import HostOp
from gradmend.frameworks.torch import threads
from gradmend.frameworks.torch.batched_gradients import row_by_row
from gradmend.frameworks.torch.host_calls import Tensors, checks_saved_tensors, gradients_as_op, is_transformed

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_NO_COTANGENT = np.zeros(())


def suits(function: BoundProgram) -> bool:
    return function.has_pullback and function.fallback is None and not function.is_ordered


class PlainCall:
    """For tensors of one set of shapes and dtypes. `general` gives the same function as the op of `host_calls`."""

    def __init__(self, function: BoundProgram, general: Callable[[Tensors], HostOp]) -> None:
        self._function, self.general = function, general
        self._by_varied: dict[tuple[int, ...], Sized] = {}

    def __call__(self, tensors: Tensors) -> list[Any] | None:
        """None where the call is not plain."""
        if is_transformed() or not checks_saved_tensors():
            return None
        wanted, is_enabled = [], torch.is_grad_enabled()
        for place, tensor in enumerate(tensors):
            if type(tensor) not in _PLAIN or not tensor.is_cpu:
                return None
            if is_enabled and tensor.requires_grad:
                wanted.append(place)
        if (sized := self._by_varied.get(varied := tuple(wanted))) is None:
            sized = self._by_varied[varied] = Sized(self._function, _arrays(tensors), varied, are_unchanging=True)
        with threads.lent_for(sized.largest):
            if not varied:
                return list(map(torch.from_numpy, sized(_arrays(tensors))[0]))
            return list(_Plain.apply((sized, self.general), *tensors))


def _arrays(tensors: Tensors) -> list[np.ndarray]:
    return [tensor.numpy(force=True) for tensor in tensors]


@row_by_row
def _gradients(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
    # Reading them raises if one has been changed, or if an earlier backward pass has freed them.
    (sized, general), inputs = ctx.wiring, ctx.saved_tensors
    gradients: list[Any] = [None] * (1 + len(inputs))
    if torch.is_grad_enabled() or is_transformed():
        found = gradients_as_op(general(inputs).wrt(sized.varied), inputs, cotangents)
        for place, gradient in zip(sized.varied, found, strict=True):
            gradients[1 + place] = gradient
        return tuple(gradients)
    with threads.lent_for(sized.largest):
        arrays = ctx.pullback([_NO_COTANGENT if each is None else each.numpy(force=True) for each in cotangents])
    for place in sized.varied:
        gradients[1 + place] = None if arrays[place] is None else torch.from_numpy(arrays[place])
    return tuple(gradients)


class _Plain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, wiring: tuple[Sized, Any], *tensors: Any) -> tuple[Any, ...]:
        ctx.wiring = wiring
        outputs, ctx.pullback = wiring[0](_arrays(tensors))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        return tuple(map(torch.from_numpy, outputs))

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        gradients = _gradients(ctx, *cotangents)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            del ctx.pullback
        return gradients
