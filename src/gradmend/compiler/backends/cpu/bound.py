"""A program wired to the operands and results of a framework's op.

Tangents, gradients and batches of such a function are such functions again, so transforms nest to any depth. One
that gives gradients runs the forward and the backward pass in one call.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gradmend.compiler.backend import HostFunction, Pullback
from gradmend.compiler.backends.cpu.interface import Unchanging
from gradmend.compiler.backends.cpu.program import Program
from gradmend.compiler.errors import Unsupported
from gradmend.compiler.journal import journaling

Arrays = Sequence[np.ndarray]
# A smaller operand is copied in no time.
_LEAST_BORROWED = 2**16
_ZERO = np.zeros(())


class Extent(NamedTuple):
    operand: int
    axis: int


# What a program's argument is: an operand, one size of an operand, or a constant.
Source: TypeAlias = "int | Extent | Unchanging"


class Result(NamedTuple):
    """An output of the program, or the gradient of one of its arguments."""

    place: int
    is_gradient: bool = False


@dataclass(frozen=True, eq=False)
class BoundProgram:
    """A `HostFunction`. Each operand is one argument of the program, or the cotangent of one output."""

    program: Program
    arguments: Sequence[Source]
    results: Sequence[Result]
    # By output, the operand that is its cotangent. The other outputs have zeros.
    cotangents: Mapping[int, int] = field(default_factory=dict)
    # The same function in Python, which takes over where machine code gives up or meets the function's own error.
    fallback: HostFunction | None = None

    @classmethod
    def of(cls, program: Program, arguments: Sequence[Source]) -> BoundProgram:
        return cls(program, arguments, list(map(Result, range(len(program.graph.outputs)))))

    @property
    def is_ordered(self) -> bool:
        return self.program.is_ordered

    @cached_property
    def gradient_places(self) -> list[int]:
        return sorted(result.place for result in self.results if result.is_gradient)

    @cached_property
    def has_pullback(self) -> bool:
        return not (self.cotangents or self.gradient_places)

    @cached_property
    def place_of(self) -> dict[int, int]:
        return {source: place for place, source in enumerate(self.arguments) if isinstance(source, int)}

    @property
    def _count(self) -> int:
        return len(self.place_of) + len(self.cotangents)

    @property
    def float_results(self) -> list[Result]:
        outputs = self.program.graph.outputs
        return [each for each in self.results if each.is_gradient or outputs[each.place].kind == "float"]

    def arguments_for(self, operands: Sequence[Any]) -> list[Any]:
        def argument(source: Source) -> Any:
            if isinstance(source, Extent):
                return np.asarray(operands[source.operand].shape[source.axis], np.int64)
            return operands[source] if isinstance(source, int) else source

        return list(map(argument, self.arguments))

    def differentiated(self, varied: Collection[int]) -> Program:
        """The program whose backward pass serves the results, or else these operands."""
        place_of, active = self.place_of, self.program.interface.differentiated
        if not self.has_pullback:
            return self.program.wrt(self.gradient_places)
        return self.program.wrt(sorted(place_of[n] for n in varied if place_of[n] in active))

    def __call__(
        self, operands: Arrays, varied: Collection[int] | None = None, are_unchanging: bool = False
    ) -> tuple[Arrays, Pullback]:
        """The pullback serves the `varied` operands, if it `has_pullback`."""
        if self.fallback is None:
            return self._run(operands, varied, are_unchanging)
        with journaling() as done:
            try:
                return self._run(operands, varied, are_unchanging)
            except (Unsupported, ArithmeticError, IndexError, ValueError):
                done.rewind()
                return self.fallback(operands)

    def _run(self, operands: Arrays, varied: Collection[int] | None, are_unchanging: bool) -> tuple[Arrays, Pullback]:
        return Sized(self, operands, self.place_of if varied is None else varied, are_unchanging)(operands)

    def repeatable(self) -> BoundProgram:
        """Without its prints. Raises `Unsupported` if other effects remain."""
        return replace(self, program=self.program.repeatable(), fallback=None) if self.is_ordered else self

    def tangent(self, varied: Sequence[int]) -> BoundProgram:
        """It also takes a tangent for each `varied` operand, and gives the tangents of the float results."""
        place_of, tangent_of = self.place_of, self.program.tangent_places
        added = {operand: self._count + n for n, operand in enumerate(varied)}
        moved = [operand for operand in varied if operand in place_of]
        cotangents = {tangent_of[output]: operand for output, operand in self.cotangents.items()}
        cotangents |= {output: added[operand] for output, operand in self.cotangents.items() if operand in added}
        return BoundProgram(
            self.program.jvp([place_of[operand] for operand in moved]),
            [*self.arguments, *(added[operand] for operand in moved)],
            [each if each.is_gradient else Result(tangent_of[each.place]) for each in self.float_results],
            cotangents,
        )

    def adjoint(self, varied: Sequence[int]) -> BoundProgram:
        """It also takes a cotangent for each float result, and gives the gradients of the `varied` operands.

        A gradient `g = J.T @ c` meets its cotangent `u` as `u @ g = c @ (J @ u)`, so `u` becomes a tangent.
        """
        added = {result: self._count + n for n, result in enumerate(self.float_results)}
        moved = [result for result in added if result.is_gradient]
        program = self.program if self.has_pullback else self.program.jvp([result.place for result in moved])
        tangent_of = self.program.tangent_places
        cotangents = {result.place: operand for result, operand in added.items() if not result.is_gradient}
        cotangents |= {tangent_of[output]: operand for output, operand in self.cotangents.items()}
        results = {operand: Result(place, True) for operand, place in self.place_of.items()}
        results |= {operand: Result(tangent_of[output]) for output, operand in self.cotangents.items()}
        is_float, fallback = [result in added for result in self.results], self.fallback if self.has_pullback else None
        return BoundProgram(
            program,
            [*self.arguments, *(added[result] for result in moved)],
            [results[operand] for operand in varied],
            cotangents,
            fallback and _Gradients(fallback, self._count, is_float, varied),
        )

    def can_map(self, mapped: Collection[int]) -> bool:
        """A batch has one size for each axis."""
        return all(self.place_of.get(n, np.inf) >= len(self.program.graph.sizes) for n in mapped)

    def with_rows(self, mapped: Collection[int]) -> list[int]:
        """The operands that need a row for each of the batch: also cotangents, and what has a gradient."""
        sources = [self.arguments[place] for place in self.gradient_places]
        return sorted({*mapped, *self.cotangents.values(), *(each for each in sources if isinstance(each, int))})

    def batched(self, mapped: Sequence[int]) -> BoundProgram:
        """The operands that `with_rows` gives, and all results, have a first axis for the batch."""

        def moved(source: Source) -> Source:
            if isinstance(source, Extent) and source.operand in mapped:
                return Extent(source.operand, source.axis + 1)
            return source

        def in_python(operands: Arrays) -> tuple[Arrays, Pullback]:
            assert self.fallback is not None
            return _row_by_row(self.fallback, operands, mapped)

        return BoundProgram(
            self.program.vmap([place for operand, place in self.place_of.items() if operand in mapped]),
            [Extent(mapped[0], 0), *map(moved, self.arguments)],
            [each._replace(place=each.place + each.is_gradient) for each in self.results],
            self.cotangents,
            self.fallback and in_python,
        )


class Sized:
    """A bound program for operands of these shapes. Its pullback serves those that are `varied`."""

    def __init__(self, bound: BoundProgram, operands: Arrays, varied: Collection[int], are_unchanging: bool) -> None:
        self.varied, self._bound, self._program = tuple(varied), bound, bound.differentiated(varied)
        self.largest = max((operand.size for operand in operands), default=0)
        borrows = are_unchanging and bound.has_pullback and not bound.program.checks_indices
        self._fixed = [
            None if isinstance(source, int) else Unchanging(given) if isinstance(source, Extent) else given
            for source, given in zip(bound.arguments, bound.arguments_for(operands), strict=True)
        ]
        self._places = [
            (place, operand, borrows and operands[operand].nbytes >= _LEAST_BORROWED)
            for operand, place in bound.place_of.items()
        ]

    def __call__(self, operands: Arrays) -> tuple[Arrays, Pullback]:
        bound, arguments = self._bound, list[Any](self._fixed)
        for place, operand, is_borrowed in self._places:
            arguments[place] = Unchanging(operands[operand]) if is_borrowed else operands[operand]
        outputs, pullback = self._program(arguments)
        count = len(outputs)

        def of_operands(cotangents: Arrays) -> list[np.ndarray | None]:
            seeds = [_ZERO] * count
            for result, seed in zip(bound.results, cotangents, strict=True):
                seeds[result.place] = seed
            found = pullback(seeds)
            return [found[bound.place_of[operand]] for operand in range(len(bound.place_of))]

        gradients: Sequence[Any] = ()
        if bound.gradient_places:
            gradients = pullback(
                [operands[bound.cotangents[n]] if n in bound.cotangents else _ZERO for n in range(count)]
            )
        return [(gradients if each.is_gradient else outputs)[each.place] for each in bound.results], of_operands


def _no_pullback(cotangents: Arrays) -> Arrays:
    raise AssertionError("the gradient of a gradient is another function's")


@dataclass(frozen=True)
class _Gradients:
    """`adjoint`, for a function in Python."""

    function: HostFunction
    count: int
    is_float: Sequence[bool]
    varied: Sequence[int]

    def __call__(self, operands: Arrays) -> tuple[Arrays, Pullback]:
        outputs, pullback = self.function(operands[: self.count])
        given = iter(operands[self.count :])
        pairs = zip(outputs, self.is_float, strict=True)
        found = pullback([next(given) if is_float else np.zeros_like(output) for output, is_float in pairs])
        return [_dense(found[n], operands[n]) for n in self.varied], _no_pullback


def _dense(gradient: np.ndarray | None, like: np.ndarray) -> np.ndarray:
    return np.zeros(like.shape) if gradient is None else gradient


def _row_by_row(function: HostFunction, operands: Arrays, mapped: Sequence[int]) -> tuple[Arrays, Pullback]:
    size = len(operands[mapped[0]])
    rows = [[x[row, ...] if n in mapped else x for n, x in enumerate(operands)] for row in range(size)]
    runs = list(map(function, rows))

    def pullback(cotangents: Arrays) -> Arrays:
        found = [run[1]([seed[row, ...] for seed in cotangents]) for row, run in enumerate(runs)]
        stacks = (np.stack([_dense(each[n], rows[0][n]) for each in found]) for n in range(len(operands)))
        return [stack if n in mapped else stack.sum(0) for n, stack in enumerate(stacks)]

    return list(map(np.stack, zip(*(run[0] for run in runs), strict=True))), pullback
