"""What `differentiable` promises, on every route."""

import importlib.util
import math
import os
import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import special

import gradmend
from gradmend.compiler.errors import NotDifferentiableError, Unsupported
from tests.compiler.oracle import check, slopes
from tests.frameworks.drivers import imported, weights_for

pytestmark = pytest.mark.filterwarnings("ignore::gradmend.compiler.errors.SlowRouteWarning")
RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(5, 3)), RNG.normal(size=3)
GAIN, TABLE = 2.0, np.array([1.0, 2.0, 3.0])


def smoothed(x, w):
    out, state = np.zeros(len(x)), 0.0
    for i in range(len(x)):
        for j in range(len(w)):
            state = 0.5 * state + abs(x[i, j] - w[j])
        out[i] = state
    return out


class TestValue:
    @pytest.mark.parametrize("dtype", [np.float32, np.float64])
    def test_has_the_dtype_of_the_inputs(self, mend, dtype):
        check(mend(smoothed), smoothed, [X.astype(dtype), W.astype(dtype)])

    @pytest.mark.parametrize("name", ["float16", "bfloat16"])
    def test_in_half_precision(self, mend, name):
        torch = imported("torch")
        x, w = (torch.tensor(array).to(getattr(torch, name)).requires_grad_() for array in (X, W))
        result = mend(smoothed)(x, w)
        result.sum().backward()
        assert result.dtype == x.grad.dtype == x.dtype
        wanted = smoothed(x.detach().double().numpy(), w.detach().double().numpy())
        np.testing.assert_allclose(result.detach().double(), wanted, rtol=0.03)

    def test_numpy_in_numpy_out(self, mend):
        result = mend(smoothed)(X, W)
        assert type(result) is np.ndarray
        np.testing.assert_allclose(result, smoothed(X, W))

    def test_results_do_not_share_memory_with_later_calls(self, mend):
        torch, op = imported("torch"), mend(smoothed)
        x = torch.tensor(X, requires_grad=True)
        first = op(x, torch.tensor(W))
        op(2 * x, torch.tensor(W))
        np.testing.assert_allclose(first.detach(), smoothed(X, W))
        (first * torch.tensor(weights_for((5,)))).sum().backward()
        np.testing.assert_allclose(x.grad, slopes(op, X, W)[1])

    def test_keyword_arguments_and_nested_results(self, mend):
        def parts(x, *, weights, power=2):
            return {"rows": smoothed(x, weights["w"]) ** power, "more": (x.sum(), [x[0] * weights["w"]])}

        op = mend(parts)
        check(lambda x, w: op(x, weights={"w": w}, power=3), lambda x, w: parts(x, weights={"w": w}, power=3), [X, W])

    def test_empty_batch(self, mend):
        check(mend(smoothed), smoothed, [X[:0], W])

    def test_calls_from_several_threads(self, mend):
        op, results = mend(smoothed), {}
        op(imported("torch").tensor(X), W)
        threads = [
            threading.Thread(target=lambda n=n: results.update({n: slopes(op, X[:n] * n, W)})) for n in range(1, 6)
        ]
        for action in ("start", "join"):
            for thread in threads:
                getattr(thread, action)()
        for n in range(1, 6):
            for got, wanted in zip(results[n], slopes(op, X[:n] * n, W), strict=True):
                np.testing.assert_allclose(got, wanted)


class TestGradient:
    def test_a_foreign_call_is_an_error_that_names_the_line(self, route):
        def foreign(x):
            return x + special.airy(x)[0]

        with pytest.raises((NotDifferentiableError, Unsupported)) as caught:
            slopes(gradmend.differentiable(foreign, route=route), X)
        assert f"test_contract.py:{foreign.__code__.co_firstlineno + 1}" in str(caught.value)

    def test_no_surrogate_unless_asked_for(self, mend):
        def steps(x):
            return np.array([round(a) + math.floor(b) + np.sign(c) + (a > 0) + 0.0 * a for a, b, c in x])

        assert not slopes(mend(steps), X)[1].any()

    def test_second_derivative_is_right_or_raises(self, mend, route):
        def cubes(x):
            total = 0.0
            for row in x:
                total += row[0] ** 3
            return total

        torch = imported("torch")
        x = torch.tensor(X, requires_grad=True)
        (first,) = torch.autograd.grad(mend(cubes)(x), x, create_graph=True)
        try:
            (second,) = torch.autograd.grad(first.sum(), x)
        except NotDifferentiableError:
            assert route != "tensor"
        else:
            np.testing.assert_allclose(second, 6 * X * [1, 0, 0])


