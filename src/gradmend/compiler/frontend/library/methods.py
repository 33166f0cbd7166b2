"""The methods and properties of arrays that are not just a NumPy function by another name."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.dtypes import common_type
from gradmend.compiler.frontend.engine import engine
from gradmend.compiler.frontend.library import shapes
from gradmend.compiler.frontend.library.axes import as_dim, flattened, rank_of, reshaped
from gradmend.compiler.frontend.library.creation import as_numpy, iota
from gradmend.compiler.frontend.library.indexing import assign
from gradmend.compiler.frontend.library.joining import resize
from gradmend.compiler.frontend.library.registry import PROPERTIES, method
from gradmend.compiler.frontend.library.scalar_math import scalar
from gradmend.compiler.frontend.library.values import Traced, asarray, cast, contiguous, copy, weakly
from gradmend.compiler.frontend.surface import Surface
from gradmend.compiler.ir.sizes import Sym, at_most, product


def packed(arguments: tuple[Any, ...]) -> Any:
    """Sizes or axes, given either as one sequence or one by one."""
    return arguments[0] if len(arguments) == 1 else arguments


def as_python_number(x: Traced) -> Traced:
    return weakly(copy(cast(x, common_type((), x.dtype.kind))))


@method()
def item(x: Traced, *position: Any) -> Traced:
    one = x[position] if len(position) > 1 else x.flat[position[0]] if position else scalar(x)
    return as_python_number(one)


@method()
def tolist(x: Traced) -> Any:
    values = x._known()
    if values is not None:
        return values.astype(x.dtype).tolist()
    return [tolist(row) for row in x] if x.shape else item(x)


def _assignment(combine: Callable[[Traced, Any], Any]) -> Callable[[Traced, Any], Traced]:
    """The methods of a TensorFlow or Keras variable."""

    def assigned(variable: Traced, value: Any) -> Traced:
        engine().before_assigning_variable()
        with engine().detaching():
            assign(variable, combine(variable, value))
        return variable

    return assigned


def _strides(x: Traced) -> tuple[Any, ...]:
    if contiguous(x) is not x:
        raise Unsupported("the strides of a view with gaps are read")
    return tuple(product(x.shape[axis + 1 :]) * x.dtype.itemsize for axis in range(x.ndim))


class Flat:
    """`x.flat`."""

    def __init__(self, base: Traced) -> None:
        self.base = base

    def _as_array(self) -> Traced:
        return copy(flattened(self.base))

    def __len__(self) -> int:
        return len(flattened(self.base))

    def __iter__(self) -> Iterator[Traced]:
        return map(self.__getitem__, range(len(self)))

    def _element(self, key: Any) -> tuple[Any, ...] | None:
        """The index of the base that a single position stands for, which spares a copy of it all."""
        is_position = isinstance(key, (int, np.integer, Sym)) or (isinstance(key, Surface) and not key.shape)
        if not is_position or not self.base.shape or asarray(key).dtype.kind not in "iu":
            return None
        at, shape = as_dim(key), self.base.shape
        inner = (at // product(shape[axis + 1 :]) % shape[axis] for axis in range(1, len(shape)))
        return (at // product(shape[1:]), *inner) if all(at_most(1, size) for size in shape) else None

    def __getitem__(self, key: Any) -> Traced:
        element = self._element(key)
        return copy(flattened(self.base)[key] if element is None else self.base[element])

    def __setitem__(self, key: Any, value: Any) -> None:
        if (element := self._element(key)) is not None and not rank_of(value):
            self.base[element] = value
            return
        elements, value = self._as_array(), asarray(value)
        elements[key] = resize(value, iota(elements.shape[0])[key].shape) if value.shape else value
        assign(self.base, reshaped(elements, self.base.shape))


method.update(
    {
        "reshape": lambda x, *shape, order="C": shapes.reshape(x, packed(shape), order),
        "transpose": lambda x, *axes: shapes.transpose(x, packed(axes) if axes else None),
        "squeeze": shapes.squeeze,
        "flatten": lambda x, order="C": copy(shapes.ravel(x, order)),
        "fill": assign,
        "assign": _assignment(lambda old, new: new),
        "assign_add": _assignment(operator.add),
        "assign_sub": _assignment(operator.sub),
        "numpy": lambda x, *, force=False: as_numpy(x),
        "is_integer": lambda x: weakly(x % 1 == 0),
    }
)
PROPERTIES.update(
    T=shapes.transpose,
    mT=shapes.matrix_transpose,
    size=lambda x: product(x.shape),
    strides=_strides,
    itemsize=lambda x: x.dtype.itemsize,
    nbytes=lambda x: product(x.shape) * x.dtype.itemsize,
)
