"""Which functions are known to give the same for the same arguments, and to change nothing else."""

from typing import Any

import numpy as np

from gradmend.compiler.frontend import origins

_PACKAGES = {"numpy", "math", "cmath", "builtins", "itertools", "_operator", "fractions", "statistics"}
_OF_SCIPY = {"special", "linalg", "signal", "fft", "fftpack", "interpolate", "ndimage", "integrate", "spatial"}
_OF_SCIPY |= {"stats", "constants", "sparse", "optimize"}
_OF_PANDAS = {"Series", "DataFrame", "Index", "RangeIndex", "Grouper", "Timedelta", "concat", "merge", "cut", "qcut"}
_OF_PANDAS |= {"date_range", "period_range", "to_timedelta", "to_numeric", "isna", "isnull", "notna", "notnull"}
# Parts of those that draw numbers, read files or keep state.
_IMPURE_MODULES = {"random", "npyio", "datasource", "memmap", "format", "testing", "qmc", "sampling"}
_IMPURE_MODULES |= {"interpolative", "_matrix_io", "arpack", "_svds", "lobpcg", "_sketches", "onenormest", "ctypeslib"}
_IMPURE_NAMES = {
    *("open", "input", "print", "exec", "eval", "next", "iter", "id", "hash", "delattr", "globals", "locals", "vars"),
    *("breakpoint", "rvs", "save", "savez", "savetxt", "load", "loadtxt", "genfromtxt", "fromfile", "tofile", "dump"),
    *("seterr", "geterr", "set_printoptions", "nditer", "resample", "samples", "sample", "datetime64", "fromregex"),
    *("differential_evolution", "basinhopping", "dual_annealing", "quadratic_assignment", "qmc_quad"),
}


def is_pure(function: Any) -> bool:
    package, _, rest = origins.module_of(function).partition(".")
    name = origins.name_of(function)
    is_ufunc = isinstance(function, np.ufunc)
    if package == "pandas":
        return name in _OF_PANDAS
    if not (is_ufunc or package in _PACKAGES or (package == "scipy" and rest.partition(".")[0] in _OF_SCIPY)):
        return False
    if name == "resample" and rest.startswith("signal"):
        return True
    return name not in _IMPURE_NAMES and "rand" not in name and not any(part in rest for part in _IMPURE_MODULES)
