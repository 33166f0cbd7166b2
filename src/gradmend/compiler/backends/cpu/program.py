"""A graph with the transformed graphs that derive from it, each compiled when it is first called."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from gradmend.compiler.backend import Pullback
from gradmend.compiler.backends.cpu.availability import obstacle
from gradmend.compiler.backends.cpu.interface import Interface, Shapes, Sizes
from gradmend.compiler.backends.loops import scalarise
from gradmend.compiler.errors import Unsupported
from gradmend.compiler.ir.graph import Graph, Op, ops_in, reads
from gradmend.compiler.ir.ops.calls import routines_in
from gradmend.compiler.transforms.batching import vmap
from gradmend.compiler.transforms.checkpoints import Checkpointer, LongRun
from gradmend.compiler.transforms.forward import jvp
from gradmend.compiler.transforms.fourier import with_short_ffts_inlined
from gradmend.compiler.transforms.reports import without_reports
from gradmend.compiler.transforms.triangles import with_whole_products

if TYPE_CHECKING:
    from gradmend.compiler.backends.cpu.kernel import Kernel

_REMEMBERED_SIZES = 16
# A size is taken for that of a usual batch. One that reaches these gets code of its own, with threads and tiles.
_FLOORS = (2**14, 2**9)


def supports(op: Op) -> bool:
    return obstacle() is None and scalarise.supports(op)


class Program:
    """A `HostFunction` of the graph's sizes and then its inputs, each an array or an `Unchanging`.

    A *place* counts through both. Making a program raises `Unsupported` for what has no machine code, and so does
    a call in which an assumed `require` fails.
    """

    def __init__(self, graph: Graph) -> None:
        if reason := obstacle():
            raise Unsupported(reason)
        for op in ops_in(graph.body):
            if not supports(op):
                raise Unsupported(f"there is no machine code for `{op.name}`", op.site)
        self.graph, self.interface = graph, Interface(with_whole_products(with_short_ffts_inlined(graph)))
        self.is_ordered = any(routine.is_ordered for routine in routines_in(graph.body))
        self._derived: dict[Hashable, Program] = {}
        # A call with effects cannot start again to take checkpoints.
        self._runs_long = self.is_ordered
        self._kernels: dict[tuple[int, ...], Kernel] = {}
        self._by_sizes: dict[Sizes, tuple[Kernel, Shapes]] = {}

    def _kernel(self, floors: tuple[int, ...]) -> Kernel:
        # These load LLVM, which a program that never takes this route is spared.
        from gradmend.compiler.backends.cpu import cache, kernel, pipeline
        from gradmend.compiler.backends.cpu.llvm.machine import host

        if floors not in self._kernels:
            known = {size: floor for size, floor in zip(self.graph.sizes, floors, strict=True) if floor}
            interface = Interface(self.interface.graph, known) if known else self.interface
            name = f"{interface.fingerprint()} {host()}"
            saved = cache.cached(name, lambda: pipeline.build(interface, host()).to_bytes())
            self._kernels[floors] = kernel.Kernel(interface, kernel.Compiled.from_bytes(saved))
        return self._kernels[floors]

    @cached_property
    def _checkpointer(self) -> Checkpointer:
        return Checkpointer(self.graph)

    def kernel_for(self, inputs: Sequence[Any]) -> Kernel:
        """The machine code, with checkpoints if a time loop is long at these sizes."""
        integers, program = self.interface.integers(inputs), self
        plan, states = self._checkpointer.plan(integers, self._runs_long) if self._checkpointer else ((), {})
        if plan:
            program = self._derive(("checkpoints", plan), partial(self._checkpointer.applied, plan, states))
        sizes = (integers[size] for size in self.graph.sizes)
        return program._kernel(tuple(next((floor for floor in _FLOORS if size >= floor), 0) for size in sizes))

    def __call__(self, inputs: Sequence[Any]) -> tuple[list[np.ndarray], Pullback]:
        sizes = self.interface.sizes(inputs)
        if (found := self._by_sizes.get(sizes)) is None:
            shapes = self.interface.output_shapes(inputs)
            found = self.kernel_for(inputs), shapes
            self._by_sizes = (self._by_sizes if len(self._by_sizes) < _REMEMBERED_SIZES else {}) | {sizes: found}
        try:
            return found[0](inputs, sizes[0], found[1])
        except LongRun:
            self._runs_long, self._by_sizes = True, {}
        return self.kernel_for(inputs)(inputs, sizes[0], found[1])

    @cached_property
    def tangent_places(self) -> dict[int, int]:
        """For each float output, the place of its tangent among the outputs of `jvp`."""
        floats = (place for place, value in enumerate(self.graph.outputs) if value.kind == "float")
        return {output: place for place, output in enumerate(floats, len(self.graph.outputs))}

    @cached_property
    def checks_indices(self) -> bool:
        """Whether data may decide an address. The backward pass trusts the forward pass's checks."""
        of_data = set(self.graph.inputs)
        for op in ops_in(self.graph.body):
            if op.name == "alloc" or not of_data.isdisjoint(reads(op)):
                of_data.update(op.results)
        checks = (op.params for op in self.interface.requirements if op.operands[0] in of_data)
        return any(check["assumed"] or check["error"] is IndexError for check in checks)

    def repeatable(self) -> Program:
        """Without its prints, for a further run on the same inputs. Raises `Unsupported` if it has other effects."""
        return self._derive("repeatable", lambda: without_reports(self.graph)) if self.is_ordered else self

    def wrt(self, places: Collection[int]) -> Program:
        """The program whose pullback serves these places alone. With none, it keeps no tape."""
        if list(places) == self.interface.differentiated:
            return self

        def restricted() -> Graph:
            return replace(self.graph, constant=set(self.graph.inputs) - {self.interface.given[n] for n in places})

        return self._derive(("wrt", *places), restricted)

    def jvp(self, places: Collection[int], directions: tuple[int, ...] = ()) -> Program:
        """It also takes a tangent for each of the places, and also gives one for each float output."""
        return self._derive(("jvp", directions, *places), lambda: jvp(self.graph, self._inputs(places), directions))

    def vmap(self, places: Collection[int]) -> Program:
        """It takes the size of the batch first. The arguments at the places, and all outputs, have a row for each."""
        return self._derive(("vmap", *places), lambda: vmap(self.graph, self._inputs(places)))

    def _inputs(self, places: Collection[int]) -> list[int]:
        return [place - len(self.graph.sizes) for place in places]

    def _derive(self, key: Hashable, transformed: Callable[[], Graph]) -> Program:
        if key not in self._derived:
            self._derived[key] = Program(transformed())
        return self._derived[key]
