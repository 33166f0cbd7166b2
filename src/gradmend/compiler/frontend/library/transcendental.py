"""Powers, exponentials and trigonometry, real and complex."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gradmend.compiler.frontend.engine import bind
from gradmend.compiler.frontend.library.arithmetic import absolute, divide, equal, isinf, multiply, signbit
from gradmend.compiler.frontend.library.complex_pair import Complex
from gradmend.compiler.frontend.library.precision import like
from gradmend.compiler.frontend.library.registry import Implementation, numpy
from gradmend.compiler.frontend.library.ufuncs import ufunc
from gradmend.compiler.frontend.library.values import (
    Traced,
    as_kind,
    cast,
    common_dtype,
    copy,
    detached,
    elementwise,
    expanded,
    floats,
    fresh,
    in_precision,
    inexact,
    known,
    operand,
    primitive,
    real_only,
    require,
    select,
)

# Whole powers up to this one are multiplied out.
_LARGEST_UNROLLED_POWER = 16


def _analytic(names: str, of_complex: Callable[[Complex], Traced]) -> Callable[[Any], Traced]:
    """The primitive of the first name, extended to complex numbers."""
    name = names.split()[0]

    def function(x: Any) -> Traced:
        x = inexact(x)
        return of_complex(x) if isinstance(x, Complex) else bind(name, x)

    return ufunc(names)(function)


def _polar(radius: Traced, phase: Traced) -> Complex:
    return Complex(radius * cos(phase), radius * sin(phase))


def _complex_sqrt(z: Complex) -> Complex:
    """The larger part comes from the modulus and the other by division, so nothing cancels."""
    right, zero = z.real >= 0, z == 0
    larger = sqrt(select(zero, 1.0, 0.5 * (absolute(z) + select(right, z.real, -z.real))))
    other = 0.5 * z.imag / larger
    side = select(signbit(z.imag), -1.0, 1.0)
    return select(zero, 0.0, Complex(select(right, larger, side * other), select(right, other, side * larger)))


def _complex_log(z: Complex) -> Complex:
    return Complex(log(absolute(z)), angle(z))


def _complex_tanh(z: Complex) -> Complex:
    t, u = tanh(z.real), tan(z.imag)
    return divide(Complex(t, u), 1.0 + Complex(t.imag, t * u))


def _times_i(z: Complex, turns: int = 1) -> Complex:
    return Complex(-z.imag, copy(z.real)) if turns > 0 else Complex(copy(z.imag), -z.real)


def _reflected(z: Complex, about: float) -> Complex:
    """`about - z`, keeping the sign of a zero imaginary part, which picks the side of a branch cut."""
    return Complex(about - z.real, -z.imag)


def _shifted(z: Complex, by: float) -> Complex:
    return Complex(z.real + by, z.imag)


def _complex_arcsin(z: Complex) -> Complex:
    """Kahan's form, which is right on both sides of the cuts."""
    a, b = sqrt(_reflected(z, 1.0)), sqrt(_shifted(z, 1.0))
    return Complex(arctan2(z.real, a.real * b.real - a.imag * b.imag), arcsinh(a.real * b.imag - a.imag * b.real))


exp: Implementation = _analytic("exp", lambda z: _polar(exp(z.real), z.imag))
expm1: Implementation = _analytic("expm1", lambda z: 2.0 * exp(0.5 * z) * sinh(0.5 * z))
log: Implementation = _analytic("log", _complex_log)
log1p: Implementation = _analytic("log1p", lambda z: log(_shifted(z, 1.0)))
sqrt: Implementation = _analytic("sqrt", _complex_sqrt)
sin: Implementation = _analytic("sin", lambda z: Complex(sin(z.real) * cosh(z.imag), cos(z.real) * sinh(z.imag)))
cos: Implementation = _analytic("cos", lambda z: Complex(cos(z.real) * cosh(z.imag), -sin(z.real) * sinh(z.imag)))
tan: Implementation = _analytic("tan", lambda z: _times_i(tanh(_times_i(z)), -1))
sinh: Implementation = _analytic("sinh", lambda z: Complex(sinh(z.real) * cos(z.imag), cosh(z.real) * sin(z.imag)))
cosh: Implementation = _analytic("cosh", lambda z: Complex(cosh(z.real) * cos(z.imag), sinh(z.real) * sin(z.imag)))
tanh: Implementation = _analytic("tanh", _complex_tanh)
arcsin: Implementation = _analytic("arcsin", _complex_arcsin)
arccos: Implementation = _analytic("arccos", lambda z: _reflected(arcsin(z), math.pi / 2))
arctan: Implementation = _analytic("arctan", lambda z: _times_i(arctanh(_times_i(z)), -1))
arcsinh: Implementation = _analytic("arcsinh", lambda z: _times_i(arcsin(_times_i(z)), -1))
arccosh: Implementation = _analytic("arccosh", lambda z: log(z + sqrt(_shifted(z, 1.0)) * sqrt(_shifted(z, -1.0))))
arctanh: Implementation = _analytic("arctanh", lambda z: 0.5 * (log(_shifted(z, 1.0)) - log(_reflected(z, 1.0))))


@ufunc()
def arctan2(y: Any, x: Any) -> Traced:
    y, x = inexact(y), inexact(x)
    # At the origin the angle has no slope to speak of; 0 keeps NaN out of the gradient.
    origin = equal(y, 0) & equal(x, 0)
    return primitive("arctan2", select(origin, detached(y), y), select(origin, select(signbit(x), -1.0, 1.0), x))


