"""Loops of each kind, against NumPy and finite differences. Each takes a batch of rows of 12, and a vector of 12."""

import numpy as np
import pytest

from gradmend.compiler.errors import NotDifferentiableError
from tests.compiler.framework.support import cases, check, counts, named, normal

PARALLEL, parallel = cases()
SEQUENTIAL, sequential = cases()


@parallel
def nearest_with_its_index(x, w):
    out = np.zeros(len(x))
    for i in range(len(x)):
        best, at = np.inf, 0
        for k in range(len(w)):
            gap = abs(x[i, k] - w[k])
            if w[k] > -1 and gap <= best:
                best, at = gap, k
        out[i] = best + at * w[at]
    return out


@parallel
def extremes_in_each_spelling(x, w):
    a = b = c = -np.inf
    d = w.copy()
    for row in x[1:]:
        d = np.minimum(d, row)
        for value in row:
            a, b, c = max(a, value), max(value * w[0], b), np.maximum(c, -value)
    return np.tanh(a), np.tanh(b), np.tanh(c), d


@parallel
def products_and_counts(x, w):
    product, count, longest, seen = 1.0, 0, 0, False
    for row in x:
        for k, value in enumerate(row):
            if value > w[k]:
                product *= 1 + 0.1 * value
                count += 1
                longest = max(longest, k)
                seen = seen or value > 1
    return product * count + longest + seen


@parallel
def histogram(x, w):
    bins = np.zeros(5)
    for row in x:
        for value, weight in zip(row, w, strict=True):
            bins[int(abs(value) * 3) % 5] += weight * value
    return bins


@parallel
def the_last_write_wins(x, w):
    slots, last = w[:4].copy(), 0.0
    for row in x:
        for value in row:
            slots[int(abs(value) * 7) % 4] = value
            if value > 0.5:
                last = value * w[0]
    return slots, last


@parallel
def windows_that_run_over_the_edge(x, w):
    out = np.zeros_like(x)
    for n in range(len(x)):
        for t in range(len(w)):
            window = x[n, max(t - 2, 0) : t + 3]
            joined = np.concatenate([window, w[:t]])
            out[n, t] = window.mean() + np.sort(window)[1] + joined.max() + np.dot(x[n, :t], w[:t]) + np.argmin(window)
    return out


@parallel
def strides_and_reversals(x, w):
    out = np.ones((len(x), 25))
    for n in range(len(x)):
        for t in range(len(w)):
            out[-1 - n, 23 - 2 * t] = x[n, -t] * w[::-1][t]
    return out


@parallel
def a_solve_in_a_branch(x, w):
    out = np.zeros((len(x), 2))
    for n, row in enumerate(x):
        matrix = row[:4].reshape(2, 2) * (row[4] > 0)
        if row[4] > 0:
            out[n] = np.linalg.solve(matrix, w[:2])
    return out


@parallel
def scans_and_a_mask(x, w):
    return np.cumprod(x, 0), np.maximum.accumulate(x, 1), np.prod(x, 0), np.sum(np.cumsum(x[x > w]))


@sequential
def running_totals(x, w):
    out, total = np.zeros_like(x), 0.0
    for n in range(len(x)):
        for t in range(len(w)):
            out[n, t] = total
            total += x[n, t] * w[t]
            out[n, t] *= total
    return out, total


@sequential
def recurrent_cell(x, w):
    state, outputs = np.zeros(12), []
    for row in x:
        state = np.tanh(np.outer(w, w) @ row + state[::-1] * w)
        outputs.append(state)
    return np.array(outputs)


@sequential
def each_row_stops_by_itself(x, w):
    out = np.zeros(len(x))
    for n, row in enumerate(x):
        guess, tries = 1.0 + row[0] ** 2, 0
        while True:
            tries += 1
            better = (guess + (2 + w[0] ** 2 + row[1] ** 2) / guess) / 2
            if abs(better - guess) < 1e-3 or tries >= 30:
                break
            guess = better
        out[n] = guess
    return out


@sequential
def substitution(x, w):
    out = np.zeros_like(x)
    for n in range(len(x)):
        for t in range(len(w)):
            out[n, t] = x[n, t] - 0.3 * np.dot(out[n, :t], w[:t])
    return out


@sequential
def appended_under_a_condition(x, w):
    kept = [w[0]]
    for row in x:
        if row[0] > kept[-1] - 1:
            kept.append(row[1] * kept[-1])
    return np.mean(kept)


@sequential
def integers_with_no_limit(x, w):
    out = np.zeros(len(x))
    for n, row in enumerate(x):
        a, b = 360, int(abs(row[0]) * 50) + 1
        while b != 0:
            a, b = b, a % b
        out[n] = a * row[1] * w[0]
    return out


@sequential
def passes_over_the_batch(x, w):
    state = x[:, 0].copy()
    for weight in w:
        carry = weight
        for n in range(1, len(x)):
            carry = np.sin(carry + state[n - 1])
            state[n] += 0.3 * carry
        state[1:] *= 0.9
        state = state + np.full(len(x), carry * weight) / 4
    return state


def halved_with_no_limit(x, w):
    value = 5 + np.sum(x * w) ** 2
    while value > 1:
        value = value / 2
    return value


@pytest.mark.parametrize("function", PARALLEL + SEQUENTIAL, ids=named)
class TestLoop:
    @pytest.mark.parametrize("batch", [1, 7])
    def test_eagerly(self, function, batch):
        check(function, normal((batch, 12), 12))

    @pytest.mark.sampled(3)
    def test_with_an_unknown_batch_under_xla(self, function):
        check(function, normal((5, 12), 12, seed=1), "tensorflow", "unknown xla")

    @pytest.mark.sampled(2)
    def test_under_jax_jit(self, function):
        check(function, normal((5, 12), 12, seed=2), "jax", "staged")

    def test_only_a_recurrence_stays_a_loop(self, function):
        assert bool(counts(function, normal((5, 12), 12))["loop"]) == (function in SEQUENTIAL)


def test_a_loop_with_no_steps_under_xla():
    check(passes_over_the_batch, normal((1, 12), 12), "tensorflow", "unknown xla")


@pytest.mark.parametrize(("framework", "mode"), [("torch", "eager"), ("jax", "eager"), ("tensorflow", "unknown")])
def test_a_while_with_no_limit(framework, mode):
    check(halved_with_no_limit, normal((3, 12), 12), framework, mode)


@pytest.mark.parametrize(("framework", "mode"), [("jax", "staged"), ("tensorflow", "xla")])
def test_xla_needs_a_limit(framework, mode):
    with pytest.raises(NotDifferentiableError, match=r"(?s)limit.*while value > 1"):
        check(halved_with_no_limit, normal((3, 12), 12), framework, mode)
