"""What every ufunc accepts beside its operands: `out=`, `where=` and `dtype=`."""

from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from typing import Any

import numpy as np

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.dtypes import default_float, defaulting_to, real_type
from gradmend.compiler.frontend.library.indexing import deliver
from gradmend.compiler.frontend.library.registry import F, Implementation, Namespace, numpy, only
from gradmend.compiler.frontend.library.values import cast, common_dtype, in_precision, operand, select
from gradmend.compiler.frontend.surface import Surface, in_dialect
from gradmend.compiler.ir.types import FLOAT32, FLOAT64, held_as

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
        args = in_dialect(None, args)
        result = function(*args) if dtype is None else function(*(cast(x, dtype) for x in args))
        if out is not None:
            return deliver(result, out, where, casting)
        # NumPy leaves the other elements unset.
        return result if where is True else select(where, result, False)

    call.checks_options = True  # type: ignore[attr-defined]
    return call


@cache
def _loop_types(module: str, name: str, given: tuple[Any, ...]) -> tuple[np.dtype[Any], ...]:
    """The dtypes of the real ufunc's operands and result. Empty where it is no ufunc, or takes no such operands."""
    real = getattr(import_module(module), name, None)
    try:
        return real.resolve_dtypes((*given, None)) if isinstance(real, np.ufunc) and real.nout == 1 else ()
    except TypeError:
        return ()


def _given_type(x: Any) -> Any:
    if isinstance(x, Surface):
        return {"i": int, "f": float, "c": complex}.get(x.dtype.kind, x.dtype) if x.weak else x.dtype
    return np.dtype(bool) if type(x) is bool else type(x)


def in_its_precision(function: Implementation, module: str, name: str) -> Implementation:
    """`function`, with operands and result of the precision that the real ufunc gives them."""

    @wraps(function)
    def call(*args: Any) -> Any:
        operands = [operand(x) for x in args]
        *inputs, output = _loop_types(module, name, tuple(map(_given_type, operands))) or (FLOAT64,)
        if not inputs or inputs[0].kind not in "fc":
            return function(*operands)
        common = common_dtype(*operands)
        if default_float() is not None:
            common = common_dtype(*operands, 0.0)
            kinds = {"f": real_type(common), "c": np.result_type(common, np.complex64)}
            *inputs, output = (kinds.get(each.kind, each) for each in (*inputs, output))

        def prepared(x: Any, dtype: np.dtype[Any]) -> Any:
            if dtype.kind not in "fc" or (real_type(dtype) == FLOAT64 and not isinstance(x, Surface)):
                return x
            # Half precision is computed in single, and rounded once.
            x = in_precision(x, common if dtype == common else dtype)
            return in_precision(x, held_as(real_type(dtype)))

        # The constants in a formula must not widen it.
        with defaulting_to(None if real_type(inputs[0]) == FLOAT64 else FLOAT32):
            result = function(*map(prepared, operands, inputs))
        return in_precision(result, common if output == common else output) if output.kind in "fc" else result

    return call


def ufunc(names: str = "", arity: int | None = None, space: Namespace = numpy) -> Callable[[F], F]:
    """Registers a function of its operands as a ufunc."""

    def register(function: F) -> F:
        for name in (names or function.__name__.rstrip("_")).split():
            typed = in_its_precision(function, space.modules[0], name)
            space(name)(with_options(typed, name, arity or function.__code__.co_argcount))
            if space is numpy:
                UFUNCS[name] = typed
        return function

    return register
