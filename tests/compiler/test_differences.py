"""Finite differences against derivatives worked by hand."""

import math

import numpy as np
import pytest
from scipy.integrate import solve_ivp

import gradmend
from gradmend.compiler import differences
from gradmend.compiler.errors import NotDifferentiableError
from tests.frameworks.drivers import value_and_gradient


def gradient_of(function, x, dtype=np.float64, calls=None):
    """Of the sum of the outputs."""

    def numbers(inputs):
        if calls is not None:
            calls.append(inputs[0])
        with np.errstate(all="ignore"):
            return [np.array(function(inputs[0].copy()))]

    inputs = [np.array(x, dtype)[()]]
    outputs = numbers(inputs)
    return differences.gradients(numbers, inputs, [True], outputs, [np.ones(outputs[0].shape)])[0]


def only_single(function):
    def strict(x):
        if x.dtype != np.float32:
            raise TypeError("float32 only")
        return function(x)

    return strict


PRECISIONS = {
    "float64": (lambda f: f, np.float64, 1e-5),
    "float32 only": (only_single, np.float32, 1e-2),
    "float32 inside": (lambda f: lambda x: np.float64(f(np.float32(x))), np.float64, 1e-2),
    "six digits": (lambda f: lambda x: float(f"{f(x):.6g}"), np.float64, 1e-2),
}
SMOOTH = {
    "gain": (lambda u: 1 / (1 + u * u), lambda u: -2 * u / (1 + u * u) ** 2),
    "exp": (np.exp, np.exp),
    "sine": (np.sin, np.cos),
    "cancelling": (lambda u: np.exp(u) - 1, np.exp),
}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("scale", [1e-12, 1e-6, 1.0, 1e5])
def test_every_scale_of_input(scale, precision):
    wrap, dtype, tolerance = PRECISIONS[precision]
    for name, (function, slope) in SMOOTH.items():
        for u in (1.0, -0.37, 6.5) if name == "gain" else (0.0, 1e-15, 1e-4, 1.0, -0.37, 6.5):
            got = gradient_of(wrap(lambda x, f=function: f(x / x.dtype.type(scale))), u * scale, dtype)
            assert got * scale == pytest.approx(slope(u), rel=tolerance), (name, u)


@pytest.mark.parametrize(("wrap", "dtype", "tolerance"), list(PRECISIONS.values())[:3])
def test_mixed_scales_in_one_array(wrap, dtype, tolerance):
    x, scales = np.array([1e-9, 0.0, 2.0, -3e8, 0.0]), np.array([1e-9, 1e-6, 1.0, 1e8, 1e3])
    for total in (np.asarray, np.sum):
        got = gradient_of(wrap(lambda x, total=total: total(np.sin(x / scales.astype(x.dtype)))), x, dtype)
        np.testing.assert_allclose(got * scales, np.cos(x / scales), rtol=tolerance)


@pytest.mark.parametrize(
    ("function", "x", "slope"),
    [
        (np.sin, 1e6, math.cos(1e6)),
        (lambda x: np.exp(-(((x - 1000) / 1e-3) ** 2)), 1000.0005, -1000 * math.exp(-0.25)),
        (np.log, 1e-300, 1e300),
        (lambda x: math.log(1 - x), 1 - 2.0**-30, -(2.0**30)),
        (lambda x: math.sqrt(x) ** 2 + x, 0.0, 2),
        (lambda x: float(1 - x) ** 0.5 * float(1 - x) ** 1.5 + x, 1.0, 1),
        (np.cos, 0.0, 0),
        (lambda x: 1 + x**3, 0.0, 0),
        (np.abs, 0.0, 0),
        (np.abs, -1e-12, -1),
        (lambda x: max(x - 1, 0), 1 - 1e-9, 0),
        (lambda x: max(x - 1, 0), 1 + 1e-7, 1),
        (lambda x: x - np.clip(x, -1e-4, 1e-4), 3e-5, 0),
        (np.floor, 0.3, 0),
        (np.floor, 2.0, 0),
        (lambda x: x + np.floor(x), 2.0, 1),
        (lambda x: [x, 1e9 + x], 1.0, 2),
        (lambda x: 2e20 + x, 0.0, 1),
        (lambda x: np.exp(-x), np.inf, 0),
    ],
)
def test_narrow_features_edges_kinks_and_jumps(function, x, slope):
    assert gradient_of(function, x) == pytest.approx(slope, rel=1e-3, abs=1e-9)


def test_through_an_adaptive_solver():
    def decay(rate):
        return solve_ivp(lambda t, y: -rate * y, (0, 2e6), [1.0], rtol=1e-6, atol=1e-9).y[0, -1]

    assert gradient_of(decay, 1e-6) == pytest.approx(-2e6 * math.exp(-2), rel=1e-3)


@pytest.mark.parametrize(
    ("function", "x", "dtype"),
    [
        (np.sqrt, 0.0, np.float64),
        (np.cbrt, 0.0, np.float64),
        (np.sign, 0.0, np.float64),
        (only_single(lambda x: 1e6 + np.sin(x)), 1.0, np.float32),
    ],
)
def test_a_slope_that_no_step_settles_is_refused(function, x, dtype):
    with pytest.raises(differences.NoSlope, match="no slope that finite differences can settle"):
        gradient_of(function, x, dtype)


def test_tiny_random_results_are_refused():
    rng = np.random.default_rng(0)
    with pytest.raises(differences.NoSlope, match="different results"):
        gradient_of(lambda x: 1e-20 * (x + rng.normal()), 1.0)


def test_an_ordinary_element_costs_five_calls_and_keeps_its_sign():
    x, calls = 1e-6 * np.linspace(1, 2, 20), []
    np.testing.assert_allclose(gradient_of(np.log, x, calls=calls), 1 / x, rtol=1e-9)
    assert len(calls) <= 5 * x.size + 3
    assert np.min(calls) > 0 and np.max(calls) < 1e-5


def test_through_opaque():
    gain = gradmend.opaque(lambda c: 1 / (1 + (1e6 * c) ** 2), gradient="finite-difference")
    assert value_and_gradient("torch", lambda c: [gain(c)], [1e-6])[1][0] == pytest.approx(-5e5 * np.cos(1))
    root = gradmend.opaque(np.cbrt, gradient="finite-difference")
    with pytest.raises(NotDifferentiableError, match=r"\.py:\d+: .* at the input 0 \(element \[1\]\)"):
        value_and_gradient("torch", lambda x: [root(x)], [[1.0, 0.0]])
