import gc
import weakref

import numpy as np
import pytest

from gradmend.compiler.backend import Spec, backend_for
from gradmend.compiler.errors import NotDifferentiableError
from tests.frameworks.drivers import FRAMEWORKS, imported, value_and_gradient, weights_for

X = np.array([[0.5, -1.0, 2.0], [1.5, 0.25, -0.75]])
FLOAT, INT = np.dtype(np.float64), np.dtype(np.int64)


class Cube:
    """x ** 3 on the host. It counts its runs and knows which pullbacks are alive."""

    def __init__(self):
        self.runs = 0
        self.alive = weakref.WeakSet()

    def __call__(self, inputs):
        (x,) = inputs
        self.runs += 1

        def pullback(cotangents):
            return [3 * x**2 * cotangents[0]]

        self.alive.add(pullback)
        return [x**3], pullback

    def on(self, framework):
        imported(framework)
        backend = backend_for(framework)
        return lambda x: backend.host_call(self, [x], [(backend.shape(x), FLOAT)])[0]


def mixed(inputs):
    x, power, _ = inputs
    return [np.argmax(x, 1), x**power], lambda seeds: [power * x ** (power - 1) * seeds[1], None, None]


MODES = [(name, mode) for name in FRAMEWORKS for mode in ("eager", "staged")] + [("tensorflow", "unknown")]


@pytest.mark.parametrize(("framework", "mode"), MODES)
def test_host_call_with_integers_and_an_unused_input(framework, mode):
    imported(framework)
    backend = backend_for(framework)

    def op(x, power, unused):
        rows, columns = backend.shape(x)
        return backend.host_call(mixed, [x, power, unused], [([rows], INT), ([rows, columns], FLOAT)])

    (best, cubes), (by_x, by_unused) = value_and_gradient(framework, op, [X, np.int64(3), np.ones(2)], mode)
    assert best.tolist() == [2, 0]
    np.testing.assert_allclose(cubes, X**3)
    np.testing.assert_allclose(by_x, 3 * X**2 * weights_for(X.shape))
    assert by_unused.tolist() == [0, 0]


@pytest.mark.parametrize(("framework", "mode"), MODES)
def test_the_backward_pass_does_not_run_the_function_again(framework, mode):
    cube = Cube()
    op = cube.on(framework)
    value_and_gradient(framework, lambda x: [op(x)], [X], mode)
    assert cube.runs == 1


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_shapes_may_be_left_out_when_values_are_at_hand(framework):
    imported(framework)
    backend = backend_for(framework)

    def op(x):
        np.testing.assert_array_equal(backend.concrete(x), X)
        return backend.host_call(Cube(), [x], None)

    np.testing.assert_allclose(value_and_gradient(framework, op, [X])[1][0], 3 * X**2 * weights_for(X.shape))


@pytest.mark.parametrize(("framework", "mode"), MODES)
def test_host_errors_keep_their_message(framework, mode):
    imported(framework)

    def failing(inputs):
        raise IndexError("row 7 is missing")

    with pytest.raises(Exception, match="row 7 is missing"):
        value_and_gradient(
            framework, lambda x: backend_for(framework).host_call(failing, [x], [([], FLOAT)]), [X], mode
        )


@pytest.mark.parametrize(("framework", "mode"), MODES)
def test_a_broken_promise_about_shapes_raises(framework, mode):
    imported(framework)
    with pytest.raises(Exception, match=r"returned shape \(2, 3\)"):
        value_and_gradient(
            framework, lambda x: backend_for(framework).host_call(Cube(), [x], [([6], FLOAT)]), [X], mode
        )


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_describe_call_and_pullback(framework):
    imported(framework)
    backend = backend_for(framework)

    def call(x, n):
        return [x[:, :2] * x[:, 1:], n + 1]

    assert backend.describe_call(call, [Spec((None, 3), FLOAT), Spec((), INT)]) == [((None, 2), FLOAT), ((), INT)]
    outputs, pull = backend.pullback(call, [X, np.array(4)])
    np.testing.assert_allclose(outputs[0], X[:, :2] * X[:, 1:])
    for _ in range(2):
        by_x, by_n = pull([np.ones((2, 2)), np.zeros((), INT)])
        np.testing.assert_allclose(by_x, np.stack([X[:, 1], X[:, 0] + X[:, 2], X[:, 1]], 1))
        assert by_n is None


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_framework_can_be_called_from_inside_a_staged_host_call(framework):
    imported(framework)
    backend = backend_for(framework)

    def host(inputs):
        return backend.pullback(lambda x: [x * x], inputs)

    _, (gradient,) = value_and_gradient(
        framework, lambda x: backend.host_call(host, [x], [(X.shape, FLOAT)]), [X], "staged"
    )
    np.testing.assert_allclose(gradient, 2 * X * weights_for(X.shape))


