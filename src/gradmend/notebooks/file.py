"""An `.ipynb` file. An edit replaces the text of the cells' sources, and leaves every other byte as it is."""

import json
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import nbformat

from gradmend.notebooks.cells import Cell, lines_of

_BETWEEN_VALUES = re.compile(r"[\s,:]*")


class NotebookError(ValueError):
    """The file is no notebook that gradmend can run."""


@dataclass(frozen=True)
class Notebook:
    text: str
    cells: tuple[Cell, ...]
    """The code cells."""

    @classmethod
    def read(cls, path: Path) -> "Notebook":
        return cls.parse(path.read_bytes(), path.name)

    @classmethod
    def parse(cls, data: bytes, name: str) -> "Notebook":
        try:
            text = data.decode("utf-8")
            with warnings.catch_warnings(action="ignore"):
                # Not `nbformat.reads`, which also holds a notebook to a schema that many working ones break.
                content = nbformat.reader.reads(text.removeprefix("\ufeff"))
            if content.nbformat != 4:
                raise ValueError(f"it has format {content.nbformat}; open and save it in Jupyter to get format 4")
            language = content.metadata.get("kernelspec", {}).get("language") or "python"
            if not language.lower().startswith("python"):
                raise ValueError(f"it is written in {language}")
            code = [(number, cell) for number, cell in enumerate(content.cells, 1) if cell.cell_type == "code"]
            return cls(text, tuple(Cell(number, "".join(cell.source)) for number, cell in code))
        except (ValueError, AttributeError, TypeError, nbformat.ValidationError) as error:
            raise NotebookError(f"cannot read {name} as a Python notebook: {str(error).splitlines()[0]}") from None

    @cached_property
    def _sources(self) -> list[slice]:
        """Where each cell's source stands in the text, for cells of every kind."""
        cells = _member(self.text, self.text.index("{"), "cells")
        return [_member(self.text, cell.start, "source") for cell in _values(self.text, cells.start)]

    def line_in_file(self, cell: int, line: int) -> int:
        """The line of the file that holds a line of a cell."""
        source = self._sources[cell - 1]
        items = list(_values(self.text, source.start)) if self.text[source.start] == "[" else []
        return self.text.count("\n", 0, (items[line - 1] if 0 < line <= len(items) else source).start) + 1

    def with_sources(self, sources: Mapping[int, str]) -> str:
        """The file's text with new sources for the cells of these numbers, laid out as the old ones were."""
        text = self.text
        for number in sorted(sources, reverse=True):
            span = self._sources[number - 1]
            text = text[: span.start] + _laid_out_like(self.text[span], sources[number]) + text[span.stop :]
        return text


def _values(text: str, start: int) -> Iterator[slice]:
    """The items of the JSON array, or the keys and values of the object, that opens at `start`."""
    end, decoder = start + 1, json.JSONDecoder()
    while (gap := _BETWEEN_VALUES.match(text, end)) and text[gap.end()] not in "]}":
        end = decoder.raw_decode(text, gap.end())[1]
        yield slice(gap.end(), end)


def _member(text: str, start: int, key: str) -> slice:
    values = list(_values(text, start))
    return {json.loads(text[name]): value for name, value in zip(values[::2], values[1::2], strict=True)}[key]


def _laid_out_like(old: str, source: str) -> str:
    if not old.startswith("["):
        return json.dumps(source, ensure_ascii=old.isascii())
    items = list(_values(old, 0))
    opening, closing = old[: items[0].start], old[items[-1].stop :]
    between = old[items[0].stop : items[1].start] if len(items) > 1 else "," + (opening[1:] or " ")
    spelt = {json.loads(old[item]): old[item] for item in items}
    lines = (spelt.get(line) or json.dumps(line, ensure_ascii=old.isascii()) for line in lines_of(source))
    return opening + between.join(lines) + closing
