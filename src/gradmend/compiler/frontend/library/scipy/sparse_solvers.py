"""`scipy.sparse.linalg`."""

from __future__ import annotations

from functools import partial
from importlib import import_module
from typing import Any

from gradmend.compiler.frontend.library.implicit import on_host, with_gradient_of
from gradmend.compiler.frontend.library.registry import Namespace, only
from gradmend.compiler.frontend.library.scipy.linalg import expm
from gradmend.compiler.frontend.library.scipy.sparse import Factors, Sparse, as_sparse, real_module
from gradmend.compiler.frontend.library.values import (
    Traced,
    asarray,
    floats,
    require,
)
from gradmend.compiler.frontend.models import lifted
from gradmend.compiler.ir.types import FLOAT64, INT

solvers = Namespace("scipy.sparse.linalg")


@solvers()
def spsolve(A: Any, b: Any, permc_spec: Any = None, use_umfpack: bool = True) -> Traced:
    only("spsolve: whether the right-hand side is sparse", isinstance(lifted(b), Sparse), False)
    b = asarray(b)
    return as_sparse(A)._solved(b[:, 0] if b.ndim == 2 and b.shape[1] == 1 else b)


@solvers()
def spsolve_triangular(A: Any, b: Any, lower: bool = True) -> Traced:
    return as_sparse(A)._moved(real_module().tril if lower else real_module().triu)._solved(b)


def _iterated(name: str, A: Any, b: Any, x0: Any = None, **options: Any) -> tuple[Traced, Traced]:
    """The value is that of the user's iteration. The derivative is that of the solution, by a tighter one."""
    only(f"{name}: callback", options.get("callback"), None)
    matrix, b = as_sparse(A), floats(b).reshape(-1)
    rows, columns, shape = matrix._rows, matrix._columns, matrix.shape

    def run(given: Any) -> Any:
        values, rhs, start, settings = given
        operator = real_module().csr_array((values, (rows, columns)), shape)
        return getattr(import_module("scipy.sparse.linalg"), name)(operator, rhs, start, **settings)

    x, status = on_host(name, run, (matrix._values, b, x0, options), (b.shape, FLOAT64), ((), INT))
    require(status == 0, RuntimeError, f"`{name}` did not converge, so its result has no derivative")
    return with_gradient_of(x, matrix._solved(b, "cg" if name == "cg" else "bicgstab")), status


solvers.update(
    {name: partial(_iterated, name) for name in ("cg", "gmres", "lgmres", "bicgstab", "bicg", "cgs", "minres", "qmr")}
)
solvers.update(
    {
        "splu": Factors,
        "factorized": lambda A: Factors(A).solve,
        "expm_multiply": lambda A, B: expm(as_sparse(A).toarray()) @ asarray(B),
    }
)
