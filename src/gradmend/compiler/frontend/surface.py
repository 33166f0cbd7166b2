"""Python's and NumPy's protocols for traced arrays. Each one hands over to the library."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module
from types import MethodType, ModuleType
from typing import Any

import numpy as np

from gradmend.compiler import trees
from gradmend.compiler.errors import NeedsValue, Unsupported
from gradmend.compiler.frontend.dialect import Dialect
from gradmend.compiler.ir.sizes import Shape

_OPERATORS = {"greater", "greater_equal"}


@cache
def _library(part: str) -> ModuleType:
    # The library is written in terms of these classes, so it cannot be imported before them.
    return import_module(f"gradmend.compiler.frontend.library.{part}")


def _operators(name: str) -> tuple[Callable[[Any, Any], Any], ...]:
    """The plain, reflected and in-place forms of the operator that NumPy calls `name`."""
    _OPERATORS.add(name)

    def plain(self: Any, other: Any) -> Any:
        return _library("operators").binary(name, self, other)

    def reflected(self: Any, other: Any) -> Any:
        return _library("operators").binary(name, other, self)

    def in_place(self: Any, other: Any) -> Any:
        return _library("operators").in_place(name, self, other)

    return plain, reflected, in_place


def _unary(name: str) -> Callable[[Any], Any]:
    def operator(self: Any) -> Any:
        return _library("operators").unary(name, self)

    return operator


class Surface:
    """What real and complex arrays share. Methods and properties are looked up in the library's tables."""

    shape: Shape
    dtype: np.dtype[Any]
    # It stands for a Python number, not a NumPy one: `True + True` is 2, and it adopts the other side's dtype.
    weak: bool = False
    # It has no axes, but is sure to be an array and not a scalar, so it scales a list and does not repeat it.
    is_boxed: bool = False
    # Whose rules it follows, if it stands for a framework's tensor.
    dialect: Dialect | None = None
    # It is how the library sees an immutable tensor, so a conversion to NumPy must copy it.
    is_borrowed: bool = False
    # What each element is, if this is a framework's shape.
    listed_sizes: Shape = ()
    __array_priority__ = 1000
    __pandas_priority__ = 5000

    def _known(self) -> np.ndarray | None:
        raise NotImplementedError

    def _foreign(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """NumPy dispatched a function that the library lacks. An engine may have more to offer."""
        raise Unsupported(f"{getattr(function, '__name__', function)} has no known derivative")

    def _needed(self) -> np.ndarray:
        values = self._known()
        if values is None:
            raise NeedsValue("Python needs the value of an array that is traced")
        return values

    def _in_dialect(self, dialect: Dialect | None) -> Any:
        """Another name for the same memory, which follows the rules of `dialect`."""
        if dialect is self.dialect or self.weak:
            return self
        other = object.__new__(type(self))
        vars(other).update(vars(self), dialect=dialect, is_borrowed=self.immutable)
        return other

    def _as_element(self) -> Any:
        """This view with no axes is an item of a mutable tensor, and sees later writes where NumPy's would not."""
        return self

    def _superseded(self, result: Any, problem: str) -> None:
        """`+=` gave `result`, and may or may not have changed this array. To read it again is `problem`."""

    @property
    def immutable(self) -> bool:
        return self.dialect is not None and self.dialect.is_immutable

    @property
    def ndim(self) -> int:
        return len(self.shape)

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("power")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("right_shift")
    __lt__, __gt__ = _operators("less")[:2]
    __le__, __ge__ = _operators("less_equal")[:2]
    __eq__ = _operators("equal")[0]
    __ne__ = _operators("not_equal")[0]
    __neg__ = _unary("negative")
    __pos__ = _unary("positive")
    __abs__ = _unary("absolute")
    __invert__ = _unary("invert")

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __round__(self, ndigits: Any = None) -> Any:
        return _library("operators").rounded(self, ndigits)

    def __getitem__(self, key: Any) -> Any:
        return _library("indexing" if self.dialect is None else "tensors").read(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        _library("indexing" if self.dialect is None else "tensors").write(self, key, value)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0].__index__()

    def __iter__(self) -> Iterator[Any]:
        if not self.shape:
            raise TypeError("iteration over a 0-d array")
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())

    def __bool__(self) -> bool:
        return bool((self if self.dtype.kind == "b" else self != 0)._needed())

    def __int__(self) -> int:
        return int(self.astype(int)._needed().item())

    def __float__(self) -> float:
        return float(self._needed().item())

    def __complex__(self) -> complex:
        return complex(self._needed().item())

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "biu":
            raise TypeError("only integer scalar arrays can be converted to a scalar index")
        return int(self._needed())

    def __hash__(self) -> int:
        if self.shape:
            raise TypeError("unhashable type: 'numpy.ndarray'")
        return hash(self._needed().item())

    def __copy__(self) -> Any:
        copy = self.copy()
        copy.weak = self.weak
        return copy

    def __deepcopy__(self, memo: Any) -> Any:
        return self.__copy__()

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self._needed(), dtype or self.dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if self.dialect and ufunc.__name__ in _OPERATORS and isinstance(args[0], np.generic) and not kwargs:
            # This is how a scalar of NumPy's hands an operator to its right operand.
            return _library("operators").binary(ufunc.__name__, *args)
        return self.__array_function__(ufunc if method == "__call__" else getattr(ufunc, method), (), args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        implementation = _library("registry").lookup(function)
        return implementation(*args, **kwargs) if implementation else self._foreign(function, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and name not in ("shape", "dtype"):
            registry = _library("registry")
            if self.dialect is not None and (found := _library("tensors").attribute(self, name)) is not None:
                return found
            if getter := registry.property_named(name):
                return getter(self)
            if method := registry.METHODS.get(name):
                return MethodType(method, self)
            if hasattr(np.ndarray, name):
                raise Unsupported(f"a traced array has no `.{name}`")
        raise AttributeError(f"'numpy.ndarray' object has no attribute '{name}'")

    @property
    def real(self) -> Any:
        return _library("complex_pair").real_part(self)._in_dialect(self.dialect)

    @real.setter
    def real(self, value: Any) -> None:
        self.real[...] = value

    @property
    def imag(self) -> Any:
        return _library("complex_pair").imaginary_part(self)._in_dialect(self.dialect)

    @imag.setter
    def imag(self, value: Any) -> None:
        if self.dtype.kind != "c":
            raise TypeError("array does not have imaginary part to set")
        self.imag[...] = value

    @property
    def flat(self) -> Any:
        return _library("methods").Flat(self)

    @flat.setter
    def flat(self, value: Any) -> None:
        self.flat[:] = value


def mapped_arrays(change: Callable[[Any], Any], tree: Any) -> Any:
    return trees.mapped(lambda leaf: change(leaf) if isinstance(leaf, Surface) else leaf, tree)


def in_dialect(dialect: Dialect | None, tree: Any) -> Any:
    return mapped_arrays(lambda array: array._in_dialect(dialect), tree)
