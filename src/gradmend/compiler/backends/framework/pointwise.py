"""Elementwise primitives on a framework's tensors, with the derivatives of the shared table."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gradmend.compiler.backends.framework.ops import Ops, Tensor
from gradmend.compiler.ir.ops.elementwise import ELEMENTWISE
from gradmend.compiler.ir.ops.terms import Namespace
from gradmend.compiler.ir.types import BOOL, CASTS, INT, Kind

# Every framework gives these the table's derivative, and no NaN from a zero cotangent.
_AS_THEY_ARE = {"add", "subtract", "negative", "where", "trigamma"}
_FOR_BOOLS = {"where", "equal", "not_equal", "logical_and", "logical_or", "logical_not"}
_CAST_TO = {name: dtype for dtype, name in CASTS.items()}


def apply(ops: Ops, name: str, kind: Kind, *operands: Tensor, guarded: bool = True) -> Tensor:
    """`kind` is that of the last operand. A product need not be `guarded` if no zero cotangent can reach it."""
    if name == "to_bool":
        return ops.elementwise("not_equal", operands[0], number_like(ops, operands[0], 0))
    if name in _CAST_TO:
        return ops.cast(ops.stop_gradient(operands[0]) if name == "to_int" else operands[0], _CAST_TO[name])
    if name in ("stop_gradient", "straight_through") and (kind != "float" or name == "stop_gradient"):
        return ops.stop_gradient(operands[0])
    if kind == "bool" and name not in _FOR_BOOLS:
        return ops.cast(apply(ops, name, "int", *(ops.cast(x, INT) for x in operands)), BOOL)
    if kind == "int":
        return _on_integers(ops, name, *operands)
    if name == "strong_multiply":
        return apply(
            ops, "multiply", kind, _finite_beside_zero(ops, *operands), _finite_beside_zero(ops, *operands[::-1])
        )
    rule = ELEMENTWISE[name]
    if kind == "bool" or rule.dtype is BOOL or name in _AS_THEY_ARE or (name == "multiply" and not guarded):
        return ops.elementwise(name, *operands)
    if not any(rule.partials):
        return ops.elementwise(name, *map(ops.stop_gradient, operands))
    if rule.selects:
        a, b = operands
        wins = ops.elementwise("less", *((a, b) if name == "maximum" else (b, a)))
        return ops.elementwise("where", ops.elementwise("logical_or", wins, ops.elementwise("not_equal", b, b)), b, a)
    value = partial(_first, ops) if name == "straight_through" else partial(ops.elementwise, name)
    return ops.with_slopes(value, [each and partial(_slope, ops, each) for each in rule.partials], *operands)


def number_like(ops: Ops, x: Tensor, number: float) -> Tensor:
    return ops.constant(np.asarray(number), ops.dtype(x))


def is_finite(ops: Ops, x: Tensor) -> Tensor:
    return ops.elementwise("less", ops.elementwise("absolute", ops.stop_gradient(x)), number_like(ops, x, np.inf))


def _finite_beside_zero(ops: Ops, x: Tensor, other: Tensor) -> Tensor:
    zero = number_like(ops, x, 0)
    stays = ops.elementwise("logical_or", is_finite(ops, x), ops.elementwise("not_equal", other, zero))
    return ops.elementwise("where", stays, x, zero)


def _first(ops: Ops, a: Tensor, b: Tensor) -> Tensor:
    """The value of `a`, spelt so that even the framework's own derivative goes to `b`."""
    nothing = ops.elementwise("subtract", ops.stop_gradient(b), b)
    a = ops.stop_gradient(a)
    return ops.elementwise("where", is_finite(ops, b), ops.elementwise("subtract", a, nothing), a)


def _on_integers(ops: Ops, name: str, *operands: Tensor) -> Tensor:
    """A masked iteration may divide by zero, which NumPy allows and the frameworks do not."""
    if name not in ("floor_divide", "remainder", "power", "floor", "ceil", "rint"):
        return ops.elementwise(name, *operands)
    if len(operands) == 1:
        return operands[0]
    (a, b), (zero, one) = operands, (ops.constant(np.asarray(number), INT) for number in (0, 1))
    if name == "power":
        return ops.elementwise(name, a, ops.elementwise("maximum", b, zero))
    by_zero = ops.elementwise("equal", b, zero)
    return ops.elementwise("where", by_zero, zero, ops.elementwise(name, a, ops.elementwise("where", by_zero, one, b)))


def _slope(ops: Ops, rule: Callable[..., Any], *tensors: Tensor) -> Tensor:
    """Slopes are made of guarded ops too, so that a second derivative leaks no NaN either."""

    def primitive(name: str, *operands: Tensor) -> Tensor:
        return apply(ops, name, "bool" if name.startswith("logical") else "float", *operands)

    return Namespace(primitive, partial(number_like, ops, tensors[0])).evaluate(rule, *tensors)
