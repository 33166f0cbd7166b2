"""A graph's program in the dialect, and what is worked out about it once. Equal graphs share one."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from gradmend.compiler.backends.framework import dialect
from gradmend.compiler.backends.framework.guards import Guards
from gradmend.compiler.backends.framework.vectoriser import vectorised
from gradmend.compiler.backends.framework.widths import needs_64_bits
from gradmend.compiler.ir.graph import Graph, Op, dims_in, ops_in, walk
from gradmend.compiler.ir.ops.calls import routines_in
from gradmend.compiler.ir.sizes import values_in
from gradmend.compiler.ir.text import show

_MOST_PLANS = 128
_plans: OrderedDict[Hashable, "Plan"] = OrderedDict()
_outlines: WeakKeyDictionary[Graph, "Outline"] = WeakKeyDictionary()
_lock = threading.Lock()


class Plan:
    def __init__(self, graph: Graph, sizes: Sequence[int | None]) -> None:
        self.program = program = vectorised(graph, sizes)
        ops = dialect.ops_of(program)
        self.checks = [op for op in ops if op.name == "require"]
        self.constants = {op.result for op in ops_in(program.body) if op.name == "const"}
        self.guards = Guards(program)
        self.is_pure = None not in sizes and not any(map(_needs_values, dialect.all_ops(program)))
        self.needs_64_bits = needs_64_bits(program)
        # For the frameworks' compiled forms of the program.
        self.compiled: dict[Hashable, Any] = {}


class Outline:
    """What each call needs of a graph itself."""

    def __init__(self, graph: Graph) -> None:
        sites = [node.site for node in walk(graph.body)]
        self.key = f"{show(graph, names_routines=False)}{sites}"
        self.routines = routines_in(graph.body)


def outline_of(graph: Graph) -> Outline:
    if graph.text is None:
        return Outline(graph)
    return _outlines.get(graph) or _outlines.setdefault(graph, Outline(graph))


def plan_for(graph: Graph, sizes: Sequence[int | None]) -> Plan:
    key = (outline_of(graph).key, tuple(sizes))
    with _lock:
        if key in _plans:
            _plans.move_to_end(key)
            return _plans[key]
    plan = Plan(graph, sizes)
    with _lock:
        _plans[key] = plan
        if len(_plans) > _MOST_PLANS:
            _plans.popitem(last=False)
    return plan


def _needs_values(op: Op) -> bool:
    """Whether running `op` means calling out, or knowing a size or the end of a loop."""
    atoms = (
        value for dim in dims_in((*op.params.values(), *(r.shape for r in op.results))) for value in values_in(dim)
    )
    return op.name == "call" or (op.name == "loop" and op.params["count"] is None) or any(atoms)