class TestTensorFlow:
    @pytest.fixture
    def tf(self):
        return imported("tensorflow")

    def test_pullbacks_are_freed_when_backward_never_runs(self, tf):
        cube = Cube()
        op, x = tf.function(cube.on("tensorflow"), autograph=False), tf.Variable(X)
        for _ in range(20):
            with tf.GradientTape():
                op(x)
        gc.collect()
        assert len(cube.alive) <= 2

    def test_many_steps_wait_for_one_backward_pass(self, tf):
        cube = Cube()
        op, x = cube.on("tensorflow"), tf.constant(np.linspace(0, 1, 100))
        mapped = tf.function(lambda x: tf.map_fn(op, x), autograph=False)
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            y = mapped(x)
        for _ in range(2):
            np.testing.assert_allclose(tape.gradient(y, x), 3 * x**2)
        assert cube.runs == 100

    def test_jacobian(self, tf):
        x = tf.constant(X[0])
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = Cube().on("tensorflow")(x)
        np.testing.assert_allclose(tape.jacobian(y, x), np.diag(3 * X[0] ** 2))

    def test_v1_session(self, tf):
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            x = tf.compat.v1.placeholder(tf.float64, [None, 3])
            np.testing.assert_allclose(session.run(tf.gradients(Cube().on("tensorflow")(x), x), {x: X})[0], 3 * X**2)

    @pytest.mark.parametrize("staged", [False, True])
    def test_second_derivative_raises(self, tf, staged):
        def second(x):
            with tf.GradientTape() as outer:
                outer.watch(x)
                with tf.GradientTape() as inner:
                    inner.watch(x)
                    y = Cube().on("tensorflow")(x)
                slope = inner.gradient(y, x) + x
            return outer.gradient(slope, x)

        with pytest.raises(NotDifferentiableError, match=r"test_backends.py:\d+"):
            (tf.function(second, autograph=False) if staged else second)(tf.constant(X))

    def test_barriers(self, tf, tmp_path):
        seen = []

        def look(x):
            seen.append(backend_for("tensorflow").host_barrier([x]))
            return x

        x = tf.constant(1.0)
        tf.function(look)(x)
        assert seen.pop() is None
        tf.function(lambda x: tf.cond(x > 0, lambda: tf.function(look)(x), lambda: x), jit_compile=True)(x)
        assert "jit_compile" in seen.pop()
        module = tf.Module()
        module.look = tf.function(look, input_signature=[tf.TensorSpec([])])
        tf.saved_model.save(module, str(tmp_path))
        assert "exported" in seen.pop()


class TestTorch:
    @pytest.fixture
    def torch(self):
        return imported("torch")

    def test_pullbacks_are_freed_by_backward_and_without_it(self, torch):
        cube = Cube()
        op, x = cube.on("torch"), torch.tensor(X, requires_grad=True)
        op(x)
        kept = op(x).sum()
        assert len(cube.alive) == 1
        kept.backward()
        assert not cube.alive

    def test_function_transforms(self, torch):
        cube = Cube()
        op, x = cube.on("torch"), torch.tensor(X)
        np.testing.assert_allclose(torch.func.vmap(torch.func.grad(lambda row: op(row).sum()))(x), 3 * X**2)
        np.testing.assert_allclose(torch.func.grad(lambda x: torch.func.vmap(op, 1)(x).sum())(x), 3 * X**2)
        np.testing.assert_allclose(torch.func.jacrev(op)(x[0]), np.diag(3 * X[0] ** 2))
        assert cube.runs == 2 + 3 + 1

    def test_second_derivative_raises(self, torch):
        x = torch.tensor(X, requires_grad=True)
        (slope,) = torch.autograd.grad(Cube().on("torch")(x).sum(), x, create_graph=True)
        with pytest.raises(NotDifferentiableError, match="first derivative only"):
            (slope + x).sum().backward()


class TestJax:
    @pytest.fixture
    def jax(self):
        return imported("jax")

    def test_a_long_vmap_runs_each_row_once(self, jax):
        cube, x = Cube(), np.linspace(0, 1, 50)
        np.testing.assert_allclose(jax.jit(jax.vmap(jax.grad(cube.on("jax"))))(x), 3 * x**2)
        assert cube.runs == 50

    def test_a_pullback_that_is_gone_is_not_made_again(self, jax):
        forward = jax.jit(Cube().on("jax"))
        _, pullback = jax.vjp(forward, X)
        pullback(X)
        for _ in range(20):
            jax.vjp(forward, X)[1](X)[0].block_until_ready()
        with pytest.raises(Exception, match="cannot be repeated"):
            pullback(X)[0].block_until_ready()

    def test_eager_pullbacks_are_freed(self, jax):
        cube = Cube()
        for _ in range(5):
            jax.grad(lambda x: cube.on("jax")(x).sum())(X)
        gc.collect()
        assert not cube.alive

    def test_memory_is_bounded_when_backward_never_runs(self, jax):
        cube = Cube()
        forward = jax.jit(lambda x: jax.vjp(cube.on("jax"), x)[0])
        for _ in range(60):
            forward(X).block_until_ready()
        assert len(cube.alive) <= 32

    @pytest.mark.parametrize("staged", [False, True])
    def test_second_derivative_raises(self, jax, staged):
        second = jax.grad(jax.grad(Cube().on("jax")))
        with pytest.raises(NotDifferentiableError, match="first derivative only"):
            (jax.jit(second) if staged else second)(2.0)


def test_jax_differentiates_a_host_call_by_a_python_number():
    jax = imported("jax")

    def host(inputs):
        return [inputs[0] ** 2], lambda seeds: [2 * inputs[0] * seeds[0]]

    assert jax.grad(lambda x: backend_for("jax").host_call(host, [x], [((), FLOAT)])[0])(0.5) == 1
