"""Elementary functions as straight-line code, so that they vectorise.

One lane gives the same bits as the scalar form. The backward pass relies on that when it works out a
branch's condition or an index again.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from numpy.polynomial import Chebyshev, Polynomial

from gradmend.compiler.backends.cpu.llvm.assembly import Reg

_INFINITY, _NAN = math.inf, math.nan


class _Format(NamedTuple):
    bits: str
    fraction: int
    bias: int
    root_half: int
    # ln 2 in two parts, the first with so few digits that its multiples are exact.
    ln2: tuple[float, float]
    exp_terms: int
    log_terms: int
    sine_terms: int
    arctan_terms: int


_FORMATS = {
    "float": _Format("i32", 23, 127, 0x3F3504F3, (45426 / 65536, 1.4286068203094173e-06), 5, 3, 4, 5),
    "double": _Format("i64", 52, 1023, 0x3FE6A09E667F3BCD, (0.6931471803691238, 1.9082149292705877e-10), 10, 7, 8, 11),
}
# pi / 2 in parts of 33 bits, and the argument up to which their multiples are exact.
_HALF_PI = (1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21)
_LARGEST_ANGLE = 1e6


def from_libm(name: str) -> Callable[..., Reg]:
    """A function of the C library, called once for each lane."""

    def compute(*operands: Reg) -> Reg:
        code = operands[0].code
        first, *_ = alike = code.alike(*operands)
        symbol = name + "f" * (first.element == "float")
        types = ", ".join([first.element] * len(operands))
        code.module.declarations[symbol] = f"declare {first.element} @{symbol}({types}) nounwind willreturn readnone"
        if first.width == 1:
            return code.call(symbol, first.element, 1, *alike)
        rows = [code.variable(operand).pointer for operand in alike]
        with code.counting(code.const(0), first.width) as (lane, _):
            places = [code.address(row, first.element, lane) for row in rows]
            code.store(places[0], code.call(symbol, first.element, 1, *(code.load(p, first.element) for p in places)))
        return code.load(rows[0], first.element, first.width)

    return compute


def _fused(a: Reg, b: Reg | float, c: Reg | float) -> Reg:
    return a.apply("fmuladd", b, c)


def polynomial(x: Reg, coefficients: Sequence[Reg | float]) -> Reg:
    """By Estrin's scheme, whose short chains of dependent steps suit a recurrence. The constant comes first."""
    if len(coefficients) == 1:
        return x.code.alike(x, coefficients[0])[1]
    pairs = [_fused(x, high, low) for low, high in zip(coefficients[::2], coefficients[1::2], strict=False)]
    return polynomial(x * x, [*pairs, *coefficients[2 * len(pairs) :]])


def _nearest(x: Reg, factor: float) -> tuple[Reg, Reg]:
    """The integer nearest to `x * factor`, as a float and as an integer."""
    form = _FORMATS[x.element]
    shift = x.code.const(1.5 * 2**form.fraction, x.element)
    shifted = _fused(x, factor, shift)
    return shifted - shift, shifted.cast("bitcast", form.bits) - shift.cast("bitcast", form.bits)


def _economised(series: Sequence[float], low: float, high: float, terms: int) -> list[float]:
    """Chebyshev's economisation: fewer terms, as good between `low` and `high`."""
    chebyshev = Polynomial(series).convert((low, high), Chebyshev)
    return list(chebyshev.truncate(terms).convert(kind=Polynomial).coef)


def _unsigned_shift(bits: Reg, places: int) -> Reg:
    """AVX2 has no signed shift of 64 bits."""
    return bits.code.binary("lshr", bits, places)


def _exp_parts(x: Reg) -> tuple[Reg, Reg, Reg]:
    """`(p, s, t)` with `exp(x) == (1 + p) * s * t`. Two powers of two reach the ends of the range."""
    form = _FORMATS[x.element]
    limit = (form.bias + form.fraction + 3) * math.log(2)
    x = (x < -limit).pick(-limit, x)
    x = (x > limit).pick(limit, x)
    # Its last bits are the nearest power of two, with the biases of both factors.
    shift = 1.5 * 2**form.fraction + 2 * form.bias
    shifted = _fused(x, 1 / math.log(2), shift)
    whole, power = shifted - shift, shifted.cast("bitcast", form.bits)
    rest = _fused(whole, -form.ln2[1], _fused(whole, -form.ln2[0], x))
    taylor = [1 / math.factorial(n + 2) for n in range(16)]
    series = polynomial(rest, _economised(taylor, -0.35, 0.35, form.exp_terms))
    half = _unsigned_shift(power, 1)
    s, t = ((part << form.fraction).cast("bitcast", x.element) for part in (half, power - half))
    return _fused(rest * rest, series, rest), s, t


def exp(x: Reg) -> Reg:
    p, s, t = _exp_parts(x)
    return _fused(p, s, s) * t


def expm1(x: Reg) -> Reg:
    p, s, t = _exp_parts(x)
    near = _fused(p, s * t, s * t - 1)
    return (x > 40).pick(_fused(p, s, s) * t, near)


