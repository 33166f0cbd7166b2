"""Moves a check in front of a loop whose iterations would all repeat it."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from gradmend.compiler.backends.loops.builder import Builder
from gradmend.compiler.backends.loops.simplify import in_range
from gradmend.compiler.backends.loops.statements import Block, Check, For, Let, Load, Memory, Statement
from gradmend.compiler.backends.loops.traversal import made_in, needs, rewrite, walk, written_in
from gradmend.compiler.ir.graph import Value
from gradmend.compiler.ir.sizes import minimum


def _repeated(block: Block, unusable: set[Value | Memory]) -> Block:
    """The part of `block` that needs nothing `unusable` and is safe to run without the rest."""
    part: Block = []
    for s in block:
        is_safe = isinstance(s, (Let, Check)) or (isinstance(s, Load) and in_range(s.memory, s.at))
        if not unusable.isdisjoint(needs(s)) or not (is_safe or (isinstance(s, For) and not s.running)):
            unusable.update(made_in([s]))
        else:
            part.append(replace(s, body=_repeated(s.body, unusable)) if isinstance(s, For) else s)
    return part


def hoist_checks(block: Block, assumed: Collection[int]) -> Block:
    """The result defines some values twice, which `simplify` undoes.

    Nothing overtakes an `assumed` check: where one fails, what follows it need not be an error in Python.
    """

    def rule(loop: Statement) -> Block | None:
        if not isinstance(loop, For) or loop.running or loop.count is None:
            return None
        checks = [s for s in walk(loop.body) if isinstance(s, Check)]
        if not checks or any(check.code in assumed for check in checks):
            return None
        repeated = _repeated(loop.body, {loop.index, *written_in(loop.body)})
        if not (moved := {s for s in walk(repeated) if isinstance(s, Check)}):
            return None
        b = Builder()
        # A loop of one turn or none, unlike a branch, can move further out.
        with b.loop(minimum(loop.count, 1)):
            b.block += repeated
        return [*b.block, *rewrite([loop], lambda s: [] if s in moved else None)]

    return rewrite(block, rule)
