"""A host function as every framework's op sees it: its two passes, and the ops that its transforms give.

A staged graph can carry only tensors, so the forward pass hands out a *ticket*, a small integer array, and the
backward pass trades it for the pullback. Without a valid ticket a pure function is run again. One that is not
known to be pure never is, because its gradient must belong to the run that gave its value.
"""

from __future__ import annotations

import copy
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from gradmend.compiler.backend import HostFunction, Pullback, Spec
from gradmend.compiler.backends.cpu.bound import BoundProgram
from gradmend.compiler.backends.cpu.workspace import aligned_empty
from gradmend.compiler.errors import NotDifferentiableError, Unsupported

Arrays = Sequence[np.ndarray]
Types = Sequence[tuple[Sequence[Any], Any]]

# A ticket holds a serial number. Zero is never valid, and those below it are for `direct.py`.
TICKET = Spec((1,), np.dtype(np.int32))
_MOST_WAITING, _MOST_CLAIMED = 32, 8
_serials = itertools.count()


def _specs(types: Types) -> list[Spec]:
    """A size that is a tensor is not known."""
    return [Spec(tuple(n if isinstance(n, int) else None for n in sizes), np.dtype(dtype)) for sizes, dtype in types]


def floats_in(specs: Sequence[Spec]) -> list[int]:
    return [place for place, spec in enumerate(specs) if spec.dtype.kind == "f"]


def mapped_in(axes: Sequence[int | None]) -> list[int]:
    """The operands that have an axis for the batch."""
    return [place for place, axis in enumerate(axes) if axis is not None]


def conform(outputs: Sequence[Any], specs: Sequence[Spec]) -> list[np.ndarray]:
    """`outputs` in the promised dtypes. A broken promise about a shape must not reach compiled code."""
    if len(outputs) != len(specs):
        raise ValueError(f"the function returned {len(outputs)} arrays where {len(specs)} were expected")
    arrays = [np.asarray(output, spec.dtype) for output, spec in zip(outputs, specs, strict=True)]
    for array, (expected, _) in zip(arrays, specs, strict=True):
        if array.ndim != len(expected) or any(a not in (None, b) for a, b in zip(expected, array.shape, strict=True)):
            raise ValueError(f"the function returned shape {array.shape} where {expected} was expected")
    return arrays


class _Residual:
    """The pullback of one run, seen from the float outputs and the varied inputs only."""

    def __init__(self, pullback: Pullback, inputs: Arrays, outputs: Arrays, varied: Sequence[int]) -> None:
        self._pullback = pullback
        self._inputs = {place: (inputs[place].shape, inputs[place].dtype) for place in varied}
        self._outputs = [(output.shape, output.dtype) for output in outputs]

    def gradients(self, cotangents: Arrays) -> list[np.ndarray]:
        given = iter(cotangents)
        found = self._pullback(
            [
                np.asarray(next(given), dtype) if dtype.kind == "f" else np.zeros(shape, dtype)
                for shape, dtype in self._outputs
            ]
        )
        return [
            np.zeros(shape, dtype) if found[place] is None else np.asarray(found[place], dtype).reshape(shape)
            for place, (shape, dtype) in self._inputs.items()
        ]


# One table for all ops, because PyTorch's checkpointing gives an op the ticket of its repetition.
_held_by_tickets: dict[int, _Residual] = {}


class Residuals:
    """Keeps the residuals of one op for their tickets.

    If the framework adopts a ticket's memory, a residual lives as long as that does. If it `copies_tickets`, nothing
    tells when it is done with one. Then a new run pushes out those that have been claimed, but for the latest few.
    One that has not been claimed goes only if it can be made again.
    """

    def __init__(self, is_pure: bool, copies_tickets: bool) -> None:
        self._is_pure, self._copies_tickets = is_pure, copies_tickets
        # False while no backward pass has been staged, so that none can ask.
        self.are_wanted = True
        self._waiting: dict[int, _Residual] = {} if copies_tickets else _held_by_tickets
        self._claimed: dict[int, _Residual] = {}
        self._lock = threading.Lock()

    def deposit(self, residuals: Sequence[_Residual], shape: tuple[int, ...]) -> np.ndarray:
        tickets = aligned_empty((*shape, 1), TICKET.dtype)
        tickets.flat[:] = serials = [1 + next(_serials) % (2**31 - 1) for _ in residuals]
        with self._lock:
            if self._copies_tickets:
                _drop(self._claimed, list(self._claimed)[: None if self._is_pure else -_MOST_CLAIMED])
                _drop(self._waiting, list(self._waiting)[:-_MOST_WAITING] if self._is_pure else ())
            else:
                weakref.finalize(tickets, _drop, self._waiting, serials)
            self._waiting.update(zip(serials, residuals, strict=True))
        return tickets

    def claim(self, serial: int) -> _Residual | None:
        with self._lock:
            if self._copies_tickets and serial in self._waiting:
                self._claimed[serial] = self._waiting.pop(serial)
            return self._waiting.get(serial) or self._claimed.get(serial)


