"""Arithmetic, comparisons and logic."""

from functools import partial
from typing import Any

import numpy as np

from gradmend.compiler.frontend.engine import bind
from gradmend.compiler.frontend.library.complex_pair import Complex
from gradmend.compiler.frontend.library.registry import followed_by, method, numpy
from gradmend.compiler.frontend.library.ufuncs import ufunc
from gradmend.compiler.frontend.library.values import (
    UINT,
    Traced,
    as_kind,
    asarray,
    cast,
    copy,
    detached,
    elementwise,
    inexact,
    operand,
    pair,
    primitive,
    promoted,
    real_only,
    require,
    select,
    typed,
    wrapped,
)

_INT8 = np.dtype(np.int8)


def _is_complex(x: Any) -> bool:
    return isinstance(x, (Complex, complex))


def _ring(name: str, of_bools: str | None, a: Any, b: Any) -> Traced:
    (a, b), dtype = promoted(a, b)
    if dtype.kind == "c":
        return Complex(elementwise(name, a.real, b.real), elementwise(name, a.imag, b.imag))
    if dtype.kind != "b":
        return wrapped(elementwise(name, a, b), dtype)
    if of_bools is None:
        raise TypeError("numpy boolean subtract, the `-` operator, is not supported, use the `^` operator instead")
    return elementwise(of_bools, a, b)


def real_operands(what: str, *values: Any) -> tuple[list[Traced], np.dtype[Any]]:
    """Promoted real operands, where bools count as small integers."""
    operands, dtype = promoted(*values)
    real_only(operands[0], what)
    return ([as_kind(x, "i") for x in operands], _INT8) if dtype.kind == "b" else (operands, dtype)


add = ufunc("add", 2)(partial(_ring, "add", "logical_or"))
subtract = ufunc("subtract", 2)(partial(_ring, "subtract", None))


@ufunc()
def multiply(a: Any, b: Any) -> Traced:
    a, b = operand(a), operand(b)
    if _is_complex(b) and (not _is_complex(a) or type(a) is complex):
        a, b = b, a
    if not _is_complex(a):
        return _ring("multiply", "logical_and", a, b)
    if not _is_complex(b):
        return pair(multiply(a.real, b), multiply(a.imag, b))
    if type(b) is complex and b.real == 0:
        return pair(multiply(a.imag, -b.imag), multiply(a.real, b.imag))
    return pair(
        subtract(multiply(a.real, b.real), multiply(a.imag, b.imag)),
        add(multiply(a.real, b.imag), multiply(a.imag, b.real)),
    )


def scale_of(a: Traced, b: Traced) -> Traced:
    """A constant to divide two floats by, so that their squares neither overflow nor vanish."""
    largest = detached(maximum(absolute(a), absolute(b)))
    return select((largest > 0) & (largest < np.inf), largest, 1.0)


@ufunc("divide true_divide")
def divide(a: Any, b: Any) -> Traced:
    a, b = inexact(a), inexact(b)
    if isinstance(b, Complex):
        scale = scale_of(b.real, b.imag)
        c, d = b.real / scale, b.imag / scale
        return divide(multiply(a, Complex(c, -d)), c * b.real + d * b.imag)
    if isinstance(a, Complex):
        return a.map(lambda part: elementwise("divide", part, b))
    return elementwise("divide", a, b)


def _division(name: str, a: Any, b: Any) -> Traced:
    (a, b), dtype = real_operands(name, a, b)
    if dtype.kind == "f":
        return elementwise(name, a, b)
    if dtype == UINT:
        signed = cast(a, int) | cast(b, int)
        require(signed >= 0, NotImplementedError, "division of uint64 values from 2**63 up is not supported")
    divisor = b._known()
    if divisor is not None and divisor.all():
        return typed(elementwise(name, a, b), dtype)
    # NumPy gives 0 where a machine would trap.
    zero = equal(b, 0)
    return typed(select(zero, 0, elementwise(name, a, select(zero, 1, b))), dtype)


