"""Recurrences along the rows of a batch: in lanes through transposed strips, and replayed a stretch at a time."""

import math

import numpy as np
import pytest

from tests.compiler.cpu.harness import check, normal, scheduled, value_and_gradient


def delay_line(x, w):
    out = np.zeros_like(x)
    for i in range(len(x)):
        last = before = 0.0
        for t in range(x.shape[1]):
            last, before = w[0] * x[i, t] + 0.5 * last - 0.2 * before, last
            out[i, t] = last
    return out


def reads_its_own_past(x, w):
    out = x.copy()
    for i in range(len(x)):
        for t in range(3, x.shape[1]):
            out[i, t] += 0.4 * np.tanh(out[i, t - 1] * w[0]) + out[i, t - 2] * 0.1 + x[i, t - 3] * w[1]
    return out


def adds_to_a_shared_signal(x, w):
    out = np.zeros(x.shape[1] + 3 * len(x), x.dtype)
    for i in range(len(x)):
        level = w[0]
        for t in range(x.shape[1]):
            level = np.tanh(level + x[i, t])
            out[3 * i + t] += level
    return out


def in_some_rows_only(x, w):
    out = np.ones_like(x)
    for i in range(len(x)):
        if x[i, 0] > 0:
            level = w[1]
            for t in range(x.shape[1] - 1):
                level = 0.5 * level + math.log(1 + x[i, t + 1] ** 2) if x[i, t] > 0 else 0.9 * level
                out[i, t] = level
    return out


RECURRENCES = [delay_line, reads_its_own_past, adds_to_a_shared_signal, in_some_rows_only]


@pytest.mark.parametrize("function", RECURRENCES)
def test_a_batch_that_leaves_lanes_idle_and_a_row_that_ends_within_a_strip(function, eager_schedule):
    check(function, *normal((19, 83), (2,)))


def test_single_precision_agrees_with_double():
    arrays = normal((37, 4200), (2,), dtype=np.float32)
    check(delay_line, *(wide := [array[:9].astype(np.float64) for array in arrays]))
    (value,), (gradient, _) = value_and_gradient(delay_line, *arrays)
    (wanted,), (wanted_gradient, _) = value_and_gradient(delay_line, *wide)
    np.testing.assert_allclose(value[:9], wanted, atol=1e-5)
    np.testing.assert_allclose(gradient[:9], wanted_gradient, atol=1e-5)


def test_a_long_row_keeps_a_short_tape_and_is_written_once():
    forward, backward = scheduled(delay_line, *normal((32, 16000), (2,)))
    assert "is_transposing" in forward
    assert "is_transposing" in backward
    assert "[16000]" not in backward
    assert "< 16000" not in backward
