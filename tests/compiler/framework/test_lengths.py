"""Rows that are padded, with their true lengths in another array."""

import itertools

import numpy as np
import pytest

from gradmend.compiler.errors import NotDifferentiableError
from tests.compiler.framework.support import check, counts, lowered, named, normal
from tests.compiler.oracle import KERNELS, loaded
from tests.frameworks.drivers import imported

(X,), LENGTHS = normal((5, 6)), np.array([6, 0, 3, 1, -2])


def summed(x, lengths):
    out = np.zeros(len(x))
    for row in range(len(x)):
        for t in range(lengths[row]):
            out[row] += x[row, t] ** 2
    return out


def smoothed_unless_empty(x, lengths):
    out = np.zeros(len(x))
    for row, n in enumerate(lengths):
        if n <= 0:
            continue
        for t in range(1, n):
            out[row] = np.tanh(out[row] + x[row, t] - x[row, t - 1])
    return out


def pairs(x, lengths):
    total = 0.0
    for row, n in zip(x, lengths, strict=True):
        for i, j in itertools.combinations(range(n), 2):
            total += np.sin(row[i] * j - row[j])
    return total


def as_many_as_are_positive(x, lengths):
    out = np.zeros(len(x))
    for row, n in enumerate(lengths):
        for k in range(np.count_nonzero(x[row] > 0)):
            out[row] += np.sin(k * x[row, 0])
        out[row] += x[row, :n] @ np.arange(n) if n > 0 else 0.0
    return out


def around_the_row(x, lengths):
    out = np.zeros(len(x))
    for row in range(len(x)):
        for t in range(lengths[row]):
            if t < 3:
                out[row] += x[row, t]
            out[row] += x[row, t % 6] ** 2
    return out


@pytest.mark.parametrize("function", [summed, smoothed_unless_empty, pairs, as_many_as_are_positive], ids=named)
def test_the_array_that_is_indexed_bounds_the_length(function):
    check(function, [X, LENGTHS], "jax", "staged")
    assert function is smoothed_unless_empty or not counts(function, [X, LENGTHS])["loop"]
    torch = imported("torch")
    with pytest.raises((IndexError, NotDifferentiableError), match="test_lengths"):
        lowered(function)(torch.tensor(X), torch.tensor(LENGTHS + 1))


def test_a_length_that_may_pass_the_array_is_not_bounded():
    check(around_the_row, [X, LENGTHS + 9])


def test_a_count_outside_all_loops():
    def repeated(x, n):
        state = x[0]
        for _ in range(min(2 * n, 9)):
            state = np.sin(state + x[1])
        for t in range(n):
            state = state * x[t]
        return state + x[:n].sum(0)

    check(repeated, [X, np.array(3)], "jax", "staged")


def test_a_ranking_loss_under_xla():
    kernel = loaded(KERNELS / "extra" / "lambda_rank.py")
    check(kernel.kernel, kernel.inputs(np.random.default_rng(0), 1), "tensorflow", "xla")
