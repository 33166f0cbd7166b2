"""The `call` op: only the statement that cannot be compiled leaves machine code, and effects happen as undecorated."""

import logging
import random
import warnings
from contextlib import nullcontext

import numpy as np
import pytest
from scipy import special
from scipy.spatial.transform import Rotation

import gradmend
from gradmend.compiler.errors import CompilerFaultWarning, SlowRouteWarning
from gradmend.compiler.frontend.library import arithmetic
from tests.compiler.oracle import check, slopes
from tests.frameworks.drivers import FRAMEWORKS, imported, value_and_gradient

X = np.random.default_rng(0).uniform(0.2, 1, 40)
LOG = logging.getLogger(__name__)


def smoothed(u):
    out = np.zeros_like(u)
    for i in range(1, len(u)):
        out[i] = 0.5 * out[i - 1] + np.sin(u[i])
    return out + 0.1


def bessel_after(x):
    return special.j0(smoothed(x))


def bessel_within(x):
    for _ in range(20):
        x = special.j1(smoothed(x)) + x / 2
    return x


def spectral(x):
    for _ in range(20):
        x = np.fft.irfft(np.fft.rfft(smoothed(x)) * 0.9)
    return x


def implicit(x):
    matrix = np.eye(40) * 30 + np.outer(x, x[::-1])
    for _ in range(20):
        x = np.linalg.solve(matrix, 20 * smoothed(x)) + np.linalg.slogdet(matrix)[1] / 500
    return x


def spectra(x):
    total = 0.0
    while total < 300:
        matrix = np.outer(x[:3], x[3:6]) + np.diag(x[6:9] + total / 100)
        if total > 20:
            total += np.linalg.eigh(matrix + matrix.T)[0][-1] + np.linalg.svd(matrix, compute_uv=False)[0]
        total += np.abs(np.linalg.eigvals(matrix)).sum()
    return total


@pytest.mark.parametrize("function", [bessel_after, bessel_within, spectral, implicit, spectra])
def test_library_calls_leave_the_loops_compiled(function):
    check(gradmend.differentiable(function, route="native"), function, [X])


@pytest.mark.parametrize("framework", ["jax", "tensorflow"])
def test_a_call_in_a_staged_loop(framework):
    check(gradmend.differentiable(bessel_within), bessel_within, [X], framework, "graph")


def test_a_result_whose_shape_depends_on_the_data_is_right():
    def distinct(x):
        return np.unique(np.round(smoothed(x))).sum() + np.trim_zeros(np.maximum(x - 0.5, 0)).mean()

    check(gradmend.differentiable(distinct), distinct, [X])


def test_an_opaque_function_runs_once_for_each_call_and_its_loop_is_compiled():
    runs = []
    halved = gradmend.opaque(lambda u: runs.append(1) or u / 2, gradient=lambda upstream, u: upstream / 2)

    def stepped(x):
        for _ in range(20):
            x = halved(smoothed(x))
        return x

    op = gradmend.differentiable(stepped)
    for count in (20, 40, 60):
        found = slopes(op, X)
        assert len(runs) == count
    assert op.explain(imported("torch").tensor(X)).startswith("native")
    check(op, stepped, [X])
    np.testing.assert_allclose(found[0], stepped(X))


def chatty(x):
    print("start", len(x))
    for step in range(20):
        x = smoothed(x)
        if step % 7 == 0:
            print(f"step {step:3d} peak {x.max():.3f}", "%.2f" % x[3], "{}".format(step), x[:2].round(2), sep="|")  # noqa: UP031, UP032
    LOG.warning("sum %.3f", x.sum())
    return x


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_prints_happen_as_undecorated(framework, capsys, caplog):
    chatty(X)
    wanted, op = (capsys.readouterr().out, caplog.messages[0]), gradmend.differentiable(chatty, route="native")
    for _ in range(2):
        slopes(op, X, framework=framework)
        assert (capsys.readouterr().out, caplog.messages[-1]) == wanted


