"""Integers and bools that lie among floats, or that Python and NumPy treat differently."""

import numpy as np


def _rows(x):
    rows = []
    for i, row in enumerate(x):
        if row[0] > -0.5:
            rows.append([row[1], i % 3, bool(row[2] > 0)])
    return rows


def count_from_a_row_repeats_a_list(x, w):
    return sum(np.prod([value] * count) for value, count, _ in _rows(x)) * w


def index_from_a_row(x, w):
    return sum(row[0] * w[row[1]] for row in _rows(x))


def array_of_counts_truncates(x, w):
    total = 0.0
    for value, count, _ in _rows(x):
        whole = np.array([count, count])
        whole[0] = value * 3
        total += whole.sum() * w[0]
    return total


def array_of_flags_is_a_mask(x, w):
    rows = [[i, bool(row[0] > 0)] for i, row in enumerate(x)]
    return x[np.array([flag for _, flag in rows])].sum(0) * w


def blocks_pooled_on_a_stack(x, w):
    blocks = []
    for row in x:
        blocks.append([row @ w, 1])
        while len(blocks) > 1 and blocks[-2][0] > blocks[-1][0]:
            mean, count = blocks.pop()
            top = blocks[-1]
            top[0] = (top[0] * top[1] + mean * count) / (top[1] + count)
            top[1] += count
    fit = []
    for mean, count in blocks:
        fit.extend([mean] * count)
    return np.array(fit) @ x


def count_that_later_becomes_a_float(x, w):
    rows, total = _rows(x), 0.0
    for _ in x:
        for row in rows:
            total += row[0] * row[1]
            row[1] += w[0]
    return total


def pythons_bools_add_up(x, w):
    return sum((bool(row[0] > 0) + bool(row[1] > 0) + ((row[0] in row) + (row[1] in row))) * row @ w for row in x)


def chained_comparisons_are_numpys(x, w):
    return sum((~(0 < row[0] < 1) * 2.0 + ((-1 < row[1] < 1) + (-1 < row[2] < 1))) * row @ w for row in x)


def array_of_no_axes_scales_a_list(x, w):
    return sum(np.prod(np.where(row[0] > 0, 2, 3) * [row[1], w[0]] + np.where(row[1] > 0, 1.0, 2.0) * [w[1]]) for row in x)


def count_halved_after_the_loop(x, w):
    rows = []
    for row in x:
        rows.append([row @ w, 1])
    rows[-1][1] *= 0.5
    return sum(value * count for value, count in rows)


def row_made_longer_keeps_its_index(x, w):
    return sum(w[(row + [1.0])[1]] * row[0] for row in _rows(x))


def flags_in_rows_beside_a_list_of_indices(x, w):
    rows, kept = [[0.0, True]], [0]
    for i, row in enumerate(x):
        if row[0] > 0:
            rows.append([row @ w, False])
            kept.append(i)
    return sum(value for value, _ in rows) + np.mean(kept)
