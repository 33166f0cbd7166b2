"""SciPy's functions that are linear in one array and work along one axis.

SciPy itself is run on the unit vectors, which gives the function's matrix with every option honoured.
"""

from collections.abc import Callable
from importlib import import_module
from inspect import signature
from typing import Any

import numpy as np

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.library.registry import Namespace, only
from gradmend.compiler.frontend.library.shapes import moveaxis
from gradmend.compiler.frontend.library.values import Traced, floats, in_precision, is_plain, needed

LONGEST = 4096


def constant(value: Any, name: str) -> Any:
    """An argument as SciPy can read it."""
    if is_plain(value):
        return value
    if isinstance(value, (list, tuple)):
        return type(value)(constant(each, name) for each in value)
    return needed(value, f"`{name}`")[()]


def through_matrix(function: Callable[[np.ndarray], np.ndarray], x: Any, axis: Any) -> Traced:
    """`function` is given a matrix, and is affine along its last axis."""
    x = moveaxis(floats(x), axis, -1)
    size = x.shape[-1].__index__()
    if size > LONGEST:
        raise Unsupported(f"an axis of more than {LONGEST} elements is not supported")
    offset = function(np.zeros((1, size)))[0]
    result = x @ in_precision(function(np.eye(size)) - offset, x.dtype)
    result = result + in_precision(offset, x.dtype) if offset.any() else result
    return moveaxis(result, -1, axis) if offset.shape else result


def linear(module: str, name: str, **linear_if: tuple[Any, ...]) -> Callable[..., Traced]:
    """The function `name`, whose first argument is the array. `linear_if` lists the values allowed for some others."""

    def call(*args: Any, **kwargs: Any) -> Traced:
        function = getattr(import_module(module), name)
        bound = signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        (_, x), *others = bound.arguments.items()
        options = {key: constant(value, key) for key, value in others}
        for key, allowed in linear_if.items():
            only(f"{name}: {key}", options[key], *allowed)
        return through_matrix(lambda rows: function(rows, **options | {"axis": -1}), x, options["axis"])

    return call


def _over_axes(one: Callable[..., Traced]) -> Callable[..., Traced]:
    def call(x: Any, type: int = 2, *, axes: Any = None, norm: Any = None) -> Traced:
        for axis in range(floats(x).ndim) if axes is None else np.atleast_1d(axes):
            x = one(x, type, axis=axis, norm=norm)
        return x

    return call


for _module in ("scipy.fft", "scipy.fftpack"):
    for _name in ("dct", "idct", "dst", "idst"):
        _transform = linear(_module, _name)
        Namespace(_module).update({_name: _transform, f"{_name}n": _over_axes(_transform)})
Namespace("scipy.integrate").update({name: linear("scipy.integrate", name) for name in ("simpson", "romb")})
Namespace("scipy.signal").update(
    {
        "resample": linear("scipy.signal", "resample", t=(None,)),
        "resample_poly": linear("scipy.signal", "resample_poly", padtype=("constant", "line", "mean", "edge", "wrap")),
        "decimate": linear("scipy.signal", "decimate"),
    }
)
