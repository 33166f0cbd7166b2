"""Arithmetic on float scalars without NumPy, because loops over elements spend their time here.

Whatever is unusual (arrays, integers, a zero divisor, an overflow) is left to the general operators.
"""

from __future__ import annotations

import math
import operator
from abc import abstractmethod
from collections.abc import Callable
from ctypes import c_float
from typing import Any

import numpy as np

from gradmend.compiler.backends.python.tape import Tape
from gradmend.compiler.frontend.array import Array
from gradmend.compiler.frontend.dialect import combined, is_mutable_scalar
from gradmend.compiler.ir.types import BOOL, FLOAT32, FLOAT64, DType

# Two numbers in; the result and its slope against each out.
Rule = Callable[[float, float], tuple[float, float, float]]
_NUMPY_NUMBERS = {np.float64: FLOAT64, np.float32: FLOAT32, np.int64: FLOAT64}
_UNUSUAL = (None, 0, None)


def is_native(dtype: DType) -> bool:
    return dtype is FLOAT32 or dtype is FLOAT64


def operand(value: Any, tape: Tape) -> tuple[Any, int, DType | None]:
    """The number and slot of a scalar, and its float dtype unless it is Python's. The number is None for all else."""
    kind = type(value)
    if kind is float or kind is int:
        return value, 0, None
    if kind in _NUMPY_NUMBERS:
        return float(value), 0, _NUMPY_NUMBERS[kind]
    if kind.__base__ is Arithmetic and value._tape is tape and is_native(value.dtype):
        return value._number, value._slot, None if value.weak else value.dtype
    return _UNUSUAL


def _promoted(first: Arithmetic, b: float, dtype: DType | None) -> tuple[float, float, DType | None]:
    """Both numbers in the precision of the result, and its dtype unless it is a Python number."""
    a = first._number
    if first.weak:
        return c_float(a).value if dtype is FLOAT32 else a, b, dtype
    if dtype is None:
        return a, c_float(b).value if first.dtype is FLOAT32 else b, first.dtype
    return a, b, dtype if dtype is first.dtype else FLOAT64


def _power(a: float, b: float) -> tuple[float, float, float]:
    y = math.pow(a, b)
    return y, b * math.pow(a, b - 1), y * math.log(a) if a > 0 else math.nan if a else 0.0


def unviewed(value: Any) -> Any:
    """A tensor's scalar as NumPy's."""
    is_scalar = type(value).__base__ is Arithmetic and value.dialect is not None and not value.shape
    return value._copied() if is_scalar else value


def _on_tensors(quick: Callable[[Arithmetic, Any], Any], name: str, first: Arithmetic, other: Any) -> Any:
    """An operator with a tensor on either side. `quick` serves where both are float scalars."""
    a, b, in_place = unviewed(first), unviewed(other), name.startswith("__i")
    if type(a._number) is not float or type(operand(b, a._tape)[0]) not in (int, float):
        return first._in_place(name, other) if in_place else getattr(Array, name)(first, other)
    dialect = combined(first.dialect, getattr(other, "dialect", None))
    result = quick(a, b.item() if isinstance(b, np.generic) and dialect and dialect.is_certain else b)
    result.dialect = dialect
    return first._updated(result) if in_place and is_mutable_scalar(first) else result


def _binary(name: str, rule: Rule) -> Callable[[Arithmetic, Any], Any]:
    in_place = name.startswith("__i")

    def method(self: Arithmetic, other: Any) -> Any:
        tape = self._tape
        if self.dialect is not None or (type(other) is type(self) and other.dialect is not None):
            return _on_tensors(method, name, self, other)
        if type(self._number) is float and is_native(self.dtype):
            b, other_slot, dtype = operand(other, tape)
            if b is not None:
                try:
                    a, b, dtype = _promoted(self, b, dtype)
                    y, da, db = rule(a, b)
                except (ArithmeticError, ValueError):
                    return getattr(Array, name)(self, other)
                slot = 0
                if self._slot or other_slot:
                    slot = tape.slots = tape.slots + 1
                    tape.steps.append((None, slot, self._slot, da, other_slot, db))
                if dtype is FLOAT32:
                    return type(self)(tape, c_float(y).value, slot, FLOAT32, False)
                return type(self)(tape, y, slot, FLOAT64, dtype is None)
        return self._in_place(name, other) if in_place else getattr(Array, name)(self, other)

    return method


def _comparison(compare: Callable[[Any, Any], bool]) -> Callable[[Arithmetic, Any], Any]:
    def method(self: Arithmetic, other: Any) -> Any:
        if self.dialect is not None or (type(other) is type(self) and other.dialect is not None):
            return _on_tensors(method, f"__{compare.__name__}__", self, other)
        if type(self._number) is float and is_native(self.dtype):
            b, _, dtype = operand(other, self._tape)
            if b is not None:
                a, b, dtype = _promoted(self, b, dtype)
                return type(self)(self._tape, compare(a, b), 0, BOOL, dtype is None)
        return getattr(Array, f"__{compare.__name__}__")(self, other)

    return method


