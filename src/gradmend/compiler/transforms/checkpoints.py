"""Checkpointing: a long time loop becomes blocks of steps, each of which works on its own copy of the state.

Reverse mode then saves the state once for each block, and runs a block again just before it reverses it. With
blocks of about the square root of the steps, memory grows with that root, for one more forward pass.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import TypeAlias

from gradmend.compiler.ir import sizes
from gradmend.compiler.ir.bounds import upper_bound
from gradmend.compiler.ir.graph import (
    Block,
    Graph,
    Loop,
    Op,
    Value,
    blocks_of,
    free_values,
    ops_in,
    walk,
    written_by,
)
from gradmend.compiler.ir.ops.elementwise import ELEMENTWISE
from gradmend.compiler.ir.ops.structural import broadcast_shape, region_shape
from gradmend.compiler.ir.sizes import Dim, Shape, symbol
from gradmend.compiler.ir.types import CASTS, INT
from gradmend.compiler.transforms.activity import active, varied
from gradmend.compiler.transforms.simplify import simplify, written_in
from gradmend.compiler.transforms.writer import Copier, Writer

# For each loop, by its number in program order: the steps in a block, or with a minus sign those it may take unsplit.
Plan: TypeAlias = "tuple[tuple[int, int], ...]"

# Bytes of state that a loop stores over its whole run, from which it is split. Its tape is a few times that.
_LONG_RUN, _TAPE_RATIO = 16 * 2**20, 4
# A loop that may end early is split only once it has run long, and only if it stores this much at each step.
_LEAST_WATCHED = 256
# With this much it would soon have run long, so it is spared a second compilation.
_ALWAYS_SPLIT = 2**16
_TYPICAL_COUNT, _TYPICAL_LONG_COUNT, _SHORT_BLOCK = 16, 2**14, 8
# Their reversal needs none of their values, or only a mask that a search for the winner does without.
_NO_TAPE = {"add", "subtract", "negative", "where", "maximum", "minimum", "straight_through", *CASTS.values()}
_NO_TAPE |= {"alloc", "load", "store", "gather", "scatter", "broadcast", "reshape", "transpose", "concatenate"}
_PRODUCTS = {"multiply", "strong_multiply", "contract"}


class LongRun(Exception):
    """A loop of unknown length has gone on for long enough to need checkpoints."""


class _Recurrence:
    """A loop that reads what earlier steps wrote."""

    def __init__(self, loop: Loop, differentiated: set[Value]) -> None:
        self.loop, self._differentiated = loop, differentiated
        ops, outer = list(ops_in(loop.body)), set(free_values([loop]))
        read = {op.operands[0] for op in ops if op.name in ("load", "gather")} | {loop.running}
        read |= {inner.running for inner in walk(loop.body) if isinstance(inner, Loop)}
        self.carried = sorted(written_in(loop.body) & outer & read, key=lambda buffer: buffer.order)

    def needs_tape(self, state: list[Value]) -> bool:
        changing = varied(self.loop.body, self._differentiated.intersection(state))

        def needs_values(op: Op) -> bool:
            if op.name in _PRODUCTS:
                return self._differentiated.issuperset(op.operands)
            is_sum = op.name not in ELEMENTWISE and op.params.get("how") == "sum"
            return op.name not in _NO_TAPE and not is_sum

        ops = (op for op in ops_in(self.loop.body) if not changing.isdisjoint(op.operands))
        return any(needs_values(op) for op in ops if not self._differentiated.isdisjoint(op.results))


class Checkpointer:
    """Plans by the sizes of a call, so that short runs pay nothing."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        differentiated = active(graph.body, set(graph.inputs) - graph.constant, graph.outputs)
        self._recurrences = {
            loop: recurrence
            for loop in (_loops(graph.body) if differentiated else ())
            if not any(op.name == "call" for op in ops_in(loop.body))
            if (recurrence := _Recurrence(loop, differentiated)).needs_tape(recurrence.carried)
        }

    def __bool__(self) -> bool:
        return bool(self._recurrences)

    def plan(self, integers: Mapping[Value, int], runs_long: bool) -> tuple[Plan, dict[Loop, list[Value]]]:
        """With the state of each loop in the plan."""
        meter, lengths, states = _Meter(integers, self._recurrences), {}, {}

        def visit(block: Block) -> None:
            for node in block:
                if isinstance(node, Loop) and node in self._recurrences:
                    state = meter.state(self._recurrences[node])
                    if self._recurrences[node].needs_tape(state) and (length := meter.length(node, state, runs_long)):
                        lengths[node], states[node] = length, state
                        if length > 0:
                            continue
                for inner in blocks_of(node):
                    visit(inner)

        visit(self.graph.body)
        return tuple((n, lengths[loop]) for n, loop in enumerate(_loops(self.graph.body)) if loop in lengths), states

    def applied(self, plan: Plan, states: Mapping[Loop, list[Value]]) -> Graph:
        copier = Copier()
        graph, old = copier.graph(self.graph), list(_loops(self.graph.body))
        new = list(_loops(graph.body))
        for number, length in reversed(plan):
            if length < 0:
                _watch(new[number], -length)
            else:
                _split(new[number], list(map(copier.value, states[old[number]])), length)
        # The copy numbers the values in program order, which proofs about sizes rely on.
        simplify(graph := Copier().graph(graph))
        return graph


