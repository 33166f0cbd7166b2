"""The command's side of the trials: it writes the patched copies and has the worker run them."""

import hashlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from gradmend.fix.trials.confinement import CannotConfineError, remove_tree
from gradmend.fix.trials.jobs import Diagnose, Diagnosis, Job, Measure, Recognise, Run
from gradmend.fix.trials.meter import Extent, Measurement, Nudge
from gradmend.fix.trials.recognition import Metric

Patched = Mapping[Path, bytes]
"""The contents of the files that differ from what is on disk."""

_HURRIED_SECONDS = 30
_MOST_COPIED = 12
_SETTINGS = {"PYTHONHASHSEED": "0", "MPLBACKEND": "agg", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
_SLOWDOWN, _GRACE_SECONDS = 10, 120


class Worker:
    """The process in which trials run. It starts with the imports of `script`, which any like script can share."""

    def __init__(self, script: Path, *, confined: bool = True) -> None:
        self._script, self.is_confined = script, confined
        self._folder = Path(tempfile.mkdtemp(prefix="gradmend-fix-")).resolve()
        self._process: subprocess.Popen[bytes] | None = None
        self._copied: list[Path] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        remove_tree(self._folder)

    def copy(self, name: str, data: bytes) -> Path:
        """A file of that name and content. Its path is always the same, so compiled code is found in the cache."""
        path = self._folder / hashlib.sha256(data).hexdigest()[:16] / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(data)
        return path

    def perform(self, job: Job) -> Any:
        """The job's result; None if its process died."""
        order, result = self._folder / "trial.job", self._folder / "trial.result"
        order.write_bytes(pickle.dumps(job))
        result.unlink(missing_ok=True)
        (self._folder / "log").write_bytes(b"")
        self.start()
        process = self._process
        assert process and process.stdin and process.stdout
        process.stdin.write(os.fsencode(order) + b"\n")
        answer = process.stdout.readline()
        found = pickle.loads(result.read_bytes()) if result.exists() else None
        if not answer:
            self._stop()
        return found

    def give_copies(self, paths: Sequence[Path]) -> bool:
        """Lets later trials work on their own copies of these. False if that could change nothing."""
        if not self.is_confined or len(self._copied) >= _MOST_COPIED:
            return False
        usual = (Path.cwd().resolve(), self._script.resolve().parent, self._folder)
        new = [path for path in paths if path not in self._copied and _may_be_refused(path, usual)]
        if not new:
            return False
        self._copied += new
        if self._process and self._process.stdin:  # Hanging up would take the scratch folder too.
            self._process.stdin.write(b"\n")
            self._process.wait()
        self._stop()
        return True

    def cause_of_death(self) -> str:
        lines = (self._folder / "log").read_text(errors="replace").strip().splitlines()
        if any(line.startswith("Timeout (") for line in lines):
            return "the run took too long and was stopped"
        return "the process ended abruptly" + "".join(f", after printing: {line}" for line in lines[-1:])

    def start(self) -> None:
        """Raises `CannotConfineError`, before anything of the script's has run."""
        if self._process:
            return
        mode = ["confined", *map(str, self._copied)] if self.is_confined else ["unconfined"]
        module = f"{__package__}.supervisor"
        self._process = subprocess.Popen(
            [sys.executable, "-B", "-P", "-m", module, str(self._script), str(self._folder), *mode],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env={**_SETTINGS, "JAX_COMPILATION_CACHE_DIR": str(self._folder / "jax"), **os.environ},
            start_new_session=True,
        )
        assert self._process.stdout
        answer = self._process.stdout.readline()
        if answer.strip() or not answer:
            self._process.wait()
            self._stop()
            raise CannotConfineError(answer.decode(errors="replace").strip() or "the process for trials did not start")

    def _stop(self) -> None:
        """Ends the process, and whatever the script has started. On Linux, hanging up has the supervisor do so."""
        process, self._process = self._process, None
        if process is None:
            return
        with process, suppress(ProcessLookupError, PermissionError):
            if sys.platform == "win32":
                process.kill()
            elif sys.platform != "linux":
                os.killpg(process.pid, signal.SIGKILL)


def _may_be_refused(path: Path, usual: Sequence[Path]) -> bool:
    """Whether `path` exists, or lies behind a folder of another user or group. Those around `usual` do work."""
    unusual = [place for place in (path, *path.parents) if not any(other.is_relative_to(place) for other in usual)]
    found = {place: os.stat(place) for place in unusual if os.path.exists(place)}
    is_foreign = any((status.st_uid, status.st_gid) != (os.geteuid(), os.getegid()) for status in found.values())
    return path.suffix != ".py" and (path in found or is_foreign)


class Trials:
    def __init__(
        self, worker: Worker, script: Path, arguments: Sequence[str], steps: int, on_start: Callable[[Job], None]
    ) -> None:
        self._worker, self._script, self._arguments, self._steps = worker, script, tuple(arguments), steps
        self._on_start = on_start
        self._seconds: float | None = None

    def diagnose(self, patched: Patched) -> Diagnosis:
        job = Diagnose(self._run(patched), self._seconds, self._steps)
        while (found := self._perform(job)) and self._worker.give_copies(found.refused):
            pass
        return found or Diagnosis(error=self._worker.cause_of_death())

    def measure(
        self, patched: Patched, extent: Extent, nudge: Nudge | None = None, *, hurry: bool = False
    ) -> Measurement:
        """With `hurry`, the proof can do without the result, and so does not wait long for it."""
        extent = replace(extent, requests=min(extent.requests, self._steps))
        job = Measure(self._run(patched), _HURRIED_SECONDS if hurry else self._seconds, extent, nudge)
        return self._perform(job) or Measurement([], self._worker.cause_of_death())

    def train(self, patched: Patched) -> Measurement:
        return self.measure(patched, Extent(self._steps, is_training=True))

    def recognise(self, patched: Patched) -> Metric | None:
        return self._perform(Recognise(self._run(patched), self._seconds))

    def _run(self, patched: Patched) -> Run:
        copies = {path: self._worker.copy(path.name, data) for path, data in patched.items()}
        return Run(self._script, self._arguments, copies)

    def _perform(self, job: Job) -> Any:
        self._on_start(job)
        started = time.monotonic()
        result = self._worker.perform(job)
        # The original may take as long as it likes. A patched copy that takes far longer is stuck.
        self._seconds = self._seconds or _GRACE_SECONDS + _SLOWDOWN * (time.monotonic() - started)
        return result
