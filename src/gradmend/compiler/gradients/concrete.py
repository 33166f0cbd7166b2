"""A derivative at real NumPy values: in machine code, or from a record of the run where the function has no graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from gradmend.compiler import state, trees
from gradmend.compiler.backend import Pullback
from gradmend.compiler.backends.cpu import Program
from gradmend.compiler.backends.python.record import Invocation, Record, is_gap
from gradmend.compiler.backends.python.route import stores_of
from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.tracing import Captured
from gradmend.compiler.frontend.tracing.inputs import result_model
from gradmend.compiler.gradients.problem import Problem, Solution, numbers_in
from gradmend.compiler.routing.call import Call
from gradmend.compiler.routing.kernels import with_sizes

Arrays = Sequence[np.ndarray]
# Tangents in one pass. More would share little more of the work, and would crowd the caches.
_MOST_DIRECTIONS = 16


def _size(arrays: Sequence[Any]) -> int:
    return sum(math.prod(array.shape) for array in arrays)


def _units(like: Arrays, start: int, count: int) -> list[np.ndarray]:
    """For each array, its part of `count` columns of the identity matrix, on a last axis."""
    parts = []
    for array in like:
        parts.append(np.eye(array.size, count, -start, array.dtype).reshape(*array.shape, count))
        start -= array.size
    return parts


def _split(matrix: np.ndarray, like: Arrays) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each array with its part of the last axis of `matrix`, in that array's shape."""
    start = 0
    for array in like:
        yield array, matrix[..., start : start + array.size].reshape(matrix.shape[:-1] + array.shape)
        start += array.size


def _blocks(matrix: np.ndarray, sources: Arrays) -> list[Any]:
    return [np.asarray(part, source.dtype)[()] for source, part in _split(matrix, sources)]


def _by_rows(pullback: Pullback, outputs: Arrays, chosen: Sequence[int], places: Sequence[int], width: int) -> Arrays:
    """For each chosen output, its derivatives with one last axis for all the elements at `places`."""
    cotangents = [np.zeros(output.shape, output.dtype) for output in outputs]
    matrices = [np.zeros((*outputs[which].shape, width)) for which in chosen]
    for which, matrix in zip(chosen, matrices, strict=True):
        for at in np.ndindex(outputs[which].shape) if outputs[which].dtype.kind == "f" and places else ():
            cotangents[which][at] = 1
            gradients = pullback(cotangents)
            np.concatenate([np.reshape(gradients[place], -1) for place in places], out=matrix[at])  # type: ignore[arg-type]
            cotangents[which][at] = 0
    return matrices