def _sum(a: float, b: float) -> tuple[float, float, float]:
    return a + b, 1.0, 1.0


def _difference(a: float, b: float) -> tuple[float, float, float]:
    return a - b, 1.0, -1.0


def _product(a: float, b: float) -> tuple[float, float, float]:
    return a * b, b, a


def _quotient(a: float, b: float) -> tuple[float, float, float]:
    return a / b, 1.0 / b, -(a / b) / b


class Arithmetic(Array):
    """The scalar half of `Recorded`. `_number` is None once the values live in a block."""

    shape = ()
    _number: Any = None
    _slot = 0

    def __init__(self, tape: Tape, number: Any, slot: int, dtype: np.dtype[Any], weak: bool) -> None:
        self._tape = tape
        self._number = number
        self._slot = slot
        self.dtype = dtype
        self.weak = weak

    @abstractmethod
    def _in_place(self, name: str, other: Any) -> Any: ...

    @abstractmethod
    def _updated(self, result: Any) -> Any:
        """The end of an in-place operator on a mutable tensor with no axes."""

    def _mapped(self, y: float, slope: float, weak: bool) -> Any:
        """A function of this float scalar, given its value and slope."""
        tape, slot = self._tape, 0
        if self._slot:
            slot = tape.slots = tape.slots + 1
            tape.steps.append((None, slot, self._slot, slope, 0, 0.0))
        return type(self)(tape, y, slot, FLOAT64 if weak else self.dtype, weak)

    def __neg__(self) -> Any:
        if type(self._number) is not float:
            return super().__neg__()
        return self._mapped(-self._number, -1.0, self.weak)._in_dialect(self.dialect)

    def __abs__(self) -> Any:
        x = self._number
        if type(x) is not float or x != x:
            return super().__abs__()
        return self._mapped(abs(x), float((x > 0) - (x < 0)), self.weak)._in_dialect(self.dialect)

    __add__ = _binary("__add__", _sum)
    __radd__ = _binary("__radd__", _sum)
    __iadd__ = _binary("__iadd__", _sum)
    __sub__ = _binary("__sub__", _difference)
    __rsub__ = _binary("__rsub__", lambda a, b: (b - a, -1.0, 1.0))
    __isub__ = _binary("__isub__", _difference)
    __mul__ = _binary("__mul__", _product)
    __rmul__ = _binary("__rmul__", _product)
    __imul__ = _binary("__imul__", _product)
    __truediv__ = _binary("__truediv__", _quotient)
    __rtruediv__ = _binary("__rtruediv__", lambda a, b: (b / a, -(b / a) / a, 1.0 / a))
    __itruediv__ = _binary("__itruediv__", _quotient)
    __pow__ = _binary("__pow__", _power)
    __ipow__ = _binary("__ipow__", _power)
    __lt__ = _comparison(operator.lt)
    __le__ = _comparison(operator.le)
    __gt__ = _comparison(operator.gt)
    __ge__ = _comparison(operator.ge)
    __eq__ = _comparison(operator.eq)
    __ne__ = _comparison(operator.ne)


# The common functions of one float: the value, and the slope given the operand and the value.
_FUNCTIONS: dict[str, Callable[[float, float], float]] = {
    "exp": lambda x, y: y,
    "log": lambda x, y: 1.0 / x,
    "sqrt": lambda x, y: 0.5 / y,
    "sin": lambda x, y: math.cos(x),
    "cos": lambda x, y: -math.sin(x),
    "tanh": lambda x, y: 1.0 - y * y,
}
_SHORTCUTS = {
    id(getattr(module, name)): (getattr(math, name), slope, module is math)
    for name, slope in _FUNCTIONS.items()
    for module in (math, np)
}


def with_shortcut(function: Callable[..., Any], general: Callable[..., Any]) -> Callable[..., Any]:
    if id(function) not in _SHORTCUTS:
        return general
    value, slope, weak = _SHORTCUTS[id(function)]

    def call(*args: Any, **kwargs: Any) -> Any:
        x = unviewed(args[0]) if len(args) == 1 and not kwargs else None
        if isinstance(x, Arithmetic) and type(x._number) is float and is_native(x.dtype):
            try:
                y = value(x._number)
                rounded = c_float(y).value if x.dtype is FLOAT32 and not weak else y
                return x._mapped(rounded, slope(x._number, y), weak)
            except (ArithmeticError, ValueError):
                pass
        return general(*args, **kwargs)

    return call
