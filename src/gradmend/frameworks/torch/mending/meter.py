"""Measures PyTorch's gradient requests: `backward` and `autograd.grad`, with `torch.compile` switched off."""

import os
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakTensorKeyDictionary

from gradmend.fix.trials import meter
from gradmend.frameworks.torch.functions import unbound_apply

_REQUESTS = {torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_EXITS = {"numpy", "item", "tolist", "__array__", "__float__"}
_COPIES = {"cpu", "clone", "contiguous", "double", "float", "to"}
_NARROW = (torch.float32, torch.float16, torch.bfloat16)
_NARROWING = {torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16}
_MOST_WIDENED_ELEMENTS = 1 << 27


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    """This runs at every op, for which PyTorch's own `tree_leaves` is too slow."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


def _array(tensor: torch.Tensor | None) -> np.ndarray | None:
    if tensor is None:
        return None
    dense = tensor.detach().to_dense().cpu()
    return np.array((dense.float() if dense.dtype == torch.bfloat16 else dense).numpy())


class _Mode(TorchFunctionMode):
    def __init__(self, on_call: Callable[..., Any]) -> None:
        super().__init__()
        self._on_call = on_call

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._on_call(function, args, kwargs or {})


class _Doubling:
    """Turns each float tensor that the script goes on to use into float64."""

    def __init__(self) -> None:
        self._widened = 0

    def widen(self, values: Any) -> None:
        for tensor in _tensors(values):
            if tensor.dtype in _NARROW and tensor.grad_fn is None:
                self._widened += tensor.numel()
                if self._widened > _MOST_WIDENED_ELEMENTS:
                    raise meter.Enough
                tensor.data = tensor.data.double()

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.widen([args, kwargs])
        if any(tensor.dtype == torch.float64 for tensor in _tensors([args, kwargs])):
            function = torch.Tensor.double if function in _NARROWING else function
            args, kwargs = map(_wide, args), {name: _wide(value) for name, value in kwargs.items()}
        return function(*args, **kwargs)


def _wide(argument: object) -> object:
    return torch.float64 if isinstance(argument, torch.dtype) and argument in _NARROW else argument


class Meter(meter.Meter):
    """A request's `moment` gives, for each leaf, how often it had been read when it entered the forward pass.

    That may lie before an earlier request: one forward pass of a GAN's generator serves two.
    Any other source is nudged as it is made.
    """

    can_double = True

    @staticmethod
    def has_started() -> bool:
        return bool(torch.cuda.is_initialized())

    @staticmethod
    def seed() -> None:
        torch.manual_seed(0)

    @staticmethod
    def tensor(array: np.ndarray, like: Any) -> Any:
        return torch.as_tensor(array).to(like)

    @staticmethod
    def array(tensor: Any) -> np.ndarray | None:
        return None if tensor.is_meta else _array(tensor)

    def install(self) -> None:
        self._keys = WeakTensorKeyDictionary()
        self._leaves: list[weakref.ref[torch.Tensor]] = []
        self._optimizers: list[weakref.ref[torch.optim.Optimizer]] = []
        self._made = 0
        self._reads: Counter[Hashable] = Counter()
        self._first_reads: dict[Hashable, int] = {}
        self._versions_read: dict[Hashable, int] = {}
        self._unheld = WeakTensorKeyDictionary()
        self._unnudged = WeakTensorKeyDictionary()
        self._doubling: _Doubling | None = None
        os.environ["TORCHDYNAMO_DISABLE"] = "1"
        apply = unbound_apply()
        self.hooks.replace(torch.autograd.Function, "apply", classmethod(partial(self._on_apply, apply)))
        self.hooks.wrap("torch.optim:Optimizer.__init__", self._on_optimizer, "optimizers")
        self.hooks.wrap("torch.autograd:_engine_run_backward", self._on_engine, "checkpoints")
        _Mode(self._on_call).__enter__()

    def _on_optimizer(self, original: Any, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self._optimizers.append(weakref.ref(optimizer))

    def _on_apply(self, apply: Any, owner: type, *args: Any, **kwargs: Any) -> Any:
        """A custom function counts as one call. A mode sees only the calls inside it, which record nothing."""
        if self.busy:
            return apply(owner, *args, **kwargs)
        with self.paused():
            return self._forward(partial(apply, owner), args, kwargs)

    def _on_call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if getattr(function, "__name__", "") in ("__get__", "__set__"):
            return function(*args, **kwargs)
        if self.busy:
            return self._run(function, args, kwargs)
        with self.paused():
            return (self._request if function in _REQUESTS else self._forward)(function, args, kwargs)

    def _on_engine(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """A checkpoint repeats its forward pass in here, and has to do so in the same precision."""
        with _Mode(self._on_call) if self._doubling else nullcontext():
            return original(*args, **kwargs)

    def _run(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return self._doubling.call(function, args, kwargs) if self._doubling else function(*args, **kwargs)

    def _forward(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        if name in _EXITS | _COPIES and args and isinstance(args[0], torch.Tensor) and args[0] in self._unheld:
            return self._on_the_way_out(function, args, kwargs)
        tracked = [tensor for tensor in _tensors([args, kwargs]) if tensor.requires_grad]
        leaves = {self._leaf_key(tensor): tensor for tensor in tracked if tensor.is_leaf}
        if not tracked or self.extent.is_training:
            return self._run(function, args, kwargs)
        if name == "detach":
            return self._stopped(args[0])
        is_write = (name.endswith("_") and not name.endswith("__")) or name.startswith(("__i", "__setitem"))
        if is_write and tracked[0].is_leaf and (not args or args[0] is tracked[0]):  # as when it is initialised
            return self._run(function, args, kwargs)
        if not torch.is_grad_enabled():
            if not is_write:
                args, kwargs = tree_map_only(torch.Tensor, self._constant, (args, kwargs))
            return self._run(function, args, kwargs)
        self._reads.update(leaves.keys())
        self._nudge_leaves(leaves)
        result = self._run(function, args, kwargs)
        for tensor in (tensor for tensor in _tensors(result) if tensor.grad_fn is not None):
            for key, leaf in leaves.items():
                if self._versions_read.get(key) != leaf._version:
                    self._first_reads[key], self._versions_read[key] = self._reads[key], leaf._version
            if tensor not in self._keys:
                self._made += 1
                self._keys[tensor] = ("made", self._made)
                self._shift(self._keys[tensor], tensor)
        return result

    def _nudge_leaves(self, leaves: dict[Hashable, torch.Tensor]) -> None:
        for key, leaf in leaves.items():
            if self.nudge and (self.nudge.moment is None or self.nudge.moment.get(key) == self._reads[key]):
                self._doubling = self._doubling or (_Doubling() if self.nudge.is_double else None)
                self._shift(key, leaf)

    def _on_the_way_out(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A `detach()` that only serves to leave the framework is no deliberate stop, so it is not held."""
        moved = self._run(function, (self._unheld[args[0]], *args[1:]), kwargs)
        if not isinstance(moved, torch.Tensor):
            return moved
        held = self._run(function, args, kwargs)
        self._unheld[held] = moved
        return held

    def _constant(self, tensor: torch.Tensor) -> torch.Tensor:
        """What an op under `no_grad` reads: the tensor as it would be without the nudge."""
        is_moved = tensor.grad_fn is not None or tensor in self._unnudged
        return self._stopped(tensor) if is_moved else tensor

    def _stopped(self, tensor: torch.Tensor) -> torch.Tensor:
        stopped = tensor.detach()
        before = self._unnudged.get(tensor) if tensor.is_leaf else self.hold(np.asarray(_array(stopped)))
        if before is None:
            return stopped
        held = torch.as_tensor(before).to(stopped, copy=True)
        self._unheld[held] = stopped
        return held

    def _leaf_key(self, tensor: torch.Tensor) -> Hashable:
        if tensor not in self._keys:
            self._keys[tensor] = ("leaf", len(self._leaves))
            self._leaves.append(weakref.ref(tensor))
        key: Hashable = self._keys[tensor]
        return key

    def _shift(self, key: Hashable, tensor: torch.Tensor) -> None:
        if (step := self.step_for(key)) is not None:
            if self._doubling:
                self._doubling.widen(tensor)
            if tensor.is_leaf and self.nudge and self.nudge.moment is not None:
                self._unnudged[tensor] = tensor.detach().clone()
            tensor.data.add_(torch.as_tensor(step).to(tensor))

    def _request(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        weights = next((kwargs[name] for name in ("gradient", "grad_tensors", "grad_outputs") if name in kwargs), None)
        terms: list[Any] = [_array(target) for target in _tensors(args[0])]
        for place, weight in enumerate(_tensors(weights)):
            terms[place] = terms[place] * _array(weight)
        with self.recording_failure(terms):
            if function is torch.autograd.grad:
                result = function(*args, **kwargs)
                sources, gradients = list(_tensors(args[1])), list(map(_array, result))
            else:
                sources = [leaf for held in self._leaves if (leaf := held()) is not None and leaf.requires_grad]
                result, gradients = _backward(lambda: function(*args, **kwargs), sources)
        keys = [self._keys.get(source, place) for place, source in enumerate(sources)]
        found = dict(zip(keys, zip(map(_array, sources), gradients, strict=True), strict=True))
        if not (kwargs.get("create_graph") or kwargs.get("retain_graph")):  # or the forward pass goes on
            self._versions_read.clear()
        self.record(terms, found, dict(self._first_reads), self._held_by_optimizers())
        return result

    def _held_by_optimizers(self) -> list[set[Hashable]]:
        optimizers = filter(None, (held() for held in self._optimizers))
        groups = ([group["params"] for group in optimizer.param_groups] for optimizer in optimizers)
        return [{self._keys[leaf] for leaf in _tensors(group) if leaf in self._keys} for group in groups]


def _backward(run: Any, leaves: list[torch.Tensor]) -> tuple[Any, list[np.ndarray | None]]:
    """This request's own gradients, apart from what earlier ones have left in `.grad`."""
    gradients: list[np.ndarray | None] = [None] * len(leaves)
    hooks = [
        leaf.register_hook(lambda gradient, place=place: gradients.__setitem__(place, _array(gradient)))
        for place, leaf in enumerate(leaves)
    ]
    try:
        return run(), gradients
    finally:
        for hook in hooks:
            hook.remove()
