"""Views, copies and writes in place. Each public function takes `x` of shape (n, 3) and `w` of shape (3,)."""
import numpy as np


def write_through_a_view(x, w):
    y = x * 2
    column = y[:, 1]
    column *= w[0]
    y.T[2] += column
    y.reshape(-1)[::2] *= w[1]
    return y


def view_sees_a_later_write(x, w):
    y = x.copy()
    row, element, frozen = y[0], y[0, 0], y[0].copy()
    y[0] = y[0] * w
    return row * element + frozen


def operand_overwritten_after_use(x, w):
    y = x + 1
    z = y * y * w
    y[:] = np.sin(z)
    y *= y
    return z + y


def result_overwritten_after_use(x, w):
    y = np.exp(x * w)
    y[0] = 0
    y[:, 1] *= y[:, 2]
    return y


def overlapping_assignment(x, w):
    y = x * w
    y[1:] += y[:-1]
    y[:, :2] = y[:, 1:]
    y[:] = y[::-1]
    return y


def swap_rows_by_tuple(x, w):
    y = x * w
    y[0], y[-1] = y[-1], y[0]
    y[:, [0, 1]] = y[:, [1, 0]]
    return y


def in_place_reaches_both_names(x, w):
    a = b = np.zeros(3)
    for row in x:
        a += row * w
        b *= 0.5
    return a


def rebinding_reaches_one_name(x, w):
    a = b = w * 1.0
    for row in x:
        a = a + row
        b *= 0.5
    return a * b


def swapped_buffers(x, w):
    old, new = w.copy(), np.zeros(3)
    for row in x:
        for j in range(3):
            new[j] = old[j - 1] * row[j] + 0.5 * new[j]
        old, new = new, old
    return old - 2 * new


def previous_is_an_alias(x, w):
    current = w.copy()
    total = 0.0
    for row in x:
        previous = current
        current += row
        total += np.sum(current * previous)
    return total


def appended_alias(x, w):
    state, history = w.copy(), []
    for row in x:
        state *= np.cos(row)
        history.append(state)
    return np.array(history)


def appended_copy(x, w):
    state, history = w.copy(), []
    for row in x:
        state *= np.cos(row)
        history.append(state.copy())
    return np.stack(history)


def appended_then_changed(x, w):
    rows = []
    for row in x:
        made = row * w
        rows.append(made)
        made[0] = made[1] * made[2]
    return np.array(rows)


def alias_chosen_by_data(x, w):
    positive, negative = np.zeros(3), np.zeros(3)
    for row in x:
        target = positive if row[0] > 0 else negative
        target += row * w
    return positive - 2 * negative


def view_carried_between_rounds(x, w):
    y = x * w
    previous = y[0]
    for i in range(1, len(y)):
        previous *= 0.5
        y[i] += previous
        previous = y[i]
    return y


def best_row_is_a_view(x, w):
    y = x * w
    best = y[0]
    for row in y:
        if row[0] > best[0]:
            best = row
    best *= 3
    return y


def rows_changed_while_iterating(x, w):
    y = x * w
    for i, row in enumerate(y):
        row /= 1 + row @ row
        if i + 1 < len(y):
            y[i + 1] += row
    return y


def elements_changed_while_iterating(x, w):
    y = x[:, 0] * w[0]
    total = 0.0
    for i, value in enumerate(y):
        y[(i + 1) % len(y)] *= w[1]
        total += value * y[i]
    return total


def _normalise(values):
    values -= values.mean()
    values = values * 2
    values += 1


def helper_changes_its_argument(x, w):
    y = x * w
    for row in y:
        _normalise(row)
    return y


def changes_its_own_argument(x, w):
    x[0] *= w
    w += x[-1]
    return x * w


def asarray_is_no_copy(x, w):
    y = x * w
    same, other, flat, apart = np.asarray(y), np.array(y), y.ravel(), y.flatten()
    same[0, 0] = w[0]
    other[0, 1] = w[1]
    flat[2] = w[2] ** 2
    apart[0] = 7
    return y + other + apart[0]


def reshape_of_a_transpose_is_a_copy(x, w):
    y = np.concatenate([x, x]) * w
    flat = y.T.reshape(-1)
    flat[0] = 9.0
    return y + flat[1]


def transposed_result_keeps_its_layout(x, w):
    y = (np.concatenate([x, x]) * w).T * 2
    flat = y.T.reshape(-1)
    flat[0] = w[0]
    return y


