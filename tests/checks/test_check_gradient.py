import jax
import numpy as np
import pytest

from gradmend import check_gradient, custom_gradient
from tests.checks.toolkit import NAMES, SLOW_ON_JAX, toolkit

RNG = np.random.default_rng(0)
V, W = RNG.normal(size=(2, 6))
SQUARE, OTHER = RNG.normal(size=(2, 4, 4))
WIDE, TALL = RNG.normal(size=(3, 5)), RNG.normal(size=(5, 3))
POSITIVE, BIG = RNG.uniform(0.2, 2, 6), RNG.normal(size=(40, 50))
KINKS = np.array([0.0, 1e-7, -1e-7, 1e-4, -3e-3, 0.5, 0.0, -1.0])


def ruled(value, rule):
    def body(x, y=None):
        args = (x,) if y is None else (x, y)
        return value(*args), lambda up: rule(up, *args)

    return custom_gradient(body)


def spike(k, x):
    mask = np.zeros(x.shape, "float32")
    mask[7, 11] = 1
    return k.where(k.tensor(mask) > 0, 0 * x + 1, 0 * x)


def faults(k):
    """Each planted fault: the function, its arguments, and the mistake that should be named (None: any)."""
    sigmoid = lambda x: 1 / (1 + k.exp(-x))  # noqa: E731
    product = lambda a, b: a @ b  # noqa: E731
    return {
        "sign": (ruled(k.cos, lambda u, x: u * k.sin(x)), [V], "sign"),
        "half": (ruled(lambda x: x * x, lambda u, x: u * x), [V], "constant factor"),
        "one percent": (ruled(k.exp, lambda u, x: 1.01 * u * k.exp(x)), [V], "constant factor"),
        "mean as sum": (ruled(lambda x: k.sum(x) / 6, lambda u, x: u + 0 * x), [V], "constant factor"),
        "degrees": (ruled(lambda x: k.sin(x * 0.01745), lambda u, x: u * k.cos(x * 0.01745)), [V], "constant factor"),
        "transposed": (ruled(product, lambda u, a, b: (u @ k.t(b), k.t(u) @ a)), [SQUARE, OTHER], "transpose"),
        "no transpose": (ruled(product, lambda u, a, b: (u @ b, k.t(a) @ u)), [SQUARE, OTHER], "transpose"),
        "transposed shape": (ruled(product, lambda u, a, b: (u @ k.t(b), k.t(u) @ a)), [WIDE, TALL], "transpose"),
        "reshaped": (ruled(k.t, lambda u, x: k.reshape(u, (3, 5))), [WIDE], "transpose"),
        "cumsum not reversed": (ruled(lambda x: k.cumsum(x, 0), lambda u, x: k.cumsum(u, 0)), [V], "transpose"),
        "ignored upstream": (ruled(k.sin, lambda u, x: k.cos(x)), [V], "ignored upstream"),
        "ignored scalar": (ruled(lambda x: k.sum(x * x), lambda u, x: 2 * x), [V], "ignored upstream"),
        "left out": (ruled(lambda a, b: a * b, lambda u, a, b: {"x": u * b}), [V, W], "missing"),
        "zeros": (ruled(k.tanh, lambda u, x: 0 * x), [V], "identically zero"),
        "sign op": (k.sign, [V], "identically zero"),
        "round": (k.round, [V], ("missing", "identically zero")),
        "stopped": (lambda a, b: a * k.stop(b), [V, W], ("missing", "identically zero")),
        "through numpy": (lambda x: k.tensor(np.sin(np.asarray(x))), [V], "missing"),
        "integer cast": (lambda x: k.cast(x, "int32"), [V], "missing"),
        "swapped": (ruled(lambda a, b: a * b, lambda u, a, b: (u * a, u * b)), [V, W], "swapped"),
        "nan": (lambda x: k.where(x > 0, x * k.log(x), 0 * x), [V], "non-finite"),
        "infinite": (k.sqrt, [np.arange(3.0)], "non-finite"),
        "half stopped": (lambda x: x * x + k.stop(k.sin(x)), [V], "wrong value"),
        "input for output": (ruled(sigmoid, lambda u, x: u * x * (1 - x)), [V], "wrong value"),
        "no chain rule": (ruled(lambda x: k.sin(x * x), lambda u, x: u * k.cos(x * x)), [V], "wrong value"),
        "diagonal only": (ruled(k.softmax, lambda u, x: u * k.softmax(x) * (1 - k.softmax(x))), [V], "wrong value"),
        "no mask": (ruled(k.relu, lambda u, x: u), [V], "wrong value"),
        "wrong at kinks": (ruled(k.relu, lambda u, x: u), [KINKS], "wrong value"),
        "one element": (ruled(k.sin, lambda u, x: u * k.cos(x) + u * spike(k, x)), [BIG], "wrong value"),
        "upstream squared": (ruled(k.exp, lambda u, x: u * u * k.exp(x)), [V], None),
        "upstream abs": (ruled(lambda x: k.sum(x * x), lambda u, x: k.abs(u) * 2 * x), [V], None),
        "offset": (ruled(k.log, lambda u, x: u / (x + 0.02)), [POSITIVE], None),
        "tiny scale": (ruled(lambda x: 1e-8 * x**3, lambda u, x: 1e-8 * u * x * x), [V], "constant factor"),
        "large value": (ruled(lambda x: k.sum(x * x) + 1e3, lambda u, x: -2 * u * x), [V], "sign"),
        "huge value": (lambda x: k.sum(x * k.stop(x)) + 1e7, [POSITIVE], "constant factor"),
        "zero beside a huge value": (lambda x: k.sum(k.stop(x) + 0 * x) + 1e8, [POSITIVE], "identically zero"),
        "three percent beside 1e4": (ruled(lambda x: k.sin(x) + 1e4, lambda u, x: 1.03 * u * k.cos(x)), [V], None),
        "tiny input": (ruled(k.exp, lambda u, x: 2 * u * k.exp(x)), [V * 1e-9], "constant factor"),
        "small elements": (ruled(k.exp, lambda u, x: u * k.exp(k.relu(x))), [np.array([-1.0, -2.0, 20.0])], None),
        "small elements of a sum": (lambda x: k.sum(k.exp(k.relu(x)) + k.stop(x)), [np.array([-1.0, 16.0])], None),
        "small output": (lambda x: (1e8 * k.sin(x), x * k.stop(x)), [V], "constant factor"),
        "at zero only": (lambda x: k.where(x == 0, 0 * x, k.sin(x)), [np.array([0.0, 1.0])], "wrong value"),
        "broadcast": (ruled(lambda a, b: a + b, lambda u, a, b: (u, u[0])), [WIDE, WIDE[0]], "wrong value"),
    }