def scaled_by_globals(x):
    return smoothed(x * GAIN, TABLE)


class TestNothingGoesStale:
    def test_values_shapes_and_plain_arguments(self, mend):
        def repeated(x, w, times, flip):
            return smoothed(x[::-1] if flip else x, w) * times

        op = mend(repeated)
        for rows, columns, times, flip in [(5, 3, 2, False), (2, 3, 2, False), (2, 2, 2, True), (5, 3, 2.5, False)]:
            x, w = RNG.normal(size=(rows, columns)), RNG.normal(size=columns)
            check(lambda x, a=(w, times, flip): op(x, *a), lambda x, a=(w, times, flip): repeated(x, *a), [x])

    def test_globals_and_helpers(self, mend, monkeypatch):
        op, table = mend(scaled_by_globals), TABLE.copy()
        for name, value in [("GAIN", 2.0), ("GAIN", -1), ("TABLE", table), ("smoothed", lambda x, w: x @ w)]:
            monkeypatch.setitem(globals(), name, value)
            check(op, scaled_by_globals, [X])
            table[1] += 1
            check(op, scaled_by_globals, [X])

    def test_closures_attributes_and_containers(self, mend):
        shift, box = 1.0, SimpleNamespace(inner=SimpleNamespace(gain=2.0), steps=[1.0], named={"a": np.ones(3)})

        def reading(x):
            return smoothed(x + shift, box.named["a"]) * box.inner.gain * sum(box.steps)

        op = mend(reading)
        check(op, reading, [X])
        shift = -1.0
        check(op, reading, [X])
        for change in (
            lambda: setattr(box.inner, "gain", 3.0),
            lambda: box.steps.append(4.0),
            lambda: box.named["a"].fill(0.5),
            lambda: box.named.update(a=W),
        ):
            change()
            check(op, reading, [X])

    def test_properties_class_attributes_and_defaults(self, mend):
        class Model:
            gain = 2.0

            @property
            def shift(self):
                return self._shift

            def helper(self, x, power=1):
                return x**power

            def call(self, x):
                return smoothed(self.helper(x) + self.shift, W) * self.gain

        model = Model()
        op = mend(Model.call)
        for holder, name, value in [
            (model, "_shift", 1),
            (model, "_shift", 2),
            (Model, "gain", 3.0),
            (model, "gain", 4.0),
            (Model.helper, "__defaults__", (2,)),
        ]:
            setattr(holder, name, value)
            check(lambda x: op(model, x), model.call, [X])

    def test_what_foreign_code_returns(self, mend, monkeypatch):
        def reading(x):
            return smoothed(x, W) * float(os.environ["GRADMEND_TEST_GAIN"]) * float(os.getenv("GRADMEND_TEST_GAIN"))

        op = mend(reading)
        for gain in "23":
            monkeypatch.setenv("GRADMEND_TEST_GAIN", gain)
            check(op, reading, [X])

    def test_state_that_the_function_changes(self, mend):
        state = SimpleNamespace(calls=0, seen=np.zeros(1), log=[])

        def counting(x):
            state.calls += 1
            state.seen[0] += 1
            state.log.append(1)
            return smoothed(x, W) * state.calls * state.seen[0] * len(state.log)

        op = mend(counting)
        for calls in (1, 2, 3):
            np.testing.assert_allclose(slopes(op, X)[0], smoothed(X, W) * calls**3)

    def test_an_edited_helper(self, mend, tmp_path):
        path = tmp_path / "helpers.py"
        spec = importlib.util.spec_from_file_location("helpers", path)
        helpers = importlib.util.module_from_spec(spec)

        def calling(x):
            return smoothed(helpers.bend(x), W)

        op = mend(calling)
        for body in ("x * 2", "x * x * 3"):
            path.write_text(f"def bend(x):\n    return {body}\n")
            exec(compile(path.read_text(), path, "exec"), vars(helpers))
            # The text on disk moves on, and the running function does not.
            path.write_text("def bend(x):\n    return x - 1\n")
            check(op, calling, [X])

    @pytest.mark.parametrize("source", ["numpy", "generator", "python"])
    def test_random_draws(self, mend, source):
        rng = np.random.default_rng()
        draw = {"numpy": np.random.random, "generator": rng.random, "python": random.random}[source]

        def noisy(x):
            out = np.zeros(len(x))
            for i in range(len(x)):
                out[i] = x[i, 0] * draw()
            return out

        def seeded(call):
            np.random.seed(0)
            random.seed(0)
            rng.bit_generator.state = np.random.default_rng(0).bit_generator.state
            return [call(), call()]

        op = mend(noisy)
        for (got, slope), wanted in zip(seeded(lambda: slopes(op, X)), seeded(lambda: noisy(X)), strict=True):
            np.testing.assert_allclose(got, wanted)
            np.testing.assert_allclose(slope[:, 0], weights_for((5,)) * wanted / X[:, 0])

    def test_a_staged_graph_keeps_what_it_was_traced_with(self, mend):
        tf, box = imported("tensorflow"), SimpleNamespace(gain=2.0)
        op = mend(lambda x: smoothed(x, W) * box.gain)
        staged = tf.function(lambda x: op(x), autograph=False)
        staged(X)
        box.gain = 3.0
        np.testing.assert_allclose(staged(X), 2 * smoothed(X, W))
        np.testing.assert_allclose(staged(X[:2]), 3 * smoothed(X[:2], W))


