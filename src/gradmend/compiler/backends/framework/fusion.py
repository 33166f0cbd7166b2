"""Reductions of an elementwise formula that is much larger than what it reads, such as a custom matrix product."""

from gradmend.compiler.backends.framework import dialect
from gradmend.compiler.backends.framework.builder import DialectBuilder
from gradmend.compiler.backends.framework.factors import Factor, arranged, factor, underlying
from gradmend.compiler.ir.graph import Graph, Op, Value
from gradmend.compiler.ir.ops.elementwise import ELEMENTWISE

_MOST_OPS = 200
# A smaller intermediate does no harm.
SMALLEST = 2**16


def reduced(builder: DialectBuilder, x: Value, how: str, axes: tuple[int, ...]) -> Value:
    """The `reduce` primitive, or a `fused` op whose operands all have the rank of `x`."""
    if dialect.volume(x.shape) >= SMALLEST:
        formula = _Formula(builder, x)
        formula.body.outputs = [formula.term(factor(x, range(len(x.shape))))]
        largest = max(dialect.volume(operand.shape) for operand in formula.operands)
        if formula.body.outputs[0].shape == x.shape and 4 * largest <= dialect.volume(x.shape):
            result = Value(tuple(dim for axis, dim in enumerate(x.shape) if axis not in axes), x.dtype)
            params = {"body": formula.body, "how": how, "axes": axes}
            return builder.add(Op("fused", tuple(formula.operands), (result,), params, builder.site))[0]
    return builder.op("reduce", x, how=how, axes=axes)


class _Formula:
    def __init__(self, builder: DialectBuilder, root: Value) -> None:
        self.builder = builder
        self.rank = len(root.shape)
        self.spans = factor(root, range(self.rank)).spans
        self.body = Graph()
        self.operands: list[Value] = []
        self.terms: dict[Factor, Value] = {}

    def term(self, x: Factor) -> Value:
        x = underlying(self.builder, x)
        if x not in self.terms:
            self.terms[x] = self._computed(x) or self._given(arranged(self.builder, x, range(self.rank)))
        return self.terms[x]

    def _computed(self, x: Factor) -> Value | None:
        op = self.builder.made.get(x.value)
        if op is None or x.spans != self.spans or len(self.terms) > _MOST_OPS:
            return None
        if op.name in ELEMENTWISE:
            operands = tuple(self.term(factor(operand, x.axes)) for operand in op.operands)
        elif op.name == "take" and len(op.operands[0].shape) == 1:
            # A table that is looked up: the one operand that does not run along the axes.
            operands = self._given(op.operands[0]), self.term(factor(op.operands[1], x.axes))
        else:
            return None
        (result,) = (Value(*each) for each in dialect.result_types(op.name, operands, op.params))
        self.body.body.append(Op(op.name, operands, (result,), op.params, op.site))
        return result

    def _given(self, operand: Value) -> Value:
        self.operands.append(self.builder.gathered(operand))
        self.body.inputs.append(Value(operand.shape, operand.dtype))
        return self.body.inputs[-1]


def tables_of(fused: Op) -> set[Value]:
    return {op.operands[0] for op in dialect.ops_of(fused.params["body"]) if op.name == "take"}
