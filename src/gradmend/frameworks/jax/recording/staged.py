"""Checks the steps inside a jitted function, without changing what is compiled or how it is dispatched.

At a call that is due, a second compiled function, the probe, computes the gradients from the same arguments.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import jax
from jax._src import api, core, lib, pjit, xla_bridge

from gradmend.diagnose.session import Session
from gradmend.frameworks.jax.recording import program, releases
from gradmend.frameworks.jax.recording.steps import Step, norms_of
from gradmend.frameworks.jax.recording.tap import tap_p

_MOST_PROBED = 16  # taps in one function: a Python loop under jit leaves one for each turn


class _Probe:
    def __init__(self, closed: Any, steps: list[Step]) -> None:
        self.steps = steps
        self._found: list[tuple[Step, Any, int | None]] = []
        self._run: Callable[..., Any] | None = None
        calls_out = any(program.reaches_outside(eqn.primitive.name) for eqn in program.equations(closed.jaxpr))
        if program.only_prints(closed) and not calls_out:
            quiet = program.without_prints(closed)
            self._run, self._consts = jax.jit(partial(self._trace, quiet.jaxpr)), quiet.consts

    def check(self, args: Sequence[Any]) -> None:
        results: list[Any] = []
        if self._run is not None:
            run, self._run = self._run, None
            with suppress(Exception):  # bad arguments are for the user's own call to complain of
                results = jax.block_until_ready(run(self._consts, list(args)))
                self._run = run
        probed = set()
        for (step, axes, repeats), (norms, values) in zip(self._found, results, strict=False):
            probed.add(step)
            step.arrive([None] * len(step.indices) + values if not axes else values, axes, norms, repeats)
        for step in self.steps:
            if step not in probed:
                step.check_structure(1)

    def _trace(self, jaxpr: Any, consts: Any, args: Any) -> list[Any]:
        self._found, results = [], []  # type: ignore[var-annotated]
        self._expose(jaxpr, consts, args, None, results)
        return results

    def _expose(self, jaxpr: Any, consts: Any, args: Any, repeats: int | None, results: list[Any]) -> None:
        """Evaluate `jaxpr`, and collect the operands of its taps. The compiler drops what they do not need."""
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
        for eqn in jaxpr.eqns:
            inputs = [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in eqn.invars]
            if eqn.primitive is tap_p and len(results) < _MOST_PROBED:
                count, axes = eqn.params["count"], eqn.params["axes"]
                self._found.append((eqn.params["step"], axes, repeats))
                results.append((norms_of(inputs[:count]), inputs if axes else inputs[count:]))
            elif (entry := _first_turn(eqn, inputs)) is not None and _taps(entry[0].jaxpr):
                body, arguments, turns = entry
                self._expose(body.jaxpr, body.consts, arguments, (repeats or 1) * turns if turns else repeats, results)
            with eqn.ctx.manager:
                outputs = releases.bind(eqn.primitive, *inputs, **releases.bind_params(eqn))
            values.update(zip(eqn.outvars, outputs if eqn.primitive.multiple_results else [outputs], strict=True))


def _first_turn(eqn: Any, inputs: list[Any]) -> tuple[Any, list[Any], int | None] | None:
    """The body of a call or a loop, its first arguments, and for a loop how often it is known to run."""
    name, params = eqn.primitive.name, eqn.params
    if name in ("jit", "pjit"):
        return params["jaxpr"], inputs, None
    if name == "while":
        return params["body_jaxpr"], inputs[params["cond_nconsts"] :], 1
    if name == "scan" and params["length"] and _taps(params["jaxpr"].jaxpr):
        fixed, first = sum(releases.scan_layout(params)), -1 if params["reverse"] else 0
        return params["jaxpr"], [*inputs[:fixed], *(rows[first] for rows in inputs[fixed:])], params["length"]
    return None


def _taps(jaxpr: Any) -> list[Step]:
    return list(dict.fromkeys(eqn.params["step"] for eqn in program.equations(jaxpr) if eqn.primitive is tap_p))


class _SharedSlot:
    """JAX has one slot for a hook after each jitted call. `jax_debug_nans` fills it, and empties it on every change."""

    def __init__(self, slot: Any, hook: Callable[..., None]) -> None:
        self._slot, self._hook = slot, hook
        if slot.get_global() is None:
            slot.set_global(hook)
        if slot.get_local() is None:
            slot.set_local(hook)

    def set_global(self, hook: Any) -> None:
        self._slot.set_global(hook or self._hook)

    def set_local(self, hook: Any) -> None:
        self._slot.set_local(hook or self._hook)

    def release(self) -> None:
        if self._slot.get_global() is self._hook:
            self._slot.set_global(None)
        if self._slot.get_local() is self._hook:
            self._slot.set_local(None)


class Staged:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.has_taps = False
        self._probes: weakref.WeakKeyDictionary[Any, _Probe | None] = weakref.WeakKeyDictionary()
        self._by_function: dict[int, tuple[Any, list[Step]]] = {}
        self._local = threading.local()
        # The steps and the results of the latest call, unless it was checked. The next call needs those anyway.
        self._unchecked: tuple[list[Step], Any] = [], None
        if hasattr(pjit, "_python_pjit_helper"):
            session.hooks.wrap("jax._src.pjit:_python_pjit_helper", self._on_untraced_call, "the gradients inside jit")
        else:
            session.hooks.wrap("jax._src.pjit:_run_python_pjit", self._on_call, "the gradients inside jit")
        session.hooks.wrap("jax._src.pjit:_need_to_rebuild_with_fdo", self._on_fast_path, "later steps inside jit")
        if xla_bridge.backends_are_initialized() and not session.is_trial:
            jax.clear_caches()  # a step that was traced before the session began holds no tap

    def _on_untraced_call(
        self, original: Callable[..., Any], function: Any, info: Any, /, *args: Any, **kw: Any
    ) -> Any:
        """Older releases trace and run in one function. It finds the trace made here in its cache."""
        if not core.trace_state_clean():
            return original(function, info, *args, **kw)
        call, flat = pjit._infer_params(function, info, args, kw)
        return self._on_call(lambda *_: original(function, info, *args, **kw), call, flat, function)

    def _on_call(self, original: Callable[..., Any], call: Any, flat: Any, function: Any, *rest: Any) -> Any:
        """JAX comes through here only when its fast dispatch does not know the call."""
        probe = None
        if self.has_taps and not getattr(self._local, "busy", False) and core.trace_state_clean():
            with self._session.guard:
                probe = self._probe(call.params["jaxpr"], function)
        is_due = probe is not None and _is_due(probe.steps)
        if probe is not None and is_due:
            self._session.begin(probe.steps[0].stack)
            self._local.busy = True
            with self._session.guard:
                probe.check(flat)
            self._local.busy = False
        elif probe is not None:
            _skip(probe.steps)
        result = original(call, flat, function, *rest)
        if probe is not None:
            self._unchecked = probe.steps, None if is_due else result[0]
        self._local.stay_slow = probe is not None and self._session.active and _is_due(probe.steps)
        return result

    def _probe(self, closed: Any, function: Any) -> _Probe | None:
        if closed not in self._probes:
            steps = [step for step in _taps(closed.jaxpr) if step.belongs_to(self._session)]
            self._probes[closed] = _Probe(closed, steps) if steps else None
        probe = self._probes[closed]
        if probe is not None:
            key, table = id(function), self._by_function
            table[key] = weakref.ref(function, lambda _: table.pop(key, None)), probe.steps
            self._count_fast_calls()
        return probe

    def _on_fast_path(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """True makes JAX forget this call, so that the next one comes through Python too."""
        return getattr(self._local, "stay_slow", False) or original(*args, **kwargs)

    def _count_fast_calls(self) -> None:
        slot = getattr(api, "_post_hook_state", None)
        if slot is not None and not isinstance(slot, _SharedSlot):
            shared = _SharedSlot(slot, self._after_fast_call)
            self._session.hooks.replace(api, "_post_hook_state", shared)
            self._session.hooks.on_removal(shared.release)
            self._session.hooks.on_removal(self._by_function.clear)
        elif slot is None and (state := lib.jax_jit.global_state()).post_hook is None:  # before JAX 0.8
            state.post_hook = self._after_fast_call
            self._session.hooks.on_removal(partial(api._update_debug_special_global, None))
            self._session.hooks.on_removal(self._by_function.clear)

    def _after_fast_call(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        entry = self._by_function.get(id(getattr(function, "_fun", None)))
        if entry is None:
            return
        self._unchecked = entry[1], result
        for step in entry[1]:
            step.pace.skip()
            if step.pace.is_due():
                function._clear_cache()  # only the dispatch table: the next call comes through Python

    def unchecked_weights(self) -> list[Any]:
        """The results of the latest call that have the shape of a weight, if that call was not checked."""
        steps, results = self._unchecked
        shapes = {shape for step in steps for shape in step.shapes if shape}
        return [each for each in jax.tree.leaves(results) if getattr(each, "shape", None) in shapes]


def _is_due(steps: list[Step]) -> bool:
    return any(step.pace.is_due() for step in steps)


def _skip(steps: list[Step]) -> None:
    for step in steps:
        step.pace.skip()
