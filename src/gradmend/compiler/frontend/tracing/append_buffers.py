"""An array that a loop appends to unevenly, as under an `if`. It stays in one buffer, which takes each piece."""

from __future__ import annotations

from typing import Any

from gradmend.compiler.frontend.library import asarray
from gradmend.compiler.frontend.library.axes import replaced
from gradmend.compiler.frontend.tracing import appending
from gradmend.compiler.frontend.tracing.array_layouts import Number, Ragged, layout_of
from gradmend.compiler.frontend.tracing.arrays import StagedArray
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.cells import Cell, note_aliases, storages_in
from gradmend.compiler.frontend.tracing.facts import CHANGES_APPENDED, Restart
from gradmend.compiler.frontend.tracing.layouts import Layout
from gradmend.compiler.frontend.tracing.open_loop import LoopVariable
from gradmend.compiler.frontend.tracing.room import Capacity, static_bound
from gradmend.compiler.frontend.tracing.storage import Storage
from gradmend.compiler.ir import sizes
from gradmend.compiler.ir.graph import Span, Value, whole


def suspect(variable: LoopVariable, wider: Layout) -> None:
    """A variable that outgrows its cell is first taken to be appended to."""
    facts, key = builder().facts, variable.key("appended")
    if isinstance(wider, Ragged) and wider.longest.dtype.kind != "c" and facts.get(*key) is None:
        raise facts.restart_with(*key, value=(wider.axis,))


def begun(variable: LoopVariable, first: Any) -> AppendBuffer | None:
    b = builder()
    noted = b.facts.get(*variable.key("appended"))
    if not noted or b.facts.get(CHANGES_APPENDED):
        return None
    with b.back_in(variable.loop.outer):
        head = asarray(()) if isinstance(first, list) and getattr(first, "length", None) == 0 else first
        layout = layout_of(head)
        if not isinstance(layout, Number) or noted[0] >= len(layout.shape) or layout.dtype.kind == "c":
            return None
        if any(each in variable.loop.region.written for start in storages_in(head) for each in (start, *start.aliases)):
            return None
        if head is not first:
            b.widened_types.add(list)
        return AppendBuffer(variable, Ragged(layout, noted[0]), asarray(head))


class AppendBuffer(Cell):
    def __init__(self, variable: LoopVariable, layout: Ragged, head: StagedArray) -> None:
        self.loop, self.key, self.axis = variable.loop, variable.key("appended"), layout.axis
        width, bound = sizes.product(layout.shape_at(1)), static_bound(layout.room)
        self.capacity = Capacity(layout.room if bound is None else bound, self.loop.construct, width)
        super().__init__(layout.with_room(self.capacity.size, False))
        super().store(head)
        self.like = layout.with_room(0, False).longest
        # The arrays that Python would have the variable share its memory with.
        self.originals: list[Storage] = []
        self._freeze(head)
        self._since_store: set[Value] = set()

    def _freeze(self, array: StagedArray) -> None:
        if 0 not in array.shape:
            array.storage.frozen_in = self.loop.region
            self.originals.append(array.storage)

    def load(self) -> Any:
        array = super().load()
        self._freeze(array)
        self._since_store.add(appending.origin(array.read()))
        return array

    def _piece(self, value: Any) -> Value | None:
        """What `value` adds to the present contents. A load from another region may be of an earlier iteration's."""
        b, layout = builder(), layout_of(value)
        if not (isinstance(value, StagedArray) and isinstance(layout, Number)) or self.axis >= len(layout.shape):
            return None
        found = appending.appended_to({each for each in self._since_store if b.homes[each] is b.region}, value)
        is_like = Ragged(layout, self.axis).with_room(0, False).longest == self.like
        return found[1] if found is not None and found[0] == self.axis and is_like else None

    def accepts(self, value: Any) -> bool:
        if self._piece(value) is None:
            raise self._refuted()
        return True

    def _refuted(self) -> Restart:
        return builder().facts.restart_with(*self.key, value=())

    def store(self, value: Any) -> None:
        b, piece = builder(), self._piece(value)
        assert piece is not None
        more = piece.shape[self.axis]
        length = value.shape[self.axis] - more
        self.capacity.reserve(length, more)
        index = replaced(whole(piece.shape), self.axis, Span(length, 1, more))  # type: ignore[arg-type]
        b.emit_effect("store", self.buffers[1], piece, index=index)
        b.emit_effect("store", self.buffers[0], b.size(length + more), index=())
        self._freeze(value)
        self._since_store.clear()

    def result(self) -> Any:
        array = super().load()
        note_aliases(array, self.originals)
        return array
