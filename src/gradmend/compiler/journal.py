"""What compiled code has done to the world so far, in case Python has to start the call again."""

from __future__ import annotations

import pickle
import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np

from gradmend._usercode import user_line
from gradmend.compiler.errors import NotDifferentiableError

# The state of each generator at the first draw of a call.
_recent_states: deque[int] = deque(maxlen=4096)


def redrawn(where: object) -> NotDifferentiableError:
    return NotDifferentiableError(
        f"{where}: a checkpoint runs this function again for the backward pass, where NumPy would draw other numbers "
        "than those that gave the value. Draw them outside the checkpoint, and pass them in."
    )


def generator_behind(function: Any) -> Any:
    """The random generator that a call to `function` draws from, if it is a method of one."""
    owner = getattr(function, "__self__", None)
    is_generator = isinstance(owner, (np.random.Generator, np.random.RandomState, random.Random))
    return owner if is_generator and not isinstance(owner, random.SystemRandom) else None


def restorer(generator: Any) -> partial[Any]:
    """What puts a random generator back in its present state."""
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    return partial(generator.set_state, generator.get_state(legacy=False))


class Journal:
    def __init__(self, is_recomputing: bool = False) -> None:
        # The framework is running the call a second time, for the backward pass of a checkpoint.
        self.is_recomputing = is_recomputing
        # Whether the draws made now are the real ones. While staging they are not.
        self.is_live = True
        self._drawn_from: set[int] = set()
        self._seeded: set[int] = set()
        self._undo: dict[int, Callable[[], Any]] = {}
        self._reports = self._skipped = 0

    def before_changing(self, target: Any, restorer: Callable[[Any], Callable[[], Any]]) -> None:
        if id(target) not in self._undo:
            self._undo[id(target)] = restorer(target)

    def before_drawing(self, generator: Any, is_seeding: bool) -> None:
        """A checkpoint restores only the framework's own generators. Any other must have been seeded again."""
        if is_seeding:
            self._seeded.add(id(generator))
        elif id(generator) not in self._drawn_from:
            # A script that seeds these at each epoch repeats their states by chance.
            is_global = generator is generator_behind(np.random.rand) or generator is generator_behind(random.random)
            state = hash(pickle.dumps(restorer(generator).args[-1]))
            repeats = self.is_live and state in _recent_states and (id(generator) in self._seeded or not is_global)
            if self.is_recomputing and not repeats:
                raise redrawn(user_line())
            _recent_states.append(state)
            self._drawn_from.add(id(generator))

    def is_new_report(self) -> bool:
        """False for as many prints as were made before `rewind`."""
        self._reports += 1
        return self._reports > self._skipped

    def rewind(self) -> None:
        while self._undo:
            self._undo.popitem()[1]()
        self._reports, self._skipped = 0, self._reports


_current: ContextVar[Journal | None] = ContextVar("gradmend_journal", default=None)


def journal() -> Journal:
    return _current.get() or Journal()


@contextmanager
def journaling(is_recomputing: bool = False) -> Iterator[Journal]:
    kept = Journal(is_recomputing)
    reset = _current.set(kept)
    try:
        yield kept
    finally:
        _current.reset(reset)
