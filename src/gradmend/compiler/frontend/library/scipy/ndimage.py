"""The filters of `scipy.ndimage`."""

from collections.abc import Callable
from functools import partial, reduce
from operator import add
from typing import Any

import numpy as np

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.engine import engine
from gradmend.compiler.frontend.library import prelude
from gradmend.compiler.frontend.library.arithmetic import root_of_squares
from gradmend.compiler.frontend.library.axes import aligned, along, as_dim, as_int, one_axis, rank_of, some_axes
from gradmend.compiler.frontend.library.convolution import slid
from gradmend.compiler.frontend.library.creation import iota, zeros
from gradmend.compiler.frontend.library.joining import stack
from gradmend.compiler.frontend.library.padding import extended
from gradmend.compiler.frontend.library.polynomials import basis
from gradmend.compiler.frontend.library.precision import like, rounded_to
from gradmend.compiler.frontend.library.registry import Namespace, only
from gradmend.compiler.frontend.library.shapes import flip, moveaxis
from gradmend.compiler.frontend.library.sorting import sort
from gradmend.compiler.frontend.library.transcendental import exp
from gradmend.compiler.frontend.library.values import (
    Traced,
    as_python_int,
    asarray,
    copy,
    floats,
    known,
    needed,
    real_only,
    sampled,
)
from gradmend.compiler.ir.sizes import maximum

ndimage = Namespace("scipy.ndimage").under(rounded_to(0))
# SciPy's name for each way to extend an axis, and `np.pad`'s.
MODES = {
    "reflect": "symmetric",
    "grid-mirror": "symmetric",
    "mirror": "reflect",
    "nearest": "edge",
    "wrap": "wrap",
    "grid-wrap": "wrap",
    "constant": "constant",
    "grid-constant": "constant",
}


def image(x: Any, output: Any = None) -> Traced:
    only("output", output, None)
    x = real_only(x, "filtering")
    if x.kind != "float":
        raise Unsupported("filtering an array of integers is not supported")
    return x


def per_axis(value: Any, count: int) -> list[Any]:
    values = [value] * count if value is None or isinstance(value, str) or not rank_of(value) else list(value)
    if len(values) != count:
        raise RuntimeError("sequence argument must have length equal to input rank")
    return values


def _surrounded(x: Traced, axes: Any, widths: Any, mode: Any, cval: Any, origin: Any) -> Traced:
    for axis, width, way, shift in zip(
        axes, widths, per_axis(mode, len(axes)), per_axis(origin, len(axes)), strict=True
    ):
        only("mode", way, *MODES)
        before = width // 2 + as_int(shift)
        if not 0 <= before < width:
            raise ValueError("invalid origin")
        x = extended(x, axis, before, width - 1 - before, MODES[way], cval)
    return x


def _mirrored_origin(origin: Any, widths: Any) -> list[int]:
    return [width % 2 - 1 - shift for shift, width in zip(per_axis(origin, len(widths)), widths, strict=True)]


@ndimage()
def correlate(
    input: Any, weights: Any, output: Any = None, mode: Any = "reflect", cval: Any = 0.0, origin: Any = 0
) -> Any:
    x, weights = image(input, output), image(floats(weights))
    if weights.ndim != x.ndim:
        raise RuntimeError("filter weights array has incorrect shape.")
    axes = tuple(range(x.ndim))
    return slid(_surrounded(x, axes, weights.shape, mode, cval, origin), weights, axes)


@ndimage()
def convolve(
    input: Any, weights: Any, output: Any = None, mode: Any = "reflect", cval: Any = 0.0, origin: Any = 0
) -> Any:
    return correlate(input, flip(weights), output, mode, cval, _mirrored_origin(origin, asarray(weights).shape))


@ndimage()
def correlate1d(
    input: Any,
    weights: Any,
    axis: Any = -1,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
) -> Traced:
    x, weights = image(input, output), image(floats(weights))
    axes = (one_axis(axis, x.ndim),)
    return slid(_surrounded(x, axes, weights.shape, mode, cval, origin), weights, axes)


