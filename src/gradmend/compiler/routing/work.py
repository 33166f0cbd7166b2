"""Rough measures of a graph, for choosing among routes that are all right."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from gradmend.compiler.ir import sizes
from gradmend.compiler.ir.graph import Graph, Loop, Node, Op, Value, blocks_of, ops_in
from gradmend.compiler.ir.ops.calls import is_ordered
from gradmend.compiler.ir.sizes import Dim

_TYPICAL_SIZE = 32
_FACTORISATIONS = ("solve", "det", "slogdet", "cholesky", "eigh", "svd", "qr")


def roughly(size: int | None) -> int:
    """Sizes of about one magnitude share a plan."""
    return _TYPICAL_SIZE if size is None else 4 ** round(math.log(max(size, 1), 4))


class Meter:
    def __init__(self, extents: Mapping[Value, int]) -> None:
        self.extents = extents

    def _volume(self, dims: Iterable[Dim | None]) -> int:
        return math.prod(
            _TYPICAL_SIZE if dim is None else abs(sizes.evaluate(dim, self._extent, sizes.TERMS)) for dim in dims
        )

    def _extent(self, value: Value) -> int:
        return self.extents.get(value, _TYPICAL_SIZE)

    def work(self, node: Node) -> int:
        """About how many scalar operations `node` takes."""
        if not isinstance(node, Op):
            inside = sum(self.work(inner) for block in blocks_of(node) for inner in block)
            return inside * self._volume([node.count] if isinstance(node, Loop) else [])
        if node.name == "contract":
            letters = node.params["spec"].partition("->")[0].replace(",", "")
            dims = dict(zip(letters, node.operands[0].shape + node.operands[1].shape, strict=True))
            return self._volume(dims.values())
        if node.name in _FACTORISATIONS:
            return self._volume((*node.operands[0].shape, node.operands[0].shape[-1]))
        touched = () if node.name in ("load", "gather") else node.operands[node.name == "store" :]
        return max((self._volume(value.shape) for value in (*node.results, *touched)), default=1)

    def steps(self, node: Node) -> int:
        """About how many ops `node` runs, if its outermost loop runs one iteration after another."""
        return sum(1 for _ in ops_in([node])) * self._volume([node.count] if isinstance(node, Loop) else [])

    def bytes(self, value: Value) -> int:
        return self._volume(value.shape) * value.dtype.itemsize


def calls_host_on_constants(graph: Graph, sources: Sequence[Any]) -> bool:
    """Whether a pure function that only the host has is given nothing but what NumPy arguments decide."""
    ops = list(ops_in(graph.body))
    pure = [op for op in ops if op.name == "call" and not is_ordered(op)]
    pairs = zip(graph.inputs, sources, strict=True)
    varying, known = {value for value, source in pairs if not isinstance(source, np.ndarray)}, -1
    while pure and known < len(varying):
        known = len(varying)
        for op in ops:
            if is_ordered(op) or not varying.isdisjoint(op.operands):
                varying.update(op.results or op.operands[:1])
    return any(varying.isdisjoint(op.operands) for op in pure)
