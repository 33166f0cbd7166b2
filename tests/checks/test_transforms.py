"""A hand-written gradient and the surrogates under each framework's transforms, against gradients worked by hand."""

import numpy as np
import pytest
from scipy.special import expit

from gradmend import custom_gradient, surrogates
from tests.checks.toolkit import NAMES, toolkit

ROWS, WEIGHT = np.float32(np.random.default_rng(0).normal(size=(4, 3))), np.float32([0.9, -1.4, 0.3])
PRODUCT = ROWS * WEIGHT


def cases(k):
    """`function(row, weight)` and its slope by the weight. No rule is the body's own derivative."""

    @custom_gradient
    def rounded(x):
        slope = k.cos(x)
        return k.round(x), lambda up: up * slope

    def capturing(row, weight):
        return custom_gradient(lambda x: (x * weight, lambda up: {"x": up * weight, "weight": 3 * up * x}))(row)

    partial = custom_gradient(lambda row, weight: (row * weight, lambda up: {"weight": 2 * up * row}))
    return {
        "residual": (lambda row, w: rounded(row * w), ROWS * np.cos(PRODUCT)),
        "same for all rows": (lambda row, w: row * rounded(w), ROWS * np.cos(WEIGHT)),
        "captured": (capturing, 3 * ROWS),
        "left out": (partial, 2 * ROWS),
        "threshold": (lambda row, w: surrogates.threshold(row * w), ROWS * expit(PRODUCT) * expit(-PRODUCT)),
        "quantized weight": (lambda row, w: row * surrogates.quantize(w, 4), ROWS * (np.abs(WEIGHT) < 1)),
        "sqrt": (lambda row, w: surrogates.safe_sqrt(row * w), ROWS * (PRODUCT > 0) / 2 / np.abs(PRODUCT) ** 0.5),
    }


def tensorflow_transforms(k):
    import tensorflow as tf

    def by_variable(mapped, stage=lambda fn: fn):
        def gradient(f, rows, weight):
            variable = tf.Variable(weight)
            return stage(lambda: k.grad(lambda w: mapped(lambda row: f(row, w), rows), variable)[0])()

        return gradient

    def forward(f, rows, w):
        with tf.autodiff.ForwardAccumulator(w, tf.ones_like(w)) as accumulator:
            total = sum(f(row, w) for row in rows)
        return accumulator.jvp(total)

    def staged(**options):
        return lambda fn: tf.function(fn, autograph=False, **options)

    return {
        "vectorized_map": by_variable(tf.vectorized_map),
        "staged vectorized_map": by_variable(tf.vectorized_map, staged()),
        "nested vectorized_map": by_variable(
            lambda f, x: tf.vectorized_map(lambda half: tf.vectorized_map(f, half), tf.reshape(x, (2, 2, 3)))
        ),
        "vectorized function": by_variable(lambda f, x: tf.vectorized_map(staged()(f), x)),
        "vectorized_map under XLA": by_variable(tf.vectorized_map, staged(jit_compile=True)),
        "per-row gradients": lambda f, x, w: k.sum(tf.vectorized_map(lambda row: k.grad(f, row, w, wrt=(1,))[0], x), 0),
        "scan": by_variable(lambda f, x: tf.scan(lambda total, row: total + f(row), x, 0 * x[0])[-1], staged()),
        "recompute_grad": lambda f, x, w: k.grad(
            lambda w: sum(tf.recompute_grad(lambda w, r=r: f(r, w))(w) for r in x), w
        )[0],
        "forward mode": forward,
    }


def torch_transforms(k):
    import torch
    from torch import func
    from torch.utils.checkpoint import checkpoint

    def backward(total):
        def gradient(f, rows, weight):
            total(f, rows, weight.requires_grad_()).sum().backward()
            return weight.grad

        return gradient

    def mapped(f, rows, w):
        return func.vmap(f, (0, None))(rows, w).sum(0)

    def forward(f, rows, w):
        with torch.no_grad():
            return func.jvp(lambda w: sum(f(row, w) for row in rows), (w,), (torch.ones(3),))[1]

    return {
        "vmap": backward(mapped),
        "grad of vmap": lambda f, x, w: func.grad(lambda w: mapped(f, x, w).sum())(w),
        "vmap of grad": lambda f, x, w: mapped(func.grad(lambda row, w: f(row, w).sum(), 1), x, w),
        "jacrev of vmap": lambda f, x, w: func.jacrev(lambda w: mapped(f, x, w))(w).sum(0),
        "ensemble": backward(lambda f, x, w: func.vmap(f)(x, w.expand(4, 3))),
        "checkpoint": backward(lambda f, x, w: sum(checkpoint(f, row, w, use_reentrant=False) for row in x)),
        "reentrant": backward(lambda f, x, w: sum(checkpoint(f, row, w, use_reentrant=True) for row in x)),
        "autocast": backward(torch.autocast("cpu")(lambda f, x, w: sum(f(row, w) for row in x))),
        "forward mode": forward,
        "jacfwd": lambda f, x, w: sum(func.jacfwd(lambda w, row=row: f(row, w))(w).sum(0) for row in x),
    }


