"""The part of the builder that knows only the graph: its open blocks, its ops, and what is proved of its sizes."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from gradmend.compiler.errors import Site, Unsupported
from gradmend.compiler.frontend.array import Array
from gradmend.compiler.frontend.engine import Engine
from gradmend.compiler.frontend.tracing.facts import Facts, Key
from gradmend.compiler.frontend.tracing.regions import Construct, Region
from gradmend.compiler.ir import sizes
from gradmend.compiler.ir.bounds import upper_bound
from gradmend.compiler.ir.graph import Op, Value
from gradmend.compiler.ir.ops import structural
from gradmend.compiler.ir.sizes import Dim, Shape, Sym

MOST_OPS, _MANY_OPS = 20_000, 4000
# What is made of the inputs' sizes alone gets a name later, since a result's shape must not have one.
_INTRICATE_SHAPE = 128


class TooLong(Unsupported):
    pass


class GraphWriter(Engine):
    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.is_detaching = False
        self.regions = [Region(Construct(None, None))]
        self.clock = 0
        self.site: Site | None = None
        self.path: Key = None
        self.node: Any = None
        self.definitions: dict[Value, Op] = {}
        self.homes: dict[Value, Region] = {}
        # Above zero inside `try` and generators, where a failed check need not be an error in Python.
        self.assuming = 0
        self.catching = 0
        self.has_caught = False
        self.changed_buffers: set[Value] = set()
        # The integers that stand for sizes too intricate to spell.
        self.abbreviations: set[Value] = set()
        self._oldest_change = 0
        self._op_count = self._proof_steps = 0
        # Checks an array's first contents before it is written.
        self.before_write: Callable[[Value | None], None] = lambda _: None
        # The tensors that the function has met. The driver fills it in.
        self.inputs: Any

    @abstractmethod
    def apply(self, name: str, operands: tuple[Array, ...], params: dict[str, Any]) -> list[Any]: ...

    @abstractmethod
    def from_value(self, value: Value) -> Any: ...

    @abstractmethod
    def from_known(self, known: np.ndarray) -> Any: ...

    @abstractmethod
    def read(self, array: Array) -> Value: ...

    @abstractmethod
    def ask_to_write(self, array: Any) -> None: ...

    @property
    def region(self) -> Region:
        return self.regions[-1]

    @property
    def scope(self) -> Region:
        return self.region

    @property
    def key(self) -> Key:
        return (self.path, self.node)

    @property
    def steps(self) -> int:
        """A measure of the work done so far, roughly in proportion to the time."""
        return self.clock + self._op_count + self._proof_steps

    def regions_inside(self, home: Region) -> list[Region]:
        return self.regions[home.depth + 1 :]

    def loop_inside(self, home: Region) -> Region | None:
        return next((region for region in self.regions[home.depth + 1 :] if region.construct.is_loop), None)

    def is_visible(self, value: Value, within: Region | None = None) -> bool:
        home = self.homes.get(value, self.regions[0])
        return home.is_open and (within is None or home.depth <= within.depth)

    def can_name(self, dim: Dim) -> bool:
        return all(map(self.is_visible, sizes.values_in(dim)))

    @contextmanager
    def back_in(self, region: Region) -> Iterator[None]:
        """Write to the end of an enclosing block, which is just before the construct that is open in it."""
        regions, self.regions = self.regions, self.regions[: region.depth + 1]
        try:
            yield
        finally:
            self.regions = regions

    @contextmanager
    def reopened(self, region: Region) -> Iterator[None]:
        self.regions.append(region)
        region.is_open = True
        try:
            yield
        finally:
            self.regions.pop().is_open = False

    @contextmanager
    def within(self, label: Any = None) -> Iterator[None]:
        """Comes back to this place afterwards. With a label, as for a call, what is traced gets keys of its own."""
        outside = self.path, self.node, self.site
        if label is not None:
            self.path = self.facts.named((self.path, self.node, label))
        yield
        self.path, self.node, self.site = outside

    def tick(self) -> int:
        self.clock += 1
        return self.clock

    def note_effect(self, made_at: int = 0) -> None:
        """Something is changed that has been there since that time."""
        self._oldest_change = min(self._oldest_change, made_at)

    def call_for_effects(self, function: Callable[..., Any], *args: Any) -> tuple[Any, bool]:
        """The result, and whether the call may change anything older than itself, or never end."""
        earlier = self._oldest_change
        start = self._oldest_change = self.tick()
        result = self.call(function, *args)
        has_effects = self._oldest_change < start
        self.note_effect(earlier)
        return result, has_effects

    def add(self, op: Op) -> Op:
        self._op_count += 1
        if self._op_count > MOST_OPS or (self._op_count > _MANY_OPS and self.facts.cut_unrolling_short()):
            raise TooLong(f"the function unrolls to more than {MOST_OPS:,} operations")
        self.region.block.append(op)
        for result in op.results:
            self.definitions[result] = op
            self.homes[result] = self.region
        return op

    def emit_effect(self, name: str, *operands: Value, **params: Any) -> Op:
        if name in ("store", "scatter"):
            self.changed_buffers.add(operands[0])
        if name == "call" and params["routine"].is_ordered:
            self.note_effect()
        types = structural.result_types(name, operands, params)
        return self.add(Op(name, operands, tuple(Value(*each) for each in types), params, self.site))

    def emit(self, name: str, *operands: Value, **params: Any) -> Value:
        return self.emit_effect(name, *operands, **params).result

    def constant(self, known: Any) -> Value:
        if known.ndim and known.size and not any(known.strides):
            return self.emit("broadcast", self.constant(np.asarray(known.flat[0])), shape=known.shape)
        return self.emit("const", value=known)

    def size(self, dim: Dim) -> Value:
        return self.emit("size", dim=dim) if isinstance(dim, Sym) else self.constant(np.asarray(dim, np.int64))

    def alloc(self, initial: Value, shape: Shape) -> Value:
        buffer = self.emit("alloc", initial, shape=shape)
        buffer.is_buffer = True
        return buffer

    def transposed(self, value: Value, axes: tuple[int, ...]) -> Value:
        return value if axes == tuple(sorted(axes)) else self.emit("transpose", value, axes=axes)

    def reshaped(self, value: Value, shape: Shape) -> Value:
        return value if value.shape == shape else self.emit("reshape", value, shape=shape)

    @contextmanager
    def detaching(self) -> Iterator[None]:
        before, self.is_detaching = self.is_detaching, True
        yield
        self.is_detaching = before

    def compute(self, name: str, operands: list[Any], params: dict[str, Any]) -> list[np.ndarray]:
        with np.errstate(all="ignore"):
            return structural.compute(name, operands, params)

    def as_dim(self, value: Any) -> Dim:
        if isinstance(value, Array):
            return self.size_of(value)
        return value if isinstance(value, Sym) else value.__index__()

    def abbreviated(self, dim: Dim) -> Dim:
        """`dim`, or a new integer of its value if it has grown too intricate to reason about."""
        intricacy, is_fixed = sizes.intricacy(dim), self.inputs.sizes.__contains__
        if intricacy <= sizes.INTRICATE or (intricacy <= _INTRICATE_SHAPE and all(map(is_fixed, sizes.values_in(dim)))):
            return dim
        if (known := sizes.pinned(dim)) is not None:
            return known
        # Later passes would put `dim` back in the place of a bare `size`.
        value = self.emit("add", self.size(dim), self.size(0))
        value.low = 0 if sizes.at_most(0, dim) else None
        high = upper_bound(dim, is_fixed)
        value.high = high if high is not None and sizes.intricacy(high) <= sizes.INTRICATE else None
        self.abbreviations.add(value)
        return sizes.symbol(value)

    def proves(self, a: Dim, b: Dim) -> bool:
        """Whether `a <= b` here, by the bounds and by the conditions of the branches taken."""
        self._proof_steps += 4 * (sizes.intricacy(a) + sizes.intricacy(b))
        if sizes.at_most(a, b):
            return True
        for region in self.regions:
            if any(sizes.at_most(given, b - a) for given in region.givens):
                region.relies_on_givens = True
                return True
        return False

    def wrapped(self, at: Dim, size: Dim) -> Dim:
        """`at`, counted from the end if it is negative."""
        return at if self.proves(0, at) else at - size * sizes.maximum(sizes.minimum(at, 0), -1)

    def position(self, at: Any, size: Dim) -> Dim:
        at = self.as_dim(at)
        if isinstance(at, int) and isinstance(size, int) and not -size <= at < size:
            message = f"index {at} is out of bounds for an axis of size {size}"
            if not size:
                raise IndexError(message)
            self.require(self.lift(False), IndexError, message)
            return 0
        if not self.proves(0, at):
            self.require_at_most(-size, at, IndexError, "an index is out of bounds")
        self.require_at_most(at + 1, size, IndexError, "an index is out of bounds")
        return self.wrapped(at, size)

    def require_at_most(self, a: Dim, b: Dim, error: type[Exception], message: str, assumed: bool = False) -> None:
        if not self.proves(a, b):
            self.require(self.apply("less_equal", (self.lift(a), self.lift(b)), {})[0], error, message, assumed)

    def require(self, holds: Array, error: type[Exception], message: str, assumed: bool = False) -> None:
        known = holds._known()
        if known is not None and known.all():
            return
        if known is not None and len(self.regions) == 1:
            raise error(message)
        self.has_caught |= self.catching > 0
        self.emit_effect(
            "require", self.read(holds), error=error, message=message, assumed=assumed or self.assuming > 0
        )

    def same_size(self, a: Dim, b: Dim, message: str) -> Dim:
        if a == b or (self.proves(a, b) and self.proves(b, a)):
            self.inputs.note_equal(a, b)
            return b if isinstance(b, int) else a
        if sizes.pinned(a - b) is not None:
            raise ValueError(message)
        # NumPy would also accept a size that turns out to be 1.
        self.require(self.apply("equal", (self.lift(a), self.lift(b)), {})[0], ValueError, message, assumed=True)
        return b if isinstance(b, int) else a
