"""The shared table of derivatives, evaluated on scalars."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from gradmend.compiler.backends.loops.builder import Builder
from gradmend.compiler.backends.loops.statements import Let, Scalar, dtype_of, typed
from gradmend.compiler.ir.ops.elementwise import ELEMENTWISE
from gradmend.compiler.ir.ops.terms import Namespace
from gradmend.compiler.ir.types import CASTS


def pulled_back(b: Builder, let: Let, operand: int, cotangent: Scalar, finite: Container[Scalar]) -> Any:
    """The share of `cotangent` that goes to one operand. A zero cotangent gives zero, whatever the partial."""
    if let.op in CASTS.values():
        return b.op(CASTS[dtype_of(let.args[0])], cotangent)
    if let.op == "absolute":
        return b.op("times_sign", cotangent, let.args[0])
    if let.op == "divide" and operand == 1:
        # The reciprocal serves both operands, and moves out of a loop that divides by one number.
        slope = b.op("strong_multiply", let.out, b.op("negative", b.op("divide", 1.0, let.args[1])))
        return b.op("scale", cotangent, slope)
    primitive = ELEMENTWISE[let.op]
    rule = primitive.partials[operand]
    assert rule is not None
    partial = typed(Namespace(b.op, float).evaluate(rule, let.out, *let.args), let.out.dtype)
    if primitive.selects:
        return b.op("where", partial, cotangent, 0.0)
    return b.op("multiply" if partial in finite else "scale", cotangent, partial)
