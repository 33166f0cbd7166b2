"""Runs a program of the dialect on a framework's tensors, eagerly or into a graph that is being staged."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from gradmend.compiler.backends.framework import dialect, pointwise
from gradmend.compiler.backends.framework.contractions import contract, contract_carefully, permuted, size_of
from gradmend.compiler.backends.framework.fusion import tables_of
from gradmend.compiler.backends.framework.guards import Guards
from gradmend.compiler.backends.framework.ops import Fused, Ops, Size, Tensor
from gradmend.compiler.errors import Unsupported
from gradmend.compiler.ir import sizes
from gradmend.compiler.ir.graph import Graph, Op, Span, Value
from gradmend.compiler.ir.ops.elementwise import ELEMENTWISE
from gradmend.compiler.ir.sizes import Dim, Shape
from gradmend.compiler.ir.types import INT

# Runs a `require` or a `call`, which reach outside the program.
Outside = Callable[["Emitter", Op, list[Tensor]], Sequence[Tensor]]


class Emitter:
    def __init__(self, ops: Ops, guards: Guards, outside: Outside) -> None:
        self.ops = ops
        self.guards = guards
        self.outside = outside
        self.tensors: dict[Value, Tensor] = {}
        self.sizes: dict[Value, Size] = {}

    def size(self, dim: Dim) -> Size:
        if isinstance(dim, int):
            return dim

        def lookup(value: Value) -> Size:
            return self.sizes[value] if value in self.sizes else self.ops.to_size(self.tensors[value])

        def term(name: str, a: Size, b: Size) -> Size:
            return (sizes.TERMS if isinstance(a, int) and isinstance(b, int) else self.ops.size_terms)[name](a, b)

        return sizes.evaluate(dim, lookup, {name: partial(term, name) for name in sizes.TERMS})

    def shape(self, shape: Shape) -> list[Size]:
        return [self.size(dim) for dim in shape]

    def run(self, program: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
        ops = dialect.ops_of(program)
        self.tensors.update(zip(program.inputs, inputs, strict=True))
        for op in ops:
            try:
                results = self.results(op, [self.tensors[operand] for operand in op.operands])
            except Unsupported as refusal:
                refusal.site = refusal.site or op.site
                raise
            for result, tensor in zip(op.results, results, strict=True):
                known = [dim if isinstance(dim, int) else None for dim in result.shape]
                self.tensors[result] = self.ops.settled(tensor, known) if op.name in _RESHAPING else tensor
        return [self.tensors[output] for output in program.outputs]

    def results(self, op: Op, operands: list[Tensor]) -> Sequence[Tensor]:
        if op.name in ELEMENTWISE:
            guarded = op not in self.guards.plain_products
            return [pointwise.apply(self.ops, op.name, op.operands[-1].kind, *operands, guarded=guarded)]
        if op.name in _SINGLE:
            return [_SINGLE[op.name](self, op, *operands, **op.params)]
        if op.name == "loop":
            return _loop(self, op, operands)
        if op.name in ("require", "call"):
            return self.outside(self, op, operands)
        return self.ops.matrices(op.name, *operands)

    def inner(self) -> Emitter:
        """For a body, which a framework may trace at any time and any number of times."""
        nested = Emitter(self.ops, self.guards, self.outside)
        nested.tensors, nested.sizes = dict(self.tensors), self.sizes
        return nested


def _load(e: Emitter, op: Op, x: Tensor, index: Sequence[Dim | Span]) -> Tensor:
    spans = [entry if isinstance(entry, Span) else Span(entry, 1, 1) for entry in index]
    slices = []
    for (start, step, size), dim in zip(spans, op.operands[0].shape, strict=True):
        first = start if step > 0 else start + step * (size - 1)
        is_whole = (first, abs(step), size) == (0, 1, dim)
        slices.append(slice(None) if is_whole else slice(e.size(first), e.size(first + abs(step) * size), abs(step)))
    x = e.ops.slice(x, slices) if any(each.step for each in slices) else x
    if backwards := [axis for axis, span in enumerate(spans) if span.step < 0]:
        x = e.ops.flip(x, backwards)
    return x if len(op.result.shape) == len(spans) else e.ops.reshape(x, e.shape(op.result.shape))


def reduce(ops: Ops, x: Tensor, how: str, axes: Sequence[int], is_float: bool) -> Tensor:
    """The frameworks share a tie's gradient out; here it goes to the first extreme."""
    if not is_float or how == "sum":
        return ops.reduce(x, how, axes)
    shape = ops.shape(x)
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    length = size_of([shape[axis] for axis in axes])
    rows = ops.reshape(permuted(ops, x, [*kept, *sorted(axes)]), [*(shape[axis] for axis in kept), length])
    first = ops.reshape(ops.argreduce(ops.stop_gradient(rows), how), [*(shape[axis] for axis in kept), 1])
    chosen = ops.elementwise("equal", ops.iota(length), first)
    return ops.reduce(ops.elementwise("where", chosen, rows, pointwise.number_like(ops, x, 0)), "sum", [len(kept)])


def _contract(e: Emitter, op: Op, *pair: Tensor, spec: str) -> Tensor:
    shapes = [e.shape(x.shape) for x in op.operands]
    return (contract_carefully if op in e.guards.droppable else contract)(e.ops, spec, pair, shapes)


