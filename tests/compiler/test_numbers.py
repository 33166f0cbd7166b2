"""Every value has the type that Python or NumPy gives it."""

import math

import numpy as np
import pytest
from scipy import signal

import gradmend
from gradmend.compiler.frontend.tracing import capture_graph
from gradmend.compiler.ir.graph import ops_in
from tests.compiler.oracle import check, slopes
from tests.frameworks.drivers import imported, value_and_gradient

pytestmark = pytest.mark.filterwarnings("ignore::gradmend.compiler.errors.SlowRouteWarning")
X = np.random.default_rng(0).uniform(1, 2, 12).astype(np.float32)
TIMES = 1.7e9 + np.arange(12) / 4
FILTER = signal.butter(6, 0.02)


def clock(x):
    t = 0.0
    for _ in range(2000):
        t += 0.1
    return x * math.sin(t)


def collected_variance(x):
    shifted = np.zeros(len(x))
    for i in range(len(x)):
        shifted[i] = x[i] + 3000
    return np.mean(shifted * shifted) - np.mean(shifted) ** 2


PRECISE = {
    "clock": clock,
    "cast up": lambda x: (x.astype(np.float64) + 1e8) - 1e8,
    "cast down": lambda x: x - x.astype(np.float16),
    "table": lambda x: (TIMES + x) - TIMES[0],
    "filter": lambda x: signal.lfilter(*FILTER, np.tile(x, 20)),
    "collected": collected_variance,
    "wide integers": lambda x: x * ((x * 1e5).astype(np.int64) ** 3 % 7),
}


@pytest.mark.parametrize("name", PRECISE)
def test_float32_arguments_lose_no_other_digits(name, mend):
    (got,), _ = value_and_gradient("torch", lambda x: [mend(PRECISE[name])(x)], [X])
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, PRECISE[name](X), rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize("name", ["cast up", "table", "collected", "wide integers"])
def test_jax_without_64_bits(name):
    jax, op = imported("jax"), gradmend.differentiable(PRECISE[name], route="tensor")
    wanted = value_and_gradient("torch", lambda x: [(op(x) ** 2).sum() / math.cos(1)], [X])[1][0]
    with jax.enable_x64(False):
        np.testing.assert_allclose(jax.jit(op)(X), PRECISE[name](X), rtol=1e-5)
        rows = jax.jit(jax.vmap(jax.grad(lambda x: (op(x) ** 2).sum())))(np.stack([X, X]))
        np.testing.assert_allclose(rows[1], wanted, rtol=1e-3, atol=1e-5)
        assert np.isfinite(jax.hessian(lambda x: (op(x) ** 2).sum())(X)).all()


def padded_product(x, w):
    padded, out = np.zeros(len(x) + 2), np.zeros((len(x), w.shape[1]))
    padded[1:-1] = x
    for i in range(len(x)):
        for j in range(w.shape[1]):
            for k in range(3):
                out[i, j] += padded[i + k] * w[k, j]
    return np.maximum(out / 3 + w[0], 0)


def test_an_array_that_only_collects_float32_is_float32():
    graph, _, _ = capture_graph(padded_product, X, X.reshape(3, 4))
    assert not [op for op in ops_in(graph.body) if any(value.dtype == np.float64 for value in op.results)]


def test_single_precision_on_request():
    op = gradmend.differentiable(PRECISE["cast up"], precision="single")
    assert not op(imported("torch").tensor(X)).any()


def fibonacci(x):
    a, b, total = 0, 1, 0.0
    for _ in range(200):
        a, b = b, a + b
        total += x[0] * (a / b)
    return total


def fourth_powers(x):
    return sum(x[0] * i / (i * i * i * i) ** 0.25 for i in range(1, 70_000, 1000))


def truncating(x):
    v = 0
    for i in range(6):
        a = np.full(2, v)
        a[0] = x[i]
        v = v + 0.5 * a[0]
    return v


def scaled_by_powers(x):
    out = np.zeros(len(x))
    for i in range(len(x)):
        exponent = math.floor(math.log2(x[i] / (i + 1)))
        out[i] = x[i] / 2**exponent + x[2 ** (i % 3)]
    return out


def strided(x):
    table = x.reshape(3, 4)
    return np.lib.stride_tricks.as_strided(table[1:, 1:], (2, 2), table.strides) * 1


@pytest.mark.parametrize("function", [fibonacci, fourth_powers, truncating, scaled_by_powers, strided])
def test_integers_are_pythons(function):
    check(gradmend.differentiable(function), function, [X.astype(float)])


def test_a_negative_power_under_xla():
    def halved(x):
        return np.array([value / 2 ** math.floor(math.log2(value / 9)) for value in x])

    check(gradmend.differentiable(halved), halved, [X.astype(float)], "tensorflow", "xla")


@pytest.mark.parametrize(
    "function", [lambda x: x[0] * int(x[1]), lambda x: x[0] + np.mgrid[0 : int(x[0]) - 4, 0:2].sum()]
)
def test_what_cannot_be_an_integer_raises(function):
    with pytest.raises(ValueError, match=r"NaN|negative"):
        slopes(gradmend.differentiable(function), [1.0, np.nan])


def checked(x):
    if x.min() < 0:
        raise ValueError("negative input")
    return x[x.argmax() + 1]


@pytest.mark.parametrize("route", [None, "tensor"])
def test_errors_reach_the_caller_under_jit(route):
    jax = imported("jax")
    staged = jax.jit(jax.vmap(jax.grad(gradmend.differentiable(checked, route=route))))
    assert staged(np.array([[2.0, 1.0]])).tolist() == [[0, 1]]
    for row, message in (([1.0, -1.0], "negative input"), ([1.0, 2.0], "out of bounds")):
        with pytest.raises(Exception, match=message):
            np.asarray(staged(np.array([[2.0, 1.0], row])))


@pytest.mark.parametrize(("framework", "mode"), [("torch", "eager"), ("jax", "graph"), ("tensorflow", "graph")])
def test_a_dropped_row_of_a_product_leaks_no_nan(framework, mode):
    def dropping(x, masked, missing):
        return [np.maximum(masked @ x, 0).sum() + (missing @ x)[0].sum()]

    arrays = [np.array([[1.0], [3.0]]), np.array([[1, 2], [-np.inf, 0]]), np.array([[1, 2], [np.nan, 1]])]
    _, gradients = value_and_gradient(framework, gradmend.differentiable(dropping, route="tensor"), arrays, mode)
    np.testing.assert_allclose(gradients[0], np.array([[2], [4]]) * math.cos(1))


def nan_in_containers(x):
    missing = np.sqrt(x[0] - 5)
    return x * ((missing in [missing]) + 10 * ((missing, 1) == (missing, 1)) + 100 * (missing in [missing + 0]))


def residuals_of_a_deficient_system(x):
    residuals = np.linalg.lstsq(np.outer(x, [1.0, 1.0]), x**2)[1]
    return x * (1 + len(residuals) + residuals.sum())


SPECIAL_TYPES = {
    "NaN in containers": nan_in_containers,
    "no residuals": residuals_of_a_deficient_system,
    "vectorize, an integer first": lambda x: x * np.vectorize(lambda v: 0 if v < 0 else v * 1.5)(x),
    "vectorize, a float first": lambda x: x * np.vectorize(lambda v: max(v, 0))(-x),
}


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("name", SPECIAL_TYPES)
def test_what_hangs_on_an_identity_a_rank_or_the_first_type(name, mend):
    check(mend(SPECIAL_TYPES[name]), SPECIAL_TYPES[name], [np.array([-1.2, 0.7, 2.3])])
