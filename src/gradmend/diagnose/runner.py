"""Runs a script as `python` would, under a session."""

import builtins
import io
import linecache
import os
import runpy
import sys
import threading
import traceback
import types
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from importlib.util import decode_source, find_spec
from pathlib import Path
from zipfile import is_zipfile

from gradmend import frameworks
from gradmend._usercode import is_notebook
from gradmend.diagnose import ranks, stacks, text
from gradmend.diagnose.report import Report
from gradmend.diagnose.session import Session, StepsDone

FINDINGS, INCOMPLETE, INTERRUPTED = 1, 3, 130


@dataclass
class Outcome:
    report: Report
    status: int
    """The script's own exit status."""
    error: BaseException | None = None
    is_final: bool = True
    """False where a rank that is still running will report for this one."""

    @property
    def exit_status(self) -> int:
        """That of `gradmend run`."""
        if not self.is_final:
            return self.status
        if self.report.findings:
            return FINDINGS
        return self.status or (0 if self.report.complete else INCOMPLETE)


def run(
    target: str,
    args: Sequence[str] = (),
    *,
    module: bool = False,
    steps: int | None = None,
    ignore: Collection[str] = (),
    echo: bool = True,
) -> Outcome:
    """Run a script, a notebook, a module or `-` (stdin). This takes over `sys.argv`, `sys.path[0]` and `__main__`."""
    session = Session(steps=steps, ignore=ignore, echo=echo)
    session.report.script = target
    outcome = Outcome(session.report, 0)
    process = os.getpid()
    stacks.start_below(run.__code__)
    session.start()
    try:
        _execute(target, args, module)
        _join_threads()
    except StepsDone:
        pass
    except SystemExit as request:
        outcome.status = _exit_status(request)
    except BaseException as error:
        outcome.status, outcome.error = INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1, error
        _print_traceback(error)
    if os.getpid() != process:  # a child that the script forked has no report of its own
        raise SystemExit(outcome.status)
    _flush_stdout()
    session.stop(outcome.error)
    stacks.start_below(None)
    whole = ranks.gathered(session.report, has_failed=outcome.status != 0)
    outcome.report, outcome.is_final = whole or session.report, whole is not None
    if echo and outcome.is_final:
        _conclude(outcome.report)
    return outcome


def _execute(target: str, args: Sequence[str], module: bool) -> None:
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.argv = [target, *args]
    if module:
        _set_path(os.getcwd())
        runpy._run_module_as_main(target)  # type: ignore[attr-defined]  # what `python -m` itself calls
    elif target == "-":
        _set_path("")
        code = sys.stdin.buffer.read()
        linecache.cache["<stdin>"] = (len(code), None, decode_source(code).splitlines(keepends=True), "<stdin>")
        main.__file__ = "<stdin>"
        exec(compile(code, "<stdin>", "exec", dont_inherit=True), vars(main))
    elif is_notebook(target):
        from gradmend.notebooks import execution

        _set_path("")
        sys.excepthook = traceback.print_exception  # Before Python 3.13, the built-in one shows only lines on disk.
        execution.run(Path(target))
    elif os.path.isdir(target) or (os.path.isfile(target) and is_zipfile(target)):
        _set_path(os.path.abspath(target), always=True)
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
    else:
        path = os.path.abspath(target)
        _set_path(os.path.dirname(os.path.realpath(path)))
        vars(main).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
        with io.open_code(path) as file:
            code = file.read()
        exec(compile(code, path, "exec", dont_inherit=True), vars(main))


def _set_path(folder: str, always: bool = False) -> None:
    if not sys.flags.safe_path:
        sys.path[:1] = [folder]
    elif always:
        sys.path.insert(0, folder)


def _join_threads() -> None:
    """Python waits for the script's threads, which may be the ones that train. Idle pools end only at exit."""
    for thread in threading.enumerate():
        pooled = type(thread).__module__.startswith("concurrent.") or thread.name.startswith("ThreadPoolExecutor")
        if thread is not threading.current_thread() and not thread.daemon and not pooled:
            thread.join()


def _exit_status(request: SystemExit) -> int:
    if request.code is None or isinstance(request.code, int):
        return request.code or 0
    print(request.code, file=sys.stderr)
    return 1


def _print_traceback(error: BaseException) -> None:
    """Print it as Python would have, without gradmend's own frames."""
    own = os.path.dirname(os.path.dirname(__file__))
    hidden = (
        os.path.join(own, "diagnose"),
        os.path.join(own, "notebooks"),
        *(os.path.join(own, "frameworks", n, "recording") for n in frameworks.names()),
    )
    entries, entry = [], error.__traceback__
    while entry is not None:
        if not entry.tb_frame.f_code.co_filename.startswith(hidden):
            entries.append(entry)
        entry = entry.tb_next
    trace = None
    for entry in reversed(entries):
        trace = types.TracebackType(trace, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    _flush_stdout()
    sys.excepthook(type(error), error.with_traceback(trace), trace)


def _flush_stdout() -> None:
    try:
        sys.stdout.flush()
    except (OSError, ValueError, AttributeError):
        return


def _is_installed(package: str) -> bool:
    return sys.modules[package] is not None if package in sys.modules else find_spec(package) is not None


def _conclude(report: Report) -> None:
    if not report.sources and not any(map(_is_installed, frameworks.names())):
        text.show(text.warning("no framework is installed; install tensorflow, torch or jax into this environment"))
    text.show(text.summary(report))
