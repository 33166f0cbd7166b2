"""What the `call` op calls: anything that the graph does not spell out, such as a solver, a draw or a sub-layer."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.ir.graph import Block, Op, Value, ops_in

Arrays = Sequence[np.ndarray]
# From a cotangent for each result to a gradient, or None, for each operand.
Pullback = Callable[[Arrays], Sequence[np.ndarray | None]]
Emit = Callable[..., Any]

_serials = itertools.count()


def no_gradient(cotangents: Arrays) -> Sequence[np.ndarray | None]:
    raise AssertionError("a routine that is not differentiable was asked for its gradient")


class Routine:
    """It may keep its operands, but not change them. Results of another shape than promised are `Unsupported`."""

    # It has effects, so no pass may share, drop, reorder or repeat it.
    is_ordered = False
    is_differentiable = False
    # It is a function of tensors, which only the tensor route can call. See `on_tensors`.
    needs_framework = False
    # Its results may ignore some elements of its operands, which then get a gradient of zero.
    may_drop = True

    def __init__(self, name: str) -> None:
        self.name = name
        self._serial = next(_serials)

    def __call__(self, operands: Arrays) -> tuple[Arrays, Pullback]:
        raise NotImplementedError

    def on_tensors(self, *operands: Any) -> Sequence[Any]:
        raise NotImplementedError

    def for_frameworks(self) -> Callable[..., tuple[Arrays, Pullback]]:
        """What a framework's op calls. Machine code gives a function that the framework can also transform."""
        return self

    def tangents(
        self, emit: Emit, operands: Sequence[Value], results: Sequence[Value], tangents: Sequence[Value | None]
    ) -> Sequence[Value | None]:
        """The forward derivative, written in the graph's ops with `emit(name, *operands, **params)`."""
        raise Unsupported(f"`{self.name}` has a first derivative in reverse mode only")

    @property
    def traits(self) -> str:
        """All that generated code depends on."""
        return f"routine({self.is_ordered}, {self.is_differentiable}, {self.needs_framework}, {self.may_drop})"

    def __repr__(self) -> str:
        return f"{self.name}#{self._serial}"


class Pure(Routine):
    """`function(*operands, **options)`. Its gradient, if any, is `rule(cotangents, results, *operands, **options)`."""

    def __init__(
        self, name: str, function: Callable[..., Any], rule: Callable[..., Any] | None = None, **options: Any
    ) -> None:
        """The name and the options must identify what it computes."""
        super().__init__(name)
        self.function, self.rule, self.options = function, rule, options
        self.is_differentiable = rule is not None

    def __call__(self, operands: Arrays) -> tuple[Arrays, Pullback]:
        found, rule = self.function(*operands, **self.options), self.rule
        results = [np.asarray(each) for each in (found if isinstance(found, tuple) else (found,))]
        if rule is None:
            return results, no_gradient
        return results, lambda cotangents: rule(cotangents, results, *operands, **self.options)

    def __repr__(self) -> str:
        return f"{self.name}{self.options}"


def routine_of(op: Op) -> Routine | None:
    routine: Routine | None = op.params.get("routine")
    return routine


def is_ordered(op: Op) -> bool:
    return op.name == "call" and bool(op.params["routine"].is_ordered)


def routines_in(block: Block) -> list[Routine]:
    return [op.params["routine"] for op in ops_in(block) if op.name == "call"]
