"""A solver's callback, traced once into a graph of its own. That is compiled for SciPy, and copied in where needed."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from gradmend.compiler.backends.cpu import Program
from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.callback import Callback, HostCallback
from gradmend.compiler.frontend.library.implicit import arbitrary_change
from gradmend.compiler.frontend.library.values import asarray, cast, detached, expanded
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.regions import Construct
from gradmend.compiler.ir.graph import Block, Graph, Op, Value, free_values, ops_in, whole, written_by
from gradmend.compiler.ir.ops.calls import is_ordered
from gradmend.compiler.ir.sizes import pinned, symbol, values_in
from gradmend.compiler.ir.text import show
from gradmend.compiler.transforms.activity import active, varied
from gradmend.compiler.transforms.forward import jvp
from gradmend.compiler.transforms.simplify import simplify
from gradmend.compiler.transforms.writer import Copier, Writer

_STEPS = {"less", "less_equal", "sign", "floor", "ceil", "rint", "to_int", "floor_divide", "remainder", "argreduce"}


class StagedCallback(Callback):
    def __init__(self, function: Callable[..., Any], examples: Sequence[Any]) -> None:
        b = builder()
        arguments = [Value(tuple(map(int, x.shape)), x.storage.dtype) for x in examples]
        with b.within("callback"), b.inside(construct := Construct(b.key, b.site)) as region:
            b.homes.update(dict.fromkeys(arguments, region))
            result = asarray(function(*map(b.from_value, arguments)))
            self.shape = tuple(map(int, result.shape))
            output = b.emit("reshape", b.read(result), shape=self.shape)
            region.finish()
        for finish in construct.afterwards:
            finish()
        outer = [value for value in free_values(region.block) if value not in arguments]
        if region.journal or any(is_ordered(op) or written_by(op) in outer for op in ops_in(region.block)):
            raise Unsupported("a solver's callback prints, draws random numbers or changes something outside itself")
        self._graph, self.operands = _closed(region.block, arguments, outer, output)
        self._count = len(arguments)

    def _inlined(self, graph: Graph, args: Sequence[Any], tangents: Sequence[Any] = ()) -> list[Any]:
        b, copier, first = builder(), Copier(), len(graph.sizes)
        given = [*self.operands[:first], *args, *self.operands[first:], *tangents]
        for inner, outer in zip((*graph.sizes, *graph.inputs), given, strict=True):
            copier.bind(inner, b.reshaped(b.read(cast(outer, inner.dtype)), copier.parameter(inner.shape)))
        for node in copier.block(graph.body):
            b.add(node) if isinstance(node, Op) else b.region.block.append(node)
        return [b.from_value(copier.value(output)) for output in graph.outputs]

    def __call__(self, *args: Any) -> Any:
        return self._inlined(self._graph, args)[0]

    def on_host(self) -> HostCallback:
        return _Evaluator(_program(_Text(self._graph)), self._count)

    def jacobian(self, *args: Any, differentiable: bool = False) -> Any:
        shape = self._graph.inputs[0].shape
        size = math.prod(map(int, shape))
        units = np.eye(size).reshape(*map(int, shape), size)
        found = self._inlined(jvp(self._graph, [0], (size,)), args, [units])[1].reshape(self.shape + shape)
        return found if differentiable else detached(found)

    def slopes(self, *args: Any) -> Any | None:
        graph = self._graph
        if not active(graph.body, graph.inputs[:1], graph.outputs):
            return None
        return detached(self._inlined(jvp(graph, [0]), args, [expanded(1.0, graph.inputs[0].shape)])[1])

    def _float_operands(self) -> dict[int, Any]:
        """By their places among the graph's inputs."""
        placed = enumerate(self.operands[len(self._graph.sizes) :], self._count)
        return {place: operand for place, operand in placed if operand.kind == "float"}

    def probed(self, tangent: Any, *args: Any) -> tuple[Any, Any]:
        floats = self._float_operands()
        changes = [arbitrary_change(operand, place) for place, operand in floats.items()]
        result, change = self._inlined(jvp(self._graph, [0, *floats]), args, [tangent, *changes])
        return result, detached(change)

    def nudged(self, step: float, *args: Any) -> Any | None:
        other = object.__new__(StagedCallback)
        vars(other).update(vars(self), operands=list(self.operands))
        for place, operand in self._float_operands().items():
            other.operands[len(self._graph.sizes) + place - self._count] = operand + step * arbitrary_change(
                operand, place
            )
        return other(*args)

    def may_jump(self) -> bool:
        graph = self._graph
        moving = varied(graph.body, [graph.inputs[place] for place in (0, *self._float_operands())])
        return any(op.name in _STEPS and not moving.isdisjoint(op.operands) for op in ops_in(graph.body))


