"""Gives a fixed shape to scratch arrays that are always small, such as a window that the border clips.

They then live on the stack, and lanes that disagree on their sizes can share them.
"""

from __future__ import annotations

import math
from dataclasses import replace

from gradmend.compiler.backends.loops.estimates import constant_bound
from gradmend.compiler.backends.loops.statements import (
    Alloc,
    Block,
    Call,
    Grow,
    Load,
    Memory,
    Product,
    Statement,
    Store,
)
from gradmend.compiler.backends.loops.traversal import needs, rewrite, values_of, walk

_LARGEST = 512


def _padded(memory: Memory) -> Memory | None:
    if not memory.is_local or not values_of(*memory.shape):
        return None
    bounds = [bound for size in memory.shape if (bound := constant_bound(size)) is not None]
    fits = len(bounds) == len(memory.shape) and min(bounds) > 0 and math.prod(bounds) <= _LARGEST
    return replace(memory, shape=tuple(bounds)) if fits else None


def pad_scratch(block: Block) -> Block:
    statements = list(walk(block))
    exact = {each for s in statements if isinstance(s, (Call, Product, Grow)) for each in needs(s)}
    made = (s.memory for s in statements if isinstance(s, Alloc) and s.memory not in exact)
    padded = {memory: larger for memory in made if (larger := _padded(memory))}

    def rule(s: Statement) -> Block | None:
        return (
            [replace(s, memory=padded[s.memory])]
            if isinstance(s, (Alloc, Load, Store)) and s.memory in padded
            else None
        )

    return rewrite(block, rule) if padded else block
