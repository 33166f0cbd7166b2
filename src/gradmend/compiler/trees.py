"""Nested tuples, lists and dicts. A user's own subclass of one is a leaf, because it cannot be rebuilt."""

import operator
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any


@lru_cache(maxsize=512)
def _is_branch(kind: type) -> bool:
    if kind in (tuple, list, dict, OrderedDict, defaultdict):
        return True
    if issubclass(kind, tuple):
        return hasattr(kind, "_make") or hasattr(kind, "n_fields")
    # Keras and TensorFlow wrap the lists and dicts that a layer holds.
    return issubclass(kind, (list, dict)) and kind.__name__ in ("TrackedList", "TrackedDict", "ListWrapper")


def mapped(change: Callable[[Any], Any], tree: Any) -> Any:
    """A new tree of the same kinds of container, with each leaf changed."""
    kind: Any = type(tree)
    if not _is_branch(kind):
        return change(tree)
    if isinstance(tree, dict):
        copy = tree.copy()
        copy.update({key: mapped(change, item) for key, item in tree.items()})
        return copy
    items = [mapped(change, item) for item in tree]
    return items if isinstance(tree, list) else getattr(kind, "_make", kind)(items)


def leaves(tree: Any) -> list[Any]:
    return flattened(tree)[0]


def flattened(tree: Any) -> tuple[list[Any], list[Any]]:
    """The leaves, and all else that it takes to build the tree again: each container's kind, length, place and keys."""
    found: list[Any] = []
    layout: list[Any] = []
    _flatten((tree,), found, layout)
    return found, layout


def _flatten(items: Iterable[Any], found: list[Any], layout: list[Any]) -> None:
    for item in items:
        kind: Any = type(item)
        if not _is_branch(kind):
            found.append(item)
        elif isinstance(item, dict):
            layout += (kind, len(item), len(found), *item)
            _flatten(item.values(), found, layout)
        else:
            layout += (kind, len(item), len(found))
            _flatten(item, found, layout)


def sparing(change: Callable[[Any], Any], tree: Any) -> Any:
    """As `mapped`, but a tree in which nothing changes is returned itself."""
    new = mapped(change, tree)
    return tree if all(a is b for a, b in zip(leaves(tree), leaves(new), strict=False)) else new


def refilled(tree: Any, is_gap: Callable[[Any], bool], values: Iterable[Any]) -> Any:
    """`tree` with the next of `values` in place of each leaf that is a gap."""
    remaining = iter(values)
    return mapped(lambda leaf: next(remaining) if is_gap(leaf) else leaf, tree)


def folded(kind: type, change: Callable[[Any], Any], tree: Any) -> Any:
    """`tree` with each named tuple of that kind changed as a whole. What holds none is returned itself."""
    if type(tree) is kind:
        return change(tree)
    if not _is_branch(type(tree)):  # type: ignore[arg-type]
        return tree
    old = list(tree.values() if isinstance(tree, dict) else tree)
    items = [folded(kind, change, item) for item in old]
    if all(map(operator.is_, items, old)):
        return tree
    if isinstance(tree, dict):
        return dict(zip(tree, items, strict=True))
    return items if isinstance(tree, list) else getattr(tree, "_make", tuple)(items)
