"""What the compiler needs of a framework. `frameworks/<name>/backend.py` provides it as `BACKEND`."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from gradmend import frameworks


class Spec(NamedTuple):
    """A tensor's type. A size is None where it is not known until the op runs."""

    shape: tuple[int | None, ...]
    dtype: np.dtype[Any]


Pullback = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray | None]]

# For eager inputs of one set of shapes and dtypes. It gives None where a call needs the general way.
Shortcut = Callable[[Sequence[Any]], list[Any] | None]


class HostFunction(Protocol):
    """NumPy arrays in; the outputs and their pullback out. It must be safe to call from several threads.

    The pullback takes a cotangent for every output (zeros for those that are not float), gives a gradient
    or None for every input, and may be called any number of times. A function is run again for its pullback only
    if it has an attribute `is_ordered` that is false.
    """

    def __call__(self, inputs: Sequence[np.ndarray], /) -> tuple[Sequence[np.ndarray], Pullback]: ...


class Backend(Protocol):
    def read(self, value: Any) -> Any:
        """A tensor, a variable (Keras's too) or a NumPy array as a tensor, keeping any gradient."""

    def spec(self, tensor: Any) -> Spec:
        """The static type. bfloat16 is reported as float16."""

    def shape(self, tensor: Any) -> list[Any]:
        """Each size as an int, or as a scalar tensor where it is not static."""

    def concrete(self, tensor: Any) -> np.ndarray | None:
        """The values, or None while staging. No gradient is cut: this is for looking."""

    def has_values(self, tensor: Any) -> bool:
        """Whether `concrete` would give them. This copies nothing from a device."""

    def cast(self, tensor: Any, dtype: Any) -> Any:
        """To a NumPy dtype, or to the `.dtype` of another tensor."""

    def parts(self, tensor: Any) -> tuple[Any, Any]:
        """The real and imaginary parts of a complex tensor, as views where the framework has those."""

    def complex(self, real: Any, imag: Any) -> Any: ...

    def has_64_bits(self) -> bool:
        """Whether its tensors can be float64 and int64."""

    def is_recomputing(self) -> bool:
        """Whether a checkpoint is running its function a second time, as Python, for the backward pass."""

    def host_barrier(self, tensors: Sequence[Any]) -> str | None:
        """Why the host cannot be called here and the way out (`jit_compile`, export), or None if it can."""

    def on_accelerator(self, tensors: Sequence[Any]) -> bool: ...

    def host_call(
        self,
        function: HostFunction,
        inputs: Sequence[Any],
        outputs: Sequence[tuple[Sequence[Any], np.dtype[Any]]] | None,
    ) -> list[Any]:
        """`function` as a differentiable op. Only machine code has forward mode and second derivatives.

        `outputs` gives each result's sizes (ints, scalar tensors or None) and dtype. It may be None when
        every input is concrete. Every float input gets a dense gradient: zeros where the pullback gives None.
        The caller must be `untraced`.
        """

    def shortcut(
        self, function: HostFunction, outputs: Sequence[tuple[Sequence[Any], np.dtype[Any]]] | None
    ) -> Shortcut | None:
        """A lighter `host_call`, if the function has no effects and the framework has one."""

    def describe_call(
        self, call: Callable[..., list[Any]], inputs: Sequence[Spec], beside: Sequence[Any] = ()
    ) -> list[Spec]:
        """The types that a function of tensors returns, found without running it or changing its state.

        The inputs are on the device of the tensors `beside` them.
        """

    def pullback(
        self, call: Callable[..., list[Any]], inputs: Sequence[np.ndarray], beside: Sequence[Any] = ()
    ) -> tuple[list[np.ndarray], Pullback]:
        """A function of tensors, run now on NumPy values, on the device of those `beside` them, and differentiated."""

    def untraced(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, hidden from what rewrites Python code: AutoGraph and `torch.compile`."""


@cache
def backend_for(framework: str) -> Backend:
    backend: Backend = frameworks.load(framework, "backend").BACKEND
    return backend


def probed_specs(describe: Callable[[int], list[Spec]], inputs: Sequence[Spec]) -> list[Spec]:
    """`describe_call` where tracing needs every size: what varies with the unknown sizes is unknown."""
    if all(None not in spec.shape for spec in inputs):
        return describe(0)
    return [
        Spec(tuple(a if a == b else None for a, b in zip(one.shape, other.shape, strict=True)), one.dtype)
        for one, other in zip(describe(60), describe(840), strict=True)
    ]
