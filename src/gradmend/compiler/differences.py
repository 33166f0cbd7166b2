"""The gradient of a function of NumPy arrays, by finite differences.

No one step suits every input, so each element is moved by a ladder of steps. Neighbouring steps give an extrapolated
slope and a bound on its error. Most elements need the first two steps only. An element whose slope no step settles is
an error.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

Function = Callable[[Sequence[Any]], list[np.ndarray]]

# From one step to the next. It is no whole number, so that two steps do not round alike.
_RATIO = 4.3
# Stands for the size of an element that is zero.
_TINY = 1e-20
# Distances, in units of the element's size or of 1, over which an unchanged output counts as constant.
_FAR = (0.7, 3.1, 11.0, 1e6, 1e12)
# A flat stretch of this length, in the same units, is the function's own and no effect of rounding.
_WIDE = 0.013
# The greatest relative error of a slope that is handed out.
_WORST = 1e-2
_SINGLE = float(np.finfo(np.float32).eps)


class NoSlope(Exception):
    """Finite differences cannot give this gradient. The text completes "the function ..."."""


def gradients(
    function: Function,
    inputs: Sequence[Any],
    wanted: Sequence[bool],
    outputs: list[np.ndarray],
    cotangents: list[np.ndarray],
) -> list[np.ndarray | None]:
    """The gradient of each wanted input, where `outputs` is `function(inputs)`, which leaves its inputs unchanged."""
    with np.errstate(all="ignore"):
        inputs, outputs = _in_double_precision(function, inputs, wanted, outputs)
        target = _Target(function, inputs, outputs, cotangents)
        if not _alike(function(inputs), outputs, 100 * target.epsilon):
            raise NoSlope(
                "gives different results for the same input, so finite differences mean nothing. "
                "Pass its random numbers in as an argument"
            )
        return [_gradient(target, place) if on else None for place, on in enumerate(wanted)]


def _in_double_precision(
    function: Function, inputs: Sequence[Any], wanted: Sequence[bool], outputs: list[np.ndarray]
) -> tuple[list[Any], list[np.ndarray]]:
    """The inputs in float64 and their results, if the function gives the same for those; else as they were."""
    wide = [np.asarray(each, np.float64)[()] if on else each for each, on in zip(inputs, wanted, strict=True)]
    try:
        if _alike(results := function(wide), outputs, 1e-2):
            return wide, results
    except Exception:
        # C code may accept its own dtype only.
        pass
    return list(inputs), outputs


def _alike(results: list[np.ndarray], outputs: list[np.ndarray], tolerance: float) -> bool:
    return len(results) == len(outputs) and all(
        a.shape == b.shape and np.allclose(a, b, 0, tolerance * _largest(b), equal_nan=True)
        for a, b in zip(results, outputs, strict=True)
    )


def _largest(values: np.ndarray) -> float:
    return float(np.max(np.abs(values, dtype=float), where=np.isfinite(values), initial=0))


def _fits_single(values: np.ndarray) -> bool:
    return bool(np.all(values.astype(np.float32) == values))


def _flat(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0), *map(np.ravel, arrays)], dtype=float)


class _Target:
    """The outputs that have a cotangent, as one vector."""

    def __init__(
        self, function: Function, inputs: list[Any], outputs: list[np.ndarray], cotangents: list[np.ndarray]
    ) -> None:
        self.function, self.inputs = function, inputs
        self._shapes = [output.shape for output in outputs]
        self._used = _flat(cotangents) != 0
        self.cotangent, self.value = _flat(cotangents)[self._used], _flat(outputs)[self._used]
        self.epsilon = max((float(np.finfo(each.dtype).eps) for each in outputs if each.dtype.kind == "f"), default=0)

    def find_precision(self, place: int) -> None:
        """A function may compute in float32 and return float64. Its results then never fill float64's digits."""
        if self.epsilon < _SINGLE and _fits_single(self.value):
            change = self.change(place, np.asarray(self.inputs[place] * (1 - 1e-3 / np.pi)))
            if change.any() and _fits_single(self.value + change):
                self.epsilon = _SINGLE

    def change(self, place: int, moved: np.ndarray) -> np.ndarray:
        """NaN outside the function's domain."""
        try:
            outputs = self.function([*self.inputs[:place], moved[()], *self.inputs[place + 1 :]])
        except Exception:
            outputs = []
        if [output.shape for output in outputs] != self._shapes or any(map(np.iscomplexobj, outputs)):
            return np.full(self.value.shape, np.nan)
        return np.asarray(_flat(outputs)[self._used] - self.value)