def reads_past_the_end(x):
    return sum(x[i + 1, 0] for i in range(len(x)))


def writes_past_the_row(x):
    out = np.zeros(x.shape)
    for i in range(len(x)):
        for j in range(3):
            out[i, j + 1] = x[i, j]
    return out


def index_from_data(x):
    out = np.zeros(len(x))
    for i in range(len(x)):
        out[i] = x[i, int(x[i, 0] * 100)]
    return out


def wraps_twice(x):
    return np.array([x[i - len(x) - 1, 0] for i in range(len(x))])


def unused_bad_read(x):
    for i in range(len(x)):
        x[i + 1]
    return x * 2


def rejects(x):
    for row in x:
        if row[0] > 0:
            raise ValueError("must not be positive")
    return x * 2


def asserts(x):
    assert np.all(x < 0)
    return x * 2


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (reads_past_the_end, IndexError),
        (writes_past_the_row, IndexError),
        (index_from_data, IndexError),
        (wraps_twice, IndexError),
        (unused_bad_read, IndexError),
        (lambda x: x[np.array([0, 7])], IndexError),
        (lambda x: x[1:] + x, ValueError),
        (lambda x: sum(math.sqrt(row[0]) for row in x), ValueError),
        (rejects, ValueError),
        (asserts, AssertionError),
    ],
)
def test_what_numpy_raises_is_raised(mend, function, error):
    for call in (function, lambda x: slopes(mend(function), x)):
        with pytest.raises(error):
            call(X)


def test_unknown_batch_size(mend):
    tf, op = imported("tensorflow"), mend(smoothed)

    @tf.function(input_signature=[tf.TensorSpec((None, 3), tf.float64)], autograph=False)
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            result = op(x, W)
        return result, tape.gradient(result, x)

    for rows in (5, 1, 3):
        result, gradient = step(X[:rows])
        wanted = (smoothed(X[:rows] + 1e-7, W) - smoothed(X[:rows] - 1e-7, W)).sum() / 2e-7
        np.testing.assert_allclose(result, smoothed(X[:rows], W))
        assert np.sum(gradient) == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("route", ["tensor", "native", "recorded"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_asarray_copies_an_argument_of_another_precision(dtype, route):
    import torch

    def shifted(x):
        wide = np.asarray(x, dtype=float)
        wide -= 1
        return wide * x

    x = np.linspace(1, 2, 5, dtype=dtype)
    got = gradmend.differentiable(shifted, route=route)(torch.tensor(x))
    np.testing.assert_allclose(got, shifted(x.copy()), rtol=1e-6)
