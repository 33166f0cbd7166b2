"""Notes each op of a function while JAX differentiates it, so the user's code runs once, as it would anyway."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax._src import core, linear_util

from gradmend.diagnose import keras_models, stacks
from gradmend.diagnose.flow import Place
from gradmend.diagnose.recorder import Source
from gradmend.diagnose.session import Guard, Session
from gradmend.frameworks.jax.recording.program import Op, Program, Slot
from gradmend.frameworks.jax.recording.releases import bind

_TRACE = "jax._src.interpreters.ad:LinearizeTrace"
_SCOPES = "keras.src.backend.common.stateless_scope"  # Keras itself is only half imported when it imports JAX


class _Current(threading.local):
    capture: "Capture | None" = None


current = _Current()


class Capture:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self.program = Program()
        self.trace: Any = None
        self.keras_sources: dict[int, Source] = {}
        """By the index of the argument."""
        self._slots: dict[int, tuple[Any, Slot]] = {}  # holds each value, so that its id stays its own

    def wrap(self, function: Any, has_aux: bool) -> Any:
        if isinstance(function, linear_util.WrappedFun):  # as older releases pass it
            return linear_util.wrap_init(self.wrap(function.call_wrapped, has_aux), debug_info=function.debug_info)

        def captured(*args: Any) -> Any:
            self.trace, current.capture = core.trace_ctx.trace, self
            try:
                with self._guard:
                    self.program.arguments = [self._define(leaf) for leaf in jax.tree.leaves(args)]
                result = function(*args)
                with self._guard:
                    leaves = jax.tree.leaves(result if has_aux else [result])
                    kept = [*leaves[:1], *(leaf for leaf in leaves[1:] if id(leaf) in self._slots)]
                    self.program.results = [self._slot(leaf) for leaf in kept if _is_array(leaf)]
                return result
            finally:
                self.trace, current.capture, self._slots = None, None, {}

        # JAX's own messages name the function that it is given.
        captured.__dict__.update(getattr(function, "__dict__", {}), __wrapped__=function)
        return captured

    def _define(self, value: Any) -> Slot:
        self._slots[id(value)] = value, (slot := Slot(core.typeof(value)))
        return slot

    def _slot(self, value: Any) -> Slot:
        if id(value) in self._slots:
            return self._slots[id(value)][1]
        slot = self._define(value)
        if isinstance(value, core.Tracer) and getattr(value._trace, "tag", None) is getattr(self.trace, "tag", self):
            # It came out of something unseen, such as shard_map, and may depend on anything.
            self.program.ops.append(Op("call", self.program.arguments, [slot], Place(), {}, None))
        else:
            self.program.constants[slot] = value
        return slot

    def note(self, name: str, inputs: Sequence[Any], result: Any, params: dict[str, Any], run: Any) -> None:
        with self._guard:
            slots = [self._slot(value) for value in inputs]
            outputs = [self._define(value) for value in (result if isinstance(result, (list, tuple)) else [result])]
            self.program.ops.append(Op(name, slots, outputs, stacks.here(), params, run))

    def name_variables(self, pairs: Sequence[tuple[Any, Any]]) -> None:
        with self._guard:
            places = {slot: index for index, slot in enumerate(self.program.arguments)}
            for variable, value in pairs:
                if (index := places.get(self._slots.get(id(value), (None, None))[1])) is not None:
                    self.keras_sources[index] = keras_models.source_of(variable)


def _is_array(value: Any) -> bool:
    return isinstance(value, core.Tracer) or bool(core.valid_jaxtype(value))


def install(session: Session) -> None:
    for method, around in (
        ("process_primitive", _on_primitive),
        ("process_custom_jvp_call", _on_custom_rule),
        ("process_custom_vjp_call", _on_custom_rule),
    ):
        session.hooks.wrap(f"{_TRACE}.{method}", around, "the ops of a differentiated function")
    if hasattr(core.Trace, "stage_value"):
        session.hooks.wrap(f"{_TRACE}.stage_value", _on_stage, "the ops of a differentiated function")
    session.hooks.on_import(_SCOPES, partial(_hook_keras, session))


def _hook_keras(session: Session) -> None:
    with session.guard:
        session.hooks.wrap(f"{_SCOPES}:StatelessScope.__init__", _on_scope, "the names of Keras's variables under JAX")


def _on_scope(original: Callable[..., None], scope: Any, *args: Any, **kwargs: Any) -> None:
    original(scope, *args, **kwargs)
    pairs = args[0] if args else kwargs.get("state_mapping")
    if current.capture is not None and isinstance(pairs, list):
        current.capture.name_variables(pairs)


def _noting(trace: Any, call: Callable[[], Any], name: str, inputs: Any, params: dict[str, Any], run: Any) -> Any:
    capture = current.capture
    if capture is None or capture.trace is not trace:
        return call()
    try:
        result = call()
    except Exception:
        capture.note(name, inputs, [], params, None)  # the op that failed may be the cut
        raise
    capture.note(name, inputs, result, params, run)
    return result


def _on_primitive(original: Callable[..., Any], trace: Any, primitive: Any, inputs: Any, params: Any) -> Any:
    call = partial(original, trace, primitive, inputs, params)
    return _noting(trace, call, primitive.name, inputs, params, primitive.bind)


def _on_custom_rule(original: Callable[..., Any], trace: Any, primitive: Any, *args: Any, **params: Any) -> Any:
    *functions, inputs = args
    call = partial(original, trace, primitive, *args, **params)
    return _noting(
        trace, call, primitive.name, inputs, {**params, "subfuns": tuple(functions)}, partial(bind, primitive)
    )


def _on_stage(original: Callable[..., Any], trace: Any, value: Any) -> Any:
    return _noting(trace, partial(original, trace, value), "copy", [value], {}, lambda value: value)
