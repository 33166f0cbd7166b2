"""The blocks that are open while a function is traced."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gradmend.compiler.errors import Site
from gradmend.compiler.frontend.tracing.facts import Key
from gradmend.compiler.ir.graph import Block, Value
from gradmend.compiler.ir.sizes import Dim


@dataclass(eq=False)
class Construct:
    """A loop or a branch. The two arms of a branch share one."""

    key: Key
    site: Site | None
    index: Value | None = None
    count: Dim | None = None
    can_stop: bool = False
    # The random generators that it draws from, by id.
    generators: set[int] = field(default_factory=set)
    # Run once the whole construct has been traced, in the region around it.
    afterwards: list[Callable[[], None]] = field(default_factory=list)

    @property
    def is_loop(self) -> bool:
        return self.index is not None


@dataclass(eq=False)
class Region:
    construct: Construct
    depth: int = 0
    opened_at: int = 0
    block: Block = field(default_factory=list)
    is_open: bool = True
    # For a loop: the variables, as (frame, name), that it is ready to see assigned.
    assignable: set[tuple[Any, str]] = field(default_factory=set)
    # What each older variable that is assigned here held before.
    journal: dict[tuple[Any, str], Any] = field(default_factory=dict)
    # Run when its statements are done.
    at_end: list[Callable[[], None]] = field(default_factory=list)
    # For a branch: what its condition is here.
    arm: bool | None = None
    # Expressions that the branch condition shows not to be negative.
    givens: tuple[Dim, ...] = ()
    relies_on_givens: bool = False
    # The `Storage` of each older array that the user's code changes in place, here or deeper, and when it first may.
    written: dict[Any, int] = field(default_factory=dict)

    def finish(self) -> None:
        while self.at_end:
            self.at_end.pop()()
