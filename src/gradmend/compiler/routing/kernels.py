"""Calls a function that is machine code from end to end."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from gradmend.compiler import trees
from gradmend.compiler.backend import HostFunction, Pullback
from gradmend.compiler.backends import python as recorded
from gradmend.compiler.backends.cpu import Unchanging
from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.tracing import Captured
from gradmend.compiler.frontend.tracing.inputs import spec_of
from gradmend.compiler.ir import sizes
from gradmend.compiler.ir.graph import Value
from gradmend.compiler.journal import journal, journaling

if TYPE_CHECKING:
    from gradmend.compiler.routing.call import Call


def with_sizes(captured: Captured, arrays: Sequence[Any]) -> list[Any]:
    return [*(np.asarray(arrays[which].shape[axis], np.int64) for which, axis in captured.extents), *arrays]


def on_numpy(kernel: HostFunction, captured: Captured) -> Sequence[np.ndarray]:
    return kernel(with_sizes(captured, captured.sources))[0]


class _Host:
    """The kernel as a function of the tensors alone. Where a guess of capture's fails, Python takes over."""

    def __init__(self, kernel: HostFunction, captured: Captured, call: Call) -> None:
        self.kernel, self.captured, self.call = kernel, captured, call
        # A backward pass, or a staged graph, must not see what is done to a NumPy argument later.
        self.copies = {id(each): each.copy() for each in captured.sources if isinstance(each, np.ndarray)}
        self.is_ordered = captured.is_ordered
        first = len(captured.extents)
        self.places = [n for n, source in enumerate(captured.sources, first) if id(source) not in self.copies]
        self.fixed = [
            Unchanging(self.copies[id(each)]) if id(each) in self.copies else None for each in captured.sources
        ]

    @cached_property
    def as_python(self) -> HostFunction:
        call = self.call
        args, kwargs = trees.mapped(lambda leaf: self.copies.get(id(leaf), leaf), (tuple(call.args), call.kwargs))
        return recorded.host_function(call.options.function, args, kwargs, call.tensors)

    def __call__(self, inputs: Sequence[np.ndarray]) -> tuple[Sequence[np.ndarray], Pullback]:
        given = iter(inputs)
        arrays = [each or next(given) for each in self.fixed]
        with journaling() if self.call.is_staging else nullcontext(journal()) as done:
            try:
                outputs, pullback = self.kernel(with_sizes(self.captured, arrays))
            except (Unsupported, ArithmeticError, IndexError, ValueError):
                # If the error is the function's own, Python raises it again with the user's line.
                if self.call.options.route or not self.call.is_staging:
                    raise
                done.rewind()
                return self.as_python(inputs)
        return outputs, partial(self._of_tensors, pullback)

    def _of_tensors(self, pullback: Pullback, cotangents: Sequence[np.ndarray]) -> list[np.ndarray | None]:
        return list(map(pullback(cotangents).__getitem__, self.places))


def on_tensors(kernel: HostFunction, captured: Captured, call: Call) -> list[Any]:
    graph, backend = captured.graph, call.backend
    known = {
        size: spec_of(captured.sources[which]).shape[axis]
        for size, (which, axis) in zip(graph.sizes, captured.extents, strict=True)
    }

    def static(dim: Any) -> int | None:
        if any(known[value] is None for value in sizes.values_in(dim)):
            return None
        return int(sizes.evaluate(dim, known.__getitem__, sizes.TERMS))

    def type_of(output: Value) -> tuple[list[int | None], np.dtype[Any]]:
        return list(map(static, output.shape)), output.dtype

    inputs = list(map(backend.read, call.tensors))
    return backend.host_call(_Host(kernel, captured, call), inputs, list(map(type_of, graph.outputs)))
