"""Sorting, and looking for extremes in lanes, against NumPy where keys tie or are NaN."""

import numpy as np
import pytest

from tests.compiler.cpu.harness import compiled, normal, scheduled, value_and_gradient


def tied_keys(rows, length, dtype=np.float64):
    keys = np.round(normal((rows, length))[0] * 2).astype(dtype)
    keys[1::3, ::4] = np.nan
    return keys


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("length", [1, 9, 137])
def test_sorting_is_stable_and_puts_nan_last(length, dtype):
    kernel, _ = compiled(lambda x: np.argsort(x, kind="stable"), tied_keys(3, length, dtype))
    for keys in (tied_keys(2, length), tied_keys(5, length), tied_keys(9, length)[::3], *normal((4, length))):
        (order,), _ = kernel([np.asarray(len(keys)), keys.astype(dtype)])
        np.testing.assert_array_equal(order, np.argsort(keys, kind="stable"))


def test_the_positions_of_a_mask():
    def weighed_positions(x):
        return np.array([np.sum(np.diff(np.flatnonzero(row > 0)) ** 2 * 1.0) + row[0] for row in x])

    (x,) = normal((4, 150))
    x[1], x[2] = 1, -1
    np.testing.assert_allclose(value_and_gradient(weighed_positions, x)[0][0], weighed_positions(x))


def by_hand(beats):
    def search(row):
        best, place = row[0] * 0 - 1, -1
        for k in range(len(row)):
            if k % 5 != 3 and beats(row[k], best):
                best, place = row[k], k
        return best, place

    return search


def running(row):
    best = np.inf
    for value in row:
        best = np.minimum(best, value)
    return (best,)


SEARCHES = {
    "argmax": lambda row: (row.max(), row.argmax()),
    "argmin": lambda row: (row.min(), row.argmin()),
    "first larger": by_hand(lambda new, old: new > old),
    "last larger": by_hand(lambda new, old: new >= old),
    "last smaller": by_hand(lambda new, old: new <= old),
    "running minimum": running,
    "forgets after nan": by_hand(lambda new, old: not new <= old),
}


@pytest.mark.parametrize("name", SEARCHES)
def test_lanes_find_the_winner_that_python_does(name):
    search, rows = SEARCHES[name], tied_keys(9, 75)
    rows[1::3, 0], rows[2], rows[5, :70] = 1, -np.inf, -1
    assert ("lanes" in scheduled(search, rows[0])[0]) == (name != "forgets after nan")
    kernel, _ = compiled(search, rows[0])
    for row in (row[:length] for row in rows for length in (1, 20, 32, 75)):
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(kernel([np.asarray(len(row)), row])[0], search(row))


@pytest.mark.parametrize("offset", [1.0, -1e9, 2**60])
def test_long_rows_of_keys_that_differ_only_in_their_last_bits(offset):
    steps = np.random.default_rng(0).integers(0, 900, (70, 600))
    keys = offset + steps * (np.spacing(offset) if isinstance(offset, float) else 1)
    kernel, inputs = compiled(lambda x: np.argsort(x, kind="stable"), keys)
    np.testing.assert_array_equal(kernel(inputs)[0][0], np.argsort(keys, kind="stable"))