def _loop(e: Emitter, op: Op, operands: list[Tensor]) -> list[Tensor]:
    body, carried, count = op.params["body"], op.params["carried"], op.params["count"]

    def step(number: Tensor, state: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        outputs = e.inner().run(body, [number, *state, *rows])
        return outputs[:carried], outputs[carried:]

    steps = None if count is None else e.size(count)
    if isinstance(steps, int) and steps <= 0:
        empty = (e.ops.broadcast(e.ops.constant(np.zeros(()), r.dtype), e.shape(r.shape)) for r in op.results[carried:])
        return [*operands[:carried], *empty]
    state, stacks = e.ops.loop(
        step, operands[:carried], operands[carried:], steps, op.params["stops"], [r.dtype for r in op.results[carried:]]
    )
    return [*state, *stacks]


def _fused(e: Emitter, op: Op, *operands: Tensor, body: Graph, how: str, axes: tuple[int, ...]) -> Tensor:
    ops, full, is_float = e.ops, e.shape(body.outputs[0].shape), op.result.kind == "float"

    def formula(*parts: Tensor) -> Tensor:
        tensors = dict(zip(body.inputs, parts, strict=True))
        for inner in dialect.ops_of(body):
            (tensors[inner.result],) = e.results(inner, [tensors[operand] for operand in inner.operands])
        return tensors[body.outputs[0]]

    def direct(*parts: Tensor) -> Tensor:
        return reduce(ops, formula(*parts), how, axes, is_float)

    def in_chunks(*parts: Tensor) -> Tensor:
        axis, width = _chunking(body.outputs[0].shape, axes, ops.chunk)
        if axis is None:
            return direct(*parts)
        count, tables = full[axis] // width, tables_of(op)
        cut = [n for n, value in enumerate(body.inputs) if value not in tables and value.shape[axis] != 1]

        piece = ops.recomputed(direct) if is_float else direct

        def as_rows(n: int) -> Tensor:
            shape = e.shape(body.inputs[n].shape)
            split = ops.reshape(parts[n], [*shape[:axis], count, width, *shape[axis + 1 :]])
            return permuted(ops, split, [axis, *(each for each in range(len(shape) + 1) if each != axis)])

        def step(_: Tensor, state: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            given = dict(zip(cut, rows, strict=True))
            return state, [piece(*(given.get(n, part) for n, part in enumerate(parts)))]

        (stack,) = ops.loop(step, [], [*map(as_rows, cut)], count, False, [op.result.dtype])[1]
        if axis in axes:
            return reduce(ops, stack, how, [0], is_float)
        at = axis - sum(each < axis for each in axes)
        order = [*range(1, at + 1), 0, *range(at + 1, len(op.result.shape) + 1)]
        return ops.reshape(permuted(ops, stack, order), e.shape(op.result.shape))

    generated = ops.kernel(Fused(op, formula, in_chunks), operands) if is_float else None
    return in_chunks(*operands) if generated is None else generated


def _chunking(shape: Shape, axes: Sequence[int], most: int | None) -> tuple[int | None, int]:
    """The axis to cut and the width of a piece, which divides it. Ties need the reduced axes kept in order."""
    lengths = {n: dim for n, dim in enumerate(shape) if isinstance(dim, int) and (n not in axes or n == min(axes))}
    if most is None or dialect.volume(shape) <= most or max(lengths.values(), default=1) == 1:
        return None, 0
    pieces = dialect.volume(shape) / most
    axis = max(lengths, key=lambda n: (min(lengths[n], pieces), n not in axes, -n))
    widest = max(int(lengths[axis] / pieces), 1)
    return axis, next(width for width in range(widest, 0, -1) if lengths[axis] % width == 0)


_SINGLE: dict[str, Callable[..., Any]] = {
    "const": lambda e, op, value: e.ops.constant(value, op.result.dtype),
    "size": lambda e, op, dim: e.ops.from_size(e.size(dim)),
    "iota": lambda e, op, size: e.ops.iota(e.size(size)),
    "broadcast": lambda e, op, x, shape: e.ops.broadcast(x, e.shape(shape)),
    "reshape": lambda e, op, x, shape: e.ops.reshape(x, e.shape(shape)),
    "transpose": lambda e, op, x, axes: e.ops.transpose(x, axes),
    "concatenate": lambda e, op, *parts, axis: e.ops.concatenate(parts, axis),
    "load": _load,
    "take": lambda e, op, x, index, axis: e.ops.take(x, index, axis),
    "put": lambda e, op, x, values, index, axis, add: e.ops.put(x, values, index, axis, add),
    "claims": lambda e, op, index, size: e.ops.claims(index, e.size(size)),
    "reduce": lambda e, op, x, how, axes: reduce(e.ops, x, how, axes, op.result.kind == "float"),
    "argreduce": lambda e, op, x, how, axis: e.ops.argreduce(_sortable(e, op, x), how),
    "scan": lambda e, op, x, how, axis: e.ops.cumsum(x, axis),
    "argsort": lambda e, op, x: e.ops.argsort(_sortable(e, op, x)),
    "contract": _contract,
    "fused": _fused,
}
# A framework may lose track of the sizes that are known when these mix them with others.
_RESHAPING = {
    "broadcast",
    "reshape",
    "load",
    "put",
    "claims",
    "contract",
    "fused",
    "loop",
    "reduce",
    "call",
    "svd",
    "qr",
}


def _sortable(e: Emitter, op: Op, x: Tensor) -> Tensor:
    return e.ops.cast(x, INT) if op.operands[0].kind == "bool" else e.ops.stop_gradient(x)
