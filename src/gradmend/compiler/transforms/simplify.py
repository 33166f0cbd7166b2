"""Cleans a captured graph: shared subexpressions, loads of what was just stored, and dead code."""

from collections import ChainMap
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from gradmend.compiler.ir.graph import Block, Branch, Graph, Loop, Op, Span, Value, ops_in, reads, whole, written_by
from gradmend.compiler.ir.ops.calls import is_ordered
from gradmend.compiler.ir.ops.structural import region_shape
from gradmend.compiler.ir.sizes import Dim, Sym, atoms, substitute, symbol
from gradmend.compiler.ir.types import CASTS
from gradmend.compiler.transforms.arms import merge_arms

_NEVER_SHARED = {"alloc", "store", "scatter", "call"}
_LARGEST_COMPARED = 2**16


def simplify(graph: Graph) -> None:
    # Dead stores would hide that a buffer is never written.
    prune(graph.body, graph.outputs)
    while True:
        sharing = _Sharing(written_in(graph.body))
        graph.body = sharing.block(graph.body, ChainMap())
        graph.outputs = [sharing.value(output) for output in graph.outputs]
        prune(graph.body, graph.outputs)
        if not merge_arms(graph.body):
            return


def written_in(block: Block) -> set[Value]:
    return {buffer for op in ops_in(block) if (buffer := written_by(op)) is not None}


class _Sharing:
    def __init__(self, written: set[Value]) -> None:
        self.written = written
        self.values: dict[Value, Value] = {}
        self.dims: dict[Value, Dim] = {}
        self.definitions: dict[Value, Op] = {}
        # Counts the writes to each buffer, so that a load is shared only with one that saw the same contents.
        self.versions: dict[Value, int] = {}

    def value(self, value: Value) -> Value:
        return self.values.get(value, value)

    def parameter(self, item: Any) -> Any:
        if isinstance(item, Sym):
            return substitute(item, self.dims) if self.dims else item
        if isinstance(item, tuple):
            parts = map(self.parameter, item)
            return Span(*parts) if isinstance(item, Span) else tuple(parts)
        return item

    def replace(self, old: Value, new: Value) -> None:
        self.values[old] = new
        if old.kind == "int" and not old.shape:
            self.dims[old] = self.dims.get(new, symbol(new))

    def age(self, buffers: Iterable[Value]) -> None:
        for buffer in buffers:
            self.versions[buffer] = self.versions.get(buffer, 0) + 1

    def block(self, block: Block, seen: ChainMap[Hashable, tuple[Value, ...]]) -> Block:
        kept: Block = []
        for node in block:
            if isinstance(node, Op):
                kept += [node] if self.op(node, seen) else []
                continue
            if isinstance(node, Loop):
                node.count, node.index.high = self.parameter((node.count, node.index.high))
                self.age(written_in(node.body))
                node.body = self.block(node.body, seen.new_child())
            else:
                node.condition = self.value(node.condition)
                node.then = self.block(node.then, seen.new_child())
                node.otherwise = self.block(node.otherwise, seen.new_child())
            self.age(written_in([node]))
            kept.append(node)
        return kept

    def op(self, op: Op, seen: ChainMap[Hashable, tuple[Value, ...]]) -> bool:
        """Bring `op` up to date, and say whether it is still needed."""
        op.operands = tuple(map(self.value, op.operands))
        op.params = {name: self.parameter(item) for name, item in op.params.items()}
        for result in op.results:
            result.shape, result.low, result.high = self.parameter((result.shape, result.low, result.high))
            self.definitions[result] = op
        self.tidy(op)
        if (same := self.identity(op)) is not None:
            self.replace(op.result, same)
            return False
        if (buffer := written_by(op)) is not None:
            self.age([buffer])
            if op.name == "store" and region_shape(op.params["index"]) == op.operands[1].shape:
                seen[self.key("load", (buffer,), op.params)] = op.operands[1:]
        if op.name in _NEVER_SHARED:
            return True
        key = self.key(op.name, op.operands, op.params)
        if key not in seen:
            seen[key] = op.results
            return True
        for old, new in zip(op.results, seen[key], strict=True):
            self.replace(old, new)
        return False

    def key(self, name: str, operands: tuple[Value, ...], params: dict[str, Any]) -> Hashable:
        if name == "const":
            known = params["value"]
            return (known.dtype.str, known.shape, known.tobytes() if known.size <= _LARGEST_COMPARED else id(known))
        return (name, operands, self.versions.get(operands[0], 0) if operands else 0, *params.items())

    def tidy(self, op: Op) -> None:
        source = self.definitions.get(op.operands[0]) if op.operands else None
        if source is not None and op.name in ("alloc", "broadcast") and source.name == "broadcast":
            op.operands = source.operands
        if source is not None and op.name == source.name == "reshape":
            op.operands = source.operands
        if source is not None and op.name == source.name == "concatenate" and op.params == source.params:
            op.operands = source.operands + op.operands[1:]
        if source is not None and op.name == "to_float32" and source.name == "to_float64":
            op.operands = source.operands
        if op.name == "contract":
            self.untransposed(op)
        if op.name == "alloc" and op.result not in self.written:
            op.name, op.result.is_buffer = "broadcast", False
        if op.name == "size":
            self.dims[op.result] = op.params["dim"]
            if isinstance(op.params["dim"], int):
                op.name, op.params = "const", {"value": np.asarray(op.params["dim"], np.int64)}
        elif op.name == "const" and op.result.kind == "int" and not op.result.shape:
            self.dims[op.result] = int(op.params["value"])

    def untransposed(self, product: Op) -> None:
        """Shows that `x @ x.T` has one operand."""
        given, wanted = product.params["spec"].split("->")
        words = given.split(",")
        for side, x in enumerate(product.operands):
            source, other = self.definitions.get(x), product.operands[1 - side]
            if source is not None and source.name == "transpose" and source.operands[0] is other:
                words[side] = "".join(words[side][place] for place in np.argsort(source.params["axes"]))
                product.operands, product.params = (other, other), {"spec": f"{','.join(words)}->{wanted}"}
                return

    def identity(self, op: Op) -> Value | None:
        if op.name == "size":
            dim = op.params["dim"]
            return next((atom for atom in atoms(dim) if isinstance(atom, Value) and symbol(atom) == dim), None)
        if op.name in CASTS.values() and op.operands[0].dtype == op.result.dtype:
            return op.operands[0]
        if op.name not in ("broadcast", "reshape", "load") or op.operands[0].is_buffer:
            return None
        is_whole = op.name != "load" or op.params["index"] == whole(op.result.shape)
        return op.operands[0] if is_whole and op.operands[0].shape == op.result.shape else None


