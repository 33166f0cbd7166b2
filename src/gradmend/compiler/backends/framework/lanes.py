"""Values for all iterations at once. Each loop that runs this way is a named axis, a *lane*."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple

from gradmend.compiler.backends.framework.builder import DialectBuilder
from gradmend.compiler.ir.graph import Value
from gradmend.compiler.ir.sizes import Atom, Dim, Shape, Sym, Term, at_most, terms_of, values_in
from gradmend.compiler.ir.types import BOOL, INT, DType, Kind


class Lane(Value):
    """An index that has every value below `size`. Lanes sort as their loops nest."""

    __slots__ = ("size",)

    def __init__(self, size: Dim) -> None:
        super().__init__((), INT, 0, size - 1)
        self.size = size


Lanes = tuple[Lane, ...]


class Lifted(NamedTuple):
    """`value` has one leading axis for each lane that it varies along."""

    value: Value
    lanes: Lanes = ()

    @property
    def shape(self) -> Shape:
        return self.value.shape[len(self.lanes) :]

    @property
    def kind(self) -> Kind:
        return self.value.kind

    @property
    def dtype(self) -> DType:
        return self.value.dtype


def in_order(lanes: Iterable[Lane]) -> Lanes:
    return tuple(sorted(set(lanes), key=lambda lane: lane.order))


def lanes_of(*values: Lifted | None) -> Lanes:
    return in_order(lane for value in values if value is not None for lane in value.lanes)


def sizes_of(lanes: Iterable[Lane]) -> Shape:
    return tuple(lane.size for lane in lanes)


class Space:
    """Arithmetic on lifted values."""

    def __init__(self, builder: DialectBuilder) -> None:
        self.builder = builder
        # The integers inside sizes and positions that are neither lanes nor settled before the op runs.
        self.atoms: dict[Value, Lifted] = {}

    def number(self, value: Any, dtype: DType) -> Lifted:
        return Lifted(self.builder.constant(value, dtype))

    def aligned(self, x: Lifted, lanes: Lanes, rank: int) -> Value:
        """`x` with an axis for each of `lanes` and `rank` more, of size 1 where it had none."""
        own = dict(zip(x.lanes, x.value.shape, strict=False))
        shape = (*(own.get(lane, 1) for lane in lanes), *(1,) * (rank - len(x.shape)), *x.shape)
        return self.builder.reshape(x.value, shape) if x.lanes else x.value

    def spread(self, x: Lifted, lanes: Lanes, shape: Shape | None = None) -> Lifted:
        shape = x.shape if shape is None else shape
        return Lifted(self.builder.broadcast(self.aligned(x, lanes, len(shape)), sizes_of(lanes) + shape), lanes)

    def each(self, name: str, *operands: Lifted) -> Lifted:
        if name == "where" and not operands[0].value.shape:
            taken = self.builder.filling(operands[0].value)
            if taken is not None and operands[1].shape == operands[2].shape:
                return operands[1 if taken else 2]
        lanes, rank = lanes_of(*operands), max(len(operand.shape) for operand in operands)
        return Lifted(self.builder.each(name, *(self.aligned(operand, lanes, rank) for operand in operands)), lanes)

    def both(self, *masks: Lifted | None) -> Lifted | None:
        """The conjunction. None stands for a mask that is true everywhere."""
        present = [mask for mask in masks if mask is not None and self.builder.filling(mask.value) is not True]
        return reduce(lambda a, b: self.each("logical_and", a, b), present) if present else None

    def masked(self, x: Lifted, mask: Lifted | None, otherwise: Any) -> Lifted:
        return x if mask is None else self.each("where", mask, x, self.number(otherwise, x.dtype))

    def is_fixed(self, dim: Dim) -> bool:
        return not any(isinstance(value, Lane) or value in self.atoms for value in values_in(dim))

    def lanes_in(self, entry: Dim | Lifted) -> Lanes:
        if isinstance(entry, Lifted):
            return entry.lanes
        found = [
            (v,) if isinstance(v, Lane) else self.atoms[v].lanes if v in self.atoms else () for v in values_in(entry)
        ]
        return in_order(lane for lanes in found for lane in lanes)

    def integer(self, dim: Dim | Lifted) -> Lifted:
        if isinstance(dim, Lifted):
            return dim
        if self.is_fixed(dim):
            return Lifted(self.builder.size(dim))
        terms = [
            reduce(lambda a, b: self.each("multiply", a, b), map(self._atom, monomial), self.number(scale, INT))
            for monomial, scale in terms_of(dim).items()
        ]
        return reduce(lambda a, b: self.each("add", a, b), sorted(terms, key=lambda term: len(term.lanes)))

    def _atom(self, atom: Atom) -> Lifted:
        if isinstance(atom, Term):
            return self.each(atom.op, self.integer(atom.a), self.integer(atom.b))
        if isinstance(atom, Lane):
            return Lifted(self.builder.op("iota", size=atom.size), (atom,))
        return self.atoms.get(atom) or Lifted(self.builder.size(Sym({(atom,): 1})))

    def below(self, a: Dim, b: Dim) -> Lifted:
        if at_most(a + 1, b):
            return self.number(True, BOOL)
        return self.each("less", self.integer(a), self.integer(b))

    def labelled(self, value: Value, lanes: Sequence[Lane]) -> Lifted:
        """`value`, whose leading axes are those of `lanes` in any order."""
        ordered = in_order(lanes)
        axes = [*map(lanes.index, ordered), *range(len(lanes), len(value.shape))]
        return Lifted(self.builder.transpose(value, axes), ordered)

    def as_scalar(self, x: Lifted, axes: Lanes) -> Lifted:
        """`x` with its own axes as the last of the fresh lanes `axes`, which it is broadcast along."""
        long = [(lane, dim) for lane, dim in zip(axes[::-1], x.shape[::-1], strict=False) if dim != 1][::-1]
        shape = x.value.shape[: len(x.lanes)] + tuple(dim for _, dim in long)
        return Lifted(self.builder.reshape(x.value, shape), x.lanes + tuple(lane for lane, _ in long))

    def as_array(self, x: Lifted, axes: Lanes) -> Lifted:
        """The reverse of `as_scalar`."""
        lanes = tuple(lane for lane in x.lanes if lane not in axes)
        return Lifted(self.spread(x, lanes + axes).value, lanes)
