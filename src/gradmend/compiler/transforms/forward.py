"""Forward mode as a pass: each active op is followed by the ops that give its tangents.

A tangent has its value's shape and then the axes in `directions`: none, or one along which several tangents lie
side by side. With that axis last, indices, axis numbers and broadcasting mean the same for a tangent as for its value.

As in reverse mode, a tie takes the branch that the value took, and a zero beside an infinity gives zero.
"""

from __future__ import annotations

import string
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial, reduce
from typing import Any

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.ir.graph import Block, Graph, Op, Value, blocks_of, whole, written_by
from gradmend.compiler.ir.ops.elementwise import ELEMENTWISE
from gradmend.compiler.ir.ops.terms import Namespace
from gradmend.compiler.ir.sizes import Shape, maximum, product
from gradmend.compiler.ir.types import CASTS
from gradmend.compiler.transforms.activity import active
from gradmend.compiler.transforms.batching import hoist_invariants
from gradmend.compiler.transforms.matrix_tangents import MATRIX_TANGENTS
from gradmend.compiler.transforms.simplify import simplify
from gradmend.compiler.transforms.writer import Copier, Writer

# The tangent of these is the same op on the tangents. Of reductions and scans, that holds for sums.
_LINEAR = {"alloc", "load", "store", "gather", "scatter", "reduce", "scan"}
_LINEAR |= {"broadcast", "reshape", "transpose", "concatenate"}
_STEPS = {"prod": "multiply", "max": "maximum", "min": "minimum"}


class _Forward:
    def __init__(self, active: set[Value], seeds: Mapping[Value, Value], directions: Shape) -> None:
        self.active, self.tangents, self.directions = active, dict(seeds), directions
        self.emit = Writer()

    def of(self, x: Value) -> Value:
        return self.tangents.get(x) or self.emit.zeros(x.shape + self.directions, x.dtype)

    def block(self, block: Block) -> None:
        outer, self.emit = self.emit, Writer()
        for node in block:
            self.emit.block.append(node)
            self.emit.site = node.site
            for inner in blocks_of(node):
                self.block(inner)
            if isinstance(node, Op) and not self.active.isdisjoint(node.results or [written_by(node)]):
                made = zip(node.results, self._rule(node), strict=False)
                self.tangents.update((result, tangent) for result, tangent in made if tangent)
        block[:], self.emit = self.emit.block, outer

    def _rule(self, op: Op) -> Sequence[Value | None]:
        if op.name in ELEMENTWISE:
            return [self._elementwise(op)]
        if op.name in ("reduce", "scan") and op.params["how"] != "sum":
            is_search = op.name == "reduce" and op.params["how"] != "prod"
            return [(self._extreme if is_search else self._recurrence)(op, op.operands[0], **op.params)]
        if op.name == "contract":
            return [self._contract(op.operands[0], op.operands[1], **op.params)]
        if op.name in MATRIX_TANGENTS:
            return self._in_turn(op, MATRIX_TANGENTS[op.name])
        if op.name == "call":
            return self._in_turn(op, op.params["routine"].tangents) if op.params["routine"].is_differentiable else []
        if op.name in _LINEAR:
            return self._linear(op)
        raise Unsupported("there is no forward derivative for this call", op.site)

    def _linear(self, op: Op) -> Sequence[Value]:
        if (buffer := written_by(op)) and buffer not in self.tangents:
            raise Unsupported("a function that is differentiated writes to an array from outside it", op.site)
        operands = [self.of(x) if x.kind == "float" else x for x in op.operands]
        return self.emit.op(op.name, *operands, **_with_directions(op, self.directions))

    def _for_each_direction(self, x: Value) -> Value:
        return self.emit.reshape(x, x.shape + (1,) * len(self.directions)) if x.shape else x

    def _elementwise(self, op: Op) -> Value:
        emit, y, primitive = self.emit, op.result, ELEMENTWISE[op.name]
        if op.name in CASTS.values():
            return emit(op.name, self.of(op.operands[0]))
        numbers: dict[Value, float] = {}

        def number(given: float) -> Value:
            numbers[made := emit.number(given, y.dtype)] = given
            return made

        terms = []
        for x, rule in zip(op.operands, primitive.partials, strict=True):
            if rule and x in self.tangents:
                slope, tangent = Namespace(emit, number).evaluate(rule, y, *op.operands), self.tangents[x]
                if primitive.selects:
                    terms.append(emit("where", self._for_each_direction(slope), tangent, number(0)))
                elif slope in numbers:
                    terms.append(tangent if numbers[slope] == 1 else emit("multiply", tangent, slope))
                else:
                    terms.append(emit("strong_multiply", tangent, self._for_each_direction(slope)))
        return emit.broadcast(reduce(partial(emit, "add"), terms or [number(0)]), y.shape + self.directions)

    def _contract(self, a: Value, b: Value, spec: str) -> Value:
        left, right, result = spec.replace("->", ",").split(",")
        more = next(letter for letter in string.ascii_letters if letter not in spec) * len(self.directions)
        terms = []
        if a in self.tangents:
            terms.append(self.emit("contract", self.of(a), b, spec=f"{left}{more},{right}->{result}{more}"))
        if b in self.tangents:
            terms.append(self.emit("contract", a, self.of(b), spec=f"{left},{right}{more}->{result}{more}"))
        return reduce(partial(self.emit, "add"), terms)

    def _extreme(self, op: Op, x: Value, how: str, axes: tuple[int, ...]) -> Value:
        emit, kept = self.emit, op.result.shape
        first = emit("argreduce", _merged_in_front(emit, x, axes), how=how, axis=0)
        places = [
            emit.reshape(emit("iota", size=size), (size, *[1] * (len(kept) - axis - 1)))
            for axis, size in enumerate(kept)
        ]
        return emit("gather", _merged_in_front(emit, self.of(x), axes), first, *places)

    def _recurrence(self, op: Op, x: Value, how: str, axis: int = 0, axes: tuple[int, ...] | None = None) -> Value:
        """A product or a running extreme, spelt as the loop of elementwise steps that it is."""
        emit = Writer(op.site)
        if axes is None:
            running = emit("alloc", x, shape=x.shape)
            with emit.loop(maximum(x.shape[axis] - 1, 0)) as done:
                step = emit(_STEPS[how], emit.load(running, axis, done), emit.load(x, axis, done + 1))
                emit.store(running, step, axis, done + 1)
        else:
            rows = _merged_in_front(emit, x, axes)
            running = emit("alloc", emit.number(1, x.dtype), shape=op.result.shape)
            with emit.loop(rows.shape[0]) as row:
                emit.store(running, emit(_STEPS[how], emit.load(running), emit.load(rows, 0, row)))
        result = emit.load(running)
        (tangent,) = add_tangents(emit.block, {x: self.of(x)}, [result], self.directions)
        self.emit.block += emit.block
        return tangent

    def _in_turn(self, op: Op, rule: Callable[..., Sequence[Value | None]]) -> Sequence[Value | None]:
        """A rule for one tangent, applied to each direction."""
        emit = self.emit
        given = [self.of(x) if x.kind == "float" else None for x in op.operands]
        if not self.directions:
            return rule(emit, op.operands, op.results, given)
        stacks = [emit.buffer(y.shape + self.directions, y.dtype) if y in self.active else None for y in op.results]
        with emit.loop(*self.directions) as direction:
            found = rule(emit, op.operands, op.results, [each and emit.load(each, -1, direction) for each in given])
            for stack, tangent in zip(stacks, found, strict=True):
                if stack and tangent:
                    emit.store(stack, tangent, -1, direction)
        hoist_invariants(emit.block)
        return [stack and emit.load(stack) for stack in stacks]


