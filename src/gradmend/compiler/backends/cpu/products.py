"""Large matrix products go to NumPy's BLAS."""

from __future__ import annotations

from dataclasses import replace

from gradmend.compiler.backends.cpu.routines import library_routine
from gradmend.compiler.backends.loops.estimates import volume
from gradmend.compiler.ir.graph import Graph, Node, Op
from gradmend.compiler.transforms.triangles import with_whole_products

# Below these the operands stay in the caches, where tiles of registers are nearly as fast.
_FEWEST_TERMS, _LEAST_REUSE = 2**23, 32


def _by_blas(node: Node) -> Node:
    if not isinstance(node, Op) or node.name != "contract" or node.result.kind != "float":
        return node
    (left, right), letters = node.operands, node.params["spec"].partition("->")[0].replace(",", "")
    terms = volume(tuple(dict(zip(letters, left.shape + right.shape, strict=True)).values()))
    if terms < max(_FEWEST_TERMS, _LEAST_REUSE * max(volume(x.shape) for x in (left, right, node.result))):
        return node
    routine = library_routine("contract", **node.params)
    params = {"routine": routine, "types": ((node.result.shape, node.result.dtype),)}
    return Op("call", node.operands, node.results, params, node.site)


def with_large_products_called(graph: Graph) -> Graph:
    body = list(map(_by_blas, with_whole_products(graph).body))
    return graph if body == graph.body else replace(graph, body=body)
