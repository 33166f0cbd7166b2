"""The memory behind a staged array: a constant, an immutable value, or a buffer once it is written to."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradmend.compiler.errors import Site, Unsupported
from gradmend.compiler.frontend.tracing.facts import CHANGES_APPENDED, VIEWS, CannotRoll, Key
from gradmend.compiler.frontend.tracing.graph_writer import GraphWriter
from gradmend.compiler.frontend.tracing.regions import Construct, Region
from gradmend.compiler.ir.graph import Index, Value, whole
from gradmend.compiler.ir.ops.structural import numpy_index
from gradmend.compiler.ir.sizes import Dim, Shape
from gradmend.compiler.ir.types import DType

ALIASED = "an array is changed in place and then read under another name, through a reshape or a carried variable"


class Storage:
    """Capture sometimes copies what Python would share: a reshape, a variable that a loop rebinds, a list's item.

    Such copies are *aliases*. Writing to one makes the others stale, and reading a stale one gives up.
    """

    def __init__(self, builder: GraphWriter, shape: Shape, dtype: DType) -> None:
        self.builder = builder
        self.shape = shape
        self.dtype = dtype
        self.home = builder.region
        self.key = builder.key
        self.known: np.ndarray | None = None
        self.dim: Dim | None = None
        self.value: Value | None = None
        self.buffer: Value | None = None
        self.is_read_only = False
        # The tensor or NumPy array from outside whose contents it has.
        self.stands_for: Any = None
        self.has_detached_view = self.has_tracked_write = self.has_been_checked = False
        self.written_at: Site | None = None
        # It stands for a real array or has been copied into a list, which a write here would not reach.
        self.has_escaped = False
        # The list that gave out this copy of an item.
        self.source_list: Key = None
        # It goes stale when one of its dependencies is written. A copy of a list's item depends on the list's token.
        self.dependencies: set[Storage] = set()
        self.dependents: set[Storage] = set()
        # For a list's rows: the token that a write to them also writes.
        self.written_with: Storage | None = None
        # While this loop is open, it stands for part of a buffer that a write here would not reach.
        self.frozen_in: Region | None = None
        # For a list: two of its rows may be the same list.
        self.shares_rows = False
        self.has_changed_items = False
        self.was_written = False
        self.aliases: set[Storage] = set()
        # Whether NumPy is certain to have it in C order, so that a reshape of it is a view.
        self.is_in_order = False
        # The aliases that are certain to be the same memory, and which has the contents if this is stale.
        self.mirrors: set[Storage] = set()
        self._fresh_mirror: Storage | None = None
        self._writers: set[Construct] = set()
        self._owns_known = False
        self.is_stale = False
        self.read_at = -1
        self._folded_in: Region | None = None

    def visit(self) -> Region | None:
        """Note a read. Gives the outermost loop that may come back to it after a later write."""
        self._catch_up()
        if self.is_stale:
            raise CannotRoll(ALIASED)
        if not self.home.is_open and self.shape:
            raise CannotRoll("an array is used outside the loop or branch that made it")
        self.read_at = self.builder.tick()
        return self.builder.loop_inside(self.home) if self.shape and not self.is_read_only else None

    def _catch_up(self) -> None:
        """Copy what was written through a mirror, unless that was in a loop or branch which is still being traced."""
        b, mirror = self.builder, self._fresh_mirror
        if mirror is None or mirror._writers or not self.home.is_open:
            return
        with b.back_in(self.home):
            contents = b.emit("load", mirror.as_buffer(), index=whole(mirror.shape))
            b.emit_effect("store", self.as_buffer(), b.reshaped(contents, self.shape), index=whole(self.shape))
        self.known, self.is_stale, self._fresh_mirror = None, False, None

    def constant(self) -> np.ndarray | None:
        if self.known is None:
            return None
        loop = self.visit()
        if loop is not None:
            if self.builder.facts.get("changes", self.key):
                return None
            self._folded_in = loop
        return self.known

    def source(self) -> Value:
        """What to read from here: the buffer, if there is or may yet be a write."""
        if self.visit() is not None or self.buffer is not None:
            return self.as_buffer()
        return self._initial()

    def _initial(self) -> Value:
        if self.value is None and not self.shape:
            return self.builder.size(self.dim) if self.dim is not None else self.builder.constant(self.known)
        if self.value is None:
            with self.builder.back_in(self.home):
                self.value = self.builder.constant(self.known)
            self._owns_known = False
        if not self.builder.is_visible(self.value):
            raise CannotRoll("a value is used outside the loop or branch that made it")
        return self.value

    def as_buffer(self) -> Value:
        if self.buffer is None:
            with self.builder.back_in(self.home):
                self.buffer = self.builder.alloc(self._initial(), self.shape)
        return self.buffer

    def write_known(self, index: Index, values: np.ndarray) -> None:
        assert self.known is not None
        self.note_write()
        if not self._owns_known:
            self.known, self._owns_known = self.known.copy(), True
        self.known[numpy_index(index)] = values
        self.value = self.buffer = None

    def for_writing(self) -> Value:
        """The buffer, for a write by the user's code."""
        self.note_write()
        if self._folded_in is not None and self._folded_in.is_open:
            raise self.builder.facts.restart_with("changes", self.key)
        with self.builder.back_in(self.home):
            self.builder.before_write(self.value if not self.has_been_checked else None)
        buffer, self.has_been_checked = self.as_buffer(), True
        self.known = None
        return buffer

    def note_write(self) -> None:
        self.builder.note_effect()
        for each in (self, *self.aliases):
            if each.stands_for is not None:
                self.builder.ask_to_write(each.stands_for)
        if any(each.is_read_only for each in (self, *self.aliases)):
            raise Unsupported("an array that outlives the call is changed in place")
        if any(each.has_escaped for each in (self, *self.aliases)):
            facts = self.builder.facts
            if self.source_list is not None and facts.lets_lengths_vary() and not facts.get(VIEWS, self.source_list):
                raise facts.restart_with(VIEWS, self.source_list)
            raise CannotRoll("an array that is held in a list, or outside the function, is changed in place")
        if any(each.frozen_in is not None and each.frozen_in.is_open for each in (self, *self.aliases)):
            raise self.builder.facts.restart_with(CHANGES_APPENDED)
        if not self.shape:
            raise Unsupported("an array with no axes is changed in place")
        self._catch_up()
        if self.is_stale or not self.home.is_open:
            raise CannotRoll(ALIASED)
        self.was_written, self.written_at = True, self.builder.site
        self.has_tracked_write |= not self.builder.is_detaching
        if self.written_with is not None:
            self.written_with.note_write()
        for region in self.builder.regions_inside(self.home)[:1] if self.is_in_order else ():
            self._writers.add(region.construct)
            region.construct.afterwards.append(self._writers.clear)
        for region in self.builder.regions_inside(self.home):
            inner = self.builder.loop_inside(region)
            region.written.setdefault(self, self.builder.tick() if inner is None else inner.opened_at)
        for alias in (*self.aliases, *self.dependents):
            alias.go_stale(self.builder.loop_inside(alias.home), self)

    def go_stale(self, loop: Region | None, written: Storage | None = None) -> None:
        self._fresh_mirror = written if written in self.mirrors and not (written and written.is_stale) else None
        self.is_stale = True
        if loop is not None and self.home.is_open and self.read_at >= loop.opened_at:
            raise CannotRoll(ALIASED)

    def alias_with(self, other: Storage) -> None:
        if self.shape and other.shape:
            for alias in {other, *other.aliases} - {self}:
                self.aliases.add(alias)
                alias.aliases.add(self)
                self.depend_on(alias.dependencies)

    def depend_on(self, dependencies: set[Storage]) -> None:
        for dependency in list(dependencies):
            for each in (self, *self.aliases):
                each.dependencies.add(dependency)
                dependency.dependents.add(each)

    def describe(self, **fields: Any) -> Storage:
        self.__dict__.update(fields)
        return self


def invalidate_aliases_across_iterations(loop: Region) -> None:
    """An alias made late in the body still sees the next iteration's writes."""
    for storage in loop.written:
        for alias in (*storage.aliases, *storage.dependents):
            if alias.home.is_open and alias.home.depth < loop.depth:
                alias.go_stale(loop, storage)
