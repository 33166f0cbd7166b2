"""`watch` and `assert_trainable`, on TensorFlow and Keras."""

import inspect
import linecache
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import gradmend
from gradmend.diagnose.hooks import Hooks

pytestmark = pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="needs Keras on TensorFlow")

X = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")
Y = X[:, :1] ** 2


def rounded(x):
    return ops.round(x)


ROUNDED_LINE = inspect.getsourcelines(rounded)[1] + 1


def network(*middle):
    model = keras.Sequential([keras.Input((3,)), layers.Dense(4), *middle, layers.Dense(1)])
    model.compile("adam", "mse")
    return model


def places(report):
    return [(finding.cause, finding.line) for finding in report.findings]


def test_leaving_watch_removes_every_hook():
    def state():
        modules = [module for name, module in list(sys.modules.items()) if name.startswith("tensorflow.python")]
        owners = [*modules, tf.GradientTape, tf.Graph, *type(tf.constant(0)).__mro__, *keras.Model.__mro__]
        return {(id(owner), name): value for owner in owners for name, value in vars(owner).items() if callable(value)}

    model = network()
    model.fit(X, Y, verbose=0)
    with gradmend.watch():
        pass
    before, finders = state(), list(sys.meta_path)
    with pytest.raises(ZeroDivisionError), gradmend.watch():
        model.fit(X, Y, verbose=0)
        assert state() != before
        raise ZeroDivisionError
    after = state()
    assert [key[1] for key, value in before.items() if after[key] is not value] == []
    assert sys.meta_path == finders


def test_watch_sees_a_function_that_was_traced_before_and_leaves_no_probe_in_it():
    w = tf.Variable([0.0, 1.0])

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sqrt(w))
        return tape.gradient(loss, w)

    step()
    with gradmend.watch() as report:
        step()
    assert [finding.cause for finding in report.findings] == ["non-finite"]
    assert not any("gradmend" in op.name for op in step.get_concrete_function().graph.get_operations())


def test_watch_names_the_cell_and_line_in_a_notebook():
    cells = {
        "<cell 1>": "import numpy as np\ndef energy(v):\n    return np.sum(v * v)\n",
        "<cell 2>": "with tf.GradientTape() as tape:\n    loss = tf.square(energy(w))\ntape.gradient(loss, w)\n",
    }
    namespace = {"tf": tf, "w": tf.Variable([0.3, 1.6])}
    with gradmend.watch() as report:
        for name, text in cells.items():
            linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
            exec(compile(text, name, "exec"), namespace)
    assert [(found.cause, found.file, found.line) for found in report.findings] == [("left-framework", "<cell 1>", 3)]
    assert "np.sum" in report._repr_html_()


def test_a_missing_hook_is_announced_and_the_rest_works():
    warnings = []
    hooks = Hooks(warnings.append)
    hooks.wrap("tensorflow:GradientTape.vanished", print, "something")
    assert warnings == ["this version has no tensorflow.GradientTape.vanished, so gradmend cannot see something"]


def test_assert_trainable_leaves_the_model_as_it_was():
    model = network(layers.BatchNormalization(), layers.Dropout(0.5))
    model.fit(X, Y, verbose=0)
    held = [*model.variables, *model.optimizer.variables, *model.metrics_variables]
    before = [variable.numpy() for variable in held]
    gradmend.assert_trainable(model, X, Y)
    for variable, value in zip(held, before, strict=True):
        np.testing.assert_array_equal(variable.numpy(), value)


@pytest.mark.parametrize("y", [Y, None])
def test_assert_trainable_names_the_line(y):
    with pytest.raises(AssertionError, match=rf"error\[discrete-op\](?s:.*)test_api.py:{ROUNDED_LINE}"):
        gradmend.assert_trainable(network(layers.Lambda(rounded)), X, y)


def test_assert_trainable_checks_the_loss_that_it_is_given():
    with pytest.raises(AssertionError, match="discrete-op"):
        gradmend.assert_trainable(network(), X, Y, loss=lambda y, prediction: ops.abs(y - rounded(prediction)))


def test_assert_trainable_accepts_a_head_that_starts_at_zero():
    gradmend.assert_trainable(network(layers.Dense(2, kernel_initializer="zeros")), X, Y)


def test_assert_trainable_refuses_a_frozen_model_and_what_is_no_model():
    model = network()
    model.trainable = False
    with pytest.raises(AssertionError, match="no trainable weights"):
        gradmend.assert_trainable(model, X, Y)
    with pytest.raises(TypeError, match="needs a Keras model"):
        gradmend.assert_trainable("model", X, Y)


def transformer():
    tokens = keras.Input((6,), dtype="int32")
    x = layers.Embedding(11, 8)(tokens)
    for block in range(3):
        x = layers.LayerNormalization(name=f"norm_{block}")(
            x + layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True)
        )
        x = x + layers.Dense(8)(layers.Dropout(0.1)(layers.Dense(16, "gelu")(x)))
    return keras.Model(tokens, layers.Dense(5)(layers.GlobalAveragePooling1D()(x)))


IMAGE = {"weights": None, "input_shape": (32, 32, 3), "classes": 5, "classifier_activation": None}


@pytest.mark.parametrize(
    ("make", "deep_layer"),
    [
        (lambda: keras.applications.ResNet50(**IMAGE), "conv4_block3_2_relu"),
        (lambda: keras.applications.MobileNetV2(**IMAGE), "block_8_depthwise_relu"),
        (transformer, "norm_1"),
    ],
    ids=["ResNet-50", "MobileNetV2", "Transformer"],
)
@pytest.mark.slow
def test_a_large_model_is_quiet_until_a_cut_is_planted_deep_in_it(make, deep_layer):
    keras.utils.set_random_seed(0)
    model = make()
    x = ops.cast(np.random.default_rng(0).uniform(0, 11, (3, *model.input_shape[1:])), model.inputs[0].dtype)

    def step():
        with gradmend.watch() as report:
            with tf.GradientTape() as tape:
                loss = keras.losses.sparse_categorical_crossentropy(tf.range(3), model(x, training=True), True)
            tape.gradient(loss, model.trainable_weights)
        assert (report.complete, report.sources, report.notes) == (True, len(model.trainable_weights), [])
        return places(report)

    assert step() == []
    layer = model.get_layer(deep_layer)
    call = layer.call
    layer.call = lambda inputs: rounded(call(inputs))
    assert step() == [("discrete-op", ROUNDED_LINE)]
