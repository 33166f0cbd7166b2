"""Lists that are appended to while another list, a dict or an object holds them, such as buckets and neighbours.

The items of all such lists from one line lie in one long list, each pointing to the one before it in its own.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradmend.compiler.frontend.library import asarray
from gradmend.compiler.frontend.library.indexing import gathered
from gradmend.compiler.frontend.tracing import prelude
from gradmend.compiler.frontend.tracing.arrays import StagedArray
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.facts import CHAINS, CannotRoll, Key, Unusable
from gradmend.compiler.frontend.tracing.layouts import ANYTHING, Layout, Mismatch, Parts, Slot
from gradmend.compiler.frontend.tracing.lists import Listed
from gradmend.compiler.ir.sizes import Dim, maximum, minimum
from gradmend.compiler.ir.types import INT


class Store:
    def __init__(self, key: Key) -> None:
        self.key, lists = key, []
        for name in ("items", "earlier", "last", "counts"):
            with builder().within((CHAINS, key, name)):
                lists.append(Listed())
        self.items, self.earlier, self.last, self.counts = lists
        self.snapshots: list[Listed] = []


@dataclass(frozen=True)
class Link(Layout):
    key: Key
    is_last_resort = True

    def slots(self) -> list[Slot]:
        return [((), INT)]

    def _spread(self, value: Chain) -> Parts:
        return [builder().lift(value.number)]

    def gather(self, parts: Iterator[StagedArray]) -> Chain:
        return Chain(builder().pools[CHAINS, self.key], builder().size_of(next(parts)))

    def joined(self, other: Link) -> Layout:
        raise Mismatch


@dataclass(eq=False)
class Chain(Unusable):
    """It can be appended to. Anything else is done with a copy, which cannot be changed."""

    store: Store
    number: Dim

    @property
    def key(self) -> Key:
        return self.store.key

    def layout(self) -> Layout:
        return Link(self.key)

    def append(self, item: Any) -> None:
        store = self.store
        if isinstance(item, list):
            raise CannotRoll("lists are nested too deeply")
        store.earlier.append(store.last[self.number])
        store.last[self.number] = store.items.length
        store.counts[self.number] += 1
        store.items.append(item)
        for snapshot in store.snapshots:
            snapshot.resizes += 1

    def extend(self, items: Any) -> None:
        builder().call(prelude.extend, self, items)

    def present(self) -> Listed:
        b, store = builder(), self.store
        item = store.items.layout().item
        snapshot = Listed()
        if item is not ANYTHING:
            count = minimum(maximum(store.counts[self.number], 0), store.items.length)
            places = b.call(np.zeros, count, int)
            b.call(prelude.chained_places, store.earlier, store.last[self.number], places)
            columns = [gathered(column, 0, places) for column in store.items.columns_as(item, store.items.length)]
            snapshot = Listed.of_columns(item, columns, count)
        snapshot.token.has_escaped = True
        store.snapshots.append(snapshot)
        return snapshot

    def _as_array(self) -> Any:
        return asarray(self.present())


def open_stores() -> None:
    b = builder()
    for key in dict.fromkeys((b.facts.get(CHAINS) or {}).values()):
        b.pools[CHAINS, key] = Store(key)


def list_of(items: tuple[Any, ...]) -> Any:
    """What a list display makes."""
    b = builder()
    key = (b.facts.get(CHAINS) or {}).get(b.key)
    if key is None:
        return Listed(items)
    store = b.pools[CHAINS, key]
    chain = Chain(store, store.counts.length)
    store.counts.append(0)
    store.last.append(0)
    for item in items:
        chain.append(item)
    return chain
