"""The recorded route as an op of each framework, eager and staged."""

import functools

import numpy as np
import pytest

import gradmend
from gradmend.compiler.errors import NotDifferentiableError
from tests.compiler.oracle import check, slope
from tests.frameworks.drivers import FRAMEWORKS, imported, value_and_gradient, weights_for

recorded = functools.partial(gradmend.differentiable, route="recorded")
RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(5, 3)), RNG.normal(size=3)
EVERY_WAY = [(name, mode) for name in FRAMEWORKS for mode in ("eager", "staged")] + [("tensorflow", "unknown")]


def shrunk(x, w):
    def halved(value):
        return value if abs(value) < 0.2 else value + halved(value / 2) ** 2

    return np.array([halved(row @ w) for row in x]), np.argmax(x[:, 0])


def positives(x):
    return np.array([value**2 for value in x.ravel() if value > 0])


@pytest.mark.parametrize(("framework", "mode"), EVERY_WAY)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_value_and_gradient(framework, mode, dtype):
    check(recorded(shrunk), shrunk, [X.astype(dtype), W.astype(dtype)], framework, mode)


@pytest.mark.parametrize(("framework", "mode"), [way for way in EVERY_WAY if way != ("jax", "staged")])
def test_length_that_depends_on_values(framework, mode):
    check(recorded(positives), positives, [X], framework, mode)


def test_jax_cannot_stage_a_length_that_depends_on_values():
    with pytest.raises(ValueError, match="depends on values"):
        check(recorded(positives), positives, [X], "jax", "staged")


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_one_tensor_given_twice(framework):
    op = recorded(lambda a, b: np.sin(a) * b[::-1])
    check(lambda x: op(x, x), lambda x: np.sin(x) * x[::-1], [X], framework, "staged")


@pytest.mark.parametrize(("framework", "mode"), EVERY_WAY)
def test_tensor_in_a_closure(framework, mode):
    def outer(x, w):
        return recorded(lambda rows: shrunk(rows, w)[0])(x)

    check(outer, lambda x, w: shrunk(x, w)[0], [X, W], framework, mode)


@pytest.mark.parametrize(("framework", "mode"), EVERY_WAY)
def test_tensor_that_only_a_rare_branch_reads(framework, mode):
    def rarely(x, w, wrap=lambda function: function):
        return wrap(lambda rows: rows * w if rows[0, 0] > 50 else rows)(x)

    check(functools.partial(rarely, wrap=recorded), rarely, [X + 100, W], framework, mode)


def test_jax_vmap():
    jax = imported("jax")
    op, batches = recorded(shrunk), np.stack([X, 2 * X, -X])
    gradients = jax.jit(jax.vmap(jax.grad(lambda x: op(x, W)[0] @ weights_for((5,)))))(batches)
    summed = jax.grad(lambda xs: (jax.vmap(lambda x: op(x, W)[0])(xs) @ weights_for((5,))).sum())(batches)
    for batch, gradient in zip(batches, gradients, strict=True):
        assert np.sum(gradient * X) == pytest.approx(slope(shrunk, [batch, W], 0, X), rel=1e-5)
    np.testing.assert_allclose(summed, gradients)


def test_torch_vmap():
    torch = imported("torch")
    op, batches = recorded(shrunk), np.stack([X, 2 * X])
    weights = torch.tensor(weights_for((5,)))
    gradients = torch.func.vmap(torch.func.grad(lambda x: op(x, W)[0] @ weights))(torch.tensor(batches))
    for batch, gradient in zip(batches, gradients.numpy(), strict=True):
        assert np.sum(gradient * X) == pytest.approx(slope(shrunk, [batch, W], 0, X), rel=1e-5)


def test_torch_module_parameters_and_children():
    torch = imported("torch")

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.tensor([0.5, -1.0]))
            self.inner = torch.nn.Linear(3, 2)

        @recorded
        def forward(self, x):
            return np.array([np.tanh(row) * self.gain for row in self.inner(x)])

    block, x = Block(), torch.tensor(X, dtype=torch.float32)
    got = torch.autograd.grad(block(x).square().sum(), list(block.parameters()))
    wanted = torch.autograd.grad((block.inner(x).tanh() * block.gain).square().sum(), list(block.parameters()))
    torch.testing.assert_close(got, wanted)


@pytest.mark.parametrize("weights", ["attributes", "get_weights", "sub-layer"])
def test_keras_fit_with_a_short_last_batch(weights):
    keras = pytest.importorskip("keras")

    class LoopDense(keras.layers.Layer):
        def build(self, shape):
            if weights == "sub-layer":
                self.inner = keras.layers.Dense(2)
                self.inner.build(shape)
            else:
                self.kernel, self.bias = self.add_weight(shape=(shape[1], 2)), self.add_weight(shape=(2,))

        def row(self, values):
            if weights == "sub-layer":
                return self.inner(values[None])[0]
            kernel, bias = self.get_weights() if weights == "get_weights" else (self.kernel, self.bias)
            return [sum(values[k] * kernel[k, j] for k in range(3)) + bias[j] for j in range(2)]

        @recorded
        def call(self, x):
            return np.array([self.row(values) for values in x])

    x, y = RNG.normal(size=(10, 3)).astype("float32"), RNG.normal(size=(10, 2)).astype("float32")
    ours, twin = (keras.Sequential([keras.Input((3,)), layer]) for layer in (LoopDense(), keras.layers.Dense(2)))
    ours.set_weights(twin.get_weights())
    for model in (ours, twin):
        model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=False)
        model.fit(x, y, batch_size=4, epochs=2, shuffle=False, verbose=0)
    for got, wanted in zip(ours.get_weights(), twin.get_weights(), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-6)


