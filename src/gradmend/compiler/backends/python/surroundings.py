"""The globals, closures and attributes that a function reaches while it runs.

Traced values that the function stores there become plain again when it returns. A probe also undoes what it
changed, lists the tensors that other inputs might reach, and pins the bindings that a staged graph must keep.
"""

import dis
import random
import time
from collections.abc import Callable, Iterator
from functools import lru_cache
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from gradmend.compiler.frontend.source import nested_code

_MISSING = object()
# Bindings as of tracing: the owner (a function, for its globals and closure) and the value of each name.
Pinned = dict[int, tuple[Any, dict[str, Any]]]


class Names(NamedTuple):
    read: frozenset[str]
    stored: frozenset[str]


@lru_cache(maxsize=1024)
def names_in(code: CodeType) -> Names:
    """The globals, closure variables and attributes that code mentions, and those that it rebinds."""
    steps = [step for each in nested_code(code) for step in dis.get_instructions(each)]
    stores = ("STORE_GLOBAL", "STORE_ATTR", "DELETE_GLOBAL", "DELETE_ATTR")
    stored = {step.argval for step in steps if step.opname in stores}
    stored |= {step.argval for step in steps if step.opname == "STORE_DEREF" and step.argval in code.co_freevars}
    read = {name for each in nested_code(code) for name in each.co_names} | set(code.co_freevars)
    return Names(frozenset(read), frozenset(stored))


def _cells(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def bindings(function: FunctionType) -> dict[str, Any]:
    """The present value of each global and closure variable that `function` may read."""
    scope = function.__globals__
    found = {name: scope[name] for name in names_in(function.__code__).read if name in scope}
    found |= {name: _content(cell) for name, cell in _cells(function).items()}
    return {name: value for name, value in found.items() if value is not _MISSING}


def rebound(function: FunctionType, code: CodeType, values: dict[str, Any]) -> FunctionType:
    """`function` with other code, and with other values for some of its globals and closure variables."""
    cells = _cells(function)
    changed = {name: value for name, value in values.items() if name not in cells}
    scope = function.__globals__ | changed if changed else function.__globals__
    closure = tuple(CellType(values[name]) if name in values else cell for name, cell in cells.items())
    copy = FunctionType(code, scope, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__, copy.__qualname__ = function.__kwdefaults__, function.__qualname__
    return copy


def _rebind(function: FunctionType, name: str, value: Any) -> None:
    if name in function.__code__.co_freevars:
        _cells(function)[name].cell_contents = value
    else:
        function.__globals__[name] = value


class Surroundings:
    def __init__(self, packages: set[str], pinned: Pinned | None = None, patience: float | None = None) -> None:
        """`patience` makes this a probe, whose `while` loops get that many seconds."""
        self.packages = packages
        self.pinned = pinned or {}
        self.probing = patience is not None
        self._deadline = time.thread_time() + (patience or 0)
        self._functions: dict[int, FunctionType] = {}
        self._owners: dict[int, Any] = {}
        self._containers: dict[int, Any] = {}
        self._stored: dict[tuple[int, str], Any] = {}
        self._undo: list[Callable[[], Any]] = []

    def out_of_patience(self) -> bool:
        return self.probing and time.thread_time() > self._deadline

    def met_function(self, function: FunctionType) -> dict[str, Any]:
        """Returns the bindings that have changed since tracing, with their values then."""
        present = bindings(function)
        if id(function) not in self._functions:
            self._functions[id(function)] = function
            for name, value in present.items():
                self.met_value(value)
                if name in names_in(function.__code__).stored:
                    self._will_undo(_rebind, function, name, value)
        pinned = self.pinned.get(id(function), (None, {}))[1]
        return {name: value for name, value in pinned.items() if present.get(name, _MISSING) is not value}

    def met_owner(self, owner: Any) -> None:
        self._owners[id(owner)] = owner

    def met_value(self, value: Any) -> None:
        if not isinstance(value, _STATEFUL) or id(value) in self._containers:
            return
        self._containers[id(value)] = value
        if not self.probing:
            return
        if isinstance(value, list):
            self._will_undo(list.__setitem__, value, slice(None), list(value))
        elif isinstance(value, dict):
            self._will_undo(_refill, value, dict(value))
        elif isinstance(value, np.random.Generator):
            self._will_undo(setattr, value.bit_generator, "state", value.bit_generator.state)
        elif isinstance(value, np.random.RandomState):
            self._will_undo(value.set_state, value.get_state())
        elif type(value) is random.Random:
            self._will_undo(value.setstate, value.getstate())

    def met_memory(self, memory: np.ndarray) -> None:
        if self.probing and memory.flags.writeable:
            self._will_undo(np.copyto, memory, memory.copy())

    def before_store(self, owner: Any, name: str) -> None:
        if (id(owner), name) not in self._stored:
            self._stored[id(owner), name] = owner
            self._will_undo(_restore, owner, name, getattr(owner, "__dict__", {}).get(name, _MISSING))

    def _will_undo(self, action: Callable[..., Any], *args: Any) -> None:
        if self.probing:
            self._undo.append(lambda: action(*args))

    def leave(self, untraced: Callable[[Any], Any]) -> None:
        """`untraced` gives a value with nothing traced in it, which is the same object if there was nothing."""
        for (_, name), owner in self._stored.items():
            value = getattr(owner, "__dict__", {}).get(name)
            if (changed := untraced(value)) is not value:
                _restore(owner, name, changed)
        for function in self._functions.values():
            stored = names_in(function.__code__).stored
            for name, value in bindings(function).items() if stored else ():
                if name in stored and (changed := untraced(value)) is not value:
                    _rebind(function, name, changed)
        for container in self._containers.values():
            untraced(container)
        for undo in reversed(self._undo):
            undo()

    def _readable(self) -> Iterator[tuple[Any, dict[str, Any]]]:
        """Each function and object met, with what the code that ran could read from it and does not rebind."""
        names = [names_in(function.__code__) for function in self._functions.values()]
        read = frozenset().union(*(each.read for each in names)) - frozenset().union(*(each.stored for each in names))
        for function in self._functions.values():
            yield function, {name: value for name, value in bindings(function).items() if name in read}
        for owner in self._owners.values():
            if not isinstance(owner, (ModuleType, FunctionType)):
                yield owner, {name: value for name, value in getattr(owner, "__dict__", {}).items() if name in read}

    def pins(self) -> Pinned:
        return {id(owner): (owner, values) for owner, values in self._readable()}


_STATEFUL = (list, dict, np.random.Generator, np.random.RandomState, random.Random)


def _refill(table: dict[Any, Any], items: dict[Any, Any]) -> None:
    if table.keys() != items.keys() or any(table[key] is not value for key, value in items.items()):
        table.clear()
        table.update(items)


def _restore(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, type):
        delattr(owner, name) if value is _MISSING else setattr(owner, name, value)
    elif value is _MISSING:
        getattr(owner, "__dict__", {}).pop(name, None)
    else:
        owner.__dict__[name] = value
