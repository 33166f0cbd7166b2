"""The `[tool.gradmend]` table of `pyproject.toml`."""

import tomllib
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from gradmend.diagnose import ignoring


class Format(StrEnum):
    TEXT = "text"
    GITHUB = "github"
    SARIF = "sarif"
    JSON = "json"


class SettingsError(ValueError):
    """The settings cannot be read, or one of them is wrong."""


class Settings(NamedTuple):
    ignore: frozenset[str] = frozenset()
    steps: int | None = None
    format: Format = Format.TEXT


def load(start: Path | None = None) -> Settings:
    """The nearest table at or above `start`, else the nearest at or above the working directory."""
    places = [place.resolve() for place in (start, Path()) if place is not None]
    for file in (folder / "pyproject.toml" for place in places for folder in (place, *place.parents)):
        try:
            if file.is_file() and (table := _table(file)) is not None:
                return _checked(table)
        except (OSError, ValueError) as error:
            raise SettingsError(f"{file}: {error}") from None
    return Settings()


def _table(file: Path) -> object:
    data = file.read_bytes()
    # A broken file that is about other tools must not stop a diagnosis.
    tools = tomllib.loads(data.decode("utf-8-sig")).get("tool") if b"gradmend" in data else None
    return tools.get("gradmend") if isinstance(tools, dict) else None


def _checked(table: object) -> Settings:
    if not isinstance(table, dict):
        raise ValueError("tool.gradmend must be a table")
    if unknown := [key for key in table if key not in Settings._fields]:
        raise ValueError(f"[tool.gradmend] has no setting {unknown[0]!r}; it has {', '.join(Settings._fields)}")
    ignore, steps, form = table.get("ignore", []), table.get("steps"), table.get("format", Format.TEXT)
    if not isinstance(ignore, list) or not all(isinstance(entry, str) for entry in ignore):
        raise ValueError(f"ignore in [tool.gradmend] must be a list of strings, not {ignore!r}")
    if steps is not None and (type(steps) is not int or steps < 1):
        raise ValueError(f"steps in [tool.gradmend] must be a whole number from 1 up, not {steps!r}")
    if form not in list(Format):
        raise ValueError(f"format in [tool.gradmend] must be one of {', '.join(Format)}, not {form!r}")
    return Settings(ignoring.validated(ignore), steps, Format(form))