def test_tensorflow_variables_stay_live_in_a_graph():
    tf = imported("tensorflow")
    gain = tf.Variable(2.0, dtype=tf.float64)
    op = recorded(lambda x: np.sum(x) * gain**2)

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            value = op(x)
        return value, tape.gradient(value, gain)

    for value in (2.0, 3.0):
        gain.assign(value)
        np.testing.assert_allclose(step(tf.constant(X)), [X.sum() * value**2, X.sum() * 2 * value])


def test_tensorflow_v1_session():
    tf = imported("tensorflow")
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x = tf.compat.v1.placeholder(tf.float64, (None, 3))
        (gradient,) = tf.gradients(tf.reduce_sum(recorded(positives)(x)), x)
        np.testing.assert_allclose(session.run(gradient, {x: X}), 2 * np.maximum(X, 0))


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_framework_functions_on_traced_values(framework):
    module = imported(framework)
    special = {"tensorflow": "math", "torch": "special", "jax": "numpy"}[framework]
    bessel = getattr(getattr(module, special), "bessel_i0" if framework == "tensorflow" else "i0")
    check(recorded(lambda x: np.sum(bessel(x * 2), axis=0)), lambda x: np.i0(x * 2).sum(0), [X], framework, "staged")


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_half_precision(name):
    torch = imported("torch")
    x = torch.tensor(X).to(getattr(torch, name)).requires_grad_()
    result = recorded(positives)(x)
    result.sum().backward()
    assert result.dtype == x.grad.dtype == x.dtype
    torch.testing.assert_close(x.grad, 2 * x.detach().relu())


def test_second_derivative_raises():
    torch = imported("torch")
    x = torch.tensor(X, requires_grad=True)
    (gradient,) = torch.autograd.grad(recorded(positives)(x).sum(), x, create_graph=True)
    with pytest.raises(NotDifferentiableError, match="first derivative only"):
        gradient.sum().backward()


def test_probes_leave_no_trace():
    log, state, rng = [], np.zeros(2), np.random.default_rng(5)

    def noisy(x):
        log.append(len(log))
        state[0] += 1
        return x * rng.normal() + np.random.normal()

    np.random.seed(3)
    (got,), _ = value_and_gradient("tensorflow", lambda x: [recorded(noisy)(x)], [X], "unknown")
    np.testing.assert_allclose(got, X * np.random.default_rng(5).normal() + np.random.RandomState(3).normal())
    assert log == [0]
    assert state[0] == 1


def picky(x):
    if x.max() < 50:
        raise ValueError("too small")
    return np.log(x - 50)


def test_output_shape_spares_the_probe():
    with pytest.raises(ValueError, match="too small") as caught:
        check(recorded(picky), picky, [X + 100], "jax", "staged")
    assert "output_shape=" in caught.value.__notes__[0]
    check(recorded(picky, output_shape=lambda shape: shape), picky, [X + 100], "jax", "staged")
    check(recorded(picky, output_shape=(None, 3)), picky, [X + 100], "tensorflow", "unknown")


def test_an_unknown_size_that_must_match_a_known_one():
    check(recorded(lambda x, y: np.sin(x) * y), lambda x, y: np.sin(x) * y, [X, X + 1], "tensorflow", "unknown")


def test_shapes_are_verified_at_each_call():
    op = recorded(lambda x: x[:2] if x[0, 0] > 50 else x)
    with pytest.raises(Exception, match=r"returned \(2, 3\), but the staged graph was built for \(5, 3\)"):
        value_and_gradient("tensorflow", lambda x: [op(x)], [X + 100], "staged")
    with pytest.raises(ValueError, match="`output_shape` says"):
        recorded(picky, output_shape=(4, 3))(imported("torch").tensor(X + 100))


def test_tensors_of_two_frameworks_are_refused():
    with pytest.raises(NotDifferentiableError, match="jax and torch"):
        recorded(shrunk)(imported("torch").tensor(X), imported("jax").numpy.asarray(W))


@pytest.mark.parametrize("route", [None, "recorded"])
def test_a_switch_of_the_frameworks_record_is_refused_and_not_thrown(route):
    torch = imported("torch")

    def switched(x):
        torch.set_grad_enabled(False)
        return x * x

    with pytest.raises(NotDifferentiableError, match="`set_grad_enabled` cannot be used inside"):
        gradmend.differentiable(switched, route=route)(torch.tensor(X, requires_grad=True))
    assert torch.is_grad_enabled()
