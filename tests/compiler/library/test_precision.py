"""With float32 arguments, a function keeps the digits that the real one keeps, and spends no more."""

import numpy as np

from gradmend.compiler.frontend.tracing import capture_graph
from gradmend.compiler.ir.graph import ops_in
from tests.compiler.library.harness import cases, function_of
from tests.compiler.library.test_scipy import IMPORTS
from tests.compiler.python.helper import value_and_gradient
from tests.compiler.reference import evaluate


def in_single(case):
    function, args = function_of(case, IMPORTS)
    return function, [arg.astype(np.float32) for arg in args]


@cases(
    """
    la.solve(np.float32(1 / (1 + np.add.outer(range(6), range(6)))), v)
    la.inv(np.ones_like(s) + s / 4096), la.det(np.ones_like(s) + s / 4096)
    nd.correlate1d(v + 4096, [0.3, -0.7, 0.4]), nd.gaussian_filter1d(sig + 4096, 2.0, order=1)
    signal.lfilter(*signal.butter(6, 0.02), sig), signal.savgol_filter(sig + 4096, 7, 2, 1, mode="mirror")
    np.cov(m + 4096), distance.cdist(m + 4096, n + 4096, "cosine"), stats.poisson.logpmf(5000, v + 5000)
    special.betaln(p + 9000, r), np.polyfit(v + 40, w, 2)
    """
)
def test_what_works_in_double_loses_no_digits(case):
    function, args = in_single(case)
    for outputs in (value_and_gradient(function, *args)[0], evaluate(*capture_graph(function, *args))):
        for ours, theirs in zip(outputs, function(*args), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=2e-6, atol=1e-11)


@cases(
    """
    np.fft.irfft(np.fft.rfft(m, norm="ortho")), np.angle(v + 1j * w), np.arctan2(v, w), np.i0(v), np.sinc(v)
    np.median(m, 1), np.nanstd(m, 0), np.gradient(m, 0.5), np.linspace(c, 3, 5), la.norm(m, 0, 1), np.average(m)
    np.convolve(np.tile(sig, 9), np.tile(sig, 4)), signal.hilbert(v), signal.detrend(m), scipy.fft.dct(m)
    sl.inv(s), sl.expm(s), special.rel_entr(p, r), special.erfinv(p), nd.grey_erosion(img, 2), stats.entropy(p)
    """
)
def test_what_works_in_single_is_not_widened(case):
    function, args = in_single(case)
    graph, _, _ = capture_graph(function, *args, batch=False)
    assert [op.name for op in ops_in(graph.body) if any(value.dtype == np.float64 for value in op.results)] == []