floor_divide = ufunc("floor_divide", 2)(partial(_division, "floor_divide"))
remainder = ufunc("remainder mod", 2)(partial(_division, "remainder"))


@numpy()
def divmod_(a: Any, b: Any) -> tuple[Traced, Traced]:
    return floor_divide(a, b), remainder(a, b)


@ufunc()
def fmod(a: Any, b: Any) -> Traced:
    (a, b), dtype = real_operands("fmod", a, b)
    below = less(a, 0)
    rest = remainder(select(below, negative(a), a), absolute(b))
    return typed(select(below, negative(rest), rest), dtype)


@ufunc()
def negative(x: Any) -> Traced:
    x = asarray(x)
    if isinstance(x, Complex):
        return x.map(negative)
    if x.kind == "bool":
        raise TypeError("The numpy boolean negative, the `-` operator, is not supported, use the `~` operator instead")
    return wrapped(bind("negative", x), x.dtype)


ufunc("positive")(copy)


@method("conj conjugate")
@ufunc("conj conjugate")
def conjugate(x: Any) -> Traced:
    x = asarray(x)
    return Complex(copy(x.real), negative(x.imag)) if isinstance(x, Complex) else copy(x)


def root_of_squares(total: Traced) -> Traced:
    """The square root of a sum of squares, with slope 0 at 0 as `abs` has."""
    zero = equal(total, 0)
    return select(zero, 0.0, bind("sqrt", select(zero, 1.0, total)))


@ufunc()
def hypot(a: Any, b: Any) -> Traced:
    a, b = inexact(a), inexact(b)
    scale = scale_of(a, b)
    a, b = a / scale, b / scale
    return scale * root_of_squares(a * a + b * b)


@ufunc("absolute abs")
def absolute(x: Any) -> Traced:
    x = asarray(x)
    if isinstance(x, Complex):
        return hypot(x.real, x.imag)
    return copy(x) if x.dtype.kind in "bu" else wrapped(bind("absolute", x), x.dtype)


def squared_magnitude(x: Traced) -> Traced:
    return x.real * x.real + x.imag * x.imag if isinstance(x, Complex) else x * x


@ufunc()
def sign(x: Any) -> Traced:
    x = asarray(x)
    if isinstance(x, Complex):
        size = absolute(x)
        return select(size == 0, 0.0, x / select(size == 0, 1.0, size))
    return typed(bind("sign", x), x.dtype)


def _ordered(a: Traced, b: Traced, dtype: np.dtype[Any]) -> list[Traced]:
    """Operands that the signed comparisons put in the right order."""
    if dtype == UINT:
        return [elementwise("bitwise_xor", x, asarray(-(2**63))) for x in (a, b)]
    return [a, b]


def _comparison(name: str, a: Any, b: Any) -> Traced:
    (a, b), dtype = real_operands("ordering", a, b)
    return elementwise(name, *_ordered(a, b, dtype))


less = ufunc("less", 2)(partial(_comparison, "less"))
less_equal = ufunc("less_equal", 2)(partial(_comparison, "less_equal"))
ufunc("greater")(lambda a, b: less(b, a))
ufunc("greater_equal")(lambda a, b: less_equal(b, a))


def _equality(name: str, of_parts: str, a: Any, b: Any) -> Traced:
    (a, b), dtype = promoted(a, b)
    if dtype.kind == "c":
        return elementwise(of_parts, elementwise(name, a.real, b.real), elementwise(name, a.imag, b.imag))
    return elementwise(name, a, b)


equal = ufunc("equal", 2)(partial(_equality, "equal", "logical_and"))
not_equal = ufunc("not_equal", 2)(partial(_equality, "not_equal", "logical_or"))


def _extreme(name: str, of_bools: str, a: Any, b: Any) -> Traced:
    (a, b), dtype = promoted(a, b)
    real_only(a, name)
    if dtype == UINT:
        return select(less(a, b) if name == "maximum" else less(b, a), b, a)
    return typed(elementwise(of_bools if dtype.kind == "b" else name, a, b), dtype)


