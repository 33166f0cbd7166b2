"""Cuts a stretch out of a graph's top level, to run on the host while the rest stays in the framework."""

from collections.abc import Callable

from gradmend.compiler.backend import HostFunction
from gradmend.compiler.ir.graph import Block, Graph, Op, Value, free_values, ops_in, whole
from gradmend.compiler.ir.sizes import values_in
from gradmend.compiler.transforms.simplify import written_in


def _snapshot(buffer: Value) -> Op:
    return Op("load", (buffer,), (Value(buffer.shape, buffer.dtype),), {"index": whole(buffer.shape)})


def _filled(buffer: Value, contents: Value) -> Op:
    return Op("alloc", (contents,), (buffer,), {"shape": buffer.shape})


def _differentiated(graph: Graph) -> set[Value]:
    """The floats that a gradient may be wanted for."""
    active = {value for value in graph.inputs if value not in graph.constant}
    while True:
        known = len(active)
        for op in ops_in(graph.body):
            if op.name == "external" or (op.name != "stop_gradient" and not active.isdisjoint(op.operands)):
                targets = op.operands[:1] if op.name in ("store", "scatter") else op.results
                active.update(value for value in targets if value.kind == "float")
        if len(active) == known:
            return active


def outlined(graph: Graph, start: int, stop: int, compile_: Callable[[Graph], HostFunction]) -> Block:
    """What replaces `graph.body[start:stop]`: one `host` op, with the loads and stores around it."""
    nodes, active = graph.body[start:stop], _differentiated(graph)
    constants = {op.result: op for op in graph.body[:start] if isinstance(op, Op) and op.name == "const"}
    free = free_values(nodes)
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
        part.constant |= set() if value in active else {given}
    part.body += nodes

    later = {*graph.outputs, *free_values(graph.body[stop:])}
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
    call = Op("host", (*part.sizes, *part.inputs), tuple(part.outputs), {"function": compile_(part)}, nodes[0].site)
    return [*before, call, *after]
