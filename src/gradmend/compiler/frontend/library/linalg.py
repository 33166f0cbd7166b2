"""Norms, determinants, and solving linear systems."""

from functools import reduce
from operator import matmul
from typing import Any, NamedTuple

import numpy as np

from gradmend.compiler.frontend.dtypes import real_type
from gradmend.compiler.frontend.engine import bind
from gradmend.compiler.frontend.library.arithmetic import root_of_squares, squared_magnitude
from gradmend.compiler.frontend.library.axes import as_dim, as_int, some_axes
from gradmend.compiler.frontend.library.complex_pair import Complex
from gradmend.compiler.frontend.library.creation import eye, zeros
from gradmend.compiler.frontend.library.decompositions import as_real_matrix, lapack, linalg, matrices, square, svdvals
from gradmend.compiler.frontend.library.joining import concatenate
from gradmend.compiler.frontend.library.matrices import diagonal_matrix
from gradmend.compiler.frontend.library.perturbation import first_order
from gradmend.compiler.frontend.library.precision import rounded_to
from gradmend.compiler.frontend.library.reductions import keeping
from gradmend.compiler.frontend.library.registry import only
from gradmend.compiler.frontend.library.shapes import moveaxis
from gradmend.compiler.frontend.library.transcendental import log
from gradmend.compiler.frontend.library.values import (
    Traced,
    agreed,
    as_kind,
    asarray,
    broadcast_shapes,
    copy,
    detached,
    expanded,
    floats,
    in_precision,
    needed,
    real_only,
    sampled,
    select,
)
from gradmend.compiler.ir.sizes import at_most, maximum, minimum


class SlogdetResult(NamedTuple):
    sign: Traced
    logabsdet: Traced


@linalg()
def vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Traced:
    x = floats(x)
    if isinstance(ord, str):
        raise ValueError(f"Invalid norm order '{ord}' for vectors")
    order = float(needed(ord, "the order of a norm"))
    if order == 2:
        return root_of_squares(squared_magnitude(x).sum(axis, keepdims=keepdims))
    if order in (np.inf, -np.inf):
        return (abs(x).max if order > 0 else abs(x).min)(axis, keepdims=keepdims)
    if order in (0, 1):
        return (abs(x) if order else in_precision(x != 0, x.dtype)).sum(axis, keepdims=keepdims)
    total = (abs(x) ** order).sum(axis, keepdims=keepdims)
    return select(total == 0, 0.0, select(total == 0, 1.0, total) ** (1 / order))


def _matrix_norm(x: Traced, ord: Any) -> Traced:
    if ord in (None, "fro", "f"):
        return vector_norm(x, axis=(-2, -1))
    if ord == "nuc":
        return svdvals(x).sum(-1)
    if ord not in (1, -1, 2, -2, np.inf, -np.inf):
        raise ValueError("Invalid norm order for matrices.")
    sizes = svdvals(x) if abs(ord) == 2 else abs(x).sum(-2 if abs(ord) == 1 else -1)
    return sizes.max(-1) if ord > 0 else sizes.min(-1)


@linalg()
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Traced:
    x = floats(x)
    axes = some_axes(axis, x.ndim)
    if len(axes) == 1 or (ord is None and axis is None):
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)
    if len(axes) != 2:
        raise ValueError("Improper number of dimensions to norm.")
    ord = ord if ord is None or isinstance(ord, str) else float(needed(ord, "the order of a norm"))
    return keeping(_matrix_norm(moveaxis(x, axes, (-2, -1)), ord), x, axes, keepdims)


@linalg.under(rounded_to(0, 1))()
def solve(a: Any, b: Any) -> Traced:
    a, b = square(a), floats(b)
    if b.ndim == 1:
        return solve(a, b[:, None])[..., 0]
    size = agreed(a.shape[-1], b.shape[-2], "solve: the right-hand side has a mismatch in its core dimension")
    if isinstance(a, Complex):
        b = as_kind(b, "c")
        both = solve(as_real_matrix(a), concatenate([b.real, b.imag], -2))
        return Complex(both[..., :size, :], both[..., size:, :])
    if isinstance(b, Complex):
        return b.map(lambda part: solve(a, part))
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return bind("solve", expanded(a, batch + a.shape[-2:]), expanded(b, batch + b.shape[-2:]))


@lapack()
def inv(a: Any) -> Traced:
    x = square(a)
    return solve(x, eye(x.shape[-1], dtype=real_type(x.dtype)))


