"""Reads and writes of one element for all lanes at once: slices where the lanes walk the axes, else gathers.

A caller turns the axes of a region into lanes of their own, so that every access here is a scalar's.
Lanes that are masked off may name any position, so one that is not provably in range is clamped.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TypeAlias

from gradmend.compiler.backends.framework import reductions
from gradmend.compiler.backends.framework.lanes import Lane, Lanes, Lifted, Space, in_order, lanes_of, sizes_of
from gradmend.compiler.ir.graph import Span, Value
from gradmend.compiler.ir.sizes import Dim, at_most, linear_in, product, symbol

Entry: TypeAlias = "Dim | Lifted"


def _in_range(entry: Entry, size: Dim) -> bool:
    return not isinstance(entry, Lifted) and at_most(0, entry) and at_most(entry + 1, size)


class _Layout:
    """An access, split into a slice and one gather along the axes that no slice can serve."""

    def __init__(self, space: Space, x: Lifted, entries: Sequence[Entry], tied: Lanes = ()) -> None:
        """The gather's index will vary along the `tied` lanes, so that those cannot be sliced."""
        self.space = space
        self.source = x.value
        self.entries = [*map(symbol, x.lanes), *entries]
        uses = Counter([*tied, *(lane for entry in self.entries for lane in space.lanes_in(entry))])
        found = [self._sliced(entry, size, uses) for entry, size in zip(self.entries, x.value.shape, strict=True)]
        self.gathered = [axis for axis, each in enumerate(found) if each is None]
        self.region = tuple(each[0] if each else Span(0, 1, x.value.shape[axis]) for axis, each in enumerate(found))
        walkers = {axis: each[1] for axis, each in enumerate(found) if each and each[1]}
        # The gathered axes are merged where the first of them is.
        first = min(self.gathered, default=len(found))
        before, after = [axis for axis in walkers if axis < first], [axis for axis in walkers if axis > first]
        self.before, self.after = ([lane for axis in axes for lane in walkers[axis]] for axes in (before, after))
        self.order = [*before, *self.gathered, *after]
        self.order += [axis for axis in range(len(found)) if axis not in self.order]
        self.slots = product(tuple(x.value.shape[axis] for axis in self.gathered))
        self.axis = len(self.before)

    def _sliced(self, entry: Entry, size: Dim, uses: Counter[Lane]) -> tuple[Span, list[Lane]] | None:
        """The slice that `entry` walks, and its lanes from the slowest to the fastest, as in `i * width + j`."""
        if isinstance(entry, Lifted) or not _in_range(entry, size):
            return None
        start, strides = entry, {}
        for lane in self.space.lanes_in(entry):
            parts = linear_in(start, lane) if uses[lane] == 1 else None
            if parts is None:
                return None
            strides[lane], start = parts
        # A lane with no iterations proves nothing about where it starts.
        if not self.space.is_fixed(start) or not at_most(0, start) or not at_most(start, size):
            return None
        if not strides:
            return Span(start, 1, 1), []
        step = min((stride for stride in strides.values() if isinstance(stride, int)), key=abs, default=0)
        lanes: list[Lane] = []
        while strides:
            fitting = [lane for lane, stride in strides.items() if stride == step * product(sizes_of(lanes))]
            if not fitting or not step:
                return None
            lanes.insert(0, min(fitting, key=lambda lane: lane.size != 1))
            del strides[lanes[0]]
        return Span(start, step, product(sizes_of(lanes))), lanes

    def lanes(self, middle: Sequence[Lane] = ()) -> list[Lane]:
        return [*self.before, *middle, *self.after]

    def shape(self, *middle: Dim) -> tuple[Dim, ...]:
        sizes = sizes_of(self.lanes())
        return (*sizes[: self.axis], *middle, *sizes[self.axis :])

    def block(self) -> Value:
        """The slice, with one axis for each lane that walks it and one for all the gathered axes."""
        builder = self.space.builder
        block = builder.transpose(builder.load(self.source, self.region), self.order)
        return builder.reshape(block, self.shape(*[self.slots] * bool(self.gathered)))

    def replaced(self, block: Value) -> Value:
        builder = self.space.builder
        block = builder.reshape(block, tuple(self.region[axis].size for axis in self.order))
        block = builder.transpose(block, [self.order.index(axis) for axis in range(len(self.order))])
        return builder.update(self.source, block, self.region)

    def index(self) -> Lifted:
        space = self.space
        flat = space.integer(0)
        for axis in self.gathered:
            entry, size = self.entries[axis], self.source.shape[axis]
            at = space.integer(entry)
            if not _in_range(entry, size):
                at = space.each("maximum", space.each("minimum", at, space.integer(size - 1)), space.integer(0))
            flat = space.each("add", space.each("multiply", flat, space.integer(size)), at)
        return flat

    def laid_out(self, x: Lifted, middle: Lanes, merge: bool) -> Value:
        """`x` with the block's axes, and those of `middle` in place of the gathered one."""
        lanes = self.lanes(middle)
        spread = self.space.spread(x, in_order(lanes))
        value = self.space.builder.transpose(spread.value, [spread.lanes.index(lane) for lane in lanes])
        return self.space.builder.reshape(value, self.shape(product(sizes_of(middle)))) if merge else value


