"""What `frameworks/<name>/recording` implements, and what it hands to the session.

That module has one function, `install(session: Session) -> Recorder`. It is called once the script
has imported the framework. The recorder then calls, from its hooks:

- `session.begin(stack)` before a gradient step, outside any guard: it raises to honour `--steps`;
- `session.check(request)` with the step's gradients;
- `session.blame(cut, names)` and `session.note(cut)` for what needs no search;
- `session.check_rule(rule)` for a call of a hand-written gradient;
- `session.unjudged(reason)` for a gradient that it saw and cannot look at.

It makes every hook with `session.hooks` (see `hooks.py`), and runs its own work under `with session.guard:`.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from gradmend.diagnose.flow import Cut, Flow, Place, Stack


class Standing(Enum):
    FRESH = auto()  # as it was initialised, or nothing is known
    LOADED = auto()  # its values come from a checkpoint, or from earlier training
    EVALUATING = auto()  # its layer is in evaluation mode


@dataclass(frozen=True, slots=True)
class Source:
    """Something that a gradient was asked for."""

    name: str
    key: Hashable | None = None
    """A variable's identity from step to step. None for an input, which is known by its index."""
    made: Place = Place()  # noqa: RUF009
    """Where a variable was made, if that was seen."""
    fingerprint: Callable[[], object] | None = None
    """Stands for a variable's value, to tell whether something other than a gradient trains it. None if unknown."""
    user: Stack = ()
    """For a built-in layer's weight: the end of the user's own `call`, which has taken over the job of using it."""
    standing: Callable[[], Standing] = lambda: Standing.FRESH


SAMPLE_SIZE = 256


class Weight(NamedTuple):
    """A look at a source's present value."""

    sample: NDArray[np.float64]
    """The elements `flat[::sample_stride(size)]`."""
    dtype: str
    shape: tuple[int, ...]
    digest: Callable[[], object]
    """Changes if any element does. It reads them all, and is called, if at all, before `check` returns."""


def sample_stride(size: int) -> int:
    """Odd, so that it does not keep to one column of a matrix."""
    return size // SAMPLE_SIZE | 1


def weight_of(array: NDArray[Any]) -> Weight | None:
    """For a value that is on the host already."""
    if "float" not in array.dtype.name or not array.size:
        return None
    sample = array.flat[:: sample_stride(array.size)].astype(np.float64)
    return Weight(sample, array.dtype.name, array.shape, lambda: hash(array.tobytes()))


@dataclass(eq=False)
class Optimizer:
    """What is known of the thing that turns gradients into updates."""

    made: Stack
    rate: Callable[[int], float | None] = lambda step: None
    """The learning rate, given the number of the step that is being taken. Of several, the highest."""
    schedule: Stack = ()
    """Where a schedule for the rate was made."""
    follows_loss: bool = False
    """Whether the rate is lowered only because the loss has stopped falling."""
    maximizes: bool = False
    in_place: bool = True
    """Whether it changes the weights itself, rather than return new ones."""


@dataclass(slots=True)
class Request:
    """One request for gradients, or the latest of several runs of a staged one."""

    stack: Stack
    sources: Sequence[Source]
    norms: Sequence[float | None]
    """Per source: None for no gradient, else its norm. In a trace, any positive number stands for "not yet known"."""
    flow: Callable[[], Flow | None]
    """Builds the flow, or gives None if this step was not recorded. Called, if at all, before `check` returns."""
    measure: Callable[[], Flow | None] = lambda: None
    """The same, with `finite` and `gradient` filled in. Called only for zero or non-finite norms."""
    loss: float | None = None
    weights: Callable[[], Sequence[Weight | None]] | None = None
    """Looks at each source. Called at a few steps only, before `check` returns."""
    optimizer: Optimizer | None = None
    """The one that is about to apply these gradients, if the recorder knows."""
    has_new_cuts: bool = False
    """Whether the step has cut at a line that earlier ones did not, and so is worth searching for partial cuts."""
    carried: Sequence[int] = ()
    """The sources, by index, whose gradient still includes one that an earlier update has applied."""
    steps: int = 1
    """The steps that this stands for: 0 for a trace, more than 1 when sampling."""
    direct: bool = True
    """Whether the user's own line asked (`tape.gradient`), not a library (`fit`)."""
    zeros_asked: bool = False
    """Whether the user asked for zeros in place of missing gradients."""
    failed: bool = False
    """The request raised, or a hook saw a faulty rule: look for cuts marked `fault`."""


class Recorder(Protocol):
    def explain(self, error: BaseException) -> Cut | None:
        """The cut behind an exception that ended the script, if it is one."""

    def flush(self) -> None:
        """Hand over any steps that have run but are not yet checked."""

    def close(self) -> None:
        """Undo whatever was not done through `session.hooks`."""

    def exercise(self, model: Any, x: Any, y: Any, loss: Any) -> bool:
        """For `assert_trainable`: take gradients of `model` and leave it as it was. False if it is not ours."""
