"""Drops the prints from a graph that runs again for a derivative."""

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.ir.graph import Block, Graph, Op, blocks_of
from gradmend.compiler.ir.ops.calls import is_ordered
from gradmend.compiler.transforms.simplify import simplify
from gradmend.compiler.transforms.writer import Copier


def _drop(block: Block) -> None:
    calls = [node for node in block if isinstance(node, Op) and is_ordered(node)]
    for call in (each for each in calls if each.results):
        raise Unsupported(f"`{call.params['routine'].name}` may give something else when it runs again", call.site)
    block[:] = [node for node in block if node not in calls]
    for inner in (inner for node in block for inner in blocks_of(node)):
        _drop(inner)


def without_reports(graph: Graph) -> Graph:
    """Without the calls that are made only for their effects. Raises `Unsupported` for one that also has results."""
    graph = Copier().graph(graph)
    _drop(graph.body)
    simplify(graph)
    return graph
