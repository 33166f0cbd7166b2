"""The methods of lists and deques, and sorting."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gradmend.compiler.errors import NeedsValue
from gradmend.compiler.frontend.dtypes import common_type
from gradmend.compiler.frontend.library import asarray
from gradmend.compiler.frontend.library.values import cast
from gradmend.compiler.frontend.tracing import prelude, table_prelude
from gradmend.compiler.frontend.tracing.array_layouts import Number
from gradmend.compiler.frontend.tracing.arrays import StagedArray
from gradmend.compiler.frontend.tracing.branches import branch
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.facts import CannotRoll
from gradmend.compiler.frontend.tracing.layouts import Group, Layout, blank
from gradmend.compiler.frontend.tracing.lists import Listed, ListLayout
from gradmend.compiler.frontend.tracing.objects import holds_traced, real
from gradmend.compiler.frontend.tracing.open_loop import SHORT
from gradmend.compiler.frontend.tracing.rows import Rows, is_numeric
from gradmend.compiler.frontend.tracing.truth import at_most
from gradmend.compiler.frontend.tracing.values import is_scalar, present, settled
from gradmend.compiler.ir import sizes
from gradmend.compiler.ir.sizes import Dim
from gradmend.compiler.ir.types import BOOL


class Deque(Listed):
    maxlen: int | None = None

    def appendleft(self, value: Any) -> None:
        self._drop_if_full(-1)
        insert(self, 0, value)

    def append(self, value: Any) -> None:
        self._drop_if_full(0)
        super().append(value)

    def rotate(self, steps: Any = 1) -> None:
        builder().call(prelude.rotate, self, steps)

    def popleft(self) -> Any:
        return pop(self, 0)

    def _drop_if_full(self, end: int) -> None:
        if self.maxlen is not None:
            branch(at_most(self.maxlen, self.length), lambda: pop(self, end))


class Unzipped(Listed):
    """Stands for a tuple."""


def deque(iterable: Any = (), maxlen: Any = None) -> Deque:
    items = tuple(builder().call(list, iterable))
    made = Deque(items if maxlen is None else items[max(len(items) - real(maxlen), 0) :])
    made.maxlen = real(maxlen)
    return made


def sorted_(iterable: Any, *, key: Any = None, reverse: Any = False) -> Any:
    b = builder()
    # Equal keys would show the order of a set, but distinct members do not.
    is_unordered = isinstance(iterable, table_prelude.Set) and key is None
    items: Listed = b.call(iterable.members) if is_unordered else b.call(list, iterable)
    with b.within("keys"):
        keys = items if key is None else b.call(list, b.call(map, key, items))
    try:
        known = real(keys)
    except NeedsValue:
        if _has_own_order(keys.layout().item):
            raise
        order = _order(asarray(keys), real(reverse))
        return b.call(list, b.call(prelude.picked, items, order))
    return Listed(items[at] for at in sorted(range(len(known)), key=known.__getitem__, reverse=real(reverse)))


def _has_own_order(item: Layout) -> bool:
    kind: Any = getattr(item.make, "__self__", item.make) if isinstance(item, Group) else tuple
    return kind.__lt__ is not tuple.__lt__


def _order(keys: Any, reverse: bool) -> Any:
    """Stable in either direction, as Python's sort is. Rows are tuples, which compare item by item."""
    b = builder()
    if keys.ndim > 2 or keys.dtype.kind not in "if":
        raise NeedsValue("Python objects are sorted by traced keys")
    b.require(keys == keys, ValueError, "a NaN is sorted", assumed=True)
    keys = -keys if reverse else keys
    return b.call(np.argsort, keys, kind="stable") if keys.ndim == 1 else b.call(np.lexsort, keys.T[::-1])


def unzipped(rows: Any) -> tuple[Listed, ...] | None:
    """`zip(*rows)`, for a list of tuples that is in buffers."""
    if not (isinstance(rows, Listed) and rows.is_staged and isinstance(rows.item, Group)):
        return None
    b, count = builder(), rows.length
    b.require_at_most(1, count, ValueError, "an empty list is unzipped", assumed=True)
    columns = iter(rows.columns_as(rows.item, count))
    parts = [
        Unzipped.of_columns(item, [next(columns)._copied() for _ in item.slots()], count) for item in rows.item.items
    ]
    for part in parts:
        part.token.has_escaped = True
        part.token.depend_on(rows.item_aliases.dependencies)
    return tuple(parts)


