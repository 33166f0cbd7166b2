"""What a recorded run stored outside itself. It becomes plain at once, and gets its gradient from the op afterwards."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gradmend import frameworks
from gradmend.compiler import state, trees
from gradmend.compiler.backends.python import foreign
from gradmend.compiler.backends.python.array import UNWRITTEN, Recorded
from gradmend.compiler.backends.python.recorder import Recorder, plain
from gradmend.compiler.backends.python.surroundings import MISSING, Place
from gradmend.compiler.backends.python.text import Spelt
from gradmend.compiler.frontend import library
from gradmend.compiler.state import Source, Store, Stored

_DEEPEST = 4
_PLAIN = (int, float, str, type(None), np.ndarray)


class Found(NamedTuple):
    store: Store
    # One for each `Stored` in it.
    arrays: list[Recorded]
    # What names it from one run to the next, if a staged graph can make the store in place of the host.
    key: Hashable | None = None
    place: Place | None = None


def _untraced(value: Any) -> Any:
    if type(value) in (Recorded, library.Complex):
        return value._view if type(value) is Recorded and value._is_outside() else plain(value)
    if type(value) is foreign.Sealed:
        return value._sealed
    return value.plain() if isinstance(value, Spelt) else value


class Collector:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.surroundings = recorder, recorder.surroundings
        self.found: list[Found] = []
        # The arrays and attributes that carry differentiated values from call to call as NumPy's, by id.
        self.carried: set[int] = set()
        self._inputs = {id(array): key for key, (_, array, _) in recorder.tensors.items()}
        self._visited: set[int] = set()
        self._of_allocated = {key: list[Place]() for key in self.surroundings.allocated}

    def collect(self, always: Collection[Hashable] = ()) -> list[Found]:
        """`always` names the tensors that count as written."""
        places = list(self.surroundings.places())
        for place in places:
            self._of_allocated.get(id(place.owner), []).append(place)
        for place in [each for each in places if id(each.owner) not in self._of_allocated]:
            self._at_place(place)
        for container in self.surroundings.containers():
            self._within(container, _DEEPEST)
        self._in_arrays(always)
        found, self.found = self.found, []
        # Nothing outside is known to hold these, but none may be left traced.
        while self._of_allocated:
            for place in self._of_allocated.popitem()[1]:
                self._at_place(place)
        return found

    def _at_place(self, place: Place) -> None:
        owner, name, value, put, old, was_read = place
        if value is not MISSING and name in getattr(owner, "_buffers", ()):
            put(MISSING)
            lifted = self.recorder.lift(value) if isinstance(value, (np.generic, np.ndarray)) else value
            if type(lifted) is not Recorded:
                setattr(owner, name, lifted)
            self._at(partial(setattr, owner, name), lifted, _DEEPEST, is_tensor=True, stays_traced=True)
            return
        is_tensor, count = frameworks.owner(old) is not None, len(self.found)
        self._at(
            put,
            self.recorder.lift(value) if is_tensor and isinstance(value, np.generic) else value,
            _DEEPEST,
            is_tensor,
        )
        if len(self.found) > count and self.found[-1].store.target is put:
            last = self.found[-1]
            if was_read and isinstance(old, (np.ndarray, np.generic, float)):
                self.carried.update([id(owner)] if any(array._differentiated for array in last.arrays) else [])
            elif not any(array.weak for array in last.arrays) or (was_read and is_tensor):
                self.found[-1] = last._replace(key=(id(owner), name), place=place)
            elif not was_read:
                # The rest of the trace reads a tensor there, and each run of the graph leaves a Python number.
                self.found[-1] = last._replace(key=(id(owner), name))

    def _at(
        self, put: Callable[[Any], Any], value: Any, depth: int, is_tensor: bool = False, stays_traced: bool = False
    ) -> None:
        if isinstance(value, (list, dict)):
            self._within(value, depth)
            return
        for place in self._of_allocated.pop(id(value), ()):
            self._at_place(place)
        if (untraced := trees.sparing(_untraced, value)) is value:
            return
        arrays: list[Recorded] = []
        structure = trees.mapped(partial(self._leaf, arrays, is_tensor), value)
        if not stays_traced:
            put(untraced)
        if any(isinstance(leaf, (Stored, Source)) for leaf in trees.leaves(structure)):
            self.found.append(Found(Store(put, structure), arrays))

    def _within(self, container: Any, depth: int) -> None:
        if depth and id(container) not in self._visited:
            self._visited.add(id(container))
            for key, item in list(container.items() if isinstance(container, dict) else enumerate(container)):
                if type(item) not in _PLAIN:
                    self._at(partial(container.__setitem__, key), item, depth - 1)

    def _leaf(self, arrays: list[Recorded], is_tensor: bool, leaf: Any) -> Any:
        if type(leaf) is not Recorded or leaf._tape is not self.recorder.tape or leaf._is_outside():
            return _untraced(leaf)
        if (key := self._inputs.get(id(leaf))) is not None and not self._is_copy(key):
            return Source(key)
        is_tensor = is_tensor or leaf.dialect is not None
        if not is_tensor and not leaf._differentiated:
            return plain(leaf)
        arrays.append(leaf)
        return Stored(leaf.dtype, leaf.weak, is_tensor, ())

    def _is_copy(self, key: int) -> bool:
        tensor, array, _ = self.recorder.tensors[key]
        written = _written(array)
        return written is not None and not state.can_write(tensor, not written[0])

    def _in_arrays(self, always: Collection[Hashable]) -> None:
        for key, (tensor, array, _) in list(self.recorder.tensors.items()):
            written = _written(array) or ((False, "") if key in always else None)
            if written is not None and not self._is_copy(key) and frameworks.owner(tensor):
                store = Store(Source(key), Stored(tensor.dtype, False, True, ()), not written[0])
                self.found.append(Found(store, [array], key))
        for block in dict.fromkeys(each for each in self.recorder.tape.pinned if each.is_outside):
            if block.memory.dtype.kind == "f":
                self.recorder.arrays_written[id(block.memory)] = block.memory
                self.carried.add(id(block.memory))
                store = Store(Source(id(block.memory)), Stored(block.memory.dtype, False, False, ()))
                self.found.append(Found(store, [self.recorder.adopt(block.memory)]))

    def lost_writes(self) -> Iterator[tuple[Recorded, str]]:
        """The tensors that were written and cannot be, each with the user's line."""
        for key, (_, array, _) in self.recorder.tensors.items():
            if (written := _written(array)) is not None and self._is_copy(key):
                yield array, written[1]


def _written(array: Recorded) -> tuple[bool, str] | None:
    written = None if array._view is None else array._block.written
    return None if written == UNWRITTEN else written
