"""Whether the iterations of a loop can meet in a buffer."""

from __future__ import annotations

from collections.abc import Sequence

from gradmend.compiler.ir.bounds import upper_bound
from gradmend.compiler.ir.graph import Block, Loop, Op, Span, Value, walk, written_by
from gradmend.compiler.ir.sizes import Dim, at_most, linear_in, symbol, values_in


def defined_in(block: Block) -> set[Value]:
    made: set[Value] = set()
    for node in walk(block):
        made.update(node.results if isinstance(node, Op) else (node.index,) if isinstance(node, Loop) else ())
    return made


def accesses(block: Block) -> dict[Value, list[Op]]:
    """The reads and writes, in program order, of each buffer that `block` changes and does not make."""
    found: dict[Value, list[Op]] = {}
    for node in walk(block):
        if isinstance(node, Op) and node.name != "alloc" and node.operands and node.operands[0].is_buffer:
            found.setdefault(node.operands[0], []).append(node)
    own = defined_in(block)
    return {buffer: ops for buffer, ops in found.items() if buffer not in own and any(map(written_by, ops))}


def place_of(op: Op) -> set[Value]:
    """The values that decide which elements a load, store, gather or scatter touches."""
    if "index" not in op.params:
        return set(op.operands[1 if op.name == "gather" else 2 :])
    parts = (part for entry in op.params["index"] for part in (entry if isinstance(entry, Span) else (entry,)))
    return {value for part in parts for value in values_in(part)}


def is_independent(loop: Loop, ops: Sequence[Op]) -> bool:
    """Whether no iteration touches an element that another one writes. False means "not known".

    `ops` are the accesses to one buffer.
    """
    if any("index" not in op.params for op in ops):
        return False
    varying = defined_in([loop])
    regions = {op.params["index"]: [_Reach(entry, loop.index, varying) for entry in op.params["index"]] for op in ops}
    written = {op.params["index"] for op in ops if written_by(op)}
    return all(
        any(a.never_meets(b) for a, b in zip(regions[index], other, strict=True))
        for index in written
        for other in regions.values()
    )


class _Reach:
    """What one iteration can touch along an axis: from `low` to `high`, both in terms of the loop's index."""

    def __init__(self, entry: Dim | Span, index: Value, varying: set[Value]) -> None:
        start, step, size = entry if isinstance(entry, Span) else (entry, 1, 1)
        first, last = (start, start + step * (size - 1))[:: 1 if step > 0 else -1]
        self.index = index
        self.varying = varying
        parts = linear_in(start, index)
        self.slope = parts[0] if parts is not None and varying.isdisjoint(values_in(parts[0])) else 0
        self.whole = self._between(first, last)
        self.offsets = self._between(first - self.slope * symbol(index), last - self.slope * symbol(index))

    def _between(self, first: Dim, last: Dim) -> tuple[Dim, Dim] | None:
        low, high = (upper_bound(dim, lambda value: value not in self.varying) for dim in (-first, last))
        return None if low is None or high is None else (-low, high)

    def never_meets(self, other: _Reach) -> bool:
        if self.whole and other.whole:
            (a, b), (c, d) = self.whole, other.whole
            if at_most(b + 1, c) or at_most(d + 1, a):
                return True
        if self.slope != other.slope or self.slope == 0 or not (self.offsets and other.offsets):
            return False
        (a, b), (c, d) = self.offsets, other.offsets
        return any(at_most(b - c + 1, gap) and at_most(d - a + 1, gap) for gap in (self.slope, -self.slope))
