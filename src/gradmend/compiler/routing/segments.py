"""Cuts a stretch out of a graph, to run on the host while the rest stays in the framework."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gradmend.compiler.backends.cpu import Program
from gradmend.compiler.backends.cpu.bound import BoundProgram, Extent, Source
from gradmend.compiler.backends.framework.drops import drops
from gradmend.compiler.ir.graph import Block, Graph, Op, Value, free_values, ops_in, reads, walk, whole
from gradmend.compiler.ir.ops.calls import Arrays, Pullback, Routine
from gradmend.compiler.ir.sizes import symbol, values_in
from gradmend.compiler.transforms.activity import varied
from gradmend.compiler.transforms.simplify import written_in


def _snapshot(buffer: Value) -> Op:
    return Op("load", (buffer,), (Value(buffer.shape, buffer.dtype),), {"index": whole(buffer.shape)})


def _filled(buffer: Value, contents: Value) -> Op:
    return Op("alloc", (contents,), (buffer,), {"shape": buffer.shape})


class Segment(Routine):
    """A part of a graph, as machine code."""

    is_differentiable = True

    def __init__(self, bound: BoundProgram) -> None:
        super().__init__("machine code")
        self._bound, self.is_ordered = bound, bound.is_ordered
        self.may_drop = any(not isinstance(node, Op) or drops(node) for node in walk(bound.program.graph.body))

    def __call__(self, operands: Arrays) -> tuple[Arrays, Pullback]:
        results, pullback = self._bound(operands)
        if self._bound.has_pullback:
            return results, pullback
        floats = [place for place, operand in enumerate(operands) if operand.dtype.kind == "f"]

        def of_gradients(cotangents: Arrays) -> list[np.ndarray | None]:
            found, _ = self._bound.adjoint(floats)([*operands, *cotangents])
            return list(map(dict(zip(floats, found, strict=True)).get, range(len(operands))))

        return results, of_gradients

    def tangents(
        self, emit: Any, operands: Sequence[Value], results: Sequence[Value], tangents: Sequence[Value | None]
    ) -> Sequence[Value | None]:
        given = {place: tangent for place, tangent in enumerate(tangents) if tangent is not None}
        routine = Segment(self._bound.repeatable().tangent(list(given)))
        types = tuple((y.shape, y.dtype) for y in results if y.kind == "float")
        found = iter(emit.op("call", *operands, *given.values(), routine=routine, types=types))
        return [next(found) if y.kind == "float" else None for y in results]

    def for_frameworks(self) -> BoundProgram:
        return self._bound


def wiring(part: Graph) -> tuple[tuple[Value, ...], list[Source]]:
    """The call's operands, and the source of each of the program's arguments. Shapes give most sizes."""
    extents = {dim: Extent(n, axis) for n, x in enumerate(part.inputs) for axis, dim in enumerate(x.shape)}
    operands = (*part.inputs, *(size for size in part.sizes if symbol(size) not in extents))
    sizes = [extents[symbol(size)] if symbol(size) in extents else operands.index(size) for size in part.sizes]
    return operands, [*sizes, *range(len(part.inputs))]


def part_of(nodes: Block, free: Sequence[Value], constants: Mapping[Value, Op]) -> tuple[Graph, Block]:
    """`nodes` as a graph with no outputs yet, and the loads that give it the contents of the `free` buffers."""
    part = Graph(body=[constants[value] for value in free if value in constants])
    arrays = [
        value for value in free if value not in constants and (value.shape or value.kind != "int" or value.is_buffer)
    ]
    in_shapes = [size for value in arrays for dim in value.shape for size in values_in(dim)]
    part.sizes = list(dict.fromkeys([*(v for v in free if v not in constants and v not in arrays), *in_shapes]))
    before: Block = []
    for value in arrays:
        given = value
        if value.is_buffer:
            before.append(snapshot := _snapshot(value))
            part.body.append(_filled(value, given := snapshot.result))
        part.inputs.append(given)
    part.body += nodes
    return part, before


def outlined(graph: Graph, nodes: Block, compile_: Callable[[Graph], Program]) -> Block:
    """What replaces a stretch of one of the graph's blocks: one `call`, with the loads and stores around it."""
    active, inside = varied(graph.body, set(graph.inputs) - graph.constant), set(walk(nodes))
    free = free_values(nodes)
    part, before = part_of(nodes, free, {op.result: op for op in ops_in(graph.body) if op.name == "const"})
    contents = {op.result: op.operands[0] for op in ops_in(before)}
    arrays = [contents.get(value, value) for value in part.inputs]
    part.constant = {given for given, value in zip(part.inputs, arrays, strict=True) if value not in active}

    later = {*graph.outputs, *(value for node in walk(graph.body) if node not in inside for value in reads(node))}
    # The next iteration of a loop around the stretch may read what it writes.
    later.update(() if nodes[0] in graph.body else arrays)
    made = [result for node in nodes if isinstance(node, Op) for result in node.results]
    after: Block = []
    for value in (value for value in (*made, *(v for v in arrays if v in written_in(nodes))) if value in later):
        if not value.is_buffer:
            part.outputs.append(value)
            continue
        part.body.append(snapshot := _snapshot(value))
        part.outputs.append(snapshot.result)
        store = Op("store", (value, snapshot.result), (), snapshot.params)
        after.append(_filled(value, snapshot.result) if value in made else store)
    operands, arguments = wiring(part)
    routine = Segment(BoundProgram.of(compile_(part), arguments))
    params = {"routine": routine, "types": tuple((x.shape, x.dtype) for x in part.outputs)}
    call = Op("call", operands, tuple(part.outputs), params, nodes[0].site)
    return [*before, call, *after]
