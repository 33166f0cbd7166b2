"""Runs the `gradmend` command in forks of one process that has imported TensorFlow, which saves seconds a script."""

import gc
import json
import os
import re
import signal
import subprocess
import sys
import traceback
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

MARK = re.compile(r"[ \t]*# <- ([a-z|-]+)(!?)[ \t]*$", re.MULTILINE)
SECONDS = 600


@dataclass
class Result:
    status: int
    stdout: str
    stderr: str
    report: dict

    def found(self, key="findings"):
        return sorted((entry["line"], entry["cause"]) for entry in self.report[key])


class Server:
    def __init__(self, *modules, **environment):
        self._process = subprocess.Popen(
            [sys.executable, __file__, *modules],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            env={**os.environ, "GRADMEND_DEBUG": "1", "TF_CPP_MIN_LOG_LEVEL": "3", **environment},
        )

    def run(self, folder: Path, text: str, *options: str, watched: bool = True) -> Result:
        """Run a script under `gradmend run`, or else as plain Python."""
        (folder / "train.py").write_text(MARK.sub("", text))
        report = folder / "report.json"
        report.unlink(missing_ok=True)
        words = ["run", "--json", str(report), *options, "train.py"] if watched else None
        print(json.dumps([str(folder), words]), file=self._process.stdin, flush=True)
        status = int(self._process.stdout.readline())
        stdout, stderr = ((folder / name).read_text() for name in ("stdout", "stderr"))
        return Result(status, stdout, stderr, json.loads(report.read_text()) if report.exists() else {})

    def close(self):
        self._process.communicate()


def sections(path: Path) -> dict[str, str]:
    """The scripts of a file that holds a prelude, and then one script under each `### name`."""
    prelude, *parts = re.split(r"^### (\w+)\n", path.read_text(), flags=re.MULTILINE)
    return {name: prelude + body for name, body in zip(parts[::2], parts[1::2], strict=True)}


def mistake(text: str, result: Result) -> str | None:
    """What is wrong with a report, given the script's marks: `# <- cause` may be reported, `# <- cause!` must be.

    No finding or note may name a line that is marked `# <- innocent`.
    """
    if not result.report.get("complete") or "gradmend: warning" in result.stderr:
        return "the checks did not run to the end"
    marks = {number: mark for number, line in enumerate(text.splitlines(), 1) if (mark := MARK.search(line))}
    innocent = {number for number, mark in marks.items() if mark[1] == "innocent"}
    marks, found = {number: mark for number, mark in marks.items() if number not in innocent}, result.found()
    if blamed := [entry for entry in (*found, *result.found("notes")) if entry[0] in innocent]:
        return f"an innocent line is blamed: {blamed}"
    if not marks:
        return f"false alarm: {found}" if found else f"exit status {result.status}" if result.status else None
    hits = [(line, cause) for line, cause in found if line in marks and cause in marks[line][1].split("|")]
    required = {line for line, mark in marks.items() if mark[2]}
    # Variables that are built and never used are reported rightly, marked or not.
    strays = [(line, cause) for line, cause in found if line not in marks and cause != "unused"]
    if not hits or required - {line for line, _ in hits} or strays:
        return f"wanted { {line: mark[1] for line, mark in marks.items()} }, got {found}"
    return None


def _child(folder, words):
    os.chdir(folder)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for number, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), number)
    signal.alarm(SECONDS)
    status = 0
    try:
        if words is None:
            import_module("runpy").run_path("train.py", run_name="__main__")
        else:
            sys.argv = ["gradmend", *words]
            import_module("gradmend.cli").main()
    except SystemExit as request:
        status = request.code or 0
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    for module in (*sys.argv[1:], "gradmend.cli"):
        import_module(module)
    for framework in {"tensorflow", "torch", "jax"} & sys.modules.keys():
        import_module(f"gradmend.frameworks.{framework}.recording")
    gc.freeze()  # or the first collection in each fork copies every page
    for order in sys.stdin:
        if (child := os.fork()) == 0:
            _child(*json.loads(order))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    os._exit(0)  # tearing TensorFlow down takes seconds
