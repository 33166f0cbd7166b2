"""Picks the loop of each nest that goes in vector lanes, and the tile of registers around it.

The lanes may be on any loop whose iterations are independent, with the loops inside it running in step.
That has the effect of interchanging it with them, without needing a perfect nest.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from gradmend.compiler.backends.loops.builder import Builder
from gradmend.compiler.backends.loops.estimates import constant_bound, trips
from gradmend.compiler.backends.loops.overlap import shared_sums
from gradmend.compiler.backends.loops.schedule.costs import Costs, Nest, chain, operation
from gradmend.compiler.backends.loops.schedule.fission import split_recurrence
from gradmend.compiler.backends.loops.schedule.lanes import Lanes
from gradmend.compiler.backends.loops.schedule.packing import Packing
from gradmend.compiler.backends.loops.schedule.searches import searches_in
from gradmend.compiler.backends.loops.statements import Block, For, If, Let, Load, Store
from gradmend.compiler.backends.loops.traversal import blocks_of, has_loop, values_of, walk, with_blocks, written_in

# Lanes must promise this share of the scalar time or less, since the sizes are often guesses.
_MARGIN = 0.8
# The cycles that it takes to pick the winner among the lanes of a search.
_MERGING = 40
# LLVM takes many seconds over a longer body in vectors.
_LONGEST_BODY = 2500
_MOST_ROWS, _MOST_VECTORS, _SCALAR_TILE, _LONGEST_ROW = 4, 4, 8, 100
# A nest with fewer steps than this gains too little from a tile to pay for compiling it. Without lanes
# it needs many times more.
_LEAST_TILED, _SCALAR_RARITY = 30_000, 30
# Nor does an innermost loop that has more statements, or an operation of more cycles, than these.
_SHORT_BODY, _SLOW = 32, 6
# A batch gets a second version where this many items are too few for lanes, its body has at most this many
# statements, and an item takes this many steps.
_FEWEST, _LONGEST_REPEATED, _LEAST_REPEATED = 1.5, 500, 1000
_SHORTEST_SPLIT = 24
# In cycles, and in statements.
_LONG_CHAIN, _LONGEST_INTERLEAVED = 100, 150

# For each loop, the fields to set. Under "split" is what replaces it, and under "few" a `_Few`.
Marks: TypeAlias = dict[For, dict[str, Any]]


class _Plan(NamedTuple):
    cost: float
    marks: Marks


class _Few(NamedTuple):
    """The plan for when a loop turns out to have fewer than `limit` iterations, too few to fill its lanes."""

    limit: int
    marks: Marks


def _size(block: Block) -> int:
    return sum(1 for _ in walk(block))


def _innermost(block: Block, nest: Nest) -> Iterator[Nest]:
    for statement in block:
        inner = (*nest, statement) if isinstance(statement, For) else nest
        if isinstance(statement, For) and not has_loop(statement.body):
            yield inner
        for body in blocks_of(statement):
            yield from _innermost(body, inner)


def _steps(nest: Nest) -> float:
    return math.prod(map(trips, nest))


class Vectoriser:
    def __init__(self, width: int, registers: int, size_penalty: int) -> None:
        self.width, self.registers, self.size_penalty = width, registers, size_penalty
        self._packing, self._is_splitting = Packing(), False
        self._independent: dict[For, bool] = {}

    def _is_independent(self, loop: For) -> bool:
        if loop not in self._independent:
            self._independent[loop] = shared_sums(loop) is not None
        return self._independent[loop]

    def __call__(self, block: Block) -> Block:
        marks: Marks = {}
        self._cheapest(block, (), marks)
        return self._marked(block, marks)

    def _marked(self, block: Block, marks: Marks) -> Block:
        b = Builder()
        for old in block:
            fields = dict(marks.get(old, {})) if isinstance(old, For) else {}
            if "split" in fields:
                b.block += self._marked(fields["split"], marks)
                continue
            few = fields.pop("few", None)
            new = replace(with_blocks(old, lambda inner: self._marked(inner, marks)))
            # Processors fetch ahead best when every loop climbs.
            may_climb = isinstance(old, For) and old.backwards and self._is_independent(old)
            if isinstance(new, For) and (fields or may_climb):
                new = replace(new, backwards=False, **fields)
            if few and isinstance(old, For):
                new = If(b.op("less", old.count, few.limit), self._marked([old], few.marks), [new])
            b.emit(new)
        return b.block

    def _cheapest(self, block: Block, nest: Nest, marks: Marks) -> float:
        total, scalar = 0.0, Costs(self._packing)
        for statement in block:
            if isinstance(statement, For):
                total += self._cheapest_loop((*nest, statement), marks)
            elif isinstance(statement, If):
                total += 2 + sum(self._cheapest(body, nest, marks) for body in blocks_of(statement)) / 2
            else:
                total += scalar.statement(statement, nest)
        return total

    def _cheapest_loop(self, nest: Nest, marks: Marks) -> float:
        loop = nest[-1]
        plan = self._without_lanes(nest)
        if _size(loop.body) <= _LONGEST_BODY:
            searches = 0 if self._is_independent(loop) else len(searches_in(loop))
            is_free = searches or self._is_independent(loop)
            plan = (self._with_lanes(nest, plan, searches) if is_free else self._split(nest, plan)) or plan
        marks.update(plan.marks)
        return plan.cost

    def _without_lanes(self, nest: Nest) -> _Plan:
        """On the last loop of `nest`, that is. Those inside it may have them."""
        loop, costs, marks = nest[-1], Costs(self._packing), Marks()
        if has_loop(loop.body):
            each = self._cheapest(loop.body, nest, marks)
        else:
            if _suits_a_tile(nest, costs, self.size_penalty) and not any(map(blocks_of, loop.body)):
                self._add_rows(nest, costs, marks, _SCALAR_TILE)
            each = costs.block(loop.body, nest)
        return _Plan(4 + trips(loop) * costs.iteration(loop, each), marks)

    def _with_lanes(self, nest: Nest, rival: _Plan, searches: int) -> _Plan | None:
        loop, count, width, lanes = nest[-1], trips(nest[-1]), self.width, Lanes(nest[-1])
        if not lanes.fit_in_vectors():
            return None
        if loop.count is not None and (most := constant_bound(loop.count)) is not None:
            width = min(width, max(2, 1 << (most - 1).bit_length()))
        costs = Costs(self._packing, lanes, width)
        search: Marks = {loop: {"lanes": width, "is_search": True}}
        marks = search if searches else self._vector_tile(nest, costs, lanes)
        vectors = math.ceil(count / width) + 0.5 * (not isinstance(loop.count, int))
        sums = sum(memory.is_cell and memory not in lanes.inside for memory in written_in(loop.body))
        fixed, each = 6 + 8 * sums + _MERGING * searches, 1 + costs.block(loop.body, nest)
        cost = fixed + vectors * each
        if cost >= rival.cost * _margin(loop, [other for other, fields in rival.marks.items() if "lanes" in fields]):
            return None
        break_even = (fixed + each) / (rival.cost / count)
        if not isinstance(loop.count, int) and break_even > _FEWEST and (searches or self._may_be_few(loop)):
            marks[loop]["few"] = _Few(min(math.ceil(break_even), width), rival.marks)
        return _Plan(cost, marks)

    def _split(self, nest: Nest, rival: _Plan) -> _Plan | None:
        loop = nest[-1]
        if trips(loop) < _SHORTEST_SPLIT or self.size_penalty > 1 or self._is_splitting:
            return None
        if (split := split_recurrence(loop)) is None:
            return None
        marks: Marks = {loop: {"split": split}}
        self._is_splitting = True
        # The strips' sizes are guessed apart from the loop's.
        cost = self._cheapest(split, nest[:-1], marks) * trips(loop) / _steps(next(_innermost(split, ())))
        self._is_splitting = False
        return _Plan(cost, marks) if cost < rival.cost * _MARGIN else None

    def _may_be_few(self, loop: For) -> bool:
        """Whether it is a batch of unknown size, with enough work in each item to repay a second version."""
        if self.size_penalty > 1 or _size(loop.body) > _LONGEST_REPEATED:
            return False
        is_batch = all(value.low is not None and value.high is None for value in values_of(loop.count))
        return is_batch and sum(map(_steps, _innermost(loop.body, ()))) >= _LEAST_REPEATED

    def _vector_tile(self, around: Nest, costs: Costs, lanes: Lanes) -> Marks:
        """The tile for lanes on the last loop of `around`. It tells `costs` what the tile shares."""
        loop, width = around[-1], costs.width
        marks: Marks = {loop: {"lanes": width}}
        nest = max(_innermost([loop], around[:-1]), key=lambda each: _steps(each) * _size(each[-1].body))
        if nest[-1] is not loop and self._mostly_waits(nest, costs) and trips(loop) >= 2 * width:
            costs.share([nest[-1]], 2)
            return {loop: {"lanes": 2 * width}}
        if _size(loop.body) > _LONGEST_ROW or not _suits_a_tile(nest, costs, self.size_penalty):
            return marks
        # Half of the registers hold what the innermost loop carries.
        cells = sum(memory.is_cell for memory in written_in(nest[-1].body))
        budget = max(self.registers // 2 // max(cells, 1), 1)
        if nest[-1] is loop and (self._add_rows(nest, costs, marks, budget // 2) > 1 or not cells):
            return marks
        rows = self._add_rows(nest, costs, marks, min(budget, _MOST_ROWS))
        # Without an independent loop further out, this one must leave the threads something to share.
        share = 1 if any(map(self._is_independent, around[:-1])) else 4
        most = min(_MOST_VECTORS, budget // rows, int(trips(loop) / share / width))
        vectors = 1 << max(most, 1).bit_length() - 1
        marks[loop] = {"lanes": width * vectors}
        costs.share([nest[-1], *_same_for_all(lanes, _accesses(nest[-1]))], vectors)
        return marks

    def _mostly_waits(self, nest: Nest, costs: Costs) -> bool:
        """Whether the innermost loop is a recurrence through long functions, in whose waits a second vector fits."""
        if self.size_penalty > 1 or _size(nest[-1].body) > _LONGEST_INTERLEAVED or _steps(nest) < _LEAST_TILED:
            return False
        return chain(nest[-1]) > max(_LONG_CHAIN, costs.block(nest[-1].body, nest))

    def _add_rows(self, nest: Nest, costs: Costs, marks: Marks, budget: int) -> int:
        """Picks the loops whose iterations share most in the innermost one. Gives how many go together."""
        shared = {loop: self._shared(loop, nest, _accesses(nest[-1])) for loop in nest[:-1] if loop not in marks}
        gains = {loop: costs.block([*found], nest) * (1 + nest.index(loop) / 100) for loop, found in shared.items()}
        together = 1
        for loop in sorted(gains, key=gains.__getitem__, reverse=True)[:2]:
            rows = min(_MOST_ROWS, budget // together, int(trips(loop)))
            if rows > 1 and shared[loop]:
                marks[loop] = {"rows": rows}
                costs.share([nest[-1], *shared[loop]], rows)
                together *= rows
        return together

    def _shared(self, loop: For, nest: Nest, accesses: list[Load | Store]) -> list[Load | Store]:
        """The accesses that iterations of `loop` would share if they went through the innermost loop together."""
        if trips(loop) < 2 or _size(loop.body) > _LONGEST_ROW or not self._is_independent(loop):
            return []
        rows = Lanes(loop)
        if any(inner.running or rows.varies(inner) for inner in nest[nest.index(loop) + 1 :]):
            return []
        return _same_for_all(rows, [access for access in accesses if access in nest[-1].body])


def _margin(loop: For, rivals: list[For]) -> float:
    """The share of the best time so far that lanes on `loop` must beat. `rivals` have the lanes in that plan."""
    if not rivals:
        return _MARGIN
    # A batch may turn out too small to fill a vector.
    is_riskier = not isinstance(loop.count, int) and all(isinstance(rival.count, int) for rival in rivals)
    return _MARGIN**2 if is_riskier else 1.0


def _same_for_all(lanes: Lanes, accesses: list[Load | Store]) -> list[Load | Store]:
    return [access for access in accesses if lanes.varying.isdisjoint([access.memory, *values_of(*access.at)])]


def _accesses(loop: For) -> list[Load | Store]:
    return [s for s in walk(loop.body) if isinstance(s, (Load, Store)) and s.at]


def _suits_a_tile(nest: Nest, costs: Costs, size_penalty: int) -> bool:
    body = list(walk(nest[-1].body))
    if len(body) > _SHORT_BODY or _steps(nest) < _LEAST_TILED * size_penalty * (1 if costs.lanes else _SCALAR_RARITY):
        return False
    if any(isinstance(s, Let) and operation(s.op) > _SLOW for s in body):
        return False
    return not (costs.lanes and any(costs.is_scattered(access, nest) for access in _accesses(nest[-1])))
