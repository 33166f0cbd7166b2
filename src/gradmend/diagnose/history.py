"""What one optimizer, or one line that takes gradients, has done over the steps: loss, gradient and movement."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradmend.diagnose.flow import Cut
from gradmend.diagnose.recorder import Optimizer, Request, Source, Weight

_MOST_POINTS = 512


class Point(NamedTuple):
    step: int
    loss: float | None
    norm: float
    """Of all the gradients together."""
    rate: float | None
    """Read at fewer steps, since that may take an op."""


@dataclass
class Motion:
    """How one source has moved, as far as a sample of its elements tells."""

    source: Source
    dtype: str
    shape: tuple[int, ...]
    first: NDArray[np.float64]
    latest: NDArray[np.float64]
    step: int
    """That of the latest look."""
    digest: object = None
    is_still: bool = True
    """Whether no element at all has changed."""
    speed: float = 0.0
    """The change for each step between the last two looks, relative to the values' size."""
    first_speed: float | None = None
    largest_norm: float = 0.0

    @property
    def distance(self) -> float:
        """The change since the first look, relative to the values' size."""
        return _relative_change(self.first, self.latest)

    def look(self, weight: Weight, step: int) -> None:
        self.speed = _relative_change(self.latest, weight.sample) / max(step - self.step, 1)
        if self.first_speed is None and self.first.any():
            self.first_speed = self.speed
        self.is_still &= not self.speed
        if self.is_still:
            digest = weight.digest()
            self.is_still, self.digest = self.digest in (None, digest), digest
        self.latest, self.step = weight.sample, step


def _relative_change(before: NDArray[np.float64], after: NDArray[np.float64]) -> float:
    with np.errstate(all="ignore"):
        change = float(np.linalg.norm(after - before))
        return change and change / float(np.linalg.norm(before) or np.linalg.norm(after))


class History:
    def __init__(self, request: Request, optimizer: Optimizer | None) -> None:
        self.stack, self.optimizer = request.stack, optimizer
        self.is_users = request.direct and request.optimizer is None
        """Whether the user's own line takes the gradient, and so is the one to hand it on."""
        self.steps = 0
        self.points: list[Point] = []
        """Every checked step at first. The later ones are thinned out."""
        self.motions: dict[str, Motion] = {}
        self.looked_at = 0
        """The last step at which the weights were looked at. The gap between looks grows with the run."""
        self.looks = self._rated_at = 0
        self.trained_elsewhere = False

    def add(self, request: Request) -> None:
        self.steps += request.steps
        if request.weights is None:
            return
        norm = math.hypot(*(norm or 0.0 for norm in request.norms))
        rate = None
        if self.optimizer is not None and self.steps >= self._rated_at + 1 + self._rated_at // 16:
            rate, self._rated_at = self.optimizer.rate(self.steps), self.steps
        self.points.append(Point(self.steps, request.loss, norm, rate))
        if len(self.points) > _MOST_POINTS:
            del self.points[_MOST_POINTS // 4 : -_MOST_POINTS // 4 : 2]
        if self.steps >= self.looked_at + max(self.looked_at // 2, 1):
            self.looked_at, self.looks = self.steps, self.looks + 1
            self._look(request, request.weights())

    def _look(self, request: Request, weights: Sequence[Weight | None]) -> None:
        for source, weight, norm in zip(request.sources, weights, request.norms, strict=True):
            if weight is None:
                continue
            motion = self.motions.get(source.name)
            if motion is None:
                motion = Motion(source, weight.dtype, weight.shape, weight.sample, weight.sample, self.steps)
                self.motions[source.name] = motion
            elif motion.shape == weight.shape:
                motion.look(weight, self.steps)
            else:
                motion.is_still = False
            motion.largest_norm = max(motion.largest_norm, norm or 0.0)

    @property
    def losses(self) -> list[float]:
        return [point.loss for point in self.points if point.loss is not None]

    @property
    def rates(self) -> list[float]:
        return [point.rate for point in self.points if point.rate is not None]

    @property
    def fed(self) -> list[Motion]:
        """The sources that have had a gradient."""
        return [motion for motion in self.motions.values() if motion.largest_norm]


class Blame(NamedTuple):
    cut: Cut
    names: Sequence[str]


class Watcher:
    """Finds one cause in a history. Each history has its own, which is dropped once it has found something."""

    def see(self, history: History, request: Request) -> Blame | None:
        """`request` has just been added."""
        return None

    def conclude(self, history: History) -> Blame | None:
        """No more steps are coming."""
        return None
