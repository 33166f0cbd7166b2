"""Objects and dicts that the function makes, where a loop or branch picks which one a name or a list holds.

They are first copied field by field, like tuples. If one is then changed or its identity matters, all that are copied
move into pools.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from gradmend.compiler.frontend.tracing.array_layouts import layout_of
from gradmend.compiler.frontend.tracing.arrays import StagedArray
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.facts import POOLED, VARYING, Restart
from gradmend.compiler.frontend.tracing.frames import Frame
from gradmend.compiler.frontend.tracing.layouts import Group, IsFixed, Layout, MapDim, Mismatch, Parts, Slot
from gradmend.compiler.frontend.tracing.values import NOTHING

_DEEPEST = 4


class Fields(Frame):
    """The attributes of an object, or the values of a dict by their places."""

    def __init__(self, label: str) -> None:
        super().__init__(label)
        self.is_copied = False
        self._changes_in_construct = False

    def assign(self, name: str, value: Any) -> None:
        self.before_change()
        super().assign(name, value)

    def before_change(self) -> None:
        if self.is_copied:
            raise turn_to_pools()
        self._changes_in_construct |= builder().region is not self.home

    def copied(self) -> tuple[Any, ...]:
        if self._changes_in_construct:
            raise turn_to_pools()
        self.is_copied = True
        return self.values()

    def values(self) -> tuple[Any, ...]:
        return tuple(map(self.read, sorted(self.entries)))

    def layout_of(self, record: Any) -> Layout:
        b = builder()
        if b.facts.get(POOLED):
            pool_for(kind_of_record(record), tuple(self.entries))
            raise Mismatch("an object is stored before it is complete")
        b.facts.has_copied_records = True
        if b.record_depth >= _DEEPEST:
            raise turn_to_pools()
        b.record_depth += 1
        try:
            items = tuple(map(layout_of, self.values()))
        finally:
            b.record_depth -= 1
        return Record(kind_of_record(record), tuple(sorted(self.entries)), Group(tuple, items))


def pool_for(kind: Hashable, names: tuple[str, ...]) -> Any:
    """Starts again if there is none yet, since pools are opened before the function runs."""
    b = builder()
    if kind not in b.pools:
        raise b.facts.restart_with("pools", value={**(b.facts.get("pools") or {}), kind: names})
    return b.pools[kind]


def turn_to_pools() -> Restart:
    builder().facts.start_afresh(VARYING, POOLED)
    return Restart()


def kind_of_record(record: Any) -> Any:
    """The class, or a dict's keys."""
    return tuple(record) if type(record) is dict else type(record)


def blank_record(kind: Any, fields: Any) -> Any:
    """An object whose attributes are read from `fields`. Its real ones only show which there are."""
    b = builder()
    record: Any = dict.fromkeys(kind) if isinstance(kind, tuple) else kind.__new__(kind)
    for name in () if isinstance(kind, tuple) else fields.entries:
        object.__setattr__(record, name, NOTHING)
    b.attributes[id(record)], b.allocated[id(record)] = fields, (record, b.region)
    return record


@dataclass(frozen=True)
class Record(Layout):
    kind: Hashable
    names: tuple[str, ...]
    fields: Any
    is_last_resort = True

    def slots(self) -> list[Slot]:
        return list(self.fields.slots())

    def _spread(self, value: Any) -> Parts:
        return list(self.fields.spread(builder().attributes[id(value)].copied()))

    def gather(self, parts: Iterator[StagedArray]) -> Any:
        fields = Fields("copy")
        fields.entries, fields.is_copied = dict(zip(self.names, self.fields.gather(parts), strict=True)), True
        return blank_record(self.kind, fields)

    def with_dims(self, change: MapDim) -> Layout:
        return replace(self, fields=self.fields.with_dims(change))

    def bounded(self, is_fixed: IsFixed) -> Layout:
        return replace(self, fields=self.fields.bounded(is_fixed))

    def joined(self, other: Record) -> Layout:
        if (self.kind, self.names) != (other.kind, other.names):
            raise Mismatch
        return replace(self, fields=self.fields.joined(other.fields))