def correct(k):
    def normalise(x):
        centred = x - k.sum(x, 0) / x.shape[0]
        return centred / k.sqrt(k.sum(centred * centred, 0) + 1e-3)

    def recurrence(x):
        state = x
        for _ in range(10):
            state = k.tanh(1.5 * state + x)
        return state

    return {
        "exp": (k.exp, [V]),
        "steep exp": (lambda x: k.exp(20 * x), [V]),
        "log near zero": (k.log, [np.array([1e-6, 1e-3, 1.0, 50.0])]),
        "reciprocal near a pole": (lambda x: 1 / x, [np.array([1e-5, -1e-4, 2.0])]),
        "fast sine": (lambda x: k.sin(100 * x), [V]),
        "sine far out": (k.sin, [V + 1000]),
        "tiny inputs": (lambda x: x * x, [V * 1e-6]),
        "huge inputs": (lambda x: x * x, [V * 1e6]),
        "stationary point": (lambda x: k.sum(x * x), [np.zeros(4)]),
        "inflection": (lambda x: x**3, [np.zeros(4)]),
        "saturated": (k.tanh, [V * 8]),
        "relu at kinks": (k.relu, [KINKS]),
        "relu all at zero": (k.relu, [np.zeros(5)]),
        "dead relu": (k.relu, [-POSITIVE]),
        "abs at kinks": (lambda x: k.abs(x - 1), [KINKS + 1]),
        "tied maximum": (k.maximum, [V, V.copy()]),
        "three tied": (lambda x: k.max(x, 0), [np.array([1.0, 1.0, 1.0, 0.2])]),
        "sort": (k.sort, [V]),
        "jump nearby": (lambda x: x + k.floor(k.stop(x)), [np.array([1.0, 2.0001, 0.4])]),
        "matmul": (lambda a, b: a @ b, [WIDE, TALL]),
        "inverse": (k.inv, [SQUARE]),
        "softmax": (k.softmax, [WIDE]),
        "constant sum": (lambda x: k.sum(k.softmax(x)), [V]),
        "cancelled bias": (lambda x, b: normalise(x + b), [TALL, TALL[0]]),
        "cancellation": (lambda x: (x + 1000) - 1000, [V]),
        "large offset": (lambda x: k.sum(k.sin(x)) + 1e4, [V]),
        "huge offset": (lambda x: k.sum(x * x) + 1e7, [V]),
        "huge cancellation": (lambda x: (k.sin(x) + 1e7) - 1e7, [V]),
        "tiny input beside one": (k.exp, [V * 1e-9]),
        "softplus far out": (lambda x: k.log(1 + k.exp(x)), [np.array([-40.0, -33.0, -25.0, -16.0, -9.0, 2.0])]),
        "sigmoid far out": (lambda x: 1 / (1 + k.exp(-x)), [POSITIVE + 18]),
        "outputs of all sizes": (lambda x: (1e8 * k.sin(x), k.sum(k.softmax(x)), 1e-8 * x), [V]),
        "minimum": (lambda x: k.sum((x - 1) ** 2) + 5, [1 + 1e-6 * V]),
        "relu layer at zero": (lambda x, w: k.relu(x @ w), [0 * WIDE, TALL]),
        "large mean": (lambda x: k.sum(x * x) / 2000, [BIG]),
        "relu network": (lambda x, w: k.sum(k.relu(k.relu(x @ w) @ k.t(w))), [BIG, BIG.T / 7]),
        "recurrence": (recurrence, [V]),
        "unused argument": (lambda a, b: a * a, [V, W]),
        "nests and outputs": (lambda d, n: (d["a"] * n, [k.sum(d["b"][0])]), [{"a": V, "b": [W]}, 3]),
        "scalar": (k.sin, [np.array(0.7)]),
        "hand-written": (ruled(k.sin, lambda u, x: u * k.cos(x)), [V]),
        "float32 inside": (lambda x: k.cast(k.sin(k.cast(x, "float32")), "float64"), [V]),
    }


