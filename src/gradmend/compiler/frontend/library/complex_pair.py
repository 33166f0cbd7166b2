"""A complex array as a pair of real ones, so that no route needs complex numbers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gradmend.compiler.frontend.array import Array
from gradmend.compiler.frontend.dtypes import common_type, real_type
from gradmend.compiler.frontend.engine import bind, engine, to_float
from gradmend.compiler.frontend.surface import Surface
from gradmend.compiler.ir.sizes import Dim, Shape


class Complex(Surface):
    """Both parts are float and have one shape. It offers the same views and writes as an `Array`."""

    kind = "complex"

    def __init__(self, real: Array, imag: Array) -> None:
        self.dtype = np.result_type(common_type([x.dtype for x in (real, imag) if not x.weak], "f"), np.complex64)
        part = real_type(self.dtype)
        self.parts = tuple(x if x.dtype == part and not x.weak else to_float(x, part) for x in (real, imag))
        self.shape = real.shape

    def __repr__(self) -> str:
        return f"Complex{self.parts!r}"

    def map(self, function: Callable[[Array], Array]) -> Complex:
        return Complex(*map(function, self.parts))

    def _known(self) -> np.ndarray | None:
        real, imag = (part._known() for part in self.parts)
        if real is None or imag is None:
            return None
        values = np.empty(real.shape, self.dtype)
        values.real, values.imag = real, imag
        return values

    def _foreign(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.parts[0]._foreign(function, args, kwargs)

    def _sliced(self, items: tuple[Dim | slice | None, ...]) -> Complex:
        return self.map(lambda part: part._sliced(items))

    def _transposed(self, axes: tuple[int, ...]) -> Complex:
        return self.map(lambda part: part._transposed(axes))

    def _reshaped(self, shape: Shape) -> Complex:
        return self.map(lambda part: part._reshaped(shape))

    def _copied(self) -> Complex:
        return self.map(lambda part: part._copied())

    def _assign(self, value: Complex) -> None:
        for part, new in zip(self.parts, value.parts, strict=True):
            part._assign(new)

    def _scatter(self, indices: tuple[Array, ...], value: Complex, add: bool) -> None:
        for part, new in zip(self.parts, value.parts, strict=True):
            part._scatter(indices, new, add)


def real_part(x: Any) -> Any:
    return x.parts[0] if isinstance(x, Complex) else x


def imaginary_part(x: Any) -> Any:
    if isinstance(x, Complex):
        return x.parts[1]
    zero = engine().lift(x.dtype.type(0))
    zero.weak = x.weak
    return bind("broadcast", zero, shape=x.shape) if x.shape else zero
