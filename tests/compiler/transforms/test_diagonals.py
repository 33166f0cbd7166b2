"""A product with a diagonal matrix takes no sums, and gives what NumPy's product gives."""

import numpy as np
import pytest

import gradmend
from gradmend.compiler.frontend.tracing import capture_graph
from gradmend.compiler.ir.text import show
from tests.compiler import oracle
from tests.compiler.cpu.harness import normal
from tests.compiler.reference import evaluate


def scaled(v, m):
    return np.diag(v) @ m, np.dot(m.T, np.diag(v)), np.diag(v) @ m[:, 0], np.einsum("kj,ik->ji", m, np.diag(v))


def not_diagonal(v, m):
    changed = np.diag(v)
    changed[0, 1] = 2
    ones_around = np.where(np.eye(len(v), dtype=bool), v[None], 1)
    return np.diag(v[1:], 1) @ m, changed @ m, ones_around @ m, np.einsum("ik,ik->i", np.diag(v), m @ m.T)


@pytest.mark.parametrize("batch", [False, True])
def test_values_with_infinities(batch):
    v, m = normal((40,), (40, 5))
    m[3, 0], m[4, 1], m[5, 1], m[6, 2], v[7] = np.inf, np.inf, -np.inf, np.nan, np.inf
    graph, given, sizes = capture_graph(scaled, v, m, batch=batch)
    assert "contract" not in show(graph)
    for found, wanted in zip(evaluate(graph, given, sizes), oracle.plainly(scaled, [v, m]), strict=True):
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("function", [scaled, not_diagonal])
def test_gradients(function):
    oracle.check(gradmend.differentiable(function), function, normal((40,), (40, 5)))
