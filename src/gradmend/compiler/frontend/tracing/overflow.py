"""Python's integers have no limit and a graph's have 64 bits. A call that would outgrow them runs as Python."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

from gradmend.compiler.frontend.library import asarray
from gradmend.compiler.frontend.library.values import as_kind
from gradmend.compiler.frontend.tracing.builder import LARGEST_FROM_FLOAT, builder
from gradmend.compiler.ir.graph import Value
from gradmend.compiler.ir.sizes import Dim, Sym, Term, terms_of

_LIMIT, _MESSAGE = 2**63 - 1, "an integer outgrows 64 bits"
# A little less, for an estimate in floating point.
_ROUGH_LIMIT = 0.999 * _LIMIT
_LARGEST_SIZE = 2**31
# No feasible loop takes a counter out of range by steps this short.
_LONGEST_STEP = 2 * LARGEST_FROM_FLOAT
_ESTIMATES = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "pow": operator.pow,
    "lshift": lambda a, b: a * 2.0**b,
}
_KEEP_INTEGERS = {"add", "subtract", "multiply", "negative", "absolute", "where", "broadcast", "reshape", "concatenate"}
_KEEP_INTEGERS |= {"to_float32", "to_float64", "transpose", "maximum", "minimum"}
POWERS_ARE_INTEGERS = "powers are integers"


def magnitude(dim: Dim) -> float:
    """A bound on the absolute value."""
    b = builder()

    def of_sum(total: Dim) -> float:
        terms = terms_of(total).items()
        return sum(abs(factor) * math.prod(max(of_atom(atom), 1) for atom in atoms) for atoms, factor in terms)

    # Bounds refer to one another, so the paths to an atom can double with each step of an unrolled loop.
    @functools.cache
    def of_atom(atom: Value | Term) -> float:
        if isinstance(atom, Term):
            first, second = of_sum(atom.a), of_sum(atom.b)
            return first if atom.op == "floor_divide" else second if atom.op == "remainder" else max(first, second)
        if atom.low is not None and atom.high is not None:
            return max(of_sum(atom.low), of_sum(atom.high))
        op = b.definitions.get(atom)
        if op is not None and (op.name == "argreduce" or (op.name == "to_int" and op.operands[0].kind == "bool")):
            return _LARGEST_SIZE
        # An input's size, a list's length, or the number of a `while` loop's iteration.
        is_count = atom.low == 0 and atom not in b.abbreviations
        return _LARGEST_SIZE if is_count else LARGEST_FROM_FLOAT if atom in b.from_floats else math.inf

    return of_sum(dim)


def _highest_exponent(name: str, base: int) -> int:
    if name == "lshift":
        return 63 - abs(base).bit_length()
    return int(math.log(_ROUGH_LIMIT, abs(base)))


def _surely_fits(name: str, a: Dim, b: Dim) -> bool:
    first, second = magnitude(a), magnitude(b)
    if name in ("add", "sub"):
        return min(first, second) <= _LONGEST_STEP or first + second < _ROUGH_LIMIT
    if name == "mul":
        return min(first, second) <= 1 or first * second < _ROUGH_LIMIT
    bits = math.log2(max(first, 1))
    return (bits * second if name == "pow" else bits + second) < 62


def require_fit(name: str, a: Any, b: Any) -> None:
    """For the operator `name`. Counters and arithmetic on indices need no check, which would cost them their lanes."""
    if name not in _ESTIMATES or not {type(a), type(b)} <= {int, Sym} or Sym not in (type(a), type(b)):
        return
    if _surely_fits(name, a, b):
        return
    if name in ("pow", "lshift") and isinstance(a, int):
        if abs(a) > (name == "pow"):
            builder().require_at_most(b, _highest_exponent(name, a), OverflowError, _MESSAGE, assumed=True)
        return
    estimate = _ESTIMATES[name](*(asarray(as_kind(each, "f")) for each in (a, b)))
    builder().require(abs(estimate) < _ROUGH_LIMIT, OverflowError, _MESSAGE, assumed=True)


def power_as_float(base: Any, exponent: Any) -> Any:
    """A power of integers, which is a float if the exponent is negative. None if it can stay an integer."""
    b = builder()
    if type(base) not in (int, Sym) or type(exponent) is not Sym or b.proves(0, exponent):
        return None
    if b.facts.get(POWERS_ARE_INTEGERS):
        b.require_at_most(0, exponent, ValueError, "an integer is raised to a negative power", assumed=True)
        return None
    b.has_float_powers = True
    b.widened_types.add(int)
    result = asarray(as_kind(base, "f")) ** as_kind(exponent, "f")
    most = 2.0**1023 if base == 2 else 2.0**53
    b.require(abs(result) < most, OverflowError, "a power of integers is too large for a float", assumed=True)
    b.may_be_integers.add(result.read())
    return result


def require_floats(initial: Value | None) -> None:
    """Before a write. NumPy would truncate it if the array was made of values that were still integers."""
    b = builder()
    if initial is not None and initial.kind == "float" and b.may_be_integers and _may_be_whole(initial) is True:
        array = b.from_value(initial)
        b.has_caught = True
        b.require((array % 1 != 0).any(), TypeError, "an array that may be of integers is written", assumed=True)


def _may_be_whole(value: Value, depth: int = 12) -> bool | None:
    """None for what is an integer for certain."""
    b = builder()
    op = b.definitions.get(value)
    if value in b.may_be_integers or value.kind != "float":
        return value in b.may_be_integers or None
    if op is None or not depth:
        return False
    if op.name == "const":
        return None if not value.shape and float(op.params["value"]).is_integer() else False
    if op.name not in _KEEP_INTEGERS:
        return False
    found = {_may_be_whole(operand, depth - 1) for operand in op.operands}
    return False if False in found else True in found or None
