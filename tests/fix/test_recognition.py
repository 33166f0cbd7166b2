"""Metrics are told apart by their values, here those of scikit-learn."""

import numpy as np
import pytest
from sklearn import metrics

from gradmend.fix.trials.recognition import recognise

CLASSES = np.arange(8) % 4
BINARY = (CLASSES[:, None] > 1).astype(float)


def names(function, labels, shape):
    return [(metric.name, metric.is_loss) for metric in recognise(function, labels, np.zeros(shape))]


@pytest.mark.parametrize("weights", [None, "linear", "quadratic"])
def test_kappa_and_its_weights(weights):
    def loss(labels, chances):
        return -metrics.cohen_kappa_score(labels, chances.argmax(1), labels=range(4), weights=weights)

    (found,) = recognise(loss, CLASSES, np.zeros((8, 4)))
    assert found.is_loss and "CohenKappa(4" in found.loss
    assert (f'weights="{weights}"' in found.loss) == bool(weights)


def test_kappa_of_cumulative_outputs():
    def score(labels, passed):
        return metrics.cohen_kappa_score(labels.sum(1), (passed > 0.5).sum(1))

    (found,) = recognise(score, (np.arange(4) <= CLASSES[:, None]).astype(float), np.zeros((8, 4)))
    assert 'CohenKappa(4, encoding="cumulative")' in found.loss and not found.is_loss


def test_f1_and_iou():
    assert names(lambda a, b: 1 - metrics.f1_score(a, b > 0.5), BINARY, (8, 1)) == [("the F1 score", True)]
    assert names(lambda a, b: metrics.jaccard_score(a, b > 0.5), BINARY, (8, 1)) == [("the IoU score", False)]
    macro = names(lambda a, b: -metrics.f1_score(a, b.argmax(1), average="macro"), CLASSES, (8, 4))
    assert macro == [("the F1 score", True)]


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: 1 - metrics.precision_score(a, b > 0.5),
        lambda a, b: 1 - metrics.f1_score(a, b > 0.7),
        lambda a, b: 1 - metrics.f1_score(a, b > 0.5) + np.mean((a - b) ** 2),
        lambda a, b: 0.5,
        lambda a, b: 1 / 0,
    ],
)
def test_anything_else_is_not_recognised(function):
    assert names(function, BINARY, (8, 1)) == []
