"""Dicts and sets whose keys are known only at run time: hash tables, as Python for capture to follow."""

from typing import Any

import numpy as np

from gradmend.compiler.frontend.tracing.values import NOTHING


def so_far(items: Any) -> Any:
    """Iterates over the items that are there now. Python raises if a dict grows meanwhile."""
    return items[:]


def is_blank(items: Any) -> Any:
    """Whether capture has yet to see anything put in."""
    return not items


def _hashed(key: Any) -> Any:
    if isinstance(key, tuple):
        total = 0
        for part in key:
            # Python's integers do not overflow, so a known key would hash unlike the same key at run time.
            total = (total * 1009 + _hashed(part)) % 1_000_003
        return total
    if isinstance(key, str):
        return 0
    assert abs(key + 0) < 2**40
    return int(key)


class Keys:
    """In the order of their arrival. Those with one hash are chained through `earlier`."""

    def __init__(self, size: Any) -> None:
        self.size = size
        self.latest = np.full(size, -1)
        self.items: Any = []
        self.earlier: Any = []

    def find(self, key: Any) -> Any:
        """The place of `key`, or -1."""
        if is_blank(self.items):
            return -1
        place = int(self.latest[_hashed(key) % self.size])
        while place >= 0 and self.items[place] != key:
            place = self.earlier[place]
        return place

    def push(self, key: Any) -> None:
        slot = _hashed(key) % self.size
        self.earlier.append(int(self.latest[slot]))
        self.latest[slot] = len(self.items)
        self.items.append(key)


class Table:
    def __eq__(self, other: object) -> bool:
        raise NotImplementedError


class View(Table):
    def __init__(self, *columns: Any) -> None:
        self._columns = columns

    def __len__(self) -> int:
        return len(self._columns[0])

    def __iter__(self) -> Any:
        first = so_far(self._columns[0])
        return zip(first, so_far(self._columns[1]), strict=False) if len(self._columns) > 1 else first


class Dict(Table):
    def __init__(self, size: Any, missing: Any = None) -> None:
        self._keys, self._missing = Keys(size), missing
        self.held: Any = []

    def __len__(self) -> int:
        return len(self.held)

    def __iter__(self) -> Any:
        return so_far(self._keys.items)

    def __contains__(self, key: Any) -> Any:
        return self._find(key) >= 0

    def __getitem__(self, key: Any) -> Any:
        place = self._find(key)
        if self._missing is None:
            assert place >= 0
            return 0 if is_blank(self.held) else self.held[place]
        if place < 0:
            place = self._push(key, self._missing())
        return self.held[place]

    def __setitem__(self, key: Any, value: Any) -> None:
        place = self._find(key)
        if place < 0:
            place = self._push(key, NOTHING)
        self.held[place] = value

    def _find(self, key: Any) -> Any:
        return -1 if is_blank(self.held) else self._keys.find(key)

    def _push(self, key: Any, value: Any) -> Any:
        self.held.append(value)
        self._keys.push(key)
        return len(self.held) - 1

    def get(self, key: Any, default: Any = None) -> Any:
        place = self._find(key)
        return default if place < 0 else self.held[place]

    def setdefault(self, key: Any, default: Any = None) -> Any:
        place = self._find(key)
        if place < 0:
            place = self._push(key, default)
        return self.held[place]

    def fill(self, pairs: Any) -> None:
        for key, value in pairs:
            self[key] = value

    def keys(self) -> Any:
        return View(self._keys.items)

    def values(self) -> Any:
        return View(self.held)

    def items(self) -> Any:
        return View(self._keys.items, self.held)


class Counter(Dict):
    def __getitem__(self, key: Any) -> Any:
        return self.get(key, 0)

    def fill(self, keys: Any) -> None:
        for key in keys:
            self[key] = self[key] + 1


class Set(Table):
    def __init__(self, size: Any) -> None:
        self._keys = Keys(size)
        self._is_in: Any = []
        self._count, self._may_have_shrunk = 0, False

    def __len__(self) -> int:
        return self._count

    def __contains__(self, key: Any) -> Any:
        place = self._keys.find(key)
        return place >= 0 and self._is_in[place]

    def __iter__(self) -> Any:
        """CPython keeps integers in rising order while all are smaller than its table, and no other order is known."""
        members = self.members()
        assert not self._may_have_shrunk
        for key in self._keys.items:
            assert key == int(key) and 0 <= key <= max(len(self._is_in) * 5 // 3, 7)
        for key in sorted(members):
            yield key
            assert self._count == len(members)

    def members(self) -> Any:
        return [key for key, is_in in zip(self._keys.items, self._is_in, strict=False) if is_in]

    def add(self, key: Any) -> None:
        place = self._keys.find(key)
        if place < 0 or not self._is_in[place]:
            self._may_have_shrunk = self._may_have_shrunk or self._count < len(self._is_in)
            self._count += 1
            if place < 0:
                self._is_in.append(True)
                self._keys.push(key)
            else:
                self._is_in[place] = True

    def discard(self, key: Any) -> None:
        place = self._keys.find(key)
        if place >= 0 and self._is_in[place]:
            self._is_in[place] = False
            self._count -= 1

    def remove(self, key: Any) -> None:
        assert key in self
        self.discard(key)

    def fill(self, keys: Any) -> None:
        for key in keys:
            self.add(key)
