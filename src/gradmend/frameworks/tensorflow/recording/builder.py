"""Turns recorded ops, and the graphs that they call, into one flow."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from gradmend.diagnose import host, roles
from gradmend.diagnose.flow import Cut, Edge, Exit, Flow, Node, Place, Role
from gradmend.diagnose.search import Routes
from gradmend.frameworks.tensorflow.recording import callbacks, graphs, kinds, variables
from gradmend.frameworks.tensorflow.recording.ask import Ask
from gradmend.frameworks.tensorflow.recording.scene import CALL, EXIT, RULE, Op, Scene, Value
from gradmend.frameworks.tensorflow.recording.taped import Taped

Names = dict[int, Node]
_OFF_TAPE = 3  # targets and logs are computed off the tape all the time


class FlowBuilder:
    def __init__(self, scene: Scene, ask: Ask) -> None:
        self.flow = Flow()
        self.names: Names = {}
        self._scene, self._ask = scene, ask
        self.taped = Taped(ask, self.flow)
        self._source_ids = {tensor._id for tensor in ask.tensors if tensor is not None}
        self._kept = self._source_ids | set(ask.tape.watched if ask.tape else ())
        self._written: dict[Node, Node] = {}
        self._latest: dict[str, Place] = {}
        self._constants: dict[Node, Any] = {}

    def finish(self) -> Flow:
        ask, flow = self._ask, self.flow
        flow.sources = [None if tensor is None else self.names.get(tensor._id) for tensor in ask.tensors]
        for node, source in zip(flow.sources, ask.sources, strict=True):
            if node is not None:
                node.name = source.name
                if node.role is Role.VARIABLE and source.made.stack:
                    node.place = source.made
        for loss in ask.losses:
            value = Value(-1, tf.float32) if loss is None else Value(loss._id, loss.dtype)
            flow.losses.append(self.taped.enter(self._read(self.node(value, self.names, ask.place))))
        flow.barred = self.taped.barred(self.names)
        for node, tensor in self._constants.items() if flow.exits else ():
            if tensor.dtype.is_numeric and (digest := host.digest(array := tf.get_static_value(tensor))) is not None:
                node.digest, node.coarse = digest, host.is_coarse(array)
            else:
                node.coarse = True
        return flow

    def run(self, ops: Iterable[Op], names: Names, on_tape: bool | None = None) -> None:
        """Add ops. Those of a called function are on the tape if the call is."""
        late: list[tuple[Node, int]] = []
        for op in ops:
            if op.staged is not None and op.outputs and op.outputs[0].id in names:
                continue  # an argument
            taped = self.taped.covers(op) if on_tape is None else on_tape
            if op.type == EXIT:
                self._leave(op, taped)
                continue
            inputs = [self.node(value, names, op.place) for value in op.inputs]
            if op.staged is not None:  # TensorFlow 1's control flow rewires ops to ones that are made later
                late += [
                    (node, value.id) for node, value in zip(inputs, op.inputs, strict=True) if value.id not in names
                ]
            if taped and on_tape is None:
                inputs = [self.taped.enter(node, op.time) for node in inputs]
            outputs = self.apply(op, inputs, taped)
            if not taped:
                self.taped.missed(op, inputs, outputs)
            for value, node in zip(op.outputs, outputs, strict=False):
                node.shape = node.shape or value.shape
                self.bind(value.id, node, names)
        for node, origin in late:
            node.inputs += [Edge(names[origin])] if origin in names else []

    def bind(self, key: int, node: Node, names: Names) -> None:
        names[key] = node
        if names is self.names and key in self._kept:
            self.taped.meet(key, node, key in self._source_ids)

    def node(self, value: Value, names: Names, place: Place) -> Node:
        """A tensor that no op made came from the host. Each use gets a node, as equal scalars share one tensor."""
        found = names.get(value.id)
        if found is None:
            is_variable = value.dtype == tf.resource
            found = self.add("variable" if is_variable else "constant", place, value.dtype)
            found.role, found.shape = Role.VARIABLE if is_variable else Role.CONSTANT, value.shape
            if is_variable or value.id in self._kept:
                self.bind(value.id, found, names)
            self.leaf(found, value)
        return found

    def leaf(self, node: Node, value: Value) -> None:
        tape = self._ask.tape
        if tape is not None and node.role is Role.CONSTANT and value.id in tape.held:
            self._constants[node] = tape.held[value.id]

    def add(self, name: str, place: Place, dtype: Any, inputs: Sequence[Edge] = ()) -> Node:
        return self.flow.add(Node(name, place, list(inputs), roles.role(name), dtype.base_dtype.name))

    def apply(self, op: Op, inputs: list[Node], taped: bool) -> list[Node]:
        if op.type == CALL and (taped or graphs.size(op.detail) < 200):
            return self.inline(op.detail, inputs, taped)
        if op.type in graphs.CALLS and op.staged is not None and (called := graphs.body(op.staged, "f")):
            return self.inline(called, inputs, taped)
        if op.type in graphs.BRANCHES and op.staged is not None and all(bodies := graphs.branches(op.staged)):
            return self.branch(op, bodies, inputs, taped)
        if op.type in graphs.LOOPS and op.staged is not None and graphs.body(op.staged, "body"):
            return self.loop(op, inputs, taped)
        return self.plain(op, inputs, taped)

    def inline(self, graph: Any, inputs: Sequence[Node], taped: bool) -> list[Node]:
        names = {tensor._id: node for tensor, node in zip(graph.inputs, inputs, strict=False)}
        self.run(graphs.read(graph), names, taped)
        return [self.node(Value(tensor._id, tensor.dtype), names, Place()) for tensor in graph.outputs]

    def branch(self, op: Op, bodies: list[Any], inputs: list[Node], taped: bool) -> list[Node]:
        results = [self.inline(graph, inputs[1:], taped) for graph in bodies]
        return [
            self.add(op.type, op.place, value.dtype, [Edge(node) for node in (*options, inputs[0])])
            for value, *options in zip(op.outputs, *results, strict=False)
        ]

    def loop(self, op: Op, inputs: list[Node], taped: bool) -> list[Node]:
        carried = [
            node if value.dtype == tf.resource else self.add(op.type, op.place, value.dtype, [Edge(node)])
            for node, value in zip(inputs, op.inputs, strict=True)
        ]
        results = self.inline(graphs.body(op.staged, "body"), carried, taped)
        test = graphs.body(op.staged, "cond")
        condition = self.inline(test, carried, taped)[:1] if test else []
        outputs = []
        for before, after, value in zip(carried, results, op.outputs, strict=False):
            if value.dtype == tf.resource:
                outputs.append(before)
                continue
            before.inputs.append(Edge(after))
            outputs.append(
                self.add(op.type, op.place, value.dtype, [Edge(node) for node in (before, after, *condition)])
            )
        return outputs

    def plain(self, op: Op, inputs: list[Node], taped: bool) -> list[Node]:
        if op.type == RULE:
            return self._rule(op, inputs)
        if kinds.is_write(op.type) and inputs:
            return self._write(op, inputs, taped)
        if op.type in ("Identity", "IdentityN") and len(inputs) == len(op.outputs):
            pairs = zip(inputs, op.outputs, strict=True)
            return [self._copy(op, node, value) for node, value in pairs]
        if op.type in kinds.SHAPE_ONLY:
            return [self.add(op.type, op.place, value.dtype) for value in op.outputs]
        op = self._served(op, inputs)
        inputs = [self._read(node) for node in inputs]
        reached = self._closure(op) if op.type in kinds.CALLBACKS else []
        outputs = []
        for value in op.outputs:
            edges = [Edge(node, self._cut(op, index, value, node)) for index, node in enumerate(inputs)]
            outputs.append(self.add(op.type, op.place, value.dtype, [*edges, *reached]))
        if op.noisy:
            outputs[0].noisy = True
        elif op.type in kinds.VARIABLES:
            outputs[0].role = Role.VARIABLE
        elif op.type in ("Const", "_EagerConst"):
            outputs[0].role = Role.CONSTANT
            if op.staged is not None:
                self._constants[outputs[0]] = op.staged.outputs[0]
        return outputs

    def _copy(self, op: Op, node: Node, value: Value) -> Node:
        if value.dtype == tf.resource:
            return node
        return self.add("Identity", op.place, value.dtype, [Edge(self._read(node))])

    def _cut(self, op: Op, index: int, output: Value, origin: Node) -> Cut | None:
        before = op.inputs[index].dtype
        if (override := graphs.override(op.staged)) is not None:
            return self._scene.registered_cuts.get((override, index))
        if (op.type, index) in self._scene.registered_cuts:
            return self._scene.registered_cuts[op.type, index]
        if op.type in kinds.CALLBACKS:
            return callbacks.cut(self._scene, op, index) if kinds.carries_gradient(before) else None
        if op.type == CALL or op.type in graphs.CALLS or op.type in graphs.BRANCHES or op.type in graphs.LOOPS:
            return (
                None
                if kinds.carries_gradient(output.dtype)
                else kinds.cut(op.type, before, output.dtype, op.place.blame)
            )
        found = kinds.cut(op.type, before, output.dtype, op.place.blame)
        if found is not None and found.cause == "stop-gradient" and origin.op == "Sub":
            return replace(found, doubt=-1)  # a straight-through estimator the wrong way round, beside its discrete op
        if found is None and (op.type, index) in self._scene.without_gradient and kinds.is_float(before):
            label = f"no gradient is defined for its input {index + 1}"
            found = replace(kinds.no_gradient(op.type, op.place.blame), label=label)
        return found

    def without_gradient(self, op_type: str) -> Cut | None:
        """The op of this type that the backward pass met first."""
        useful = Routes(self.flow.losses).distance
        nodes = [node for node in self.flow.nodes if node.op == op_type and node in useful]
        if not nodes:
            return None
        return kinds.no_gradient(op_type, min(reversed(nodes), key=useful.__getitem__).place.blame)

    def _served(self, op: Op, inputs: list[Node]) -> Op:
        """An op of an inner backward pass belongs to the line of the forward op that it differentiates."""
        stem = kinds.forward_of(op.type)
        if stem is None:
            self._latest[op.type] = op.place
            return op
        places = [node.place for node in inputs if node.op == stem]
        places += [place for name, place in self._latest.items() if name.startswith(stem)]
        return replace(op, place=places[0]) if places else op

    def _closure(self, op: Op) -> list[Edge]:
        handles = (variables.tensor_of(variable) for variable in callbacks.reached(op))
        nodes = [
            self.node(Value(each._id, each.dtype), self.names, op.place) for each in handles if each._id in self._kept
        ]
        return [Edge(node, callbacks.closure_cut(op)) for node in nodes]

    def _rule(self, op: Op, inputs: list[Node]) -> list[Node]:
        rule = op.detail
        place = op.place._replace(stack=rule.stack, direct=True) if rule.is_users else op.place
        outputs = []
        for result, value in zip(inputs[: rule.results], op.outputs, strict=False):
            edges = [Edge(self._read(node), rule.cuts.get(index)) for index, node in enumerate(inputs[rule.results :])]
            # Eagerly, the variables that the function reads are not among the op's inputs.
            inner = None if op.staged is None and rule.reads else rule.closure_cut()
            outputs.append(self.add(RULE, place, value.dtype, [*edges, Edge(result, inner)]))
        return outputs + inputs[rule.results :]

    def _write(self, op: Op, inputs: list[Node], taped: bool) -> list[Node]:
        doubt = 0 if taped else _OFF_TAPE
        if op.type == "MakeIterator":
            target, edges = inputs[1], [Edge(inputs[0])]
        else:
            target = inputs[0]
            cut = Cut("state-write", op.type, op.place.blame, doubt=doubt)
            pairs = zip(inputs[1:], op.inputs[1:], strict=True)
            edges = [Edge(node, cut if kinds.is_float(value.dtype) else None) for node, value in pairs]
        if target in self._written and op.type not in ("AssignVariableOp", "Assign"):
            edges.append(Edge(self._written[target]))
        write = self.add(op.type, op.place, tf.float32, edges)
        if not self.taped.is_source(target):
            self._written[target] = write
        return [write for _ in op.outputs]

    def _read(self, node: Node) -> Node:
        """A variable, together with whatever was last written to it."""
        if node not in self._written:
            return node
        return self.flow.add(
            Node("variable", node.place, [Edge(node), Edge(self._written[node])], Role.MOVE, node.dtype)
        )

    def _leave(self, op: Op, taped: bool) -> None:
        value = op.inputs[0]
        if value.id in self.names or value.id in self._kept:
            cut = Cut("left-framework", "numpy", op.place.blame, doubt=0 if taped else _OFF_TAPE)
            node = self.node(value, self.names, op.place)
            exit_ = Exit(node, op.place, len(self.flow.nodes), cut if kinds.is_float(value.dtype) else None, op.detail)
            self.flow.exits.append(exit_)
