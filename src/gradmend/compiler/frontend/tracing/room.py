"""How much room a buffer needs for what loops add to it."""

from __future__ import annotations

from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.facts import UNROLLED, VARYING, CannotRoll
from gradmend.compiler.frontend.tracing.regions import Construct, Region
from gradmend.compiler.ir import sizes
from gradmend.compiler.ir.bounds import upper_bound
from gradmend.compiler.ir.graph import Value, free_values
from gradmend.compiler.ir.sizes import Dim

# Where no bound is known: the elements to spend over all runs of the loop, and the limits on the rows of one run.
_SPARE_ELEMENTS = 2**21
_FEWEST_ROWS, _MOST_ROWS = 1024, 2**17


def require_room(length: Dim, room: Dim) -> None:
    message = "a list or an array outgrows the room that the compiled code has for it"
    builder().require_at_most(length, room, ValueError, message, assumed=True)


def static_bound(size: Dim | None) -> Dim | None:
    """In the inputs' sizes, which gives a buffer of one size where a tighter bound might vary with the data."""
    return None if size is None else upper_bound(size, builder().inputs.sizes.__contains__)


def _elements_per_row(around: list[Region], width: Dim) -> Dim:
    factors = map(static_bound, (width, *(region.construct.count for region in around)))
    return sizes.product(tuple(sizes.maximum(factor, 1) for factor in factors if factor is not None))


def spare_rows(around: list[Region], width: Dim = 1) -> Dim:
    """As many rows as cost little, for a buffer that is made anew in each iteration of the loops `around`."""
    affordable = sizes.floor_divide(_SPARE_ELEMENTS, _elements_per_row(around, width))
    return sizes.maximum(sizes.minimum(affordable, _MOST_ROWS), _FEWEST_ROWS)


def guessed_rows(loop: Region, width: Dim) -> Dim:
    """For a loop with no count: a generous number, which grows with the arrays that the loop reads."""
    around = builder().regions[: loop.depth]
    volumes = dict.fromkeys(sizes.product(value.shape) for value in free_values(loop.block))
    # Buffers that are being sized now have no bound yet, and are left out.
    read = sum(bound for volume in volumes if (bound := static_bound(volume)) is not None)
    return spare_rows(around, width) + sizes.floor_divide(2 * read, _elements_per_row(around, width))


class Capacity:
    """A size that starts at `count`, and that `reserve` raises until the construct has been traced."""

    def __init__(self, count: Dim, grown_by: Construct, width: Dim) -> None:
        """`width` is the number of elements in a row."""
        b = builder()
        self.home, self.width, self.value = b.region, width, b.emit("size", dim=count)
        self.value.low = 0
        self.size = sizes.symbol(self.value)
        self._params = b.definitions[self.value].params
        self._guessed_for: set[Region] = set()
        grown_by.afterwards.append(self._settle)

    def _settle(self) -> None:
        self.value.low = self.value.high = self._params["dim"]

    def _bound(self, size: Dim | None) -> Dim | None:
        def is_fixed(value: Value) -> bool:
            return builder().is_visible(value, self.home) and value.order < self.value.order

        bound = static_bound(size)
        return upper_bound(size, is_fixed) if bound is None and size is not None else bound

    def reserve(self, length: Dim, more: Dim) -> None:
        """Make room for `more` rows each time that this point can be reached. `length` are there already."""
        b, inner = builder(), builder().regions_inside(self.home)
        loops = [region.construct for region in inner if region.construct.is_loop]
        block, start = b.region.block, len(b.region.block)
        if b.facts.get(VARYING):
            require_room(length + more, self.size)
        check = block[start:][-1:]

        def add() -> None:
            bounds = [self._bound(size) for size in (more, *(loop.count for loop in loops))]
            self._params["dim"] += sizes.product(tuple(sizes.maximum(each, 0) for each in bounds if each is not None))
            if None not in bounds:
                block[:] = [node for node in block if node not in check]
            elif not b.facts.lets_lengths_vary():
                if countless := next((loop for loop in loops if loop.count is None), None):
                    raise b.facts.restart_with(UNROLLED, countless.key)
                raise CannotRoll("a list grows in a loop whose length is not known beforehand")
            elif not inner:
                raise CannotRoll("an array grows by an amount that has no bound")
            elif inner[0] not in self._guessed_for:
                self._guessed_for.add(inner[0])
                self._params["dim"] += guessed_rows(inner[0], self.width)

        if loops and (b.facts.get(VARYING) or any(loop.count is None for loop in loops)):
            # A `while` loop may turn out to have a count, once its counter is known to be even.
            inner[0].construct.afterwards.insert(0, lambda: None if b.facts.has_changed else add())
        else:
            add()
