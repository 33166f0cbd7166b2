"""When a loop's first iteration runs ahead of it: a variable starts as None, or with fewer axes than it ends."""

from typing import Any

from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.facts import CannotRoll, Key
from gradmend.compiler.frontend.tracing.frames import Frame, InMemory
from gradmend.compiler.frontend.tracing.layouts import is_absent
from gradmend.compiler.frontend.tracing.values import resolved

MOST = 2
_ABSENT = "absent"


def _outline(entry: Any) -> Any:
    if is_absent(entry):
        return _ABSENT
    return "list" if isinstance(entry, list) else 0 if isinstance(entry, InMemory) else len(getattr(entry, "shape", ()))


def asked_for(loop: Key, frame: Frame, name: str, first: Any) -> BaseException:
    facts = builder().facts
    known, reason = facts.get("peels", loop) or (), (frame.key, name, _outline(first))
    if reason in known and not facts.has_changed:
        return CannotRoll(f"`{name}` does not settle on one type and shape")
    return facts.restart_with("peels", loop, value=(*known, reason))


def is_due(can_stop: bool, done: int) -> bool:
    """For the loop that is about to be traced, `done` iterations in."""
    b = builder()
    for frame_key, name, outline in b.facts.get("peels", b.key) or ():
        grows_from_none = b.facts.get("from none", b.key, frame_key, name) and not can_stop
        if done >= MOST or (outline == _ABSENT and (done or grows_from_none)):
            continue
        frames = [frame for frame in b.frames.get(frame_key, ()) if frame.home.is_open]
        if frames and _outline(resolved(frames[-1].entry(name))) == outline:
            return True
    return False
