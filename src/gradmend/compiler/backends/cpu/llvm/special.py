"""Special functions that the C library lacks. They are computed in double precision."""

import math
from collections.abc import Callable

from gradmend.compiler.backends.cpu.llvm.assembly import Reg
from gradmend.compiler.backends.cpu.llvm.elementary import exp, from_libm, log, polynomial

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
# The asymptotic series are exact to rounding from here on.
_SHIFT = 10


def _in_double(function: Callable[[Reg], Reg]) -> Callable[[Reg], Reg]:
    return lambda x: function(x.cast("fpext", "double")).cast("fptrunc", x.element)


def _reflected(x: Reg) -> tuple[Reg, Reg]:
    """A positive argument, and the angle that the reflection formulas need where `x` is negative."""
    return (x < 0).pick(1 - x, x), (x - x.apply("rint")) * math.pi


@_in_double
def digamma(x: Reg) -> Reg:
    positive, angle = _reflected(x)
    far = positive + _SHIFT
    z = 1 / (far * far)
    result = log(far) - 0.5 / far - z * polynomial(z, [b / (2 * n + 2) for n, b in enumerate(_BERNOULLI)])
    for step in range(_SHIFT):
        result = result - 1 / (positive + step)
    return (x < 0).pick(angle.equals(0).pick(math.nan, result - math.pi / from_libm("tan")(angle)), result)


@_in_double
def trigamma(x: Reg) -> Reg:
    positive, angle = _reflected(x)
    near = 1 / (positive + _SHIFT)
    z = near * near
    result = near + 0.5 * z + near * z * polynomial(z, _BERNOULLI)
    for step in range(_SHIFT):
        result = result + 1 / ((positive + step) * (positive + step))
    ratio = math.pi / from_libm("sin")(angle)
    return (x < 0).pick(ratio * ratio - result, result)


@_in_double
def ndtri(p: Reg) -> Reg:
    """Halley's method on the lower tail, from the estimate in Abramowitz and Stegun, 26.2.23."""
    tail = (p > 0.5).pick(1 - p, p)
    t = (-2 * log(tail)).apply("sqrt")
    x = polynomial(t, [2.515517, 0.802853, 0.010328]) / polynomial(t, [1, 1.432788, 0.189269, 0.001308]) - t
    for _ in range(3):
        scaled = x * -math.sqrt(0.5)
        miss = (tail > 0.25).pick((0.5 - tail) - 0.5 * from_libm("erf")(scaled), 0.5 * from_libm("erfc")(scaled) - tail)
        root = exp(0.25 * x * x)
        step = miss * root * root * math.sqrt(2 * math.pi)
        x = x - step / (1 + 0.5 * x * step)
    x = tail.equals(0).pick(-math.inf, tail.equals(0.5).pick(0, x))
    return (p > 0.5).pick(-x, x)