def test_a_call_that_starts_again_as_python_repeats_no_print_and_no_draw(capsys):
    def overflowing(x):
        power = 1
        for i in range(len(x)):
            print(i, np.random.rand())
            power *= 1000
            x = x + np.random.rand() / power
        return x

    np.random.seed(0)
    wanted = overflowing(X), np.random.rand(), capsys.readouterr().out
    np.random.seed(0)
    np.testing.assert_allclose(slopes(gradmend.differentiable(overflowing), X)[0], wanted[0])
    assert (np.random.rand(), capsys.readouterr().out) == wanted[1:]


RNG = np.random.default_rng()


def noisy_rows(x):
    out = np.zeros(len(x))
    for i in range(len(x)):
        out[i] = x[i] * RNG.normal(1.0, 2.0) + random.gauss(0, 1)
    return out * (np.random.rand(len(x)) < 0.5)


def noisy_walk(x):
    level = 0.0
    for value in x:
        if RNG.random() < value:
            level += value * RNG.normal(size=3)[RNG.integers(3)] + RNG.poisson(3 * value > 1)
    return level + x[np.random.permutation(len(x))]


def reseeded():
    np.random.seed(0)
    random.seed(0)
    RNG.bit_generator.state = np.random.default_rng(0).bit_generator.state


@pytest.mark.parametrize("function", [noisy_rows, noisy_walk])
def test_draws_are_those_of_the_undecorated_function(function):
    op = gradmend.differentiable(function, route="native")
    reseeded()
    wanted = [function(X), function(X)]
    reseeded()
    np.testing.assert_allclose([slopes(op, X)[0], slopes(op, X)[0]], wanted)


@pytest.mark.parametrize("framework", ["jax", "tensorflow"])
def test_a_staged_graph_draws_anew(framework):
    module, op = imported(framework), gradmend.differentiable(noisy_rows)
    staged = module.jit(op) if framework == "jax" else module.function(op)
    given = X if framework == "jax" else module.constant(X)
    reseeded()
    wanted = [noisy_rows(X), noisy_rows(X)]
    reseeded()
    np.testing.assert_allclose([np.asarray(staged(given)), np.asarray(staged(given))], wanted, rtol=1e-5)


def checkpointed_slopes(framework, op):
    module = imported(framework.split()[0])
    if framework.startswith("torch"):
        from torch.utils.checkpoint import checkpoint

        x = module.tensor(X, requires_grad=True)
        value = checkpoint(lambda x: op(x) ** 2, x, use_reentrant=framework == "torch reentrant")
        value.sum().backward()
        return value.detach().numpy(), x.grad.numpy()

    def run(x):
        with module.GradientTape() as tape:
            tape.watch(x)
            value = module.recompute_grad(lambda x: op(x) ** 2)(x)
        return value, tape.gradient(value, x)

    return (module.function(run) if framework.endswith("staged") else run)(module.constant(X))


@pytest.mark.parametrize("route", [None, "recorded"])
@pytest.mark.parametrize("framework", ["torch", "torch reentrant", "tensorflow"])
def test_a_checkpoint_never_gives_the_gradient_of_other_draws(framework, route):
    def noisy(x):
        return x * np.random.rand(len(x))

    def seeded(x):
        np.random.seed(3)
        return noisy(x)

    with pytest.raises(TypeError, match="outside the checkpoint") if framework == "tensorflow" else nullcontext():
        value, gradient = checkpointed_slopes(framework, gradmend.differentiable(noisy, route=route))
        np.testing.assert_allclose(gradient, 2 * value / X)
    value, gradient = checkpointed_slopes(framework, gradmend.differentiable(seeded, route=route))
    np.testing.assert_allclose(gradient, 2 * value / X)


