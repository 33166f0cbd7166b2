"""What each value of a graph has become so far, and under which lanes and mask its ops are being rewritten."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

from gradmend.compiler.backends.framework import access
from gradmend.compiler.backends.framework.builder import DialectBuilder
from gradmend.compiler.backends.framework.lanes import Lane, Lanes, Lifted, Space
from gradmend.compiler.backends.framework.lengths import Lengths
from gradmend.compiler.backends.framework.moves import GatheringBuilder
from gradmend.compiler.backends.framework.schedule import Schedule
from gradmend.compiler.errors import Unsupported
from gradmend.compiler.ir import sizes
from gradmend.compiler.ir.graph import Block, Graph, Loop, Op, Value, ops_in, whole
from gradmend.compiler.ir.sizes import Dim, Shape, Sym, symbol, values_in
from gradmend.compiler.ir.types import INT


class Environment(ABC):
    def __init__(self, graph: Graph) -> None:
        self.builder: DialectBuilder = GatheringBuilder()
        self.space: Space = Space(self.builder)
        # A buffer's entry is its present contents.
        self.values: dict[Value, Lifted] = {}
        self.dims: dict[Value, Dim] = {}
        self.lanes: Lanes = ()
        self.mask: Lifted | None = None
        # The lanes and the mask under which each buffer was made.
        self.homes: dict[Value, tuple[Lanes, Lifted | None]] = {}
        # The comparisons that the sizes' bounds come from, and which those bounds therefore must not settle.
        self.premises: set[Op] = set()
        self.calls = [op for op in ops_in(graph.body) if op.name == "call"]
        self.fixed = {*graph.sizes, *(size for op in self.calls for size in sizes_given_by(op))}
        self.lengths = Lengths(self.fixed.__contains__)
        self.schedule = Schedule(self.lengths.most)

    def bind(self, value: Value, dim: Dim) -> None:
        self.dims[value] = dim
        self.values.pop(value, None)

    def name_integer(self, value: Value) -> None:
        """Lets an integer scalar that has just been computed stand in sizes and positions."""
        x = self.values[value]
        known = self.builder.filling(x.value)
        if known is not None:
            self.dims[value] = known
        else:
            atom = Value((), INT)
            self.dims[value], self.space.atoms[atom] = symbol(atom), x

    def get(self, value: Value) -> Lifted:
        return self.values.get(value) or self.space.integer(self.dims[value])

    def dim(self, dim: Dim) -> Dim:
        try:
            return sizes.substitute(dim, self.dims)
        except ZeroDivisionError:
            # Only code that is not reached divides by zero.
            return 0

    def bound(self, dim: Dim) -> Dim | None:
        """The most that `dim` is in any iteration."""
        if self.space.is_fixed(exact := self.dim(dim)):
            return exact
        most = self.lengths.most(dim)
        return None if most is None else self.dim(most)

    def physical(self, dim: Dim) -> Dim:
        most = self.bound(dim)
        if most is not None:
            return most if most == self.dim(dim) and not isinstance(most, int) else sizes.maximum(most, 0)
        if self.space.lanes_in(self.dim(dim)) or len(self.builder.scopes) > 1:
            raise Unsupported("an array's length depends on the data and has no bound", self.builder.site)
        return self.run_time_size(dim)

    def run_time_size(self, dim: Dim) -> Dim:
        return sizes.maximum(symbol(self.space.integer(self.dim(dim)).value), 0)

    def is_ragged(self, dim: Dim) -> bool:
        return isinstance(dim, Sym) and not self.space.is_fixed(self.dim(dim)) and self.bound(dim) is not None

    def shape(self, value: Value) -> Shape:
        return tuple(map(self.physical, value.shape))

    def axes(self, value: Value) -> Lanes:
        return tuple(map(Lane, self.shape(value)))

    def fitted(self, value: Value, shape: Shape) -> Lifted:
        """`value`, which broadcasts to `shape`, with the same padding as an array of that shape."""
        x = self.get(value)
        pairs = list(zip(value.shape, shape[max(len(shape) - len(value.shape), 0) :], strict=False))
        if not any(own not in (1, other) and (self.is_ragged(own) or self.is_ragged(other)) for own, other in pairs):
            return x
        axes = tuple(Lane(1 if own == 1 else self.physical(other)) for own, other in pairs)
        return self.space.as_array(access.read(self.space, x, [*map(symbol, axes)]), axes)

    def exact(self, value: Value) -> Value:
        """A value outside all loops, with no padding."""
        x = self.get(value).value
        if any(map(self.is_ragged, value.shape)):
            true = (self.run_time_size(dim) if self.is_ragged(dim) else self.physical(dim) for dim in value.shape)
            x = self.builder.load(x, whole(tuple(true)))
        return self.builder.gathered(x)

    @contextmanager
    def within(self, mask: Lifted | None, *lanes: Lane) -> Iterator[bool]:
        """Gives whether anything inside can run."""
        saved = self.mask, self.lanes
        self.mask, self.lanes = self.space.both(self.mask, mask), self.lanes + lanes
        try:
            yield self.mask is None or self.builder.filling(self.mask.value) is not False
        finally:
            self.mask, self.lanes = saved

    @contextmanager
    def all_iterations(self, loop: Loop, lane: Lane) -> Iterator[bool]:
        assert loop.count is not None
        self.bind(loop.index, symbol(lane))
        count = self.dim(loop.count)
        with self.within(None if count == lane.size else self.space.below(symbol(lane), count), lane) as runs:
            yield runs and lane.size != 0

    @abstractmethod
    def block(self, block: Block) -> None:
        """Rewrites these nodes, under the present lanes and mask."""


def sizes_given_by(call: Op) -> list[Value]:
    used = {value for result in call.results for dim in result.shape for value in values_in(dim)}
    return [result for result in call.results if result in used]
