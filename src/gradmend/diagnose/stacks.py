"""Turns the Python stack into the user's own frames and the layer that is running."""

import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from types import CodeType, FrameType
from typing import Any, NamedTuple

from gradmend._usercode import is_user_file
from gradmend.diagnose.flow import Place, Position, Stack


class LayerInfo(NamedTuple):
    name: str
    maker: Stack
    container: bool
    """A model that only calls other layers."""


LAYER_CODE: dict[CodeType, Callable[[Any], LayerInfo]] = {}
"""Library methods in which `self` is a running layer, and how to describe that layer."""

GENERATED: dict[str, Callable[[Position], Position | None]] = {}
"""Files of code that a framework generated from the user's, and how to map a position back."""

_MOST_CODES = 50_000
# Keyed by id, because hashing a code object reads all of it. Each entry keeps its code alive.
_codes: dict[int, tuple[CodeType, dict[int, Position | None] | None, Callable[[Any], LayerInfo] | None]] = {}
_places: dict[Place, Place] = {}


def forget() -> None:
    """Call after changing `LAYER_CODE`."""
    _codes.clear()
    _places.clear()


def here() -> Place:
    return _place(_frames(sys._getframe(1)))


def place_of(frames: Iterable[tuple[CodeType, int]]) -> Place:
    """The place of (code, last instruction) pairs, innermost first."""
    return _place((code, lasti, None) for code, lasti in frames)


def of_error(error: BaseException) -> Stack:
    """The user's frames at the point where `error` was raised."""
    entries = []
    entry = error.__traceback__
    while entry is not None:
        entries.append((entry.tb_frame.f_code, entry.tb_lasti))
        entry = entry.tb_next
    return place_of(reversed(entries)).stack


def at(code: CodeType, lasti: int) -> Position | None:
    """The position of one instruction, if it is the user's."""
    return next(iter(place_of([(code, lasti)]).stack), None)


def is_in_gradmend(frame: FrameType | None) -> bool:
    """Whether one of gradmend's own ops runs between `frame` and the user's code. It supplies its own gradient."""
    while frame is not None and not is_user_file(frame.f_code.co_filename):
        module = frame.f_globals.get("__name__", "")
        if module.startswith("gradmend.compiler."):
            return True
        frame = frame.f_back
    return False


def _frames(frame: FrameType | None) -> Iterator[tuple[CodeType, int, FrameType]]:
    while frame is not None:
        yield frame.f_code, frame.f_lasti, frame
        frame = frame.f_back


def _place(frames: Iterable[tuple[CodeType, int, FrameType | None]]) -> Place:
    stack: list[Position] = []
    maker: Stack = ()
    layer, direct, block_file = "", True, ""
    for code, lasti, frame in frames:
        if code is _TOP[0]:
            break
        _, positions, describe = _codes.get(id(code)) or _classify(code)
        if positions is not None:
            position = positions[lasti] if lasti in positions else positions.setdefault(lasti, _position(code, lasti))
            # Generated code turns the body of an `if` or `for` into a function, which the user never wrote.
            if position is not None and code.co_filename != block_file:
                stack.append(position)
            if position is not None:
                block_file = code.co_filename if _is_block(code, position) else ""
        elif describe is not None and frame is not None and not (stack and layer):
            info = describe(frame.f_locals.get("self"))
            layer = layer or info.name
            if not stack and info.container:
                direct = False
            elif not stack and info.maker:
                maker, direct = info.maker, True
    place = Place(tuple(stack), layer, maker, direct)
    if len(_places) > _MOST_CODES:
        _places.clear()
    return _places.setdefault(place, place)


_TOP: list[CodeType | None] = [None]


def start_below(code: CodeType | None) -> None:
    """Frames from `code` outwards launched the script and are no part of it."""
    _TOP[0] = code


def _classify(code: CodeType) -> tuple[CodeType, dict[int, Position | None] | None, Callable[[Any], LayerInfo] | None]:
    if len(_codes) > _MOST_CODES:
        _codes.clear()
    # Decorators and dataclasses compile wrappers from strings.
    own = is_user_file(code.co_filename) and (code.co_filename != "<string>" or code.co_name == "<module>")
    _codes[id(code)] = (code, {} if own else None, None if own else LAYER_CODE.get(code))
    return _codes[id(code)]


def _position(code: CodeType, lasti: int) -> Position | None:
    span = next(islice(code.co_positions(), max(lasti, 0) // 2, None), None)
    line, end_line, column, end_column = span or (None, None, None, None)
    position = Position(code.co_filename, line or code.co_firstlineno, code.co_name, column, end_line, end_column)
    translate = GENERATED.get(code.co_filename)
    return translate(position) if translate else position


def _is_block(code: CodeType, position: Position) -> bool:
    return code.co_filename != position.file and not code.co_name.endswith(position.function)