maximum = ufunc("maximum", 2)(partial(_extreme, "maximum", "logical_or"))
minimum = ufunc("minimum", 2)(partial(_extreme, "minimum", "logical_and"))


@method()
@numpy()
@followed_by("out")
def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Traced:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if high is None:
        return copy(a) if low is None else maximum(a, low)
    return minimum(a if low is None else maximum(a, low), high)


def _logic(name: str, *values: Any) -> Traced:
    return elementwise(name, *(as_kind(x, "b") for x in values))


logical_and = ufunc("logical_and", 2)(partial(_logic, "logical_and"))
logical_or = ufunc("logical_or", 2)(partial(_logic, "logical_or"))
logical_not = ufunc("logical_not", 1)(partial(_logic, "logical_not"))
ufunc("logical_xor", 2)(partial(_logic, "not_equal"))


@ufunc()
def isnan(x: Any) -> Traced:
    x = asarray(x)
    return not_equal(x, x)


@ufunc()
def isinf(x: Any) -> Traced:
    x = inexact(x)
    return isinf(x.real) | isinf(x.imag) if isinstance(x, Complex) else absolute(x) == np.inf


@ufunc()
def isfinite(x: Any) -> Traced:
    x = inexact(x)
    return isfinite(x.real) & isfinite(x.imag) if isinstance(x, Complex) else absolute(x) < np.inf


@ufunc()
def signbit(x: Any) -> Traced:
    x = detached(inexact(x))
    return (x < 0) | (divide(1.0, x) < 0)


@ufunc()
def copysign(a: Any, b: Any) -> Traced:
    size = primitive("absolute", a)
    return select(signbit(b), -size, size)


@numpy()
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Traced:
    a, b = inexact(a), inexact(b)
    close = ((absolute(a - b) <= absolute(b) * rtol + atol) & isfinite(b)) | (a == b)
    return close | (isnan(a) & isnan(b)) if equal_nan else close


@numpy()
def nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Traced:
    x = asarray(x)
    if isinstance(x, Complex):
        return x.map(lambda part: nan_to_num(part, copy, nan, posinf, neginf))
    if x.kind != "float":
        return x.copy() if copy else x
    largest = float(np.finfo(x.dtype).max)
    result = select(x == np.inf, largest if posinf is None else posinf, x)
    result = select(isnan(x), nan, select(x == -np.inf, -largest if neginf is None else neginf, result))
    if copy or not x.shape:
        return result
    x[...] = result
    return x


@ufunc()
def square(x: Any) -> Traced:
    x = asarray(x)
    return cast(x, _INT8) if x.kind == "bool" else multiply(x, x)


@ufunc()
def reciprocal(x: Any) -> Traced:
    return cast(divide(1.0, x), asarray(x).dtype)


ufunc("fmax")(lambda a, b: select(less(a, b) | isnan(a), b, a))
ufunc("fmin")(lambda a, b: select(less(b, a) | isnan(a), b, a))
ufunc("fabs")(lambda x: primitive("absolute", x))
ufunc("isposinf")(lambda x: equal(x, np.inf))
ufunc("isneginf")(lambda x: equal(x, -np.inf))
ufunc("heaviside")(lambda x, zero: select(equal(x, 0), zero, maximum(sign(inexact(x)), 0.0)))
ufunc("deg2rad radians")(lambda x: multiply(x, np.pi / 180))
ufunc("rad2deg degrees")(lambda x: multiply(x, 180 / np.pi))
numpy.update(
    {
        "real": lambda val: asarray(val).real,
        "imag": lambda val: asarray(val).imag,
        "isreal": lambda x: equal(asarray(x).imag, 0),
        "iscomplex": lambda x: not_equal(asarray(x).imag, 0),
        "isrealobj": lambda x: not isinstance(asarray(x), Complex),
        "iscomplexobj": lambda x: isinstance(asarray(x), Complex),
    }
)
