"""Writes statements, folding what is known already."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from gradmend.compiler.backends.loops.statements import (
    Alloc,
    Block,
    Call,
    Check,
    For,
    If,
    Let,
    Load,
    Memory,
    Position,
    Scalar,
    Statement,
    Store,
    dtype_of,
    literal,
    loop_index,
    typed,
    use,
)
from gradmend.compiler.ir import sizes
from gradmend.compiler.ir.graph import Value
from gradmend.compiler.ir.ops.elementwise import ELEMENTWISE, result_dtype
from gradmend.compiler.ir.sizes import Dim, Shape, at_most, symbol, terms_of
from gradmend.compiler.ir.types import BOOL, CASTS, FLOAT32, INT, DType

_ON_BOOLS = {
    "add": "logical_or",
    "maximum": "logical_or",
    "bitwise_or": "logical_or",
    "multiply": "logical_and",
    "minimum": "logical_and",
    "bitwise_and": "logical_and",
    "bitwise_xor": "not_equal",
}
_SAME_ON_INTEGERS = {"floor", "ceil", "rint", "stop_gradient", "straight_through"}
_LARGEST_POLYNOMIAL = 12


def _is(scalar: Scalar, number: float) -> bool:
    return isinstance(scalar, float) and scalar == number


def _ordered(a: Dim, b: Dim) -> bool | None:
    return True if at_most(a, b) else False if at_most(b + 1, a) else None


def _equal(a: Dim, b: Dim) -> bool | None:
    return True if a == b else False if at_most(a + 1, b) or at_most(b + 1, a) else None


def _divides(rule: Callable[[Dim, Dim], Dim]) -> Callable[[Dim, Dim], Dim | None]:
    return lambda a, b: rule(a, b) if isinstance(b, int) and b > 0 else None


# Each rule gives None where it has nothing to say.
_INTEGER_RULES: dict[str, Callable[..., Any]] = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "negative": lambda a: -a,
    "floor_divide": _divides(sizes.floor_divide),
    "remainder": _divides(sizes.remainder),
    "minimum": lambda a, b: a if at_most(a, b) else b if at_most(b, a) else None,
    "maximum": lambda a, b: b if at_most(a, b) else a if at_most(b, a) else None,
    "less": lambda a, b: _ordered(a + 1, b),
    "less_equal": _ordered,
    "equal": _equal,
    "not_equal": lambda a, b: None if (same := _equal(a, b)) is None else not same,
}

# Floats are folded only where the result is exact in either precision.
_RULES: dict[str, Callable[..., Any]] = {
    "where": lambda c, a, b: a if c is True or a is b else b if c is False else None,
    "logical_not": lambda a: not a if isinstance(a, bool) else None,
    "logical_and": lambda a, b: b if a is True or b is False else a if b is True or a is False else None,
    "logical_or": lambda a, b: b if a is False or b is True else a if b is False or a is True else None,
    "multiply": lambda a, b: b if _is(a, 1) else a if _is(b, 1) else None,
    "divide": lambda a, b: a if _is(b, 1) else None,
    "negative": lambda a: -a if isinstance(a, float) else None,
    "stop_gradient": lambda a: a if isinstance(a, float) else None,
    "to_int": lambda a: int(a) if isinstance(a, bool) else None,
    **dict.fromkeys(("to_float32", "to_float64"), lambda a: float(a) if isinstance(a, (int, float)) else None),
}


def _is_modest(scalar: Any) -> bool:
    """Hashes and other long integer sums would swell as polynomials, or wrap round."""
    if scalar is None or dtype_of(scalar) != INT:
        return True
    if sizes.intricacy(scalar) > sizes.INTRICATE:
        return False
    terms = terms_of(scalar)
    return len(terms) <= _LARGEST_POLYNOMIAL and all(len(m) <= 4 and abs(f) < 2**40 for m, f in terms.items())


class Builder:
    def __init__(self) -> None:
        self.block: Block = []
        # The float32 that each float64 was converted from.
        self._widened: dict[Scalar, Scalar] = {}
        self._negated: dict[Scalar, Scalar] = {}

    def emit(self, statement: Statement) -> None:
        self.block.append(statement)

    def op(self, name: str, *args: Any) -> Any:
        dtype = dtype_of(*args)
        args = tuple(typed(arg, dtype) for arg in args)
        if dtype == BOOL:
            name = _ON_BOOLS.get(name, name)
        if name == CASTS[dtype] or (dtype.kind != "f" and name in _SAME_ON_INTEGERS):
            return args[0]
        if name == "to_float32" and isinstance(args[0], Value) and args[0] in self._widened:
            return self._widened[args[0]]
        rule = _INTEGER_RULES.get(name) if dtype == INT else None
        rule = rule or _RULES.get(name)
        folded = rule(*args) if rule else self._rewritten(name, *args)
        wanted = result_dtype(name, dtype) if name in ELEMENTWISE else dtype
        if folded is not None and _is_modest(folded):
            return typed(folded, wanted)
        result = self._let(name, args, wanted)
        if name == "to_float64" and dtype == FLOAT32:
            self._widened[result] = args[0]
        if name == "negative" and dtype.kind == "f":
            self._negated[result] = args[0]
        return result

    def _rewritten(self, name: str, *args: Any) -> Any:
        if name == "power" and isinstance(args[1], (int, float)):
            return self._power(*args)
        if name in ("scale", "strong_multiply") and (_is(args[0], 0) or _is(args[1], 0)):
            return 0.0
        if name in ("scale", "times_sign") and isinstance(args[0], Value) and args[0] in self._negated:
            # Outside, the sign costs nothing, since it joins the addition that follows.
            return self.op("negative", self.op(name, self._negated[args[0]], args[1]))
        if name == "scale" and _is(args[1], -1):
            return self.op("negative", args[0])
        if name in ("scale", "strong_multiply") and isinstance(args[1], float) and math.isfinite(args[1]):
            return self.op("multiply", *args)
        return None

    def _power(self, base: Scalar, exponent: float) -> Any:
        if exponent == 0.5:
            return self.op("sqrt", base)
        if exponent == 0:
            return literal(1, dtype_of(base))
        if exponent in (-0.5, -1, -2) and isinstance(exponent, float):
            return self.op("divide", 1.0, self._power(base, -exponent))
        most = 3.5 if dtype_of(base) == FLOAT32 else 16
        if isinstance(exponent, float) and abs(exponent) <= most and (2 * exponent).is_integer():
            if exponent < 0:
                return self._power(self.op("divide", 1.0, base), -exponent)
            if not exponent.is_integer():
                return self.op("multiply", self._power(base, exponent - 0.5), self.op("sqrt", base))
        if exponent not in range(1, 17):
            return None
        if exponent == 1:
            return base
        half = self._power(base, exponent // 2)
        square = self.op("multiply", half, half)
        return self.op("multiply", square, base) if exponent % 2 else square

    def _let(self, name: str, args: tuple[Scalar, ...], dtype: DType) -> Scalar:
        out = Value((), dtype)
        self.emit(Let(out, name, args))
        return use(out)

    def alloc(self, memory: Memory) -> Memory:
        self.emit(Alloc(memory))
        return memory

    def cell(self, value: Scalar, narrow: bool = False) -> Memory:
        memory = self.alloc(Memory(dtype_of(value), narrow=narrow))
        self.store(memory, (), value)
        return memory

    def load(self, memory: Memory, at: Position = (), low: int | None = None) -> Any:
        out = Value((), memory.dtype, low)
        self.emit(Load(out, memory, at))
        return use(out)

    def store(self, memory: Memory, at: Position, value: Scalar, add: bool = False) -> None:
        self.emit(Store(memory, at, typed(value, memory.dtype), add))

    def check(self, holds: Scalar, code: int) -> None:
        if holds is not True:
            self.emit(Check(holds, code))

    def call(
        self, number: int, operands: Sequence[Memory], types: Sequence[tuple[Shape, DType]], **traits: bool
    ) -> tuple[Memory, ...]:
        """Python cannot reach a cell, so a result with no axes gets one."""
        results = tuple(self.alloc(Memory(dtype, shape or (1,))) for shape, dtype in types)
        self.emit(Call(number, tuple(operands), results, **traits))
        return results

    def array(self, shape: Shape, dtype: DType, element: Callable[[Position], Scalar]) -> Memory:
        """A fresh operand for a call."""
        memory = self.alloc(Memory(dtype, shape or (1,)))
        self.fill(memory, lambda at: element(at[: len(shape)]))
        return memory

    def fill(self, memory: Memory, element: Callable[[Position], Scalar]) -> None:
        with self.loops(memory.shape) as at:
            self.store(memory, at, element(at))

    def clear(self, memory: Memory) -> None:
        self.fill(memory, lambda _: literal(0, memory.dtype))

    @contextmanager
    def aside(self) -> Iterator[Block]:
        """Collects statements in a block of their own, which the caller places."""
        outer, self.block = self.block, []
        try:
            yield self.block
        finally:
            self.block = outer

    @contextmanager
    def loop(self, count: Dim | None, running: Memory | None = None, threaded: bool = False) -> Iterator[Dim]:
        index = loop_index(count)
        with self.aside() as body:
            yield 0 if count == 1 else symbol(index)
        self.emit(For(index, count, body, running, threaded=threaded))

    @contextmanager
    def loops(self, shape: Shape) -> Iterator[Position]:
        with ExitStack() as stack:
            yield tuple(0 if size == 1 else stack.enter_context(self.loop(size)) for size in shape)

    @contextmanager
    def when(self, condition: Scalar) -> Iterator[None]:
        with self.aside() as then:
            yield
        self.emit(If(condition, then, []))
