"""Bit operations and common divisors."""

from functools import partial
from typing import Any

import numpy as np

from gradmend.compiler.frontend.engine import bind, engine
from gradmend.compiler.frontend.library import prelude
from gradmend.compiler.frontend.library.arithmetic import less, logical_not, real_operands
from gradmend.compiler.frontend.library.ufuncs import ufunc
from gradmend.compiler.frontend.library.values import (
    UINT,
    Traced,
    asarray,
    broadcast_shapes,
    cast,
    elementwise,
    expanded,
    promoted,
    select,
    typed,
    wrapped,
)


def _integers(name: str, *values: Any) -> tuple[list[Traced], np.dtype[Any]]:
    operands, dtype = promoted(*values)
    if dtype.kind in "fc":
        raise TypeError(f"ufunc '{name}' not supported for the input types")
    return operands, dtype


def _bitwise(name: str, of_bools: str, a: Any, b: Any) -> Traced:
    operands, dtype = _integers(name, a, b)
    return typed(elementwise(of_bools if dtype.kind == "b" else name, *operands), dtype)


ufunc("bitwise_and", 2)(partial(_bitwise, "bitwise_and", "logical_and"))
ufunc("bitwise_or", 2)(partial(_bitwise, "bitwise_or", "logical_or"))
ufunc("bitwise_xor", 2)(partial(_bitwise, "bitwise_xor", "not_equal"))


@ufunc("invert bitwise_not")
def invert(x: Any) -> Traced:
    (x,), dtype = _integers("invert", x)
    return logical_not(x) if dtype.kind == "b" else wrapped(bind("bitwise_xor", x, asarray(-1)), dtype)


def _shift(name: str, a: Any, b: Any) -> Traced:
    (a, b), dtype = real_operands(name, *_integers(name, a, b)[0])
    counts = b._known()
    short = counts is not None and bool(((counts >= 0) & (counts < 64)).all())
    beyond = False if short else less(b, 0) | less(63, b)
    count = b if short else select(beyond, 63, b)
    result = elementwise(name, a, count)
    if name == "right_shift" and dtype == UINT:
        sign_copies = elementwise("left_shift", elementwise(name, asarray(-(2**63)), count), asarray(1))
        result = result & ~sign_copies
    if not short and (name == "left_shift" or dtype == UINT):
        result = select(beyond, 0, result)
    return wrapped(result, dtype) if name == "left_shift" else typed(result, dtype)


ufunc("left_shift", 2)(partial(_shift, "left_shift"))
ufunc("right_shift", 2)(partial(_shift, "right_shift"))


@ufunc()
def gcd(a: Any, b: Any) -> Traced:
    operands, dtype = _integers("gcd", a, b)
    shape = broadcast_shapes(*(x.shape for x in operands))
    a, b = (abs(expanded(cast(x, int), shape)).reshape(-1) for x in operands)
    return cast(engine().call(prelude.euclid, a, b).reshape(shape), dtype)


@ufunc()
def lcm(a: Any, b: Any) -> Traced:
    return abs(a // gcd(a, b) * b)
