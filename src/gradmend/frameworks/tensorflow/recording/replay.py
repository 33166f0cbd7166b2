"""Runs a recorded step again, op by op and on copies of the variables, to see every value and every gradient."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import backprop, context, execute, record

from gradmend.diagnose.flow import Flow, Node
from gradmend.frameworks.tensorflow.recording import graphs, kinds, norms, variables
from gradmend.frameworks.tensorflow.recording.ask import Ask
from gradmend.frameworks.tensorflow.recording.builder import FlowBuilder
from gradmend.frameworks.tensorflow.recording.log import is_stateful
from gradmend.frameworks.tensorflow.recording.scene import CALL, RULE, Op, Scene, Value

_MOST_NODES = 500_000
_SEEDS = {"seed": 1, "seed2": 0x6AD3E4D}  # a kernel of our own, so that the user's random stream stays put
_HARMLESS = ("Random", "Multinomial", "TruncatedNormal", "ParameterizedTruncated", "LookupTableFind", "CheckNumerics")


def can_repeat(op_type: str) -> bool:
    """Whether running the op again gives its outputs, and changes nothing but variables."""
    if op_type in kinds.CALLBACKS or op_type.startswith(("OptionalGetValue", "Placeholder")):
        return False
    if not is_stateful(op_type) or op_type.startswith(_HARMLESS):
        return True
    return op_type in kinds.READS | kinds.SHAPE_ONLY | graphs.CALLS | graphs.BRANCHES | graphs.LOOPS or (
        kinds.is_write(op_type) and op_type != "MakeIterator"
    )


@contextmanager
def aside(scene: Scene) -> Iterator[None]:
    """For eager ops that neither the record nor the user's tapes may see."""
    with scene.quiet(), context.eager_mode(), record.stop_recording():
        yield


class Scratch:
    """Copies of variables, made as they are needed."""

    def __init__(self, snapshot: Mapping[int, Any]) -> None:
        self.snapshot = snapshot
        self._copies: dict[int, Any] = {}

    def handle(self, key: int, real: Any) -> Any:
        if key not in self._copies:
            value = self.snapshot[key] if key in self.snapshot else variables.read(real)
            self._copies[key] = None if value is None else variables.make(value)
        return None if self._copies[key] is None else self._copies[key].handle


