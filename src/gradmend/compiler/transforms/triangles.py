"""A loop that computes a triangle of a matrix product a row at a time reads one whole product instead.

`x[:, i] @ y[:, i:]` passes over `y` for each `i`. The whole product has up to twice the terms, but is many times
faster. The parts that nothing reads get a zero cotangent, which gives a zero gradient even beside an infinity.
"""

from __future__ import annotations

from dataclasses import replace

from gradmend.compiler.ir.graph import Block, Graph, Index, Loop, Node, Op, Span, Value, free_values, whole
from gradmend.compiler.ir.sizes import Dim, at_most, linear_in, values_in
from gradmend.compiler.transforms.simplify import prune, written_in
from gradmend.compiler.transforms.writer import Writer

_FEWEST_ROWS = 32


def _nearly_all(part: Dim, size: Dim) -> bool:
    return at_most(size, 2 * part)


class _Hoister:
    def __init__(self, loop: Loop) -> None:
        self.loop, self.before = loop, Writer(loop.site)
        self.fixed = set(free_values([loop])) - written_in([loop])
        self.matrices: dict[tuple[Value, Index], Value] = {}
        loads = (op for op in loop.body if isinstance(op, Op) and op.name == "load")
        self.slices = {op.result: op for op in loads if op.operands[0] in self.fixed and len(op.operands[0].shape) == 2}

    def _moving_axis(self, x: Value) -> int | None:
        """Of the matrix that `x` is a slice of, if the other axis is the same span in each iteration."""
        index = self.slices[x].params["index"] if x in self.slices else ()
        dims = [entry if isinstance(entry, Span) else [entry] for entry in index]
        moves = [not self.fixed.issuperset(value for dim in each for value in values_in(dim)) for each in dims]
        if sum(moves) != 1 or not isinstance(span := index[moves.index(False)], Span):
            return None
        # A check within the loop may be all that keeps a span in range.
        size = self.slices[x].operands[0].shape[moves.index(False)]
        is_inside = span.step == 1 and at_most(0, span.start) and at_most(span.start + span.size, size)
        return moves.index(True) if is_inside else None

    def _is_triangle(self, row: Dim | Span, rows: Dim, span: Dim | Span, columns: Dim) -> bool:
        count = self.loop.count
        if isinstance(row, Span) or not isinstance(span, Span) or count is None or not at_most(_FEWEST_ROWS, rows):
            return False
        slopes = [(linear_in(dim, self.loop.index) or (0,))[0] for dim in (row, span.size)]
        return all(slope in (1, -1) for slope in slopes) and _nearly_all(count, rows) and _nearly_all(count, columns)

    def _matrix(self, x: Value, axis: int) -> Value:
        (source,), index = self.slices[x].operands, list(self.slices[x].params["index"])
        index[axis] = whole(source.shape)[axis]
        if (key := (source, tuple(index))) not in self.matrices:
            self.matrices[key] = self.before("load", source, index=key[1])
        return self.matrices[key]

    def hoisted(self, op: Op) -> Op:
        vector, matrix = sorted(op.operands, key=lambda x: len(x.shape))
        first, second = self._moving_axis(vector), self._moving_axis(matrix)
        if first is None or second is None or len(op.result.shape) != 1:
            return op
        given, wanted = op.params["spec"].split("->")
        one, other = self.slices[vector], self.slices[matrix]
        row, span = one.params["index"][first], other.params["index"][second]
        if not self._is_triangle(row, one.operands[0].shape[first], span, other.operands[0].shape[second]):
            return op
        if max(given.split(","), key=len)[second] != wanted or wanted in min(given.split(","), key=len):
            return op
        spec = f"{('ik', 'ki')[first]},{('jk', 'kj')[second]}->ij"
        product = self.before("contract", self._matrix(vector, first), self._matrix(matrix, second), spec=spec)
        return Op("load", (product,), op.results, {"index": (row, span)}, op.site)


def _hoisted(node: Node) -> Block:
    if not isinstance(node, Loop) or node.running is not None:
        return [node]
    hoister = _Hoister(node)
    body = [hoister.hoisted(op) if isinstance(op, Op) and op.name == "contract" else op for op in node.body]
    return [*hoister.before.block, replace(node, body=body)] if hoister.before.block else [node]


def with_whole_products(graph: Graph) -> Graph:
    body = [each for node in graph.body for each in _hoisted(node)]
    if body == graph.body:
        return graph
    prune(body, graph.outputs)
    return replace(graph, body=body)
