"""The functions of `scipy.sparse` that make matrices."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from gradmend.compiler.errors import NeedsValue
from gradmend.compiler.frontend.engine import engine
from gradmend.compiler.frontend.library.axes import rank_of
from gradmend.compiler.frontend.library.constants import Constant, unwrapped
from gradmend.compiler.frontend.library.creation import zeros
from gradmend.compiler.frontend.library.indexing import write
from gradmend.compiler.frontend.library.joining import concatenate
from gradmend.compiler.frontend.library.registry import Namespace, always_traced
from gradmend.compiler.frontend.library.scipy.sparse import FORMATS, MOST_DENSE, Sparse, as_sparse, real_module
from gradmend.compiler.frontend.library.values import (
    Traced,
    asarray,
    floats,
    known,
)
from gradmend.compiler.frontend.models import Model, lifted

sparse = Namespace("scipy.sparse")


class Assembly(Model):
    """A matrix that is filled entry by entry, perhaps in a loop. It is held in full until it is used."""

    def __init__(self, entries: Traced, is_matrix: bool, format: str) -> None:
        self._entries, self._is_matrix, self.format, self.shape = entries, is_matrix, format, entries.shape
        self._scope = engine().scope
        # Where it may have entries.
        self._written = np.zeros(entries.shape, bool)

    def _lifted(self) -> Sparse:
        # Within a loop, a later write comes before the next use.
        rows, columns = np.nonzero(self._written | (self._scope is not engine().scope))
        return Sparse(self._entries[rows, columns], rows, columns, self.shape, self._is_matrix, self.format)

    def _real(self) -> Any:
        return self._lifted()._real()

    def __getitem__(self, key: Any) -> Any:
        is_entry = isinstance(key, tuple) and not any(isinstance(each, slice) or rank_of(each) for each in key)
        return self._entries[key] if is_entry else self._lifted()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._entries[key] = value.toarray() if isinstance(lifted(value), Sparse) else value
        try:
            self._written[unwrapped(key)] |= not (isinstance(value, (int, float)) and value == 0)
        except NeedsValue:
            self._written[...] = True

    setdiag = Sparse.setdiag

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._lifted(), name)


def _constructed(
    format: str, is_matrix: bool, arg1: Any, shape: Any = None, dtype: Any = None, copy: bool = False
) -> Any:
    if not isinstance(arg1, tuple):
        found = as_sparse(arg1)
        values, rows, columns, shape = found._values, found._rows, found._columns, found.shape
    else:
        # SciPy reads the indices, with each value's number in its place.
        data, *indices = arg1
        if not rank_of(data):
            if format not in ("lil", "dok") or math.prod(unwrapped(arg1)) > MOST_DENSE:
                raise NeedsValue("the shape of a sparse matrix depends on the data")
            return Assembly(zeros(unwrapped(arg1), dtype or float), is_matrix, format)
        if len(indices) == 1 and format != "dia" and any(known(each) is None for each in indices[0]):
            if shape is None or math.prod(unwrapped(shape)) > MOST_DENSE:
                raise NeedsValue("the places of a sparse matrix's entries are known only when the op runs")
            full = zeros(unwrapped(shape), dtype or asarray(data).dtype)
            write(full, tuple(map(asarray, indices[0])), data, add=True)
            return as_sparse(full, is_matrix).asformat(format)
        data, make = asarray(data), getattr(real_module(), f"{format}_array")
        numbers = np.arange(1, int(data.size) + 1).reshape(tuple(map(int, data.shape)))
        is_listed = len(indices) == 1 and format != "dia"
        found = (real_module().coo_array if is_listed else make)(
            (numbers, *unwrapped(indices)), unwrapped(shape)
        ).tocoo()
        values, rows, columns, shape = data.reshape(-1)[found.data - 1], found.row, found.col, found.shape
    return Sparse(values.copy() if dtype is None else values.astype(dtype), rows, columns, shape, is_matrix, format)


def _diagonals(
    is_matrix: bool, diagonals: Any, offsets: Any = 0, shape: Any = None, format: Any = None, dtype: Any = None
) -> Sparse:
    offsets = unwrapped(offsets)
    parts = [floats(each) for each in (diagonals if rank_of(offsets) else [diagonals])]
    parts = [part[0] if part.ndim == 2 and not rank_of(offsets) else part.reshape(-1) for part in parts]
    ends = np.cumsum([len(part) for part in parts])
    numbers = [np.arange(end - len(part), end) + 1.0 for part, end in zip(parts, ends, strict=True)]
    found = real_module().diags(numbers, np.atleast_1d(offsets), unwrapped(shape)).tocoo()
    values = concatenate(parts)[found.data.astype(int) - 1]
    return Sparse(
        values if dtype is None else values.astype(dtype), found.row, found.col, found.shape, is_matrix, format or "dia"
    )


def _assembled(name: str, blocks: Any, format: Any = None, dtype: Any = None) -> Sparse:
    """`bmat` and its like."""
    parts: list[Sparse] = []

    def numbered(block: Any) -> Any:
        if isinstance(block, (list, tuple)) or block is None:
            return block and list(map(numbered, block))
        start = sum(part.nnz for part in parts) + 1
        parts.append(as_sparse(block, True))
        return parts[-1]._of_entries(np.arange(start, start + parts[-1].nnz))

    made = getattr(real_module(), name)(numbered(blocks))
    found = made.tocoo()
    values = concatenate([part._values for part in parts], dtype=dtype)[found.data - 1]
    return Sparse(values, found.row, found.col, found.shape, real_module().isspmatrix(made), format or made.format)


@sparse()
def kron(A: Any, B: Any, format: Any = None) -> Sparse:
    a, b = as_sparse(A, True), as_sparse(B, True)
    rows, columns = (
        (a._rows[:, None] * b.shape[0] + b._rows).ravel(),
        (a._columns[:, None] * b.shape[1] + b._columns).ravel(),
    )
    shape, values = np.multiply(a.shape, b.shape), (a._values[:, None] * b._values).reshape(-1)
    return Sparse(values, rows, columns, shape, a._is_matrix and b._is_matrix, format or "coo")


@sparse()
def kronsum(A: Any, B: Any, format: Any = None) -> Sparse:
    a, b = as_sparse(A, True), as_sparse(B, True)
    return (kron(real_module().identity(b.shape[0]), a) + kron(b, real_module().identity(a.shape[0]))).asformat(format)


for _name in ("add", "sub", "mul", "matmul", "truediv", "radd", "rsub", "rmul", "rmatmul", "neg"):
    setattr(Assembly, f"__{_name}__", lambda self, *others, name=f"__{_name}__": getattr(self._lifted(), name)(*others))
for _format in FORMATS:
    sparse.update(
        {f"{_format}_{kind}": partial(_constructed, _format, kind == "matrix") for kind in ("matrix", "array")}
    )
sparse.update({name: partial(_assembled, name) for name in ("bmat", "block_array", "hstack", "vstack", "block_diag")})
sparse.update(
    {
        "diags": partial(_diagonals, True),
        "diags_array": partial(_diagonals, False),
        "spdiags": lambda data, diags, m=None, n=None, format=None: _constructed(
            "dia", True, (data, diags), m if n is None else (m, n)
        ).asformat(format),
        "tril": lambda A, k=0, format=None: as_sparse(A, True)._moved(partial(real_module().tril, k=k)),
        "triu": lambda A, k=0, format=None: as_sparse(A, True)._moved(partial(real_module().triu, k=k)),
        "issparse": lambda x: isinstance(x, Sparse) or (isinstance(x, Constant) and real_module().issparse(x._real())),
    }
)
sparse.update(
    {
        f"{format}_{kind}": always_traced(partial(_constructed, format, kind == "matrix"))
        for format in ("lil", "dok")
        for kind in ("matrix", "array")
    }
)
