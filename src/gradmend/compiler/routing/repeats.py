"""Spares a call its capture, when nothing that the last one looked at has changed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from gradmend.compiler import trees
from gradmend.compiler.frontend.tracing import Captured
from gradmend.compiler.frontend.tracing.effects import Effects
from gradmend.compiler.frontend.tracing.guards import held
from gradmend.compiler.frontend.tracing.inputs import is_array


def _places(arrays: Sequence[Any]) -> dict[int, int]:
    return {id(array): place for place, array in reversed(list(enumerate(arrays)))}


def _without_arrays(arguments: Any, arrays: Sequence[Any]) -> Any:
    """An array that is passed twice is one input, so the places show which are the same."""
    places = _places(arrays)
    return trees.mapped(lambda leaf: (type(leaf), places[id(leaf)]) if is_array(leaf) else leaf, arguments)


class Repeat:
    """For calls whose arrays have the same shapes and dtypes as this one's."""

    def __init__(self, captured: Captured, arguments: Any, arrays: Sequence[Any]) -> None:
        places, guards = _places(arrays), captured.guards
        self._are_like = guards.check_for(_without_arrays(arguments, arrays))
        self._sources: list[int | Callable[[], Any]] = [places.get(id(each), held(each)) for each in captured.sources]
        self._captured = replace(captured, sources=[], effects=Effects())
        others = {id(each) for each in captured.sources} - places.keys()
        self.is_sound = guards.is_repeatable and others <= guards.tensors and guards.tensors.isdisjoint(places)

    def captured_for(self, arguments: Any, arrays: Sequence[Any]) -> Captured | None:
        if not (self._are_like(_without_arrays(arguments, arrays)) and self._captured.guards.hold()):
            return None
        sources = [arrays[each] if isinstance(each, int) else each() for each in self._sources]
        return replace(self._captured, sources=sources)
