"""What a graph's machine code is given at run time, and the text that names the code.

Constant arrays and incidental floats are passed as data, so graphs that differ only in them share code.
"""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradmend.compiler.backends.cpu.routines import routine_for
from gradmend.compiler.errors import Unsupported
from gradmend.compiler.ir.graph import Graph, Op, Value, ops_in
from gradmend.compiler.ir.sizes import TERMS, evaluate, values_in
from gradmend.compiler.ir.text import Printer

Shapes = tuple[tuple[int, ...], ...]
# The shape of each argument, and the values of those that are single integers.
Sizes = tuple[Shapes, tuple[int, ...]]

_SHORTEST_PROGRESSION = 8


def is_literal(constant: np.ndarray) -> bool:
    """Whether a constant is written into the code. The floats are those that shorten it, such as exponents."""
    if constant.ndim or constant.dtype.kind != "f":
        return not constant.ndim
    number = float(constant)
    return abs(number) == np.inf or (abs(number) <= 16 and (2 * number).is_integer())


def progression(constant: np.ndarray) -> tuple[int, ...] | None:
    """For evenly spaced integers, the first and a step for each axis. A formula shows which elements are read."""
    if constant.dtype.kind != "i" or constant.size < _SHORTEST_PROGRESSION or np.abs(constant).max() >= 2**31:
        return None
    steps = [np.diff(constant, axis=axis).ravel() for axis in range(constant.ndim)]
    if any((each != each[:1]).any() for each in steps):
        return None
    return int(constant.flat[0]), *(int(each[:1].sum()) for each in steps)


def is_finite(constant: np.ndarray) -> bool:
    """In either precision."""
    return bool((np.abs(constant) <= np.finfo(np.float32).max).all())


class Unchanging:
    """An input that nothing will write to again, so that a kernel converts it once and never copies it."""

    def __init__(self, array: np.ndarray) -> None:
        self._array, self.shape = array, array.shape
        self._converted: dict[np.dtype[Any], np.ndarray] = {}

    def __int__(self) -> int:
        return int(self._array)

    def as_dtype(self, dtype: np.dtype[Any]) -> np.ndarray:
        if self._array.dtype == dtype and self._array.flags.carray:
            return self._array
        if dtype not in self._converted:
            with np.errstate(over="ignore"):
                self._converted.setdefault(dtype, np.asarray(self._array, dtype, order="C"))
        return self._converted[dtype]


class _Outline(Printer):
    def parameter(self, value: Any) -> str:
        if isinstance(value, np.ndarray) and not is_literal(value):
            if steps := progression(value):
                return f"progression {steps}"
            return "finite data" if is_finite(value) else "data"
        return super().parameter(value)


class Interface:
    """The forward pass takes the sizes, the inputs, the constants and the outputs, in that order.

    The backward pass takes the same, then a cotangent for each output and a gradient for each input.
    """

    def __init__(self, graph: Graph, floors: Mapping[Value, int] | None = None) -> None:
        """The code may assume that each size is at least its floor."""
        self.graph, self.floors = graph, floors or {}
        self.given: list[Value] = [*graph.sizes, *graph.inputs]
        floats = [(place, value) for place, value in enumerate(self.given) if value.kind == "float"]
        self.differentiated = [place for place, value in floats if value not in graph.constant]
        ops = list(ops_in(graph.body))
        self.requirements = [op for op in ops if op.name == "require"]
        self.callouts = [op for op in ops if routine_for(op) is not None]
        data = [op for op in ops if op.name == "const" and not is_literal(op.params["value"])]
        self.arrays: list[Op] = [op for op in data if op.result.shape and not progression(op.params["value"])]
        # These travel together, as the last constant.
        self.numbers: list[Op] = [op for op in data if not op.params["value"].ndim]
        self.first_output = len(self.given) + len(self.arrays) + 1
        self.first_cotangent = self.first_output + len(graph.outputs)
        self.first_gradient = self.first_cotangent + len(graph.outputs)
        given = set(self.given)
        if any(value not in given for out in graph.outputs for size in out.shape for value in values_in(size)):
            raise Unsupported("the shape of a result depends on the data")
        self._integers = [place for place, value in enumerate(self.given) if _is_integer(value)]

    def integers(self, arguments: Sequence[Any]) -> dict[Value, int]:
        """The sizes, and the inputs that are single integers."""
        return {self.given[place]: int(arguments[place]) for place in self._integers}

    def sizes(self, arguments: Sequence[Any]) -> Sizes:
        return tuple([each.shape for each in arguments]), tuple([int(arguments[place]) for place in self._integers])

    def output_shapes(self, arguments: Sequence[Any]) -> Shapes:
        return _output_shapes(self.given, self.graph.outputs, *self.sizes(arguments))

    def constants(self) -> list[np.ndarray]:
        arrays = [np.array(op.params["value"], order="C") for op in self.arrays]
        return [*arrays, np.array([op.params["value"] for op in self.numbers], np.float64)]

    def fingerprint(self) -> str:
        graph, outline = self.graph, _Outline(names_routines=False)
        lines = [f"{outline.declare(value)} {value in graph.constant} {self.least(value)}" for value in self.given]
        lines += outline.lines(graph.body)
        lines += [*map(outline.name, graph.outputs), str(len(graph.sizes))]
        return hashlib.sha256("\n".join(lines).encode()).hexdigest()

    def least(self, value: Value) -> int | None:
        return self.floors.get(value, value.low if isinstance(value.low, int) else None)


def _is_integer(value: Value) -> bool:
    return value.kind == "int" and not value.shape


def _output_shapes(given: list[Value], outputs: list[Value], shapes: Shapes, numbers: tuple[int, ...]) -> Shapes:
    """It also checks the shapes and the bounds that the graph states, because the machine code trusts them."""
    integers = dict(zip(filter(_is_integer, given), numbers, strict=True))

    def shape_of(value: Value) -> tuple[int, ...]:
        return tuple(evaluate(size, integers.__getitem__, TERMS) for size in value.shape)

    for value, shape in zip(given, shapes, strict=True):
        if shape != shape_of(value):
            raise ValueError(f"an argument has shape {shape} where the compiled function expects {shape_of(value)}")
        low, high = value.low, value.high
        if (isinstance(low, int) and integers[value] < low) or (isinstance(high, int) and integers[value] > high):
            raise ValueError(f"a size is {integers[value]}, which is outside what the function was compiled for")
    return tuple(map(shape_of, outputs))
