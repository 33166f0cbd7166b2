"""Notes where each op of a graph was made, and reads graphs back as the ops of the record."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import tensorflow as tf

from gradmend._usercode import is_user_file
from gradmend.diagnose import stacks
from gradmend.diagnose.flow import Place, Position
from gradmend.frameworks.tensorflow.recording import generated, kinds
from gradmend.frameworks.tensorflow.recording.scene import RULE, Op, Scene, clock, values

CALLS = {"PartitionedCall", "StatefulPartitionedCall"}
BRANCHES = {"If", "StatelessIf", "Case", "StatelessCase"}
LOOPS = {"While", "StatelessWhile"}
_KEPT_AS = {"then_branch": "_true_graph", "else_branch": "_false_graph", "body": "_body_graph", "cond": "_cond_graph"}


def install(scene: Scene) -> None:
    wrap = scene.session.hooks.wrap
    wrap(
        "tensorflow.python.framework.ops:Graph._create_op_helper", partial(_on_create, scene), "the tape of staged ops"
    )
    wrap("tensorflow.python.autograph.impl.api:_convert_actual", partial(_on_convert, scene), "lines under AutoGraph")


def _on_create(scene: Scene, original: Callable[..., Any], graph: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
    with scene.session.guard:
        op._gradmend = (stacks.here(), scene.open_tapes(), next(clock))
    return original(graph, op, *args, **kwargs)


def _on_convert(scene: Scene, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    converted = original(*args, **kwargs)
    with scene.session.guard:
        generated.register(converted.__code__.co_filename, converted.ag_source_map)
    return converted


def place(op: Any) -> Place:
    return _tag(op)[0]


def _tag(op: Any) -> tuple[Place, tuple[int, ...], int]:
    tag: tuple[Place, tuple[int, ...], int] | None = getattr(op, "_gradmend", None)
    if tag is not None:
        return tag
    # It was traced before the session began, or loaded from a file.
    frames = (frame for frame in reversed(op.traceback or ()) if is_user_file(frame.filename))
    own = (frame for frame in frames if not os.path.basename(frame.filename).startswith("__autograph"))
    return Place(tuple(Position(frame.filename, frame.lineno, frame.name) for frame in own)), (), 0


def override(op: Any) -> str | None:
    """The name of the gradient that `gradient_override_map` gave a staged op."""
    try:
        return None if op is None else str(op.get_attr("_gradient_op_type").decode())
    except ValueError:
        return None


def size(graph: Any) -> int:
    return int(graph.num_operations())


def read(graph: Any, count: int | None = None) -> Iterator[Op]:
    """The graph's ops, or the first `count`, in the order in which they were made."""
    for op in islice(graph.get_operations(), count):
        where, tapes, time = _tag(op)
        rule = getattr(op, "_gradmend_rule", None)
        kind, outputs = op.type if rule is None else RULE, op.outputs
        noisy = kinds.is_noisy(kind, outputs)
        yield Op(kind, values(op.inputs), values(outputs), where, tapes, time, (), op, rule, noisy)


def body(op: Any, attribute: str) -> Any:
    """The graph of a function that an op calls, if Python still has it."""
    return getattr(op, _KEPT_AS.get(attribute, ""), None) or _function(op, op.get_attr(attribute).name)


def branches(op: Any) -> list[Any]:
    """In the order of the selector's values."""
    if op.type.endswith("If"):
        return [body(op, "else_branch"), body(op, "then_branch")]
    return list(getattr(op, "_branch_graphs", None) or (_function(op, each.name) for each in op.get_attr("branches")))


def _function(op: Any, name: str) -> Any:
    graph = op.graph
    while graph is not None:
        if (function := graph._get_function(name)) is not None:
            return getattr(function, "graph", None)
        graph = getattr(graph, "outer_graph", None)
    return None


def captures(graph: Any) -> list[tuple[Any, Any]]:
    """(outer tensor, inner tensor) pairs."""
    pairs = getattr(graph, "captures", ())
    return [(outer, inner) for outer, inner in pairs if isinstance(outer, tf.Tensor) and isinstance(inner, tf.Tensor)]


def origin(tensor: Any) -> Any:
    """What a tensor is a capture of, however many functions out that is."""
    while tf.is_symbolic_tensor(tensor):
        outer = next((outer for outer, inner in captures(tensor.graph) if inner is tensor), None)
        if outer is None:
            break
        tensor = outer
    return tensor
