"""What the checks need from a framework. Each `frameworks/<name>/checks.py` implements it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, cast

import numpy as np

from gradmend import frameworks

FlatFunction = Callable[[Sequence[Any]], list[Any]]


class Framework(Protocol):
    def dtype_name(self, tensor: Any) -> str: ...

    def shape(self, tensor: Any) -> tuple[int | None, ...] | None:
        """The static shape, with None for whatever is unknown."""

    def to_numpy(self, tensor: Any) -> np.ndarray:
        """The value of a float tensor, in float64."""

    def to_tensor(self, value: Any, like: Any = None) -> Any:
        """`value` as a tensor, with the dtype, device and kind of `like` if that is given."""

    def cast(self, tensor: Any, like: Any) -> Any:
        """`tensor` in the dtype of `like`, keeping its gradient."""

    def as_real(self, tensor: Any) -> Any:
        """A complex tensor as a real one, with its two parts along a new last axis."""

    def as_complex(self, tensor: Any) -> Any: ...

    def full_precision(self) -> AbstractContextManager[Any]:
        """While it lasts, float32 products are not rounded to TF32 or bfloat16."""

    def float64_allowed(self) -> AbstractContextManager[Any]: ...

    def as_float64(self, tensor: Any) -> Any: ...

    def shield(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn`, hidden from the framework's own rewriting of Python code."""

    def attach(self, call: Any) -> list[Any]:
        """Runs a `RuleCall`, and returns outputs whose gradient is the call's rule."""

    def vjp(self, fn: FlatFunction, tensors: Sequence[Any], upstreams: Sequence[Any]) -> list[Any]:
        """The gradient of each tensor, or None. The result can be differentiated again."""

    def own_weights(self, layer: Any) -> tuple[dict[str, Any], Callable[..., Any]] | None:
        """For the framework's own kind of layer: its weights, and `call(weights, *args)`."""

    def as_weight(self, value: Any) -> Any:
        """A private copy of a layer's weight, which can stand in for it."""


def load(name: str) -> Framework:
    return cast(Framework, frameworks.load(name, "checks"))


def is_float(value: Any) -> bool:
    """Whether `value` is a framework's tensor or variable of real or complex floats."""
    name = frameworks.owner(value)
    return name is not None and any(kind in load(name).dtype_name(value) for kind in ("float", "complex"))


def unwrap(value: Any) -> Any:
    """The backend's own value of a Keras variable; anything else as it is."""
    return value.value if frameworks.is_keras_variable(value) else value
