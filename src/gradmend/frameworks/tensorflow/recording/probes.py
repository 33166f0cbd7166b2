"""The few ops that are added to a traced step, so that the host can read its gradient norms now and then."""

import math
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.ops import control_flow_util

from gradmend.frameworks.tensorflow.recording import flows, graphs, norms, replay, variables
from gradmend.frameworks.tensorflow.recording.ask import Ask


class Probe:
    """Adds up [1, loss, half of each squared gradient norm] in a variable, which nothing else reads."""

    def __init__(self, ask: Ask) -> None:
        self.ask = ask
        self.present = [index for index, gradient in enumerate(ask.gradients) if gradient is not None]
        self.under_xla = control_flow_util.GraphOrParentsInXlaContext(ask.graph)
        self._zeros = np.zeros(len(self.present) + 2, np.float32)
        self._stashes: dict[int, Any] = {}
        with tf.init_scope():
            self.state = variables.make(self._zeros)
        with record.stop_recording(), tf.name_scope("gradmend"):
            if not self.under_xla:
                self.stash({tensor._id: tensor for tensor in self._unrepeatable()})
            sizes = norms.half_squares([ask.gradients[index] for index in self.present])
            loss = tf.cast(tf.math.real(ask.losses[0]), tf.float32)
            loss = loss if loss.shape.rank == 0 else tf.reduce_mean(loss)
            tf.raw_ops.AssignAddVariableOp(resource=self.state.handle, value=tf.stack([1.0, loss, *sizes]))

    def _unrepeatable(self) -> list[Any]:
        """The data that a replay needs and the host never sees, such as a batch from an iterator."""
        graph = self.ask.graph
        needed = flows.ancestors(self.ask.losses, lambda op: replay.can_repeat(op.type))
        known = {inner.op for outer, inner in graphs.captures(graph) if not tf.is_symbolic_tensor(graphs.origin(outer))}
        is_nested = graph.outer_graph.building_function
        leaves = (op for op in needed - known if not replay.can_repeat(op.type))
        return [tensor for op in leaves if is_nested or op.type != "Placeholder" for tensor in op.outputs]

    def stash(self, tensors: dict[int, Any]) -> None:
        """Keep the latest of these tensors, under these ids, until a gradient stops being finite."""
        tensors = {
            key: tensor for key, tensor in sorted(tensors.items()) if tensor.dtype not in (tf.resource, tf.variant)
        }
        if not tensors:
            return
        with tf.init_scope():
            for key in tensors.keys() - self._stashes.keys():
                self._stashes[key] = variables.make(tf.zeros((), tensors[key].dtype), shape=tf.TensorShape(None))

        def keep() -> Any:
            for key, tensor in tensors.items():
                tf.raw_ops.AssignVariableOp(resource=self._stashes[key].handle, value=tensor)
            return True

        total = tf.reduce_sum(tf.raw_ops.ReadVariableOp(resource=self.state.handle, dtype=tf.float32)[2:])
        tf.cond(tf.math.is_finite(total), keep, lambda: False)

    def stashed(self) -> dict[int, Any]:
        return {key: variable.read_value() for key, variable in self._stashes.items()}

    def collect(self) -> tuple[int, float, list[float | None]]:
        """The steps since the last call, and over them the mean loss and the root mean square of each norm."""
        sums = self.state.numpy().tolist()
        found: list[float | None] = [None] * len(self.ask.gradients)
        if not (steps := int(sums[0])):
            return 0, 0.0, found
        self.state.assign(self._zeros, read_value=False)
        for index, total in zip(self.present, sums[2:], strict=True):
            found[index] = math.sqrt(2 * total / steps)
        return steps, sums[1] / steps, found
