"""Runs a graph in NumPy, one op at a time, to test capture apart from any route."""

import numpy as np

from gradmend.compiler.ir import sizes
from gradmend.compiler.ir.graph import Loop, Op, Span
from gradmend.compiler.ir.ops.structural import compute
from gradmend.compiler.ir.verifier import verify


def evaluate(graph, arrays, extents):
    verify(graph)
    given = zip(graph.sizes + graph.inputs, [*extents, *arrays], strict=True)
    values = {value: np.asarray(array, value.dtype) for value, array in given}

    def settled(item):
        if isinstance(item, tuple):
            return Span(*map(settled, item)) if isinstance(item, Span) else tuple(map(settled, item))
        return sizes.evaluate(item, lambda value: int(values[value]), sizes.TERMS)

    def run_op(op):
        params = {name: settled(item) for name, item in op.params.items()}
        operands = [values[operand] for operand in op.operands]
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
