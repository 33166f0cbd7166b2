"""Functions whose work depends on how a size compares, where that is not known until the op runs."""

import numpy as np

from gradmend.compiler.frontend.tracing import capture_graph
from tests.compiler.library.harness import assert_same, cases, function_of
from tests.compiler.reference import evaluate
from tests.frameworks.drivers import imported


@cases(
    """
    np.{slide}(m[:, 0], [3, 1, 2, 5], "{mode}"), np.{slide}([1, 2, 4, 3], m[:, 0], "{mode}")
    np.{slide}(m[:, 0], [1, 2, 4], "{mode}"), np.{slide}(m[:, 0], m[1:, 1], "{mode}")
    signal.{slide}(m[:, 0], [1, 2, 4, 3], "valid"), signal.{slide}2d(m, np.arange(20).reshape(4, 5), "valid")
    la.lstsq(m, m[:, 0] ** 2), la.lstsq(m.T, m[:2].T ** 2), la.pinv(m)
    m - m[:1], np.where(m > 0, m[-1:], m), np.broadcast_to(m[:1], m.shape)
    a = 2 * m; a[:] = m[-1:]; a
    """,
    slide=["convolve", "correlate"],
    mode=["full", "same", "valid"],
)
def test_one_graph_serves_every_number_of_rows(case):
    function, _ = function_of(case, "from scipy import signal")
    tf = imported("tensorflow")
    with tf.Graph().as_default():
        graph, _, _ = capture_graph(function, tf.compat.v1.placeholder(tf.float64, (None, 5)))
    for rows in (2, 3, 4, 5, 7):
        m = np.random.default_rng(rows).normal(size=(rows, 5))
        assert_same(evaluate(graph, [m], [rows]), function(m))
