"""The convolutions and filters of `scipy.signal`."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.engine import engine
from gradmend.compiler.frontend.library import prelude
from gradmend.compiler.frontend.library.arithmetic import minimum
from gradmend.compiler.frontend.library.axes import along, as_dim, as_int, require_order, some_axes
from gradmend.compiler.frontend.library.convolution import (
    are_many,
    circular,
    convolved,
    is_within,
    margins,
    slid,
    slid_by_transform,
    where_they_overlap,
)
from gradmend.compiler.frontend.library.creation import eye, iota, zeros
from gradmend.compiler.frontend.library.fourier import fft, ifft
from gradmend.compiler.frontend.library.joining import concatenate, stack
from gradmend.compiler.frontend.library.linalg import solve
from gradmend.compiler.frontend.library.padding import extended
from gradmend.compiler.frontend.library.precision import in_double, like, rounded_to
from gradmend.compiler.frontend.library.products import conjugated
from gradmend.compiler.frontend.library.registry import Namespace, only
from gradmend.compiler.frontend.library.scipy.ndimage import convolve1d, image, middle, neighbours, per_axis
from gradmend.compiler.frontend.library.scipy.probing import constant, through_matrix
from gradmend.compiler.frontend.library.shapes import at_least, flip, moveaxis
from gradmend.compiler.frontend.library.transcendental import exp
from gradmend.compiler.frontend.library.values import (
    Traced,
    asarray,
    common_dtype,
    copy,
    expanded,
    floats,
    in_precision,
    known,
    real_only,
    require,
    select,
)
from gradmend.compiler.ir.sizes import Dim, Sym, product

signal = Namespace("scipy.signal")
_BOUNDARIES = {"fill": "constant", "wrap": "wrap", "symm": "symmetric"}


def _convolved(in1: Any, in2: Any, mode: str, extension: str = "constant", value: Any = 0) -> Traced:
    a, b = asarray(in1), asarray(in2)
    if a.ndim != b.ndim:
        raise ValueError("in1 and in2 should have the same dimensionality")
    return where_they_overlap(a, b) if mode == "valid" else convolved(a, b, mode, extension, value)


def _by_transforms(a: Traced, b: Traced, mode: str, axes: Sequence[int]) -> Traced:
    """The other axes broadcast."""
    result = circular(a, b, {axis: a.shape[axis] + b.shape[axis] - 1 for axis in axes})
    for axis in axes:
        before, after = margins(b.shape[axis], mode)
        result = along(result, axis, slice(b.shape[axis] - 1 - before, a.shape[axis] + after))
    return result


@signal()
def convolve(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Traced:
    """Two long arrays take transforms, as they do in SciPy."""
    a, b = asarray(in1), asarray(in2)
    if method != "direct" and a.ndim == b.ndim and common_dtype(a, b).kind in "fc":
        a, b = (b, a) if mode == "valid" and is_within(a.shape, b.shape) else (a, b)
        places = product(tuple(m - n + 1 for m, n in zip(a.shape, b.shape, strict=True)))
        fits = mode != "valid" or (is_within(b.shape, a.shape) and are_many(places))
        if fits and are_many(product(a.shape), product(b.shape)):
            return _by_transforms(a, b, mode, range(a.ndim))
    return _convolved(a, b, mode)


@signal()
def correlate(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Traced:
    return convolve(in1, flip(conjugated(in2)), mode, method)


@signal()
def convolve2d(in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0) -> Traced:
    only("boundary", boundary, *_BOUNDARIES)
    return _convolved(in1, in2, mode, _BOUNDARIES[boundary], fillvalue)


@signal()
def correlate2d(in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0) -> Traced:
    """Unlike `correlate`, it centres a kernel of even size on the earlier of the two middle elements."""
    return flip(convolve2d(flip(in1), conjugated(in2), mode, boundary, fillvalue))


def _causal(x: Traced, taps: Any, slide: Callable[..., Traced] = slid) -> Traced:
    """A finite filter along the last axis."""
    taps = asarray(taps)
    return slide(extended(x, -1, taps.shape[0] - 1, 0), flip(taps), (x.ndim - 1,))


def _normalised(b: Any, a: Any) -> tuple[Traced, Traced]:
    b, a = (real_only(at_least(floats(each), 1), "filtering") for each in (b, a))
    require(a[0] != 0, ValueError, "the first denominator coefficient must not be zero")
    size = max(len(b), len(a))
    return extended(b, 0, 0, size - len(b)) / a[0], extended(a, 0, 0, size - len(a)) / a[0]


def _impulse_response(run: Callable[[np.ndarray], np.ndarray], x: Traced) -> np.ndarray | None:
    """In float64, whatever `x` is. One that grows would drown the first samples in a transform's rounding."""
    if isinstance(x.shape[-1], Sym) or not x.shape[-1]:
        return None
    response = run(np.eye(1, x.shape[-1])[0])
    tail = abs(response[len(response) // 2 :]).max()
    return response if tail <= 4 * abs(response[: len(response) // 2 + 1]).max() else None


def _filtered(b: Traced, a: Traced, x: Traced, zi: Traced | None) -> tuple[Traced, Traced]:
    """Along the last axis. Constant coefficients make it a convolution, for where a loop would be slow."""
    order, top, bottom = len(a) - 1, known(b), known(a)
    zi = zeros(order, x.real.dtype) if zi is None else zi
    run = None if top is None or bottom is None else partial(import_module("scipy.signal").lfilter, top, bottom)
    is_looped = engine().is_on_host and x.kind == zi.kind == "float"
    if bottom is not None and not bottom[1:].any():
        y = _causal(x, b) + extended(zi, -1, 0, x.shape[-1])[..., : x.shape[-1]]
    elif not is_looped and run is not None and (response := _impulse_response(run, x)) is not None:
        y = _causal(x, response, slid_by_transform if are_many(len(response)) else slid)
        y = y + zi @ run(np.zeros((order, x.shape[-1])), zi=np.eye(order))[0]
    else:
        spread = (..., *[None] * (x.ndim - 1))
        state = copy(moveaxis(extended(expanded(zi, (*x.shape[:-1], order)), -1, 0, 1), -1, 0))
        y = zeros((x.shape[-1], *x.shape[:-1]), x.real.dtype)
        engine().call(prelude.linear_filter, b[spread], a[spread], moveaxis(real_only(x, "filtering"), -1, 0), state, y)
        return moveaxis(y, 0, -1), moveaxis(state[:-1], 0, -1)
    latest = [flip(extended(each, -1, order, 0)[..., x.shape[-1] :], -1) for each in (x, y)]
    delays = iota(order)[:, None] + iota(order) + 1
    b, a = (extended(each, 0, 0, order)[delays] for each in (b, a))
    return y, latest[0] @ b - latest[1] @ a + extended(zi, -1, 0, x.shape[-1])[..., x.shape[-1] :]


@signal()
def lfilter(b: Any, a: Any, x: Any, axis: Any = -1, zi: Any = None) -> Any:
    dtype = common_dtype(*(floats(each) for each in (b, a, x, zi) if each is not None))
    b, a, x = (in_precision(each, dtype) for each in (b, a, x))
    results = _filtered(*_normalised(b, a), moveaxis(x, axis, -1), None if zi is None else moveaxis(zi, axis, -1))
    y, final = (in_precision(each, dtype) for each in results)
    return moveaxis(y, -1, axis) if zi is None else (moveaxis(y, -1, axis), moveaxis(final, -1, axis))


@signal.under(rounded_to(0, 1))()
def lfilter_zi(b: Any, a: Any) -> Traced:
    b, a = _normalised(b, a)
    order = len(a) - 1
    return solve(eye(order) - eye(order, k=1) + a[1:, None] * eye(1, order), b[1:] - a[1:] * b[0])


@signal()
def sosfilt(sos: Any, x: Any, axis: Any = -1, zi: Any = None) -> Any:
    finals = []
    for number, section in enumerate(at_least(floats(sos), 2)):
        x = lfilter(section[:3], section[3:], x, axis, None if zi is None else asarray(zi)[number])
        if zi is not None:
            x, final = x
            finals.append(final)
    return x if zi is None else (x, stack(finals))


def _both_ways(sections: list[tuple[Traced, Traced]], x: Any, axis: Any, padtype: Any, edge: Dim) -> Traced:
    only("padtype", padtype, "odd", "even", "constant", None)
    x, edge = moveaxis(floats(x), axis, -1), 0 if padtype is None else edge
    require_order(edge + 1, size := x.shape[-1], "The length of the input vector x must be greater than padlen.")
    mirror, level = extended(x, -1, edge, edge, "reflect"), extended(x, -1, edge, edge, "edge")
    x = 2 * level - mirror if padtype == "odd" else mirror if padtype == "even" else level
    for _ in range(2):
        # Starting at rest on the first sample is filtering the change from it, which also keeps float32 accurate.
        start = x[..., :1]
        x = x - start
        for b, a in sections:
            x, start = _filtered(b, a, x, None)[0], start * (b.sum() / a.sum())
        x = flip(x + start, -1)
    return moveaxis(x[..., edge : edge + size] if isinstance(edge, int) else x[..., edge + iota(size)], -1, axis)


@signal.under(like(0, 1, 2))()
def filtfilt(b: Any, a: Any, x: Any, axis: Any = -1, padtype: Any = "odd", padlen: Any = None) -> Traced:
    b, a = _normalised(b, a)
    return _both_ways([(b, a)], x, axis, padtype, 3 * len(a) if padlen is None else as_int(padlen))


@signal.under(like(0, 1))()
def sosfiltfilt(sos: Any, x: Any, axis: Any = -1, padtype: Any = "odd", padlen: Any = None) -> Traced:
    sos = at_least(floats(sos), 2)
    if padlen is None:
        padlen = 3 * (2 * len(sos) + 1 - minimum((sos[:, 2] == 0).sum(), (sos[:, 5] == 0).sum()))
    return _both_ways([_normalised(row[:3], row[3:]) for row in sos], x, axis, padtype, as_dim(padlen))


@signal.under(rounded_to(0))()
def savgol_filter(
    x: Any,
    window_length: Any,
    polyorder: Any,
    deriv: Any = 0,
    delta: Any = 1.0,
    axis: Any = -1,
    mode: str = "interp",
    cval: Any = 0.0,
) -> Traced:
    scipy, x = import_module("scipy.signal"), moveaxis(floats(x), axis, -1)
    width, *options = constant((window_length, polyorder, deriv, delta), "the filter's design")
    y = convolve1d(x, scipy.savgol_coeffs(width, *options), mode="constant" if mode == "interp" else mode, cval=cval)
    if mode == "interp" and (half := width // 2):
        first, last = (
            through_matrix(lambda rows: scipy.savgol_filter(rows, width, *options), end, -1)
            for end in (x[..., :width], x[..., -width:])
        )
        y = concatenate([first[..., :half], y[..., half:-half], last[..., -half:]], -1)
    return moveaxis(y, -1, axis)


@signal()
def detrend(data: Any, axis: Any = -1, type: str = "linear") -> Traced:
    only("detrend: type", type, "linear", "l", "constant", "c")
    x = moveaxis(floats(data), axis, -1)
    x = x - x.mean(-1, keepdims=True)
    if type[0] == "l":
        ramp = in_precision(2 * iota(x.shape[-1]) - (x.shape[-1] - 1), x.dtype)
        x = x - (x @ ramp)[..., None] * ramp / (ramp @ ramp)
    return moveaxis(x, -1, axis)


@signal.under(like(0))()
def hilbert(x: Any, N: Any = None, axis: Any = -1) -> Traced:
    spectrum = fft(moveaxis(real_only(x, "hilbert"), axis, -1), N)
    size = as_dim(spectrum.shape[-1])
    twice = 2 * iota(size)
    return moveaxis(ifft(spectrum * select((twice == 0) | (twice == size), 1.0, 2.0 * (twice < size))), -1, axis)


@signal.under(in_double)()
def freqz(b: Any, a: Any = 1, worN: Any = 512, whole: bool = False, *, fs: Any = 2 * np.pi) -> tuple[Traced, Traced]:
    b, a, given = at_least(floats(b), 1), at_least(floats(a), 1), asarray(512 if worN is None else worN)
    only("freqz: the coefficients' ndim", max(b.ndim, a.ndim), 1)
    is_count = given.kind == "int" and not given.shape
    w = (
        iota(as_dim(given)) * (floats(fs) / (1 if whole else 2) / given)
        if is_count
        else copy(at_least(floats(given), 1))
    )
    top, bottom = (exp(-2j * np.pi * (w / fs)[..., None] * iota(each.shape[0])) @ each for each in (b, a))
    return w, top / bottom


@signal("medfilt medfilt2d")
def medfilt(volume: Any, kernel_size: Any = 3) -> Traced:
    x = image(volume)
    sizes = [as_int(size) for size in per_axis(kernel_size, x.ndim)]
    if not all(size % 2 for size in sizes):
        raise ValueError("Each element of kernel_size should be odd.")
    return middle(neighbours(x, np.ones(sizes, bool), "constant", 0.0, 0))


@signal("fftconvolve oaconvolve")
def fftconvolve(in1: Any, in2: Any, mode: str = "full", axes: Any = None) -> Traced:
    a, b = floats(in1), floats(in2)
    if axes is None:
        return convolve(a, b, mode)
    axes = some_axes(axes, a.ndim)
    if mode == "valid" and any(a.shape[axis] < b.shape[axis] for axis in axes):
        raise Unsupported("a second array that is the longer is not supported with `axes`")
    result = _by_transforms(a, b, mode, axes)
    if mode == "same":
        only("broadcasting the first array", result.shape == a.shape, True)
    return result
