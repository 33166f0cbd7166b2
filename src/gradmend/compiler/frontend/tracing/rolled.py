"""A loop whose body is traced once."""

from __future__ import annotations

from gradmend.compiler.frontend.tracing import aliasing, exits
from gradmend.compiler.frontend.tracing.array_layouts import layout_of
from gradmend.compiler.frontend.tracing.branches import Truth, Variable, branch
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.carried import Carried
from gradmend.compiler.frontend.tracing.cells import Cell, note_aliases, storages_in
from gradmend.compiler.frontend.tracing.frames import value_of
from gradmend.compiler.frontend.tracing.growth import Growth
from gradmend.compiler.frontend.tracing.open_loop import ROUNDS, OpenLoop
from gradmend.compiler.frontend.tracing.run_ahead import rounds_of
from gradmend.compiler.frontend.tracing.truth import both, negated
from gradmend.compiler.frontend.tracing.values import NOTHING, peeked
from gradmend.compiler.ir import sizes
from gradmend.compiler.ir.graph import Loop


class RolledLoop(OpenLoop):
    def trace(self) -> None:
        b = builder()
        place = b.node, b.site
        variables = [Carried(self, *variable) for variable in self._variables()]
        starting = [each for each in variables if self._starts_from_none(each)]
        with b.inside(self.construct) as self.region:
            self.region.assignable = {(each.frame, each.name) for each in variables}
            for each in variables:
                each.frame.set(each.name, each)
            for each in variables:
                if isinstance(each.initial, list) and b.facts.get(*each.key("read early")):
                    each.resolve()
            exits.begin_iteration(self.body.frame)
            if starting:
                self._step_from_none(starting)
            else:
                self.body.step(self.index)
            self.region.finish()
            b.node, b.site = place
            self._decide_on_next()
            for each in variables:
                if each not in starting:
                    each.close()
            aliasing.check_iterations(self.copies, self.region)
        self._count_by_running_ahead()
        running = None if self._running is None else self._running.buffers[0]
        b.region.block.append(Loop(self.counter, self.count, self.region.block, running, self.construct.site))
        for finish in self.construct.afterwards:
            finish()
        for each in variables:
            each.frame.set(each.name, each.after())
        aliasing.alias_results(self.results, self.copies, self.region, self.surely_runs)
        if self._returned is not None:
            self._returned()

    def _variables(self) -> list[Variable]:
        b = builder()
        noted = b.facts.get("assigns", self.construct.key) or ()
        found = [(frame, name) for key, name in noted for frame in b.frames.get(key, ()) if frame.home.is_open]
        found.sort(key=lambda variable: (variable[0].serial, variable[1]))
        return list(dict.fromkeys([*self.body.assigned(), *found]))

    def _starts_from_none(self, variable: Carried) -> bool:
        is_noted = builder().facts.get(*variable.key("from none"))
        return bool(is_noted) and peeked(variable.initial) is None and not self.peeled and not self.can_stop

    def _step_from_none(self, starting: list[Carried]) -> None:
        """The first iteration is peeled inside the loop. If it proves to be like the rest, the two are merged."""
        b = builder()
        assert self.count is not None
        b.require_at_most(1, self.count, ValueError, "a loop that builds an array never runs", assumed=True)
        grown = [Growth(each, b.facts.get(*each.key("grows"))[0]) for each in starting]
        for each, way in zip(starting, grown, strict=True):
            each.way = way  # type: ignore[assignment]
            each.frame.set(each.name, None)

        def first() -> None:
            with b.within():
                self.body.step(self.index)
            for each, way in zip(starting, grown, strict=True):
                way.start_from(value_of(each.frame.entry(each.name)))
                each.frame.set(each.name, None)

        def later() -> None:
            for each, way in zip(starting, grown, strict=True):
                way.resume()
                each.frame.set(each.name, way.entry)
            self.body.step(self.index)
            for each, way in zip(starting, grown, strict=True):
                way.close(each.frame.entry(each.name))
                each.frame.set(each.name, None)

        branch(b.apply("equal", (b.lift(self.index), b.lift(0)), {})[0], first, later)

    def _decide_on_next(self) -> None:
        b, frame, test = builder(), self.body.frame, self.body.test
        stops = exits.stops(frame)
        goes_on = negated(stops) if test is None else both(negated(stops), test)
        self._bring_out_exits()
        if self.count is None and self._count_from(goes_on) and stops is False and goes_on.is_exact:
            return
        if goes_on is True and self.enters is True and self.count is not None:
            return
        with b.back_in(self.outer):
            self._running, self._trips = Cell(layout_of(True), self.enters), Cell(layout_of(0), 0)
        self._running.store(goes_on)
        self._trips.store(self.index + 1)

    def _count_from(self, goes_on: Truth) -> bool:
        """Gives a `while` loop the count that its condition implies, as `i < n` does. False if that is only a bound."""
        b, bound = builder(), None
        for given in () if isinstance(goes_on, bool) else goes_on.implies[0]:
            slope, rest = sizes.linear_in(given, self.counter) or (0, 0)
            if isinstance(slope, int) and slope < 0 and all(b.is_visible(v, self.outer) for v in sizes.values_in(rest)):
                if self.enters is True:
                    self.count = sizes.maximum(rest // -slope + 1, 0) + 1
                elif rest - slope in self.enters.implies[0] and self.enters.is_exact == goes_on.is_exact:
                    self.count = sizes.maximum(rest // -slope + 2, 0)
                else:
                    bound = sizes.maximum(rest // -slope + 1, 0) + 1
                    continue
                self.construct.count, self.counter.high = self.count, self.count - 1
                return True
        if bound is not None:
            self.count = self.construct.count = bound
            self.counter.high = bound - 1
        return False

    def _count_by_running_ahead(self) -> None:
        b = builder()
        if (self.count is not None and not self.rounds) or b.facts.has_changed:
            return
        running = self._running
        rounds = rounds_of(b.definitions, self.region.block, self.counter, running.buffers[0]) if running else None
        if self.rounds and rounds != self.rounds:
            raise b.facts.restart_with(ROUNDS, self.construct.key, value=rounds or 0)
        if rounds is not None:
            self.count = self.construct.count = rounds
            self.counter.high, self._running, self._trips = rounds - 1, None, None

    def _bring_out_exits(self) -> None:
        b, frame = builder(), self.body.frame
        kept: dict[str, Cell] = {}
        originals = list(storages_in(frame.entry(exits.RESULT)))
        for name, unset in exits.LEAVING_A_LOOP.items():
            value = frame.entry(name)
            if value is not False and value is not NOTHING:
                layout = layout_of(value := value_of(value))
                with b.back_in(self.outer):
                    kept[name] = Cell(layout, unset)
                kept[name].store(value)

        def afterwards() -> None:
            exits.begin_iteration(frame)
            for name, cell in kept.items():
                frame.set(name, cell.load())
            note_aliases(frame.entry(exits.RESULT), originals)

        self._returned = afterwards