@numpy.under(like(0))()
def angle(z: Any, deg: bool = False) -> Traced:
    z = inexact(z)
    result = arctan2(z.imag, z.real)
    return result * (180 / math.pi) if deg else result


def _whole_power(x: Traced, exponent: int) -> Traced:
    if exponent == 1:
        return x
    half = _whole_power(x, exponent // 2)
    return multiply(multiply(half, half), x) if exponent % 2 else multiply(half, half)


def _constant_power(x: Traced, exponent: float) -> Traced | None:
    if exponent == 0:
        return expanded(cast(1, x.dtype), x.shape)
    if abs(exponent) == 0.5:
        return sqrt(x) if exponent > 0 else divide(1.0, sqrt(x))
    if not (abs(exponent) <= _LARGEST_UNROLLED_POWER and exponent % 1 == 0):
        return None
    return _whole_power(x if exponent > 0 else divide(1.0, x), abs(int(exponent)))


@ufunc()
def power(a: Any, b: Any) -> Traced:
    a, b = operand(a), operand(b)
    dtype = common_dtype(a, b)
    if dtype.kind == "b":
        dtype = np.dtype(np.int8)
    if dtype.kind == "i":
        require(b >= 0, ValueError, "Integers to negative integer powers are not allowed.")
    base = cast(as_kind(a, dtype.kind), dtype)
    exponent = None if getattr(b, "shape", ()) or isinstance(b, (Complex, complex)) else known(b)
    if exponent is not None and (result := _constant_power(base, float(exponent))) is not None:
        return fresh(result, base)
    if dtype.kind == "c":
        zero = base == 0
        return select(zero, equal(b, 0), exp(multiply(b, log(select(zero, 1.0, base)))))
    return cast(elementwise("power", base, as_kind(b, dtype.kind)), dtype)


@ufunc()
def logaddexp(a: Any, b: Any) -> Traced:
    a, b = real_only(inexact(a), "logaddexp"), real_only(inexact(b), "logaddexp")
    second = a < b
    high, low = select(second, b, a), select(second, a, b)
    # Two equal infinities have no difference.
    return high + log1p(exp(select(isinf(high) & (low == high), -np.inf, low - high)))


@ufunc()
def cbrt(x: Any) -> Traced:
    x = inexact(x)
    return select(x < 0, -1.0, 1.0) * primitive("power", absolute(x), 1 / 3)


@numpy()
def sinc(x: Any) -> Traced:
    y = multiply(x, math.pi)
    # The quotient's derivative cancels badly near 0, so the series stands in there.
    small, s = absolute(y) < 0.1, y * y
    safe = select(small, 1.0, y)
    return select(small, 1 - s / 6 * (1 - s / 20 * (1 - s / 42 * (1 - s / 72))), sin(safe) / safe)


@numpy()
def i0(x: Any) -> Traced:
    """The mean of `cosh(x cos t)` over a quarter turn. The midpoint rule is exact to rounding until that overflows."""
    cosines = in_precision(np.cos((np.arange(64) + 0.5) * (math.pi / 128)), floats(x).dtype)
    return cosh(real_only(floats(x), "i0")[..., None] * cosines).mean(-1)


def _logarithm(base: int) -> Callable[[Any], Traced]:
    def function(x: Any) -> Traced:
        x = inexact(x)
        result = log(x) / math.log(base)
        if isinstance(x, Complex):
            return result
        # Exact at whole powers of the base, as `int(log2(n))` and `floor(log10(x))` expect.
        whole = bind("rint", result)
        exact = primitive("power", base, whole) == x
        return primitive("straight_through", select(exact, whole, result), result)

    return function


log2 = ufunc("log2")(_logarithm(2))
log10 = ufunc("log10")(_logarithm(10))
exp2 = ufunc("exp2")(lambda x: power(2.0, x))
ufunc("float_power")(lambda a, b: power(inexact(a), b))
ufunc("ldexp")(lambda x, n: multiply(x, exp2(n)))
ufunc("logaddexp2")(lambda a, b: logaddexp(multiply(a, math.log(2)), multiply(b, math.log(2))) / math.log(2))


@numpy()
def frexp(x: Any) -> tuple[Traced, Traced]:
    x = floats(x)
    size = absolute(detached(x))
    ordinary = (size > 0) & (size < np.inf)
    rough = bind("floor", log2(select(ordinary, size, 1.0)))
    # The logarithm rounds up just below a power of two.
    exponent = select(ordinary, rough + (exp2(rough) <= size), 0.0)
    half = bind("floor", exponent / 2)
    return x * exp2(-half) * exp2(half - exponent), cast(exponent, np.int32)


def _over_complex(function: Callable[[Any], Traced], outside: Callable[[Traced], Traced]) -> Callable[[Any], Traced]:
    """`np.emath`: the result turns complex if any element is outside the real domain."""

    def call(x: Any) -> Traced:
        x = inexact(x)
        return function(as_kind(x, "c") if not isinstance(x, Complex) and outside(x).any() else x)

    return call


numpy.update(
    {
        "emath.sqrt": _over_complex(sqrt, lambda x: x < 0),
        "emath.log": _over_complex(log, lambda x: x < 0),
        "emath.arcsin": _over_complex(arcsin, lambda x: abs(x) > 1),
        "emath.arccos": _over_complex(arccos, lambda x: abs(x) > 1),
    }
)
