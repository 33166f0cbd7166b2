"""The builtins that cannot take a traced value as they are."""

import copy
import functools
import heapq
import itertools
import statistics
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from gradmend.compiler import trees
from gradmend.compiler.backends.python import foreign, hooks
from gradmend.compiler.backends.python.array import Recorded
from gradmend.compiler.backends.python.files import is_stream
from gradmend.compiler.backends.python.foreign import Sealed
from gradmend.compiler.backends.python.recorder import arrays_in, current, plain
from gradmend.compiler.backends.python.text import Spelt, joined, sources
from gradmend.compiler.frontend import library, origins
from gradmend.compiler.journal import journal

Function = Callable[..., Any]


def _float(value: Any = 0.0, /) -> Any:
    if isinstance(value, (Spelt, Sealed)):
        value = foreign.call(current(), float, (value,), {})
    if type(value) is not Recorded or not value._differentiated:
        return float(plain(value))
    float(value._plain())  # NumPy's own error, for an array that is no single number.
    return value.item()


def _complex(real: Any = 0.0, imag: Any = None) -> Any:
    if isinstance(real, Spelt):
        return foreign.call(current(), complex, (real,), {})
    if not any(type(part) in (Recorded, library.Complex) for part in (real, imag)):
        return complex(real) if imag is None else complex(real, imag)
    return real + 1j * (0.0 if imag is None else imag)


def _like(value: Any) -> Any:
    """An object of the class that the undecorated function would have had."""
    if type(value) is Sealed:
        return value._sealed
    if type(value) not in (Recorded, library.Complex):
        return plain(value)
    if value.dialect is not None:
        return value.dialect.specimen()
    return np.empty(0) if value.shape else plain(value)


def _type(*args: Any, **kwargs: Any) -> Any:
    return type(*map(_like, args), **kwargs)


def _print(*args: Any, **kwargs: Any) -> None:
    recorder, stream = current(), _like(kwargs.pop("file", None))
    start, leaves = len(recorder.tape.spelt), trees.leaves(args)
    is_shown = stream in (None, sys.stdout, sys.stderr)
    if not (is_shown and recorder.surroundings.probing) and journal().is_new_report():
        print(*(trees.sparing(plain, arg) for arg in args), file=stream, **kwargs)
    if is_stream(stream):
        homes = [*(array._home() for array in arrays_in(leaves)), *sources(recorder.tape, leaves)]
        recorder.files.wrote(stream, joined(recorder.tape, [*homes, *recorder.tape.spelt[start:]]))


def _getattr(owner: Any, name: str, *default: Any) -> Any:
    try:
        return hooks.attribute(owner, name)
    except AttributeError:
        if default:
            return default[0]
        raise


def _reducing(function: Function) -> Function:
    """A builtin that does arithmetic on the items of a container, which it loads out of the hooks' sight."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if "key" in kwargs:
            kwargs["key"] = kwargs["key"] and hooks.callee(kwargs["key"])
        if args and (len(args) == 1 or function not in (min, max)):
            args = (map(hooks.see, args[0]), *args[1:])
        return function(*args, **kwargs)

    return call


def _calling_back(function: Function) -> Function:
    def seeing(callback: Function) -> Function:
        seen = functools.partial(hooks.as_code, eval) if callback is eval else hooks.see
        return lambda *args: hooks.see(hooks.callee(callback)(*map(seen, args)))

    def given(value: Any) -> Any:
        return seeing(value) if callable(value) else value

    return lambda *args, **kwargs: function(*map(given, args), **{name: given(each) for name, each in kwargs.items()})


def _deepcopy(value: Any, memo: dict[int, Any] | None = None) -> Any:
    """An object may hold a real array whose differentiated values only its stand-in knows of."""
    memo = {} if memo is None else memo
    for key, (_, traced) in current().stand_ins.items():
        if type(traced) is Recorded and traced._differentiated and key not in memo:
            memo[key] = traced._copied()
    return copy.deepcopy(trees.sparing(hooks.see, value), memo)


def _ndenumerate(arr: Any) -> Iterator[tuple[tuple[int, ...], Any]]:
    array = library.asarray(arr) if arrays_in(hooks.see_all(arr)) else np.asarray(arr)
    return ((index, array[index]) for index in np.ndindex(array.shape))


def _mean(values: Iterable[Any]) -> Any:
    items = list(map(hooks.see, values))
    return sum(items) / len(items) if any(type(item) is Recorded for item in items) else statistics.mean(items)


_CALLING_BACK = (
    map,
    filter,
    functools.reduce,
    itertools.accumulate,
    itertools.starmap,
    heapq.nsmallest,
    heapq.nlargest,
)
_MAKING_TEXT = (str, repr, ascii, format)
_REPLACEMENTS: dict[Any, Function] = {
    float: _float,
    complex: _complex,
    abs: hooks.unary(abs, "__abs__"),
    type: _type,
    print: _print,
    getattr: _getattr,
    setattr: lambda owner, name, value: hooks.Attributes(owner).__setitem__(name, value),
    isinstance: lambda value, classes: isinstance(_like(value), classes),
    np.isscalar: lambda value: np.isscalar(_like(value)),
    copy.deepcopy: _deepcopy,
    statistics.mean: _mean,
    np.ndenumerate: _ndenumerate,
    **{function: _reducing(function) for function in (sum, min, max, sorted)},
    **{function: _calling_back(function) for function in _CALLING_BACK},
}
_BY_IDENTITY = {id(function): replacement for function, replacement in _REPLACEMENTS.items()}
BUILTINS = {function.__name__: function for function in (float, complex, print, isinstance, sum, min, max, sorted, map)}


def replacement(function: Any) -> Function | None:
    if function is not print and origins.is_reporter(function) and current().surroundings.probing:
        # A probe's values are made up.
        return lambda *args, **kwargs: None
    if isinstance(getattr(function, "__self__", None), list) and function.__name__ == "sort":
        return _calling_back(function)
    if any(function is each for each in _MAKING_TEXT) or getattr(function, "__objclass__", None) in (str, bytes):
        return hooks.making_text(function)
    return _BY_IDENTITY.get(id(function))
