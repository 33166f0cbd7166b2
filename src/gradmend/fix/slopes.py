"""Checks the gradient of one request against central differences, which come from rerunning the script.

All sources are nudged at once, each by as much as gives it the same share of the change in the loss. The two sides
have to agree to a small part of one share, so an error in any one source shows, however little gradient it has.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from gradmend.fix.trials.meter import Measurement, Nudge, Request, Source

Remeasure = Callable[[Nudge], Measurement]

_LOOSEST = 0.01
"""The most that the whole slope may be off, where rounding and kinks allow no sharper check."""
_SMALLEST_SHARE = 1e-3
_SMALLEST_SCALE = 0.3


@dataclass(frozen=True)
class _Arithmetic:
    is_double: bool
    tolerance: float
    """As a part of one share."""
    step_sizes: tuple[float, ...]


_DOUBLE = _Arithmetic(True, 1e-5, (1e-6, 1e-4))
_AS_WRITTEN = _Arithmetic(False, 5e-3, (3e-3, 3e-4, 3e-2, 3e-5))


@dataclass(frozen=True)
class Comparison:
    claimed: float
    """The slope along the direction, according to the gradient."""
    measured: float
    share: float
    allowed: float
    is_double: bool

    @property
    def error(self) -> float:
        return (self.measured - self.claimed) / abs(self.claimed)

    @property
    def is_sharp(self) -> bool:
        return abs(self.measured - self.claimed) <= self.allowed


@dataclass(frozen=True)
class Check:
    objection: str = ""
    tolerance: float = 0.0
    """The largest relative error in one source's slope that would have passed."""
    is_double: bool = False


def check(index: int, request: Request, keys: list[Hashable], remeasure: Remeasure) -> Check:
    """Tries several step sizes: an error that they all share is the gradient's, and any other is rounding or a kink."""
    seen: list[Comparison] = []
    for arithmetic in (_DOUBLE, _AS_WRITTEN)[not request.can_double :]:
        start = len(seen)
        for found in _comparisons(index, request, keys, remeasure, arithmetic):
            if found.is_sharp:
                return Check("", found.allowed / found.share, found.is_double)
            if any(abs(found.error - other.error) <= abs(found.error) / 4 for other in seen[start:]):
                return _differs(found)
            seen.append(found)
    if not seen:
        return Check("its gradient is too small beside the loss for finite differences to confirm it")
    best = min(seen, key=lambda found: abs(found.error))
    if abs(best.error) > _LOOSEST:
        return _differs(best)
    return Check("", abs(best.measured - best.claimed) / best.share, best.is_double)


def _differs(found: Comparison) -> Check:
    return Check(
        f"its gradient gives a slope of {found.claimed:.6g} where finite differences give {found.measured:.6g}"
    )


def _comparisons(
    index: int, request: Request, keys: list[Hashable], remeasure: Remeasure, arithmetic: _Arithmetic
) -> Iterator[Comparison]:
    rounding = 2 * request.magnitude * (float(np.finfo(np.float64).eps) if arithmetic.is_double else request.precision)
    least_share = rounding / arithmetic.step_sizes[0] / arithmetic.tolerance
    direction, share = _direction({key: request.sources[key] for key in keys}, least_share)
    for size in arithmetic.step_sizes:
        if rounding / size > 5 * _LOOSEST * _slope(request, direction):
            continue
        sides = []
        for signed in (size, -size):
            steps = {key: signed * step for key, step in direction.items()}
            run = remeasure(Nudge(index, request.moment, steps, request.held, arithmetic.is_double))
            if len(run.requests) <= index:
                return
            sides.append(run.requests[index])
        measured = (sides[0].loss - sides[1].loss) / (2 * size)
        # The mean of both sides is what central differences give at a kink, too.
        claimed = (_slope(sides[0], direction) + _slope(sides[1], direction)) / 2
        is_lost_in_rounding = arithmetic.is_double and not measured
        if claimed and np.isfinite([claimed, measured]).all() and not is_lost_in_rounding:
            allowed = arithmetic.tolerance * share + rounding / size
            yield Comparison(claimed, measured, share, allowed, arithmetic.is_double)


def _slope(request: Request, direction: Mapping[Hashable, np.ndarray]) -> float:
    pairs = ((request.sources.get(key), step) for key, step in direction.items())
    return sum(
        float(np.vdot(source.gradient, step).real) for source, step in pairs if source and source.gradient is not None
    )


def _direction(sources: Mapping[Hashable, Source], least_share: float) -> tuple[dict[Hashable, np.ndarray], float]:
    """Half along the gradient, to rise above rounding, and half at random, to meet what the gradient lacks."""
    generator = np.random.default_rng(0)
    scales = {key: max(source.scale, _SMALLEST_SCALE) for key, source in sources.items()}
    reaches = [source.norm * scales[key] for key, source in sources.items() if source.norm]
    share = min(max(min(reaches), _SMALLEST_SHARE * max(reaches), least_share), max(reaches))
    direction = {}
    for key, source in sources.items():
        assert source.gradient is not None
        stray = generator.standard_normal(source.gradient.shape)
        step = source.gradient / (source.norm or 1.0) + 0.7 * stray / (np.linalg.norm(stray) or 1.0)
        length = min(scales[key], share / source.norm) if source.norm else scales[key]
        direction[key] = np.asarray(step * length * generator.uniform(1, 2))
    return direction, share
