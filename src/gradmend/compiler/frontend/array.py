"""The mutable array that users' code sees in place of NumPy's. Each engine has a subclass."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from gradmend.compiler.frontend.surface import Surface
from gradmend.compiler.ir.sizes import Dim, Shape
from gradmend.compiler.ir.types import Kind, kind_of


class Array(Surface, ABC):
    """Real, never complex. With no axes it stands for a scalar, which in-place operators rebind."""

    shape: Shape
    # As NumPy has it. The library keeps the values within the range and precision of a narrow one.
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
    def _detached(self) -> Array:
        """The same memory, with no gradient."""

    def _stands_for_view_of(self, base: Array) -> None:
        """This copy is a view in NumPy. An engine that cannot make it one gives up if either is written."""

    @abstractmethod
    def _assign(self, value: Array) -> None:
        """`self[...] = value`, which has this array's kind and broadcasts to its shape."""

    @abstractmethod
    def _scatter(self, indices: tuple[Array, ...], value: Array, add: bool) -> None:
        """The `scatter` primitive on this view's leading axes."""