def _merged_in_front(emit: Writer, x: Value, axes: tuple[int, ...]) -> Value:
    rest = [axis for axis in range(len(x.shape)) if axis not in axes]
    moved = emit("transpose", x, axes=(*sorted(axes), *rest))
    return emit.reshape(moved, (product(moved.shape[: len(axes)]), *moved.shape[len(axes) :]))


def _with_directions(op: Op, directions: Shape) -> dict[str, Any]:
    """The parameters of a linear op, for its tangent."""
    params = dict(op.params)
    if "shape" in params:
        params["shape"] += directions
    if "index" in params:
        params["index"] += whole(directions)
    if op.name == "transpose":
        params["axes"] += (len(op.result.shape),) * len(directions)
    return params


def add_tangents(
    block: Block, seeds: Mapping[Value, Value], results: Sequence[Value], directions: Shape
) -> list[Value]:
    """Extends `block` in place to give the tangents of `results`, from the tangents that `seeds` has."""
    forward = _Forward(active(block, seeds, results), seeds, directions)
    forward.block(block)
    tangents = list(map(forward.of, results))
    block += forward.emit.block
    return tangents


def jvp(graph: Graph, varied: Collection[int], directions: Shape = ()) -> Graph:
    """The graph that also takes a tangent for each input at `varied`, and also gives one for each float output."""
    graph = Copier().graph(graph)
    sources = [graph.inputs[place] for place in varied]
    seeds = {x: Value(x.shape + directions, x.dtype) for x in sources}
    graph.outputs += add_tangents(graph.body, seeds, [y for y in graph.outputs if y.kind == "float"], directions)
    graph.inputs += seeds.values()
    simplify(graph)
    return graph
