"""TensorFlow's side of `gradmend.checks`, and of checking values inside a graph."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf

from gradmend.frameworks.tensorflow.gradients import in_a_body
from gradmend.frameworks.tensorflow.vectorizing import custom_gradient


def dtype_name(tensor: Any) -> str:
    return tf.as_dtype(tensor.dtype).base_dtype.name


def shape(tensor: Any) -> tuple[int | None, ...] | None:
    static = tf.TensorShape(tensor.shape)
    return None if static.rank is None else tuple(static.as_list())


def to_numpy(tensor: Any) -> np.ndarray:
    return np.array(tf.convert_to_tensor(tensor).numpy(), dtype=np.float64)


def to_tensor(value: Any, like: Any = None) -> Any:
    if like is None:
        return tf.convert_to_tensor(value)
    tensor = tf.constant(np.asarray(value).astype(like.dtype.as_numpy_dtype))
    return tf.Variable(tensor) if isinstance(like, tf.Variable) and tf.executing_eagerly() else tensor


def as_weight(value: Any) -> Any:
    # A variable, because a layer's own `tf.custom_gradient` may expect one among its `variables`.
    return tf.Variable(tf.convert_to_tensor(value))


def own_weights(layer: Any) -> tuple[dict[str, Any], Callable[..., Any]] | None:
    """A `tf.Module` reads its own variables, so they are assigned for the call and then put back."""
    if not isinstance(layer, tf.Module):
        return None
    variables = {f"{v.name.removesuffix(':0')}#{i}": v for i, v in enumerate(layer.trainable_variables)}

    def call(weights: dict[str, Any], *args: Any) -> Any:
        for name, variable in variables.items():
            _borrowed.setdefault(id(weights[name]), (variable, variable.read_value()))
            variable.assign(weights[name])
        try:
            return layer(*args)
        finally:
            if not _requests.depth_of_check:
                _give_back()

    return {name: as_weight(variable) for name, variable in variables.items()}, call


def vjp(fn: Callable[[Sequence[Any]], list[Any]], tensors: Sequence[Any], upstreams: Sequence[Any]) -> list[Any]:
    _requests.depth_of_check += 1
    try:
        with tf.GradientTape() as tape:
            tape.watch(list(tensors))
            outputs = fn(tensors)
        sources = [_borrowed.get(id(tensor), (tensor,))[0] for tensor in tensors]
        gradients = tape.gradient(outputs, sources, output_gradients=list(upstreams))
    finally:
        _requests.depth_of_check -= 1
        if not _requests.depth_of_check:
            _give_back()
    return [None if gradient is None else tf.convert_to_tensor(gradient) for gradient in gradients]


# By the id of its stand-in: a module's variable, and the value that it had.
_borrowed: dict[int, tuple[Any, Any]] = {}


def _give_back() -> None:
    while _borrowed:
        _, (variable, value) = _borrowed.popitem()
        variable.assign(value)


def cast(tensor: Any, like: Any) -> Any:
    return tf.cast(tensor, like.dtype)


def as_real(tensor: Any) -> Any:
    return tf.stack([tf.math.real(tensor), tf.math.imag(tensor)], -1)


def as_complex(tensor: Any) -> Any:
    return tf.complex(tensor[..., 0], tensor[..., 1])


@contextmanager
def full_precision() -> Iterator[None]:
    was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_enabled)


float64_allowed = nullcontext


def as_float64(tensor: Any) -> Any:
    return tf.cast(tensor, tf.float64)


def shield(fn: Callable[..., Any]) -> Callable[..., Any]:
    return tf.autograph.experimental.do_not_convert(fn)


def require(holds: Any, message: str, value: Any) -> Any:
    """Raises unless `holds`. XLA drops assertions, so there `value` turns NaN instead."""
    if tf.executing_eagerly():
        if not holds:
            raise ValueError(message)
        return value
    with tf.control_dependencies([tf.raw_ops.Assert(condition=holds, data=[tf.constant(message)])]):
        return value * tf.where(holds, tf.ones((), value.dtype), tf.constant(np.nan, value.dtype))


def attach(call: Any) -> list[Any]:
    _watch_tape_requests()
    inputs = [tf.convert_to_tensor(value) for value in call.inputs]
    with tf.GradientTape() as watcher:
        outputs, pullback = call.run(inputs)
    used = [variable for variable in watcher.watched_variables() if _is_inexact(variable)]
    captured = list({id(value): value for value in (*call.named, *used)}.values())
    sources = [*inputs, *(tf.convert_to_tensor(value) for value in captured)]
    floats = [position for position, source in enumerate(sources) if _is_inexact(source)]
    left_out: dict[int, Exception] = {}
    if in_a_body() and any(isinstance(value, tf.Variable) for value in captured):
        pullback = _reading_through(tf.compat.v1.get_default_graph(), pullback)

    def backward(*upstreams: Any) -> list[Any]:
        dense = [
            tf.zeros_like(output) if upstream is None else tf.convert_to_tensor(upstream)
            for output, upstream in zip(outputs, upstreams, strict=True)
        ]
        gradients = pullback(dense, captured)
        left_out.update({i: call.left_out(i, captured) for i in floats if gradients[i] is None})
        return [
            tf.zeros_like(sources[i]) if i in left_out else _shaped_like(gradients[i], sources[i], call.name)
            for i in floats
        ]

    @custom_gradient
    def joined(*_: Any) -> Any:
        return [tf.stop_gradient(output) for output in outputs], backward

    return list(joined(*(_guarded(sources[i], i, left_out) for i in floats))) if floats else outputs


def _is_inexact(tensor: Any) -> bool:
    return bool(tensor.dtype.is_floating or tensor.dtype.is_complex)


def _reading_through(body: Any, pullback: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    """The gradient of a staged loop can read a variable only by the handle that the loop's body has for it."""

    def pull(upstreams: list[Any], captured: list[Any]) -> list[Any]:
        traced = tf.function(lambda *seeds: pullback(seeds, captured), autograph=False).get_concrete_function(
            *upstreams
        )
        handles = {id(outer): inner for outer, inner in body.captures}
        return list(traced._call_flat(upstreams, [handles.get(id(each), each) for each in traced.captured_inputs]))

    return pull