def read(space: Space, x: Lifted, entries: Sequence[Entry]) -> Lifted:
    if 0 in x.value.shape:
        return space.number(0, x.dtype)
    layout = _Layout(space, x, entries)
    if not layout.gathered:
        return space.labelled(layout.block(), layout.lanes())
    index = layout.index()
    return space.labelled(space.builder.take(layout.block(), index.value, layout.axis), layout.lanes(index.lanes))


def collapsed(space: Space, x: Lifted, how: str, lanes: Lanes, last: bool = False) -> Lifted:
    """The reduction of `x` over `lanes`. With `last`, a tie goes to the last iteration."""
    if not lanes:
        return x
    x = space.spread(x, in_order((*x.lanes, *lanes)))
    value = reversed_along(space, x, lanes).value if last else x.value
    result = reductions.reduced(space.builder, value, how, tuple(map(x.lanes.index, lanes)))
    return Lifted(result, tuple(lane for lane in x.lanes if lane not in lanes))


def reversed_along(space: Space, x: Lifted, lanes: Lanes) -> Lifted:
    flipped = {x.lanes.index(lane) for lane in lanes}
    index = tuple(Span(n - 1, -1, n) if axis in flipped else Span(0, 1, n) for axis, n in enumerate(x.value.shape))
    return Lifted(space.builder.load(x.value, index), x.lanes)


def write(space: Space, x: Lifted, entries: Sequence[Entry], value: Lifted, mask: Lifted | None) -> Lifted:
    """`x[entries] = value` where `mask` holds. Of several iterations that name an element, the last wins."""
    if 0 in x.value.shape:
        return x
    builder = space.builder
    named = {*x.lanes, *(lane for entry in entries for lane in space.lanes_in(entry))}
    layout = _Layout(space, x, entries)
    if named.issuperset(lanes_of(value, mask)) and not layout.index().lanes:
        if mask is not None:
            value = space.each("where", mask, value, read(space, x, entries))
        block = layout.laid_out(value, (), bool(layout.gathered))
        if layout.gathered:
            index = builder.reshape(layout.index().value, (1,))
            block = builder.op("put", layout.block(), block, index, axis=layout.axis, add=False)
        return Lifted(layout.replaced(block), x.lanes)
    layout = _Layout(space, x, entries, lanes_of(mask))
    # Masked writes go to one slot past the end.
    slot = layout.index() if mask is None else space.each("where", mask, layout.index(), space.integer(layout.slots))
    middle = in_order(set(lanes_of(slot, value)) - set(layout.lanes()))
    count = product(sizes_of(middle))
    claims = builder.op("claims", builder.reshape(space.spread(slot, middle).value, (count,)), size=layout.slots + 1)
    claims = builder.load(claims, (Span(0, 1, layout.slots),))
    values = layout.laid_out(value, middle, True)
    if not at_most(1, count):
        spare = builder.broadcast(builder.constant(0, x.dtype), layout.shape(1))
        values = builder.concatenate([values, spare], layout.axis)
    chosen = builder.take(values, builder.each("maximum", claims, builder.size(0)), layout.axis)
    is_claimed = builder.each("less_equal", builder.size(0), claims)
    is_claimed = builder.reshape(is_claimed, (layout.slots, *(1,) * len(layout.after)))
    old = builder.reshape(layout.block(), layout.shape(layout.slots))
    return Lifted(layout.replaced(builder.each("where", is_claimed, chosen, old)), x.lanes)


def add(space: Space, x: Lifted, entries: Sequence[Entry], value: Lifted) -> Lifted:
    """`np.add.at(x, entries, value)`, for a value that varies along no lane but those of `x` and `entries`."""
    if 0 in x.value.shape:
        return x
    builder, layout = space.builder, _Layout(space, x, entries)
    if not layout.gathered:
        return Lifted(layout.replaced(builder.each("add", layout.block(), layout.laid_out(value, (), False))), x.lanes)
    index = layout.index()
    places = builder.reshape(index.value, (product(index.value.shape),))
    values = layout.laid_out(value, index.lanes, True)
    return Lifted(
        layout.replaced(builder.op("put", layout.block(), values, places, axis=layout.axis, add=True)), x.lanes
    )
