"""Float32 inputs to code whose intermediate values only fit NumPy's float64."""

import math

import numpy as np
import pytest

from tests.compiler.cpu.harness import compiled, run


def likelihood(log):
    def function(x):
        product = np.ones(1)
        for value in x:
            product[0] *= 0.5 * value
        return log(product[0])

    return function


def steep(x):
    """The value fits, and so does the gradient, but not the gradient of the running product."""
    product = np.full(1, 1e-20)
    for value in x[:50]:
        product[0] *= 0.5 * value
    return product[0] * 1e25 * 1e25


@pytest.mark.parametrize("log", [np.log, math.log])
def test_a_product_that_underflows(log):
    x = np.linspace(0.5, 1.5, 300, dtype=np.float32)
    (value,), (gradient,) = run(*compiled(likelihood(log), x))
    assert value.dtype == gradient.dtype == np.float32
    np.testing.assert_allclose(value, np.sum(np.log(0.5 * x.astype(float))), rtol=1e-6)
    np.testing.assert_allclose(gradient, np.cos(1.0) / x, rtol=1e-6)


def test_a_gradient_that_overflows_on_its_way():
    x = np.linspace(0.9, 1.1, 50, dtype=np.float32)
    function, inputs = compiled(steep, x.copy())
    _, pullback = function(inputs)
    inputs[-1][:] = 7
    np.testing.assert_allclose(pullback([np.float32(1)])[-1], steep(x.astype(float)) / x, rtol=1e-6)
