"""`scipy.sparse`. Which entries a matrix has is fixed when it is traced, and their values are traced."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.engine import engine
from gradmend.compiler.frontend.library.axes import rank_of
from gradmend.compiler.frontend.library.constants import Traceable, require_own, unwrapped
from gradmend.compiler.frontend.library.creation import zeros
from gradmend.compiler.frontend.library.indexing import write
from gradmend.compiler.frontend.library.joining import concatenate
from gradmend.compiler.frontend.library.registry import only
from gradmend.compiler.frontend.library.scipy.systems import solve_sparse
from gradmend.compiler.frontend.library.values import (
    Traced,
    agreed,
    asarray,
    cast,
    copy,
    expanded,
    known,
    needed,
    require,
)
from gradmend.compiler.frontend.models import Model, lifted

# A matrix whose entries have places that are known only when the op runs is held in full, up to this size.
MOST_DENSE = 1_100_000
FORMATS = ("csr", "csc", "coo", "dia", "lil", "dok", "bsr")


def real_module() -> Any:
    return import_module("scipy.sparse")


def is_modelled(value: Any) -> bool:
    return type(value).__name__ == "SuperLU" or (real_module().issparse(value) and value.ndim == 2)


def model_of(real: Any) -> Any:
    if not real_module().issparse(real):
        # Its factors are all that is left of the matrix.
        return Factors(model_of((real.L @ real.U).tocsr()[real.perm_r][:, real.perm_c]))
    entries = real.tocoo()
    found = Sparse(
        copy(entries.data), entries.row, entries.col, real.shape, real_module().isspmatrix(real), real.format
    )
    found._is_as_stored = real.format in ("csr", "csc", "coo")
    return found


def contents_of(real: Any) -> list[Any]:
    if not real_module().issparse(real):
        return [real]
    held = real if real.format in ("csr", "csc", "dia") else real.tocsr()
    arrays = (getattr(held, name) for name in ("data", "indices", "indptr", "offsets") if hasattr(held, name))
    return [real.shape, real.dtype, *(each.tobytes() for each in arrays)]


def _summed(values: Traced, places: np.ndarray, count: int) -> Traced:
    totals = zeros((count, *values.shape[1:]), values.dtype)
    write(totals, places, values, add=True)
    return totals


class Sparse(Traceable):
    """Its entries are in the order of the rows, each once. `is_matrix` says that `*` is the matrix product."""

    ndim = 2

    def __init__(self, values: Any, rows: Any, columns: Any, shape: Any, is_matrix: bool, format: str = "csr") -> None:
        self.shape, self._is_matrix, self.format = tuple(map(int, shape)), is_matrix, format
        rows, columns, self._scope = np.asarray(rows, np.int64), np.asarray(columns, np.int64), engine().scope
        keys, places = np.unique(np.ravel_multi_index((rows, columns), self.shape), return_inverse=True)
        self._rows, self._columns = np.unravel_index(keys, self.shape)
        self._stored, self._places = asarray(values)._in_dialect(None), places
        # Whether SciPy's own `data` would be the same array.
        self._is_as_stored = False

    @property
    def _values(self) -> Traced:
        if len(self._rows) < len(self._places):
            return _summed(self._stored, self._places, len(self._rows))
        return self._stored[np.argsort(self._places)] if (np.diff(self._places) < 0).any() else self._stored.copy()

    @property
    def data(self) -> Traced:
        only("`.data`: whether the order of the entries is known", self._is_as_stored, True)
        return self._stored

    def _assign(self, name: str, value: Any) -> None:
        only("the attribute that is assigned", name, "data")
        if value is not self.data:
            require_own(self)
            self._stored = expanded(copy(value), self.data.shape)._in_dialect(None)

    def _like(self, values: Any, rows: Any = None, columns: Any = None, shape: Any = None) -> Sparse:
        if rows is None:
            rows, columns = self._rows, self._columns
        return Sparse(values, rows, columns, shape or self.shape, self._is_matrix, self.format)

    def _of_entries(self, values: np.ndarray) -> Any:
        make = real_module().csr_matrix if self._is_matrix else real_module().csr_array
        return make((values, (self._rows, self._columns)), self.shape)

    def _real(self) -> Any:
        return self._of_entries(needed(self._values, "a sparse matrix")).asformat(self.format)

    def _moved(self, move: Callable[[Any], Any]) -> Any:
        """SciPy does what only moves entries, on their numbers."""
        found = move(self._of_entries(np.arange(1, len(self._rows) + 1)))
        if not is_modelled(found):
            numbers = found.toarray() if real_module().issparse(found) else found
            only("the type of a part of a sparse matrix", isinstance(numbers, np.matrix), False)
            return concatenate([zeros(1, self.dtype), self._values])[numbers]
        found = found.tocoo()
        found.eliminate_zeros()
        return self._like(self._values[found.data - 1], found.row, found.col, found.shape)

    dtype = property(lambda self: self._values.dtype)
    nnz = property(lambda self: len(self._rows))
    T = property(lambda self: self.transpose())

    def transpose(self) -> Sparse:
        return self._like(self._values, self._columns, self._rows, self.shape[::-1])

    def asformat(self, format: str | None, copy: bool = False) -> Sparse:
        return Sparse(self._values, self._rows, self._columns, self.shape, self._is_matrix, format or self.format)

    def copy(self) -> Sparse:
        other = object.__new__(Sparse)
        vars(other).update(vars(self), _stored=self._stored.copy(), _scope=engine().scope)
        return other

    def astype(self, dtype: Any) -> Sparse:
        return self._like(cast(self._values, dtype))

    def conj(self) -> Sparse:
        return self._like(self._values.conj())

    def power(self, n: Any) -> Sparse:
        return self._like(self._values**n)

    def toarray(self) -> Traced:
        result = zeros(self.shape, self.dtype)
        result[self._rows, self._columns] = self._values
        return result

    def todense(self) -> Traced:
        only(
            "todense, which gives an np.matrix (use toarray): whether it is of a sparse matrix", self._is_matrix, False
        )
        return self.toarray()

    def diagonal(self, k: int = 0) -> Traced:
        return self._moved(lambda numbers: numbers.diagonal(k))

    def trace(self) -> Traced:
        return self.diagonal().sum()

    def sum(self, axis: Any = None) -> Any:
        if axis is None:
            return self._values.sum()
        totals = _summed(self._values, self._rows if axis % 2 else self._columns, self.shape[1 - axis % 2])
        return _Line(totals[:, None] if axis % 2 else totals[None]) if self._is_matrix else totals

    def __getitem__(self, key: Any) -> Any:
        return self._moved(lambda numbers: numbers[unwrapped(key)])

    def __setitem__(self, key: Any, value: Any) -> None:
        require_own(self)
        height, width = self.shape
        lines = (np.broadcast_to(line, self.shape)[unwrapped(key)] for line in np.ogrid[:height, :width])
        rows, columns = map(np.asarray, lines)
        values = expanded(cast(value.toarray() if hasattr(value, "toarray") else value, self.dtype), rows.shape)
        keys, last = np.unique((rows * width + columns).ravel()[::-1], return_index=True)
        kept = np.flatnonzero(~np.isin(self._rows * width + self._columns, keys))
        merged = concatenate([self._values[kept], values.reshape(-1)[rows.size - 1 - last]])
        rows, columns = np.append(self._rows[kept], keys // width), np.append(self._columns[kept], keys % width)
        vars(self).update(vars(self._like(merged, rows, columns)))

    def setdiag(self, values: Any, k: int = 0) -> None:
        count = min(self.shape[0] + min(k, 0), self.shape[1] - max(k, 0), *map(int, asarray(values).shape))
        places = np.arange(count)
        self[places - min(k, 0), places + max(k, 0)] = asarray(values)[:count] if rank_of(values) else values

    def __neg__(self) -> Sparse:
        return self._like(-self._values)

    def __abs__(self) -> Sparse:
        return self._like(abs(self._values))

    def __add__(self, other: Any) -> Any:
        if isinstance(other := lifted(other), Sparse):
            if other.shape != self.shape:
                raise ValueError("inconsistent shapes")
            rows, columns = np.append(self._rows, other._rows), np.append(self._columns, other._columns)
            return self._like(concatenate([self._values, other._values]), rows, columns)
        if not rank_of(other):
            require(
                asarray(other) == 0, NotImplementedError, "adding a nonzero scalar to a sparse array is not supported"
            )
            return self.copy()
        return self.todense() + other

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return self + -lifted(other)

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def multiply(self, other: Any) -> Sparse:
        if isinstance(other := lifted(other), Sparse):
            only("multiply: whether the shapes are equal", other.shape == self.shape, True)
            factors = other._moved(lambda numbers: np.asarray(numbers[self._rows, self._columns]).ravel())
        else:
            factors = expanded(other, self.shape)[self._rows, self._columns] if rank_of(other) else other
        return self._like(self._values * factors)

    def __mul__(self, other: Any) -> Any:
        return self @ other if self._is_matrix and _rank(other) else self.multiply(other)

    def __rmul__(self, other: Any) -> Any:
        return self.__rmatmul__(other) if self._is_matrix and _rank(other) else self.multiply(other)

    def __truediv__(self, other: Any) -> Sparse:
        only("dividing a sparse matrix: the divisor's number of axes", _rank(other), 0)
        return self._like(self._values / other)

    def __matmul__(self, other: Any) -> Any:
        if isinstance(other := lifted(other), Sparse):
            agreed(self.shape[1], other.shape[0], "dimension mismatch")
            starts = np.searchsorted(other._rows, np.arange(other.shape[0] + 1))
            counts = np.diff(starts)[self._columns]
            if counts.sum() > 10 * MOST_DENSE:
                raise Unsupported("the product of two sparse matrices has too many terms")
            left = np.repeat(np.arange(len(counts)), counts)
            right = starts[self._columns][left] + np.arange(len(left)) - (np.cumsum(counts) - counts)[left]
            shape = self.shape[0], other.shape[1]
            return self._like(self._values[left] * other._values[right], self._rows[left], other._columns[right], shape)
        x = asarray(other)
        only("a sparse product: the other operand's number of axes", x.ndim, 1, 2)
        agreed(self.shape[1], x.shape[0], "dimension mismatch")
        return _summed(
            (self._values[:, None] if x.ndim == 2 else self._values) * x[self._columns], self._rows, self.shape[0]
        )

    def __rmatmul__(self, other: Any) -> Any:
        return found @ self if isinstance(found := lifted(other), Sparse) else (self.T @ asarray(other).T).T

    def dot(self, other: Any) -> Any:
        return self @ other if _rank(other) else self.multiply(other)

    def _solved(self, b: Any, method: str | None = None) -> Traced:
        if self.shape[0] != self.shape[1]:
            raise ValueError(f"matrix must be square (has shape {self.shape})")
        return solve_sparse(self.shape[0], self._rows, self._columns, self._values, b, method)


def _rank(x: Any) -> int:
    return 2 if isinstance(lifted(x), Sparse) else int(asarray(x).ndim)


class _Line(Model):
    """The `np.matrix` that a sum along an axis gives. It serves only to be turned into an array."""

    def __init__(self, values: Traced) -> None:
        self.A, self.A1 = values, values.reshape(-1)

    def _under(self, function: Any, implementation: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        only("a function of an np.matrix", function.__name__, "array", "asarray", "ravel")
        return implementation(self.A, *args[1:], **kwargs)


def as_sparse(given: Any, is_matrix: bool = False) -> Sparse:
    if isinstance(found := lifted(given), Sparse):
        return found
    array = asarray(given)
    plain = known(array)
    rows, columns = np.nonzero(np.ones(tuple(map(int, array.shape))) if plain is None else plain)
    return Sparse(array[rows, columns], rows, columns, array.shape, is_matrix)


class Factors(Model):
    def __init__(self, matrix: Any, *options: Any, **more: Any) -> None:
        """The options choose among ways to the same solution."""
        self._matrix = as_sparse(matrix).copy()
        self.shape = self._matrix.shape

    def solve(self, rhs: Any, trans: str = "N") -> Traced:
        matrix = self._matrix if trans == "N" else self._matrix.T
        return (matrix.conj() if trans == "H" else matrix)._solved(rhs)


for _format in FORMATS:
    setattr(Sparse, f"to{_format}", lambda self, copy=False, format=_format: self.asformat(format))
