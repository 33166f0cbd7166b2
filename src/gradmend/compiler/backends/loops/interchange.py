"""Moves the loop that walks along rows to the inside of a nest that only adds, as the gradient of a product does.

Each total that does not change along a row then stays in a register, and its lanes are added up once.
"""

from __future__ import annotations

from dataclasses import replace

from gradmend.compiler.backends.loops.estimates import trips
from gradmend.compiler.backends.loops.products import as_products
from gradmend.compiler.backends.loops.statements import Block, For, Let, Load, Statement, Store
from gradmend.compiler.backends.loops.traversal import loaded_in, made_in, values_of, with_blocks, written_in

_SHORTEST_ROW = 16


def _perfect_nest(loop: For) -> tuple[list[For], Block] | None:
    """The loops inside `loop`, and all other statements, if those can go into the innermost one."""
    if loop.running or not loop.body:
        return None
    *before, last = loop.body
    if not isinstance(last, For):
        only_adds = all(isinstance(s, (Let, Load)) or (isinstance(s, Store) and s.add) for s in loop.body)
        return ([], loop.body) if only_adds else None
    inner = _perfect_nest(last) if all(isinstance(s, (Let, Load)) for s in before) else None
    return inner and ([last, *inner[0]], [*before, *inner[1]])


def _sunk(loop: For) -> For | None:
    loops, body = _perfect_nest(loop) or ([], [])
    if not loops or trips(loop) < _SHORTEST_ROW or written_in(body) & loaded_in(body):
        return None
    if not made_in([loop]).isdisjoint(values_of(*(each.count for each in loops))):
        return None
    accesses = [s for s in loops[-1].body if isinstance(s, (Load, Store))]
    moving = [s for s in accesses if loop.index in values_of(*s.at)]
    walks_rows = moving and not any(loop.index in values_of(*s.at[:-1]) for s in moving)
    totals = [s for s in accesses if isinstance(s, Store) and s not in moving and loops[-1].index in values_of(*s.at)]
    if not walks_rows or not totals:
        return None
    nest = replace(loop, body=body)
    for outer in reversed(loops):
        nest = replace(outer, body=[nest])
    return nest


def interchange(block: Block) -> Block:
    def changed(s: Statement) -> Statement:
        return s if as_products(s) else (isinstance(s, For) and _sunk(s)) or with_blocks(s, interchange)

    return list(map(changed, block))
