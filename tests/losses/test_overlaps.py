"""The soft F1 loss under Keras, which hands sample weights and masks to a loss function's wrapper only."""

import keras
import numpy as np
import pytest
from sklearn.metrics import f1_score

from gradmend.surrogates import soft_f1_loss


def test_sample_weights_count_inside_the_score():
    truth, guess, weights = np.array([0, 1, 1, 2, -1]), [0, 1, 0, 2, 2], np.float32([0.5, 0.5, 3, 1, 0])
    model = keras.Sequential([keras.Input((3,)), keras.layers.Identity()])
    model.compile(loss=soft_f1_loss)
    loss = model.test_on_batch(np.eye(3, dtype="float32")[guess], truth, sample_weight=weights)
    assert 1 - loss == pytest.approx(f1_score(truth[:4], guess[:4], average="macro", sample_weight=weights[:4]))
