import pytest

from tests.commands import python

SCRIPT = """\
import sys, types
sys.modules["llvmlite"] = {llvmlite}
import gradmend, jax, numpy as np

def last(x):
    state = 0.0
    for value in x:
        state = np.tanh(state) + value * value
    return state

def total(x):
    result = 0.0
    for value in x:
        result += value * value
    return result

for function in (last, total):
    op = gradmend.differentiable(function)
    x = jax.numpy.linspace(0, 1, 50)
    assert op.explain(x).startswith("tensor"), op.explain(x)
    np.testing.assert_allclose(jax.grad(op)(x)[-1], 2, rtol=1e-6)
np.testing.assert_allclose(gradmend.grad(total)(np.arange(3.0)), [0, 2, 4])
"""


@pytest.mark.parametrize(
    ("llvmlite", "found"),
    [
        ("None", "none is"),
        pytest.param("types.SimpleNamespace(__version__='0.42.0')", "0.42 is", marks=pytest.mark.slow),
    ],
)
def test_the_tensor_route_stands_in_and_says_so_once(tmp_path, llvmlite, found):
    (tmp_path / "train.py").write_text(SCRIPT.format(llvmlite=llvmlite))
    done = python(tmp_path, "-W", "always", "train.py")
    assert done.returncode == 0, done.stderr
    assert done.stderr.count(f"needs llvmlite 0.43 or later, and {found} installed") == 1
