"""What a `for` loop runs over, as a count and a way to get each item, wherever that is possible."""

from __future__ import annotations

import itertools
from collections.abc import Callable, ItemsView, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.library import asarray
from gradmend.compiler.frontend.models import Model, Rows
from gradmend.compiler.frontend.origins import offers
from gradmend.compiler.frontend.surface import Surface
from gradmend.compiler.frontend.tracing import exits, loops
from gradmend.compiler.frontend.tracing.array_layouts import layout_of
from gradmend.compiler.frontend.tracing.branches import Truth
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.cells import Cell, note_aliases, storages_in
from gradmend.compiler.frontend.tracing.frames import value_of
from gradmend.compiler.frontend.tracing.functions import Stream
from gradmend.compiler.frontend.tracing.layouts import Mismatch
from gradmend.compiler.frontend.tracing.lists import Listed
from gradmend.compiler.frontend.tracing.objects import adopted, by_method, real, variable_for
from gradmend.compiler.frontend.tracing.open_loop import SHORT, Body
from gradmend.compiler.frontend.tracing.storage import Storage
from gradmend.compiler.frontend.tracing.values import present, settled
from gradmend.compiler.ir import sizes
from gradmend.compiler.ir.sizes import Dim, Sym
from gradmend.compiler.ir.types import BOOL

_REPEATABLE: tuple[Any, ...] = (
    tuple,
    list,
    dict,
    set,
    frozenset,
    str,
    bytes,
    type({}.keys()),
    type({}.values()),
    type({}.items()),
)


class Lazy:
    """An iterator. Python spends it, so capture allows one use, in the region that made it."""

    _is_lazy = True

    def __init__(self) -> None:
        self.home = builder().region
        self.is_spent = False

    def spend(self) -> None:
        if self.is_spent or builder().region is not self.home:
            raise Unsupported("an iterator is consumed more than once")
        self.is_spent = True

    def real(self) -> Any:
        return iter(real(items_of(self)))


class Counted(Lazy):
    def __init__(self, count: Dim, item: Callable[[Dim], Any], rolls: bool = True) -> None:
        """Without `rolls`, the items are Python objects that only a known position can pick."""
        super().__init__()
        self.count, self.item, self.rolls = count, item, rolls
        # Run after the loop.
        self.checks: list[Callable[[], None]] = []
        # The lists and vectors that an item is read from only when it is asked for.
        self.reads: list[Storage] = []


class Nested(Lazy):
    """`itertools.product` and `np.ndindex`."""

    def __init__(self, levels: list[Counted], item: Callable[[tuple[Any, ...]], Any] = tuple) -> None:
        super().__init__()
        self.levels, self.item = levels, item


@dataclass(frozen=True)
class Range:
    """A `range` whose bounds are not all known."""

    start: Dim
    stop: Dim
    step: Dim
    _is_lazy = True

    @property
    def count(self) -> Dim:
        b = builder()
        if not b.proves(self.step, -1):
            b.require_at_most(1, self.step, ValueError, "the step of a range is not positive", assumed=True)
        reach, stride = (
            (self.start - self.stop, -self.step) if b.proves(self.step, -1) else (self.stop - self.start, self.step)
        )
        return sizes.floor_divide((reach if b.proves(0, reach) else sizes.maximum(reach, 0)) + stride - 1, stride)

    def real(self) -> range:
        return range(real(self.start), real(self.stop), real(self.step))

    def _as_array(self) -> Any:
        return builder().call(np.arange, self.start, self.stop, self.step)


def counted(iterable: Any) -> Counted | None:
    """None for what has no length beforehand."""
    source = settled(present(iterable))
    if isinstance(source, Model):
        rows = source._iterated()
        return Counted(rows.length, lambda at: settled(rows.item(at))) if isinstance(rows, Rows) else counted(rows)
    if isinstance(source, Counted):
        source.spend()
        return source
    if isinstance(source, (range, Range)):
        count = len(source) if isinstance(source, range) else source.count
        return Counted(count, lambda at: source.start + source.step * at)
    if isinstance(source, Listed):
        return _of_list(source)
    if isinstance(source, Surface) or (isinstance(source, np.ndarray) and source.dtype.kind in "biufc"):
        return _of_array(asarray(source))
    if id(source) in builder().dict_views:
        return _of_view(*builder().dict_views[id(source)])
    if isinstance(source, _REPEATABLE):
        items = tuple(source)
        if len(items) > SHORT and all(type(item) in (int, float) for item in items):
            return _of_list(Listed(items))
        return Counted(len(items), lambda at: settled(items[at]), rolls=False)
    if offers(source, "_as_array"):
        return _of_array(source._as_array())
    return None


def _of_array(array: Any) -> Counted:
    if not array.shape:
        raise TypeError("iteration over a 0-d array")
    found = Counted(array.shape[0], lambda at: settled(array[at]))
    found.reads = list(storages_in(array)) if len(array.shape) == 1 else []
    return found


def _of_view(view: Any, owner: dict[Any, Any]) -> Counted:
    """A value is read when its turn comes."""
    keys = tuple(owner)

    def item(at: Any) -> Any:
        variable = variable_for(owner, keys[at])
        value = settled(owner[keys[at]] if variable is None else variable[0].read(variable[1]))
        return (keys[at], value) if isinstance(view, ItemsView) else value

    return Counted(len(keys), item, rolls=False)


