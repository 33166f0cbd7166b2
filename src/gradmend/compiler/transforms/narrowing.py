"""Turns double precision into single where the contract allows it.

An array such as `np.zeros(n)` that only collects float32 values on their way to a float32 result may be float32,
with the short sums and the well-conditioned arithmetic on it. Whatever else is float64 stays so.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from gradmend.compiler.ir import sizes
from gradmend.compiler.ir.bounds import upper_bound
from gradmend.compiler.ir.graph import Block, Graph, Loop, Op, Value, blocks_of, dims_in, ops_in, written_by
from gradmend.compiler.ir.sizes import Dim
from gradmend.compiler.ir.types import CASTS, FLOAT32, FLOAT64, DType

_MOVES = {"alloc", "load", "store", "gather", "broadcast", "reshape", "transpose", "concatenate", "where"}
_EXACT = _MOVES | {"maximum", "minimum", "negative", "absolute", "stop_gradient"}
_COMPARISONS = {"less", "less_equal", "equal", "not_equal"}
_WELL_CONDITIONED = {"multiply", "divide", "sqrt", "tanh", "arctan", "erf"}
_ACCUMULATORS = {"add", "subtract", "maximum", "minimum"}
_KEEP_THEIR_TYPES = {"call", *CASTS.values()}
# The error of a sum in single precision grows with its length.
_MOST_TERMS = 2**14
# Adding a larger constant could swallow digits, and multiplying by one could overflow.
_LARGEST_OFFSET, _LARGEST_FACTOR = 16, 1e12


def narrow(graph: Graph, extents: Mapping[Value, int], everything: bool = False) -> bool:
    """Whether the graph changed. `extents` gives the sizes that are known."""
    if not any(_doubles(op) for op in ops_in(graph.body)):
        return False
    if everything:
        _make_single(graph, {op for op in ops_in(graph.body) if _doubles(op) and op.name not in _KEEP_THEIR_TYPES})
    else:
        _make_single(graph, _Collections(graph, extents).ops())
        _make_single(graph, _only_read_as_single(graph))
    return True


def _doubles(op: Op) -> list[Value]:
    return [value for value in (*op.operands, *op.results) if value.dtype == FLOAT64]


def _targets(op: Op) -> tuple[Value, ...]:
    buffer = written_by(op)
    return op.results if buffer is None else (buffer,)


def _is_move(op: Op) -> bool:
    return op.name in _MOVES or (op.name == "scatter" and not op.params["add"])


def _is_exact(op: Op) -> bool:
    return _is_move(op) or op.name in _EXACT or op.params.get("how") in ("max", "min")


def _nested(block: Block, loops: tuple[Loop, ...] = ()) -> Iterator[tuple[Op, tuple[Loop, ...]]]:
    for node in block:
        if isinstance(node, Op):
            yield node, loops
        for inner in blocks_of(node):
            yield from _nested(inner, (*loops, node) if isinstance(node, Loop) else loops)


def _closure(start: Iterable[Value], following: Callable[[Value], Iterable[Value]]) -> set[Value]:
    found, waiting = set(start), list(start)
    while waiting:
        fresh = set(following(waiting.pop())) - found
        found |= fresh
        waiting += fresh
    return found


class _Collections:
    """The float64 ops fall into connected groups. A group is narrowed if every op in it allows that."""

    def __init__(self, graph: Graph, extents: Mapping[Value, int]) -> None:
        self.graph, self.extents = graph, extents
        self.loops = dict(_nested(graph.body))
        self.definitions = {result: op for op in self.loops for result in op.results}
        self.constants: dict[Value, np.ndarray] = {}
        # Constants and casts serve either precision, so they connect nothing.
        self.neutral: set[Value] = set()
        self.members: list[Op] = []
        self.touching: dict[Value, list[Op]] = defaultdict(list)
        for op in filter(_doubles, self.loops):
            self._classify(op)
        self.accumulating: set[tuple[Op, Value]] = set()
        self.terms = {op: self._terms(op) for op in self.members}
        collectors = [result for op in self.members if self._collects(op) for result in op.results]
        self.collected = _closure(collectors, self._computed_from)
        rounding = (op for op in self.members if not _is_exact(op) or not all(map(self._is_single, op.operands)))
        self.inexact = _closure([value for op in rounding for value in _targets(op)], self._computed_from)

    def _classify(self, op: Op) -> None:
        if op.name == "const" or (op.name in ("broadcast", "reshape") and op.operands[0] in self.constants):
            self.constants[op.result] = op.params["value"] if op.name == "const" else self.constants[op.operands[0]]
        if op.name == "to_float64" or not self.constants.keys().isdisjoint(op.results):
            self.neutral.add(op.result)
        elif op.name != "to_float32":
            self.members.append(op)
            for value in set(_doubles(op)) - self.neutral:
                self.touching[value].append(op)

    def _collects(self, op: Op) -> bool:
        is_fresh = op.name in ("alloc", "concatenate") and any(each in self.constants for each in op.operands)
        return is_fresh and bool(op.result.shape)

    def _is_single(self, value: Value) -> bool:
        """False for a constant or a cast integer that single precision may not hold."""
        if value in self.constants:
            with np.errstate(over="ignore"):
                return np.array_equal(self.constants[value].astype(FLOAT32), self.constants[value], equal_nan=True)
        return value not in self.neutral or self.definitions[value].operands[0].kind != "int"

    def _computed_from(self, value: Value) -> Iterator[Value]:
        for op in self.touching.get(value, ()):
            sources = op.operands[written_by(op) is not None :]
            if value in sources and (op, value) not in self.accumulating:
                yield from (each for each in _targets(op) if each.dtype == FLOAT64)

    def _count(self, dims: Iterable[Dim | None]) -> float:
        total = 1.0
        for dim in dims:
            bound = None if dim is None else upper_bound(dim, self.extents.__contains__)
            total *= math.inf if bound is None else max(sizes.evaluate(bound, self.extents.__getitem__, sizes.TERMS), 1)
        return total

    def _terms(self, op: Op) -> float:
        """How many values `op` may add into one element."""
        if op.name == "contract":
            given, wanted = op.params["spec"].split("->")
            dims = dict(zip(given.replace(",", ""), op.operands[0].shape + op.operands[1].shape, strict=True))
            return self._count(dim for letter, dim in dims.items() if letter not in wanted)
        if op.params.get("how") == "sum":
            return self._count(op.operands[0].shape[axis] for axis in op.params.get("axes", [op.params.get("axis")]))
        adds = op.name == "store" and self._accumulates(op, op.operands[1])
        if not adds and not op.params.get("add"):
            return 1
        spread = {value for dim in dims_in(op.params.get("index", ())) for value in sizes.values_in(dim)}
        inside = self.loops[op][len(self.loops[self.definitions[op.operands[0]]]) :]
        repeats = [loop.count for loop in inside if loop.index not in spread]
        return self._count([*repeats, *(op.operands[2].shape if op.name == "scatter" else ())])

    def _accumulates(self, store: Op, value: Value) -> bool:
        """Whether `value` is what the place held before, with terms added."""
        op = self.definitions.get(value)
        if op is None or op.name not in _ACCUMULATORS:
            return False
        for operand in op.operands[: 1 if op.name == "subtract" else 2]:
            load = self.definitions.get(operand)
            if load and load.name == "load" and (load.operands, load.params) == (store.operands[:1], store.params):
                self.accumulating.add((op, operand))
                return True
            if self._accumulates(store, operand):
                return True
        return False

    def _is_within(self, value: Value, least: float, most: float) -> bool:
        magnitudes = np.abs(self.constants[value][np.isfinite(self.constants[value])])
        return bool((((magnitudes >= least) | (magnitudes == 0)) & (magnitudes <= most)).all())

    def _allows(self, op: Op) -> bool:
        operands = [value for value in op.operands if value.dtype == FLOAT64]
        if op.name == "call":
            return False
        constants = [value for value in operands if value in self.constants]
        rounded = [value for value in operands if value in self.inexact or not self._is_single(value)]
        if any(self.constants[value].size > 1 and not self._is_single(value) for value in constants):
            return False
        if op.name in _COMPARISONS or op.name in ("argsort", "argreduce"):
            return not rounded or any(not self.constants[value].any() for value in constants)
        if _is_exact(op):
            return all(self._is_single(value) or self._is_within(value, 1e-37, 1e38) for value in constants)
        if self.collected.isdisjoint(operands) or self.terms[op] > _MOST_TERMS:
            return False
        if op.name in ("add", "subtract"):
            is_step = any((op, value) in self.accumulating for value in operands)
            cancels = op.name == "subtract" and len(rounded) > 1 and not is_step
            counts = any(value in self.neutral and value not in constants for value in rounded)
            return not cancels and not counts and all(self._is_within(each, 0, _LARGEST_OFFSET) for each in constants)
        if op.name == "power":
            return operands[1] in constants and self._is_within(operands[1], 0, 3)
        is_sum = op.name in ("contract", "scatter") or op.params.get("how") == "sum"
        is_modest = all(self._is_within(value, 1 / _LARGEST_FACTOR, _LARGEST_FACTOR) for value in constants)
        return is_modest and (is_sum or op.name in _WELL_CONDITIONED)

    def _feeds_itself(self, op: Op) -> bool:
        """A recurrence can amplify rounding without limit."""
        (buffer,) = _targets(op)
        stores = [each for each in self.touching[buffer] if written_by(each) is buffer]
        loaded = _closure(list(self._computed_from(buffer)), self._computed_from)
        return buffer in self.inexact and any(store.operands[1] in loaded for store in stores)

    def ops(self) -> set[Op]:
        refused = [
            op
            for op in self.members
            if not self._allows(op) or self.terms[op] > _MOST_TERMS or (op.name == "alloc" and self._feeds_itself(op))
        ]
        edges = [*self.graph.inputs, *self.graph.outputs, *(value for op in refused for value in _doubles(op))]
        staying = _closure(edges, lambda value: (each for op in self.touching.get(value, ()) for each in _doubles(op)))
        staying -= self.neutral
        return {op for op in self.members if staying.isdisjoint(_doubles(op))} - set(refused)


def _only_read_as_single(graph: Graph) -> set[Op]:
    """The moves whose elements are rounded wherever they go, so that they may as well be rounded first."""
    ops = [op for op in ops_in(graph.body) if _doubles(op)]
    moved = {result for op in ops if _is_move(op) for result in op.results} - set(graph.outputs)
    while True:
        known = len(moved)
        for op in ops:
            reads_memory = op.name in ("load", "gather") and op.operands[0] not in moved
            if op.name != "to_float32" and (reads_memory or not _is_move(op) or not moved.issuperset(_targets(op))):
                moved.difference_update(_doubles(op))
        if len(moved) == known:
            return {op for op in ops if _is_move(op) and moved.issuperset(_targets(op))}


def _make_single(graph: Graph, ops: set[Op]) -> None:
    """Gives `ops` single precision, with casts where their operands come from others or their results go there."""
    definitions = {result: op for op in ops_in(graph.body) for result in op.results}
    wanted = {
        op: [FLOAT32 if op in ops and x.dtype == FLOAT64 else x.dtype for x in op.operands] for op in ops_in(graph.body)
    }
    outputs = [value.dtype for value in graph.outputs]
    for op in ops:
        if op.name == "const":
            op.params = {"value": _rounded(op.params["value"])}
        for value in op.results:
            value.dtype = FLOAT32 if value.dtype == FLOAT64 else value.dtype
    # Each cast follows the op that makes its operand, so it is made once.
    casts: dict[Op | None, list[Op]] = defaultdict(list)
    converted: dict[Value, Value] = {}

    def convert(value: Value, dtype: DType) -> Value:
        if value.dtype == dtype or value in converted:
            return value if value.dtype == dtype else converted[value]
        source, result = definitions.get(value), Value(value.shape, dtype)
        cast = Op(CASTS[dtype], (value,), (result,), {}, source.site if source else None)
        if source is not None and source.name == "const":
            cast = Op("const", (), (result,), {"value": _rounded(source.params["value"]).astype(dtype)}, source.site)
        elif source is not None and source.name == "to_float64":
            cast.operands = source.operands
            if source.operands[0].dtype == dtype:
                return source.operands[0]
        elif source is not None and source.name in ("broadcast", "reshape") and dtype == FLOAT32:
            cast = Op(source.name, (convert(source.operands[0], dtype),), (result,), source.params, source.site)
        casts[source].append(cast)
        return converted.setdefault(value, result)

    for op, dtypes in wanted.items():
        if op.name not in CASTS.values():
            op.operands = tuple(map(convert, op.operands, dtypes))
    graph.outputs = list(map(convert, graph.outputs, outputs))

    def with_casts(block: Block) -> None:
        for node in block:
            for inner in blocks_of(node):
                with_casts(inner)
        block[:] = [each for node in block for each in (node, *(casts.get(node, ()) if isinstance(node, Op) else ()))]

    with_casts(graph.body)
    graph.body[:0] = casts[None]


def _rounded(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return values.astype(FLOAT32)
