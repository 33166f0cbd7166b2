"""The spline resampling of `scipy.ndimage`, differentiable in the image and in the coordinates."""

from functools import partial, reduce
from importlib import import_module
from itertools import product
from operator import add, mul
from typing import Any

import numpy as np

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.library.axes import aligned, as_int, as_shape
from gradmend.compiler.frontend.library.creation import array
from gradmend.compiler.frontend.library.matrices import indices
from gradmend.compiler.frontend.library.padding import extended, folded_in
from gradmend.compiler.frontend.library.registry import only
from gradmend.compiler.frontend.library.rounding import floor
from gradmend.compiler.frontend.library.scipy.ndimage import MODES, image, ndimage, per_axis
from gradmend.compiler.frontend.library.scipy.probing import through_matrix
from gradmend.compiler.frontend.library.transcendental import cos, sin
from gradmend.compiler.frontend.library.values import INT, Traced, cast, floats, known, needed, sampled, select

# SciPy pads by this much where its prefilter has no exact rule for the edge.
_MARGIN = 12


def _spline_weights(t: Traced, order: int) -> list[Any]:
    """The uniform B-splines that are not zero at `t`, which is in [0, 1)."""
    weights: list[Any] = [1.0]
    for k in range(1, order + 1):
        rising = [0.0, *((t + (k - j - 1)) * weight for j, weight in enumerate(weights))]
        falling = [*((j + 1 - t) * weight for j, weight in enumerate(weights)), 0.0]
        weights = [(a + b) / k for a, b in zip(rising, falling, strict=True)]
    return weights


def _taps(place: Traced, size: Any, order: int, mode: str) -> list[tuple[Traced, Any]]:
    """The positions on one axis that a coordinate draws on, each with its weight."""
    centred = place if order % 2 else place + 0.5
    first = cast(floor(centred), INT) - order // 2
    way = "reflect" if mode == "constant" else "edge" if mode == "grid-constant" else MODES[mode]
    weights = _spline_weights(centred - floor(centred), order)
    return [(folded_in(first + step, size, way), weight) for step, weight in enumerate(weights)]


def _sampled(
    x: Traced, places: Any, order: Any = 3, mode: str = "constant", cval: Any = 0.0, prefilter: bool = True, **more: Any
) -> Traced:
    for name in more:
        raise Unsupported(f"the option `{name}` is not supported")
    only("mode", mode, *set(MODES) - {"wrap"})
    only("order", order, *range(6))
    filters, places, inside = prefilter and order > 1, [floats(place) for place in places], True
    for axis, size in enumerate(x.shape):
        if mode == "constant":
            inside = inside & (places[axis] >= 0) & (places[axis] <= size - 1)
        if filters and mode in ("nearest", "grid-constant"):
            x, places[axis] = extended(x, axis, _MARGIN, _MARGIN, MODES[mode], cval), places[axis] + _MARGIN
    for axis in range(x.ndim if filters else 0):
        x = through_matrix(partial(import_module("scipy.ndimage").spline_filter1d, order=order, mode=mode), x, axis)
    for axis in range(x.ndim if mode == "grid-constant" else 0):
        x, places[axis] = extended(x, axis, 1, 1, "constant", cval), places[axis] + 1
    taps = [_taps(place, size, order, mode) for place, size in zip(places, x.shape, strict=True)]
    corners = (tuple(zip(*corner, strict=True)) for corner in product(*taps))
    result = reduce(add, (x[index] * reduce(mul, weights) for index, weights in corners))
    return result if inside is True else select(inside, result, cval)


@ndimage()
def map_coordinates(input: Any, coordinates: Any, output: Any = None, *args: Any, **kwargs: Any) -> Traced:
    return _sampled(image(input, output), list(floats(coordinates)), *args, **kwargs)


@ndimage()
def shift(input: Any, shift: Any, output: Any = None, *args: Any, **kwargs: Any) -> Traced:
    x = image(input, output)
    places = [line - by for line, by in zip(indices(x.shape, sparse=True), per_axis(shift, x.ndim), strict=True)]
    return _sampled(x, places, *args, **kwargs)


@ndimage()
def zoom(input: Any, zoom: Any, output: Any = None, *args: Any, grid_mode: bool = False, **kwargs: Any) -> Traced:
    x, places = image(input, output), []
    for axis, factor in enumerate(per_axis(zoom, x.ndim)):
        size = as_int(x.shape[axis])
        steps = np.arange(round(size * needed(factor, "a zoom factor").item()))
        line = (steps + 0.5) * (size / len(steps)) - 0.5 if grid_mode else steps * ((size - 1) / max(len(steps) - 1, 1))
        places.append(aligned(floats(line), axis, x.ndim))
    return _sampled(x, places, *args, **kwargs)


@ndimage()
def affine_transform(
    input: Any, matrix: Any, offset: Any = 0.0, output_shape: Any = None, output: Any = None, *args: Any, **kwargs: Any
) -> Traced:
    x, matrix = image(input, output), floats(matrix)
    only("affine_transform: the matrix's ndim", matrix.ndim, 2)
    if as_int(matrix.shape[1]) == x.ndim + 1:
        matrix, offset = matrix[: x.ndim, : x.ndim], matrix[: x.ndim, x.ndim]
    lines = indices(x.shape if output_shape is None else as_shape(output_shape), sparse=True)
    places = [
        reduce(add, (line * entry for line, entry in zip(lines, row, strict=True)), start)
        for row, start in zip(matrix, per_axis(offset, x.ndim), strict=True)
    ]
    return _sampled(x, places, *args, **kwargs)


@ndimage()
def rotate(input: Any, angle: Any, *, reshape: bool = True, **kwargs: Any) -> Traced:
    x, degrees = image(input), known(angle)
    only("rotate: ndim", x.ndim, 2)
    if degrees is None:
        c, s = cos(angle * (np.pi / 180)), sin(angle * (np.pi / 180))
    else:
        c, s = (getattr(import_module("scipy.special"), name)(degrees) for name in ("cosdg", "sindg"))
    matrix, sizes = array([[c, s], [-s, c]]), np.array([as_int(size) for size in x.shape])
    shape = (abs(sampled(matrix, "the size of a rotated image")) @ sizes + 0.5).astype(int) if reshape else sizes
    return affine_transform(x, matrix, (sizes - 1) / 2 - matrix @ ((shape - 1) / 2), shape, **kwargs)
