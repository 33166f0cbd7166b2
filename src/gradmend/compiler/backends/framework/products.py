"""Sums of products become contractions, so that the products are never stored."""

from collections.abc import Sequence
from itertools import combinations
from string import ascii_letters

from gradmend.compiler.backends.framework import fusion
from gradmend.compiler.backends.framework.builder import DialectBuilder
from gradmend.compiler.backends.framework.dialect import volume
from gradmend.compiler.backends.framework.factors import Factor, arranged, factor, underlying
from gradmend.compiler.ir.graph import Value
from gradmend.compiler.ir.sizes import Shape, product
from gradmend.compiler.ir.types import CASTS, INT, DType

_MOST_TERMS = 100


def total(builder: DialectBuilder, x: Value, axes: tuple[int, ...]) -> Value:
    """The sum of `x` along `axes`."""
    summed = _Sum(builder, x.shape, x.dtype, frozenset(axes))
    return summed.finished(summed.of(factor(x, range(len(x.shape)))), axes)


def contracted(builder: DialectBuilder, factors: Sequence[Factor], shape: Shape, axes: tuple[int, ...]) -> Value:
    """The sum along `axes` of the factors' product, which has `shape`."""
    summed = _Sum(builder, shape, factors[0].value.dtype, frozenset(axes))
    return summed.finished(summed.contracted(list(factors)), axes)


class _Sum:
    def __init__(self, builder: DialectBuilder, shape: Shape, dtype: DType, axes: frozenset[int]) -> None:
        self.builder = builder
        self.shape = shape
        self.dtype = dtype
        self.axes = frozenset(axis for axis in axes if shape[axis] != 1)
        self.fuel = _MOST_TERMS

    def volume(self, spans: frozenset[int]) -> int:
        return volume(tuple(self.shape[axis] for axis in spans))

    def finished(self, result: Factor, axes: tuple[int, ...]) -> Value:
        kept = [axis for axis in range(len(self.shape)) if axis not in axes]
        return self.builder.broadcast(arranged(self.builder, result, kept), tuple(self.shape[axis] for axis in kept))

    def of(self, x: Factor) -> Factor:
        # With one axis there is nothing to save, and the sum is left as it was written.
        return (self.factored(x) if len(x.spans) > 1 else None) or self.contracted([x])

    def parts(self, x: Factor) -> tuple[str, list[Factor]]:
        """The op that gives `x`, and its operands."""
        x = underlying(self.builder, x)
        op = self.builder.made.get(x.value)
        if op is None or op.name not in ("add", "subtract", "multiply", "divide", "negative", "where"):
            return "", [x]
        return op.name, [factor(operand, x.axes) for operand in op.operands]

    def factored(self, x: Factor, weights: Sequence[Factor] = ()) -> Factor | None:
        """The sum of `x` times the weights, if it can be had without anything as large as `x`."""
        self.fuel -= 1
        x = underlying(self.builder, x)
        if x.value.kind != "float" or self.fuel < 0:
            return None
        large, small = list[Factor](), list(weights)
        for each in self.factors(x):
            (large if self.spans(each) == x.spans else small).append(each)
        if not large:
            return self.contracted(small)
        name, terms = self.parts(large[0])
        # A difference of terms that both lack some axis is left alone: summing each first would cancel digits.
        if len(large) > 1 or name not in ("add", "subtract") or all(self.spans(term) < x.spans for term in terms):
            return None
        sums = [self.factored(t, small) if self.spans(t) == x.spans else self.contracted([t, *small]) for t in terms]
        return self.each(name, *filter(None, sums)) if all(sums) else None

    def spans(self, x: Factor) -> frozenset[int]:
        return underlying(self.builder, x).spans

    def factors(self, x: Factor) -> list[Factor]:
        name, operands = self.parts(x)
        self.fuel -= 1
        if self.fuel < 0 or not self.axes & self.spans(x):
            return [x]
        if name == "negative":
            found = [*self.factors(operands[0]), self.number(-1.0)]
        elif name == "multiply":
            found = [*self.factors(operands[0]), *self.factors(operands[1])]
        elif name == "divide" and self.spans(operands[1]) < self.spans(x):
            found = [*self.factors(operands[0]), self.each("divide", self.number(1.0), operands[1])]
        elif name == "where" and self.builder.filling(operands[2].value) == 0:
            found = self.masked(self.factors(operands[1]), operands[0]) or [x]
        else:
            found = [x]
        return found

    def masked(self, factors: list[Factor], mask: Factor) -> list[Factor] | None:
        """Factors that are zero where `mask` is false. Every one is cleared, as it may hold anything there."""
        mask = underlying(self.builder, mask)
        factors = [underlying(self.builder, each) for each in factors]
        if not any(mask.spans <= each.spans for each in factors):
            return None
        return [
            self.each("where", self.reduced(mask, "any", mask.spans - f.spans), f, self.number(0.0)) for f in factors
        ]

    def number(self, value: float) -> Factor:
        return Factor(self.builder.constant(value, self.dtype), ())

    def each(self, name: str, *operands: Factor) -> Factor:
        widest = max(operands, key=lambda each: self.volume(each.spans))
        axes = [axis for axis in widest.axes if axis is not None]
        axes += sorted(frozenset().union(*(each.spans for each in operands)) - widest.spans)
        return Factor(self.builder.each(name, *(arranged(self.builder, each, axes) for each in operands)), tuple(axes))

    def reduced(self, x: Factor, how: str, axes: frozenset[int]) -> Factor:
        places = tuple(place for place, axis in enumerate(x.axes) if axis in axes)
        if not places:
            return x
        kept = tuple(axis for axis in x.axes if axis not in axes)
        return Factor(fusion.reduced(self.builder, x.value, how, places), kept)

    def contracted(self, factors: list[Factor]) -> Factor:
        factors = [underlying(self.builder, each) for each in factors]
        missing = self.axes.difference(*(each.spans for each in factors))
        if missing:
            count = self.builder.size(product(tuple(self.shape[axis] for axis in missing)))
            factors = [
                *factors,
                Factor(count if self.dtype == INT else self.builder.each(CASTS[self.dtype], count), ()),
            ]
        while True:
            factors = [self.reduced(x, "sum", x.spans - self.needed(factors, n)) for n, x in enumerate(factors)]
            if len(factors) == 1:
                return factors[0]
            m, n = min(combinations(range(len(factors)), 2), key=lambda pair: self.cost(factors, *pair))
            pair = self.pair(factors[m], factors[n], self.needed(factors, m, n))
            factors = [pair, *(each for at, each in enumerate(factors) if at not in (m, n))]

    def needed(self, factors: list[Factor], *without: int) -> frozenset[int]:
        others = (each.spans for at, each in enumerate(factors) if at not in without)
        return (frozenset(range(len(self.shape))) - self.axes).union(*others)

    def cost(self, factors: list[Factor], m: int, n: int) -> int:
        return self.volume((factors[m].spans | factors[n].spans) & self.needed(factors, m, n))

    def pair(self, a: Factor, b: Factor, needed: frozenset[int]) -> Factor:
        if a.spans | b.spans <= needed or a.spans == b.spans or a.value.kind != "float":
            return self.reduced(self.each("multiply", a, b), "sum", (a.spans | b.spans) - needed)
        return _contraction(self.builder, a, b, needed)


