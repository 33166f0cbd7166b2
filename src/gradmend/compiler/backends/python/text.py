"""Text that spells differentiated values. It remembers which, so that a number parsed from it is no constant."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from gradmend.compiler import trees
from gradmend.compiler.backends.python.scalars import Arithmetic
from gradmend.compiler.backends.python.tape import Adjoints, Home, Tape, accumulate, made_up
from gradmend.compiler.frontend import library

PARSED = "a differentiated value is turned into text or saved, and is read back here as a constant"
_SHAPING = (
    *("__mod__", "__getitem__", "__mul__", "__rmul__"),
    *("format", "format_map", "join", "replace", "translate", "encode", "decode", "lower", "upper", "casefold"),
    *("strip", "lstrip", "rstrip", "removeprefix", "removesuffix", "center", "ljust", "rjust", "zfill", "expandtabs"),
    *("split", "rsplit", "splitlines", "partition", "rpartition"),
)


class Spelt:
    """A `str` or `bytes`, with the slot through which its values can be blamed."""

    _base: Any
    _slot: int
    _tape: weakref.ref[Tape]

    def plain(self) -> Any:
        return self._base.__getitem__(self, slice(None))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._base, (self.plain(),)

    def __add__(self, other: Any) -> Any:
        return self._sum(self, other) if isinstance(other, self._base) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return self._sum(other, self) if isinstance(other, self._base) else NotImplemented

    def _sum(self, left: Any, right: Any) -> Any:
        return carrying(self._tape(), self._base.__add__)(left, right)

    def _noted(self) -> Any:
        """Libraries count on `str(text)` to be an exact `str`, so whoever asked for that marks it."""
        if (tape := self._tape()) and not tape.finished:
            tape.spelt.append(self._slot)
        return self.plain()

    def __str__(self) -> str:
        return str(self._noted())

    def __repr__(self) -> str:
        return repr(self._noted())

    def __format__(self, spec: str) -> str:
        return format(self._noted(), spec)


class _Text(Spelt, str):
    _base = str

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))


class _Bytes(Spelt, bytes):
    _base = bytes


def _passing_on(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: carrying(self._tape(), method)(self, *args, **kwargs)


for _kind in (_Text, _Bytes):
    for _name in (name for name in _SHAPING if hasattr(_kind._base, name)):
        setattr(_kind, _name, _passing_on(getattr(_kind._base, _name)))


def _reverse_joined(adjoints: Adjoints, slot: int, homes: list[Home]) -> None:
    for home in homes if adjoints[slot] else ():
        accumulate(adjoints, home, made_up(home))


def joined(tape: Tape, homes: Iterable[Home]) -> int:
    """One slot that stands for all of `homes` as they are now, or 0. No real gradient ever reaches it."""
    distinct = [home for home in dict.fromkeys(homes) if home]
    if not distinct or tape.finished:
        return 0
    if len(distinct) == 1 and isinstance(distinct[0], int):
        return distinct[0]
    tape.steps.append((_reverse_joined, tape.new_slot(), distinct))
    return tape.slots


def spelt(tape: Tape, homes: Iterable[Home], result: Any) -> Any:
    """`result`, with the text in it marked as made from the values at `homes`."""
    if not (slot := joined(tape, homes)):
        return result
    tape.spelt.append(slot)

    def marked(leaf: Any) -> Any:
        if not isinstance(leaf, (str, bytes)):
            return leaf
        bare = leaf.plain() if isinstance(leaf, Spelt) else leaf
        text = _Text(bare) if isinstance(bare, str) else _Bytes(bare)
        text._tape, text._slot = weakref.ref(tape), slot
        return text

    return trees.sparing(marked, result)


def sources(tape: Tape, leaves: Iterable[Any]) -> list[Home]:
    """What the text among `leaves` was made from."""
    return [leaf._slot for leaf in leaves if isinstance(leaf, Spelt) and leaf._tape() is tape]


def carrying(tape: Tape | None, function: Callable[..., Any], given: Callable[[Any], Any] | None = None) -> Any:
    """`function`, which makes text, with that marked by what it was given or had spelt out while it ran."""
    if tape is None or tape.finished:
        return function

    def call(*args: Any, **kwargs: Any) -> Any:
        start = len(tape.spelt)
        if getattr(function, "__name__", "") == "join" and args:
            args = (*args[:-1], list(args[-1]))
        leaves = trees.leaves((args, kwargs))
        parts = [part for leaf in leaves for part in (leaf.parts if type(leaf) is library.Complex else [leaf])]
        arrays: list[Any] = [part for part in parts if isinstance(part, Arithmetic) and part._tape is tape]
        result = function(*(args if given is None else map(given, args)), **kwargs)
        return spelt(tape, [*sources(tape, leaves), *(each._home() for each in arrays), *tape.spelt[start:]], result)

    return call
