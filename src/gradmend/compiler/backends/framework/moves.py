"""Turns a tangle of slices, joins and gathers into one gather, by running it on element numbers.

The numbers are those within one row of the source, so the leading size may be unknown. Rows are followed
in runs: a peeled first iteration and the loop after it merge once their numbers turn out to be equal.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradmend.compiler.backends.framework import dialect
from gradmend.compiler.backends.framework.builder import DialectBuilder
from gradmend.compiler.ir.graph import Op, Span, Value
from gradmend.compiler.ir.ops.structural import numpy_index
from gradmend.compiler.ir.sizes import Dim, at_most
from gradmend.compiler.ir.types import INT

# Slices and joins copy faster than a gather, so a few are left alone.
_WEIGHTS = {"take": 5, "put": 5, "where": 3, "concatenate": 1, "load": 1}
_WORTH_A_GATHER = 10
_MOST_NUMBERS = 2**22
_FILL = -1


class Run(NamedTuple):
    """`count` rows, read from the source's rows `row`, `row + 1`, ... It is None where they hold only the fill."""

    count: Dim  # type: ignore[assignment]
    row: Dim | None
    # One row's element numbers. With a leading axis of one, it stands for the whole array.
    numbers: np.ndarray


class Moved(NamedTuple):
    runs: list[Run]
    # Whether the runs lie along the first axis. If not, there is one, of one row, holding the whole array.
    has_rows: bool


class _Tangled(Exception):
    pass


class GatheringBuilder(DialectBuilder):
    def __init__(self) -> None:
        super().__init__()
        self._done: dict[Value, Value] = {}

    def gathered(self, value: Value) -> Value:
        """`value` as one gather, where that is possible and pays."""
        if value not in self._done:
            self._done[value] = value
            folded = self._folded(value) or value
            self._done[value] = self._done[folded] = folded
        return self._done[value]

    def _moved_operands(self, value: Value) -> tuple[Value, ...] | None:
        op = self.made.get(value)
        if op is None or op.params.get("add") or self.filling(value) is not None:
            return None
        if op.name in ("take", "put", "where"):
            at = 0 if op.name == "where" else len(op.operands) - 1
            return None if self.known(op.operands[at]) is None else op.operands[:at] + op.operands[at + 1 :]
        return op.operands if op.name in dialect.MOVES else None

    def _folded(self, root: Value) -> Value | None:
        inner: dict[Value, tuple[Value, ...]] = {}
        leaves, waiting = set(), [root]
        while waiting:
            value = waiting.pop()
            if value not in inner and (operands := self._moved_operands(value)) is not None:
                inner[value] = operands
                waiting += operands
            elif value not in inner:
                leaves.add(value)
        sources = [leaf for leaf in leaves if self.filling(leaf) is None]
        if sum(_WEIGHTS.get(self.made[value].name, 0) for value in inner) < _WORTH_A_GATHER:
            return None
        if len(sources) != 1 or not sources[0].shape:
            return None
        for by_rows in (True, False):
            try:
                moved = {leaf: _start(leaf, by_rows, leaf is sources[0]) for leaf in leaves}
                fills = sorted({self.filling(leaf) for leaf in leaves} - {None})
                for leaf in leaves - {sources[0]}:
                    moved[leaf].runs[0].numbers[...] = _FILL - fills.index(self.filling(leaf))
                for value in sorted(inner, key=lambda value: value.order):
                    moved[value] = self._step(self.made[value], [moved[each] for each in inner[value]])
                return self._emitted(root, moved[root], sources[0], fills, by_rows)
            except (_Tangled, ValueError):
                # The `ValueError` is that of a NaN among the fills.
                continue
        return None

    def _step(self, op: Op, parts: list[Moved]) -> Moved:
        if any(part.has_rows for part in parts) or not dialect.is_static(op.result.shape):
            return self._step_by_rows(op, parts)
        _check_size(op.result.shape)
        if op.name == "concatenate" and op.params["axis"] == 0 and len({p.runs[0].row for p in parts} - {None}) > 1:
            return self._step_by_rows(op, parts)
        constants = [self.known(operand) for operand in op.operands]
        if op.name == "load" and not dialect.is_static(_flat(op.params["index"])):
            raise _Tangled
        return Moved([_combined(1, [part.runs[0] for part in parts], _on_numbers(op, constants, op.params))], False)

    def _step_by_rows(self, op: Op, parts: list[Moved]) -> Moved:
        shape, params = op.result.shape, dict(op.params)
        if op.name == "load":
            return _loaded(_with_rows(parts[0]), params["index"])
        _check_size(shape[1:])
        if op.name == "concatenate" and params["axis"] == 0:
            return Moved(_merged([run for part in parts for run in _with_rows(part)]), True)
        constants = [self.known(operand) for operand in op.operands]
        pairs = zip(self._moved_operands(op.result) or (), parts, strict=True)
        if op.name in ("where", "broadcast"):
            rows = [_stretched(part, operand, op.result) for operand, part in pairs]
            if op.name == "where" and len(op.operands[0].shape) == len(shape) and op.operands[0].shape[0] != 1:
                raise _Tangled
        elif op.name == "reshape" and op.operands[0].shape[:1] == (1,) and dialect.is_static(shape):
            return Moved([parts[0].runs[0]._replace(numbers=parts[0].runs[0].numbers.reshape(shape))], False)
        elif op.operands[0].shape[:1] != shape[:1] or params.get("axis") == 0 or params.get("axes", (0,))[0] != 0:
            raise _Tangled
        else:
            rows = [_with_rows(part) for part in parts]
        if "shape" in params:
            params["shape"] = (1, *shape[1:])
        apply = _on_numbers(op, constants, params)
        return Moved(_merged([_combined(runs[0].count, runs, apply) for runs in _side_by_side(rows)]), True)

    def _emitted(self, root: Value, moved: Moved, source: Value, fills: list[Any], by_rows: bool) -> Value:
        if len(moved.runs) != 1 or moved.runs[0].row is None:
            raise _Tangled
        count, row, numbers = moved.runs[0]
        numbers = numbers[0] if moved.has_rows else numbers
        width = dialect.volume(source.shape[by_rows:])
        table = self.reshape(source, (source.shape[0] if by_rows else 1, width))
        table = self.load(table, (Span(row, 1, count), Span(0, 1, width)))  # type: ignore[arg-type]
        if (numbers < 0).any():
            padding = self.broadcast(self.constant(fills, root.dtype), (count, len(fills)))
            table = self.concatenate([table, padding], 1)
            numbers = np.where(numbers < 0, width + _FILL - numbers, numbers)
        return self.reshape(self.take(table, self.constant(numbers, INT), 1), root.shape)


