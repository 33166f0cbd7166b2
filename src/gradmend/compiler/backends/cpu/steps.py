"""What machine code does for one call of a bound program, written out as tables for given shapes."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from gradmend.compiler.backends.cpu import runtime, workspace
from gradmend.compiler.backends.cpu.bound import BoundProgram
from gradmend.compiler.backends.cpu.callouts import Residual, entry_point
from gradmend.compiler.backends.cpu.interface import Unchanging
from gradmend.compiler.backends.cpu.llvm import dispatch
from gradmend.compiler.backends.cpu.llvm.machine import Library
from gradmend.compiler.backends.cpu.workspace import address_of, aligned_empty
from gradmend.compiler.ir.types import DType


class Buffer(NamedTuple):
    """One of the framework's, whose address is known only in the call."""

    place: int


Word = int | Buffer


@cache
def _library() -> Library:
    return runtime.compiled(dispatch.steps_module(), {})


@cache
def _function(name: str) -> int:
    return _library().address(f"step_{name}")


def table(words: Sequence[int]) -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * (1 + len(words)))(len(words), *words)


def _emptied(residuals: list[Residual], record: int) -> int:
    residuals.clear()
    return 0


class Steps:
    """The steps of one entry, and where in their records the buffers' addresses go."""

    def __init__(self) -> None:
        self.steps: list[int] = []
        self.bindings: list[int] = []
        self._records: list[ctypes.Array[ctypes.c_int64]] = []

    def record(self, words: Sequence[Word]) -> int:
        numbers = [0 if isinstance(each, Buffer) else each for each in words]
        self._records.append(record := (ctypes.c_int64 * len(words))(*numbers))
        start = ctypes.addressof(record)
        for place, each in enumerate(words):
            self.bindings += (start + 8 * place, each.place) if isinstance(each, Buffer) else ()
        return start

    def add(self, function: str | int, *words: Word) -> None:
        self.steps += (_function(function) if isinstance(function, str) else function), self.record(words)


