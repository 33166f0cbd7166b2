"""`jvp` and `vmap` on graphs that NumPy runs one op at a time, against finite differences and plain loops."""

import numpy as np
import pytest

from gradmend.compiler.frontend.tracing import capture_graph
from gradmend.compiler.transforms.batching import vmap
from gradmend.compiler.transforms.forward import jvp
from tests.compiler.reference import evaluate


def in_place(x):
    u = x.copy()
    for i in range(1, len(u)):
        if u[i, 0] > 0:
            u[i] += np.tanh(u[i - 1] * u[i])
        else:
            u[i, 1:] = np.sin(u[i - 1, :-1])
    return u


def until(x):
    v = np.ones(3)
    while v.sum() < 9:
        v = v + 1 / (1 + (x.T @ (x @ v)) ** 2) + 0.5
    return v


def scattered(x):
    total = np.zeros((2, 3))
    np.add.at(total, np.array([0, 1, 0, 0]), x**2)
    total[np.array([1]), np.array([2])] = x[0, 0]
    return total


def gram(x):
    return x.T @ x + np.eye(x.shape[1])


FUNCTIONS = {
    "in_place": in_place,
    "until": until,
    "scattered": scattered,
    "moves": lambda x: np.concatenate([x.T.reshape(2, 6), np.ones((1, 6))])[::-1, 1:] * x[0, 0],
    "sort": lambda x: np.sort(x, 0) * np.cumsum(x, 1),
    "extremes": lambda x: x.max() + x.min(0) + x.reshape(2, 2, 3).max((0, 2)).sum(),
    "products": lambda x: x.prod(0) + np.cumprod(x, 0) + x.prod(),
    "running_extremes": lambda x: np.maximum.accumulate(x, 0) + np.minimum.accumulate(x, 1),
    "solve": lambda x: np.linalg.solve(gram(x), x.T),
    "det": lambda x: np.linalg.det(x[:3]) + np.linalg.det(gram(np.hstack([x, x**2]))) / 100,
    "slogdet": lambda x: np.linalg.slogdet(x[:3])[1],
    "cholesky": lambda x: np.linalg.cholesky(np.stack([gram(x), gram(x**2)])),
    "eigh": lambda x: np.linalg.eigh(gram(x))[1] ** 2 * np.linalg.eigh(gram(x))[0],
    "svd_tall": lambda x: (lambda u, s, vh: (u * np.sin(s)) @ vh)(*np.linalg.svd(x, full_matrices=False)),
    "svd_wide": lambda x: (lambda u, s, vh: (u * np.sin(s)) @ vh)(*np.linalg.svd(x.T, full_matrices=False)),
    "qr_tall": lambda x: np.vstack(np.linalg.qr(x)),
    "qr_wide": lambda x: np.hstack(np.linalg.qr(x.T)),
    "fft": lambda x: np.abs(np.fft.fft(x**2)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_tangents_are_those_of_finite_differences(name):
    function, rng = FUNCTIONS[name], np.random.default_rng(0)
    x, tangents = rng.normal(size=(4, 3)), rng.normal(size=(4, 3, 2))
    graph, _, sizes = capture_graph(function, x, batch=False)
    steps = 1e-6 * np.moveaxis(tangents, -1, 0)
    expected = np.stack([(function(x + step) - function(x - step)) / 2e-6 for step in steps], -1)
    value, several = evaluate(jvp(graph, [0], (2,)), [x, tangents], sizes)
    np.testing.assert_allclose(value, function(x))
    np.testing.assert_allclose(several, expected, atol=1e-6)
    np.testing.assert_allclose(evaluate(jvp(graph, [0]), [x, tangents[..., 0]], sizes)[1], expected[..., 0], atol=1e-6)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_batch_gives_each_row(name):
    def function(x, scale):
        return FUNCTIONS[name](x * np.exp(scale))

    batch, scale = np.random.default_rng(1).normal(size=(3, 4, 3)), np.array([0.1, 0.2, 0.3])
    graph, _, sizes = capture_graph(function, batch[0], scale)
    (rows,) = evaluate(vmap(graph, [0]), [batch, scale], [3, *sizes])
    np.testing.assert_allclose(rows, [function(x, scale) for x in batch], atol=1e-12)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: np.where(x > 0, np.sqrt(x), x), [1, 1, 1]),
        (lambda x: np.sqrt(x) * np.array([0.0, 0.0, 0.0]) + np.sqrt(x) ** 2, [0, 0, 0]),
        (lambda x: np.maximum(x, 2 * x) + np.minimum(3 * x, x), [4, 4, 4]),
        (lambda x: (x * np.array([1.0, 2.0, 3.0])).max(), 1),
        (lambda x: (x + np.array([0.0, 2.0, 3.0])).prod(), 6),
    ],
)
def test_ties_and_zeros(function, expected):
    graph, _, sizes = capture_graph(function, np.zeros(3), batch=False)
    np.testing.assert_array_equal(evaluate(jvp(graph, [0]), [np.zeros(3), np.ones(3)], sizes)[1], expected)
