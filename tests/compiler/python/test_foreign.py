"""Calls that cannot be seen into: they run where no gradient needs them, and are an error where one does."""

import functools
import inspect
import json
import logging
import pickle
import struct

import numpy as np
import pytest
from scipy import interpolate, ndimage, optimize, spatial, special

import gradmend
from gradmend.compiler.errors import NotDifferentiableError
from tests.compiler.python.helper import check, value_and_gradient
from tests.frameworks.drivers import FRAMEWORKS, imported

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(4, 4)), RNG.normal(size=(4, 4))


def swallowed(x):
    try:
        return x * struct.unpack("d", struct.pack("d", x[0, 0]))[0]
    except Exception:
        return x


def written_in_place(x):
    out = np.zeros((4, 4))
    ndimage.spline_filter(x, output=out)
    return out + x


def kept_by_an_object(x):
    table = np.zeros(4)
    curve = interpolate.interp1d(np.arange(4), table, copy=False, assume_sorted=True)
    table[:] = x[0]
    return curve(0.5) * x


def kept_by_a_masked_array(x):
    table = np.zeros(4)
    masked = np.ma.array(table)
    table[:] = x[0]
    return masked.sum() * x


def through_a_callback(x):
    return x * optimize.brute(lambda root: (root[0] - x[0, 0]) ** 2, [(-9, 9)])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: special.airy(x)[0] + x,
        lambda x: special.airy(special.airy(x)[0])[0] + x,
        lambda x: spatial.cKDTree(x).query(Y)[0] + x,
        lambda x: interpolate.RBFInterpolator(Y[:, :1], x)([[1.5]]) + x,
        lambda x: spatial.ConvexHull(x.reshape(8, 2)).volume * x,
        lambda x: pickle.loads(pickle.dumps(x)) + x,
        lambda x: np.frombuffer(x.tobytes()) + x.ravel(),
        lambda x: np.ma.masked_less(x, 0).sum() + x,
        lambda x: np.array(json.loads(json.dumps(x.tolist()))) * x,
        kept_by_an_object,
        swallowed,
        written_in_place,
        through_a_callback,
    ],
)
def test_error_names_the_line_and_the_way_out(function):
    with pytest.raises(NotDifferentiableError, match=r"gradmend\.opaque") as caught:
        value_and_gradient(function, X)
    lines, first = inspect.getsourcelines(function)
    assert any(f"{__file__}:{line}:" in str(caught.value) for line in range(first, first + len(lines)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[optimize.linear_sum_assignment(x)],
        lambda x: x * ndimage.distance_transform_edt(x > 0),
        lambda x: x * ndimage.label(x > 0)[0],
        lambda x: x[spatial.cKDTree(x).query(Y)[1]],
        lambda x: x.reshape(8, 2)[spatial.ConvexHull(x.reshape(8, 2)).vertices],
        lambda x: x * (special.airy(x)[0] > 0.3),
        lambda x: x * special.airy(np.round(x))[0],
        lambda x: x * special.airy(Y)[0],
    ],
)
def test_discrete_results_and_constant_inputs_just_run(function):
    check(function, X)


def test_memory_that_is_shared_with_a_masked_array_is_refused():
    with pytest.raises(NotDifferentiableError, match="MaskedArray shares its memory"):
        value_and_gradient(kept_by_a_masked_array, X)


def test_an_object_that_took_a_copy_leaves_the_array_free():
    def reused(x):
        table = np.arange(4.0)
        curve = interpolate.interp1d(np.arange(4), table)
        table[:] = x[0]
        return curve(0.5) * table

    check(reused, X)


def test_printing_and_logging_cut_nothing(capsys, caplog):
    def chatty(x):
        print(x.sum(), f"{x[0, 0]:.2f}", "%.1f" % x[0, 1])  # noqa: UP031
        logging.getLogger("chatty").warning("mean %s", x.mean())
        return x * x

    value_and_gradient(chatty, X)
    assert capsys.readouterr().out.split()[1:] == [f"{X[0, 0]:.2f}", f"{X[0, 1]:.1f}"]
    assert str(X.mean())[:8] in caplog.text


@gradmend.differentiable
def ranked_loss(y_true, y_pred):
    return np.sum(special.airy(y_true)[0] * y_pred**2)


def gradient_by(framework, staged, place):
    module = imported(framework)
    if framework == "jax":
        run = module.grad(ranked_loss, place)
        return (module.jit(run) if staged else run)(module.numpy.asarray(Y), module.numpy.asarray(X))
    if framework == "torch":
        tensors = [module.tensor(array, requires_grad=n == place) for n, array in enumerate((Y, X))]
        return module.autograd.grad(ranked_loss(*tensors), tensors[place])[0]

    def run(*tensors):
        with module.GradientTape() as tape:
            tape.watch(tensors[place])
            loss = ranked_loss(*tensors)
        return tape.gradient(loss, tensors[place])

    return (module.function(run, autograph=False) if staged else run)(module.constant(Y), module.constant(X))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_foreign_call_on_the_labels_is_an_error_only_for_their_gradient(framework, staged):
    np.testing.assert_allclose(gradient_by(framework, staged, 1), 2 * X * special.airy(Y)[0])
    with pytest.raises(Exception, match=r"test_foreign\.py:\d+: `airy` is given a differentiated value"):
        np.asarray(gradient_by(framework, staged, 0))


def test_function_without_source_text():
    scope = {}
    exec(
        "import math, numpy as np\ndef f(x):\n y = np.zeros(4)\n y[0] = math.exp(float(x[0, 0]))\n return y * x", scope
    )
    check(scope["f"], X)
    check(functools.partial(scope["f"]), X)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_strided_views(dtype):
    def windows(x):
        y = x * 2
        patches = np.lib.stride_tricks.as_strided(y, (3, 3, 2, 2), y.strides * 2)
        y[0] *= x[1]
        return patches

    if dtype == np.float64:
        check(windows, X)
    np.testing.assert_allclose(value_and_gradient(windows, X.astype(dtype))[0][0], windows(X), rtol=1e-5)
    with pytest.raises(IndexError, match="outside the array's memory"):
        value_and_gradient(lambda x: np.lib.stride_tricks.as_strided(x, (5, 4), x.strides), X.astype(dtype))
