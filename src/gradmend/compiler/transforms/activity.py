"""Activity analysis: which floats of a graph have a derivative with respect to some of its values."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from gradmend.compiler.ir.graph import Block, Op, Value, ops_in, written_by
from gradmend.compiler.ir.ops.calls import routine_of
from gradmend.compiler.ir.ops.elementwise import ELEMENTWISE


def _edges(op: Op) -> Iterator[tuple[Value, Value]]:
    sources: Iterable[Value] = op.operands
    if op.name in ELEMENTWISE:
        sources = (x for x, partial in zip(op.operands, ELEMENTWISE[op.name].partials, strict=True) if partial)
    elif (routine := routine_of(op)) is not None and not routine.is_differentiable:
        sources = ()
    targets = [buffer] if (buffer := written_by(op)) else op.results
    return ((source, target) for source in sources for target in targets if source.kind == target.kind == "float")


def _reached(edges: Iterable[tuple[Value, Value]], seeds: Iterable[Value]) -> set[Value]:
    following: dict[Value, list[Value]] = defaultdict(list)
    for source, target in edges:
        following[source].append(target)
    found, pending = set(), list(seeds)
    while pending:
        found.add(current := pending.pop())
        pending += following.pop(current, [])
    return found


def active(block: Block, sources: Iterable[Value], results: Iterable[Value]) -> set[Value]:
    """The values and buffers through which a derivative passes from `sources` to `results`."""
    edges = [edge for op in ops_in(block) for edge in _edges(op)]
    return _reached(edges, sources) & _reached(((target, source) for source, target in edges), results)


def varied(block: Block, sources: Iterable[Value]) -> set[Value]:
    """What has a derivative by some of `sources`, or by the weights of a sub-layer."""
    ops = list(ops_in(block))
    layers = (op for op in ops if (routine := routine_of(op)) is not None and routine.needs_framework)
    seeds = [*sources, *(result for op in layers for result in op.results if result.kind == "float")]
    return _reached((edge for op in ops for edge in _edges(op)), seeds)
