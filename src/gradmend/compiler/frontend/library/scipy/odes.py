"""`solve_ivp` and `odeint`.

The gradient is that of a compiled integration. For SciPy's RK45 and RK23 with `t_eval`, that takes SciPy's steps and
gives the value too. Everything else has its value from SciPy, on the compiled right-hand side.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradmend.compiler import trees
from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.callback import Callback
from gradmend.compiler.frontend.engine import engine
from gradmend.compiler.frontend.library import prelude
from gradmend.compiler.frontend.library.arithmetic import clip, maximum
from gradmend.compiler.frontend.library.axes import as_dim
from gradmend.compiler.frontend.library.creation import iota, zeros
from gradmend.compiler.frontend.library.implicit import arbitrary_change, at_root, callback, on_host, with_gradient_of
from gradmend.compiler.frontend.library.joining import concatenate
from gradmend.compiler.frontend.library.registry import only
from gradmend.compiler.frontend.library.scipy import integration_prelude
from gradmend.compiler.frontend.library.scipy.roots import Options, scipy, solver
from gradmend.compiler.frontend.library.sorting import argsort
from gradmend.compiler.frontend.library.values import (
    Traced,
    detached,
    doubles,
    expanded,
    known,
    real_only,
    require,
    select,
)
from gradmend.compiler.frontend.models import Model, Result
from gradmend.compiler.ir import sizes
from gradmend.compiler.ir.types import FLOAT64, INT

MODULE = "scipy.integrate"
_COMPILED, _EXPLICIT = ("RK45", "RK23"), ("RK45", "RK23", "DOP853")
_STEP_OPTIONS = {"t_span", "y0", "method", "t_eval", "dense_output", "rtol", "atol", "first_step", "max_step"}


class Problem(Model):
    """An initial value problem, with the Runge-Kutta pair that integrates it."""

    def __init__(self, system: Callback, start: Any, end: Any, state: Traced, options: Options, pair: str) -> None:
        self.system, self.start, self.end, self.state = system, doubles(start), detached(doubles(end)), state
        self.probe = arbitrary_change(state) if known(state) is None or not system.operands else zeros(state.shape)
        self.may_jump = system.may_jump()
        self.rtol, self.atol = maximum(doubles(options["rtol"]), 2.3e-14), maximum(doubles(options["atol"]), 1e-300)
        # A jump shows only as a rejected step, which a loose tolerance may not bring about.
        self.strict_rtol = clip(self.rtol, 1e-11, 1e-7 if self.may_jump and system.operands else 1e-5)
        self.first_step = doubles(0.0 if options.get("first_step") is None else options["first_step"])
        self.max_step = doubles(options.get("max_step", np.inf))
        # After this many steps the problem counts as stiff.
        self.explicit_steps: Any = None
        method = scipy(pair, MODULE)
        self.exponent, self.nodes = 1 / (method.error_estimator_order + 1), np.append(method.C, 1.0)
        self.stages = np.zeros((len(self.nodes), len(self.nodes)))
        self.stages[:-1, : method.A.shape[1]], self.stages[-1, :-1] = method.A, method.B
        self.errors, self.interpolant = method.E, method.P.T[::-1].copy()

    def states_at(self, times: Traced) -> Traced:
        """For their derivatives. The times may be in any order."""
        order = argsort(select(self.end >= self.start, times, -times))
        states = zeros((times.shape[0], self.state.shape[0]))
        states[order] = engine().call(integration_prelude.trajectory, self.system, self, times[order], False)
        return states

    def agreed(self, values: Traced, states: Traced) -> Traced:
        """SciPy's values, with the derivatives of `states`. The two integrations must have found the same solution."""
        size = maximum(abs(values).max(initial=0.0), abs(self.state).max())
        require(
            abs(values - states) <= maximum(1000 * self.rtol, 0.01) * size + 1000 * self.atol,
            RuntimeError,
            "two integrations of this ODE disagree, so its derivative cannot be trusted. If a brief input can be "
            "stepped over, limit the step size. If the system is chaotic, shorten the span",
        )
        return with_gradient_of(values, states)

    def expect_stiffness(self, evaluations: Traced) -> None:
        """An implicit step costs more the larger the system, so explicit ones are given longer there."""
        # Rounding limits what extrapolation can reach.
        self.strict_rtol = maximum(self.strict_rtol, 1e-9)
        self.explicit_steps = 50 + evaluations * (1 + int(self.state.size) // 8)


def _system(function: Any, extra: tuple[Any, ...], state: Traced, call: Callable[..., Any]) -> Callback:
    def slope(y: Traced, t: Traced) -> Traced:
        found = doubles(real_only(call(function, t, y, *extra), "an ODE")).reshape(-1)
        return expanded(found, y.shape)

    return callback(slope, state, 0.0)


def _host_jacobian(options: Options, name: str, extra: tuple[Any, ...], state: Traced, call: Any) -> None:
    if callable(function := options.get(name)):
        options[name] = callback(lambda y, t: _dense(call(function, t, y, *extra)), state, 0.0)


def _dense(matrix: Any) -> Any:
    return matrix.toarray() if hasattr(matrix, "toarray") else matrix


@solver("odeint", MODULE)
def _odeint(name: str, function: Any, options: Options) -> Traced:
    only("odeint: full_output", options.pop("full_output", False), False)
    extra, is_time_first = options.pop("args", ()), options.pop("tfirst", False)
    state, times = doubles(real_only(options["y0"], name)).reshape(-1), doubles(options["t"])

    def call(function: Any, t: Traced, y: Traced, *extra: Any) -> Any:
        return engine().call(function, *((t, y) if is_time_first else (y, t)), *extra)

    def run(given: Any) -> tuple[Any, ...]:
        values, details = scipy(name, MODULE)(given[0], **given[1], full_output=True)
        if details["message"] not in ("Integration successful.", "Nothing was done; the integration time was 0."):
            raise RuntimeError(f"`odeint` failed, so its result has no derivative: {details['message']}")
        return values, details["nfe"].max(initial=0)

    system = _system(function, extra, state, call)
    _host_jacobian(options, "Dfun", extra, state, call)
    given = (system, options | {"y0": state, "t": times})
    values, evaluations = on_host(name, run, given, ((*times.shape, *state.shape), FLOAT64), ((), INT))
    settings = {key: 1.49012e-8 if options.get(key) is None else options[key] for key in ("rtol", "atol")}
    # LSODA never steps far beyond the next output, and a brief input may rely on that to be noticed.
    widest = abs(detached(times[1:] - times[:-1])).max(initial=1e-300)
    settings["max_step"] = select(doubles(options.get("hmax", 0.0)) > 0, options.get("hmax", 0.0), widest)
    problem = Problem(system, times[0], times[-1], state, settings, "RK45")
    problem.expect_stiffness(evaluations)
    return problem.agreed(values, engine().call(integration_prelude.trajectory, system, problem, times, False))


class _Survey:
    """SciPy's own solution. Its sizes and then its arrays are asked for, so the latest one is kept."""

    def __init__(self, flags: list[Options]) -> None:
        self.flags = flags
        self._latest: tuple[Any, Any] = (None, None)

    def solution(self, given: Any) -> Any:
        system, events, options, operands = given
        key = [np.asarray(leaf).tobytes() for leaf in trees.leaves(operands)]
        latest, found = self._latest
        if latest != key:
            stops = [_swapped(event, **flags) for event, flags in zip(events, self.flags, strict=True)]
            if callable(options.get("jac")):
                options["jac"] = _swapped(options["jac"])
            found = scipy("solve_ivp", MODULE)(_swapped(system), **options, events=stops or None)
            if not found.success:
                raise RuntimeError(f"`solve_ivp` failed, so its result has no derivative: {found.message}")
            self._latest = key, found
        return found

    def counts(self, given: Any) -> list[Any]:
        self._latest = (None, None)
        found = self.solution(given)
        return [found.status, found.nfev, len(found.t), *map(len, found.t_events or ())]

    def arrays(self, given: Any) -> list[Any]:
        found, size = self.solution(given), np.size(given[2]["y0"])
        states = [np.transpose(found.y), *(found.y_events or ())]
        return [found.t, *(found.t_events or ()), *(np.reshape(each, (-1, size)) for each in states)]

    def interpolated(self, given: Any) -> list[Any]:
        return [self.solution(given[0]).sol(given[1]).T]


def _swapped(function: Callable[..., Any], **attributes: Any) -> Callable[..., Any]:
    def swapped(t: Any, y: Any) -> Any:
        return function(y, t)

    vars(swapped).update(attributes)
    return swapped


class Interpolant(Model):
    """The dense output."""

    def __init__(self, problem: Problem, survey: _Survey, given: Any) -> None:
        self._problem, self._survey, self._given = problem, survey, given

    def __call__(self, t: Any) -> Traced:
        problem, times = self._problem, doubles(t).reshape(-1)
        way = select(problem.end >= problem.start, 1.0, -1.0)
        margin = 1e-9 * abs(problem.end - problem.start)
        is_inside = (way * (times - problem.start) >= -margin) & (way * (problem.end - times) >= -margin)
        require(is_inside, RuntimeError, "the dense output of `solve_ivp` has no derivative outside the solution")
        shape = (*times.shape, *problem.state.shape)
        (values,) = on_host("solve_ivp", self._survey.interpolated, (self._given, times), (shape, FLOAT64))
        inside = with_gradient_of(select(way * (problem.end - times) < 0, problem.end, times), times)
        states = problem.agreed(values, problem.states_at(inside))
        return states.T if doubles(t).shape else states[0]


def _crossings(system: Callback, event: Callback, times: Traced, states: Traced) -> tuple[Traced, Traced]:
    """The times and states of an event with their derivatives, from the states at fixed times."""

    def cross(place: Any, found: tuple[Traced, Traced]) -> None:
        t, y = times[place], states[place]

        def advanced(delay: Traced) -> Traced:
            """Kutta's rule, which has as many exact derivatives as the root has."""
            first = system(y, t)
            second = system(y + delay / 2 * first, t + delay / 2)
            return y + delay / 6 * (first + 4 * second + system(y + delay * (2 * second - first), t + delay))

        path, zero = callback(advanced, 0.0), doubles(0.0)
        residual = callback(lambda delay: event(path(delay), t + delay).reshape(()), zero)
        if (slope := residual.slopes(zero)) is None:
            raise Unsupported("an event function has to be smooth where it is zero")
        delay = at_root(residual, zero, slope)[0]
        found[0][place], found[1][place] = t + delay, path(delay)

    found = zeros(times.shape), zeros(states.shape)
    engine().call(prelude.each_place, lambda place: cross(place, found), times.shape[0])
    return found


@solver("solve_ivp", MODULE)
def _solve_ivp(name: str, function: Any, options: Options) -> Result:
    extra, given_events = options.pop("args", None), options.pop("events", None)
    extra, is_vectorized = () if extra is None else tuple(extra), options.pop("vectorized", False)
    events = [] if given_events is None else [given_events] if callable(given_events) else list(given_events)
    method = getattr(method := options.get("method", "RK45"), "__name__", method)
    only("solve_ivp: method", method, *_EXPLICIT, "Radau", "BDF", "LSODA")
    state, (start, end) = doubles(real_only(options["y0"], name)), map(doubles, options["t_span"])
    if state.ndim != 1:
        raise ValueError("`y0` must be 1-dimensional.")
    wanted = None if options.get("t_eval") is None else doubles(options["t_eval"])

    def call(function: Any, t: Traced, y: Traced, *extra: Any) -> Any:
        return engine().call(function, t, y[:, None] if is_vectorized else y, *extra)

    system, settings = _system(function, extra, state, call), {"rtol": 1e-3, "atol": 1e-6} | options
    if method in _COMPILED and wanted is not None and not events and options.keys() <= _STEP_OPTIONS - {"dense_output"}:
        way = select(end >= start, 1.0, -1.0)
        require((way * (wanted - start) >= 0) & (way * (end - wanted) >= 0), ValueError, "`t_eval` is outside `t_span`")
        require(way * (wanted[1:] - wanted[:-1]) > 0, ValueError, "Values in `t_eval` are not properly sorted.")
        problem = Problem(system, start, end, state, settings, method)
        states = engine().call(integration_prelude.trajectory, system, problem, wanted, True)
        message = "The solver successfully reached the end of the integration interval."
        return Result(name, t=wanted + 0.0, y=states.T, success=True, status=0, message=message, sol=None)
    _host_jacobian(options, "jac", extra, state, engine().call)
    options |= {"y0": state, "t_span": (start, end), "t_eval": wanted}
    return _surveyed(system, events, extra, options, settings, method not in _EXPLICIT)


def _surveyed(
    system: Callback, events: list[Any], extra: tuple[Any, ...], options: Options, settings: Options, is_stiff: bool
) -> Result:
    state, (start, end), wanted = options["y0"], options["t_span"], options["t_eval"]
    flags = [{key: engine().call(getattr, each, key, 0) for key in ("terminal", "direction")} for each in events]
    stops = [callback(lambda y, t, f=each: engine().call(f, t, y, *extra), state, 0.0) for each in events]
    # What the solution depends on, to tell whether the latest one still holds.
    leaves = trees.leaves((system, stops, options))
    operands = [part for leaf in leaves for part in getattr(leaf, "operands", [leaf] * hasattr(leaf, "dtype"))]
    survey, given = _Survey(flags), (system, stops, options, operands)
    status, evaluations, *counts = on_host("solve_ivp", survey.counts, given, *[((), INT)] * (3 + len(events)))
    lengths = [sizes.maximum(as_dim(count), 0) for count in counts]
    may_stop = any(each["terminal"] for each in flags)
    if wanted is not None and not may_stop:
        lengths[0] = wanted.shape[0]
    shapes = [(length,) for length in lengths] + [(length, state.shape[0]) for length in lengths]
    found = on_host("solve_ivp", survey.arrays, given, *((shape, FLOAT64) for shape in shapes))
    times, values = found[: len(lengths)], found[len(lengths) :]
    places, all_times = iota(lengths[0]), concatenate(times)
    if wanted is None:
        times[0] = select(places == 0, start, select((places == lengths[0] - 1) & (status == 0), end, times[0]))
    else:
        times[0] = wanted[places]
    way = select(end >= start, 1.0, -1.0)
    reached = select(status == 0, end, way * (way * all_times).max(initial=-np.inf)) if may_stop else end
    problem = Problem(system, start, reached, state, settings, "RK45")
    if is_stiff:
        problem.expect_stiffness(evaluations)
    states = problem.states_at(concatenate(times))
    for which, length in enumerate(lengths):
        values[which] = problem.agreed(values[which], states[iota(length) + sum(lengths[:which])])
    for which, (stop, flag) in enumerate(zip(stops, flags, strict=True), 1):
        fixed = times[which]
        times[which], values[which] = _crossings(system, stop, fixed, values[which])
        if flag["terminal"] and wanted is None:
            # The solution then ends on the event, and moves with it.
            ended = (fixed == problem.end) & (status == 1)
            is_last = (places == lengths[0] - 1) & ended.any()
            times[0] = select(is_last, (times[which] * ended).sum(), times[0])
            values[0] = select(is_last[:, None], (values[which] * ended[:, None]).sum(0), values[0])
    dense = Interpolant(problem, survey, given) if options.get("dense_output") else None
    crossed = {"t_events": tuple(times[1:]) or None, "y_events": tuple(values[1:]) or None}
    return Result(
        "solve_ivp", t=times[0], y=values[0].T, sol=dense, success=True, status=status, nfev=evaluations, **crossed
    )
