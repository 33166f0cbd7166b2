"""Hooks every way of asking for a gradient, and hands each request to the session."""

import math
import os
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import ops

import gradmend
from gradmend import frameworks
from gradmend._usercode import is_user_file
from gradmend.diagnose import keras_models, stacks
from gradmend.diagnose.flow import Cut, Fact, Place, Stack
from gradmend.diagnose.hooks import Hooks
from gradmend.diagnose.labels import Labels
from gradmend.diagnose.search import Routes
from gradmend.frameworks._pace import Pace
from gradmend.frameworks.tensorflow.recording import callbacks, crashes, flows, graphs, kinds, norms, rules, variables
from gradmend.frameworks.tensorflow.recording.ask import Ask
from gradmend.frameworks.tensorflow.recording.log import Log
from gradmend.frameworks.tensorflow.recording.replay import aside
from gradmend.frameworks.tensorflow.recording.scene import OpenTape, Scene, clock
from gradmend.frameworks.tensorflow.recording.sessions import Sessions
from gradmend.frameworks.tensorflow.recording.staged import Staged

_TAPE = "tensorflow.python.eager.backprop:GradientTape"
_TENSORFLOW, _GRADMEND = os.path.dirname(tf.__file__), os.path.dirname(gradmend.__file__)
_GO_BETWEENS = ("hooks.py", "requests.py", "gradients_impl.py", "traceback_utils.py", "dispatch.py", "api.py")
_DEPEND_ON_CONTENTS = graphs.CALLS | graphs.BRANCHES | graphs.LOOPS | kinds.CALLBACKS | kinds.ROUTING | {"Cast"}
_TRAINERS = ("optimizer.py", "exercise.py")


