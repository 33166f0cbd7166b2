"""The records that the recorder's parts share: ops, tapes, and what each thread is doing."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

from gradmend.diagnose.flow import Cut, Place, Shape, Stack
from gradmend.diagnose.session import Session

clock = count()


class Value(NamedTuple):
    """A tensor without its memory. Eager and symbolic tensors draw their ids from one counter."""

    id: int
    dtype: Any
    shape: Shape | None = None


def values(tensors: Any) -> tuple[Value, ...]:
    return tuple([Value(tensor._id, tensor.dtype, tensor._shape_tuple()) for tensor in tensors])


@dataclass(slots=True, eq=False)
class Op:
    """One op, eager or staged."""

    type: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    place: Place
    tapes: tuple[int, ...] = ()
    """The serial numbers of the tapes that were recording."""
    time: int = 0
    attrs: tuple[Any, ...] = ()
    staged: Any = None
    """The `tf.Operation`, if it is part of a graph."""
    detail: Any = None
    """A called function's graph, a custom gradient's `Rule`, a callback's function, or the array that left."""
    noisy: bool = False
    """See `kinds.is_noisy`."""

    def attr(self, name: str) -> Any:
        if self.staged is not None:
            return self.staged.get_attr(name)
        return self.attrs[2 * self.attrs[::2].index(name) + 1]


# Types of op that exist only in the record.
CALL, EXIT, RULE = "FunctionCall", "ToHost", "CustomGradient"


@dataclass(slots=True, eq=False)
class OpenTape:
    place: Place
    graph: Any
    """None for an eager tape."""
    watches_variables: bool
    serial: int = field(default_factory=lambda: next(clock))
    watched: dict[int, tuple[int, Stack]] = field(default_factory=dict)
    """When and where each tensor was first watched."""
    variables: set[int] = field(default_factory=set)
    """The handles of the variables that it followed, as of its latest request."""
    epoch: int | None = None
    """The spell of eager recording that covers the whole tape, if one does."""
    made: set[int] = field(default_factory=set)
    held: dict[int, Any] = field(default_factory=dict)
    """The eager tensors that a replay cannot compute for itself."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.tapes: list[OpenTape] = []
        self.quiet = False
        self.exporting = False
        self.asking = False
        """Inside a request for gradients, where any further request is the framework's own business."""


class Scene:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.thread = _Thread()
        self.without_gradient: set[tuple[str, int]] = set()
        """(op type, input) for which a gradient function has returned None."""
        self.registered_cuts: dict[tuple[str, int], Cut] = {}
        """The same for the user's own functions, by the name that each is registered under."""
        self.cut_callbacks: dict[bytes, list[bool]] = {}
        """For each `py_function` that has been differentiated, which of its inputs got no gradient."""

    def open_tapes(self) -> tuple[int, ...]:
        return tuple([tape.serial for tape in self.thread.tapes])

    @contextmanager
    def quiet(self) -> Iterator[None]:
        """For ops that are no part of the record."""
        was, self.thread.quiet = self.thread.quiet, True
        try:
            yield
        finally:
            self.thread.quiet = was
