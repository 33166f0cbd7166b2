import struct

import keras
import numpy as np
import pytest

from gradmend import check_gradient, layers
from gradmend.layers import _conv
from gradmend.layers._true_product import is_true_product
from tests.layers.backend import assert_all_close, k, value_and_gradients
from tests.layers.multipliers import addernet_slopes, coarse, distance, three_loops

RNG = np.random.default_rng(0)
X, W, UPSTREAM = (np.float32(RNG.normal(size=shape)) for shape in ((5, 4), (4, 3), (5, 3)))
EXACT = [
    {"matmul": three_loops},
    {"multiply": lambda x, w: x * w},
    {"matmul": np.matmul, "backward": "exact"},
    # These two are not known for true products, so a convolution unrolls its patches for them.
    {"matmul": lambda a, b: three_loops(2 * a, b) / 2},
    {"multiply": lambda x, w: ((x + w) ** 2 - (x - w) ** 2) / 4},
]


def assert_equals_keras(name, options, arithmetic, shape):
    x = np.float32(RNG.normal(size=shape))
    own, ours = getattr(keras.layers, name)(**options), getattr(layers, name)(**options, **arithmetic)
    for layer in (own, ours):
        layer.build(shape)
    assert [(w.name, w.shape) for w in ours.weights] == [(w.name, w.shape) for w in own.weights]
    weights = [RNG.normal(size=weight.shape) / 2 for weight in own.weights]
    for layer in (own, ours):
        layer.set_weights(weights)
    assert_all_close(value_and_gradients(ours, x), value_and_gradients(own, x))


@pytest.mark.parametrize(
    ("options", "shape", "arithmetic"),
    [
        ({"units": 3, "activation": "tanh"}, (5, 4), EXACT[0]),
        ({"units": 1, "use_bias": False}, (2, 3, 4), EXACT[1]),
        ({"units": 4, "activation": "relu"}, (1, 2, 2, 1), EXACT[2]),
        ({"units": 3, "lora_rank": 2}, (5, 4), EXACT[0]),
    ],
)
def test_dense_with_an_exact_product_equals_keras(options, shape, arithmetic):
    assert_equals_keras("Dense", options, arithmetic, shape)


@pytest.mark.parametrize("seed", [*range(5), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(5, 15))])
def test_conv_with_an_exact_product_equals_keras(seed):
    rng = np.random.default_rng(seed)
    groups, sizes = int(rng.integers(1, 4)), rng.integers(7, 10, 2).tolist()
    options = {
        "filters": groups * int(rng.integers(1, 3)),
        "kernel_size": rng.integers(1, 4, 2).tolist(),
        ("strides", "dilation_rate")[seed % 2]: rng.integers(1, 4, 2).tolist(),
        "padding": str(rng.choice(["same", "valid"])),
        "data_format": str(rng.choice(["channels_last", "channels_first"])),
        "groups": groups,
        "use_bias": bool(rng.integers(2)),
        "activation": "tanh",
    }
    channels = groups * int(rng.integers(1, 3))
    shape = (2, *sizes, channels) if options["data_format"] == "channels_last" else (2, channels, *sizes)
    assert_equals_keras("Conv2D", options, EXACT[(3, 3, 2, 4, 3, 0)[seed % 6]], shape)


def test_only_a_true_product_skips_the_unrolling():
    settings = {"gain": None}

    def sometimes(a, b):
        return a @ b if settings["gain"] is None else settings["gain"] * a @ b

    for matmul in (three_loops, lambda a, b: np.einsum("kj,ik->ij", b, a), sometimes):
        assert is_true_product(matmul, 4, 4)
    for matmul in (lambda a, b: a @ b.T, lambda a, b: np.minimum(a @ b, 1e9), lambda a, b: a @ np.eye(4), max):
        assert not is_true_product(matmul, 4, 4)
    layer, images = layers.Conv2D(2, 2, matmul=sometimes), X.reshape(1, 5, 4, 1)
    before = k.numpy(layer(images))
    settings["gain"] = 3.0
    assert_all_close([k.numpy(layer(images))], [3 * before])


def test_a_large_image_is_unrolled_in_bands(monkeypatch):
    monkeypatch.setattr(_conv, "_BAND_ELEMENTS", 400)
    options = {"filters": 2, "kernel_size": 3, "strides": (2, 1), "padding": "same"}
    assert len(layers.Conv2D(**options, **EXACT[4])._bands(np.zeros((2, 11, 7, 2)))) == 3
    assert_equals_keras("Conv2D", options, EXACT[4], (2, 9, 5, 2))


def test_what_looks_across_rows_or_draws_is_not_split_into_bands(monkeypatch):
    monkeypatch.setattr(_conv, "_BAND_ELEMENTS", 4)
    images = np.float32(np.arange(1, 13).reshape(1, 6, 2, 1))
    layer = layers.Conv2D(1, 1, matmul=lambda a, b: a / np.abs(a).max() @ b, kernel_initializer="ones")
    assert_all_close([k.numpy(layer(images))], [images / 12])
    rng = np.random.default_rng(0)
    for arithmetic in (
        {"multiply": lambda x, w: x * w * (rng.random() > 1e-9)},
        {"multiply": distance, "backward": lambda a, b, up: (up @ b.T, a.T @ up / len(a))},
    ):
        assert len(layers.Conv2D(1, 1, **arithmetic)._bands(images)) == 1