class _Slope(NamedTuple):
    value: float
    error: float
    # What the error is measured against: the sum of the outputs' slopes without their signs, or the slopes nearby.
    size: float


def _gradient(target: _Target, place: int) -> np.ndarray:
    base = np.asarray(target.inputs[place])
    if not (np.isfinite(target.value).all() and np.isfinite(target.cotangent).all()):
        return np.full(base.shape, np.nan)
    target.find_precision(place)
    slopes = np.zeros((*base.shape, 3))
    for index in np.ndindex(base.shape):
        if target.value.size and np.isfinite(base[index]):
            slopes[index] = _Element(target, place, index).slope()
    values, errors, sizes = np.moveaxis(slopes, -1, 0)
    # An error may also be negligible beside the effect of the other elements.
    negligible = errors * np.maximum(np.abs(base), 1) <= 0.1 * _WORST * _largest(values * base)
    for unsettled in np.argwhere(~((errors <= _WORST * sizes) | negligible)):
        index = tuple(unsettled.tolist())
        raise NoSlope(
            f"has no slope that finite differences can settle at the input {base[index]:.6g}"
            f"{f' (element {list(index)})' if index else ''}: it is infinitely steep there, or jumps, or its "
            "rounding hides the slope. Compute it in float64, or give it a rule"
        )
    return np.asarray(values)


@dataclass(frozen=True)
class _Rung:
    """Difference quotients of each output, to the right and to the left."""

    step: float
    right: np.ndarray
    left: np.ndarray

    @property
    def moved(self) -> np.ndarray:
        return np.asarray((self.right != 0) | (self.left != 0))


