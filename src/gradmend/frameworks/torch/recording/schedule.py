"""Decides when the listener is on: for the first steps of each site, and whenever the judge asks."""

import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from gradmend.diagnose import stacks
from gradmend.diagnose.flow import Stack
from gradmend.diagnose.session import Session
from gradmend.frameworks._pace import Pace
from gradmend.frameworks.torch.recording.compiled import Compiled
from gradmend.frameworks.torch.recording.listener import Listener
from gradmend.frameworks.torch.recording.sites import Mark, Site, Step

_LONGEST_TAPE = 300_000
_FORGOTTEN_AFTER = 64  # requests, for a site that wanted a recording and never came back
_MOST_SITES = 64  # a script may make an optimizer for every example


class Schedule:
    def __init__(self, session: Session, listener: Listener) -> None:
        self._session, self._listener = session, listener
        self.compiled = Compiled(session, listener)
        self._optimizers: weakref.WeakKeyDictionary[Any, Site] = weakref.WeakKeyDictionary()
        self._lines: dict[Stack, Site] = {}
        self._paces: deque[Pace] = deque(maxlen=_MOST_SITES)
        self._wanting: dict[Site | None, int] = {None: 0}
        self.requests = 0
        self.has_optimizers = self.has_failed = False
        self.last_backward: Step | None = None
        self.last_update = Mark()
        """When any optimizer last stepped."""
        listener.start()
        self._start = Mark.now(listener)

    def expect(self, optimizer: Any) -> None:
        """An optimizer has been made, so its first steps are coming."""
        self.want(self.site(optimizer), len(self._paces) < _MOST_SITES, keep_mark=self._listener.is_here)

    def site(self, owner: Any) -> Site:
        """`owner` is an optimizer or the stack of a line."""
        table: Any = self._lines if isinstance(owner, tuple) else self._optimizers
        site: Site | None = table.get(owner)
        if site is None:
            site = table[owner] = Site(Pace(self._session), self._start)
            self.has_optimizers |= table is self._optimizers
            self._paces.append(site.pace)
        return site

    def is_due(self, owner: Any) -> bool:
        return self.takes_turn(self.site(owner))

    def takes_turn(self, site: Site) -> bool:
        """Whether to check this step. If not, it is counted."""
        is_due = site.pace.is_due() or site in self._wanting
        if not is_due:
            site.pace.skip()
        return is_due

    def watching(self, roots: Sequence[torch.Tensor], by_backward: bool) -> AbstractContextManager[None]:
        """Call before a backward pass, and run the pass under the result."""
        listener = self._listener
        if self.requests - max(self._wanting.values(), default=0) > _FORGOTTEN_AFTER:
            self._stop()
        if not listener.is_here or listener.paused:
            return nullcontext()
        listener.calls, listener.updating, place = 0, False, stacks.here()
        listener.tape.losses += [(listener.tape.node(root, place), by_backward) for root in roots]
        if by_backward:
            self.last_backward = self.latest(len(roots))
        return listener.slopes.watching(roots)

    def latest(self, count: int) -> Step | None:
        """The step of the last `count` losses, if the tape has been running since before anything was computed."""
        return self.step(self._start, count)

    def step(self, mark: Mark, last: int = 0) -> Step | None:
        """The recorded step that began at `mark`, for its `last` losses or for all of them."""
        listener, tape = self._listener, self._listener.tape
        if mark.tape is not tape or not listener.is_here or listener.paused:
            return None
        taken = tape.losses[-last:] if last else tape.losses[mark.losses :]
        losses = [node for node, by_backward in taken if by_backward] or [node for node, _ in taken]
        return Step(tape, listener.slopes, losses, mark.time) if losses else None

    def after_check(self, site: Site, is_wanted: bool) -> None:
        is_early = site.pace.wants_recording(self._listener.slopes.watched)
        self.want(site, is_wanted or (is_early and len(self._paces) < _MOST_SITES))

    def want(self, site: Site, is_wanted: bool, keep_mark: bool = False) -> None:
        """Say whether `site` wants its coming step recorded."""
        waiting = {other: at for other, at in self._wanting.items() if other not in (None, site)}
        if (not waiting and not is_wanted) or len(self._listener.tape) > _LONGEST_TAPE:
            self._stop()
        self._wanting = {other: at for other, at in waiting.items() if self.requests - at < _FORGOTTEN_AFTER}
        if is_wanted:
            self._wanting[site] = self.requests
        if self._wanting and not self._listener.is_here:
            self._listener.start()
            self._start = self._start if site.pace.checks else Mark.now(self._listener)
        site.mark = site.mark if keep_mark else Mark.now(self._listener)

    def _stop(self) -> None:
        self._listener.stop()
        self.compiled.look_inside, self.compiled.last_call, self.last_backward = False, None, None

    @property
    def has_checked(self) -> bool:
        return any(pace.checks for pace in self._paces)

    def flush(self) -> None:
        for pace in self._paces:
            pace.flush()
        is_unseen = self.has_optimizers and not self.has_checked
        if is_unseen and self.compiled.has_run and not (self.compiled.error or self.has_failed):
            self._session.gap("a step that is compiled whole is not checked; set TORCHDYNAMO_DISABLE=1 to check it")
