"""Whether a program can run on a framework whose floats and integers have 32 bits."""

import math

import numpy as np

from gradmend.compiler.backends.framework import dialect
from gradmend.compiler.backends.framework.reductions import WIDEST_INT
from gradmend.compiler.ir.graph import Graph, Op, Value
from gradmend.compiler.ir.types import FLOAT64

LARGEST_INT32 = 2**31 - 1
# What bounds a position or a size. The frameworks' own indices have 32 bits.
_LARGEST_SIZE = 2**24
_POSITIONS = {"size", "iota", "argsort", "argreduce", "claims"}
_NO_LARGER = dialect.MOVES | {"where", "maximum", "minimum", "negative", "absolute", "sign", "floor", "ceil", "rint"}
_NO_LARGER |= {"floor_divide", "remainder", "right_shift", "bitwise_and", "stop_gradient"}


def needs_64_bits(program: Graph) -> bool:
    bounds: dict[Value, float] = dict.fromkeys(program.inputs, LARGEST_INT32)
    bounds |= dict.fromkeys(program.sizes, _LARGEST_SIZE)
    values = [*program.inputs, *(result for op in dialect.all_ops(program) for result in op.results)]
    if any(value.dtype == FLOAT64 for value in values):
        return True
    for op in dialect.all_ops(program):
        for result in (each for each in op.results if each.kind == "int"):
            bounds[result] = _bound(op, [bounds.get(x, math.inf) for x in op.operands if x.kind == "int"])
        if "body" in op.params:
            inputs = op.params["body"].inputs
            given = [_LARGEST_SIZE] if op.name == "loop" else []
            bounds |= zip(inputs, [*given, *(bounds.get(x, math.inf) for x in op.operands)], strict=True)
    return any(bounds.get(value, 0) > LARGEST_INT32 for value in values if value.kind == "int")


def _bound(op: Op, operands: list[float]) -> float:
    """On the magnitude of an integer result."""
    if op.name == "const":
        magnitudes = np.abs(op.params["value"])
        return float(magnitudes[magnitudes != WIDEST_INT].max(initial=0))
    if op.name in _POSITIONS:
        size = op.params.get("size") if op.name == "iota" else None
        return size if isinstance(size, int) else _LARGEST_SIZE
    if op.name == "to_int":
        return 1 if op.operands[0].kind == "bool" else math.inf
    if op.name in ("add", "subtract") or op.params.get("add"):
        return sum(operands) * (dialect.volume(op.operands[1].shape) if op.name == "put" else 1)
    if op.name == "multiply":
        return math.prod(operands)
    if op.name in ("reduce", "scan") and op.params["how"] != "prod":
        return operands[0] * (dialect.volume(op.operands[0].shape) if op.params["how"] == "sum" else 1)
    if op.name == "call":
        return LARGEST_INT32
    return max(operands) if op.name in _NO_LARGER else math.inf
