"""Sizes and indices that are computed from themselves again and again. Spelt out, they would double at each step."""

import numpy as np
import pytest

import gradmend
from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend import tracing
from gradmend.compiler.ir import sizes
from gradmend.compiler.ir.graph import Value
from gradmend.compiler.ir.text import show
from tests.compiler import oracle


def tails(x, steps):
    rest = x[x > -1.0]
    for _ in steps:
        rest = rest[1:]
    return np.sum(rest**2 * np.arange(len(rest)))


def tails_of_the_batch(x, steps):
    for _ in steps:
        x = x[1:]
    return np.sum(x**2 * np.arange(len(x)))


def differences(x, steps):
    rest = x[x > -1.0]
    for _ in steps:
        rest = 0.5 * (rest[1:] - rest[:-1])
    return np.sum(rest**2)


def writes_through_tails(x, steps):
    kept = rest = x[x > -1.0]
    for _ in steps:
        rest = rest[len(rest) // 5 :]
        rest[1:] *= 1.1
    return np.sum(kept**2)


def hops(x, steps):
    at, total = int(5 * x[0]), 0.0
    for _ in steps:
        at = max(at - min(at, 3) + at % 7, 0) % len(x)
        total += x[at] ** 2
    return total


def powers(x, steps):
    total = 0.0
    for i in range(len(x)):
        flag = i
        for _ in steps:
            flag = (flag * (flag + 1) // 2 + i) % 5
        total += flag * x[i] ** 2
    return total


FUNCTIONS = [tails, tails_of_the_batch, differences, writes_through_tails, hops, powers]


def unrolled(function, count):
    # A loop over words is always unrolled.
    steps = ["step"] * count
    return lambda x: function(x, steps)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_the_graph_grows_in_proportion(function):
    x = np.random.default_rng(0).normal(size=50)
    short, long = (len(show(tracing.capture_graph(unrolled(function, count), x)[0])) for count in (12, 24))
    assert long < 4 * short


@pytest.mark.parametrize("route", ["tensor", "native"])
@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.sampled(4)
def test_value_and_gradient_are_right(function, route):
    function = unrolled(function, 12)
    op = gradmend.differentiable(function, route=route)
    for seed, length in enumerate((40, 33, 6)):
        oracle.check(op, function, [np.random.default_rng(seed).normal(size=length)])


@pytest.mark.parametrize("mode", ["unknown", "unknown xla"])
@pytest.mark.parametrize("function", [tails_of_the_batch, differences, hops])
@pytest.mark.slow
def test_an_unknown_batch_is_right(function, mode):
    function, x = unrolled(function, 9), np.random.default_rng(0).normal(size=30)
    oracle.check(gradmend.differentiable(function), function, [x], "tensorflow", mode)


def test_a_size_that_nothing_names_is_refused_in_time():
    size = sizes.symbol(Value((), np.dtype(np.int64)))
    with pytest.raises(Unsupported, match="too many times over"):
        for _ in range(20):
            size = size // 3 + size % 7
