"""Decides which of the function's dicts and sets are Python's own, and which are hash tables in the graph."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

from gradmend.compiler.errors import NeedsValue, Unsupported
from gradmend.compiler.frontend.surface import Surface
from gradmend.compiler.frontend.tracing import objects, table_prelude
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.facts import TABLE, Key
from gradmend.compiler.frontend.tracing.iteration import Counted, items_of
from gradmend.compiler.frontend.tracing.layouts import ANYTHING
from gradmend.compiler.frontend.tracing.lists import Listed
from gradmend.compiler.frontend.tracing.objects import allocated, real
from gradmend.compiler.frontend.tracing.room import spare_rows
from gradmend.compiler.frontend.tracing.table_prelude import Table
from gradmend.compiler.frontend.tracing.values import OneOf, is_scalar, is_traced


def _made(kind: type, items: Any, as_python: Callable[[], Any], *options: Any) -> Any:
    b = builder()
    allocation_site = b.key
    if b.facts.get(TABLE, allocation_site):
        with b.within(TABLE):
            table = b.call(kind, spare_rows(b.regions) - 1, *options)
            b.call(table.fill, items)
        return table
    try:
        made = allocated(as_python())
    except NeedsValue:
        _ask_for_table(allocation_site)
        raise
    b.allocation_sites[id(made)] = allocation_site
    return made


def _ask_for_table(allocation_site: Key) -> None:
    facts = builder().facts
    if facts.lets_lengths_vary():
        raise facts.restart_with(TABLE, allocation_site)


def before_use(container: Any, key: Any, may_add: bool = False) -> None:
    """A key that is known only at run time, or that comes or goes inside a loop or branch, calls for a table."""
    b = builder()
    parts = key if isinstance(key, tuple) else (key,)
    if id(container) not in b.allocation_sites or not all(
        is_scalar(part) or isinstance(part, (str, OneOf)) for part in parts
    ):
        return
    is_undecided = any(is_traced(part) or isinstance(part, OneOf) for part in parts)
    if type(container) is dict and any(isinstance(part, Surface) and part.dtype.kind == "f" for part in parts):
        # Equal keys would share a value, and so a gradient. The recorded route can tell when that happens.
        raise Unsupported("a dict has differentiated floats for keys")
    if is_undecided or (may_add and b.allocated[id(container)][1] is not b.region):
        _ask_for_table(b.allocation_sites[id(container)])


def of_pairs(pairs: Any) -> Any:
    return _made(table_prelude.Dict, pairs, lambda: {real(key): value for key, value in map(items_of, items_of(pairs))})


def dict_(source: Any = (), /, **named: Any) -> Any:
    if isinstance(source, dict):
        source = tuple(objects.up_to_date(source).items())
    elif isinstance(source, table_prelude.Dict):
        source = builder().call(source.items)
    return of_pairs((*items_of(source), *named.items()) if named else source)


def set_(items: Any = ()) -> Any:
    return _made(table_prelude.Set, items, lambda: set(real(items_of(items))))


def _only_as_table() -> Any:
    raise NeedsValue("a `defaultdict` or a `Counter` is compiled only with numbers or strings for keys")


def default_dict(missing: Any) -> Any:
    return _made(table_prelude.Dict, (), _only_as_table, missing)


def counter(items: Any = ()) -> Any:
    if isinstance(items, (dict, table_prelude.Dict)):
        raise Unsupported("a `Counter` is made from a dict")
    return _made(table_prelude.Counter, items, _only_as_table)


def specimen(table: Table) -> Any:
    if not isinstance(table, table_prelude.Set):
        raise Unsupported("the class of a dict with traced keys is asked for")
    return set()


def _so_far(items: Listed) -> Counted:
    count, message = items.length, "a dict grows while it is iterated over"
    found = Counted(count, items.item_at, items.is_staged)
    found.checks = [lambda: builder().require_at_most(items.length, count, RuntimeError, message, assumed=True)]
    return found


RULES: dict[Any, Callable[..., Any]] = {
    table_prelude.so_far: _so_far,
    table_prelude.is_blank: lambda items: items.layout().item is ANYTHING,
    dict: dict_,
    set: set_,
    collections.defaultdict: default_dict,
    collections.Counter: counter,
}
