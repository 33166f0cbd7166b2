"""SciPy's solvers, Numba's functions and complex values, as each framework meets them."""

import math

import numpy as np
import pytest
from scipy import integrate, optimize

import gradmend
from tests.compiler.science.checking import differences

TIMES = np.linspace(0, 2, 5)
POINT = np.array([0.7, 1.3])
WAVE = np.array([0.3 + 1j, -2 + 0.5j, 1 - 0.2j])


def on_torch(function, point):
    torch = pytest.importorskip("torch")
    x = torch.tensor(point, requires_grad=True)
    return torch.autograd.grad(function(torch, x), x)[0].numpy()


def on_jax(function, point):
    jax = pytest.importorskip("jax")
    return np.asarray(jax.jit(jax.grad(lambda x: function(jax.numpy, x)))(point))


def on_tensorflow(function, point):
    tf = pytest.importorskip("tensorflow")

    @tf.function
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            value = function(tf, x)
        return tape.gradient(value, x)

    return gradient(tf.constant(point)).numpy()


each_framework = pytest.mark.parametrize(
    "gradient", [on_torch, *(pytest.param(each, marks=pytest.mark.slow) for each in (on_jax, on_tensorflow))]
)


def from_equilibrium(p):
    start = optimize.brentq(lambda y: y**3 + p[0] * y - p[1], 0, 5)
    return integrate.solve_ivp(lambda t, y: -p[0] * y * y, (0, 2), [start], t_eval=TIMES, rtol=1e-9, atol=1e-9).y.sum()


@pytest.mark.slow
@each_framework
def test_solvers_in_single_precision(gradient):
    op = gradmend.differentiable(from_equilibrium)
    found = gradient(lambda _, x: op(x), POINT.astype(np.float32))
    np.testing.assert_allclose(found, differences(from_equilibrium, POINT), 1e-4)


def filtered(z):
    out = np.zeros_like(z)
    for i in range(len(z)):
        out[i] = z[i] * z[i] + np.conj(z[i]) * 2j
    return out


@each_framework
@pytest.mark.parametrize("route", [None, "recorded"])
def test_complex_values_follow_the_frameworks_convention(gradient, route):
    op, point = gradmend.differentiable(filtered, route=route), WAVE.astype(np.complex64)

    def power(z):
        return abs(z[0] + 3 * z[1] + z[2] * z[2])

    def by_the_framework(library, z):
        return power(z * z + (z.conj() if hasattr(z, "conj") else library.math.conj(z)) * 2j)

    np.testing.assert_allclose(gradient(lambda _, z: power(op(z)), point), gradient(by_the_framework, point), 1e-5)


def test_a_write_to_a_complex_argument_reaches_the_caller():
    torch = pytest.importorskip("torch")

    @gradmend.differentiable
    def rotate(z, angle):
        for i in range(len(z)):
            z[i] *= np.exp(1j * angle * i)

    z, angle = torch.tensor(WAVE), torch.tensor(0.4, dtype=torch.float64, requires_grad=True)
    assert "recorded" not in rotate.explain(z, angle)
    rotate(z, angle)
    wanted = WAVE * np.exp(0.4j * np.arange(3))
    np.testing.assert_allclose(z.detach(), wanted)
    assert torch.autograd.grad(z.real.sum(), angle)[0].item() == pytest.approx(-(wanted.imag * np.arange(3)).sum())


class Tank:
    def __init__(self, rate):
        self.rate, self.level = rate, 1.0


class Cascade:
    def run(self, rates):
        self.tanks, self.outflows = [Tank(rate) for rate in rates], []
        self.last = self.tanks[-1]
        for _ in range(40):
            flow = 0.5
            for tank in self.tanks:
                tank.level += flow / 9
                flow = tank.rate * tank.level
                tank.level -= flow / 9
            self.outflows.append(flow)
        return flow


def test_a_simulator_keeps_the_objects_and_the_history_that_compiled_code_made():
    torch = pytest.importorskip("torch")
    ours, plain = Cascade(), Cascade()
    op = gradmend.differentiable(ours.run, route="native")
    for point in (POINT, 2 * POINT):
        op(rates := torch.tensor(point, requires_grad=True)), plain.run(point)
        assert type(ours.last) is Tank and ours.last is ours.tanks[1]
        assert ours.last.level.item() == pytest.approx(plain.last.level)
        np.testing.assert_allclose(ours.outflows, plain.outflows)
    (ours.outflows[20] * 1).backward()
    np.testing.assert_allclose(rates.grad, differences(lambda p: (plain.run(p), plain.outflows[20])[1], point), 1e-6)


def test_the_jacobian_of_a_complex_result():
    np.testing.assert_allclose(
        gradmend.jacobian(lambda w: np.exp(1j * w * TIMES))(0.7), 1j * TIMES * np.exp(0.7j * TIMES)
    )


@pytest.mark.slow
def test_numba_functions_are_compiled_from_their_source():
    numba = pytest.importorskip("numba")

    @numba.njit(fastmath=True)
    def term(rate, i):
        return math.exp(-rate * i / 100)

    @numba.vectorize
    def squared(x):
        return x * x if x > 0 else 0.0

    @numba.njit
    def total(p):
        found = 0.0
        for i in numba.prange(100):
            found += term(p[0], i) * p[1]
        return found + squared(p).sum()

    assert "recorded" not in gradmend.differentiable(total).explain(POINT)
    np.testing.assert_allclose(gradmend.grad(total)(POINT), differences(total, POINT), 1e-6)
    np.testing.assert_allclose(gradmend.hessian(total)(POINT), differences(gradmend.grad(total), POINT), 1e-6, 1e-8)


@pytest.mark.slow
def test_the_example_fits_the_record():
    from examples import carbon

    fit = carbon.calibrate()
    assert fit.success and np.sqrt(np.mean(fit.fun**2)) < 1


@pytest.mark.slow
def test_the_benchmark_gives_the_gradient_of_its_misfit():
    from benchmarks import odes

    problem = odes.problems()["predator and prey"]
    observed, guess = odes.solution(problem, problem.truth), 1.1 * problem.truth
    found = odes.with_gradmend(problem, observed)(guess)[1]
    np.testing.assert_allclose(found, differences(odes.misfit(problem, observed), guess), 1e-3)
