"""Sees each call of PyTorch's while a step is recorded, and costs nothing at other times."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import Any

import numpy as np
import torch
from torch import overrides
from torch.utils import _device

from gradmend._usercode import is_user_file
from gradmend.diagnose import stacks
from gradmend.diagnose.flow import Place, Stack
from gradmend.diagnose.labels import Labels
from gradmend.diagnose.session import Guard
from gradmend.frameworks.torch.recording import ops, values
from gradmend.frameworks.torch.recording.names import Names
from gradmend.frameworks.torch.recording.slopes import Slopes
from gradmend.frameworks.torch.recording.tape import Timeline

_MOST_CALLS = 300_000  # between two requests: the script is preparing data or only predicting
_TENSOR_PROPERTIES = frozenset({"data", "T", "mT", "H", "mH", "real", "imag"})
_SETTER: dict[str, Any] = {}  # the keywords of `x.data = y`, which is how a module moves to another device
_UNRECORDED = frozenset(
    [
        "size",
        "dim",
        "numel",
        "stride",
        "is_contiguous",
        "is_floating_point",
        "is_complex",
        "__len__",
        "__hash__",
        "__repr__",
        "__format__",
        "backward",
        "register_hook",
        "retain_grad",
        "__deepcopy__",
        "__reduce_ex__",
        "_set_grad_enabled",
    ]
)


class Listener(overrides.TorchFunctionMode):
    def __init__(self, guard: Guard, names: Names, on_gradient_read: Callable[[torch.Tensor], None]) -> None:
        super().__init__()
        self._guard, self._names, self._on_gradient_read = guard, names, on_gradient_read
        self.tape = Timeline()
        self.slopes = Slopes(self.tape, guard)
        self.is_on = False
        self.paused = False
        self.updating = False
        """Whether an optimizer is at work, whose writes are no cuts."""
        self.calls = 0
        self.frozen, self._wiped = Labels(), Labels()
        """Where a tensor's `requires_grad` was cleared; where, on which tape and after which loss its `grad` was."""
        self.read = Labels()
        """The tensors whose gradient has been read."""
        self._zeroed: dict[int | None, tuple[Stack, Timeline, int]] = {}
        """The same as `_wiped` for `zero_()`, by memory."""
        self._thread = 0
        self._stacked_in: set[int] = set()

    @property
    def is_here(self) -> bool:
        """Whether it is on in this thread. PyTorch keeps a stack of modes for each."""
        return self.is_on and self._thread == get_ident()

    @property
    def is_stacked(self) -> bool:
        return get_ident() in self._stacked_in

    def start(self) -> None:
        """Begin a new tape, unless one is running."""
        if not self.is_here and not self.paused and self._stack():
            self.tape = Timeline()
            self.slopes = Slopes(self.tape, self._guard)
            self._zeroed = {}
            self.is_on, self.calls, self._thread = True, 0, get_ident()

    def stop(self) -> None:
        self.is_on = False
        self._unstack()

    @contextmanager
    def absent(self) -> Iterator[None]:
        """Leave PyTorch's stack of modes as the user had it, because compiled code is specialised to it."""
        was, self.paused = self.paused, True
        if self.is_stacked:
            self._unstack()
        try:
            yield
        finally:
            self.paused = was
            if self.is_here and not was:
                self.is_on = self._stack()

    def _stack(self) -> bool:
        """Go under the user's modes, which leave in their own time, and over a default device, which must be first."""
        modes = overrides._get_current_function_mode_stack()
        devices = sum(isinstance(mode, _device.DeviceContext) for mode in modes)
        if not self.is_stacked and (devices or _device.CURRENT_DEVICE is None):
            _restack([*modes[:devices], self, *modes[devices:]])
            self._stacked_in.add(get_ident())
        return self.is_stacked

    def _unstack(self) -> None:
        modes = overrides._get_current_function_mode_stack()
        if any(mode is self for mode in modes):
            _restack([mode for mode in modes if mode is not self])
            self._stacked_in.discard(get_ident())

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        try:
            if not self.is_here or self.paused or self.updating or name in _UNRECORDED:
                return function(*args, **kwargs)
            if name in ("__get__", "__set__"):
                return self._property(function, name, args)
            self.count(1)
            return self.call(name, function, args, kwargs)
        finally:
            if not self.is_here and sys._getframe(1).f_code is overrides.handle_torch_function.__code__:
                self._stay_off()

    def cleared(self, tensor: torch.Tensor) -> tuple[Stack, Timeline, int] | None:
        """Where, on which tape and after how many of its losses the tensor's gradient was last cleared."""
        zeroed = None if tensor.grad is None else self._zeroed.get(values.memory(tensor.grad) or 0)
        wiped: tuple[Stack, Timeline, int] | None = self._wiped.get(tensor)
        return zeroed if wiped is None or (zeroed and (wiped[1] is not self.tape or zeroed[2] > wiped[2])) else wiped

    def count(self, calls: int) -> None:
        self.calls += calls
        self.is_on &= self.calls < _MOST_CALLS

    def _stay_off(self) -> None:
        """PyTorch has lifted this mode off its stack for the call, and is about to put it back."""
        push = overrides._push_mode

        def push_others(mode: Any) -> None:
            if mode is self:
                overrides._push_mode = push
                self._stacked_in.discard(get_ident())
            else:
                push(mode)

        overrides._push_mode = push_others

    def call(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run one op and put it on the tape."""
        tape, inputs, before = self.tape, [], None
        with self._guard, torch._C.DisableTorchFunction():
            if not values.is_staging():
                inputs = values.tensors_in(args[0]) if name == "grad" and args else values.tensors_in(args, kwargs)
                before = None if name in ops.EXITS else tape.before(inputs)
                if before is not None and (target := _written(name, inputs, kwargs)) is not None:
                    tape.note_write(ops.plain_name(name), before[0].blame, target)
        result = function(*args, **kwargs)
        with self._guard, torch._C.DisableTorchFunction():
            if name in ("zero_", "_foreach_zero_") and tape.losses:
                moment = stacks.here().stack, tape, len(tape.losses)
                self._zeroed.update((values.memory(tensor), moment) for tensor in inputs)
            if name in ops.EXITS and inputs:
                if name != "__bool__" or is_user_file(sys._getframe(2).f_code.co_filename):  # a library's own checks
                    tape.leave(name, inputs[0])
            elif name == "requires_grad_" and inputs:
                self._note_flag(inputs[0])
            elif before is not None and tape is self.tape:
                self._record(name, before, inputs, args, kwargs, result)
            elif isinstance(result, torch.Tensor) and kwargs.get("requires_grad") and not values.is_staging():
                tape.node(result, stacks.here())
        return result

    def _record(
        self, name: str, before: tuple[Place, Any], inputs: list[Any], args: Any, kwargs: dict[str, Any], result: Any
    ) -> None:
        place, origins = before
        numbers = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, (int, float, np.number, np.ndarray))]
        if name.startswith("_foreach_"):
            self._record_each(name, before, inputs, args, result)
        elif inputs and (ops.writes_in_place(name) or kwargs.get("inplace")):
            self.tape.write(name, place, origins, inputs[0], numbers)
            if (
                isinstance(inputs[0], torch.nn.Parameter)
                and (name == "copy_" or ops.initialises(name))
                and kwargs is not _SETTER
            ):
                self._names.note_initial(inputs[0], name != "copy_")
        else:
            name = "floor_divide" if kwargs.get("rounding_mode") else name
            name = (
                "square"
                if ops.plain_name(name) == "pow" and any(type(n) in (int, float) and n == 2 for n in args[1:])
                else name
            )
            nodes = []
            for output in values.tensors_in(result):
                if "out" in kwargs or not any(output is tensor for tensor in inputs):
                    nodes.append(self.tape.op(name, place, origins, output, numbers))
                if name in ops.ALIASES:
                    self.tape.note_alias(output, inputs[0])
            for node in nodes if len(nodes) > 1 else ():
                node.siblings = nodes

    def _record_each(self, name: str, before: tuple[Place, Any], inputs: list[Any], args: Any, result: Any) -> None:
        """An op on lists of tensors, element by element."""
        place, origins = before
        by_tensor = {id(tensor): origin for tensor, origin in zip(inputs, origins, strict=True)}
        op = name.removeprefix("_foreach_")
        for index, target in enumerate(args[0] if name.endswith("_") else values.tensors_in(result)):
            operands = [arg[index] if isinstance(arg, (list, tuple)) else arg for arg in args]
            own = [by_tensor[id(operand)] for operand in operands if id(operand) in by_tensor]
            (self.tape.write if name.endswith("_") else self.tape.op)(op, place, own, target)

    def _property(self, function: Any, access: str, args: Any) -> Any:
        name = getattr(function.__self__, "__name__", "")
        if name in _TENSOR_PROPERTIES:
            return self.call(name if access == "__get__" else "copy_", function, args, _SETTER)
        result = function(*args)
        if name == "grad" and result is not None and self.read.get(args[0]) is None:
            self.read.put(args[0], True)
        if name in ("grad", "requires_grad") and (access == "__set__" or result is None):
            with self._guard, torch._C.DisableTorchFunction():
                if name == "requires_grad":
                    self._note_flag(args[0])
                elif access == "__get__":
                    self._on_gradient_read(args[0])
                elif args[1] is None:
                    self._wiped.put(args[0], (stacks.here().stack, self.tape, len(self.tape.losses)))
        return result

    def _note_flag(self, tensor: torch.Tensor) -> None:
        if not tensor.requires_grad:
            self.frozen.put(tensor, stacks.here().stack)


def _written(name: str, inputs: list[torch.Tensor], kwargs: dict[str, Any]) -> torch.Tensor | None:
    if isinstance(kwargs.get("out"), torch.Tensor):
        return kwargs["out"]
    return inputs[0] if inputs and (ops.writes_in_place(name) or kwargs.get("inplace")) else None


def _restack(modes: list[Any]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)
