"""Primitives that make, move and combine elements: each one's shape rule and NumPy meaning.

Operands arrive checked (axes are not negative, sizes agree, dtypes match), so a rule only reads shapes off.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from gradmend.compiler.ir.graph import Index, Span
from gradmend.compiler.ir.ops import fourier
from gradmend.compiler.ir.ops.elementwise import ELEMENTWISE, result_dtype
from gradmend.compiler.ir.sizes import Dim, Shape, minimum
from gradmend.compiler.ir.types import INT, DType


class Typed(Protocol):
    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> DType: ...


Types = list[tuple[Shape, DType]]


@dataclass(frozen=True)
class Structural:
    """Both take the operands, then the parameters by name. `numpy` gives a tuple for several results."""

    types: Callable[..., Types]
    numpy: Callable[..., Any]


def broadcast_shape(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(next((dim for dim in dims if dim != 1), 1) for dims in zip(*padded, strict=True))


def region_shape(index: Index) -> Shape:
    return tuple(entry.size for entry in index if isinstance(entry, Span))


def numpy_index(index: Index) -> tuple[Any, ...]:
    def entry(span: Any) -> Any:
        if not isinstance(span, Span):
            return span
        stop = span.start + span.step * span.size
        return slice(span.start, stop if stop >= 0 else None, span.step) if span.size else slice(0, 0)

    return tuple(map(entry, index))


def _without(shape: Shape, axes: tuple[int, ...]) -> Shape:
    return tuple(dim for axis, dim in enumerate(shape) if axis not in axes)


def _joined(*parts: Typed, axis: int) -> Types:
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return [(tuple(shape), parts[0].dtype)]


def _gathered(x: Typed, *indices: Typed) -> Types:
    return [(broadcast_shape(*(index.shape for index in indices)) + x.shape[len(indices) :], x.dtype)]


def _contracted(a: Typed, b: Typed, spec: str) -> Types:
    given, wanted = spec.split("->")
    sizes: dict[str, Dim] = dict(zip(given.replace(",", ""), a.shape + b.shape, strict=True))
    return [(tuple(sizes[letter] for letter in wanted), a.dtype)]


def _same(x: Typed, **_: Any) -> Types:
    return [(x.shape, x.dtype)]


def _nothing(*_: Any, **__: Any) -> Types:
    return []


def _like(x: Typed, *shapes: Shape) -> Types:
    return [(shape, x.dtype) for shape in shapes]


def _factors(x: Typed) -> tuple[Shape, Shape, Shape]:
    *batch, rows, columns = x.shape
    inner = minimum(rows, columns)
    return (*batch, rows, inner), (*batch, inner), (*batch, inner, columns)


def _store(buffer: np.ndarray, value: np.ndarray, index: Index) -> tuple[()]:
    buffer[numpy_index(index)] = value
    return ()


def _scatter(buffer: np.ndarray, value: np.ndarray, *indices: np.ndarray, add: bool) -> tuple[()]:
    if add:
        np.add.at(buffer, indices, value)
    else:
        buffer[indices] = value
    return ()


def _require(holds: np.ndarray, error: type[Exception], message: str, assumed: bool) -> tuple[()]:
    if not np.all(holds):
        raise error(message)
    return ()


def _spectrum(*parts: Typed, real_size: Dim | None = None) -> Types:
    *batch, size = parts[0].shape
    shape = (*batch, fourier.spectrum_size(size, len(parts), real_size))
    return [(shape, parts[0].dtype)] * (2 if real_size is None else 1)


REDUCERS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "any": np.logical_or,
    "all": np.logical_and,
}

STRUCTURAL: dict[str, Structural] = {
    # `value` is an array of one of the graph's dtypes.
    "const": Structural(lambda value: [(value.shape, value.dtype)], lambda value: value),
    "size": Structural(lambda dim: [((), INT)], lambda dim: np.asarray(dim, np.int64)),
    "iota": Structural(lambda size: [((size,), INT)], lambda size: np.arange(size)),
    "broadcast": Structural(lambda x, shape: [(shape, x.dtype)], lambda x, shape: np.broadcast_to(x, shape).copy()),
    "reshape": Structural(lambda x, shape: [(shape, x.dtype)], lambda x, shape: np.reshape(x, shape).copy()),
    "transpose": Structural(
        lambda x, axes: [(tuple(x.shape[axis] for axis in axes), x.dtype)],
        lambda x, axes: np.transpose(x, axes).copy(),
    ),
    "concatenate": Structural(_joined, lambda *parts, axis: np.concatenate(parts, axis)),
    # A buffer, filled with its operand broadcast to `shape`.
    "alloc": Structural(lambda x, shape: [(shape, x.dtype)], lambda x, shape: np.broadcast_to(x, shape).copy()),
    "load": Structural(
        lambda x, index: [(region_shape(index), x.dtype)], lambda x, index: x[numpy_index(index)].copy()
    ),
    # The value has the buffer's dtype and broadcasts to the region.
    "store": Structural(_nothing, _store),
    # `x[indices]`: integer arrays, broadcast together, pick along the leading axes.
    "gather": Structural(_gathered, lambda x, *indices: x[indices].copy()),
    # `buffer[indices] = value`, where the last of equal indices wins; with `add`, `np.add.at`.
    "scatter": Structural(_nothing, _scatter),
    # `how` is a key of `REDUCERS`. The gradient of max and min goes to the first extreme, in C order.
    "reduce": Structural(
        lambda x, how, axes: [(_without(x.shape, axes), x.dtype)],
        lambda x, how, axes: REDUCERS[how].reduce(x, axes),
    ),
    # The position of the first "max" or "min" along an axis.
    "argreduce": Structural(
        lambda x, how, axis: [(_without(x.shape, (axis,)), INT)],
        lambda x, how, axis: (np.argmax if how == "max" else np.argmin)(x, axis),
    ),
    # The running "sum", "prod", "max" or "min" along an axis.
    "scan": Structural(_same, lambda x, how, axis: REDUCERS[how].accumulate(x, axis)),
    # `einsum` of two operands. No letter repeats within one, and each stands in at least two of the three parts.
    "contract": Structural(_contracted, lambda a, b, spec: np.einsum(spec, a, b, optimize=a.size * b.size > 4096)),
    # Stable and ascending, along the last axis.
    "argsort": Structural(lambda x: [(x.shape, INT)], lambda x: np.argsort(x, kind="stable")),
    # Raises `error(message)` unless every element holds. With `assumed`, Python itself might not have
    # raised: the graph just does not cover this input, and the recorded route can take over.
    "require": Structural(_nothing, _require),
    # Linear algebra on the last two axes. `solve` takes a matrix on the right, with the same leading axes.
    "solve": Structural(lambda a, b: _like(b, b.shape), np.linalg.solve),
    "det": Structural(lambda x: _like(x, x.shape[:-2]), np.linalg.det),
    "slogdet": Structural(lambda x: _like(x, x.shape[:-2], x.shape[:-2]), np.linalg.slogdet),
    # These two are given a symmetric matrix.
    "cholesky": Structural(_same, np.linalg.cholesky),
    "eigh": Structural(lambda x: _like(x, x.shape[:-1], x.shape), np.linalg.eigh),
    "svd": Structural(lambda x: _like(x, *_factors(x)), lambda x: np.linalg.svd(x, full_matrices=False)),
    "qr": Structural(lambda x: _like(x, *_factors(x)[::2]), np.linalg.qr),
    "fft": Structural(_spectrum, fourier.fft),
    # See `calls.py`. `types` has the shape and dtype of each result.
    "call": Structural(
        lambda *operands, routine, types: list(types), lambda *operands, routine, types: tuple(routine(operands)[0])
    ),
}


def result_types(name: str, operands: tuple[Typed, ...], params: dict[str, Any]) -> Types:
    if name in STRUCTURAL:
        return STRUCTURAL[name].types(*operands, **params)
    shape = broadcast_shape(*(operand.shape for operand in operands))
    return [(shape, result_dtype(name, operands[-1].dtype))]


def compute(name: str, operands: list[np.ndarray], params: dict[str, Any]) -> list[np.ndarray]:
    """What any primitive means, on NumPy arrays."""
    results = (STRUCTURAL.get(name) or ELEMENTWISE[name]).numpy(*operands, **params)
    return [np.asarray(result) for result in (results if isinstance(results, tuple) else (results,))]
