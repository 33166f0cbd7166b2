"""What rewritten code calls. Through these, the user's code never holds a bare tensor or a real array of numbers."""

import operator
import random
from collections.abc import Callable
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from gradmend import frameworks
from gradmend.compiler import trees
from gradmend.compiler.backends.python import text
from gradmend.compiler.backends.python.array import WAY_OUT, Recorded
from gradmend.compiler.backends.python.recorder import Recorder, arrays_in, is_numeric, plain
from gradmend.compiler.frontend import library, origins
from gradmend.compiler.frontend.dialect import stays_tensor
from gradmend.compiler.frontend.engine import running_engine
from gradmend.compiler.frontend.library import bracketing as bracketing
from gradmend.compiler.frontend.library.tensors import dtype_of
from gradmend.compiler.frontend.models import Model, lifted, modeller_of
from gradmend.compiler.state import Number

_PLAIN = frozenset(
    {int, float, bool, complex, str, bytes, type(None), tuple, list, dict, set, range, slice, type, ModuleType}
    | {FunctionType, type(len), np.ufunc, np.float64, np.float32, np.int64, np.bool_, np.dtype, type(...)}
)
_CONTAINERS = (tuple, list, dict)
_HAVE_OPERATORS = (np.ndarray, *_CONTAINERS)


def _recorder() -> Recorder | None:
    current = running_engine()
    return current if type(current) is Recorder else None


def see(value: Any) -> Any:
    """What the user's code gets for a value that it loads."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    recorder: Any = running_engine()
    if type(recorder) is not Recorder:
        return _outside(value)
    if kind is Recorded:
        if value._tape is not recorder.tape:
            return see(value._leaving())
        # A scalar that is not differentiated is best off as itself: it can be hashed, and index a list.
        return value if value._slot or value._view is not None or stays_tensor(value) else value._plain()
    return value if kind in recorder.plain_types else _first_sight(recorder, value)


def _outside(value: Any) -> Any:
    """A function defined in rewritten code can be called when nothing is recording."""
    if type(value) in (Recorded, library.Complex):
        for part in arrays_in(value):
            part._leaving()
        return plain(value)
    return value


def _first_sight(recorder: Recorder, value: Any) -> Any:
    if id(value) in recorder.stand_ins:
        seen = recorder.stand_ins[id(value)][1]
        return recorder.holders[id(value)]() if seen is value else seen
    if is_numeric(value):
        array = recorder.adopt(value)
        recorder.stand_ins[id(value)] = (value, array)
        return array
    if type(value) is Number:
        return see(recorder.lift(value))
    if value is np.r_ or value is np.c_ or value is np.mgrid or value is np.ogrid:
        return _Indexer(value)
    if frameworks.owner(value):
        return recorder.tensor(value)
    if isinstance(value, (np.random.Generator, np.random.RandomState, random.Random)):
        recorder.surroundings.met_value(value)
    elif isinstance(value, np.ndarray):
        if recorder.is_differentiated_memory(value):
            kind = type(value).__name__
            raise recorder.refuse(f"this {kind} shares its memory with a differentiated array. Use a plain ndarray.")
    elif not any(type(real) is type(value) for real in _foreign(recorder)):
        recorder.plain_types.add(type(value))
    return value


class _Indexer:
    """`np.r_` and its like, which are called with square brackets."""

    def __init__(self, real: Any) -> None:
        self.real = real

    def __getitem__(self, key: Any) -> Any:
        return callee(self.real.__getitem__)(key)


def _foreign(recorder: Recorder) -> list[Any]:
    return [real for real, _ in recorder.stand_ins.values() if type(real) is not np.ndarray]


def see_all(tree: Any) -> Any:
    return trees.mapped(see, tree)


def attribute(owner: Any, name: str) -> Any:
    kind = type(owner)
    if kind is Recorded:
        return _of_array(owner, name)
    recorder = _recorder()
    if recorder is None or kind in _CONTAINERS:
        return getattr(owner, name)
    surroundings = recorder.surroundings
    if kind is not ModuleType:
        surroundings.met_owner(owner, name)
        pinned = surroundings.pinned.get(id(owner))
        if pinned and name in pinned[1] and kind is not FunctionType:
            return see(pinned[1][name])
    described = getattr(kind, name, None)
    value = recorder.resolve(described)(owner) if type(described) is property else getattr(owner, name)
    if id(owner) not in surroundings.allocated:
        surroundings.met_value(value)
    if is_numeric(value) and modeller_of(owner) is not None:
        # A sparse matrix or a spline would not see the gradient of what is written to its arrays.
        recorder.watch(recorder, type(owner), owner, arrays_in(see(value)))
    return see(value)


def _of_array(array: Recorded, name: str) -> Any:
    """An array that is not differentiated has all of NumPy's attributes, not only those that have a derivative."""
    try:
        return dtype_of(array) if name == "dtype" else getattr(array, name)
    except AttributeError:
        recorder = _recorder()
        if recorder is None or not hasattr(float if array.weak else np.ndarray, name):
            raise
    if name in ("ctypes", "data") and array.kind == "float":
        raise recorder.refuse(f"the memory of a traced array cannot be handed out. {WAY_OUT}")
    if name in ("flags", "itemsize", "nbytes", "is_integer"):
        return getattr(array._plain(), name)
    return see(getattr(array._leaving() if array._differentiated else recorder.expose(array, True), name))


