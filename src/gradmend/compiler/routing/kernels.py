"""Calls a function that is machine code from end to end."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from gradmend.compiler import trees
from gradmend.compiler.backend import Backend
from gradmend.compiler.backends import python as recorded
from gradmend.compiler.backends.cpu import Program, Unchanging
from gradmend.compiler.backends.cpu.bound import BoundProgram, Extent
from gradmend.compiler.frontend.tracing import Captured
from gradmend.compiler.frontend.tracing.inputs import spec_of
from gradmend.compiler.ir import sizes
from gradmend.compiler.routing.memory import Options

# The key in a capture's memo of what repeats its call without routing it.
SHORTCUT = "shortcut"


class CallInProgress(Protocol):
    options: Options
    args: Sequence[Any]
    kwargs: dict[str, Any]
    tensors: list[Any]

    @property
    def is_staging(self) -> bool: ...

    @property
    def backend(self) -> Backend: ...


def with_sizes(captured: Captured, arrays: Sequence[Any]) -> list[Any]:
    return [*(np.asarray(arrays[which].shape[axis], np.int64) for which, axis in captured.extents), *arrays]


def on_numpy(program: Program, captured: Captured) -> Sequence[np.ndarray]:
    return program.wrt(())(with_sizes(captured, captured.sources))[0]


def _bound(program: Program, captured: Captured, call: CallInProgress) -> BoundProgram:
    """The program as a function of the tensors alone."""
    # A backward pass, or a staged graph, must not see what is done to a NumPy argument later.
    copies = {id(each): each.copy() for each in captured.sources if isinstance(each, np.ndarray)}
    operands = itertools.count()
    inputs = [Unchanging(copies[id(each)]) if id(each) in copies else next(operands) for each in captured.sources]
    extents = [
        Extent(source, axis) if isinstance(source := inputs[which], int) else Unchanging(np.asarray(source.shape[axis]))
        for which, axis in captured.extents
    ]
    bound = BoundProgram.of(program, [*extents, *inputs])
    if call.options.route or not call.is_staging:
        return bound
    # Once staged, the call cannot start again. If an error is the function's own, Python raises it with its line.
    args, kwargs = trees.mapped(lambda leaf: copies.get(id(leaf), leaf), (tuple(call.args), call.kwargs))
    return replace(bound, fallback=recorded.host_function(call.options.function, args, kwargs, call.tensors))


def _result_types(captured: Captured) -> list[tuple[list[int | None], np.dtype[Any]]]:
    graph = captured.graph
    known = {
        size: spec_of(captured.sources[which]).shape[axis]
        for size, (which, axis) in zip(graph.sizes, captured.extents, strict=True)
    }

    def static(dim: Any) -> int | None:
        if any(known[value] is None for value in sizes.values_in(dim)):
            return None
        return int(sizes.evaluate(dim, known.__getitem__, sizes.TERMS))

    return [(list(map(static, output.shape)), output.dtype) for output in graph.outputs]


def on_tensors(program: Program, captured: Captured, call: CallInProgress) -> list[Any]:
    # Only these hold nothing of one call's own.
    is_reusable = not call.is_staging and len(call.tensors) == len(captured.sources)
    wired = captured.memo.get(program) if is_reusable else None
    bound, types = wired or (_bound(program, captured, call), _result_types(captured))
    if is_reusable:
        captured.memo[program] = bound, types
    results = call.backend.host_call(bound, list(map(call.backend.read, call.tensors)), types)
    if not call.is_staging and not captured.stores:
        arguments = [*itertools.starmap(Extent, captured.extents), *range(len(captured.sources))]
        captured.memo[SHORTCUT] = call.backend.shortcut(BoundProgram.of(program, arguments), types)
    return results
