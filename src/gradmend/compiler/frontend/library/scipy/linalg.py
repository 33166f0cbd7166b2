"""`scipy.linalg`. Options that only let SciPy skip a check or reuse memory change no result."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any

import numpy as np

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.engine import engine
from gradmend.compiler.frontend.library import decompositions, prelude
from gradmend.compiler.frontend.library import linalg as dense
from gradmend.compiler.frontend.library.arithmetic import maximum
from gradmend.compiler.frontend.library.axes import as_dim, as_int
from gradmend.compiler.frontend.library.creation import eye, offsets, zeros
from gradmend.compiler.frontend.library.decompositions import adjoint, mirrored, square
from gradmend.compiler.frontend.library.joining import block, concatenate, roll, stack
from gradmend.compiler.frontend.library.matrices import diag, tril, triu
from gradmend.compiler.frontend.library.perturbation import first_order
from gradmend.compiler.frontend.library.precision import in_double
from gradmend.compiler.frontend.library.products import conjugated
from gradmend.compiler.frontend.library.registry import Namespace, only
from gradmend.compiler.frontend.library.rounding import ceil
from gradmend.compiler.frontend.library.scipy import systems
from gradmend.compiler.frontend.library.scipy.probing import constant
from gradmend.compiler.frontend.library.shapes import at_least
from gradmend.compiler.frontend.library.transcendental import log2
from gradmend.compiler.frontend.library.values import (
    Traced,
    agreed,
    as_kind,
    as_python_int,
    asarray,
    detached,
    doubles,
    floats,
    known,
    require,
    sampled,
    select,
)
from gradmend.compiler.frontend.models import Model, Result
from gradmend.compiler.ir.sizes import at_most

_HINTS = ("check_finite", "overwrite_a", "overwrite_b", "overwrite_ab", "lapack_driver")
_MOST_SQUARINGS = 24


class _WithHints(Namespace):
    def _add(self, name: str, function: Callable[..., Any]) -> None:
        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            for hint in _HINTS:
                kwargs.pop(hint, None)
            return function(*args, **kwargs)

        super()._add(name, call)


linalg = _WithHints("scipy.linalg")


@linalg()
def solve(a: Any, b: Any, lower: bool = False, *, assume_a: Any = None) -> Traced:
    only("solve: assume_a", assume_a, None, "gen", "general", "pos", "positive definite", "her", "hermitian", "sym")
    if assume_a == "sym":
        only("solve: a symmetric matrix's kind", floats(a).kind, "float")
    return dense.solve(a if assume_a in (None, "gen", "general") else mirrored(a, lower), b)


@linalg()
def solve_triangular(a: Any, b: Any, trans: Any = 0, lower: bool = False, unit_diagonal: bool = False) -> Traced:
    only("solve_triangular: trans", trans, 0, 1, 2, "N", "T", "C")
    x = (tril if lower else triu)(square(a))
    x = select(offsets(*x.shape[-2:]) == 0, 1.0, x) if unit_diagonal else x
    x, b = x if trans in (0, "N") else x.mT if trans in (1, "T") else adjoint(x), floats(b)
    is_real = x.kind == b.kind == "float"
    if engine().is_on_host and is_real and x.ndim == 2 and b.ndim <= 2 and not at_most(x.shape[0], 24):
        agreed(x.shape[0], b.shape[0], "the matrix and the right-hand side differ in their number of rows")
        return systems.solved(systems.Triangle(bool(lower) == (trans in (0, "N"))), x, b)
    return dense.solve(x, b)


@linalg()
def cholesky(a: Any, lower: bool = False) -> Traced:
    return decompositions.cholesky(a, upper=not lower)


@linalg()
def cho_factor(a: Any, lower: bool = False) -> tuple[Traced, bool]:
    """SciPy leaves the other triangle unspecified."""
    return cholesky(a, lower), lower


@linalg()
def cho_solve(c_and_lower: Any, b: Any) -> Traced:
    factor, lower = c_and_lower
    half = solve_triangular(factor, b, "N" if lower else "C", lower)
    return solve_triangular(factor, half, "C" if lower else "N", lower)


@linalg()
def lu_solve(lu_and_piv: Any, b: Any, trans: int = 0) -> Traced:
    if isinstance(factored := next(iter(lu_and_piv)), _Factored):
        return dense.solve((factored.matrix, factored.matrix.mT, adjoint(factored.matrix))[trans], b)
    factors = constant(lu_and_piv, "lu_and_piv")
    return import_module("scipy.linalg").lu_solve(factors, np.eye(len(factors[0])), trans) @ floats(b)


@linalg()
def solve_banded(l_and_u: Any, ab: Any, b: Any) -> Traced:
    below, above = map(as_int, l_and_u)
    return systems.solve_bands(below, above, ab, b)


def _mirrored_bands(bands: Traced, is_lower: bool) -> Traced:
    """Those of a triangle's adjoint. Moving along its band takes an entry to the place of its mirror image."""
    reach = len(bands) - 1
    return stack([roll(conjugated(bands[row]), row if is_lower else row - reach) for row in range(reach, -1, -1)])


