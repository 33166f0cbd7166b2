"""A variable that a loop assigns. How it goes round is decided when it is first read."""

from __future__ import annotations

from typing import Any

from gradmend.compiler.frontend.tracing import append_buffers, growth, peeling
from gradmend.compiler.frontend.tracing.aliasing import Copy
from gradmend.compiler.frontend.tracing.array_layouts import Number, Ragged, ScalarOrArray, layout_of
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.cells import Cell, storages_in
from gradmend.compiler.frontend.tracing.facts import CannotRoll
from gradmend.compiler.frontend.tracing.frames import Frame, value_of
from gradmend.compiler.frontend.tracing.layouts import Layout, Mismatch, Optional, is_absent, join, recalled, remember
from gradmend.compiler.frontend.tracing.open_loop import LoopVariable, OpenLoop
from gradmend.compiler.frontend.tracing.room import guessed_rows, static_bound
from gradmend.compiler.frontend.tracing.rows import Rows
from gradmend.compiler.frontend.tracing.storage import ALIASED
from gradmend.compiler.frontend.tracing.values import NOTHING, Deferred, Expired, peeked, resolved
from gradmend.compiler.ir.sizes import Dim, Sym, at_most, maximum

_UNEVEN = "uneven"


def _is_counter(value: Any) -> bool:
    return type(value) in (int, Sym)


class Way:
    """`entry` is the variable at the top of the body."""

    entry: Any

    def close(self, end: Any) -> None:
        """Given the entry at the bottom of the body."""

    def after(self) -> Any:
        raise NotImplementedError


class Carried(LoopVariable, Deferred):
    def __init__(self, loop: OpenLoop, frame: Frame, name: str) -> None:
        super().__init__(loop, frame, name)
        self.initial = frame.entry(name)
        self.way: Way | None = None
        self.first: Any = 0.0
        self.is_assigned = True

    def peek(self) -> Any:
        return self if self.way is None else self.way.entry

    def resolve(self) -> Any:
        if self.way is None:
            b = builder()
            if isinstance(self.initial, list) and b.loop_inside(self.loop.region) is not None:
                # The inner loop has to know the list beforehand, in order to carry its length.
                raise b.facts.restart_with(*self.key("read early"))
            with b.back_in(self.loop.region):
                self.way = self._choose(resolved(self.initial))
        return self.way.entry

    def _choose(self, initial: Any) -> Way:
        b = builder()
        if isinstance(initial, Cell) and recalled(initial.layout, *self.key("layout")) == initial.layout:
            return InCell(self, initial)
        with b.back_in(self.loop.outer):
            first = value_of(initial)
        self.first = first
        if is_absent(first) and not self.loop.peeled:
            raise peeling.asked_for(self.loop.construct.key, self.frame, self.name, first)
        step = b.facts.get(*self.key("step"))
        if _is_counter(first) and step not in (None, _UNEVEN) and (step := b.inputs.restored(step)) is not None:
            return InductionVariable(self, first, step)
        if buffer := append_buffers.begun(self, first):
            return InAppendBuffer(self, buffer)
        if grown := growth.begun(self, first):
            return grown
        with b.back_in(self.loop.outer), self.loop.not_a_read(first):
            cell = Cell(recalled(layout_of(first), *self.key("layout")), first)
        layout = cell.layout
        may_count = _is_counter(first) and step is None and isinstance(layout, Number) and layout.dtype.kind == "i"
        if isinstance(layout, Number) and layout.is_real_scalar and not may_count:
            return InCell(self, cell)
        return Copied(self, cell, first, may_count)

    def close(self) -> None:
        end = self.frame.entry(self.name)
        self.is_assigned = end is not self
        if self.way is None and self.is_assigned and builder().facts.get(*self.key("read after")):
            end = resolved(end)
            self.way = self.way or Kept(self)
        if self.way is not None:
            self.way.close(resolved(end))

    def after(self) -> Any:
        if not self.is_assigned:
            return self.initial
        if self.way is None:
            b = builder()
            return Expired(lambda: b.facts.restart_with(*self.key("read after")))
        return self.way.after()

    def misfit(self, cell: Cell, end: Any) -> None:
        """The value at the bottom does not fit the cell. Note what would do better, and let the pass go on."""
        try:
            remember(self._wider(cell.layout, layout_of(end)), *self.key("layout"))
        except Mismatch as mismatch:
            if self.loop.peeled >= peeling.MOST or self.loop.is_short:
                raise CannotRoll(f"`{self.name}`: {mismatch.reason}", self.loop.construct.site) from None
            raise peeling.asked_for(self.loop.construct.key, self.frame, self.name, self.first) from None

    def _wider(self, narrow: Layout, end: Layout) -> Layout:
        b, wider = builder(), join(narrow, end)
        if isinstance(narrow, Optional) and isinstance(wider, Optional) and isinstance(narrow.inner, Ragged):
            return Optional(self._with_room_to_grow(narrow.inner, wider.inner), wider.absent)
        surely_widens = isinstance(end, Number) and self.loop.surely_runs and not self.loop.peeled
        if isinstance(wider, ScalarOrArray) and surely_widens:
            raise Mismatch
        if not isinstance(wider, (Ragged, Rows)):
            return wider
        if isinstance(narrow, Number) and isinstance(end, Number) and isinstance(wider, Ragged):
            is_broadcast = narrow.shape[wider.axis] == 1 and b.inputs.portable(wider.room) is not None
            if is_broadcast and not self.loop.peeled:
                raise Mismatch
        if not isinstance(narrow, (Ragged, Rows)) or wider.room != narrow.room:
            append_buffers.suspect(self, wider)
        return self._with_room_to_grow(narrow, wider)

    def _with_room_to_grow(self, narrow: Layout, wider: Any) -> Any:
        b = builder()
        if not isinstance(narrow, (Ragged, Rows)) or not b.facts.get(*self.key("layout")):
            return wider
        room, needed = static_bound(narrow.room), static_bound(wider.room)
        if room is None or needed is None or at_most(needed, room) or not b.facts.lets_lengths_vary():
            return wider
        # It has been given more room once already, so it goes on growing.
        rounds = static_bound(self.loop.count)
        spare = guessed_rows(self.loop.region, 1) if rounds is None else rounds * maximum(needed - room, 1)
        return wider.with_room(needed + spare, is_guess=True)


