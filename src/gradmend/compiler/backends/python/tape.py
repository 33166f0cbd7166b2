"""The record of one run, and its reversal.

Every differentiated scalar and every block of differentiated memory has a *slot* in the list of adjoints.
A block's adjoint is laid out like the block itself, so views that alias share their adjoints too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakSet

import numpy as np

from gradmend.compiler.ir.ops.pullbacks import unbroadcast

Adjoints: TypeAlias = list[Any]
# Holds values for the reverse pass. The entry is swapped for a copy just before its memory is overwritten.
Loan: TypeAlias = list[np.ndarray]


class Place(NamedTuple):
    """A view of a block, counted in elements."""

    slot: int
    block_size: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    overlaps: bool

    def within(self, adjoints: Adjoints) -> np.ndarray:
        block = _block(adjoints, self.slot, self.block_size)
        if 0 in self.shape:
            return np.zeros(self.shape)
        return np.ndarray(self.shape, np.float64, block, 8 * self.offset, tuple([8 * step for step in self.strides]))

    def positions(self, indices: Sequence[np.ndarray] = ()) -> np.ndarray:
        """Where in the block each element of `view[indices]` lies."""
        found = np.asarray(self.offset)
        for index, size, step in zip(indices, self.shape, self.strides, strict=False):
            found = found + np.where(index < 0, index + size, index) * step
        for size, step in zip(self.shape[len(indices) :], self.strides[len(indices) :], strict=True):
            found = found[..., None] + np.arange(size) * step
        return found


# Where a value's adjoint lives: in a view, in a scalar's slot, or nowhere (0) for a constant.
Home: TypeAlias = Place | int


class Block:
    """The memory that an array shares with its views."""

    __slots__ = (
        "__weakref__",
        "aliases",
        "epoch",
        "is_outside",
        "loans",
        "memory",
        "overlaps",
        "shared",
        "slot",
        "stale",
        "stand_ins",
        "written",
    )

    def __init__(self, memory: np.ndarray, shared: bool = False) -> None:
        self.memory = memory
        self.slot = 0
        # Code that is not traced can reach the memory, and so change it unseen.
        self.shared = shared
        self.overlaps = self.is_outside = False
        # The other blocks on the same memory, which `detach` makes.
        self.aliases: tuple[Block, ...] = ()
        # None, or whether any write was one that the gradient follows, with the user's line.
        self.written: tuple[bool, str] | None = None
        self.loans: dict[Any, Loan] = {}
        self.epoch = 0
        # For each element, the error that reading it is, if any is.
        self.stale: np.ndarray | None = None
        # Copies that stand for views of the same memory. A write to one makes the others stale.
        self.stand_ins: WeakSet[Block] | None = None

    def staleness(self) -> np.ndarray:
        if self.stale is None:
            self.stale = np.full(self.memory.size, None)
        return self.stale

    def lend(self, view: np.ndarray, offset: int, epoch: int) -> Loan:
        if self.shared and self.epoch != epoch:
            self.loans, self.epoch = {}, epoch
        key = (offset, view.shape, view.strides)
        if key not in self.loans:
            self.loans[key] = [view.copy() if self.shared else view]
        return self.loans[key]

    def recall_loans(self) -> None:
        if not self.shared:
            for loan in self.loans.values():
                loan[0] = loan[0].copy()
        self.loans = {}


class Tape:
    """A step is `(reverse, *arguments)`, or `(None, out, a, da, b, db)` for arithmetic on the slots of scalars."""

    def __init__(self) -> None:
        self.steps: list[tuple[Any, ...]] = []
        self.slots = 0
        # Counts the calls of foreign code.
        self.epoch = 0
        self.finished = self.is_detaching = False
        # The differentiated numbers that were used as keys, each with where it was read from.
        self.keys: dict[float, Any] = {}
        self.equal_keys: dict[str, int] = {}
        # Kept so that an `except` in the user's code or in NumPy cannot hide it.
        self.refusal: Exception | None = None
        # Shared blocks that hold differentiated values must be found again, whoever holds the memory.
        self.pinned: list[Block] = []
        # A slot for each piece of text made from differentiated values, in order.
        self.spelt: list[int] = []

    def new_slot(self) -> int:
        self.slots += 1
        return self.slots

    def refuse(self, error: Exception) -> Exception:
        self.refusal = self.refusal or error
        return error

    def reverse(
        self, seeds: Sequence[tuple[Home, np.ndarray]], inputs: Sequence[Home], sparse: bool = False, start: int = 0
    ) -> list[np.ndarray | None]:
        """The gradient of each input, given a cotangent for each output. The tape is left as it was.

        With `sparse`, an input that no cotangent reaches gets None. The steps before `start` are left out.
        """
        adjoints: Adjoints = [0.0] * (self.slots + 1)
        with np.errstate(all="ignore"):
            for home, cotangent in seeds:
                accumulate(adjoints, home, cotangent)
            for step in reversed(self.steps[start:]):
                if step[0] is not None:
                    step[0](adjoints, *step[1:])
                    continue
                _, out, a, da, b, db = step
                if cotangent := adjoints[out]:
                    adjoints[a] += cotangent * da
                    adjoints[b] += cotangent * db
        return [_adjoint(adjoints, x) if x and not (sparse and untouched(adjoints, x)) else None for x in inputs]


def _block(adjoints: Adjoints, slot: int, size: int) -> np.ndarray:
    if type(adjoints[slot]) is float:
        adjoints[slot] = np.zeros(size)
    block: np.ndarray = adjoints[slot]
    return block


def untouched(adjoints: Adjoints, home: Home) -> bool:
    return type(adjoints[home.slot]) is float if isinstance(home, Place) else not adjoints[home]


def _adjoint(adjoints: Adjoints, home: Home) -> np.ndarray:
    return home.within(adjoints) if isinstance(home, Place) else np.asarray(adjoints[home])


def made_up(home: Home) -> np.ndarray:
    """A cotangent that only shows what depends on what. It is uneven, so that it does not cancel."""
    seed, shape = (home.slot, home.shape) if isinstance(home, Place) else (home, ())
    return np.random.default_rng(seed).uniform(1, 2, shape)


def accumulate(adjoints: Adjoints, home: Home, gradient: np.ndarray) -> None:
    if not isinstance(home, Place):
        adjoints[home] += float(gradient)
    elif home.overlaps:
        np.add.at(_block(adjoints, home.slot, home.block_size), home.positions(), gradient)
    else:
        view = home.within(adjoints)
        view += gradient


def reverse_call(
    adjoints: Adjoints,
    pullback: Callable[[list[np.ndarray]], Sequence[np.ndarray | None]],
    results: Sequence[Home],
    operands: Sequence[Home],
) -> None:
    """Of anything that made fresh results. Their adjoints are not needed again."""
    if all(untouched(adjoints, home) for home in results):
        return
    cotangents = [_adjoint(adjoints, home) for home in results]
    for home in results:
        adjoints[home.slot if isinstance(home, Place) else home] = 0.0
    for home, gradient in zip(operands, pullback(cotangents), strict=True):
        if home and gradient is not None:
            accumulate(adjoints, home, gradient)


def reverse_read(adjoints: Adjoints, out: int, slot: int, size: int, position: int) -> None:
    if adjoints[out]:
        _block(adjoints, slot, size)[position] += adjoints[out]


def reverse_write(adjoints: Adjoints, source: int, slot: int, position: int) -> None:
    block = adjoints[slot]
    if type(block) is not float:
        adjoints[source] += block.item(position)
        block[position] = 0.0


def reverse_move(adjoints: Adjoints, source: int, slot: int) -> None:
    """Of a scalar's move into a block of its own, which is no computation."""
    reverse_write(adjoints, source, slot, 0)