@ndimage()
def convolve1d(
    input: Any,
    weights: Any,
    axis: Any = -1,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
) -> Traced:
    return correlate1d(input, flip(weights), axis, output, mode, cval, _mirrored_origin(origin, asarray(weights).shape))


@ndimage()
def gaussian_filter1d(
    input: Any,
    sigma: Any,
    axis: Any = -1,
    order: Any = 0,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    truncate: Any = 4.0,
    *,
    radius: Any = None,
) -> Traced:
    reach = floats(sigma) * truncate + 0.5
    if radius is None and known(reach) is None and engine().is_on_host:
        reach = maximum(as_dim(as_python_int(reach)), 0)
    else:
        reach = int(sampled(reach, "the width of a Gaussian")) if radius is None else as_int(radius)
    places = (iota(2 * reach + 1) - reach) / floats(sigma)
    weights = exp(-0.5 * places * places)
    weights = weights / weights.sum()
    if order := as_int(order):
        weights = weights * basis("hermite_e.herme", places, order)[-1] / floats(sigma) ** order
    if isinstance(reach, int):
        return correlate1d(input, weights, axis, output, mode, cval)
    only("mode", mode, *MODES)
    x = moveaxis(image(input, output), axis, 0)
    wide, rows = extended(x, 0, reach, reach, MODES[mode], cval), iota(x.shape[0])
    total = engine().call(
        prelude.counted, 0, 2 * reach + 1, lambda tap, sums: sums + weights[tap] * wide[rows + tap], zeros(x.shape)
    )
    return moveaxis(total, 0, axis)


@ndimage()
def gaussian_filter(
    input: Any,
    sigma: Any,
    order: Any = 0,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    truncate: Any = 4.0,
    *,
    radius: Any = None,
    axes: Any = None,
) -> Traced:
    x = copy(image(input, output))
    axes = some_axes(axes, x.ndim)
    for axis, width, n, way, reach in zip(
        axes, *(per_axis(each, len(axes)) for each in (sigma, order, mode, radius)), strict=True
    ):
        if (fixed := known(width)) is None or fixed > 1e-15:
            x = gaussian_filter1d(x, width, axis, n, None, way, cval, truncate, radius=reach)
    return x


@ndimage()
def uniform_filter1d(
    input: Any, size: Any, axis: Any = -1, output: Any = None, mode: Any = "reflect", cval: Any = 0.0, origin: Any = 0
) -> Traced:
    return correlate1d(input, np.ones(as_int(size)) / as_int(size), axis, output, mode, cval, origin)


