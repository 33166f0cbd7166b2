"""What every framework's `host_call` shares: pullbacks that wait between the forward and the backward pass.

A staged graph can carry only tensors, so the forward pass hands out a *ticket*, a small integer array, and
the backward pass trades it for the pullback.
"""

import itertools
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gradmend.compiler.backend import HostFunction
from gradmend.compiler.errors import NotDifferentiableError

# A serial number, then a checksum of the outputs.
TICKET_SHAPE = (2,)
TICKET_DTYPE = np.dtype(np.int32)

# Frameworks adopt memory of this alignment in place of copying it.
_ALIGNMENT = 64
_serials = itertools.count()


def no_second_derivative(line: str) -> NotDifferentiableError:
    return NotDifferentiableError(
        f"the op called at {line} runs on the host, where it has a first derivative only. For a second "
        'derivative or forward mode, use `differentiable(fn, route="tensor")`, which makes it of the '
        "framework's own ops (`op.explain(*args)` shows the route)."
    )


def conform(outputs: Sequence[Any], types: Sequence[tuple[Sequence[Any], np.dtype[Any]]]) -> list[np.ndarray]:
    """`outputs` in the promised dtypes. A broken promise about a shape must not reach compiled code."""
    if len(outputs) != len(types):
        raise ValueError(f"the function returned {len(outputs)} arrays where {len(types)} were expected")
    arrays = [np.asarray(output, dtype) for output, (_, dtype) in zip(outputs, types, strict=True)]
    for array, (sizes, _) in zip(arrays, types, strict=True):
        expected = tuple(size if isinstance(size, int) else None for size in sizes)
        if array.ndim != len(expected) or any(a not in (None, b) for a, b in zip(expected, array.shape, strict=True)):
            raise ValueError(f"the function returned shape {array.shape} where {expected} was expected")
    return arrays


class Call:
    """One run of a host function, seen from its float inputs and outputs only."""

    def __init__(self, function: HostFunction, inputs: Sequence[np.ndarray]) -> None:
        outputs, self._pullback = function(inputs)
        self.outputs = list(map(np.asarray, outputs))
        self._input_types = [(array.shape, array.dtype) for array in inputs]

    def gradients(self, cotangents: Sequence[np.ndarray | None]) -> list[np.ndarray]:
        """A dense gradient for each float input, given a cotangent or None for each float output."""
        given = iter(cotangents)
        seeds = []
        for output in self.outputs:
            seed = next(given) if output.dtype.kind == "f" else None
            seeds.append(np.zeros_like(output) if seed is None else np.asarray(seed, output.dtype))
        return [
            np.zeros(shape, dtype) if gradient is None else np.asarray(gradient, dtype).reshape(shape)
            for gradient, (shape, dtype) in zip(self._pullback(seeds), self._input_types, strict=True)
            if dtype.kind == "f"
        ]

    def checksum(self) -> int:
        total = 0
        for output in self.outputs:
            raw = np.ascontiguousarray(output).reshape(-1)
            total += int(raw.view(np.uint32 if raw.itemsize % 4 == 0 else np.uint8).sum(dtype=np.uint32))
        return total % 2**31


class Cloakroom:
    """Keeps the calls of one host function for their tickets.

    Without a `limit`, a call is kept for as long as its ticket's memory lives, which is until the framework
    has no more use for it. A framework that copies tickets sets one, and only the latest calls are kept.
    A call that is gone is run again, if the cloakroom `repeats`.
    """

    def __init__(self, function: HostFunction, line: str, limit: int | None = None, repeats: bool = True) -> None:
        self._function = function
        self._line = line
        self._limit = limit
        self._repeats = repeats
        self._calls: dict[int, Call] = {}
        self._last_claimed = -1
        self._lock = threading.Lock()

    def deposit(self, inputs: Sequence[np.ndarray]) -> tuple[list[np.ndarray], np.ndarray]:
        """Runs the function. Gives its outputs and their ticket."""
        call, serial = Call(self._function, inputs), next(_serials) % 2**31
        ticket = _aligned_ticket()
        ticket[:] = serial, call.checksum() if self._repeats else 0
        with self._lock:
            self._calls[serial] = call
            if self._limit is None:
                weakref.finalize(ticket, self._calls.pop, serial, None)
            elif len(self._calls) > self._limit:
                del self._calls[next(iter(self._calls))]
        return call.outputs, ticket

    def claim(self, ticket: np.ndarray, inputs: Iterable[np.ndarray]) -> Call:
        """`inputs` is read only if the call has to be repeated."""
        serial, checksum = ticket.tolist()
        with self._lock:
            call = self._calls.get(serial)
            # The latest one stays, because a Jacobian claims it once for each row.
            if self._limit is not None and serial != self._last_claimed:
                self._calls.pop(self._last_claimed, None)
                self._last_claimed = serial
        if call is None and self._repeats:
            call = Call(self._function, list(inputs))
            call = call if call.checksum() == checksum else None
        if call is None:
            raise NotDifferentiableError(
                f"the forward pass of the op called at {self._line} is no longer in memory and cannot be repeated "
                "exactly. If the function draws random numbers, pass them in as an argument; if it is mapped "
                "over a batch, give it the whole batch."
            )
        return call


def _aligned_ticket() -> np.ndarray:
    room = np.empty(_ALIGNMENT, TICKET_DTYPE)
    start = -room.ctypes.data % _ALIGNMENT // TICKET_DTYPE.itemsize
    return room[start : start + TICKET_SHAPE[0]]
