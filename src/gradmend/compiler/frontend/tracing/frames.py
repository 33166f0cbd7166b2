"""The variables of one call."""

from __future__ import annotations

from typing import Any

from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.regions import Region
from gradmend.compiler.frontend.tracing.values import UNBOUND, Maybe, peeked, resolved


class InMemory:
    """A scalar variable's entry while a loop keeps it in a buffer, so that a sum is one load, add and store."""

    home: Region

    def load(self) -> Any:
        raise NotImplementedError

    def accepts(self, value: Any) -> bool:
        raise NotImplementedError

    def store(self, value: Any) -> None:
        raise NotImplementedError


def value_of(entry: Any) -> Any:
    entry = resolved(entry)
    return entry.load() if isinstance(entry, InMemory) else entry


class Frame:
    """Names that start with `$` say how control is leaving, and are never carried round a loop."""

    def __init__(self, label: Any = None, parent: Frame | None = None, own: frozenset[str] = frozenset()) -> None:
        b = builder()
        self.key = (b.key, label)
        self.serial = b.tick()
        self.home = b.region
        self.parent = parent
        self.own = own
        self.entries: dict[str, Any] = {}
        self.file: str = parent.file if parent else ""
        self.is_users: bool = parent.is_users if parent else True
        # The real function that this frame, or one around it, stands for.
        self.function: Any = parent.function if parent else None
        # The class whose private names are mangled here, and the first argument, for `super()`.
        self.class_name: str | None = parent.class_name if parent else None
        self.receiver: Any = parent.receiver if parent else None
        self.shared_updates: frozenset[Any] = frozenset()
        self.on_yield: Any = None
        # For a generator: its consumer may stop, which ends it as a `return` would.
        self.may_be_left = False
        b.frames.setdefault(self.key, []).append(self)

    def owner_of(self, name: str) -> Frame | None:
        frame: Frame | None = self
        while frame is not None and name not in frame.own:
            frame = frame.parent
        return frame

    def entry(self, name: str) -> Any:
        return self.entries.get(name, UNBOUND)

    def read(self, name: str) -> Any:
        value = value_of(self.entry(name))
        if value is UNBOUND:
            raise UnboundLocalError(f"the local variable '{name}' is read before it is assigned")
        return value.present() if isinstance(value, Maybe) and value.absent is UNBOUND else value

    def assign(self, name: str, value: Any) -> None:
        builder().note_effect(self.serial)
        current = peeked(self.entries.get(name))
        if isinstance(current, InMemory) and current.accepts(value):
            current.store(value)
            value = current
        self.set(name, value)

    def set(self, name: str, entry: Any) -> None:
        b = builder()
        for region in b.regions_inside(self.home):
            region.journal.setdefault((self, name), self.entry(name))
            if region.construct.is_loop and name[0] != "$" and (self, name) not in region.assignable:
                # A closure, a generator's consumer or a list's length: the loop's own text does not show it.
                known = b.facts.get("assigns", region.construct.key) or frozenset()
                b.facts.learn("assigns", region.construct.key, value=known | {(self.key, name)})
        self.entries[name] = entry
