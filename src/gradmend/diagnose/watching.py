"""What `gradmend.watch()` returns."""

import atexit
import functools
import sys
from collections.abc import Callable, Collection
from types import TracebackType
from typing import Any, ClassVar, ParamSpec, TypeVar

from gradmend.diagnose import text
from gradmend.diagnose.report import Report
from gradmend.diagnose.session import Session

_P = ParamSpec("_P")
_R = TypeVar("_R")
_AFTER_A_CELL = "post_run_cell"


class Watch:
    """Watches from the moment it is made. A `with` block or a decorated function narrows that to itself."""

    _open_ended: ClassVar["Watch | None"] = None
    """The one that no block bounds. The next `watch()` ends it, so running a cell again does not double the hooks."""

    def __init__(self, ignore: Collection[str]) -> None:
        if Watch._open_ended is not None:
            Watch._open_ended.stop()
        self._ignore = ignore
        self._session: Session | None = None
        self.report = self._start()
        self._shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
        Watch._open_ended = self
        atexit.register(self.stop)
        if self._shell is not None:
            self._shell.events.register(_AFTER_A_CELL, self._after_cell)

    def stop(self, error: BaseException | None = None) -> Report:
        """Stop watching, print the verdict on any gradients taken since the last one, and give the report."""
        self._bound()
        if self._session is not None:
            self._conclude(error, keep_if_idle=self._session.report is not self.report)
        return self.report

    def __enter__(self) -> Report:
        self._bound()
        self.report = self._session.report if self._session else self._start()
        return self.report

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.stop(error)

    def __call__(self, function: Callable[_P, _R]) -> Callable[_P, _R]:
        self._bound()
        self._end(None)

        @functools.wraps(function)
        def watched(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            with Watch(self._ignore):
                return function(*args, **kwargs)

        return watched

    def __repr__(self) -> str:
        if self._session is not None and _is_idle(self.report):
            return "gradmend is watching every gradient from here on; call stop() on this to end it"
        return repr(self.report)

    def _start(self) -> Report:
        self._session = Session(ignore=self._ignore)
        self._session.start()
        return self._session.report

    def _end(self, error: BaseException | None) -> Report:
        session, self._session = self._session, None
        if session is None:
            return self.report
        session.stop(error)
        return session.report

    def _conclude(self, error: BaseException | None, keep_if_idle: bool) -> None:
        report = self._end(error)
        if not (keep_if_idle and _is_idle(report)):
            self.report = report
            text.show(text.summary(report))

    def _bound(self) -> None:
        if Watch._open_ended is self:
            Watch._open_ended = None
            atexit.unregister(self.stop)
            if self._shell is not None:
                self._shell.events.unregister(_AFTER_A_CELL, self._after_cell)

    def _after_cell(self, result: Any) -> None:
        """A kernel has no exit to wait for, so each cell that took gradients, or failed, gets its verdict."""
        error = getattr(result, "error_in_exec", None)
        if self._session is not None and (error is not None or not _is_idle(self._session.report)):
            self._session.is_cut_short = True  # The optimizer may step in the next cell.
            self._conclude(error, keep_if_idle=True)
            self._start()


def _is_idle(report: Report) -> bool:
    return not (report.steps or report.sources or report.findings or report.notes)
