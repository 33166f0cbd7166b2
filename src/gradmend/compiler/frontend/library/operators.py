"""Python's operators: NumPy's ufuncs, but with Python's own rules between two Python numbers."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from gradmend import frameworks
from gradmend.compiler.frontend.dialect import ambiguity, combined
from gradmend.compiler.frontend.dtypes import defaulting_to
from gradmend.compiler.frontend.library import rounding, tensors
from gradmend.compiler.frontend.library.indexing import deliver
from gradmend.compiler.frontend.library.ufuncs import UFUNCS
from gradmend.compiler.frontend.library.values import (
    Traced,
    as_kind,
    as_python_int,
    asarray,
    known,
    require,
    weakly,
)
from gradmend.compiler.frontend.models import Model, lifted, modeller_of
from gradmend.compiler.frontend.surface import Surface, in_dialect
from gradmend.compiler.ir.sizes import Sym

_NUMBERS = (bool, int, float, complex, Sym)
_KEEP_BOOL = {"bitwise_and", "bitwise_or", "bitwise_xor", "equal", "not_equal"}
_DIVISIONS = {"divide", "floor_divide", "remainder"}
# NumPy's names for Python's operators, where they differ.
_SPELLINGS = {"subtract": "sub", "multiply": "mul", "divide": "truediv", "floor_divide": "floordiv", "remainder": "mod"}
_SPELLINGS |= {"power": "pow", "less": "lt", "less_equal": "le", "equal": "eq", "not_equal": "ne"}
_SPELLINGS |= {"bitwise_and": "and_", "bitwise_or": "or_", "bitwise_xor": "xor"}


def _is_weak(x: Any) -> bool:
    return x.weak if isinstance(x, Surface) else type(x) in _NUMBERS


def _is_numeric(x: Any) -> bool:
    if isinstance(x, (Surface, *_NUMBERS, np.ndarray, np.generic)):
        return True
    if isinstance(x, (str, bytes)):
        return False
    return isinstance(x, Sequence) or hasattr(x, "_as_array") or frameworks.owner(x) is not None


def _counted(x: Any) -> Any:
    return as_kind(x, "i") if isinstance(x, Surface) and x.dtype.kind == "b" else x


def _repeats_a_sequence(a: Any, b: Any) -> bool:
    """`[0] * n`, which Python carries out itself through `__index__`."""
    is_count = isinstance(b, Surface) and not b.shape and not b.is_boxed and b.dtype.kind in "iu"
    return is_count and isinstance(a, (list, tuple))


def _applied(name: str, *operands: Any) -> Traced:
    dialect = reduce(combined, (x.dialect for x in operands if isinstance(x, Surface)), None)
    return UFUNCS[name](*operands) if dialect is None else tensors.operated(dialect, UFUNCS[name], *operands)


def _with_object(name: str, a: Any, b: Any) -> Any:
    """One operand is a real object of SciPy's or pandas'."""
    action = getattr(operator, _SPELLINGS.get(name, name))
    if known(a if isinstance(a, Surface) else b) is None:
        return action(lifted(a), lifted(b))
    return action(*(np.array(each)[()] if isinstance(each, Surface) else each for each in (a, b)))


def binary(name: str, a: Any, b: Any) -> Any:
    if isinstance(a, Model) or isinstance(b, Model):
        return NotImplemented
    if modeller_of(a) or modeller_of(b):
        return _with_object(name, a, b)
    if not (_is_numeric(a) and _is_numeric(b)):
        return NotImplemented
    if name == "multiply" and (_repeats_a_sequence(a, b) or _repeats_a_sequence(b, a)):
        return NotImplemented
    if not (_is_weak(a) and _is_weak(b)):
        return _applied(name, a, b)
    if name not in _KEEP_BOOL:
        a, b = _counted(a), _counted(b)
    if name in _DIVISIONS:
        require(asarray(b) != 0 if isinstance(b, Sym) else b != 0, ZeroDivisionError, "division by zero")
    if name == "power" and asarray(b).dtype.kind == "i" and (exponent := known(b)) is not None and exponent < 0:
        b = float(exponent)
    with defaulting_to(None):
        return weakly(UFUNCS[name](a, b))


def in_place(name: str, a: Traced, b: Any) -> Any:
    if not a.shape or not _is_numeric(b):
        return binary(name, a, b)
    if not a.immutable:
        return deliver(UFUNCS[name](*in_dialect(None, (a, b))), a)
    result = binary(name, a, b)
    if not a.dialect.is_certain and result.shape == a.shape and np.can_cast(result.dtype, a.dtype, "same_kind"):
        a._superseded(
            result, ambiguity("an operator such as `+=` changes an array under all its names but not a tensor")
        )
    return result


def unary(name: str, x: Traced) -> Traced:
    return weakly(UFUNCS[name](_counted(x))) if x.weak else _applied(name, x)


def rounded(x: Traced, ndigits: Any) -> Traced:
    if ndigits is None:
        return as_python_int(rounding.round_(x))
    return weakly(rounding.round_(x._in_dialect(None), ndigits), x.weak)._in_dialect(x.dialect)