class _Element:
    """One element of one input."""

    def __init__(self, target: _Target, place: int, index: tuple[int, ...]) -> None:
        self.target, self.place, self.index = target, place, index
        self.base = np.asarray(target.inputs[place])
        self.x = float(self.base[index])
        self.unit = max(abs(self.x), 1.0)
        limits = np.finfo(self.base.dtype)
        self.epsilon = max(target.epsilon, float(limits.eps))
        self.least_step = max(2 * float(limits.eps) * abs(self.x), 1e-7 * _TINY * (self.x == 0), float(limits.tiny))
        self.tolerance = max(self.epsilon**0.433, 1e-5)
        self.rounding = self.epsilon * np.abs(target.value)
        self.weight = np.abs(target.cotangent)
        self._quotients: dict[float, np.ndarray] = {}

    def slope(self) -> _Slope:
        share = self.epsilon**0.23
        first = max(share * (abs(self.x) or _TINY), _RATIO * self.least_step)
        fine = [self._rung(first / _RATIO), self._rung(first)]
        if found := self._plain(*fine):
            return found
        if self.unit > 30 * abs(self.x) and self._is_lost_in_rounding(fine[1]):
            first = share * self.unit
            fine = [self._rung(first / _RATIO), self._rung(first)]
            if found := self._plain(*fine):
                return found
        return self._search(fine)

    def _search(self, ladder: list[_Rung]) -> _Slope:
        """Down the ladder first, since a long step may ask the function for what it was never meant for."""
        while ladder[0].step > _RATIO * self.least_step and (ladder[0].moved | ladder[1].moved).any():
            ladder.insert(0, self._rung(ladder[0].step / _RATIO))
            if found := self._plain(*ladder[:2]):
                return found
        while True:
            ladder.append(self._rung(ladder[-1].step * _RATIO))
            best = self._best(ladder)
            if best.error == 0 or best.error < self.tolerance * abs(best.value) or self._is_high_enough(ladder):
                return best._replace(size=max(best.size, self._steepness(ladder)))

    def _is_high_enough(self, ladder: list[_Rung]) -> bool:
        """Well beyond the element's size, and beyond the step at which the function began to move."""
        return ladder[-1].step > max(10 * self.unit, 1e4 * self._onset(ladder))

    def _onset(self, ladder: list[_Rung]) -> float:
        return next((rung.step for rung in ladder if rung.moved.any()), _FAR[-1] * self.unit)

    def _quotient(self, step: float) -> np.ndarray:
        if step not in self._quotients:
            moved = self.base.copy()
            moved[self.index] = self.x + step
            taken = float(moved[self.index]) - self.x
            self._quotients[step] = self.target.change(self.place, moved) / (taken if np.isfinite(taken) else np.nan)
        return self._quotients[step]

    def _rung(self, step: float) -> _Rung:
        return _Rung(step, self._quotient(step), self._quotient(-step))

    def _is_lost_in_rounding(self, rung: _Rung) -> bool:
        """A tiny element of a function whose own scale is not tiny."""
        change = rung.step * (self.weight @ (np.abs(rung.right) + np.abs(rung.left)))
        return bool(self.tolerance * change <= _RATIO * (self.weight @ self.rounding))

    def _plain(self, fine: _Rung, coarse: _Rung) -> _Slope | None:
        """The slope, if two steps agree on it."""
        values, errors = _central(fine, coarse)
        size = float(self.weight @ np.abs(values))
        error = float(self.weight @ (errors + coarse.moved * self.rounding / fine.step))
        if error <= self.tolerance * size < np.inf and self._are_constant(~fine.moved, size).all():
            return _Slope(float(self.target.cotangent @ values), error, size)
        return None

    def _are_constant(self, still: np.ndarray, size: float = 0.0) -> np.ndarray:
        """False for each output that a short step left unchanged, unless long steps to one side do so too."""
        doubtful = still.copy()
        # Away from zero first, which keeps the element's sign.
        for side in (-1, 1) if self.x < 0 else (1, -1):
            constant = doubtful.copy()
            for distance in filter(None, (_FAR[0] * abs(self.x), *(far * self.unit for far in _FAR))):
                if constant.any():
                    # Far out, a function may well overflow or refuse.
                    quotient = self._quotient(side * distance)
                    constant &= (quotient == 0) | (np.isnan(quotient) & (distance > self.unit))
                if self.weight @ (constant * self.rounding) < self.tolerance * size * distance:
                    break
            doubtful &= ~constant
        return ~doubtful

    def _best(self, ladder: list[_Rung]) -> _Slope:
        """For each output, the reading of least error among all steps."""
        parts = (np.stack(part, axis=1) for part in zip(*self._readings(ladder), strict=True))
        values, errors, sizes = (part.reshape(-1, self.weight.size) for part in parts)
        errors = np.where(np.isfinite(values) & np.isfinite(errors), errors, np.inf)
        outputs, good = np.arange(self.weight.size), errors < _WORST * sizes
        # The shortest step that gives a good slope overrules longer ones, which may average over a jump.
        first = np.argmax(good, axis=0), outputs
        errors[good[first] & (np.abs(values - values[first]) > 3 * errors[first])] = np.inf
        chosen = np.argmin(errors, axis=0), outputs
        value, error, size = values[chosen], errors[chosen], np.nan_to_num(sizes[chosen], posinf=0)
        flat = self._are_flat(ladder)
        value, error = np.where(flat, 0, value), np.where(flat, 0, error)
        return _Slope(float(self.target.cotangent @ value), float(self.weight @ error), float(self.weight @ size))

    def _readings(self, ladder: list[_Rung]) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Slopes, errors and sizes, with a row for each step: from both sides, then from each alone."""
        steps = np.array([[rung.step] for rung in ladder[:-2]])
        right, left = np.array([rung.right for rung in ladder]), np.array([rung.left for rung in ladder])
        to_right, to_left = _extrapolated(right, 1), _extrapolated(left, 1)
        central, bend = _extrapolated((right + left) / 2, 2), _gaps(to_right - to_left) / _RATIO**2
        # At a kink each side is smooth, and their mean is a valid slope. So one side alone has a handicap.
        for values, errors, sizes, handicap in (
            (central, _gaps(central) + bend, np.maximum(np.abs(right), np.abs(left)), 1),
            (to_right, _gaps(to_right), np.abs(right), 5),
            (to_left, _gaps(to_left), np.abs(left), 5),
        ):
            # Whatever the shortest steps disagree on is noise, and the function may have more than its dtype's.
            moved = sizes[:-2] != 0
            shortest = moved & (np.cumsum(moved & np.isfinite(errors), axis=0) <= 3)
            noise = np.fmax.reduce(np.where(shortest, errors * steps, 0), axis=0)
            # Where the shortest step moved nothing, the first change shows how coarse the rounding is.
            quantum = np.fmin.reduce(np.where(moved, sizes[:-2] * steps, np.inf), axis=0)
            noise = np.where(moved[0], noise, np.fmin(noise, 3 * quantum))
            errors = np.where(moved, errors + np.fmax(noise, self.rounding) / steps, np.inf)
            # Beyond its own scale a bounded function has ever smaller quotients, which agree on nothing.
            usable = _are_consistent(values[:-1], errors) & (errors < 0.1 * sizes[2:]) & np.isfinite(sizes[2:])
            yield values[:-1], np.where(usable, handicap * errors, np.inf), np.minimum(sizes[2:], 20 * sizes[1:-1])

    def _are_flat(self, ladder: list[_Rung]) -> np.ndarray:
        """The outputs whose slope is truly zero on one side, as against those that only rounding keeps still."""
        flat = ~ladder[0].moved & self._are_constant(~ladder[0].moved)
        for side in (1, -1):
            rises = np.abs([rung.step * self._quotient(side * rung.step) for rung in ladder])
            for output in np.flatnonzero(~flat & (rises[0] == 0) & (rises[-1] != 0)).tolist():
                first = int(np.argmax(rises[:, output] != 0))
                if not rises[first, output] <= 10 * _RATIO * self.rounding[output]:
                    is_tall = not rises[first, output] <= 2e-5 * abs(self.target.value[output])
                    is_step = is_tall and self._quotient(side * _WIDE * self.unit)[output] == 0
                    flat[output] = is_step or not self._has_stairs(output, side * ladder[first].step)
            if ladder[-1].step > self.unit:
                flat |= ~rises.any(axis=0) & (self._quotient(side * _FAR[-1] * self.unit) == 0)
        return np.asarray(flat)

    def _has_stairs(self, output: int, step: float) -> bool:
        """Whether the output is as flat beyond its first change, which came within `step`, as it is here."""
        pairs = [(times * step, times * step * (1 + 1e-4)) for times in (_RATIO, 1.7 * _RATIO)]
        rises = [[distance * self._quotient(distance)[output] for distance in pair] for pair in pairs]
        return any(abs(far - near) <= 1e-5 * abs(near) for near, far in rises)

    def _steepness(self, ladder: list[_Rung]) -> float:
        """The mean slope over the element's own size or, where that moves nothing, over a longer step."""
        for distance in filter(None, (_FAR[0] * abs(self.x), 30 * self._onset(ladder))):
            rung = self._rung(distance)
            if size := self.weight @ np.nan_to_num(np.fmax(np.abs(rung.right), np.abs(rung.left)), posinf=0):
                return float(size)
        return 0.0


def _extrapolated(quotients: np.ndarray, order: int) -> np.ndarray:
    """Richardson's extrapolation of neighbouring rows, whose errors grow as the step to the power `order`."""
    return np.asarray(quotients[:-1] - np.diff(quotients, axis=0) / (_RATIO**order - 1))


def _gaps(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.abs(np.diff(values, axis=0)))


def _central(fine: _Rung, coarse: _Rung) -> tuple[np.ndarray, np.ndarray]:
    """Each output's slope, and how far the two steps, and the two sides, are from agreeing on it."""
    right, left = np.array([fine.right, coarse.right]), np.array([fine.left, coarse.left])
    means = (right + left) / 2
    return _extrapolated(means, 2)[0], np.abs(means[1] - means[0]) + np.abs(_extrapolated(right - left, 1)[0])


def _are_consistent(values: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """A long step can look exact and miss a narrow feature. It counts only if no shorter step contradicts it."""
    low, high = np.fmax.accumulate(values - 3 * errors), np.fmin.accumulate(values + 3 * errors)
    return np.asarray(~(low > high))