def _closed(block: Block, arguments: list[Value], outer: list[Value], output: Value) -> tuple[Graph, list[Any]]:
    """A graph of the arguments and the `outer` values that are not constant, and the arrays that stand for those."""
    b, copier, constants = builder(), Copier(), Writer()
    named = (size for value in outer for dim in value.shape for size in values_in(dim))
    values = sorted({*outer, *named}, key=lambda value: (bool(value.shape) or value.kind != "int", value.order))
    sizes, inputs, operands = list[Value](), list(map(copier.value, arguments)), list[Any]()
    for value in values:
        is_size, made = value.kind == "int" and not value.shape and not value.is_buffer, b.definitions.get(value)
        if is_size and (number := pinned(symbol(value))) is not None:
            copier.bind(value, constants.number(number, value.dtype), number)
        elif made is not None and made.name == "const":
            copier.bind(value, constants("const", **made.params))
        else:
            fresh = Value(copier.parameter(value.shape), value.dtype, value.low if type(value.low) is int else None)
            copier.bind(value, fresh)
            contents = b.emit("load", value, index=whole(value.shape)) if value.is_buffer else value
            operands.insert(len(sizes) if is_size else len(operands), b.from_value(contents))
            (sizes if is_size else inputs).append(fresh)
    graph = Graph(sizes, inputs, constants.block + copier.block(block), [copier.value(output)])
    simplify(graph)
    return graph, operands


class _Text:
    """A graph, equal to those that are written alike."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.text = graph, show(graph)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Text) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)


@lru_cache(maxsize=32)
def _program(key: _Text) -> Program:
    return Program(Copier().graph(key.graph)).wrt(())


class _Evaluator:
    """Each thread keeps the kernel's memory from one solve to the next."""

    def __init__(self, program: Program, count: int) -> None:
        self._program, self._count, self._kept = program, count, threading.local()

    def __call__(self, values: Sequence[np.ndarray]) -> Callable[..., Any]:
        first = len(self._program.graph.sizes)
        form = [*map(int, values[:first]), *(each.shape for each in values)]
        if getattr(self._kept, "form", None) != form:
            self._kept.form, (self._kept.rooms, self._kept.function) = form, self._prepared(values, first)
        for room, value in zip(self._kept.rooms, values, strict=True):
            room[...] = value
        function: Callable[..., Any] = self._kept.function
        return function

    def _prepared(self, values: Sequence[np.ndarray], first: int) -> tuple[list[np.ndarray], Callable[..., Any]]:
        blanks = [np.empty(tuple(map(int, x.shape)), x.dtype) for x in self._program.graph.inputs[: self._count]]
        given = [*values[:first], *blanks, *values[first:]]
        inputs, (output,), run = self._program.kernel_for(given).prepared(given)
        rooms = inputs[first : first + self._count]

        def function(*args: Any) -> Any:
            for room, arg in zip(rooms, args, strict=False):
                room[...] = arg
            run()
            return output.copy() if output.shape else output[()]

        return inputs[:first] + inputs[first + self._count :], function
