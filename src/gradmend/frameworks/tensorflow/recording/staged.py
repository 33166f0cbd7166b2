"""Follows `tf.function`s as they run: every step at first, then a window of steps at a time."""

import math
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.ops import control_flow_util
from tensorflow.python.saved_model import save_context

from gradmend.diagnose.flow import Flow
from gradmend.diagnose.labels import Labels
from gradmend.frameworks.tensorflow.recording import flows, norms, variables
from gradmend.frameworks.tensorflow.recording.ask import Ask
from gradmend.frameworks.tensorflow.recording.log import Log
from gradmend.frameworks.tensorflow.recording.probes import Probe
from gradmend.frameworks.tensorflow.recording.replay import Scratch, aside
from gradmend.frameworks.tensorflow.recording.scene import CALL, Scene, values

_CAREFUL_STEPS = 64
_CAREFUL_BYTES = 1 << 30
_WINDOW_STEPS = 256
_WINDOW_SECONDS = 5.0
_WINDOW_BYTES = 64 << 20
_FUNCTIONS = "tensorflow.python.eager.polymorphic_function"

_probes: weakref.WeakValueDictionary[int, Probe] = weakref.WeakValueDictionary()


class Staged:
    def __init__(self, scene: Scene, log: Log) -> None:
        self._scene, self._log, self._session = scene, log, scene.session
        self._probes_of, self._traced = Labels(), Labels()
        self._caches: list[weakref.ref[Any]] = []
        self._arguments: Any = None
        self._lock = threading.RLock()
        self._careful = 0
        self._open_window()
        wrap = self._session.hooks.wrap
        wrap(f"{_FUNCTIONS}.concrete_function:ConcreteFunction._call_flat", self._on_call, "calls of a tf.function")
        wrap(f"{_FUNCTIONS}.polymorphic_function:Function.get_concrete_function", self._on_export, "exports")
        wrap(f"{_FUNCTIONS}.tracing_compilation:_maybe_define_function", self._on_lookup, "earlier traces")
        wrap(f"{_FUNCTIONS}.tracing_compilation:_create_concrete_function", self._on_trace, "a trace's arguments")

    def _open_window(self) -> None:
        self._calls: list[tuple[Any, Sequence[Any]]] = []
        self._due: dict[Probe, None] = {}
        self._snapshot: dict[int, Any] = {}
        self._snapped: set[int] = set()
        self._bytes, self._deadline = 0, math.inf

    def probe(self, ask: Ask) -> None:
        if not any(gradient is not None for gradient in ask.gradients) or not _can_probe(self._scene):
            return
        probe = Probe(ask)
        _probes[probe.state.handle._id] = probe
        ask.graph._gradmend_probes = [*getattr(ask.graph, "_gradmend_probes", ()), probe]
        self._careful = _CAREFUL_STEPS

    def _find_probes(self, function: Any) -> list[Probe]:
        found: list[Probe] | None = self._probes_of.get(function)
        if found is None:
            keys = (getattr(tensor, "_id", -1) for tensor in function.graph.external_captures)
            found = [_probes[key] for key in keys if key in _probes]
            self._probes_of.put(function, found)
        return found

    def _on_lookup(self, original: Callable[..., Any], args: Any, kwargs: Any, options: Any) -> Any:
        self._arguments = (args, kwargs)
        try:
            function = original(args, kwargs, options)
            if self._traced.get(function) is None:
                with self._session.guard:
                    self._traced.put(function, True)
                    if options.function_cache is not None and _takes_gradients(function.graph):
                        options.function_cache.clear()  # it was traced before anything was watching
                function = original(args, kwargs, options)
            if self._scene.thread.exporting and hasattr(function, "_gradmend_cache"):
                function._gradmend_cache.clear()
                function = original(args, kwargs, options)
            return function
        finally:
            self._arguments = None

    def _on_export(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A trace that is asked for by name may be saved or converted, so it must hold no probe."""
        thread = self._scene.thread
        is_pipeline = "structured_function" in sys._getframe(2).f_code.co_filename
        was, thread.exporting = thread.exporting, thread.exporting or not is_pipeline
        try:
            return original(*args, **kwargs)
        finally:
            thread.exporting = was

    def _on_trace(self, original: Callable[..., Any], kind: Any, context: Any, graph: Any, options: Any) -> Any:
        with self._session.guard:
            flat = tf.nest.flatten(self._arguments, expand_composites=True)
            graph._gradmend_arguments = values(item for item in flat if isinstance(item, tf.Tensor))
        function = original(kind, context, graph, options)
        with self._session.guard:
            self._traced.put(function, True)
            if self._find_probes(function) and options.function_cache is not None:
                function._gradmend_cache = options.function_cache
                self._caches = [*(ref for ref in self._caches if ref() is not None), weakref.ref(function)]
        return function

    def close(self) -> None:
        """Drop the traces that hold a probe, so that later calls run the user's own graph."""
        for ref in self._caches:
            if (function := ref()) is not None:
                function._gradmend_cache.clear()

    def _on_call(self, original: Callable[..., Any], function: Any, tensor_inputs: Any, captured_inputs: Any) -> Any:
        if self._scene.thread.quiet:
            return original(function, tensor_inputs, captured_inputs)
        probes: list[Probe] = []
        is_eager = tf.executing_eagerly()
        with self._session.guard:
            probes = self._find_probes(function)
            if probes and not is_eager:
                self._stash_arguments(function, probes, tensor_inputs)
        if not is_eager:
            return original(function, tensor_inputs, captured_inputs)
        if probes:
            self._before(function, probes, tensor_inputs, captured_inputs)
        try:
            if not self._log.on:
                result = original(function, tensor_inputs, captured_inputs)
            else:
                with self._scene.quiet():
                    result = original(function, tensor_inputs, captured_inputs)
                with self._session.guard:
                    self._record(function, [*tensor_inputs, *captured_inputs], result)
        except tf.errors.InvalidArgumentError:
            for probe in probes:
                self._session.check(probe.ask.crash(partial(flows.flow, self._scene, self._log, probe.ask)))
            raise
        if probes:
            self._after(probes)
        return result

    def _stash_arguments(self, function: Any, probes: list[Probe], arguments: Sequence[Any]) -> None:
        """XLA cannot keep a batch whose shape varies, so its caller does."""
        graph = tf.compat.v1.get_default_graph()
        context = graph._get_control_flow_context()
        own = [probe for probe in probes if probe.under_xla and probe.ask.graph is function.graph]
        if not own or context is None or not _can_probe(self._scene):
            return
        graph._set_control_flow_context(context.outer_context)  # the call itself is made in XLA's context
        try:
            for probe in () if control_flow_util.GraphOrParentsInXlaContext(graph) else own:
                with record.stop_recording(), tf.name_scope("gradmend"):
                    probe.stash(_by_slot(function.graph, arguments))
        finally:
            graph._set_control_flow_context(context)

    def _record(self, function: Any, inputs: list[Any], result: Any) -> None:
        flat = tf.nest.flatten(result, expand_composites=True)
        outputs = [tensor for item in flat if (tensor := variables.tensor_of(item)) is not None]
        if self._log.listening and all(isinstance(tensor, tf.Tensor) for tensor in inputs):
            self._log.add(CALL, inputs, outputs, detail=function.graph)

    def _before(self, function: Any, probes: list[Probe], arguments: Sequence[Any], captured: Sequence[Any]) -> None:
        if self._session.step_limit is not None:
            for probe in probes:
                self._session.begin(probe.ask.place.stack)
        with self._lock, self._session.guard:
            if id(function) not in self._snapped:
                self._snapped.add(id(function))
                self._due.update(dict.fromkeys(probes))
                self._deadline = min(self._deadline, time.monotonic() + _WINDOW_SECONDS)
                self._take_snapshot([*arguments, *captured])
            self._calls.append((function.graph, arguments))
            self._bytes += sum([4 * tensor._num_elements() for tensor in arguments])

    def _take_snapshot(self, tensors: Sequence[Any]) -> None:
        """A read shares the variable's memory until the next update, which then makes the only copy."""
        with aside(self._scene), tf.device("CPU"):
            for handle in tensors:
                is_new = handle.dtype == tf.resource and handle._id not in self._snapshot
                if is_new and (value := variables.read(handle)) is not None:
                    self._snapshot[handle._id] = value if "CPU" in value.backing_device else tf.identity(value)
        size = sum(4 * value._num_elements() for value in self._snapshot.values())
        self._careful = min(self._careful, max(_CAREFUL_BYTES // max(size, 1), 2))

    def _after(self, probes: list[Probe]) -> None:
        is_full = len(self._calls) >= _WINDOW_STEPS or self._bytes > _WINDOW_BYTES or time.monotonic() > self._deadline
        if self._careful or is_full or self._session.step_limit is not None:
            self._careful = max(self._careful - 1, 0)
            self.flush()
        if self._log.on and not self._careful:
            self._log.rest()

    def flush(self) -> None:
        with self._lock, self._session.guard, aside(self._scene):
            for probe in self._due:
                self._check(probe)
            self._open_window()

    def _check(self, probe: Probe) -> None:
        steps, loss, found = probe.collect()
        if not steps:
            return
        ask = probe.ask
        spoiled = not all(math.isfinite(norm) for norm in found if norm is not None)

        flow, measure = partial(flows.flow, self._scene, self._log, ask), partial(self._measure, probe, spoiled)
        self._check_rules(probe)
        weights = partial(ask.weights, self._scene)
        self._session.check(ask.request(found, flow, measure=measure, loss=loss, steps=steps, weights=weights))

    def _check_rules(self, probe: Probe) -> None:
        """A replay gives the values that the step's hand-written gradients met."""
        ask = probe.ask
        calls = getattr(ask.graph, "_gradmend_rule_calls", [])
        calls[:] = [call for call in calls if call.tries and self._session.wants_rule(call.definitions)]
        if calls:
            batch = next((arguments for graph, arguments in reversed(self._calls) if graph is ask.graph), ())
            known = probe.stashed() | _by_slot(ask.graph, batch)
            replay = flows.replay_graph(self._scene, ask, known, Scratch(self._snapshot), whole=False)
            for call in calls:
                call.check(self._scene, replay.value)

    def _measure(self, probe: Probe, spoiled: bool) -> Flow | None:
        """Zeros show in any step. A NaN shows only in the step that made it, so the window is run up to that one."""
        ask, scratch, stashed = probe.ask, Scratch(self._snapshot), probe.stashed()
        batches = [arguments for graph, arguments in self._calls if graph is ask.graph] or [()]
        batches = batches if spoiled and not stashed else batches[-1:]
        for number, arguments in enumerate(batches, 1):
            known = _by_slot(ask.graph, arguments)
            replay = flows.replay_graph(self._scene, ask, stashed | known, scratch, whole=number < len(batches))
            sizes = (norms.of_any(replay.value(ask.gradients[index])) for index in probe.present)
            if number == len(batches) or not all(size is None or math.isfinite(size) for size in sizes):
                return replay.measure()
        return None


def _by_slot(graph: Any, arguments: Sequence[Any]) -> dict[int, Any]:
    return {slot._id: given for slot, given in zip(graph.inputs, arguments, strict=False)}


def _can_probe(scene: Scene) -> bool:
    if (
        scene.thread.exporting
        or not tf.compat.v1.executing_eagerly_outside_functions()
        or save_context.in_save_context()
    ):
        return False
    callers = {frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe())}
    # Vectorised loops and input pipelines cannot take an op with state. A `for` over a dataset can.
    if "_pfor_impl" in callers or ("wrapper_helper" in callers and "_tf_ag_dataset_for_stmt" not in callers):
        return False
    return "TPU" not in type(tf.distribute.get_strategy()).__name__


def _takes_gradients(graph: Any) -> bool:
    inner = (getattr(function, "graph", None) for function in graph._functions.values())
    ops = (op for each in (graph, *filter(None, inner)) for op in each.get_operations())
    return any("gradient_tape/" in op.name or "gradients/" in op.name for op in ops)
