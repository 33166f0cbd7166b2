"""Linear systems that have a structure. The derivative of a solve is another solve, with the same factors."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from gradmend.compiler.frontend.engine import engine
from gradmend.compiler.frontend.library import linalg as dense
from gradmend.compiler.frontend.library.creation import zeros
from gradmend.compiler.frontend.library.indexing import write
from gradmend.compiler.frontend.library.joining import concatenate, stack
from gradmend.compiler.frontend.library.values import (
    Traced,
    agreed,
    as_kind,
    called,
    common_dtype,
    doubles,
    floats,
    in_precision,
    pair,
)
from gradmend.compiler.ir.graph import Value
from gradmend.compiler.ir.ops.calls import Arrays, Emit, Pullback, Routine
from gradmend.compiler.ir.types import FLOAT64

# From right-hand sides in columns, and whether to transpose the matrix, to the solutions.
Factors = Callable[[np.ndarray, bool], np.ndarray]
# Up to this size, a dense solve is over before SciPy could be reached.
_SMALL = 16
# With more entries in a row, a pattern may be that of a matrix whose zeros were not known beforehand.
_CROWDED = 16


class Structure(ABC):
    """How a square matrix is made from an array of values."""

    @abstractmethod
    def factors(self, values: np.ndarray) -> Factors: ...

    @abstractmethod
    def outer(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """`left @ right.T`, at the places of the values."""

    @abstractmethod
    def product(self, emit: Emit, values: Value, x: Value) -> Value:
        """The matrix times `x`, in the graph's ops."""


