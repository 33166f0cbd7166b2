"""Cuts the outermost independent loop of each nest into parts for threads.

A sum that several iterations add to gets a copy for each part. The copies are added up in order, so the
result does not depend on which thread took which part. Where only nearby iterations meet, as in the gradient of
a stencil, nothing is copied: the even parts run first, and then the odd ones.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from gradmend.compiler.backends.loops.builder import Builder
from gradmend.compiler.backends.loops.estimates import guess, trips
from gradmend.compiler.backends.loops.overlap import Iterations, shared_sums
from gradmend.compiler.backends.loops.schedule.costs import operation
from gradmend.compiler.backends.loops.statements import (
    Block,
    For,
    Let,
    Load,
    Memory,
    Statement,
    Store,
    literal,
    loop_index,
)
from gradmend.compiler.backends.loops.traversal import blocks_of, has_loop, made_in, rewrite, walk, with_blocks
from gradmend.compiler.ir.bounds import upper_bound
from gradmend.compiler.ir.graph import Value
from gradmend.compiler.ir.sizes import Dim, floor_divide, product, remainder, symbol

# Work is counted in sixteenths of a cycle. A part must outweigh the time that a thread takes to wake.
_UNIT = 16
_LEAST_PART = 150_000 * _UNIT
# A nest that runs this often, or after another, finds the threads awake, so its parts may be this many times smaller.
_OFTEN, _WHEN_AWAKE = 16, 8
# The work that each element of a sum's copy must come with: to be worth a thread, and to be worth balancing.
_FOR_THREAD, _FOR_BALANCE = 2 * _UNIT, 40 * _UNIT
_PARTS_PER_THREAD, _HALOS_A_LOOP, _FEW_TURNS = 4, 4, 4
# In bytes. With narrower strips, the threads write to the same cache lines.
_LEAST_STRIP = 64
# Threads are provided for if a size that is not known yet would make them pay at this value.
_LARGE_SIZE = 1024


def _work(block: Block, outside: Callable[[Value], bool], width: int, lanes: int = 1) -> Dim:
    total: Dim = 0
    for statement in block:
        if isinstance(statement, For):
            bound = None if statement.count is None or statement.running else upper_bound(statement.count, outside)
            inner = _work(statement.body, outside, width, max(lanes, min(statement.lanes, width)))
            total += (round(trips(statement)) if bound is None else bound) * inner
        else:
            cycles = operation(statement.op) if isinstance(statement, Let) else 1.0
            total += max(round(_UNIT * cycles * min(2 / lanes, 1)), 1)
            total += sum(_work(inner, outside, width, lanes) for inner in blocks_of(statement))
    return total


def _halos(loop: For, sums: list[Memory]) -> dict[Memory, int]:
    """The sums to whose elements only nearby iterations add, and how near."""
    iterations, stores = Iterations(loop), [s for s in walk(loop.body) if isinstance(s, Store)]
    found = {m: iterations.farthest_meeting({s.at for s in stores if s.memory is m}) for m in sums}
    return {m: halo for m, halo in found.items() if halo is not None and _HALOS_A_LOOP * halo <= trips(loop)}


def _interleaved(loop: For) -> int | None:
    """The least length of a part, if each part would write a strip of every row, as on the tape of a batch."""
    inner = (each for each in walk(loop.body) if isinstance(each, For))
    stores = [s for each in inner for s in walk(each.body) if isinstance(s, Store) and len(s.at) > 1]
    sizes = [s.memory.dtype.itemsize for s in stores if s.at[-1] == symbol(loop.index)]
    return _LEAST_STRIP // min(sizes) if sizes and loop.lanes > 1 else None


class Threader:
    def __init__(self, width: int, vectorised: Callable[[Block], Block], size_penalty: int) -> None:
        self.width, self.vectorised, self.size_penalty = width, vectorised, size_penalty

    def __call__(self, block: Block, runs: float = 1) -> Block:
        b, is_awake = Builder(), runs >= _OFTEN
        for statement in block:
            if isinstance(statement, For) and self._split(b, statement, is_awake):
                is_awake = True
            else:
                is_vector = isinstance(statement, For) and (statement.lanes > 1 or statement.rows > 1)
                inner = partial(self, runs=runs * (trips(statement) if isinstance(statement, For) else 1))
                b.emit(statement if is_vector else with_blocks(statement, inner))
        return b.block

    def _split_inside(self, b: Builder, loop: For, is_awake: bool) -> bool:
        """A loop of a few turns, as over the parts of a complex array, leaves the threads to a long one within."""
        match loop:
            case For(count=int(count), lanes=1, running=None, body=[*before, For() as inner]) if count <= _FEW_TURNS:
                with b.aside() as body:
                    is_split = not has_loop(before) and self._split(b, inner, is_awake)
                if is_split:
                    b.emit(replace(loop, body=before + body, rows=1))
                return is_split
        return False

    def _split(self, b: Builder, loop: For, is_awake: bool) -> bool:
        if loop.count is None or loop.running:
            return False
        if self._split_inside(b, loop, is_awake):
            return True
        inside = made_in([loop])
        work = _work([loop], lambda value: value not in inside, self.width)
        grain: Dim = loop.rows * loop.lanes
        least = _LEAST_PART // _WHEN_AWAKE if is_awake else _LEAST_PART
        if guess(work, _LARGE_SIZE) < 2 * least * self.size_penalty or guess(loop.count) <= grain:
            return False
        if (sums := shared_sums(loop)) is None:
            return False
        halos = _halos(loop, sums)
        sums = [memory for memory in sums if memory not in halos]
        copied = sum((product(memory.shape) for memory in sums), 1)
        if guess(work) < 2 * _FOR_THREAD * guess(copied):
            return False
        if halos:
            grain *= math.ceil(max(1, *halos.values()) / (loop.rows * loop.lanes))
        else:
            across = _interleaved(loop) or 1
            grain *= math.ceil(across / (loop.rows * loop.lanes))
            if loop.lanes > self.width and not isinstance(loop.count, int):
                # Single vectors for all threads are better than double ones for some.
                narrow = self.width * math.ceil(across / self.width)
                grain = b.op("where", b.op("less", loop.count, grain * b.op("threads", 0)), narrow, grain)
        grains = b.op("floor_divide", loop.count + grain - 1, grain)
        parts = _part_count(b, work, copied, grains, least)
        if halos:
            parts = b.op("where", b.op("equal", parts, 1), 1, b.op("minimum", 2 * parts, grains))
        copies = {memory: b.alloc(Memory(memory.dtype, (parts, *memory.shape))) for memory in sums}
        rounds = 2 if halos else 1
        with b.loop(rounds) as turn, b.loop(floor_divide(parts + rounds - 1 - turn, rounds), threaded=True) as place:
            self._one_part(b, loop, copies, rounds * place + turn, (parts, grains, grain))
        with b.aside() as merging:
            for memory, copy in copies.items():
                with b.loop(parts) as part, b.loops(memory.shape) as at:
                    b.store(memory, at, b.load(copy, (part, *at)), add=True)
        b.block += self.vectorised(merging)
        return True

    def _one_part(
        self, b: Builder, loop: For, copies: dict[Memory, Memory], part: Dim, cut: tuple[Dim, Dim, Dim]
    ) -> None:
        assert loop.count is not None
        parts, grains, grain = cut
        first, last = (b.op("floor_divide", edge * grains, parts) for edge in (part, part + 1))
        count = grain * b.op("maximum", last - first, 0)
        if not isinstance(grain, int) or remainder(loop.count, grain) != 0:
            count = b.op("maximum", b.op("minimum", count, loop.count - grain * first), 0)
        with b.aside() as clearing:
            for memory, copy in copies.items():
                with b.loops(memory.shape) as at:
                    b.store(copy, (part, *at), literal(0, memory.dtype))
        b.block += self.vectorised(clearing)
        cells = {memory: b.cell(literal(0, memory.dtype)) for memory in copies if not memory.shape}

        def redirect(s: Statement) -> Block | None:
            if not isinstance(s, (Load, Store)) or s.memory not in copies:
                return None
            return [
                replace(s, memory=cells[s.memory])
                if not s.at
                else replace(s, memory=copies[s.memory], at=(part, *s.at))
            ]

        index = loop_index(count)
        body = [Let(loop.index, "add", (grain * first, symbol(index))), *rewrite(loop.body, redirect)]
        b.emit(replace(loop, index=index, count=count, body=body, backwards=False))
        for memory, cell in cells.items():
            b.store(copies[memory], (part,), b.load(cell))


def _part_count(b: Builder, work: Dim, copied: Dim, grains: Dim, least_part: int) -> Any:
    def least(*counts: Any) -> Any:
        return reduce(lambda p, q: b.op("minimum", p, q), counts)

    threads = b.op("threads", 0)
    plain = least(threads, b.op("floor_divide", work, _FOR_THREAD * copied))
    balanced = least(threads * _PARTS_PER_THREAD, b.op("floor_divide", work, _FOR_BALANCE * copied))
    # Small parts are not balanced, so that each thread keeps its own rows in its cache.
    balanced = least(balanced, b.op("floor_divide", work, _LEAST_PART))
    parts = least(b.op("maximum", plain, balanced), b.op("floor_divide", work, least_part), grains)
    parts = b.op("where", b.op("less", threads, parts), parts - b.op("remainder", parts, threads), parts)
    return b.op("maximum", b.op("where", b.op("equal", threads, 1), 1, parts), 1)
