"""Walks over statements: what they use, make and write, and copies of them with parts changed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

from gradmend.compiler.backends.loops.statements import (
    Alloc,
    Block,
    Call,
    Check,
    For,
    Grow,
    If,
    Let,
    Load,
    Memory,
    Product,
    Scalar,
    Statement,
    Store,
)
from gradmend.compiler.ir.graph import Value
from gradmend.compiler.ir.sizes import (
    Dim,
    Sym,
    substitute,
    values_in,
)


@lru_cache(maxsize=4096)
def _values_in(dim: Sym) -> tuple[Value, ...]:
    return tuple(values_in(dim))


def values_of(*scalars: Scalar | None) -> list[Value]:
    found: list[Value] = []
    for scalar in scalars:
        if isinstance(scalar, Value):
            found.append(scalar)
        elif isinstance(scalar, Sym):
            found += _values_in(scalar)
    return found


def blocks_of(statement: Statement) -> tuple[Block, ...]:
    if isinstance(statement, For):
        return (statement.body,)
    return (statement.then, statement.otherwise) if isinstance(statement, If) else ()


def walk(block: Block) -> list[Statement]:
    """Every statement at any depth, each before those inside it."""
    found: Block = []
    _gather(block, found)
    return found


def _gather(block: Block, found: Block) -> None:
    for statement in block:
        found.append(statement)
        if type(statement) is For:
            _gather(statement.body, found)
        elif type(statement) is If:
            _gather(statement.then, found)
            _gather(statement.otherwise, found)


def needs(statement: Statement) -> list[Value | Memory]:
    """What must be in scope for the statement itself, not counting its blocks."""
    match statement:
        case Let(args=args):
            return [*values_of(*args)]
        case Load(memory=memory, at=at):
            return [memory, *values_of(*at, *memory.shape[1:])]
        case Store(memory=memory, at=at, value=value):
            return [memory, *values_of(value, *at, *(memory.shape if statement.is_streamed else memory.shape[1:]))]
        case Alloc(memory=memory):
            return [*values_of(*memory.shape)]
        case Grow(memory=memory, rows=rows):
            return [memory, *values_of(rows, *memory.shape[1:])]
        case Call(operands=operands, results=results):
            return [*operands, *results, *values_of(*(size for each in (*operands, *results) for size in each.shape))]
        case Product(sizes=sizes, matrices=matrices):
            return [*(x.memory for x in matrices), *values_of(*sizes, *(dim for x in matrices for dim in x[1:]))]
        case For(running=running):
            return [*values_of(statement.count), *([running] if running else [])]
        case Check(holds=condition) | If(condition=condition):
            return [*values_of(condition)]


def made_by(statement: Statement) -> Value | Memory | None:
    if isinstance(statement, (Let, Load)):
        return statement.out
    if isinstance(statement, For):
        return statement.index
    return statement.memory if isinstance(statement, Alloc) else None


def made_in(block: Block) -> set[Value | Memory]:
    return {made for made in map(made_by, walk(block)) if made is not None}


def free_in(block: Block) -> dict[Value | Memory, None]:
    """What `block` takes from outside, in order of first use."""
    free: dict[Value | Memory, None] = {}
    made = set()
    for statement in block:
        used = needs(statement)
        for inner in blocks_of(statement):
            used += [each for each in free_in(inner) if each is not made_by(statement)]
        free.update((each, None) for each in used if each not in made)
        if not isinstance(statement, For):
            made.add(made_by(statement))
    return free


def written_by(statement: Statement) -> tuple[Memory, ...]:
    if isinstance(statement, (Store, Grow)):
        return (statement.memory,)
    if isinstance(statement, Product):
        return (statement.target.memory,)
    return statement.results if isinstance(statement, Call) else ()


def written_in(block: Block) -> set[Memory]:
    return {memory for statement in walk(block) for memory in written_by(statement)}


def loaded_in(block: Block) -> set[Memory]:
    loaded: set[Memory] = set()
    for s in walk(block):
        if isinstance(s, Load):
            loaded.add(s.memory)
        elif isinstance(s, For) and s.running:
            loaded.add(s.running)
        elif isinstance(s, Product):
            loaded |= {s.left.memory, s.right.memory}
    return loaded


def has_loop(block: Block) -> bool:
    return any(isinstance(statement, For) for statement in walk(block))


def with_blocks(statement: Statement, change: Callable[[Block], Block]) -> Statement:
    if isinstance(statement, For):
        return replace(statement, body=change(statement.body))
    if isinstance(statement, If):
        return If(statement.condition, change(statement.then), change(statement.otherwise))
    return statement


def rewrite(block: Block, rule: Callable[[Statement], Block | None]) -> Block:
    """`block` with each statement, innermost first, replaced by what `rule` gives. None keeps it."""
    result: Block = []
    for original in block:
        statement = with_blocks(original, lambda inner: rewrite(inner, rule))
        replacement = rule(statement)
        result += [statement] if replacement is None else replacement
    return result


def reindexed(block: Block, index: Value, place: Dim) -> Block:
    """With `place` written out for `index`, so that addresses stay open to analysis. No count or shape may use it."""

    def new(scalar: Any) -> Any:
        return substitute(scalar, {index: place}) if isinstance(scalar, Sym) else scalar

    def rule(s: Statement) -> Block | None:
        match s:
            case Let(args=args):
                return [replace(s, args=tuple(map(new, args)))]
            case Load(at=at):
                return [replace(s, at=tuple(map(new, at)))]
            case Store(at=at, value=value):
                return [replace(s, at=tuple(map(new, at)), value=new(value))]
        return None

    return rewrite(block, rule)
