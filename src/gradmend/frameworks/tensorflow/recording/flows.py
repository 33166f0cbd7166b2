"""Gathers what came before a request, eager or staged, and builds or replays its flow."""

import heapq
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from gradmend.diagnose.flow import Edge, Flow
from gradmend.frameworks.tensorflow.recording import graphs
from gradmend.frameworks.tensorflow.recording.ask import Ask
from gradmend.frameworks.tensorflow.recording.builder import FlowBuilder
from gradmend.frameworks.tensorflow.recording.log import Log
from gradmend.frameworks.tensorflow.recording.replay import Replay, Scratch, aside
from gradmend.frameworks.tensorflow.recording.scene import EXIT, Scene, Value


def is_recorded(log: Log, ask: Ask) -> bool:
    return ask.graph is not None or (log.on and ask.tape is not None and ask.tape.epoch == log.epoch)


def build(scene: Scene, log: Log, ask: Ask, history: bool = False) -> FlowBuilder | None:
    """With `history`, a staged request is also followed back into the code that called its function."""
    if not is_recorded(log, ask):
        return None
    builder = FlowBuilder(scene, ask)
    with scene.quiet():
        if ask.graph is None:
            builder.run(log.ops[: ask.forward], builder.names)
        else:
            nest = [ask.graph]
            while history and getattr(nest[-1], "building_function", False):
                nest.append(nest[-1].outer_graph)
            builder.run(list(log.ops) if history else (), builder.names)
            for graph in reversed(nest):
                _enter(builder, graph, history)
                ops = graphs.read(graph, ask.forward if graph is ask.graph else None)
                exits = getattr(graph, "_gradmend_exits", ()) if history else ()
                builder.run(heapq.merge(ops, exits, key=lambda op: op.time), builder.names)
        builder.finish()
    return builder


def flow(scene: Scene, log: Log, ask: Ask, history: bool = False) -> Flow | None:
    builder = build(scene, log, ask, history)
    return builder.flow if builder else None


def _enter(builder: FlowBuilder, graph: Any, history: bool) -> None:
    names = builder.names
    for outer, inner in graphs.captures(graph):
        outer = outer if history else graphs.origin(outer)
        builder.bind(inner._id, builder.node(Value(outer._id, outer.dtype), names, graphs.place(inner.op)), names)
    given = getattr(graph, "_gradmend_arguments", ()) if history else ()
    slots = [op.outputs[0] for op in graph.get_operations()[: 4 * len(given)] if op.type == "Placeholder"]
    for value, inner in zip(given, slots, strict=False):
        if value.id in names and value.dtype == inner.dtype != tf.resource:
            node = builder.add("Identity", graphs.place(inner.op), inner.dtype, [Edge(names[value.id])])
            builder.taped.pass_in(names[value.id], node)
            builder.bind(inner._id, node, names)


def measure_eager(scene: Scene, log: Log, ask: Ask, snapshot: Mapping[int, Any]) -> Flow | None:
    if ask.tape is None or not is_recorded(log, ask):
        return None
    with aside(scene):
        replay = Replay(scene, ask, ask.tape.held, Scratch(snapshot))
        serial = ask.tape.serial
        replay.run((op for op in log.ops[: ask.forward] if serial in op.tapes and op.type != EXIT), replay.names, True)
        return replay.measure()


def replay_graph(scene: Scene, ask: Ask, known: Mapping[int, Any], scratch: Scratch, whole: bool) -> Replay:
    """Run the request's graph as far as its gradients or, to move the copies of the variables on, to its end."""
    outside = {inner._id: graphs.origin(outer) for outer, inner in graphs.captures(ask.graph)}
    values = {**known, **{key: outer for key, outer in outside.items() if not tf.is_symbolic_tensor(outer)}}
    replay = Replay(scene, ask, values, scratch)
    for tensor in getattr(ask.graph, "inputs", ()):
        place = graphs.place(tensor.op)
        replay.bind(tensor._id, replay.node(Value(tensor._id, tensor.dtype), replay.names, place), replay.names)
    for key, outer in outside.items():
        if key in replay.names:
            replay.bind(outer._id, replay.names[key], replay.names)
    replay.run(graphs.read(ask.graph, None if whole else ask.end), replay.names, True)
    return replay


def ancestors(tensors: Sequence[Any], passes: Any = lambda op: True) -> set[Any]:
    """The ops that these tensors or ops depend on, not looking behind those that `passes` refuses."""
    pending = [getattr(tensor, "op", tensor) for tensor in tensors]
    seen = set(pending)
    while pending:
        op = pending.pop()
        fresh = {*(tensor.op for tensor in op.inputs), *op.control_inputs} - seen if passes(op) else set()
        seen |= fresh
        pending += fresh
    return seen
