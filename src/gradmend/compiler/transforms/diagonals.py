"""A product with `np.diag(v)` scales rows or columns, which takes no sums."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from gradmend.compiler.ir.graph import Block, Op, Value, blocks_of, ops_in
from gradmend.compiler.ir.sizes import Dim
from gradmend.compiler.transforms.writer import Writer

# A smaller product takes less time than the care for infinities.
_FEWEST_ROWS = 32


class _Definitions:
    def __init__(self, block: Block) -> None:
        self._ops: Mapping[Value, Op] = {result: op for op in ops_in(block) for result in op.results}

    def _operands(self, x: Value, name: str) -> tuple[Value, ...] | None:
        op = self._ops.get(x)
        return op.operands if op is not None and op.name == name else None

    def _constant(self, x: Value) -> np.ndarray:
        return np.asarray(self._ops[x].params["value"] if self._operands(x, "const") is not None else np.nan)

    def _is_identity(self, mask: Value, size: Dim) -> bool:
        match self._operands(mask, "equal"):
            case (offsets, zero) if not self._constant(zero).any() and (pair := self._operands(offsets, "subtract")):
                is_column = self._operands(pair[1], "reshape") == pair[:1] and pair[1].shape == (size, 1)
                return is_column and self._operands(pair[0], "iota") is not None
        return isinstance(size, int) and np.array_equal(self._constant(mask), np.eye(size, dtype=bool))

    def diagonal(self, x: Value) -> Value | None:
        """As a row, if `x` has zeros elsewhere."""
        match self._operands(x, "where"), x.shape:
            case (mask, row, zero), (size, other) if size == other and row.shape == (1, size) and x.kind == "float":
                is_large = not isinstance(size, int) or size >= _FEWEST_ROWS
                return row if is_large and not self._constant(zero).any() and self._is_identity(mask, size) else None
        return None


def _scaled(emit: Writer, x: Value, row: Value, axis: int) -> Value:
    """The zeros would have made NaN of the other elements in line with one that is not finite."""
    size, rank = row.shape[1], len(x.shape)
    product = emit("multiply", x, emit.reshape(row, tuple(size if n == axis else 1 for n in range(rank))))
    is_finite = emit("less", emit("absolute", emit("stop_gradient", x)), emit.number(np.inf, x.dtype))
    own = emit("where", is_finite, emit.number(0, x.dtype), emit.number(1, x.dtype))
    count = emit.reshape(emit("reduce", own, how="sum", axes=(axis,)), (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
    return emit(
        "add", product, emit("where", emit("less", own, count), *(emit.number(n, x.dtype) for n in (np.nan, 0)))
    )


def _without_sums(op: Op, definitions: _Definitions) -> Block | None:
    *words, wanted = op.params["spec"].replace("->", ",").split(",")
    for side in (0, 1):
        row, own, other = definitions.diagonal(op.operands[side]), words[side], words[1 - side]
        summed, kept = sorted(own, key=wanted.count) if row is not None else "  "
        letters = other.replace(summed, kept)
        if row is not None and summed in other and kept not in other and sorted(letters) == sorted(wanted):
            emit = Writer(op.site)
            scaled = _scaled(emit, op.operands[1 - side], row, letters.index(kept))
            axes = tuple(map(letters.index, wanted))
            return [*emit.block, Op("transpose", (scaled,), op.results, {"axes": axes}, op.site)]
    return None


def scale_by_diagonals(body: Block) -> bool:
    """In place. Whether there was such a product."""
    if not any(op.name == "contract" for op in ops_in(body)):
        return False
    definitions = _Definitions(body)

    def rewrite(block: Block) -> bool:
        changed, old = False, block.copy()
        block.clear()
        for node in old:
            new = _without_sums(node, definitions) if isinstance(node, Op) and node.name == "contract" else None
            changed |= any([new is not None, *map(rewrite, blocks_of(node))])
            block += new or [node]
        return changed

    return rewrite(body)
