"""What each value and memory is computed from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from gradmend.compiler.ir.graph import Value
from gradmend.compiler.native.loops.statements import (
    Block,
    Let,
    Load,
    Memory,
    Store,
    blocks_of,
    made_by,
    needs,
    walk,
    written_by,
)
from gradmend.compiler.primitives.elementwise import ELEMENTWISE

Holder: TypeAlias = "Value | Memory"
Edge: TypeAlias = "tuple[Holder, Holder]"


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
