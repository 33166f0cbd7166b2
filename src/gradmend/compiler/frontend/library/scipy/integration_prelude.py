"""The adaptive loops that integrals take their derivatives from. They are traced as users' code is.

Step sizes carry no gradient. Beside the solution runs a *probe*, its derivative in one arbitrary direction, whose
error is controlled too: steps that suit the value may be far too long for its derivative.
"""

from typing import Any

import numpy as np

from gradmend.compiler.frontend.library.arithmetic import isfinite, maximum
from gradmend.compiler.frontend.library.creation import eye, zeros
from gradmend.compiler.frontend.library.implicit import with_gradient_of
from gradmend.compiler.frontend.library.linalg import inv
from gradmend.compiler.frontend.library.transcendental import sqrt
from gradmend.compiler.frontend.library.values import copy, detached, require, select

_JUMP = (
    "the function that is integrated jumps at a point that moves with the inputs, and that point's derivative would "
    "be lost. Integrate the two sides apart: give `quad` the point in `points`, or end `solve_ivp` there, by `t_span` "
    "or a terminal event"
)
_NUDGE = 1e-7
# The numbers of linearly implicit Euler steps whose results are extrapolated, and their weights in the result.
_SUBSTEPS = np.arange(1, 7)
_WEIGHTS = np.array([np.prod([n / (n - m) for m in _SUBSTEPS if m != n]) for n in _SUBSTEPS])
_ERRORS = _WEIGHTS - np.array([0, *(np.prod([n / (n - m) for m in _SUBSTEPS[1:] if m != n]) for n in _SUBSTEPS[1:])])
# Gauss's rule of 15 points on the unit interval, and the rule of 7 that checks it.
(_FINE, _FINE_WEIGHTS), (_COARSE, _COARSE_WEIGHTS) = map(np.polynomial.legendre.leggauss, (15, 7))
_NODES = (np.concatenate([_FINE, _COARSE]) + 1) / 2
_AREAS = np.concatenate([_FINE_WEIGHTS, 0 * _COARSE]) / 2
_AREA_ERRORS = np.concatenate([_FINE_WEIGHTS, -_COARSE_WEIGHTS]) / 2
_DEEPEST = 18


def _norm(x: Any) -> Any:
    return sqrt((x * x).mean())


def _finite(x: Any) -> Any:
    return select(isfinite(x), x, 0.0)


def _refuse_moving_jump(system: Any, y: Any, t: Any, dy: Any, dt: Any, probe: Any) -> None:
    """Bisects the line from `(y, t)` for a jump, and then sees whether a change of the inputs moves it."""
    low, high, halvings = 0.0, 1.0, 0
    before, after = detached(system(y, t)), detached(system(y + dy, t + dt))
    least = max(0.01 * abs(after - before).sum(), 1e-9 * abs(before).sum())
    while halvings < 40 and abs(after - before).sum() > least:
        middle = (low + high) / 2
        between = detached(system(y + middle * dy, t + middle * dt))
        is_early = abs(between - before).sum() > abs(after - between).sum()
        low, high = low + (middle - low) * (not is_early), middle + (high - middle) * (not is_early)
        before, after = select(is_early, before, between), select(is_early, between, after)
        halvings += 1
    if halvings == 40:
        left = system.nudged(_NUDGE, y + low * dy + _NUDGE * probe, t + low * dt)
        right = system.nudged(_NUDGE, y + high * dy + _NUDGE * probe, t + high * dt)
        stays = left is not None and abs(right - left).sum() > 0.5 * abs(after - before).sum()
        require(stays, RuntimeError, _JUMP)


def _first_step(system: Any, problem: Any, y: Any, t: Any, slope: Any, rtol: Any, way: Any) -> Any:
    """By Hairer's rule, as SciPy has it."""
    scale, span = problem.atol + abs(y) * rtol, abs(problem.end - t)
    size, speed = _norm(y / scale), _norm(slope / scale)
    trial = min(1e-6 if size < 1e-5 or speed < 1e-5 else 0.01 * size / speed, span)
    bend = _norm((detached(system(y + trial * way * slope, t + trial * way)) - slope) / scale) / trial
    if speed <= 1e-15 and bend <= 1e-15:
        return min(100 * trial, max(1e-6, trial * 1e-3), span)
    return min(100 * trial, (0.01 / max(speed, bend)) ** problem.exponent, span)


def _explicit_step(system: Any, problem: Any, y: Any, probe: Any, t: Any, h: Any, slopes: Any, changes: Any) -> Any:
    """Fills all but the first rows of `slopes` and `changes`. The last stage is at the new state."""
    new, new_probe = y, probe
    for stage in range(1, len(problem.nodes)):
        weights = problem.stages[stage, :stage]
        new = y + h * (weights @ slopes[:stage])
        new_probe = probe + detached(h) * (weights @ changes[:stage])
        slope, change = system.probed(new_probe, new, t + problem.nodes[stage] * h)
        slopes[stage], changes[stage] = slope, _finite(change)
    return new, new_probe, detached(h * (problem.errors @ slopes)), detached(h) * (problem.errors @ changes)


def _implicit_step(system: Any, y: Any, probe: Any, t: Any, h: Any) -> Any:
    """Extrapolated linearly implicit Euler. Its order holds for any matrix, so the Jacobian needs no gradient."""
    jacobian = _finite(system.jacobian(y, t))
    moves, probe_moves = zeros((len(_SUBSTEPS), len(y))), zeros((len(_SUBSTEPS), len(y)))
    for row in range(len(_SUBSTEPS)):
        part = h / (row + 1)
        damping = inv(eye(len(y)) - detached(part) * jacobian)
        for done in range(row + 1):
            slope, change = system.probed(probe + probe_moves[row], y + moves[row], t + (done + 1) * part)
            moves[row] += part * (damping @ slope)
            probe_moves[row] += detached(part) * (damping @ _finite(change))
    return y + _WEIGHTS @ moves, probe + _WEIGHTS @ probe_moves, detached(_ERRORS @ moves), _ERRORS @ probe_moves


