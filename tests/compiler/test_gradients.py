"""`grad` and its kin on NumPy arrays, against derivatives worked out by hand."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import gradmend
from gradmend.compiler.errors import NotDifferentiableError, SlowRouteWarning

X = np.array([1.3, 0.7, 0.8, 1.9, 1.2])


def rosenbrock(x):
    total = 0.0
    for i in range(len(x) - 1):
        total += 100 * (x[i + 1] - x[i] ** 2) ** 2 + (1 - x[i]) ** 2
    return total


def untraceable(x):
    terms = {round(float(np.floor(x[0]))): x[0] ** 2}
    return eval("1") * sum(terms.values()) * x


def test_scipy_minimises_with_it():
    found = optimize.minimize(
        gradmend.value_and_grad(rosenbrock), X, jac=True, hess=gradmend.hessian(rosenbrock), method="trust-exact"
    )
    assert_allclose(found.x, 1, atol=1e-5)
    assert_allclose(gradmend.grad(rosenbrock)(X), optimize.rosen_der(X))
    assert_allclose(gradmend.hessian(rosenbrock)(X), optimize.rosen_hess(X))


def test_nests_argnums_and_aux():
    def loss(params, x, rate, *, shift):
        y = params["w"] * x + params["b"][0] * rate + shift
        return (y**2).sum(), {"count": len(x), "y": y}

    params = {"w": X.astype(np.float32), "b": [0.5, None]}
    ((value, aux), (of_params, of_rate)) = gradmend.value_and_grad(loss, (0, -1), True)(params, X, 2.0, shift=1)
    y = params["w"] * X + 2
    assert_allclose([value, aux["count"], *aux["y"]], [(y**2).sum(), 5, *y])
    assert of_params["w"].dtype == np.float32
    assert of_params["b"][1] is None
    assert_allclose(of_params["w"], 2 * y * X, rtol=1e-6)
    assert_allclose([of_params["b"][0], of_rate], [4 * y.sum(), y.sum()])


def test_an_array_that_is_given_twice_varies_in_one_place():
    assert_allclose(gradmend.grad(lambda a, b: (a * b * X).sum())(X, X), X * X)


@pytest.mark.parametrize("shape", [(3, 40), (40, 20)])
def test_jacobian_of_either_shape(shape):
    matrix, x = np.random.default_rng(0).normal(size=shape), np.linspace(0, 1, shape[1])
    of_y, of_count = gradmend.jacobian(lambda x, s: (s * matrix @ np.sin(x), (x > 0).sum()), (0, 1))(x, 2.0)
    assert_allclose(of_y[0], 2 * matrix * np.cos(x))
    assert_allclose(of_y[1], matrix @ np.sin(x))
    assert_allclose(of_count[0], np.zeros(shape[1]), strict=True)


def test_hessian_of_arrays_by_two_arguments():
    (xx, xs), (sx, ss) = gradmend.hessian(lambda x, s: s**2 * x[:2] ** 3, (0, 1))(X, 2.0)
    assert xx.shape == (2, 5, 5)
    assert_allclose([xx[0, 0, 0], xx[1, 1, 1], xx.sum()], [24 * X[0], 24 * X[1], 24 * X[:2].sum()])
    assert_allclose([xs, sx], [np.eye(2, 5) * 12 * X**2] * 2)
    assert_allclose(ss, 2 * X[:2] ** 3)


def test_they_compose():
    assert_allclose(gradmend.grad(gradmend.grad(gradmend.grad(lambda x: x**4 + np.sin(x))))(2.0), 48 - np.cos(2))
    assert_allclose(gradmend.jacobian(gradmend.grad(rosenbrock))(X), optimize.rosen_hess(X))
    product = gradmend.grad(lambda x, v: gradmend.grad(rosenbrock)(x) @ v)(X, X)
    assert_allclose(product, optimize.rosen_hess_prod(X, X))


def test_an_inner_gradient_of_many_elements_is_taken_in_reverse():
    x = np.random.default_rng(0).uniform(0, 1, 100_000)
    product = gradmend.grad(lambda x, v: gradmend.grad(rosenbrock)(x) @ v)(x, x[::-1])
    assert_allclose(product, optimize.rosen_hess_prod(x, x[::-1]), atol=1e-9)
    assert_allclose(gradmend.jacobian(gradmend.grad(rosenbrock))(x[:70]), optimize.rosen_hess(x[:70]))


def test_forces_in_a_time_loop_from_an_energy():
    def simulate(stiffness, x, force):
        x = x.copy()
        for step in range(30):
            x -= 0.01 * force(x, stiffness, step)
        return (x**2).sum()

    def by_energy(x, stiffness, step):
        return gradmend.grad(lambda y: stiffness * (step * y**4).sum() / 40 + (x * y).sum())(x)

    def by_hand(x, stiffness, step):
        return stiffness * step * x**3 / 10 + x

    x = np.linspace(-1, 1, 80)
    above, below = (simulate(0.5 + step, x, by_hand) for step in (1e-6, -1e-6))
    assert_allclose(gradmend.grad(simulate)(0.5, x, by_energy), (above - below) / 2e-6, rtol=1e-6)


def test_an_inner_derivative_keeps_its_variable_apart():
    assert gradmend.grad(lambda x: x * gradmend.grad(lambda y: x + y)(x))(3.0) == 1


def test_a_second_derivative_where_the_first_tangent_is_zero():
    assert_allclose(gradmend.hessian(lambda x: np.sin(x * x))(0.0), 2)


def test_inside_a_differentiable_function():
    import torch

    force = gradmend.grad(lambda state: (state["x"] ** 3).sum() / 3)

    @gradmend.differentiable
    def descend(x):
        for _ in range(20):
            x = x - 0.01 * force({"x": x})["x"]
        return x.sum()

    x = y = torch.tensor(X, requires_grad=True)
    for _ in range(20):
        y = y - 0.01 * y**2
    assert_allclose(*(torch.autograd.grad(total, x)[0] for total in (descend(x), y.sum())))
    assert_allclose(gradmend.hessian(lambda x: (x**3).sum())(x).detach(), np.diag(6 * X))


def test_a_function_that_has_no_graph_has_first_derivatives():
    assert_allclose(gradmend.jacobian(untraceable)(X[:2]), [[3 * 1.3**2, 0], [2 * 1.3 * 0.7, 1.3**2]])


@pytest.mark.parametrize("inner", [np.sin, untraceable])
def test_what_the_function_stores_is_stored_once(inner):
    class Model:
        calls, last = 0, None

        def loss(self, x, out):
            self.calls += 1
            self.last = out[:] = inner(x)
            return (x * x).sum()

    model, out = Model(), np.zeros(5)
    assert_allclose(gradmend.grad(model.loss)(X, out), 2 * X)
    assert model.calls == 1
    assert_allclose([model.last, out], [inner(X)] * 2)


def test_a_jacobian_belongs_to_one_set_of_draws():
    def noisy(x):
        y = np.repeat(x, 20) * np.random.rand(20 * len(x))
        return y, y

    x = np.linspace(1, 2, 20)
    matrix, y = gradmend.jacobian(noisy, has_aux=True)(x)
    assert_allclose(matrix @ x, y)


def test_a_derivative_can_be_sent_to_a_worker():
    value, gradient = pickle.loads(pickle.dumps(gradmend.value_and_grad(rosenbrock)))(X)
    assert_allclose([value, *gradient], [optimize.rosen(X), *optimize.rosen_der(X)])


def test_much_work_in_python_warns():
    def slow(x):
        return sum(untraceable(x * step).sum() for step in range(2000))

    with pytest.warns(SlowRouteWarning, match=r"test_gradients\.py:\d+"):
        gradmend.grad(slow)(X)


def test_a_changed_closure_is_seen():
    weights = np.ones(5)
    gradient = gradmend.grad(lambda x: weights @ x)
    gradient(X)
    weights[0] = 7
    assert_allclose(gradient(X), weights)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: gradmend.grad(np.sin)(3), TypeError, "write `3.0`"),
        (lambda: gradmend.grad(np.sin)(X), TypeError, r"shape \(5,\)"),
        (lambda: gradmend.grad(lambda x: (x, x))(1.0), TypeError, "has_aux=True"),
        (lambda: gradmend.grad(np.sin, has_aux=True)(1.0), TypeError, "must return a pair"),
        (lambda: gradmend.grad(np.sin, 1)(1.0), TypeError, "1 positional"),
        (lambda: gradmend.grad(X), TypeError, "needs a function"),
        (lambda: gradmend.grad(lambda x, i: x[i[0]])(X, np.array([9])), IndexError, "out of bounds"),
        (lambda: gradmend.hessian(untraceable)(X), NotDifferentiableError, r"test_gradients\.py:\d+"),
    ],
)
def test_misuse_is_named(call, error, text):
    with pytest.raises(error, match=text):
        call()


def test_no_framework_is_imported():
    code = "import gradmend, sys; print(gradmend.grad(lambda x: x * x)(3.0), FRAMEWORKS & {*sys.modules})"
    code = code.replace("FRAMEWORKS", repr({"torch", "jax", "tensorflow"}))
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["6.0", "set()"]
