"""Object code on disk. Nothing that goes wrong here costs more than compiling again.

An entry is written under a temporary name and then renamed, so another process sees all of it or nothing.
It opens with a digest of its key and its contents, so a damaged or misplaced one is never run.
"""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import platformdirs

_SUFFIX = ".kernel"
_MOST_BYTES = 256 * 2**20
_GENERATOR = ("ir", "backends/loops", "backends/cpu")


def directory() -> Path:
    if chosen := os.environ.get("GRADMEND_CACHE_DIR"):
        return Path(chosen).expanduser()
    return platformdirs.user_cache_path("gradmend", appauthor=False)


@cache
def _generator() -> bytes:
    """Names the code that writes the code, so that no entry outlives a change to it."""
    compiler = Path(__file__).parents[2]
    files = sorted(file for part in _GENERATOR for file in (compiler / part).rglob("*.py"))
    if not files:
        raise FileNotFoundError("gradmend is installed without its source")
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


def _seal(path: Path, contents: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + contents).digest()


def _read(path: Path) -> bytes | None:
    with path.open("rb") as file:
        # Machine code from another user's file would run with this user's rights.
        if hasattr(os, "getuid") and os.fstat(file.fileno()).st_uid not in (0, os.getuid()):
            return None
        seal, contents = file.read(32), file.read()
    return contents if seal == _seal(path, contents) else None


def _write(path: Path, contents: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    handle, temporary = tempfile.mkstemp(_SUFFIX, "unfinished-", path.parent)
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(_seal(path, contents) + contents)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


def _trim(folder: Path) -> None:
    """Drops the oldest entries."""
    entries = sorted(((path.stat(), path) for path in folder.glob(f"*{_SUFFIX}")), key=lambda e: -e[0].st_mtime)
    total = 0
    for status, path in entries:
        total += status.st_size
        if total > _MOST_BYTES:
            path.unlink(missing_ok=True)


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    path = None
    # `Path.home` raises `RuntimeError` for a user without a home.
    with contextlib.suppress(OSError, RuntimeError):
        path = directory() / (hashlib.sha256(_generator() + key.encode()).hexdigest() + _SUFFIX)
        if (found := _read(path)) is not None:
            return found
    contents = make()
    if path is not None:
        with contextlib.suppress(OSError):
            _write(path, contents)
            _trim(path.parent)
    return contents
