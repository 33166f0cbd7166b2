"""Which route each loop takes, and that mixing routes in one function keeps it right."""

import warnings

import numpy as np
import pytest

import gradmend
from gradmend.compiler.errors import NotDifferentiableError, SlowRouteWarning
from gradmend.compiler.frontend.tracing import allowance
from tests.compiler import oracle

MATMULS = []


def matmul(function):
    MATMULS.append(function)
    return function


@matmul
def into_an_array(x, w):
    out = np.zeros((x.shape[0], w.shape[1]))
    for i in range(x.shape[0]):
        for j in range(w.shape[1]):
            for k in range(x.shape[1]):
                out[i][j] += x[i][k] * w[k][j]
    return out


@matmul
def summing_outermost(x, w):
    out = np.zeros((len(x), len(w[0])))
    for k in range(len(w)):
        for j in range(len(w[0])):
            for i in range(len(x)):
                out[i, j] = out[i, j] + w[k, j] * x[i, k]
    return out


@matmul
def local_accumulator(x, w):
    out = np.empty((len(x), w.shape[1]))
    for i, row in enumerate(x):
        for j, column in enumerate(w.T):
            total = 0
            for a, b in zip(row, column, strict=True):
                total += a * b
            out[i, j] = total
    return out


@matmul
def appended_lists(x, w):
    out = []
    for i in range(len(x)):
        row = []
        for j in range(w.shape[1]):
            total = 0.0
            for k in range(len(w)):
                total = np.add(total, np.multiply(x[i, k], w[k, j]))
            row.append(total)
        out.append(row)
    return np.array(out)


@matmul
def rows_filled_later(x, w):
    out = []
    for i in range(len(x)):
        out.append([])
        for j in range(w.shape[1]):
            out[-1].append(sum(x[i, k] * w[k, j] for k in range(len(w))))
    return np.array(out)


@matmul
def flat_list(x, w):
    return np.reshape([np.dot(row, w[:, j]) for row in x for j in range(w.shape[1])], (len(x), -1))


@matmul
def list_of_zeros(x, w):
    out = [[0 for _ in range(w.shape[1])] for _ in range(len(x))]
    for i in range(len(x)):
        for j in range(w.shape[1]):
            for k in range(len(w)):
                out[i][j] += x[i][k] * w[k][j]
    return np.array(out)


@matmul
def while_loops(x, w):
    out, i = np.zeros((len(x), w.shape[1])), 0
    while i < len(x):
        j = 0
        while j < w.shape[1]:
            k = 0
            while k < len(w):
                out[i, j] += x[i, k] * w[k, j]
                k += 1
            j += 1
        i += 1
    return out


@matmul
def tensorflow_scalars(x, w):
    import tensorflow as tf

    rows = []
    for i in range(x.shape[0]):
        row = []
        for j in range(w.shape[1]):
            total = tf.constant(0.0, x.dtype)
            for k in range(x.shape[1]):
                total = tf.add(total, tf.multiply(x[i, k], w[k, j]))
            row.append(total)
        rows.append(tf.stack(row))
    return tf.stack(rows)


def matrices(rows=6, inner=5, columns=4):
    rng = np.random.default_rng(rows)
    return [rng.normal(size=(rows, inner)), rng.normal(size=(inner, columns))]


def routes(op, *args):
    return [line.partition(":")[0] for line in op.explain(*args).splitlines()[::2]]


@pytest.mark.parametrize("function", MATMULS, ids=lambda function: function.__name__)
def test_every_spelling_of_a_matmul_becomes_the_frameworks_own(function):
    import tensorflow as tf

    op = gradmend.differentiable(function)
    oracle.check(op, np.matmul, matrices(), "tensorflow")
    specs = tf.TensorSpec((None, 50)), tf.TensorSpec((50, 40))
    kinds = [each.type for each in tf.function(op).get_concrete_function(*specs).graph.get_operations()]
    assert any("MatMul" in kind for kind in kinds)
    assert not any(name in kind for kind in kinds for name in ("While", "PyFunc"))


def smoothed_product(x, w):
    scores = np.tanh(x @ w)
    level = np.zeros(w.shape[1])
    for t in range(len(scores)):
        level = np.maximum(0.7 * level, 0.0) + scores[t]
        scores[t] = level
    return scores @ w.T, level


