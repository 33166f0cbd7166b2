"""Python's integers past 64 bits: the compiled code hands such a call to Python."""

import numpy as np
import pytest

import gradmend
from gradmend.compiler.frontend import tracing
from tests.compiler import oracle
from tests.compiler.reference import evaluate


def factorials(x):
    factorial, total = 1, 0.0
    for i in range(1, len(x)):
        factorial *= i
        total += (x[i] + 9) ** i / factorial
    return total


def shifts(x):
    return sum(x[i] * (1 << i) / 2.0**i for i in range(len(x)))


def powers(x):
    return sum(x[i] * 3**i / 3.0**i for i in range(len(x)))


def powers_of_the_index(x):
    return sum(x[i] * i**12 / (i + 1.0) ** 12 for i in range(len(x)))


def congruential(x):
    state, total = 1, 0.0
    for value in x:
        state = (state * 1021 + 1) % (2**61 - 1)
        total += value * (state % 7)
    return total


FUNCTIONS = [factorials, shifts, powers, powers_of_the_index, congruential]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_what_fits_is_compiled(function):
    x = np.random.default_rng(0).normal(size=5)
    np.testing.assert_allclose(evaluate(*tracing.capture_graph(function, x)), [function(x)])


@pytest.mark.filterwarnings("ignore::gradmend.compiler.errors.SlowRouteWarning")
@pytest.mark.parametrize(("framework", "mode"), [("torch", "eager"), ("tensorflow", "staged")])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_what_does_not_fit_is_right(function, framework, mode):
    x = np.random.default_rng(0).normal(size=70)
    oracle.check(gradmend.differentiable(function), function, [x], framework, mode)
