"""Multiply-and-sum is a matrix product however it is spelt, and code that only moves elements is one gather."""

import numpy as np
import pytest

from gradmend.compiler.backends.framework import dialect
from tests.compiler.framework.support import cases, check, counts, grades, named, normal, ops_of
from tests.compiler.oracle import KERNELS, loaded

MATMULS, matmul = cases()
PRODUCTS, product = cases()
CONVOLUTIONS, convolution = cases()
matmul(loaded(KERNELS / "core_matmul.py").kernel)
convolution(loaded(KERNELS / "core_unrolled_conv.py").kernel)


@matmul
def inner_index_first(x, w):
    out = np.zeros((len(x), w.shape[1]))
    for k in range(len(w)):
        for j in range(w.shape[1]):
            for i in range(len(x)):
                out[i, j] = w[k, j] * x[i, k] + out[i, j]
    return out


@matmul
def appended_to_lists(x, w):
    rows = []
    for sample in x:
        row = []
        for column in w.T:
            total = 0
            for a, b in zip(sample, column, strict=True):
                total += a * b
            row.append(total)
        rows.append(row)
    return np.array(rows)


@matmul
def comprehensions(x, w):
    return np.array([[sum(row[k] * w[k, j] for k in range(len(w))) for j in range(w.shape[1])] for row in x])


@matmul
def outer_products(x, w):
    out = np.zeros((len(x), w.shape[1]))
    for k in range(len(w)):
        out += np.outer(x[:, k], w[k])
    return out


@matmul
def dot_products(x, w):
    out = np.empty((len(x), w.shape[1]))
    for i, j in np.ndindex(out.shape):
        out[i, j] = np.dot(x[i], w[:, j])
    return out


@matmul
def broadcast_and_sum(x, w):
    return (x[:, :, None] * w[None]).sum(axis=1)


@matmul
def through_scratch_space(x, w):
    out, terms = np.empty((len(x), w.shape[1])), np.empty(len(w))
    for i in range(len(x)):
        for j in range(w.shape[1]):
            for k in range(len(w)):
                terms[k] = x[i, k] * w[k, j]
            out[i, j] = terms.sum()
    return out


@matmul
def into_a_flat_array(x, w):
    width = w.shape[1]
    out = np.zeros(len(x) * width)
    for i in range(len(x)):
        for j in range(width):
            k = 0
            while k < len(w):
                out[i * width + j] += x[i, k] * w[k, j]
                k += 1
    return out.reshape(-1, width)


@product
def scaled_with_bias_and_relu(x, w):
    out = np.zeros((len(x), w.shape[1]))
    for i in range(len(x)):
        for j in range(w.shape[1]):
            out[i, j] = w[0, j]
            for k in reversed(range(len(w))):
                out[i, j] -= 2 * np.tanh(x[i, k]) * w[k, j] / (1 + x[i, 0] ** 2) + w[1, j]
            if out[i, j] < 0:
                out[i, j] = 0
    return out


@product
def skipping_zeros(x, w):
    out = np.zeros((len(x), w.shape[1]))
    for i in range(len(x)):
        for k in range(len(w)):
            if x[i, k] > 0:
                for j in range(w.shape[1]):
                    out[i, j] += x[i, k] * w[k, j]
    return out


@product
def triangular(x, w):
    out = np.zeros((len(x), w.shape[1]))
    for i in range(len(x)):
        for j in range(w.shape[1]):
            for k in range(j + 1):
                out[i, j] += x[i, k] * w[k, j]
    return out


@convolution
def seven_loops(images, filters):
    size, side = len(filters), images.shape[1] - len(filters) + 1
    out = np.zeros((len(images), side, side, filters.shape[3]))
    for n in range(len(images)):
        for r in range(side):
            for c in range(side):
                for f in range(filters.shape[3]):
                    for dy in range(size):
                        for dx in range(size):
                            for channel in range(images.shape[3]):
                                out[n, r, c, f] += images[n, r + dy, c + dx, channel] * filters[dy, dx, channel, f]
    return out


