"""Builds the flow of a program, from its structure alone or by running it op by op."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import ad_util, core
from jax._src import linear_util as lu

from gradmend.diagnose.flow import Cut, Edge, Exit, Flow, Node, Place, Role, Stack
from gradmend.diagnose.rules import Rule
from gradmend.frameworks.jax.recording import primitives, rules
from gradmend.frameworks.jax.recording.program import PRINTS, Op, Program, from_jaxpr, reaches_outside, without_prints
from gradmend.frameworks.jax.recording.releases import scan_layout

_CALLS = ("jit", "pjit", "closed_call", "core_call", "remat", "remat2", "checkpoint")
_MOST_UNROLLED = 2000  # ops; a longer scan is measured as one op


class Structure:
    """Each loop body and each branch appears once."""

    def __init__(self) -> None:
        self.flow = Flow()
        self.results: list[Node] = []
        self.custom_rules: list[Op] = []
        self.own_rules: set[Stack] = set()
        """Where the user's own rules are defined, for forward mode too."""

    def build(self, program: Program, names: Sequence[str], constants: dict[Any, Any]) -> Flow:
        flow = self.flow
        for slot, name in zip(program.arguments, names, strict=True):
            flow.sources.append(node := self._add("argument", Place(), [], Role.VARIABLE, slot))
            node.name = name
        self._begin()
        self.results = self._walk(program, list(filter(None, flow.sources)), Place(), constants)
        flow.losses = self.results[:1]
        self._add_exits()
        return flow

    def _add(self, name: str, place: Place, edges: list[Edge], role: Role, slot: Any) -> Node:
        dtype, shape = ("", None) if slot is None else (primitives.dtype_name(slot), getattr(slot.aval, "shape", None))
        return self.flow.add(Node(name, place, edges, role, dtype, shape=shape))

    def _begin(self) -> None:
        """The sources have their nodes."""

    def _add_exits(self) -> None:
        """Past a cut a value is no tracer, so `float()`, NumPy or an `if` can take it unseen."""
        used = {edge.origin for node in self.flow.nodes for edge in node.inputs}
        for time, node in enumerate(self.flow.nodes, 1):
            if node not in used and node not in self.results and any(edge.cut for edge in node.inputs):
                self.flow.exits.append(Exit(node, node.place, time, None))

    def _walk(self, program: Program, arguments: list[Node], caller: Place, values: dict[Any, Any]) -> list[Node]:
        nodes = dict(zip(program.arguments, arguments, strict=True))

        def read(slot: Any, place: Place) -> Node:
            if slot not in nodes:
                nodes[slot] = self._constant(slot, place, values.get(slot))
            return nodes[slot]

        for op in program.ops:
            if op.name not in PRINTS:
                results = self._op(op, [read(slot, op.place) for slot in op.inputs])
                nodes.update(zip(op.outputs, results, strict=False))
        return [read(slot, program.ops[-1].place if program.ops else caller) for slot in program.results]

    def _call(self, jaxpr: Any, arguments: list[Node], place: Place) -> list[Node]:
        program = from_jaxpr(jaxpr, place)
        return self._walk(program, arguments, place, program.constants)

    def _constant(self, slot: Any, place: Place, value: Any) -> Node:
        return self._add("constant", place, [], Role.CONSTANT, slot)

    def _op(self, op: Op, inputs: list[Node]) -> list[Node]:
        inner = op.params.get("jaxpr", op.params.get("call_jaxpr"))
        if op.name in _CALLS and inner is not None:
            return self._call(inner, inputs, op.place)
        if op.name == "custom_vjp_call" and primitives.backward_position(op):
            self.custom_rules.append(op)
        self.own_rules.update(filter(None, [rules.definitions(op)]))
        handler = {"scan": self._scan, "while": self._while, "cond": self._cond}.get(op.name, self._leaf)
        return handler(op, inputs)

    def _leaf(self, op: Op, inputs: list[Node]) -> list[Node]:
        name, nodes = primitives.label(op), []
        for result in op.outputs or [None]:
            pairs = zip(op.inputs, inputs, strict=True)
            edges = [Edge(origin, primitives.cut(op, slot, result)) for slot, origin in pairs]
            nodes.append(self._add(name, op.place, edges, primitives.role(name), result))
        return nodes

    def _joined(self, op: Op, origins: Sequence[Node], cut: Cut | None = None) -> Node:
        edges = [Edge(origin, cut if "float" in origin.dtype else None) for origin in origins]
        return self.flow.add(Node(op.name, op.place, edges, Role.OTHER, origins[0].dtype, shape=origins[0].shape))

    def _loop(self, op: Op, body: Any, before: list[Node], carried: list[Node], after: list[Node]) -> list[Node]:
        """The carried values, then the body's other results."""
        carries = [self._joined(op, [node]) for node in carried]
        results = self._call(body, [*before, *carries, *after], op.place)
        for carry, result in zip(carries, results, strict=False):
            carry.inputs.append(Edge(result))
        ends = [self._joined(op, pair) for pair in zip(results, carries, strict=False)]
        return [*ends, *results[len(carries) :]]

    def _scan(self, op: Op, inputs: list[Node]) -> list[Node]:
        start, count = scan_layout(op.params)
        end = start + count
        return self._loop(op, op.params["jaxpr"], inputs[:start], inputs[start:end], inputs[end:])

    def _while(self, op: Op, inputs: list[Node]) -> list[Node]:
        start, end = op.params["cond_nconsts"], op.params["cond_nconsts"] + op.params["body_nconsts"]
        carries = self._loop(op, op.params["body_jaxpr"], inputs[start:end], inputs[end:], [])
        goes_on = self._call(op.params["cond_jaxpr"], [*inputs[:start], *carries], op.place)
        return [self._joined(op, [carry, *goes_on], primitives.no_reverse_mode(op)) for carry in carries]

    def _cond(self, op: Op, inputs: list[Node]) -> list[Node]:
        branches = [self._call(branch, inputs[1:], op.place) for branch in op.params["branches"]]
        return [self._joined(op, [*options, inputs[0]]) for options in zip(*branches, strict=True)]