@linalg()
def solveh_banded(ab: Any, b: Any, *, lower: bool = False) -> Traced:
    given, reach = floats(ab), len(ab) - 1
    mirror = _mirrored_bands(given, lower)
    return systems.solve_bands(reach, reach, concatenate([mirror[:-1], given] if lower else [given, mirror[1:]]), b)


@linalg()
def cholesky_banded(ab: Any, *, lower: bool = False) -> _Factored:
    return _Factored(floats(ab).copy(), lower)


@linalg()
def cho_solve_banded(cb_and_lower: Any, b: Any) -> Traced:
    factor, lower = cb_and_lower
    if isinstance(factor, _Factored):
        only("cho_solve_banded: lower", bool(lower), factor.is_lower)
        return solveh_banded(factor.matrix, b, lower=lower)
    mirror, reach = _mirrored_bands(floats(factor), lower), len(factor) - 1
    below, above = (factor, mirror) if lower else (mirror, factor)
    return systems.solve_bands(0, reach, above, systems.solve_bands(reach, 0, below, b))


@Namespace("scipy.linalg.lapack")()
def dgtsv(dl: Any, d: Any, du: Any, b: Any) -> tuple[Any, ...]:
    """The factors that it also gives are not available."""
    bands = stack([concatenate([zeros(1), du]), doubles(d), concatenate([dl, zeros(1)])])
    return *[Result("dgtsv")] * 3, systems.solve_bands(1, 1, bands, b), 0


@linalg()
def eigh_tridiagonal(d: Any, e: Any, eigvals_only: bool = False, select: str = "a", select_range: Any = None) -> Any:
    only("eigh_tridiagonal: select", select, "a", "i")
    matrix = diag(floats(d)) + diag(floats(e), 1) + diag(floats(e), -1)
    chosen = slice(None) if select == "a" else slice(select_range[0], select_range[1] + 1)
    if eigvals_only:
        return decompositions.eigvalsh(matrix)[chosen]
    return tuple(each[..., chosen] for each in decompositions.eigh(matrix))


@linalg()
def solve_sylvester(a: Any, b: Any, q: Any) -> Traced:
    a, b, q = square(a), square(b), floats(q)
    only("solve_sylvester: whether the solution has at most 2,500 elements", int(q.size) <= 2500, True)
    system = np.kron(a, eye(len(b), dtype=b.dtype)) + np.kron(eye(len(a), dtype=a.dtype), b.T)
    return dense.solve(system, q.reshape(-1)).reshape(q.shape)


@linalg()
def solve_toeplitz(c_or_cr: Any, b: Any) -> Traced:
    return dense.solve(toeplitz(*c_or_cr) if isinstance(c_or_cr, tuple) else toeplitz(c_or_cr), b)


@linalg()
def lu_factor(a: Any) -> _Factored:
    return _Factored(square(a).copy())


class _Factored(Model):
    """Stands for the factors of a matrix. It serves only to solve with."""

    def __init__(self, matrix: Traced, is_lower: bool = False) -> None:
        self.matrix, self.is_lower = matrix, bool(is_lower)

    def _iterated(self) -> tuple[Any, ...]:
        return self, self

    def __iter__(self) -> Any:
        return iter(self._iterated())


@linalg()
def expm(A: Any) -> Traced:
    """A Taylor series of the matrix halved until it is small, then squared as often."""
    x = square(A)
    size = maximum(abs(detached(x)).sum(-1).max(-1), 1.0)[..., None, None]
    halvings = ceil(log2(select(size < np.inf, size, 1.0)))
    counts = known(halvings)
    rounds = _MOST_SQUARINGS if counts is None else int(np.nan_to_num(counts, posinf=0).max())
    require(~(halvings > rounds), OverflowError, f"expm: the matrix's norm is above 2**{rounds}")
    x, identity = x / 2.0**halvings, eye(x.shape[-1], dtype=x.dtype)
    if engine().is_on_host and x.kind == "float":
        return engine().call(prelude.exponential, x, identity, halvings, as_dim(as_python_int(halvings.max())))
    result = identity
    for order in range(18, 0, -1):
        result = identity + x @ result / order
    for done in range(rounds):
        result = select(halvings > done, result @ result, result)
    return result