class Requests:
    def __init__(self, scene: Scene, log: Log, known_crashes: crashes.Crashes) -> None:
        self._scene, self._log, self._crashes = scene, log, known_crashes
        self._session, self._thread = scene.session, scene.thread
        self._rules = rules.Rules(scene, log, known_crashes)
        self.staged, self._sessions = Staged(scene, log), Sessions(scene, log)
        self._tapes = Labels()
        self._paces: dict[Stack, Pace] = {}
        self._last_sound: dict[int, Any] = {}
        wrap = self._session.hooks.wrap
        wrap(f"{_TAPE}._push_tape", self._on_push, "tapes")
        wrap(f"{_TAPE}._pop_tape", self._on_pop, "tapes")
        wrap(f"{_TAPE}.watch", self._on_watch, "what a tape watches")
        wrap(f"{_TAPE}.gradient", self._on_gradient, "the gradients of a tape")
        wrap(f"{_TAPE}.jacobian", self._on_jacobian, "Jacobians")
        wrap(f"{_TAPE}.batch_jacobian", self._on_jacobian, "Jacobians")
        wrap("tensorflow.python.ops.gradients_util:_GradientsHelper", self._on_graph_gradients, "tf.gradients")

    def _on_push(self, original: Callable[..., Any], tape: Any) -> None:
        is_fresh = tape._tape is None
        original(tape)
        with self._session.guard:
            if is_fresh and not self._thread.quiet:
                graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
                state = OpenTape(stacks.here(), graph, tape._watch_accessed_variables)
                self._tapes.put(tape, state)
                if graph is None and not self._thread.asking:
                    self._log.begin(state)
            if (state := self._tapes.get(tape)) is not None:
                self._thread.tapes.append(state)

    def _on_pop(self, original: Callable[..., Any], tape: Any) -> None:
        original(tape)
        if (state := self._tapes.get(tape)) in self._thread.tapes:
            self._thread.tapes.remove(state)

    def _on_watch(self, original: Callable[..., Any], tape: Any, tensor: Any) -> None:
        try:
            original(tape, tensor)
        except ValueError as error:
            with self._session.guard:
                self._crashes.note(error, _cannot_watch(tensor, stacks.here()))
            raise
        state = self._tapes.get(tape)
        if state is not None and (state.epoch is not None or state.graph is not None):
            with self._session.guard:
                moment = (next(clock), stacks.here().stack)
                for item in map(variables.tensor_of, tf.nest.flatten(tensor)):
                    state.watched.setdefault(getattr(item, "_id", -1), moment)

    def _on_gradient(self, original: Callable[..., Any], tape: Any, *args: Any, **kwargs: Any) -> Any:
        given = (
            dict(zip(("target", "sources", "output_gradients", "unconnected_gradients"), args, strict=False)) | kwargs
        )
        return self._serve(partial(original, tape, *args, **kwargs), tape, given)

    def _on_jacobian(self, original: Callable[..., Any], tape: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("target", "sources", "unconnected_gradients"), args, strict=False)) | kwargs
        given.setdefault("sources", given.get("source"))
        return self._serve(partial(original, tape, *args, **kwargs), tape, given, jacobian=True)

    def _on_graph_gradients(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        names = ("target", "sources", "output_gradients", *"abcde", "unconnected_gradients")
        try:
            return self._serve(partial(original, *args, **kwargs), None, dict(zip(names, args, strict=False)))
        except LookupError as error:  # also raised when a function is called under a tape, ahead of any request
            with self._session.guard:
                if (op := _op_at_fault(error)) is not None:
                    self._crashes.note(error, kinds.no_gradient(op.type, graphs.place(op).blame))
            raise

    def _serve(self, compute: Callable[[], Any], tape: Any, given: dict[str, Any], jacobian: bool = False) -> Any:
        ask, frame = None, _caller()
        if (pace := self._resting_pace(tape)) is not None:
            return self._serve_quickly(compute, pace, partial(self._ask, frame, tape, given, jacobian, True), tape)
        with self._session.guard:
            ask = self._ask(frame, tape, given, jacobian)
        if ask is None:
            try:
                result = compute()
            except RuntimeError as error:
                with self._session.guard:
                    if tape is not None and tape._tape is None and (state := self._tapes.get(tape)) is not None:
                        self._crashes.note(error, _used_up(state.place, stacks.here()))
                raise
            with self._session.guard:
                callbacks.note_gradients(self._scene, frame, result)
            return result
        if ask.graph is None:
            self._session.begin(ask.place.stack)
        faults, hooks = self._rules.faults, Hooks(self._session.gap)
        failing: list[str] = []
        if flows.is_recorded(self._log, ask):
            spy = partial(_on_lookup, self._scene, failing)
            hooks.wrap("tensorflow.python.framework.registry:Registry.lookup", spy, "ops with no gradient")
        self._thread.asking = True
        try:
            result = compute()
        except Exception as error:
            with self._session.guard:
                self._failed(ask, error, failing)
            raise
        finally:
            self._thread.asking = False
            hooks.remove()
        with self._session.guard:
            ask.gradients = [variables.tensor_of(gradient) for gradient in tf.nest.flatten(result)]
            self._answered(ask, tape, self._rules.faults != faults)
        return result

    def _serve_quickly(
        self, compute: Callable[[], Any], pace: Pace, ask_of: Callable[[], Ask | None], tape: Any
    ) -> Any:
        """Between checks only a NaN is looked for: its origin can be found only before it reaches the weights."""
        self._thread.asking = True
        try:
            result = compute()
        finally:
            self._thread.asking = False
        with self._session.guard:
            gradients = result if type(result) is list else tf.nest.flatten(result)
            if all(math.isfinite(norm or 0.0) for norm in norms.of_eager(gradients)) or (ask := ask_of()) is None:
                pace.skip()
            else:
                ask.gradients = [variables.tensor_of(gradient) for gradient in tf.nest.flatten(result)]
                self._answered(ask, tape, False)
        return result

    def _resting_pace(self, tape: Any) -> Pace | None:
        """That of an eager tape whose step is not due for a check."""
        state = None if tape is None or self._log.on or self._thread.asking else self._tapes.get(tape)
        if state is None or state.graph is not None or tape._tape is None or tape._persistent:
            return None
        pace = self._paces.get(state.place.stack)
        return None if pace is None or pace.is_due() else pace

    def flush(self) -> None:
        for pace in self._paces.values():
            pace.flush()
        self.staged.flush()

    def _ask(self, frame: Any, tape: Any, given: dict[str, Any], jacobian: bool, is_spent: bool = False) -> Ask | None:
        file = frame.f_code.co_filename
        is_internal = file.startswith((_TENSORFLOW, _GRADMEND)) and not file.endswith(_TRAINERS)
        state = None if tape is None else self._tapes.get(tape)
        if self._thread.asking or self._thread.quiet or is_internal or _is_other_replica():
            return None
        if (tape is not None and (state is None or (tape._tape is None and not is_spent))) or given.get(
            "target"
        ) is None:
            return None
        graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        losses = [variables.tensor_of(loss) for loss in tf.nest.flatten(given["target"])]
        if tape is None:
            graph = next((loss.graph for loss in losses if tf.is_symbolic_tensor(loss)), graph)
        if (state is not None and state.graph is not graph) or (tape is None and graph is None):
            return None
        sources = tf.nest.flatten(given.get("sources"))
        sources = variables.owners(sources, graph) if tape is None else sources
        ask = Ask(stacks.here(), is_user_file(file), state, graph, losses, sources)
        ask.seeds, ask.jacobian = tf.nest.flatten(given.get("output_gradients")), jacobian
        ask.zeros_asked = "zero" in str(given.get("unconnected_gradients")).lower()
        ask.forward = len(self._log.ops) if graph is None else graphs.size(graph)
        return ask

    def _answered(self, ask: Ask, tape: Any, faulty: bool) -> None:
        if not ask.given and ask.direct:
            self._session.blame(keras_models.nothing_to_differentiate(ask.place.stack))
        if len(ask.gradients) != len(ask.given) or not ask.given:
            return
        if ask.tape is not None and flows.is_recorded(self._log, ask):
            self._note_variables(ask, ask.tape, tape.watched_variables())
        if ask.graph is None:
            self._check_eager(ask, tape, faulty)
            return
        ask.end = graphs.size(ask.graph)
        found = [None if gradient is None else 1.0 for gradient in ask.gradients]
        flow = partial(flows.flow, self._scene, self._log, ask, None in found)
        self._session.check(ask.request(found, flow, steps=0, failed=faulty))
        if ask.graph.building_function:
            self.staged.probe(ask)
        else:
            self._sessions.follow(ask)

    def _note_variables(self, ask: Ask, state: OpenTape, watched: Sequence[Any]) -> None:
        state.variables = {variables.tensor_of(variable)._id for variable in watched}
        asked = {tensor._id for tensor in ask.tensors if tensor is not None}
        strays = [each for each in watched if variables.is_untracked(each) and each.handle._id not in asked]
        if strays and any(map(frameworks.is_keras_variable, ask.given)):
            builder = flows.build(self._scene, self._log, ask)
            distance = Routes(builder.flow.losses).distance if builder else {}
            for stray in strays:
                if builder and distance.get(builder.names.get(stray.handle._id)) == 0:  # type: ignore[arg-type]
                    ask.add_stray(stray)

    def _check_eager(self, ask: Ask, tape: Any, faulty: bool) -> None:
        with self._scene.quiet():
            found = norms.of_eager(ask.gradients)
        spoiled = not all(norm is None or math.isfinite(norm) for norm in found)
        flow = partial(flows.flow, self._scene, self._log, ask)
        measure = partial(flows.measure_eager, self._scene, self._log, ask, self._last_sound if spoiled else {})
        loss = None if ask.has_no_loss or ask.jacobian or len(ask.losses) != 1 else norms.mean(ask.losses[0])
        weights = partial(ask.weights, self._scene)
        self._rules.check()
        site = ask.place.stack if tape._persistent or ask.tape is None else ask.tape.place.stack
        pace = self._paces.get(site) or self._paces.setdefault(site, Pace(self._session))
        if pace.check(ask.request(found, flow, measure=measure, failed=faulty, loss=loss, weights=weights)):
            if spoiled and not self._last_sound:  # the update is about to spread the NaN to the weights
                with aside(self._scene):
                    handles = (tensor for tensor in ask.tensors if tensor.dtype == tf.resource)
                    self._last_sound = {handle._id: variables.read(handle) for handle in handles}
            self._log.want(ask.place.stack)
        elif self._last_sound and flows.is_recorded(self._log, ask):
            self._last_sound = {}
        if ask.tape is not None and tape._tape is None:
            ask.tape.held.clear()

    def _failed(self, ask: Ask, error: Exception, failing: list[str]) -> None:
        ask.gradients = [None] * len(ask.given)
        if (cut := self._crashes.known(error)) is None and failing:
            cut = self._no_gradient(ask, failing[0], error)
        if cut is None and any(tensor is None for tensor in ask.tensors):
            advice = "convert it with tf.convert_to_tensor, watch that, and compute the loss from it"
            label = "a source must be a tensor"
            cut = Cut("not-watched", "gradient", ask.place.stack, "it is not a tensor", label, advice)
        if cut is not None:
            self._session.blame(cut, [source.name for source in ask.sources])
        else:
            self._session.check(ask.crash(partial(flows.flow, self._scene, self._log, ask, ask.has_no_loss)))

    def _no_gradient(self, ask: Ask, op_type: str, error: Exception) -> Cut | None:
        if not isinstance(error, (LookupError, NotImplementedError)):
            return None
        builder = flows.build(self._scene, self._log, ask)
        return builder.without_gradient(op_type) if builder else None


def _caller() -> Any:
    frame: Any = sys._getframe(2)
    while (
        frame.f_back is not None
        and frame.f_code.co_filename.endswith(_GO_BETWEENS)
        and not is_user_file(frame.f_code.co_filename)
    ):
        frame = frame.f_back
    return frame


def _is_other_replica() -> bool:
    """Every replica runs the same code, so the first speaks for all."""
    if not tf.distribute.has_strategy():
        return False
    replica = tf.distribute.get_replica_context()
    thread = threading.current_thread()
    return replica is not None and bool(getattr(thread, "replica_id", 0))


def _on_lookup(scene: Scene, failing: list[str], original: Callable[..., Any], registry: Any, key: Any) -> Any:
    """Learn which inputs a gradient function leaves without a gradient, and which op a failure belongs to."""
    if registry is not ops._gradient_registry:
        return original(registry, key)
    name = tf.compat.as_str(key)
    failing[:] = [name]
    function = original(registry, key)
    if function is None or name.startswith(("CustomGradient", "Identity")) or name in _DEPEND_ON_CONTENTS:
        return function

    def gradient(op: Any, *upstream: Any) -> Any:
        found = function(op, *upstream)
        with scene.session.guard:
            returned = list(found) if isinstance(found, (list, tuple)) else [found]
            skipped = getattr(op, "skip_input_indices", None) or ()
            if not rules.check_registered(scene, name, function, op, returned):
                lost = (index for index, each in enumerate(returned) if each is None and index not in skipped)
                scene.without_gradient.update((name, index) for index in lost)
        return found

    return gradient


def _op_at_fault(error: LookupError) -> Any:
    frames = [frame for frame in crashes.frames(error) if frame.f_code.co_name == "_GradientsHelper"]
    return frames[-1].f_locals.get("op") if frames else None


def _used_up(tape: Place, asked: Place) -> Cut:
    advice = "pass persistent=True, or ask once for the gradients of all the variables"
    facts: dict[str, Fact] = {"kind": "used-tape"}
    facts.update(("backward", position) for position in asked.stack[:1])
    return Cut("stale-graph", "tape", tape.stack, "the second gradient", "this tape gives one", advice, facts=facts)


def _cannot_watch(value: Any, place: Place) -> Cut:
    if any(variables.is_variable(item) for item in tf.nest.flatten(value)):
        advice = "a tape follows trainable Keras variables by itself; for others, watch variable.value"
        return Cut(
            "not-watched",
            "watch",
            place.stack,
            "a tape cannot watch a Keras variable",
            "this is no tf.Variable",
            advice,
        )
    advice = "convert it with tf.convert_to_tensor first, and compute the loss from that tensor"
    return Cut("not-watched", "watch", place.stack, "a tape can watch only tensors", "this is no tensor", advice)