@ndimage()
def uniform_filter(
    input: Any,
    size: Any = 3,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Traced:
    x = copy(image(input, output))
    axes = some_axes(axes, x.ndim)
    for axis, width, way, shift in zip(
        axes, *(per_axis(each, len(axes)) for each in (size, mode, origin)), strict=True
    ):
        x = uniform_filter1d(x, width, axis, None, way, cval, shift) if width > 1 else x
    return x


def _edges(smoothing: list[float], input: Any, axis: Any = -1, *, mode: Any = "reflect", cval: Any = 0.0) -> Traced:
    x = image(input)
    axis, modes = one_axis(axis, x.ndim), per_axis(mode, x.ndim)
    for each in (axis, *(other for other in range(x.ndim) if other != axis)):
        x = correlate1d(x, [-1.0, 0.0, 1.0] if each == axis else smoothing, each, None, modes[each], cval)
    return x


@ndimage()
def laplace(input: Any, *, mode: Any = "reflect", cval: Any = 0.0) -> Traced:
    modes = per_axis(mode, image(input).ndim)
    return reduce(add, (correlate1d(input, [1.0, -2.0, 1.0], axis, None, way, cval) for axis, way in enumerate(modes)))


def _gaussian_derivatives(order: int, combine: Callable[[Traced], Traced]) -> Callable[..., Traced]:
    def call(input: Any, sigma: Any, *, mode: str = "reflect", cval: Any = 0.0, truncate: Any = 4.0) -> Traced:
        only("mode", mode, *MODES)
        orders = order * np.eye(image(input).ndim, dtype=int)
        return combine(stack([gaussian_filter(input, sigma, row, None, mode, cval, truncate) for row in orders]))

    return call


def neighbours(x: Traced, footprint: np.ndarray, mode: Any, cval: Any, origin: Any) -> Traced:
    """The elements under the footprint, on a new last axis."""
    if footprint.ndim != x.ndim:
        raise RuntimeError("footprint array has incorrect shape.")
    wide = _surrounded(x, range(x.ndim), footprint.shape, mode, cval, origin)
    shifts = np.argwhere(footprint).tolist()
    return stack([wide[tuple(slice(at, at + size) for at, size in zip(s, x.shape, strict=True))] for s in shifts], -1)


def _footprint(rank: int, size: Any, footprint: Any, structure: Any = None) -> np.ndarray:
    if footprint is not None:
        return needed(footprint, "a footprint").astype(bool)
    if size is None and structure is None:
        raise RuntimeError("no footprint provided")
    return np.ones(tuple(map(as_int, per_axis(size, rank) if structure is None else asarray(structure).shape)), bool)


def _ranking(pick: Callable[[Traced], Traced]) -> Callable[..., Traced]:
    def call(
        input: Any, size: Any = None, footprint: Any = None, *, mode: Any = "reflect", cval: Any = 0.0, origin: Any = 0
    ) -> Traced:
        x = image(input)
        return pick(neighbours(x, _footprint(x.ndim, size, footprint), mode, cval, origin))

    return call


def _along_one(pick: Callable[[Traced], Traced]) -> Callable[..., Traced]:
    def call(input: Any, size: Any, axis: Any = -1, *, mode: Any = "reflect", cval: Any = 0.0, origin: Any = 0) -> Any:
        chosen = np.arange(image(input).ndim) == one_axis(axis, image(input).ndim)
        return _ranking(pick)(input, np.where(chosen, size, 1), mode=mode, cval=cval, origin=chosen * origin)

    return call


def _morphology(*dilations: bool) -> Callable[..., Traced]:
    """One step for each of `dilations`: a dilation where it is true, else an erosion."""

    def call(
        input: Any,
        size: Any = None,
        footprint: Any = None,
        structure: Any = None,
        *,
        mode: Any = "reflect",
        cval: Any = 0.0,
        origin: Any = 0,
    ) -> Traced:
        x = image(input)
        mask = _footprint(x.ndim, size, footprint, structure)
        heights = zeros(1) if structure is None else floats(structure)[mask]
        for dilates in dilations:
            if dilates:
                around = neighbours(x, np.flip(mask), mode, cval, _mirrored_origin(origin, mask.shape))
                x = (around + heights[::-1]).max(-1)
            else:
                x = (neighbours(x, mask, mode, cval, origin) - heights).min(-1)
        return x

    return call


def middle(values: Traced) -> Traced:
    return along(sort(values), -1, values.shape[-1] // 2)


@ndimage.under(None)()
def center_of_mass(input: Any) -> tuple[Traced, ...]:
    x = floats(input)
    return tuple((x * aligned(iota(size), axis, x.ndim)).sum() / x.sum() for axis, size in enumerate(x.shape))


ndimage.update(
    {
        "sobel": partial(_edges, [1.0, 2.0, 1.0]),
        "prewitt": partial(_edges, [1.0, 1.0, 1.0]),
        "gaussian_laplace": _gaussian_derivatives(2, lambda parts: parts.sum(0)),
        "gaussian_gradient_magnitude": _gaussian_derivatives(1, lambda parts: root_of_squares((parts * parts).sum(0))),
    }
)
ndimage.under(like(0)).update(
    {
        "maximum_filter": _ranking(lambda values: values.max(-1)),
        "minimum_filter": _ranking(lambda values: values.min(-1)),
        "median_filter": _ranking(middle),
        "maximum_filter1d": _along_one(lambda values: values.max(-1)),
        "minimum_filter1d": _along_one(lambda values: values.min(-1)),
        "grey_dilation": _morphology(True),
        "grey_erosion": _morphology(False),
        "grey_opening": _morphology(False, True),
        "grey_closing": _morphology(True, False),
    }
)