def _loops(block: Block) -> Iterator[Loop]:
    return (node for node in walk(block) if isinstance(node, Loop))


class _Meter:
    def __init__(self, integers: Mapping[Value, int], recurrences: Mapping[Loop, _Recurrence]) -> None:
        self._integers, self._recurrences = integers, recurrences

    def _value(self, dim: Dim | None) -> int:
        bound = None if dim is None else upper_bound(dim, self._integers.__contains__)
        return (
            _TYPICAL_COUNT if bound is None else max(sizes.evaluate(bound, self._integers.__getitem__, sizes.TERMS), 0)
        )

    def _bytes(self, buffer: Value, shape: Shape) -> int:
        return math.prod(map(self._value, shape)) * buffer.dtype.itemsize

    def _stored(self, block: Block, buffer: Value) -> int:
        total = 0
        for node in block:
            if not isinstance(node, Op):
                inside = sum(self._stored(inner, buffer) for inner in blocks_of(node))
                total += inside * (self._value(node.count) if isinstance(node, Loop) else 1)
            elif written_by(node) is buffer and node.name == "store":
                total += self._bytes(buffer, region_shape(node.params["index"]))
            elif written_by(node) is buffer:
                picks = [index.shape for index in node.operands[2:]]
                total += self._bytes(buffer, broadcast_shape(*picks) + buffer.shape[len(picks) :])
        return total

    def state(self, recurrence: _Recurrence) -> list[Value]:
        """The buffers that each step mostly rewrites. A history, to which it only adds, is its own checkpoint."""
        body = recurrence.loop.body
        return [x for x in recurrence.carried if self._bytes(x, x.shape) <= _TAPE_RATIO * self._stored(body, x)]

    def length(self, loop: Loop, state: list[Value], runs_long: bool) -> int:
        """Its entry in the plan, or zero for none."""
        inner = (self._recurrences[each] for each in _loops(loop.body) if each in self._recurrences)
        taped = {*state, *(buffer for recurrence in inner for buffer in self.state(recurrence))}
        size, stored = sum(self._bytes(x, x.shape) for x in state), sum(self._stored(loop.body, x) for x in taped)
        is_open = loop.count is None or upper_bound(loop.count, self._integers.__contains__) is None
        steps = max(_TYPICAL_LONG_COUNT, 2 * _LONG_RUN // max(stored, 1)) if is_open else self._value(loop.count)
        if steps * stored <= _LONG_RUN or steps < _TYPICAL_COUNT:
            return 0
        if is_open or loop.running:
            if stored < _LEAST_WATCHED:
                return 0
            if not runs_long and stored < _ALWAYS_SPLIT:
                return -_power_of_two(max(_LONG_RUN / stored, _TYPICAL_COUNT))
        length = _power_of_two(math.sqrt(steps * size / (_TAPE_RATIO * stored)))
        # Short blocks spare little and copy the state often, so they wait until memory matters more than time.
        return length if length >= _SHORT_BLOCK or steps * stored > _SHORT_BLOCK * _LONG_RUN else 0


def _power_of_two(number: float) -> int:
    """So that runs of similar sizes share their code."""
    return 1 << max(int(math.log2(number)), 0)


def _watch(loop: Loop, most: int) -> None:
    emit = Writer(loop.site)
    emit.op("require", emit("less", loop.index, emit.number(most, INT)), error=LongRun, message="", assumed=False)
    loop.body[:0] = emit.block


def _split(loop: Loop, state: list[Value], length: int) -> None:
    """In place: `loop` becomes the loop over the blocks."""
    emit, count = Writer(loop.site), loop.count
    blocks = None if count is None else sizes.floor_divide(count + length - 1, length)
    block = Value((), INT, 0, None if blocks is None else blocks - 1)
    own = {buffer: emit("alloc", emit.load(buffer), shape=buffer.shape) for buffer in state}
    with emit.loop(length if count is None else sizes.minimum(length, count - symbol(block) * length)) as step:
        emit.block += [Op("size", (), (loop.index,), {"dim": symbol(block) * length + step}), *loop.body]
    inner = emit.block[-1]
    assert isinstance(inner, Loop)
    inner.running = loop.running
    for node in walk([inner]):
        if isinstance(node, Op):
            node.operands = tuple(own.get(operand, operand) for operand in node.operands)
        elif isinstance(node, Loop) and node.running:
            node.running = own.get(node.running, node.running)
    for buffer, copy in own.items():
        emit.store(buffer, emit.load(copy))
    loop.index, loop.count, loop.body, loop.is_checkpointed = block, blocks, emit.block, True