class Attributes:
    """`Attributes(owner)[name]` stands for `owner.name` where that is assigned or deleted."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def __getitem__(self, name: str) -> Any:
        return attribute(self.owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        recorder = _recorder()
        if recorder and type(self.owner) is Recorded and name == "shape":
            vars(self.owner).update(vars(self.owner.reshape(value)))
            return
        if recorder and type(self.owner) is not Recorded:
            recorder.surroundings.before_store(self.owner, name)
            if name in getattr(self.owner, "_buffers", ()):
                # PyTorch takes only tensors for a buffer. This hides it until the op has made one.
                vars(self.owner)[name] = value
                return
        setattr(self.owner, name, value)

    def __delitem__(self, name: str) -> None:
        delattr(self.owner, name)


class _Items:
    def __init__(self, container: Any) -> None:
        self.container = container

    def __getitem__(self, key: Any) -> Any:
        item = self.container[key]
        if type(self.container) is Recorded:
            # The item is written back, which makes every dialect agree with NumPy.
            item = item._in_dialect(None) if item.shape else item._copied()
        return see(item)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.container[key] = value
        if (recorder := _recorder()) and recorder.tape.spelt and text.sources(recorder.tape, trees.leaves(value)):
            recorder.given_text(recorder, self.container)


def items(container: Any) -> Any:
    """For `container[key] = ...`, and for `container[key] += ...`, which loads an item too."""
    return container if type(container) is Recorded and container.dialect is None else _Items(container)


def callee(function: Any) -> Callable[..., Any]:
    recorder: Any = running_engine()
    resolved: Callable[..., Any] = recorder.resolve(function) if type(recorder) is Recorder else function
    return resolved


def operated(name: str, left: Any, right: Any) -> Any:
    """The operator that `operator` calls `name`, with the special methods of the user's own classes followed."""
    for owner, method, other in ((left, f"__{name}__", right), (right, f"__r{name}__", left)):
        if _is_users_method(owner, method):
            if (result := callee(getattr(owner, method))(other)) is not NotImplemented:
                return result
        elif isinstance(owner, _HAVE_OPERATORS) or name == "getitem":
            break
    return getattr(operator, name)(lifted(left) if is_differentiated(right) else left, right)


def is_differentiated(value: Any) -> bool:
    return isinstance(value, Model) or any(array._differentiated for array in arrays_in(value))


def _is_users_method(owner: Any, name: str) -> bool:
    return type(owner) is not Recorded and origins.is_users(getattr(type(owner), name, None))


def unary(function: Callable[[Any], Any], name: str) -> Callable[[Any], Any]:
    return lambda value: callee(getattr(value, name))() if _is_users_method(value, name) else function(value)


negated = unary(operator.neg, "__neg__")


def modulo(left: Any, right: Any) -> Any:
    return making_text(operator.mod)(left, right) if isinstance(left, (str, bytes)) else left % right


def making_text(function: Callable[..., Any]) -> Callable[..., Any]:
    recorder = _recorder()
    tape = recorder.tape if recorder else None
    carrying: Callable[..., Any] = text.carrying(tape, function, partial(trees.sparing, plain))
    return carrying


def pieces_spelt() -> int:
    recorder = _recorder()
    return len(recorder.tape.spelt) if recorder else 0


def formatted(start: int, result: str) -> Any:
    """An f-string. `start` is what `pieces_spelt` gave before it was evaluated."""
    recorder = _recorder()
    return text.spelt(recorder.tape, recorder.tape.spelt[start:], result) if recorder else result


def as_code(function: Any, source: Any) -> Any:
    """An argument of `function`. The numbers in text that `eval` or `exec` runs are beyond any tracing."""
    recorder = _recorder()
    if (function is eval or function is exec) and recorder and text.sources(recorder.tape, [source]):
        raise recorder.refuse(f"{text.PARSED}. {WAY_OUT}")
    return source


class ProbeTimeout(BaseException):
    """Not an `Exception`, so that the user's own `except` lets it pass."""


def another_round() -> None:
    """A `while` loop may never end on the made-up values of a probe."""
    recorder = _recorder()
    if recorder and recorder.surroundings.out_of_patience():
        raise ProbeTimeout("a `while` loop did not end")
