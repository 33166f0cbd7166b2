"""Links each value that left the framework to the constant that it came back as."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from gradmend.diagnose import source
from gradmend.diagnose.defuse import Reach, items_used
from gradmend.diagnose.flow import Edge, Exit, Flow, Node, Role, Stack, leaf

_DIGESTED = 256
_DOUBT = 3


def digest(array: Any) -> int | None:
    """A fingerprint that survives a reshape or a change of float type. None for a value too common to tell by."""
    array = np.asarray(array)
    if array.dtype.kind not in "fiu" or array.size == 0:
        return None
    with np.errstate(all="ignore"):
        head = array.flat[:_DIGESTED].astype("float32")
        common = (head == head[0]).all() and (array.size > 1 or head[0] * 16 == np.round(head[0] * 16))
    return None if common else hash((array.size, head.tobytes()))


def is_coarse(array: Any) -> bool:
    """Whether it takes only whole numbers or a few distinct values, as masks and labels do."""
    array = np.asarray(array)
    with np.errstate(all="ignore"):
        head = array.flat[:_DIGESTED].astype("float32")
        return bool((head == np.round(head)).all() or len(np.unique(head)) * 8 <= head.size)


def link_exits(flow: Flow) -> None:
    """Give each exit an edge to the first later constant that it feeds and that leads to the loss.

    The sweep runs backwards in time, so a constant that only leads to the loss by a later exit counts too.
    """
    exits, flow.exits = sorted(flow.exits, key=lambda exit_: exit_.time), []
    if not exits:
        return
    sweep = _Sweep(flow)
    for exit_ in reversed(list(_without_dropped_weights(exits))):
        sweep.rewind(exit_.time)
        sweep.link(exit_)


def _without_dropped_weights(exits: list[Exit]) -> Iterator[Exit]:
    """`get_weights()[0]` takes every weight out of the framework, but only the first goes any further."""
    for stack, run in groupby(exits, lambda exit_: exit_.place.stack):
        used = items_used(stack[0]) if stack and source.callee(stack[0]) == "get_weights()" else None
        order: dict[Node, int] = {}
        for exit_ in run:
            if used is None or order.setdefault(leaf(exit_.node), len(order)) in used:
                yield exit_


class _Sweep:
    def __init__(self, flow: Flow) -> None:
        self._nodes = flow.nodes
        self._time = len(flow.nodes)
        self._reach = Reach()
        self._useful: set[Node] = set()
        # The earliest useful constant yet seen at each place, ordered from latest to earliest.
        self._by_stack: dict[Stack, Node] = {}
        self._by_digest: dict[int, Node] = {}
        for loss in flow.losses:
            self._mark(loss)

    def _mark(self, start: Node) -> None:
        pending = [start]
        while pending:
            node = pending.pop()
            if node not in self._useful:
                self._useful.add(node)
                pending.extend(edge.origin for edge in node.inputs)

    def rewind(self, time: int) -> None:
        while self._time > time:
            self._time -= 1
            node = self._nodes[self._time]
            if node.role is Role.CONSTANT and node in self._useful:
                self._by_stack.pop(node.place.stack, None)
                self._by_stack[node.place.stack] = node
                if node.digest is not None:
                    self._by_digest[node.digest] = node

    def link(self, exit_: Exit) -> None:
        twin = self._by_digest.get(exit_.digest) if exit_.digest is not None else None
        heir, known = self._heir(exit_)
        cut = exit_.cut
        if cut is not None and not cut.what and cut.cause == "left-framework" and cut.stack:
            cut = replace(cut, what=source.callee(cut.stack[0]))
        if cut is not None and not known:
            # Equal values alone cannot tell the guilty exit from a line that logs the same tensor.
            cut = replace(cut, doubt=cut.doubt + _DOUBT, certain=twin is not None)
        for entry in {twin, heir}:
            if entry is not None:
                entry.inputs.append(Edge(exit_.node, cut))
                self._mark(exit_.node)

    def _heir(self, exit_: Exit) -> tuple[Node | None, bool]:
        """The first constant that the source text says it reaches; failing that, the first with no text to ask."""
        guess = None
        for stack in reversed(self._by_stack):
            reaches = self._reach(exit_.place.stack, stack)
            if reaches:
                return self._by_stack[stack], True
            if reaches is None and guess is None and stack and exit_.place.stack:
                guess = self._by_stack[stack]
        return guess, False
