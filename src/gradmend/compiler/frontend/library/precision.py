"""The precision that a function of NumPy or SciPy works in, where that is not just its operands' promotion.

Each policy wraps an implementation. Register it with `Namespace.under`, so that the library's own calls and the
frameworks' translations get the bare function.
"""

from functools import partial, wraps
from inspect import signature
from typing import Any

import numpy as np

from gradmend.compiler.frontend.dtypes import defaulting_to, real_type
from gradmend.compiler.frontend.library.registry import Implementation, Policy
from gradmend.compiler.frontend.library.values import common_dtype, doubles, in_precision, operand
from gradmend.compiler.frontend.surface import mapped_arrays
from gradmend.compiler.ir.types import DType


def _floats_in(dtype: DType, x: Any) -> Any:
    return in_precision(x, dtype) if x.dtype.kind in "fc" else x


def _widened(value: Any) -> Any:
    if hasattr(value, "_as_array") or isinstance(value, (np.ndarray, np.floating)):
        value = operand(value) if getattr(value, "dtype", np.dtype(float)).kind in "fc" else value
    return mapped_arrays(lambda x: doubles(x) if x.dtype.kind in "fc" and not x.weak else x, value)


def in_double(function: Implementation) -> Implementation:
    """Arguments and results are of double precision."""

    @wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*map(_widened, args), **{name: _widened(value) for name, value in kwargs.items()})

    return call


def _typed_by(positions: tuple[int, ...], is_double_inside: bool, function: Implementation) -> Implementation:
    names, inner = list(signature(function).parameters), in_double(function) if is_double_inside else function

    @wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        given = [args[at] if at < len(args) else kwargs.get(names[at]) for at in positions if at < len(names)]
        dtype = real_type(common_dtype(*(operand(x) for x in given if x is not None), 0.0))
        with defaulting_to(None if is_double_inside or dtype == np.float64 else dtype):
            result = inner(*args, **kwargs)
        return mapped_arrays(partial(_floats_in, dtype), result)

    return call


def like(*positions: int) -> Policy:
    """It works in the precision of the arguments at `positions`, which the library's own constants do not widen."""
    return partial(_typed_by, positions, False)


def rounded_to(*positions: int) -> Policy:
    """It works in double precision, and rounds its results to that of the arguments at `positions`."""
    return partial(_typed_by, positions, True)