def _flat(index: Sequence[Any]) -> tuple[Dim, ...]:
    return tuple(part for entry in index for part in (entry if isinstance(entry, Span) else (entry,)))


def _check_size(shape: Any) -> None:
    if not dialect.is_static(shape) or not 0 < dialect.volume(shape) <= _MOST_NUMBERS:
        raise _Tangled


def _start(leaf: Value, by_rows: bool, is_source: bool) -> Moved:
    has_rows = by_rows and bool(leaf.shape) and (is_source or not dialect.is_static(leaf.shape))
    shape: Any = (1, *leaf.shape[1:]) if has_rows else leaf.shape
    _check_size(shape)
    numbers = np.arange(dialect.volume(shape), dtype=np.int32).reshape(shape)
    return Moved([Run(leaf.shape[0] if has_rows else 1, 0 if is_source else None, numbers)], has_rows)


def _on_numbers(op: Op, constants: list[Any], params: dict[str, Any]) -> Callable[[list[np.ndarray]], np.ndarray]:
    before = constants[:1] if op.name == "where" else []
    after = constants[-1:] if op.name in ("take", "put") else []
    return lambda numbers: dialect.compute(op.name, [*before, *numbers, *after], params)[0]


def _combined(count: Dim, runs: Sequence[Run], apply: Callable[[list[np.ndarray]], np.ndarray]) -> Run:
    rows = {run.row for run in runs} - {None}
    if len(rows) > 1:
        raise _Tangled
    return Run(count, next(iter(rows), None), apply([run.numbers for run in runs]))


def _with_rows(moved: Moved) -> list[Run]:
    if moved.has_rows:
        return moved.runs
    (run,) = moved.runs
    if not run.numbers.ndim or (len(run.numbers) > 1 and (run.row is not None or np.ptp(run.numbers, 0).any())):
        raise _Tangled
    return [Run(len(run.numbers), run.row, run.numbers[:1])]


def _stretched(moved: Moved, operand: Value, result: Value) -> list[Run]:
    """The runs of an operand that is broadcast to the result. Only a fill may be repeated along the rows."""
    if len(operand.shape) == len(result.shape) and operand.shape[0] == result.shape[0]:
        return _with_rows(moved)
    if any(run.row is not None for run in moved.runs) or len(moved.runs) > 1 or np.ptp(moved.runs[0].numbers):
        raise _Tangled
    return [Run(result.shape[0], None, np.full((1, *result.shape[1:]), moved.runs[0].numbers.flat[0]))]


def _split(runs: list[Run], count: Dim) -> tuple[list[Run], list[Run]]:
    """The first `count` rows, and the rest."""
    head, rest = [], list(runs)
    while count != 0:
        if not rest:
            raise _Tangled
        run = rest.pop(0)
        if run.count != count and at_most(count, run.count):
            rest.insert(0, Run(run.count - count, None if run.row is None else run.row + count, run.numbers))
            run = run._replace(count=count)
        elif not at_most(run.count, count):
            raise _Tangled
        head.append(run)
        count -= run.count
    return head, rest


def _side_by_side(parts: list[list[Run]]) -> list[list[Run]]:
    """The parts' runs, cut so that they line up."""
    lined = []
    while all(parts):
        counts = [runs[0].count for runs in parts]
        least = next((count for count in counts if all(at_most(count, other) for other in counts)), None)
        if least is None or least == 0:
            raise _Tangled
        cuts = [_split(runs, least) for runs in parts]
        lined.append([head[0] for head, _ in cuts])
        parts = [rest for _, rest in cuts]
    return lined


def _merged(runs: list[Run]) -> list[Run]:
    merged = runs[:1]
    for run in runs[1:]:
        last = merged[-1]
        if run.row == (None if last.row is None else last.row + last.count) and np.array_equal(
            run.numbers, last.numbers
        ):
            merged[-1] = last._replace(count=last.count + run.count)
        else:
            merged.append(run)
    return merged


def _loaded(runs: list[Run], index: Sequence[Any]) -> Moved:
    start, step, size = index[0] if isinstance(index[0], Span) else (index[0], 1, 1)
    if step != 1 or size == 0 or not dialect.is_static(_flat(index[1:])):
        raise _Tangled
    has_rows = isinstance(index[0], Span)
    place = (slice(None) if has_rows else 0, *numpy_index(tuple(index[1:])), ...)
    chosen = _split(_split(runs, start)[1], size)[0]
    if len(chosen) > 1 and not has_rows:
        raise _Tangled
    return Moved([run._replace(numbers=run.numbers[place]) for run in chosen], has_rows)