class InductionVariable(Way):
    """An integer that goes up in even steps needs no memory, and indices made from it stay affine."""

    def __init__(self, variable: Carried, first: Dim, step: Dim) -> None:
        self.variable, self.first, self.step = variable, first, step
        self.entry = first + step * variable.loop.index

    def close(self, end: Any) -> None:
        if not (_is_counter(end := value_of(end)) and end == self.entry + self.step):
            facts, key = builder().facts, self.variable.key("step")
            if not facts.has_changed:
                raise facts.restart_with(*key, value=_UNEVEN)

    def after(self) -> Any:
        return self.first + self.step * self.variable.loop.trips()


class InCell(Way):
    def __init__(self, variable: Carried, cell: Cell) -> None:
        self.variable = variable
        self.entry = self.cell = cell
        self.widened: Any = NOTHING

    def close(self, end: Any) -> None:
        if end is self.cell:
            return
        if self.cell.accepts(value := value_of(end)):
            self.cell.store(value)
        else:
            self.variable.misfit(self.cell, value)
            self.widened = join(self.cell.layout, layout_of(value))

    def after(self) -> Any:
        # After a misfit the pass is lost, but the loops around can learn of the wider type in it too.
        return self.cell if self.widened is NOTHING else Cell(self.widened).load()


class InAppendBuffer(InCell):
    cell: append_buffers.AppendBuffer

    def after(self) -> Any:
        return self.cell.result()


class Copied(Way, Copy):
    """Loaded at the top of the body and stored at the bottom."""

    def __init__(self, variable: Carried, cell: Cell, first: Any, may_count: bool) -> None:
        self.variable, self.cell, self.first, self.may_count = variable, cell, first, may_count
        self.starts = list(storages_in(first))
        if any(each in variable.loop.region.written for start in self.starts for each in (start, *start.aliases)):
            raise CannotRoll(ALIASED)
        self.entry = cell.load()
        self.loaded = list(storages_in(self.entry))
        for copy in self.loaded:
            for start in self.starts:
                copy.alias_with(start)
        self.ends = []
        self.is_misfit = False
        variable.loop.copies.append(self)

    def close(self, end: Any) -> None:
        end = value_of(end)
        if self.cell.accepts(end):
            self._look_for_step(end)
            self.cell.store(end)
            self.ends = list(storages_in(end))
        elif not growth.noticed(self.variable, self.entry, end):
            self.variable.misfit(self.cell, end)
            self.cell.layout, self.is_misfit = join(self.cell.layout, layout_of(end)), True

    def _look_for_step(self, end: Any) -> None:
        if self.may_count:
            b = builder()
            step = b.inputs.portable(end - self.entry) if _is_counter(end) else None
            # An inner loop's counter may yet turn out to be even.
            if step is not None or not b.facts.has_changed:
                b.facts.learn(*self.variable.key("step"), value=_UNEVEN if step is None else step)

    def after(self) -> Any:
        value = (Cell(self.cell.layout) if self.is_misfit else self.cell).load()
        self.variable.loop.results[self] = list(storages_in(value))
        return value


class Kept(Way):
    """Never read in the body before it is assigned, but read after the loop."""

    def __init__(self, variable: Carried) -> None:
        self.variable = variable
        self.entry = NOTHING

    def close(self, end: Any) -> None:
        b, loop = builder(), self.variable.loop
        end = value_of(end)
        layout = layout_of(end)
        with b.back_in(loop.outer):
            first = NOTHING if loop.surely_runs else value_of(peeked(self.variable.initial))
            self.originals = list(storages_in(first))
            if any(each in loop.region.written for each in self.originals):
                raise CannotRoll(ALIASED)
            with loop.not_a_read(first):
                self.cell = Cell(join(layout, layout_of(first)), first)
        self.cell.store(end)
        self.originals += storages_in(end)

    def after(self) -> Any:
        value = self.cell.load()
        for copy in storages_in(value):
            for original in self.originals:
                copy.alias_with(original)
        return value