def prune(block: Block, needed: Iterable[Value]) -> None:
    """Drop what none of `needed` depends on. A buffer that only feeds itself goes too."""
    _sweep(block, _marked(block, needed)[1])


def needed_for(block: Block, results: Iterable[Value]) -> set[Value]:
    """The values that `results`, or the checks and effects of `block`, depend on."""
    return _marked(block, results)[0]


def _marked(block: Block, needed: Iterable[Value]) -> tuple[set[Value], set[Any]]:
    live, kept = set(needed), set[Any]()
    while True:
        before = (len(live), len(kept))
        _mark(block, live, kept)
        if (len(live), len(kept)) == before:
            return live, kept


def _mark(block: Block, live: set[Value], kept: set[Any]) -> bool:
    any_kept = False
    for node in reversed(block):
        if isinstance(node, Op):
            is_live = (
                node.name == "require" or is_ordered(node) or not live.isdisjoint((written_by(node), *node.results))
            )
        elif isinstance(node, Loop):
            is_live = _mark(node.body, live, kept)
        else:
            is_live = _mark(node.then, live, kept) | _mark(node.otherwise, live, kept)
        if is_live and node not in kept:
            kept.add(node)
            live.update(reads(node))
        any_kept |= is_live
    return any_kept


def _sweep(block: Block, kept: set[Any]) -> None:
    block[:] = [node for node in block if node in kept]
    for node in block:
        if isinstance(node, Loop):
            _sweep(node.body, kept)
        elif isinstance(node, Branch):
            _sweep(node.then, kept)
            _sweep(node.otherwise, kept)
