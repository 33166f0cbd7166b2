"""Watches each test, from its fixtures to the end of its body, and fails it unless the verdict is an all-clear."""

from collections.abc import Generator, Sequence
from typing import Any

import pytest

from gradmend.ci import entries, github, sarif
from gradmend.diagnose import ignoring, settings
from gradmend.diagnose.flow import Cut, Stack
from gradmend.diagnose.recorder import Request
from gradmend.diagnose.session import Session

_SESSION = pytest.StashKey[Session]()


class _TestSession(Session):
    """Looks away during the test's own `watch()` or `assert_trainable`, whose verdict the test may expect."""

    def check(self, request: Request) -> bool:
        return Session.current is self and super().check(request)

    def blame(self, cut: Cut, names: Sequence[str] = ()) -> None:
        if Session.current is self:
            super().blame(cut, names)

    def wants_rule(self, stack: Stack) -> bool:
        return Session.current is self and super().wants_rule(stack)

    def unjudged(self, reason: str) -> None:
        if Session.current is self:
            super().unjudged(reason)


class WatchedTests:
    def __init__(self, config: pytest.Config) -> None:
        try:
            self._settings = settings.load(config.rootpath)
        except settings.SettingsError as error:
            raise pytest.UsageError(str(error)) from None
        self._format = config.option.gradmend_format or self._settings.format
        self._sarif = config.option.gradmend_sarif and config.invocation_params.dir / config.option.gradmend_sarif
        if self._sarif and (self._sarif.is_dir() or not self._sarif.parent.is_dir()):
            raise pytest.UsageError(f"--gradmend-sarif: cannot write {self._sarif}")
        self._root = entries.checkout()
        self._entries: dict[entries.Entry, None] = {}
        self._watched = self._with_gradients = 0
        self._is_in_body = False

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        if item.get_closest_marker("no_gradmend") is None:
            ignore = self._settings.ignore.union(*map(_ignored_by, item.iter_markers("gradmend")))
            item.stash[_SESSION] = _TestSession(ignore=ignore, echo=False)
            item.stash[_SESSION].start()
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        self._is_in_body = True  # Each subtest makes a report of its own before the test is over.
        try:
            return (yield)
        finally:
            self._is_in_body = False

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """The innermost wrapper, so that `xfail` sees a finding as it sees any failure."""
        outcome = yield
        if _SESSION not in item.stash or self._is_in_body or (call.when == "setup" and outcome.passed):
            return outcome
        session = item.stash[_SESSION]
        del item.stash[_SESSION]
        session.stop(call.excinfo.value if call.excinfo and outcome.failed else None)
        report = session.report
        if outcome.skipped:
            return outcome
        if outcome.passed and (report.findings or not report.complete):
            call.excinfo = pytest.CallInfo.from_call(lambda: pytest.fail(str(report), False), "call").excinfo
            outcome = pytest.TestReport.from_item_and_call(item, call)
        elif report.findings or report.notes:
            outcome.sections.append(("gradmend", str(report)))
        # pytest-xdist sends a report's attributes from its workers to the process that prints.
        vars(outcome)["gradmend"] = [list(map(list, entries.of(report))), report.steps]
        return outcome

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "gradmend"):
            found, steps = report.gradmend
            self._watched += 1
            self._with_gradients += bool(steps)
            if not hasattr(report, "wasxfail"):
                self._entries.update(dict.fromkeys(entries.Entry(*entry) for entry in found))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._sarif and not hasattr(session.config, "workerinput"):
            self._sarif.write_text(sarif.render(self._entries, self._root), encoding="utf-8")

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.write_line(f"gradmend: tests watched: {self._watched}, with gradients: {self._with_gradients}")
        if self._format == settings.Format.GITHUB:
            terminalreporter.write(github.render(self._entries, self._root))


def _ignored_by(marker: pytest.Mark) -> frozenset[str]:
    if marker.args or marker.kwargs.keys() - {"ignore"}:
        pytest.fail("the gradmend marker takes only ignore=[...]", pytrace=False)
    return ignoring.validated(marker.kwargs.get("ignore", ()))
