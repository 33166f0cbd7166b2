"""The time that value and gradient of array code take on one core, as a framework's ops and as machine code.

A framework passes over memory for each op, and mostly has a slightly faster matrix product. Machine code touches only
what goes in, comes out or is summed, but has to be reached through the host. Times are in nanoseconds.
"""

from __future__ import annotations

from collections import Counter

from gradmend.compiler.backends.loops.schedule.costs import runs_lane_by_lane
from gradmend.compiler.ir.graph import Block, Graph, Op, Value, free_values, reads, walk, whole
from gradmend.compiler.ir.ops.elementwise import ELEMENTWISE
from gradmend.compiler.ir.types import FLOAT64
from gradmend.compiler.routing.work import Meter

_BYTE = 0.1
# From this size on, a framework's result or gradient is memory that the system has to map anew at each call.
_LEAST_FRESH, _FRESH_BYTE = 2**25, 0.25
# The value and its gradient together, in passes over an op's arrays. Machine code also copies at its edges.
_PASSES, _EDGE_PASSES = 3, 4
# The share of those passes that XLA makes.
_FUSED_SHARE = 0.25
# For each byte of a product's terms or an elementwise result, and for each call of the C library.
_LIBRARY_TERM, _OWN_TERM, _ARITHMETIC, _SCALAR_CALL = 0.006, 0.0066, 0.015, 15
_INDEXED, _SORTED_OR_SCANNED = 10, 60
_LARGE_PRODUCT = 2**22
_HOST_CALL, _STAGED_HOST_CALL = 300_000, 100_000
# To start an op and its gradient. It counts only where an op has this much work, since tiny arrays are a try-out.
_EAGER_START, _STAGED_START, _LEAST_WORK = 80_000, 25_000, 1000
# Compiling must be repaid within a few hundred calls.
_LEAST_GAIN, _LEAST_GAIN_AN_OP = 400_000, 5_000
_VIEWS = {"const", "size", "iota", "reshape", "transpose", "broadcast", "alloc", "require", "stop_gradient"}


class CostModel:
    def __init__(self, graph: Graph, meter: Meter, framework: str | None, is_staged: bool) -> None:
        self.graph, self.meter, self.framework = graph, meter, framework
        # XLA joins elementwise ops by itself.
        self.is_fused = framework == "jax" and is_staged
        self._start = 0 if self.is_fused else _STAGED_START if is_staged else _EAGER_START
        self._host_call = _STAGED_HOST_CALL if is_staged else _HOST_CALL

    def _moving(self, *values: Value, passes: int = _PASSES) -> float:
        """What is not a float has no gradient."""
        return _BYTE * sum(self.meter.bytes(x) * (passes if x.kind == "float" else 1) for x in values)

    def _terms(self, op: Op) -> float:
        return _PASSES * self.meter.work(op) * op.result.dtype.itemsize if op.name == "contract" else 0

    def _has_half_vectors(self, product: Op) -> bool:
        """TensorFlow's products in double precision use no AVX-512, nor do PyTorch's on AMD, whose mark is SSE4a."""
        if self.meter.work(product) < _LARGE_PRODUCT:
            return False
        from gradmend.compiler.backends.cpu.llvm.machine import host  # This loads LLVM.

        is_limited = {"tensorflow": product.result.dtype == FLOAT64, "torch": host().has("sse4a")}
        return host().has("avx512vl") and is_limited.get(self.framework or "", False)

    def in_framework(self, op: Op) -> float:
        if op.name in _VIEWS or op.params.get("index", ()) == (whole(op.operands[0].shape) or None):
            return 0
        # The gradient of a slice is as large as its array, and a store copies the array.
        moving = self._moving(*op.operands, *op.results)
        if op.name == "contract":
            sizes = (self.meter.bytes(x) for x in (*op.operands, op.result))
            moving += _FRESH_BYTE * sum(size for size in sizes if size >= _LEAST_FRESH)
            return moving + _LIBRARY_TERM * self._terms(op) * (2 if self._has_half_vectors(op) else 1)
        return moving * (_FUSED_SHARE if self.is_fused else 1) + self._element_by_element(op)

    def _element_by_element(self, op: Op) -> float:
        """What a framework's op takes beyond machine code's, where neither works in vectors."""
        if op.name in ("gather", "scatter"):
            indices = op.operands[1 + (op.name == "scatter") :]
            return _INDEXED * max(self.meter.bytes(x) // x.dtype.itemsize for x in indices)
        is_slow = op.name == "argsort" or (op.name == "scan" and op.params["how"] != "sum")
        return _SORTED_OR_SCANNED * self.meter.work(op) if is_slow else 0

    def in_machine_code(self, op: Op) -> float:
        if op.name in ELEMENTWISE:
            each = _SCALAR_CALL if runs_lane_by_lane(op.name) else _ARITHMETIC * op.result.dtype.itemsize
            return _PASSES * each * self.meter.work(op)
        if op.name in _VIEWS or op.name == "load":
            return 0
        if op.name in ("reduce", "contract", "store"):
            stored = op.results or op.operands[1:]
            arithmetic = _OWN_TERM * self._terms(op) or _PASSES * _ARITHMETIC * self.meter.work(op)
            return self._moving(*stored) + arithmetic
        return self._moving(*op.operands, *op.results)

    def repays_compiling(self, nodes: Block) -> bool:
        """Whether the array code of a stretch of the graph is faster as machine code."""
        ops = [node for node in nodes if isinstance(node, Op)]
        uses = Counter(x for op in ops if op.name not in _VIEWS for x in op.operands if x.kind == "float")
        # A loop reads its arrays at least once.
        looped = [x for node in nodes if not isinstance(node, Op) for x in free_values([node]) if not x.is_buffer]
        uses.update(x for x in looped if x.kind == "float")
        # A framework adds up the gradients of a value that is used again.
        adding = self._moving(*looped) + sum((count - 1) * self._moving(x) for x, count in uses.items())
        gain = (0 if self.is_fused else adding) + sum(self.in_framework(op) - self.in_machine_code(op) for op in ops)
        if any(self.meter.work(op) >= _LEAST_WORK for op in ops):
            gain += self._start * sum(op.name not in _VIEWS for op in ops)
        least = self._host_call + _LEAST_GAIN + _LEAST_GAIN_AN_OP * len(ops)
        return gain > least and gain > least + self._moving(*self._edges(nodes), passes=_EDGE_PASSES)

    def _edges(self, nodes: Block) -> list[Value]:
        inside = set(walk(nodes))
        later = {*self.graph.outputs, *(x for node in walk(self.graph.body) if node not in inside for x in reads(node))}
        return [*free_values(nodes), *(x for op in nodes if isinstance(op, Op) for x in op.results if x in later)]