class Unmeasurable(Exception):
    """The program has an op that cannot be run a second time."""


@dataclass
class _Pullback:
    function: Callable[..., Any]
    inputs: list[int]
    """The positions, among the op's inputs, of those that it gives gradients for."""
    results: list[Node]
    edges: list[list[Edge]]
    """Each result's edges."""
    rule: Callable[[Sequence[Any]], Rule] | None
    """For an op with a rule of the user's: describes the call, given the upstream gradients."""


class Measurement(Structure):
    """Follows the branches taken, and notes each value and each gradient."""

    def __init__(self, arguments: Sequence[Any], on_rule: Callable[[Rule], None] | None = None) -> None:
        super().__init__()
        self._arguments, self._on_rule = arguments, on_rule
        self._values: dict[Node, Any] = {}
        self._live: set[Node] = set()
        self._pullbacks: list[_Pullback] = []

    def build(self, program: Program, names: Sequence[str], constants: dict[Any, Any]) -> Flow:
        flow = super().build(program, names, constants)
        (loss,) = flow.losses
        flow.loss = _peak(self._values[loss])
        gradients = {loss: jnp.ones_like(self._values[loss])}
        while self._pullbacks:
            self._pull(self._pullbacks.pop(), gradients)
        for node, gradient in gradients.items():
            node.gradient = _peak(gradient)
        return flow

    def _begin(self) -> None:
        for node, value in zip(filter(None, self.flow.sources), self._arguments, strict=True):
            self._keep(node, value, live=True)

    def _keep(self, node: Node, value: Any, live: bool) -> Node:
        self._values[node] = value
        if "float" in node.dtype or "complex" in node.dtype:
            peak = _peak(value)
            node.finite, node.zero = bool(np.isfinite(peak)), peak == 0
            self._live |= {node} if live else set()
        return node

    def _constant(self, slot: Any, place: Place, value: Any) -> Node:
        return self._keep(super()._constant(slot, place, value), value, live=False)

    def _leaf(self, op: Op, inputs: list[Node]) -> list[Node]:
        if op.run is None or reaches_outside(op.name):
            raise Unmeasurable
        values, nodes = [self._values[node] for node in inputs], super()._leaf(op, inputs)
        params = _for_another_run(op, nodes)
        is_open = [any(node.inputs[index].cut is None for node in nodes) for index in range(len(inputs))]
        live = [index for index, node in enumerate(inputs) if node in self._live and is_open[index]]

        def run(*moving: Any) -> list[Any]:
            given = dict(zip(live, moving, strict=True))
            result = op.run(*(given.get(index, value) for index, value in enumerate(values)), **params)  # type: ignore[misc]
            return list(result) if isinstance(result, (list, tuple)) else [result]

        results, pullback = jax.vjp(run, *(values[index] for index in live)) if live else (run(), None)
        for node, result in zip(nodes, results, strict=False):
            self._keep(node, result, bool(live))
        if pullback is not None and results:
            rule = partial(rules.call, op, params, values, live) if self._on_rule and rules.definitions(op) else None
            self._pullbacks.append(_Pullback(pullback, live, nodes, [node.inputs for node in nodes], rule))
        return nodes

    def _pull(self, step: _Pullback, gradients: dict[Node, Any]) -> None:
        if not any(node in gradients for node in step.results):
            return
        seeds = [gradients[node] if node in gradients else _zeros(self._values[node]) for node in step.results]
        for index, gradient in zip(step.inputs, step.function(seeds), strict=True):
            for edges in step.edges:
                edges[index].gradient = _peak(gradient)
            origin = step.edges[0][index].origin
            gradients[origin] = gradients[origin] + gradient if origin in gradients else gradient
        if step.rule is not None and self._on_rule is not None:
            self._on_rule(step.rule(seeds))

    def _cond(self, op: Op, inputs: list[Node]) -> list[Node]:
        return self._call(op.params["branches"][int(self._values[inputs[0]])], inputs[1:], op.place)

    def _while(self, op: Op, inputs: list[Node]) -> list[Node]:
        return self._leaf(op, inputs)

    def _scan(self, op: Op, inputs: list[Node]) -> list[Node]:
        length, body = op.params["length"], op.params["jaxpr"]
        if not length or length * len(body.jaxpr.eqns) > _MOST_UNROLLED or not op.outputs:
            return self._leaf(op, inputs)
        start, count = scan_layout(op.params)
        program, carries, rows = from_jaxpr(body, op.place), inputs[start : start + count], {}
        for turn in reversed(range(length)) if op.params["reverse"] else range(length):
            pairs = zip(inputs[start + count :], program.arguments[start + count :], strict=True)
            items = [self._own("slice", lambda rows, at=turn: rows[at], op, [node], slot) for node, slot in pairs]
            results = self._walk(program, [*inputs[:start], *carries, *items], op.place, program.constants)
            carries, rows[turn] = results[:count], results[count:]
        columns = zip(zip(*(rows[turn] for turn in range(length)), strict=True), op.outputs[count:], strict=True)
        return [*carries, *(self._own("stack", lambda *r: jnp.stack(r), op, list(c), slot) for c, slot in columns)]

    def _own(self, name: str, run: Callable[..., Any], scan: Op, inputs: list[Node], slot: Any) -> Node:
        return self._leaf(Op(name, [slot] * len(inputs), [slot], scan.place, {}, run), inputs)[0]


