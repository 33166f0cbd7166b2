"""Decides how each call is traced: by its source, by the library, by the framework, or for real."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import numpy as np

from gradmend.compiler import trees
from gradmend.compiler.errors import NeedsValue, Unsupported
from gradmend.compiler.frontend import origins
from gradmend.compiler.frontend.holding import may_hold
from gradmend.compiler.frontend.library import asarray, lookup
from gradmend.compiler.frontend.library.applying import vectorized
from gradmend.compiler.frontend.models import Model, dispatched, modeller_of
from gradmend.compiler.frontend.purity import is_pure
from gradmend.compiler.frontend.surface import Surface, in_dialect
from gradmend.compiler.frontend.tracing import (
    builtin_calls,
    draws,
    external,
    list_methods,
    objects,
    outlining,
    pools,
    prelude,
    tables,
)
from gradmend.compiler.frontend.tracing.array_layouts import Ragged
from gradmend.compiler.frontend.tracing.arrays import StagedArray
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.cells import note_aliases, storages_in
from gradmend.compiler.frontend.tracing.chains import Chain
from gradmend.compiler.frontend.tracing.choices import Callee
from gradmend.compiler.frontend.tracing.facts import CannotRoll
from gradmend.compiler.frontend.tracing.functions import Closure, Stream
from gradmend.compiler.frontend.tracing.iteration import Lazy
from gradmend.compiler.frontend.tracing.lists import Listed
from gradmend.compiler.frontend.tracing.objects import Shape, adopted, allocated, holds_traced, is_followed, real
from gradmend.compiler.frontend.tracing.open_loop import SHORT
from gradmend.compiler.frontend.tracing.truth import truth_of
from gradmend.compiler.frontend.tracing.values import OneOf, present, settled
from gradmend.compiler.journal import generator_behind

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_PLAIN_DATA = (int, float, complex, str, type(None), type, range, slice, np.ndarray, np.generic, np.dtype)
_READING_METHODS = {"get", "items", "keys", "values", "copy", "index", "count", "union", "intersection", "difference"}
_WRITING_METHODS = {"fill", "sort", "put", "partition"}
# Made by the library even from plain sizes, so that no memory is spent on them while tracing.
_BLANKS = {np.zeros, np.ones, np.empty, np.full}
# Their functions are spelt in dozens of primitives.
_MANY_SMALL_OPS = tuple(f"scipy.{name}" for name in ("interpolate", "stats", "signal", "ndimage", "fft", "sparse"))
_JOINERS = (np.concatenate, np.hstack, np.vstack)
_ARRAY_MAKERS = {"array", "zeros", "ones", "empty", "full", "zeros_like", "ones_like", "empty_like", "full_like"}


def call(function: Any, args: Arguments, kwargs: Keywords) -> Any:
    b = builder()
    if isinstance(function, Closure):
        return function(*args, **kwargs)
    if isinstance(origins.receiver_of(function) if isinstance(function, MethodType) else function, Model):
        b.has_many_small_ops = True
        return _by_library(function, in_dialect(None, args), in_dialect(None, kwargs))
    if isinstance(function, OneOf):
        function = Callee([(truth_of(function.equals(word)), word) for word in function.words])
    if isinstance(function, Callee):
        return function.call(args, kwargs)
    if origins.is_numbas(function):
        return call(objects.watched(getattr, function, "py_func"), args, kwargs)
    if (scalar_function := origins.numbas_elementwise(function)) is not None:
        return _by_library(vectorized, (np.vectorize(scalar_function), *args), kwargs)
    if isinstance(function, functools.partial):
        return call(function.func, (*function.args, *args), function.keywords | kwargs)
    rule = (
        builtin_calls.RULES.get(function) if isinstance(function, (type, BuiltinFunctionType, FunctionType)) else None
    )
    if rule is not None and (result := rule(*args, **kwargs)) is not NotImplemented:
        return result
    receiver = origins.receiver_of(function)
    if isinstance(receiver, Chain):
        return function(*args, **kwargs)
    if isinstance(receiver, Listed):
        return list_methods.call(receiver, function.__name__, args, kwargs)
    if origins.package_of(function) == "numba" and origins.name_of(function) == "prange":
        return call(range, args, kwargs)
    if isinstance(receiver, (Surface, Shape)):
        return _array_method(function, receiver, args, kwargs)
    if (implementation := lookup(function)) is not None:
        result = _translated(function, implementation, args, kwargs)
        result = _foreign(function, receiver, args, kwargs) if result is NotImplemented else result
        b.has_arrays_of_no_axes |= origins.name_of(function) in _ARRAY_MAKERS and getattr(result, "shape", None) == ()
        return result
    if isinstance(function, MethodType) and (is_followed(function.__func__) or _is_op(function.__func__)):
        return call(function.__func__, (receiver, *args), kwargs)
    if _is_op(function):
        b.packages.add(origins.package_of(function.__wrapped__))
        return call(function.__wrapped__, *b.reading.as_told(function, (args, kwargs)))
    if isinstance(function, FunctionType) and is_followed(function):
        return Closure.of(function)(*args, **kwargs)
    return _foreign(function, receiver, args, kwargs)


def _is_op(function: Any) -> bool:
    return isinstance(function, FunctionType) and function.__dict__.get("_differentiable") is function


class _LongList:
    """Hides that it is a list, so that the library takes it whole and not item by item."""

    def __init__(self, items: Listed) -> None:
        self._as_array, self._items = items._as_array, items

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, key: Any) -> Any:
        return self._items[key]


def _for_library(value: Any) -> Any:
    value = present(value)
    if isinstance(value, (Lazy, Stream)):
        value = builder().call(list, value)
    if isinstance(value, Listed) and value.is_staged:
        return value if isinstance(value.length, int) and value.length <= SHORT else _LongList(value)
    if isinstance(value, Listed) or type(value) is tuple:
        return (list if isinstance(value, list) else tuple)(map(_for_library, value))
    return objects.up_to_date(value)


def _by_library(implementation: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
    given = _for_library(args)
    return _taken(implementation(*given, **{name: _for_library(value) for name, value in kwargs.items()}))


def _array_method(method: Any, receiver: Any, args: Arguments, kwargs: Keywords) -> Any:
    name = origins.name_of(method)
    if name == "tolist" and isinstance(receiver, StagedArray) and receiver.shape and receiver._known() is None:
        return list_methods.nested_list(receiver)
    result = _by_library(method, args, kwargs)
    if name == "copy" and not args and not kwargs and isinstance(result, StagedArray):
        result.storage.is_in_order = True
    return result


def _taken(result: Any) -> Any:
    if type(result) is list:
        return Listed(map(_taken, result))
    return tuple(map(_taken, result)) if type(result) is tuple else settled(result)


def _translated(function: Any, implementation: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
    b = builder()
    if any(function is each for each in _JOINERS) and args and isinstance(getattr(args[0], "item", None), Ragged):
        return b.call(prelude.joined, function, args[0], *args[1:], **kwargs)
    is_frameworks = origins.framework_of(function) is not None
    is_due = (
        is_frameworks or getattr(implementation, "always_traced", False) or any(function is each for each in _BLANKS)
    )
    if not (is_due or holds_traced((args, kwargs))):
        return NotImplemented
    try:
        result = _by_library(functools.partial(dispatched, function, implementation), args, kwargs)
    except Unsupported as reason:
        if is_frameworks and not isinstance(reason, CannotRoll):
            return NotImplemented
        if getattr(implementation, "always_traced", False) and any(map(callable, (*args, *kwargs.values()))):
            raise
        try:
            real((args, kwargs))
        except NeedsValue:
            if isinstance(reason, CannotRoll) or not is_pure(function):
                raise reason from None
            return outlining.pure_call(function, _for_library(args), kwargs, reason)
        return NotImplemented
    b.has_many_small_ops |= origins.module_of(function).startswith(_MANY_SMALL_OPS)
    # A framework has settings, and an object a state, unless it is a distribution's, an FFT or LAPACK's.
    is_object = not isinstance(function, (FunctionType, BuiltinFunctionType, MethodType, type, np.ufunc, type(np.sum)))
    is_object &= not (
        type(function).__name__.endswith(("_gen", "fortran")) or origins.module_of(function).startswith("scipy.fft")
    )
    b.guards.is_repeatable &= not is_object and not (is_frameworks and not holds_traced((args, kwargs, result)))
    if any(function is each for each in _BLANKS) and isinstance(result, StagedArray):
        result.storage.is_in_order = not {"F", "f"} & {each for each in (*args, *kwargs.values()) if type(each) is str}
    if function is np.einsum and len(sources := list(storages_in(args))) == 1:
        # NumPy may give a view.
        note_aliases(result, sources)
    if b.catching and origins.package_of(function) == math.__name__ and isinstance(result, Surface):
        b.require(abs(result) < math.inf, OverflowError, "math range error", assumed=True)
    return result


def _foreign(function: Any, receiver: Any, args: Arguments, kwargs: Keywords) -> Any:
    name = origins.name_of(function)
    if isinstance(function, type) and not origins.framework_of(function) and _is_users_class(function):
        return _constructed(function, args, kwargs)
    if origins.module_of(function).startswith("gradmend.compiler."):
        return _by_library(function, args, kwargs)
    if (framework := origins.framework_of(function)) is not None:
        return external.call(function, framework, args, kwargs)
    if (result := objects.by_method("__call__", function, *args, **kwargs)) is not NotImplemented:
        return result
    if isinstance(receiver, np.ndarray) and name in _WRITING_METHODS:
        builder().ask_to_write(receiver)
    if isinstance(receiver, (np.ndarray, np.generic)) and holds_traced((args, kwargs)):
        return _by_library(getattr(asarray(receiver), name), args, kwargs)
    if isinstance(receiver, (dict, set, list)):
        return _container_method(function, receiver, args, kwargs)
    if isinstance(receiver, tuple) and name in ("_replace", "_asdict"):
        return function(*args, **kwargs)
    return _for_real(function, receiver, args, kwargs)


def _is_users_class(kind: type) -> bool:
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return True
    return dataclasses.is_dataclass(kind) or any(is_followed(each) for each in vars(kind).values() if callable(each))


def _constructed(kind: Any, args: Arguments, kwargs: Keywords) -> Any:
    if issubclass(kind, tuple):
        return kind(*args, **kwargs)
    if kind.__new__ is not object.__new__ or type(kind).__call__ is not type.__call__:
        raise Unsupported(f"objects of class {kind.__name__} cannot be made while compiling")
    objects.watched(getattr, kind, "__init__")
    made = objects.allocated_with_attributes(object.__new__(kind))
    if hasattr(kind, "__dataclass_fields__") and kind.__init__.__code__.co_filename.startswith("<"):
        _fill_fields(made, inspect.signature(kind).bind(*args, **kwargs).arguments)
    elif kind.__init__ is not object.__init__:
        call(kind.__init__, (made, *args), kwargs)
    return pools.admit(made)


def _fill_fields(made: Any, given: Keywords) -> None:
    """What a dataclass's generated `__init__` does."""
    put = objects.put_attribute if made.__dataclass_params__.frozen else objects.set_attribute
    for field in dataclasses.fields(made):
        if field.name in given or field.default is not dataclasses.MISSING:
            put(made, field.name, given.pop(field.name, field.default))
        elif field.default_factory is not dataclasses.MISSING:
            put(made, field.name, call(field.default_factory, (), {}))
    if hasattr(made, "__post_init__"):
        call(made.__post_init__, (), given)


