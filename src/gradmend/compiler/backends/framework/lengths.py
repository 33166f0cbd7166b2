"""Bounds on lengths that are read from the data, as in `for t in range(lengths[row])`.

Such a length has no bound of its own. But if the code is certain to index an array that far, or to combine it with
one of that length, it can only succeed within the array's size. That bound is checked where the length is read.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import reduce

from gradmend.compiler.ir.bounds import upper_bound
from gradmend.compiler.ir.graph import Block, Branch, Graph, Loop, Op, Value, ops_in, walk
from gradmend.compiler.ir.sizes import Dim, at_most, maximum, minimum, product, substitute, symbol, values_in
from gradmend.compiler.ir.types import BOOL, INT

# A limit this large only stands for none, and nothing could be padded to it.
_HUGE = 2**16
# A check, and what it implies: at least one of the sizes is not negative.
Fact = tuple[Op, list[Dim]]


def _is_integer(value: Value) -> bool:
    return value.kind == "int" and not value.shape and not value.is_buffer


class Lengths:
    def __init__(self, is_fixed: Callable[[Value], bool]) -> None:
        self._is_fixed = is_fixed
        self._made: dict[Value, Op] = {}
        # For each length with a checked bound, a stand-in that has the bound.
        self._capped: dict[Value, Dim] = {}

    def most(self, dim: Dim) -> Dim | None:
        """A bound on `dim` that is the same in every iteration, if there is one."""
        bound = upper_bound(dim, self._is_fixed)
        if bound is not None or not self._capped:
            return bound
        bound = upper_bound(dim, lambda value: self._is_fixed(value) or value in self._capped)
        return None if bound is None else upper_bound(substitute(bound, self._capped), self._is_fixed)

    def is_loose(self, dim: Dim) -> bool:
        """Whether `dim` has no bound but what was found here, which may be far above it."""
        return upper_bound(dim, self._is_fixed) is None

    def checked(self, graph: Graph) -> Graph:
        """A copy of `graph` with a check for each bound that needs one."""
        self._made = {result: op for op in ops_in(graph.body) for result in op.results}
        body = graph.body
        for value in filter(_is_integer, graph.inputs):
            body = self._bounded(value, body, is_outermost=True)
        return replace(graph, body=self._block(body, is_outermost=True))

    def _inside(self, node: Loop | Branch) -> Loop | Branch:
        if isinstance(node, Loop):
            return replace(node, body=self._block(node.body))
        return replace(node, then=self._block(node.then), otherwise=self._block(node.otherwise))

    def _block(self, block: Block, is_outermost: bool = False) -> Block:
        block, place = list(block), 0
        while place < len(block):
            node, place = block[place], place + 1
            if not isinstance(node, Op):
                block[place - 1] = self._inside(node)
            elif len(node.results) == 1 and _is_integer(node.result):
                block[place:] = self._bounded(node.result, block[place:], is_outermost)
        return block

    def _bounded(self, length: Value, block: Block, is_outermost: bool = False) -> Block:
        """`block` is all the code that can see `length`."""
        needy = [node for node in block if self._needs(length, [node])]
        # Outside all loops an array can have its true length, which is better than padding.
        if not needy or (is_outermost and all(isinstance(node, Op) for node in needy)):
            return block
        if (most := self._most_by_origin(length)) is not None:
            self._capped[length] = symbol(Value((), INT, None, most))
            return block
        bounds = ((check, self._bound(length, gaps)) for check, gaps in self._facts(block))
        if found := [(check, bound) for check, bound in bounds if bound is not None]:
            bound = reduce(minimum, (bound for _, bound in found))
            self._capped[length] = symbol(Value((), INT, None, bound))
            limit, holds = Value((), INT), Value((), BOOL)
            return [
                Op("size", (), (limit,), {"dim": bound}),
                Op("less_equal", (length, limit), (holds,), {}),
                replace(next((check for check, own in found if own == bound), found[0][0]), operands=(holds,)),
                *block,
            ]
        if len(needy) > 1 or not isinstance(branch := needy[0], Branch):
            return block
        arms = [name for name in ("then", "otherwise") if self._needs(length, getattr(branch, name))]
        if len(arms) == 1:
            changed = replace(branch, **{arms[0]: self._bounded(length, getattr(branch, arms[0]))})  # type: ignore[arg-type]
            return [changed if node is branch else node for node in block]
        return block

    def _most_by_origin(self, value: Value) -> Dim | None:
        """For the smaller of two numbers, the bound of either. For the count of a mask, the mask's size."""
        op = self._made.get(value)
        if op is None or op.name in ("const", "size"):
            return self.most(self._dim(value))
        test = self._made.get(op.operands[0]) if op.operands else None
        if op.name == "minimum" or (
            op.name == "where" and test and test.name == "less" and test.operands == op.operands[1:]
        ):
            bounds = [bound for bound in map(self._most_by_origin, op.operands[-2:]) if bound is not None]
            return reduce(minimum, bounds) if any(not at_most(_HUGE, bound) for bound in bounds) else None
        if op.name == "reduce" and op.params["how"] == "sum" and test and test.name == "to_int":
            bounds = [bound for bound in map(self.most, test.result.shape) if bound is not None]
            if test.operands[0].kind == "bool" and len(bounds) == len(test.result.shape):
                return product(tuple(bounds))
        return None

    def _needs(self, length: Value, block: Block) -> bool:
        """Whether an array or a loop in `block` has no bound for want of one on `length`."""
        counts = (node.count for node in walk(block) if isinstance(node, Loop) and node.count is not None)
        shapes = (dim for op in ops_in(block) for result in op.results for dim in result.shape)
        return any(length in values_in(dim) and self.most(dim) is None for dim in (*counts, *shapes))

    def _facts(self, block: Block) -> Iterator[Fact]:
        """From the checks that are certain to be made if `block` runs."""
        for node in block:
            if isinstance(node, Op) and node.name == "require":
                yield from ((node, [gap]) for gap in self._gaps(node.operands[0]))
            elif isinstance(node, Loop) and node.running is None and node.count is not None:
                for check, gaps in self._facts(node.body):
                    for end in (0, node.count - 1):
                        yield check, [*(substitute(gap, {node.index: end}) for gap in gaps), -node.count]

    def _gaps(self, holds: Value) -> list[Dim]:
        test = self._made.get(holds)
        if test is None or holds.shape:
            return []
        if test.name == "logical_and":
            return [gap for part in test.operands for gap in self._gaps(part)]
        if test.name not in ("less", "less_equal", "equal") or test.operands[0].kind != "int":
            return []
        a, b = map(self._dim, test.operands)
        return [b - a, a - b] if test.name == "equal" else [b - a - (test.name == "less")]

    def _dim(self, value: Value) -> Dim:
        op = self._made.get(value)
        if op is None or op.name not in ("size", "const"):
            return symbol(value)
        dim: Dim = op.params["dim"] if op.name == "size" else int(op.params["value"])
        return dim

    def _bound(self, length: Value, gaps: list[Dim]) -> Dim | None:
        """Where `gap >= 0`, `length <= length + gap`. A negative length is within any bound."""
        counted = symbol(Value((), INT, 0))
        bounds = [self.most(counted + substitute(gap, {length: counted})) for gap in gaps]
        found = [bound for bound in bounds if bound is not None]
        return reduce(maximum, [0, *found]) if len(found) == len(bounds) else None
