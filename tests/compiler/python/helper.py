"""Value and gradient by the recorded route, with NumPy alone."""

import copy

import numpy as np

from gradmend.compiler import trees
from gradmend.compiler.backends.python import host_function


def weights_like(outputs):
    """Fixed, uneven cotangents."""
    return [np.cos(1.0 + np.arange(np.size(out))).reshape(np.shape(out)) for out in outputs]


def float_places(args):
    return [n for n, arg in enumerate(args) if isinstance(arg, np.ndarray) and arg.dtype.kind == "f"]


def value_and_gradient(function, *args, wrt=None, **kwargs):
    """The outputs, and the gradient of their weighted sum by the float arrays in `args` (or those at `wrt`)."""
    sources = [args[n] for n in (float_places(args) if wrt is None else wrt)]
    outputs, pullback = host_function(function, args, kwargs, sources)(sources)
    gradients = pullback(weights_like(outputs))
    return outputs, [np.zeros(np.shape(x)) if g is None else g for g, x in zip(gradients, sources, strict=True)]


def plain_outputs(function, args, kwargs):
    result = function(*copy.deepcopy(args), **kwargs)
    return [np.asarray(leaf) for leaf in trees.leaves(result) if leaf is not None]


def slope_along(function, args, kwargs, place, direction, step=1e-6):
    """The central difference of the outputs' weighted sum."""

    def moved(by):
        shifted = [np.asarray(arg + by * direction) if n == place else arg for n, arg in enumerate(args)]
        outputs = plain_outputs(function, shifted, kwargs)
        return sum(np.sum(out * weight) for out, weight in zip(outputs, weights_like(outputs), strict=True))

    return (moved(step) - moved(-step)) / (2 * step)


def check(function, *args, wrt=None, **kwargs):
    """Asserts that the value is plain NumPy's and that the gradient agrees with finite differences."""
    outputs, gradients = value_and_gradient(function, *args, wrt=wrt, **kwargs)
    for got, wanted in zip(outputs, plain_outputs(function, args, kwargs), strict=True):
        assert got.shape == wanted.shape
        np.testing.assert_allclose(got, wanted, rtol=1e-9, atol=1e-11)
    rng = np.random.default_rng(0)
    for place, gradient in zip(float_places(args) if wrt is None else wrt, gradients, strict=True):
        direction = rng.normal(size=gradient.shape)
        wanted = slope_along(function, args, kwargs, place, direction)
        np.testing.assert_allclose(np.sum(gradient * direction), wanted, rtol=1e-5, atol=1e-6)
    return outputs, gradients
