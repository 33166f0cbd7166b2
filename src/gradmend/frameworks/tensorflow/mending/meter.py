"""Measures TensorFlow's gradient requests: on tapes, with every `tf.function` run eagerly, and in v1 sessions."""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, record
from tensorflow.python.framework import op_callbacks

from gradmend import frameworks
from gradmend.diagnose.hooks import Hooks
from gradmend.fix.trials import meter


def _plain(value: Any) -> Any:
    value = value.value if frameworks.is_keras_variable(value) else value
    return value.values if isinstance(value, tf.RaggedTensor) else value


def _array(value: Any) -> np.ndarray | None:
    return None if value is None else tf.convert_to_tensor(_plain(value)).numpy()


@dataclass
class _Tape:
    serial: int
    watched: dict[int, int] = field(default_factory=dict)


class Meter(meter.Meter):
    """A variable is nudged when the tape opens, a watched tensor when it is watched, any other when it is made."""

    @staticmethod
    def has_started() -> bool:
        return bool(getattr(context.context_safe(), "_initialized", False))

    @staticmethod
    def seed() -> None:
        # A graph seeds an op by its place among all ops, which a patch shifts; count only the random ones.
        serials = count(1)

        def get_seed(original: Any, op_seed: Any) -> Any:
            if op_seed is None and not tf.compat.v1.executing_eagerly_outside_functions():
                op_seed = next(serials)
            return original(op_seed)

        Hooks(warn=lambda message: None).wrap("tensorflow.python.framework.random_seed:get_seed", get_seed, "seeds")
        context.set_global_seed(0)

    @staticmethod
    def tensor(array: np.ndarray, like: Any) -> Any:
        return tf.cast(array, like.dtype)

    @staticmethod
    def array(tensor: Any) -> np.ndarray | None:
        return _array(tensor) if tf.executing_eagerly() else None

    def install(self) -> None:
        self._variables: list[weakref.ref[Any]] = []
        self._made: dict[int, int] = {}
        self._outputs, self._tapes = count(), count()
        self._open = False
        self._pending: list[tuple[list[Any], list[Any], list[Any]]] = []
        tf.config.run_functions_eagerly(True)
        tf.config.experimental.enable_tensor_float_32_execution(False)
        op_callbacks.add_op_callback(self._on_op)
        tape = "tensorflow:GradientTape"
        for path, hook in {
            "tensorflow.python.ops.resource_variable_ops:ResourceVariable.__init__": self._on_variable,
            "tensorflow.python.ops.gen_array_ops:stop_gradient": self._on_stop,
            f"{tape}.__enter__": self._on_enter,
            f"{tape}.watch": self._on_watch,
            f"{tape}.gradient": self._on_gradient,
            f"{tape}.jacobian": self._on_jacobian,
            f"{tape}.batch_jacobian": self._on_batch_jacobian,
            "tensorflow.python.ops.gradients_util:_GradientsHelper": self._on_graph_gradients,
            "tensorflow:compat.v1.Session.run": self._on_session_run,
        }.items():
            self.hooks.wrap(path, hook, "gradients")  # type: ignore[arg-type]

    @property
    def _idle(self) -> bool:
        return self.busy or not tf.executing_eagerly()

    def _on_variable(self, original: Any, variable: Any, *args: Any, **kwargs: Any) -> None:
        original(variable, *args, **kwargs)
        if not self._idle:
            self._variables.append(weakref.ref(variable))
            if self._open:
                self._nudge_variable(len(self._variables) - 1)

    def _nudge_variable(self, serial: int) -> None:
        if (step := self.step_for(("variable", serial))) is not None and (
            variable := self._variables[serial]()
        ) is not None:
            with self.paused():
                variable.assign_add(step.astype(variable.dtype.as_numpy_dtype))

    def _nudge_tensor(self, key: Hashable, tensor: Any) -> None:
        """Tensors cannot be assigned to, and the script holds this very one, so its buffer is overwritten."""
        if (step := self.step_for(key)) is not None:
            context.context()._clear_caches()  # Equal Python scalars share one tensor.
            with self.paused(), record.stop_recording(), tf.device(tensor.backing_device):
                moved = tf.constant(step.reshape(1, -1), tensor.dtype)
                tf.raw_ops.InplaceAdd(x=tf.reshape(tensor, [1, -1]), i=[0], v=moved)  # A reshape shares the buffer.

    def _on_op(self, op_type: str, inputs: Any, attrs: Any, outputs: Any, *_: Any, **__: Any) -> None:
        if not self._idle:
            for tensor in outputs or ():
                self._made[tensor._id] = serial = next(self._outputs)
                self._nudge_tensor(("made", serial), tensor)

    def _on_stop(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        stopped = original(*args, **kwargs)
        if self._idle:
            return stopped
        with self.paused():
            before = self.hold(stopped.numpy())
            return stopped if before is None else tf.constant(before)

    def _on_enter(self, original: Any, tape: Any) -> Any:
        if not self._idle and not hasattr(tape, "_gradmend"):
            tape._gradmend = _Tape(next(self._tapes))
            if self.nudge and self.nudge.moment in (None, tape._gradmend.serial):
                self._open = True
                for serial in range(len(self._variables)):
                    self._nudge_variable(serial)
        return original(tape)

    def _on_watch(self, original: Any, tape: Any, tensor: Any) -> None:
        original(tape, tensor)
        if self._idle or not hasattr(tape, "_gradmend"):
            return
        state = tape._gradmend
        for item in map(_plain, tf.nest.flatten(tensor)):
            if isinstance(item, tf.Tensor):
                place = state.watched.setdefault(item._id, len(state.watched))
                self._nudge_tensor(("watched", state.serial, place), item)

    def _key(self, state: _Tape, source: Any, place: int) -> Hashable:
        if isinstance(source, tf.Variable):
            serials = (serial for serial, variable in enumerate(self._variables) if variable() is source)
            return "variable", next(serials, -1 - place)
        if source._id in state.watched:
            return "watched", state.serial, state.watched[source._id]
        return "made", self._made.get(source._id, -1 - place)

    def _record_tape(self, tape: Any, terms: list[Any], sources: Any, gradients: list[Any]) -> None:
        state = tape._gradmend
        pairs = enumerate(zip(map(_plain, tf.nest.flatten(sources)), gradients, strict=True))
        found = {self._key(state, source, place): (_array(source), gradient) for place, (source, gradient) in pairs}
        self.record(terms, found, state.serial)

    def _on_gradient(
        self,
        original: Any,
        tape: Any,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if self._idle or not hasattr(tape, "_gradmend"):
            return original(tape, target, sources, output_gradients, *args, **kwargs)
        with self.paused():
            terms: list[Any] = [_array(term) for term in tf.nest.flatten(target)]
            for place, weight in enumerate(tf.nest.flatten(output_gradients)):
                terms[place] = terms[place] if weight is None else terms[place] * _array(weight)
            with self.recording_failure(terms):
                gradients = original(tape, target, sources, output_gradients, *args, **kwargs)
            self._record_tape(tape, terms, sources, [_array(gradient) for gradient in tf.nest.flatten(gradients)])
        return gradients

    def _on_jacobian(self, original: Any, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        return self._summed(lambda: original(tape, target, sources, *args, **kwargs), tape, target, sources, 0)

    def _on_batch_jacobian(self, original: Any, tape: Any, target: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
        return self._summed(lambda: original(tape, target, source, *args, **kwargs), tape, target, source, 1)

    def _summed(self, compute: Callable[[], Any], tape: Any, target: Any, sources: Any, first_axis: int) -> Any:
        """Records a Jacobian as the gradient of a weighted sum: a plain sum of probabilities would have none."""
        if self._idle or not hasattr(tape, "_gradmend"):
            return compute()
        with self.paused():
            jacobians, value = compute(), target.numpy()
            weights = np.random.RandomState(0).uniform(0.5, 1.5, value.shape[first_axis:]).astype(value.dtype)
            axes = list(range(first_axis, value.ndim)), list(range(weights.ndim))
            gradients = [
                None if jacobian is None else np.tensordot(jacobian.numpy(), weights, axes)
                for jacobian in tf.nest.flatten(jacobians)
            ]
            self._record_tape(tape, [value * weights], sources, gradients)
        return jacobians

    def _on_graph_gradients(
        self, original: Any, ys: Any, xs: Any, grad_ys: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if self.busy or tf.inside_function():
            return original(ys, xs, grad_ys, *args, **kwargs)
        with self.paused():
            gradients = original(ys, xs, grad_ys, *args, **kwargs)
            terms = [tf.convert_to_tensor(term) for term in tf.nest.flatten(ys)]
            for place, weight in enumerate(tf.nest.flatten(grad_ys)):
                terms[place] = terms[place] if weight is None else terms[place] * weight
            dense = [() if gradient is None else tf.convert_to_tensor(gradient) for gradient in gradients]
            sources = [getattr(source, "_v", source) for source in map(_plain, tf.nest.flatten(xs))]
            self._pending.append((terms, sources, dense))
        return gradients

    def _on_session_run(
        self, original: Any, session: Any, fetches: Any, feed_dict: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Evaluates each request of the graph ahead of the first call whose feeds and state allow it."""
        for request in [] if self.busy else list(self._pending):
            with self.paused():
                try:
                    self._evaluate(session, request, dict(feed_dict or {}))
                except (tf.errors.FailedPreconditionError, tf.errors.InvalidArgumentError, tf.errors.NotFoundError):
                    break
            self._pending.pop(0)
        return original(session, fetches, feed_dict, *args, **kwargs)

    def _evaluate(self, session: Any, request: tuple[list[Any], list[Any], list[Any]], feeds: dict[Any, Any]) -> None:
        terms, sources, gradients = request
        sources = [_variable_of(source) for source in sources]
        values = session.run(sources, feeds)
        if self.nudge and self.nudge.request == len(self.requests):
            for place, step in self.nudge.steps.items():
                source, moved = sources[place], (values[place] + step).astype(values[place].dtype)  # type: ignore[call-overload]
                if isinstance(source, tf.Variable):
                    source.load(moved, session)
                else:
                    feeds[source] = moved
            try:
                found = session.run([terms, gradients], feeds)
            finally:
                for source, value in zip(sources, values, strict=True):
                    if isinstance(source, tf.Variable):
                        source.load(value, session)
        else:
            found = session.run([terms, gradients], feeds)
        slopes = [None if isinstance(gradient, tuple) else gradient for gradient in found[1]]
        self.record(found[0], dict(enumerate(zip(map(np.asarray, values), slopes, strict=True))))


def _variable_of(source: Any) -> Any:
    """An optimizer asks for the gradient of a variable's handle or reference."""
    variables = tf.compat.v1.global_variables()
    return next((variable for variable in variables if variable.op is getattr(source, "op", None)), source)
