"""The scalar form: loops and branches around single numbers.

A value is visible from its statement to the end of that block, so results leave a block through
memory. Integers are always polynomials (`Dim`), which keeps addresses open to analysis.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np

from gradmend.compiler.ir.graph import Value
from gradmend.compiler.ir.sizes import (
    Dim,
    Shape,
    Sym,
    Term,
    floor_divide,
    linear_in,
    minimum,
    symbol,
    terms_of,
)
from gradmend.compiler.ir.types import BOOL, FLOAT32, FLOAT64, INT, DType, Kind, kind_of

Scalar: TypeAlias = "Value | Sym | int | float | bool"
Position: TypeAlias = "tuple[Dim, ...]"


class Single(float):
    """A float32 literal. A plain `float` is a float64, unless it meets a float32 operand."""


@dataclass(eq=False)
class Memory:
    """An array in C order that overlaps no other. A local one with no axes is called a cell."""

    dtype: DType
    shape: Shape = ()
    # Its place among the arrays that the caller passes.
    argument: int | None = None
    # Its place among those that the forward pass leaves for the backward pass.
    kept: int | None = None
    # It holds integers that fit 32 bits.
    narrow: bool = False
    # No more of its updates may become adding stores, because a replay has to round as the forward pass did.
    keeps_order: bool = False
    # It holds constants, none of which is infinite or NaN.
    is_finite: bool = False

    @property
    def kind(self) -> Kind:
        return kind_of(self.dtype)

    @property
    def is_local(self) -> bool:
        return self.argument is None and self.kept is None

    @property
    def is_cell(self) -> bool:
        return self.is_local and not self.shape


@dataclass(eq=False)
class Let:
    """An elementwise primitive, or one of the few extra operations in `llvm/arithmetic.py`. It cannot fail."""

    out: Value
    op: str
    args: tuple[Scalar, ...]


@dataclass(eq=False)
class Alloc:
    """Brings `memory` into scope. Local memory starts with no contents."""

    memory: Memory


@dataclass(eq=False)
class Grow:
    """Makes the first axis at least `rows` long, keeping the contents."""

    memory: Memory
    rows: Dim


@dataclass(eq=False)
class Load:
    out: Value
    memory: Memory
    at: Position


@dataclass(eq=False)
class Store:
    """With `add`, a term of a sum, whose terms may be taken in any order."""

    memory: Memory
    at: Position
    value: Scalar
    add: bool = False
    # Set by the schedule: it may go past the caches.
    is_streamed: bool = False


@dataclass(eq=False)
class Check:
    """Ends the call with `code` unless `holds`."""

    holds: Scalar
    code: int


@dataclass(eq=False)
class Call:
    """Fills `results` from `operands` by way of Python. `operands` are its to use up, and only it writes `results`.

    A call that has effects, or a gradient that needs its operands, takes and gives a *token* first. Each token is the
    next call's operand, which keeps the calls in order, and names the call's pullback. A negative `number` calls that.
    """

    number: int
    operands: tuple[Memory, ...]
    results: tuple[Memory, ...]
    has_token: bool = False
    is_differentiable: bool = False


class Matrix(NamedTuple):
    """Element `(i, j)` is `start + i * across + j * along` places into the memory."""

    memory: Memory
    start: Dim
    across: Dim
    along: Dim


@dataclass(eq=False)
class Product:
    """Adds `left @ right.T` to `target`, whose rows are contiguous. Only the schedule and the emitter meet one."""

    target: Matrix
    left: Matrix
    right: Matrix
    # Rows, columns, and terms of each sum.
    sizes: Shape
    # 1 or 2 if that factor is a cotangent, whose zeros give zero whatever they meet.
    cotangent: int = 0
    adds: bool = True
    # Nothing reads the target below its diagonal.
    is_upper: bool = False

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return self.target, self.left, self.right


@dataclass(eq=False)
class For:
    """As `Loop` in the graph. The fields from `lanes` on are set by the schedule."""

    index: Value
    count: Dim | None
    body: Block
    running: Memory | None = None
    is_checkpointed: bool = False
    backwards: bool = False
    # Iterations that run side by side in a vector, and those that are written out side by side as rows of a tile.
    lanes: int = 1
    rows: int = 1
    threaded: bool = False
    # The iterations in its lanes are not independent, but compete for an extreme.
    is_search: bool = False
    # It only copies between a row for each lane and an array of the lanes' own. See `schedule/strips.py`.
    is_transposing: bool = False


@dataclass(eq=False)
class If:
    condition: Scalar
    then: Block
    otherwise: Block


Statement: TypeAlias = "Let | Alloc | Grow | Load | Store | Check | Call | Product | For | If"
Block: TypeAlias = "list[Statement]"


def dtype_of(*scalars: Scalar) -> DType:
    """That of the last one. Floats of both precisions never meet, so one float32 settles it for the literals."""
    last = scalars[-1]
    if isinstance(last, Value):
        return last.dtype
    if not isinstance(last, float):
        return BOOL if isinstance(last, bool) else INT
    is_single = any(isinstance(each, Single) or (isinstance(each, Value) and each.dtype == FLOAT32) for each in scalars)
    return FLOAT32 if is_single else FLOAT64


def literal(number: float, dtype: DType) -> Scalar:
    if dtype == FLOAT32:
        with np.errstate(over="ignore"):
            return Single(np.float32(number))
    return float(number) if dtype == FLOAT64 else bool(number) if dtype == BOOL else int(number)


def typed(scalar: Scalar, dtype: DType) -> Scalar:
    """`scalar`, in that precision if it is a float literal."""
    return literal(scalar, dtype) if isinstance(scalar, float) else scalar


def use(value: Value) -> Scalar:
    return symbol(value) if value.kind == "int" else value


def as_dim(scalar: Scalar | None) -> Dim:
    assert isinstance(scalar, (int, Sym))
    return scalar


def loop_index(count: Dim | None) -> Value:
    return Value((), INT, 0, None if count is None else count - 1)


def in_strips(count: Dim, length: int) -> tuple[For, For, Dim]:
    """Empty loops over the strips of `count` iterations and over one strip, and the iteration that they stand at."""
    strip = loop_index(strips := floor_divide(count + length - 1, length))
    step = loop_index(steps := minimum(length, count - length * symbol(strip)))
    return For(strip, strips, []), For(step, steps, []), length * symbol(strip) + symbol(step)


def flat_position(memory: Memory, at: Position) -> Dim:
    return _flat_position(memory.shape, at)


@lru_cache(maxsize=4096)
def _flat_position(shape: Shape, at: Position) -> Dim:
    flat: Dim = 0
    for size, place in zip(shape, at, strict=True):
        flat = flat * size + place
    return _recombined(flat) if isinstance(flat, Sym) else flat


@lru_cache(maxsize=4096)
def _recombined(dim: Sym) -> Dim:
    """With `n * (a // n) + a % n` as `a`, so that a reshaped array is read in order."""
    for atom in (atom for monomial in dim.terms for atom in monomial):
        if isinstance(atom, Term) and atom.op == "remainder" and (parts := linear_in(dim, atom)):
            slope, rest = parts
            shorter = slope * (atom.a - atom.b * floor_divide(atom.a, atom.b)) + rest
            if _divisions(shorter) < _divisions(dim):
                return _recombined(shorter) if isinstance(shorter, Sym) else shorter
    return dim


def _divisions(dim: Dim) -> int:
    terms = {atom for monomial in terms_of(dim) for atom in monomial if isinstance(atom, Term)}
    return sum(1 + _divisions(term.a) + _divisions(term.b) for term in terms)
