"""Each elementwise operation as instructions. None of them traps, whatever an idle lane holds."""

import math
import operator
from collections.abc import Callable

from gradmend.compiler.backends.cpu.llvm import elementary, special
from gradmend.compiler.backends.cpu.llvm.access import accumulate
from gradmend.compiler.backends.cpu.llvm.assembly import Function, Reg, type_name
from gradmend.compiler.backends.cpu.llvm.elementary import from_libm

Rule = Callable[..., Reg]
# In calls, and in lines of the function.
_MOST_INLINED, _ALWAYS_INLINED = 120, 100


def _integer_divmod(a: Reg, b: Reg) -> tuple[Reg, Reg]:
    """Python's rounding. A zero divisor gives zero, as in NumPy."""
    zero, minus_one = b.equals(0), b.equals(-1)
    divisor = (zero | minus_one).pick(1, b)
    quotient = a / divisor
    rest = a - quotient * divisor
    past = rest.differs(0) & ((rest ^ divisor) < 0)
    quotient = minus_one.pick(-a, past.pick(quotient - 1, quotient))
    return zero.pick(0, quotient), past.pick(rest + divisor, rest)


def _fmod(a: Reg, b: Reg) -> Reg:
    """Exact. While the quotient is small, its truncation is right or one too far, and a fused step does not round."""
    a, b = a.code.alike(a, b)
    size, step = a.apply("fabs"), b.apply("fabs")
    quotient = size / step
    rest = (-quotient.apply("trunc")).apply("fma", step, size)
    result = a.code.variable((rest < 0).pick(rest + step, rest).apply("copysign", a))
    unusual = ~((quotient < 2.0**22) & (step < math.inf))
    with a.code.when(a.code.any(unusual)):
        result.set(unusual.pick(from_libm("fmod")(a, b), result.get()))
    return result.get()


def _float_divmod(a: Reg, b: Reg) -> tuple[Reg, Reg]:
    rest = _fmod(a, b)
    past = rest.differs(0) & ((b < 0) ^ (rest < 0))
    quotient = ((a - rest) / b).apply("rint")
    return b.equals(0).pick(a / b, past.pick(quotient - 1, quotient)), past.pick(rest + b, rest)


def _integer_power(base: Reg, exponent: Reg) -> Reg:
    code = base.code
    result, square, left = map(code.variable, code.alike(1, base, exponent))
    with code.repeat() as go_on_if:
        go_on_if(code.any(left.get() > 0))
        result.set((left.get() & 1).equals(1).pick(result.get() * square.get(), result.get()))
        square.set(square.get() * square.get())
        left.set(left.get() >> 1)
    return result.get()


def _bits(x: Reg) -> Reg:
    return x.cast("bitcast", "i32" if x.element == "float" else "i64")


def _times_sign(g: Reg, x: Reg) -> Reg:
    sign = _bits(x) & _bits(x.code.const(-0.0, x.element))
    return x.differs(0).pick((_bits(g) ^ sign).cast("bitcast", x.element), 0)


def _round_float16(x: Reg) -> Reg:
    """Adding a power of two that is large enough pushes the spare digits out."""
    size = x.apply("fabs")
    power = (_bits(size) & _bits(x.code.const(math.inf, x.element))).cast("bitcast", x.element)
    offset = (power < 2.0**-14).pick(2.0**-14, power) * 2.0 ** (13 if x.element == "float" else 42)
    return (size >= 65520).pick(math.inf, size + offset - offset).apply("copysign", x)


def _round_bfloat16(x: Reg) -> Reg:
    bits = _bits(x.cast("fptrunc", "float"))
    nearest = ((bits + 0x7FFF + (bits >> 16 & 1)) & -0x10000).cast("bitcast", "float")
    return x.differs(x).pick(x, nearest.cast("fpext", x.element))


def _to_int(x: Reg) -> Reg:
    if not x.is_float:
        return x.cast("zext", "i64")
    # NaN and what does not fit give the least integer, so an index made from them fails its check.
    return (x.apply("fabs") < 2.0**63).pick(x.cast("fptosi", "i64"), -(2**63))


def _product(a: Reg, b: Reg) -> Reg:
    """It fuses only with the addition of an adding store, so other arithmetic rounds as NumPy's does."""
    return a.code.binary("fmul contract", a, b)


def _shift(rule: Rule, overflow: Rule) -> Rule:
    return lambda a, b: ((b & -64).equals(0)).pick(rule(a, b & 63), overflow(a))


