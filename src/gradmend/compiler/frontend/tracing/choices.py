"""Tables of Python objects that are looked up by something known only at run time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gradmend.compiler.frontend.tracing.branches import Truth, choose
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.facts import CannotRoll, Unusable
from gradmend.compiler.frontend.tracing.open_loop import SHORT

# Each value, with the condition on which it is the one. Exactly one holds.
Cases = Sequence[tuple[Truth, Any]]


@dataclass(eq=False)
class Callee(Unusable):
    """One of several functions. It can only be called."""

    cases: Cases

    def present(self) -> Any:
        raise CannotRoll("which function a variable holds depends on the data or the iteration")

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return _first_of(self.cases, lambda function: builder().caller(function, args, kwargs))


def _first_of(cases: Cases, use: Callable[[Any], Any]) -> Any:
    (condition, value), *others = cases
    with builder().within(len(others)):
        return choose(condition, lambda: use(value), lambda: _first_of(others, use)) if others else use(value)


def are_functions(values: Sequence[Any]) -> bool:
    """Whether it holds a few functions and nothing else. A list's own items are a placeholder once it is in buffers."""
    items = list.__getitem__(values, slice(SHORT + 1)) if isinstance(values, list) else values
    return 0 < len(items) <= SHORT and all(callable(each) and not isinstance(each, type) for each in items)


def chosen(cases: Cases) -> Any:
    return Callee(cases) if are_functions([value for _, value in cases]) else _first_of(cases, lambda value: value)
