"""`tf.custom_gradient` for code that may run under `tf.vectorized_map`.

TensorFlow vectorizes a graph by copying it op by op, and the copy of a custom gradient is a plain identity. The ops
made here bring a converter of their own, which maps the gradient function over the same rows.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import tensorflow as tf
from tensorflow.python.ops.parallel_for import pfor

Backward = Callable[..., Any]


def custom_gradient(function: Callable[..., tuple[Any, Backward]], rowwise: bool = True) -> Callable[..., Any]:
    """`function(*tensors)` gives its results and `backward(*cotangents)`, which gives a gradient or None for each.

    Variables get a gradient only as arguments. Without `rowwise`, `function` is simply called on all rows at once.
    """

    def op(*tensors: Any) -> Any:
        backward: Any = None

        def run(*arguments: Any) -> tuple[Any, Backward]:
            nonlocal backward
            results, backward = function(*arguments)
            return results, with_variables

        def with_variables(*cotangents: Any, variables: Any = None) -> Any:
            gradients = backward(*cotangents)
            return (gradients, [None] * len(variables)) if variables else gradients

        results = tf.custom_gradient(run)(*tensors)
        flat = tf.nest.flatten(results)
        if flat and tf.is_symbolic_tensor(flat[0]):
            convert = partial(_row_by_row, backward) if rowwise else partial(_all_at_once, op)
            set_converter(flat[0].op, _Converter(convert, len(flat), len(tensors)))
        return results

    return op


class _Converter:
    """The op is an `IdentityN` of the results, then the arguments, then any variables."""

    def __init__(self, convert: Callable[..., list[Any]], results: int, arguments: int) -> None:
        self._convert, self._results, self._arguments = convert, results, arguments

    def __call__(self, node: Any) -> list[Any]:
        results, rest = node.inputs[: self._results], node.inputs[self._results :]
        return [*self._convert(node, results, rest[: self._arguments]), *rest]


def set_converter(op: Any, convert: Callable[[Any], list[Any]]) -> None:
    """`convert(node)` gives the op's outputs for all rows. It is called even if no input differs between rows."""
    _always_convert()
    op.pfor_converter = convert
    op.is_always_converted = True


@cache
def _always_convert() -> None:
    """An op whose inputs are the same for every row is copied without its converter, unless it counts as stateful."""
    is_stateful = pfor._is_stateful_pfor_op
    pfor._is_stateful_pfor_op = lambda op: hasattr(op, "is_always_converted") or is_stateful(op)


def _all_at_once(op: Callable[..., Any], _: Any, results: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
    again = tf.nest.flatten(op(*(each.t for each in arguments)))
    return [pfor.wrap(new, old.is_stacked) for new, old in zip(again, results, strict=True)]


def _row_by_row(backward: Backward, node: Any, results: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
    own_outputs = node.op.outputs[: len(results)]
    # A gradient function that cannot be staged is an error only if a gradient is asked for.
    failure: Exception | None = None
    residuals: list[Any] = []
    try:
        with node.op.graph.as_default():
            staged = tf.function(lambda *cotangents: tf.nest.flatten(backward(*cotangents)), autograph=False)
            traced = staged.get_concrete_function(*(tf.TensorSpec(each.shape, each.dtype) for each in own_outputs))
        residuals = [_converted(node, own_outputs, tensor) for tensor in traced.captured_inputs]
    except Exception as error:
        failure = error
    is_stacked = any(each.is_stacked for each in (*results, *arguments, *residuals) if not isinstance(each, int))
    values = [
        pfor._stack(each.t, node.pfor.loop_len_vector).t if is_stacked and not each.is_stacked else each.t
        for each in results
    ]
    outputs = values

    def mapped(*cotangents: Any) -> list[Any]:
        if failure is not None:
            raise failure
        seeds = [
            tf.zeros_like(value) if cotangent is None else tf.convert_to_tensor(cotangent)
            for cotangent, value in zip(cotangents, values, strict=True)
        ]
        known = [pfor.wrap(outputs[each], is_stacked) if isinstance(each, int) else each for each in residuals]
        if not is_stacked:
            return list(traced._call_flat(seeds, [each.t for each in known]))
        return _mapped_gradients(traced, seeds, known, arguments)

    outputs = custom_gradient(lambda *_: (list(map(tf.identity, values)), mapped))(*(each.t for each in arguments))
    return [pfor.wrap(output, is_stacked) for output in outputs]


def _converted(node: Any, own_outputs: Sequence[Any], tensor: Any) -> Any:
    """What the gradient function closes over, for all rows. The op's own output, not yet made, goes by its position."""
    graph = node.op.graph
    tensor = next((inner for outer, inner in getattr(graph, "captures", ()) if outer is tensor), tensor)
    if not tf.is_symbolic_tensor(tensor) or tensor.graph is not graph:
        return pfor.wrap(tensor, False)
    positions = [position for position, output in enumerate(own_outputs) if output is tensor]
    return positions[0] if positions else node.pfor._convert_helper(tensor)


def _mapped_gradients(traced: Any, seeds: list[Any], residuals: list[Any], arguments: Sequence[Any]) -> list[Any]:
    def of_one_row(row: tuple[list[Any], list[Any]]) -> list[Any]:
        own = iter(row[1])
        found = traced._call_flat(row[0], [next(own) if each.is_stacked else each.t for each in residuals])
        return [tf.convert_to_tensor(gradient) for gradient in found if gradient is not None]

    rows = iter(tf.vectorized_map(of_one_row, (seeds, [each.t for each in residuals if each.is_stacked]), warn=False))
    return [
        None if given is None else next(rows) if argument.is_stacked else tf.reduce_sum(next(rows), axis=0)
        for given, argument in zip(traced.structured_outputs, arguments, strict=True)
    ]
