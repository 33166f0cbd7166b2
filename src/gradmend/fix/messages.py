"""What `gradmend fix` says. The diff alone goes to stdout, so that it can be saved or piped."""

import math
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.prompt import Confirm
from rich.text import Text

from gradmend._usercode import is_notebook
from gradmend.diagnose.report import Finding
from gradmend.fix.loop import Outcome, Repair, Version
from gradmend.fix.sources import shown
from gradmend.fix.trials.jobs import Diagnosis, Job

_DECISIONS = {
    "unused": "whether these should feed the loss, and where, or should be removed",
    "stop-gradient": "whether the stop is meant. If it is, freeze what lies behind it, or add `# gradmend: ignore`",
    "flat-region": "how to keep the values out of the flat region: that changes the model or its inputs",
    "not-watched": "whether these are meant to be trained",
    "discrete-op": "what should stand in for the discrete step during training",
}
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}


def _printable(text: str) -> str:
    """The user's text must not steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def say(text: str, label: str = "", style: str = "") -> None:
    Console(stderr=True, soft_wrap=True).print(Text.assemble((_printable(label), style), _printable(text)))


def error(text: str) -> None:
    say(text, "error: ", "bold red")


def _where(finding: Finding) -> str:
    if finding.file and is_notebook(finding.file):
        from gradmend.fix.notebooks import NotebookFile

        return NotebookFile.read(Path(finding.file)).where(finding.position.line)
    return f"{shown(Path(finding.file))}:{finding.line}" if finding.file else "an unknown line"


def announce(script: Path, is_confined: bool) -> None:
    effect = "What it writes is thrown away." if is_confined else "What it writes or deletes, it does each time."
    say(f"gradmend fix reruns the start of {script}, with its output hidden. {effect}")


def allows_unconfined(script: Path, reason: Exception) -> bool:
    say(
        f"gradmend fix has to rerun {script} several times, and cannot keep those runs from your files: {reason}. "
        "Each run would overwrite and delete whatever the script does, such as checkpoints and logs.",
        "warning: ",
        "bold yellow",
    )
    if sys.stdin and sys.stdin.isatty() and sys.stderr.isatty():
        with suppress(EOFError):
            if Confirm.ask("Run it all the same?", console=Console(stderr=True), default=False):
                return True
    error("the script was not run. Work on a copy of your project, and pass --unconfined.")
    return False


@contextmanager
def progress() -> Iterator[Callable[[Job], None]]:
    """Gives the function to call as each run starts. On a terminal, a line shows what is running."""
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    console, runs = Console(file=sys.stderr), count(1)
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as display:
        task = display.add_task("")
        yield lambda job: display.update(task, description=f"run {next(runs)}: {job.purpose}")


def trying(repair: Repair) -> None:
    say(f"{_where(repair.finding)}: {repair.patch.why}", "trying ", "dim")


def nothing_to_mend(diagnosis: Diagnosis) -> None:
    if diagnosis.error:
        error(f"the script fails for a reason that is no cut gradient: {diagnosis.error}")
    elif diagnosis.gaps:
        _gaps(diagnosis)
        say("No cut was found, but the check is incomplete.")
    elif diagnosis.steps:
        say(f"Nothing to mend: no gradient is cut in the {_steps(diagnosis)} that ran.")
    else:
        say("Nothing to mend: the script took no gradient.")


def _gaps(diagnosis: Diagnosis) -> None:
    for gap in diagnosis.gaps:
        say(gap, "not checked: ", "bold yellow")


def _steps(diagnosis: Diagnosis) -> str:
    return f"{diagnosis.steps} step{'s' * (diagnosis.steps != 1)}"


def patch(version: Version, diff: bytes) -> None:
    say("")
    if sys.stdout.isatty():
        for line in diff.decode(errors="replace").replace("\r\n", "\n").rstrip("\n").split("\n"):
            Console(soft_wrap=True).print(Text(_printable(line), _DIFF_STYLES.get(line[:1], "")))
    else:
        sys.stdout.flush()
        sys.stdout.buffer.write(diff)
        sys.stdout.buffer.flush()
    say("")
    for repair in version.repairs:
        kind, style = ("approximate", "bold yellow") if repair.patch.is_approximate else ("exact", "bold green")
        say(f"{_where(repair.finding)}: {repair.patch.why}", f"{kind}[{repair.finding.cause}] ", style)
    say("; ".join([*version.evidence, f"no new finding in {_steps(version.diagnosis)}"]), "proof: ", "bold")
    _gaps(version.diagnosis)


def standings(outcome: Outcome) -> None:
    if outcome.standings:
        say(f"Several patches pass. Your own loss starts at {outcome.first_loss:.4g}, and after a short training is:")
    for version, loss in outcome.standings:
        whys = "; ".join(repair.patch.why for repair in version.repairs)
        figure = "unknown" if math.isnan(loss) else f"{loss:.4g}"
        say(f"{whys}{' (offered)' * (version is outcome.mended)}", f"  {figure}  ", "bold")
    if any(
        loss < offered
        for version, offered in outcome.standings
        if version is outcome.mended
        for _, loss in outcome.standings
    ):
        say("They learn about equally well, so the plainer one is offered.")


def notes(found: list[Finding]) -> None:
    for note in found:
        say(f"{_where(note)}: {note.message}", f"left as it is[{note.cause}] ", "bold yellow")


def left_over(outcome: Outcome, findings: list[Finding]) -> None:
    for finding in findings:
        say(f"{_where(finding)}: {finding.message}", f"not mended[{finding.cause}] ", "bold red")
        if finding.cause in _DECISIONS and not outcome.withheld:
            say(_DECISIONS[finding.cause], "  you decide: ", "bold")
        say(finding.help, "  help: ", "bold")
    if outcome.mended and not outcome.mended.blocking:
        return
    for text in dict.fromkeys(
        f"{_where(repair.finding)}: {repair.patch.why}; but {why}" for repair, why in outcome.rejected
    ):
        say(text, "rejected ", "bold")
    for problem in dict.fromkeys(outcome.problems):
        error(problem)
    if outcome.withheld:
        say(f"With --approximate it would try this: {outcome.withheld[0].patch.why}.")
    if outcome.mended is None:
        say("No file was changed.")
