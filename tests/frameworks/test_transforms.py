"""Compiled loops under each framework's own transforms, against the same function in the framework's own ops."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradmend
from gradmend.compiler.errors import NotDifferentiableError
from tests.frameworks.drivers import imported

X, W = np.array([0.3, -0.8, 0.5]), np.array([0.9, 0.4])
ROWS = np.random.default_rng(0).normal(size=(4, 3))


@gradmend.differentiable(route="native")
def filtered(x, w):
    y, state = np.zeros(len(x)), 0.0
    for i in range(len(x)):
        state = np.tanh(w[0] * state + w[1] * x[i] ** 2)
        y[i] = state
    return y


def unrolled(m):
    def function(x, w):
        states = [0.0]
        for i in range(3):
            states.append(m.tanh(w[0] * states[-1] + w[1] * x[i] ** 2))
        return m.stack(states[1:])

    return function


def noisy(x):
    return x * np.random.rand(*x.shape)


def assert_same(m, flatten, transform):
    for found, expected in zip(flatten(transform(filtered)), flatten(transform(unrolled(m))), strict=True):
        assert_allclose(np.asarray(found), np.asarray(expected), atol=1e-12)


def functional_transforms(t, x, w, rows):
    """`t` is `jax` or `torch.func`."""

    def loss(f):
        return lambda x, w: (f(x, w) ** 2).sum()

    return {
        "jvp": lambda f: t.jvp(f, (x, w), (x + 1, w * 2)),
        "jacobians": lambda f: (t.jacfwd(f, (0, 1))(x, w), t.jacrev(f, (0, 1))(x, w)),
        "hessian": lambda f: t.hessian(loss(f), (0, 1))(x, w),
        "penalty": lambda f: t.grad(lambda w: (t.grad(loss(f))(x, w) ** 2).sum())(w),
        "per_example": lambda f: t.vmap(t.grad(loss(f), 1), (0, None))(rows, w),
        "gradient_of_batch": lambda f: t.grad(loss(t.vmap(f, (1, None))), (0, 1))(rows.T, w),
        "reverse_over_forward": lambda f: t.jacrev(t.jacfwd(f), 1)(x, w),
        "third": lambda f: t.jacfwd(t.jacrev(t.jacrev(loss(f), 1)), 1)(x, w),
        "batch_of_batches": lambda f: t.vmap(t.vmap(f, (0, None)), (None, 0))(rows, rows[:, :2]),
    }


QUICK = ("jvp", "jacobians", "hessian", "penalty", "per_example", "gradient_of_batch")
SLOW = ("reverse_over_forward", "third", "batch_of_batches")
NAMES = [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)]


class TestJax:
    @pytest.fixture
    def jax(self):
        return imported("jax")

    @pytest.mark.parametrize("staged", [pytest.param(False, marks=pytest.mark.slow), True])
    @pytest.mark.parametrize("name", NAMES)
    def test_transform(self, jax, name, staged):
        def transform(f):
            def run(*arrays):
                return functional_transforms(jax, *arrays)[name](f)

            return (jax.jit(run) if staged or f is not filtered else run)(*map(jax.numpy.asarray, (X, W, ROWS)))

        assert_same(jax.numpy, jax.tree.leaves, transform)

    def test_scan_and_checkpoint(self, jax):
        def transform(f):
            def total(w):
                return jax.lax.scan(jax.checkpoint(lambda x, _: (f(x, w) + X, None)), X, length=40)[0].sum()

            return jax.jit(jax.value_and_grad(total))(W)

        assert_same(jax.numpy, jax.tree.leaves, transform)

    @pytest.mark.parametrize("route", ["recorded", "native"])
    def test_the_gradient_belongs_to_the_draws_of_the_value(self, jax, route):
        op = gradmend.differentiable(noisy, route=route)

        def total(x):
            steps = jax.lax.scan(lambda *_: (None, op(x[0])), None, length=40)[1]
            return steps.sum() + jax.vmap(op)(x).sum() + jax.checkpoint(lambda x: op(x).sum())(x), steps

        (value, steps), gradient = jax.jit(jax.value_and_grad(total, has_aux=True))(np.ones((40, 3)))
        assert_allclose(value, gradient.sum())
        assert len(np.unique(steps, axis=0)) == 40

    def test_forward_mode_does_not_draw_again(self, jax):
        with pytest.raises(NotDifferentiableError, match=r"`rand` may give something else.*test_transforms\.py"):
            jax.jvp(gradmend.differentiable(noisy, route="native"), (X,), (X,))

    def test_a_print_is_made_once(self, jax, capsys):
        @gradmend.differentiable(route="native")
        def loud(x):
            print("once")
            return (x**3).sum()

        assert_allclose(jax.hessian(loud)(X), np.diag(6 * X))
        assert_allclose(gradmend.hessian(loud)(X), np.diag(6 * X))
        assert capsys.readouterr().out.split() == ["once"] * 2

    def test_python_takes_over_a_batch_that_machine_code_refuses(self, jax):
        @gradmend.differentiable
        def guarded(x):
            try:
                return x[int(x[0])] ** 2
            except IndexError:
                return x.sum()

        gradients = jax.jit(jax.vmap(jax.grad(guarded)))(np.array([[1.0, 3.0], [7.0, 3.0]]))
        assert_allclose(gradients, [[0, 6], [1, 1]])


class TestTorch:
    @pytest.fixture
    def torch(self):
        return imported("torch")

    @pytest.mark.parametrize("name", NAMES)
    def test_transform(self, torch, name):
        transform = functional_transforms(torch.func, *map(torch.tensor, (X, W, ROWS)))[name]
        assert_same(torch, torch.utils._pytree.tree_leaves, transform)

    def test_double_backward_and_forward_mode(self, torch):
        inputs = [torch.tensor(each, requires_grad=True) for each in (X, W)]
        assert torch.autograd.gradcheck(filtered, inputs, check_forward_ad=True, check_batched_grad=False)
        assert torch.autograd.gradgradcheck(filtered, inputs, check_fwd_over_rev=True)

    def test_the_gradient_belongs_to_the_draws_of_the_value(self, torch):
        op = gradmend.differentiable(noisy)
        gradient, value = torch.func.vmap(torch.func.grad_and_value(lambda x: op(x).sum()))(torch.ones(40, 3))
        assert_allclose(value, gradient.sum(1), rtol=1e-6)


class TestTensorFlow:
    @pytest.fixture
    def tf(self):
        return imported("tensorflow")

    @staticmethod
    def gradient(tf, function, *sources):
        with tf.GradientTape() as tape:
            tape.watch(sources)
            total = tf.reduce_sum(function(*sources) ** 2)
        return tape.gradient(total, list(sources))

    @pytest.mark.parametrize("staged", [False, True])
    def test_nested_tapes_and_forward_mode(self, tf, staged):
        def transform(f):
            def run(x, w):
                with tf.autodiff.ForwardAccumulator(x, x + 1) as accumulator:
                    y = f(x, w)
                return accumulator.jvp(y), self.gradient(tf, lambda *both: self.gradient(tf, f, *both)[0], x, w)

            return (tf.function(run, autograph=False) if staged else run)(tf.constant(X), tf.constant(W))

        assert_same(tf, tf.nest.flatten, transform)

    @pytest.mark.parametrize("route", ["native", "recorded"])
    def test_vectorized_map(self, tf, route):
        def transform(f):
            f = gradmend.differentiable(f.__wrapped__, route=route) if f is filtered else f

            def mapped(rows, w):
                return tf.vectorized_map(lambda x: f(x, w) + f(tf.constant(X), w), rows)

            rows, w = tf.constant(ROWS), tf.constant(W)
            per_example = tf.vectorized_map(lambda x: self.gradient(tf, f, x, w), rows)
            return mapped(rows, w), self.gradient(tf, mapped, rows, w), per_example

        assert_same(tf, tf.nest.flatten, transform)

    @pytest.mark.slow
    def test_hessian_by_jacobian(self, tf):
        def transform(f):
            x = tf.constant(X)
            with tf.GradientTape() as tape:
                tape.watch(x)
                slope = self.gradient(tf, f, x, tf.constant(W))[0]
            return tape.jacobian(slope, x)

        assert_same(tf, tf.nest.flatten, transform)