class Replay(FlowBuilder):
    def __init__(self, scene: Scene, ask: Ask, known: Mapping[int, Any], scratch: Scratch) -> None:
        super().__init__(scene, ask)
        self._known, self._scratch = known, scratch
        self._values: dict[Node, Any] = {}
        self._stale: set[Node] = set()
        self._real: dict[Node, Any] = {}
        self._steps: list[tuple[Op, Any, list[Node], list[Node]]] = []

    def value(self, tensor: Any) -> Any:
        """What a tensor of the request's own graph came to."""
        node = self.names.get(tensor._id)
        return None if node is None else self._values.get(node)

    def leaf(self, node: Node, value: Value) -> None:
        known = self._known.get(value.id)
        if value.dtype != tf.resource:
            self._values[node] = known
            return
        key = value.id if known is None else known._id
        self._real[node], self._values[node] = known, self._scratch.handle(key, known)
        if key in self._scratch.snapshot:
            self._stale.add(node)

    def apply(self, op: Op, inputs: list[Node], taped: bool) -> list[Node]:
        if len(self.flow.nodes) > _MOST_NODES:
            return [self.add(op.type, op.place, value.dtype) for value in op.outputs]
        return super().apply(op, inputs, taped or op.type == CALL)

    def branch(self, op: Op, bodies: list[Any], inputs: list[Node], taped: bool) -> list[Node]:
        choice = self._values.get(inputs[0])
        if choice is None:
            return self.plain(op, inputs, taped)
        return self.inline(bodies[min(int(choice), len(bodies) - 1)], inputs[1:], taped)

    def loop(self, op: Op, inputs: list[Node], taped: bool) -> list[Node]:
        test, body = graphs.body(op.staged, "cond"), graphs.body(op.staged, "body")
        while test and (goes_on := self._values.get(self.inline(test, inputs, taped)[0])) is not None:
            if not goes_on:
                return inputs
            inputs = self.inline(body, inputs, taped)
        return [self.add(op.type, op.place, value.dtype) for value in op.outputs]

    def plain(self, op: Op, inputs: list[Node], taped: bool) -> list[Node]:
        outputs = super().plain(op, inputs, taped)
        if op.type in kinds.VARIABLES and op.outputs[0].dtype == tf.resource:
            self.leaf(outputs[0], op.outputs[0])
            return outputs
        attrs = op.attrs if op.staged is None else _attributes(op.staged)
        for node, value in zip(outputs, self._compute(op, attrs, inputs), strict=False):
            self._values.setdefault(node, value)
        self._steps.append((op, attrs, inputs, outputs))
        return outputs

    def _read(self, node: Node) -> Node:
        return node  # a replay follows values and gradients, and neither passes through a write

    def _compute(self, op: Op, attrs: Any, inputs: list[Node]) -> Sequence[Any]:
        given = [self._values.get(node) for node in inputs]
        held = [self._known.get(value.id) for value in op.outputs]
        if op.type == RULE:
            return [given[index] if given[index] is not None else held[index] for index in range(op.detail.results)]
        if any(value is not None for value in held) and self._stale.isdisjoint(inputs):
            return held
        if op.type.startswith("LookupTableFind"):
            given[0] = self._real.get(inputs[0])
        if op.type == "PlaceholderWithDefault":
            return given
        if any(value is None for value in given) or not can_repeat(op.type):
            return []
        try:
            if op.type == "Const":
                return [tf.constant(tf.make_ndarray(op.attr("value")), op.outputs[0].dtype)]
            kind = op.type.encode()
            return execute.quick_execute(kind, len(op.outputs), given, attrs, context.context()) or []
        except (tf.errors.OpError, TypeError, ValueError):
            return []

    def measure(self) -> Flow | None:
        flow = self.finish()
        losses = [self._values.get(loss) for loss in flow.losses]
        if any(loss is None for loss in losses):
            return None
        for node, value in self._values.items():
            if value is not None and kinds.is_float(value.dtype):
                size = _largest(value)
                node.finite, node.zero = math.isfinite(size), size == 0
                if node.op == "ReadVariableOp":
                    node.inputs[0].origin.finite, node.inputs[0].origin.zero = node.finite, node.zero
        flow.loss = max(map(_largest, losses), default=0.0)
        gradients: dict[Node, Any] = {}
        for index, (node, loss) in enumerate(zip(flow.losses, losses, strict=True)):
            _accumulate(gradients, node, self._seed(index, loss))
        for op, attrs, inputs, outputs in reversed(self._steps):
            own = outputs[: op.detail.results] if op.type == RULE else outputs
            upstream = [None if node in inputs else gradients.pop(node, None) for node in own]
            if any(gradient is not None for gradient in upstream):
                self._pass_back(op, attrs, inputs, own, upstream, gradients)
        for node, gradient in gradients.items():
            node.gradient = _largest(gradient)
        return flow

    def _seed(self, index: int, loss: Any) -> Any:
        if self._ask.jacobian:  # the outputs of a softmax sum to one
            return tf.cast(np.random.default_rng(0).uniform(0.5, 1.5, tuple(loss.shape)), loss.dtype)
        seed = self._ask.seeds[index] if index < len(self._ask.seeds) else None
        seed = self.value(seed) if tf.is_symbolic_tensor(seed) else seed
        return tf.ones_like(loss) if seed is None else tf.ones_like(loss) * tf.cast(seed, loss.dtype)

    def _pass_back(
        self, op: Op, attrs: Any, inputs: list[Node], outputs: list[Node], upstream: list[Any], sums: dict[Node, Any]
    ) -> None:
        live = [node for node, gradient in zip(outputs, upstream, strict=True) if gradient is not None]
        for node, gradient in zip(outputs, upstream, strict=True):
            node.gradient = None if gradient is None else _largest(gradient)
        if op.type == RULE:
            inputs = [*inputs[op.detail.results :], *inputs[:1]]
        if op.type in ("Sqrt", "Acos", "Asin") and outputs[0].finite and not math.isfinite(outputs[0].gradient or 0):
            slope = self._derivative(op, attrs, inputs, outputs, [tf.ones_like(upstream[0])])[0]
            outputs[0].steep = not math.isfinite(_largest(slope))
        passed = self._derivative(op, attrs, inputs, outputs, upstream)
        for index, (node, gradient) in enumerate(zip(inputs, passed, strict=False)):
            edges = [edge for output in live for edge in _edges(op, output, node, index) if edge.cut is None]
            if gradient is not None and edges:
                gradient = tf.convert_to_tensor(gradient)
                _accumulate(sums, node, gradient)
                for edge in edges:
                    edge.gradient = _largest(gradient)

    def _derivative(
        self, op: Op, attrs: Any, inputs: list[Node], outputs: list[Node], upstream: list[Any]
    ) -> list[Any]:
        given, results = [self._values.get(node) for node in inputs], [self._values.get(node) for node in outputs]
        if op.type in ("ReadVariableOp", "Identity", "IdentityN"):
            return upstream
        if op.noisy:
            return [tf.zeros_like(upstream[0])]
        size = np.max([_largest(gradient) for gradient in upstream if gradient is not None])
        if op.type != RULE and graphs.override(op.staged) is not None:
            return [_filled(value, size) for value in given]
        stand_ins = [_filled(value, size) for value in given] if op.type == RULE or not can_repeat(op.type) else None
        if op.type == RULE and stand_ins is not None:
            for index, returned in enumerate(op.detail.returned[: len(given) - 1]):
                exact = _filled(given[index], returned) if isinstance(returned, float) else None
                exact = self.value(returned) if tf.is_symbolic_tensor(returned) else exact
                stand_ins[index] = exact if _fits(exact, stand_ins[index]) else stand_ins[index]
        if stand_ins is not None:
            return stand_ins
        try:
            if op.type not in ("SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits"):
                upstream = [tf.zeros_like(r) if g is None else g for g, r in zip(upstream, results, strict=True)]
            found = backprop._gradient_function(op.type, attrs, len(given), given, results, upstream, None, "")
            return list(found) if isinstance(found, (list, tuple)) else [found]
        except Exception:  # gradient functions raise all sorts; an unknown op is taken to pass its gradient on
            return [_filled(value, size) for value in given]


