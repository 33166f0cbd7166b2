"""Matrix factorisations."""

from typing import Any, NamedTuple

import numpy as np
from numpy.linalg import LinAlgError

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.engine import bind
from gradmend.compiler.frontend.library.complex_pair import Complex
from gradmend.compiler.frontend.library.creation import offsets
from gradmend.compiler.frontend.library.joining import block, concatenate
from gradmend.compiler.frontend.library.matrices import last_diagonal
from gradmend.compiler.frontend.library.perturbation import first_order, undetermined
from gradmend.compiler.frontend.library.precision import rounded_to
from gradmend.compiler.frontend.library.products import conjugated
from gradmend.compiler.frontend.library.registry import Namespace, only
from gradmend.compiler.frontend.library.values import (
    Traced,
    agreed,
    asarray,
    floats,
    real_only,
    require,
    sampled,
    select,
)

linalg = Namespace("numpy.linalg")
# NumPy calls only the double-precision routines of LAPACK.
lapack = linalg.under(rounded_to(0))


class EigResult(NamedTuple):
    eigenvalues: Traced
    eigenvectors: Traced


class SVDResult(NamedTuple):
    U: Traced
    S: Traced
    Vh: Traced


class QRResult(NamedTuple):
    Q: Traced
    R: Traced


def matrices(a: Any) -> Traced:
    x = floats(a)
    if x.ndim < 2:
        raise LinAlgError(f"{x.ndim}-dimensional array given. Array must be at least two-dimensional")
    return x


def square(a: Any) -> Traced:
    x = matrices(a)
    try:
        agreed(x.shape[-2], x.shape[-1], "Last 2 dimensions of the array must be square")
    except ValueError as error:
        raise LinAlgError(str(error)) from None
    return x


def adjoint(x: Traced) -> Traced:
    return conjugated(x).mT


def as_real_matrix(z: Complex) -> Traced:
    """The real matrix of twice the size that acts as `z` does."""
    return block([[z.real, -z.imag], [z.imag, z.real]])


def mirrored(a: Any, lower: bool = True) -> Traced:
    """The Hermitian matrix that one triangle stands for. LAPACK never reads the other."""
    x = square(a)
    diagonals = offsets(*x.shape[-2:])
    x = select(diagonals <= 0 if lower else diagonals >= 0, x, adjoint(x))
    return select(diagonals == 0, x.real, x) if isinstance(x, Complex) else x


@lapack()
def cholesky(a: Any, *, upper: bool = False) -> Traced:
    factor = bind("cholesky", real_only(mirrored(a, not upper), "cholesky"))
    # Some frameworks answer with NaN.
    require(last_diagonal(factor) > 0, LinAlgError, "Matrix is not positive definite")
    return factor.mT if upper else factor


def _perturbed(x: Traced, values: np.ndarray, vectors: np.ndarray, real_entry: np.ndarray) -> EigResult:
    """LAPACK scales each vector to length 1, and turns it so that the entry `real_entry` is real."""
    change = asarray(np.linalg.inv(vectors)) @ x @ vectors
    gaps = values[..., None, :] - values[..., None]
    with np.errstate(all="ignore"):
        coupling = np.where(np.eye(values.shape[-1], dtype=bool), 0.0, 1 / gaps)
        turn = vectors @ (change * coupling)
    turn = turn - vectors * (vectors.conj() * turn).sum(-2, keepdims=True).real
    if np.iscomplexobj(vectors):
        picked = np.arange(values.shape[-1])[:, None] == real_entry
        phase = (turn * picked).sum(-2, keepdims=True).imag / (vectors * picked).sum(-2, keepdims=True).real
        turn = turn - 1j * vectors * phase
    return EigResult(first_order(values, last_diagonal(change)), first_order(vectors, turn))


@lapack()
def eig(a: Any) -> EigResult:
    x = square(a)
    values, vectors = np.linalg.eig(sampled(x, "np.linalg.eig"))
    if (np.linalg.cond(vectors) > 1e12).any():
        raise Unsupported("the matrix has no full set of eigenvectors")
    return _perturbed(x, values, vectors, np.where(vectors.imag == 0, abs(vectors), -1).argmax(-2, keepdims=True))


def _is_lower(triangle: str) -> bool:
    if triangle.upper() not in ("L", "U"):
        raise ValueError("UPLO argument must be 'L' or 'U'")
    return triangle.upper() == "L"


@lapack()
def eigh(a: Any, UPLO: str = "L") -> EigResult:
    x = mirrored(a, _is_lower(UPLO))
    if isinstance(x, Complex):
        values, vectors = np.linalg.eigh(sampled(x, "the complex np.linalg.eigh"), "L" if _is_lower(UPLO) else "U")
        return _perturbed(x, values, vectors, np.array(0 if _is_lower(UPLO) else values.shape[-1] - 1))
    return EigResult(*bind("eigh", x))


@lapack()
def eigvalsh(a: Any, UPLO: str = "L") -> Traced:
    x = mirrored(a, _is_lower(UPLO))
    return bind("eigh", as_real_matrix(x))[0][..., ::2] if isinstance(x, Complex) else bind("eigh", x)[0]


def _completed(basis: Traced, whole: np.ndarray, name: str) -> Traced:
    """The columns of `basis`, then those of `whole` that are orthogonal to them."""
    rest = whole[..., basis.shape[-1] :]
    if rest.shape[-1] == 1:
        return concatenate([basis, first_order(rest, -(basis @ (basis.mT @ rest)))], -1)
    problem = f"the vectors that {name} adds to fill a square matrix are arbitrary, and have no derivative."
    return concatenate([basis, undetermined(rest, basis, problem)], -1)


@lapack()
def svdvals(x: Any) -> Traced:
    x = matrices(x)
    return bind("svd", as_real_matrix(x))[1][..., ::2] if isinstance(x, Complex) else bind("svd", x)[1]


@lapack()
def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    only("svd: hermitian", hermitian, False)
    if not compute_uv:
        return svdvals(a)
    x = real_only(matrices(a), "svd")
    u, s, vh = bind("svd", x)
    if not full_matrices or x.shape[-2] <= x.shape[-1] <= x.shape[-2]:
        return SVDResult(u, s, vh)
    left, _, right = np.linalg.svd(sampled(x, "np.linalg.svd with full_matrices=True"))
    if x.shape[-2] > x.shape[-1]:
        return SVDResult(_completed(u, left, "svd"), s, vh)
    return SVDResult(u, s, _completed(vh.mT, right.mT, "svd").mT)


@lapack()
def qr(a: Any, mode: str = "reduced") -> Any:
    only("qr: mode", mode, "reduced", "complete", "r")
    x = real_only(matrices(a), "qr")
    q, r = bind("qr", x)
    if mode == "complete" and x.shape[-2] > x.shape[-1]:
        left, right = np.linalg.qr(sampled(x, 'np.linalg.qr with mode="complete"'), "complete")
        return QRResult(_completed(q, left, "qr"), concatenate([r, right[..., x.shape[-1] :, :]], -2))
    return r if mode == "r" else QRResult(q, r)


lapack.update({"eigvals": lambda a: eig(a).eigenvalues})
