"""Convolution and correlation, in any number of dimensions."""

from functools import reduce
from operator import add
from typing import Any

import numpy as np

from gradmend.compiler.frontend.library.axes import along, require_order
from gradmend.compiler.frontend.library.creation import iota
from gradmend.compiler.frontend.library.fourier import fft, ifft
from gradmend.compiler.frontend.library.indexing import gathered
from gradmend.compiler.frontend.library.padding import extended, windows
from gradmend.compiler.frontend.library.products import conjugated, tensordot
from gradmend.compiler.frontend.library.registry import numpy
from gradmend.compiler.frontend.library.shapes import at_least, flip
from gradmend.compiler.frontend.library.values import Traced, common_dtype, known
from gradmend.compiler.ir.sizes import Dim, Shape, Sym, at_most, maximum, minimum, product

# Up to this many taps, shifted slices are added up: they need no index and no copy per tap.
_FEW_TAPS = 32
# Past this many taps, a table of windows costs more than three transforms.
_MANY_TAPS = 256


def _by_slices(x: Traced, kernel: Traced, axes: tuple[int, ...]) -> Traced:
    taps, terms = known(kernel), []
    for place in np.ndindex(kernel.shape):
        part = x
        for axis, start, width in zip(axes, place, kernel.shape, strict=True):
            part = along(part, axis, slice(start, start + x.shape[axis] - width + 1))
        terms.append(part * (kernel[place] if taps is None else taps[place].astype(kernel.dtype)))
    return reduce(add, terms)


def _by_transform(x: Traced, kernel: Traced, axes: tuple[int, ...]) -> Traced:
    is_real = common_dtype(x, kernel).kind == "f"
    shape, widths = x.shape, dict(zip(axes, kernel.shape, strict=True))
    kernel = flip(kernel).reshape([widths.get(axis, 1) for axis in range(x.ndim)])
    for axis in axes:
        size = shape[axis] if isinstance(shape[axis], Sym) else 1 << (shape[axis] - 1).bit_length()
        x, kernel = fft(x, size, axis), fft(kernel, size, axis)
    x = x * kernel
    for axis in axes:
        x = along(ifft(x, axis=axis), axis, slice(widths[axis] - 1, shape[axis]))
    return x.real if is_real else x


def slid(x: Traced, kernel: Traced, axes: tuple[int, ...]) -> Traced:
    """The sum of products wherever `kernel` fits inside `x`. Its axes stand for `axes`, which ascend."""
    taps = product(kernel.shape)
    if isinstance(taps, int) and taps <= _FEW_TAPS:
        return _by_slices(x, kernel, axes)
    places = product(tuple(x.shape[axis] - width + 1 for axis, width in zip(axes, kernel.shape, strict=True)))
    is_large = all(isinstance(count, int) and count > _MANY_TAPS for count in (taps, places))
    if is_large and common_dtype(x, kernel).kind in "fc":
        return _by_transform(x, kernel, axes)
    for axis, width in zip(axes, kernel.shape, strict=True):
        x = windows(x, axis, width)
    return tensordot(x, kernel, kernel.ndim)


def margins(width: Dim, mode: str) -> tuple[Dim, Dim]:
    """The padding that a convolution in `mode` needs on either side."""
    if mode not in ("full", "same", "valid"):
        raise ValueError("acceptable mode flags are 'valid', 'same', or 'full'")
    return (width - 1, width - 1) if mode == "full" else (width // 2, (width - 1) // 2) if mode == "same" else (0, 0)


def convolved(x: Traced, kernel: Traced, mode: str, extension: str = "constant", value: Any = 0) -> Traced:
    """`x` convolved over all its axes. In mode "same" the result has the shape of `x`."""
    for axis, width in enumerate(kernel.shape):
        require_order(1, width, "an array to convolve cannot be empty")
        x = extended(x, axis, *margins(width, mode), extension, value)
    return slid(x, flip(kernel), tuple(range(x.ndim)))


def is_within(inner: Shape, outer: Shape) -> bool:
    """Whether that is certain now. A size may not be known until the op runs."""
    return all(at_most(a, b) for a, b in zip(inner, outer, strict=True))


def in_full(a: Traced, b: Traced) -> Traced:
    """The same whichever is slid, so that is the smaller, or else the one whose size is fixed."""
    is_fixed = [not isinstance(product(x.shape), Sym) for x in (a, b)]
    swaps = not is_within(b.shape, a.shape) and (is_within(a.shape, b.shape) or is_fixed == [True, False])
    return convolved(b, a, "full") if swaps else convolved(a, b, "full")


def where_they_overlap(a: Traced, b: Traced) -> Traced:
    """Mode "valid", in which either may be the larger."""
    if is_within(b.shape, a.shape):
        return convolved(a, b, "valid")
    if is_within(a.shape, b.shape):
        return convolved(b, a, "valid")
    pairs = list(zip(a.shape, b.shape, strict=True))
    excesses = (sum(maximum(m - n, 0) for m, n in pairs), sum(maximum(n - m, 0) for m, n in pairs))
    if len(pairs) > 1:
        message = "For 'valid' mode, one must be at least as large as the other in every dimension"
        require_order(minimum(*excesses), 0, message)
    return in_full(a, b)[tuple(slice(minimum(m, n) - 1, maximum(m, n)) for m, n in pairs)]


def _vectors(a: Any, v: Any) -> tuple[Traced, Traced]:
    a, v = at_least(a, 1), at_least(v, 1)
    if a.ndim > 1 or v.ndim > 1:
        raise ValueError("object too deep for desired array")
    return a, v


def _as_long_as_the_longer(a: Traced, v: Traced, shift: Dim) -> Traced:
    """Mode "same" where it is not known which that is. `shift` moves the centre of an even length."""
    (m,), (n,) = a.shape, v.shape
    return gathered(in_full(a, v), 0, iota(maximum(m, n)) + (minimum(m, n) - 1 + shift) // 2)


@numpy()
def convolve(a: Any, v: Any, mode: str = "full") -> Traced:
    a, v = _vectors(a, v)
    if mode in ("full", "valid"):
        return in_full(a, v) if mode == "full" else where_they_overlap(a, v)
    if is_within(v.shape, a.shape) or mode != "same":
        return convolved(a, v, mode)
    return convolved(v, a, mode) if is_within(a.shape, v.shape) else _as_long_as_the_longer(a, v, 0)


@numpy()
def correlate(a: Any, v: Any, mode: str = "valid") -> Traced:
    a, v = _vectors(a, v)
    if mode != "same" or is_within(v.shape, a.shape):
        return convolve(a, flip(conjugated(v)), mode)
    if is_within((a.shape[0] + 1,), v.shape):
        return flip(convolved(conjugated(v), flip(a), mode))
    return _as_long_as_the_longer(a, flip(conjugated(v)), minimum(maximum(v.shape[0] - a.shape[0], 0), 1))