def _for_another_run(op: Op, nodes: list[Node]) -> dict[str, Any]:
    rules.reset(op)
    params = {key: without_prints(value) for key, value in op.params.items()}
    if stack := primitives.backward_position(op):
        function, forward, backward = params["subfuns"]

        def watched(*args: Any) -> Any:
            result = backward.call_wrapped(*args)
            gradients = result[0] if result and isinstance(result[0], list) else result  # newer releases add logs
            cut = Cut("bad-custom-gradient", nodes[0].op, stack, "the rule returns None", help=primitives.RULE_ADVICE)
            for node in nodes:
                for edge, gradient in zip(node.inputs, gradients, strict=True):
                    edge.cut = cut if isinstance(gradient, ad_util.Zero) else edge.cut
            return result

        params["subfuns"] = function, forward, lu.wrap_init(watched, debug_info=backward.debug_info)
    return params


def _zeros(value: Any) -> Any:
    aval = core.typeof(value).to_tangent_aval()
    return np.zeros(aval.shape, aval.dtype)


def _peak(value: Any) -> float:
    with np.errstate(all="ignore"):
        magnitudes = np.abs(np.asarray(value))
        return float(magnitudes.astype(np.float64 if magnitudes.itemsize > 4 else np.float32).max(initial=0.0))
