"""Checks the invariants that `graph.py` states. A graph that breaks one is a fault of whichever pass made it."""

from gradmend.compiler.ir.graph import Block, Graph, Loop, Op, Value, blocks_of, reads
from gradmend.compiler.ir.ops.structural import result_types

_TAKE_A_BUFFER = {"load", "gather", "store", "scatter"}


def verify(graph: Graph) -> None:
    """Raises `AssertionError`."""
    visible = _verify_block(graph.body, {*graph.sizes, *graph.inputs}, set())
    for output in graph.outputs:
        assert output in visible and not output.is_buffer, f"the output {output} is a buffer, or is not defined"


def _verify_block(block: Block, outside: set[Value], defined: set[Value]) -> set[Value]:
    """Gives the values that are visible at its end."""
    visible = set(outside)
    for node in block:
        assert visible.issuperset(reads(node)), f"{node.site}: a value is used where it is not defined"
        made = node.results if isinstance(node, Op) else (node.index,) if isinstance(node, Loop) else ()
        assert defined.isdisjoint(made), f"{node.site}: a value is defined twice"
        defined.update(made)
        if isinstance(node, Op):
            _verify_types(node)
            visible.update(made)
        for inner in blocks_of(node):
            _verify_block(inner, visible.union(made), defined)
    return visible


def _verify_types(op: Op) -> None:
    where = f"{op.site}: `{op.name}`"
    plain = op.operands[op.name in _TAKE_A_BUFFER :]
    assert not any(operand.is_buffer for operand in plain), f"{where} reads a buffer directly"
    if op.name == "call":
        return
    precisions = {operand.dtype for operand in op.operands if operand.kind == "float"}
    assert len(precisions) < 2, f"{where} mixes precisions"
    wanted = [(len(shape), dtype) for shape, dtype in result_types(op.name, op.operands, op.params)]
    assert [(len(result.shape), result.dtype) for result in op.results] == wanted, f"{where} has the wrong results"