@convolution
def padded_patches_in_a_list(images, filters):
    size, side = len(filters), images.shape[1]
    padded = np.pad(images, ((0, 0), (1, 1), (1, 1), (0, 0)))
    patches = [padded[:, r : r + size, c : c + size].reshape(len(images), -1) for r in range(side) for c in range(side)]
    return np.stack(patches, 1) @ filters.reshape(-1, filters.shape[3])


@pytest.mark.parametrize("function", MATMULS, ids=named)
def test_a_matmul_is_nothing_else(function):
    arrays = normal((6, 13), (13, 11))
    check(function, arrays)
    found = counts(function, arrays)
    assert found["contract"] == 1
    assert not found.keys() & {"multiply", "reduce", "fused", "loop", "take", "put"}
    assert set(grades(function, arrays)) <= {"ideal"}


@pytest.mark.parametrize("function", MATMULS + PRODUCTS, ids=named)
def test_no_product_is_stored(function):
    arrays = normal((6, 13), (13, 11), seed=1)
    check(function, arrays)
    ops = ops_of(function, arrays)
    assert [op.name for op in ops].count("contract") == 1
    assert max(dialect.volume(result.shape) for op in ops for result in op.results) <= 2 * 128 * 13


@pytest.mark.parametrize("function", CONVOLUTIONS, ids=named)
def test_a_convolution_is_one_gather_and_one_matmul(function):
    arrays = normal((2, 7, 7, 3), (3, 3, 3, 4))
    check(function, arrays)
    found = counts(function, arrays)
    assert (found["take"], found["contract"], found["loop"], found["put"]) == (1, 1, 0, 0)
    assert set(grades(function, arrays)) <= {"ideal"}


@pytest.mark.parametrize(("framework", "mode"), [("tensorflow", "unknown xla"), ("jax", "staged")])
@pytest.mark.parametrize("function", [MATMULS[0], CONVOLUTIONS[0]], ids=["matmul", "convolution"])
def test_staged(function, framework, mode):
    check(
        function,
        normal((6, 13), (13, 11)) if function in MATMULS else normal((2, 5, 5, 2), (3, 3, 2, 4)),
        framework,
        mode,
    )


def test_summing_rows_of_a_large_table_is_not_ideal():
    def looked_up(codes, table):
        out = np.zeros((len(codes), table.shape[2]))
        for i in range(len(codes)):
            for k in range(len(table)):
                for j in range(table.shape[2]):
                    out[i, j] += table[k, codes[i, k], j]
        return out

    arrays = [np.arange(60).reshape(3, 20), *normal((20, 256, 16))]
    check(looked_up, arrays)
    assert grades(looked_up, arrays) == ["parallel"]


@pytest.mark.parametrize(
    ("name", "grade"), [("core_l1", "parallel"), ("core_maxplus", "parallel"), ("core_biquad", "sequential")]
)
def test_what_is_no_matmul_is_graded_so(name, grade):
    module = loaded(KERNELS / f"{name}.py")
    assert grades(module.kernel, module.inputs(np.random.default_rng(0), 1)) == [grade]


ONE_LONG, one_long = cases()


@one_long
def subtracted_again_and_again(v):
    out = np.ones(2)
    for _ in range(2):
        out[::2] -= v[::2]
    return out


@one_long
def added_with_weights(v):
    out = np.ones(3)
    for i in range(3):
        out[:1] += v[1:] * np.sin(v[0] + i)
    return out


@one_long
def stored_in_each_row(v):
    out = np.zeros((3, 1))
    for i in range(3):
        out[i] = v[1:] * v[1:]
    return out.sum(axis=0) * v


@one_long
def broadcast_and_summed(v):
    return np.broadcast_to(v[1:], (3, 1)).sum(axis=0) * v


@pytest.mark.parametrize(("framework", "mode"), [("torch", "eager"), ("tensorflow", "unknown")])
@pytest.mark.parametrize("function", ONE_LONG, ids=named)
def test_an_unknown_size_may_have_to_be_one(function, framework, mode):
    check(function, normal((2,)), framework, mode)
