"""Facts about other libraries' objects, kept without touching them or keeping them alive."""

import weakref
from typing import Any


class Labels:
    def __init__(self) -> None:
        self._facts: dict[int, tuple[Any, Any]] = {}

    def put(self, owner: Any, fact: Any) -> None:
        key, facts = id(owner), self._facts
        facts[key] = (weakref.ref(owner, lambda _: facts.pop(key, None)), fact)

    def get(self, owner: Any, default: Any = None) -> Any:
        return self._facts.get(id(owner), (None, default))[1]
