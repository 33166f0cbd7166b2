"""A report as the flat list that build servers read: a level, a message and a place for each entry."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from gradmend._usercode import split_cell
from gradmend.diagnose.flow import Position
from gradmend.diagnose.report import Finding, Report

Level = Literal["error", "warning", "note"]
NOT_CHECKED = "not-checked"


class Entry(NamedTuple):
    """Plain values only, so that it can travel between pytest's processes."""

    level: Level
    rule: str
    message: str
    file: str = ""
    line: int | None = None
    """In the file itself, also for a notebook."""
    column: int | None = None
    end_column: int | None = None
    """Columns count characters from 1, and the last is not included."""


def of(report: Report) -> Iterator[Entry]:
    yield from (_entry("error", found) for found in report.findings)
    yield from (_entry("note", note) for note in report.notes)
    yield from (Entry("warning", NOT_CHECKED, gap) for gap in report.gaps)


def _entry(level: Level, found: Finding) -> Entry:
    doubt = " (likely)" if found.certainty == "likely" else ""
    entry = Entry(level, found.cause, f"{found.message}{doubt}\nhelp: {found.help}")
    file, cell = split_cell(found.position.file)
    if not os.path.isfile(file):
        return entry
    if cell is None:
        column, end_column = _columns(found.position, dict(found.excerpt).get(found.position.line))
        return entry._replace(file=file, line=found.line, column=column, end_column=end_column)
    from gradmend.notebooks.file import Notebook

    line = Notebook.read(Path(file)).line_in_file(cell, found.position.line)
    return entry._replace(file=file, line=line, message=f"cell {cell}, line {found.line}: {entry.message}")


def _columns(position: Position, code: str | None) -> tuple[int, int] | tuple[None, None]:
    if code is None or position.column is None or position.end_column is None or position.end_line != position.line:
        return None, None
    raw = code.encode(errors="replace")
    first, last = (len(raw[:offset].decode(errors="ignore")) + 1 for offset in (position.column, position.end_column))
    return first, last


def checkout() -> Path:
    """The folder that paths are given from. Call it before the user's code can change directory."""
    here = Path.cwd().resolve()
    named = [Path(workspace).resolve()] if (workspace := os.environ.get("GITHUB_WORKSPACE")) else []
    found = (folder for folder in (here, *here.parents) if (folder / ".git").exists())
    return next((folder for folder in (*named, *found) if here.is_relative_to(folder)), here)


def path_from(root: Path, file: str) -> Path:
    """Relative to `root` if it lies there, else absolute."""
    path = Path(file).resolve()
    return path.relative_to(root) if path.is_relative_to(root) else path