def as_tensors(k, value, dtype):
    if isinstance(value, dict):
        return {key: as_tensors(k, item, dtype) for key, item in value.items()}
    if isinstance(value, list):
        return [as_tensors(k, item, dtype) for item in value]
    return k.tensor(value.astype(dtype)) if isinstance(value, np.ndarray) else value


SLOW_SETTINGS = [("torch", "float64"), ("tensorflow", "float32"), ("jax", "float64")]


@pytest.fixture(params=[("torch", "float32"), *(pytest.param(each, marks=pytest.mark.slow) for each in SLOW_SETTINGS)])
def setting(request):
    name, dtype = request.param
    # JAX compiles every op that it runs eagerly, so it gets a sample of the cases.
    with jax.enable_x64(name == "jax"):
        yield toolkit(name), dtype, slice(None, None, 8 if name == "jax" else 1)


def test_every_planted_fault_is_caught_and_named(setting):
    k, dtype, sample = setting
    wrong = {}
    for name, (fn, args, mistake) in list(faults(k).items())[sample]:
        verdict = check_gradient(fn, *as_tensors(k, args, dtype))
        named = verdict.mistake in ((mistake,) if isinstance(mistake, str) else mistake or [verdict.mistake])
        if verdict or not named or verdict.mistake in ("inconclusive", "error"):
            wrong[name] = verdict
    assert len(faults(k)) >= 30
    assert not wrong


def test_every_correct_function_passes(setting):
    k, dtype, sample = setting
    verdicts = {
        name: check_gradient(fn, *as_tensors(k, args, dtype)) for name, (fn, args) in list(correct(k).items())[sample]
    }
    assert len(correct(k)) >= 30
    assert not {name: verdict for name, verdict in verdicts.items() if not verdict}


@pytest.fixture(params=SLOW_ON_JAX)
def k(request):
    return toolkit(request.param)


def test_the_verdict_names_the_argument_and_the_worst_element(k):
    fn, args, _ = faults(k)["one element"]
    verdict = check_gradient(lambda scale, image: scale * fn(image), k.floats(1.0), k.floats(args[0]))
    assert (verdict.ok, verdict.argument, verdict.index) == (False, "image", (7, 11))
    assert abs(verdict.analytic - verdict.numeric) > 1
    assert "image[7, 11]" in str(verdict)


def test_a_healthy_check_costs_a_few_evaluations(k):
    calls = []
    assert check_gradient(lambda x: calls.append(1) or k.tanh(x), k.floats(BIG))
    assert len(calls) <= 30


