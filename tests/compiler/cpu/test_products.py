"""Large matrix products and solves in machine code, against NumPy's own."""

import numpy as np
import pytest

from gradmend.compiler.backends.loops import products
from tests.compiler.cpu.harness import check, compiled, normal, scheduled


@pytest.fixture
def small_ones_too(monkeypatch):
    monkeypatch.setattr(products, "_FEWEST_TERMS", 1)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-11), (np.float32, 1e-3)])
def test_every_edge_of_the_blocks_and_tiles(dtype, tolerance):
    (w,) = normal((259, 531), dtype=dtype)
    program, _ = compiled(lambda x, w: x @ w, np.ones((2, 259), dtype), w)
    for rows in (0, 1, 7, 97, 1100):
        x, g = normal((rows, 259), (rows, 531), dtype=dtype)
        (y,), pullback = program([np.asarray(rows), x, w])
        for found, wanted in zip((y, *pullback([g])[1:]), (x @ w, g @ w.T, x.T @ g), strict=True):
            np.testing.assert_allclose(found, wanted, atol=tolerance)


def solved(a, b):
    return np.linalg.solve(a, b)


def gram(x):
    return x.T @ x


@pytest.mark.parametrize("shape", [(301, 130), (40, 700)])
def test_a_product_with_the_transpose_takes_one_product_each_way(shape):
    x, g = normal(shape, (shape[1],) * 2)
    program, inputs = compiled(gram, x)
    (y,), pullback = program(inputs)
    np.testing.assert_allclose(y, x.T @ x, atol=1e-11)
    np.testing.assert_allclose(pullback([g])[1], x @ (g + g.T), atol=1e-11)
    assert [text.count(" @ ") for text in scheduled(gram, x)] == [1, 1]


def recurrent(x, w):
    state = x.copy()
    for _ in range(9):
        state[:] = np.tanh(state @ w[:, :10] / 4)
    return state


def by_loops(x, w):
    out = x[:, :1] * w[0]
    for k in range(1, 10):
        for i in range(len(x)):
            for j in range(12):
                out[i, j] += x[i, k] * w[k, j]
    return out


def overlapping_targets(x, w):
    out = np.zeros(len(x) + 12)
    for i in range(len(x)):
        for j in range(12):
            for k in range(10):
                out[i + j] += x[i, k] * w[k, j]
    return out


def reads_its_target(x, w):
    out = x.copy()
    for i in range(len(x)):
        for j in range(10):
            for k in range(10):
                out[i, j] += out[i, k] * w[k, j]
    return np.tanh(out / 100)


FORMS = {
    "views": lambda x, w: x[::-1, 1:] @ w.T[2:, :0:-1].T,
    "a transposed result": lambda x, w: np.einsum("ik,kj->ji", x, w),
    "worked-out factors": lambda x, w: np.sin(x) @ (w.reshape(12, 10).T * 2),
    "a batch": lambda x, w: np.stack([x * n for n in range(8)]) @ np.stack([w + n for n in range(8)]),
    "joined axes": lambda x, w: np.einsum("iab,abj->ij", x[:, :8, None] * x[:, None], w * w[:8, None]),
    "a shared factor": lambda x, w: (x @ w) @ w.T + x @ w[:, :10],
    "both ways round": lambda x, w: w[:, :10] @ w[:, :10] + x.T @ x,
    "a time loop": recurrent,
    "loops": by_loops,
    "overlapping targets": overlapping_targets,
    "a strided factor": lambda x, w: np.stack([x, x * x], -1)[:, :, 1] @ w,
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_a_product(form, small_ones_too):
    arrays = normal((9, 10), (10, 12))
    assert " @ " in scheduled(FORMS[form], *arrays)[0]
    check(FORMS[form], *arrays)


def test_a_nest_that_only_looks_like_one_stays_loops(small_ones_too):
    x, w = normal((9, 10), (10, 12))
    assert " @ " not in scheduled(reads_its_target, x, w)[0]
    check(reads_its_target, x, w / 10)


def test_an_infinity_reaches_only_the_gradients_that_a_cotangent_leads_to(small_ones_too):
    x, w, g = normal((9, 10), (10, 12), (9, 12))
    g[0], g[:, 0] = 0, 0
    wanted = g @ w.T, x.T @ g
    x[0], w[:, 0] = np.inf, np.nan
    x[1, 3], wanted[1][3, 1:] = np.inf, np.inf * np.sign(g[1, 1:])
    program, inputs = compiled(lambda x, w: x @ w, x, w)
    for found, expected in zip(program(inputs)[1]([g])[1:], wanted, strict=True):
        np.testing.assert_allclose(found, expected)


@pytest.mark.parametrize(("batch", "size", "columns"), [((), 130, 70), ((9,), 30, 1), ((9,), 3, 2)])
def test_a_solve_has_the_gradient_of_its_equation_and_no_call_of_python(batch, size, columns):
    a, b, g = normal((*batch, size, size), *[(*batch, size, columns)] * 2)
    program, inputs = compiled(solved, a, b, batch=bool(batch))
    assert not program.interface.callouts
    (x,), pullback = program(inputs)
    by_b = np.linalg.solve(a.swapaxes(-1, -2), g)
    for found, wanted in zip((x, *pullback([g])[-2:]), (solved(a, b), -by_b @ x.swapaxes(-1, -2), by_b), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-11 * abs(wanted).max())


def implicit_steps(a, x):
    for _ in range(9):
        x = np.linalg.solve(a + np.outer(x, x) + 9 * np.eye(len(x)), np.cos(x))
    return x


def test_a_solve_in_a_time_loop():
    check(implicit_steps, *normal((9, 9), (9,)))