def jax_transforms(k):
    import jax

    def of(total):
        return lambda f, rows, w: jax.jit(jax.grad(lambda w: total(lambda row: f(row, w), rows).sum()))(w)

    return {
        "vmap": of(lambda f, x: jax.vmap(f)(x)),
        "scan of checkpoint": of(lambda f, x: jax.lax.map(jax.checkpoint(f), x)),
        "vmap of grad": lambda f, x, w: jax.jit(jax.vmap(lambda row: k.grad(f, row, w, wrt=(1,))[0]))(x).sum(0),
    }


TRANSFORMS = {"tensorflow": tensorflow_transforms, "torch": torch_transforms, "jax": jax_transforms}
SLOW_CASES = ("left out", "threshold", "sqrt")


@pytest.mark.parametrize(
    "case",
    [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW_CASES)) for name in cases(None)],
)
@pytest.mark.parametrize("framework", NAMES)
def test_every_transform_gives_the_rules_gradient(framework, case):
    k = toolkit(framework)
    function, slopes = cases(k)[case]
    for name, transform in TRANSFORMS[framework](k).items():
        gradient = transform(function, k.floats(ROWS), k.floats(WEIGHT))
        np.testing.assert_allclose(k.numpy(gradient), slopes.sum(0), atol=1e-5, err_msg=name)


@pytest.mark.parametrize("framework", NAMES)
def test_a_gradient_that_is_left_out_is_never_zero_when_mapped(framework):
    k = toolkit(framework)
    partial, _ = cases(k)["left out"]
    for name, transform in list(TRANSFORMS[framework](k).items())[:2]:
        try:
            gradient = transform(lambda row, w: partial(w, row), k.floats(ROWS), k.floats(WEIGHT))
        except ValueError as error:
            assert "leaves out `row`" in str(error)
        else:
            assert framework == "tensorflow" and np.isnan(gradient).all(), name


@pytest.mark.parametrize("framework", NAMES)
def test_a_second_derivative_follows_the_rule_and_not_the_body(framework):
    k = toolkit(framework)
    rounded = custom_gradient(lambda x: (k.round(x), lambda up: 3 * up))
    second = k.grad(lambda x: k.grad(lambda x: rounded(x) ** 2, x)[0], k.floats([1.2]))[0]
    assert k.numpy(second).tolist() == [18]
    if framework == "jax":
        import jax

        assert jax.hessian(lambda x: rounded(x) ** 2)(1.2) == 18


def test_under_autocast_the_rule_runs_as_the_body_did():
    import torch

    product = custom_gradient(lambda a, b: (a @ b, lambda up: (up @ b.T, a.T @ up)))
    a, b = torch.tensor(ROWS, requires_grad=True), torch.tensor(ROWS.T, requires_grad=True)
    with torch.autocast("cpu"):
        ours, own = product(a, b), a @ b
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), (a, b)) for each in (ours, own)))


def test_the_rule_sees_the_weights_of_a_functional_call_and_the_same_draws():
    import torch

    class Noisy(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(3))

        @custom_gradient
        def forward(self, x):
            noise = torch.rand(3)
            return x * noise * self.weight, lambda up: {"x": up * noise * self.weight, "self.weight": up * noise * x}

    def call(x, weight, model=Noisy()):  # noqa: B008
        return torch.func.functional_call(model, {"weight": weight}, x)

    for run in (call, torch.vmap(call, randomness="different")):
        x, weight = (torch.tensor(each[0] if run is call else each, requires_grad=True) for each in (ROWS, PRODUCT))
        y = run(x, weight)
        torch.testing.assert_close(torch.autograd.grad(y.sum(), (x, weight)), (y / x, y / weight))