@pytest.mark.slow
def test_the_full_jacobian_finds_what_random_directions_miss():
    k = toolkit("torch")
    x = k.floats(np.linspace(1, 2, 300).reshape(15, 20))
    faint = ruled(k.exp, lambda u, x: u * k.exp(x) * (1 + 0.004 * spike(k, x)))
    assert check_gradient(faint, x, full=True).index == (7, 11)
    for name, (fn, args) in correct(k).items():
        if all(np.size(arg) < 100 for arg in args):
            assert check_gradient(fn, *as_tensors(k, args, "float32"), full=True), name


def test_second_order(k):
    frozen = ruled(k.sin, lambda u, x: u * k.stop(k.cos(x)))
    assert check_gradient(frozen, k.floats(V))
    assert "second order" in str(check_gradient(frozen, k.floats(V), order=2))
    for fn in (ruled(k.sin, lambda u, x: u * k.cos(x)), k.relu, lambda x: 3 * x):
        assert check_gradient(fn, k.floats(V), order=2)


def test_a_random_function_is_called_random(k):
    assert check_gradient(lambda x: x * float(RNG.normal()), k.floats(V)).mistake == "random"


def test_numpy_arguments_find_the_framework(k):
    assert check_gradient(k.sin, np.float32(V))


def test_a_torch_module_is_checked_and_left_unchanged():
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.ReLU())
    verdict = check_gradient(model, torch.tensor(np.float32(TALL)))
    assert verdict and "`0.weight`" in str(verdict)
    assert not model[1].running_mean.any() and model[0].weight.grad is None


def test_a_tensorflow_module_is_checked_and_left_unchanged():
    import tensorflow as tf

    class Scale(tf.Module):
        def __init__(self, read):
            self.gain, self.read = tf.Variable([2.0, 3.0], name="gain"), read

        def __call__(self, x):
            return x * self.read(self.gain) ** 2

    assert check_gradient(Scale(tf.identity), tf.ones(2))
    broken = Scale(lambda gain: gain.numpy())
    verdict = check_gradient(broken, tf.ones(2))
    assert (verdict.mistake, verdict.argument) == ("missing", "gain#0")
    assert broken.gain.numpy().tolist() == [2, 3]


def test_an_offset_that_hides_the_slope_is_inconclusive_where_float64_is_refused(k):
    offset = k.floats([[1e12]])
    verdict = check_gradient(lambda x: k.cast(k.sin(x) * k.stop(k.sin(x)), "float32") + offset, k.floats(V))
    assert verdict.mistake == "inconclusive"


def test_half_precision_does_not_hide_a_few_percent():
    k = toolkit("torch")
    x = k.cast(k.floats(V), "bfloat16")
    assert check_gradient(k.sin, x)
    assert check_gradient(ruled(k.sin, lambda u, x: 1.04 * u * k.cos(x)), x).mistake == "constant factor"


def test_complex_arguments_and_results(k):
    z = k.tensor(np.complex64(V + 1j * W))
    assert check_gradient(ruled(lambda z: 3 * z, lambda u, z: 3 * u), z)
    assert check_gradient(ruled(lambda z: 3 * z, lambda u, z: 6 * u), z).mistake == "constant factor"
    assert not check_gradient(lambda x: (x, k.cast(x * k.stop(x), "complex64")), k.floats(V))


@pytest.mark.parametrize("name", NAMES)
def test_tf32_is_off_during_the_check_and_as_before_after_it(name):
    import tensorflow as tf
    import torch

    k = toolkit(name)
    is_on = {
        "tensorflow": tf.config.experimental.tensor_float_32_execution_enabled,
        "torch": lambda: torch.backends.cuda.matmul.allow_tf32 or torch.backends.cudnn.allow_tf32,
        "jax": lambda: jax.config.jax_default_matmul_precision != "highest",
    }[k.name]
    seen = []
    torch.set_float32_matmul_precision("high")
    try:
        assert check_gradient(lambda x: seen.append(is_on()) or k.sin(x), k.floats(V))
        assert not any(seen) and is_on()
        assert torch.get_float32_matmul_precision() == "high" and torch.backends.cudnn.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")


def test_bad_calls(k):
    with pytest.raises(TypeError, match="nothing to differentiate"):
        check_gradient(k.abs, k.tensor(np.int32([1])))
    with pytest.raises(ValueError, match="order must be"):
        check_gradient(k.sin, k.floats(V), order=3)