def _sweep(system: Any, problem: Any, times: Any, states: Any, is_strict: Any) -> Any:
    """Fills `states`, and gives the probe's largest error in tolerances. Unless strict, the steps are SciPy's."""
    t, y, probe, end = problem.start, problem.state, problem.probe, problem.end
    rtol = select(is_strict, problem.strict_rtol, problem.rtol)
    way, span = (1.0 if end >= t else -1.0), detached(abs(end - t))
    slopes, changes = zeros((len(problem.nodes), len(y))), zeros((len(problem.nodes), len(y)))
    slope, change = system.probed(probe, y, t)
    slopes[0], changes[0] = slope, _finite(change)
    states[...] = y + (times - t)[:, None] * slope
    size = problem.first_step
    if size <= 0 and span > 0:
        size = detached(_first_step(system, problem, detached(y), detached(t), detached(slope), rtol, way))
    peak, worst, done, steps, was_rejected = abs(probe), 0.0, 0, 0, False
    while way * (end - t) > 0:
        size = min(size, problem.max_step)
        require(size > 1e-15 * abs(t), RuntimeError, "the step size of an ODE solver became too small to go on")
        reached = detached(t + way * size) if size < abs(end - t) else end
        is_stiff = problem.explicit_steps is not None and steps > problem.explicit_steps
        if is_stiff:
            if done < len(times) and way * (reached - times[done]) > 0:
                reached = times[done]
            new, new_probe, error, probe_error = _implicit_step(system, y, probe, t, reached - t)
        else:
            new, new_probe, error, probe_error = _explicit_step(
                system, problem, y, probe, t, reached - t, slopes, changes
            )
        h = reached - t
        excess = detached(_norm(error / (problem.atol + maximum(abs(y), abs(new)) * rtol)))
        if problem.may_jump and is_strict and excess > 1:
            _refuse_moving_jump(system, detached(y), detached(t), detached(h * system(y, t)), detached(h), probe)
        new_peak = maximum(peak, abs(new_probe))
        probe_excess = _norm(probe_error / (problem.atol + (new_peak + 1e-3 * new_peak.max()) * rtol))
        if is_strict and abs(h) > 1e-5 * span and probe_excess > excess:
            excess = probe_excess
        factor = 0.9 * max(excess, 1e-30) ** -problem.exponent
        if excess < 1:
            while done < len(times) and way * (times[done] - reached) <= 0:
                if is_stiff:
                    states[done] = new + (times[done] - reached) * system(new, reached)
                else:
                    share, weights = (times[done] - t) / h, zeros(len(problem.nodes))
                    for column in problem.interpolant:
                        weights = (weights + column) * share
                    states[done] = y + h * (weights @ slopes)
                done += 1
            grown = detached(abs(h)) * min(1.0 if was_rejected else 10.0, factor)
            size = max(grown, size * min(factor, 1.0)) if is_stiff else grown
            t, y, probe, peak, worst = reached, copy(new), copy(new_probe), new_peak, max(worst, probe_excess)
            slopes[0], changes[0] = slopes[-1], changes[-1]
        else:
            size = detached(abs(h)) * max(0.2, factor)
        was_rejected = not excess < 1
        steps += 1
    return worst


def trajectory(system: Any, problem: Any, times: Any, with_value: bool) -> Any:
    """The states at `times`, which are in the order of integration. `with_value` gives them SciPy's values."""
    states, values = zeros((len(times), len(problem.state))), zeros((len(times), len(problem.state)))
    if not with_value:
        _sweep(system, problem, times, states, True)
        return states
    for attempt in range(2):
        worst = _sweep(system, problem, times, states, attempt == 1)
        if attempt == 0:
            values[...] = detached(states)
        if worst < 30 and not problem.may_jump:
            break
    return with_gradient_of(values, states)


def integral(integrand: Any, may_jump: bool) -> Any:
    """Over the unit interval. The integrand gives a vector, and its second argument is the variable."""
    size = integrand.shape[0]
    total, scale, probe_scale = zeros(size), 0.0, 0.0
    # The intervals are those of a binary tree, which is walked from left to right.
    depth, place, count = 1, 0, 0
    while place < 2**depth:
        width = 0.5**depth
        values, changes = zeros((len(_NODES), size)), zeros((len(_NODES), size))
        for node in range(len(_NODES)):
            value, change = integrand.probed(0.0, 0.0, (place + _NODES[node]) * width)
            values[node], changes[node] = value, _finite(change)
        scale = max(scale, detached(width * (_AREAS @ abs(values)).max()))
        probe_scale = max(probe_scale, width * (_AREAS @ abs(changes)).max())
        is_rough = width * abs(_AREA_ERRORS @ values).max() > 1e-7 * scale
        is_rough = is_rough or width * abs(_AREA_ERRORS @ changes).max() > 1e-6 * probe_scale + 1e-12 * scale
        if is_rough and depth < _DEEPEST:
            depth, place = depth + 1, 2 * place
        else:
            if may_jump and is_rough and 0 < place < 2**depth - 1:
                _refuse_moving_jump(integrand, 0.0, place * width, 0.0, width, 0.0)
            total += width * (_AREAS @ values)
            place += 1
            while place % 2 == 0 and depth > 1:
                depth, place = depth - 1, place // 2
        count += 1
        require(count < 100_000, RuntimeError, "the derivative of an integral did not converge")
    return total