@pytest.mark.parametrize("route", [None, "recorded"])
def test_a_staged_checkpoint_refuses_a_draw(route):
    with pytest.raises(Exception, match=r"test_calls\.py:\d+.*outside the checkpoint"):
        checkpointed_slopes("tensorflow staged", gradmend.differentiable(noisy_rows, route=route))


def test_xla_refuses_a_draw_that_it_would_freeze():
    tf = imported("tensorflow")
    with pytest.raises(TypeError, match=r"test_calls\.py:\d+.*jit_compile=False"):
        tf.function(gradmend.differentiable(noisy_rows), jit_compile=True)(tf.constant(X))


def test_scipy_draws_anew_in_each_iteration():
    def turned(x):
        return np.array([Rotation.random().as_matrix()[0, 0] * value for value in x])

    assert len(np.unique(slopes(gradmend.differentiable(turned), np.ones(40))[0])) == 40


def test_a_sub_layer_in_a_loop_runs_once_for_each_step():
    torch = imported("torch")

    def outcome(decorate):
        torch.manual_seed(0)
        cell, seen = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Dropout()), []
        cell.register_forward_hook(lambda *_: seen.append(1))

        def unrolled(x):
            h = x[0]
            for t in range(1, len(x)):
                h = cell(h) / 4 + x[t]
            return h

        x = torch.randn(600, 4, 3, requires_grad=True)
        result = decorate(unrolled)(x)
        gradients = torch.autograd.grad((result**2).sum(), [x, cell[0].weight])
        return result.detach(), *gradients, cell[1].running_mean, len(seen)

    for got, wanted in zip(outcome(gradmend.differentiable(route="tensor")), outcome(lambda f: f), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-4)


def test_loops_between_sub_layers_are_machine_code():
    torch = imported("torch")
    layer = torch.nn.Linear(40, 40).double()
    weight, bias = (each.detach().numpy() for each in layer.parameters())

    def stepped(x, apply):
        for _ in range(20):
            x = np.tanh(smoothed(np.asarray(apply(x))))
        return x

    op = gradmend.differentiable(lambda x: stepped(x, layer))
    check(op, lambda x: stepped(x, lambda u: weight @ u + bias), [X])
    assert "native: loop" in op.explain(torch.tensor(X))


def test_a_mode_is_asked_for_at_each_call():
    torch = imported("torch")
    op = gradmend.differentiable(lambda x: x * 2 if torch.is_grad_enabled() else x * 3)
    with torch.no_grad():
        without = op(torch.ones(1))
    assert (op(torch.ones(1)).item(), without.item()) == (2, 3)


def test_a_fault_of_the_compiler_is_no_reason(monkeypatch):
    monkeypatch.setattr(arithmetic, "elementwise", lambda *_: {}["missing"])

    def doubled(x):
        return x[0] + x[1]

    with pytest.warns(CompilerFaultWarning, match=r"fault in gradmend.*KeyError"):
        assert slopes(gradmend.differentiable(doubled), X)[0] == pytest.approx(X[0] + X[1])


@pytest.mark.slow
def test_the_slow_route_warns_by_its_work():
    def recursive(x, steps):
        return x if x.sum() > 1e9 or not steps else recursive(np.array([np.sin(v) for v in x]), steps - 1)

    with warnings.catch_warnings(action="error"):
        slopes(gradmend.differentiable(lambda x: np.sort_complex(x > 0).real * x), np.ones(10_000))
    with pytest.warns(SlowRouteWarning):
        slopes(gradmend.differentiable(lambda x: recursive(x, 80)), X)


def test_the_probes_of_a_staged_graph_show_nothing(capsys, caplog):
    def noisy(x):
        print(f"{x.sum():.1f}")
        logging.getLogger("steps").warning("%.1f", x.sum())
        return x * x

    value_and_gradient("jax", gradmend.differentiable(lambda x: [noisy(x)], route="recorded"), [np.ones(3)], "staged")
    assert capsys.readouterr().out == "3.0\n"
    assert [record.getMessage() for record in caplog.records if record.name == "steps"] == ["3.0"]
