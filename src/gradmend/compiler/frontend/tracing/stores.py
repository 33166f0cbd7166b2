"""Turns what the function stored outside itself into further outputs of its graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gradmend import frameworks
from gradmend.compiler import state, trees
from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.dtypes import HALF_INPUT
from gradmend.compiler.frontend.library import asarray
from gradmend.compiler.frontend.models import Model
from gradmend.compiler.frontend.origins import offers
from gradmend.compiler.frontend.surface import Surface
from gradmend.compiler.frontend.tracing.array_layouts import Number
from gradmend.compiler.frontend.tracing.arrays import StagedArray
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.guards import held
from gradmend.compiler.frontend.tracing.inputs import Input, is_whole
from gradmend.compiler.frontend.tracing.lists import Listed
from gradmend.compiler.frontend.tracing.objects import holds_traced, up_to_date
from gradmend.compiler.frontend.tracing.open_loop import SHORT
from gradmend.compiler.frontend.tracing.records import Fields
from gradmend.compiler.frontend.tracing.values import is_same, peeked, present, settled
from gradmend.compiler.ir.graph import Block, Value
from gradmend.compiler.ir.sizes import Sym, pinned
from gradmend.compiler.ir.types import FLOAT64
from gradmend.compiler.state import Made, Source, Store, Stored, StoredList
from gradmend.compiler.transforms.activity import varied
from gradmend.compiler.transforms.simplify import needed_for

_EACH_CALL = "a NumPy array or a Python number is stored, which a staged graph could do only once"


class Stores:
    def __init__(self, is_staging: Callable[[], bool]) -> None:
        self.is_staging = is_staging
        self.found: list[Store] = []
        self.outputs: list[Value] = []
        # The objects whose attributes are being looked into, by identity.
        self._open: set[int] = set()

    def _structure(self, value: Any, is_tensor: bool = False) -> Any:
        b, value = builder(), settled(present(value))
        if self._is_long_list(value):
            self.outputs.append(asarray(value).read())
            return StoredList(FLOAT64, value.item.weak, False, ())
        if isinstance(value, (list, tuple)):
            items = [self._structure(item) for item in value]
            return items if isinstance(value, list) else getattr(value, "_make", tuple)(items)
        if type(value) is dict and id(value) in b.allocated:
            return {key: self._structure(item) for key, item in up_to_date(value).items()}
        if id(value) in b.attributes:
            return self._made(value)
        if isinstance(value, Model) or offers(value, "_is_lazy"):
            raise Unsupported("an iterator, a local function or an object of SciPy's or pandas' is stored")
        if not isinstance(value, (Surface, Sym)) and not (is_tensor and isinstance(value, np.generic)):
            b.guards.is_repeatable &= isinstance(value, (int, float, str, type(None), np.generic))
            return value
        if not isinstance(array := asarray(value), StagedArray):
            raise Unsupported("complex numbers are stored")
        own = next((each for each in b.inputs.taken.values() if is_same(array, each.array)), None)
        if own is not None and not (array.storage.was_written and not self._is_written_back(own)):
            return Source(own.value)
        return self._output(array, is_tensor)

    def _is_long_list(self, value: Any) -> bool:
        item = value.item if isinstance(value, Listed) and value.is_staged else None
        is_of_doubles = isinstance(item, Number) and not item.shape and item.dtype == FLOAT64
        return is_of_doubles and (pinned(value.length) or 0) > SHORT and not self.is_staging()

    def _made(self, value: Any) -> Made:
        fields = builder().attributes[id(value)]
        if type(fields) is not Fields or fields.is_copied or id(value) in self._open or self.is_staging():
            raise Unsupported("an object that the function made is stored outside it")
        self._open.add(id(value))
        attributes = {name: self._structure(fields.read(name)) for name in fields.entries}
        self._open.remove(id(value))
        return Made(type(value), id(value), attributes)

    def _output(self, array: StagedArray, is_tensor: bool) -> Stored:
        self.outputs.append(array.read())
        dtype = builder().inputs.half if array.dtype is HALF_INPUT else array.dtype
        return Stored(dtype, array.weak, is_tensor or array.dialect is not None, ())

    def _add(self, put: Callable[[Any], Any], value: Any, old: Any = None) -> None:
        structure = self._structure(value, frameworks.owner(old) is not None)
        stored = [leaf for leaf in trees.leaves(structure) if isinstance(leaf, Stored)]
        is_logged = builder().can_call_host and any(leaf.is_number for leaf in stored)
        if stored and (is_logged or isinstance(old, (np.ndarray, np.generic, float))) and self.is_staging():
            raise Unsupported(_EACH_CALL)
        self.found.append(Store(put, structure))

    def of_places(self) -> None:
        b = builder()
        for label, unread in b.unread.items():
            if peeked(b.outside.entry(label)) is not unread:
                owner, name, read, write = unread.place
                value, old = b.outside.read(label), read(owner, name)
                is_carried = unread.was_read or frameworks.owner(old) is not None
                self._add(partial(_put, write, held(owner), name), value, old if is_carried else None)

    def of_containers(self) -> None:
        for container in builder().effects.containers.values():
            for key, item in container.items() if isinstance(container, dict) else enumerate(container):
                if frameworks.owner(item) is None and (holds_traced(item) or isinstance(item, Listed)):
                    self._add(partial(container.__setitem__, key), item)

    def of_list(self, original: list[Any], copy: Listed, items: list[Any]) -> None:
        """For an argument, which had those items at first."""
        if not copy.token.was_written and not copy.token.is_stale:
            return
        if copy.is_staged or len(copy) < len(items) or not all(map(is_same, items, copy)):
            raise Unsupported("a list among the arguments is changed other than by appending to it")
        builder().guards.is_repeatable = False
        self._add(original.extend, list(copy)[len(items) :])

    def _is_written_back(self, each: Input) -> bool:
        storage = each.array.storage
        if isinstance(each.source, np.ndarray) and self.is_staging():
            if id(each.source) in builder().changes.arrays:
                raise Unsupported(_EACH_CALL)
            return False
        is_detached = not storage.has_tracked_write and (storage.was_written or storage.has_detached_view)
        is_writable = state.can_write(each.source, is_detached)
        if id(each.source) in builder().changes.arrays:
            builder().guards.watch(state.can_write, each.source, is_detached, is_writable)
        return is_writable

    def of_inputs(self) -> Iterator[Input]:
        """Gives those that were written and cannot be."""
        for each in list(builder().inputs.taken.values()):
            storage = each.array.storage
            if not storage.was_written and not storage.is_stale:
                continue
            if not self._is_written_back(each):
                yield from [each] if storage.was_written else []
            elif isinstance(each.source, np.ndarray) and not is_whole(each.source):
                raise Unsupported("a part of a NumPy array from outside is written")
            else:
                builder().guards.is_repeatable &= (
                    not isinstance(each.source, np.ndarray) or not builder().changes.arrays
                )
                stored = self._output(each.array, not isinstance(each.source, np.ndarray))
                self.found.append(Store(Source(each.value), stored, not storage.has_tracked_write))

    def finished(self, block: Block, inputs: list[Value]) -> list[Store]:
        """With what each stored value has a derivative by."""
        reached = {x: varied(block, [x]) for x in inputs if x.kind == "float"} if self.outputs else {}
        by_layers, outputs = varied(block, []) if self.outputs else set(), iter(self.outputs)

        def completed(leaf: Any) -> Any:
            if not isinstance(leaf, Stored):
                return leaf
            output = next(outputs)
            return replace(
                leaf, reaches=None if output in by_layers else tuple(x for x in reached if output in reached[x])
            )

        return [store._replace(structure=trees.mapped(completed, store.structure)) for store in self.found]


def _put(write: Callable[[Any, str, Any], None], owner: Callable[[], Any], name: str, value: Any) -> None:
    write(owner(), name, value)


def refuse_lost_writes(unwritable: list[Input], block: Block, outputs: list[Value]) -> None:
    needed = needed_for(block, outputs) if unwritable else set()
    for each in unwritable:
        if each.array.storage.buffer not in needed:
            raise state.LostWrite.at(each.array.storage.written_at)
