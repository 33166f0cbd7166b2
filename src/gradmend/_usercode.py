"""Tells the user's own code from installed packages, the standard library and gradmend."""

import os
import sys
import sysconfig
from functools import cache
from importlib.metadata import distributions
from types import FrameType

_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
_LIBRARY_ROOTS = tuple(
    os.path.realpath(root) + os.sep
    for root in (os.path.dirname(__file__), sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib"))
)


@cache
def is_user_file(filename: str) -> bool:
    if filename.startswith("<"):
        return not filename.startswith(("<frozen", "<gradmend"))
    path = os.path.realpath(filename)
    if path.startswith(_LIBRARY_ROOTS) or not _PACKAGE_FOLDERS.isdisjoint(path.split(os.sep)):
        return False
    folders = (os.path.realpath(entry) + os.sep for entry in sys.path if isinstance(entry, str))
    return not any(path.startswith(folder) and path[len(folder) :] in _installed_in(folder) for folder in folders)


@cache
def _installed_in(folder: str) -> frozenset[str]:
    """The files that `pip install --target` has put in a folder."""
    records = (found.read_text("RECORD") or "" for found in distributions(path=[folder]))
    return frozenset(os.path.normpath(line.partition(",")[0]) for record in records for line in record.splitlines())


def cell_file(notebook: os.PathLike[str], number: int) -> str:
    """The file name under which a notebook's cell runs, so that every message with a file and line names the cell."""
    return f"{os.fspath(notebook)}:cell {number}"


def split_cell(filename: str) -> tuple[str, int | None]:
    """The real file, and the number of the cell if the name is a cell's."""
    notebook, _, number = filename.rpartition(":cell ")
    return (notebook, int(number)) if is_notebook(notebook) and number.isdecimal() else (filename, None)


def is_notebook(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).lower().endswith(".ipynb")


def _written_at(frame: FrameType) -> tuple[str, int] | None:
    """AutoGraph runs a rewritten copy of a function. The call that started it holds the map back to the source."""
    place = frame.f_code.co_filename, frame.f_lineno
    if not os.path.basename(place[0]).startswith("__autograph_generated_file"):
        return place
    outer: FrameType | None = frame
    while outer := outer and outer.f_back:
        if outer.f_code.co_name == "converted_call":
            origin = getattr(outer.f_locals.get("converted_f"), "ag_source_map", {}).get(place)
            if origin is not None:
                return origin.loc.filename, origin.loc.lineno
    return None


def user_place() -> tuple[str, int] | None:
    """The file and number of the innermost line of the user's own code."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_user_file(frame.f_code.co_filename) and (place := _written_at(frame)) and is_user_file(place[0]):
            return place
        frame = frame.f_back
    return None


def user_line() -> str:
    """That place as `file:line`."""
    place = user_place()
    return f"{place[0]}:{place[1]}" if place else "an unknown line"
