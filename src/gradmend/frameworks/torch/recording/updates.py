"""Follows what becomes of `.grad`: whether it is cleared between updates, and whether an optimizer ever applies it."""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from gradmend.diagnose import stacks, usage
from gradmend.diagnose.causes import not_updated
from gradmend.diagnose.flow import Stack
from gradmend.diagnose.labels import Labels
from gradmend.diagnose.recorder import Optimizer, Standing
from gradmend.diagnose.session import Session
from gradmend.frameworks.torch.recording import libraries, strays, values
from gradmend.frameworks.torch.recording.names import Names

_LEAST_PASSES = 3
_MOST_PASSES = 200  # more than anyone accumulates, so enough even if the script is cut short
_MOST_UNSTEPPED = 16
_SKIPPED = "the gradients are not finite, and a GradScaler skips such steps: run in float32 to find the op"


@dataclass
class _Gradient:
    tensor: "weakref.ref[torch.Tensor]"
    gradient: "weakref.ref[torch.Tensor]"
    digest: int | None
    optimizer: Optimizer | None
    weight: int | None = None
    """Without an optimizer, a change in this is the only sign of an update."""
    updates: int = 0
    """Those by hand that it has been through without being cleared."""
    has_grown: bool = False

    def is_intact(self) -> bool:
        tensor, gradient = self.tensor(), self.gradient()
        return tensor is not None and gradient is not None and tensor.grad is gradient


class Piles:
    """Gradients that have been applied and are still there."""

    def __init__(self) -> None:
        self.held: dict[int, _Gradient] = {}

    def note(self, tensors: Sequence[torch.Tensor], optimizer: Optimizer | None) -> None:
        """An optimizer has just applied their gradients, or else the user may be about to."""
        for tensor in tensors:
            if tensor.grad is not None and (digest := values.fingerprint(tensor.grad)):
                held = _Gradient(weakref.ref(tensor), weakref.ref(tensor.grad), digest, optimizer)
                if optimizer is None:
                    held.weight, held.updates = values.fingerprint(tensor), self.held.get(id(tensor), held).updates
                self.held[id(tensor)] = held

    def forget(self, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in tensors:
            self.held.pop(id(tensor), None)

    def before_backward(self) -> None:
        for key, held in list(self.held.items()):
            tensor, gradient = held.tensor(), held.gradient()
            if (
                tensor is None
                or gradient is None
                or not held.is_intact()
                or values.fingerprint(gradient) != held.digest
            ):
                del self.held[key]
            elif held.weight is not None and (weight := values.fingerprint(tensor)) != held.weight:
                held.weight, held.updates = weight, held.updates + 1

    def after_backward(self) -> None:
        for held in self.held.values():
            if (gradient := held.gradient()) is not None and (digest := values.fingerprint(gradient)) != held.digest:
                held.digest, held.has_grown = digest, True

    def is_carried(self, tensor: torch.Tensor, optimizer: Optimizer | None) -> bool:
        """By hand it takes two updates to tell, since another loss may pass through before the gradient is cleared."""
        held = self.held.get(id(tensor))
        if held is None or held.optimizer is not optimizer:
            return False
        return held.has_grown and held.is_intact() and (optimizer is not None or held.updates >= 2)


@dataclass
class _Idle:
    parameters: list[torch.Tensor]
    made: Stack
    passes: int = 0
    fresh_starts: int = 0
    """The passes before which the gradients of the one before had been thrown away."""
    has_overflowed: bool = False
    has_waited: bool = False
    """Whether another optimizer has stepped in the meantime."""
    inputs: list[torch.Tensor] = field(default_factory=list)
    """The other leaves of its first pass, whose gradient may be what the script is after."""
    lines: set[Stack] = field(default_factory=set)
    fingerprints: list[int | None] = field(default_factory=list)
    names: list[str] = field(default_factory=list)


class Unstepped:
    """The optimizers that have not stepped yet."""

    def __init__(self, session: Session, names: Names, read: Labels) -> None:
        self._session, self._names, self._read = session, names, read
        self.waiting: dict[int, _Idle] = {}

    def add(self, optimizer: Any, made: Stack) -> None:
        if len(self.waiting) < _MOST_UNSTEPPED:
            self.waiting[id(optimizer)] = _Idle(strays.parameters(optimizer), made)

    def stepped(self, optimizer: Any) -> None:
        """An optimizer that was replaced, or that wraps another, has its parameters in common with this one."""
        if (idle := self.waiting.pop(id(optimizer), None)) is None:
            for other in self.waiting.values():
                other.has_waited = True
            return
        held = set(map(id, strays.parameters(optimizer)))
        is_wasted = idle.fresh_starts >= _LEAST_PASSES and len(idle.lines) == 1 and not idle.has_overflowed
        if is_wasted and not idle.has_waited and self._is_unexplained(idle):
            self._session.blame(not_updated.stepped_late(stacks.here().stack, min(idle.lines), idle.passes), idle.names)
        self.waiting = {key: idle for key, idle in self.waiting.items() if held.isdisjoint(map(id, idle.parameters))}

    def before_backward(self) -> None:
        for idle in self.waiting.values():
            if 0 < idle.passes < _MOST_PASSES:
                idle.fresh_starts += all(parameter.grad is None for parameter in idle.parameters)

    def after_backward(self, reached: Callable[[], list[torch.Tensor]]) -> None:
        for idle in self.waiting.values():
            if idle.passes >= _MOST_PASSES or all(parameter.grad is None for parameter in idle.parameters):
                continue
            idle.passes += 1
            stack = stacks.here().stack
            if stack not in idle.lines and not set(map(id, idle.parameters)).isdisjoint(map(id, reached())):
                idle.lines.add(stack)
                idle.inputs += [leaf for leaf in reached() if not isinstance(leaf, torch.nn.Parameter)]
            if idle.fresh_starts and idle.passes <= _LEAST_PASSES:
                norms = values.norms([parameter.grad for parameter in idle.parameters])
                idle.has_overflowed |= not all(math.isfinite(norm or 0.0) for norm in norms)
            if idle.passes == _LEAST_PASSES - 1:
                idle.fingerprints = list(map(values.fingerprint, idle.parameters))
                idle.names = [source.name for source in self._names.sources(idle.parameters)]

    def settle(self) -> None:
        for idle in self.waiting.values():
            if idle.passes < (_MOST_PASSES if self._session.is_cut_short else _LEAST_PASSES) or not idle.lines:
                continue
            if self._is_unexplained(idle):
                stack = next(iter(idle.lines)) if len(idle.lines) == 1 else idle.made
                cut = not_updated.never_stepped(stack, idle.made)
                advice = _SKIPPED if idle.has_overflowed else libraries.stepping_advice(stack) or cut.help
                self._session.blame(replace(cut, help=advice), idle.names)

    def _is_unexplained(self, idle: _Idle) -> bool:
        """Whether the weights have not moved, and the gradients are not taken for their own sake."""
        standings = {self._names.standing(weakref.ref(parameter)) for parameter in idle.parameters}
        is_studied = any(usage.of_gradient(line).fate is usage.Fate.KEPT for line in idle.lines)
        is_studied |= any(self._read.get(leaf) for leaf in idle.inputs if not any(leaf is p for p in idle.parameters))
        is_still = idle.fingerprints == list(map(values.fingerprint, idle.parameters))
        return is_still and not is_studied and standings != {Standing.EVALUATING}