class Triangle(Structure):
    """The values are a full matrix, with zeros in the other triangle."""

    def __init__(self, is_lower: bool) -> None:
        self.is_lower = is_lower

    def __repr__(self) -> str:
        return f"triangle({self.is_lower})"

    def factors(self, values: np.ndarray) -> Factors:
        solve = import_module("scipy.linalg").solve_triangular
        return lambda b, transposed: solve(values, b, int(transposed), self.is_lower, check_finite=False)

    def outer(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return left @ right.T

    def product(self, emit: Emit, values: Value, x: Value) -> Any:
        return emit("contract", values, x, spec="ij,jk->ik")


class Pattern(Structure):
    """Each value has a row and a column of its own. With a `method` of `scipy.sparse.linalg`, it solves by that."""

    def __init__(self, size: int, rows: np.ndarray, columns: np.ndarray, method: str | None = None) -> None:
        self.size, self.rows, self.columns, self.method = size, rows.astype(np.int64), columns.astype(np.int64), method
        self.below, self.above = (int(np.max(sign * (self.rows - self.columns), initial=0)) for sign in (1, -1))
        self._name = hashlib.sha256(self.rows.tobytes() + self.columns.tobytes()).hexdigest()[:24]
        # Where each value lies in LAPACK's band storage.
        height = 2 * self.below + self.above + 1
        self._banded = self.columns * height + self.below + self.above + self.rows - self.columns

    def __repr__(self) -> str:
        return f"pattern({self.size}, {self._name}, {self.method})"

    def factors(self, values: np.ndarray) -> Factors:
        if len(values) > _CROWDED * self.size and 2 * len(kept := np.flatnonzero(values)) < len(values):
            return Pattern(self.size, self.rows[kept], self.columns[kept], self.method).factors(values[kept])
        if self.method is None and (self.below + self.above) * self.size <= 8 * len(values):
            return self._band_factors(values)
        sparse, solvers = import_module("scipy.sparse"), import_module("scipy.sparse.linalg")
        matrix = sparse.csc_array((values, (self.rows, self.columns)), (self.size, self.size))
        if self.method is None:
            factors = solvers.splu(matrix)
            return lambda b, transposed: factors.solve(b, "T" if transposed else "N")

        def iterated(b: np.ndarray, transposed: bool) -> np.ndarray:
            solve, operator = getattr(solvers, self.method or ""), matrix.T if transposed else matrix
            found = [solve(operator, column, rtol=1e-10, maxiter=20 * self.size) for column in b.T]
            # A direct solve takes over from an iteration that breaks down.
            if any(status for _, status in found):
                return np.asarray(solvers.splu(matrix).solve(b, "T" if transposed else "N"))
            return np.stack([x for x, _ in found], 1)

        return iterated

    def _band_factors(self, values: np.ndarray) -> Factors:
        lapack, below, above = import_module("scipy.linalg.lapack"), self.below, self.above
        bands = np.zeros(self.size * (2 * below + above + 1))
        bands[self._banded] = values
        factors, pivots, status = lapack.dgbtrf(bands.reshape(self.size, -1).T, below, above, overwrite_ab=True)
        if status:
            raise np.linalg.LinAlgError("singular matrix")
        return lambda b, transposed: lapack.dgbtrs(factors, below, above, b, pivots, trans=transposed)[0]

    def outer(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return np.asarray(np.einsum("ek,ek->e", left.take(self.rows, 0), right.take(self.columns, 0)))

    def product(self, emit: Any, values: Value, x: Value) -> Any:
        rows, columns = (emit("const", value=each) for each in (self.rows, self.columns))
        terms = emit("multiply", emit.reshape(values, (len(self.rows), 1)), emit("gather", x, columns))
        total = emit.buffer(x.shape, x.dtype)
        emit.op("scatter", total, terms, rows, add=True)
        return emit.load(total)


class Solve(Routine):
    """Of the values and the right-hand sides."""

    is_differentiable = True

    def __init__(self, structure: Structure) -> None:
        super().__init__("solve")
        self.structure = structure
        # A time loop solves with one matrix again and again.
        self._latest: tuple[bytes, Factors] | None = None

    def __repr__(self) -> str:
        return f"solve {self.structure}"

    def __call__(self, operands: Arrays) -> tuple[Arrays, Pullback]:
        (values, b), latest = operands, self._latest
        if latest is None or latest[0] != values.tobytes():
            latest = self._latest = values.tobytes(), self.structure.factors(values)
        solve = latest[1]
        x = solve(b, False)

        def pullback(cotangents: Arrays) -> list[np.ndarray]:
            adjoint = solve(cotangents[0], True)
            return [self.structure.outer(-adjoint, x), adjoint]

        return [x], pullback

    def tangents(self, emit: Emit, operands: Sequence[Value], results: Sequence[Value], tangents: Any) -> list[Value]:
        (x,) = results
        change = emit("subtract", tangents[1], self.structure.product(emit, tangents[0], x))
        return [emit("call", operands[0], change, routine=self, types=((x.shape, x.dtype),))]


def solved(structure: Structure, values: Traced, b: Traced) -> Traced:
    """For real operands. The right-hand side is a vector or a matrix."""
    columns = doubles(b if b.ndim == 2 else b[:, None])
    (x,) = called(Solve(structure), [doubles(values), columns], (columns.shape, FLOAT64))
    return in_precision(x if b.ndim == 2 else x[:, 0], common_dtype(values, b))


def solve_sparse(size: int, rows: np.ndarray, columns: np.ndarray, values: Any, b: Any, method: Any = None) -> Traced:
    values, b = floats(values), floats(b)
    agreed(size, b.shape[0], "the matrix and the right-hand side differ in their number of rows")
    if b.ndim > 2:
        return solve_sparse(size, rows, columns, values, b.reshape(size, -1), method).reshape(b.shape)
    if size <= _SMALL or not engine().can_call_host:
        matrix = zeros((size, size), values.dtype)
        write(matrix, (rows, columns), values, add=True)
        return dense.solve(matrix, b)
    if "c" not in (values.dtype.kind, b.dtype.kind):
        return solved(Pattern(size, rows, columns, method), values, b)
    # With the real and imaginary parts side by side, a band stays a band.
    values, b = as_kind(values, "c"), as_kind(b, "c")
    rows = np.concatenate([2 * rows + part for part in (0, 0, 1, 1)])
    columns = np.concatenate([2 * columns + part for part in (0, 1, 0, 1)])
    parts = concatenate([values.real, -values.imag, values.imag, values.real])
    x = solve_sparse(2 * size, rows, columns, parts, stack([b.real, b.imag], 1).reshape(2 * size, *b.shape[1:]))
    return pair(x[::2], x[1::2])


def solve_bands(below: int, above: int, bands: Any, b: Any) -> Traced:
    """With the matrix as `solve_banded` takes it."""
    bands = floats(bands)
    if bands.ndim != 2 or int(bands.shape[0]) != below + above + 1:
        raise ValueError("invalid values for the number of lower and upper diagonals")
    size = int(bands.shape[1])
    spans = [(max(above - band, 0), min(size + above - band, size)) for band in range(below + above + 1)]
    columns = np.concatenate([np.arange(*span) for span in spans])
    rows = np.concatenate([np.arange(*span) + band - above for band, span in enumerate(spans)])
    values = concatenate([bands[band, start : max(stop, start)] for band, (start, stop) in enumerate(spans)])
    return solve_sparse(size, rows, columns, values, b)
