"""One layer with a hand-written gradient serves every Keras backend."""

import keras
import numpy as np
import pytest
from keras import ops

from gradmend import check_gradient, custom_gradient

X = np.float32(np.random.default_rng(0).normal(size=(6, 3)))


class Linear(keras.Layer):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain

    def build(self, shape):
        self.kernel = self.add_weight((shape[-1], 1), "ones", name="kernel")

    @custom_gradient
    def multiply(self, x):
        def backward(upstream):
            return {"self.kernel": self.gain * ops.matmul(ops.transpose(x), upstream)}

        return ops.matmul(x, self.kernel), backward

    def call(self, x):
        return self.multiply(x)


def fitted(*layers):
    model = keras.Sequential([keras.Input((3,)), *layers])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    model.fit(X, np.zeros((6, 1)), batch_size=4, shuffle=False, verbose=0)
    return model


def test_fit_follows_the_rule_for_a_captured_weight():
    kernel = np.ones((3, 1))
    for x in (X[:4], X[4:]):
        kernel -= 0.1 * 0.5 * x.T @ (2 * x @ kernel / len(x))
    np.testing.assert_allclose(fitted(Linear(0.5)).get_weights()[0], kernel, rtol=1e-5)


def test_an_earlier_layer_needs_the_gradient_that_is_left_out():
    with pytest.raises(ValueError, match="`multiply` leaves out `x`"):
        fitted(keras.layers.Dense(3), Linear(1.0))


def test_check_gradient_covers_a_layers_weights():
    class Fixed(Linear):
        def call(self, _):
            return self.multiply(ops.convert_to_tensor(X))

    assert check_gradient(Fixed(1.0), X)
    verdict = check_gradient(Fixed(0.5), X)
    assert verdict.mistake == "constant factor" and verdict.argument.endswith("/kernel")


def test_under_mixed_precision():
    layer = Linear(0.5)
    layer.dtype_policy = "mixed_bfloat16"
    np.testing.assert_allclose(fitted(layer).get_weights()[0], fitted(Linear(0.5)).get_weights()[0], atol=0.02)
