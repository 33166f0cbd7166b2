"""What compiled code has done to the world so far, in case Python has to start the call again."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np


def restorer(generator: Any) -> Callable[[], Any]:
    """What puts a random generator back in its present state."""
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    return partial(generator.set_state, generator.get_state(legacy=False))


class Journal:
    def __init__(self) -> None:
        self._undo: dict[int, Callable[[], Any]] = {}
        self._reports = self._skipped = 0

    def before_changing(self, target: Any, restorer: Callable[[Any], Callable[[], Any]]) -> None:
        if id(target) not in self._undo:
            self._undo[id(target)] = restorer(target)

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
def journaling() -> Iterator[Journal]:
    kept = Journal()
    reset = _current.set(kept)
    try:
        yield kept
    finally:
        _current.reset(reset)
