import functools
import importlib

import numpy as np
import pytest

from gradmend.compiler.errors import NotDifferentiableError, Unsupported
from gradmend.compiler.frontend.library import registry
from gradmend.compiler.frontend.tracing import capture_graph
from tests.compiler.library import function_table
from tests.compiler.library.harness import cases, function_of
from tests.compiler.library.test_scipy import IMPORTS
from tests.compiler.python.helper import value_and_gradient
from tests.compiler.reference import evaluate

# Each exists only in some of the supported versions of Python or NumPy.
VERSIONED = {"math.fma", "math.sumprod", "numpy.trapz", "numpy.row_stack", "numpy.fix", "numpy.matvec", "numpy.vecmat"}


def test_the_table_of_functions_is_current():
    assert function_table.PAGE.read_text() == function_table.page(), "python -m tests.compiler.library.function_table"


def test_every_entry_names_a_real_function_and_is_found():
    importlib.import_module("gradmend.compiler.frontend.library.scipy")
    missing = set()
    for module, entries in list(registry.ENTRIES.items()):
        if module.partition(".")[0] in ("numpy", "scipy", "math", "cmath", "statistics"):
            for name in entries:
                real = functools.reduce(
                    lambda at, part: getattr(at, part, None), name.split("."), importlib.import_module(module)
                )
                if real is None or registry.lookup(real) is None:
                    missing.add(f"{module}.{name}")
    assert missing <= VERSIONED


@cases(
    """
    np.quantile(v, 0.5, method="inverted_cdf", weights=p)
    np.quantile(v, 0.5, method="closest_observation")
    np.var(v, mean=c)
    np.add(v, w, signature="dd->d")
    np.pad(v, 1, lambda vector, *_: None)
    np.pad(v, 9, "reflect", reflect_type="odd")
    la.svd(spd, hermitian=True)[1]
    np.polyfit(v, w, 1, cov=True)[0]
    special.jv(p, r)
    stats.cauchy.std(c, p)
    stats.skew(v, nan_policy="omit")
    nd.gaussian_filter(img, 1, output=np.float32)
    nd.map_coordinates(img, [p, r], mode="wrap")
    nd.zoom(img, 2, np.float32)
    signal.welch(sig, nperseg=8, average="median")[1]
    signal.filtfilt(B, A, sig, method="gust")
    signal.detrend(sig, bp=9)
    distance.cdist(m, n, "cosine", w=p[:5]) + distance.cdist(m, n, "chebyshev", w=p[:5])
    sl.eigh(s, spd)[0]
    interpolate.interp1d(np.arange(6), v, "zero")(p)
    """
)
def test_an_option_that_is_not_implemented_is_refused(case):
    function, args = function_of(case, IMPORTS)
    function(*args)
    with pytest.raises(Unsupported):
        capture_graph(function, *args)
    with pytest.raises(NotDifferentiableError, match="opaque"):
        value_and_gradient(function, *args)


@cases(
    """
    m + v
    m @ n
    m.reshape(3, -1)
    np.concatenate([m, s])
    np.sum(m, axis=2)
    v[j]
    np.take(v, j)
    m[v > 0]
    v[v > 9].max()
    np.choose(i, [v, w])
    np.bincount(j, v)
    np.pad(v, -1)
    np.pad(v, 1, "edge", constant_values=1)
    np.quantile(v, 1 + c)
    np.partition(v, 6)
    np.average(v, weights=0 * w)
    np.interp(c, v, k)
    la.inv(m)
    la.cholesky(-spd)
    math.sqrt(-c)
    math.log(0 * c)
    signal.convolve2d(m, img[:2], "valid")
    interpolate.interp1d(p, v)(2.0)
    distance.cdist(m, s)
    """
)
def test_bad_arguments_raise_what_the_real_function_raises(case):
    function, args = function_of(case, IMPORTS)
    with pytest.raises((ValueError, IndexError, ZeroDivisionError)) as real:
        function(*args)
    with pytest.raises(real.type):
        value_and_gradient(function, *args)
    with pytest.raises((real.type, Unsupported)):
        evaluate(*capture_graph(function, *args))


@cases(
    """
    np.maximum(v, v), np.abs(0 * v), np.clip(v, v, v), np.sort(np.concatenate([v, v]))
    special.xlogy(0 * v, 0 * v), special.entr(p), special.logsumexp(v - np.inf), np.logaddexp(v - np.inf, -np.inf)
    special.expit(1e4 * v), special.log_softmax(1e4 * v), stats.norm.logcdf(1e3 * v), np.sinc(0 * v)
    np.where(v > 0, np.sqrt(v), 0), np.nanmean(np.where(v > 0, v, np.nan)), stats.expon.pdf(v), distance.cdist(m, m)
    np.quantile(np.where(v > 0, np.inf, v), 0.0), np.interp(v, [0, 0, 1], k), np.arctan2(0 * v, 0 * w)
    """
)
def test_edges_leak_no_nan(case):
    function, args = function_of(case, IMPORTS)
    outputs, gradients = value_and_gradient(function, *args)
    assert not any(np.isnan(each).any() for each in (*outputs, *gradients))
