"""Runs a graph in NumPy, one op at a time, to test capture apart from any route."""

import numpy as np

from gradmend.compiler.ir import sizes
from gradmend.compiler.ir.graph import Loop, Op, Span, blocks_of, reads
from gradmend.compiler.ir.ops.structural import compute


def assert_scoped(block, defined):
    """Every value is defined before its use, in the same block or one around it."""
    defined = set(defined)
    for node in block:
        assert defined.issuperset(reads(node)), f"{node} reads a value that is out of scope"
        defined.update(getattr(node, "results", ()))
        for inner in blocks_of(node):
            assert_scoped(inner, defined | {getattr(node, "index", None)})
    return defined


def evaluate(graph, arrays, extents):
    assert assert_scoped(graph.body, graph.sizes + graph.inputs).issuperset(graph.outputs)
    given = zip(graph.sizes + graph.inputs, [*extents, *arrays], strict=True)
    values = {value: np.asarray(array, value.dtype) for value, array in given}

    def settled(item):
        if isinstance(item, tuple):
            return Span(*map(settled, item)) if isinstance(item, Span) else tuple(map(settled, item))
        return sizes.evaluate(item, lambda value: int(values[value]), sizes.TERMS)

    def run_op(op):
        params = {name: settled(item) for name, item in op.params.items()}
        operands = [values[operand] for operand in op.operands]
        floats = {operand.dtype for operand in op.operands if operand.kind == "float"}
        assert len(floats) < 2, f"{op.name} mixes precisions"
        for entry, size in zip(params.get("index", ()), operands[0].shape if operands else (), strict=False):
            start, step, count = entry if isinstance(entry, Span) else (entry, 1, 1)
            assert not count or (0 <= start < size and 0 <= start + step * (count - 1) < size), "unchecked index"
        for result, array in zip(op.results, compute(op.name, operands, params), strict=True):
            assert array.shape == settled(result.shape), f"{op.name} has the wrong shape"
            assert array.dtype == result.dtype, f"{op.name} has the wrong dtype"
            values[result] = array

    def run(block):
        for node in block:
            if isinstance(node, Op):
                run_op(node)
            elif isinstance(node, Loop):
                step, count = 0, settled(node.count)
                assert count is None or count >= 0
                while (count is None or step < count) and (node.running is None or values[node.running]):
                    values[node.index] = np.asarray(step)
                    run(node.body)
                    step += 1
            else:
                run(node.then if values[node.condition] else node.otherwise)

    with np.errstate(all="ignore"):
        run(graph.body)
    return [values[output] for output in graph.outputs]
