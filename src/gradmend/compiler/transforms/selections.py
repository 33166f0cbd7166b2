"""Gives code on `x[mask]` fixed sizes: it runs on every element, and the mask is applied where results are combined.

The library spells a mask's positions as `argsort(not mask)[iota(count)]`. Each value that has `count` as one axis gets
a *full form* with the mask's length there. Reductions, checks and writes then use that, and whatever else needs
the selection itself keeps it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gradmend.compiler.ir.graph import Block, Op, Span, Value, blocks_of, dims_in, whole
from gradmend.compiler.ir.ops.elementwise import ELEMENTWISE
from gradmend.compiler.ir.ops.structural import result_types
from gradmend.compiler.ir.sizes import Dim, Shape, at_most, product, symbol, values_in

_NEUTRAL = {"sum": 0, "prod": 1, "any": False, "all": True, "max": -np.inf, "min": np.inf}


class _Full(NamedTuple):
    value: Value
    mask: Value
    axis: int


def spread_selections(block: Block) -> bool:
    """Says whether it found a selection. The full forms that nothing uses are left for `prune`."""
    spreader = _Spreader()
    spreader.block(block)
    return bool(spreader.full)


class _Spreader:
    def __init__(self) -> None:
        self.definitions: dict[Value, Op] = {}
        self.masks: dict[Dim, Value] = {}
        self.positions: set[Value] = set()
        self.full: dict[Value, _Full] = {}
        # The comparisons that come out the same for every element.
        self.verdicts: dict[Value, bool] = {}
        self.emitted: Block = []
        self.current: Op

    def block(self, block: Block) -> None:
        kept: Block = []
        for node in block:
            for inner in blocks_of(node):
                self.block(inner)
            self.emitted = []
            if isinstance(node, Op):
                self.definitions.update(dict.fromkeys(node.results, node))
                self.current = node
                rule = _RULES.get("elementwise" if node.name in ELEMENTWISE else node.name)
                if rule is not None and (self.masks or node.name == "gather"):
                    rule(self, node)
            kept += [*self.emitted, node]
        block[:] = kept

    def emit(self, name: str, *operands: Value, **params: Any) -> Value:
        result = Value(*result_types(name, operands, params)[0])
        self.emitted.append(Op(name, operands, (result,), params, self.current.site))
        return result

    def rewrite(self, name: str, *operands: Value, **params: Any) -> None:
        self.current.name, self.current.operands, self.current.params = name, operands, params

    def masked(self, full: _Full, other: Any) -> Value:
        """The full form, with `other` where the mask does not hold."""
        value = full.value
        if not isinstance(other, Value):
            other = np.sign(other).astype(np.int64) * (2**63 - 1) if value.kind == "int" and np.isinf(other) else other
            other = self.emit("const", value=np.asarray(other, value.dtype))
        shape = full.mask.shape + (1,) * (len(value.shape) - 1 - full.axis)
        return self.emit("where", self.emit("reshape", full.mask, shape=shape), value, other)

    def loaded(self, value: Value) -> Value:
        return self.emit("load", value, index=whole(value.shape)) if value.is_buffer else value

    def source(self, value: Value, *names: str) -> Value | None:
        """The operand from which a chain of one-operand ops made `value`."""
        for name in names:
            op = self.definitions.get(value)
            if op is None or op.name != name:
                return None
            value = op.operands[0]
        return value

    def place(self, shape: Shape) -> tuple[Value, int, Shape] | None:
        """The mask, the axis and the full form's shape, if one axis and nothing else depends on a count."""
        counts = {value for count in self.masks for value in values_in(count)}
        axes = [axis for axis, size in enumerate(shape) if counts.intersection(values_in(size))]
        if len(axes) != 1 or shape[axes[0]] not in self.masks:
            return None
        axis, mask = axes[0], self.masks[shape[axes[0]]]
        return mask, axis, (*shape[:axis], *mask.shape, *shape[axis + 1 :])

    def full_forms(self, operands: tuple[Value, ...], mask: Value, from_end: int) -> list[Value] | None:
        """The operands' full forms, if each has one at that axis or only broadcasts there."""
        found = []
        for operand in operands:
            full, axis = self.full.get(operand), len(operand.shape) - from_end
            if full is not None and (full.mask, full.axis) == (mask, axis):
                found.append(full.value)
            elif axis < 0 or operand.shape[axis] == 1:
                found.append(operand)
            else:
                return None
        return found

    def elementwise(self, op: Op) -> None:
        self.settle_range_check(op)
        if op.result not in self.full and (place := self.place(op.result.shape)):
            mask, axis, shape = place
            if full_forms := self.full_forms(op.operands, mask, len(shape) - axis):
                params = {"shape": shape} if op.name == "broadcast" else {}
                self.full[op.result] = _Full(self.emit(op.name, *full_forms, **params), mask, axis)

    def rearranged(self, op: Op) -> None:
        full, place = self.full.get(op.operands[0]), self.place(op.result.shape)
        if full is None or place is None or place[0] is not full.mask:
            return
        mask, axis, shape = place
        params, before = op.params, op.operands[0].shape
        if op.name == "reshape":
            if [size for size in before if size != 1] != [size for size in op.result.shape if size != 1]:
                return
            params = {"shape": shape}
        elif op.name == "load":
            index = list(params["index"])
            if index.pop(full.axis) != Span(0, 1, before[full.axis]) or self.place(tuple(dims_in(tuple(index)))):
                return
            params = {"index": (*index[: full.axis], *whole(mask.shape), *index[full.axis :])}
        self.full[op.result] = _Full(self.emit(op.name, full.value, **params), mask, axis)

    def gather(self, op: Op) -> None:
        source, *indices = op.operands
        steps, mask = self.definitions.get(indices[0]), self.source(source, "argsort", "to_int", "logical_not")
        if mask is not None and steps is not None and steps.name == "iota" and self.counts(mask, steps.params["size"]):
            self.masks[steps.params["size"]] = mask
            self.positions.add(op.result)
            self.full[op.result] = _Full(self.emit("iota", size=mask.shape[0]), mask, 0)
            self.rewrite("load", self.packed_positions(mask), index=whole(op.result.shape))
            return
        if (mask := self.mask_of(indices)) is None:
            return
        if self.is_plain(source, indices, mask):
            value = self.loaded(source)
        elif everywhere := self.everywhere(source, indices, mask):
            value = self.emit("gather", source, *everywhere)
        else:
            return
        # What was left out may be NaN, which no gradient should have to pass.
        full = _Full(value, mask, 0)
        self.full[op.result] = full._replace(value=self.masked(full, 1)) if value.kind == "float" else full

    def packed_positions(self, mask: Value) -> Value:
        """The positions where the mask holds, and then zeros, found in one pass and not by sorting."""
        ones = self.emit("to_int", mask)
        before = self.emit("subtract", self.emit("scan", ones, how="sum", axis=0), ones)
        packed = self.emit("alloc", self.emit("const", value=np.asarray(0, np.int64)), shape=mask.shape)
        packed.is_buffer = True
        places = self.emit("multiply", self.emit("iota", size=mask.shape[0]), ones)
        self.emitted.append(Op("scatter", (packed, places, before), (), {"add": True}, self.current.site))
        return packed

    def number(self, value: Value) -> Dim | None:
        if value.shape or value.kind != "int":
            return None
        op = self.definitions.get(value)
        if op is None or op.name not in ("const", "size"):
            return symbol(value)
        return int(op.params["value"]) if op.name == "const" else op.params["dim"]

    def settle_range_check(self, op: Op) -> None:
        """Indexing wraps and checks any array of positions, but those of a mask are in its range."""
        first, *others = op.operands
        if op.name == "less" and first in self.positions and (limit := self.number(others[0])) is not None:
            if limit in (0, self.full[first].mask.shape[0]):
                self.verdicts[op.result] = limit != 0
        elif op.name == "less_equal" and others[0] in self.positions and self.number(first) == 0:
            self.verdicts[op.result] = True
        elif op.name == "logical_and" and self.verdicts.get(first) and others[0] in self.verdicts:
            self.verdicts[op.result] = self.verdicts[others[0]]
        elif op.name == "where" and self.verdicts.get(first) is False and others[1] in self.positions:
            self.positions.add(op.result)
            self.full[op.result] = self.full[others[1]]

    def mask_of(self, indices: list[Value]) -> Value | None:
        """The mask that all of these vectors were selected by."""
        masks = {self.full[index].mask if index in self.full and len(index.shape) == 1 else None for index in indices}
        return masks.pop() if len(masks) == 1 else None

    def is_plain(self, array: Value, indices: list[Value], mask: Value) -> bool:
        return len(indices) == 1 and indices[0] in self.positions and array.shape[0] == mask.shape[0]

    def everywhere(self, array: Value, indices: list[Value], mask: Value) -> list[Value]:
        """An index for every element of the mask. Those left out get 0, so the array must be known to have a first."""
        count = product(array.shape[: len(indices)])
        is_safe = count == mask.shape[0] or at_most(1, count)
        return [self.masked(self.full[index], 0) for index in indices] if is_safe else []

    def counts(self, mask: Value, size: Dim) -> bool:
        totals = (atom for atom in values_in(size) if size == symbol(atom))
        return any(
            self.source(total, "reduce", "to_int") is mask and self.definitions[total].params["how"] == "sum"
            for total in totals
        )

    def reduce(self, op: Op) -> None:
        full, axes = self.full.get(op.operands[0]), op.params["axes"]
        if full is not None and full.axis in axes:
            self.rewrite("reduce", self.masked(full, _NEUTRAL[op.params["how"]]), **op.params)
        elif full is not None:
            axis = full.axis - sum(each < full.axis for each in axes)
            self.full[op.result] = _Full(self.emit("reduce", full.value, **op.params), full.mask, axis)

    def contract(self, op: Op) -> None:
        *given, wanted = op.params["spec"].replace("->", ",").split(",")
        fulls = [self.full.get(operand) for operand in op.operands]
        picked = {(full.mask, letters[full.axis]) for full, letters in zip(fulls, given, strict=True) if full}
        if len(picked) != 1:
            return
        ((mask, letter),) = picked
        if any(full is None and letter in letters for full, letters in zip(fulls, given, strict=True)):
            return
        operands = [self.masked(full, 0) if full else own for full, own in zip(fulls, op.operands, strict=True)]
        if letter in wanted:
            self.full[op.result] = _Full(self.emit("contract", *operands, **op.params), mask, wanted.index(letter))
        else:
            self.rewrite("contract", *operands, **op.params)

    def require(self, op: Op) -> None:
        if self.verdicts.get(op.operands[0]):
            self.rewrite("require", self.emit("const", value=np.asarray(True)), **op.params)
        elif full := self.full.get(op.operands[0]):
            self.rewrite("require", self.masked(full, True), **op.params)

    def scatter(self, op: Op) -> None:
        buffer, value, *indices = op.operands
        mask, rank = self.mask_of(indices), len(buffer.shape) - len(indices) + 1
        if mask is None or not (full_forms := self.full_forms((value,), mask, rank)):
            return
        spread = self.emit("broadcast", *full_forms, shape=mask.shape + buffer.shape[len(indices) :])
        if self.is_plain(buffer, indices, mask):
            old = self.loaded(buffer)
            new = self.emit("add", old, spread) if op.params["add"] else spread
            self.rewrite("store", buffer, self.masked(_Full(new, mask, 0), old), index=whole(buffer.shape))
        elif op.params["add"] and (everywhere := self.everywhere(buffer, indices, mask)):
            self.rewrite("scatter", buffer, self.masked(_Full(spread, mask, 0), 0), *everywhere, add=True)


_RULES: dict[str, Callable[[_Spreader, Op], None]] = {
    **dict.fromkeys(("elementwise", "broadcast"), _Spreader.elementwise),
    **dict.fromkeys(("reshape", "transpose", "load"), _Spreader.rearranged),
    **{name: getattr(_Spreader, name) for name in ("gather", "reduce", "contract", "require", "scatter")},
}
