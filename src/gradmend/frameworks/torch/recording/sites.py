"""One optimizer, or one line that asks for gradients, and the stretch of tape that makes up its step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch

from gradmend.diagnose import host
from gradmend.diagnose.flow import Cut, Flow, Node, Stack, ancestors
from gradmend.diagnose.recorder import Optimizer, Request, Source
from gradmend.diagnose.search import Routes
from gradmend.frameworks._pace import Pace
from gradmend.frameworks.torch.recording.listener import Listener
from gradmend.frameworks.torch.recording.slopes import Slopes
from gradmend.frameworks.torch.recording.tape import Timeline


@dataclass(frozen=True)
class Mark:
    """A moment on a tape."""

    tape: Timeline | None = None
    time: int = 0
    losses: int = 0

    @staticmethod
    def now(listener: Listener) -> "Mark":
        tape = listener.tape
        return Mark(tape, len(tape), len(tape.losses)) if listener.is_on else Mark()


@dataclass(frozen=True)
class Step:
    """What was recorded of one step."""

    tape: Timeline
    slopes: Slopes
    losses: list[Node]
    since: int

    @property
    def has_compiled_code(self) -> bool:
        return self.tape.last_compiled >= self.since

    def leaves(self, uncut: bool = False) -> list[torch.Tensor]:
        """The leaves behind the loss; with `uncut`, only those that a gradient can reach."""
        behind = {n for n, cost in Routes(self.losses).distance.items() if not cost} if uncut else self.behind()
        return [leaf for node, held in self.tape.leaves.items() if node in behind and (leaf := held()) is not None]

    def behind(self) -> set[Node]:
        host.link_exits(self.tape.flow(self.losses, self.since))
        return ancestors(self.losses)

    def flow(self, sources: Sequence[Node | None], barred: dict[int, Cut], trained: set[int]) -> Flow:
        flow = self.tape.flow(self.losses, self.since)
        present = set(flow.nodes)
        flow.sources, flow.barred = [node if node in present else None for node in sources], barred
        flow.untrained = {node for node, held in self.tape.leaves.items() if id(held()) not in trained}
        return flow


@dataclass(eq=False)
class Site:
    pace: Pace
    mark: Mark
    """Where its next step begins, if that is being recorded."""
    excused: set[int] = field(default_factory=set)
    """The parameters, by id, that go without a gradient on purpose."""
    fed: set[int] = field(default_factory=set)
    """The sources, by id or by position, that have had a gradient."""
    seen_requests: int = 0
    optimizer: Optimizer | None = None
    is_explained: bool = False
    """Whether a finding says why none of its parameters has a gradient."""
    cuts: set[Cut | None] = field(default_factory=set)
    """Those of the steps that it has had recorded."""
    idle: int = 0
    """Its steps that had no gradient to apply."""


def request(
    step: Step | None,
    stack: Stack,
    tensors: Sequence[torch.Tensor],
    sources: Sequence[Source],
    norms: Sequence[float | None],
    barred: dict[int, Cut] | None = None,
    trained: Callable[[], set[int]] = set,
    **details: Any,
) -> Request:
    """`trained` gives the ids of the parameters that some optimizer holds."""
    if step is None:
        return Request(stack, sources, norms, lambda: None, **details)
    nodes = [step.tape.source(tensor) for tensor in tensors]
    for node, source in zip(nodes, sources, strict=True):
        if node is not None:
            node.name = source.name
            node.place = node.place if node.place.stack else source.made
    flow: Callable[[], Flow] = cache(lambda: step.flow(nodes, barred or {}, trained()))

    def measure() -> Flow:
        # The sizes are those of the backward pass, so a `grad` that the user has masked since is not called flat.
        step.slopes.fill(flow())
        return flow()

    return Request(stack, sources, norms, flow, measure, **details)
