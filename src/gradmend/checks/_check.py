"""`check_gradient`: a numerical test of any gradient."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from gradmend.checks import _hidden
from gradmend.checks._line import Line, Outcome, magnitudes, tolerance, usual_step
from gradmend.checks._mistakes import explain
from gradmend.checks._subject import BackwardFailed, Subject, subject_of
from gradmend.checks._verdict import Verdict, failure

_LARGEST_JACOBIAN = 25_000_000
_ENTRIES_CONFIRMED = 100
# Anything coarser than float32 lets a gradient pass that is 5% off.
_COARSE = 1e-6
# Findings that do not rest on differences, so that more digits cannot change them.
_FINAL = ("non-finite", "random", "error", "shape")


def check_gradient(fn: Callable[..., Any], /, *args: Any, full: bool = False, order: int = 1, seed: int = 0) -> Verdict:
    """Tests the gradient of `fn(*args)` against differences of its values.

    Every float tensor or array among `args` is checked, and every trainable weight if `fn` is a
    layer. The verdict is true or false; on failure it has `argument`, `index` (the worst element),
    `analytic`, `numeric` and `mistake`. Use it as `assert gradmend.check_gradient(fn, x)`.

    Args:
        full: Also compare every entry of the Jacobian, not just a few random directions.
        order: 2 also checks the gradient of the gradient.
        seed: Picks the random directions.
    """
    if order not in (1, 2):
        raise ValueError(f"order must be 1 or 2, not {order!r}")
    if not callable(fn):
        raise TypeError(f"check_gradient takes a function or a layer first, not a value of type {type(fn).__name__}")
    rng = np.random.default_rng(seed)
    # Long steps leave the function's domain on purpose.
    with subject_of(fn, args) as subject, np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        verdict = _failure(subject, rng, full, flat_is_wrong=True)
        if verdict is None and order == 2:
            verdict = _second_order_failure(subject, rng, full)
    if verdict is not None:
        return verdict
    names = ", ".join(f"`{label}`" for label in subject.labels)
    return Verdict(True, f"passed: the gradient of {names} agrees with differences of the function")


def _second_order_failure(subject: Subject, rng: np.random.Generator, full: bool) -> Verdict | None:
    try:
        gradient = subject.differentiated(_upstream(subject, rng))
    except Exception as error:
        return failure("error", None, f"cannot be differentiated again: {error}")
    verdict = _failure(gradient, rng, full, flat_is_wrong=False)
    return None if verdict is None else replace(verdict, message=verdict.message.replace("]:", "] at second order:", 1))


def _failure(subject: Subject, rng: np.random.Generator, full: bool, flat_is_wrong: bool) -> Verdict | None:
    """Rounding can hide a fault or feign one, so anything but a sharp pass is tried again in float64."""
    verdict = _first_failure(subject, rng, full, flat_is_wrong)
    if verdict is None and not subject.is_rough and subject.epsilon < _COARSE:
        return None
    if not subject.outputs or (verdict is not None and verdict.mistake in _FINAL):
        return verdict
    upstream = _upstream(subject, rng)
    try:
        own = subject.gradients(subject.point, upstream)
        with subject.framework.float64_allowed():
            if (wide := subject.in_float64()) is None:
                return verdict
            exact = wide.gradients(wide.point, upstream)
            second = _first_failure(wide, rng, full, flat_is_wrong)
    except BackwardFailed:
        return verdict
    if second is None:
        return None if all(map(_is_rounded, own, exact)) else verdict
    return verdict if second.mistake in (*_FINAL, "inconclusive") else second


def _is_rounded(own: np.ndarray | None, exact: np.ndarray | None) -> bool:
    """Whether a gradient is the float64 one in fewer digits, or noise where that one is zero."""
    if own is None or exact is None:
        return own is exact
    size = np.linalg.norm(exact)
    return bool(np.linalg.norm(own - exact) <= 0.01 * size or size <= 1e-6 * np.linalg.norm(own))


def _first_failure(subject: Subject, rng: np.random.Generator, full: bool, flat_is_wrong: bool) -> Verdict | None:
    if not subject.outputs:
        return failure("missing", None, "does not exist: the function returns no floats")
    if subject.value.size and not np.isfinite(subject.value).any():
        return failure("non-finite", None, "cannot be checked: the function's value is NaN or infinite here")
    spread = 100 * subject.epsilon * np.abs(np.nan_to_num(subject.value, posinf=0, neginf=0)).max(initial=0)
    if not np.allclose(subject.evaluate(subject.point), subject.value, rtol=0, atol=spread, equal_nan=True):
        return failure("random", None, "cannot be checked: the function gives another value at each call; seed it")
    try:
        return next((verdict for verdict in _tests(subject, rng, full, flat_is_wrong) if verdict is not None), None)
    except BackwardFailed as error:
        text = str(error)
        mistake = "transpose" if "looks transposed" in text else "missing" if _says_missing(text) else "error"
        argument = next((label for label in subject.labels if f"`{label}`" in text), None)
        return failure(mistake, argument, f"cannot be computed: {text}")


def _says_missing(text: str) -> bool:
    return any(sign in text for sign in ("leaves out", "TracerArrayConversion", "requires grad", "LookupError"))


def _tests(subject: Subject, rng: np.random.Generator, full: bool, flat_is_wrong: bool) -> Iterator[Verdict | None]:
    first = _upstream(subject, rng)
    second = _upstream(subject, rng)
    second[:1] = -np.sign(first[:1]) * np.abs(second[:1])  # So that a scalar output meets both signs.
    positions = [position for position, value in enumerate(subject.point) if value.size]
    flat = set(positions)
    for upstream in (first, second):
        gradients = subject.gradients(subject.point, upstream)
        for position in positions:
            gradient = gradients[position]
            gradient = np.zeros(subject.point[position].shape) if gradient is None else gradient
            yield _malformed(subject, position, gradient)
            direction = _direction(magnitudes(subject.point[position]), rng)
            line = Line(subject, subject.point, position, upstream, direction)
            yield _along_random_lines(line, gradient, rng)
            if upstream is second:
                yield _hidden.in_small_parts(line, gradient, rng)
            if gradient.any():
                flat.discard(position)
    if flat_is_wrong:
        yield from (_stepped(subject, position, first, rng, len(flat) == len(positions)) for position in sorted(flat))
    if full:
        yield from _whole_jacobian(subject, positions, rng)


def _upstream(subject: Subject, rng: np.random.Generator) -> np.ndarray:
    """Random, exact in every dtype, and never 1, which would hide a rule that ignores it."""
    size = subject.value.size
    return rng.integers(80, 160, size) / 64 * rng.choice([-1.0, 1.0], size) * np.isfinite(subject.value)


def _direction(sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return np.asarray(sizes * rng.uniform(0.5, 1, sizes.shape) * rng.choice([-1.0, 1.0], sizes.shape))


def _malformed(subject: Subject, position: int, gradient: np.ndarray) -> Verdict | None:
    label, shape = subject.labels[position], subject.point[position].shape
    if gradient.shape != shape:
        detail = f"has shape {gradient.shape}, but `{label}` has shape {shape}"
        if gradient.shape in (shape[::-1], shape[:-2] + shape[-2:][::-1]):
            return failure("transpose", label, f"{detail}: it looks transposed")
        return failure("shape", label, detail)
    if not np.isfinite(gradient).all():
        index = tuple(map(int, np.argwhere(~np.isfinite(gradient))[0]))
        verdict = failure("non-finite", label, f"is {gradient[index]} at index {index}")
        return replace(verdict, index=index, analytic=float(gradient[index]))
    return None


def _along_random_lines(line: Line, gradient: np.ndarray, rng: np.random.Generator) -> Verdict | None:
    subject, value = line.subject, line.point[line.position]
    if line.agrees(line.quick(gradient, usual_step(subject.epsilon))):
        return None
    # Steps in proportion to each element stay inside a domain, a nearby point is clear of jumps, and long steps rise
    # above the rounding of a large value.
    attempts = (
        line,
        replace(line, direction=_direction(magnitudes(value, floor=0), rng)),
        replace(line, point=line.at(0.02), direction=_direction(magnitudes(value), rng)),
        replace(line, point=line.at(-0.1), direction=_direction(magnitudes(value), rng)),
        *(replace(line, direction=_direction(far * magnitudes(value).clip(1), rng), is_long=True) for far in (1, 100)),
    )
    for attempt in attempts:
        outcome, reading = attempt.judge()
        subject.is_rough |= outcome is not Outcome.AGREES
        if outcome in (Outcome.AGREES, Outcome.AGREES_ROUGHLY):
            return _hidden.at_the_point(line, gradient)
        if outcome is Outcome.DIFFERS and reading is not None:
            return explain(attempt, reading.step, rng)
    detail = (
        "cannot be checked: the function is too rough here, or rounding hides its slope; try float64 or another point"
    )
    return failure("inconclusive", subject.labels[line.position], detail)


def _stepped(
    subject: Subject, position: int, upstream: np.ndarray, rng: np.random.Generator, all_flat: bool
) -> Verdict | None:
    """A zero gradient is right in a flat region or for an unused argument, but of no use for a step function."""
    line = Line(subject, subject.point, position, upstream, _direction(magnitudes(subject.point[position], 1), rng))
    changes, gradient = False, None
    for distance in (0.3, -0.3, 1.7, -1.7, 9.0, -9.0, 1e3, -1e3):
        point = line.at(distance)
        try:
            value, gradient = subject.evaluate(point), subject.gradients(point, upstream)[position]
        except Exception:  # Outside the function's domain.
            continue
        if gradient is not None and np.nan_to_num(gradient).any():
            return None
        # Beside a large value, a change counts once it is beyond the rounding of that value and of the argument.
        least = 16 * subject.epsilon * (np.abs(value) + np.abs(distance * line.direction).max())
        if abs(distance) < 10:
            least = np.minimum(least, tolerance(subject.epsilon) * np.abs(value))
        changes |= bool(np.any(np.abs(value - subject.value) > least))
    if not changes and not (all_flat and gradient is None):
        return None
    reason = "the value changes only in steps: use a surrogate" if changes else "no argument reaches the value"
    if gradient is None:
        return failure("missing", subject.labels[position], f"is missing (None), and {reason}")
    return failure("identically zero", subject.labels[position], f"is identically zero, and {reason}")


def _whole_jacobian(subject: Subject, positions: list[int], rng: np.random.Generator) -> Iterator[Verdict | None]:
    inputs, outputs = sum(value.size for value in subject.point), subject.value.size
    if inputs * outputs > _LARGEST_JACOBIAN:
        raise ValueError(f"the full Jacobian has {outputs} x {inputs} entries: use smaller arguments or drop full=True")
    usable = np.flatnonzero(np.isfinite(subject.value))
    rows = [subject.gradients(subject.point, _unit(outputs, int(row))) for row in usable]
    for position in positions:
        value = subject.point[position]
        analytic = np.stack([np.zeros(value.size) if (g := row[position]) is None else g.ravel() for row in rows])
        for line in _suspect_entries(subject, position, usable, analytic):
            outcome, reading = line.judge()
            subject.is_rough |= outcome is not Outcome.AGREES
            if outcome is Outcome.DIFFERS and reading is not None:
                verdict = explain(line, reading.step, rng)
                yield replace(verdict, message=f"{verdict.message} (output element {int(np.argmax(line.upstream))})")


def _suspect_entries(subject: Subject, position: int, rows: np.ndarray, analytic: np.ndarray) -> Iterator[Line]:
    """The entries that a plain central difference disagrees with, worst first."""
    value, outputs = subject.point[position], subject.value.size
    sizes = magnitudes(value)
    lines = [
        Line(subject, subject.point, position, np.ones(outputs), _unit(value.size, column).reshape(value.shape) * sizes)
        for column in range(value.size)
    ]
    columns = [line.slopes(usual_step(subject.epsilon)) for line in lines]
    numeric, rounding = (np.stack([column[part][rows] for column in columns], axis=1) for part in (0, 1))
    claimed = analytic * np.array([column[2].sum() for column in columns])
    least = 0.1 * float(np.abs(claimed).max())
    allowed = tolerance(subject.epsilon) * np.maximum(np.abs(claimed), least) + 3 * rounding
    excess = np.nan_to_num(np.abs(claimed - numeric) - allowed, nan=np.finfo(float).tiny)
    for entry in np.argsort(-excess, axis=None)[: min(_ENTRIES_CONFIRMED, np.count_nonzero(excess > 0))]:
        row, column = divmod(int(entry), value.size)
        yield replace(lines[column], upstream=_unit(outputs, rows[row]), least_scale=least)


def _unit(size: int, position: int) -> np.ndarray:
    return np.eye(1, size, position)[0]
