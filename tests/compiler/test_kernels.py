"""The sample kernels, each judged by plain NumPy and finite differences."""

import numpy as np
import pytest

import gradmend
from gradmend.compiler.errors import NotDifferentiableError
from tests.compiler.oracle import KERNELS, check, loaded

pytestmark = pytest.mark.filterwarnings("ignore::gradmend.compiler.errors.SlowRouteWarning")
PATHS = {path.stem: path for path in sorted([*KERNELS.glob("*.py"), *KERNELS.glob("extra/*.py")])}
# Staging is slow, so it leaves out the extra kernels.
STAGED = [name for name, path in PATHS.items() if path.parent == KERNELS]


def judge(name, scale, framework, mode, *, route=None, dtype=np.float64, all_tensors=False):
    module = loaded(PATHS[name])
    args = module.inputs(np.random.default_rng(scale), scale)
    arrays = [place for place, arg in enumerate(args) if isinstance(arg, np.ndarray)]
    places = arrays if all_tensors else module.WRT

    def given(function):
        return lambda *values: function(*(dict(enumerate(args)) | dict(zip(places, values, strict=True))).values())

    values = [args[place].astype(dtype) if args[place].dtype.kind == "f" else args[place] for place in places]
    op = gradmend.differentiable(module.kernel, route=route)
    judged = [at for at, place in enumerate(places) if place in module.WRT]
    check(given(op), given(module.kernel), values, framework, mode, judged)
    return given(op.explain), values


@pytest.mark.parametrize("name", PATHS)
@pytest.mark.sampled(2)
def test_recorded(name):
    judge(name, 1, "torch", "eager", route="recorded")


@pytest.mark.parametrize("name", PATHS)
@pytest.mark.sampled(4)
def test_compiled_with_the_other_arrays_as_tensors(name):
    import torch

    explain, values = judge(name, 2, "torch", "eager", all_tensors=True)
    assert not explain(*map(torch.tensor, values)).startswith("recorded")


@pytest.mark.parametrize("name", STAGED)
@pytest.mark.sampled(3)
def test_float32_with_unknown_batch_size(name):
    judge(name, 1, "tensorflow", "unknown", dtype=np.float32)


@pytest.mark.parametrize("name", [name for name in STAGED if name != "hungarian_set_loss"])
@pytest.mark.sampled(6)
def test_under_jit_compile(name):
    judge(name, 1, "tensorflow", "xla")


def test_under_jit_compile_a_foreign_call_names_its_line_and_the_way_out():
    with pytest.raises(NotDifferentiableError, match=r"(?s)hungarian_set_loss\.py:\d+.*jit_compile=False"):
        judge("hungarian_set_loss", 1, "tensorflow", "xla")