@lapack()
def det(a: Any) -> Traced:
    x = square(a)
    if not isinstance(x, Complex):
        return bind("det", x)
    values = sampled(x, "the complex determinant")
    value = np.linalg.det(values)
    return first_order(value, (x * np.linalg.inv(values).mT).sum((-2, -1)) * value)


@lapack()
def slogdet(a: Any) -> SlogdetResult:
    x = square(a)
    if isinstance(x, Complex):
        value = det(x)
        return SlogdetResult(value / abs(value), log(abs(value)))
    sign, magnitude = bind("slogdet", x)
    return SlogdetResult(detached(sign), magnitude)


def _kept(values: Traced, rcond: Any) -> Traced:
    return values > values[..., :1] * floats(rcond)[..., None]


def _pseudoinverse(x: Traced, rcond: Any) -> Traced:
    if needed(rcond, "rcond").max() > 10 * resolution(x):
        # What is dropped is more than rounding, so the gradient has to follow the singular vectors.
        u, s, vh = bind("svd", x)
        return (vh.mT * select(_kept(s, rcond), 1 / s, 0.0)[..., None, :]) @ u.mT
    # Any bases of the rows and columns give the same result. These have a derivative even at equal singular values.
    u, s, vh = bind("svd", detached(x))
    kept = _kept(s, rcond)
    scale = select(kept, 1 / select(kept, s, 1.0), 0.0)[..., None, :]
    columns, rows = x @ (vh.mT * scale), x.mT @ (u * scale)
    return rows @ solve(columns.mT @ x @ rows + diagonal_matrix(in_precision(~kept, x.dtype)), columns.mT)


def resolution(x: Traced) -> float:
    """The share of the largest singular value below which another is only rounding."""
    longest = maximum(*x.shape[-2:])
    return float(np.finfo(x.dtype).eps) * (longest if isinstance(longest, int) else 1000)


@lapack()
def pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Traced:
    only("pinv: hermitian", hermitian, False)
    x, rcond = matrices(a), 1e-15 if rcond is None and rtol is None else rtol if rcond is None else rcond
    if not isinstance(x, Complex):
        return _pseudoinverse(x, rcond)
    (rows, columns), both = x.shape[-2:], _pseudoinverse(as_real_matrix(x), rcond)
    return Complex(both[..., :columns, :rows], both[..., columns:, :rows])


@linalg()
def matrix_rank(A: Any, tol: Any = None) -> Traced:
    x = floats(A)
    if x.ndim < 2:
        return as_kind((x != 0).any(), "i")
    values = svdvals(detached(x))
    return (_kept(values, resolution(x)) if tol is None else values > floats(tol)[..., None]).sum(-1)


@linalg.under(rounded_to(0, 1))()
def lstsq(a: Any, b: Any, rcond: Any = None) -> tuple[Traced, ...]:
    a, b = matrices(a), floats(b)
    rcond = resolution(a) if rcond is None else float(np.finfo(a.dtype).eps) if rcond < 0 else rcond
    solution, values = pinv(a, rcond) @ b, svdvals(a)
    rank = _kept(detached(values), rcond).sum()
    rows, columns = a.shape
    if at_most(rows, columns) or (rank._known() is not None and rank < columns):
        return solution, zeros(0, values.dtype), rank, values
    residuals = squared_magnitude(a @ solution - b).sum(0).reshape(-1)
    # A length that depends on the data costs nothing where the residuals are dropped.
    has_residuals = minimum(maximum(rows - columns, 0), 1) * as_dim(as_kind(rank == columns, "i"))
    return solution, residuals[: has_residuals * residuals.shape[0]], rank, values


@linalg()
def matrix_power(a: Any, n: Any) -> Traced:
    x, n = asarray(a), as_int(n)
    square(x)
    if n < 0:
        return matrix_power(inv(x), -n)
    if n < 2:
        return copy(x if n else expanded(eye(x.shape[-1], dtype=x.dtype), x.shape))
    half = matrix_power(x, n // 2)
    return half @ half @ x if n % 2 else half @ half


@lapack()
def cond(x: Any, p: Any = None) -> Traced:
    if p in (None, 2, -2):
        values = svdvals(x)
        return (values[..., 0] / values[..., -1]) ** (-1 if p == -2 else 1)
    return _matrix_norm(real_only(square(x), "cond"), p) * _matrix_norm(inv(x), p)


linalg.update(
    {
        "matrix_norm": lambda x, *, keepdims=False, ord="fro": norm(x, ord, (-2, -1), keepdims),
        "multi_dot": lambda arrays: reduce(matmul, map(asarray, arrays)),
    }
)
