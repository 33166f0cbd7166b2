"""An array that a loop only appends to, with `np.append` or `np.concatenate`, becomes a stack of its pieces."""

from __future__ import annotations

from typing import Any

from gradmend.compiler.frontend.library.values import cast
from gradmend.compiler.frontend.tracing.appending import appended_to, origin
from gradmend.compiler.frontend.tracing.arrays import StagedArray
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.facts import CannotRoll
from gradmend.compiler.frontend.tracing.frames import value_of
from gradmend.compiler.frontend.tracing.layouts import blank
from gradmend.compiler.frontend.tracing.open_loop import ROUNDS, LoopVariable
from gradmend.compiler.ir.graph import Span, Value
from gradmend.compiler.ir.sizes import Dim, Shape, values_in
from gradmend.compiler.ir.types import FLOAT64, held_as

_UNEVEN = "an array does not grow by the same amount in every iteration"
# The next pass corrects it.
_GUESSED_ROUNDS = 100


def _appended(start: Any, end: Any) -> tuple[int, Value] | None:
    """The axis and the piece, if `end` is `start` with something joined on."""
    if not (isinstance(start, StagedArray) and isinstance(end, StagedArray) and start.shape):
        return None
    heads = {origin(start.read())}
    if start.kind == "float" and start.dtype != end.dtype:
        # The first piece that is appended widens it.
        widened = (op for op in builder().definitions.values() if op.name == "to_float64")
        heads = {op.result for op in widened if origin(op.operands[0]) in heads}
    return appended_to(heads, end)


def noticed(variable: LoopVariable, start: Any, end: Any) -> bool:
    """Whether the variable grows evenly. If so, the next pass will know."""
    b, loop, found = builder(), variable.loop, _appended(start, end)
    if found is None:
        return False
    axis, piece = found
    size = b.inputs.portable(piece.shape[axis])
    if size is not None and loop.rounds is None:
        raise b.facts.restart_with(ROUNDS, loop.construct.key, value=_GUESSED_ROUNDS)
    if size is None or loop.count is None or loop.can_stop or b.facts.times_learnt(*variable.key("grows")) > 2:
        if b.facts.lets_lengths_vary():
            return False
        raise CannotRoll(_UNEVEN, loop.construct.site)
    b.facts.learn(*variable.key("grows"), value=(axis, size, end.dtype))
    began_empty = (variable.frame, variable.name) in loop.none_before_peeling and loop.peeled == 1
    if began_empty and start.shape == piece.shape and b.facts.get(*variable.key("from none")) is None:
        b.facts.learn(*variable.key("from none"))
    raise b.facts.restart_with(*variable.key("grows"), value=(axis, size, end.dtype))


def begun(variable: LoopVariable, first: Any) -> Any:
    b = builder()
    noted = b.facts.get(*variable.key("grows"))
    if noted is None or not isinstance(first, StagedArray) or noted[0] >= len(first.shape):
        return None
    axis, size = noted[0], b.inputs.restored(noted[1])
    if size is None or variable.loop.count is None or variable.loop.can_stop:
        return None
    grown = Growth(variable, axis)
    with b.back_in(variable.loop.outer):
        first = cast(first, noted[2]) if first.kind == "float" else first
        grown.head = first.read()
    grown.allocate((*first.shape[:axis], size, *first.shape[axis + 1 :]), first)
    grown.resume()
    return grown


class Growth:
    """The way of such a variable. Without a `head`, it is None until the first iteration makes it one piece."""

    entry: Any

    def __init__(self, variable: LoopVariable, axis: int) -> None:
        self.variable, self.loop, self.axis = variable, variable.loop, axis
        self.head: Value | None = None

    def allocate(self, shape: Shape, like: StagedArray) -> None:
        b = builder()
        assert self.loop.count is not None
        if not all(b.is_visible(value, self.loop.outer) for dim in shape for value in values_in(dim)):
            raise CannotRoll(_UNEVEN, self.loop.construct.site)
        self.dtype = like.dtype
        with b.back_in(self.loop.outer):
            self.stack = blank((self.loop.count, *shape), held_as(like.dtype))

    def start_from(self, piece: Any) -> None:
        if not isinstance(piece, StagedArray) or self.axis >= len(piece.shape):
            raise CannotRoll(_UNEVEN, self.loop.construct.site)
        self.allocate(piece.shape, piece)
        self.stack.leading(self.loop.index)._assign(piece)
        piece.storage.has_escaped = True

    def resume(self) -> None:
        """The ops that this emits are dropped again, unless the body reads what it has gathered so far."""
        self.entry = self._joined(self.loop.index)
        self.entry.storage.has_escaped = True

    def _joined(self, count: Dim) -> StagedArray:
        b, axis, shape = builder(), self.axis, self.stack.shape[1:]
        rows = self.stack.leading(Span(0, 1, count)).read()
        order = (*range(1, axis + 1), 0, *range(axis + 1, len(shape) + 1))
        value = b.reshaped(b.transposed(rows, order), (*shape[:axis], count * shape[axis], *shape[axis + 1 :]))
        joined = b.from_value(value if self.head is None else b.emit("concatenate", self.head, value, axis=axis))
        joined.dtype = self.dtype
        return joined

    def close(self, end: Any) -> None:
        end = value_of(end)
        found = _appended(self.entry, end)
        if found is None or (end.dtype != self.dtype and (self.head is None or end.dtype != FLOAT64)):
            raise CannotRoll(_UNEVEN, self.loop.construct.site)
        if (found[0], found[1].shape, end.dtype) != (self.axis, self.stack.shape[1:], self.dtype):
            noticed(self.variable, self.entry, end)
        self.stack.leading(self.loop.index)._assign(builder().from_value(found[1]))

    def after(self) -> Any:
        assert self.loop.count is not None
        return self._joined(self.loop.count)
