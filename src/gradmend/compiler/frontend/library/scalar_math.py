"""`math` and `cmath`: NumPy's functions on scalars, with Python's errors and Python's numbers as results."""

import math as real_math
from collections.abc import Callable
from functools import reduce
from typing import Any

from gradmend.compiler.frontend.library import arithmetic, rounding, transcendental
from gradmend.compiler.frontend.library.axes import reshaped
from gradmend.compiler.frontend.library.complex_pair import Complex
from gradmend.compiler.frontend.library.reductions import prod, sum_
from gradmend.compiler.frontend.library.registry import Implementation, Namespace
from gradmend.compiler.frontend.library.ufuncs import UFUNCS
from gradmend.compiler.frontend.library.values import (
    INT,
    Traced,
    agreed,
    as_python_int,
    asarray,
    cast,
    doubles,
    inexact,
    pair,
    primitive,
    require,
    weakly,
)

math, cmath = Namespace("math"), Namespace("cmath")
_LARGEST_EXPONENT = 709.782712893384


def scalar(x: Any) -> Traced:
    x = asarray(x)
    for size in x.shape:
        agreed(size, 1, "only length-1 arrays can be converted to Python scalars")
    return reshaped(x, ())


def _real(x: Any) -> Traced:
    x = scalar(x)
    if isinstance(x, Complex):
        raise TypeError("must be real number, not complex")
    return doubles(x)


def _checked(function: Implementation, outside: Callable[..., Traced] | None = None) -> Implementation:
    """`function` of real scalars, which raises where `outside` holds."""

    def call(*args: Any) -> Traced:
        operands = [_real(x) for x in args]
        if outside is not None:
            require(arithmetic.logical_not(outside(*operands)), ValueError, "math domain error")
        return weakly(function(*operands))

    return call


def _integral(function: Implementation) -> Implementation:
    return lambda x: as_python_int(function(scalar(x)))


def _exp(x: Traced) -> Traced:
    require(~((x > _LARGEST_EXPONENT) & (x < real_math.inf)), OverflowError, "math range error")
    return transcendental.exp(x)


def _log(x: Any, base: Any = None) -> Traced:
    natural = _checked(transcendental.log, lambda x: x <= 0)
    return natural(x) if base is None else natural(x) / natural(base)


def gamma(x: Any) -> Traced:
    x = inexact(x)
    return gamma_sign(x) * transcendental.exp(primitive("gammaln", x))


def gamma_sign(x: Traced) -> Traced:
    return 1.0 - 2.0 * ((x < 0) & (rounding.floor(x) % 2 == 1))


def _is_pole(x: Traced) -> Traced:
    return (x <= 0) & (rounding.floor(x) == x)


def _length(*parts: Traced) -> Traced:
    return reduce(arithmetic.hypot, parts) if len(parts) > 1 else abs(parts[0]) if parts else asarray(0.0)


def _items(values: Any) -> Traced:
    return asarray(values if hasattr(values, "shape") or hasattr(values, "_as_array") else list(values))


def _isclose(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Traced:
    a, b = doubles(scalar(a)), doubles(scalar(b))
    gap = abs(a - b)
    allowed = arithmetic.maximum(rel_tol * arithmetic.maximum(abs(a), abs(b)), abs_tol)
    return weakly((a == b) | ((gap <= allowed) & arithmetic.isfinite(gap)))


def _frexp(x: Any) -> tuple[Traced, Traced]:
    mantissa, exponent = transcendental.frexp(_real(x))
    return weakly(mantissa), weakly(cast(exponent, INT))


def _of_complex(function: Implementation) -> Implementation:
    return lambda z: weakly(function(cast(scalar(z), complex)))


_SAME = "sin cos tan sinh cosh tanh expm1 exp2 cbrt fabs copysign degrees radians isnan isinf isfinite ldexp"
_ARCS = {
    "asin": "arcsin",
    "acos": "arccos",
    "atan": "arctan",
    "asinh": "arcsinh",
    "acosh": "arccosh",
    "atanh": "arctanh",
}

math.update({name: _checked(UFUNCS[name]) for name in _SAME.split()})
math.update(
    {
        "exp": _checked(_exp),
        "log": _log,
        "log2": _checked(transcendental.log2, lambda x: x <= 0),
        "log10": _checked(transcendental.log10, lambda x: x <= 0),
        "log1p": _checked(transcendental.log1p, lambda x: x <= -1),
        "sqrt": _checked(transcendental.sqrt, lambda x: x < 0),
        "pow": _checked(transcendental.power, lambda a, b: ((a < 0) & (rounding.floor(b) < b)) | ((a == 0) & (b < 0))),
        "asin": _checked(transcendental.arcsin, lambda x: abs(x) > 1),
        "acos": _checked(transcendental.arccos, lambda x: abs(x) > 1),
        "atan": _checked(transcendental.arctan),
        "atan2": _checked(transcendental.arctan2),
        "asinh": _checked(transcendental.arcsinh),
        "acosh": _checked(transcendental.arccosh, lambda x: x < 1),
        "atanh": _checked(transcendental.arctanh, lambda x: abs(x) >= 1),
        "erf": _checked(lambda x: primitive("erf", x)),
        "erfc": _checked(lambda x: primitive("erfc", x)),
        "lgamma": _checked(lambda x: primitive("gammaln", x), _is_pole),
        "gamma": _checked(gamma, _is_pole),
        "hypot": _checked(_length),
        "fmod": _checked(arithmetic.fmod, lambda a, b: b == 0),
        "remainder": _checked(lambda a, b: a - b * rounding.round_(a / b), lambda a, b: b == 0),
        "fma": _checked(lambda a, b, c: a * b + c),
        "modf": lambda x: tuple(map(weakly, rounding.modf(_real(x)))),
        "frexp": _frexp,
        "gcd": lambda a, b: weakly(UFUNCS["gcd"](scalar(a), scalar(b))),
        "floor": _integral(rounding.floor),
        "ceil": _integral(rounding.ceil),
        "trunc": _integral(rounding.trunc),
        "dist": lambda p, q: weakly(arithmetic.root_of_squares(sum_((doubles(_items(p)) - doubles(_items(q))) ** 2))),
        "fsum": lambda values: weakly(sum_(doubles(_items(values)))),
        "sumprod": lambda p, q: weakly(sum_(_items(p) * _items(q))),
        "prod": lambda values, *, start=1: _product(values, start),
        "isclose": _isclose,
    }
)


def _product(values: Any, start: Any) -> Any:
    if hasattr(values, "_as_array") or hasattr(values, "_known"):
        return start * prod(values, 0)
    return real_math.prod(values, start=start)


_COMPLEX = "exp sqrt sin cos tan sinh cosh tanh log10 isnan isinf isfinite"
cmath.update({name: _of_complex(UFUNCS[_ARCS.get(name, name)]) for name in (*_COMPLEX.split(), *_ARCS)})
_complex_log, _phase = _of_complex(transcendental.log), _of_complex(transcendental.angle)
cmath.update(
    {
        "log": lambda z, base=None: _complex_log(z) if base is None else _complex_log(z) / _complex_log(base),
        "phase": _phase,
        "polar": lambda z: (weakly(arithmetic.absolute(doubles(scalar(z)))), _phase(z)),
        "rect": _checked(lambda r, phi: pair(r * transcendental.cos(phi), r * transcendental.sin(phi))),
        "isclose": _isclose,
    }
)
Namespace("builtins").update(
    {"complex": lambda real=0.0, imag=0.0: weakly(doubles(scalar(real)) + doubles(scalar(imag)) * 1j)}
)
