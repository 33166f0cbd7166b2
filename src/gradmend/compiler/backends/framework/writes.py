"""Stores and scatters on lifted buffers.

A buffer has a copy for each lane that was open when it was made. The lanes opened since then share it.
"""

from __future__ import annotations

from gradmend.compiler.backends.framework import access, reductions
from gradmend.compiler.backends.framework.environment import Environment
from gradmend.compiler.backends.framework.lanes import Lanes, Lifted, Space, in_order, lanes_of, sizes_of
from gradmend.compiler.backends.framework.lifting import region
from gradmend.compiler.backends.framework.schedule import how_of
from gradmend.compiler.ir.graph import Op
from gradmend.compiler.ir.sizes import Dim, at_most, product, symbol
from gradmend.compiler.ir.types import BOOL, INT


def perform(v: Environment, op: Op) -> None:
    space, buffer, how = v.space, op.operands[0], how_of(op)
    entries, axes, shape = region(v, op)
    value = space.as_scalar(v.fitted(op.operands[1], shape), axes)
    inside = (space.below(symbol(lane), v.dim(dim)) for lane, dim in zip(axes, shape, strict=True) if v.is_ragged(dim))
    # What the mask said when the buffer was made still holds, and need not be applied to the buffer again.
    own, mask = v.homes[buffer]
    mask = space.both(None if v.mask is mask else v.mask, *inside)
    named = {lane for entry in entries for lane in space.lanes_in(entry)}
    x = v.get(buffer)
    x = space.spread(x, in_order({*x.lanes, *(named | set(lanes_of(value, mask))).intersection(own)}))
    shared = tuple(lane for lane in (*v.lanes, *axes) if lane not in own and lane not in named)
    if how == "sum" and x.kind != "bool":
        v.values[buffer] = access.add(
            space, x, entries, access.collapsed(space, space.masked(value, mask, 0), how, shared)
        )
        return
    if how is None:
        value, mask = _last(space, value, mask, shared)
    elif op.name == "scatter":
        # Adding to booleans sets those that any true value names.
        value, mask = _last(space, space.number(True, BOOL), space.both(mask, value), shared)
    elif op.params.get("compares"):
        value, v.values[op.result] = _contest(
            space, op, access.read(space, x, entries), value, space.both(mask, v.mask), shared
        )
        mask = _anywhere(space, mask, shared)
    else:
        last = op.params.get("last", False)
        value = access.collapsed(space, space.masked(value, mask, reductions.neutral(how, x.dtype)), how, shared, last)
        pair = access.read(space, x, entries), value
        value, mask = space.each(reductions.COMBINERS[how], *pair[:: -1 if last else 1]), _anywhere(space, mask, shared)
    x = space.spread(x, in_order({*x.lanes, *set(value.lanes).intersection(own)}))
    v.values[buffer] = access.write(space, x, entries, value, mask)


def _anywhere(space: Space, mask: Lifted | None, lanes: Lanes) -> Lifted | None:
    if mask is None:
        return None
    return space.both(access.collapsed(space, mask, "any", tuple(lane for lane in lanes if lane in mask.lanes)))


def _last(space: Space, value: Lifted, mask: Lifted | None, shared: Lanes) -> tuple[Lifted, Lifted | None]:
    """Along a lane that neither moves the store nor masks it, only the last iteration counts."""
    steady = [lane for lane in shared if lane not in lanes_of(mask)]
    mask = space.both(mask, *(space.below(0, lane.size) for lane in steady if not at_most(1, lane.size)))
    if any(lane in steady and not at_most(1, lane.size) for lane in value.lanes):
        return value, mask
    if set(steady).isdisjoint(value.lanes):
        return value, mask
    places = [lane.size - 1 if lane in steady else symbol(lane) for lane in value.lanes]
    return access.read(space, Lifted(value.value), places), mask


def _contest(
    space: Space, op: Op, old: Lifted, new: Lifted, mask: Lifted | None, shared: Lanes
) -> tuple[Lifted, Lifted]:
    """The extreme after `if new > old: old = new` in every iteration, and where it was won for the last time."""
    how, last = op.params["how"], op.params["last"]

    def beats(a: Lifted, b: Lifted) -> Lifted:
        return space.each("less_equal" if last else "less", *(b, a)[:: 1 if how == "max" else -1])

    wins = space.both(beats(new, old), mask) or space.number(True, BOOL)
    if not shared:
        return space.each("where", wins, new, old), wins
    is_number = space.each("equal", new, new) if new.kind == "float" else None
    entered = space.masked(new, space.both(is_number, mask), reductions.neutral(how, new.dtype))
    best = access.collapsed(space, entered, how, shared, last)
    wins = space.each("logical_and", wins, space.each("equal", new, best))
    turn: Dim = sum(symbol(lane) * product(sizes_of(shared[n + 1 :])) for n, lane in enumerate(shared))
    order = "max" if last else "min"
    turns = space.masked(space.integer(turn), wins, reductions.neutral(order, INT))
    is_final = space.each("equal", turns, access.collapsed(space, turns, order, shared))
    # Only a tie with an infinite start needs to know whether anything was entered at all.
    improved = access.collapsed(space, wins, "any", shared) if last else beats(best, old)
    return space.each("where", improved, best, old), space.each("logical_and", wins, is_final)