def fancy_index_is_a_copy(x, w):
    y = x * w
    picked = y[[0, -1]]
    picked *= 3
    y[[0, 0], [1, 1]] += w[:2]
    return y + picked[0]


def repeated_indices(x, w):
    out = np.zeros(2)
    np.add.at(out, (x[:, 0] > 0).astype(int), x @ w)
    last = np.zeros(2)
    last[[0, 1, 0]] = w
    return out * last


def masked_writes(x, w):
    y = x * w
    y[y < 0] *= 0.1
    y[np.abs(x) > 1] = w[0]
    return y


def ufunc_out(x, w):
    y = np.empty_like(x)
    np.multiply(x, w, out=y)
    np.tanh(y, out=y)
    np.add(y[:, 0], y[:, 1], out=y[:, 2])
    np.divide(x, w, out=y, where=x > 0.5)
    return y


def negative_indices_and_clipped_slices(x, w):
    total = 0.0
    for i in range(len(x)):
        total += x[i - 1, -1] * w[-1 - i % 3] + x[i:i + 3, 1:99].sum() * w[0] + x[i - 2:i].sum() + x[:-i, 0].sum()
    return total


def integer_array_truncates(x, w):
    counts = np.zeros(3, dtype=int)
    for row in x:
        counts[:] = counts + row * 3
    return counts * w + x[0]


def zero_dimensional_accumulator(x, w):
    total = np.zeros(())
    alias = total
    for row in x:
        total += row @ w
    return alias * 2


def scratch_reused_between_rounds(x, w):
    scratch, out = np.zeros(3), np.zeros(len(x))
    for i, row in enumerate(x):
        for j in range(3):
            if row[j] > 0:
                scratch[j] = row[j] * w[j]
        out[i] = scratch @ scratch
    return out


def gauss_seidel(x, w):
    y = x.copy()
    for _ in range(2):
        for i in range(len(y)):
            for j in range(3):
                y[i, j] = 0.4 * (y[i - 1, j] + y[i, (j + 1) % 3]) * w[j]
    return y


def split_gives_views(x, w):
    y = x * w
    left, right = np.split(y, [1], axis=1)
    left += 1
    right *= left
    np.swapaxes(y, 0, 1)[0] *= w[0]
    np.flip(y, 1)[:, 0] += w[1]
    np.expand_dims(y, 0)[0, 0] *= 2
    return y


def broadcast_view_sees_a_write(x, w):
    v = w * 1.0
    wide = np.broadcast_to(v, x.shape)
    v[0] = x[0, 0]
    return wide * x


def constant_buffer_overwritten(x, w):
    weights, total = np.ones(3), 0.0
    for row in x:
        total += np.sum(weights * row * w)
        weights *= 0.5
        weights[0] += 1
    return total


def index_array_overwritten(x, w):
    order, total = np.array([2, 0, 1]), 0.0
    for row in x:
        total += np.sum(row[order] * w)
        order[:] = np.roll(order, 1)
    return total


def filled_and_sorted_in_place(x, w):
    y = x * w
    y.sort(axis=1)
    square = np.outer(w, y[0])
    np.fill_diagonal(square, y[-1])
    y[0].fill(w[0])
    return y @ square


def returns_its_argument(x, w):
    return x, w[::-1], x


def written_through_nditer(x, w):
    y = x * w
    with np.nditer(y, flags=["multi_index"], op_flags=["readwrite"]) as walk:
        for value in walk:
            value[...] = value * w[walk.multi_index[1]]
    return y


def window_view_sees_a_write(x, w):
    line = np.concatenate([w, x[:, 0]])
    windows = np.lib.stride_tricks.sliding_window_view(line, 3)
    for i in range(len(x)):
        line[i + 3] += windows[i] @ w
    return line


def diagonal_is_a_view(x, w):
    square = np.outer(w, x[0])
    diagonal = np.diag(square)
    np.einsum("ii->i", square)[:] *= w
    return diagonal + square


_SCRATCH = np.zeros(3)


def global_scratch_array(x, w):
    total = 0.0
    for row in x:
        _SCRATCH[:] = row * w
        total += _SCRATCH @ _SCRATCH
    return total


def array_of_objects(x, w):
    table = np.array([[None] * 3] * len(x))
    for i, j in np.ndindex(x.shape):
        table[i, j] = x[i, j] * w[j]
    return table.astype(float)


def ravel_copies_a_view_with_gaps(x, w):
    y = x * w
    column, turned, row = y[:, 0].ravel(), np.ascontiguousarray(y.T), y[0].ravel()
    column += 1
    turned *= 2
    row *= 3
    return y, column, turned
