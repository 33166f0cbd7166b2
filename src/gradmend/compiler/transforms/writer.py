"""What passes write new graphs with: an emitter of ops, and fresh copies of old ones."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from gradmend.compiler.errors import Site
from gradmend.compiler.ir.graph import Block, Branch, Graph, Index, Loop, Node, Op, Span, Value, whole
from gradmend.compiler.ir.ops.structural import result_types
from gradmend.compiler.ir.sizes import Dim, Shape, Sym, substitute, symbol
from gradmend.compiler.ir.types import INT, DType


class Writer:
    """Appends ops to `block`, each with the line in `site`."""

    def __init__(self, site: Site | None = None) -> None:
        self.block: Block = []
        self.site = site

    def op(self, name: str, *operands: Value, **params: Any) -> tuple[Value, ...]:
        results = tuple(Value(*each) for each in result_types(name, operands, params))
        for result in results:
            result.is_buffer = name == "alloc"
        self.block.append(Op(name, operands, results, params, self.site))
        return results

    def __call__(self, name: str, *operands: Value, **params: Any) -> Value:
        (result,) = self.op(name, *operands, **params)
        return result

    def number(self, number: float, dtype: DType) -> Value:
        return self("const", value=np.asarray(number, dtype))

    def zeros(self, shape: Shape, dtype: DType) -> Value:
        return self.broadcast(self.number(0, dtype), shape)

    def buffer(self, shape: Shape, dtype: DType) -> Value:
        return self("alloc", self.number(0, dtype), shape=shape)

    def broadcast(self, x: Value, shape: Shape) -> Value:
        return x if x.shape == shape else self("broadcast", x, shape=shape)

    def reshape(self, x: Value, shape: Shape) -> Value:
        return x if x.shape == shape else self("reshape", x, shape=shape)

    def load(self, x: Value, axis: int = 0, part: Dim | Span | None = None) -> Value:
        """All of `x`, or a position or span of one axis."""
        return self("load", x, index=_along(x.shape, axis, part))

    def store(self, buffer: Value, x: Value, axis: int = 0, part: Dim | Span | None = None) -> None:
        self.op("store", buffer, x, index=_along(buffer.shape, axis, part))

    @contextmanager
    def loop(self, count: Dim) -> Iterator[Dim]:
        index, outer = Value((), INT, 0, count - 1), self.block
        self.block = []
        yield symbol(index)
        outer.append(Loop(index, count, self.block, site=self.site))
        self.block = outer


def _along(shape: Shape, axis: int, part: Dim | Span | None) -> Index:
    index = list(whole(shape))
    if part is not None:
        index[axis] = part
    return tuple(index)


class Copier:
    """Copies nodes with fresh values, since passes change ops and values in place."""

    def __init__(self) -> None:
        self._values: dict[Value, Value] = {}
        self._dims: dict[Value, Dim] = {}

    def value(self, old: Value) -> Value:
        """The copy of a value, which is made when it is first met."""
        if old not in self._values:
            shape, low, high = self.parameter((old.shape, old.low, old.high))
            new = self._values[old] = Value(shape, old.dtype, low, high)
            new.is_buffer = old.is_buffer
            if old.kind == "int" and not shape:
                self._dims[old] = symbol(new)
        return self._values[old]

    def bind(self, old: Value, new: Value, size: Dim | None = None) -> None:
        """`new` takes the place of a value that the copied nodes use. `size` is what it is known to equal."""
        self._values[old] = new
        if old.kind == "int" and not old.shape:
            self._dims[old] = symbol(new) if size is None else size

    def parameter(self, item: Any) -> Any:
        if isinstance(item, Sym):
            return substitute(item, self._dims)
        if type(item) in (tuple, Span):
            parts = map(self.parameter, item)
            return Span(*parts) if isinstance(item, Span) else tuple(parts)
        return item

    def node(self, node: Node) -> Node:
        if isinstance(node, Op):
            # A result may be the size of another.
            for size in (result for result in node.results if not result.shape):
                self.value(size)
            params = {name: self.parameter(item) for name, item in node.params.items()}
            operands, results = (tuple(map(self.value, values)) for values in (node.operands, node.results))
            return Op(node.name, operands, results, params, node.site)
        if isinstance(node, Loop):
            index, running = self.value(node.index), node.running and self.value(node.running)
            return replace(
                node, index=index, count=self.parameter(node.count), body=self.block(node.body), running=running
            )
        return Branch(self.value(node.condition), self.block(node.then), self.block(node.otherwise), node.site)

    def block(self, block: Block) -> Block:
        return list(map(self.node, block))

    def graph(self, graph: Graph) -> Graph:
        sizes, inputs = (list(map(self.value, values)) for values in (graph.sizes, graph.inputs))
        body = self.block(graph.body)
        return Graph(sizes, inputs, body, list(map(self.value, graph.outputs)), set(map(self.value, graph.constant)))
