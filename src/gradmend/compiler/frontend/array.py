"""The mutable array that users' code sees in place of NumPy's. Each engine has a subclass."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from gradmend.compiler.frontend.engine import engine
from gradmend.compiler.frontend.surface import Surface
from gradmend.compiler.ir.graph import Kind
from gradmend.compiler.ir.ops.structural import kind_of
from gradmend.compiler.ir.sizes import Dim, Shape


class Array(Surface, ABC):
    """Real, never complex. With no axes it stands for a scalar, which in-place operators rebind."""

    shape: Shape
    # Bool, the engine's float dtype, or an integer type whose range the library keeps the values in.
    dtype: np.dtype[Any]

    @property
    def kind(self) -> Kind:
        return kind_of(self.dtype)

    @abstractmethod
    def _known(self) -> np.ndarray | None:
        """The values, if they are at hand now and depend on no differentiated input. Not to be changed."""

    @abstractmethod
    def _sliced(self, items: tuple[Dim | slice | None, ...]) -> Array:
        """Basic indexing by NumPy's rules, with one item for each axis plus any `None`. Always a view."""

    @abstractmethod
    def _transposed(self, axes: tuple[int, ...]) -> Array:
        """A view."""

    @abstractmethod
    def _reshaped(self, shape: Shape) -> Array:
        """A view where NumPy's would be one. `shape` has no -1 and the same number of elements."""

    @abstractmethod
    def _copied(self) -> Array:
        """The present values in fresh memory, with the same dtype."""

    @abstractmethod
    def _packed(self) -> Array:
        """For `ravel` and `np.ascontiguousarray`, which copy a view that has gaps or is out of order."""

    @abstractmethod
    def _given_dtype(self) -> np.dtype[Any] | None:
        """The dtype that NumPy would have, if this is a view of an input. All floats report the op's own."""

    def _stands_for_view_of(self, base: Array) -> None:
        """This copy is a view in NumPy. An engine that cannot make it one gives up if either is written."""

    @abstractmethod
    def _assign(self, value: Array) -> None:
        """`self[...] = value`, which has this array's kind and broadcasts to its shape."""

    @abstractmethod
    def _scatter(self, indices: tuple[Array, ...], value: Array, add: bool) -> None:
        """The `scatter` primitive on this view's leading axes."""


def bind(name: str, *operands: Array, **params: Any) -> Any:
    """Run a primitive on operands that are already checked. Several results come as a list."""
    results = engine().apply(name, operands, params)
    return results[0] if len(results) == 1 else results


def stop_gradient(x: Any) -> Any:
    """The same values, with no gradient."""
    from gradmend.compiler.frontend.library.values import detached

    return detached(x)


def straight_through(hard: Any, soft: Any) -> Any:
    """The value of `hard` with the gradient of `soft`."""
    from gradmend.compiler.frontend.library.values import primitive

    return primitive("straight_through", hard, soft)
