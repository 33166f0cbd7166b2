"""Objects that loops make and change. A pool has a row for each object of one class, and a reference is a row's number.

The arrays in their attributes have pools too, one for each shape, so two attributes share an array just as in Python.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradmend.compiler.frontend.library import asarray
from gradmend.compiler.frontend.tracing.array_layouts import Number, layout_of
from gradmend.compiler.frontend.tracing.arrays import StagedArray
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.facts import CannotRoll, Restart
from gradmend.compiler.frontend.tracing.frames import Frame
from gradmend.compiler.frontend.tracing.layouts import (
    ANYTHING,
    Layout,
    Mismatch,
    Parts,
    Slot,
    blank,
    fits,
    join,
    recalled,
    remember,
)
from gradmend.compiler.frontend.tracing.lists import Listed
from gradmend.compiler.frontend.tracing.records import blank_record, kind_of_record, pool_for
from gradmend.compiler.frontend.tracing.room import Capacity
from gradmend.compiler.frontend.tracing.rows import holds_arrays, width_of
from gradmend.compiler.frontend.tracing.values import NOTHING, Maybe, settled
from gradmend.compiler.ir import sizes
from gradmend.compiler.ir.graph import whole
from gradmend.compiler.ir.sizes import Dim
from gradmend.compiler.ir.types import INT

_COUNT = "count"


@dataclass(frozen=True)
class Reference(Layout):
    kind: Hashable
    is_last_resort = True

    def slots(self) -> list[Slot]:
        return [((), INT)]

    def _spread(self, value: Any) -> Parts:
        b = builder()
        return [b.lift((value if isinstance(value, Row) else b.attributes[id(value)]).place)]

    def gather(self, parts: Iterator[StagedArray]) -> Any:
        b = builder()
        row = Row(b.pools[self.kind], b.size_of(next(parts)))
        return row if isinstance(self.kind, Number) else blank_record(self.kind, row)

    def joined(self, other: Reference) -> Layout:
        raise Mismatch


class Pool:
    """`kind` is a class, a dict's keys, or for arrays their layout."""

    def __init__(self, kind: Hashable, fields: dict[str, Layout]) -> None:
        b = builder()
        self.kind, self.fields = kind, fields
        self.state = Frame("pool")
        self.state.entries[_COUNT] = 0
        self.capacity = Capacity(0, b.region.construct, sum(map(width_of, fields.values())))
        self.columns = {
            name: [blank((self.capacity.size, *shape), each) for shape, each in layout.slots()]
            for name, layout in fields.items()
        }

    def new_row(self) -> Row:
        count = self.state.read(_COUNT)
        self.capacity.reserve(count, 1)
        self.state.assign(_COUNT, count + 1)
        return Row(self, count)


class Row:
    """Stands where an ordinary object has the frame of its attributes."""

    is_copied = False

    def __init__(self, pool: Pool, place: Dim) -> None:
        self.pool, self.place, self.entries, self.home = pool, place, pool.fields, None

    def layout(self) -> Layout:
        return Reference(self.pool.kind)

    def layout_of(self, record: Any) -> Layout:
        return self.layout()

    def read(self, name: str) -> Any:
        parts = (column.leading(self.place) for column in self.pool.columns[name])
        return _with_arrays(self.pool.fields[name].gather(parts))

    def assign(self, name: str, value: Any) -> None:
        if name not in self.entries:
            raise CannotRoll("an object that a loop makes gains an attribute later")
        value = _with_rows(settled(value))
        layout, wanted = self.pool.fields[name], layout_of(value)
        if isinstance(value, Listed):
            builder().facts.ask_for_chains([value.key])
        if holds_arrays(wanted) or isinstance(value, list):
            raise CannotRoll("an object that a loop makes, and that is changed, holds a list or a tuple of arrays")
        if not fits(wanted, layout):
            remember(join(layout, wanted), "field", self.pool.kind, name)
            raise Restart
        for column, part in zip(self.pool.columns[name], layout.spread(value), strict=True):
            if part is not None:
                column.leading(self.place)._assign(part)

    def before_change(self) -> None:
        raise CannotRoll("a dict that a loop makes gains or loses a key")

    def array(self) -> StagedArray:
        (column,), (layout,) = self.pool.columns[""], self.pool.fields.values()
        assert isinstance(layout, Number)
        view = column.leading(self.place)
        view.dtype = layout.dtype
        view.dialect = layout.dialect
        return view


def _with_arrays(value: Any) -> Any:
    if isinstance(value, Maybe):
        return Maybe(value.tag, _with_arrays(value.value), value.absent)
    return value.array() if isinstance(value, Row) else value


def _with_rows(value: Any) -> Any:
    """An array as its row in a pool, which is a new one unless it came from there."""
    if not (isinstance(value, (StagedArray, np.ndarray)) and value.shape) or value.dtype.kind == "c":
        return value
    b, array, layout = builder(), asarray(value), layout_of(value)
    if any(b.inputs.portable(size) is None for size in array.shape):
        raise CannotRoll("the size of an attribute depends on the data or the iteration")
    pool: Pool = pool_for(layout.with_dims(b.inputs.portable), ("",))
    (column,) = pool.columns[""]
    source, rows = array.storage, column.storage
    if source is rows and sizes.is_dim(place := array.index[0]) and array.is_same_view(column.leading(place)):
        return Row(pool, place)
    row = pool.new_row()
    # Nothing else can see a new row, so filling it spoils no copy.
    b.emit_effect("store", rows.as_buffer(), array.read(), index=(row.place, *whole(array.shape)))
    loop = b.loop_inside(source.home)
    if loop is not None and any(each in loop.written for each in (source, *source.aliases)):
        raise CannotRoll("an array that an attribute holds is changed in place under another name")
    if source is rows or source.aliases or loop is not None:
        # Two rows may be one array in Python.
        rows.has_escaped = True
        if rows.was_written:
            raise CannotRoll("attributes that may share an array are changed in place")
    for alias in {source, *source.aliases} - {rows}:
        alias.aliases.add(rows)
        rows.aliases.add(alias)
    return row


def open_pools() -> None:
    """Before the function runs, for every kind that earlier passes met."""
    b = builder()
    for kind, names in (b.facts.get("pools") or {}).items():
        with b.within(("pool", kind)):
            if not isinstance(kind, Number):
                b.pools[kind] = Pool(kind, {name: recalled(ANYTHING, "field", kind, name) for name in names})
            elif None not in map(b.inputs.restored, kind.shape):
                b.pools[kind] = Pool(kind, {"": kind.with_dims(b.inputs.restored)})


def admit(record: Any) -> Any:
    """Moves an object that has just been made into the pool of its kind, if there is one."""
    b = builder()
    if b.pools and (pool := b.pools.get(kind_of_record(record))) is not None:
        fields, row = b.attributes[id(record)], pool.new_row()
        if fields.entries.keys() != pool.fields.keys():
            raise CannotRoll("objects of one class differ in their attributes")
        values = {name: fields.read(name) for name in pool.fields}
        b.attributes[id(record)] = row
        for name, value in values.items():
            row.assign(name, value)
            if type(record) is not dict:
                object.__setattr__(record, name, NOTHING)
    return record
