"""What differs between iterations of a loop that run side by side."""

from __future__ import annotations

from gradmend.compiler.backends.loops.statements import (
    Alloc,
    Block,
    Call,
    For,
    Grow,
    Let,
    Load,
    Memory,
    Product,
    Statement,
    Store,
)
from gradmend.compiler.backends.loops.traversal import blocks_of, made_in, needs, values_of, walk
from gradmend.compiler.ir.graph import Value
from gradmend.compiler.ir.sizes import Dim, linear_in


class Lanes:
    def __init__(self, loop: For) -> None:
        self.loop = loop
        self.inside = made_in(loop.body)
        # The values, and the memory made inside, that the iterations cannot share.
        self.varying: set[Value | Memory] = {loop.index}
        self._depths: dict[Memory, int] = {}
        known = 0
        while known < len(self.varying):
            known = len(self.varying)
            self._spread(loop.body, 0)

    def _spread(self, block: Block, depth: int) -> None:
        """`depth` counts the enclosing branches and loops on which the iterations disagree."""
        for statement in block:
            varies = self.varies(statement)
            match statement:
                case Alloc(memory):
                    self._depths[memory] = depth
                case Let(out) | Load(out) if varies:
                    self.varying.add(out)
                case Call(results=results) if varies:
                    self.varying.update(results)
                case Store(memory) if memory in self.inside and (varies or depth > self._depths[memory]):
                    self.varying.add(memory)
            for inner in blocks_of(statement):
                self._spread(inner, depth + varies)

    def varies(self, statement: Statement) -> bool:
        return not self.varying.isdisjoint(needs(statement))

    def split(self, place: Dim) -> tuple[Dim, Dim] | None:
        """`(slope, rest)` with `place == slope * index + rest`, where the iterations agree on both."""
        parts = linear_in(place, self.loop.index)
        return parts if parts and self.varying.isdisjoint(values_of(*parts)) else None

    def fit_in_vectors(self) -> bool:
        """They must agree on the shapes of their arrays, and call nothing."""
        if any(isinstance(s, (Call, Product)) for s in walk(self.loop.body)):
            return False
        shaped = (s.memory for s in walk(self.loop.body) if isinstance(s, (Alloc, Grow)))
        return all(self.varying.isdisjoint(values_of(*memory.shape)) for memory in shaped)
