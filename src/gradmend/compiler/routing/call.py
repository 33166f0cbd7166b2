"""One call of a differentiable function: capture, plan, and run, with the recorded route behind both."""

from __future__ import annotations

import operator
import traceback
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np

from gradmend import frameworks
from gradmend._usercode import user_line, user_place
from gradmend.compiler import state, trees
from gradmend.compiler.backend import Backend, Shortcut, backend_for
from gradmend.compiler.backends import framework as tensor
from gradmend.compiler.backends import python as recorded
from gradmend.compiler.complex_values import Parts, complex_of, joined, parted
from gradmend.compiler.errors import (
    CompilerFaultWarning,
    NotDifferentiableError,
    SlowRouteWarning,
    Unsupported,
    is_deliberate,
)
from gradmend.compiler.frontend import origins
from gradmend.compiler.frontend.tracing import Captured, Facts, Output, Request, capture
from gradmend.compiler.frontend.tracing.allowance import Allowance
from gradmend.compiler.frontend.tracing.draws import first_draw
from gradmend.compiler.frontend.tracing.inputs import is_array, result_model, spec_of
from gradmend.compiler.ir.graph import Op, Value
from gradmend.compiler.journal import journal, journaling, redrawn
from gradmend.compiler.routing import kernels
from gradmend.compiler.routing.memory import Options
from gradmend.compiler.routing.plan import NATIVE, RECORDED, TENSOR, Choice, Plan, Planner, Setting
from gradmend.compiler.routing.regions import Region
from gradmend.compiler.routing.repeats import Repeat
from gradmend.compiler.routing.work import Meter, calls_host_on_constants, roughly
from gradmend.compiler.transforms.activity import varied

# Steps of the recorded route from which it is slow enough to mention.
_MANY_STEPS = 5000
_OF_PYTHON = (
    *(ArithmeticError, AssertionError, AttributeError, LookupError, NameError),
    *(TypeError, ValueError, RecursionError, StopIteration),
)
# Scalar operations from which a call on NumPy arrays alone repays compiling.
_WORTH_COMPILING = 200_000
P = TypeVar("P")


def _outline(leaf: Any) -> Any:
    """As much of an argument that is no array as is likely to change how the function is traced."""
    if isinstance(leaf, (bool, str, type(None))):
        return leaf
    return type(leaf) if isinstance(leaf, (int, float, np.generic)) else id(leaf)


