"""Spares a call its capture, when nothing that the last one looked at has changed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from gradmend.compiler.frontend.tracing import Captured
from gradmend.compiler.frontend.tracing.effects import Effects
from gradmend.compiler.frontend.tracing.guards import held


def _first_places(arrays: Sequence[Any]) -> list[int]:
    """An array that is passed twice is one input, so these show which are the same."""
    places: dict[int, int] = {}
    return [places.setdefault(id(array), place) for place, array in enumerate(arrays)]


class Repeat:
    """For calls whose arrays have the same shapes and dtypes as this one's. `rest` is all else about the arguments."""

    def __init__(self, captured: Captured, arrays: Sequence[Any], rest: list[Any]) -> None:
        self._places, guards = _first_places(arrays), captured.guards
        places = dict(zip(map(id, arrays), self._places, strict=True))
        self._are_like = guards.check_for_each(rest)
        self._sources: list[int | Callable[[], Any]] = [places.get(id(each), held(each)) for each in captured.sources]
        self._captured = replace(captured, sources=[], effects=Effects())
        others = {id(each) for each in captured.sources} - places.keys()
        self.is_sound = guards.is_repeatable and others <= guards.tensors and guards.tensors.isdisjoint(places)

    def captured_for(self, arrays: Sequence[Any], rest: list[Any]) -> Captured | None:
        if not (_first_places(arrays) == self._places and self._are_like(rest) and self._captured.guards.hold()):
            return None
        return self._captured.on([arrays[each] if isinstance(each, int) else each() for each in self._sources])
