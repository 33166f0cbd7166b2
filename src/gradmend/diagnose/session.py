"""One diagnosis: hooks each framework as it is imported, takes its requests, and fills a report."""

import os
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from types import TracebackType

from gradmend import frameworks
from gradmend.diagnose import keras_models, text
from gradmend.diagnose.display import DisplayedReport
from gradmend.diagnose.findings import Findings
from gradmend.diagnose.flow import Cut, Stack
from gradmend.diagnose.hooks import Hooks
from gradmend.diagnose.judge import Judge
from gradmend.diagnose.optimizers import Optimizers
from gradmend.diagnose.picture import Picture
from gradmend.diagnose.recorder import Recorder, Request
from gradmend.diagnose.report import Report, in_source_order
from gradmend.diagnose.rules import Rule, RuleChecks
from gradmend.diagnose.search import Verdict


class StepsDone(BaseException):
    """Ends the script after `--steps`. It is no Exception, so that the script's own handlers let it by."""


class Guard:
    """A block of gradmend's own work. A fault in it ends the diagnosis, never the user's program."""

    def __init__(self, on_fault: Callable[[Exception], None]) -> None:
        self._on_fault = on_fault

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> bool:
        if isinstance(error, Exception):
            self._on_fault(error)
        return isinstance(error, Exception)


class Session:
    current: "Session | None" = None

    def __init__(
        self,
        *,
        steps: int | None = None,
        ignore: Collection[str] = (),
        echo: bool = True,
        is_trial: bool = False,
    ) -> None:
        self.report: Report = DisplayedReport()
        self.hooks = Hooks(self.gap)
        self.guard = Guard(self._step_aside)
        self.active = False
        self.faulted = False
        self.is_cut_short = False
        """Whether the script may have ended before it meant to."""
        self.recorders: list[Recorder] = []
        self.step_limit = steps
        self.is_trial = is_trial
        """Whether gradmend takes the steps itself, as for `assert_trainable`."""
        self._echo = echo
        self._findings = Findings(self.report, ignore)
        self._picture = Picture(self.report)
        self._optimizers = Optimizers(self.hooks, self.guard)
        self._judge = Judge(self._findings, self._picture, self._optimizers)
        self._rules = RuleChecks(self.report, self.blame)
        self._unjudged: dict[str, None] = {}
        self._lock = threading.RLock()
        self._outer: Session | None = None

    def start(self) -> None:
        self._outer, Session.current = Session.current, self
        self.active = True
        with self.guard:
            for name in frameworks.names():
                if find_spec(f"{frameworks.__name__}.{name}.recording"):
                    self.hooks.on_import(name, partial(self._install, name))
            keras_models.install(self)
            self._optimizers.install()

    def _install(self, name: str) -> None:
        """One framework imports another, so a fault here must not end the checks of the rest."""
        with Guard(partial(self._go_without, name)):
            if self.active:
                self.recorders.append(frameworks.load(name, "recording").install(self))

    def _go_without(self, name: str, error: Exception) -> None:
        _debug(error)
        self.gap(f"an internal fault ({type(error).__name__}: {error}) leaves {name} unchecked")

    def begin(self, stack: Stack) -> None:
        """Call before a gradient step."""
        if self.step_limit is not None and self.active and self._judge.steps_at(stack) >= self.step_limit:
            self.is_cut_short = True
            raise StepsDone

    def begin_training(self) -> None:
        """Call before a whole run of steps, such as `fit`."""
        if self.step_limit is not None and self.active and self.report.steps >= self.step_limit:
            self.is_cut_short = True
            raise StepsDone

    def check(self, request: Request) -> bool:
        """Judge a step's gradients. True if the next step should be recorded in full."""
        with self._lock, self.guard:
            if not self.active:
                return False
            wanted = self._judge.check(request)
            self.report.steps = max(self.report.steps, self._judge.steps_at(request.stack))
            self.report.sources = self._judge.sources
            if (
                self._findings.fresh or self._findings.withdrawn
            ) and not request.failed:  # after a crash, the traceback comes first
                self._show()
            return wanted
        return False

    def blame(self, cut: Cut, names: Sequence[str] = ()) -> None:
        with self._lock, self.guard:
            self._findings.add(Verdict(cut, []), list(names), 0)

    def note(self, cut: Cut) -> None:
        with self._lock, self.guard:
            self._findings.note(cut)

    @property
    def has_found(self) -> bool:
        """Whether there is a finding, or would be one but for what the user ignores."""
        return not self._findings.is_empty

    def wants_rule(self, stack: Stack) -> bool:
        """Whether the hand-written gradient that is defined there is still to be checked."""
        return self._rules.wants(stack)

    def check_rule(self, rule: Rule) -> None:
        with self._lock, self.guard:
            self._rules.add(rule)

    def unjudged(self, reason: str) -> None:
        """Such a gradient may be a side calculation. It is a gap if the script turns out to take no other."""
        self._unjudged[reason] = None

    def gap(self, message: str) -> None:
        """Something that should be checked cannot be, so there will be no all-clear."""
        if message not in self.report.gaps:
            self.report.gaps.append(message)
            text.show(text.warning(message))

    def ended_with_nan(self) -> None:
        """For a recorder that samples steps, and finds NaN in the weights or the loss at the end."""
        if not self.has_found:
            self.gap("the weights or the loss became NaN after the last step that was checked")

    def stop(self, error: BaseException | None = None) -> None:
        """Judge what is left, and remove every hook."""
        self.report.error = type(error).__name__ if isinstance(error, Exception) else ""
        self.is_cut_short |= error is not None
        with self.guard:
            for recorder in self.recorders if self.active else ():
                recorder.flush()
            if self.active and isinstance(error, Exception):
                self._explain(error)
            self._rules.finish()
            self._judge.finish()
            if steps := self._judge.stalled:
                self.gap(f"every gradient was zero at each of {steps} steps, and gradmend could not tell why")
            for reason in () if self.report.sources or self.report.rules or self.report.findings else self._unjudged:
                self.gap(reason)
            self._picture.colour()
            self.report.findings.sort(key=in_source_order)
        self._unhook()
        if Session.current is self:
            Session.current = self._outer
        with self.guard:
            self._show()

    def _explain(self, error: Exception) -> None:
        for explain in (keras_models.explain, *(recorder.explain for recorder in self.recorders)):
            if (cut := explain(error)) is not None:
                self.blame(cut)
                return

    def _show(self) -> None:
        fresh, self._findings.fresh = self._findings.fresh, []
        withdrawn, self._findings.withdrawn = self._findings.withdrawn, []
        for finding in withdrawn if self._echo else ():
            text.show(text.withdrawal(finding))
        for finding in sorted(fresh, key=in_source_order) if self._echo else ():
            if any(finding is kept for kept in self.report.findings):
                text.show(text.finding(finding))
            elif any(finding is kept for kept in self.report.notes):
                text.show(text.finding(finding, "note"))

    def _unhook(self) -> None:
        self.active = False
        self.hooks.remove()
        while self.recorders:
            with suppress(Exception):
                self.recorders.pop().close()

    def _step_aside(self, error: Exception) -> None:
        _debug(error)
        if not self.faulted:
            self.faulted = True
            self.gap(f"an internal fault ({type(error).__name__}: {error}) ends the checks; your program runs on")
        self._unhook()


def _debug(error: Exception) -> None:
    if os.environ.get("GRADMEND_DEBUG"):
        traceback.print_exception(error, file=sys.stderr)
