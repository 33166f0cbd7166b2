"""Recognises an array as an earlier one with pieces joined on."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from gradmend.compiler.frontend.tracing.arrays import StagedArray
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.regions import Region
from gradmend.compiler.ir.graph import Value, whole


def origin(value: Value) -> Value:
    """The earliest value that is certain to equal `value`."""
    b, found = builder(), value
    while (op := b.definitions.get(value)) is not None:
        is_whole_load = op.name == "load" and op.params["index"] == whole(op.operands[0].shape)
        is_plain_copy = op.name == "alloc" and value not in b.changed_buffers and op.operands[0].shape == value.shape
        if not (is_whole_load or is_plain_copy or op.name == "reshape"):
            break
        value = op.operands[0]
        found = value if value.shape == found.shape and not value.is_buffer else found
    return found


def appended_to(heads: Container[Value], end: StagedArray) -> tuple[int, Value] | None:
    b, value = builder(), origin(end.read())
    pieces: list[Value] = []
    axes = set()
    while value not in heads:
        op = b.definitions.get(value)
        if op is None or op.name != "concatenate":
            return None
        pieces[:0] = op.operands[1:]
        axes.add(op.params["axis"])
        value = origin(op.operands[0])
    if len(axes) != 1:
        return None
    (axis,) = axes
    return axis, b.emit("concatenate", *pieces, axis=axis) if len(pieces) > 1 else pieces[0]


def last_piece(array: Any, outer: Region) -> tuple[tuple[Value, int], StagedArray] | None:
    """If `array` is a value of `outer` with one piece joined on: that value and the axis, and the piece."""
    b = builder()
    op = b.definitions.get(origin(array.read())) if type(array) is StagedArray and array.shape else None
    if op is None or op.name != "concatenate" or len(op.operands) != 2 or array.dtype != op.result.dtype:
        return None
    head, piece = origin(op.operands[0]), b.from_value(op.operands[1])
    piece.dialect = array.dialect
    return ((head, op.params["axis"]), piece) if b.is_visible(head, outer) else None


def joined_on(head: Value, axis: int, piece: StagedArray) -> StagedArray:
    b = builder()
    array = b.from_value(b.emit("concatenate", head, piece.read(), axis=axis))
    array.dialect = piece.dialect
    return array
