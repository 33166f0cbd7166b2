"""Faults that a random direction through a whole argument cannot show.

A part of the gradient may be small beside the rest, or the gradient may be wrong at the very point and right around it.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gradmend.checks._line import Line, Reading, magnitudes, usual_step
from gradmend.checks._mistakes import explain
from gradmend.checks._verdict import Verdict, failure

# Each part is this much smaller than the one before.
_SHRINK = 0.01
_MOST_PARTS = 6
# The least relative error that is reported here.
_PLAIN = 0.01
_ELEMENTS_TRIED = 3


def in_small_parts(line: Line, gradient: np.ndarray, rng: np.random.Generator) -> Verdict | None:
    """Tests the elements that have little effect while the others rest, and the outputs that move little."""
    subject, step = line.subject, usual_step(line.subject.epsilon)
    for part, given in _parts(line, gradient, step):
        reading = part.quick(given, step)
        subject.is_rough |= reading.rounding > _PLAIN * reading.scale
        if not abs(reading.mismatch) > _PLAIN * reading.scale:
            continue
        short, long = part.careful(step), part.careful(4 * step)
        if short and abs(short.mismatch) <= _PLAIN * short.scale:
            continue
        is_steady = short and long and abs(short.mismatch - long.mismatch) < 0.2 * abs(long.mismatch)
        if short and is_steady and abs(short.mismatch) > _noise(part, short) + short.kinks:
            return explain(part, step, rng)
        subject.is_rough = True
    return None


def _parts(line: Line, gradient: np.ndarray, step: float) -> Iterator[tuple[Line, np.ndarray]]:
    # The median stands for the size of a zero only, so that each element stays in its domain.
    value = line.point[line.position]
    own = np.where(value == 0, 1, np.minimum(np.abs(np.nan_to_num(value)) / magnitudes(value), 1))
    line = replace(line, direction=np.nan_to_num(own) * line.direction)
    for small in _ever_smaller(np.abs(gradient * line.direction)):
        yield replace(line, direction=line.direction * small), gradient
    if line.upstream.size > 1:
        for small in _ever_smaller(np.abs(np.nan_to_num(line.slopes(step)[0]))):
            part = replace(line, upstream=line.upstream * small)
            yield part, part.gradient_at(line.point)


def _ever_smaller(sizes: np.ndarray) -> Iterator[np.ndarray]:
    small = np.ones(sizes.shape, bool)
    for _ in range(_MOST_PARTS):
        small = sizes < _SHRINK * sizes[small].max()
        if not small.any():
            return
        yield small


def _noise(line: Line, reading: Reading) -> float:
    """A small output is often the difference of numbers near 1, as in `log(1 + exp(-40))`, and has their rounding."""
    largest = np.abs(line.subject.value[np.isfinite(line.subject.value)]).max(initial=0)
    inside = line.subject.epsilon * min(largest, 1) * np.linalg.norm(line.upstream) / reading.step
    return 3 * reading.rounding + 3 * float(inside)


def at_the_point(line: Line, gradient: np.ndarray) -> Verdict | None:
    """Finds an element whose slope is the same on both sides and another here, as `where(x == 0, 0, x)` gives."""
    subject, step = line.subject, usual_step(line.subject.epsilon)
    gaps = [np.abs(line.gradient_at(line.at(side * step)) - gradient) for side in (-1, 1)]
    excess = np.nan_to_num(np.minimum(*gaps) * np.abs(line.direction))
    for element in np.argsort(-excess, axis=None)[: min(_ELEMENTS_TRIED, np.count_nonzero(excess))]:
        alone = replace(line, direction=line.direction * (np.arange(excess.size) == element).reshape(excess.shape))
        reading = alone.quick(gradient, step)
        if not abs(reading.mismatch) > 3 * _noise(alone, reading) + _PLAIN * reading.scale:
            continue
        given = float(gradient.flat[element])
        true = given - reading.mismatch / float(line.direction.flat[element])
        nearest = 16 * subject.epsilon
        around = np.array([alone.gradient_at(alone.at(at)).flat[element] for at in (-step, -nearest, nearest, step)])
        if np.abs(around - true).max() < 0.05 * abs(given - true) > 50 * abs(around[1] - around[2]):
            index = tuple(map(int, np.unravel_index(element, gradient.shape)))
            detail = "is wrong at this very point and right around it: look for a special case, such as `x == 0`"
            return failure("wrong value", subject.labels[line.position], detail, (index, given, true))
    return None
