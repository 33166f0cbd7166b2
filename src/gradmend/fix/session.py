"""One call of `gradmend fix`, from the script's name to the exit status."""

import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from gradmend._usercode import is_notebook
from gradmend.fix import messages
from gradmend.fix.loop import Mender, Outcome
from gradmend.fix.project import Project
from gradmend.fix.sources import SourceError, shown, write_all
from gradmend.fix.trials.confinement import CannotConfineError
from gradmend.fix.trials.runner import Trials, Worker

MENDED, NOT_MENDED, WRONG_CALL, INCOMPLETE, INTERRUPTED = 0, 1, 2, 3, 130


def run(script: Path, arguments: Sequence[str], *, write: bool, approximate: bool, steps: int, confined: bool) -> int:
    try:
        project = Project(script, time.time_ns())
    except SourceError as error:
        messages.error(str(error))
        return WRONG_CALL
    try:
        with _ending_cleanly():
            if (worker := _started_worker(script, confined)) is None:
                return WRONG_CALL
            with worker, messages.progress() as on_run:
                messages.announce(script, worker.is_confined)
                mender = Mender(project, Trials(worker, script, arguments, steps, on_run), messages.trying)
                outcome = mender.mend(approximate)
            return _conclude(project, outcome, mender, write)
    except (SourceError, CannotConfineError) as error:
        messages.error(f"{error}. No file was changed.")
        return NOT_MENDED
    except KeyboardInterrupt:
        messages.error("interrupted. No file was changed.")
        return INTERRUPTED


def _started_worker(script: Path, confined: bool) -> Worker | None:
    """None if trials cannot be confined, and the user does not allow them otherwise."""
    with ExitStack() as on_failure:
        try:
            (worker := on_failure.enter_context(Worker(script, confined=confined))).start()
        except CannotConfineError as error:
            return Worker(script, confined=False) if confined and messages.allows_unconfined(script, error) else None
        on_failure.pop_all()
    return worker


def _conclude(project: Project, outcome: Outcome, mender: Mender, write: bool) -> int:
    original, mended, remaining = outcome.original, outcome.mended, mender.remaining()
    if not original.findings:
        messages.nothing_to_mend(original)
        return NOT_MENDED if original.error else INCOMPLETE if original.gaps else MENDED
    if mended is None:
        messages.left_over(outcome, remaining)
        return NOT_MENDED
    texts = {project.file(path): text for path, text in sorted(mended.texts.items())}
    messages.patch(mended, b"".join(file.diff(text) for file, text in texts.items()))
    messages.standings(outcome)
    messages.notes(mender.notes())
    messages.left_over(outcome, remaining)
    if mended.blocking:
        way_out = (
            "copy it into the cells to keep it" if any(is_notebook(file.path) for file in texts) else "`git apply` will"
        )
        messages.say(f"This patch mends only part of the script, so --write does not apply it; {way_out}.")
        return NOT_MENDED
    if write:
        write_all(texts)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # From here on "no file was changed" would be untrue.
        messages.say(f"Wrote {', '.join(shown(file.path) for file in texts)}.")
    else:
        messages.say("No file was changed. Run again with --write to apply the patch.")
    return MENDED


@contextmanager
def _ending_cleanly() -> Iterator[None]:
    """Treats a request to end like Ctrl-C, so that the script's process and the copies go too."""
    numbers = [signal.SIGINT, signal.SIGTERM, *([] if sys.platform == "win32" else [signal.SIGHUP])]
    before = {number: signal.getsignal(number) for number in numbers}
    for number, handler in before.items():
        if handler is not signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
