"""Decides which loops can run all their iterations at once."""

from __future__ import annotations

from collections.abc import Callable

from gradmend.compiler.ir.dependence import accesses, defined_in, is_independent, place_of
from gradmend.compiler.ir.graph import Branch, Loop, Op, Value, ops_in, reads, walk, written_by
from gradmend.compiler.ir.ops.calls import routines_in
from gradmend.compiler.ir.sizes import Dim


def how_of(op: Op) -> str | None:
    """How a write combines its value with what is there, if it does."""
    return "sum" if op.params.get("add") else op.params.get("how")


class Schedule:
    def __init__(self, most: Callable[[Dim], Dim | None]) -> None:
        self._most = most
        self._reasons: dict[Loop, str | None] = {}

    def why_in_order(self, loop: Loop) -> str | None:
        """Why the iterations must run one after another, or None if they need not."""
        if loop not in self._reasons:
            self._reasons[loop] = self._reason(loop)
        return self._reasons[loop]

    def _reason(self, loop: Loop) -> str | None:
        if loop.running is not None or loop.count is None:
            return "it runs until a condition is met"
        if self._most(loop.count) is None:
            return "its length depends on the data"
        if routines := routines_in(loop.body):
            return f"it calls `{routines[0].name}`"
        changed = accesses(loop.body)
        if all(self._commutes(loop, ops, changed) or is_independent(loop, ops) for ops in changed.values()):
            return None
        return "each iteration needs what earlier ones wrote"

    def _commutes(self, loop: Loop, ops: list[Op], changed: dict[Value, list[Op]]) -> bool:
        """Whether these accesses to a buffer are writes whose outcome can be had from all their values at once."""
        hows = {how_of(op) for op in ops}
        if len(hows) > 1 or not all(map(written_by, ops)):
            return False
        (how,) = hows
        if how == "sum":
            return True
        inner = [
            node for node in walk(loop.body) if isinstance(node, Loop) and not set(ops).isdisjoint(walk(node.body))
        ]
        if how is not None:
            moving = defined_in([loop]) - {each.index for each in inner}
            if any(not moving.isdisjoint(place_of(op)) for op in ops):
                return False
        if how in ("prod", "any", "all"):
            return True
        # Which write is last, or which extreme first, depends on the order of all the iterations.
        if len(ops) > 1 or any(map(self.why_in_order, inner)):
            return False
        return not ops[0].results or _only_notes_winners(loop, ops[0], changed)


def _only_notes_winners(loop: Loop, contest: Op, changed: dict[Value, list[Op]]) -> bool:
    """Whether only the last time that `contest` is won makes any difference."""
    moving = defined_in([loop]) - place_of(contest)
    for node in walk(loop.body):
        if contest.result not in reads(node):
            continue
        if not isinstance(node, Branch) or node.otherwise or not all(isinstance(each, Op) for each in node.then):
            return False
        for op in ops_in(node.then):
            buffer = written_by(op)
            if buffer and (changed.get(buffer) != [op] or how_of(op) or not moving.isdisjoint(place_of(op))):
                return False
    return True
