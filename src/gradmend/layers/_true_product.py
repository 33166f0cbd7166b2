"""Proves that a function is nothing but the product of its two matrices, so that a convolution need not unroll."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradmend.compiler.backends.framework.plan import plan_for
from gradmend.compiler.frontend.tracing import Facts, Request, capture


def is_true_product(matmul: Callable[..., Any], terms: int, units: int) -> bool:
    """Whether `matmul`, for any number of rows, compiles to one contraction of its arguments and nothing else."""
    inputs, kernel = np.zeros((2, terms), np.float32), np.zeros((terms, units), np.float32)
    try:
        captured = capture(Request(matmul, (inputs, kernel), {}, [(0,), ()]), Facts())
        captured.effects.undo()
        program = plan_for(captured.graph, [None] * len(captured.graph.sizes)).program
    except Exception:  # The general path runs it, and reports any fault.
        return False
    if list(map(id, captured.sources)) != [id(inputs), id(kernel)] or len(program.body) != 1:
        return False
    op: Any = program.body[0]
    if op.name != "contract" or list(op.results) != list(program.outputs) or set(op.operands) != set(program.inputs):
        return False
    *given, wanted = op.params["spec"].replace("->", ",").split(",")
    left, right = (given[op.operands.index(value)] for value in program.inputs)
    return len(left) == len(right) == 2 and left[1] == right[0] and wanted == left[0] + right[1]
