"""Hooks `jax.grad` and `jax.value_and_grad`, whose cut gradients are silent zeros."""

import inspect
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import jax
import numpy as np
from jax._src import api, core
from jax._src.interpreters import ad, partial_eval

from gradmend.diagnose import keras_models, stacks
from gradmend.diagnose.flow import Cut, Place, Stack
from gradmend.diagnose.recorder import Source
from gradmend.diagnose.session import Session
from gradmend.frameworks._definitions import def_line
from gradmend.frameworks._pace import Pace
from gradmend.frameworks.jax.recording import capture, errors, trial
from gradmend.frameworks.jax.recording.staged import Staged
from gradmend.frameworks.jax.recording.steps import Step
from gradmend.frameworks.jax.recording.tap import tap

_ASKER = "value_and_grad_f"
_STAGED_PACE = (32, 251)  # a probe costs as much as the step itself
_EAGER_PACE = (32, 31)
_MOST_UNRUN = 64
_UNSEEN = "jax.vjp and the Jacobian functions are not checked; jax.grad and jax.value_and_grad are"


class JaxRecorder:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._staged = Staged(session)
        self._paces: dict[Stack, Pace] = {}
        self._traced: deque[Step] = deque(maxlen=_MOST_UNRUN)
        self._local = threading.local()
        self._unchecked_loss: Any = None
        self._crash: tuple[Exception, tuple[Cut, list[str]] | None] | None = None
        capture.install(session)
        session.hooks.wrap("jax:vjp", self._on_other, "jax.vjp")
        # This hook, unlike one on `grad` itself, also reaches the functions that `grad` returned earlier.
        codes = (code for code in inspect.unwrap(api.value_and_grad).__code__.co_consts if inspect.iscode(code))
        if called := {"vjp", "_vjp"}.intersection(name for code in codes for name in code.co_names):
            session.hooks.wrap(f"jax._src.api:{called.pop()}", self._on_vjp, "JAX's gradients")
        else:
            session.hooks.missing("jax.value_and_grad:vjp", "JAX's gradients")

    def _on_other(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._session.unjudged(_UNSEEN)
        return original(*args, **kwargs)

    def _on_vjp(self, original: Callable[..., Any], function: Any, *arguments: Any, **options: Any) -> Any:
        asker = sys._getframe(2)
        if getattr(self._local, "inside", False):
            return original(function, *arguments, **options)
        if asker.f_code.co_name != _ASKER:
            self._session.unjudged(_UNSEEN)
            return original(function, *arguments, **options)
        traces, target = list(_traces()), asker.f_locals.get("fun")
        # A derivative that is itself differentiated, or one of JAX's own functions, may well be zero.
        is_nested = any(isinstance(trace, (ad.LinearizeTrace, ad.JVPTrace)) for trace in traces)
        if is_nested or str(getattr(target, "__module__", "")).startswith("jax."):
            return original(function, *arguments, **options)
        is_staged = any(isinstance(trace, partial_eval.DynamicJaxprTrace) for trace in traces)
        stack = stacks.here().stack
        if stack not in self._paces:
            self._paces[stack] = Pace(self._session, *(_STAGED_PACE if is_staged else _EAGER_PACE))
        pace = self._paces[stack]
        if not is_staged and not pace.is_due():
            pace.skip()
            with self._inside():
                value, *rest = original(function, *arguments, **options)
            self._unchecked_loss = None if isinstance(value, core.Tracer) else value
            return value, *rest
        if not is_staged:
            self._unchecked_loss = None
            self._session.begin(stack)
        recording, sources = capture.Capture(self._session.guard), []
        with self._session.guard:
            sources = _sources(target, asker.f_locals.get("argnums", 0), arguments)
        with self._inside(), self._explaining(stack, recording, sources):
            value, pullback, *aux = original(
                recording.wrap(function, options.get("has_aux", False)), *arguments, **options
            )

        def tapped(seed: Any, pullback: Callable[[Any], Any] = pullback) -> Any:
            with self._inside(), self._explaining(stack, recording, sources):
                gradients = pullback(seed)
            with self._session.guard:
                named = [recording.keras_sources.get(index, source) for index, source in enumerate(sources)]
                step = Step(self._session, pace, stack, recording.program, named)
                return self._tapped(step, gradients, [value, *jax.tree.leaves(arguments)], is_staged)
            return gradients

        def with_logs(seed: Any) -> Any:
            """What `grad(..., with_logs=True)` calls instead."""
            gradients, logs = pullback.with_logs(seed)
            return tapped(seed, lambda _: gradients), logs

        vars(tapped)["with_logs"] = with_logs
        return value, tapped, *aux

    def _tapped(self, step: Step, gradients: Any, extras: list[Any], is_staged: bool) -> Any:
        leaves, structure = jax.tree.flatten(gradients)
        if not step.indices or not self._session.active:
            return gradients
        if is_staged:
            self._staged.has_taps = True
            self._traced.append(step)
        marked = tap(step, [leaves[index] for index in step.indices], [*extras, *step.take_tracers()])
        for index, gradient in zip(step.indices, marked, strict=True):
            leaves[index] = gradient
        return jax.tree.unflatten(structure, leaves)

    @contextmanager
    def _inside(self) -> Iterator[None]:
        self._local.inside = True
        try:
            yield
        finally:
            self._local.inside = False

    @contextmanager
    def _explaining(self, stack: Stack, recording: capture.Capture, sources: list[Source]) -> Iterator[None]:
        """The script may handle an error, so what was found is kept until it is known to have ended the run."""
        try:
            yield
        except Exception as error:
            with self._session.guard:
                names = [recording.keras_sources.get(index, source).name for index, source in enumerate(sources)]
                has_begun = len(recording.program.arguments) == len(names)
                self._crash = error, errors.explain(error, stack, recording.program, names) if has_begun else None
            raise

    def explain(self, error: BaseException) -> Cut | None:
        if self._crash is not None and self._crash[0] is error and self._crash[1] is not None:
            self._session.blame(*self._crash[1])
        return errors.integer_argument(error)

    def flush(self) -> None:
        for step in self._traced:
            if not step.has_run and not step.pace.checks:  # compiled ahead of time, and called out of sight
                step.check_structure(1)
        for pace in self._paces.values():
            pace.flush()
        last = [*jax.tree.leaves(self._unchecked_loss), *self._staged.unchecked_weights()]
        if any(not each.is_deleted() and np.isnan(each).any() for each in last if isinstance(each, jax.Array)):
            self._session.ended_with_nan()

    def close(self) -> None:
        """Taps that remain in JAX's caches are identities."""

    def exercise(self, model: Any, x: Any, y: Any, loss: Any) -> bool:
        problem = trial.of_keras(model, x, y, loss) if trial.is_keras(model) else trial.of_tree(model, x, y, loss)
        if problem is not None and not problem[1]:
            self._session.blame(keras_models.nothing_to_train(model, stacks.here().stack))
        elif problem is not None:
            objective, weights = problem
            jax.grad(objective)(weights)
        return problem is not None


def _traces() -> Iterator[Any]:
    trace = core.trace_ctx.trace
    while trace is not None:
        yield trace
        trace = getattr(trace, "parent_trace", None)


def _sources(function: Any, argnums: Any, arguments: tuple[Any, ...]) -> list[Source]:
    """A leaf of a tree is known by its path, so that two losses over one tree can each train a part of it."""
    parameters: list[str] = []
    with suppress(TypeError, ValueError):
        parameters = list(inspect.signature(function).parameters)
    made, sources = Place(def_line(function)), []
    for number, argument in zip([argnums] if isinstance(argnums, int) else argnums, arguments, strict=True):
        name = parameters[number] if 0 <= number < len(parameters) else f"argument {number}"
        leaves = jax.tree.leaves_with_path(argument)
        for path, leaf in leaves:
            route = jax.tree_util.keystr(path)
            key = ("jax", route, len(leaves), getattr(leaf, "shape", ())) if path else None
            sources.append(Source(name + route, key, made))
    return sources
