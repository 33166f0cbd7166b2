"""The array that the user's code sees during capture: a view on a `Storage`."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.array import Array
from gradmend.compiler.frontend.tracing.storage import Storage
from gradmend.compiler.ir.graph import Index, Span, Value, whole
from gradmend.compiler.ir.ops.structural import numpy_index
from gradmend.compiler.ir.sizes import Dim, Shape, Sym, floor_divide, maximum, minimum


class StagedArray(Array):
    # For a comparison of integers: what is not negative when it is true, and when it is false.
    implies: tuple[tuple[Dim, ...], tuple[Dim, ...]] = ((), ())
    # Each of those is also enough to tell.
    is_exact = False
    # A Python float that is one of several written in the code, not the result of arithmetic.
    is_literal = False

    # For an element that may be a view or a copy: goes stale when its array is written.
    _unwritten: Storage | None = None

    def __init__(
        self,
        storage: Storage,
        dtype: np.dtype[Any],
        index: Index | None = None,
        axes: tuple[int | None, ...] | None = None,
    ) -> None:
        """`axes` names the storage's axis behind each of the view's, with None for an added one."""
        self.storage = storage
        self.builder = storage.builder
        self.dtype = dtype
        self.index = whole(storage.shape) if index is None else index
        self.axes = tuple(range(len(storage.shape))) if axes is None else axes
        self.shape = tuple(1 if axis is None else self._span(axis).size for axis in self.axes)

    def __repr__(self) -> str:
        return f"<traced {self.dtype} array of {len(self.shape)} axes>"

    def _span(self, axis: int) -> Span:
        span = self.index[axis]
        assert isinstance(span, Span)
        return span

    def _from_region(self) -> tuple[int, ...]:
        """The transposition from the storage's order of axes to the view's."""
        kept = [axis for axis in self.axes if axis is not None]
        return tuple(sorted(kept).index(axis) for axis in kept)

    def _is_fixed(self) -> bool:
        parts = (part for entry in self.index for part in (entry if isinstance(entry, Span) else (entry,)))
        return not any(isinstance(part, Sym) for part in parts)

    def _as_element(self) -> StagedArray:
        if self.dialect is not None and not self.dialect.is_certain:
            self._unwritten = self.builder.lift(False).storage
            self._unwritten.depend_on({self.storage})
        return self

    def _superseded(self, result: Any, problem: str) -> None:
        result._stands_for_view_of(self)
        result.storage.note_write()

    def _known(self) -> np.ndarray | None:
        if self._unwritten is not None:
            self._unwritten.visit()
        if self.storage.known is None or not self._is_fixed() or (values := self.storage.constant()) is None:
            return None
        region = values[(*numpy_index(self.index), ...)]
        return region.transpose(self._from_region()).reshape(self.shape)

    def read(self) -> Value:
        """The view's present contents, as an immutable value."""
        if self._unwritten is not None:
            self._unwritten.visit()
        builder, value = self.builder, self.storage.source()
        if value.is_buffer or self.index != whole(value.shape):
            value = builder.emit("load", value, index=self.index)
        return builder.reshaped(builder.transposed(value, self._from_region()), self.shape)

    def is_same_view(self, other: Any) -> bool:
        return isinstance(other, StagedArray) and (
            (self.storage, self.index, self.axes) == (other.storage, other.index, other.axes)
        )

    def _sliced(self, items: tuple[Dim | slice | None, ...]) -> StagedArray:
        axes: list[int | None] = []
        index, remaining = list(self.index), iter(zip(self.axes, self.shape, strict=True))
        for item in items:
            if item is None:
                axes.append(None)
                continue
            axis, size = next(remaining)
            part = self._clipped(item, size) if isinstance(item, slice) else self.builder.position(item, size)
            if isinstance(part, Span):
                axes.append(axis)
            if axis is not None:
                index[axis] = placed = _within(self._span(axis), part)
                if isinstance(placed, Span):
                    index[axis] = placed._replace(start=self.builder.abbreviated(placed.start))
            elif isinstance(part, Span) and part.size != 1:
                return self._copied_alias()._sliced(items)
        return StagedArray(self.storage, self.dtype, tuple(index), tuple(axes))

    def leading(self, part: Dim | Span) -> StagedArray:
        """A position or span of the first axis, which the caller knows to be in range."""
        axis = self.axes[0]
        if axis is None:
            return self if isinstance(part, Span) else StagedArray(self.storage, self.dtype, self.index, self.axes[1:])
        index = (*self.index[:axis], _within(self._span(axis), part), *self.index[axis + 1 :])
        return StagedArray(self.storage, self.dtype, index, self.axes if isinstance(part, Span) else self.axes[1:])

    def _clipped(self, item: slice, size: Dim) -> Span:
        step = 1 if item.step is None else operator.index(self.builder.as_dim(item.step))
        if step == 0:
            raise ValueError("slice step cannot be zero")
        if item.start is None and item.stop is None and step == 1:
            return Span(0, 1, size)
        first, last = (0, size) if step > 0 else (-1, size - 1)

        def bound(given: Any, default: Dim) -> Dim:
            if given is None:
                return default
            at = self.builder.wrapped(self.builder.as_dim(given), size)
            at = at if self.builder.proves(first, at) else maximum(at, first)
            return at if self.builder.proves(at, last) else minimum(at, last)

        start, stop = (bound(item.start, first), bound(item.stop, last))
        if step < 0:
            start, stop = bound(item.start, last), bound(item.stop, first)
        reach = (stop - start) if step > 0 else (start - stop)
        count = floor_divide(maximum(reach, 0) + abs(step) - 1, abs(step))
        return Span(0, 1, 0) if count == 0 else Span(start, step, self.builder.abbreviated(count))

    def _transposed(self, axes: tuple[int, ...]) -> StagedArray:
        return StagedArray(self.storage, self.dtype, self.index, tuple(self.axes[axis] for axis in axes))

    def _reshaped(self, shape: Shape) -> StagedArray:
        if [dim for dim in shape if dim != 1] == [dim for dim in self.shape if dim != 1] and self.storage.shape:
            return self._with_unit_axes(shape)
        result = self.builder.apply("reshape", (self,), {"shape": shape})[0]
        result.dtype = self.dtype
        view, base = result.storage, self.storage
        view.alias_with(base)
        if base.is_in_order and view.home is base.home and self.is_same_view(StagedArray(base, self.dtype)):
            view.is_in_order, view.mirrors = True, base.mirrors
            base.mirrors.update((view, base))
        return result

    def _with_unit_axes(self, shape: Shape) -> StagedArray:
        long = self._sliced(tuple(0 if dim == 1 else slice(None) for dim in self.shape))
        axes = iter(long.axes)
        return StagedArray(self.storage, self.dtype, long.index, tuple(None if d == 1 else next(axes) for d in shape))

    def _copied(self) -> StagedArray:
        if not self.storage.shape and not self.shape:
            copy = StagedArray(self.storage, self.dtype)
        elif (known := self._known()) is not None:
            copy = self.builder.from_known(known if not any(known.strides) and known.ndim else known.copy())
        else:
            copy = self.builder.from_value(self.read())
        copy.dtype = self.dtype
        return copy

    def _detached(self) -> StagedArray:
        copy = self.builder.apply("stop_gradient", (self,), {})[0] if self.kind == "float" else self._copied()
        copy.dtype, self.storage.has_detached_view = self.dtype, True
        copy.storage.alias_with(self.storage)
        return copy

    def _stands_for_view_of(self, base: Any) -> None:
        self.storage.alias_with(base.storage)

    def _copied_alias(self) -> StagedArray:
        copy = self._copied()
        copy.storage.alias_with(self.storage)
        return copy

    def _packed(self) -> StagedArray:
        long = [axis for axis, size in zip(self.axes, self.shape, strict=True) if axis is not None and size != 1]
        if not long:
            return self
        inner = [axis for axis, size in enumerate(self.storage.shape) if axis > long[0] and size != 1]
        is_whole = all(self.index[axis] == Span(0, 1, self.storage.shape[axis]) for axis in inner)
        if long[1:] == inner and is_whole and self._span(long[0]).step == 1:
            return self
        is_sure = self.storage.is_in_order and self._is_fixed()
        return self._copied() if is_sure else self._copied_alias()

    def _assign(self, value: Array) -> None:
        assert isinstance(value, StagedArray)
        if self.is_same_view(value):
            return
        aligned = self._aligned(value)
        if self.builder.region is self.storage.home and self._known() is not None:
            known = aligned._known()
            if known is not None:
                self.storage.write_known(self.index, known)
                return
        stored = aligned.read()
        if self.builder.is_detaching and self.kind == "float":
            old = self.builder.emit("load", self.storage.source(), index=self.index)
            stored = self.builder.emit("straight_through", stored, old)
        self.builder.emit_effect("store", self.storage.for_writing(), stored, index=self.index)

    def _aligned(self, value: StagedArray) -> StagedArray:
        """`value`, which broadcasts to this view, with its axes as the storage has them."""
        if not value.shape:
            return value
        extra = len(value.shape) - len(self.shape)
        value = value._sliced((0,) * extra + (None,) * -extra + (slice(None),) * (len(value.shape) - max(extra, 0)))
        value = value._sliced(tuple(0 if axis is None else slice(None) for axis in self.axes))
        return value._transposed(tuple(np.argsort(self._from_region()).tolist()))

    def _scatter(self, indices: tuple[Array, ...], value: Array, add: bool) -> None:
        parts = [part._known() for part in (self, value, *indices)]
        if self.builder.region is self.storage.home and all(part is not None for part in parts):
            changed = self._copied()
            changed.storage.known = known = np.array(parts[0])
            self.builder.compute("scatter", [known, *parts[1:]], {"add": add})
            self._assign(changed)
        elif self.builder.is_detaching:
            raise Unsupported("elements are picked and written with no gradient")
        elif self.index == whole(self.storage.shape) and self.axes == tuple(range(len(self.index))):
            operands = [self.builder.read(part) for part in (value, *indices)]
            self.builder.emit_effect("scatter", self.storage.for_writing(), *operands, add=add)
        else:
            changed = self.builder.from_value(self.read())
            changed._scatter(indices, value, add)
            self._assign(changed)


def _within(span: Span, part: Dim | Span) -> Dim | Span:
    if isinstance(part, Span):
        return Span(span.start + span.step * part.start, span.step * part.step if part.size != 1 else 1, part.size)
    return span.start + span.step * part