def nested_list(array: StagedArray) -> Listed:
    """`array.tolist()`."""
    dtype = common_type((), array.dtype.kind)
    item: Layout = Number((), dtype, weak=True)
    for size in reversed(array.shape[1:]):
        item = ListLayout(item, size)
    return Listed.of_columns(item, [cast(array, dtype)._copied()], array.shape[0])


def _index(target: Listed, value: Any) -> Any:
    if not holds_traced((target, value)):
        return real(target).index(real(value))
    if not is_scalar(value := present(value)) or (matches := asarray(target) == value).ndim != 1:
        raise NeedsValue("a list of arrays is searched")
    builder().require(matches.any(), ValueError, "the value is not in the list")
    return builder().size_of(matches.argmax()) if matches._known() is None else int(settled(matches.argmax()))


def _is_pythons(target: Listed, key: Any) -> bool:
    """Whether a change at `key` is left to Python's own list."""
    b = builder()
    if b.region is not target.home:
        return False
    is_short = not target.is_staged or (isinstance(target.length, int) and target.length <= SHORT)
    if is_short and isinstance(b.as_dim(key), int):
        return True
    return isinstance(item := target.layout().item, Rows) or not is_numeric(item)


def insert(target: Listed, key: Any, value: Any) -> None:
    b = builder()
    if _is_pythons(target, key):
        target.change(list.insert, operator.index(b.as_dim(key)), value)
    else:
        target.put_before(_clipped(key, target.length), value)


def _clipped(key: Any, count: Dim) -> Dim:
    b = builder()
    return sizes.minimum(sizes.maximum(b.wrapped(b.as_dim(key), count), 0), count)


def pop(target: Listed, key: Any = -1) -> Any:
    b = builder()
    if _is_pythons(target, key):
        return target.change(list.pop, operator.index(b.as_dim(key)))
    target.ready_to_shift()
    item = target.item_at(at := b.position(key, target.length))
    item = item[:] if isinstance(item, Listed) else item
    target.cut(at, 1)
    return item


def assign_slice(target: Listed, key: slice, items: Any) -> None:
    b = builder()
    items = b.call(list, items)
    if (b.region is target.home and not (target.is_staged or items.is_staged)) or key.step is not None:
        target.change(list.__setitem__, real(key), tuple(items))
        return
    start = 0 if key.start is None else _clipped(key.start, target.length)
    b.call(prelude.splice, target, start, blank((target.length,), BOOL)[key].shape[0], items)


def delete(target: Listed, key: Any) -> None:
    b = builder()
    if b.region is target.home and not target.is_staged and not holds_traced(key):
        target.change(list.__delitem__, key)
    elif not isinstance(key, slice):
        pop(target, key)
    elif key.step is None:
        places = blank((target.length,), BOOL)[key].index[0]
        target.cut(places.start, places.size)
    else:
        target.change(list.__delitem__, real(key))


def _replace(target: Listed, items: Listed) -> None:
    """With as many others."""
    if target.is_staged or items.is_staged:
        builder().call(prelude.overwrite, target, items)
    else:
        target.change(list.__setitem__, slice(None), tuple(items))


_METHODS: dict[str, Callable[..., Any]] = {
    "extend": lambda target, items: builder().call(prelude.extend, target, items),
    "copy": lambda target: target[:],
    "insert": insert,
    "pop": pop,
    "index": _index,
    "count": lambda target, value: builder().call(prelude.count, target, value),
    "sort": lambda target, **options: _replace(target, sorted_(target, **options)),
    "reverse": lambda target: _replace(target, target[::-1]),
    "clear": lambda target: delete(target, slice(None)),
    "remove": lambda target, value: delete(target, _index(target, value)),
}


def call(target: Listed, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if name in ("append", "appendleft", "popleft", "rotate"):
        return getattr(target, name)(*args)
    if name not in _METHODS or (isinstance(target, Deque) and name == "copy"):
        raise CannotRoll(f"`list.{name}` is not compiled")
    return _METHODS[name](target, *args, **kwargs)