def _of_eigenvalues(name: str, chords: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Callable[[Any], Traced]:
    """A function of a matrix. `chords` gives the slope of the scalar function between two points."""

    def call(A: Any) -> Traced:
        x = square(A)
        values = sampled(x, f"scipy.linalg.{name}")
        spectrum, vectors = np.linalg.eig(values)
        if (np.linalg.cond(vectors) > 1e8).any():
            raise Unsupported("the matrix has no full set of eigenvectors")
        inverse, spectrum = np.linalg.inv(vectors), spectrum.astype(complex)
        with np.errstate(all="ignore"):
            slopes = chords(spectrum[..., None], spectrum[..., None, :])
        return first_order(
            getattr(import_module("scipy.linalg"), name)(values), vectors @ (inverse @ x @ vectors * slopes) @ inverse
        )

    return call


def _log_chords(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where(abs(a - b) < 1e-6 * abs(a), 2 / (a + b), (np.log(a) - np.log(b)) / (a - b))


@linalg()
def block_diag(*arrs: Any) -> Traced:
    blocks = [at_least(each, 2) for each in arrs]
    return block(
        [
            [
                own if row == column else zeros((own.shape[0], other.shape[1]), own.dtype)
                for column, other in enumerate(blocks)
            ]
            for row, own in enumerate(blocks)
        ]
    )


@linalg()
def toeplitz(c: Any, r: Any = None) -> Traced:
    column, row = asarray(c), conjugated(c) if r is None else asarray(r)
    only("toeplitz: ndim", column.ndim + row.ndim, 2)
    return concatenate([column[::-1], row[1:]])[offsets(column.shape[0], row.shape[0]) + (column.shape[0] - 1)]


@linalg()
def circulant(c: Any) -> Traced:
    size = asarray(c).shape[-1]
    return asarray(c)[..., -offsets(size, size) % size]


@linalg()
def orthogonal_procrustes(A: Any, B: Any) -> tuple[Traced, Traced]:
    u, s, vh = decompositions.svd(floats(A).T @ floats(B))
    return u @ vh, s.sum()


@linalg()
def qr(a: Any, *, mode: str = "full") -> Any:
    only("qr: mode", mode, "full", "economic")
    return tuple(decompositions.qr(a, "complete" if mode == "full" else "reduced"))


@linalg()
def lstsq(a: Any, b: Any) -> tuple[Traced, ...]:
    solution, residues, rank, values = dense.lstsq(a, b, -1)
    return solution, residues[0] if floats(b).ndim == 1 and residues.shape == (1,) else residues, rank, values


linalg.update(
    {
        "inv": dense.inv,
        "eigvalsh_tridiagonal": lambda d, e, select="a", select_range=None: eigh_tridiagonal(
            d, e, True, select, select_range
        ),
        "solve_continuous_lyapunov": lambda a, q: solve_sylvester(a, adjoint(square(a)), q),
        "det": in_double(dense.det),
        "norm": lambda a, ord=None, axis=None, keepdims=False: dense.norm(a, ord, axis, keepdims),
        "pinv": lambda a: dense.pinv(a, dense.resolution(floats(a))),
        "svd": lambda a, full_matrices=True, compute_uv=True: decompositions.svd(a, full_matrices, compute_uv),
        "svdvals": lambda a: decompositions.svdvals(a),
        "eigvalsh": lambda a, *, lower=True: decompositions.eigvalsh(a, "L" if lower else "U"),
        "eigh": lambda a, *, lower=True, eigvals_only=False: (
            decompositions.eigvalsh if eigvals_only else decompositions.eigh
        )(mirrored(a, lower)),
        "eigvals": lambda a: as_kind(decompositions.eig(a).eigenvalues, "c"),
        "sqrtm": _of_eigenvalues("sqrtm", lambda a, b: 1 / (np.sqrt(a) + np.sqrt(b))),
        "logm": _of_eigenvalues("logm", _log_chords),
    }
)
