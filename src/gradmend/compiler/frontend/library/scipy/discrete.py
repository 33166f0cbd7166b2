"""SciPy's functions whose results have no gradient. Compiled code calls them as they are."""

from importlib import import_module
from typing import Any

import numpy as np

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.engine import engine
from gradmend.compiler.frontend.library.axes import as_dim
from gradmend.compiler.frontend.library.implicit import on_host
from gradmend.compiler.frontend.library.registry import Namespace, only
from gradmend.compiler.frontend.library.values import Traced, asarray, called, floats
from gradmend.compiler.frontend.models import Result
from gradmend.compiler.ir.ops.calls import Pure
from gradmend.compiler.ir.sizes import minimum
from gradmend.compiler.ir.types import FLOAT64, INT

optimize, ndimage = Namespace("scipy.optimize"), Namespace("scipy.ndimage")


@optimize()
def linear_sum_assignment(cost_matrix: Any, maximize: bool = False) -> Any:
    costs = floats(cost_matrix)
    if costs.ndim != 2:
        raise ValueError(f"expected a matrix (2-D array), got a {costs.ndim} array")
    routine = Pure(
        "linear_sum_assignment", import_module("scipy.optimize").linear_sum_assignment, maximize=bool(maximize)
    )
    return tuple(called(routine, [costs], *[((minimum(*costs.shape),), INT)] * 2))


def _distances(function: str, mask: Any, wanted: tuple[Any, ...], **options: Any) -> Traced:
    only("return_distances", wanted[0], True)
    only("return_indices", wanted[1], False)
    x = asarray(mask)
    if not x.ndim:
        raise Unsupported("a distance transform needs an array")
    routine = Pure(function, getattr(import_module("scipy.ndimage"), function), **options)
    return called(routine, [x != 0], (x.shape, INT if function.endswith("cdt") else FLOAT64))[0]


@ndimage()
def distance_transform_edt(
    input: Any, sampling: Any = None, return_distances: bool = True, return_indices: bool = False
) -> Traced:
    if sampling is not None:
        steps = sampling if np.ndim(sampling) else [sampling] * asarray(input).ndim
        if not all(isinstance(step, (int, float, np.number)) for step in steps):
            raise Unsupported("the sampling of a distance transform has to be plain numbers")
        sampling = tuple(map(float, steps))
    return _distances("distance_transform_edt", input, (return_distances, return_indices), sampling=sampling)


@ndimage()
def distance_transform_cdt(
    input: Any, metric: Any = "chessboard", return_distances: bool = True, return_indices: bool = False
) -> Traced:
    only("metric", metric, "chessboard", "taxicab", "cityblock", "manhattan")
    return _distances("distance_transform_cdt", input, (return_distances, return_indices), metric=metric)


@Namespace("scipy.signal")()
def find_peaks(x: Any, *args: Any, **options: Any) -> tuple[Traced, Result]:
    if not engine().is_on_host:
        raise Unsupported("the number of peaks depends on the data")
    signal = floats(x)

    def run(given: Any) -> tuple[Any, ...]:
        peaks = import_module("scipy.signal").find_peaks(given[0], *given[1], **given[2])[0]
        return len(peaks), np.pad(peaks, (0, len(given[0]) - len(peaks)))

    count, places = on_host("find_peaks", run, (signal, args, options), ((), INT), (signal.shape, INT))
    peaks = places[: as_dim(count)]
    return peaks, Result("find_peaks", peak_heights=signal[peaks])