def reverse_assign(adjoints: Adjoints, target: Place, source: Home) -> None:
    if untouched(adjoints, target):
        return
    view = target.within(adjoints)
    cotangent = view.copy()
    view[...] = 0.0
    _hand_to(adjoints, source, cotangent)


def reverse_gather(adjoints: Adjoints, result: Home, source: Place, indices: Sequence[np.ndarray]) -> None:
    if not untouched(adjoints, result):
        block = _block(adjoints, source.slot, source.block_size)
        np.add.at(block, source.positions(indices).ravel(), _adjoint(adjoints, result).ravel())


def reverse_scatter(adjoints: Adjoints, target: Place, indices: Sequence[np.ndarray], source: Home, add: bool) -> None:
    if untouched(adjoints, target):
        return
    block, positions = adjoints[target.slot], target.positions(indices)
    cotangent = np.asarray(block[positions])
    if not add:
        block[positions] = 0.0
        last = np.zeros(positions.size, bool)
        last[np.unique(positions.ravel()[::-1], return_index=True)[1]] = True
        cotangent = np.where(last[::-1].reshape(positions.shape), cotangent, 0.0)
    _hand_to(adjoints, source, cotangent)


def _hand_to(adjoints: Adjoints, source: Home, cotangent: np.ndarray) -> None:
    if source:
        accumulate(adjoints, source, unbroadcast(cotangent, source.shape if isinstance(source, Place) else ()))


def may_overlap(view: np.ndarray) -> bool:
    """Whether two elements might be one in memory, as after `broadcast_to` or `sliding_window_view`."""
    reach = view.itemsize
    for step, size in sorted(
        (abs(step), size) for step, size in zip(view.strides, view.shape, strict=True) if size > 1
    ):
        if step < reach:
            return True
        reach += step * (size - 1)
    return False
