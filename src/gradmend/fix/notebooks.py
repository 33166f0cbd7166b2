"""A notebook among the files to mend. Repairs edit it as one script, and the user sees and gets edits to cells."""

import difflib
from dataclasses import dataclass
from pathlib import Path

from gradmend._usercode import cell_file
from gradmend.fix.sources import SourceError, SourceFile, shown, split_lines
from gradmend.notebooks.cells import Cell
from gradmend.notebooks.file import Notebook, NotebookError
from gradmend.notebooks.script import Script


@dataclass(frozen=True)
class NotebookFile(SourceFile):
    script: Script

    @classmethod
    def read(cls, path: Path) -> "NotebookFile":
        try:
            script = Script(Notebook.read(path))
        except OSError as error:
            raise SourceError(f"cannot read {path}: {error.strerror}") from error
        except NotebookError as error:
            raise SourceError(str(error)) from error
        return cls(path, script.notebook.text.encode(), "utf-8", script.text, script)

    def encode(self, text: str) -> bytes:
        sources = {cell.number: source for cell, source in self._edited(text).items()}
        return self.script.notebook.with_sources(sources).encode()

    def diff(self, text: str) -> bytes:
        lines: list[str] = []
        for cell, source in self._edited(text).items():
            name = cell_file(Path(shown(self.path)), cell.number)
            lines += difflib.unified_diff(split_lines(cell.source), split_lines(source), name, name, lineterm="")
        return "".join(f"{line}\n" for line in lines).encode(errors="replace")

    def where(self, line: int) -> str:
        cell, line = self.script.place(line)
        return f"{cell_file(Path(shown(self.path)), cell)}:{line}"

    def _edited(self, text: str) -> dict[Cell, str]:
        try:
            return self.script.edited_sources(text)
        except NotebookError as error:
            raise SourceError(f"{shown(self.path)}: {error}") from error
