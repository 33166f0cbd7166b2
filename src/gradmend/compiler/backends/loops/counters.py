"""Turns a counter that a loop steps by a fixed amount into a function of the index, which frees the iterations."""

from __future__ import annotations

from dataclasses import replace

from gradmend.compiler.backends.loops.builder import Builder
from gradmend.compiler.backends.loops.statements import Block, For, Let, Load, Statement, Store, as_dim
from gradmend.compiler.backends.loops.traversal import made_in, rewrite, values_of, walk
from gradmend.compiler.ir.sizes import Dim, symbol


def _steps(loop: For) -> list[Store]:
    inside = made_in([loop])
    stores = [s for s in walk(loop.body) if isinstance(s, Store) and s.memory.kind == "int" and s.memory.is_cell]
    return [
        store
        for store in stores
        if store.add and store in loop.body and inside.isdisjoint([store.memory, *values_of(store.value)])
        if sum(other.memory is store.memory for other in stores) == 1
    ]


def _reading(block: Block, step: Store, value: Dim) -> Block:
    return rewrite(
        block, lambda s: [Let(s.out, "add", (value, 0))] if isinstance(s, Load) and s.memory is step.memory else None
    )


def _solved(loop: Statement) -> Block | None:
    if not isinstance(loop, For) or loop.running or loop.count is None or not (steps := _steps(loop)):
        return None
    b, step = Builder(), steps[0]
    size, place = as_dim(step.value), loop.body.index(step)
    value = b.load(step.memory) + size * symbol(loop.index)
    body = _reading(loop.body[:place], step, value) + _reading(loop.body[place + 1 :], step, value + size)
    freed = replace(loop, body=body)
    b.block += _solved(freed) or [freed]
    b.store(step.memory, (), size * loop.count, add=True)
    return b.block


def solve_counters(block: Block) -> Block:
    return rewrite(block, _solved)
