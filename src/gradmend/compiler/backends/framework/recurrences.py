"""Loops whose iterations must run in order: unrolled if short, else one `loop` op.

What does not depend on earlier iterations is computed for all of them beforehand, and what no iteration
reads is stored afterwards, so that a step touches only the state that it carries.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradmend.compiler.backends.framework import access, dialect, writes
from gradmend.compiler.backends.framework.environment import Environment
from gradmend.compiler.backends.framework.lanes import Lane, Lifted
from gradmend.compiler.backends.framework.schedule import how_of
from gradmend.compiler.backends.framework.trips import most_trips
from gradmend.compiler.errors import Unsupported
from gradmend.compiler.ir.dependence import accesses, defined_in, place_of
from gradmend.compiler.ir.graph import Block, Branch, Loop, Op, Value, ops_in, reads, walk, written_by
from gradmend.compiler.ir.ops.elementwise import ELEMENTWISE
from gradmend.compiler.ir.sizes import Dim, symbol
from gradmend.compiler.ir.types import BOOL, INT

# Unrolling is measured in ops. It is allowed more where it is the only way, or ends in one gather.
_SHORT = 64
_LONGEST = 5000
_MOVING = {*dialect.MOVES, "alloc", "store", "gather", "scatter"}
_AHEAD = {*ELEMENTWISE, "const", "size", "load", "gather", "reshape", "transpose", "concatenate", "broadcast", "iota"}
# A product that is taken out of its branch could leak NaN.
_AHEAD_IF_CERTAIN = {"reduce", "contract"}


def run(v: Environment, loop: Loop, reason: str) -> None:
    steps: Dim | None = most_trips(v, loop) if loop.count is None else None
    if loop.count is not None and v.bound(loop.count) is not None:
        steps = v.physical(loop.count)
    length = _unrolled_length(v, loop, steps)
    only_moves = all(
        op.name in _MOVING or all(r.kind != "float" for r in op.results) or not op.operands for op in ops_in(loop.body)
    )
    if length > (_LONGEST if only_moves and loop.running is None else _SHORT):
        saved = dict(v.values)
        try:
            _Recurrence(v, loop, steps).emit(reason)
            return
        except Unsupported:
            if length > _LONGEST:
                raise
            v.values = saved
    assert isinstance(steps, int)
    for step in range(steps):
        v.bind(loop.index, step)
        with v.within(_goes_on(v, loop, step)) as runs:
            v.block(loop.body if runs else [])


def _unrolled_length(v: Environment, loop: Loop, steps: Dim | None) -> float:
    if not isinstance(steps, int):
        return float("inf")

    def length(block: Block) -> int:
        total = len(block)
        for node in block:
            if isinstance(node, Branch):
                total += length(node.then) + length(node.otherwise)
            elif isinstance(node, Loop):
                counts = node.count if isinstance(node.count, int) else _SHORT
                total += length(node.body) * (counts if v.schedule.why_in_order(node) else 1)
        return total

    return steps * length(loop.body)


def _goes_on(v: Environment, loop: Loop, step: Dim) -> Lifted | None:
    counted = (
        None if loop.count is None or v.space.is_fixed(v.dim(loop.count)) else v.space.below(step, v.dim(loop.count))
    )
    return v.space.both(counted, v.get(loop.running) if loop.running else None)


def _outside_inner_loops(block: Block) -> Iterator[Op]:
    for node in block:
        if isinstance(node, Op):
            yield node
        elif isinstance(node, Branch):
            yield from _outside_inner_loops([*node.then, *node.otherwise])


def _without(block: Block, dropped: set[Op]) -> Block:
    return [
        Branch(n.condition, _without(n.then, dropped), _without(n.otherwise, dropped), n.site)
        if isinstance(n, Branch)
        else n
        for n in block
        if n not in dropped
    ]


class _Recurrence:
    def __init__(self, v: Environment, loop: Loop, steps: Dim | None) -> None:
        self.v, self.loop, self.steps = v, loop, steps
        is_loose = loop.count is not None and not v.space.is_fixed(v.dim(loop.count)) and v.lengths.is_loose(loop.count)
        self.stops = loop.running is not None or steps is None or is_loose
        self.changed = accesses(loop.body)
        self.ahead: list[Op] = []
        self.late: list[Op] = []
        if not self.stops:
            self._split()
        self.carried = [buffer for buffer, ops in self.changed.items() if ops[0] not in self.late]

    def _split(self) -> None:
        waiting = defined_in(self.loop.body) | set(self.changed)
        for op in _outside_inner_loops(self.loop.body):
            if (op.name in _AHEAD or (op.name in _AHEAD_IF_CERTAIN and op in self.loop.body)) and waiting.isdisjoint(
                reads(op)
            ):
                self.ahead.append(op)
                waiting -= set(op.results)
        for op in (node for node in self.loop.body if isinstance(node, Op)):
            if self.changed.get(written_by(op)) == [op] and how_of(op) is None:  # type: ignore[arg-type]
                needed = place_of(op) | {each for each in reads(op) if each not in op.operands[:2]}
                if waiting.isdisjoint(needed) and op.operands[1] in waiting and self.loop.index in place_of(op):
                    self.late.append(op)

    def emit(self, reason: str) -> None:
        v, loop, builder = self.v, self.loop, self.v.builder
        lane = Lane(self.steps if self.steps is not None else 0)
        if self.ahead:
            with v.all_iterations(loop, lane):
                v.block([*self.ahead])
        early = {result: v.get(result) for op in self.ahead for result in op.results}
        early_dims = {result: v.dims[result] for result in early if result in v.dims}
        body = _without(loop.body, {*self.ahead, *self.late})
        used = {value for node in walk([*body, *self.late]) for value in reads(node)}
        rows = {value: self._step_first(x, lane) for value, x in early.items() if lane in x.lanes and value in used}
        starts = [v.space.spread(v.get(buffer), v.homes[buffer][0]) for buffer in self.carried]
        flag = [self._any_goes_on(0)] if self.stops else []
        initial = [*flag, *(builder.gathered(start.value) for start in starts)]
        index = Value((), INT)
        carries = [Value(value.shape, value.dtype) for value in initial]
        slices = [Value(x.value.shape[1:], x.dtype) for x in rows.values()]
        with builder.body([index, *carries, *slices]) as step:
            atom = Value((), INT, 0, None if self.steps is None else self.steps - 1)
            v.space.atoms[atom] = Lifted(index)
            v.bind(loop.index, symbol(atom))
            self._take_up(carries[len(flag) :], starts)
            for (value, x), row in zip(rows.items(), slices, strict=True):
                v.values[value] = Lifted(row, x.lanes)
                if value in early_dims:
                    v.name_integer(value)
            with v.within(_goes_on(v, loop, symbol(atom))):
                v.block(body)
            ends = [v.space.spread(v.get(b), start.lanes).value for b, start in zip(self.carried, starts, strict=True)]
            stored = [v.get(op.operands[1]) for op in self.late]
            going = [self._any_goes_on(symbol(atom) + 1)] if self.stops else []
            step.outputs = [*map(builder.gathered, [*going, *ends, *(x.value for x in stored)])]
        results = [Value(value.shape, value.dtype) for value in initial]
        stacks = [Value((lane.size, *x.value.shape), x.dtype) for x in stored]
        params = {"body": step, "count": self.steps, "carried": len(initial), "stops": self.stops, "reason": reason}
        operands = (*initial, *(builder.gathered(x.value) for x in rows.values()))
        builder.add(Op("loop", operands, (*results, *stacks), params, loop.site))
        self._take_up(results[len(flag) :], starts)
        v.values.update(early)
        v.dims.update(early_dims)
        for op, x, stack in zip(self.late, stored, stacks, strict=True):
            with v.all_iterations(loop, lane):
                v.values[op.operands[1]] = v.space.labelled(stack, [lane, *x.lanes])
                writes.perform(v, op)

    def _take_up(self, values: list[Value], starts: list[Lifted]) -> None:
        for buffer, value, start in zip(self.carried, values, starts, strict=True):
            self.v.values[buffer] = Lifted(value, start.lanes)

    def _step_first(self, x: Lifted, lane: Lane) -> Lifted:
        """`x`, whose last lane is the loop's, with that axis in front. The lanes are those of one row."""
        at = x.lanes.index(lane)
        order = [at, *(axis for axis in range(len(x.value.shape)) if axis != at)]
        return Lifted(self.v.builder.transpose(x.value, order), x.lanes[:at])

    def _any_goes_on(self, step: Dim) -> Value:
        v = self.v
        mask = v.space.both(v.mask, _goes_on(v, self.loop, step)) or v.space.number(True, BOOL)
        return access.collapsed(v.space, mask, "any", mask.lanes).value