def test_a_recurrence_runs_as_machine_code_between_the_frameworks_products():
    import torch

    op, arrays = gradmend.differentiable(smoothed_product), matrices(9, 300, 300)
    arrays[1] /= 20
    assert routes(op, *map(torch.tensor, arrays)) == ["native"]
    with warnings.catch_warnings(action="error", category=SlowRouteWarning):
        oracle.check(op, smoothed_product, arrays)


def test_a_new_batch_size_compiles_nothing(monkeypatch):
    from gradmend.compiler.backends import cpu

    compiled, compile_graph = [], cpu.compile_graph
    monkeypatch.setattr(cpu, "compile_graph", lambda *args: compiled.append(args) or compile_graph(*args))
    op = gradmend.differentiable(smoothed_product)
    for rows in (6, 7, 30):
        oracle.check(op, smoothed_product, matrices(rows))
    assert len(compiled) == 1


def halved(value):
    return value if abs(value) < 0.2 else value + halved(value / 2)


def recursive(x):
    return sum(halved(value) for value in x.ravel()) * x


def test_falling_back_on_much_work_warns_once_and_names_the_line():
    import torch

    op, large = gradmend.differentiable(recursive), torch.ones(100, 100)
    with warnings.catch_warnings(action="error"):
        op(torch.ones(2, 2))
    with pytest.warns(SlowRouteWarning, match=r"calls itself.*test_choice\.py:\d+"):
        op(large)
    with warnings.catch_warnings(action="error"):
        op(large)
    assert routes(op, large) == ["recorded"]


def test_what_needs_the_host_under_xla_names_the_line_and_the_way_out():
    import tensorflow as tf

    with pytest.raises(NotDifferentiableError, match=r"(?s)test_choice\.py:\d+.*jit_compile=False"):
        tf.function(gradmend.differentiable(recursive), jit_compile=True)(tf.ones((2, 2)))


def test_a_forced_route_never_falls_back():
    import torch

    with pytest.raises(NotDifferentiableError, match="cannot take the native route"):
        gradmend.differentiable(recursive, route="native")(torch.ones(2, 2))


def guarded_roots(x):
    import math

    total = 0.0
    for value in x:
        try:
            total += math.sqrt(value)
        except ValueError:
            total -= value * value
    return total


@pytest.mark.parametrize("framework", ["tensorflow", "jax"])
def test_a_caught_error_in_a_staged_graph_runs_the_handler(framework):
    op = gradmend.differentiable(guarded_roots)
    oracle.check(op, guarded_roots, [np.array([4.0, -3.0, 1.0])], framework, "staged")


def test_heavy_loops_on_numpy_arrays_are_compiled_and_give_numpy_arrays():
    x, w = matrices(100, 100, 100)
    result = gradmend.differentiable(into_an_array)(x, w)
    assert type(result) is np.ndarray
    np.testing.assert_allclose(result, x @ w)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: gradmend.differentiable(dict), TypeError, "Decorate the method"),
        (lambda: gradmend.differentiable(3), TypeError, "needs a function"),
        (lambda: gradmend.differentiable(abs, route="gpu"), ValueError, "route must be one of"),
    ],
)
def test_wrong_use_is_explained(make, error, message):
    with pytest.raises(error, match=message):
        make()


def strided_sums(x, w):
    out = np.zeros(int((x.shape[1] - 2) / 2) + 1)
    for at in range(len(out)):
        out[at] = np.sum(x[:, 2 * at : 2 * at + 2]) * w[0, 0]
    return out


def test_a_size_computed_in_floats_from_an_axis_that_varies_still_compiles():
    op = gradmend.differentiable(strided_sums, route="native")
    for inner in (6, 9, 12):
        oracle.check(op, strided_sums, matrices(inner=inner))


def counted_decay(x):
    level = 0
    for value in x:
        level = np.tanh(0.5 * level + value)
    return level


def test_a_function_that_is_slow_to_compile_is_recorded_unless_a_route_is_asked_for(monkeypatch):
    monkeypatch.setattr(allowance, "_STEPS", 1)
    x = np.random.default_rng(0).normal(size=9)
    op = gradmend.differentiable(counted_decay)
    oracle.check(op, counted_decay, [x])
    route, reason = op.explain(x).splitlines()
    assert route.startswith("recorded") and "test_choice.py" in route
    assert 'takes too long (`route="native"` waits longer)' in reason
    oracle.check(gradmend.differentiable(counted_decay, route="native"), counted_decay, [x])
    oracle.check(gradmend.differentiable(counted_decay), counted_decay, [x], "tensorflow", "xla")
