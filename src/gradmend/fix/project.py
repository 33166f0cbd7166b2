"""The user's files, as they are on disk and as patches would leave them."""

from collections.abc import Mapping
from pathlib import Path

from gradmend._usercode import is_notebook
from gradmend.fix.sources import SourceError, SourceFile
from gradmend.fix.syntax import Document

Texts = Mapping[Path, str]
"""The new text of each edited file."""


def read(path: Path) -> SourceFile:
    if is_notebook(path):
        from gradmend.fix.notebooks import NotebookFile  # IPython takes a while to import.

        return NotebookFile.read(path)
    return SourceFile.read(path)


class Project:
    def __init__(self, script: Path, started_ns: int) -> None:
        self._started_ns = started_ns
        self._files = {script.resolve(): read(script.resolve())}
        self._documents: dict[tuple[Path, str], Document] = {}

    def file(self, path: Path) -> SourceFile:
        if path not in self._files:
            file = read(path)
            if path.stat().st_mtime_ns > self._started_ns and path.stat().st_ctime_ns > self._started_ns:
                raise SourceError(f"{path} changed while the script was running; run the command again")
            self._files[path] = file
        return self._files[path]

    def text(self, texts: Texts, path: Path) -> str:
        return texts[path] if path in texts else self.file(path).text

    def document(self, texts: Texts, path: Path) -> Document:
        key = path, self.text(texts, path)
        if key not in self._documents:
            self._documents[key] = Document(*key)
        return self._documents[key]

    def encoded(self, texts: Texts) -> dict[Path, bytes]:
        return {path: self.file(path).encode(text) for path, text in texts.items()}
