"""Compares a gradient with differences of the function along one line.

Over a short segment, the change of the function must equal the integral of the gradient. Taking the
gradient at four points makes that test exact for a kink at the centre, and bounds the effect of any
other kink. A real fault is told from rounding noise and jumps because it grows in step with the segment.
"""

from dataclasses import dataclass
from enum import Enum, auto
from itertools import pairwise

import numpy as np

from gradmend.checks._subject import BackwardFailed, Subject

_NODES = (-1.0, -1 / 3, 1 / 3, 1.0)
_SIMPSON = np.array([1, 3, 3, 1]) / 8
_THIRD_DIFFERENCE = np.array([-1, 3, -3, 1])
_POWERS_OF_FOUR = (0, -1, 1, -2, 2, -3, 3, -4, 4, 5, 6)
_LARGEST_STEP = 0.35
_FAINT = 1e-3


class Outcome(Enum):
    AGREES = auto()
    # Within 5%, or both slopes are zero as far as the dtype can tell.
    AGREES_ROUGHLY = auto()
    DIFFERS = auto()
    UNRESOLVED = auto()


@dataclass(frozen=True)
class Reading:
    """Slopes along the line, per unit of step."""

    step: float
    numeric: float
    analytic: float
    scale: float
    rounding: float
    kinks: float = 0.0

    @property
    def mismatch(self) -> float:
        return self.analytic - self.numeric


def tolerance(epsilon: float) -> float:
    """The relative disagreement that still counts as agreement: 1e-3 in float32, 1e-6 in float64."""
    return max(epsilon**0.433, 1e-6)


def usual_step(epsilon: float) -> float:
    return epsilon ** (1 / 3)


def magnitudes(value: np.ndarray, floor: float = 0.1) -> np.ndarray:
    """How far each element may move per unit of step: its own size, but not far below the typical one."""
    finite = np.isfinite(value)
    sizes = np.abs(np.where(finite, value, 0.0))
    typical = np.median(sizes[sizes > 0]) if sizes.any() else 1.0
    return np.maximum(sizes, floor * typical) * finite