def _of_list(source: Listed) -> Counted:
    resizes, count = source.resizes, source.length

    def item(at: Dim) -> Any:
        check()
        return settled(source.item_at(at))

    def check() -> None:
        if source.resizes != resizes:
            raise Unsupported("a list changes its length while it is iterated over")

    rolls = source.is_staged or (count > SHORT and all(type(each) in (int, float) for each in source))
    found = Counted(count, item, rolls)
    found.checks, found.reads = [check], [source.token]
    return found


def run_over(iterable: Any, body: Body) -> None:
    """Run `body`, whose `step` takes an item."""
    source = present(iterable)
    if isinstance(source, Stream):
        _run_fed(source, body)
    elif type(source) is itertools.count and builder().facts.lets_lengths_vary():
        _run_endless(_own_iterator(source), body)
    elif isinstance(source, Nested):
        source.spend()
        _run_nested(source, body, ())
    elif (found := counted(source)) is not None:
        _run_counted(found, body)
    elif (made := by_method("__iter__", source)) is not NotImplemented:
        run_over(made, body)
    else:
        loops.run_unrolled(body, map(adopted, _own_iterator(source)))


def _own_iterator(source: Any) -> Iterator[Any]:
    iterator: Iterator[Any] = iter(source)
    b = builder()
    if iterator is source and b.allocated.get(id(source), (None, None))[1] is not b.region:
        raise Unsupported("an iterator that outlives the loop is consumed")
    return iterator


def _run_counted(source: Counted, body: Body) -> None:
    by_position = replace(body, step=lambda at: body.step(source.item(at)))
    if source.rolls or isinstance(source.count, Sym):
        loops.run_counted(by_position, source.count)
    else:
        loops.run_unrolled(by_position, range(source.count))
    for check in source.checks:
        check()


def _run_nested(source: Nested, body: Body, chosen: tuple[Any, ...]) -> None:
    if len(chosen) == len(source.levels):
        body.step(source.item(chosen))
        return
    with builder().within(len(chosen)):
        _run_counted(
            source.levels[len(chosen)], replace(body, step=lambda item: _run_nested(source, body, (*chosen, item)))
        )


def _run_endless(numbers: Iterator[Any], body: Body) -> None:
    first, second = next(numbers), next(numbers)
    if type(first) is not int or type(second) is not int:
        raise Unsupported("`itertools.count` counts in something other than integers")
    # It is spent, whatever was taken from it.
    del builder().allocated[id(numbers)]
    loops.run_while(replace(body, step=lambda at: body.step(first + (second - first) * at), test=lambda: True))


def _run_fed(source: Stream, body: Body) -> None:
    """How the consumer leaves is kept in cells, because the generator's own loops lie in between."""
    b, frame = builder(), body.frame
    consumer, home = b.key, b.region
    kept: dict[str, Cell] = {}
    originals: list[Storage] = []

    def take(item: Any) -> Truth:
        with b.within(consumer):
            body.step(item)
        stops = exits.stops(frame)
        for name, unset in exits.LEAVING_A_LOOP.items():
            if (value := value_of(frame.entry(name))) is not unset:
                layout = layout_of(value)
                with b.back_in(home):
                    kept[name] = kept.get(name) or Cell(layout, unset)
                if not kept[name].accepts(value):
                    raise Mismatch
                kept[name].store(value)
                originals.extend(storages_in(value))
        exits.begin_iteration(frame)
        return stops

    source.feed(take, body.can_stop)
    for name, cell in kept.items():
        frame.set(name, cell.load())
    note_aliases(frame.entry(exits.RESULT), originals)


def items_of(iterable: Any) -> tuple[Any, ...]:
    """Every item, where Python needs them one by one."""
    found = counted(iterable)
    if found is None:
        return tuple(builder().call(list, iterable))
    count = found.count.__index__()
    if count > 8 * loops.MOST_UNROLLED:
        raise Unsupported(f"{count} items would have to be traced one by one")
    return tuple(map(found.item, range(count)))


def unpacked(iterable: Any, wanted: int) -> tuple[Any, ...]:
    found = counted(iterable)
    if found is None:
        return items_of(iterable)
    builder().same_size(found.count, wanted, f"expected {wanted} values to unpack")
    return tuple(map(found.item, range(wanted)))


def combined(sources: list[Counted], count: Dim, item: Callable[[Dim], Any]) -> Counted:
    """An iterator made from others."""
    made = Counted(count, item, all(source.rolls for source in sources))
    made.checks = [check for source in sources for check in source.checks]
    made.reads = [storage for source in sources for storage in source.reads]
    return made


def read_ahead(source: Counted) -> Counted:
    """For what takes its items earlier in Python than here, so that a write in between must be refused."""
    witness = Storage(builder(), (1,), BOOL)
    witness.depend_on({each for storage in source.reads for each in (storage, *storage.aliases)})

    def item(at: Dim) -> Any:
        witness.visit()
        return source.item(at)

    return combined([source], source.count, item)


def all_counted(iterables: Iterable[Any]) -> list[Counted]:
    """For `zip` and its like. What has no length beforehand is gathered first, which only a finite one survives."""
    found = []
    for iterable in iterables:
        if isinstance(iterable, Stream) or type(iterable) in (itertools.count, itertools.cycle, itertools.repeat):
            raise Unsupported("a generator is consumed in step with something else")
        one = counted(iterable) or counted(builder().call(list, iterable))
        assert one is not None
        found.append(one)
    return found
