"""What every ufunc accepts beside its operands: `out=`, `where=` and `dtype=`."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.library.indexing import deliver
from gradmend.compiler.frontend.library.registry import F, Implementation, Namespace, numpy, only
from gradmend.compiler.frontend.library.values import cast, select

# NumPy's name -> the bare function, which takes the operands alone and returns a fresh array.
UFUNCS: dict[str, Implementation] = {}


def with_options(function: Implementation, name: str, arity: int) -> Implementation:
    @wraps(function)
    def call(*args: Any, out: Any = None, where: Any = True, dtype: Any = None, **others: Any) -> Any:
        casting = others.pop("casting", "same_kind")
        only(f"{name}: order", others.pop("order", "K"), "K", "C")
        if others or len(args) not in (arity, arity + 1):
            raise Unsupported(f"this form of {name} is not supported")
        if len(args) > arity:
            *operands, out = args
            args = tuple(operands)
        result = function(*args) if dtype is None else function(*(cast(x, dtype) for x in args))
        if out is not None:
            return deliver(result, out, where, casting)
        # NumPy leaves the other elements unset.
        return result if where is True else select(where, result, False)

    call.checks_options = True  # type: ignore[attr-defined]
    return call


def ufunc(names: str = "", arity: int | None = None, space: Namespace = numpy) -> Callable[[F], F]:
    """Registers a function of its operands as a ufunc."""

    def register(function: F) -> F:
        for name in (names or function.__name__.rstrip("_")).split():
            space(name)(with_options(function, name, arity or function.__code__.co_argcount))
            if space is numpy:
                UFUNCS[name] = function
        return function

    return register
