"""Convolution and correlation, in any number of dimensions."""

from collections.abc import Callable, Mapping
from functools import partial, reduce
from operator import add
from typing import Any

import numpy as np

from gradmend.compiler.frontend.engine import engine
from gradmend.compiler.frontend.library.arithmetic import isfinite
from gradmend.compiler.frontend.library.axes import along, require_order
from gradmend.compiler.frontend.library.creation import iota
from gradmend.compiler.frontend.library.fourier import fftn, ifftn, irfftn, rfftn
from gradmend.compiler.frontend.library.indexing import gathered
from gradmend.compiler.frontend.library.padding import extended, windows
from gradmend.compiler.frontend.library.products import conjugated, tensordot
from gradmend.compiler.frontend.library.registry import numpy
from gradmend.compiler.frontend.library.shapes import at_least, flip, moveaxis
from gradmend.compiler.frontend.library.values import Traced, common_dtype, known, select
from gradmend.compiler.ir.bounds import constant_bound
from gradmend.compiler.ir.sizes import Dim, Shape, Sym, at_most, maximum, minimum, product

# Up to this many taps, shifted slices are added up: they need no index and no copy per tap.
_FEW_TAPS = 32
# Past this many taps, a table of windows costs more than three transforms.
_MANY_TAPS = 256
# The entries of a table of windows that a framework may be given, and the results of one band in its place.
_LARGEST_TABLE, _BLOCK = 2**20, 128


def _by_slices(x: Traced, kernel: Traced, axes: tuple[int, ...]) -> Traced:
    taps, terms = known(kernel), []
    for place in np.ndindex(kernel.shape):
        part = x
        for axis, start, width in zip(axes, place, kernel.shape, strict=True):
            part = along(part, axis, slice(start, start + x.shape[axis] - width + 1))
        terms.append(part * (kernel[place] if taps is None else taps[place].astype(kernel.dtype)))
    return reduce(add, terms)


def _quick_length(size: Dim) -> Dim:
    """At least `size`, and with no large prime factor if that is known."""
    most = constant_bound(size)
    if most is None or not at_most(most, size):
        return size
    return min(odd << max((most - 1) // odd, 0).bit_length() for odd in (1, 3, 5, 9, 15, 25, 27, 45))


def circular(a: Traced, b: Traced, least: Mapping[int, Dim]) -> Traced:
    """The convolution along some axes, which wraps round after no fewer elements than `least` has for each."""
    sizes, axes = [_quick_length(size) for size in least.values()], list(least)
    forward, inverse = (rfftn, irfftn) if common_dtype(a, b).kind == "f" else (fftn, ifftn)
    return inverse(forward(a, sizes, axes) * forward(b, sizes, axes), sizes, axes)


def _by_transform(x: Traced, kernel: Traced, axes: tuple[int, ...]) -> Traced:
    widths = dict(zip(axes, kernel.shape, strict=True))
    kernel = flip(kernel).reshape([widths.get(axis, 1) for axis in range(x.ndim)])
    result = circular(x, kernel, {axis: x.shape[axis] for axis in axes})
    for axis, width in widths.items():
        result = along(result, axis, slice(width - 1, x.shape[axis]))
    return result


def _by_bands(x: Traced, kernel: Traced, axes: tuple[int, ...]) -> Traced:
    """A block of results along the last of `axes` is one long window times a banded matrix of the taps."""
    last, width = axes[-1], kernel.shape[-1]
    block, count = _BLOCK if at_most(_BLOCK, width) else _FEW_TAPS, x.shape[last] - width + 1
    x = extended(x, last, 0, block - 1)
    for axis, other in zip(axes[:-1], kernel.shape, strict=False):
        x = windows(x, axis, other)
    band = windows(extended(kernel, -1, block - 1, block - 1), kernel.ndim - 1, block)[..., ::-1]
    blocks = moveaxis(tensordot(windows(x, last, width + block - 1, block), band, kernel.ndim), -1, last + 1)
    before, after = blocks.shape[:last], blocks.shape[last + 2 :]
    return along(blocks.reshape((*before, blocks.shape[last] * block, *after)), last, slice(count))


def _around_gaps(slide: Callable[..., Traced], x: Traced, kernel: Traced, axes: tuple[int, ...]) -> Traced:
    """`slide` would spread a NaN beyond its windows, so those that hold any are counted apart."""
    is_finite = isfinite(x)
    gaps = ~is_finite
    for axis, width in zip(axes, kernel.shape, strict=True):
        before = extended(gaps.cumsum(axis), axis, 1, 0)
        gaps = along(before, axis, slice(width, None)) - along(before, axis, slice(x.shape[axis] + 1 - width))
    return select(gaps > 0, np.nan, slide(select(is_finite, x, 0), kernel, axes))


slid_by_transform = partial(_around_gaps, _by_transform)


def are_many(*counts: Dim) -> bool:
    return all(at_most(_MANY_TAPS + 1, count) for count in counts)


def slid(x: Traced, kernel: Traced, axes: tuple[int, ...]) -> Traced:
    """The sum of products wherever `kernel` fits inside `x`. Its axes stand for `axes`, which ascend."""
    taps = product(kernel.shape)
    if isinstance(taps, int) and taps <= _FEW_TAPS:
        return _by_slices(x, kernel, axes)
    places = product(tuple(x.shape[axis] - width + 1 for axis, width in zip(axes, kernel.shape, strict=True)))
    # Machine code needs no table of the windows.
    is_too_large = are_many(taps, places) and at_most(_LARGEST_TABLE, taps * places)
    if is_too_large and not engine().is_on_host and common_dtype(x, kernel).kind in "fc":
        return _around_gaps(_by_bands, x, kernel, axes)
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
