"""Which loads and stores can meet at one element."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import Literal, NamedTuple

from gradmend.compiler.backends.loops.statements import (
    Alloc,
    Block,
    For,
    Grow,
    Load,
    Memory,
    Position,
    Product,
    Store,
    flat_position,
)
from gradmend.compiler.backends.loops.traversal import blocks_of, made_in, values_of, walk
from gradmend.compiler.ir.bounds import upper_bound
from gradmend.compiler.ir.graph import Value
from gradmend.compiler.ir.sizes import Dim, Term, at_most, atoms, linear_in

Order = Literal["earlier", "earlier or same", "any"]
_MOST_PAIRS = 4000


class Iterations:
    """Compares the iterations of one loop."""

    def __init__(self, loop: For) -> None:
        self.loop = loop
        self.inside = made_in(loop.body)
        self._reaches: dict[Dim, tuple[Dim, Dim] | None] = {}
        self._orders: dict[tuple[Dim, Dim], tuple[Order, ...]] = {}

    def is_outside(self, value: Value) -> bool:
        return value not in self.inside

    def _reach(self, place: Dim) -> tuple[Dim, Dim] | None:
        """`(slope, rest)` such that `place <= slope * index + rest` throughout an iteration."""
        if place not in self._reaches:
            bound = upper_bound(place, self.is_outside)
            self._reaches[place] = None if bound is None else self._linear_above(bound)
        return self._reaches[place]

    def _linear_above(self, bound: Dim) -> tuple[Dim, Dim] | None:
        """A strip that may be the last is no longer than the others, so a minimum gives way to its constant."""
        if parts := linear_in(bound, self.loop.index):
            return parts
        for atom in atoms(bound):
            if isinstance(atom, Term) and atom.op == "minimum" and (parts := linear_in(bound, atom)):
                sides = [side for side in (atom.a, atom.b) if isinstance(side, int)]
                if sides and at_most(0, parts[0]):
                    return linear_in(parts[0] * sides[0] + parts[1], self.loop.index)
        return None

    def _compared(self, p: Dim, q: Dim) -> Iterator[Order]:
        for sign in (1, -1):
            high, low = self._reach(sign * p), self._reach(-sign * q)
            if high and low and high[0] == -low[0] and at_most(0, high[0]):
                # At a shared element, slope * (second's iteration - first's iteration) <= gap.
                slope, gap = high[0], high[1] + low[1]
                yield "earlier" if at_most(gap, -1) else "earlier or same" if at_most(gap + 1, slope) else "any"

    def _along(self, first: Position, second: Position) -> Iterator[Order]:
        for pair in zip(first, second, strict=True):
            if pair not in self._orders:
                self._orders[pair] = tuple(self._compared(*pair))
            yield from self._orders[pair]

    def order(self, first: Position, second: Position) -> Order:
        """In which iterations `second` can touch an element, compared with the one in which `first` does."""
        found = set(self._along(first, second))
        return "earlier" if "earlier" in found else "earlier or same" if "earlier or same" in found else "any"

    def apart(self, stores: set[Position], others: set[Position]) -> bool:
        """Whether no two different iterations meet, one of them storing."""
        if len(stores) * len(others) > _MOST_PAIRS:
            return False
        return all(self._is_never_later(a, b) and self._is_never_later(b, a) for a in stores for b in others)

    def farthest_meeting(self, places: set[Position]) -> int | None:
        """The most iterations apart that two can be which touch one element, if an axis shows that."""
        for along in zip(*places, strict=True):
            highs, lows = ([self._reach(sign * place) for place in along] for sign in (1, -1))
            pairs = [(high, low) for high in highs for low in lows if high and low and high[0] == -low[0]]
            slopes, gaps = {high[0] for high, _ in pairs}, [high[1] + low[1] for high, low in pairs]
            if (
                len(pairs) == len(along) ** 2
                and all(isinstance(each, int) for each in (*slopes, *gaps))
                and 0 not in slopes
            ):
                return max(map(int, gaps)) // abs(int(slopes.pop()))
        return None

    def _is_never_later(self, first: Position, second: Position) -> bool:
        return any(order != "any" for order in self._along(first, second))


def _flattened(memory: Memory, places: set[Position]) -> set[Position]:
    return {(flat_position(memory, at),) for at in places}


def shared_sums(loop: For) -> list[Memory] | None:
    """The memory that several iterations add to, or None if the iterations depend on each other in another way."""
    if loop.running or loop.count is None:
        return None
    iterations = Iterations(loop)
    uses: dict[Memory, list[Load | Store]] = defaultdict(list)
    for statement in walk(loop.body):
        # A product shares its own work among the threads.
        if isinstance(statement, Product):
            return None
        if isinstance(statement, Grow) and statement.memory not in iterations.inside:
            return None
        if isinstance(statement, For) and statement.running and statement.running not in iterations.inside:
            return None
        if isinstance(statement, (Load, Store)) and statement.memory not in iterations.inside:
            uses[statement.memory].append(statement)
    sums = []
    for memory, touches in uses.items():
        stores, places = {touch.at for touch in touches if isinstance(touch, Store)}, {touch.at for touch in touches}
        # The positions in a reshaped array are quotients and remainders, which only their sum shows to be apart.
        flat = (_flattened(memory, each) for each in (stores, places))
        if not iterations.apart(stores, places) and not (len(memory.shape) > 1 and iterations.apart(*flat)):
            if not all(isinstance(touch, Store) and touch.add for touch in touches):
                return None
            sums.append(memory)
    return sums


class _Place(NamedTuple):
    serial: int
    # Those around the statement that its memory outlives.
    loops: tuple[For, ...]


class Timeline:
    """The order of the loads and stores in a program whose loops all run forwards."""

    def __init__(self, block: Block) -> None:
        # By memory, and then by position where that is constant.
        self._stores: dict[Memory, dict[Position | None, list[Store]]] = defaultdict(lambda: defaultdict(list))
        self._places: dict[Load | Store, _Place] = {}
        self._depths: dict[Memory, int] = {}
        self._iterations: dict[For, Iterations] = {}
        self._visit(block, ())

    def _visit(self, block: Block, loops: tuple[For, ...]) -> None:
        for statement in block:
            if isinstance(statement, Alloc):
                self._depths[statement.memory] = len(loops)
            elif isinstance(statement, (Load, Store)):
                self._places[statement] = _Place(len(self._places), loops[self._depths[statement.memory] :])
            if isinstance(statement, Store):
                self._stores[statement.memory][None if values_of(*statement.at) else statement.at].append(statement)
            for inner in blocks_of(statement):
                self._visit(inner, (*loops, statement) if isinstance(statement, For) else loops)

    def stores_near(self, access: Load | Store) -> Iterator[Store]:
        """The stores that may be to the same element."""
        groups = self._stores[access.memory]
        return chain(*groups.values()) if values_of(*access.at) else chain(groups[None], groups.get(access.at, ()))

    def may_follow(self, first: Load | Store, second: Load | Store) -> bool:
        """Whether `second` can touch an element after `first` did."""
        if any(isinstance(p, int) and isinstance(q, int) and p != q for p, q in zip(first.at, second.at, strict=True)):
            return False
        a, b = self._places[first], self._places[second]
        for loop, other in zip(a.loops, b.loops, strict=False):
            if loop is not other:
                break
            if loop not in self._iterations:
                self._iterations[loop] = Iterations(loop)
            order = self._iterations[loop].order(first.at, second.at)
            if order != "earlier or same":
                return order == "any"
        return b.serial > a.serial
