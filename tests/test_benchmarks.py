"""The benchmarks reach into the compiler, so they could break unseen. Nothing here is timed."""

import numpy as np

import gradmend
from benchmarks import kernels


def test_the_machine_code_step_gives_the_gradient_of_the_public_function():
    kernel, arrays = kernels.load("maxplus")
    step, _ = kernels.machine_code_step("maxplus", 1)
    public = kernels.tensorflow_step(gradmend.differentiable(kernel), arrays, kernels.weights_for("maxplus", arrays))
    for got, wanted in zip(step()[-2:], public()[1:], strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4)
