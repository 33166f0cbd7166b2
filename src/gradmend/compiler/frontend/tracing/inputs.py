"""The tensors that a function meets, as the inputs of its graph, and the sizes that stay symbolic."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradmend import frameworks
from gradmend.compiler import state
from gradmend.compiler.backend import Spec, backend_for
from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.dtypes import HALF_INPUT
from gradmend.compiler.frontend.tracing.arrays import StagedArray
from gradmend.compiler.frontend.tracing.builder import Builder
from gradmend.compiler.ir.graph import Value
from gradmend.compiler.ir.sizes import Dim, linear_in, substitute, symbol, values_in
from gradmend.compiler.ir.types import CASTS, INT, held_as

# Facts outlive the pass that learnt them, so they speak of the nth symbolic size through these.
_STAND_INS = [Value((), INT) for _ in range(32)]


@dataclass
class Input:
    source: Any
    spec: Spec
    value: Value
    array: StagedArray


def spec_of(tensor: Any) -> Spec:
    framework = frameworks.owner(tensor)
    if framework is None:
        return Spec(tensor.shape, tensor.dtype)
    return backend_for(framework).spec(tensor)


def is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return type(leaf) is np.ndarray and leaf.dtype.kind in "biuf"
    return not isinstance(leaf, (int, float, str, type(None))) and frameworks.owner(leaf) is not None


def result_model(arguments: Sequence[Any], others: Sequence[Any], in_framework: bool = False) -> Any:
    """An array with the dtype that float results take: the widest of the tensors passed, or else of those read."""
    tensors = [[each for each in group if not isinstance(each, np.ndarray)] for group in (arguments, others)]
    in_framework = in_framework or any(tensors)
    for group in (*tensors, arguments):
        if floats := [each for each in group if spec_of(each).dtype.kind == "f"]:
            return max(floats, key=lambda each: spec_of(each).dtype.itemsize)
    return np.empty(0, np.float32 if in_framework else np.float64)


def is_whole(array: np.ndarray) -> bool:
    root = state.root_of(array)
    return root is array or (root.nbytes == array.nbytes and root.flags.c_contiguous and array.flags.c_contiguous)


class Inputs:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.taken: dict[int, Input] = {}
        # Each symbolic size, with the input and the axis to read it from.
        self.sizes: dict[Value, tuple[int, int]] = {}
        self._by_extent: dict[int, Value] = {}
        # The framework's own dtype for the inputs of half precision, which may be bfloat16.
        self.half: Any = np.float16

    @property
    def extents(self) -> dict[Value, int]:
        """The value of each symbolic size that has one in this call."""
        return {size: extent for extent, size in self._by_extent.items()}

    def take(self, tensor: Any, symbolic: Collection[int] = (), is_argument: bool = False) -> StagedArray:
        """`symbolic` names the axes whose size, though known now, should stay out of the generated code."""
        if id(tensor) in self.taken:
            return self.taken[id(tensor)].array
        if not is_argument and frameworks.owner(tensor) is None:
            raise Unsupported(f"a {type(tensor).__name__} cannot be used as an array")
        spec = spec_of(tensor)
        if spec.dtype.kind not in "biuf" or spec.dtype == np.uint64:
            raise Unsupported(f"tensors of type {spec.dtype} are not compiled")
        self.note_half(tensor, spec)
        shape = tuple(self._dim(size, axis, axis in symbolic) for axis, size in enumerate(spec.shape))
        value = Value(shape, held_as(spec.dtype))
        with self.builder.back_in(self.builder.regions[0]):
            array = self.builder.from_value(value)
        array.dtype = HALF_INPUT if spec.dtype == HALF_INPUT else spec.dtype
        self.builder.reading.mark(array, tensor)
        array.is_boxed = value.kind == "float" and not shape
        if not is_argument and id(tensor) not in self.builder.changes.arrays:
            array.storage.is_read_only, array.storage.stands_for = True, tensor
        self.taken[id(tensor)] = Input(tensor, spec, value, array)
        if isinstance(tensor, np.ndarray) and (shadow := state.shadow_of(tensor)) is not None:
            self._join_shadow(array, tensor, shadow)
        return array

    def _join_shadow(self, array: StagedArray, values: np.ndarray, shadow: Any) -> None:
        b = self.builder
        b.guards.is_repeatable = False
        if not is_whole(values):
            raise Unsupported("a part of an array that an earlier call filled is read")
        with b.back_in(b.regions[0]):
            carrier = b.emit(CASTS[array.storage.dtype], b.reshaped(self.take(shadow).read(), array.shape))
            array.storage.value = b.emit("straight_through", array.read(), carrier)

    def changing(self, array: np.ndarray) -> StagedArray | None:
        """The input for a NumPy array from outside, unless that is a constant."""
        b = self.builder
        if id(array) in b.changes.arrays or state.shadow_of(array) is not None:
            return self.take(array, is_argument=True)
        if any(isinstance(x, np.ndarray) and np.may_share_memory(x, array) for x in b.changes.arrays.values()):
            raise Unsupported("an array that outlives the call is changed, and read under another name")
        return None

    def number(self, stored: state.Number) -> StagedArray:
        self.builder.guards.is_repeatable = False
        array = self.builder.lift(float(stored)) if stored.history.is_spent else self.take(stored.tensor)._copied()
        array.weak = True
        return array

    def note_half(self, tensor: Any, spec: Spec) -> None:
        if spec.dtype == HALF_INPUT:
            self.half = tensor.dtype

    def _dim(self, size: int | None, axis: int, symbolic: bool) -> Dim:
        # 0 and 1 broadcast and squeeze differently from other sizes.
        if size is not None and (not symbolic or size < 2 or size in self.builder.facts.exact_sizes):
            return size
        if size is None or size not in self._by_extent:
            # Bounds that pin a known size let Python decide on it. Another size is captured anew.
            fresh = Value((), INT, size or 0, size)
            self.sizes[fresh] = (len(self.taken), axis)
            if size is None:
                return symbol(fresh)
            self._by_extent[size] = fresh
        return symbol(self._by_extent[size])

    def note_equal(self, a: Dim, b: Dim) -> None:
        """A size that has to equal a fixed one is no batch. Code for it would serve no other size anyway."""
        for extent, size in self._by_extent.items():
            if (parts := linear_in(a - b, size)) and parts[0] != 0 and all(isinstance(part, int) for part in parts):
                raise self.builder.facts.restart_with_exact(extent)

    def release_sizes(self) -> None:
        """Generated code is shared between calls, so it must not see what this call's sizes are."""
        for size in self.sizes:
            size.low, size.high = 0, None

    def portable(self, dim: Dim) -> Dim | None:
        """`dim` in a form that a later pass can read, if it depends on nothing but the inputs' sizes."""
        renamed = dict(zip(self.sizes, map(symbol, _STAND_INS), strict=False))
        return substitute(dim, renamed) if all(value in renamed for value in values_in(dim)) else None

    def restored(self, dim: Dim) -> Dim | None:
        renamed = dict(zip(_STAND_INS, map(symbol, self.sizes), strict=False))
        return substitute(dim, renamed) if all(value in renamed for value in values_in(dim)) else None
