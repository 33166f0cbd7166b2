"""The gradient of a function of NumPy arrays, by finite differences."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

Function = Callable[[Sequence[Any]], list[np.ndarray]]


class NoSlope(Exception):
    """Finite differences cannot give this gradient. The text completes "the function ..."."""


def gradients(
    function: Function,
    inputs: Sequence[Any],
    wanted: Sequence[bool],
    outputs: list[np.ndarray],
    cotangents: list[np.ndarray],
) -> list[np.ndarray | None]:
    """The gradient of each wanted input, where `outputs` is `function(inputs)`, which leaves its inputs unchanged."""
    inputs, outputs = _in_double_precision(function, inputs, wanted, outputs)
    floats = [each for each in (*map(np.asarray, inputs), *outputs) if each.dtype.kind == "f"]
    eps = max(float(np.finfo(each.dtype).eps) for each in floats)
    repeated = zip(function(inputs), outputs, strict=True)
    if not all(np.allclose(a, b, 100 * eps, 100 * eps, equal_nan=True) for a, b in repeated):
        raise NoSlope(
            "gives different results for the same input, so finite differences mean nothing. "
            "Pass its random numbers in as an argument"
        )
    step = eps ** (1 / 3)
    return [
        np.reshape(list(_slopes(function, inputs, place, step, cotangents)), np.shape(inputs[place])) if on else None
        for place, on in enumerate(wanted)
    ]


def _in_double_precision(
    function: Function, inputs: Sequence[Any], wanted: Sequence[bool], outputs: list[np.ndarray]
) -> tuple[list[Any], list[np.ndarray]]:
    """The inputs in float64 and their results, if the function gives the same for those; else as they were."""
    wide = [np.asarray(each, np.float64)[()] if on else each for each, on in zip(inputs, wanted, strict=True)]
    try:
        results = function(wide)
        if all(np.allclose(a, b, rtol=1e-2, atol=1e-3, equal_nan=True) for a, b in zip(results, outputs, strict=True)):
            return wide, results
    except Exception:
        # C code may accept its own dtype only.
        pass
    return list(inputs), outputs


def _slopes(
    function: Function, inputs: Sequence[Any], place: int, step: float, cotangents: list[np.ndarray]
) -> Iterator[float]:
    base = np.asarray(inputs[place])
    for index in np.ndindex(base.shape):
        up, down = base.copy(), base.copy()
        reach = step * max(1.0, abs(base.item(index)))
        up[index] += reach
        down[index] -= reach
        above, below = (function([*inputs[:place], each[()], *inputs[place + 1 :]]) for each in (up, down))
        if any(a.shape != g.shape for side in (above, below) for a, g in zip(side, cotangents, strict=True)):
            raise NoSlope("changes the shape of its result within a finite-difference step")
        terms = zip(cotangents, above, below, strict=True)
        rise = sum(np.sum(g * np.subtract(a, b, dtype=np.float64), where=g != 0) for g, a, b in terms)
        yield rise / (float(up[index]) - float(down[index]))
