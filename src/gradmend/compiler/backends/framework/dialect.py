"""The form that frameworks run: the IR with no buffers and no branches, and with loops as single ops.

It has the IR's primitives, less `alloc`, `store`, `gather` and `scatter`, plus those below and two with a body:

- `loop` takes the carried values, then the arrays that give it a row for each step. Its `body` takes the
  step's number, the carried values and those rows; it gives the carried values, then rows to be stacked.
  With `stops`, the first carried value says whether to go on. `count` bounds the steps, or is None.
- `fused` is a `body` of elementwise ops that ends in one reduction, to be run with no full intermediate.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gradmend.compiler.ir import sizes
from gradmend.compiler.ir.graph import Graph, Op, Value, reads
from gradmend.compiler.ir.ops import structural
from gradmend.compiler.ir.ops.structural import Structural, Types
from gradmend.compiler.ir.sizes import Shape
from gradmend.compiler.ir.types import INT

# Stands in for a size that is not known yet, where only an estimate is wanted.
_TYPICAL_SIZE = 128


def _put(x: np.ndarray, values: np.ndarray, index: np.ndarray, axis: int, add: bool) -> np.ndarray:
    changed = x.copy()
    place: Any = (*[slice(None)] * axis, index)
    if add:
        np.add.at(changed, place, values)
    else:
        changed[place] = values
    return changed


def _claims(index: np.ndarray, size: int) -> np.ndarray:
    last = np.full(size, -1)
    np.maximum.at(last, index, np.arange(len(index)))
    return last


EXTRA: dict[str, Structural] = {
    # `np.take`, with indices that are in range.
    "take": Structural(lambda x, index, axis: [(x.shape[:axis] + index.shape + x.shape[axis + 1 :], x.dtype)], np.take),
    # Its reverse, for a vector of indices. Without `add`, none repeats.
    "put": Structural(lambda x, values, index, axis, add: [(x.shape, x.dtype)], _put),
    # For each of `size` slots, the last place in a vector of indices that names it, or -1.
    "claims": Structural(lambda index, size: [((size,), INT)], _claims),
}

# These only move elements. So does a `where` with a constant condition.
MOVES = frozenset({"load", "reshape", "transpose", "broadcast", "concatenate", "take", "put"})


def result_types(name: str, operands: tuple[Value, ...], params: dict[str, Any]) -> Types:
    return EXTRA[name].types(*operands, **params) if name in EXTRA else structural.result_types(name, operands, params)


def compute(name: str, operands: list[np.ndarray], params: dict[str, Any]) -> list[np.ndarray]:
    with np.errstate(all="ignore"):
        if name in EXTRA:
            return [np.asarray(EXTRA[name].numpy(*operands, **params))]
        return structural.compute(name, operands, params)


def is_static(shape: Shape) -> bool:
    return all(isinstance(dim, int) for dim in shape)


def volume(shape: Shape) -> int:
    """The number of elements, estimated where a size is not known."""
    return int(sizes.evaluate(sizes.product(shape), lambda _: _TYPICAL_SIZE, sizes.TERMS))


def needs(op: Op) -> Iterator[Value]:
    """What `op` reads, what its body takes from around it too."""
    yield from reads(op)
    if op.name == "loop":
        yield from op.params["body"].outputs
        for inner in op.params["body"].body:
            yield from needs(inner)


def ops_of(program: Graph) -> list[Op]:
    return [node for node in program.body if isinstance(node, Op)]


def all_ops(program: Graph) -> Iterator[Op]:
    for op in ops_of(program):
        yield op
        if "body" in op.params:
            yield from all_ops(op.params["body"])


def _has_effects(op: Op) -> bool:
    inner = all_ops(op.params["body"]) if "body" in op.params else ()
    return op.name == "require" or any(each.params.get("is_ordered") for each in (op, *inner))


def prune(program: Graph) -> None:
    live, kept = set(program.outputs), []
    for op in reversed(ops_of(program)):
        if _has_effects(op) or not live.isdisjoint(op.results):
            if op.name == "loop":
                prune(op.params["body"])
            live.update(needs(op))
            kept.append(op)
    program.body = [*reversed(kept)]
