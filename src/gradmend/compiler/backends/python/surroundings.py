"""The globals, closures and attributes that a function reaches while it runs.

It knows where the function may have stored traced values. A probe also undoes what it
changed, lists the tensors that other inputs might reach, and pins the bindings that a staged graph must keep.
"""

import dis
import random
import time
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from gradmend.compiler.frontend.source import nested_code

MISSING = object()
# Bindings as of tracing: the owner (a function, for its globals and closure) and the value of each name.
Pinned = dict[int, tuple[Any, dict[str, Any]]]


class Place(NamedTuple):
    """An attribute, a global or a closure's variable."""

    owner: Any
    name: str
    value: Any
    put: Callable[[Any], None]
    old: Any
    was_read: bool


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
        return MISSING


def bindings(function: FunctionType) -> dict[str, Any]:
    """The present value of each global and closure variable that `function` may read."""
    scope = function.__globals__
    found = {name: scope[name] for name in names_in(function.__code__).read if name in scope}
    found |= {name: _content(cell) for name, cell in _cells(function).items()}
    return {name: value for name, value in found.items() if value is not MISSING}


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
        self._stored: dict[tuple[int, str], tuple[Any, Any]] = {}
        self._undo: list[Callable[[], Any]] = []
        # The objects that the function made, by id.
        self.allocated: dict[int, Any] = {}
        self._read: set[tuple[int, str]] = set()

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
        return {name: value for name, value in pinned.items() if present.get(name, MISSING) is not value}

    def made(self, instance: Any) -> Any:
        return self.allocated.setdefault(id(instance), instance)

    def met_owner(self, owner: Any, name: str) -> None:
        self._owners[id(owner)] = owner
        if (id(owner), name) not in self._stored:
            self._read.add((id(owner), name))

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
            old = own_attribute(owner, name)
            self._stored[id(owner), name] = (owner, old)
            self._will_undo(set_own_attribute, owner, name, old)

    def _will_undo(self, action: Callable[..., Any], *args: Any) -> None:
        if self.probing:
            self._undo.append(lambda: action(*args))

    def places(self) -> Iterator[Place]:
        """Wherever the function may have stored something. A setter may have assigned any attribute of its object."""
        for owner in {id(owner): owner for owner, _ in self._stored.values()}.values():
            for name in [*getattr(owner, "__dict__", ()), *getattr(owner, "__slots__", ())]:
                old = self._stored.get((id(owner), name), (None, MISSING))[1]
                was_read = (id(owner), name) in self._read
                yield Place(
                    owner, name, own_attribute(owner, name), partial(set_own_attribute, owner, name), old, was_read
                )
        for function in self._functions.values():
            stored = names_in(function.__code__).stored
            for name, value in bindings(function).items() if stored else ():
                if name in stored:
                    yield Place(function, name, value, partial(_rebind, function, name), MISSING, True)

    def containers(self) -> list[Any]:
        return [each for each in self._containers.values() if isinstance(each, (list, dict))]

    def undo(self) -> None:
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


def own_attribute(owner: Any, name: str) -> Any:
    is_slot = isinstance(getattr(type(owner), name, None), MemberDescriptorType)
    return getattr(owner, name, MISSING) if is_slot else getattr(owner, "__dict__", {}).get(name, MISSING)


def set_own_attribute(owner: Any, name: str, value: Any) -> None:
    """Past any property or `__setattr__`."""
    if isinstance(owner, type) or isinstance(getattr(type(owner), name, None), MemberDescriptorType):
        base: Any = type if isinstance(owner, type) else object
        base.__delattr__(owner, name) if value is MISSING else base.__setattr__(owner, name, value)
    elif value is MISSING:
        getattr(owner, "__dict__", {}).pop(name, None)
    else:
        owner.__dict__[name] = value
