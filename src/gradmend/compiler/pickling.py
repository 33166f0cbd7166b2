"""Lets an op be pickled, as a pool of workers or `torch.save` of a whole model needs."""

import sys
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

Function = Callable[..., Any]


def picklable(op: Function, fn: Function, remake: Callable[[Function], Function]) -> Function:
    """Pickle finds a function by its name. That is the op's after `@differentiable`, but `fn`'s after a plain call."""
    if isinstance(fn, FunctionType) and _named_as(fn) is not fn:
        op.__module__, op.__qualname__ = fn.__module__, fn.__qualname__
        return op
    return _Remade(op, fn, remake)


def _named_as(fn: Any) -> Any:
    found = sys.modules.get(getattr(fn, "__module__", None) or "")
    for name in getattr(fn, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found


class _Remade:
    """It passes for the function `op`, because Keras saves nothing else by name."""

    __slots__ = ("__dict__", "__weakref__", "_fn", "_op", "_remake")

    def __init__(self, op: Function, fn: Function, remake: Callable[[Function], Function]) -> None:
        self._op, self._fn, self._remake = op, fn, remake
        self.__dict__ = op.__dict__
        self.__dict__.update(__doc__=op.__doc__, __module__=op.__module__)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return FunctionType

    def __getattr__(self, name: str) -> Any:
        return getattr(self._op, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._op(*args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._fn.__qualname__ if _named_as(self._fn) is self else (self._remake, (self._fn,))

    def __repr__(self) -> str:
        return repr(self._op)
