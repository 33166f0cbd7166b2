import inspect

import numpy as np
import pytest

import gradmend
from tests.compiler.library import losses
from tests.compiler.python.helper import check
from tests.frameworks.drivers import value_and_gradient

FUNCTIONS = [each for _, each in inspect.getmembers(losses, inspect.isfunction) if each.__module__ == losses.__name__]
NEED_VALUES = {losses.principal_energy}


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_framework_ops_agree_with_numpy_and_finite_differences(function):
    arrays = list(np.random.default_rng(0).normal(size=(2, 6, 8)))
    outputs, gradients = check(function, *arrays)
    op = gradmend.differentiable(function, route=None if function in NEED_VALUES else "tensor")
    got, slopes = value_and_gradient("torch", lambda pred, true: [op(pred, true) + 0 * true[0, 0]], arrays)
    for ours, wanted in zip([*got, *slopes], [*outputs, *gradients], strict=True):
        np.testing.assert_allclose(ours, wanted, rtol=1e-6, atol=1e-9)
