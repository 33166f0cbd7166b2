"""Lists made by the user's code. One that a loop or branch changes moves into buffers, one row for each item."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from typing import Any

from gradmend.compiler.frontend.library.values import cast
from gradmend.compiler.frontend.tracing.array_layouts import Number, layout_of
from gradmend.compiler.frontend.tracing.arrays import StagedArray
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.cells import note_aliases, storages_in
from gradmend.compiler.frontend.tracing.facts import CannotRoll, Restart
from gradmend.compiler.frontend.tracing.frames import Frame, value_of
from gradmend.compiler.frontend.tracing.item_aliases import ItemAliases
from gradmend.compiler.frontend.tracing.layouts import (
    ANYTHING,
    Layout,
    blank,
    fits,
    join,
    join_all,
    length_in,
    recalled,
    remember,
)
from gradmend.compiler.frontend.tracing.mixed import Places, narrowed, places_of
from gradmend.compiler.frontend.tracing.regions import Construct
from gradmend.compiler.frontend.tracing.room import Capacity
from gradmend.compiler.frontend.tracing.rows import Rows, columns_of, holds_arrays, is_numeric, stacked, width_of
from gradmend.compiler.frontend.tracing.storage import Storage
from gradmend.compiler.frontend.tracing.values import is_same
from gradmend.compiler.ir import sizes
from gradmend.compiler.ir.bounds import upper_bound
from gradmend.compiler.ir.graph import Span, Value
from gradmend.compiler.ir.sizes import Dim, Sym
from gradmend.compiler.ir.types import BOOL

_LENGTH, _ROWS_COMPLETE = "length", "rows are complete"


class ListLayout(Rows):
    def gather(self, parts: Iterator[StagedArray]) -> Listed:
        count = length_in(next(parts), self.length) if self.ragged else self.length
        return Listed.of_columns(self.item, [next(parts) for _ in self.item.slots()], count, self.places)


class Listed(list[Any]):
    """While `columns` is None the items are the list's own. Afterwards it holds one that nothing can use."""

    def __init__(self, items: Iterable[Any] = ()) -> None:
        super().__init__(items)
        b = builder()
        self.home, self.key = b.region, b.key
        # Stands for the list when its aliases are tracked.
        self.token = Storage(b, (1,), BOOL)
        # The length is a variable, so that loops and branches carry it and find its step as they do any other's.
        self.state = Frame("list")
        self.state.entries[_LENGTH] = super().__len__()
        self.item: Layout = ANYTHING
        self.columns: list[StagedArray] | None = None
        self.places: Places = ()
        self.parent: Listed | None = None
        self.item_aliases = ItemAliases(self)
        self.resizes = 0
        self._prepared_for: Construct | None = None
        self._capacity: Capacity | None = None
        # A row that was appended while it may still be filled, and its position. It is copied in when its region ends.
        self._open_row: tuple[Listed, Dim] | None = None

    @classmethod
    def of_columns(cls, item: Layout, columns: list[StagedArray], length: Dim, places: Places = ()) -> Listed:
        listed = cls([object()])
        listed.item_aliases.is_original, listed.places = False, places
        listed.item, listed.columns, listed.state.entries[_LENGTH] = item, columns, length
        return listed

    @property
    def is_staged(self) -> bool:
        self._visit()
        return self.columns is not None

    @property
    def length(self) -> Dim:
        if not self.is_staged and self._open_row is None:
            return super().__len__()
        count: Dim = self.state.read(_LENGTH)
        for atom in sizes.atoms(count):
            if isinstance(atom, Value) and atom.low is None and sizes.symbol(atom) == count:
                room = self.columns[0].shape[0] if self.columns else None
                is_older = room is not None and all(each.order < atom.order for each in sizes.values_in(room))
                atom.low, atom.high = 0, room if is_older else None
        return count

    def __len__(self) -> int:
        return operator.index(self.length)

    def __iter__(self) -> Iterator[Any]:
        return map(self.item_at, range(len(self))) if self.is_staged else super().__iter__()

    def __reversed__(self) -> Iterator[Any]:
        return reversed(tuple(self))

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return self._part(key)
        at = builder().as_dim(key)
        if isinstance(at, int) and not self.is_staged and self._open_row is None:
            return super().__getitem__(at)
        return self.item_at(builder().position(at, self.length))

    def item_at(self, at: Dim) -> Any:
        """The item at a position that is known to be in range."""
        b = builder()
        if self._open_row is not None and not b.proves(at + 1, self._open_row[1]):
            row, place = self._open_row
            b.require_at_most(place, at, IndexError, "a list of lists is not read as was expected", assumed=True)
            return row
        if not self.is_staged:
            if isinstance(at, int):
                return super().__getitem__(at)
            if not self.item_aliases.gives_views:
                return self.item_aliases.give_out_from_copy(self.staged_copy().item_at(at))
            self.ready_to_shift()
        found = self.item_aliases.give_out(at)
        return narrowed(found, self.places[at]) if self.places and isinstance(at, int) else found

    def staged_copy(self) -> Listed:
        layout = self.layout()
        if not is_numeric(layout.item):
            raise CannotRoll("a list of Python objects is indexed by something known only at run time")
        return Listed.of_columns(layout.item, self.columns_as(layout.item, self.length), self.length)

    def _part(self, key: slice) -> Listed:
        if not any(isinstance(each, (Sym, StagedArray)) for each in (key.start, key.stop)):
            if not self.is_staged:
                return Listed(super().__getitem__(key))
            if self.places:
                return Listed(map(self.item_at, range(len(self.places))[key]))
        self.item_aliases.before_copying()
        item = self.layout().item
        columns = [column[key]._copied() for column in self.columns_as(item, self.length)]
        part = Listed.of_columns(item, columns, blank((self.length,), BOOL)[key].shape[0])
        note_aliases(part, list(self.storages()) if holds_arrays(item) else [])
        return part

    def storages(self) -> Iterator[Storage]:
        yield self.token
        if self.columns is None:
            for item in super().__iter__():
                yield from storages_in(item)

    def layout(self) -> Rows:
        self._close_row()
        count = self.length
        item = self.item if self.is_staged else join_all(map(layout_of, super().__iter__()))
        bound = upper_bound(count, builder().inputs.sizes.__contains__)
        if bound is not None and bound != count:
            return ListLayout(item, bound, ragged=True)
        is_plain = not self.is_staged and isinstance(item, Number)
        return ListLayout(
            item, count, places=places_of([*map(layout_of, super().__iter__())]) if is_plain else self.places
        )

    def columns_as(self, item: Layout, count: Dim) -> list[StagedArray]:
        """The first `count` items, which fit `item`: one array for each of its slots."""
        self._close_row()
        slots = item.slots()
        if count == 0:
            return [blank((0, *shape), dtype) for shape, dtype in slots]
        if self.columns is not None:
            if [shape for shape, _ in self.item.slots()] != [shape for shape, _ in slots]:
                return Listed(map(self.item_at, range(operator.index(count)))).columns_as(item, count)
            used = [column.leading(Span(0, 1, count)) for column in self.columns]
            return [cast(column, dtype) for column, (_, dtype) in zip(used, slots, strict=True)]
        return columns_of(list(super().__iter__()), item)

    @property
    def _as_array(self) -> Any:
        """The library's way to read a list whose items are in buffers. Others lack the attribute."""
        if not self.is_staged:
            raise AttributeError("_as_array")
        return lambda: stacked(self.item, iter(self.columns_as(self.item, self.length)), 1)

    def __setitem__(self, key: Any, value: Any) -> None:
        b = builder()
        self._close_row()
        if not self.is_staged and isinstance(b.as_dim(key), int) and b.region is self.home:
            self.change(list.__setitem__, key, value)
            return
        if isinstance(value, list):
            b.facts.ask_for_chains([*self.item_aliases.row_allocation_sites, getattr(value, "key", None)])
            raise CannotRoll("a row of a list of lists is replaced")
        self.item_aliases.before_copying()
        self._ready_for(value, grows=False, at=b.as_dim(key))
        self._put(b.position(key, self.length), value)

    def append(self, value: Any) -> None:
        b = builder()
        if not self.is_staged and b.region is self.home:
            self.change(list.append, value)
            return
        if self.parent is not None:
            b.facts.ask_for_chains(self.parent.item_aliases.row_allocation_sites)
            raise CannotRoll("a row of a list of lists is appended to")
        self._close_row()
        count = self.state.read(_LENGTH)
        self.item_aliases.note_allocation(value)
        is_open = isinstance(value, Listed) and value.home is b.region and b.region is not self.home
        if is_open and not b.facts.get(_ROWS_COMPLETE, self.key):
            self._open_row = (value, count)
            b.region.at_end.append(self._close_row)
        else:
            self._make_room(count, value)
            self._put(count, value)
        self._resize(count + 1)

    def put_before(self, at: Dim, value: Any) -> None:
        if self.parent is not None or isinstance(value, list):
            raise CannotRoll("a list of lists is spliced inside a loop or branch")
        self._close_row()
        count = self.length
        self._make_room(count, value)
        self._shift(at, at + 1, count - at)
        self._put(at, value)
        self._resize(count + 1)

    def cut(self, at: Dim, count: Dim) -> None:
        """Remove items that are known to be there."""
        self.ready_to_shift()
        length = self.length
        self.token.note_write()
        self._shift(at + count, at, length - at - count)
        self._resize(length - count)

    def ready_to_shift(self) -> None:
        self._forget_places()
        if self.parent is not None or (isinstance(self.layout().item, Rows) and self.token.shares_rows):
            raise CannotRoll("a list of lists is shortened or spliced inside a loop or branch")
        if not self.is_staged and builder().region is self.home:
            self._stage(self.layout().item, self.length, None)
        elif not self.is_staged:
            self._widen(ANYTHING)

    def _shift(self, source: Dim, target: Dim, count: Dim) -> None:
        self.item_aliases.before_copying()
        self.item_aliases.recall_rows()
        for column in (self.columns or ()) if count != 0 else ():
            column.leading(Span(target, 1, count))._assign(column.leading(Span(source, 1, count)))

    def _resize(self, count: Dim) -> None:
        self.state.assign(_LENGTH, count)
        self.resizes += 1

    def _close_row(self) -> None:
        if self._open_row is not None:
            (row, place), self._open_row = self._open_row, None
            if builder().region is not row.home:
                if builder().facts.lets_lengths_vary():
                    raise builder().facts.restart_with(_ROWS_COMPLETE, self.key)
                raise CannotRoll("a list of lists is read while its last row is being filled")
            self._make_room(place, row)
            self._put(place, row)

    def _make_room(self, count: Dim, value: Any) -> None:
        b = builder()
        self._ready_for(value, grows=True)
        if b.region is self.home:
            self._move(count, self._at_most(count) + 1)
        else:
            assert self._capacity is not None
            self._capacity.reserve(count, 1)

    def change(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        """Any other change, which only a list of Python's own can take."""
        if builder().region is not self.home:
            raise CannotRoll("a list is reordered, shortened or spliced inside a loop or branch")
        if self.is_staged:
            self.item_aliases.before_copying()
            if self.parent is not None:
                raise CannotRoll("a row of a list of lists is reordered, shortened or spliced")
            list.__setitem__(self, slice(None), tuple(self))
            self.columns, self.places = None, ()
        self.token.note_write()
        result = method(self, *args, **kwargs)
        self.resizes += not is_same(self.state.entry(_LENGTH), super().__len__())
        self.state.assign(_LENGTH, super().__len__())
        return result

    def _put(self, at: Dim, value: Any) -> None:
        assert self.columns is not None
        self.token.note_write()
        for column, part in zip(self.columns, self.item.spread(value), strict=True):
            if part is not None:
                column.leading(at)._assign(part)
        self.item_aliases.hold(value)

    def _forget_places(self, wanted: Layout = ANYTHING) -> None:
        """Reads that were traced earlier in a loop, or through the parent, have relied on them."""
        if self.is_staged and self.places and (self.parent is not None or builder().regions_inside(self.home)):
            self._widen(wanted)
        self.places = ()

    def _ready_for(self, value: Any, grows: bool, at: Dim | None = None) -> None:
        b = builder()
        self._visit()
        wanted = layout_of(value)
        if not (isinstance(at, int) and -len(self.places) <= at < len(self.places) and fits(wanted, self.places[at])):
            self._forget_places(wanted)
        if self.parent is not None:
            self.parent.item_aliases.before_row_changes()
            if not fits(wanted, self.item):
                self._widen(wanted)
            return
        inner = b.regions_inside(self.home)
        if not inner:
            if not self.is_staged or not fits(wanted, self.item):
                self._stage(join(self.layout().item, wanted), self.length, None)
        elif not self.is_staged or not fits(wanted, self.item):
            self._widen(wanted, grows)
        elif grows and (self._capacity is None or self._prepared_for is not inner[0].construct):
            raise b.facts.restart_with("list", self.key, inner[0].construct.key, value="grows")

    def _widen(self, wanted: Layout, grows: bool = False) -> None:
        b = builder()
        item = join(self.item if self.columns is not None else join_all(map(layout_of, super().__iter__())), wanted)
        if self.parent is not None:
            self.parent._widen(ListLayout(item, self.length))
        inner = b.regions_inside(self.home)
        if not inner and (item == self.item or item == recalled(self.item, "items", self.key) or self.columns is None):
            raise CannotRoll("the items of a list of lists change their type")
        remember(item, "items", self.key)
        if not inner:
            # The loop that fills the list will make room for them.
            raise Restart
        key = ("list", self.key, inner[0].construct.key)
        raise b.facts.restart_with(*key, value="grows" if grows else b.facts.get(*key) or "changes")

    def _visit(self) -> None:
        """On first use inside a construct that is known to change the list, move it to buffers made before that."""
        b = builder()
        self.token.visit()
        self.item_aliases.standing.visit()
        inner = b.regions_inside(self.home)
        if self.parent is not None or not inner or self._prepared_for is inner[0].construct:
            return
        construct = self._prepared_for = inner[0].construct
        self._capacity = None
        if how := b.facts.get("list", self.key, construct.key):
            with b.back_in(self.home):
                count = value_of(inner[0].journal.get((self.state, _LENGTH), self.state.entry(_LENGTH)))
                items = self.item if self.columns is not None else join_all(map(layout_of, super().__iter__()))
                self._stage(recalled(items, "items", self.key), count, construct if how == "grows" else None)

    def _stage(self, item: Layout, count: Dim, grown_by: Construct | None) -> None:
        room = self._at_most(count)
        if grown_by is not None:
            self._capacity = Capacity(room, grown_by, width_of(item))
            room = self._capacity.size
        self._move(count, room, item)

    def _at_most(self, count: Dim) -> Dim:
        """The length, or the room there is if the length depends on the data."""
        return self.columns[0].shape[0] if self.columns and builder().inputs.portable(count) is None else count

    def _move(self, count: Dim, room: Dim, item: Layout | None = None) -> None:
        item = item or self.item
        # Copying the unused rows too keeps every size independent of the data.
        count = self._at_most(count)
        old = self.columns_as(item, count)
        if self.columns is None:
            items = list(super().__iter__())
            self.token.shares_rows |= len(set(map(id, items))) < len(items) and isinstance(item, Rows)
            for each in items:
                self.item_aliases.hold(each)
        new = [column._copied() for column in old]
        if room != count:
            new = [blank((room, *shape), dtype) for shape, dtype in item.slots()]
            for column, filled in zip(new, old, strict=True) if count != 0 else ():
                column.leading(Span(0, 1, count))._assign(filled)
        list.__setitem__(self, slice(None), [object()])
        self.item_aliases.moved_to(new)
        self.item, self.columns, self.places = item, new, ()
