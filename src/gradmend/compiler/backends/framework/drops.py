"""Finds the contractions whose results a `where` may drop. A zero cotangent times their NaN operand is NaN."""

from gradmend.compiler.backends.framework import dialect
from gradmend.compiler.ir.graph import Graph, Op, Value

_ON_NAN = {"less": False, "less_equal": False, "equal": False, "not_equal": True}
_RESHAPING = ("reshape", "transpose", "broadcast")
_PICKING = ("load", "take", "put")
# For each value, some of the contractions that it is computed from.
Sources = dict[Value, set[Op]]


def _union(sources: Sources, values: tuple[Value, ...]) -> set[Op]:
    return set().union(*(sources.get(value, ()) for value in values))


class Drops:
    """Guarding against infinities takes a second product, and against NaN alone a few passes over memory."""

    def __init__(self, program: Graph) -> None:
        # Dropped outside any loop for reasons of the `where`'s own, as rows of missing data are.
        self.of_anything: set[Op] = set()
        # Dropped inside a loop, or by a test of the result itself.
        self.of_nans: set[Op] = set()
        self._made = {result: op for op in dialect.all_ops(program) for result in op.results}
        self._behind: Sources = {}
        # Those whose NaN is sure to show in the value.
        self._showing: Sources = {}
        self._tested: set[Op] = set()
        self._follow(program, self.of_anything)
        # A NaN that shows in the results anyway, as it does through a softmax, needs no guard.
        for output in (output for output in program.outputs if output.kind == "float"):
            self.of_nans |= (self._tested & self._behind.get(output, set())) - self._showing.get(output, set())

    def _follow(self, program: Graph, dropped: set[Op]) -> None:
        for op in dialect.ops_of(program):
            behind, showing = _union(self._behind, op.operands), _union(self._showing, op.operands)
            if op.name == "contract":
                behind, showing = behind | {op}, showing | {op}
            elif op.name == "where" and op.result.kind == "float":
                showing = self._chosen(op, dropped)
            elif "body" in op.params:
                behind, showing = behind | self._through(op), _union(self._showing, tuple(op.params["body"].outputs))
            elif op.name in _PICKING:
                showing = set()
            self._behind.update(dict.fromkeys(op.results, behind))
            self._showing.update({result: showing for result in op.results if result.kind == "float"})

    def _through(self, op: Op) -> set[Op]:
        body = op.params["body"]
        for inner, outer in zip(body.inputs[len(body.inputs) - len(op.operands) :], op.operands, strict=True):
            self._behind[inner], self._showing[inner] = _union(self._behind, (outer,)), _union(self._showing, (outer,))
        self._follow(body, self.of_nans)
        return _union(self._behind, tuple(body.outputs))

    def _chosen(self, where: Op, dropped: set[Op]) -> set[Op]:
        """Notes what `where` may drop, and gives what shows in its result."""
        condition, arms, showing = where.operands[0], where.operands[1:], set()
        for product in _union(self._behind, arms):
            holds = self._on_nan(condition, product)
            taken = arms if holds is None else (arms[not holds],)
            if all(product in self._showing.get(arm, ()) for arm in taken):
                showing.add(product)
            if product not in self._behind.get(condition, ()):
                dropped.add(product)
            elif product not in showing:
                self._tested.add(product)
        return showing

    def _on_nan(self, condition: Value, product: Op) -> bool | None:
        """What `condition` is where `product` is NaN, if that can be told."""
        op = self._made.get(condition)
        if op is None or product not in self._behind.get(condition, ()):
            return None
        if op.name in _ON_NAN:
            return _ON_NAN[op.name] if product in _union(self._showing, op.operands) else None
        if op.name not in ("logical_not", "logical_and", "logical_or", *_RESHAPING):
            return None
        parts = {self._on_nan(operand, product) for operand in op.operands}
        if op.name == "logical_not":
            return None if None in parts else False in parts
        if (deciding := op.name == "logical_or") in parts:
            return deciding
        return None if None in parts else parts.pop()
