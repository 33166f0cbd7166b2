"""What the proof needs of a framework: the loss and gradients of each request, with its sources nudged on demand.

Finite differences rerun the script from its start, so they need no way to call the user's loss, and they see
every path from a source to it, inside the framework or not.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradmend.diagnose.hooks import Hooks

_MOST_BYTES = 256 << 20


class Enough(BaseException):
    """Stops the script. It is no Exception, so that the script's own handlers let it pass."""


@dataclass(frozen=True)
class Source:
    gradient: np.ndarray | None
    scale: float
    """The root mean square of its value."""

    @property
    def norm(self) -> float:
        return 0.0 if self.gradient is None else float(np.linalg.norm(np.abs(self.gradient).astype(np.float64)))

    @property
    def is_finite(self) -> bool:
        return self.gradient is not None and self.norm < np.inf

    @property
    def is_useful(self) -> bool:
        return 0 < self.norm < np.inf


@dataclass(frozen=True)
class Request:
    """One request for gradients. The keys of `sources` are the same in every run of the same script."""

    loss: float
    magnitude: float
    """The sum of the absolute values that were added up to give the loss."""
    precision: float
    sources: dict[Hashable, Source]
    moment: Any
    """When the sources have to be nudged, in the meter's own terms."""
    held: list[np.ndarray]
    """The values whose gradient was stopped on purpose, up to here. Finite differences keep them fixed."""
    can_double: bool = False
    """Whether the framework can be made to compute this loss in float64."""
    optimizers: Sequence[set[Hashable]] = ()
    """The sources that each optimizer holds, where that is known."""


@dataclass(frozen=True)
class Nudge:
    request: int
    moment: Any
    """That of the request, or None for the start of training."""
    steps: dict[Hashable, np.ndarray]
    held: list[np.ndarray] = field(default_factory=list)
    is_double: bool = False


@dataclass
class Measurement:
    requests: list[Request] = field(default_factory=list)
    error: str = ""
    drift: dict[Hashable, np.ndarray] = field(default_factory=dict)
    """In a training run, how far each source that was asked for more than once has moved."""


@dataclass(frozen=True)
class Extent:
    """How far a run goes: op by op, one more step of a broken script can take minutes."""

    requests: int
    starved: int | None = None
    """It also stops at the first request that leaves this many sources without a useful gradient."""
    is_training: bool = False
    """It keeps the losses and the sources' drift, and no gradients."""

    def is_reached(self, requests: list[Request]) -> bool:
        lacking = sum(not source.is_useful for source in requests[-1].sources.values()) if requests else -1
        return len(requests) >= self.requests or (self.starved is not None and lacking >= self.starved)


class Meter(ABC):
    """Each framework's `mending.meter` module has a subclass with this name."""

    can_double = False

    def __init__(self, measurement: Measurement, extent: Extent, nudge: Nudge | None) -> None:
        self.requests, self._drift = measurement.requests, measurement.drift
        self.extent, self.nudge = extent, nudge
        self.hooks = Hooks(warn=lambda message: None)
        self._first_values: dict[Hashable, np.ndarray] = {}
        self._steps = dict(nudge.steps) if nudge else {}
        self._held: list[np.ndarray] = []
        self.busy = False

    @staticmethod
    @abstractmethod
    def has_started() -> bool:
        """Whether the framework's runtime has threads or devices, which a forked process would lack."""

    @staticmethod
    @abstractmethod
    def seed() -> None:
        """Makes the framework's random draws repeat from run to run."""

    @staticmethod
    @abstractmethod
    def tensor(array: np.ndarray, like: Any) -> Any:
        """`array` with the dtype and on the device of the tensor `like`."""

    @staticmethod
    @abstractmethod
    def array(tensor: Any) -> np.ndarray | None:
        """The tensor's value; None if it has none yet."""

    @abstractmethod
    def install(self) -> None:
        """Makes the framework run op by op and call `record`. The process ends with the run, so nothing is undone."""

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For the meter's own use of the framework."""
        was, self.busy = self.busy, True
        try:
            yield
        finally:
            self.busy = was

    def step_for(self, key: Hashable) -> np.ndarray | None:
        """What to add to a source. Each step is handed out once."""
        return self._steps.pop(key, None)

    def hold(self, value: np.ndarray) -> np.ndarray | None:
        """Notes a value whose gradient is stopped; returns what it was without the nudge."""
        if self.extent.is_training:
            return None
        self._held.append(value)
        if self.nudge is None or len(self._held) > len(self.nudge.held):
            return None
        before = self.nudge.held[len(self._held) - 1]
        return before if before.shape == value.shape else None

    def record(
        self,
        terms: list[Any],
        sources: Mapping[Any, tuple[Any, Any]],
        moment: Any = 0,
        optimizers: Sequence[set[Hashable]] = (),
    ) -> None:
        """Notes a request: the arrays that add up to its loss, and each source's value and gradient."""
        if self.extent.is_training:
            self._note_drift({key: np.array(value) for key, (value, _) in sources.items()})
            sources = {}
        arrays = [np.asarray(term) for term in terms]
        precisions = [float(np.finfo(array.dtype).eps) for array in arrays if array.dtype.kind == "f"]
        precisions += [float(np.finfo(value.dtype).eps) for value, _ in sources.values() if value.dtype.kind == "f"]
        with np.errstate(all="ignore"):
            self.requests.append(
                Request(
                    loss=sum(float(np.real(array).sum(dtype=np.float64)) for array in arrays),
                    magnitude=sum(float(np.abs(array).sum(dtype=np.float64)) for array in arrays),
                    precision=max(precisions, default=float(np.finfo(np.float32).eps)),
                    sources={key: _source(*pair) for key, pair in sources.items()},
                    moment=moment,
                    held=list(self._held),
                    can_double=self.can_double,
                    optimizers=optimizers,
                )
            )
        if self.extent.is_reached(self.requests) or (self.nudge is None and self._bytes() > _MOST_BYTES):
            raise Enough

    @contextmanager
    def recording_failure(self, terms: list[Any], moment: Any = 0) -> Iterator[None]:
        """A request that raises still has a loss, which a patch has to keep."""
        try:
            yield
        except Exception:
            self.record(terms, {}, moment)
            raise

    def _note_drift(self, values: Mapping[Hashable, np.ndarray]) -> None:
        for key, value in values.items():
            first = self._first_values.setdefault(key, value)
            if first is not value and first.shape == value.shape and value.dtype.kind in "fc":
                self._drift[key] = value - first

    def _bytes(self) -> int:
        sources = (source for request in self.requests for source in request.sources.values())
        return sum(source.gradient.nbytes for source in sources if source.gradient is not None)


def _source(value: np.ndarray, gradient: np.ndarray | None) -> Source:
    scale = float(np.sqrt(np.square(np.abs(value), dtype=np.float64).mean())) if value.size else 0.0
    return Source(None if gradient is None else np.array(gradient), scale)
