"""Reads and writes the user's source files, byte for byte outside the edit."""

import difflib
import io
import os
import re
import shutil
import tempfile
import tokenize
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from gradmend._usercode import is_user_file


class SourceError(Exception):
    """A file cannot be edited safely."""


@dataclass(frozen=True)
class SourceFile:
    """A file as it was when first read. `text` keeps the file's own line ends."""

    path: Path
    data: bytes
    encoding: str
    text: str

    @classmethod
    def read(cls, path: Path) -> "SourceFile":
        if not is_user_file(str(path)):
            raise SourceError(f"{path} belongs to an installed package, which is never edited")
        try:
            data = path.read_bytes()
            encoding, _ = tokenize.detect_encoding(io.BytesIO(re.sub(rb"\r\n?", b"\n", data)).readline)
            text = data.decode(encoding)
        except OSError as error:
            raise SourceError(f"cannot read {path}: {error.strerror}") from error
        except (SyntaxError, UnicodeError, LookupError) as error:
            raise SourceError(f"{path} is not in UTF-8 or in an encoding that it declares: {error}") from error
        if text.encode(encoding) != data:
            raise SourceError(f"{path} would not survive being saved again as {encoding}")
        return cls(path, data, encoding, text)

    def encode(self, text: str) -> bytes:
        return text.encode(self.encoding)

    def diff(self, text: str) -> bytes:
        """A unified diff in the file's own bytes, so that `patch -p1` and `git apply` take it."""
        name = os.fsencode(Path(shown(self.path)).as_posix().lstrip("/"))
        tab = b"\t" if b" " in name else b""
        before, after = (io.BytesIO(data).readlines() for data in (self.data, self.encode(text)))
        lines = difflib.diff_bytes(difflib.unified_diff, before, after, b"a/" + name + tab, b"b/" + name + tab)
        return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)


def shown(path: Path) -> str:
    """The path as the user would type it."""
    here = Path.cwd().resolve()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)


def split_lines(text: str) -> list[str]:
    """Lines as Python counts them: `str.splitlines` also breaks at form feeds and U+2028."""
    return re.split(r"\r\n|\r|\n", text)


def moved_line(before: str, after: str, line: int) -> int | None:
    """Where `line` of `before` stands in `after`; None if an edit changed more than its indentation."""
    old, new = ([row.strip() for row in split_lines(text)] for text in (before, after))
    for start, target, size in difflib.SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks():
        if start < line <= start + size:
            return target + line - start
    return None


def write_all(texts: Mapping[SourceFile, str]) -> None:
    """Changes every file, or none: all are staged first, and a failure part-way is rolled back."""
    with ExitStack() as cleanup:
        writes = [_Write(file, file.encode(text), cleanup) for file, text in texts.items()]
        for file in texts:
            _check_unchanged(file)
        with ExitStack() as rollback:
            for write in writes:
                rollback.callback(write.undo)
                write.apply()
            rollback.pop_all()


def _check_unchanged(file: SourceFile) -> None:
    if not file.path.is_file() or file.path.read_bytes() != file.data:
        raise SourceError(f"{shown(file.path)} changed while the patch was being proved; run the command again")


class _Write:
    """Renames a copy over the file, which is atomic. Where a copy would lack something, it writes in place."""

    def __init__(self, file: SourceFile, data: bytes, cleanup: ExitStack) -> None:
        _check_unchanged(file)
        status = file.path.stat()
        if not status.st_mode & 0o222 or not os.access(file.path, os.W_OK):
            raise SourceError(f"{shown(file.path)} is read-only")
        self._file, self._data = file, data
        self._copies: dict[bytes, Path] = {}
        if status.st_nlink == 1:
            with suppress(OSError):
                self._copies = {content: _stand_in(file.path, content, cleanup) for content in (data, file.data)}

    def apply(self) -> None:
        try:
            self._put(self._data)
        except OSError as error:
            raise SourceError(f"cannot write {shown(self._file.path)}: {error.strerror}") from error

    def undo(self) -> None:
        if self._file.path.read_bytes() != self._file.data:
            self._put(self._file.data)

    def _put(self, data: bytes) -> None:
        if self._copies:
            with suppress(OSError):  # A file that is a mount point cannot be renamed over.
                os.replace(self._copies[data], self._file.path)
                return
        with open(self._file.path, "r+b") as stream:
            # The new end goes first, so that a full disk shows while the old text is still whole.
            size = stream.seek(0, os.SEEK_END)
            stream.write(data[size:])
            stream.seek(0)
            stream.write(data[:size])
            stream.truncate(len(data))
            os.fsync(stream.fileno())


def _stand_in(path: Path, data: bytes, cleanup: ExitStack) -> Path:
    """A file beside `path`, with the same owner, mode and extended attributes, which include its access list."""
    handle, name = tempfile.mkstemp(dir=path.parent, prefix=".gradmend-")
    cleanup.callback(Path(name).unlink, missing_ok=True)
    with open(handle, "wb") as stream:
        stream.write(data)
        stream.flush()
        os.fsync(handle)
    status = path.stat()
    if (status.st_uid, status.st_gid) != (os.stat(name).st_uid, os.stat(name).st_gid):
        os.chown(name, status.st_uid, status.st_gid)
    shutil.copystat(path, name)
    os.utime(name)
    if not hasattr(os, "listxattr") or _attributes(name) != _attributes(path):
        raise OSError("the copy may lack the file's extended attributes")
    return Path(name)


def _attributes(path: str | Path) -> dict[str, bytes]:
    return {name: os.getxattr(path, name) for name in os.listxattr(path)}
