"""A rough count of the cycles that a block takes, one iteration at a time or in vector lanes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias

from gradmend.compiler.backends.loops.estimates import trips
from gradmend.compiler.backends.loops.schedule.lanes import Lanes
from gradmend.compiler.backends.loops.schedule.packing import Packing
from gradmend.compiler.backends.loops.schedule.strips import Window, windows
from gradmend.compiler.backends.loops.statements import (
    Block,
    For,
    If,
    Let,
    Load,
    Memory,
    Statement,
    Store,
    flat_position,
)
from gradmend.compiler.backends.loops.traversal import has_loop, made_in, needs, walk, written_in
from gradmend.compiler.ir.graph import Value
from gradmend.compiler.ir.types import FLOAT64

# The loops around a statement, outermost first.
Nest: TypeAlias = "tuple[For, ...]"

_SIMPLE, _LOAD, _STORE, _LOOP, _BRANCH, _ACROSS_LANES = 0.4, 0.5, 1.0, 4.0, 2.0, 4.0
_SLOW = {"divide": 4.0, "sqrt": 5.0, "exp": 9.0, "expm1": 11.0, "log": 12.0, "log1p": 16.0, "tanh": 16.0}
_SLOW |= {"sin": 18.0, "cos": 18.0, "power": 45.0, "arctan": 20.0, "arctan2": 20.0, "arcsin": 25.0, "arccos": 25.0}
# These are calls to the C library, or divisions of integers, so each lane pays in full.
_LANE_BY_LANE = {"tan", "sinh", "cosh", "erf", "erfc", "gammaln", "digamma", "trigamma", "ndtri", "floor_divide"}
_LANE_BY_LANE |= {"remainder", "arcsinh", "arccosh", "arctanh"}
_CALL = 30.0
# A result is ready this many times later than the next operation can start.
_LATENCY = 6.0
# For each element that is copied to or from a transposed array.
_PACKING = 2.0
# The same, within a strip that stays in the nearest cache.
_TRANSPOSING = 0.4
# Lanes a multiple of this many elements apart compete for the same few lines of the cache.
_CACHE_STRIDE = 512


def runs_lane_by_lane(name: str) -> bool:
    return name in _LANE_BY_LANE


def operation(name: str) -> float:
    return _CALL if name in _LANE_BY_LANE else _SLOW.get(name, _SIMPLE)


def in_simple_steps(statement: Statement) -> float:
    """How many simple statements take as long. A long function takes twice as long in double precision."""
    if not isinstance(statement, Let) or operation(statement.op) == _SIMPLE:
        return 1
    return operation(statement.op) / _SIMPLE * (2 if statement.out.dtype == FLOAT64 else 1)


def _plain(access: Load | Store) -> float:
    return _LOAD if isinstance(access, Load) else _STORE + _LOAD * access.add


def chain(loop: For) -> float:
    """The cycles that each iteration of an innermost loop must wait for the one before."""
    carried = written_in(loop.body) - made_in(loop.body)
    ready: dict[Value | Memory, float] = {}
    longest = 0.0
    for statement in walk(loop.body):
        waits = [ready[each] for each in needs(statement) if each in ready]
        if isinstance(statement, Load) and statement.memory in carried:
            ready[statement.out] = 0.0
        elif isinstance(statement, Let) and waits:
            ready[statement.out] = max(waits) + _LATENCY * operation(statement.op)
        elif isinstance(statement, Store) and statement.memory in carried:
            longest = max(longest, *waits, _LATENCY * _SIMPLE * (not statement.at))
    return longest


class Costs:
    def __init__(self, packing: Packing, lanes: Lanes | None = None, width: int = 1) -> None:
        self.packing, self.lanes, self.width = packing, lanes, width
        # How many vectors of a tile share an access, or wait together in an innermost loop.
        self.sharers: dict[Statement, int] = {}
        self._windows: dict[For, list[Window]] = {}

    def share(self, statements: Iterable[Statement], count: int) -> None:
        for statement in statements:
            self.sharers[statement] = self.sharers.get(statement, 1) * count

    def block(self, block: Block, nest: Nest) -> float:
        return sum(self.statement(statement, nest) for statement in block)

    def iteration(self, loop: For, body: float) -> float:
        """One pass through a loop, given the cost of its statements."""
        if has_loop(loop.body):
            return body + _SIMPLE
        together = self.sharers.get(loop, 1)
        return max(body + _SIMPLE / together, chain(loop) / together)

    def statement(self, statement: Statement, nest: Nest) -> float:
        varies = self.lanes is not None and self.lanes.varies(statement)
        match statement:
            case Let(op=name):
                return operation(name) * (self.width if name in _LANE_BY_LANE else 1.3) if varies else operation(name)
            case Load() | Store():
                cost = self._access(statement, nest) if varies else _plain(statement) * bool(statement.at)
                return cost / self.sharers.get(statement, 1)
            case If(_, then, otherwise):
                return _BRANCH + (self.block(then, nest) + self.block(otherwise, nest)) * (1.0 if varies else 0.5)
            case For(body=body):
                each = self.iteration(statement, self.block(body, (*nest, statement)))
                return _LOOP + trips(statement) * (1.5 * (each + _BRANCH) if varies else each)
        return _SIMPLE

    def is_scattered(self, access: Load | Store, nest: Nest) -> bool:
        """Whether the lanes' elements lie apart, even after packing."""
        assert self.lanes is not None
        parts = self.lanes.split(flat_position(access.memory, access.at))
        if access.memory in self.lanes.inside or parts is None:
            return parts is None or parts[0] != 0
        return parts[0] not in (0, 1, -1) and self.packing.site(access, self.lanes, nest) is None

    def _window(self, access: Load | Store, loop: For) -> Window | None:
        assert self.lanes is not None
        if loop not in self._windows:
            self._windows[loop] = [] if loop is self.lanes.loop else windows(loop, self.lanes)
        return next((window for window in self._windows[loop] if access in window.offsets), None)

    def _access(self, access: Load | Store, nest: Nest) -> float:
        assert self.lanes is not None
        if access.memory.is_cell:
            return _SIMPLE * isinstance(access, Store)
        cost = _plain(access)
        parts = self.lanes.split(flat_position(access.memory, access.at))
        if self.is_scattered(access, nest):
            if window := self._window(access, nest[-1]):
                return cost + _TRANSPOSING * self.width / len(window.offsets)
            crowds = parts is not None and isinstance(parts[0], int) and parts[0] % _CACHE_STRIDE == 0
            return self.width * (cost + (0.4 if parts else 0.8)) * (3 if crowds else 1)
        if site := self.packing.site(access, self.lanes, nest):
            cost += _PACKING * self.width * self.sharers.get(access, 1) / site.reuse
        is_shared = parts is not None and parts[0] == 0 and access.memory not in self.lanes.inside
        return cost + _ACROSS_LANES * is_shared + 0.2
