"""Primitives that work element by element, with NumPy's broadcasting.

Operands already have one dtype (`where` has a bool in front). Derivatives are written against a
namespace `m` of these same primitives plus Python's arithmetic operators, so that every route shares
them: `partials[n](m, y, *operands)` is dy/d(operand n), or None where that is zero.

A zero cotangent gives a zero gradient even where the partial is infinite or NaN. That is what keeps a
branch not taken, or the unused side of `where`, from leaking NaN.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.ir.types import BOOL, FLOAT32, FLOAT64, INT, DType

Partial = Callable[..., Any] | None


@dataclass(frozen=True)
class Elementwise:
    numpy: Callable[..., Any]
    partials: tuple[Partial, ...]
    # The result's dtype, where it is not that of the last operand.
    dtype: DType | None = None
    # The partials are masks: the cotangent is passed where they hold, and never multiplied.
    selects: bool = False


def _special(name: str, scalar: Callable[[float], float] | None = None) -> Callable[..., Any]:
    """A function of `scipy.special`. Those that `math` has too work without SciPy."""

    def compute(*operands: Any) -> Any:
        try:
            return getattr(import_module("scipy.special"), name)(*operands)
        except ImportError:
            if scalar is None:
                raise
            return np.vectorize(scalar, otypes=[np.result_type(*operands)])(*operands)

    return compute


def _round_bfloat16(x: np.ndarray) -> np.ndarray:
    bits = x.astype(FLOAT32).view(np.uint32)
    nearest = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
    return np.where(np.isnan(x), x, np.asarray(nearest).view(FLOAT32))


def _strong_multiply(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where((a == 0) | (b == 0), 0, a * b)


def _no_derivative(*_: Any) -> Any:
    raise Unsupported("the derivative of trigamma is not available")


def _smooth(numpy: Callable[..., Any], *partials: Partial) -> Elementwise:
    return Elementwise(numpy, partials)


def _flat(numpy: Callable[..., Any], arity: int, dtype: DType | None = None) -> Elementwise:
    return Elementwise(numpy, (None,) * arity, dtype)


def _choice(numpy: Callable[..., Any], *masks: Partial) -> Elementwise:
    return Elementwise(numpy, masks, selects=True)


_ERF_SLOPE = 2 / math.sqrt(math.pi)

ELEMENTWISE: dict[str, Elementwise] = {
    "add": _smooth(np.add, lambda m, y, a, b: 1.0, lambda m, y, a, b: 1.0),
    "subtract": _smooth(np.subtract, lambda m, y, a, b: 1.0, lambda m, y, a, b: -1.0),
    "multiply": _smooth(np.multiply, lambda m, y, a, b: b, lambda m, y, a, b: a),
    # A product in which zero times an infinity or NaN is zero. Forward mode scales its tangents with it.
    "strong_multiply": _smooth(_strong_multiply, lambda m, y, a, b: b, lambda m, y, a, b: a),
    "divide": _smooth(np.divide, lambda m, y, a, b: 1.0 / b, lambda m, y, a, b: -y / b),
    "negative": _smooth(np.negative, lambda m, y, x: -1.0),
    "power": _smooth(
        np.power,
        lambda m, y, a, b: b * m.power(a, m.where(m.equal(b, 0.0), 1.0, b - 1.0)),
        lambda m, y, a, b: y * m.log(m.where(m.equal(a, 0.0), 1.0, a)),
    ),
    "floor_divide": _flat(np.floor_divide, 2),
    "remainder": _smooth(np.remainder, lambda m, y, a, b: 1.0, lambda m, y, a, b: -m.floor_divide(a, b)),
    "absolute": _smooth(np.absolute, lambda m, y, x: m.sign(x)),
    "sqrt": _smooth(np.sqrt, lambda m, y, x: 0.5 / y),
    "exp": _smooth(np.exp, lambda m, y, x: y),
    "expm1": _smooth(np.expm1, lambda m, y, x: m.exp(x)),
    "log": _smooth(np.log, lambda m, y, x: 1.0 / x),
    "log1p": _smooth(np.log1p, lambda m, y, x: 1.0 / (1.0 + x)),
    "sin": _smooth(np.sin, lambda m, y, x: m.cos(x)),
    "cos": _smooth(np.cos, lambda m, y, x: -m.sin(x)),
    "tan": _smooth(np.tan, lambda m, y, x: 1.0 + y * y),
    "arcsin": _smooth(np.arcsin, lambda m, y, x: 1.0 / m.sqrt((1.0 - x) * (1.0 + x))),
    "arccos": _smooth(np.arccos, lambda m, y, x: -1.0 / m.sqrt((1.0 - x) * (1.0 + x))),
    "arctan": _smooth(np.arctan, lambda m, y, x: 1.0 / (1.0 + x * x)),
    "arctan2": _smooth(np.arctan2, lambda m, y, a, b: b / (a * a + b * b), lambda m, y, a, b: -a / (a * a + b * b)),
    "sinh": _smooth(np.sinh, lambda m, y, x: m.cosh(x)),
    "cosh": _smooth(np.cosh, lambda m, y, x: m.sinh(x)),
    "tanh": _smooth(np.tanh, lambda m, y, x: 1.0 - y * y),
    "arcsinh": _smooth(np.arcsinh, lambda m, y, x: 1.0 / m.sqrt(x * x + 1.0)),
    "arccosh": _smooth(np.arccosh, lambda m, y, x: 1.0 / m.sqrt((x - 1.0) * (x + 1.0))),
    "arctanh": _smooth(np.arctanh, lambda m, y, x: 1.0 / ((1.0 - x) * (1.0 + x))),
    "erf": _smooth(_special("erf", math.erf), lambda m, y, x: _ERF_SLOPE * m.exp(-x * x)),
    "erfc": _smooth(_special("erfc", math.erfc), lambda m, y, x: -_ERF_SLOPE * m.exp(-x * x)),
    "ndtri": _smooth(_special("ndtri"), lambda m, y, x: math.sqrt(2 * math.pi) * m.exp(0.5 * y * y)),
    "gammaln": _smooth(_special("gammaln", math.lgamma), lambda m, y, x: m.digamma(x)),
    "digamma": _smooth(_special("digamma"), lambda m, y, x: m.trigamma(x)),
    "trigamma": _smooth(lambda x: _special("polygamma")(1, x).astype(np.result_type(x)), _no_derivative),
    # At a tie the first operand is the branch taken.
    "maximum": _choice(np.maximum, lambda m, y, a, b: m.logical_not(m.less(a, b)), lambda m, y, a, b: m.less(a, b)),
    "minimum": _choice(np.minimum, lambda m, y, a, b: m.logical_not(m.less(b, a)), lambda m, y, a, b: m.less(b, a)),
    "where": _choice(np.where, None, lambda m, y, c, a, b: c, lambda m, y, c, a, b: m.logical_not(c)),
    # The value of the first operand with the gradient of the second.
    "straight_through": _smooth(lambda a, b: np.broadcast_arrays(a, b)[0].copy(), None, lambda m, y, a, b: 1.0),
    "stop_gradient": _flat(np.copy, 1),
    "sign": _flat(np.sign, 1),
    "floor": _flat(np.floor, 1),
    "ceil": _flat(np.ceil, 1),
    "rint": _flat(np.rint, 1),
    "less": _flat(np.less, 2, BOOL),
    "less_equal": _flat(np.less_equal, 2, BOOL),
    "equal": _flat(np.equal, 2, BOOL),
    "not_equal": _flat(np.not_equal, 2, BOOL),
    "logical_and": _flat(np.logical_and, 2),
    "logical_or": _flat(np.logical_or, 2),
    "logical_not": _flat(np.logical_not, 1),
    "bitwise_and": _flat(np.bitwise_and, 2),
    "bitwise_or": _flat(np.bitwise_or, 2),
    "bitwise_xor": _flat(np.bitwise_xor, 2),
    "left_shift": _flat(np.left_shift, 2),
    "right_shift": _flat(np.right_shift, 2),
    # The nearest number of half precision, still in the operand's dtype.
    "round_float16": _smooth(lambda x: x.astype(np.float16).astype(x.dtype), lambda m, y, x: 1.0),
    "round_bfloat16": _smooth(_round_bfloat16, lambda m, y, x: 1.0),
    # `to_int` drops the fraction. A gradient is converted back to the dtype of its operand.
    "to_bool": _flat(lambda x: np.not_equal(x, 0), 1, BOOL),
    "to_int": _flat(lambda x: np.asarray(x).astype(np.int64), 1, INT),
    "to_float32": Elementwise(lambda x: np.asarray(x, FLOAT32).copy(), (lambda m, y, x: 1.0,), FLOAT32),
    "to_float64": Elementwise(lambda x: np.asarray(x, FLOAT64).copy(), (lambda m, y, x: 1.0,), FLOAT64),
}


def result_dtype(name: str, last_operand: DType) -> DType:
    dtype = ELEMENTWISE[name].dtype
    return last_operand if dtype is None else dtype
