import keras
import numpy as np
import pytest

from gradmend import layers
from tests.layers.backend import assert_all_close, k
from tests.layers.multipliers import coarse, three_loops

IMAGES = np.float32(np.random.default_rng(0).normal(size=(4, 4, 4, 1)))


@pytest.fixture
def model():
    scaling = keras.layers.Normalization()
    scaling.adapt(3 * IMAGES + 1)
    convolution = keras.layers.Conv2D(2, 3, activation=lambda x: x * x, name="conv", trainable=False)
    trunk = keras.Sequential([scaling, convolution, keras.layers.BatchNormalization(), keras.layers.Flatten()])
    shared, images = keras.layers.Dense(8, name="shared"), keras.Input((4, 4, 1))
    features = keras.layers.Lambda(lambda x: x / 2)(shared(shared(trunk(images))) + 1)
    model = keras.Model(images, keras.layers.Dense(2, name="head")(features))
    for weight in model.trainable_weights:
        weight.assign(np.random.default_rng(0).normal(size=weight.shape))
    return model


def swapped(model):
    inner = [*model.layers[1].layers, *model.layers]
    return {layer.name for layer in inner if isinstance(layer, (layers.Dense, layers.Conv2D))}


def test_an_exact_product_changes_nothing_and_the_original_is_left_alone(model):
    converted, before = layers.convert(model, matmul=three_loops), model.get_weights()
    assert swapped(converted) == {"conv", "shared", "head"} and not swapped(model)
    assert_all_close([k.numpy(converted(IMAGES))], [k.numpy(model(IMAGES))])
    assert [w.trainable for w in converted.weights] == [w.trainable for w in model.weights]
    converted.compile("adam", "mse")
    converted.train_on_batch(IMAGES, np.zeros((4, 2)))
    assert_all_close(model.get_weights(), before, 0)
    assert not np.array_equal(converted.get_weights()[-1], before[-1])


def test_layers_are_chosen_by_name_by_object_or_by_a_test(model):
    for chosen in ("head", ["head"], [model.layers[-1]], lambda layer: layer.name == "head"):
        converted = layers.convert(model, multiply=coarse, backward="exact", layers=chosen)
        assert swapped(converted) == {"head"}
    again = layers.convert(converted, matmul=three_loops, layers=["conv"])
    assert swapped(again) == {"conv", "head"}
    assert_all_close([k.numpy(again(IMAGES))], [k.numpy(converted(IMAGES))])
    assert not np.allclose(k.numpy(again(IMAGES)), k.numpy(model(IMAGES)), atol=1e-2)


class Annealed(keras.Layer):
    def __init__(self, inner, **kwargs):
        super().__init__(**kwargs)
        self.inner, self.temperature = inner, 1.0

    def call(self, x):
        return self.inner(x) / self.temperature

    def get_config(self):
        return super().get_config() | {"inner": self.inner}


def test_no_state_is_shared_and_all_of_it_is_copied():
    tied, x = keras.layers.EinsumDense("abc,cd->abd", (4, 4)), IMAGES[..., 0]
    annealed, norm = Annealed(tied), keras.layers.BatchNormalization(center=False, scale=False)
    body = [tied, annealed, norm, keras.layers.Dropout(0.5, seed=1), keras.layers.SimpleRNN(2, stateful=True)]
    model = keras.Sequential([keras.Input(batch_shape=x.shape), *body, keras.layers.Dense(2)])
    annealed.temperature = 0.25
    model(x, training=True)
    converted = layers.convert(model, matmul=np.matmul)
    assert converted.layers[1].inner is converted.layers[0] is not tied
    # If the copy's call moved a mean, a seed or a state of the original, the two would differ.
    for training in (True, False):
        assert_all_close([k.numpy(converted(x, training=training))], [k.numpy(model(x, training=training))])
    assert converted.layers[2] is not norm


@pytest.mark.skipif(k.name != "tensorflow", reason="lookups run inside a model on TensorFlow only")
@pytest.mark.parametrize("mode", ["count", "tf_idf"])
def test_a_vocabulary_is_copied(mode):
    import tensorflow as tf

    words, texts = keras.layers.TextVectorization(output_mode=mode), tf.constant([["a b b"], ["b c d"]])
    words.adapt(texts)
    model = keras.Sequential([keras.Input((1,), dtype="string"), words, keras.layers.Dense(2)])
    converted = layers.convert(model, matmul=np.matmul)
    assert converted.layers[0] is not words
    assert_all_close([k.numpy(converted(texts))], [k.numpy(model(texts))])


def test_bad_calls(model):
    class Subclassed(keras.Model):
        pass

    for target, chosen, message in (
        (model, ["haed"], "'haed' is not one of the Dense and Conv2D layers: conv, shared, head"),
        (model, lambda layer: False, "no Dense or Conv2D layer"),
        (keras.Sequential([keras.layers.Dense(1)]), None, "needs a built model"),
        (Subclassed(), None, "Sequential or Functional"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            layers.convert(target, matmul=three_loops, layers=chosen)
