"""Recognises a loop that looks for an extreme, so that each lane can search its own share of the iterations."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from gradmend.compiler.backends.loops.overlap import shared_sums
from gradmend.compiler.backends.loops.statements import For, If, Let, Load, Memory, Store
from gradmend.compiler.backends.loops.traversal import has_loop, made_in, needs, rewrite, walk
from gradmend.compiler.ir.graph import Value

_TESTS: dict[str, Callable[..., bool]] = {
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "logical_not": operator.not_,
    "logical_and": operator.and_,
    "logical_or": operator.or_,
}


class Search(NamedTuple):
    """`branch` stores a candidate that beats `best`, and notes such as its position. NaN, once stored, stays."""

    branch: If
    best: Memory
    is_for_largest: bool
    # Whether a candidate replaces its equal, and whether one NaN replaces another.
    prefers_last: bool
    prefers_last_nan: bool

    @property
    def cells(self) -> list[Memory]:
        return [store.memory for store in self.branch.then if isinstance(store, Store)]


class _Body:
    def __init__(self, loop: For) -> None:
        self.statements = list(walk(loop.body))
        self.inside = made_in(loop.body)
        self.lets = {s.out: s for s in self.statements if isinstance(s, Let)}
        self.touches = Counter(s.memory for s in self.statements if isinstance(s, (Load, Store)))

    def search(self, branch: If) -> Search | None:
        stores = [s for s in branch.then if not isinstance(s, Let)]
        if branch.otherwise or not all(isinstance(s, Store) and self._sets_outer_cell(s) for s in stores):
            return None
        cells = {s.memory: s.value for s in stores if isinstance(s, Store)}
        loads = [s for s in self.statements if isinstance(s, Load) and s.memory in cells]
        if len(loads) != 1 or loads[0].memory.kind != "float" or sum(self.touches[m] for m in cells) != len(cells) + 1:
            return None
        (load,) = loads
        derived = self._derived(load.out)
        if any(s is not branch and not isinstance(s, Let) and derived.intersection(needs(s)) for s in self.statements):
            return None
        candidate = self._unstopped(cells[load.memory])

        def stores_it(new: float, old: float) -> bool:
            return self._holds(branch.condition, {candidate: new, load.out: old}, derived)

        try:
            is_for_largest = stores_it(1, 0)
            if stores_it(0, 1) == is_for_largest or stores_it(0, math.nan):
                return None
            return Search(branch, load.memory, is_for_largest, stores_it(0, 0), stores_it(math.nan, math.nan))
        except KeyError:
            return None

    def _sets_outer_cell(self, store: Store) -> bool:
        return store.memory.is_cell and store.memory not in self.inside and not store.add

    def _derived(self, source: Value) -> set[Value | Memory]:
        found: set[Value | Memory] = {source}
        for let in self.lets.values():
            if found.intersection(needs(let)):
                found.add(let.out)
        return found

    def _unstopped(self, scalar: Any) -> Any:
        let = self.lets.get(scalar)
        return self._unstopped(let.args[0]) if let and let.op == "stop_gradient" else scalar

    def _holds(self, condition: Any, known: dict[Any, float], derived: set[Value | Memory]) -> bool:
        """A conjunct that ignores the best so far only thins the candidates. Raises `KeyError` at what is no test."""
        if condition not in derived:
            return True
        let = self.lets[condition]
        if let.op == "logical_and" or (let.op == "where" and let.args[2] is False):
            return all(self._holds(arg, known, derived) for arg in let.args[:2])
        return bool(self._value(condition, known))

    def _value(self, scalar: Any, known: dict[Any, float]) -> Any:
        scalar = self._unstopped(scalar)
        if scalar in known:
            return known[scalar]
        let = self.lets[scalar]
        return _TESTS[let.op](*(self._value(arg, known) for arg in let.args))


def searches_in(loop: For) -> list[Search]:
    """None, unless they are all that makes the iterations of this innermost loop depend on each other."""
    if loop.backwards or has_loop(loop.body):
        return []
    body = _Body(loop)
    found = [search for s in body.statements if isinstance(s, If) and (search := body.search(s))]
    cells = {cell for search in found for cell in search.cells}
    rest = rewrite(loop.body, lambda s: [] if isinstance(s, (Load, Store)) and s.memory in cells else None)
    return found if found and shared_sums(replace(loop, body=rest)) is not None else []