def test_an_exact_gradient_leaves_the_value_alone_where_a_true_product_is_infinite():
    layer = dense(matmul=lambda a, b: np.max(a[:, :, None] + b, axis=1), backward="exact")
    masked = np.where(np.arange(4) == 0, -np.inf, X).astype("float32")
    assert_all_close([k.numpy(layer(masked))], [np.max(masked[:, :, None] + W, axis=1)])


def test_fit_with_unknown_image_sizes_and_a_short_last_batch():
    def model_of(module, **arithmetic):
        keras.utils.set_random_seed(0)
        convolution = module.Conv2D(3, 3, strides=2, padding="same", **arithmetic)
        pooled = [keras.Input((None, None, 2)), convolution, keras.layers.GlobalAveragePooling2D()]
        model = keras.Sequential([*pooled, module.Dense(2, **arithmetic)])
        model.compile("sgd", "mse")
        model.fit(x, x[:, 0, 0], batch_size=4, shuffle=False, verbose=0)
        return model

    x = np.float32(RNG.normal(size=(10, 5, 4, 2)))
    assert_all_close(model_of(layers, **EXACT[3]).get_weights(), model_of(keras.layers).get_weights())


def dense(**arithmetic):
    layer = layers.Dense(3, use_bias=False, **arithmetic)
    layer.build(X.shape)
    layer.set_weights([W])
    return layer


def test_a_multiplier_has_its_own_gradient():
    layer = dense(multiply=lambda x, w: np.tanh(x) * w * w)
    assert_all_close([k.numpy(layer(X))], [np.tanh(X) @ (W * W)])
    assert check_gradient(layer, X)


def test_max_plus():
    layer = dense(matmul=lambda a, b: np.max(a[:, :, None] + b, axis=1))
    assert_all_close([k.numpy(layer(X))], [np.max(X[:, :, None] + W, axis=1)])
    assert check_gradient(layer, X)


def short_mantissa(x, w):
    (bits,) = struct.unpack("I", struct.pack("f", x * w))
    return struct.unpack("f", struct.pack("I", bits & 0xFFE00000))[0]


@pytest.mark.filterwarnings("ignore::gradmend.compiler.errors.SlowRouteWarning")
@pytest.mark.parametrize("multiply", [coarse, short_mantissa])
def test_a_step_function_needs_a_backward_and_exact_is_that_of_a_true_product(multiply):
    with pytest.raises(ValueError, match=f'`{multiply.__name__}`.*has no useful derivative.*backward="exact"'):
        dense(multiply=multiply)
    value = np.vectorize(multiply)(X[:, :, None], W).sum(1)
    results = value_and_gradients(dense(multiply=multiply, backward="exact"), X, UPSTREAM)
    assert_all_close(results, [value, UPSTREAM @ W.T, X.T @ UPSTREAM])


def test_the_stepped_operand_is_named():
    def scaled_weights(a, b):
        step = np.abs(b).max() / 127
        return a @ (np.round(b / step) * step)

    with pytest.raises(ValueError, match="step function of the input,"):
        dense(multiply=lambda x, w: np.sign(x) * w)
    with pytest.raises(ValueError, match="step function of the weight,"):
        dense(matmul=scaled_weights)


def test_a_rule_on_scalars():
    gaps = W - X[:, :, None]
    expected = [
        -np.abs(gaps).sum(1),
        (UPSTREAM[:, None] * np.clip(gaps, -1, 1)).sum(2),
        (UPSTREAM[:, None] * -gaps).sum(0),
    ]
    assert_all_close(value_and_gradients(dense(multiply=distance, backward=addernet_slopes), X, UPSTREAM), expected)


def test_a_rule_on_matrices():
    layer = dense(matmul=lambda a, b: np.sign(a) @ b, backward=lambda a, b, up: (2 * up @ b.T, np.sign(a).T @ up))
    expected = [np.sign(X) @ W, 2 * UPSTREAM @ W.T, np.sign(X).T @ UPSTREAM]
    assert_all_close(value_and_gradients(layer, X, UPSTREAM), expected)
    with pytest.raises(ValueError, match=r"`kernel`.*looks transposed"):
        value_and_gradients(dense(matmul=np.matmul, backward=lambda a, b, up: (up @ b.T, up.T @ a)), X)


@pytest.mark.parametrize("backward", [None, "exact"])
def test_mixed_precision(backward):
    layer = dense(multiply=distance, backward=backward, dtype="mixed_float16")
    value = keras.ops.convert_to_numpy(layer(X))
    assert value.dtype == np.float16
    assert_all_close([value], [-np.abs(W - X[:, :, None]).sum(1)], 3e-3)


@pytest.mark.parametrize(
    ("arithmetic", "message"),
    [
        ({}, "give one of"),
        ({"matmul": three_loops, "multiply": distance}, "give one of"),
        ({"multiply": abs}, "function of two scalars"),
        ({"multiply": "table.bin"}, "LookupTable"),
        ({"matmul": 3}, "function of two matrices"),
        ({"multiply": distance, "backward": "straight"}, "backward must be"),
        ({"matmul": lambda a, b: (a @ b).T}, r"gave shape \(3, 5\)"),
        ({"multiply": distance, "dtype": "int8_from_float32"}, "would replace the arithmetic"),
    ],
)
def test_bad_arithmetic(arithmetic, message):
    with pytest.raises((ValueError, TypeError), match=message):
        dense(**arithmetic)(X)
