"""What variables hold during capture, besides arrays and plain Python objects."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from gradmend import frameworks
from gradmend.compiler.frontend.dialect import is_mutable_scalar, stays_tensor
from gradmend.compiler.frontend.library.constants import Constant
from gradmend.compiler.frontend.models import Model, modeller_of
from gradmend.compiler.frontend.surface import Surface
from gradmend.compiler.frontend.tracing.arrays import StagedArray
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.facts import CannotRoll, Unusable
from gradmend.compiler.frontend.tracing.regions import Region
from gradmend.compiler.ir.sizes import Sym
from gradmend.compiler.state import Number

_AS_IS = (int, float, str, tuple, list, dict, type, Sym, np.ndarray, np.generic, np.ufunc, type(None), slice)
_SPENT = "a sum that may be a scalar or an array is changed in place under another name"
_CODE = (ModuleType, FunctionType, BuiltinFunctionType, MethodType)


class _Marker:
    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name


UNBOUND = _Marker("unbound")
# The result of a function that has not returned yet, which nothing will read.
NOTHING = _Marker("nothing")


@dataclass(eq=False)
class Maybe(Unusable):
    """`value` where `tag` holds, else `absent`, which is None or `UNBOUND`."""

    tag: StagedArray
    value: Any
    absent: Any

    def present(self) -> Any:
        what = "is None" if self.absent is None else "was never assigned"
        builder().require(self.tag, TypeError, f"a variable {what} where its value is used", assumed=True)
        return self.value


@dataclass(eq=False)
class OneOf(Unusable):
    """`words[place]`. It can only be compared, or called."""

    words: tuple[Any, ...]
    place: StagedArray

    def present(self) -> Any:
        raise CannotRoll("which string or function a variable holds depends on the data or the iteration")

    def equals(self, word: Any) -> Any:
        if isinstance(word, OneOf):
            places = np.array([self.words.index(each) if each in self.words else -1 for each in word.words])
            return self.place == builder().lift(places)[word.place]
        return word in self.words and self.place == self.words.index(word)


@dataclass(eq=False)
class Widened(Unusable):
    """`array`, or unless `is_array` holds, the scalar that fills it."""

    is_array: StagedArray
    _array: StagedArray
    # The regions in which `+=` has changed the array, as it would not have changed a scalar.
    _spent_in: tuple[list[Region], ...] = ()

    @property
    def array(self) -> StagedArray:
        for path in self._spent_in:
            here = zip(path, builder().regions, strict=False)
            if not any(there is not region and there.construct is region.construct for there, region in here):
                raise CannotRoll(_SPENT)
        return self._array

    def spend(self) -> StagedArray:
        """The array, to change in place. Only the other arm of a branch may still use this object."""
        b, array = builder(), self.array
        if b.loop_inside(array.storage.home) is not None:
            raise CannotRoll(_SPENT)
        self._spent_in += (list(b.regions),)
        return array

    def present(self) -> Any:
        builder().require(self.is_array, ValueError, "a sum of arrays is still a scalar", assumed=True)
        return self.array

    def beside(self, other: Any) -> Any:
        """For broadcasting against `other`, after which it may make no difference which it is."""
        shape = other.shape if isinstance(other, (Surface, np.ndarray)) else ()
        return self.array if shape[-len(self.array.shape) :] == self.array.shape else self.present()


class Deferred:
    """A variable's entry that is worked out only if it is read."""

    def resolve(self) -> Any:
        """An entry that is not deferred."""
        raise NotImplementedError

    def peek(self) -> Any:
        """The entry, if it has been worked out; else this object."""
        return self


@dataclass(eq=False)
class Expired(Deferred):
    """A variable that a loop or branch did not bring out. Reading it raises what `complaint` gives."""

    complaint: Callable[[], BaseException]

    def resolve(self) -> Any:
        raise self.complaint()


def peeked(entry: Any) -> Any:
    return entry.peek() if isinstance(entry, Deferred) else entry


def resolved(entry: Any) -> Any:
    return entry.resolve() if isinstance(entry, Deferred) else entry


def present(value: Any) -> Any:
    return present(value.present()) if isinstance(value, Unusable) else value


def settled(value: Any) -> Any:
    """The plainest form of a value: a tensor becomes a traced array, and a scalar that is known becomes real."""
    if type(value) is StagedArray:
        return value if value.shape else _settled_scalar(value)
    if type(value) is np.ndarray:
        b = builder()
        b.arrays_met.setdefault(id(value), value)
        return value if (changing := b.inputs.changing(value)) is None else changing
    if type(value) is Number:
        return _settled_scalar(builder().lift(value))
    if isinstance(value, (*_AS_IS, *_CODE, Surface, Model)):
        return value
    if modeller_of(value) is not None:
        return Constant(value)
    return value if frameworks.owner(value) is None else builder().inputs.take(value)


def _settled_scalar(scalar: StagedArray) -> Any:
    if is_mutable_scalar(scalar):
        return scalar
    if not stays_tensor(scalar) and (known := scalar._known()) is not None:
        return known.item() if scalar.weak else known.astype(scalar.dtype)[()]
    if scalar.storage.shape:
        # NumPy copies an element out of its array.
        view, scalar = scalar, scalar._copied()
        scalar.weak, scalar.dialect = view.weak, view.dialect
    return builder().size_of(scalar) if scalar.weak and scalar.kind == "int" else scalar


def is_word(value: Any) -> bool:
    """Whether it is one of the objects that a `OneOf` can choose among."""
    return isinstance(value, (str, Enum, FunctionType, BuiltinFunctionType, np.ufunc, type(np.sum)))


def is_traced(value: Any) -> bool:
    return isinstance(value, (Surface, Sym))


def is_scalar(value: Any) -> bool:
    return not value.shape if isinstance(value, StagedArray) else isinstance(value, (int, float, np.generic, Sym))


def is_same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, StagedArray):
        return a.is_same_view(b) and (a.dtype, a.weak, a.dialect) == (b.dtype, b.weak, b.dialect)
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(is_same, a, b))
    return a == b if isinstance(a, (int, str, Sym)) else isinstance(a, (float, np.generic)) and repr(a) == repr(b)
