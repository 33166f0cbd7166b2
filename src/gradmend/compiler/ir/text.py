"""The IR as text. Values are numbered by first appearance, so equal programs print alike."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from gradmend.compiler.ir.graph import Block, Graph, Loop, Op, Span, Value
from gradmend.compiler.ir.ops.calls import Routine
from gradmend.compiler.ir.sizes import Sym, spell


class Printer:
    def __init__(self, names_routines: bool = True) -> None:
        self.names_routines = names_routines
        self.names: dict[Value, str] = {}

    def name(self, value: Value) -> str:
        return self.names.setdefault(value, f"%{len(self.names)}")

    def declare(self, value: Value) -> str:
        return f"{self.name(value)}: {value.dtype}[{', '.join(map(self.parameter, value.shape))}]"

    def parameter(self, value: Any) -> str:
        if isinstance(value, Sym):
            return spell(value, self.name)
        if isinstance(value, Span):
            return f"span{self.parameter(tuple(value))}"
        if isinstance(value, tuple):
            return f"({', '.join(map(self.parameter, value))})"
        if isinstance(value, np.ndarray):
            return repr(value.item()) if value.ndim == 0 else hashlib.sha256(value.tobytes()).hexdigest()[:24]
        return repr(value) if self.names_routines or not isinstance(value, Routine) else value.traits

    def lines(self, block: Block, indent: str = "") -> Iterator[str]:
        for node in block:
            if isinstance(node, Op):
                results = ", ".join(map(self.declare, node.results))
                named = (f"{key}={self.parameter(value)}" for key, value in node.params.items())
                call = f"{node.name}({', '.join([*map(self.name, node.operands), *named])})"
                yield f"{indent}{results} = {call}" if results else indent + call
            elif isinstance(node, Loop):
                guard = f" while {self.name(node.running)}" if node.running else ""
                guard += " checkpointed" * node.is_checkpointed
                yield f"{indent}for {self.name(node.index)} < {self.parameter(node.count)}{guard}:"
                yield from self.lines(node.body, indent + "  ")
            else:
                yield f"{indent}if {self.name(node.condition)}:"
                yield from self.lines(node.then, indent + "  ")
                if node.otherwise:
                    yield f"{indent}else:"
                    yield from self.lines(node.otherwise, indent + "  ")


def seal(graph: Graph) -> Graph:
    """Keep the text of a finished graph, since caches are keyed on it at every call."""
    graph.text = show(graph)
    return graph


def show(graph: Graph, names_routines: bool = True) -> str:
    if graph.text is not None and (names_routines or "routine=" not in graph.text):
        return graph.text
    printer = Printer(names_routines)
    sizes = [printer.name(size) for size in graph.sizes]
    inputs = [printer.declare(value) + " constant" * (value in graph.constant) for value in graph.inputs]
    body = list(printer.lines(graph.body, "  "))
    outputs = ", ".join(map(printer.name, graph.outputs))
    return "\n".join([f"graph({', '.join(sizes + inputs)}):", *body, f"  return {outputs}"])
