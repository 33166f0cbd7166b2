"""The mutable array that users' code sees in place of NumPy's. Each engine has a subclass."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from gradmend.compiler.frontend.dtypes import common_type, rounding_for
from gradmend.compiler.frontend.engine import engine
from gradmend.compiler.frontend.surface import Surface
from gradmend.compiler.ir.sizes import Dim, Shape
from gradmend.compiler.ir.types import CASTS, FLOAT32, FLOAT64, DType, Kind, held_as, kind_of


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


# Their results are among their operands' values, or are whole numbers that those can hold.
_NEVER_ROUNDED = {"broadcast", "reshape", "transpose", "concatenate", "gather", "where", "maximum", "minimum"} | {
    *("negative", "absolute", "sign", "floor", "ceil", "rint", "stop_gradient", "straight_through")
}


def to_float(x: Array, dtype: DType) -> Array:
    """The values of `x` as floats of `dtype`, in fresh memory."""
    apply, held, rounding = engine().apply, held_as(dtype), rounding_for(dtype)
    result = x
    if rounding is not None and x.kind == "float":
        # Before narrowing, since rounding twice is not the same.
        result, rounding = apply(rounding, (result,), {})[0], None
    if held_as(x.dtype) != held:
        result = apply(CASTS[held], (result,), {})[0]
    if rounding is not None:
        result = apply(rounding, (result,), {})[0]
    result = x._copied() if result is x else result
    result.dtype, result.weak = dtype, False
    return result


def bind(name: str, *operands: Array, **params: Any) -> Any:
    """Run a primitive on operands that are already checked. Several results come as a list.

    Floats of different precisions are promoted by NumPy's rule.
    """
    floats = [x for x in operands if x.dtype.kind == "f"]
    dtype = common_type([x.dtype for x in floats if not x.weak], "f")
    if any(x.dtype is not dtype for x in floats):
        operands = tuple(to_float(x, dtype) if x.dtype.kind == "f" and x.dtype is not dtype else x for x in operands)
    results = engine().apply(name, operands, params)
    if dtype is not FLOAT32 and dtype is not FLOAT64:
        results = [_labelled(each, dtype, name) if each.kind == "float" else each for each in results]
    return results[0] if len(results) == 1 else results


def _labelled(fresh: Array, dtype: DType, name: str) -> Array:
    if name not in _NEVER_ROUNDED and (rounding := rounding_for(dtype)):
        (fresh,) = engine().apply(rounding, (fresh,), {})
    fresh.dtype = dtype
    return fresh


def stop_gradient(x: Any) -> Any:
    """The same values, with no gradient."""
    from gradmend.compiler.frontend.library.values import detached

    return detached(x)


def straight_through(hard: Any, soft: Any) -> Any:
    """The value of `hard` with the gradient of `soft`."""
    from gradmend.compiler.frontend.library.values import primitive

    return primitive("straight_through", hard, soft)
