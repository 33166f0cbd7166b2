"""Saves the slopes of a long formula, where the tape would otherwise hold as many of its arguments.

The backward pass then only multiplies, where it would have worked the formula out again.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container
from dataclasses import replace

from gradmend.compiler.backends.loops.builder import Builder
from gradmend.compiler.backends.loops.flow import Holder, gradient_edges
from gradmend.compiler.backends.loops.reverse.partials import pulled_back
from gradmend.compiler.backends.loops.schedule.costs import in_simple_steps
from gradmend.compiler.backends.loops.statements import Block, For, Let, Load, Scalar, Statement, literal
from gradmend.compiler.backends.loops.traversal import blocks_of, rewrite, walk
from gradmend.compiler.ir.graph import Value
from gradmend.compiler.ir.ops.elementwise import ELEMENTWISE

# For a formula's result, its slope by each of the values that it is computed from.
Slopes = dict[Value, dict[Value, Scalar]]

# In simple steps, for each slope.
_LEAST_WORK = 20
_LONGEST_BODY = 300
# Their slopes read no value.
_LINEAR = {"add", "subtract", "negative", "to_float32", "to_float64"}


class _Body:
    """The straight code of one innermost loop."""

    def __init__(self, body: Block, active: Container[Holder], can_reload: Callable[[Load], bool]) -> None:
        self.lets = {s.out: s for s in body if isinstance(s, Let) and s.out in active}
        self.taped = {s.out for s in body if isinstance(s, Load) and s.out in active and not can_reload(s)}
        self.sources: dict[Holder, list[Value]] = defaultdict(list)
        self.users: dict[Holder, set[Holder]] = defaultdict(set)
        self.follows_tape = set(self.taped)
        for source, result in gradient_edges(body):
            if isinstance(source, Value) and source in active and result in active:
                self.sources[result].append(source)
                self.users[source].add(result)
                if source in self.follows_tape and isinstance(result, Value):
                    self.follows_tape.add(result)

    def formula(self, result: Value) -> list[Let]:
        """What leads from the taped values to `result`, last first."""
        wanted, found = {result}, []
        for out, let in reversed(self.lets.items()):
            if out in wanted and out in self.follows_tape:
                found.append(let)
                wanted.update(self.sources[out])
        return found

    def _is_only_summed(self, value: Holder) -> bool:
        lets = [self.lets[user] for user in self.users[value] if isinstance(user, Value)]
        return all(let.op in _LINEAR and self._is_only_summed(let.out) for let in lets)

    def gain(self, result: Value) -> float:
        formula = self.formula(result)
        inside = {let.out for let in formula}
        arguments = {source for out in inside for source in self.sources[out]} - inside
        taped = arguments & self.taped
        is_closed = all(self.users[each] <= inside for each in inside - {result})
        if not is_closed or len(arguments) > len(taped) + 1 or not self._is_only_summed(result):
            return 0
        return sum(map(in_simple_steps, formula)) - _LEAST_WORK * len(arguments)


def preaccumulated(
    block: Block, active: Container[Holder], finite: Container[Scalar], can_reload: Callable[[Load], bool]
) -> tuple[Block, Slopes]:
    """Each slope is read back from a cell, because a tape takes what is loaded."""
    slopes: Slopes = {}

    def rule(loop: Statement) -> Block | None:
        if not isinstance(loop, For) or any(map(blocks_of, loop.body)) or len(loop.body) > _LONGEST_BODY:
            return None
        if sum(map(in_simple_steps, walk(loop.body))) < len(loop.body) + _LEAST_WORK:
            return None
        body = _Body(loop.body, active, can_reload)
        result = max(body.lets, key=body.gain, default=None)
        if result is None or body.gain(result) <= 0:
            return None
        b, sums = Builder(), {result: literal(1, result.dtype)}
        for let in body.formula(result):
            cotangent = sums.pop(let.out)
            for n, (arg, slope) in enumerate(zip(let.args, ELEMENTWISE[let.op].partials, strict=True)):
                if slope and isinstance(arg, Value) and arg in active:
                    share = pulled_back(b, let, n, cotangent, finite)
                    sums[arg] = b.op("add", sums[arg], share) if arg in sums else share
        if any(source.dtype != result.dtype for source in sums):
            return None
        slopes[result] = {source: b.load(b.cell(slope)) for source, slope in sums.items()}
        end = loop.body.index(body.lets[result]) + 1
        return [replace(loop, body=[*loop.body[:end], *b.block, *loop.body[end:]])]

    return rewrite(block, rule), slopes
