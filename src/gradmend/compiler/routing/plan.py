"""Which parts of a graph become framework ops, and which become machine code."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from gradmend.compiler.backends import cpu
from gradmend.compiler.backends import framework as tensor
from gradmend.compiler.backends.cpu.routines import routine_for
from gradmend.compiler.errors import Site, Unsupported
from gradmend.compiler.ir.graph import Block, Graph, Loop, Node, Op, ops_in, walk
from gradmend.compiler.ir.ops.calls import routine_of, routines_in
from gradmend.compiler.ir.ops.elementwise import ELEMENTWISE
from gradmend.compiler.ir.sizes import values_in
from gradmend.compiler.ir.text import seal, show
from gradmend.compiler.ir.types import FLOAT64
from gradmend.compiler.routing.costs import CostModel
from gradmend.compiler.routing.memory import Recent
from gradmend.compiler.routing.segments import outlined
from gradmend.compiler.routing.work import Meter
from gradmend.compiler.transforms.triangles import with_whole_products

TENSOR, NATIVE, RECORDED = "tensor", "native", "recorded"
# Above this many operations, a factorisation or a product in loops is worth a trip back to the framework.
_HEAVY = 2_000_000
# A smaller factorisation in a loop is best done for all iterations at once.
_WORTH_A_CALL = 500_000
_MANY_OPS = 12
_FUSIBLE = 20_000
# Ops that a framework loop may run, one after another, before that is worth a warning.
_MANY_STEPS = 20_000
_ALONGSIDE = "it runs with the machine code beside it"


class Setting(NamedTuple):
    # Roughly, the value of each of the graph's sizes.
    extents: tuple[int, ...]
    # Why the host cannot be called, if so.
    barrier: str | None = None
    on_accelerator: bool = False
    forced: str | None = None
    # The function catches errors or may outgrow its lists, so it must be possible to run it again as Python.
    needs_fallback: bool = False
    # False for JAX as it is by default.
    has_64_bits: bool = True
    is_staged: bool = False
    framework: str | None = None
    # It runs eagerly, and calls library functions that are spelt in many primitives.
    has_many_small_ops: bool = False

    @property
    def is_free(self) -> bool:
        """Whether speed alone decides."""
        return not (self.barrier or self.on_accelerator or self.forced)


class Choice(NamedTuple):
    site: Site | None
    what: str
    route: str
    reason: str
    is_product: bool = False
    is_slow: bool = False


@dataclass
class Plan:
    choices: list[Choice]
    # Either the whole graph as machine code, or a graph for the tensor route, which may call machine code.
    kernel: cpu.Program | None
    graph: Graph

    @property
    def uses_host(self) -> bool:
        return self.kernel is not None or any(choice.route == NATIVE for choice in self.choices)


def _compiles(node: Node) -> bool:
    return all(map(cpu.supports, ops_in([node])))


def _calls_host(node: Node) -> bool:
    return any(not routine.needs_framework for routine in routines_in([node]))


def _computes(node: Node) -> bool:
    """Whether it does more with floats than move them."""
    arithmetic = (op for op in ops_in([node]) if op.name in ELEMENTWISE or op.name in ("reduce", "scan", "contract"))
    return any(op.result.kind == "float" for op in arithmetic)


def _has_more_than_products(node: Node) -> bool:
    """Whether it calls for whole matrix products, which machine code has a routine for, and computes between them."""
    ops = list(ops_in([node]))
    has_products = any(op.name == "contract" and len(op.result.shape) > 1 for op in ops)
    return has_products and any(_computes(op) and op.name not in ("contract", "add") for op in ops)


def _has_varying_lengths(node: Node) -> bool:
    """The tensor route would pad or unroll it, and finding out which can take seconds."""
    indices = {loop.index for loop in walk([node]) if isinstance(loop, Loop)}
    sizes = (size for op in ops_in([node]) for result in op.results for size in result.shape)
    return any(not indices.isdisjoint(values_in(size)) for size in sizes)


class Planner:
    def __init__(self, graph: Graph, setting: Setting, kernels: Recent) -> None:
        graph = with_whole_products(graph) if setting.is_free else graph
        self.graph, self.setting, self.kernels = graph, setting, kernels
        self.meter = Meter(dict(zip(graph.sizes, setting.extents, strict=True)))
        self.costs = CostModel(graph, self.meter, setting.framework, setting.is_staged)
        self.choices: dict[Node, Choice] = {}

    def plan(self) -> Plan:
        """Raises `Unsupported` if only the recorded route is left."""
        graph, setting = self.graph, self.setting
        nests = [node for node in graph.body if not isinstance(node, Op) or _calls_host(node)]
        if setting.forced == NATIVE or (setting.needs_fallback and not setting.barrier and not setting.forced):
            if setting.barrier:
                raise Unsupported(setting.barrier)
            reason = "it was asked for" if setting.forced else "only machine code can hand a call back to Python"
            self.choices = {node: Choice(node.site, _what(node), NATIVE, reason) for node in nests}
            if setting.forced or all(map(_compiles, graph.body)):
                return self._whole(reason)
        self.choices = {}
        for node in nests:
            self._choose(node)
        if setting.is_free and setting.has_many_small_ops and self._is_mostly_overhead():
            return self._whole("a framework would spend more on starting its many ops than on their work")
        for joins, group in itertools.groupby(graph.body, self._may_join) if setting.is_free else ():
            if joins:
                self._choose_for_arrays(list(group))
        if all(choice.route == TENSOR for choice in self.choices.values()):
            return Plan(self._listed(Choice(None, "function", TENSOR, "it is array code")), None, seal(graph))
        if all(map(self._may_join, graph.body)):
            return self._whole(_ALONGSIDE)
        return self._in_segments()

    def _choose_for_arrays(self, nodes: Block) -> None:
        is_native = any(self.choices[node].route == NATIVE for node in nodes if node in self.choices)
        if not is_native and self.costs.repays_compiling(nodes):
            dearest = max(nodes, key=self.meter.work)
            reason = "machine code passes over its arrays once for many ops"
            self.choices[dearest] = Choice(dearest.site, "array", NATIVE, reason)

    def _is_mostly_overhead(self) -> bool:
        body = self.graph.body
        return len(body) >= _MANY_OPS and all(map(self._may_join, body))

    def _choose(self, node: Node) -> None:
        setting, routines = self.setting, routines_in([node])
        if not routines:
            self.choices[node] = self._for_nest(node)
            return
        if _calls_host(node) and (setting.barrier or (setting.forced and not isinstance(node, Op))):
            call = next(op for op in ops_in([node]) if op.name == "call" and _calls_host(op))
            raise Unsupported(f"it calls `{call.params['routine'].name}`, which only the host has", call.site)
        route = NATIVE if _compiles(node) and not setting.forced else TENSOR
        self.choices[node] = Choice(node.site, _what(node), route, f"it calls `{routines[0].name}`")
        if route == TENSOR and isinstance(node, Loop) and setting.is_free:
            # The framework runs the loop for its sub-layer's sake. The loops within it are free.
            for inner in node.body:
                if isinstance(inner, Loop) and not _compiles(inner):
                    self._choose(inner)
                elif not isinstance(inner, Op) and _compiles(inner):
                    self.choices[inner] = Choice(
                        inner.site, _what(inner), NATIVE, "it lies between calls of a framework"
                    )

    def _for_nest(self, node: Any) -> Choice:
        setting, route = self.setting, TENSOR
        if setting.is_free and _compiles(node) and _has_varying_lengths(node):
            return Choice(node.site, _what(node), NATIVE, "its arrays differ in length between iterations")
        if setting.is_free and _compiles(node) and isinstance(node, Loop) and node.count is None:
            return Choice(node.site, _what(node), NATIVE, "its number of iterations depends on the data")
        grade, reason, product = tensor.judge(node, self.graph)
        if grade == "impossible":
            if setting.barrier or setting.forced or not _compiles(node):
                raise Unsupported(reason, node.site)
            route = NATIVE
        elif setting.is_free and _compiles(node):
            # A framework passes over memory once for each operation, and machine code once for them all.
            product = None if _has_more_than_products(node) else product
            is_fusible = product != "plain" and _computes(node) and self.meter.work(node) > _FUSIBLE
            small = (op for op in ops_in([node]) if op.name != "contract" and self.meter.work(op) < _WORTH_A_CALL)
            is_batched = any(map(_is_library_op, small))
            route = NATIVE if grade == "sequential" or (not is_batched and (grade != "ideal" or is_fusible)) else TENSOR
        elif grade != "ideal" and (setting.barrier or setting.on_accelerator):
            reason += ", but it has to stay " + ("in the framework" if setting.barrier else "on the device")
        is_slow = route == TENSOR and grade == "sequential" and self.meter.steps(node) > _MANY_STEPS
        return Choice(node.site, _what(node), route, reason, product is not None, is_slow)

    def _listed(self, otherwise: Choice) -> list[Choice]:
        """The choices, and then each call within a loop that leaves machine code."""
        inner = [op for node in self.graph.body if not isinstance(node, Op) for op in ops_in([node]) if routine_of(op)]
        calls = [
            Choice(
                op.site,
                "call",
                RECORDED if _calls_host(op) else TENSOR,
                f"only `{op.params['routine'].name}` leaves the loop",
            )
            for op in inner
        ]
        return [*self.choices.values(), *calls] or [otherwise]

    def _may_join(self, node: Node) -> bool:
        choice = self.choices.get(node)
        if choice and choice.route == NATIVE:
            return True
        if not self.setting.has_64_bits and any(x.dtype == FLOAT64 for op in ops_in([node]) for x in op.results):
            return _compiles(node)
        is_product = self._is_for_framework(node) if isinstance(node, Op) else choice and choice.is_product
        return _compiles(node) and not (is_product and self.meter.work(node) > _HEAVY)

    def _is_for_framework(self, op: Op) -> bool:
        """TensorFlow's own decompositions would need NumPy's as well, for the signs of their vectors."""
        in_numpy = ("svd", "eigh") if self.setting.framework == "tensorflow" else ()
        return _is_library_op(op) and op.name not in ("contract", "fft", *in_numpy)

    def _kernel(self, graph: Graph) -> cpu.Program:
        key = show(graph)
        kernel: cpu.Program | None = self.kernels.get(key)
        if kernel is None:
            self.kernels.put(key, kernel := cpu.compile_graph(graph))
        return kernel

    def _move_to_host(self, nodes: list[Node], reason: str) -> None:
        for node in nodes:
            if node in self.choices and self.choices[node].route != NATIVE:
                self.choices[node] = self.choices[node]._replace(route=NATIVE, reason=reason)

    def _whole(self, reason: str) -> Plan:
        self._move_to_host(self.graph.body, reason)
        return Plan(self._listed(Choice(None, "function", NATIVE, reason)), self._kernel(self.graph), self.graph)

    def _in_segments(self) -> Plan:
        body = self._segmented(self.graph.body)
        return Plan(
            self._listed(Choice(None, "function", TENSOR, _ALONGSIDE)), None, seal(replace(self.graph, body=body))
        )

    def _segmented(self, block: Block) -> Block:
        body: Block = []
        for joins, group in itertools.groupby(block, self._may_join):
            nodes = list(group)
            if joins and any(self.choices[node].route == NATIVE for node in nodes if node in self.choices):
                body += outlined(self.graph, nodes, self._kernel)
                self._move_to_host(nodes, _ALONGSIDE)
            else:
                body += [replace(n, body=self._segmented(n.body)) if isinstance(n, Loop) else n for n in nodes]
        return body


def _is_library_op(op: Op) -> bool:
    """The framework has it too, with threads of its own."""
    return op.name == "contract" or (routine_for(op) is not None and op.name not in ("call", "argsort"))


def _what(node: Node) -> str:
    return "loop" if isinstance(node, Loop) else "call" if isinstance(node, Op) else "branch"
