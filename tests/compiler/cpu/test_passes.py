"""Fusing, replaying and padding: that each happens where it should, and keeps the results right."""

import re

import numpy as np
import pytest

from tests.compiler.cpu.harness import check, compiled, normal, scheduled, value_and_gradient


def chain(x, w):
    first = np.exp(np.tanh(x * w[0]))
    second = np.sin(first) * first
    return second * np.cos(second)


def reads_ahead(x, w):
    first = np.exp(np.tanh(x * w[0]))
    second = np.sin(first) * first[::-1]
    return second * np.cos(second) / second.sum(0)


def diffusion(x, w):
    field = x.copy()
    for _ in range(12):
        flux = np.exp(np.tanh(field * w[0]))
        heat = np.sin(flux) * np.cos(flux[::-1])
        field[:, 1:-1] += 0.1 * (heat[:, 2:] * heat[::-1, 1:-1] + heat[:, :-2] - 2 * heat[:, 1:-1])
    return field


def clipped_windows(x, w):
    out = np.zeros_like(x)
    for i in range(len(x)):
        for k in range(x.shape[1]):
            window = np.exp(x[i, max(k - 2, 0) : k + 3] * w[0, 0])
            out[i, k] = np.sum(window * window[::-1]) / np.sum(window)
    return out


def soft_recurrence(x, w):
    table = np.zeros_like(x)
    for i in range(len(x)):
        for k in range(2, x.shape[1]):
            near, far = table[i, k - 1], table[i, k - 2]
            table[i, k] = x[i, k] * w[0, k] + np.log(np.exp(near) + np.exp(max(far, -0.5)))
        table[i, 1] = 0
        table[i] *= 0.5
    return table


def rows_below(x, w):
    out = x.copy()
    for i in range(len(x)):
        for k in range(x.shape[1]):
            out[i, k] += np.dot(x[i + 1 :, 0], out[i + 1 :, k]) * w[0, k]
    return out


def rows_above(x, w):
    out = x.copy()
    for i in range(len(x)):
        for k in range(x.shape[1]):
            out[i, k] += np.dot(x[:i, 0], out[:i, k]) * w[0, k]
    return out


def sweeps(x, w):
    first, second = x.copy(), x * w[0]
    for _ in range(9):
        second[:, 1:-1] = inner = np.tanh(first[:, :-2] + first[:, 1:-1] * first[:, 2:])
        first[:, 1:-1] = 0.3 * (second[:, :-2] + second[:, 1:-1] + second[:, 2:])
        second[:, 2] = 0
        first[:, 1:-1] += 0.1 * inner
    return first, second


def shuffled(x, w):
    return np.exp(x.T.reshape(-1) * np.repeat(w[0], len(x)).reshape(-1, len(x)).reshape(-1)).reshape(3, -1) / x.sum()


def by_columns(x, w):
    out = np.tile(x, (3, 1))
    for t in range(1, x.shape[1]):
        out[:, t] = np.tanh(w[0, t] * out[:, t - 1] + out[:, t])
    return out


def across_columns(x, w):
    out = np.tile(x, (3, 1))
    for t in range(1, x.shape[1]):
        out[1:, t] = np.tanh(w[0, t] * out[:0:-1, t - 1] + out[:-1, t - 1])
    return out


def masked_means(x, w):
    return np.array([x[(x > low) & (x < low + 2)].mean() * w[0, 0] for low in np.linspace(-2, 0, 9)])


FUNCTIONS = [chain, reads_ahead, diffusion, clipped_windows, soft_recurrence, rows_below, rows_above, sweeps, shuffled]
FUNCTIONS += [by_columns, across_columns, masked_means]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_values_and_gradients(function, eager_schedule):
    check(function, *normal((5, 21), (2, 21)))


def scratch_arrays(text):
    return re.findall(r"^\s*m\d+: float\d+\[(.+)\]( kept)?$", text, re.MULTILINE)


def test_a_chain_of_arrays_stores_none_of_them():
    forward, _ = scheduled(chain, *normal((50, 21), (2, 21)))
    assert not scratch_arrays(forward)


def test_rows_go_through_time_in_strips_only_if_they_are_independent():
    arrays = normal((50, 400), (2, 400))
    assert "minimum(32," in scheduled(by_columns, *arrays)[0]
    assert "minimum(32," not in scheduled(across_columns, *arrays)[0]


def test_a_long_signal_gets_threads_and_code_of_its_own():
    program, _ = compiled(lambda x: np.tanh(x) + 1, np.ones(10))
    for size, uses_threads in ((10, False), (100_000, True), (11, False)):
        inputs = [np.asarray(size), x := np.linspace(0, 1, size)]
        assert program.kernel_for(inputs).compiled.uses_threads == uses_threads
        np.testing.assert_allclose(program(inputs)[0][0], np.tanh(x) + 1)


def test_a_long_recurrence_saves_its_state_and_not_its_temporaries():
    forward, _ = scheduled(diffusion, *normal((128, 4000), (2, 4000)))
    assert len([shape for shape, kept in scratch_arrays(forward) if kept and shape.startswith("12,")]) == 1


def test_a_long_formula_in_a_recurrence_is_not_worked_out_again():
    _, backward = scheduled(lambda x, w: np.tanh(_settling(x, w)), *normal((50, 40), (2, 40)))
    assert "log(" not in backward
    assert "exp(" not in backward


