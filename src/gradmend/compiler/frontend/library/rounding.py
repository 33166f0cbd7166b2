"""Rounding to whole numbers and to decimals."""

from functools import partial
from typing import Any

from gradmend.compiler.frontend.engine import bind
from gradmend.compiler.frontend.library.arithmetic import isinf, less
from gradmend.compiler.frontend.library.axes import as_int
from gradmend.compiler.frontend.library.complex_pair import Complex
from gradmend.compiler.frontend.library.registry import method, numpy
from gradmend.compiler.frontend.library.ufuncs import ufunc
from gradmend.compiler.frontend.library.values import (
    Traced,
    asarray,
    cast,
    copy,
    inexact,
    select,
)


def _rounding(name: str, x: Any) -> Traced:
    x = asarray(x)
    if isinstance(x, Complex):
        return x.map(partial(_rounding, name))
    return bind(name, x) if x.kind == "float" else copy(x)


floor = ufunc("floor", 1)(partial(_rounding, "floor"))
ceil = ufunc("ceil", 1)(partial(_rounding, "ceil"))
ufunc("rint")(lambda x: _rounding("rint", inexact(x)))


@ufunc("trunc fix")
def trunc(x: Any) -> Traced:
    return select(less(x, 0), ceil(x), floor(x))


@method("round")
@numpy("round around")
def round_(a: Any, decimals: Any = 0) -> Traced:
    a, decimals = asarray(a), as_int(decimals)
    if decimals == 0 or (decimals > 0 and a.dtype.kind in "biu"):
        return _rounding("rint", a)
    scale = 10.0 ** abs(decimals)
    if decimals > 0:
        return _rounding("rint", a * scale) / scale
    return cast(_rounding("rint", a / scale) * scale, a.dtype)


@numpy()
def modf(x: Any) -> tuple[Traced, Traced]:
    whole = trunc(inexact(x))
    return select(isinf(x), 0.0, x - whole), whole
