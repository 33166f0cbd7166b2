"""A loop whose body is being traced, and a variable that it assigns."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from gradmend.compiler.frontend.tracing.aliasing import Copy
from gradmend.compiler.frontend.tracing.branches import Truth, Variable
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.cells import Cell, storages_in
from gradmend.compiler.frontend.tracing.frames import Frame
from gradmend.compiler.frontend.tracing.regions import Construct, Region
from gradmend.compiler.frontend.tracing.storage import Storage
from gradmend.compiler.ir import sizes
from gradmend.compiler.ir.graph import Value
from gradmend.compiler.ir.sizes import Dim
from gradmend.compiler.ir.types import INT

SHORT = 16
ROUNDS = "rounds"


@dataclass
class Body:
    """What a loop runs. `step` takes the number of the iteration."""

    frame: Frame
    step: Callable[[Dim], None]
    # The variables that its text assigns, given the present values of all.
    assigned: Callable[[], list[Variable]]
    can_stop: bool = False
    # A `while` loop's condition.
    test: Callable[[], Truth] | None = None
    none_before_peeling: set[Variable] = field(default_factory=set)


class OpenLoop:
    region: Region

    def __init__(self, body: Body, count: Dim | None, peeled: int, enters: Truth = True) -> None:
        b = builder()
        # The rounds that a `while` loop is taken to run, until running ahead has checked that. Zero if none can be.
        self.rounds: int | None = b.facts.get(ROUNDS, b.key) if count is None and not body.can_stop else 0
        count = self.rounds or count
        self.body, self.count, self.peeled, self.enters = body, count, peeled, enters
        self.can_stop = body.can_stop or (body.test is not None and not self.rounds)
        self.none_before_peeling = body.none_before_peeling
        self.outer = b.region
        self.counter = Value((), INT, 0, None if count is None else count - 1)
        self.index = sizes.symbol(self.counter)
        self.construct = Construct(b.key, b.site, self.counter, count, self.can_stop)
        self.surely_runs = enters is True and (count is None or b.proves(1, count))
        self.is_short = count is not None and sizes.at_most(count + peeled, SHORT) and isinstance(count, int)
        self.copies: list[Copy] = []
        self.results: dict[Copy, list[Storage]] = {}
        self._running: Cell | None = None
        self._trips: Cell | None = None
        self._returned: Callable[[], None] | None = None

    def trips(self) -> Dim:
        """After the loop: how many iterations began."""
        if self._trips is None:
            assert self.count is not None
            return self.count
        count: Dim = self._trips.load()
        return count

    @contextmanager
    def not_a_read(self, value: Any) -> Iterator[None]:
        """For what is copied ahead of the loop, though only now."""
        times = {storage: storage.read_at for storage in storages_in(value)}
        yield
        for storage, time in times.items():
            storage.read_at = time


class LoopVariable:
    def __init__(self, loop: OpenLoop, frame: Frame, name: str) -> None:
        self.loop, self.frame, self.name = loop, frame, name

    def key(self, what: str) -> tuple[Any, ...]:
        return (what, self.loop.construct.key, self.frame.key, self.name)
