"""The native route: a graph's forward and backward pass as machine code. See `docs/internals/native.md`."""

from gradmend.compiler.backends.cpu.interface import Unchanging
from gradmend.compiler.backends.cpu.program import Program, supports
from gradmend.compiler.ir.graph import Graph

__all__ = ["Program", "Unchanging", "compile_graph", "supports"]


def compile_graph(graph: Graph) -> Program:
    """Each of the program's kernels is compiled when it is first called."""
    return Program(graph)
