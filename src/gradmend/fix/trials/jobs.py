"""The three kinds of trial. Each runs in a process that ends with it, so nothing here is undone."""

import os
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from gradmend.diagnose import settings
from gradmend.diagnose.hooks import Hooks
from gradmend.diagnose.report import Finding
from gradmend.diagnose.session import Session, StepsDone
from gradmend.fix import support
from gradmend.fix.trials import recognition, script
from gradmend.fix.trials.meter import Enough, Extent, Measurement, Meter, Nudge

_LONGEST_ERROR = 300


@dataclass(frozen=True)
class Run:
    script: Path
    arguments: tuple[str, ...]
    copies: Mapping[Path, Path]
    """The patched copy that stands in for each edited file."""

    def execute(self) -> BaseException | None:
        """Runs the script, seeded, and returns whatever made it fail."""
        script.seed_python()
        _on_each_framework(lambda meter: meter.seed())
        try:
            script.run(self.script, self.arguments, self.copies)
        except (Enough, StepsDone):
            return None
        except SystemExit as request:
            return request if request.code else None
        except BaseException as error:
            return error
        return None

    def describe(self, error: BaseException | None) -> str:
        """The error on one line. Frameworks wrap an error in pages of context, with the original near the end."""
        if error is None:
            return ""
        lines = [line.strip() for line in str(error).replace("\x1b[1m", "").replace("\x1b[0m", "").splitlines()]
        lines = [line for line in lines if line and not line.startswith("Exception encountered when calling")]
        inner = [line for line in lines if line.partition(": ")[0].endswith("Error")]
        text = inner[-1] if inner else ": ".join([type(error).__name__, *lines[:1]])
        for path, copy in self.copies.items():
            text = text.replace(str(copy), path.name)
        return text if len(text) <= _LONGEST_ERROR else text[:_LONGEST_ERROR] + "..."

    def in_originals(self, finding: Finding) -> Finding:
        originals = {copy: path for path, copy in self.copies.items()}
        files = [Path(position.file).resolve() for position in finding.stack]
        pairs = zip(finding.stack, files, strict=True)
        return replace(finding, stack=tuple(at._replace(file=str(originals.get(file, file))) for at, file in pairs))


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)
    steps: int = 0
    error: str = ""
    is_ours: bool = False
    """The error is gradmend's refusal of the patched code, so it is no further cut."""
    refused: tuple[Path, ...] = ()
    """Files that the error may be about, which confinement may have kept the script from changing."""
    gaps: tuple[str, ...] = ()
    """What could not be checked."""


@dataclass(frozen=True)
class Job(ABC):
    run: Run
    seconds: float | None

    @property
    def purpose(self) -> str:
        return f"diagnosing {'the patched copy' if self.run.copies else 'the script'}"

    @abstractmethod
    def perform(self) -> object: ...


@dataclass(frozen=True)
class Diagnose(Job):
    steps: int

    def perform(self) -> Diagnosis:
        session = Session(steps=self.steps, ignore=settings.load(self.run.script).ignore, echo=False)
        session.start()
        error = self.run.execute()
        session.stop(error)
        report, text = session.report, self.run.describe(error)
        findings, notes = (list(map(self.run.in_originals, found)) for found in (report.findings, report.notes))
        is_ours = error is not None and "gradmend.compiler.errors." in "".join(traceback.format_exception(error))
        return Diagnosis(findings, notes, report.steps, text, is_ours, _refused(error), tuple(report.gaps))


@dataclass(frozen=True)
class Measure(Job):
    extent: Extent
    nudge: Nudge | None

    @property
    def purpose(self) -> str:
        if self.extent.is_training:
            return f"training for {self.extent.requests} steps"
        return "measuring the loss with other weights" if self.nudge else "measuring the gradients"

    def perform(self) -> Measurement:
        found = Measurement()
        _on_each_framework(lambda meter: meter(found, self.extent, self.nudge).install())
        error = self.run.execute()
        found.error = "" if self.extent.is_reached(found.requests) else self.run.describe(error)
        return found


@dataclass(frozen=True)
class Recognise(Job):
    """The script has been patched to put `recognition.probe` on one function."""

    def perform(self) -> recognition.Metric | None:
        _on_each_framework(lambda meter: meter(Measurement(), Extent(4), None).install())
        self.run.execute()
        return next(iter(recognition.found), None)


def _refused(error: BaseException | None) -> tuple[Path, ...]:
    """The files that a failed write may have been about. A writer in C, such as PyTorch's, gives no file name."""
    names: list[object] = []
    for cause in filter(None, (error, error and error.__context__)):
        frames = [frame for frame, _ in traceback.walk_tb(cause.__traceback__)]
        if named := getattr(cause, "filename", None):
            names += [named, getattr(cause, "filename2", None)]
        elif frames and frames[-1].f_code.co_name != "<module>":
            names += frames[-1].f_locals.values()
    texts = (os.fsdecode(name) for name in names if isinstance(name, (str, bytes, Path)))
    return tuple(dict.fromkeys(Path(os.path.realpath(text)) for text in texts if text and text.isprintable()))


def _on_each_framework(action: Callable[[type[Meter]], None]) -> None:
    """Acts on each framework as soon as the script has imported it."""
    hooks = Hooks(warn=lambda message: None)
    for name in support.names():
        hooks.on_import(name, partial(lambda name: action(support.meter(name)), name))