def _container_method(method: Any, receiver: Any, args: Arguments, kwargs: Keywords) -> Any:
    name = method.__name__
    if args:
        tables.before_use(receiver, args[0], may_add=name not in _READING_METHODS)
    updates = isinstance(receiver, dict) and name == "update"
    if isinstance(receiver, list) and name in ("append", "extend"):
        args = args if name == "append" else (tuple(builder().call(list, *args)),)
    else:
        args = tuple(map(objects.up_to_date, args)) if updates else (*real(args[:1]), *args[1:])
    with nullcontext(objects.up_to_date(receiver)) if name in _READING_METHODS else objects.changing(receiver):
        result = method(*args, **kwargs)
    if name in ("values", "items") and id(receiver) in builder().attributes:
        builder().dict_views[id(result)] = (result, receiver)
    return (Listed(result) if isinstance(receiver, list) else allocated(result)) if name == "copy" else settled(result)


def _for_real(function: Any, receiver: Any, args: Arguments, kwargs: Keywords) -> Any:
    b, name, traced = builder(), origins.name_of(function), (*args, *kwargs.values())
    generator = generator_behind(function)
    if generator is None and origins.module_of(function).startswith("numpy.random") and receiver is None:
        if name in ("default_rng", "RandomState") and not holds_traced(args):
            is_seeded = bool(args) and isinstance(args[0], (int, np.integer))
            if is_seeded or not (any(args) or kwargs):
                return allocated(function(*args, **kwargs)) if is_seeded else function()
        generator = sys.modules["numpy.random"].mtrand._rand if name == "seed" else None
    if generator is not None:
        return draws.drawn(generator, function, args, kwargs)
    if not is_pure(function):
        raise Unsupported(f"`{name}` may have effects that compiled code would not repeat")
    try:
        args, kwargs = real(args), {key: real(value) for key, value in kwargs.items()}
    except NeedsValue as needed:
        needed.reason = f"`{name}` needs real values"
        if receiver is not None or origins.package_of(function) not in ("numpy", "scipy"):
            raise
        return outlining.pure_call(function, args, kwargs, needed)
    given = trees.leaves((receiver, args, kwargs))
    b.guards.is_repeatable &= all(isinstance(leaf, _PLAIN_DATA) or modeller_of(leaf) for leaf in given) and hasattr(
        function, "__name__"
    )
    if isinstance(receiver, np.ndarray):
        function = getattr(real(receiver), name)
    callbacks = (each for each in (*args, *kwargs.values()) if callable(each) and not isinstance(each, type))
    # `np.vectorize` only keeps its function, and the library runs the calls of what it returns.
    if function is not np.vectorize and any(map(is_followed, callbacks)):
        raise Unsupported(f"`{name}` calls back into the function's own code")
    try:
        with np.errstate(all="ignore"):
            result = function(*args, **kwargs)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        # It may be the function's own error, or a write to one of the read-only copies.
        raise Unsupported(f"`{name}` raises {type(error).__name__} while compiling: {error}") from None
    for original, copy in zip(traced, (*args, *kwargs.values()), strict=True):
        # What keeps the copy that it was given would miss later writes to the array itself.
        if holds_traced(original) and any(may_hold(result, a) for a in trees.leaves(copy) if type(a) is np.ndarray):
            for storage in storages_in(original):
                storage.has_escaped = True
    if hasattr(type(result), "__next__"):
        allocated(result)
    return adopted(result, (receiver, *args, *kwargs.values()))
