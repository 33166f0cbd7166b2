"""Hands the session a call of the user's own `autograd.Function`, in a form that it can repeat on other values."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from gradmend.diagnose.causes.bad_custom_gradient import Arrays, Rule
from gradmend.diagnose.session import Session
from gradmend.frameworks._definitions import def_line
from gradmend.frameworks.torch.recording import values
from gradmend.frameworks.torch.recording.listener import Listener

_MOST_ELEMENTS = 1 << 22
_MOST_CALLS = 4  # of one rule, kept while they wait for a backward pass
_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)


class Rules:
    def __init__(self, session: Session, listener: Listener) -> None:
        self._session, self._listener = session, listener
        self._definitions: dict[type, Any] = {}
        self._calls: dict[type, int] = {}
        self.ready: list[Rule] = []

    def watch(self, cls: Any, args: Sequence[Any]) -> Callable[[Any], None] | None:
        """Call before the function is applied, and call the result with its outputs."""
        if cls not in self._definitions:
            self._definitions[cls] = (*def_line(cls.backward), *def_line(cls.forward))
        if len(self._definitions[cls]) < 2 or not self._session.wants_rule(self._definitions[cls]):
            return None
        is_shared = (
            torch.distributed.is_available() and torch.distributed.is_initialized()
        )  # it may talk to other ranks
        is_trained = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in values.tensors_in(args))
        if is_shared or not is_trained or not all(map(_is_plain, args)) or self._calls.get(cls, 0) >= _MOST_CALLS:
            return None
        self._calls[cls] = self._calls.get(cls, 0) + 1
        return partial(self._hook, _Call(cls, args, self._listener))

    def _hook(self, call: "_Call", result: Any) -> None:
        outputs = result if isinstance(result, tuple) else (result,)
        node = next((each.grad_fn for each in outputs if getattr(each, "grad_fn", None) is not None), None)
        if node is not None and all(array is not None for array in call.inputs):
            call.outputs = [index for index, each in enumerate(outputs) if getattr(each, "grad_fn", None) is node]
            node.register_prehook(partial(self._on_backward, [call]))

    def _on_backward(self, waiting: list["_Call"], upstream: Sequence[Any]) -> None:
        with self._session.guard, torch._C.DisableTorchFunction():
            call = waiting.pop() if waiting else None
            if call is None:
                return
            call.outputs = [index for index in call.outputs if upstream[index] is not None]
            given = [values.array(upstream[index], _MOST_ELEMENTS) for index in call.outputs]
            if given and all(array is not None for array in given):
                definitions = self._definitions[call.cls]
                self.ready.append(Rule(call.cls.__name__, definitions, call.inputs, given, call.forward, call.backward))  # type: ignore[arg-type]

    def check(self) -> None:
        """Call once a backward pass has ended."""
        while self.ready:
            self._session.check_rule(self.ready.pop())


def _is_plain(value: Any) -> bool:
    """A module or any other object could keep a mark of a second call."""
    if isinstance(value, (tuple, list)):
        return all(isinstance(item, _PLAIN) for item in value)
    return isinstance(value, _PLAIN) or type(value) in (torch.Tensor, torch.nn.Parameter)


class _Call:
    def __init__(self, cls: Any, args: Sequence[Any], listener: Listener) -> None:
        self.cls, self._listener = cls, listener
        is_float = [isinstance(arg, torch.Tensor) and values.is_float(arg) for arg in args]
        self._floats = {index: (arg.device, arg.requires_grad) for index, arg in enumerate(args) if is_float[index]}
        self._others = [None if index in self._floats else _copy(arg) for index, arg in enumerate(args)]
        self.inputs = [values.array(args[index], _MOST_ELEMENTS) for index in self._floats]
        self.outputs: list[int] = []

    @contextmanager
    def _aside(self) -> Iterator[None]:
        devices = [device for device, _ in self._floats.values() if device.type == "cuda"]
        with self._listener.absent(), torch._C._EnableTorchFunction(), torch.random.fork_rng(devices):
            yield

    def _apply(self, inputs: Arrays) -> tuple[Any, ...]:
        args = list(map(_copy, self._others))
        with torch.enable_grad():
            for (index, (device, is_trained)), array in zip(self._floats.items(), inputs, strict=True):
                args[index] = torch.tensor(array, device=device, requires_grad=is_trained).clone()
            result = self.cls.apply(*args)
        return result if isinstance(result, tuple) else (result,)

    def forward(self, inputs: Arrays) -> Arrays:
        with self._aside():
            results = self._apply(inputs)
            return [results[index].detach().cpu().numpy() for index in self.outputs]

    def backward(self, inputs: Arrays, upstream: Arrays) -> list[Any]:
        with self._aside(), torch.no_grad():
            results = self._apply(inputs)
            seeds = [torch.zeros_like(each) if isinstance(each, torch.Tensor) else None for each in results]
            for index, array in zip(self.outputs, upstream, strict=True):
                seeds[index] = torch.tensor(array).to(results[index])
            found = results[self.outputs[0]].grad_fn.apply(*seeds)
            found = found if isinstance(found, tuple) else (found,)
            pairs = ((found[index] if is_trained else None, index) for index, (_, is_trained) in self._floats.items())
            shapes = dict(zip(self._floats, (array.shape for array in inputs), strict=True))
            return [None if g is None else g.sum_to_size(shapes[index]).detach().cpu().numpy() for g, index in pairs]


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value