class PreparedKernel:
    """The kernel and the memory for one set of shapes. Only one call uses it at a time.

    `stamps` is the address of two words: the ticket of the run whose tape is in memory, and the latest ticket.
    """

    def __init__(self, bound: BoundProgram, varied: Sequence[int], operands: Sequence[np.ndarray], stamps: int) -> None:
        """Of the `operands`, only the shapes and dtypes are read."""
        self.bound, self.varied, self.operands, self._stamps = bound, varied, operands, stamps
        self._arguments = bound.arguments_for(operands)
        program = bound.differentiated(varied)
        self.output_shapes = program.interface.output_shapes(self._arguments)
        self.kernel = kernel = program.kernel_for(self._arguments)
        self._tape, self._scratch = kernel.forward.take(), kernel.backward.take()
        self._own: dict[int, np.ndarray] = {}
        # The pullbacks of the calls whose tape is in memory. The threads that come here have no context of Python's.
        residuals: list[Residual] = []
        self._callback = entry_point(kernel.interface.callouts, residuals)
        self._forget = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(partial(_emptied, residuals))
        workspace.give_back_after(self, self._tape)
        workspace.give_back_after(self, self._scratch)

    def result_shapes(self) -> list[tuple[int, ...]]:
        results = self.bound.results
        return [self._arguments[n].shape if is_gradient else self.output_shapes[n] for n, is_gradient in results]

    def _memory(self, place: int, shape: tuple[int, ...], dtype: DType) -> int:
        """For the kernel's argument at `place`, where no buffer serves."""
        if place not in self._own:
            self._own[place] = aligned_empty(shape, dtype)
        return address_of(self._own[place])

    def _output_memory(self, output: int) -> int:
        kernel = self.kernel
        return self._memory(
            kernel.interface.first_output + output, self.output_shapes[output], kernel.output_dtypes[output]
        )

    def _output_bytes(self, output: int) -> int:
        return math.prod(self.output_shapes[output]) * self.kernel.output_dtypes[output].itemsize

    def _inputs(self, steps: Steps, first: int) -> list[Word]:
        """The kernel's arguments up to its outputs. The operands are the buffers from `first` on."""
        words: list[Word] = []
        for place, (source, given) in enumerate(zip(self.bound.arguments, self._arguments, strict=True)):
            dtype = self.kernel.dtypes[place]
            if not isinstance(source, int):
                words.append(address_of(given.as_dtype(dtype) if isinstance(given, Unchanging) else given))
            elif given.dtype == dtype:
                words.append(Buffer(first + source))
            else:
                words.append(self._memory(place, given.shape, dtype))
                steps.add("widen", words[-1], Buffer(first + source), given.size)
        return [*words, *self.kernel.constant_addresses]

    def _forward_words(self, inputs: list[Word], outputs: Sequence[Word]) -> list[Word]:
        return [*self.kernel.forward.header(self._tape, self._tape, runtime.address(self._callback)), *inputs, *outputs]

    def _add_backward(
        self, steps: Steps, known: list[Word], seeds: dict[int, Buffer], wanted: dict[int, Buffer]
    ) -> None:
        """`known` are the inputs and outputs. `seeds` go by output, and the `wanted` gradients by argument."""
        kernel, interface, words = self.kernel, self.kernel.interface, list(known)
        for output, shape in enumerate(self.output_shapes):
            place, size = interface.first_cotangent + output, self._output_bytes(output)
            if place not in kernel.writes and (output in seeds or place not in kernel.reads):
                words.append(seeds.get(output, 0))
                continue
            words.append(self._memory(place, shape, kernel.output_dtypes[output]))
            if output in seeds:
                steps.add("copy", words[-1], seeds[output], size)
            else:
                steps.add("clear", words[-1], size)
        words += [wanted.get(place, 0) for place in range(len(self._arguments))]
        for place, buffer in wanted.items():
            if interface.first_gradient + place not in kernel.writes:
                steps.add("clear", buffer, self._arguments[place].nbytes)
        steps.add(kernel.backward.address, *kernel.backward.header(self._scratch, self._tape), *words)

    def forward(self, has_ticket: bool) -> Steps:
        """The buffers are the operands, the ticket if there is one, and the results."""
        steps, kernel, count = Steps(), self.kernel, len(self.operands)
        results = {result: Buffer(n) for n, result in enumerate(self.bound.results, count + has_ticket)}
        given = {each.place: buffer for each, buffer in results.items() if not each.is_gradient}
        inputs = self._inputs(steps, 0)
        outputs = [given[n] if n in given else self._output_memory(n) for n in range(len(self.output_shapes))]
        steps.add("clear", self._stamps, 8)
        if kernel.interface.callouts:
            steps.add(runtime.address(self._forget), 0)
        steps.add(kernel.forward.address, *self._forward_words(inputs, outputs))
        if wanted := {each.place: buffer for each, buffer in results.items() if each.is_gradient}:
            seeds = {output: Buffer(operand) for output, operand in self.bound.cotangents.items()}
            self._add_backward(steps, [*inputs, *outputs], seeds, wanted)
        if self.varied:
            for output in (n for n in given if kernel.interface.first_output + n in kernel.reads):
                steps.add("copy", self._output_memory(output), given[output], self._output_bytes(output))
            steps.add("stamp", Buffer(count), self._stamps, self._stamps + 8)
        elif has_ticket:
            steps.add("clear", Buffer(count), 4)
        return steps

    def backward(self) -> Steps:
        """The buffers are the ticket, the operands, the float results' cotangents, and the gradients."""
        steps, kernel = Steps(), self.kernel
        inputs, outputs = self._inputs(steps, 1), list(map(self._output_memory, range(len(self.output_shapes))))
        again = steps.record(self._forward_words(inputs, outputs))
        steps.add("unless_taped", Buffer(0), self._stamps, kernel.forward.address, again)
        floats = self.bound.float_results
        seeds = {each.place: Buffer(n) for n, each in enumerate(floats, 1 + len(self.operands))}
        first = 1 + len(self.operands) + len(floats)
        wanted = {self.bound.place_of[operand]: Buffer(n) for n, operand in enumerate(self.varied, first)}
        self._add_backward(steps, [*inputs, *outputs], seeds, wanted)
        return steps
