"""Each primitive of the IR on lifted values.

An array whose shape differs between iterations is padded to its largest shape. The padding may hold
anything, so whatever combines elements masks it first.
"""

from __future__ import annotations

import operator
from collections.abc import Callable

import numpy as np

from gradmend.compiler.backends.framework import access, products, reductions
from gradmend.compiler.backends.framework.builder import DialectBuilder
from gradmend.compiler.backends.framework.environment import Environment
from gradmend.compiler.backends.framework.factors import factor
from gradmend.compiler.backends.framework.lanes import Lane, Lifted, lanes_of, sizes_of
from gradmend.compiler.errors import Unsupported
from gradmend.compiler.ir.graph import Op, Span, Value, whole
from gradmend.compiler.ir.ops.structural import broadcast_shape
from gradmend.compiler.ir.sizes import Dim, Shape, product, symbol
from gradmend.compiler.ir.types import CASTS

Rule = Callable[["Environment", Op], "Lifted | list[Lifted]"]


def _leading(x: Lifted) -> Shape:
    return x.value.shape[: len(x.lanes)]


def cleared(v: Environment, x: Lifted, shape: Shape, axes: tuple[int, ...], filler: object) -> Lifted:
    """`x`, whose true shape is `shape`, with `filler` in its padding along `axes`."""
    for axis in axes:
        if v.is_ragged(shape[axis]):
            places = v.builder.op("iota", size=x.shape[axis])
            places = v.builder.reshape(places, (x.shape[axis], *(1,) * (len(x.shape) - axis - 1)))
            inside = v.space.each("less", Lifted(places), v.space.integer(v.dim(shape[axis])))
            x = v.space.masked(x, inside, filler)
    return x


def elementwise(v: Environment, op: Op) -> Lifted:
    return v.space.each(op.name, *(v.fitted(operand, op.result.shape) for operand in op.operands))


def _broadcast(v: Environment, op: Op) -> Lifted:
    x = v.fitted(op.operands[0], op.result.shape)
    return v.space.spread(x, x.lanes, v.shape(op.result))


def _reshape(v: Environment, op: Op) -> Lifted:
    (operand,), x = op.operands, v.get(op.operands[0])
    old, new = (tuple(dim for dim in value.shape if dim != 1) for value in (operand, op.result))
    if old == new or not any(map(v.is_ragged, old + new)):
        return Lifted(v.builder.reshape(x.value, _leading(x) + v.shape(op.result)), x.lanes)
    axes = v.axes(op.result)
    flat: Dim = sum(symbol(lane) * v.dim(product(op.result.shape[n + 1 :])) for n, lane in enumerate(axes))
    rest, entries = v.space.integer(flat), list[access.Entry]()
    for dim in reversed(operand.shape):
        size = v.space.integer(v.dim(dim))
        entries.insert(0, v.space.each("remainder", rest, size))
        rest = v.space.each("floor_divide", rest, size)
    return v.space.as_array(access.read(v.space, x, entries), axes)


def _transpose(v: Environment, op: Op) -> Lifted:
    x = v.get(op.operands[0])
    count = len(x.lanes)
    return Lifted(v.builder.transpose(x.value, [*range(count), *(count + a for a in op.params["axes"])]), x.lanes)


def _concatenate(v: Environment, op: Op) -> Lifted:
    axis, parts = op.params["axis"], [v.get(operand) for operand in op.operands]
    if not any(v.is_ragged(dim) for operand in op.operands for dim in operand.shape):
        lanes = lanes_of(*parts)
        return Lifted(v.builder.concatenate([v.space.spread(x, lanes).value for x in parts], len(lanes) + axis), lanes)
    axes, joined = v.axes(op.result), None
    start: Dim = 0
    for operand, x in zip(op.operands, parts, strict=True):
        part = access.read(v.space, x, [symbol(lane) - start * (n == axis) for n, lane in enumerate(axes)])
        joined = (
            part if joined is None else v.space.each("where", v.space.below(symbol(axes[axis]), start), joined, part)
        )
        start += v.dim(operand.shape[axis])
    assert joined is not None
    return v.space.as_array(joined, axes)


def region(v: Environment, op: Op) -> tuple[list[access.Entry], tuple[Lane, ...], Shape]:
    """The element that a load, store, gather or scatter touches, its fresh lanes, and their true sizes."""
    if "index" in op.params:
        shape = tuple(entry.size for entry in op.params["index"] if isinstance(entry, Span))
        axes = tuple(Lane(v.physical(dim)) for dim in shape)
        steps = map(symbol, axes)
        index = op.params["index"]
        return [v.dim(e.start) + e.step * next(steps) if isinstance(e, Span) else v.dim(e) for e in index], axes, shape
    indices = op.operands[1 if op.name == "gather" else 2 :]
    trailing = op.operands[0].shape[len(indices) :]
    picked = broadcast_shape(*(index.shape for index in indices))
    axes = tuple(Lane(v.physical(dim)) for dim in picked + trailing)
    entries: list[access.Entry] = [v.space.as_scalar(v.fitted(index, picked), axes[: len(picked)]) for index in indices]
    return [*entries, *map(symbol, axes[len(picked) :])], axes, picked + trailing


def _read(v: Environment, op: Op) -> Lifted:
    entries, axes, _ = region(v, op)
    return v.space.as_array(access.read(v.space, v.get(op.operands[0]), entries), axes)


def _reduce(v: Environment, op: Op) -> Lifted:
    how, axes = op.params["how"], op.params["axes"]
    x = cleared(v, v.get(op.operands[0]), op.operands[0].shape, axes, reductions.neutral(how, op.result.dtype))
    return Lifted(reductions.reduced(v.builder, x.value, how, tuple(len(x.lanes) + a for a in axes)), x.lanes)


