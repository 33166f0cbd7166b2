"""Runs a loop rolled where it can, with its first iterations peeled or all of them unrolled where it must."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.tracing import exits, peeling
from gradmend.compiler.frontend.tracing.branches import branch
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.facts import APART, SHORT_ONES_UNROLLED, UNROLLED, CannotRoll
from gradmend.compiler.frontend.tracing.graph_writer import TooLong
from gradmend.compiler.frontend.tracing.open_loop import SHORT, Body
from gradmend.compiler.frontend.tracing.rolled import RolledLoop
from gradmend.compiler.frontend.tracing.truth import at_most
from gradmend.compiler.frontend.tracing.values import peeked
from gradmend.compiler.ir import sizes
from gradmend.compiler.ir.sizes import Dim

MOST_UNROLLED = 512


def run_counted(body: Body, count: Dim) -> None:
    b = builder()
    fixed = sizes.pinned(count)
    if fixed is not None:
        is_short = fixed <= SHORT and isinstance(count, int)
        b.has_short_loops |= is_short
        if (
            (is_short and b.facts.get(SHORT_ONES_UNROLLED))
            or b.facts.get(UNROLLED, b.key)
            or (isinstance(count, int) and count <= 1)
        ):
            run_unrolled(body, range(fixed))
            return
    _peeled(body, count, 0)


def run_while(body: Body) -> None:
    b = builder()
    assert body.test is not None
    b.note_effect()
    if not b.facts.get(UNROLLED, b.key):
        _peeled(body, None, 0)
        return
    test = body.test

    def rounds() -> Iterable[int]:
        for number in itertools.count():
            goes_on = False if exits.stops(body.frame) is True else None if exits.has_left(body.frame) else test()
            if not isinstance(goes_on, bool):
                raise Unsupported("a `while` loop that depends on the data cannot be compiled as written", b.site)
            if not goes_on:
                return
            yield number

    run_unrolled(body, rounds())


def run_unrolled(body: Body, items: Iterable[Any]) -> None:
    """`body.step` takes each item."""
    b = builder()
    site, key = b.site, b.key
    for number, item in enumerate(items):
        if number >= MOST_UNROLLED:
            raise TooLong(f"a loop would have to be unrolled more than {MOST_UNROLLED} times", site)
        try:
            with b.within(number if b.facts.get(APART, key) else None):
                exits.unless_left(body.frame, lambda item=item: body.step(item))  # type: ignore[misc]
        except TooLong as error:
            error.site = error.site or site
            raise
        except CannotRoll:
            if 0 < number < SHORT and not b.facts.has_changed and not b.facts.get(APART, key):
                raise b.facts.restart_with(APART, key) from None
            raise
        if exits.stops(body.frame) is True:
            return


def _peeled(body: Body, count: Dim | None, done: int) -> None:
    b = builder()
    if count is not None and not isinstance(count, sizes.Sym) and count <= 0:
        return
    enters = True if body.test is None else body.test()
    if enters is False:
        return
    if not peeling.is_due(body.can_stop or body.test is not None, done):
        later = Body(body.frame, lambda index: body.step(index + done), body.assigned, body.can_stop, body.test)
        later.none_before_peeling = body.none_before_peeling
        RolledLoop(later, count, done, enters).trace()
        return
    if not done:
        body.none_before_peeling = {each for each in body.assigned() if peeked(each[0].entry(each[1])) is None}
    if count is not None and b.inputs.portable(count) is not None and not b.proves(count, 0):
        b.require_at_most(1, count, ValueError, "a loop runs too few times for the compiled code", assumed=True)
    elif count is not None:
        enters = at_most(1, count)

    def first_then_rest() -> None:
        with b.within():
            body.step(done)
        exits.unless_left(body.frame, lambda: _peeled(body, None if count is None else count - 1, done + 1))

    branch(enters, first_then_rest)
