"""The engine that writes primitives into a graph, working out at once whatever is constant."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.array import Array
from gradmend.compiler.frontend.callback import Callback
from gradmend.compiler.frontend.engine import engine
from gradmend.compiler.frontend.tracing.arrays import StagedArray
from gradmend.compiler.frontend.tracing.effects import Changes, Effects
from gradmend.compiler.frontend.tracing.facts import CannotRoll, Facts, Key, Restart, Unusable
from gradmend.compiler.frontend.tracing.graph_writer import GraphWriter
from gradmend.compiler.frontend.tracing.guards import Guards
from gradmend.compiler.frontend.tracing.regions import Construct, Region
from gradmend.compiler.frontend.tracing.run_ahead import known_integer
from gradmend.compiler.frontend.tracing.storage import Storage, invalidate_aliases_across_iterations
from gradmend.compiler.ir import sizes
from gradmend.compiler.ir.graph import Value, dims_in, free_values
from gradmend.compiler.ir.ops.calls import Routine
from gradmend.compiler.ir.sizes import Dim, Sym
from gradmend.compiler.ir.types import INT, held_as
from gradmend.compiler.state import Number
from gradmend.compiler.transforms.simplify import needed_for

# This leaves room for arithmetic on indices. A call that makes a larger integer of a float runs as Python.
LARGEST_FROM_FLOAT = 2**44


# From a function of arrays, and whether it has effects, to a routine that returns the list that it does.
Outliner = Callable[[str, Callable[..., list[Any]], bool], Routine]


class Builder(GraphWriter):
    def __init__(self, facts: Facts, effects: Effects, changes: Changes) -> None:
        super().__init__(facts)
        self.effects = effects
        self.changes = changes
        # The frame of the places in `changes`, and what each held at first.
        self.outside: Any = None
        self.unread: dict[str, Any] = {}
        # The NumPy arrays that were read from outside, and the copies of lists and dicts among the arguments.
        self.arrays_met: dict[int, np.ndarray] = {}
        self.argument_copies: set[int] = set()
        self.layers_called: set[int] = set()
        self.guards = Guards()
        self.open_calls: list[Any] = []
        self.recursions = 0
        # Whether a print can be made when the op runs.
        self.can_report = True
        # Makes a routine that runs one call on the recorded route, where that route can be had.
        self.outliner: Outliner | None = None
        # It calls parts of SciPy or pandas that a framework would run as dozens of ops.
        self.has_many_small_ops = False
        self.has_short_loops = False
        self.has_arrays_of_no_axes = False
        self.frameworks: set[str] = set()
        # The installed packages whose code counts as the user's.
        self.packages: set[str] = set()
        self.frames: dict[Key, list[Any]] = {}
        # The dicts and other objects that the user's code has made, by id, each with the region that made it.
        self.allocated: dict[int, tuple[Any, Region]] = {}
        # The attributes of those objects, as the variables of a frame.
        self.attributes: dict[int, Any] = {}
        # Where each of the dicts and sets was made.
        self.allocation_sites: dict[int, Key] = {}
        # What `values()` and `items()` of those dicts gave, by id, each with its dict.
        self.dict_views: dict[int, tuple[Any, Any]] = {}
        self.pools: dict[Key, Any] = {}
        # How many objects, one within another, are being looked into.
        self.record_depth = 0
        # Python's types whose values some variable holds as a wider one, such as an integer as a float.
        self.widened_types: set[type] = set()
        # The same for all numbers, by NumPy's letters: "if" is an integer held as a float, "Bb" a Python bool
        # held as NumPy's.
        self.widened_kinds: set[str] = set()
        # The branches that a scouting pass sends one way only.
        self.detours: dict[Key, bool] = {}
        # The integers that are known to be below `LARGEST_FROM_FLOAT`.
        self.from_floats: set[Value] = set()
        # The floats that may stand for integers.
        self.may_be_integers: set[Value] = set()
        self.has_float_powers = False
        # The driver fills these in: how to call user code, run its statements, and trace a solver's callback.
        self.caller: Callable[..., Any]
        self.run_block: Callable[..., None]
        self.staged_callback: Callable[..., Callback]
        self._snapshots: dict[int, np.ndarray] = {}

    @contextmanager
    def inside(self, construct: Construct) -> Iterator[Region]:
        """A new region. It stays open on an error, so that the driver can see which loops were being traced."""
        region = Region(construct, len(self.regions), self.tick())
        self.regions.append(region)
        if construct.index is not None:
            self.homes[construct.index] = region
        yield region
        if construct.is_loop:
            invalidate_aliases_across_iterations(region)
        self.regions.pop().is_open = False

    def refuse_if_widened(self, kinds: set[str], reason: str) -> None:
        """For code whose meaning hangs on a type. What widens it may be traced later, in the same loop."""
        site = self.site

        def check() -> None:
            if kinds & self.widened_kinds:
                raise CannotRoll(reason, site)

        check()
        self.regions[0].construct.afterwards.append(check)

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
            array.storage.has_escaped = known is value
            array.storage.stands_for = value if known is value else None
        else:
            tensor: StagedArray = self.inputs.take(value)
            return tensor
        array.weak = not isinstance(value, (np.ndarray, np.generic))
        return array

    @property
    def may_assign_variables(self) -> bool:
        return self.changes.assigns_variables

    def unless_types_are_exact(self, holds: Callable[[], Any], message: str) -> None:
        if not self.widened_types.isdisjoint((int, bool)):
            self.require(holds(), TypeError, message, assumed=True)

    def before_assigning_variable(self) -> None:
        if not self.changes.assigns_variables:
            self.changes.assigns_variables = True
            raise Restart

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

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self.caller(function, args, kwargs)

    def callback(self, function: Callable[..., Any], examples: Sequence[Array]) -> Callback:
        return self.staged_callback(function, examples)

    def float_inputs(self) -> list[Array]:
        return [self.from_value(each.value) for each in self.inputs.taken.values() if each.value.kind == "float"]

    def steering_inputs(self, others: Sequence[Array] = ()) -> list[Array]:
        loop, *inner = [region.depth for region in self.regions if region.construct.is_loop] or [0]
        if inner:
            # The rest of the outer loop, which is not traced yet, runs before the inner one does again.
            return self.float_inputs()
        asked = list(map(self.read, others))
        inside = [node for region in self.regions[loop:] for node in region.block]
        needed = needed_for([node for region in self.regions for node in region.block], [*free_values(inside), *asked])
        return [each for each in self.float_inputs() if self.read(each) in needed]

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
