"""What outlives the call and is assigned by it. While tracing, each such place is a variable like any other."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.facts import Restart
from gradmend.compiler.frontend.tracing.frames import Frame
from gradmend.compiler.frontend.tracing.values import UNBOUND, Deferred, settled


class Place(NamedTuple):
    """An attribute, a global or a closure's variable. `read` gives `UNBOUND` if it has no value yet."""

    owner: Any
    name: str
    read: Callable[[Any, str], Any]
    write: Callable[[Any, str, Any], None]


def label_of(owner: Any, name: str) -> str:
    return f"{id(owner)}.{name}"


class Unread(Deferred):
    """What a place held before the call. A trace that never reads that does not depend on it."""

    def __init__(self, place: Place) -> None:
        self.place, self.was_read = place, False

    def resolve(self) -> Any:
        owner, name, read, _ = self.place
        self.was_read, value = True, read(owner, name)
        builder().guards.watch(read, owner, name, value)
        return value if value is UNBOUND else settled(value)


def open_variables() -> None:
    """Before the function runs, for every place that earlier passes found."""
    b = builder()
    b.outside = Frame("outside")
    b.unread.update({label: Unread(place) for label, place in b.changes.places.items()})
    b.outside.entries.update(b.unread)


def is_variable(owner: Any, name: str) -> bool:
    places = builder().changes.places
    return bool(places) and label_of(owner, name) in places


def read(owner: Any, name: str) -> Any:
    return builder().outside.read(label_of(owner, name))


def assign(place: Place, value: Any) -> None:
    b, label = builder(), label_of(place.owner, place.name)
    if label not in b.changes.places:
        b.changes.places[label] = place
        raise Restart
    b.note_effect()
    b.outside.assign(label, value)
