"""The native route: a graph's forward and backward pass as machine code. See `docs/internals/native.md`."""

from gradmend.compiler.backend import HostFunction
from gradmend.compiler.backends.cpu.interface import Interface, Unchanging
from gradmend.compiler.backends.loops.scalarise import supports
from gradmend.compiler.errors import Unsupported
from gradmend.compiler.ir.graph import Graph, ops_in

__all__ = ["Unchanging", "compile_graph", "supports"]


def compile_graph(graph: Graph) -> HostFunction:
    """A function of the graph's sizes and then its inputs, each an array or an `Unchanging`.

    Raises `Unsupported` now for what has no machine code, and from a call where an assumed `require` fails.
    """
    # These load LLVM, which a program that never takes this route is spared.
    from gradmend.compiler.backends.cpu import cache, kernel, pipeline
    from gradmend.compiler.backends.cpu.llvm.machine import host

    for op in ops_in(graph.body):
        if not supports(op):
            raise Unsupported(f"there is no machine code for `{op.name}`", op.site)
    interface = Interface(graph)
    saved = cache.cached(f"{interface.fingerprint()} {host()}", lambda: pipeline.build(interface, host()).to_bytes())
    return kernel.Kernel(interface, kernel.Compiled.from_bytes(saved))
