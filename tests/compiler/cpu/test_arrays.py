"""Array code in machine code: sums along rows, products, FFTs and histograms."""

import re

import numpy as np
import pytest

from gradmend.compiler.ir.graph import ops_in
from tests.compiler.cpu.harness import check, compiled, normal, scheduled, value_and_gradient


def normal_equations(a, x):
    return (a @ x) @ a


def centred_softmax(a, x):
    grown = np.exp(a * x - (a * x).max(1, keepdims=True))
    shares = grown / grown.sum(1, keepdims=True)
    return shares - shares.mean(0)


def rows_that_meet(a, x):
    b = np.tanh(a) * x
    b[1:] += b[:-1].sum(1, keepdims=True) / 100
    return b[::-1] @ x, (b * a).sum(0)


@pytest.mark.parametrize("function", [normal_equations, centred_softmax, rows_that_meet])
def test_passes_over_a_large_array(function):
    check(function, *normal((9, 301), 301))


def test_two_products_with_a_vector_pass_over_the_matrix_once_each_way():
    for text in scheduled(normal_equations, *normal((9, 3000), 3000)):
        (matrix,) = re.findall(r"^(m\d+): float32\[v1, 3000\] argument 1$", text, re.MULTILINE)
        assert sum(f"= {matrix}[" in nest for nest in re.split(r"^for ", text, flags=re.MULTILINE)) == 1


def products_in(function, *arrays):
    return [op for op in ops_in(compiled(function, *arrays)[0].interface.graph.body) if op.name == "contract"]


def upper_products(x, y):
    out = np.zeros((x.shape[1], len(y)))
    for i in range(x.shape[1]):
        out[i, i:] = y[i:] @ x[:, i]
    return out


def test_a_triangle_of_products_is_one_product_whose_other_half_leaks_nothing():
    x, y = normal((7, 40), (40, 7))
    check(upper_products, x, y)
    assert any(op.result.shape == (40, 40) for op in products_in(upper_products, x, y))
    y[0, 0] = np.inf
    _, (gradient, _) = value_and_gradient(upper_products, x, y)
    assert np.isfinite(gradient[:, 1:]).all()


@pytest.mark.parametrize(("size", "callouts"), [(1, 0), (12, 0), (90, 0), (512, 0), (34, 1)])
def test_ffts(size, callouts):
    def spectrum(x):
        found = np.fft.fft(x[0] + 1j * x[1])
        return found.real, found.imag

    (x,) = normal((2, 3, size))
    assert len(compiled(spectrum, x)[0].interface.callouts) == callouts
    check(spectrum, x)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_even_bins_agree_with_numpy_on_their_edges(dtype):
    def counts(x):
        return np.histogram(x, 70, range=(-0.3, 1.1))[0], np.histogram(x[:213], 70)[0]

    edges = np.linspace(-0.3, 1.1, 71).astype(dtype)
    x = np.hstack([np.nextafter(edges, -9), edges, np.nextafter(edges, 9), [np.nan, np.inf, -5]], dtype=dtype)
    np.testing.assert_array_equal(value_and_gradient(counts, x)[0], counts(x))


def test_an_infinite_constant_that_is_not_used_gives_no_gradient():
    for last in (2.5, np.inf):
        table = np.array([1.5, last])
        _, (gradient,) = value_and_gradient(lambda x, table=table: np.where(x > 0, x * table, 0), np.array([1.0, -1.0]))
        assert gradient[1] == 0


def smooth_maxima(x):
    out = np.zeros(len(x))
    for row in range(len(x)):
        level = 0.0
        for t in range(x.shape[1]):
            level = np.log(np.exp(0.9 * level) + np.exp(x[row, t]))
        out[row] = level
    return out


def test_a_batch_of_costly_recurrences_keeps_a_tape_with_the_batch_last():
    assert "[50, v1] kept" in scheduled(smooth_maxima, *normal((3, 50)))[0]
    for rows in (1, 11):
        check(smooth_maxima, *normal((rows, 50)))


def test_half_and_negative_powers():
    def powers(x):
        return 2 ** np.floor(3 * x), 2**x, x**1.5, x**-1.5, x**-3, x**-12.0, x**2.5

    check(powers, 1 + np.abs(*normal(9)))
    edges = np.array([0.0, -2.0, np.inf, np.nan, 1e-20, 1e20])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(value_and_gradient(powers, edges)[0], powers(edges), rtol=1e-14)


def neighbours(x):
    wide = np.sin(x[4:] + 2 * x[:-4] - x[1:-3])
    return wide[:, 2:] * wide[:, :-2] + wide[:, 1:-1], np.sin(x[:-1:2] * x[1::2]), np.sin(x[::-1][1:] * x[::-1][:-1])


def test_the_gradient_of_a_stencil_is_shared_among_threads_without_copies(eager_schedule):
    for rows in (4, 5, 37):
        check(neighbours, *normal((rows, 23)))