def log(x: Reg) -> Reg:
    form = _FORMATS[x.element]
    tiny = x < 2.0 ** (1 - form.bias)
    bits = tiny.pick(x * 2.0**form.fraction, x).cast("bitcast", form.bits)
    # The exponent steps up where the fraction passes the root of a half.
    moved = bits + ((form.bias << form.fraction) - form.root_half)
    f = ((moved & (1 << form.fraction) - 1) + form.root_half).cast("bitcast", x.element) - 1
    carrier = x.code.const(2.0**form.fraction, x.element).cast("bitcast", form.bits)
    biased = (_unsigned_shift(moved, form.fraction) | carrier).cast("bitcast", x.element) - 2.0**form.fraction
    whole = biased - tiny.pick(x.code.const(form.bias + form.fraction, x.element), form.bias)
    # log(1 + f) = 2 artanh(s)
    s = f / (f + 2)
    z = s * s
    series = polynomial(z, _economised([2 / (2 * n + 3) for n in range(14)], 0, 0.0295, form.log_terms))
    result = _fused(s, _fused(z, series, -f), _fused(whole, form.ln2[1], f))
    special = x.equals(0).pick(-_INFINITY, (x < 0).pick(_NAN, x))
    return ((x > 0) & (x < _INFINITY)).pick(_fused(whole, form.ln2[0], result), special)


def log1p(x: Reg) -> Reg:
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return log(rounded) + lost.equals(lost).pick(lost, 0)


def tanh(x: Reg) -> Reg:
    size = x.apply("fabs")
    grown = expm1((size > 20).pick(20, size) * 2)
    return (grown / (grown + 2)).apply("copysign", x)


def _sine(x: Reg, quarter_turns: int, fallback: str) -> Reg:
    form, wide = _FORMATS[x.element], x.cast("fpext", "double")
    whole, quadrant = _nearest(wide, 2 / math.pi)
    for part in _HALF_PI:
        wide = _fused(whole, -part, wide)
    angle, quadrant = wide.cast("fptrunc", x.element), quadrant.cast("trunc", form.bits) + quarter_turns
    z = angle * angle
    odd, even = ([(-1) ** (n + 1) / math.factorial(2 * n + k) for n in range(form.sine_terms + 3 - k)] for k in (3, 2))
    sine, cosine = _fused(angle * z, polynomial(z, odd), angle), _fused(z, polynomial(z, even), 1)
    size = (quadrant & 1).equals(0).pick(sine, cosine)
    result = x.code.variable((quadrant & 2).equals(0).pick(size, -size))
    large = x.apply("fabs") > _LARGEST_ANGLE
    with x.code.when(x.code.any(large)):
        result.set(large.pick(from_libm(fallback)(x), result.get()))
    return result.get()


def sin(x: Reg) -> Reg:
    return _sine(x, 0, "sin")


def cos(x: Reg) -> Reg:
    return _sine(x, 1, "cos")


def arctan2(y: Reg, x: Reg) -> Reg:
    y, x = y.code.alike(y, x)
    form, rise, run = _FORMATS[x.element], y.apply("fabs"), x.apply("fabs")
    is_steep = run < rise
    low, high = is_steep.pick(run, rise), is_steep.pick(rise, run)
    # Equal sizes include two zeros and two infinities.
    slope = low.equals(high).pick((high > 0).cast("uitofp", x.element), low / high)
    is_turned = slope > math.sqrt(2) - 1
    t = is_turned.pick((slope - 1) / (slope + 1), slope)
    taylor = [(-1) ** (n + 1) / (2 * n + 3) for n in range(24)]
    angle = _fused(t * t * t, polynomial(t * t, _economised(taylor, 0, 0.1716, form.arctan_terms)), t)
    angle = is_turned.pick(angle + math.pi / 4, angle)
    angle = is_steep.pick(math.pi / 2 - angle, angle)
    return (x.cast("bitcast", form.bits) < 0).pick(math.pi - angle, angle).apply("copysign", y)


def arctan(x: Reg) -> Reg:
    return arctan2(x, x.code.const(1, x.element))


def arcsin(x: Reg) -> Reg:
    return arctan2(x, ((1 - x) * (1 + x)).apply("sqrt"))


def arccos(x: Reg) -> Reg:
    return arctan2(((1 - x) * (1 + x)).apply("sqrt"), x)


def power(base: Reg, exponent: Reg) -> Reg:
    """In single precision, by way of double. Double has no wider type, so only its powers of two are quick."""
    base, exponent = base.code.alike(base, exponent)
    if base.element == "double":
        whole, count = _nearest(exponent, 1)
        result = base.code.variable(((count + 1023) << 52).cast("bitcast", "double"))
        unusual = ~(base.equals(2) & whole.equals(exponent) & (exponent.apply("fabs") < 1023))
    else:
        wide = exp(log(base.cast("fpext", "double")) * exponent.cast("fpext", "double"))
        result = base.code.variable(wide.cast("fptrunc", "float"))
        unusual = (base < 0) | result.get().differs(result.get())
    with base.code.when(base.code.any(unusual)):
        result.set(unusual.pick(from_libm("pow")(base, exponent), result.get()))
    return result.get()
