"""Python's integers have no limit and a graph's have 64 bits. A call that would outgrow them runs as Python."""

from __future__ import annotations

import math
from typing import Any

from gradmend.compiler.frontend.library import asarray
from gradmend.compiler.frontend.library.values import as_kind
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.ir.graph import Value
from gradmend.compiler.ir.sizes import Dim, Sym, values_in

_LIMIT, _MESSAGE = 2**63 - 1, "an integer outgrows 64 bits"
# A little less, for an estimate in single precision.
_ROUGH_LIMIT = 0.999 * _LIMIT
# Arithmetic on indices stays below these, and is spared the check.
_SMALL_FACTOR, _SMALL_EXPONENT = 2**20, {"pow": 3, "lshift": 20}
_ESTIMATES = {"mul": lambda a, b: a * b, "pow": lambda a, b: a**b, "lshift": lambda a, b: a * 2.0**b}


def _is_a_variable(value: Value) -> bool:
    """One that a loop or branch assigns, as a running product is, or that may stand for one."""
    op = builder().definitions.get(value)
    is_assigned = op is not None and op.name == "load" and not op.operands[0].shape
    return value.high is None and (is_assigned or value in builder().abbreviations)


def _may_be_large(number: Dim) -> bool:
    return abs(number) > _SMALL_FACTOR if isinstance(number, int) else any(map(_is_a_variable, values_in(number)))


def _highest_exponent(name: str, base: int) -> int:
    if name == "lshift":
        return 63 - abs(base).bit_length()
    return int(math.log(_ROUGH_LIMIT, abs(base)))


def require_fit(name: str, a: Any, b: Any) -> None:
    """For the operator `name`. Sums are not checked, since that would cost every counter its lanes."""
    if name not in _ESTIMATES or not {type(a), type(b)} <= {int, Sym} or Sym not in (type(a), type(b)):
        return
    if name == "mul" or (isinstance(b, int) and b <= _SMALL_EXPONENT[name]):
        if a in (0, 1, -1) or b in (0, 1, -1) or not (_may_be_large(a) or _may_be_large(b)):
            return
    elif isinstance(a, int):
        if abs(a) > (name == "pow"):
            builder().require_at_most(b, _highest_exponent(name, a), OverflowError, _MESSAGE, assumed=True)
        return
    estimate = _ESTIMATES[name](*(asarray(as_kind(each, "f")) for each in (a, b)))
    builder().require(abs(estimate) < _ROUGH_LIMIT, OverflowError, _MESSAGE, assumed=True)
