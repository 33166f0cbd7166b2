"""Finds the contractions whose results may be dropped. A zero cotangent times their infinite operand is NaN."""

from gradmend.compiler.backends.framework import dialect
from gradmend.compiler.ir.graph import Graph, Op, Value
from gradmend.compiler.ir.ops.elementwise import ELEMENTWISE


def drops(op: Op) -> bool:
    if op.name == "call":
        return bool(op.params.get("may_drop", True))
    selects = op.name in ELEMENTWISE and ELEMENTWISE[op.name].selects
    is_pick = op.name in ("load", "take", "gather") and dialect.volume(op.result.shape) < dialect.volume(
        op.operands[0].shape
    )
    return selects or is_pick or op.params.get("how") in ("max", "min")


def droppable(program: Graph) -> set[Op]:
    found: set[Op] = set()
    _follow(program, {}, found)
    return found


def _follow(program: Graph, behind: dict[Value, set[Op]], found: set[Op]) -> None:
    """`behind` has the contractions that each float is computed from."""
    for op in dialect.ops_of(program):
        sources = set().union(*(behind.get(operand, ()) for operand in op.operands))
        if body := op.params.get("body"):
            behind.update(dict.fromkeys(body.inputs, sources))
            _follow(body, behind, found)
            sources = sources.union(*(behind.get(output, ()) for output in body.outputs))
        if op.name == "contract":
            sources = sources | {op}
        elif drops(op) and any(result.kind == "float" for result in op.results):
            found |= sources
        behind.update({result: sources for result in op.results if result.kind == "float"})
