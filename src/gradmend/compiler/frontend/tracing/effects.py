"""What the user's code does to the world while it is traced, kept so that it happens exactly once."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

_ABSENT = object()


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict) else container.extend)(contents)


@dataclass
class Changes:
    """What the passes so far have found the function to change. The next is ready for those from its start."""

    # By label. See `outside.py`.
    places: dict[str, Any] = field(default_factory=dict)
    # The tensors and NumPy arrays from outside that are written in place, by id.
    arrays: dict[int, Any] = field(default_factory=dict)
    assigns_variables: bool = False


class Effects:
    def __init__(self) -> None:
        self._undo: list[Callable[[], Any]] = []
        self._deferred: list[Callable[[], Any]] = []
        # The lists and dicts from outside that have been changed. They hold traced values until the op has run.
        self.containers: dict[int, Any] = {}

    def __bool__(self) -> bool:
        return bool(self._undo or self._deferred)

    def set_attribute(self, owner: Any, name: str, value: Any) -> None:
        old = getattr(owner, name, _ABSENT)
        setattr(owner, name, value)
        self._undo.append(partial(delattr, owner, name) if old is _ABSENT else partial(setattr, owner, name, old))

    def before_changing(self, container: list[Any] | dict[Any, Any]) -> None:
        if id(container) not in self.containers:
            self.containers[id(container)] = container
            self._undo.append(partial(_refill, container, container.copy()))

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
