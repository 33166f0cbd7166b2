"""The Python side of a kernel that a staged graph calls as a C function.

Python is called only to prepare an entry for new shapes, and to take over where machine code fails. The tape of the
latest forward pass stays in memory. A backward pass with another ticket, as in a `scan`, runs its forward pass again.
"""

from __future__ import annotations

import ctypes
import itertools
import math
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gradmend.compiler.backend import Spec
from gradmend.compiler.backends.cpu import failures, interrupts, runtime
from gradmend.compiler.backends.cpu.llvm import dispatch
from gradmend.compiler.backends.cpu.llvm.machine import Library
from gradmend.compiler.backends.cpu.steps import PreparedKernel, Steps, table
from gradmend.compiler.backends.cpu.workspace import view
from gradmend.compiler.host import TICKET, HostOp, conform, floats_in
from gradmend.compiler.ir.types import INT

Shapes = Sequence[tuple[int, ...]]
# Hands the results of a call that Python made to the framework: from its context, and the results' addresses.
Deliver = Callable[[int, Sequence[int], list[np.ndarray]], None]

_UNPREPARED = table([])
_UNPREPARED[0] = -1
_entries: weakref.WeakValueDictionary[int, EntryPoint] = weakref.WeakValueDictionary()


def can_call(op: HostOp, has_64_bits: bool = True) -> bool:
    """Whether the buffers that the framework has for `op` are as its machine code takes them."""
    if (bound := op.compiled) is None:
        return False
    interface = bound.program.interface
    wanted = {operand: interface.given[place].dtype for operand, place in bound.place_of.items()}
    wanted |= {operand: interface.graph.outputs[output].dtype for output, operand in bound.cotangents.items()}
    given = [(interface.given if is_gradient else interface.graph.outputs)[n].dtype for n, is_gradient in bound.results]
    specs = [TICKET, *op.inputs, *op.outputs, *op.inputs]
    return (
        all(spec.dtype in (wanted[n], np.int32 if wanted[n] == INT else wanted[n]) for n, spec in enumerate(op.inputs))
        and given == [spec.dtype for spec in op.outputs]
        and (has_64_bits or all(dtype.itemsize < 8 for dtype in given))
        # An entry is prepared for shapes, and a single integer may be a size.
        and all(spec.shape or spec.dtype.kind != "i" for spec in op.inputs)
        and len(specs) <= dispatch.MOST_BUFFERS
        and sum(1 + len(spec.shape) for spec in specs) < dispatch.MOST_SHAPE_WORDS
    )


class DirectCall:
    """The two entries of one op, and the memory that they share."""

    def __init__(self, op: HostOp, deliver: Deliver) -> None:
        self.op, self.deliver = op.wrt(op.varied), deliver
        self.op.residuals.are_wanted = op.residuals.are_wanted
        self.lock = runtime.new_lock()
        self._stamps = (ctypes.c_int64 * 2)()
        self._layout: PreparedKernel | None = None
        cotangents = [op.outputs[place] for place in floats_in(op.outputs)]
        self.forward, self.backward = EntryPoint(self, op.inputs), EntryPoint(self, [TICKET, *op.inputs, *cotangents])

    def keep_tape(self) -> None:
        """From the next call on."""
        if not self.op.residuals.are_wanted:
            self.op.residuals.are_wanted = True
            self.forward.reset()

    def prepare(self, shapes: Shapes) -> None:
        op, bound = self.op, self.op.compiled
        assert bound is not None
        self.forget()
        interrupts.watch()
        pairs = zip(op.inputs, shapes, strict=True)
        operands = [np.broadcast_to(np.zeros((), spec.dtype), shape) for spec, shape in pairs]
        varied = op.varied if op.keeps_tape else ()
        self._layout = layout = PreparedKernel(bound, varied, operands, ctypes.addressof(self._stamps))
        results = layout.result_shapes()
        conform(
            [np.broadcast_to(np.zeros((), y.dtype), n) for y, n in zip(op.outputs, results, strict=True)], op.outputs
        )
        if any(shapes[operand] != layout.output_shapes[output] for output, operand in bound.cotangents.items()):
            raise ValueError("a cotangent has another shape than its output")
        given = [*[TICKET] * bool(op.varied), *(Spec(n, y.dtype) for y, n in zip(op.outputs, results, strict=True))]
        self.forward.install(shapes, given, layout.forward(bool(op.varied)))
        if varied:
            taken = [(1,), *shapes, *(results[place] for place in floats_in(op.outputs))]
            self.backward.install(taken, [Spec(shapes[n], op.inputs[n].dtype) for n in varied], layout.backward())

    def forget(self) -> None:
        """Frees the memory until the next call. The caller has the lock."""
        self.forward.reset()
        self.backward.reset()
        self._layout, self._stamps[0] = None, 0

    def release(self) -> None:
        """Frees the memory, unless a call is under way."""
        if runtime.take_lock(self.lock, False):
            self.forget()
            runtime.release_lock(self.lock)


