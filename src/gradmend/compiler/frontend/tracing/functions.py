"""Calls to functions whose source is followed: the user's own, and those that they define on the way."""

from __future__ import annotations

import ast
import builtins
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from gradmend.compiler.errors import NeedsValue, Unsupported
from gradmend.compiler.frontend.bisections import with_bisections_mended
from gradmend.compiler.frontend.library import bracketing
from gradmend.compiler.frontend.source import Definition, definition_of
from gradmend.compiler.frontend.surface import Surface
from gradmend.compiler.frontend.tracing import definitions, exits
from gradmend.compiler.frontend.tracing import outside as places
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.definitions import kept_on
from gradmend.compiler.frontend.tracing.frames import Frame
from gradmend.compiler.frontend.tracing.objects import allocated
from gradmend.compiler.frontend.tracing.values import UNBOUND, settled
from gradmend.compiler.ir.sizes import Sym, Term, atoms, pinned

_DEEPEST = 40
# Each such call makes longer formulas of the sizes. With the batch size fixed they are plain numbers.
_MOST_SYMBOLIC_RECURSIONS = 24
_Kind = inspect.Parameter


@dataclass(eq=False)
class Closure:
    node: Definition
    defaults: tuple[Any, ...]
    keyword_defaults: Mapping[str, Any]
    # The frame that defined it, or else the real function that it stands for.
    parent: Frame | None = None
    function: Any = None
    _is_lazy = True

    @classmethod
    def of(cls, function: FunctionType) -> Closure:
        node = kept_on(definition_of(function.__code__), "mended", _mended)
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            builder().guards.watch(getattr, function, name, getattr(function, name))
        return cls(node, function.__defaults__ or (), function.__kwdefaults__ or {}, function=function)

    def real(self) -> Any:
        raise NeedsValue("a local function is passed to code that cannot be followed")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kept_on(self.node, "is generator", definitions.is_generator):
            return Stream(self, args, kwargs)
        return self.run(args, kwargs)

    def run(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], on_yield: Any = None, may_be_left: bool = False
    ) -> Any:
        b = builder()
        if len(b.open_calls) > _DEEPEST:
            raise Unsupported("the function calls itself to a depth that depends on the data, or is too great")
        if any(map(_has_nested_size, args)) and self.node in b.open_calls:
            b.recursions += 1
            if b.recursions > _MOST_SYMBOLIC_RECURSIONS:
                raise NeedsValue("the function calls itself on ever smaller parts of the batch")
        b.open_calls.append(self.node)
        with b.within(self.node):
            frame = self._frame(args, kwargs)
            frame.on_yield, frame.may_be_left = on_yield, may_be_left
            b.run_block(kept_on(self.node, "body", definitions.body_of), frame)
            result = frame.read(exits.RESULT)
        b.open_calls.pop()
        return result

    def _frame(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Frame:
        frame = Frame(None, self.parent, kept_on(self.node, "own", definitions.own_names))
        if (function := self.function) is not None:
            frame.file = function.__code__.co_filename
            frame.is_users = not function.__globals__.get("__name__", "").startswith("gradmend.")
            frame.function = function
            scopes = function.__code__.co_qualname.split(".")[:-1]
            classes = [
                name for name, after in zip(scopes, [*scopes[1:], ""], strict=False) if "<locals>" not in (name, after)
            ]
            frame.class_name = classes[-1] if classes else None
            frame.receiver = args[0] if args else None
        frame.shared_updates = kept_on(self.node, "shared", definitions.shared_updates)
        exits.begin_call(frame)
        frame.entries.update(self._bound(args, kwargs))
        return frame

    def _bound(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        spec = self.node.args
        positional = [each.arg for each in (*spec.posonlyargs, *spec.args)]
        if len(args) == len(positional) and not (kwargs or spec.vararg or spec.kwarg or spec.kwonlyargs):
            return dict(zip(positional, map(settled, args), strict=True))
        defaults = {**dict(zip(reversed(positional), reversed(self.defaults), strict=False)), **self.keyword_defaults}
        parameters = [_Kind(name, kind, default=defaults.get(name, _Kind.empty)) for name, kind in _parameters(spec)]
        bound = inspect.Signature(parameters).bind(*args, **kwargs)
        bound.apply_defaults()
        if spec.kwarg:
            allocated(bound.arguments[spec.kwarg.arg])
        return {name: settled(value) for name, value in bound.arguments.items()}


def _mended(node: Definition) -> Definition:
    return with_bisections_mended(node, lambda name: ast.Constant(getattr(bracketing, name)))


def _has_nested_size(argument: Any) -> bool:
    dims = argument.shape if isinstance(argument, Surface) else (argument,) if isinstance(argument, Sym) else ()
    return any(isinstance(atom, Term) for dim in dims if pinned(dim) is not None for atom in atoms(dim))


def _parameters(spec: ast.arguments) -> Iterator[tuple[str, Any]]:
    yield from ((each.arg, _Kind.POSITIONAL_ONLY) for each in spec.posonlyargs)
    yield from ((each.arg, _Kind.POSITIONAL_OR_KEYWORD) for each in spec.args)
    yield from [(spec.vararg.arg, _Kind.VAR_POSITIONAL)] if spec.vararg else []
    yield from ((each.arg, _Kind.KEYWORD_ONLY) for each in spec.kwonlyargs)
    yield from [(spec.kwarg.arg, _Kind.VAR_KEYWORD)] if spec.kwarg else []


def _outside(function: FunctionType, name: str) -> Any:
    if name in function.__code__.co_freevars:
        return (function.__closure__ or ())[function.__code__.co_freevars.index(name)].cell_contents
    if name in function.__globals__:
        return function.__globals__[name]
    if name not in vars(builtins):
        raise NameError(f"name '{name}' is not defined")
    return vars(builtins)[name]


def _rebind(function: FunctionType, name: str, value: Any) -> None:
    if name in function.__code__.co_freevars:
        _scope_of(function, name).cell_contents = value
    else:
        function.__globals__[name] = value


def _scope_of(function: FunctionType, name: str) -> Any:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    return cells.get(name, function.__globals__)


def assign_outside(frame: Frame, name: str, value: Any) -> None:
    function = frame.function

    def read(*_: Any) -> Any:
        is_bound = name in function.__code__.co_freevars or name in function.__globals__
        return _outside(function, name) if is_bound else UNBOUND

    place = places.Place(_scope_of(function, name), name, read, lambda _, __, new: _rebind(function, name, new))
    places.assign(place, value)


def outside(frame: Frame, name: str) -> Any:
    """A name that no frame owns: one of the real function's closure, globals or builtins."""
    if builder().changes.places and places.is_variable(scope := _scope_of(frame.function, name), name):
        return places.read(scope, name)
    return builder().guards.watch(_outside, frame.function, name, _outside(frame.function, name))


class Stream:
    """A generator. It runs when it is consumed, and hands each item to the consumer from inside its own loops."""

    _is_lazy = True

    def __init__(self, closure: Closure, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.closure, self.args, self.kwargs = closure, args, kwargs
        self.home = builder().region
        self.is_spent = False

    def feed(self, consumer: Callable[[Any], Any], may_stop: bool) -> None:
        """The consumer says whether it has had enough."""
        if self.is_spent or builder().region is not self.home:
            raise Unsupported("a generator is consumed more than once")
        self.is_spent = True
        self.closure.run(self.args, self.kwargs, consumer, may_stop)

    def real(self) -> Any:
        from gradmend.compiler.frontend.tracing.objects import real

        return iter(real(builder().call(list, self)))