@dataclass(frozen=True)
class Line:
    """`upstream . f`, with one argument moved along `direction`."""

    subject: Subject
    point: list[np.ndarray]
    position: int
    upstream: np.ndarray
    direction: np.ndarray
    least_scale: float = 0.0
    # Far longer than the argument, so that any gradient looks erratic along it.
    is_long: bool = False

    def at(self, distance: float) -> list[np.ndarray]:
        moved = self.subject.rounded(self.position, self.point[self.position] + distance * self.direction)
        return [moved if position == self.position else value for position, value in enumerate(self.point)]

    def gradient_at(self, point: list[np.ndarray]) -> np.ndarray:
        gradient = self.subject.gradients(point, self.upstream)[self.position]
        return np.zeros(self.direction.shape) if gradient is None else gradient

    def slopes(self, step: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The slope of each output, its rounding error, and the direction that the dtype really moved in."""
        low, high = self.at(-step), self.at(step)
        moved = np.nan_to_num(high[self.position] - low[self.position]) / (2 * step)
        try:
            before, after = self.subject.evaluate(low), self.subject.evaluate(high)
            slopes = (after - before) / (2 * step)
        except Exception:  # The step left the function's domain.
            before = slopes = np.full(self.upstream.shape, np.nan)
        # An output that did not change at all brings no rounding error, unless none changed.
        changed = (slopes != 0) | ~slopes[self.upstream != 0].any()
        return slopes, self.subject.epsilon * np.abs(before) * changed / (2 * step), moved

    def quick(self, gradient: np.ndarray, step: float) -> Reading:
        """Two evaluations, against the gradient at the centre."""
        slopes, rounding, moved = self.slopes(step)
        used = self.upstream != 0
        numeric = float(self.upstream[used] @ slopes[used])
        noise = float(np.linalg.norm(self.upstream[used] * rounding[used]))
        scale = max(float(np.linalg.norm(gradient * moved)), self.least_scale)
        return Reading(step, numeric, float(np.sum(gradient * moved)), scale, noise)

    def careful(self, step: float) -> Reading | None:
        """Six evaluations, against the integral of the gradient. None if the segment leaves the domain."""
        ends = self.quick(np.zeros(self.direction.shape), step)
        if not np.isfinite(ends.numeric):
            return None
        points = [self.at(node * step) for node in _NODES]
        moved = np.nan_to_num(points[-1][self.position] - points[0][self.position]) / (2 * step)
        try:
            terms = np.stack([np.ravel(self.gradient_at(point) * moved) for point in points])
        except BackwardFailed:  # The function refuses a point between the ends.
            return None
        if not np.isfinite(terms).all() or not moved.any():
            return None
        mean, roughness = _SIMPSON @ terms, _THIRD_DIFFERENCE @ terms
        kinks = 0.25 * max(abs(roughness.sum()), float(np.linalg.norm(roughness)))
        scale = max(float(np.linalg.norm(mean)), self.least_scale)
        return Reading(step, ends.numeric, float(mean.sum()), scale, ends.rounding, kinks)

    def agrees(self, reading: Reading) -> bool:
        """Where rounding is as large as the tolerance, a match is luck."""
        allowed = tolerance(self.subject.epsilon) * reading.scale
        return abs(reading.mismatch) <= allowed and reading.rounding <= 3 * allowed

    def judge(self) -> tuple[Outcome, Reading | None]:
        """Tries steps of many sizes, until one agrees or all are used up."""
        readings = []
        for power in _POWERS_OF_FOUR:
            step = usual_step(self.subject.epsilon) * 4.0**power
            if step <= _LARGEST_STEP and (reading := self.careful(step)):
                if self.agrees(reading) and reading.scale:
                    return Outcome.AGREES, reading
                readings.append(reading)
        return self._weigh(sorted(readings, key=lambda reading: reading.step))

    def _weigh(self, readings: list[Reading]) -> tuple[Outcome, Reading | None]:
        if not readings:
            return Outcome.UNRESOLVED, None
        # At the smallest steps the mismatch is all noise, however much cancels inside the function.
        noise = float(np.median([abs(reading.mismatch) * reading.step for reading in readings[:3]]))

        def doubt(reading: Reading) -> float:
            return 3 * max(reading.rounding, noise / reading.step) + reading.kinks

        steady = [
            pair
            for pair in pairwise(readings)
            if all(abs(reading.mismatch) > 3 * reading.rounding + reading.kinks for reading in pair)
            and abs(pair[0].mismatch - pair[1].mismatch) < 0.2 * abs(pair[1].mismatch)
            and abs(pair[1].mismatch) > doubt(pair[1])
        ]
        clearest = min(readings, key=doubt)
        # Two steps can agree on a faint mismatch by chance, where the function rounds more coarsely than its dtype.
        if len(steady) > 1 or (steady and abs(steady[0][1].mismatch) > _FAINT * steady[0][1].scale):
            return Outcome.DIFFERS, min(steady, key=lambda pair: abs(pair[0].mismatch / pair[1].mismatch - 1))[0]
        size = max(clearest.scale, abs(clearest.numeric))
        if abs(clearest.mismatch) > doubt(clearest) + tolerance(self.subject.epsilon) * size:
            return Outcome.UNRESOLVED, clearest
        if doubt(clearest) < max(0.05, tolerance(self.subject.epsilon)) * size:
            return Outcome.AGREES_ROUGHLY, clearest
        # A slope that the values cannot show passes only if it is zero or erratic, as rounding noise is.
        is_noise = np.median([reading.kinks >= 0.02 * reading.scale for reading in readings]) >= 0.5
        is_zero = is_noise and not self.is_long and size <= 2 * doubt(clearest) - clearest.kinks
        return Outcome.AGREES_ROUGHLY if is_zero else Outcome.UNRESOLVED, clearest
