"""Finds the sums and running extremes that are written as a load, an operation and a store."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any, TypeAlias

from gradmend.compiler.backends.loops.builder import Builder
from gradmend.compiler.backends.loops.products import as_products
from gradmend.compiler.backends.loops.simplify import distinct, in_range, prune
from gradmend.compiler.backends.loops.statements import (
    Block,
    For,
    Grow,
    If,
    Let,
    Load,
    Memory,
    Position,
    Scalar,
    Statement,
    Store,
    literal,
    use,
)
from gradmend.compiler.backends.loops.traversal import made_in, rewrite, values_of, walk, with_blocks, written_in
from gradmend.compiler.ir.graph import Value
from gradmend.compiler.ir.sizes import Sym, linear_in

_LONGEST_SUM, _MOST_LOADS = 8, 32

# The latest loads that still tell their memory's contents.
Current: TypeAlias = "dict[Memory, tuple[Load, ...]]"


class _Updates:
    def __init__(self, block: Block) -> None:
        self.lets = {s.out: s for s in walk(block) if isinstance(s, Let)}

    def rewritten(self, block: Block, current: Current, loads: Counter[Memory]) -> Block:
        """`loads` counts those of the innermost loop around `block`."""
        b, current = Builder(), dict(current)
        for statement in block:
            if isinstance(statement, Load):
                current[statement.memory] = (*current.get(statement.memory, ())[-_MOST_LOADS:], statement)
            if isinstance(statement, For):
                counted = Counter(s.memory for s in walk(statement.body) if isinstance(s, Load))
                b.emit(replace(statement, body=self.rewritten(statement.body, {}, counted)))
            elif not isinstance(statement, Store) or statement.add or not self._update(b, statement, current, loads):
                b.emit(with_blocks(statement, lambda inner: self.rewritten(inner, current, loads)))
            for changed in written_in([statement]):
                current.pop(changed, None)
        return b.block

    def _update(self, b: Builder, store: Store, current: Current, loads: Counter[Memory]) -> bool:
        olds = [load.out for load in current.get(store.memory, ()) if load.at == store.at]
        for old in olds if loads[store.memory] and not store.memory.keeps_order else ():
            # Regrouping a longer sum is left to memory that the loop only adds to.
            term = self._term(b, store.value, old, _LONGEST_SUM if loads[store.memory] == 1 else 1)
            if term is not None:
                b.store(store.memory, store.at, term, add=True)
                return True
            if choice := self._choice(b, store.value, old):
                with b.when(choice[0]):
                    b.store(store.memory, store.at, choice[1])
                return True
        return False

    def _term(self, b: Builder, value: Scalar, old: Value, depth: int) -> Any:
        """`value - old`, if that can be had by leaving `old` out of a sum."""
        if isinstance(value, Sym):
            parts = linear_in(value, old)
            return parts[1] if parts and parts[0] == 1 else None
        if old.kind != "float" or not isinstance(value, Value):
            return None
        if value is old:
            return literal(0, old.dtype)
        let = self.lets.get(value)
        if let is None or not depth:
            return None
        if let.op == "where":
            sides = [self._term(b, side, old, depth - 1) for side in let.args[1:]]
            return None if None in sides else b.op("where", let.args[0], *sides)
        for kept, other in {"add": (let.args, let.args[::-1]), "subtract": (let.args,)}.get(let.op, ()):
            if kept is old:
                return other if let.op == "add" else b.op("negative", other)
            if (rest := self._term(b, kept, old, depth - 1)) is not None:
                return b.op(let.op, rest, other)
        return None

    def _choice(self, b: Builder, value: Scalar, old: Value) -> tuple[Scalar, Scalar] | None:
        """`(condition, new)` if `value` is `new` under that condition and `old` otherwise."""
        let = next((self.lets[out] for out in values_of(value) if out in self.lets and use(out) == value), None)
        choices = ("where", "maximum", "minimum") if old.kind == "float" else ("where",)
        if let is None or let.op not in choices or use(old) not in let.args[-2:]:
            return None
        first, second = let.args[-2:]
        keeps_first = first == use(old)
        new = second if keeps_first else first
        if let.op == "where":
            return (b.op("logical_not", let.args[0]) if keeps_first else let.args[0]), new
        beats = b.op("less" if keeps_first else "less_equal", *((old, new) if let.op == "maximum" else (new, old)))
        return b.op("logical_or", beats, b.op("not_equal", new, new)), new


def select_without_branches(block: Block) -> Block:
    """With a branch that only picks among values as `where`, which shows when it picks the old one."""

    def rule(branch: Statement) -> Block | None:
        if not isinstance(branch, If):
            return None
        then, otherwise = (
            {s.memory: s.value for s in arm if isinstance(s, Store) and not s.add and s.memory.is_cell}
            for arm in (branch.then, branch.otherwise)
        )
        if then.keys() != otherwise.keys() or 2 * len(then) != len(branch.then) + len(branch.otherwise):
            return None
        b = Builder()
        for cell, value in then.items():
            b.store(cell, (), b.op("where", branch.condition, value, otherwise[cell]))
        return b.block

    return rewrite(block, rule)


def find_updates(block: Block) -> Block:
    """With `m = m + x` as an adding store and `m = max(m, x)` as a store under a branch."""
    return prune(_Updates(block).rewritten(block, {}, Counter()))


def _fixed_elements(loop: For) -> dict[tuple[Memory, Position], bool]:
    """The array elements that `loop` keeps updating, and for each whether it is only added to."""
    inside = made_in([loop])
    touches: dict[Memory, list[Load | Store]] = {}
    for s in walk(loop.body):
        if isinstance(s, (Load, Store)) and s.at and s.memory not in inside:
            touches.setdefault(s.memory, []).append(s)
    grown = {s.memory for s in walk(loop.body) if isinstance(s, Grow)}
    found = {}
    for memory, group in touches.items():
        places = list(dict.fromkeys(s.at for s in group))
        if memory in grown or not any(isinstance(s, Store) for s in group):
            continue
        fixed = [at for at in places if not inside.intersection(values_of(*at)) and in_range(memory, at)]
        adds = all(isinstance(s, Store) and s.add for s in group)
        if adds or (fixed == places and all(distinct(p, q) for n, p in enumerate(places) for q in places[:n])):
            found.update({(memory, at): adds for at in fixed})
    return found


def promote(block: Block) -> Block:
    """With each array element that a loop keeps updating held in a cell for the length of that loop."""
    b = Builder()
    for statement in block:
        if as_products(statement):
            b.emit(statement)
            continue
        elements = _fixed_elements(statement) if isinstance(statement, For) else {}
        cells = {key: b.cell(literal(0, key[0].dtype) if adds else b.load(*key)) for key, adds in elements.items()}

        def redirect(s: Statement, cells: dict[tuple[Memory, Position], Memory] = cells) -> Block | None:
            if isinstance(s, (Load, Store)) and (s.memory, s.at) in cells:
                return [replace(s, memory=cells[s.memory, s.at], at=())]
            return None

        (changed,) = rewrite([statement], redirect) if cells else [statement]
        b.emit(with_blocks(changed, promote) if isinstance(changed, (For, If)) else changed)
        for key, cell in cells.items():
            b.store(*key, b.load(cell), add=elements[key])
    return b.block