def _shaped_like(gradient: Any, source: Any, name: str) -> Any:
    """Sizes that are unknown while tracing are compared when the graph runs."""
    if gradient.shape.is_fully_defined() and source.shape.is_fully_defined():
        return gradient
    message = f"the gradient rule of `{name}` gives a gradient whose shape is not that of its input"
    with tf.control_dependencies([tf.debugging.assert_equal(tf.shape(gradient), tf.shape(source), message)]):
        return tf.identity(gradient)


class _Requests(threading.local):
    # While a tape computes gradients: each NaN that stands for a gradient left out, with its error.
    poisons: list[tuple[Any, Exception]] | None = None
    depth_of_check = 0


_requests = _Requests()


def _guarded(source: Any, position: int, left_out: dict[int, Exception]) -> Any:
    """`source`, through an op whose gradient function runs only if something wants the gradient."""

    def identity(tensor: Any) -> tuple[Any, Callable[[Any], Any]]:
        def backward(upstream: Any) -> Any:
            return _refuse(tensor, left_out[position]) if position in left_out else upstream

        return tf.identity(tensor), backward

    return custom_gradient(identity, rowwise=False)(source)


def _refuse(source: Any, error: Exception) -> Any:
    """Raises, unless TensorFlow may be computing a gradient that nobody asked for.

    A tape differentiates everything that it watched, and a nested function or loop is differentiated
    for all its inputs. There the gradient is NaN, and the tape's results are searched for it.
    """
    nested = not tf.executing_eagerly() and tf.compat.v1.get_default_graph() is not getattr(source, "graph", None)
    if _requests.poisons is None and not nested:
        raise error
    poison = tf.raw_ops.Identity(input=tf.zeros_like(source) + np.nan)
    if _requests.poisons is not None:
        _requests.poisons.append((poison, error))
    return poison


@cache
def _watch_tape_requests() -> None:
    """Wraps the private function behind `GradientTape.gradient`. Without it, watching counts as asking."""
    try:
        from tensorflow.python.eager import imperative_grad as engine

        compute = engine.imperative_grad
    except (ImportError, AttributeError):
        return

    def imperative_grad(*args: Any, **kwargs: Any) -> Any:
        outer, _requests.poisons = _requests.poisons, []
        try:
            gradients = compute(*args, **kwargs)
            if _requests.poisons:
                _raise_if_poisoned(gradients, _requests.poisons)
            return gradients
        finally:
            _requests.poisons = outer

    engine.imperative_grad = shield(imperative_grad)


def _raise_if_poisoned(gradients: Sequence[Any], poisons: list[tuple[Any, Exception]]) -> None:
    results = [getattr(gradient, "values", gradient) for gradient in gradients if gradient is not None]
    if tf.executing_eagerly():
        spoilt = [result for result in results if np.isnan(result.numpy()).any()]
        direct = [error for poison, error in poisons if any(poison is result for result in spoilt)]
        errors = direct or [error for _, error in poisons if spoilt]
    else:
        ancestors = _ancestors([result.op for result in results if tf.is_symbolic_tensor(result)])
        errors = [error for poison, error in poisons if poison.op in ancestors]
    if errors:
        raise ValueError("\n".join(dict.fromkeys(map(str, errors))))


def _ancestors(pending: list[Any]) -> set[Any]:
    seen = set()
    while pending:
        if (op := pending.pop()) not in seen:
            seen.add(op)
            pending.extend(tensor.op for tensor in op.inputs)
    return seen
