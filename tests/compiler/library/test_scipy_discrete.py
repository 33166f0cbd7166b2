"""SciPy's functions without a gradient, called from compiled code."""

import numpy as np
import pytest
from scipy import ndimage, optimize

import gradmend
from gradmend.compiler.errors import NotDifferentiableError
from tests.compiler import oracle


def matched(x, w):
    total = 0.0
    for costs in x:
        rows, columns = optimize.linear_sum_assignment((costs * w)[: 2 + int(costs[0, 0] > 0)], maximize=True)
        total += np.sum(costs[rows, columns] * w[rows, columns])
    return total


def boundary(x, w):
    edges = np.array([ndimage.distance_transform_edt(image > -0.5, sampling=(1, 2.5)) for image in x])
    return np.sum(edges * x * w, 0) + ndimage.distance_transform_cdt(w > -0.5, "taxicab") * w


def arrays():
    rng = np.random.default_rng(0)
    return [rng.normal(size=(5, 4, 6)), rng.normal(size=(4, 6))]


@pytest.mark.parametrize("route", ["native", "recorded"])
@pytest.mark.parametrize("function", [matched, boundary])
def test_they_run_inside_loops(function, route):
    oracle.check(gradmend.differentiable(function, route=route), function, arrays())


def test_what_scipy_refuses_is_raised_as_scipy_raises_it():
    import torch

    x, w = map(torch.tensor, arrays())
    with pytest.raises(ValueError, match="invalid numeric entries"):
        gradmend.differentiable(matched)(x, w * np.nan)


def test_under_xla_only_a_constant_mask_can_be_transformed():
    import tensorflow as tf

    def weighted(x, mask):
        return x * ndimage.distance_transform_edt(mask)

    op, (_, x) = gradmend.differentiable(weighted), arrays()

    def staged(mask):
        return tf.function(lambda t: op(t, mask), jit_compile=True)

    for mask in (x > 0, x < 0):
        np.testing.assert_allclose(staged(mask)(x), weighted(x, mask))
    np.testing.assert_allclose(op(tf.constant(x), x > 1), weighted(x, x > 1))
    with pytest.raises(NotDifferentiableError, match=r"(?s)test_scipy_discrete\.py:\d+.*jit_compile=False"):
        tf.function(lambda t: op(t, t > 0), jit_compile=True, autograph=False)(tf.constant(x))
