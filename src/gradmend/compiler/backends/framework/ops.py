"""What the tensor route needs of a framework. `frameworks/<name>/tensor_ops.py` provides it as `TensorOps`."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from gradmend import frameworks
from gradmend.compiler.ir.graph import Op
from gradmend.compiler.ir.types import DType

Tensor = Any
# An int, or the framework's own stand-in for a size that is not known yet.
Size = Any
# From the step's number, the carried tensors and one row of each array: the carried tensors, and rows to stack.
Step = Callable[[Tensor, list[Tensor], list[Tensor]], tuple[list[Tensor], list[Tensor]]]


class Fused(NamedTuple):
    """A `fused` op, with two functions of its operands that are made of ordinary ops."""

    op: Op
    # What is reduced.
    formula: Callable[..., Tensor]
    # The result, a chunk at a time.
    plain: Callable[..., Tensor]


class Ops(Protocol):
    """One object serves one call, on the device of its inputs."""

    # "floor_divide", "remainder", "minimum" and "maximum" of sizes.
    size_terms: Mapping[str, Callable[[Size, Size], Size]]
    # How many elements of a fused reduction to hold at once, or None where a compiler fuses it anyway.
    chunk: int | None

    def __init__(self, inputs: Sequence[Tensor]) -> None: ...
    def constant(self, array: np.ndarray, dtype: DType) -> Tensor: ...
    def cast(self, x: Tensor, dtype: DType) -> Tensor: ...
    def dtype(self, x: Tensor) -> DType: ...
    def shape(self, x: Tensor) -> list[Size]: ...
    def to_size(self, x: Tensor | Size) -> Size: ...
    def from_size(self, size: Size) -> Tensor: ...
    def iota(self, size: Size) -> Tensor: ...
    def broadcast(self, x: Tensor, shape: Sequence[Size]) -> Tensor: ...
    def reshape(self, x: Tensor, shape: Sequence[Size]) -> Tensor: ...
    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor: ...
    def flip(self, x: Tensor, axes: Sequence[int]) -> Tensor: ...
    def concatenate(self, parts: Sequence[Tensor], axis: int) -> Tensor: ...
    def take(self, x: Tensor, index: Tensor, axis: int) -> Tensor: ...
    def put(self, x: Tensor, values: Tensor, index: Tensor, axis: int, add: bool) -> Tensor: ...
    def claims(self, index: Tensor, size: Size) -> Tensor: ...
    def reduce(self, x: Tensor, how: str, axes: Sequence[int]) -> Tensor: ...
    def cumsum(self, x: Tensor, axis: int) -> Tensor: ...
    def argsort(self, x: Tensor) -> Tensor: ...
    def matmul(self, a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> Tensor: ...
    def stop_gradient(self, x: Tensor) -> Tensor: ...

    def slice(self, x: Tensor, slices: Sequence[slice]) -> Tensor:
        """Bounds are not negative, and steps are positive."""

    def argreduce(self, x: Tensor, how: str) -> Tensor:
        """The first "max" or "min" along the last axis, or the first NaN."""

    def settled(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        """`x`, with whatever is known of its shape made known to the framework."""

    def handed_over(self, x: Tensor, is_shared: bool) -> Tensor:
        """An output in the usual layout and in memory of its own, where the framework lets users tell."""

    def elementwise(self, name: str, *operands: Tensor) -> Tensor:
        """An elementwise primitive, with the framework's own derivative."""

    def with_slopes(
        self, value: Callable[..., Tensor], slopes: Sequence[Callable[..., Tensor] | None], *operands: Tensor
    ) -> Tensor:
        """`y = value(*operands)`, whose derivative by the nth operand is `slopes[n](y, *operands)`.

        A zero cotangent gives a zero gradient whatever the slope is.
        """

    def matrices(self, name: str, *operands: Tensor) -> Sequence[Tensor]:
        """A primitive of linear algebra, or "fft"."""

    def loop(
        self,
        step: Step,
        carried: list[Tensor],
        rows: list[Tensor],
        count: Size | None,
        stops: bool,
        stacks: Sequence[DType],
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The dialect's `loop`. It raises `Unsupported` where the framework could not differentiate it."""

    def shortcut(
        self, holds: Tensor, quick: Callable[..., Tensor], general: Callable[..., Tensor], *operands: Tensor
    ) -> Tensor:
        """`general(*operands)`, which `quick` can stand for where the scalar `holds`."""

    def recomputed(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """`function`, run again in the backward pass so that it saves only its arguments."""

    def kernel(self, fused: Fused, operands: Sequence[Tensor]) -> Tensor | None:
        """The result from a generated kernel, if there is one."""

    def compiled(self, function: Callable[..., Any], cache: dict[Hashable, Any]) -> Callable[..., Any]:
        """A pure function of tensors, compiled once for `cache` where running it op by op is slow."""

    def with_64_bits(self, function: Callable[..., Any], cache: dict[Hashable, Any]) -> Callable[..., Any]:
        """Only where the backend lacks 64 bits: `compiled`, with 64 bits inside and for NumPy arguments."""

    def asserted(self, checks: Sequence[tuple[Tensor, str]], outputs: list[Tensor]) -> list[Tensor] | None:
        """`outputs`, behind ops that raise a check's message when it fails. None where staged code cannot raise."""


def ops_for(framework: str, inputs: Sequence[Tensor]) -> Ops:
    ops: Ops = frameworks.load(framework, "tensor_ops").TensorOps(inputs)
    return ops
