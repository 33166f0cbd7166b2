"""The buffers through which one variable leaves a branch or goes round a loop."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from gradmend.compiler.frontend.dialect import is_mutable_scalar
from gradmend.compiler.frontend.library import Complex
from gradmend.compiler.frontend.tracing.array_layouts import layout_of
from gradmend.compiler.frontend.tracing.arrays import StagedArray
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.facts import POOLED, VARYING, CannotRoll
from gradmend.compiler.frontend.tracing.frames import InMemory
from gradmend.compiler.frontend.tracing.layouts import Layout, Mismatch, fits
from gradmend.compiler.frontend.tracing.storage import Storage
from gradmend.compiler.frontend.tracing.values import NOTHING, Maybe, Widened
from gradmend.compiler.ir.graph import Value
from gradmend.compiler.ir.sizes import values_in
from gradmend.compiler.ir.types import BOOL


class Cell(InMemory):
    def __init__(self, layout: Layout, initial: Any = NOTHING) -> None:
        """Allocates in the present region."""
        b = builder()
        layout = layout.bounded(lambda value: b.is_visible(value, b.region))
        self.layout, self.home = layout, b.region
        self.buffers: list[Value] = []
        # Goes stale when a tensor is written whose element is held here, which the copy would not see.
        self._unwritten = Storage(b, (), BOOL)
        self._unwritten.depend_on(viewed_by(initial))
        for (shape, dtype), part in zip(layout.slots(), layout.spread(initial), strict=True):
            if not all(b.is_visible(value, b.region) for dim in shape for value in values_in(dim)):
                raise Mismatch("the size of an array depends on the data or the iteration")
            self.buffers.append(b.alloc(b.constant(np.zeros((), dtype)) if part is None else part.read(), shape))

    def accepts(self, value: Any) -> bool:
        try:
            return value is not NOTHING and fits(layout_of(value), self.layout)
        except Mismatch:
            return False

    def store(self, value: Any) -> None:
        viewed, loop = viewed_by(value), builder().loop_inside(self.home)
        if loop is not None and not viewed.isdisjoint(loop.written):
            raise CannotRoll("a tensor is changed in a loop that keeps one of its elements, which is a view of it")
        self._unwritten.depend_on(viewed)
        self.layout.store_in(self.buffers, value)

    def load(self) -> Any:
        if not self._unwritten.dependencies:
            return self.layout.load_from(self.buffers)
        self._unwritten.visit()
        return copied_from(self._unwritten.dependencies, self.layout.load_from(self.buffers))


def viewed_by(value: Any) -> set[Storage]:
    """The tensors that `value` may be an element of."""
    if not isinstance(value, StagedArray) or not is_mutable_scalar(value):
        return set()
    return {value.storage} if value.storage.shape else value.storage.dependencies


def copied_from(viewed: set[Storage], value: Any) -> Any:
    if viewed and isinstance(value, StagedArray) and not value.storage.shape:
        value.storage.depend_on(viewed)
    return value


def storages_in(value: Any) -> Iterator[Storage]:
    """All that could be changed in place through `value`."""
    if isinstance(value, StagedArray):
        yield from [value.storage] if value.shape or (value.storage.shape and is_mutable_scalar(value)) else []
    elif isinstance(value, np.ndarray):
        yield from storages_in(builder().lift(value))
    elif isinstance(value, (Complex, tuple)):
        for part in value if isinstance(value, tuple) else value.parts:
            yield from storages_in(part)
    elif isinstance(value, (Maybe, Widened)):
        yield from storages_in(value.value if isinstance(value, Maybe) else value.array)
    elif isinstance(value, list) and hasattr(value, "storages"):
        yield from value.storages()
    elif (fields := builder().attributes.get(id(value))) is not None and _may_be_copied():
        yield from storages_in(fields.values())


def _may_be_copied() -> bool:
    facts = builder().facts
    return bool(facts.get(VARYING)) and not facts.get(POOLED)


def note_aliases(copy: Any, originals: list[Storage]) -> None:
    """Note that in Python `copy` would be one of the `originals` itself."""
    for storage in storages_in(copy):
        for original in originals:
            storage.alias_with(original)
