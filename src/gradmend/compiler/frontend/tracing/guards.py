"""Everything that a capture read from outside the function, so that a later call can tell whether it still holds.

A capture that did anything which these cannot vouch for, such as a random draw, is not repeatable.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable
from enum import Enum
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from gradmend import frameworks
from gradmend.compiler.backend import backend_for
from gradmend.compiler.frontend.models import modeller_of
from gradmend.compiler.state import Number

Check = Callable[[Any], bool]

_VALUES = (int, str, bytes, range)
# Holding one of these keeps no model alive.
_LASTING = (bool, type(Ellipsis), ModuleType, CodeType, np.ufunc)
_INDEX_TRICKS = tuple(type(each) for each in (np.r_, np.c_, np.s_, np.mgrid, np.ogrid))
_FIXED = (ModuleType, type, np.ufunc, np.dtype, Enum, *_INDEX_TRICKS)
# What an object with one of these holds can be read without naming an attribute.
_PROTOCOLS = ("__len__", "__getitem__", "__iter__", "__array__", "__float__", "__index__", "__bool__", "__next__")
_MOST_ITEMS = 1000


def held(target: Any) -> Callable[[], Any]:
    """Keeps no model or tensor alive."""
    try:
        return weakref.ref(target)
    except TypeError:
        return lambda: target


def _spec(tensor: Any) -> Any:
    """With the framework's own dtype, which tells bfloat16 from float16."""
    return backend_for(frameworks.owner(tensor) or "").spec(tensor), tensor.dtype


class Guards:
    def __init__(self) -> None:
        self.is_repeatable = True
        self.tensors: set[int] = set()
        self._checks: dict[Any, tuple[Callable[[Any, Any], Any], Callable[[], Any], Any, Check]] = {}

    def watch(self, read: Callable[[Any, Any], Any], target: Any, key: Any, value: Any) -> Any:
        """Note that `read(target, key)` gave `value`."""
        if self.is_repeatable and (name := (read, id(target), key)) not in self._checks:
            self._checks[name] = (read, held(target), key, self.check_for(value))
        return value

    def hold(self) -> bool:
        try:
            for read, target, key, check in self._checks.values():
                if not check(read(target(), key)):
                    return False
        except Exception:
            return False
        return True

    def check_for_each(self, values: list[Any]) -> Callable[[list[Any]], bool]:
        self.is_repeatable &= len(values) <= _MOST_ITEMS
        return partial(_all_pass, list(map(self.check_for, values)) if self.is_repeatable else [])

    def check_for(self, value: Any) -> Check:
        kind = type(value)
        if value is None or kind in _LASTING:
            return partial(operator.is_, value)
        if kind in _VALUES:
            return lambda new: type(new) is kind and new == value
        self.is_repeatable &= kind is not Number
        if isinstance(value, (float, complex, np.generic, slice)):
            text = repr(value)
            return lambda new: type(new) is kind and repr(new) == text
        if kind is np.ndarray and value.dtype != object:
            form, data = (value.dtype, value.shape), value.tobytes()
            return lambda new: type(new) is kind and (new.dtype, new.shape) == form and new.tobytes() == data
        if isinstance(value, (tuple, list, dict, set, frozenset)) and len(value) <= _MOST_ITEMS:
            checks = list(map(self.check_for, _items(value)))
            return lambda new: type(new) is kind and _all_pass(checks, _items(new))
        if (modeller := modeller_of(value)) is not None and (contents := modeller.contents_of(value)):
            return lambda new: type(new) is kind and modeller.contents_of(new) == contents
        if parts := _parts_of(value):
            checks = list(map(self.check_for, parts))
            return lambda new: type(new) is kind and _all_pass(checks, _parts_of(new))
        return self._identity(value)

    def _identity(self, value: Any) -> Check:
        keeper = held(value)
        if isinstance(value, FunctionType):
            self.watch(getattr, value, "__code__", value.__code__)
        elif not isinstance(value, _FIXED) and frameworks.owner(value):
            self.tensors.add(id(value))
            spec = _spec(value)
            return lambda new: new is keeper() and new is not None and _spec(new) == spec
        elif not isinstance(value, _FIXED) and any(hasattr(type(value), name) for name in _PROTOCOLS):
            self.is_repeatable = False
        return lambda new: new is keeper() and new is not None


def _items(container: Any) -> list[Any]:
    return [part for pair in container.items() for part in pair] if isinstance(container, dict) else list(container)


def _parts_of(value: Any) -> list[Any]:
    """For what is made anew at each read, and wraps other things."""
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, BuiltinFunctionType):
        return [value.__name__, value.__self__]
    return [value.func, value.args, value.keywords] if isinstance(value, partial) else []


def _all_pass(checks: list[Check], values: list[Any]) -> bool:
    return len(checks) == len(values) and all(map(operator.call, checks, values))
