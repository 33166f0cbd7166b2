"""Notes how large the gradient is on each edge of a recorded backward pass."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from gradmend.diagnose.flow import Cut, Flow, Node
from gradmend.diagnose.session import Guard
from gradmend.frameworks._definitions import def_line
from gradmend.frameworks.torch.recording import values
from gradmend.frameworks.torch.recording.tape import Timeline

RULE_ADVICE = "return one gradient per argument of forward(), in its shape; gradmend.custom_gradient checks this"


class Slopes:
    def __init__(self, tape: Timeline, guard: Guard) -> None:
        self._tape, self._guard = tape, guard
        self._peaks: dict[Node | tuple[Node, Node], torch.Tensor] = {}
        self.watched = 0
        """How many of autograd's functions have been hooked, which is what recording costs."""
        self.running: Node | None = None
        self.function: Any = None
        """The op whose derivative was last begun, and autograd's function for it until the pass has ended well."""

    @contextmanager
    def watching(self, roots: Sequence[torch.Tensor]) -> Iterator[None]:
        handles: list[Any] = []
        with self._guard, torch._C.DisableTorchFunction():
            self._hook(roots, handles)
        try:
            yield
            self.function = None
        finally:
            for handle in handles:
                handle.remove()

    def _hook(self, roots: Sequence[torch.Tensor], handles: list[Any]) -> None:
        """One op of the user's can be several functions of autograd's, which all belong to its nodes."""
        pending: list[tuple[Any, list[Node]]] = [
            (function, []) for root in roots if (function := values.grad_fn(root)) is not None
        ]
        seen = {function for function, _ in pending}
        while pending:
            function, owners = pending.pop()
            results = self._tape.made_by(function)
            if hasattr(function, "variable"):
                self._tape.peaks[results[0]] = values.peak(function.variable)
                self._peaks.pop(results[0], None)
                continue
            self.watched += 1
            owners = list(results.values()) or owners
            inputs = [
                earlier and self._tape.made_by(earlier).get(number) for earlier, number in function.next_functions
            ]
            ends = [hasattr(earlier, "variable") for earlier, _ in function.next_functions]
            rule = getattr(function, "_forward_cls", None)
            handles.append(function.register_prehook(partial(self._begin, owners, function)))
            handles.append(function.register_hook(partial(self._note, results, owners, inputs, ends, rule)))
            for earlier, _ in function.next_functions:
                if earlier is not None and earlier not in seen:
                    seen.add(earlier)
                    pending.append((earlier, owners))

    def _begin(self, owners: list[Node], function: Any, _received: Any) -> None:
        self.running, self.function = owners[0] if owners else None, function

    def _note(
        self,
        results: dict[int, Node],
        owners: list[Node],
        inputs: list[Node | None],
        ends: list[bool],
        rule: Any,
        given: Sequence[torch.Tensor | None],
        received: Sequence[torch.Tensor | None],
    ) -> None:
        with self._guard, torch._C.DisableTorchFunction():
            for number, node in results.items():
                if number < len(received):
                    self._keep([node], received[number])
            for origin, is_leaf, gradient in zip(inputs, ends, given, strict=False):
                if origin is None:
                    continue
                self._keep([*((owner, origin) for owner in owners), *([origin] if is_leaf else [])], gradient)
                if gradient is None and rule is not None and not rule.__module__.startswith(("torch.", "gradmend.")):
                    _blame_rule(rule, owners, origin)

    def _keep(self, keys: list[Any], gradient: torch.Tensor | None) -> None:
        if gradient is None or (peak := values.peak(gradient)) is None:
            return
        for key in keys:
            earlier = self._peaks.get(key)
            self._peaks[key] = peak if earlier is None else torch.maximum(earlier, peak.to(earlier.device))

    def fill(self, flow: Flow) -> None:
        """Make `flow` a measured one."""
        for node in flow.nodes:
            if (peak := self._tape.peaks.get(node)) is not None:
                node.finite, node.zero = bool(peak.isfinite()), not bool(peak)
            node.gradient = _number(self._peaks.get(node))
            for edge in node.inputs:
                edge.gradient = _number(self._peaks.get((node, edge.origin)))
        flow.loss = max((_number(self._tape.peaks.get(loss)) or 0.0 for loss in flow.losses), default=None)


def _number(peak: torch.Tensor | None) -> float | None:
    return None if peak is None else float(peak)


def _blame_rule(rule: Any, owners: list[Node], origin: Node) -> None:
    for owner in owners:
        for edge in owner.inputs:
            if edge.origin is origin and edge.cut is None:
                stack, what = def_line(rule.backward) or owner.place.blame, f"{rule.__name__}.backward returns None"
                edge.cut = Cut("bad-custom-gradient", rule.__name__, stack, what, help=RULE_ADVICE, may_be_meant=True)