_ANY_KIND: dict[str, Rule] = {
    "add": operator.add,
    "subtract": operator.sub,
    "negative": operator.neg,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": Reg.equals,
    "not_equal": Reg.differs,
    "where": Reg.pick,
    "sign": lambda x: (x > 0).pick(1, (x < 0).pick(-1, x)),
    "to_bool": lambda x: x.differs(0),
    "to_int": _to_int,
}

_ON_BOOLS: dict[str, Rule] = _ANY_KIND | {
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_not": operator.invert,
    "less": lambda a, b: ~a & b,
    "less_equal": lambda a, b: ~a | b,
    "absolute": lambda x: x,
}

_ON_INTEGERS: dict[str, Rule] = _ANY_KIND | {
    "multiply": operator.mul,
    "floor_divide": lambda a, b: _integer_divmod(a, b)[0],
    "remainder": lambda a, b: _integer_divmod(a, b)[1],
    "power": _integer_power,
    "absolute": lambda x: (x < 0).pick(-x, x),
    "maximum": lambda a, b: a.apply("smax", b),
    "minimum": lambda a, b: a.apply("smin", b),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "left_shift": _shift(operator.lshift, lambda a: a & 0),
    "right_shift": _shift(operator.rshift, lambda a: a >> 63),
}

_INTRINSICS = {"absolute": "fabs", "sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "rint": "rint"}
LIBM = {name: name for name in ("tan", "sinh", "cosh", "erf", "erfc")} | {
    **{f"arc{name}": f"a{name}" for name in ("sinh", "cosh", "tanh")},
    "gammaln": "lgamma",
}

_ON_FLOATS: dict[str, Rule] = _ANY_KIND | {
    **{name: operator.methodcaller("apply", intrinsic) for name, intrinsic in _INTRINSICS.items()},
    "multiply": _product,
    "strong_multiply": lambda a, b: (a.differs(0) & b.differs(0)).pick(_product(a, b), 0),
    "divide": operator.truediv,
    "maximum": lambda a, b: b.differs(b).pick(b, (a < b).pick(b, a)),
    "minimum": lambda a, b: b.differs(b).pick(b, (b < a).pick(b, a)),
    "round_float16": _round_float16,
    "round_bfloat16": _round_bfloat16,
    "stop_gradient": lambda x: x,
    # The backward pass's own two: `g * partial`, but zero where `g` is; and `g * sign(x)`.
    "scale": lambda g, partial: _product(g, g.differs(0).pick(partial, 0)),
    "times_sign": _times_sign,
    # A step of a sum whose terms may be taken in any order.
    "accumulate": accumulate,
}

# Each of these is long, so it becomes a function, which LLVM inlines where that pays.
LONG: dict[str, Rule] = {
    **{name: getattr(elementary, name) for name in ("exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "power")},
    **{name: getattr(elementary, name) for name in ("arcsin", "arccos", "arctan", "arctan2")},
    **{name: getattr(special, name) for name in ("digamma", "trigamma", "ndtri")},
    **{name: from_libm(symbol) for name, symbol in LIBM.items()},
    "floor_divide": lambda a, b: _float_divmod(a, b)[0],
    "remainder": lambda a, b: _float_divmod(a, b)[1],
}


def _call_long(name: str, operands: list[Reg]) -> Reg:
    code = operands[0].code
    first, *_ = alike = code.alike(*operands)
    symbol = f"{name}.{first.suffix}"
    if symbol not in code.module.functions:
        returns = type_name(first.element, first.width)
        function = Function(code.module, symbol, returns, [(first.element, first.width)] * len(alike))
        function.emit(f"ret {LONG[name](*function.parameters)}")
        function.header += " alwaysinline" if str(function).count("\n") <= _ALWAYS_INLINED else " inlinehint"
    code.module.long_calls += 1
    hint = "noinline" * (code.module.long_calls > _MOST_INLINED)
    return code.call(symbol, first.element, first.width, *alike, attributes=hint)


def _to_float(x: Reg, element: str) -> Reg:
    if x.is_float:
        return x.cast("fpext" if element == "double" else "fptrunc", element)
    return x.cast("uitofp" if x.element == "i1" else "sitofp", element)


def compute(name: str, operands: list[Reg]) -> Reg:
    last = operands[-1]
    if name in ("to_float32", "to_float64"):
        return _to_float(last, "float" if name == "to_float32" else "double")
    if last.is_float:
        return _call_long(name, operands) if name in LONG else _ON_FLOATS[name](*operands)
    return (_ON_BOOLS if last.element == "i1" else _ON_INTEGERS)[name](*operands)
