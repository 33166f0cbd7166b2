"""The files and streams that differentiated values were written to during a run."""

import io
import logging
import os
from collections.abc import Hashable, Sequence
from typing import Any

from gradmend.compiler.backends.python.tape import Home

_WRITERS = ("write", "save", "dump", "safe_dump", "to_", "tofile")
# NumPy adds these to the name that it is given.
_SUFFIXES = (".npy", ".npz")
_EMPTYING = ("w", "wb", "wt", "w+", "wb+", "w+b")


def is_stream(value: Any) -> bool:
    return isinstance(value, io.IOBase)


def is_file_name(value: Any) -> bool:
    return isinstance(value, (str, os.PathLike)) and os.path.isfile(value)


def _by_name(name: Any) -> str:
    path = os.path.realpath(name)
    stem, suffix = os.path.splitext(path)
    return str(stem if suffix in _SUFFIXES else path)


class Files:
    def __init__(self) -> None:
        self._written: dict[Hashable, list[Home]] = {}
        # Streams and what is built on one, such as a CSV writer, by identity. Each is kept so that its id stays.
        self._streams: dict[int, tuple[Any, Hashable]] = {}
        # What was in any file when another program ran or a file was moved. Any file may hold it now.
        self._anywhere: list[Home] = []

    def given_away(self) -> list[Home]:
        self._anywhere += [home for homes in self._written.values() for home in homes]
        return list(self._anywhere)

    def _key(self, value: Any) -> Hashable:
        if id(value) in self._streams:
            return self._streams[id(value)][1]
        if is_stream(value):
            name = getattr(value, "name", None)
            self._streams[id(value)] = (value, _by_name(name) if is_file_name(name) else id(value))
            return self._streams[id(value)][1]
        is_named = is_file_name(value) or (
            isinstance(value, (str, os.PathLike)) and any(is_file_name(f"{value}{suffix}") for suffix in _SUFFIXES)
        )
        return _by_name(value) if is_named else None

    def held_in(self, leaves: Sequence[Any]) -> list[Home]:
        """What was written to the files and streams among a call's receiver and arguments."""
        keys = [key for key in map(self._key, leaves) if key is not None] if self._written or self._anywhere else []
        return [home for key in keys for home in (*self._written.get(key, ()), *self._anywhere)]

    def target(self, name: str, leaves: Sequence[Any]) -> Any:
        """The stream or file that a call has written to, if it was one that writes."""
        found = (leaf for leaf in leaves if self._key(leaf) is not None)
        return next(found, None) if name.startswith(_WRITERS) else None

    def wrote(self, target: Any, slot: int) -> None:
        """A stream is added to, and a file that is given by name is replaced."""
        key = self._key(target)
        if id(target) not in self._streams:
            self._written.pop(key, None)
        if slot:
            self._written.setdefault(key, []).append(slot)

    def kept_by(self, holder: Any, slot: int) -> None:
        """From now on `holder` is like a stream that the values were written to."""
        self._streams.setdefault(id(holder), (holder, id(holder)))
        self.wrote(holder, slot)

    def logged(self, logger: Any, slot: int) -> None:
        logger = logger if isinstance(logger, logging.Logger) else logging.root
        while logger is not None:
            for stream in filter(is_stream, (getattr(handler, "stream", None) for handler in logger.handlers)):
                self.wrote(stream, slot)
            logger = logger.parent if logger.propagate else None

    def made(self, name: str, result: Any, leaves: Sequence[Any]) -> None:
        """Notes a file that was emptied by opening it, and a writer that was put on a stream."""
        if name == "open" and is_stream(result) and any(type(leaf) is str and leaf in _EMPTYING for leaf in leaves):
            self._written.pop(self._key(result), None)
        elif name.lower().endswith("writer") and (stream := next(filter(is_stream, leaves), None)):
            self._streams[id(result)] = (result, self._key(stream))
