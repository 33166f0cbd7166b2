"""The engine that writes primitives into a graph, working out at once whatever is constant."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from gradmend.compiler.errors import Site, Unsupported
from gradmend.compiler.frontend.array import Array
from gradmend.compiler.frontend.callback import Callback
from gradmend.compiler.frontend.engine import Engine, engine
from gradmend.compiler.frontend.tracing.arrays import StagedArray
from gradmend.compiler.frontend.tracing.effects import Changes, Effects
from gradmend.compiler.frontend.tracing.facts import CannotRoll, Facts, Key, Restart, Unusable
from gradmend.compiler.frontend.tracing.guards import Guards
from gradmend.compiler.frontend.tracing.regions import Construct, Region
from gradmend.compiler.frontend.tracing.run_ahead import known_integer
from gradmend.compiler.frontend.tracing.storage import Storage, spoil_twins_across_iterations
from gradmend.compiler.ir import sizes
from gradmend.compiler.ir.graph import Op, Value, dims_in
from gradmend.compiler.ir.ops import structural
from gradmend.compiler.ir.ops.calls import Routine
from gradmend.compiler.ir.sizes import Dim, Shape, Sym
from gradmend.compiler.ir.types import INT, held_as
from gradmend.compiler.state import Number

MOST_OPS, _MANY_OPS = 20_000, 4000
# What is made of the inputs' sizes alone gets a name later, since a result's shape must not have one.
_INTRICATE_SHAPE = 128
# This leaves room for arithmetic on indices. A call that makes a larger integer of a float runs as Python.
LARGEST_FROM_FLOAT = 2**44


# From a function of arrays, and whether it has effects, to a routine that returns the list that it does.
Outliner = Callable[[str, Callable[..., list[Any]], bool], Routine]


class TooLong(Unsupported):
    pass


class Builder(Engine):
    def __init__(self, facts: Facts, effects: Effects, changes: Changes) -> None:
        self.facts = facts
        self.effects = effects
        self.changes = changes
        # The frame of the places in `changes`, and what each held at first.
        self.outside: Any = None
        self.unread: dict[str, Any] = {}
        # The NumPy arrays that were read from outside, and the copies of lists and dicts among the arguments.
        self.arrays_met: dict[int, np.ndarray] = {}
        self.argument_copies: set[int] = set()
        self.layers_called: set[int] = set()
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
        self.guards = Guards()
        self.open_calls: list[Any] = []
        self.recursions = 0
        # Makes a routine that runs one call on the recorded route, where that route can be had.
        self.outliner: Outliner | None = None
        self.has_caught = False
        # It calls parts of SciPy or pandas that a framework would run as dozens of ops.
        self.has_many_small_ops = False
        self.has_short_loops = False
        self.has_arrays_of_no_axes = False
        self.frameworks: set[str] = set()
        # The installed packages whose code counts as the user's.
        self.packages: set[str] = set()
        self.frames: dict[Key, list[Any]] = {}
        # The dicts and other objects that the user's code has made, by id, each with the region that made it.
        self.born: dict[int, tuple[Any, Region]] = {}
        # The attributes of those objects, as the variables of a frame.
        self.attributes: dict[int, Any] = {}
        # Where each of the dicts and sets was made.
        self.births: dict[int, Key] = {}
        # What `values()` and `items()` of those dicts gave, by id, each with its dict.
        self.dict_views: dict[int, tuple[Any, Any]] = {}
        self.pools: dict[Key, Any] = {}
        # How many objects, one within another, are being looked into.
        self.record_depth = 0
        self.changed_buffers: set[Value] = set()
        # Python's types whose values some variable holds as a wider one, such as an integer as a float.
        self.widened_types: set[type] = set()
        # The same for all numbers, by NumPy's letters: "if" is an integer held as a float, "Bb" a Python bool
        # held as NumPy's.
        self.widened_kinds: set[str] = set()
        # The branches that a scouting pass sends one way only.
        self.detours: dict[Key, bool] = {}
        # The integers that stand for sizes too intricate to spell.
        self.abbreviations: set[Value] = set()
        # The integers that are known to be below `LARGEST_FROM_FLOAT`.
        self.from_floats: set[Value] = set()
        # The floats that may stand for integers, and what checks an array made of them before it is written.
        self.may_be_integers: set[Value] = set()
        self.has_float_powers = False
        self.before_write: Callable[[Value | None], None] = lambda _: None
        self._oldest_change = 0
        # The driver fills these in: how to call user code, how to run its statements, and how to take in a tensor.
        self.caller: Callable[..., Any]
        self.run_block: Callable[..., None]
        self.inputs: Any
        self._op_count = self._proof_steps = 0
        self._snapshots: dict[int, np.ndarray] = {}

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
    def inside(self, construct: Construct) -> Iterator[Region]:
        """A new region. It stays open on an error, so that the driver can see which loops were being traced."""
        region = Region(construct, len(self.regions), self.tick())
        self.regions.append(region)
        if construct.index is not None:
            self.homes[construct.index] = region
        yield region
        if construct.is_loop:
            spoil_twins_across_iterations(region)
        self.regions.pop().is_open = False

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

    def refuse_if_widened(self, kinds: set[str], reason: str) -> None:
        """For code whose meaning hangs on a type. What widens it may be traced later, in the same loop."""
        site = self.site

        def check() -> None:
            if kinds & self.widened_kinds:
                raise CannotRoll(reason, site)

        check()
        self.regions[0].construct.afterwards.append(check)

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

    def from_value(self, value: Value) -> StagedArray:
        if self.is_detaching and value.kind == "float" and value in self.definitions:
            value = self.emit("stop_gradient", value)
        return StagedArray(Storage(self, value.shape, value.dtype).describe(value=value), value.dtype)

    def from_known(self, known: np.ndarray) -> StagedArray:
        held = held_as(known.dtype)
        return StagedArray(Storage(self, known.shape, held).describe(known=known.astype(held, copy=False)), known.dtype)

    def read(self, array: Array) -> Value:
        assert isinstance(array, StagedArray)
        return array.read()

    def lift(self, value: Any) -> StagedArray:
        if isinstance(value, StagedArray):
            return value
        if isinstance(value, Unusable):
            return self.lift(value.present())
        if isinstance(value, Number):
            return self.inputs.number(value)
        if isinstance(value, Sym):
            array = StagedArray(Storage(self, (), INT).describe(dim=value), INT)
        elif isinstance(value, (np.ndarray, np.generic, int, float)):
            if isinstance(value, np.ndarray) and (changing := self.inputs.changing(value)) is not None:
                return changing
            known = np.asarray(value)
            if known.dtype.kind not in "biuf" or known.dtype == np.uint64 or known.itemsize > 8:
                raise Unsupported(f"values of type {known.dtype} are not compiled")
            array = self.from_known(self._snapshot(known) if known is value else known)
            array.storage.is_lent = known is value
            array.storage.stands_for = value if known is value else None
        else:
            tensor: StagedArray = self.inputs.take(value)
            return tensor
        array.weak = not isinstance(value, (np.ndarray, np.generic))
        return array

    def ask_to_write(self, array: Any) -> None:
        """Starts again with `array`, which is from outside, as an input that can be written."""
        if isinstance(array, np.ndarray):
            array = next((each for each in self.arrays_met.values() if np.may_share_memory(each, array)), None)
        if array is not None and id(array) not in self.changes.arrays:
            self.changes.arrays[id(array)] = array
            raise Restart

    def _snapshot(self, array: np.ndarray) -> np.ndarray:
        """The graph outlives the call, and the user may change their array."""
        kept = self._snapshots.get(id(array))
        if kept is None or kept.dtype != array.dtype or not np.array_equal(kept, array):
            kept = self._snapshots[id(array)] = array.copy()
        return kept

    def compute(self, name: str, operands: list[Any], params: dict[str, Any]) -> list[np.ndarray]:
        with np.errstate(all="ignore"):
            return structural.compute(name, operands, params)

    def apply(self, name: str, operands: tuple[Array, ...], params: dict[str, Any]) -> list[StagedArray]:  # type: ignore[override]
        if name == "size":
            return [self.lift(params["dim"])._copied()]
        is_foldable = name != "call" or not params["routine"].is_ordered
        if (
            is_foldable
            and not any(True for _ in dims_in(tuple(params.values())))
            and (known := _all_known(operands)) is not None
        ):
            if name == "broadcast" and not known[0].ndim:
                return [self.from_known(np.broadcast_to(known[0].copy(), params["shape"]))]
            return [self.from_known(result) for result in self.compute(name, known, params)]
        if name in ("broadcast", "iota"):
            for dim in params.get("shape", (params.get("size", 0),)):
                self.require_at_most(0, dim, ValueError, "negative dimensions are not allowed")
        values = [self._operand(name, n, operand) for n, operand in enumerate(operands)]
        return [self.from_value(result) for result in self.emit_effect(name, *values, **params).results]

    def _operand(self, name: str, position: int, array: Any) -> Value:
        if name == "gather" and not position and array.is_same_view(StagedArray(array.storage, array.dtype)):
            source: Value = array.storage.source()
            return source
        return self.read(array)

    def as_dim(self, value: Any) -> Dim:
        if isinstance(value, Array):
            return self.size_of(value)
        return value if isinstance(value, Sym) else value.__index__()

    def size_of(self, scalar: Array) -> Dim:
        assert isinstance(scalar, StagedArray)
        if scalar.kind != "int" or scalar.shape:
            raise TypeError("only an integer scalar can be used as a size or a position")
        if (known := scalar._known()) is not None:
            return int(known)
        if scalar.storage.dim is not None:
            return scalar.storage.dim
        settled = known_integer(self.definitions, value := scalar.read())
        return sizes.symbol(value) if settled is None or value in self.inputs.sizes else settled

    def truncated(self, scalar: Array) -> Array:
        self.require(abs(scalar) < LARGEST_FROM_FLOAT, ValueError, "a float is NaN, or too large for an integer", True)
        (whole,) = self.apply("to_int", (scalar,), {})
        if whole.storage.value is not None:
            self.from_floats.add(whole.storage.value)
        return whole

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
        high = sizes.upper_bound(dim, is_fixed)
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

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self.caller(function, args, kwargs)

    def callback(self, function: Callable[..., Any], examples: Sequence[Array]) -> Callback:
        from gradmend.compiler.frontend.tracing.callbacks import StagedCallback

        return StagedCallback(function, examples)

    def float_inputs(self) -> list[Array]:
        return [self.from_value(each.value) for each in self.inputs.taken.values() if each.value.kind == "float"]

    def place(self) -> str:
        return self.site.quoted() if self.site else ""


def _all_known(operands: tuple[Any, ...]) -> list[np.ndarray] | None:
    if any(operand.storage.known is None for operand in operands):
        return None
    known = [operand._known() for operand in operands]
    return None if any(each is None for each in known) else known


def builder() -> Builder:
    current = engine()
    assert isinstance(current, Builder)
    return current
