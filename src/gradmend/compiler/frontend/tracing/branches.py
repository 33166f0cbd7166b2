"""Branches on data. Both arms are traced, and what they assign is merged."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from gradmend.compiler.frontend.tracing.appending import joined_on, last_piece
from gradmend.compiler.frontend.tracing.array_layouts import layout_of
from gradmend.compiler.frontend.tracing.arrays import StagedArray
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.cells import Cell, copied_from, note_aliases, storages_in, viewed_by
from gradmend.compiler.frontend.tracing.chains import Chain
from gradmend.compiler.frontend.tracing.facts import CannotRoll
from gradmend.compiler.frontend.tracing.frames import Frame, InMemory, value_of
from gradmend.compiler.frontend.tracing.layouts import Layout, Mismatch, join
from gradmend.compiler.frontend.tracing.lists import Listed
from gradmend.compiler.frontend.tracing.regions import Construct, Region
from gradmend.compiler.frontend.tracing.values import UNBOUND, Deferred, Expired, is_same, is_scalar, peeked, resolved
from gradmend.compiler.ir.graph import Branch, Op, Value
from gradmend.compiler.ir.ops.elementwise import ELEMENTWISE

# A bool, or a traced one.
Truth = Any
Variable = tuple[Frame, str]

_FREE_TO_RUN = {*ELEMENTWISE, "const", "size", "load"}
_MOST_SPECULATED_OPS = 24


@dataclass
class _Arm:
    region: Region
    result: Any
    assigned: dict[Variable, Any]

    @contextmanager
    def reopened(self) -> Iterator[None]:
        """With its variables as it left them, because a list's length and an object's fields are among those."""
        outside = {(frame, name): frame.entry(name) for frame, name in self.assigned}
        _install(self.assigned)
        try:
            with builder().reopened(self.region):
                yield
        finally:
            _install(outside)


def _install(entries: dict[Variable, Any]) -> None:
    for (frame, name), entry in entries.items():
        frame.entries[name] = entry


def _unless_detoured(condition: Truth) -> Truth:
    b = builder()
    return condition if isinstance(condition, bool) else b.detours.get(b.key, condition)


def branch(condition: Truth, then: Callable[[], Any], otherwise: Callable[[], Any] = lambda: None) -> None:
    """`if condition: then() else: otherwise()`."""
    if isinstance(condition := _unless_detoured(condition), bool):
        (then if condition else otherwise)()
    else:
        _Merger(condition, then, otherwise).finish(wants_result=False)


def choose(condition: Truth, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """`then() if condition else otherwise()`."""
    if isinstance(condition := _unless_detoured(condition), bool):
        return (then if condition else otherwise)()
    return _Merger(condition, then, otherwise).finish(wants_result=True)


class _Merger:
    def __init__(self, condition: StagedArray, then: Callable[[], Any], otherwise: Callable[[], Any]) -> None:
        b = builder()
        self.condition = condition
        self.tested = condition.read()
        self.construct = Construct(b.key, b.site)
        self.arms = [self._trace(*arm) for arm in zip((True, False), (then, otherwise), condition.implies, strict=True)]

    def _trace(self, holds: bool, action: Callable[[], Any], givens: tuple[Any, ...]) -> _Arm:
        b = builder()
        place = b.node, b.site
        with b.inside(self.construct) as region:
            region.arm, region.givens = holds, givens
            result = action()
            region.finish()
        b.node, b.site = place
        assigned = {(frame, name): frame.entry(name) for frame, name in region.journal}
        _install(region.journal)
        return _Arm(region, result, assigned)

    def finish(self, wants_result: bool) -> Any:
        results = [arm.result for arm in self.arms]
        if wants_result and self._can_speculate():
            return self._selected(results)
        variables = {**self.arms[0].assigned, **self.arms[1].assigned}
        merged = {variable: self._merged_variable(*variable) for variable in variables}
        result = self._merged(results) if wants_result else lambda: None
        b = builder()
        b.region.block.append(Branch(self.tested, self.arms[0].region.block, self.arms[1].region.block, b.site))
        for finish in self.construct.afterwards:
            finish()
        for (frame, name), entry in merged.items():
            frame.set(name, entry())
        return result()

    def _merged_variable(self, frame: Frame, name: str) -> Callable[[], Any]:
        """Gives what makes the variable's entry, once the branch is in its block."""
        b = builder()
        entries = [peeked(arm.assigned.get((frame, name), frame.entry(name))) for arm in self.arms]
        if is_same(*entries):
            return lambda: entries[0]
        key = ("read after", self.construct.key, frame.key, name)
        if any(isinstance(entry, Deferred) or entry is UNBOUND for entry in entries) and not b.facts.get(*key):
            # Most such variables are scratch that nothing reads again.
            return lambda: Expired(lambda: b.facts.restart_with(*key))
        entries = [resolved(entry) for entry in entries]
        memory = next((entry for entry in entries if isinstance(entry, InMemory) and entry.home.is_open), None)
        if memory is not None and self._stored_in(memory, entries):
            return lambda: memory
        try:
            return self._merged(entries)
        except Mismatch as mismatch:
            reason, site = f"`{name}`: {mismatch.reason}", self.construct.site
            return lambda: Expired(lambda: CannotRoll(reason, site))

    def _stored_in(self, memory: InMemory, entries: list[Any]) -> bool:
        for arm, entry in zip(self.arms, entries, strict=True):
            if entry is not memory:
                with arm.reopened():
                    if not memory.accepts(value := value_of(entry)):
                        return False
                    memory.store(value)
        return True

    def _in_each_arm(self, action: Callable[[Any], Any], values: list[Any]) -> list[Any]:
        results = []
        for arm, value in zip(self.arms, values, strict=True):
            try:
                with arm.reopened():
                    results.append(action(value))
            except CannotRoll as error:
                raise Mismatch(error.reason) from None
        return results

    def _merged(self, entries: list[Any]) -> Callable[[], Any]:
        if is_same(*entries):
            return lambda: entries[0]
        values = self._in_each_arm(value_of, entries)
        if {type(each) for each in values} in ({Chain}, {Chain, Listed}):
            builder().facts.ask_for_chains([each.key for each in values])
        place, stored = self._appended(values) or (None, values)
        cell = Cell(join(*self._in_each_arm(layout_of, stored)))
        self._in_each_arm(cell.store, stored)
        originals = [each for found in self._in_each_arm(lambda v: list(storages_in(v)), values) for each in found]

        def load() -> Any:
            value = cell.load() if place is None else joined_on(*place, cell.load())
            note_aliases(value, originals)
            return value

        return load

    def _appended(self, values: list[Any]) -> tuple[tuple[Value, int], list[StagedArray]] | None:
        """Where both arms append to one array, only the pieces are merged, so a loop sees that it grows evenly."""
        first, second = self._in_each_arm(partial(last_piece, outer=builder().region), values)
        is_alike = first and second and first[0] == second[0] and first[1].shape == second[1].shape
        return (first[0], [first[1], second[1]]) if is_alike else None

    def _can_speculate(self) -> bool:
        """Whether both arms are a few scalar operations that are safe to run either way."""
        for arm in self.arms:
            block = arm.region.block
            if arm.assigned or arm.region.relies_on_givens or len(block) > _MOST_SPECULATED_OPS:
                return False
            if not all(isinstance(op, Op) and op.name in _FREE_TO_RUN and not op.result.shape for op in block):
                return False
        return all(is_scalar(arm.result) for arm in self.arms)

    def _selected(self, results: list[Any]) -> Any:
        b = builder()
        for arm in self.arms:
            for op in arm.region.block:
                assert isinstance(op, Op)
                b.add(op)
        return select(self.condition, *results)


def select(condition: Truth, a: Any, b: Any) -> Any:
    """`a if condition else b`, of two values that are computed already."""
    if isinstance(condition, bool):
        return a if condition else b
    layout: Layout = join(layout_of(a), layout_of(b))
    if any(shape for shape, _ in layout.slots()):
        return choose(condition, lambda: a, lambda: b)
    parts = zip(layout.spread(a), layout.spread(b), strict=True)
    where = builder().apply
    chosen = layout.gather(
        one if other is None else other if one is None else where("where", (condition, one, other), {})[0]  # type: ignore[misc]
        for one, other in parts
    )
    return copied_from(viewed_by(a) | viewed_by(b), chosen)
