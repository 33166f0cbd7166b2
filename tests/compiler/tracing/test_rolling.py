"""Loops stay loops: each function's graph is small at any length, and NumPy agrees with what it computes."""

import inspect

import numpy as np
import pytest

import gradmend
from gradmend.compiler import trees
from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.tracing import capture_graph
from gradmend.compiler.ir.graph import Branch, Loop, walk
from gradmend.compiler.ir.ops.calls import routines_in
from tests.compiler import oracle
from tests.compiler.reference import evaluate

samples = oracle.loaded(oracle.KERNELS / "rolled" / "loops.py")
ROLLED = [function for name, function in inspect.getmembers(samples, inspect.isfunction) if name[0] != "_"]


def arguments(length):
    rng = np.random.default_rng(length)
    return rng.normal(size=(length, 3)), rng.normal(size=3)


@pytest.mark.parametrize("function", ROLLED, ids=lambda function: function.__name__)
def test_graph_is_small_and_right(function):
    graph, _, _ = capture_graph(function, *arguments(5000))
    assert len(list(walk(graph.body))) < 300
    for length in (2, 7):
        args = arguments(length)
        got = evaluate(*capture_graph(function, *args))
        for ours, wanted in zip(got, trees.leaves(function(*args)), strict=True):
            np.testing.assert_allclose(ours, wanted, strict=np.ndim(wanted) > 0)


@pytest.mark.parametrize("function", ROLLED, ids=lambda function: function.__name__)
def test_gradient_is_right(function):
    route = "native" if routines_in(capture_graph(function, *arguments(6))[0].body) else "tensor"
    oracle.check(gradmend.differentiable(function, route=route), function, arguments(6))


def test_first_iteration_that_is_like_the_rest_leaves_no_trace():
    graph, _, _ = capture_graph(samples.stacked_from_none, *arguments(9))
    assert [type(node) for node in walk(graph.body) if isinstance(node, (Loop, Branch))] == [Loop]


def test_counted_while_becomes_a_counted_loop():
    graph, _, _ = capture_graph(samples.counted_while, *arguments(9))
    (loop,) = (node for node in graph.body if isinstance(node, Loop))
    assert loop.count is not None and loop.running is None


def test_unrolling_past_the_limit_is_refused_and_names_the_loop():
    def draws(x, w):
        total, rng = 0.0, np.random.default_rng(0)
        for row in x:
            total += row @ w * rng.random() + rng.random()
        return total

    with pytest.raises(Unsupported, match=r"random numbers.*loop at .*test_rolling\.py:\d+ has 5000 iterations"):
        capture_graph(draws, *arguments(5000))


def test_a_first_axis_that_must_equal_a_fixed_size_is_no_batch():
    def powers(matrix, start):
        for _ in range(50):
            start = np.tanh(matrix @ start)
        return start

    square, start = np.random.default_rng(0).normal(size=(8, 8)), np.ones(8)
    assert not capture_graph(powers, square, start)[0].sizes
    assert capture_graph(lambda rows, w: np.tanh(rows @ w), square[:5], start)[0].sizes
