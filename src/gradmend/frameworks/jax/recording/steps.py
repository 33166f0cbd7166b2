"""One captured gradient computation, which becomes a request each time that it runs."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import core

from gradmend.diagnose.flow import Flow, Stack
from gradmend.diagnose.recorder import Request, Source, weight_of
from gradmend.diagnose.rules import Rule, random_state_kept
from gradmend.diagnose.search import Routes
from gradmend.diagnose.session import Session
from gradmend.frameworks._pace import Pace
from gradmend.frameworks.jax.recording import flows, primitives
from gradmend.frameworks.jax.recording.program import Program
from gradmend.frameworks.jax.recording.tap import Axes

_QUICKLY_MEASURED = 60  # ops
_RULE_CHECKS = 2


@jax.jit
def norms_of(gradients: list[Any]) -> Any:
    """Scaled by the peak, so that no square overflows or underflows."""

    def norm(gradient: Any) -> Any:
        sizes = jnp.abs(gradient).astype(jnp.result_type(float))
        peak = jnp.where(jnp.isnan(sizes).any(), jnp.nan, sizes.max())
        return jnp.where((peak > 0) & jnp.isfinite(peak), peak * jnp.sqrt(jnp.square(sizes / peak).sum()), peak)

    with jax.numpy_dtype_promotion("standard"):
        return jnp.stack([norm(gradient) for gradient in gradients])


class Step:
    """A tap's operands are the gradients, the loss, the arguments, and the constants that were tracers."""

    def __init__(self, session: Session, pace: Pace, stack: Stack, program: Program, sources: list[Source]) -> None:
        self._session, self.pace, self.stack = session, pace, stack
        self._program, self._sources = program, sources
        self.indices = [i for i, slot in enumerate(program.arguments) if primitives.is_float(slot) and slot.aval.size]
        self.shapes = [program.arguments[index].aval.shape for index in self.indices]
        self._traced = [slot for slot, value in program.constants.items() if isinstance(value, core.Tracer)]
        self._is_one_point = all(s.key is None for s in sources) and not any(a.aval.shape for a in program.arguments)
        self.has_run = False

    def __repr__(self) -> str:
        return "step"

    def belongs_to(self, session: Session) -> bool:
        return self._session is session

    def take_tracers(self) -> list[Any]:
        return [self._program.constants.pop(slot) for slot in self._traced]

    @cached_property
    def _structure(self) -> flows.Structure:
        structure = flows.Structure()
        structure.build(self._program, [source.name for source in self._sources], {})
        return structure

    @cached_property
    def _exempt(self) -> set[int]:
        """The arguments that are not meant to learn: those frozen by name, and state that is only passed on."""
        flow = self._structure.flow
        stops: dict[Any, list[bool]] = {}
        for node in flow.nodes:
            for edge in node.inputs:
                stops.setdefault(edge.origin, []).append(edge.cut is not None and edge.cut.cause == "stop-gradient")
        to_loss, to_aux = Routes(flow.losses).distance, Routes(self._structure.results[1:]).distance
        return {
            index
            for index, node in enumerate(flow.sources)
            if all(stops.get(node, [False])) or (node not in to_loss and node in to_aux and self._is_state(index))
        }

    def _is_state(self, index: int) -> bool:
        """Whether an auxiliary result of its own shape is a weighted sum that includes it."""
        flow, shape = self._structure.flow, self._program.arguments[index].aval.shape
        results = zip(self._structure.results[1:], self._program.results[1:], strict=True)
        return flow.sources[index] in Routes(node for node, slot in results if slot.aval.shape == shape).distance

    def arrive(self, values: Sequence[Any], axes: Axes, norms: Any = None, turns: int | None = None) -> None:
        """The step has run, or is about to, with these operands. If it is the first turn of a loop, `turns` follow."""
        with self._session.guard:
            if self._session.active:
                count = len(self.indices)
                sizes = np.asarray(norms_of(list(values[:count])) if norms is None else norms).tolist()
                self._check(sizes, values, axes, turns)

    def _check(self, sizes: list[float], values: Sequence[Any], axes: Axes, turns: int | None) -> None:
        self.has_run = True
        norms = dict(zip(self.indices, sizes, strict=True))
        if not all(sizes) and any(sizes):
            norms = {index: norm for index, norm in norms.items() if norm or index not in self._exempt}
        if not self.pace.checks and self._is_one_point:  # the slope of a function at one point may well be zero
            distance, sources = Routes(self._structure.flow.losses).distance, self._structure.flow.sources
            norms = {i: norm for i, norm in norms.items() if norm or distance.get(sources[i])}  # type: ignore[arg-type]
        measured = cache(lambda: self._measured(values, axes))

        def flow() -> Flow | None:
            # Only a run shows whether a hand-written rule gives None.
            has_rules = not all(norms.values()) and self._structure.custom_rules
            return _narrowed((has_rules and measured()) or self._structure.flow, norms)

        def measure() -> Flow | None:
            # Zeros at the first step are usually behind a head that starts at zero, and measuring is slow.
            can_wait = not self.pace.checks > 1 and any(sizes) and all(map(math.isfinite, sizes))
            return None if can_wait and len(self._program.ops) > _QUICKLY_MEASURED else _narrowed(measured(), norms)

        request = self._request(norms, flow, measure, turns if turns and all(sizes) else 1)
        if not axes and turns is None:
            loss, *arguments = values[len(self.indices) :]
            request.loss = float(np.asarray(loss).real)
            request.weights = lambda: [weight_of(np.asarray(arguments[index])) for index in norms]
        if self.pace.checks < _RULE_CHECKS and any(map(self._session.wants_rule, self._structure.own_rules)):
            self._measured(values, axes, self._session.check_rule)
        self.pace.check(request)

    def _request(self, norms: dict[int, Any], flow: Any, measure: Any, steps: int) -> Request:
        sources = [self._sources[index] for index in norms]
        return Request(self.stack, sources, list(norms.values()), flow, measure, steps=steps, direct=False)

    def check_structure(self, steps: int) -> None:
        """For a step whose values cannot be seen."""
        self.has_run = True
        self.pace.check(
            self._request(self._expected, lambda: _narrowed(self._structure.flow, self._expected), lambda: None, steps)
        )

    @cached_property
    def _expected(self) -> dict[int, float | None]:
        flow = self._structure.flow
        distance = Routes(flow.losses).distance
        # A mutable array carries values along edges that the flow lacks.
        is_whole = not any(node.op in ("swap", "addupdate") for node in flow.nodes)
        norms = {i: None if is_whole and distance.get(flow.sources[i]) != 0 else 1.0 for i in self.indices}  # type: ignore[arg-type]
        return {i: norm for i, norm in norms.items() if norm or i not in self._exempt or not any(norms.values())}

    def _measured(
        self, values: Sequence[Any], axes: Axes, on_rule: Callable[[Rule], None] | None = None
    ) -> Flow | None:
        count, width = len(self.indices), len(self._program.arguments)
        # An op may refuse a second run, as a rule that closes over a finished trace does. The rest is still checked.
        with suppress(Exception), core.eval_context(), random_state_kept():
            values = _one_example(values, axes, count)[count + 1 :]
            constants = {**self._program.constants, **dict(zip(self._traced, values[width:], strict=True))}
            names = [source.name for source in self._sources]
            return flows.Measurement(values[:width], on_rule).build(self._program, names, constants)
        return None


def _narrowed(flow: Flow | None, kept: dict[int, Any]) -> Flow | None:
    if flow is None:
        return None
    return Flow(flow.nodes, list(flow.exits), flow.losses, [flow.sources[index] for index in kept], loss=flow.loss)


def _one_example(values: Sequence[Any], axes: Axes, count: int) -> Sequence[Any]:
    """Under `vmap`: the operands of the first example whose gradient is not finite, or else of the first."""
    for dims in reversed(axes):
        batches = [
            np.moveaxis(np.asarray(v), d, 0) for v, d in zip(values[:count], dims, strict=False) if d is not None
        ]
        spoiled = sum(~np.isfinite(batch.reshape(len(batch), -1)).all(axis=1) for batch in batches)
        row = int(np.argmax(spoiled))
        values = [v if d is None else jax.lax.index_in_dim(v, row, d, False) for v, d in zip(values, dims, strict=True)]
    return values
