"""A host op in TensorFlow. Each pass has a gradient of its own, and a converter for `tf.vectorized_map`."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.ops.parallel_for import pfor

from gradmend import frameworks
from gradmend.compiler.backend import Spec
from gradmend.compiler.host import HostOp, floats_in
from gradmend.frameworks.tensorflow.vectorizing import set_converter

Tensors = Sequence[Any]


@cache
def has_accelerator() -> bool:
    return any(device.device_type in ("GPU", "TPU") for device in tf.config.get_visible_devices())


def host_call(op: HostOp, tensors: Tensors) -> list[Any]:
    # A ticket that moves to another device is a copy. A pure function can then be run again.
    is_eager = tf.executing_eagerly()
    taping = op.wrt(floats_in(op.inputs), copies_tickets=has_accelerator() and not op.is_pure and not is_eager)
    taping.residuals.are_wanted = is_eager and bool(record.could_possibly_record())
    return _forward(taping, tensors)[1:]


def _with_gradient(run: Callable[..., list[Any]], gradient: Callable[..., list[Any]], tensors: Tensors) -> list[Any]:
    """`run(*tensors)`, with `gradient(operands, results, cotangents of the float results)`."""

    @tf.custom_gradient
    def op(*operands: Any) -> tuple[list[Any], Callable[..., list[Any]]]:
        with record.stop_recording():
            results = run(*operands)

        @tf.autograph.experimental.do_not_convert
        def backward(*cotangents: Any) -> list[Any]:
            return gradient(operands, results, _seeds(cotangents, results))

        # In a graph, forward mode looks through a custom gradient at the ops inside.
        if not tf.executing_eagerly():
            record.record_operation_forwardprop_only("Gradmend", results, list(operands), backward, None)
        return results, backward

    return list(op(*tensors))


def _forward(op: HostOp, tensors: Tensors) -> list[Any]:
    """A ticket, then the outputs."""
    # The residual of an eager call lives as long as the array that is its ticket.
    held: list[np.ndarray] = []

    def run(*inputs: Any) -> list[Any]:
        if not tf.executing_eagerly():
            return _staged_forward(op, inputs)
        ticket, arrays = op.forward(list(map(np.asarray, inputs)))
        op.fix_shapes(arrays)
        held.append(ticket)
        return list(map(tf.constant, (ticket, *arrays)))

    def gradient(inputs: Tensors, results: Tensors, seeds: Tensors) -> list[Any]:
        op.residuals.are_wanted = True
        if held and not tf.executing_eagerly():
            # `tape.jacobian` runs this graph after the tape has let go.
            weakref.finalize(outermost_function(), id, held)
        if op.has_pullback:
            found = _backward(op, results[0], inputs, seeds) if op.varied else []
        else:
            found = host_call(op.adjoint(op.varied), [*inputs, *seeds])
        return list(map(dict(zip(op.varied, found, strict=True)).get, range(len(inputs))))

    return _with_gradient(run, gradient, tensors)


def outermost_function() -> Any:
    """The graph being built, or the one around it that lives as long as its ops can run."""
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function and graph.outer_graph.building_function:
        graph = graph.outer_graph
    return graph


def _seeds(cotangents: Tensors, outputs: Tensors) -> list[Any]:
    pairs = [(seed, output) for seed, output in zip(cotangents, outputs, strict=True) if output.dtype.is_floating]
    return [tf.zeros_like(output) if seed is None else tf.convert_to_tensor(seed) for seed, output in pairs]


def _backward(op: HostOp, ticket: Any, inputs: Tensors, seeds: Tensors) -> list[Any]:
    def run(*operands: Any) -> list[Any]:
        given, cotangents = operands[: len(inputs)], operands[len(inputs) :]
        if not tf.executing_eagerly():
            return _staged_backward(op, ticket, given, cotangents)
        found = op.backward(np.asarray(ticket), list(map(np.asarray, given)), list(map(np.asarray, cotangents)))
        return list(map(tf.constant, found))

    def gradient(operands: Tensors, _: Tensors, cotangents: Tensors) -> list[Any]:
        adjoint = op.adjoint(op.varied)
        varied = floats_in(adjoint.inputs)
        found = host_call(adjoint.adjoint(varied), [*operands, *cotangents])
        return list(map(dict(zip(varied, found, strict=True)).get, range(len(operands))))

    return _with_gradient(run, gradient, [*inputs, *seeds])


def _staged(
    op: HostOp, run: Callable[..., Any], operands: Tensors, specs: Sequence[Spec], is_backward: bool
) -> list[Any]:
    """One pass: as a C function if possible, else `run` as a callback."""
    # Importing it loads LLVM.
    c_kernel = op.compiled and op.varied and frameworks.load("tensorflow", "c_kernel")
    if c_kernel and c_kernel.serves(op):
        results = c_kernel.staged(op, operands, specs, outermost_function(), is_backward)
    else:
        dtypes = [tf.as_dtype(spec.dtype) for spec in specs]
        is_stateful, name = not (op.is_pure or is_backward), "gradmend_backward" if is_backward else "gradmend_forward"
        results = tf.nest.flatten(
            tf.numpy_function(lambda *xs: run(*map(np.asarray, xs)), operands, dtypes, is_stateful, name)
        )
    for result, spec in zip(results, specs, strict=True):
        result.set_shape(spec.shape)
    set_converter(results[0].op, partial(_vectorized_backward if is_backward else _vectorized_forward, op))
    return list(results)


def _staged_forward(op: HostOp, inputs: Tensors) -> list[Any]:
    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        ticket, outputs = op.forward(arrays, are_unchanging=True)
        return [ticket, *outputs]

    return _staged(op, run, inputs, [op.ticket, *op.outputs], is_backward=False)


def _staged_backward(op: HostOp, ticket: Any, inputs: Tensors, cotangents: Tensors) -> list[Any]:
    # A callback copies its operands, and only a pure function reads its inputs again.
    inputs = inputs if op.is_pure else ()

    def run(ticket: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
        return op.backward(ticket, arrays[: len(inputs)], arrays[len(inputs) :])

    return _staged(op, run, [ticket, *inputs, *cotangents], [op.inputs[place] for place in op.varied], is_backward=True)


def _mapped(operands: Tensors) -> list[int]:
    return [place for place, each in enumerate(operands) if each.is_stacked]


def _in_rows(node: Any, operand: Any) -> Any:
    return operand.t if operand.is_stacked else pfor._stack(operand.t, node.pfor.loop_len_vector).t


def _batched(op: HostOp, node: Any, operands: Tensors) -> tuple[HostOp, list[Any]]:
    batched, with_rows = op.batched(_mapped(operands), None)
    return batched, [_in_rows(node, each) if n in with_rows else each.t for n, each in enumerate(operands)]


def _vectorized_forward(op: HostOp, node: Any) -> list[Any]:
    if not _mapped(node.inputs):
        return [pfor.wrap(each, False) for each in _forward(op, [each.t for each in node.inputs])]
    batched, rows = _batched(op, node, node.inputs)
    if batched.depth:
        return [pfor.wrap(each, True) for each in _forward(batched, rows)]
    return [pfor.wrap(tf.zeros(1, tf.int32), False), *(pfor.wrap(each, True) for each in host_call(batched, rows))]


def _vectorized_backward(op: HostOp, node: Any) -> list[Any]:
    operands, count = node.inputs[1:], len(op.inputs) * op.is_pure
    if op.is_one_kernel(_mapped(operands[:count])) and _mapped(operands):
        return [pfor.wrap(each, True) for each in host_call(*_batched(op.adjoint(op.varied), node, operands))]
    is_mapped = bool(_mapped(node.inputs))
    ticket, *rows = (_in_rows(node, each) if is_mapped else each.t for each in node.inputs)
    found = _backward(op.row_by_row(None) if is_mapped else op, ticket, rows[:count], rows[count:])
    return [pfor.wrap(each, is_mapped) for each in found]
