"""Time loops that are split into blocks give the gradient that they give unsplit, from a far shorter tape."""

import numpy as np
import pytest

from gradmend.compiler.backends.cpu import Program
from gradmend.compiler.frontend.tracing import capture_graph
from gradmend.compiler.transforms import checkpoints

STATE = np.random.default_rng(0).normal(size=64)
FORCING = np.random.default_rng(1).normal(size=1001) / 10


def diffusion(u, forcing):
    u = u.copy()
    for push in forcing:
        u[1:-1] += 0.01 * np.tanh(u[2:] + u[:-2] - 2 * u[1:-1] + push)
    return u


def with_history_and_a_decision_on_a_sum(u, forcing):
    energies = np.zeros(len(forcing))
    for t in range(len(forcing)):
        energies[t] = energy = (u * u).sum()
        u = u + (0.01 if energy < 60 else -0.01) * np.sin(u + forcing[t])
    return energies


def until(u, forcing):
    time = 0.0
    while time < 10:
        u = u + 0.01 * np.sin(u * forcing[0])
        time += 0.01 + 1e-5 * u[0] ** 2
    return u * time


def nested(u, forcing):
    for block in range(50):
        for step in range(20):
            u = u + 0.01 * np.sin(u * forcing[20 * block + step])
    return u


def by_rows(u, forcing):
    out = np.zeros((2, len(u)))
    for row in range(2):
        v = u * (1 + row)
        for push in forcing:
            v = v + 0.01 * np.sin(v * push)
        out[row] = v
    return out


def gradients_and_tape(function):
    graph, inputs, sizes = capture_graph(function, STATE, FORCING)
    (output,), pullback = Program(graph)([*map(np.asarray, sizes), *inputs])
    return [output, *pullback([np.cos(output)])[-2:]], pullback.kept.size()


@pytest.mark.parametrize("function", [diffusion, with_history_and_a_decision_on_a_sum, until, nested, by_rows])
def test_blocks_change_only_the_tape(function, monkeypatch):
    expected, _ = gradients_and_tape(function)
    monkeypatch.setattr(checkpoints, "_LONG_RUN", 2**16)
    monkeypatch.setattr(checkpoints, "_TYPICAL_LONG_COUNT", 2**10)
    found, tape = gradients_and_tape(function)
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-12)
    assert tape < len(FORCING) * STATE.nbytes / 3


def test_a_sum_over_many_steps_is_left_alone():
    def product(a, b):
        c = np.zeros((len(a), len(a)))
        for k in range(len(b)):
            c += np.sin(a[:, None] * b[k])
        return c

    assert not checkpoints.Checkpointer(capture_graph(product, STATE, FORCING)[0])


def test_the_value_alone_keeps_no_tape():
    graph, inputs, sizes = capture_graph(diffusion, STATE, FORCING)
    _, pullback = Program(graph).wrt(())([*map(np.asarray, sizes), *inputs])
    assert pullback.kept.size() < 2 * (STATE.nbytes + FORCING.nbytes)
