"""The workflow commands that GitHub Actions shows as annotations on a pull request."""

from collections.abc import Iterable
from pathlib import Path

from gradmend.ci.entries import Entry, path_from

_COMMANDS = {"error": "error", "warning": "warning", "note": "notice"}
_IN_MESSAGE = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_IN_PROPERTY = _IN_MESSAGE | str.maketrans({":": "%3A", ",": "%2C"})


def render(entries: Iterable[Entry], root: Path) -> str:
    return "".join(_command(entry, root) for entry in entries)


def _command(entry: Entry, root: Path) -> str:
    properties = {
        "file": entry.file and path_from(root, entry.file).as_posix(),
        "line": entry.line,
        "col": entry.column,
        "endColumn": entry.end_column,
        "title": f"gradmend ({entry.rule})",
    }
    listed = ",".join(f"{name}={str(value).translate(_IN_PROPERTY)}" for name, value in properties.items() if value)
    return f"::{_COMMANDS[entry.level]} {listed}::{entry.message.translate(_IN_MESSAGE)}\n"
