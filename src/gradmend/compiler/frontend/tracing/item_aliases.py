"""The arrays and rows that a list in buffers takes in and gives out, which Python would share with it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Protocol

from gradmend.compiler.frontend.tracing.array_layouts import Number
from gradmend.compiler.frontend.tracing.arrays import StagedArray
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.cells import storages_in
from gradmend.compiler.frontend.tracing.facts import CHAINS, VIEWS, CannotRoll, Key, Unusable
from gradmend.compiler.frontend.tracing.layouts import Layout
from gradmend.compiler.frontend.tracing.rows import Rows
from gradmend.compiler.frontend.tracing.storage import Storage
from gradmend.compiler.ir.sizes import Dim
from gradmend.compiler.ir.types import BOOL

_CHANGED = "an array that is held in a list is changed in place"


class Owner(Protocol):
    """What this needs of a list."""

    key: Key
    token: Storage
    item: Layout
    columns: list[StagedArray] | None

    @property
    def parent(self) -> object: ...

    def storages(self) -> Iterator[Storage]: ...


class ItemAliases:
    """Items are given out as copies that cannot be changed, or as views once the code has tried to change one."""

    def __init__(self, owner: Owner) -> None:
        self.owner = owner
        self.gives_views = bool(builder().facts.get(VIEWS, owner.key))
        # A list that was copied from another has that one's arrays in Python.
        self.is_original = True
        # For a row of a list of lists: stale once it may lie elsewhere.
        self.standing = Storage(builder(), (1,), BOOL)
        # Written when an item changes in place, which makes every copy of an item stale.
        self._items_token = Storage(builder(), (1,), BOOL)
        self._rows: list[Storage] = []

    @property
    def row_allocation_sites(self) -> list[Key]:
        """Where the lists in it were made, as far as any pass has seen."""
        return builder().facts.row_allocation_sites.setdefault(self.owner.key, [])

    @property
    def dependencies(self) -> set[Storage]:
        """Its own, and those of the lists that hold some of the same arrays."""
        return {self._items_token, *self.owner.token.dependencies}

    def note_allocation(self, value: Any) -> None:
        facts, allocation_sites = builder().facts, self.row_allocation_sites
        if isinstance(value, (list, Unusable)) and hasattr(value, "key"):
            allocation_sites += [] if value.key in allocation_sites else [value.key]
            if not (facts.get(CHAINS) or {}).keys().isdisjoint(allocation_sites):
                facts.ask_for_chains(allocation_sites)

    def give_out(self, at: Dim) -> Any:
        owner = self.owner
        assert owner.columns is not None
        if self.gives_views and isinstance(item := owner.item, Number) and item.shape and item.dtype.kind != "c":
            if owner.token.shares_rows or not self.is_original or (item.dialect and item.dialect.is_immutable):
                raise CannotRoll(_CHANGED)
            view = owner.columns[0].leading(at)
            view.dtype, view.dialect = item.dtype if view.kind == "int" else view.dtype, item.dialect
            return view
        parts = (column.leading(at) for column in owner.columns)
        # A list inside a tuple or an object would be a view, and not follow its item to another place.
        found = owner.item.gather(parts if isinstance(owner.item, (Rows, Number)) else map(StagedArray._copied, parts))
        if isinstance(found, list) and hasattr(found, "item_aliases"):
            found.parent, found.token = owner, owner.token  # type: ignore[attr-defined]
            self._rows.append(found.item_aliases.standing)
            return found
        return self._given_out(found)

    def give_out_from_copy(self, item: Any) -> Any:
        for storage in self.owner.storages():
            storage.has_escaped |= storage is not self.owner.token
        return self._given_out(item)

    def _given_out(self, item: Any) -> Any:
        for storage in storages_in(item):
            storage.has_escaped, storage.source_list = True, self.owner.key if isinstance(item, StagedArray) else None
            storage.depend_on(self.dependencies)
        return item

    def for_update(self, item: Any) -> Any:
        """For `items[key] += ...`: an array to change and put back. No other copy of a row can be read after that."""
        if (
            not (isinstance(item, StagedArray) and item.storage.has_escaped)
            or self._items_token not in item.storage.dependencies
        ):
            return item
        if self._may_share() or self.owner.parent is not None:
            return item
        fresh = item._copied()
        self._note_change()
        return fresh

    def hold(self, value: Any) -> None:
        """The rows are copies, so a later change to an array that was put in must not go unseen."""
        b, token = builder(), self.owner.token
        self.note_allocation(value)
        for storage in storages_in(value):
            loops = [region for region in b.regions_inside(storage.home) if region.construct.is_loop]
            if any(each in loop.written for loop in loops for each in (storage, *storage.aliases)):
                raise CannotRoll(_CHANGED)
            token.shares_rows |= bool(loops) or storage.has_escaped or storage.is_read_only or bool(storage.aliases)
            token.shares_rows |= storage.written_with is not None
            if token.shares_rows and (self.gives_views or self._changes_in_a_loop()):
                raise CannotRoll(_CHANGED)
            token.depend_on(storage.dependencies - {self._items_token})
            token.depend_on(set() if storage.written_with is None else {storage.written_with})
            storage.depend_on({self._items_token})
            storage.has_escaped = True

    def _may_share(self) -> bool:
        token = self.owner.token
        return any(each.shares_rows for each in (token, *token.aliases))

    def _note_change(self) -> None:
        self.owner.token.has_changed_items = True
        self._items_token.note_write()

    def _changes_in_a_loop(self) -> bool:
        return any(region.construct.is_loop and self._items_token in region.written for region in builder().regions)

    def before_row_changes(self) -> None:
        """For a list of lists."""
        if self._may_share():
            raise CannotRoll("the rows of a list of lists may be one list")
        self._note_change()

    def moved_to(self, columns: list[StagedArray]) -> None:
        self.recall_rows()
        if self.gives_views:
            for column in self.owner.columns or ():
                column.storage.go_stale(builder().loop_inside(column.storage.home))
            for column in columns:
                column.storage.written_with = self._items_token

    def recall_rows(self) -> None:
        for standing in self._rows:
            standing.go_stale(builder().loop_inside(standing.home))

    def before_copying(self) -> None:
        """A view would not follow its array to another place."""
        if self.gives_views:
            raise CannotRoll(_CHANGED)
