"""A graph's program in the dialect, and what is worked out about it once. Equal graphs share one."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any

from gradmend.compiler.backends.framework import dialect
from gradmend.compiler.backends.framework.guards import Guards
from gradmend.compiler.backends.framework.vectoriser import vectorised
from gradmend.compiler.backends.framework.widths import needs_64_bits
from gradmend.compiler.ir.graph import Graph, Op, dims_in, walk
from gradmend.compiler.ir.sizes import values_in
from gradmend.compiler.ir.text import show

_MOST_PLANS = 128
_plans: OrderedDict[Hashable, "Plan"] = OrderedDict()
_lock = threading.Lock()


class Plan:
    def __init__(self, graph: Graph, sizes: Sequence[int | None]) -> None:
        self.program = program = vectorised(graph, sizes)
        ops = dialect.ops_of(program)
        self.checks = [op for op in ops if op.name == "require"]
        self.guards = Guards(program)
        self.is_pure = None not in sizes and not any(map(_needs_values, dialect.all_ops(program)))
        self.needs_64_bits = needs_64_bits(program)
        # For the frameworks' compiled forms of the program.
        self.compiled: dict[Hashable, Any] = {}


def plan_for(graph: Graph, sizes: Sequence[int | None]) -> Plan:
    key = (show(graph, names_routines=False), tuple(sizes), tuple(node.site for node in walk(graph.body)))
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
