"""Staged graphs call machine code as a C function, and leave to Python only what it cannot do."""

import gc
import signal
import subprocess
import sys
import time
from collections import namedtuple

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradmend
from gradmend.compiler.host import HostOp
from tests.compiler import oracle
from tests.frameworks.drivers import imported, value_and_gradient, weights_for

X, PLACES = np.array([[0.5, -1.0, 2.0], [1.5, 0.25, -0.75]]), np.array([2, 0], np.int32)
Pair = namedtuple("Pair", "first second")


@gradmend.differentiable(route="native")
def picked(x, places, unused):
    out = np.zeros(len(x))
    for row in range(len(x)):
        out[row] = np.exp(x[row, places[row]])
    return out, x > 0


@gradmend.differentiable
def guarded(x):
    try:
        return x[int(x[0])] ** 2
    except IndexError:
        return x.sum()


def spectral_steps(x):
    for _ in range(9):
        x = np.tanh(x * np.linalg.eigvalsh(x + x.T)) + np.eye(3)
    return x


@pytest.fixture
def without_python(monkeypatch):
    for name in ("forward", "backward"):
        monkeypatch.setattr(HostOp, name, lambda *_: pytest.fail("Python made the call"))


def slopes_of_picked(x, places):
    slopes = np.zeros(x.shape)
    slopes[range(len(x)), places] = np.exp(x[range(len(x)), places]) * weights_for(places.shape)
    return slopes


@pytest.mark.parametrize(("framework", "mode"), [("jax", "staged"), ("tensorflow", "staged")])
class TestStaged:
    def test_no_python_runs(self, framework, mode, without_python):
        (values, signs), gradients = value_and_gradient(framework, picked, [X, PLACES, X], mode)
        assert_allclose(values, np.exp([2.0, 1.5]))
        assert_allclose(signs, X > 0)
        assert_allclose(gradients, [slopes_of_picked(X, PLACES), 0 * X])

    def test_a_library_call_in_a_loop_keeps_its_pullbacks(self, framework, mode, without_python):
        op = gradmend.differentiable(spectral_steps, route="native")
        oracle.check(op, spectral_steps, [np.random.default_rng(0).normal(size=(3, 3))], framework, mode)

    def test_an_error_names_its_line(self, framework, mode):
        with pytest.raises(Exception, match=r"(?s)IndexError.*test_direct_calls\.py:\d+"):
            value_and_gradient(framework, picked, [X, PLACES + 7, X], mode)

    def test_python_takes_over(self, framework, mode):
        (value,), (gradient,) = value_and_gradient(framework, lambda x: [guarded(x)], [np.array([7.0, 3.0])], mode)
        assert_allclose([value, *gradient], [10, np.cos(1), np.cos(1)])


def test_tensorflow_with_sizes_that_change(without_python):
    tf = imported("tensorflow")

    @tf.function(input_signature=[tf.TensorSpec((None, 3), tf.float64)], autograph=False)
    def values(x):
        return picked(x, tf.zeros_like(x[:, 0], tf.int32), x)[0]

    assert_allclose(values(X), np.exp(X[:, 0]))
    batches = [tf.constant(X), tf.constant(X[:1]), tf.constant(X[:0]), tf.constant(2 * X)]
    with tf.GradientTape() as tape:
        tape.watch(batches)
        totals = [tf.reduce_sum(values(batch)) for batch in batches]
    for batch, gradient in zip(batches, tape.gradient(totals, batches), strict=True):
        assert_allclose(gradient, np.exp(batch) * [1, 0, 0])


def test_a_jax_program_outlives_its_function():
    jax = imported("jax")
    compiled = jax.jit(lambda x: picked(x, jax.numpy.asarray(PLACES), x)[0]).lower(X).compile()
    jax.clear_caches()
    gc.collect()
    assert_allclose(compiled(X), np.exp([2.0, 1.5]))


class TestTorch:
    @pytest.fixture
    def torch(self):
        return imported("torch")

    @pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
    def test_fullgraph(self, torch, backend):
        class Smoother(torch.nn.Module):
            def __init__(self, rate):
                super().__init__()
                self.rate, self.gain = torch.nn.Parameter(torch.tensor(rate)), 1.0

            @gradmend.differentiable
            def forward(self, x, *, offset):
                state = 0.0
                for value in x:
                    state = np.tanh(self.rate * state + self.gain * value) + offset
                return {"state": state, "none": None, "pair": Pair(state, 2 * state)}

        def results(call, layer):
            x = torch.linspace(0, 1, 40, requires_grad=True)
            y = call(layer, x)
            return y.detach(), *torch.autograd.grad(y, [x, layer.rate])

        def step(layer, x):
            return layer(x * 2, offset=0.25)["pair"].second

        compiled, layers = torch.compile(step, fullgraph=True, backend=backend), [Smoother(0.5), Smoother(-0.5)]
        for layer in (*layers, layers[0]):
            torch.testing.assert_close(results(compiled, layer), results(step, layer))
            layer.gain = 0.5

    def test_fullgraph_refuses_a_weight_that_would_get_no_gradient(self, torch):
        weight = torch.ones(3, requires_grad=True)

        @gradmend.differentiable
        def scaled(x):
            return x * weight

        with pytest.raises(Exception, match="belongs to none of its arguments"):
            torch.compile(lambda x: scaled(x), fullgraph=True, backend="aot_eager")(torch.ones(3))

    @pytest.mark.parametrize("route", ["recorded", "native"])
    @pytest.mark.parametrize("is_reentrant", [False, True])
    def test_a_checkpoint_keeps_the_draws(self, torch, route, is_reentrant):
        from torch.utils.checkpoint import checkpoint

        noisy = gradmend.differentiable(lambda x: x * np.random.rand(3), route=route)
        x = torch.ones(3, dtype=torch.float64, requires_grad=True)
        y = sum(checkpoint(lambda x: noisy(x) * noisy(x), x, use_reentrant=is_reentrant) for _ in range(2))
        y.sum().backward()
        torch.testing.assert_close(x.grad, 2 * y.detach())


ENDLESS = """
import signal, numpy as np, gradmend
signal.signal(signal.SIGINT, signal.default_int_handler)

def settle(x, target):
    t = target * 0 + 1
    while t != target:
        t = 0.9 * np.sin(t) + 2
    return x * x * t

slope = gradmend.grad(settle)
slope(1.0, np.array(1.0))
print("compiled", flush=True)
try:
    slope(1.0, np.array(0.5))
except KeyboardInterrupt:
    print("stopped", slope(1.0, np.array(1.0)))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="a signal cannot be sent to one process")
def test_ctrl_c_stops_a_loop(tmp_path):
    script = tmp_path / "endless.py"
    script.write_text(ENDLESS)
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True) as child:
        try:
            assert child.stdout.readline() == "compiled\n"
            time.sleep(0.5)
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=30)[0] == "stopped 2.0\n"
        finally:
            child.kill()
