"""Writes the dialect, folding constants, sharing equal ops and cancelling moves as it goes."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from gradmend.compiler.backends.framework import dialect
from gradmend.compiler.errors import Site
from gradmend.compiler.ir.graph import Graph, Index, Op, Span, Value, dims_in, whole
from gradmend.compiler.ir.ops.structural import broadcast_shape, region_shape
from gradmend.compiler.ir.sizes import Dim, Shape, Sym, at_most, values_in
from gradmend.compiler.ir.types import INT, DType

# A larger constant is computed by the framework, to keep its graphs small.
_LARGEST_CONSTANT = 2**20
# The operand that changes nothing, and whether it may stand first.
_NEUTRAL = {
    "add": (0, True),
    "subtract": (0, False),
    "multiply": (1, True),
    "divide": (1, False),
    "logical_and": (True, True),
    "logical_or": (False, True),
}


def along(shape: Shape, axis: int, entry: Dim | Span) -> Index:
    return (*whole(shape[:axis]), entry, *whole(shape[axis + 1 :]))


class DialectBuilder:
    def __init__(self) -> None:
        self.scopes = [Graph()]
        self.made: dict[Value, Op] = {}
        self.site: Site | None = None
        self._depths: dict[Value, int] = {}
        self._seen: dict[Hashable, tuple[Value, ...]] = {}

    def gathered(self, value: Value) -> Value:
        """`value`, about to be computed with. A subclass may first fold the moves that made it."""
        return value

    @contextmanager
    def body(self, inputs: Sequence[Value]) -> Iterator[Graph]:
        """A loop's body. An op that needs nothing of it is written to a scope around it."""
        self._depths.update(dict.fromkeys(inputs, len(self.scopes)))
        self.scopes.append(Graph(inputs=list(inputs)))
        try:
            yield self.scopes[-1]
        finally:
            self.scopes.pop()

    def add(self, op: Op, depth: int | None = None) -> tuple[Value, ...]:
        depth = len(self.scopes) - 1 if depth is None else depth
        self.scopes[depth].body.append(op)
        for result in op.results:
            self.made[result], self._depths[result] = op, depth
        return op.results

    def emit(self, name: str, *operands: Value, **params: Any) -> tuple[Value, ...]:
        if name not in dialect.MOVES and not (name == "where" and self.known(operands[0]) is not None):
            operands = tuple(map(self.gathered, operands))
        key = (name, operands, *params.items())
        if key not in self._seen:
            self._seen[key] = self._fresh(name, operands, params)
        return self._seen[key]

    def _fresh(self, name: str, operands: tuple[Value, ...], params: dict[str, Any]) -> tuple[Value, ...]:
        types = dialect.result_types(name, operands, params)
        atoms = [value for dim in dims_in(tuple(params.values())) for value in values_in(dim)]
        is_small = all(dialect.is_static(shape) and dialect.volume(shape) <= _LARGEST_CONSTANT for shape, _ in types)
        if is_small and not atoms and name not in ("broadcast", "require"):
            known = [array for array in map(self.known, operands) if array is not None]
            if len(known) == len(operands):
                arrays = dialect.compute(name, known, params)
                return tuple(self.constant(array, dtype) for array, (_, dtype) in zip(arrays, types, strict=True))
        depth = max((self._depths.get(value, 0) for value in (*operands, *atoms)), default=0)
        return self.add(Op(name, operands, tuple(Value(*each) for each in types), params, self.site), depth)

    def op(self, name: str, *operands: Value, **params: Any) -> Value:
        return self.emit(name, *operands, **params)[0]

    def source(self, value: Value, name: str) -> Op | None:
        op = self.made.get(value)
        return op if op is not None and op.name == name else None

    def constant(self, values: Any, dtype: DType) -> Value:
        array: np.ndarray = np.asarray(values, dtype)
        if array.ndim and (not array.size or ((array == array.flat[0]).all() and not np.signbit(array).any())):
            return self.broadcast(self.constant(array.flat[0] if array.size else 0, dtype), array.shape)
        key = (dtype, array.shape, array.tobytes())
        if key not in self._seen:
            self._seen[key] = self.add(Op("const", (), (Value(array.shape, dtype),), {"value": array}), 0)
        return self._seen[key][0]

    def size(self, dim: Dim) -> Value:
        return self.op("size", dim=dim) if isinstance(dim, Sym) else self.constant(dim, INT)

    def unspread(self, value: Value) -> Value:
        return op.operands[0] if (op := self.source(value, "broadcast")) else value

    def known(self, value: Value) -> np.ndarray | None:
        op = self.source(self.unspread(value), "const")
        if op is None or not dialect.is_static(value.shape):
            return None
        return np.broadcast_to(op.params["value"], value.shape)  # type: ignore[arg-type]

    def filling(self, value: Value) -> Any:
        """The one constant that every element is, or None."""
        op = self.source(self.unspread(value), "const")
        return op.params["value"].item() if op and op.params["value"].size == 1 else None

    def each(self, name: str, *operands: Value) -> Value:
        """An elementwise primitive."""
        shape = broadcast_shape(*(operand.shape for operand in operands))
        operands = tuple(map(self.unspread, operands))
        same = self._unchanged(name, operands)
        return self.broadcast(self.op(name, *operands) if same is None else same, shape)

    def _unchanged(self, name: str, operands: tuple[Value, ...]) -> Value | None:
        fillings = [self.filling(operand) for operand in operands]
        if name == "where" and (fillings[0] is not None or operands[1] is operands[2]):
            return operands[1 if fillings[0] else 2]
        if name == "logical_not" and (op := self.source(operands[0], name)):
            return op.operands[0]
        if name in _NEUTRAL:
            neutral, commutes = _NEUTRAL[name]
            for place in (1, 0) if commutes else (1,):
                if fillings[place] == neutral:
                    return operands[1 - place]
                if fillings[place] == (not neutral) and (name.startswith("logical") or _is_int_product(name, operands)):
                    return operands[place]
        return None

    def broadcast(self, x: Value, shape: Shape) -> Value:
        x = self.unspread(x)
        if [dim == 1 for dim in x.shape] == [dim == 1 for dim in shape]:
            return x
        if [dim for dim in x.shape if dim != 1] == [dim for dim in shape if dim != 1] and x.shape:
            return self.reshape(x, shape)
        # An unknown size that is broadcast to 1 is 1. Spell it so, since axes of size 1 are told by their spelling.
        narrowed = tuple(1 if wanted == 1 else dim for dim, wanted in zip(x.shape[::-1], shape[::-1], strict=False))
        if narrowed[::-1] != x.shape:
            return self.broadcast(self.reshape(x, narrowed[::-1]), shape)
        return self.op("broadcast", x, shape=shape)

    def _refilled(self, x: Value, shape: Shape) -> Value | None:
        """Any move of an array that repeats one element."""
        one = self.unspread(x)
        return self.broadcast(one, shape) if not one.shape else None

    def reshape(self, x: Value, shape: Shape) -> Value:
        x = op.operands[0] if (op := self.source(x, "reshape")) else x
        return x if x.shape == shape else self._refilled(x, shape) or self.op("reshape", x, shape=shape)

    def transpose(self, x: Value, axes: Sequence[int]) -> Value:
        shape = tuple(x.shape[axis] for axis in axes)
        long = [axis for axis in axes if x.shape[axis] != 1]
        if long == sorted(long):
            return self.reshape(x, shape)
        if op := self.source(x, "transpose"):
            return self.transpose(op.operands[0], [op.params["axes"][axis] for axis in axes])
        return self._refilled(x, shape) or self.op("transpose", x, axes=tuple(axes))

    def load(self, x: Value, index: Index) -> Value:
        shape = region_shape(index)
        spans = (entry if isinstance(entry, Span) else Span(0, 1, 1) for entry in index)
        if all(span == Span(0, 1, dim) or span.size == dim == 1 for span, dim in zip(spans, x.shape, strict=True)):
            return self.reshape(x, shape)
        if (op := self.source(x, "concatenate")) and (part := self._part_of(op, index)):
            return part
        if op := self.source(x, "load"):
            return self.load(op.operands[0], _composed(op.params["index"], index))
        return self._refilled(x, shape) or self.op("load", x, index=index)

    def _part_of(self, joined: Op, index: Index) -> Value | None:
        """A load that needs only some parts of a concatenation."""
        axis = joined.params["axis"]
        entry = index[axis]
        start, step, size = entry if isinstance(entry, Span) else (entry, 1, 1)
        offset: Dim = 0
        parts = []
        for part in joined.operands:
            end = offset + part.shape[axis]
            if step == 1 and not (at_most(end, start) or at_most(start + size, offset)):
                parts.append((part, offset))
            offset = end
        if not 0 < len(parts) < len(joined.operands):
            return None
        start -= parts[0][1]
        moved = (*index[:axis], Span(start, 1, size) if isinstance(entry, Span) else start, *index[axis + 1 :])
        return self.load(self.concatenate([part for part, _ in parts], axis), moved)

    def concatenate(self, parts: Sequence[Value], axis: int) -> Value:
        flat: list[Value] = []
        for part in parts:
            op = self.source(part, "concatenate")
            flat += op.operands if op and op.params["axis"] == axis else [part] if part.shape[axis] != 0 else []
        return self.op("concatenate", *flat, axis=axis) if len(flat) > 1 else (flat or parts)[0]

    def take(self, x: Value, index: Value, axis: int) -> Value:
        shape = x.shape[:axis] + index.shape + x.shape[axis + 1 :]
        known = self.known(index)
        if known is not None and known.size and (np.diff(known.reshape(-1)) == 1).all():
            return self.reshape(self.load(x, along(x.shape, axis, Span(int(known.flat[0]), 1, known.size))), shape)
        return self._refilled(x, shape) or self.op("take", x, index, axis=axis)

    def update(self, x: Value, values: Value, index: tuple[Span, ...]) -> Value:
        """`x` with a region replaced by `values`, which has its shape."""
        axis = next((axis for axis, span in enumerate(index) if span != Span(0, 1, x.shape[axis])), None)
        if axis is None:
            return values
        start, step, size = span = index[axis]
        rest = (*index[:axis], Span(0, 1, size), *index[axis + 1 :])
        middle = self.update(self.load(x, along(x.shape, axis, span)), values, rest)
        if step != 1:
            steps = self.each("multiply", self.op("iota", size=size), self.size(step))
            return self.op("put", x, middle, self.each("add", steps, self.size(start)), axis=axis, add=False)
        sides = Span(0, 1, start), Span(start + size, 1, x.shape[axis] - start - size)
        before, after = (self.load(x, along(x.shape, axis, side)) for side in sides)
        return self.concatenate([before, middle, after], axis)


def _is_int_product(name: str, operands: tuple[Value, ...]) -> bool:
    return name == "multiply" and operands[0].kind == "int"


def _composed(outer: Index, inner: Index) -> Index:
    entries = iter(inner)

    def within(span: Span) -> Dim | Span:
        entry = next(entries)
        if isinstance(entry, Span):
            return Span(span.start + span.step * entry.start, span.step * entry.step, entry.size)
        return span.start + span.step * entry

    return tuple(within(entry) if isinstance(entry, Span) else entry for entry in outer)
