"""Machine code as a function of NumPy arrays."""

import ctypes
import itertools
import json
import struct
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gradmend.compiler.backends.cpu import interrupts, runtime, teams, workspace
from gradmend.compiler.backends.cpu.callouts import Residual, entry_point, kept_residuals
from gradmend.compiler.backends.cpu.failures import failure
from gradmend.compiler.backends.cpu.interface import Interface, Shapes, Unchanging
from gradmend.compiler.backends.cpu.workspace import Workspace, address_of

_NO_RESIDUALS: AbstractContextManager[list[Residual]] = nullcontext([])


class Compiled(NamedTuple):
    code: bytes
    slots: int
    uses_threads: bool
    # The arguments that the backward pass reads, and those that it writes.
    reads: list[int]
    writes: list[int]
    # The element types of its large products.
    multiplies: list[str]

    def to_bytes(self) -> bytes:
        return json.dumps(self[1:]).encode() + b"\n" + self.code

    @classmethod
    def from_bytes(cls, saved: bytes) -> "Compiled":
        header, _, code = saved.partition(b"\n")
        return cls(code, *json.loads(header))


class _Pass:
    def __init__(self, kernel: "Kernel", name: str) -> None:
        self._compiled, self._interface = kernel.compiled, kernel.interface
        self._callback = entry_point(kernel.interface.callouts)
        self._callback_address = runtime.address(self._callback)
        self._library = kernel.library
        self._function = kernel.library.function(name, ctypes.c_char_p)
        self.address = runtime.address(self._function)
        self._token = object()
        weakref.finalize(self, workspace.drop_all, self._token)

    def take(self) -> Workspace:
        return workspace.take(self._token, self._compiled.slots, runtime.pool(self._compiled.uses_threads).threads)

    def header(self, own: Workspace, kept: Workspace, callback: int = 0, pool: int = 0) -> tuple[int, ...]:
        """The words of the pass's record that come before the arrays' addresses."""
        pool, callback = pool or runtime.pool(self._compiled.uses_threads).address, callback or self._callback_address
        return own.address, own.row_length, kept.address, pool, own.threads, callback, interrupts.FLAG

    def packed(self, own: Workspace, kept: Workspace, addresses: list[int], pool: int = 0) -> bytes:
        record = self.header(own, kept, pool=pool)
        return struct.pack(f"{len(record) + len(addresses)}Q", *record, *addresses)

    def run(self, own: Workspace, kept: Workspace, addresses: list[int]) -> None:
        interrupts.watch()
        # Within a team, the framework's ops in a call would each get one thread.
        if (team := teams.current()) is None or not self._compiled.uses_threads or self._interface.callouts:
            self.run_packed(self.packed(own, kept, addresses))
        elif code := team.run(self.address, self.packed(own, kept, addresses, team.pool.address)):
            raise failure(code, self._interface.requirements)

    def run_packed(self, record: bytes, *alive: object) -> None:
        if code := self._function(record):
            raise failure(code, self._interface.requirements)


class Kernel:
    """Its inputs are the graph's sizes, then the graph's inputs."""

    def __init__(self, interface: Interface, compiled: Compiled) -> None:
        self.interface, self.compiled = interface, compiled
        self.library = runtime.load(compiled.code, compiled.multiplies)
        self.forward, self.backward = _Pass(self, "forward"), _Pass(self, "backward")
        self.reads, self.writes = frozenset(compiled.reads), frozenset(compiled.writes)
        self._constants = interface.constants()
        self.constant_addresses = list(map(address_of, self._constants))
        self.dtypes = [value.dtype for value in interface.given]
        self.output_dtypes = [value.dtype for value in interface.graph.outputs]

    def __call__(
        self, inputs: Sequence[Any], shapes: Shapes, output_shapes: Shapes
    ) -> tuple[list[np.ndarray], "KernelPullback"]:
        """The interface must have checked the shapes."""
        own, reads, arrays, held = self.forward.take(), self.reads, [], []
        for place, dtype in enumerate(self.dtypes):
            if type(array := inputs[place]) is Unchanging:
                array = array.as_dtype(dtype)
            else:
                # The caller may change its arrays before it asks for the gradient.
                array = own.copy(place, array, dtype) if place in reads else _plain(array, dtype)
            arrays.append(array)
            if place in reads:
                held.append(array)
        first = self.interface.first_output
        outputs = list(map(own.result, itertools.count(first), output_shapes, self.output_dtypes))
        addresses = [*map(address_of, arrays), *self.constant_addresses, *map(address_of, outputs)]
        with kept_residuals() if self.interface.callouts else _NO_RESIDUALS as residuals:
            self.forward.run(own, own, addresses)
        addresses = [address if place in reads else 0 for place, address in enumerate(addresses)]
        for place, output in enumerate(outputs, first):
            if place in reads:
                addresses[place] = address_of(own.copy(place, output, output.dtype))
        return outputs, KernelPullback(self, own, held, addresses, shapes, output_shapes, residuals)

    def prepared(self, inputs: Sequence[Any]) -> tuple[list[np.ndarray], list[np.ndarray], Callable[[], None]]:
        """For a solver's many evaluations: copies of the inputs to write to, the outputs, and what computes those."""
        own = self.forward.take()
        arrays = list(map(own.copy, itertools.count(), inputs, self.dtypes))
        outputs = list(map(workspace.aligned_empty, self.interface.output_shapes(arrays), self.output_dtypes))
        addresses = [*map(address_of, arrays), *self.constant_addresses, *map(address_of, outputs)]
        return (
            arrays,
            outputs,
            partial(self.forward.run_packed, self.forward.packed(own, own, addresses), own, outputs, self),
        )


@dataclass(slots=True, weakref_slot=True, eq=False)
class KernelPullback:
    kernel: Kernel
    kept: Workspace
    # As they were, for as long as this object lives.
    inputs: list[Any]
    addresses: list[int]
    input_shapes: Shapes
    output_shapes: Shapes
    residuals: list[Residual]

    def __call__(self, cotangents: Sequence[np.ndarray]) -> list[np.ndarray | None]:
        kernel, interface = self.kernel, self.kernel.interface
        own = kernel.backward.take()
        seeds: list[np.ndarray | None] = []
        triples = zip(self.output_shapes, kernel.output_dtypes, cotangents, strict=True)
        for place, (shape, real, given) in enumerate(triples, interface.first_cotangent):
            if (seed := np.asarray(given)).shape != shape:
                seed = np.broadcast_to(seed, shape)
            if place in kernel.writes or (place in kernel.reads and seed.dtype != real):
                seeds.append(own.copy(place, seed, real))
            else:
                seeds.append(_plain(seed, real) if place in kernel.reads else None)
        gradients = [
            own.result(place, *form) if place in kernel.writes else None
            for place, form in enumerate(zip(self.input_shapes, kernel.dtypes, strict=True), interface.first_gradient)
        ]
        more = [0 if array is None else address_of(array) for array in (*seeds, *gradients)]
        kernel.backward.run(own, self.kept, self.addresses + more)
        workspace.give_back(own)
        for place in interface.differentiated:
            if gradients[place] is None:
                gradients[place] = np.zeros(self.input_shapes[place], kernel.dtypes[place])
        return gradients

    def __post_init__(self) -> None:
        workspace.give_back_after(self, self.kept)


def _plain(array: Any, dtype: np.dtype[Any]) -> np.ndarray:
    plain = np.asarray(array, dtype, order="C")
    return plain if plain.flags.aligned else plain.copy()