class NativeSolver:
    """Raises `Unsupported` where machine code cannot take the call."""

    def __init__(self, problem: Problem, call: Call, captured: Captured, sources: Arrays) -> None:
        self.problem, self.call, self.captured, self.sources = problem, call, captured, sources
        self.inputs = with_sizes(captured, captured.sources)
        known = {id(array): place for place, array in enumerate(self.inputs)}
        self.places = [known[id(source)] for source in sources]
        key = (Program, captured.graph.text)
        self.program: Program = call.memory.kernels.get(key) or Program(captured.graph)
        call.memory.kernels.put(key, self.program)
        self.value = problem.value_in(captured.structure)
        self.count = len(numbers_in(self.value))

    def solve(self) -> Solution:
        shapes = self.program.interface.output_shapes(self.inputs)[: self.count]
        self.problem.check(self.value, [np.broadcast_to(0, shape) for shape in shapes])
        is_tall = not self.problem.is_scalar and _size(self.sources) <= sum(map(math.prod, shapes))
        if self.problem.order == 2:
            outputs, blocks = self._second_order()
        else:
            outputs, matrices = self._forward() if is_tall and self._has_tangents() else self._reverse()
            blocks = [_blocks(matrix, self.sources) for matrix in matrices]
        return Solution(self.call.structured(self.captured, outputs[: len(self.captured.graph.outputs)]), blocks)

    def _reverse(self) -> tuple[Arrays, Arrays]:
        outputs, pullback = self.program.wrt(sorted(self.places))(self.inputs)
        return outputs, _by_rows(pullback, outputs, range(self.count), self.places, _size(self.sources))

    def _has_tangents(self) -> bool:
        try:
            self.program.repeatable().jvp(self.places, (self._directions()[1],))
        except Unsupported:
            return False
        return True

    def _tangent_places(self) -> list[int]:
        """Where the tangent of each array of the value is among the outputs of `jvp`. An integer stands for its own."""
        return [self.program.tangent_places.get(which, which) for which in range(self.count)]

    def _with_effects(self, outputs: Arrays) -> Arrays:
        """The passes of forward mode print nothing, so a function that does is run once more."""
        return self.program.wrt(())(self.inputs)[0] if self.program.is_ordered else outputs

    def _directions(self) -> tuple[int, int]:
        """How many passes, and how many tangents in each."""
        passes = max(math.ceil(_size(self.sources) / _MOST_DIRECTIONS), 1)
        return passes, max(math.ceil(_size(self.sources) / passes), 1)

    def _forward(self) -> tuple[Arrays, Arrays]:
        total, (passes, count) = _size(self.sources), self._directions()
        program = self.program.repeatable().jvp(self.places, (count,)).wrt(())
        runs = [program([*self.inputs, *_units(self.sources, n * count, count)])[0] for n in range(passes)]
        return self._with_effects(runs[0]), [
            np.concatenate([run[place] for run in runs], -1)
            if runs[0][place].dtype.kind == "f"
            else np.zeros((*runs[0][place].shape, total))
            for place in self._tangent_places()
        ]

    def _second_order(self) -> tuple[Arrays, list[list[Any]]]:
        """A Hessian-vector product, by reverse over forward mode, for each element of the sources."""
        program, total = self.program.repeatable().jvp(self.places).wrt(sorted(self.places)), _size(self.sources)
        columns = []
        for direction in range(max(total, 1)):
            units = [unit[..., 0] for unit in _units(self.sources, direction, 1)]
            outputs, pullback = program([*self.inputs, *units])
            columns.append(_by_rows(pullback, outputs, self._tangent_places(), self.places, total))
        blocks = []
        for rows in zip(*columns, strict=True):
            # Each part is split along the last axis, which goes first while the other is.
            parts = _split(np.moveaxis(np.stack(rows, -1), -2, 0), self.sources)
            blocks.append([_blocks(np.moveaxis(part, 0, -1), self.sources) for _, part in parts])
        return self._with_effects(outputs), blocks


def recorded(problem: Problem, invocation: Invocation, sources: Arrays) -> Solution:
    fetch: Callable[[Any], np.ndarray] = np.asarray
    record = Record(invocation, fetch, sources=sources)
    record.run()
    for error in record.spoilt.values():
        raise error
    arrays = [
        leaf for leaf in trees.leaves((tuple(invocation.args), invocation.kwargs)) if isinstance(leaf, np.ndarray)
    ]
    outputs = record.results(result_model(arrays, []).dtype)
    result = trees.refilled(record.structure, is_gap, [output[()] for output in outputs])
    value = problem.value_in(result)
    count = len(numbers_in(value))
    problem.check(value, outputs[:count])
    if stores := stores_of(record):
        targets: dict[Hashable, Any] = {id(each): each for each in sources}
        targets.update(record.recorder.arrays_written.items())
        state.put_in_place(stores, outputs[record.result_count :], targets, [])

    def pullback(cotangents: Arrays) -> list[np.ndarray | None]:
        pairs = zip(record.gradients(cotangents, sources), sources, strict=True)
        return [np.zeros(source.shape) if gradient is None else gradient for gradient, source in pairs]

    matrices = _by_rows(pullback, record.outputs, range(count), range(len(sources)), _size(sources))
    return Solution(result, [_blocks(matrix, sources) for matrix in matrices])