def _drop(kept: dict[int, Any], serials: Sequence[int]) -> None:
    for serial in serials:
        kept.pop(serial, None)


class HostOp:
    """`outputs` may be None until it has run. Its backward pass gives the gradients of the `varied` inputs."""

    def __init__(self, function: HostFunction, inputs: Sequence[Spec], outputs: Types | None, line: str) -> None:
        self.function, self.inputs, self.line = function, inputs, line
        self._outputs = None if outputs is None else _specs(outputs)
        self.is_pure = not getattr(function, "is_ordered", True)
        self.varied: tuple[int, ...] = ()
        self.residuals = Residuals(self.is_pure, copies_tickets=True)
        # The leading axes of all inputs and outputs along which the function is called row by row.
        self.depth = 0
        self._is_derived = False

    @property
    def outputs(self) -> Sequence[Spec]:
        if self._outputs is None:
            raise ValueError(f"the op called at {self.line} is staged, so its output shapes must be given")
        return self._outputs

    @property
    def has_static_shapes(self) -> bool:
        return self._outputs is not None and all(None not in spec.shape for spec in self._outputs)

    def fix_shapes(self, outputs: Sequence[Any]) -> None:
        """For an op that serves one call only, and has given these arrays."""
        self._outputs = _specs([(output.shape, output.dtype) for output in outputs])

    @property
    def compiled(self) -> BoundProgram | None:
        """The function, if it is machine code that can run any number of times."""
        return self.function if self.is_pure and not self.depth and isinstance(self.function, BoundProgram) else None

    @property
    def ticket(self) -> Spec:
        return Spec((*self.inputs[0].shape[: self.depth], 1) if self.depth else TICKET.shape, TICKET.dtype)

    def wrt(self, varied: Iterable[int], copies_tickets: bool = False) -> HostOp:
        op = copy.copy(self)
        op.varied, op.residuals = tuple(varied), Residuals(self.is_pure, copies_tickets)
        return op

    @property
    def keeps_tape(self) -> bool:
        return bool(self.varied) and self.residuals.are_wanted and self.has_pullback

    @property
    def has_pullback(self) -> bool:
        """One that gives gradients has no backward pass. Its own gradients are the outputs of its `adjoint`."""
        return not isinstance(self.function, BoundProgram) or self.function.has_pullback

    @property
    def gives_fresh_arrays(self) -> bool:
        """Whether nothing else sees its outputs and gradients."""
        return isinstance(self.function, BoundProgram) and self.function.fallback is None

    def forward(self, inputs: Arrays, are_unchanging: bool = False) -> tuple[np.ndarray, list[np.ndarray]]:
        """The ticket and the outputs. The function may keep its inputs, machine code only if they `are_unchanging`."""
        shape, keeps_tape = inputs[0].shape[: self.depth] if self.depth else (), self.keeps_tape
        runs = [self._run(row, self.varied if keeps_tape else (), are_unchanging) for row in _rows(inputs, shape)]
        outputs = _stacked([run[0] for run in runs], shape, self._outputs)
        outputs = outputs if self._outputs is None else conform(outputs, self._outputs)
        if not keeps_tape:
            return np.zeros((*shape, 1), TICKET.dtype), outputs
        return self.residuals.deposit([run[1] for run in runs], shape), outputs

    def _run(
        self, inputs: Arrays, varied: Sequence[int], are_unchanging: bool = False
    ) -> tuple[list[np.ndarray], _Residual]:
        function = self.function
        try:
            found, pullback = (
                function(inputs, varied, are_unchanging) if isinstance(function, BoundProgram) else function(inputs)
            )
        except Unsupported as reason:
            if not self._is_derived:
                raise
            raise self._first_order_only(reason) from None
        outputs = list(map(np.asarray, found))
        return outputs, _Residual(pullback, inputs, outputs, varied)

    def backward(self, ticket: np.ndarray, inputs: Arrays, cotangents: Arrays) -> list[np.ndarray]:
        """`cotangents` are those of the float outputs. `inputs` are read only if the function is pure."""
        shape = ticket.shape[:-1]
        rows = _rows([ticket, *cotangents, *inputs], shape)
        found = [
            self._gradients(int(row[0][0]), row[1 + len(cotangents) :], row[1 : 1 + len(cotangents)]) for row in rows
        ]
        return _stacked(found, shape, [self.inputs[place] for place in self.varied])

    def _gradients(self, serial: int, inputs: Arrays, cotangents: Arrays) -> list[np.ndarray]:
        if (residual := self.residuals.claim(serial)) is not None:
            return residual.gradients(cotangents)
        if not self.is_pure:
            raise NotDifferentiableError(
                f"the forward pass of the op called at {self.line} is no longer in memory, and cannot be repeated "
                "because it may draw random numbers or have other effects. Take each gradient before the next call."
            )
        return self._run(inputs, self.varied)[1].gradients(cotangents)

    def tangent(self, varied: Sequence[int]) -> HostOp:
        """It also takes a tangent for each `varied` input, and gives the tangents of the float outputs."""
        return self._derived(lambda function: function.tangent(varied), self._inputs_at(varied), self._float_outputs())

    def adjoint(self, varied: Sequence[int]) -> HostOp:
        """It also takes a cotangent for each float output, and gives the gradients of the `varied` inputs."""
        return self._derived(lambda function: function.adjoint(varied), self._float_outputs(), self._inputs_at(varied))

    def _inputs_at(self, places: Sequence[int]) -> list[Spec]:
        return [self.inputs[place] for place in places]

    def _float_outputs(self) -> list[Spec]:
        return [self.outputs[place] for place in floats_in(self.outputs)]

    def _derived(self, derive: Callable[[BoundProgram], BoundProgram], more: list[Spec], outputs: list[Spec]) -> HostOp:
        if not isinstance(self.function, BoundProgram):
            raise self._first_order_only("it runs as Python on the host")
        try:
            op = HostOp(derive(self.function.repeatable()), [*self.inputs, *more], outputs, self.line)
        except Unsupported as reason:
            raise self._first_order_only(reason) from None
        op.depth, op._is_derived = self.depth, True
        return op

    def _first_order_only(self, reason: object) -> NotDifferentiableError:
        return NotDifferentiableError(
            f"the op called at {self.line} has a first derivative only, in reverse mode, because {reason}. "
            "`op.explain(*args)` shows what is compiled."
        )

    def is_one_kernel(self, mapped: Sequence[int]) -> bool:
        """Whether `batched` gives machine code with a loop over the batch, which has tickets of its own."""
        return self.compiled is not None and self.compiled.can_map(mapped)

    def batched(self, mapped: Sequence[int], size: int | None) -> tuple[HostOp, Sequence[int]]:
        """The op for a batch along the `mapped` inputs, and all the inputs that need a first axis for it."""
        if self.compiled is None or not self.is_one_kernel(mapped):
            return self.row_by_row(size), range(len(self.inputs))
        op, with_rows = self.wrt(()), self.compiled.with_rows(mapped)
        op.function = self.compiled.batched(with_rows)
        op.inputs = [_with_rows(spec, size) if n in with_rows else spec for n, spec in enumerate(self.inputs)]
        op._outputs = [_with_rows(spec, size) for spec in self.outputs]
        return op, with_rows

    def row_by_row(self, size: int | None) -> HostOp:
        """It calls the function once for each row of all inputs. Each row has a ticket that this op knows too."""
        op = copy.copy(self)
        op.inputs, op._outputs = ([_with_rows(spec, size) for spec in each] for each in (self.inputs, self.outputs))
        op.depth += 1
        return op


def _with_rows(spec: Spec, size: int | None) -> Spec:
    return Spec((size, *spec.shape), spec.dtype)


def _rows(arrays: Arrays, shape: tuple[int, ...]) -> list[Arrays]:
    return [[array[(*at, ...)] for array in arrays] for at in np.ndindex(shape)] if shape else [arrays]


def _stacked(rows: list[list[np.ndarray]], shape: tuple[int, ...], specs: Sequence[Spec] | None) -> list[np.ndarray]:
    if not shape:
        return rows[0]
    if not rows:
        return [np.zeros([*shape, *(n or 0 for n in spec.shape[len(shape) :])], spec.dtype) for spec in specs or ()]
    return [np.stack(column).reshape(shape + column[0].shape) for column in zip(*rows, strict=True)]