def _argreduce(v: Environment, op: Op) -> Lifted:
    how, axis = op.params["how"], op.params["axis"]
    x = cleared(v, v.get(op.operands[0]), op.operands[0].shape, (axis,), reductions.neutral(how, op.operands[0].dtype))
    rows = reductions.never_empty(v.builder, reductions.as_rows(v.builder, x.value, (len(x.lanes) + axis,)), how)
    return Lifted(v.builder.op("argreduce", rows, how=how, axis=len(rows.shape) - 1), x.lanes)


def _scan(v: Environment, op: Op) -> Lifted:
    x = v.get(op.operands[0])
    return Lifted(reductions.running(v.builder, x.value, op.params["how"], len(x.lanes) + op.params["axis"]), x.lanes)


def _argsort(v: Environment, op: Op) -> Lifted:
    (operand,) = op.operands
    last = np.nan if operand.kind == "float" else reductions.neutral("min", operand.dtype)
    x = cleared(v, v.get(operand), operand.shape, (len(operand.shape) - 1,), last)
    return Lifted(v.builder.op("argsort", x.value), x.lanes)


def _contract(v: Environment, op: Op) -> Lifted:
    *words, wanted = op.params["spec"].replace("->", ",").split(",")
    sizes = dict(zip("".join(words), op.operands[0].shape + op.operands[1].shape, strict=True))
    operands = [
        cleared(v, v.fitted(operand, shape), shape, tuple(range(len(shape))), 0)
        for operand, shape in zip(op.operands, (tuple(sizes[name] for name in word) for word in words), strict=True)
    ]
    if v.mask is not None:
        # What a branch not taken multiplies may be NaN, and would reach the other operand's gradient.
        masks = [
            access.collapsed(v.space, v.mask, "any", tuple(n for n in v.mask.lanes if n not in x.lanes))
            for x in operands
        ]
        operands = [v.space.masked(x, v.space.both(mask), 0) for x, mask in zip(operands, masks, strict=True)]
    lanes = lanes_of(*operands)
    names: list[object] = [*lanes, *dict.fromkeys(wanted + words[0])]
    full = (*sizes_of(lanes), *(v.physical(sizes[name]) for name in dict.fromkeys(wanted + words[0])))
    is_bool = op.result.kind == "bool"
    factors = [
        factor(v.builder.each("to_int", x.value) if is_bool else x.value, [*map(names.index, (*x.lanes, *word))])
        for x, word in zip(operands, words, strict=True)
    ]
    result = products.contracted(v.builder, factors, full, tuple(range(len(lanes) + len(wanted), len(names))))
    return Lifted(v.builder.each("to_bool", result) if is_bool else result, lanes)


def _expanded(builder: DialectBuilder, x: Value, columns: list[int]) -> Value:
    """A small determinant by its minors, which has a derivative where the matrix is singular too."""
    total = builder.constant(not columns, x.dtype)
    for n, column in enumerate(columns):
        entry = builder.load(x, (*whole(x.shape[:-2]), x.shape[-1] - len(columns), column))
        term = builder.each("multiply", entry, _expanded(builder, x, columns[:n] + columns[n + 1 :]))
        total = builder.each("subtract" if n % 2 else "add", total, term)
    return total


def _whole_matrices(v: Environment, op: Op) -> list[Lifted]:
    if any(v.is_ragged(dim) for operand in op.operands for dim in operand.shape[-1 if op.name == "fft" else -2 :]):
        raise Unsupported(f"`{op.name}` of an array whose shape changes from step to step", op.site)
    operands = [v.get(operand) for operand in op.operands]
    if op.name == "det" and operands[0].shape[-1] in (1, 2, 3):
        (x,) = operands
        return [Lifted(_expanded(v.builder, x.value, [*range(operator.index(x.shape[-1]))]), x.lanes)]
    if v.mask is not None and op.name != "fft":
        # A branch not taken gets a matrix that every factorisation accepts, with distinct singular values.
        rows, columns = (v.builder.op("iota", size=size) for size in operands[0].shape[-2:])
        on_diagonal = v.builder.each("equal", v.builder.reshape(rows, (*rows.shape, 1)), columns)
        steps = v.builder.each(CASTS[operands[0].dtype], v.builder.each("add", columns, v.builder.size(1)))
        harmless = v.builder.each("where", on_diagonal, steps, v.builder.constant(0, steps.dtype))
        operands = [
            v.space.each("where", v.mask, operands[0], Lifted(harmless)),
            *(v.space.masked(x, v.mask, 0) for x in operands[1:]),
        ]
    lanes = lanes_of(*operands)
    return [
        Lifted(each, lanes) for each in v.builder.emit(op.name, *(v.space.spread(x, lanes).value for x in operands))
    ]


RULES: dict[str, Rule] = {
    "const": lambda v, op: v.space.number(op.params["value"], op.result.dtype),
    "size": lambda v, op: v.space.integer(v.dim(op.params["dim"])),
    "iota": lambda v, op: Lifted(v.builder.op("iota", size=v.physical(op.params["size"]))),
    "alloc": _broadcast,
    "broadcast": _broadcast,
    "reshape": _reshape,
    "transpose": _transpose,
    "concatenate": _concatenate,
    "load": _read,
    "gather": _read,
    "reduce": _reduce,
    "argreduce": _argreduce,
    "scan": _scan,
    "argsort": _argsort,
    "contract": _contract,
    **dict.fromkeys(("solve", "det", "slogdet", "cholesky", "eigh", "svd", "qr", "fft"), _whole_matrices),
}
