"""Writes several iterations of a loop out side by side, sharing their inner loops, loads and sums."""

from __future__ import annotations

from dataclasses import replace
from itertools import groupby
from typing import Any, TypeAlias

from gradmend.compiler.backends.loops.builder import Builder
from gradmend.compiler.backends.loops.schedule.lanes import Lanes
from gradmend.compiler.backends.loops.simplify import Copier, prune
from gradmend.compiler.backends.loops.statements import Block, For, Load, Memory, Position, Product, Statement, Store
from gradmend.compiler.backends.loops.traversal import needs, walk, with_blocks
from gradmend.compiler.ir.graph import Value
from gradmend.compiler.ir.sizes import floor_divide, remainder

_MOST_ROWS = 8

# For each iteration that is written out, the copies of the values and memory that it uses.
Rows: TypeAlias = "list[dict[Any, Any]]"


class _Tiler(Copier):
    def __init__(self) -> None:
        super().__init__()
        self._is_tiling = False

    def copy_loop(self, loop: For) -> None:
        if loop.rows == 1 or self._is_tiling:
            super().copy_loop(replace(loop, rows=1))
            return
        self._is_tiling = True
        self._one_loop(loop, [self.copies], set())
        self._is_tiling = False

    def _one_loop(self, loop: For, rows: Rows, varying: set[Value | Memory]) -> None:
        """All of `rows` go through `loop` together, and so do as many of its own iterations as it asks for."""
        self.copies = rows[0]
        count, plain, written = self.scalar(loop.count), replace(loop, rows=1), self._written(loop, rows)
        size = loop.rows if len(rows) * loop.rows <= _MOST_ROWS else 1
        tiles = count if size == 1 else floor_divide(count, size)
        with self.loop_like(plain, tiles, written) as tile:
            more = [{**row, loop.index: size * tile + n} for row in rows for n in range(size)]
            self._together(loop.body, more, varying if size == 1 else varying | Lanes(loop).varying)
        if size > 1 and (rest := remainder(count, size)) != 0:
            with self.loop_like(plain, rest, written) as step:
                self._together(loop.body, [{**row, loop.index: size * tiles + step} for row in rows], varying)

    def _together(self, block: Block, rows: Rows, varying: set[Value | Memory]) -> None:
        def is_shared(s: Statement) -> bool:
            return isinstance(s, For) and s.running is None and varying.isdisjoint(needs(s))

        for shared, run in groupby(block, is_shared):
            statements = list(run)
            for loop in statements if shared else ():
                assert isinstance(loop, For)
                self._one_loop(loop, rows, varying)
            for n in () if shared else range(len(rows)):
                self.copies = rows[n]
                self.copy(statements)
                rows[n] = self.copies

    def _written(self, loop: For, rows: Rows) -> set[Memory]:
        return {row.get(s.memory, s.memory) for s in walk(loop.body) if isinstance(s, Store) for row in rows}


def _merged_sums(block: Block) -> Block:
    """With the terms that an innermost block adds to one element summed before they go to memory."""
    if any(isinstance(s, (For, Product)) for s in walk(block)):
        return [with_blocks(statement, _merged_sums) for statement in block]
    others = {s.memory for s in walk(block) if isinstance(s, Load) or (isinstance(s, Store) and not s.add)}
    last = {(s.memory, s.at): s for s in block if isinstance(s, Store) and s.at and s.memory not in others}
    b = Builder()
    totals: dict[tuple[Memory, Position], Any] = {}
    for s in block:
        if not isinstance(s, Store) or (key := (s.memory, s.at)) not in last:
            b.emit(with_blocks(s, _merged_sums))
            continue
        add = "accumulate" if s.memory.kind == "float" else "add"
        totals[key] = b.op(add, totals[key], s.value) if key in totals else s.value
        if last[key] is s:
            b.store(*key, totals[key], add=True)
    return b.block


def tiled(block: Block) -> Block:
    tiler = _Tiler()
    tiler.copy(block)
    return _merged_sums(prune(tiler.block))