def _edges(op: Op, output: Node, origin: Node, index: int) -> list[Any]:
    edges = output.inputs if op.type.startswith("Identity") else output.inputs[index : index + 1]
    return [edge for edge in edges if edge.origin is origin]


def _fits(gradient: Any, like: Any) -> bool:
    return gradient is not None and like is not None and gradient.shape == like.shape


def _filled(like: Any, size: float) -> Any:
    if like is not None and like.dtype == tf.resource:
        like = variables.read(like)
    if like is None or not like.dtype.is_floating:
        return None
    # Uneven, because a softmax or a normalisation upstream would cancel a constant.
    return tf.cast(size * np.random.default_rng(0).uniform(0.5, 1.0, tuple(like.shape)), like.dtype)


def _accumulate(sums: dict[Node, Any], node: Node, gradient: Any) -> None:
    sums[node] = gradient if node not in sums else tf.raw_ops.AddN(inputs=[sums[node], gradient])


def _largest(tensor: Any) -> float:
    if tensor.dtype == tf.variant:  # a list of tensors
        return _largest_in_list(tensor)
    array = np.abs(tensor._numpy_internal())
    return float(array.astype(np.float32).max() if array.itemsize == 2 else array.max()) if array.size else 0.0


def _largest_in_list(handle: Any) -> float:
    for dtype in (tf.float32, tf.float64, tf.float16, tf.bfloat16):
        try:
            stacked = tf.raw_ops.TensorListStack(input_handle=handle, element_shape=-1, element_dtype=dtype)
        except tf.errors.OpError:
            continue
        return norms.of_array(stacked._numpy_internal())
    return 1.0


def _attributes(op: Any) -> tuple[Any, ...]:
    """A staged op's attributes, in the form that eager execution takes."""
    found: list[Any] = []
    for attribute in op.op_def.attr:
        if attribute.type not in ("func", "list(func)", "tensor"):
            is_seed = attribute.name in _SEEDS and op.op_def.is_stateful
            found += [attribute.name, _SEEDS[attribute.name] if is_seed else _plain(op.get_attr(attribute.name))]
    return tuple(found)


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, tf.DType):
        return value.as_datatype_enum
    if hasattr(value, "unknown_rank"):
        return None if value.unknown_rank else [None if dim.size < 0 else dim.size for dim in value.dim]
    return value