def _settling(x, w):
    level = x[:, 0] * 1
    for i in range(len(x)):
        for k in range(x.shape[1]):
            level[i] = x[i, k] + np.log(1 + np.exp(level[i]))
    return level


def test_an_array_that_is_read_ahead_of_its_writes_is_saved_once():
    forward, _ = scheduled(rows_below, *normal((50, 21), (2, 21)))
    assert all(shape.count(",") < 2 for shape, _ in scratch_arrays(forward))


def test_a_clipped_window_has_a_fixed_size():
    forward, _ = scheduled(clipped_windows, *normal((50, 21), (2, 21)))
    assert "float32[5]" in forward


def test_indices_are_all_checked_before_a_later_loop_uses_them(eager_schedule):
    def backwards(x, places):
        picked = np.exp(np.tanh(x[places]))[::-1]
        return picked * np.sin(picked)

    with pytest.raises(IndexError):
        value_and_gradient(backwards, np.ones(4), np.array([0] * 40 + [2**40]))


def branches_on_a_sum(x, p):
    out, ranks, seen = np.zeros(len(x)), np.zeros(len(x), int), 0
    for i in range(len(x)):
        level = p[1]
        if x[i].sum() < 1.0:
            level, seen = p[0], seen + 1
        ranks[i] = seen
        for _ in np.ndindex(30, 100):
            level = 0.001 * level**2 + 0.999 * level
        out[i] = level
    return out, ranks


def indexes_by_a_running_total(x, p):
    out, running = np.zeros(len(x)), np.zeros_like(x)
    for i in range(len(x)):
        total = 0.0
        for k in range(x.shape[1]):
            total = total + x[i, k]
            running[i, k] = total
        level = p[int(total)]
        for _ in np.ndindex(30, 100):
            level = 0.001 * level**2 + 0.999 * level
        out[i] = level
    return out, running


@pytest.mark.parametrize("batch", [2, 40])
@pytest.mark.parametrize("function", [branches_on_a_sum, indexes_by_a_running_total])
def test_the_gradient_follows_the_value_where_the_order_of_a_sum_decides(function, batch):
    x, p = np.zeros((batch, 1024)), np.array([0.5, -0.5])
    x[:, :10] = 0.1
    (out, *_), (*_, by_p) = value_and_gradient(function, x, p)
    assert (by_p != 0).tolist() == [out[0] > 0, out[0] < 0]


def test_norms_of_all_pairs_save_nothing_for_each_pair():
    def nearest(x, w):
        return sum(min(np.linalg.norm(a - b) for b in w) + sum(np.exp(-np.std(a * b)) for b in w) for a in x)

    forward, _ = scheduled(nearest, *normal((1000, 50), (2000, 50)))
    assert not [shape for shape, kept in scratch_arrays(forward) if kept and "," in shape]


def shrinking(x, w):
    left = x.ravel()
    while len(left) > 70:
        left = np.tanh(np.exp(left * w[0, 0]) - left.mean())
        left = left[left > np.sort(left)[9]]
    return left.sum()


def test_a_loop_whose_count_is_data_claims_its_tape_ahead(eager_schedule):
    arrays = normal((5, 21), (2, 21))
    check(shrinking, *arrays)
    forward, _ = scheduled(shrinking, *arrays)
    assert set(re.findall(r"^( *)grow ", forward, re.MULTILINE)) == {"  "}


def rows_that_are_alive(x, w):
    state = x.copy()
    for step in range(20):
        alive = x[:, step] > 0
        state[alive] = np.tanh(np.column_stack([state[alive], x[alive, :2]]) @ w)
    return state


def columns_that_are_alive(x, w):
    state = x.T.copy()
    for step in range(20):
        alive = x[:, step] > 0
        state[:, alive] = np.tanh(w.T @ np.vstack([state[:, alive], x[alive, :2].T]))
    return state


@pytest.mark.parametrize("function", [rows_that_are_alive, columns_that_are_alive])
def test_a_product_of_a_selection_saves_its_operand_and_not_each_term(function, eager_schedule):
    x, w = normal((5, 21), (23, 21))
    check(function, x, w / 5)
    forward, _ = scheduled(function, x, w)
    assert not [shape for shape, kept in scratch_arrays(forward) if kept and "21" in shape and "23" in shape]


def test_the_adjoint_of_a_complex_array_is_neither_cleared_nor_copied():
    _, backward = scheduled(lambda x: np.abs(np.fft.fft(np.fft.fft(x) * x)), *normal((50, 400)))
    assert backward.count("callout") == 2
    assert not re.search(r", [01]\] = 0\.0", backward)


def _several_views(x, w):
    product, order = x @ w, np.argmax(x, 1)
    return product.reshape(-1), product, product.T, np.cumsum(x, 1)[:, ::-1], np.cumsum(x, 0), 2 * order + 1


def test_a_result_is_made_in_its_output_unless_it_is_moved_on_the_way():
    check(_several_views, *normal((5, 4), (4, 5)))
    forward, backward = scheduled(lambda x, w: (x @ w).reshape(-1), *normal((200, 300), (300, 100)))
    assert "for " not in forward + backward