class Call:
    def __init__(self, options: Options, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.options, self.memory, self.args, self.kwargs = options, options.memory, args, kwargs
        self.leaves, self._rest = trees.flattened((tuple(args), kwargs))
        self.arrays: list[Any] = []
        context = []
        for leaf in self.leaves:
            if is_array(leaf):
                self.arrays.append(leaf)
                context.append((type(leaf), leaf.dtype, state.can_write(leaf)))
            else:
                self._rest.append(leaf)
                context.append(_outline(leaf))
        self.specs = list(map(spec_of, self.arrays))
        # Those among the arguments, until capture has found the rest.
        self.tensors = [array for array in self.arrays if not isinstance(array, np.ndarray)]
        self.framework = frameworks.first_owner(self.tensors)
        self._context = (*context, *kwargs)
        # Too much has happened for Python to start the call again.
        self._is_final = False
        # An earlier capture that has just been found to hold.
        self._repeated: Captured | None = None
        self._exact = (self._context, *self.specs)

    @cached_property
    def is_staging(self) -> bool:
        return not all(backend_for(frameworks.owner(each) or "").has_values(each) for each in self.tensors)

    @property
    def backend(self) -> Backend:
        return backend_for(self.framework or "")

    def _of_real_parts(self) -> Call | None:
        """The call with each complex argument in two, if there is one."""
        pairs = zip(self.arrays, self.specs, strict=True)
        parts = {id(each): Parts(*self.backend.parts(each)) for each, spec in pairs if spec.dtype.kind == "c"}
        return Call(self.options, *parted((tuple(self.args), self.kwargs), parts)) if parts else None

    def run(self) -> Any:
        if real := self._of_real_parts():
            return real.run()
        self._repeated = self._as_before()
        if self._repeated is not None and (results := self._by_shortcut(self._repeated)) is not None:
            return joined(self.structured(self._repeated, results), complex_of)
        return joined(self._routed(), complex_of)

    def _as_before(self) -> Captured | None:
        repeat: Repeat | None = None if state.has_shadows() else self.memory.repeats.get(self._exact)
        return repeat.captured_for(self.arrays, [self.options.function, *self._rest]) if repeat else None

    def _by_shortcut(self, captured: Captured) -> list[Any] | None:
        shortcut: Shortcut | None = captured.memo.get(kernels.SHORTCUT)
        if shortcut is None or state.was_stored(captured.sources):
            return None
        try:
            results = shortcut(captured.sources)
        except (Unsupported, *_OF_PYTHON):
            # It has had no effects. The general way meets the error again, and knows what to do.
            captured.memo[kernels.SHORTCUT] = None
            return None
        self.framework = self.framework or frameworks.first_owner(results or ())
        return results

    def _routed(self) -> Any:
        with journaling(self.framework is not None and self.backend.is_recomputing()) as done:
            done.is_live = not (done.is_recomputing and self.is_staging)
            if self.options.route == RECORDED:
                return self._recorded(None)
            captured = None
            try:
                captured, setting, plan = self._planned(self._plan)
                result = self._recorded(None, captured) if plan is None else self._run(captured, plan, setting)
            except Unsupported as reason:
                failure = reason
            except Exception as error:
                # A framework's own exceptions, as for running out of memory or ending a checkpoint, must reach it.
                if (
                    self.options.route
                    or self._is_final
                    or isinstance(error, state.LostWrite)
                    or not isinstance(error, _OF_PYTHON)
                ):
                    if captured is not None:
                        captured.effects.undo()
                    raise
                # If the error is the function's own, such as a bad index, Python raises it again with its traceback.
                failure = Unsupported(f"compiled code met {type(error).__name__}: {error}")
                failure.fault = None if is_deliberate(error) else error
            else:
                captured.effects.keep()
                return result
            done.rewind()
            if captured is not None and captured.frameworks:
                self.memory.repeats.put(self._exact, None)
            return self._recorded(failure, captured)

    def explain(self) -> list[Choice]:
        if real := self._of_real_parts():
            return real.explain()
        if self.options.route == RECORDED:
            return [Choice(None, "function", RECORDED, "it was asked for")]
        try:
            captured, _, plan = self._planned(self._fresh_plan)
        except Unsupported as reason:
            return [Choice(reason.site, "function", RECORDED, reason.reason)]
        captured.effects.undo()
        return plan.choices

    def _planned(self, planner: Callable[[Captured, Setting], P]) -> tuple[Captured, Setting, P]:
        """Where it raises, the capture has left no trace."""
        captured = self.capture()
        try:
            setting = self._setting(captured)
            return captured, setting, planner(captured, setting)
        except BaseException as error:
            captured.effects.undo()
            if not isinstance(error, Unsupported) or not captured.extents or self.memory.fixed_sizes.get(self._exact):
                raise
        # A route may yet take the graph that has this call's sizes written into it.
        self.memory.fixed_sizes.put(self._exact, True)
        self.memory.repeats.put(self._exact, None)
        return self._planned(planner)

    def capture(self) -> Captured:
        context, exact = self._context, self._exact
        rest = [self.options.function, *self._rest]
        captured, self._repeated = self._repeated or self._as_before(), None
        if captured is None:
            captured = self._capture_anew(context)
            repeat = Repeat(captured, self.arrays, rest) if captured.guards.is_repeatable else None
            self.memory.repeats.put(exact, repeat if repeat and repeat.is_sound else None)
        self.tensors = [source for source in captured.sources if not isinstance(source, np.ndarray)]
        owners = {*map(frameworks.owner, self.tensors), *captured.frameworks}
        if len(owners) > 1:
            captured.effects.undo()
            raise Unsupported("tensors of two frameworks meet")
        self.framework = owners.pop() if owners else None
        return captured

    def _capture_anew(self, context: Hashable) -> Captured:
        symbolic = self.memory.symbolic_axes(context, self.arrays, self.specs, self.is_staging)
        if self.memory.fixed_sizes.get(self._exact):
            symbolic = [()] * len(symbolic)
        shapes = (
            tuple(None if axis in axes else size for axis, size in enumerate(spec.shape))
            for spec, axes in zip(self.specs, symbolic, strict=True)
        )
        key = (context, *shapes)
        exact = self._exact
        # Where the recorded route can stand in, a function that failed at some length is not tried at each call.
        if (failure := self.memory.failures.get(exact)) and not self.options.route and not self.is_staging:
            raise Unsupported(failure.reason, failure.site)
        request = Request(self.options.function, self.args, self.kwargs, symbolic, lambda: self.is_staging)
        request.is_single = self.options.precision == "single"
        is_barred = self.framework is not None and self.backend.host_barrier(self.tensors)
        request.allowance = Allowance(is_patient=bool(self.options.route or is_barred))
        request.can_report = not is_barred
        request.can_call_host = not is_barred and not (self.options.route == TENSOR and self.is_staging)
        is_remote = self.framework is not None and self.backend.on_accelerator(self.tensors)
        request.is_on_host = not (is_barred or is_remote or self.options.route == TENSOR)
        request.outliner = None if self.options.route == TENSOR else Region
        try:
            captured, facts = self._first_that_works(request, self.memory.facts.get(key))
        except Unsupported as reason:
            if not reason.is_passing:
                self.memory.failures.put(exact, Unsupported(reason.reason, reason.site))
            raise
        self.memory.facts.put(key, facts)
        if self.is_staging and calls_host_on_constants(captured.graph, captured.sources):
            return self._folded(request, captured)
        return captured

    def _folded(self, request: Request, unfolded: Captured) -> Captured:
        """With the NumPy arguments as constants, so that SciPy runs on them once and needs no host afterwards."""
        unfolded.effects.undo()
        try:
            return capture(replace(request, folds_arrays=True), Facts())
        except Unsupported:
            return self._first_that_works(replace(request, allowance=Allowance()), None)[0]

    def _first_that_works(self, request: Request, known: Facts | None) -> tuple[Captured, Facts]:
        attempts = [(request, Facts(known))] if known else []
        attempts.append((request, Facts()))
        if any(
            size is not None
            for spec, axes in zip(self.specs, request.symbolic, strict=True)
            for size in (spec.shape[a] for a in axes)
        ):
            attempts.append((replace(request, symbolic=()), Facts()))
        first = None
        for attempt, facts in attempts:
            try:
                return capture(attempt, facts), facts
            except Unsupported as reason:
                first = first or reason
                if not reason.may_pass or reason.is_passing:
                    raise
        if len(self.tensors) < len(self.arrays) and (self.is_staging or self.options.route):
            # In a staged graph they are constants anyway.
            return capture(replace(request, folds_arrays=True), Facts()), Facts()
        assert first is not None
        raise first

    def _setting(self, captured: Captured) -> Setting:
        if "extents" not in captured.memo:
            sizes = (spec_of(captured.sources[which]).shape[axis] for which, axis in captured.extents)
            captured.memo["extents"] = tuple(map(roughly, sizes))
        extents, forced = captured.memo["extents"], self.options.route
        if self.framework is None:
            return Setting(extents, forced=forced, needs_fallback=captured.needs_fallback)
        backend, is_staging = self.backend, self.is_staging
        return Setting(
            extents,
            backend.host_barrier(self.tensors),
            backend.on_accelerator(self.tensors),
            forced,
            captured.needs_fallback,
            backend.has_64_bits(),
            is_staging,
            self.framework,
            has_many_small_ops=captured.has_many_small_ops and not is_staging,
        )

    def _plan(self, captured: Captured, setting: Setting) -> Plan | None:
        graph = captured.graph
        if self.framework is None:
            meter = Meter(dict(zip(graph.sizes, setting.extents, strict=True)))
            loops = sum(meter.work(node) for node in graph.body if not isinstance(node, Op))
            if self.options.route != NATIVE and loops < _WORTH_COMPILING:
                return None
            setting = setting._replace(forced=NATIVE)
        key = (graph.text, setting)
        if (plan := self.memory.plans.get(key)) is None:
            self.memory.plans.put(key, plan := self._fresh_plan(captured, setting))
        return plan

    def _fresh_plan(self, captured: Captured, setting: Setting) -> Plan:
        return Planner(captured.graph, setting, self.memory.kernels).plan()

    def _run(self, captured: Captured, plan: Plan, setting: Setting) -> Any:
        if not journal().is_live and (draw := first_draw(captured.graph)):
            raise redrawn(draw.site)
        traced, captured = captured, self._with_inputs(captured)
        if self.framework is None:
            assert plan.kernel is not None
            results = kernels.on_numpy(plan.kernel, captured)
        else:
            if setting.on_accelerator and plan.uses_host:
                choice = next(choice for choice in plan.choices if choice.route == NATIVE)
                self._warn(
                    "copy", f"copies its data to the host and back, because {Unsupported(choice.reason, choice.site)}"
                )
            if not self.is_staging and not self.options.route and (slow := [c for c in plan.choices if c.is_slow]):
                self._warn("steps", f"runs a loop op by op, because {Unsupported(slow[0].reason, slow[0].site)}")
            if plan.kernel is not None:
                results = kernels.on_tensors(plan.kernel, captured, self)
            else:
                extents = [self._extent(captured.sources[which], axis) for which, axis in captured.extents]
                results = tensor.lower(plan.graph, extents, captured.sources, self.framework)
        return self.structured(traced, results)

    def _with_inputs(self, captured: Captured) -> Captured:
        graph, written = captured.graph, state.written_by(captured.stores)

        def reaches_result(value: Value) -> bool:
            count = sum(isinstance(leaf, Output) for leaf in trees.leaves(captured.structure))
            return not varied(graph.body, [value]).isdisjoint(graph.outputs[:count])

        pairs = list(zip(captured.sources, graph.inputs, strict=True))
        inputs = [state.as_input(source, x in written, partial(reaches_result, x)) for source, x in pairs]
        if all(map(operator.is_, inputs, captured.sources)):
            return captured
        self.tensors = [each for each in inputs if not isinstance(each, np.ndarray)]
        return captured.on(inputs)

    def _extent(self, source: Any, axis: int) -> Any:
        size = spec_of(source).shape[axis]
        return self.backend.shape(self.backend.read(source))[axis] if size is None else size

    def structured(self, captured: Captured, results: Sequence[Any]) -> Any:
        if "dtype" not in captured.memo:
            captured.memo["dtype"] = result_model(self.arrays, self.tensors, self.framework is not None).dtype
        float_dtype, remaining = captured.memo["dtype"], iter(results)

        def result_for(leaf: Any) -> Any:
            if not isinstance(leaf, Output):
                return leaf
            result, dtype = next(remaining), float_dtype if leaf.dtype.kind == "f" else leaf.dtype
            return np.asarray(result, dtype)[()] if self.framework is None else self.backend.cast(result, dtype)

        result = trees.mapped(result_for, captured.structure)
        if captured.stores:
            self._is_final, sources = (
                True,
                dict[Hashable, Any](zip(captured.graph.inputs, captured.sources, strict=True)),
            )
            state.put_in_place(captured.stores, remaining, sources, trees.leaves(result))
        return result

    def _recorded(self, failure: Unsupported | None, captured: Captured | None = None) -> Any:
        if captured is not None:
            captured.effects.undo()
        name = origins.name_of(self.options.function)
        if failure is not None and self.options.route:
            raise NotDifferentiableError(f"`{name}` cannot take the {self.options.route} route: {failure}")
        self._is_final = True
        on_run = None if failure is None or failure.is_passing else partial(self.after_python, failure)
        try:
            return recorded.run(
                self.options.function, self.args, self.kwargs, output_shape=self.options.output_shape, on_run=on_run
            )
        except Unsupported as barrier:
            why = f", because {failure}" if failure else ""
            raise NotDifferentiableError(
                f"{user_line()}: `{name}` has to run on the host{why}. But {barrier}."
            ) from None

    def after_python(self, failure: Unsupported, steps: int, is_differentiated: bool = False) -> None:
        if failure.fault is not None:
            where = traceback.extract_tb(failure.fault.__traceback__)[-1]
            text = f"runs as Python, because of a fault in gradmend ({where.filename}:{where.lineno}): {failure}"
            self._warn("fault", text, CompilerFaultWarning)
        elif (steps >= _MANY_STEPS and (self.tensors or is_differentiated)) or (
            self.tensors and self.backend.on_accelerator(self.tensors)
        ):
            self._warn("recorded", f"is not compiled, and runs as Python on the host at each call, because {failure}")

    def _warn(self, kind: str, text: str, category: type[Warning] = SlowRouteWarning) -> None:
        if kind not in self.memory.warned:
            self.memory.warned.add(kind)
            message = f"`{origins.name_of(self.options.function)}` {text}"
            warnings.warn_explicit(message, category, *(user_place() or (__file__, 0)))
