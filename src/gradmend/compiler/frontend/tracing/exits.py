"""`continue`, `break` and `return`, as flags among a frame's variables, which branches merge like any others."""

from collections.abc import Callable
from typing import Any

from gradmend.compiler.frontend.tracing.branches import Truth, branch
from gradmend.compiler.frontend.tracing.frames import Frame
from gradmend.compiler.frontend.tracing.truth import either
from gradmend.compiler.frontend.tracing.values import NOTHING

CONTINUE, BREAK, RETURN, RESULT = "$continue", "$break", "$return", "$result"
_FLAGS = (CONTINUE, BREAK, RETURN)
LEAVING_A_LOOP: dict[str, Any] = {BREAK: False, RETURN: False, RESULT: NOTHING}


def begin_call(frame: Frame) -> None:
    frame.entries.update({CONTINUE: False, **LEAVING_A_LOOP})


def begin_iteration(frame: Frame) -> None:
    for name, unset in {CONTINUE: False, **LEAVING_A_LOOP}.items():
        if frame.entry(name) is not unset:
            frame.set(name, unset)


def clear(frame: Frame, flag: str) -> None:
    if frame.entry(flag) is not False:
        frame.set(flag, False)


def _any_of(frame: Frame, flags: tuple[str, ...]) -> Truth:
    raised: Truth = False
    for flag in flags:
        raised = either(raised, frame.read(flag))
    return raised


def stops(frame: Frame) -> Truth:
    return _any_of(frame, (BREAK, RETURN))


def has_left(frame: Frame) -> bool:
    """Whether control may have left the block that is running."""
    return any(frame.entries[flag] is not False for flag in _FLAGS)


def unless_left(frame: Frame, action: Callable[[], None]) -> None:
    possible = [flag for flag in _FLAGS if frame.entry(flag) is not False]

    def left() -> None:
        if len(possible) == 1:
            frame.set(possible[0], True)

    def stayed() -> None:
        begin_iteration(frame)
        action()

    branch(_any_of(frame, _FLAGS), left, stayed)
