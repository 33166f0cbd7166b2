"""What the user's code does to the world while it is traced, kept so that it happens exactly once."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

_ABSENT = object()


def generator_behind(function: Any) -> Any:
    """The random generator that a call to `function` draws from, if it is a method of one."""
    owner = getattr(function, "__self__", None)
    is_generator = isinstance(owner, (np.random.Generator, np.random.RandomState, random.Random))
    return owner if is_generator and not isinstance(owner, random.SystemRandom) else None


class Effects:
    def __init__(self) -> None:
        self._undo: list[Callable[[], Any]] = []
        self._deferred: list[Callable[[], Any]] = []

    def __bool__(self) -> bool:
        return bool(self._undo or self._deferred)

    def set_attribute(self, owner: Any, name: str, value: Any) -> None:
        old = getattr(owner, name, _ABSENT)
        setattr(owner, name, value)
        self._undo.append(partial(delattr, owner, name) if old is _ABSENT else partial(setattr, owner, name, old))

    def defer(self, action: Callable[[], Any]) -> None:
        self._deferred.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()
        self._deferred.clear()

    def keep(self) -> None:
        self._undo.clear()
        while self._deferred:
            self._deferred.pop(0)()