def _contraction(builder: DialectBuilder, a: Factor, b: Factor, kept: frozenset[int]) -> Factor:
    """The sum of `a * b` along the axes that are not kept. Each such axis is one of both."""
    a, b = (_gathered_by_rows(builder, x, kept) for x in (a, b))
    if min(b.spans - a.spans, default=len(ascii_letters)) < min(a.spans - b.spans, default=-1):
        a, b = b, a
    left, right = ([axis for axis in x.axes if axis is not None] for x in (a, b))
    shared = [axis for axis in left if axis in right and axis in kept]
    axes = shared + [axis for axis in left if axis not in right] + [axis for axis in right if axis not in left]
    words = ["".join(ascii_letters[axis] for axis in each) for each in (left, right, axes)]
    operands = arranged(builder, a, left), arranged(builder, b, right)
    return Factor(builder.op("contract", *operands, spec="{},{}->{}".format(*words)), tuple(axes))


def _gathered_by_rows(builder: DialectBuilder, x: Factor, kept: frozenset[int]) -> Factor:
    """Patches that are gathered within each sample, gathered for the whole batch at once and in the product's order.

    Each index then copies a run of memory, not one element, and the patches need no transposition.
    """
    op = builder.source(x.value, "take")
    if op is None or op.params["axis"] != 1 or len(op.operands[0].shape) != 2 or x.axes[0] not in kept:
        return x
    table, index = op.operands
    order = sorted(range(len(index.shape)), key=lambda axis: x.axes[axis + 1] in kept)
    rows = builder.take(builder.transpose(table, (1, 0)), builder.transpose(index, order), 0)
    return Factor(rows, (*(x.axes[axis + 1] for axis in order), x.axes[0]))
