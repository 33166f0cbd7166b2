"""Arrays whose every element is written before anything reads it need no filling and carry nothing over."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from itertools import pairwise, product

from gradmend.compiler.backends.loops.statements import Alloc, Block, For, Grow, Load, Memory, Statement, Store
from gradmend.compiler.backends.loops.traversal import made_in, needs, walk, with_blocks
from gradmend.compiler.ir.sizes import Dim, floor_divide, linear_in, minimum, symbol


def _are_strips(outer: For, inner: For, place: Dim, size: Dim) -> bool:
    """Whether the two loops take `place` once through `size`, as those of `in_strips` do."""
    length, rest = linear_in(place, outer.index) or (0, 0)
    if not isinstance(length, int) or length < 1 or rest != symbol(inner.index):
        return False
    counts = floor_divide(size + length - 1, length), minimum(length, size - length * symbol(outer.index))
    return (outer.count, inner.count) == counts


def _covering_store(
    statement: Statement, memory: Memory, part: int | None = None, loops: tuple[For, ...] = ()
) -> Store | None:
    """The store that `statement` runs exactly once for each element of `memory`, or of one `part` of its last axis."""
    if isinstance(statement, For) and not statement.running:
        found = (_covering_store(inner, memory, part, (*loops, statement)) for inner in statement.body)
        return next(filter(None, found), None)
    if not isinstance(statement, Store) or statement.memory is not memory:
        return None
    axes = list(zip(statement.at, memory.shape, strict=True))
    if part is not None and axes.pop()[0] != part:
        return None
    axes = [axis for axis in axes if axis != (0, 1)]
    ranges: dict[For, tuple[Dim, Dim | None]] = {loop: (symbol(loop.index), loop.count) for loop in loops}
    for (outer, inner), (place, size) in product(pairwise(loops), axes):
        if _are_strips(outer, inner, place, size):
            ranges[outer] = ranges[inner] = place, size
    covers = len(axes) == len(set(ranges.values())) and set(axes) == set(ranges.values())
    return statement if covers else None


def _covering_stores(statement: Statement, memory: Memory, count: int) -> list[Store]:
    """That many stores, or none. The real and the imaginary parts of an array have one each."""
    parts = range(count) if count == 2 and memory.shape[-1] == 2 else [None]
    stores = list(filter(None, (_covering_store(statement, memory, part) for part in parts)))
    return stores if len(stores) == count else []


def _filling(statement: Statement) -> Store | None:
    body = [statement]
    while len(body) == 1 and isinstance(body[0], For):
        body = body[0].body
    if not body or not isinstance(first := body[0], Store) or not first.at:
        return None
    stores = _covering_stores(statement, first.memory, len(body))
    return first if stores and all(not store.add and store.value == first.value for store in stores) else None


def without_needless_fills(block: Block) -> Block:
    fills: dict[Memory, tuple[Statement, Store]] = {}
    changes: dict[Statement, Block] = {}
    for statement in block:
        touches = [s for s in walk([statement]) if isinstance(s, (Load, Store, Grow)) and s.memory in fills]
        for memory in {touch.memory for touch in touches}:
            loop, fill = fills.pop(memory)
            stores = _covering_stores(statement, memory, sum(touch.memory is memory for touch in touches))
            if stores and all(not store.add or fill.value == 0 for store in stores):
                changes[loop] = []
                changes.update((store, [replace(store, add=False)]) for store in stores)
        if found := _filling(statement):
            fills[found.memory] = statement, found

    def changed(statements: Block) -> Block:
        return [new for old in statements for new in changes.get(old, [with_blocks(old, changed)])]

    return [with_blocks(statement, without_needless_fills) for statement in (changed(block) if changes else block)]


def _overwritten_first(loop: For) -> set[Memory]:
    """The memory that each iteration writes in full before it does anything else with it."""
    seen: set[Memory] = set()
    found = set()
    for statement in loop.body:
        uses = Counter(used for s in walk([statement]) for used in needs(s) if isinstance(used, Memory))
        for memory in uses.keys() - seen:
            if uses[memory] == 1 and (store := _covering_store(statement, memory)) and not store.add:
                found.add(memory)
        seen.update(uses)
    return found


def _reads(block: Block) -> Counter[Memory]:
    return Counter(m for s in walk(block) if not isinstance(s, Store) for m in needs(s) if isinstance(m, Memory))


def privatise(block: Block) -> Block:
    """With scratch memory made inside the loop that reuses it, so that the iterations do not seem to share it."""
    reads = _reads(block)
    homes: dict[Memory, For] = {}
    for loop in (s for s in walk(block) if isinstance(s, For)):
        if scratch := _overwritten_first(loop) - made_in(loop.body):
            inside = _reads(loop.body)
            homes |= {memory: loop for memory in scratch if memory.is_local and inside[memory] == reads[memory]}

    def moved(statements: Block, within: frozenset[Memory]) -> Block:
        result: Block = []
        for s in statements:
            if isinstance(s, (Alloc, Store)) and s.memory in homes and s.memory not in within:
                continue
            if isinstance(s, For):
                own = [memory for memory in reads if homes.get(memory) is s]
                result.append(replace(s, body=[*map(Alloc, own), *moved(s.body, within.union(own))]))
            else:
                result.append(with_blocks(s, lambda inner: moved(inner, within)))
        return result

    homes = {memory: loop for memory, loop in homes.items() if reads[memory]}
    return moved(block, frozenset()) if homes else block
