"""What happens on an accelerator, with stand-ins for one."""

import warnings

import numpy as np
import pytest
import torch

import gradmend
from gradmend.compiler.errors import SlowRouteWarning
from gradmend.frameworks.torch import backend


def test_an_opaque_function_warns_once_that_it_copies_from_the_device(monkeypatch):
    op, x = gradmend.opaque(np.round, gradient="straight-through"), torch.ones(3)
    with warnings.catch_warnings(action="error"):
        op(x)
    monkeypatch.setattr(backend.TorchBackend, "on_accelerator", lambda self, tensors: True)
    with pytest.warns(SlowRouteWarning, match="copies its data") as caught:
        op(x)
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        op(x)


@pytest.mark.parametrize("affine", [True, False])
def test_the_recorded_route_calls_a_module_on_the_device_of_its_tensors(monkeypatch, affine):
    module, x = torch.nn.BatchNorm1d(3, affine=affine).eval(), torch.randn(4, 3)
    deciding, devices, to_tensor = module.weight if affine else x, [], backend.to_tensor
    monkeypatch.setattr(backend, "device_of", lambda tensors: "cuda" * any(t is deciding for t in tensors) or "cpu")
    monkeypatch.setattr(backend, "to_tensor", lambda array, device: devices.append(device) or to_tensor(array, "cpu"))
    result = gradmend.differentiable(lambda x: module(x), route="recorded")(x)
    torch.testing.assert_close(result, module(x))
    assert set(devices) == {"cuda"}
