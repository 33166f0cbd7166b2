"""What each value and memory is computed from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from gradmend.compiler.backends.loops.statements import Block, Call, Let, Load, Memory, Statement, Store
from gradmend.compiler.backends.loops.traversal import blocks_of, made_by, made_in, needs, walk, written_by, written_in
from gradmend.compiler.ir.graph import Value
from gradmend.compiler.ir.ops.elementwise import ELEMENTWISE
from gradmend.compiler.ir.types import CASTS

Holder: TypeAlias = "Value | Memory"
Edge: TypeAlias = "tuple[Holder, Holder]"

_JUMPING = {"floor", "ceil", "rint", "sign", "remainder", "floor_divide", "arctan2", "round_float16", "round_bfloat16"}


def gradient_edges(block: Block) -> Iterator[Edge]:
    """`(source, result)` wherever the result has a derivative with respect to the source."""
    for statement in walk(block):
        match statement:
            case Let(out, name, args) if out.kind == "float":
                for arg, partial in zip(args, ELEMENTWISE[name].partials, strict=True):
                    if partial and isinstance(arg, Value):
                        yield arg, out
            case Load(out, memory) if out.kind == "float":
                yield memory, out
            case Store(memory, _, Value(kind="float") as value):
                yield value, memory
            case Call(_, operands, results, is_differentiable=True):
                yield from ((x, y) for x in operands for y in results if x.kind == y.kind == "float")


def influence_edges(block: Block, control: tuple[Holder, ...] = ()) -> Iterator[Edge]:
    """`(source, result)` wherever the source can change the result at all, if only by deciding whether it is stored."""
    for statement in block:
        sources = needs(statement)
        if changed := written_by(statement):
            yield from ((source, memory) for source in (*sources, *control) for memory in changed)
        elif (made := made_by(statement)) is not None:
            yield from ((source, made) for source in sources)
        for inner in blocks_of(statement):
            yield from influence_edges(inner, (*control, *sources))


def reached(edges: Iterable[Edge], seeds: Iterable[Holder]) -> set[Holder]:
    following: dict[Holder, list[Holder]] = defaultdict(list)
    for source, result in edges:
        following[source].append(result)
    found, pending = set(), list(seeds)
    while pending:
        found.add(current := pending.pop())
        pending += following.pop(current, [])
    return found


def finite_values(block: Block) -> set[Value]:
    """The constants that are known to be finite."""
    found: set[Value] = set()
    for s in walk(block):
        is_cast = isinstance(s, Let) and s.op in CASTS.values() and s.args[0] in found
        if isinstance(s, (Let, Load)) and (is_cast or (isinstance(s, Load) and s.memory.is_finite)):
            found.add(s.out)
    return found


def own_edges(block: Block) -> list[Edge]:
    """The influences that remain when `block` is run again without its stores to memory from outside."""
    inside = made_in(block)
    return [edge for edge in influence_edges(block) if not isinstance(edge[1], Memory) or edge[1] in inside]


def _root_guards(statements: Block) -> set[Value]:
    """The tests for zero with which the library takes the root of a sum of squares. That has a kink, but no jump."""
    users: dict[Holder, list[Statement]] = defaultdict(list)
    for statement in statements:
        for needed in needs(statement):
            users[needed].append(statement)
    guards = set()
    for test in (s for s in statements if isinstance(s, Let) and s.op == "equal"):
        match test.args, users[test.out]:
            case (total, 0.0), [Let(safe, "where", (_, 1.0, guarded)), Let(_, "where", (_, 0.0, Value() as root))]:
                chain = [*users[safe], *users[root]]
                if guarded is total and len(chain) == 2 and isinstance(chain[0], Let) and chain[0].op == "sqrt":
                    guards.update([test.out] if chain[0].out is root else [])
    return guards


def _sums_and_jumps(block: Block) -> tuple[set[Holder], set[Holder]]:
    statements = list(walk(block))
    sums = [s.memory for s in statements if isinstance(s, Store) and s.add and s.memory.kind == "float"]
    jumps = {s.out for s in statements if isinstance(s, Let) and (s.out.kind != "float" or s.op in _JUMPING)}
    return made_in(block).intersection(sums), {*(jumps - _root_guards(statements))}


def decisive_sums(block: Block) -> set[Holder]:
    """Those that a branch, an index or a jump in value hangs on."""
    sums, jumps = _sums_and_jumps(block)
    return sums & reached((edge[::-1] for edge in own_edges(block)), jumps)


def may_decide_otherwise(block: Block) -> bool:
    """Whether a branch, an index or a jump in value hangs on a sum, which a copy may add in another order."""
    sums, jumps = _sums_and_jumps(block)
    # One that feeds only a check is harmless, since such a copy checks nothing.
    return not written_in(block).isdisjoint(reached(influence_edges(block), reached(own_edges(block), sums) & jumps))
