"""Each feature once, on the framework that `KERAS_BACKEND` names. `make matrix` runs this in each environment."""

import json
import os

import numpy as np
import pytest

import gradmend
from tests import commands
from tests.frameworks.drivers import imported, value_and_gradient, weighed

pytestmark = pytest.mark.slow
FRAMEWORK = os.environ.get("KERAS_BACKEND", "tensorflow")
MODES = ["eager", "staged"]
X, W = (np.random.default_rng(0).normal(size=shape).astype("float32") for shape in ((4, 5), (5, 3)))
SCRIPT = """\
import numpy as np
import {framework}

def energy(v):
    total = 0.0
    for i in range(1, v.shape[0]):
        total += np.square(v[i]{item} - 0.5 * v[i - 1]{item})
    return total

{step}
"""
STEPS = {
    "tensorflow": """\
w = tensorflow.Variable([0.3, 1.6, 0.5])
with tensorflow.GradientTape() as tape:
    loss = tensorflow.convert_to_tensor(energy(w))
tape.gradient(loss, w)""",
    "torch": """\
w = torch.nn.Parameter(torch.tensor([0.3, 1.6, 0.5]))
optimizer = torch.optim.SGD([w], lr=0.1)
loss = torch.tensor(energy(w), requires_grad=True)
loss.backward()
optimizer.step()""",
    "jax": "jax.grad(energy)(jax.numpy.array([0.3, 1.6, 0.5]))",
}


@pytest.fixture(autouse=True)
def framework():
    return pytest.importorskip(FRAMEWORK)


def distances(x, w):
    out = np.zeros((len(x), w.shape[1]))
    for i in range(len(x)):
        for j in range(w.shape[1]):
            for k in range(len(w)):
                out[i, j] += abs(x[i, k] - w[k, j])
    return out


def recurrence(x, w):
    state, rows = np.zeros(w.shape[1]), []
    for row in x:
        state = np.tanh(0.5 * state + row @ w)
        rows.append(state if state[0] > 0 else -2 * state)
    return np.stack(rows)


def library_calls(x, w):
    y = np.sort(np.einsum("ik,kj->ij", x, w), axis=1)
    return np.cumsum(np.clip(y, -1, 1), axis=0) + np.log1p(np.exp(y)) / np.linalg.norm(w)


def by_differences(loss):
    steps = 1e-6 * np.eye(W.size).reshape(-1, *W.shape)
    return np.reshape([(loss(W + step) - loss(W - step)) / 2e-6 for step in steps], W.shape)


def assert_differentiates(op, function, mode):
    (value,), (_, gradient) = value_and_gradient(FRAMEWORK, lambda x, w: [op(x, w)], [X, W], mode)
    np.testing.assert_allclose(value, function(X, W), rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(gradient, by_differences(lambda w: weighed([function(X, w)])), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("route", ["tensor", "native", "recorded"])
@pytest.mark.parametrize("function", [distances, recurrence, library_calls])
def test_differentiable(function, route, mode):
    assert_differentiates(gradmend.differentiable(function, route=route), function, mode)


@pytest.mark.parametrize("mode", MODES)
def test_opaque(mode):
    assert_differentiates(gradmend.opaque(library_calls, gradient="finite-difference"), library_calls, mode)


def test_grad_and_numba_share_llvm():
    def loss(w):
        return np.sum(recurrence(X, w) ** 2)

    np.testing.assert_allclose(gradmend.grad(loss)(W.astype(float)), by_differences(loss), atol=1e-5)
    numba = pytest.importorskip("numba")
    assert numba.njit(lambda x: x.sum() + 1)(np.ones(3)) == 4


def test_checks_and_surrogates():
    import keras

    wrong = gradmend.custom_gradient(lambda x: (x * x, lambda upstream: upstream * x))
    assert not gradmend.check_gradient(wrong, keras.ops.convert_to_tensor(W))
    (value,), (gradient,) = value_and_gradient(FRAMEWORK, lambda w: [gradmend.surrogates.round(w)], [W])
    np.testing.assert_array_equal(value, np.round(W))
    assert gradient.all()


def keras_model(middle, loss="mse"):
    import keras

    imported(FRAMEWORK)
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(5), middle, keras.layers.Dense(3, "softmax")])
    model.compile(keras.optimizers.Adam(0.02), loss)
    return model


def test_own_arithmetic_trains_on_kappa_without_a_finding():
    x = np.random.default_rng(0).normal(size=(70, 5)).astype("float32")
    with gradmend.watch() as report:
        layer = gradmend.layers.Dense(4, multiply=lambda x, w: -0.1 * abs(x - w))
        model = keras_model(layer, gradmend.losses.CohenKappa(3))
        losses = model.fit(x, np.eye(3, dtype="float32")[x[:, :3].argmax(1)], epochs=6, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    assert report.complete and report.steps and not report.findings, report


def test_a_cut_in_a_keras_model_is_found():
    import keras

    with gradmend.watch() as report:
        model = keras_model(keras.layers.Lambda(lambda x: keras.ops.round(x)))
        model.fit(X, X[:, :3], epochs=3, verbose=0)
    assert [found.cause for found in report.findings] == ["discrete-op"]
    with pytest.raises(AssertionError, match="discrete-op"):
        gradmend.assert_trainable(model, X, X[:, :3])


def test_run_and_fix(tmp_path):
    item = ".item()" if FRAMEWORK == "torch" else ""
    (tmp_path / "train.py").write_text(SCRIPT.format(framework=FRAMEWORK, item=item, step=STEPS[FRAMEWORK]))
    done = commands.gradmend(tmp_path, "run", "--format", "json", "train.py")
    assert [(found["cause"], found["line"]) for found in json.loads(done.stdout)["findings"]] == [("left-framework", 7)]
    done = commands.gradmend(tmp_path, "fix", "train.py")
    assert (done.returncode, "+@gradmend.differentiable" in done.stdout) == (0, True), done.stderr
