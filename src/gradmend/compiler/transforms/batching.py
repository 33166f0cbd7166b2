"""`vmap` as a pass: one loop around the body, which the schedule then gives lanes and threads like any other."""

from collections.abc import Collection

from gradmend.compiler.ir.graph import Block, Graph, Loop, Op, Value, ops_in, reads, written_by
from gradmend.compiler.ir.ops.elementwise import ELEMENTWISE
from gradmend.compiler.ir.sizes import symbol
from gradmend.compiler.ir.types import INT
from gradmend.compiler.transforms.simplify import simplify
from gradmend.compiler.transforms.writer import Copier, Writer


def _may_move(op: Op, is_checked: bool) -> bool:
    """What follows a check may rely on it, unless it cannot fail."""
    cannot_fail = op.name == "const" or (op.name in ELEMENTWISE and op.result.kind == "float")
    return cannot_fail or (not is_checked and op.name != "call")


def hoist_invariants(block: Block) -> None:
    """Moves what is the same in every iteration out of the loop that ends `block`."""
    loop = block.pop()
    assert isinstance(loop, Loop)
    varying = {loop.index, *filter(None, map(written_by, ops_in(loop.body)))}
    body: Block = []
    is_checked = False
    for node in loop.body:
        if isinstance(node, Op) and _may_move(node, is_checked) and varying.isdisjoint((*reads(node), *node.results)):
            block.append(node)
            continue
        body.append(node)
        varying.update(node.results if isinstance(node, Op) else ())
        is_checked |= any(op.name == "require" for op in ops_in([node]))
    loop.body = body
    block.append(loop)


def vmap(graph: Graph, mapped: Collection[int]) -> Graph:
    """The graph for a batch: the inputs at `mapped` and all outputs gain a first axis, whose size is the first size."""
    size, graph, emit = Value((), INT, 0), Copier().graph(graph), Writer()
    rows = {graph.inputs[place]: place for place in sorted(mapped)}
    inputs = [Value((symbol(size), *x.shape), x.dtype) if x in rows else x for x in graph.inputs]
    stacks = [emit.buffer((symbol(size), *y.shape), y.dtype) for y in graph.outputs]
    with emit.loop(symbol(size)) as row:
        for x, place in rows.items():
            emit.load(inputs[place], 0, row)
            emit.block[-1].results = (x,)  # type: ignore[union-attr]
        emit.block += graph.body
        for stack, y in zip(stacks, graph.outputs, strict=True):
            emit.store(stack, y, 0, row)
    hoist_invariants(emit.block)
    outputs = list(map(emit.load, stacks))
    constant = {new for new, old in zip(inputs, graph.inputs, strict=True) if old in graph.constant}
    # The copy numbers the values in program order, which proofs about sizes rely on.
    batched = Copier().graph(Graph([size, *graph.sizes], inputs, emit.block, outputs, constant))
    simplify(batched)
    return batched
