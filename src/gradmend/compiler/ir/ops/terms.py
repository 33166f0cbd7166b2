"""The namespace that the table's derivatives are written against, over any kind of value."""

from collections.abc import Callable
from typing import Any


class Namespace:
    def __init__(self, apply: Callable[..., Any], number: Callable[[float], Any]) -> None:
        """`apply(name, *values)` is an elementwise primitive, and `number` makes a constant."""
        self.apply = apply
        self.number = number

    def evaluate(self, rule: Callable[..., Any], *values: Any) -> Any:
        return self._value(rule(self, *(_Term(self, value) for value in values)))

    def _value(self, x: Any) -> Any:
        return x.value if isinstance(x, _Term) else self.number(x)

    def __getattr__(self, name: str) -> Callable[..., "_Term"]:
        return lambda *operands: _Term(self, self.apply(name, *map(self._value, operands)))


def _operator(name: str, swapped: bool = False) -> Callable[..., "_Term"]:
    return lambda *terms: getattr(terms[0].m, name)(*terms[:: -1 if swapped else 1])


class _Term:
    def __init__(self, m: Namespace, value: Any) -> None:
        self.m = m
        self.value = value

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __neg__ = _operator("negative")