class EntryPoint:
    """One pass. Machine code knows it by the address of its words."""

    def __init__(self, call: DirectCall, operands: Sequence[Spec]) -> None:
        self._call, self._operands = call, operands
        self._words = (ctypes.c_int64 * dispatch.ENTRY_WORDS)(call.lock)
        self.address = ctypes.addressof(self._words)
        # What the words point into.
        self._tables: tuple[object, ...] = ()
        self._shapes: Shapes | None = None
        self.reset()
        _entries[self.address] = self

    def reset(self) -> None:
        self._words[dispatch.SHAPES], self._shapes = ctypes.addressof(_UNPREPARED), None

    def install(self, shapes: Shapes, results: Sequence[Spec], steps: Steps) -> None:
        sizes = (_bytes(shape, dtype) for shape, dtype in results)
        tables = {
            dispatch.RESULTS: table(
                [n for size, y in zip(sizes, results, strict=True) for n in (size, *_words(y.shape))]
            ),
            dispatch.BINDINGS: table(steps.bindings),
            dispatch.STEPS: table(steps.steps),
            dispatch.SHAPES: table([number for shape in shapes for number in _words(shape)]),
        }
        self._tables, self._shapes = (tables, steps), list(shapes)
        for place, each in tables.items():
            self._words[place] = ctypes.addressof(each)

    def prepare(self, shapes: Shapes) -> bool:
        first = self is self._call.backward
        self._call.prepare(shapes[first : first + len(self._call.op.inputs)])
        return self._shapes == shapes

    def recover(self, shapes: Shapes, addresses: Any, context: int, code: int) -> None:
        call, op = self._call, self._call.op
        # The run in Python may show that the loops need checkpoints.
        call.forget()
        if code == failures.INTERRUPTED:
            raise KeyboardInterrupt
        arrays = [view(addresses[n], shapes[n], spec.dtype) for n, spec in enumerate(self._operands)]
        no_ticket = np.zeros(TICKET.shape, TICKET.dtype)  # type: ignore[type-var]
        if self is call.forward:
            results = [*[no_ticket] * bool(op.varied), *op.forward(arrays)[1]]
        else:
            results = op.backward(no_ticket, arrays[1 : 1 + len(op.inputs)], arrays[1 + len(op.inputs) :])
        call.deliver(context, addresses[len(arrays) : len(arrays) + len(results)], results)


def _words(shape: Sequence[Any]) -> list[int]:
    return [len(shape), *shape]


def _bytes(shape: Sequence[Any], dtype: np.dtype[Any]) -> int:
    return int(math.prod(shape) * dtype.itemsize)


def _shapes(words: Any) -> Shapes:
    remaining = iter(words[1 : 1 + words[0]])
    return [tuple(itertools.islice(remaining, rank)) for rank in remaining]


_WORDS = ctypes.POINTER(ctypes.c_int64)
_latest_errors: deque[ctypes.Array[ctypes.c_char]] = deque(maxlen=64)


@ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, _WORDS)
def _prepare(entry: int, shapes: Any) -> int:
    try:
        return 0 if _entries[entry].prepare(_shapes(shapes)) else failures.UNPREPARED
    except KeyboardInterrupt:
        return failures.INTERRUPTED
    except BaseException:
        # The call in Python meets it again, and reports it.
        return failures.UNPREPARED


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, _WORDS, _WORDS, ctypes.c_void_p, ctypes.c_int32)
def _recover(entry: int, shapes: Any, addresses: Any, context: int, code: int) -> int | None:
    try:
        _entries[entry].recover(_shapes(shapes), addresses, context, code)
    except BaseException as error:
        text = "".join(traceback.format_exception(error))
        _latest_errors.append(message := ctypes.create_string_buffer(text.encode(errors="replace")))
        return ctypes.addressof(message)
    return None


def handler_library(text: str, imports: Mapping[str, int]) -> Library:
    """A framework's handler, which is written with the functions of `llvm/dispatch.py`."""
    callbacks = {dispatch.PREPARE: _prepare, dispatch.RECOVER: _recover}
    return runtime.compiled(text, {**imports, **{name: runtime.address(each) for name, each in callbacks.items()}})
