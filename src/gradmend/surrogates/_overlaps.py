"""F1 and intersection over union, with probabilities in the place of hard predictions."""

import sys
from typing import Any

import numpy as np

from gradmend.compiler import differentiable
from gradmend.compiler.frontend.engine import running_engine
from gradmend.surrogates._common import floats


def soft_f1_loss(y_true: Any, y_pred: Any, class_axis: int | None = -1) -> Any:
    """One minus the batch's F1 score (the Dice coefficient), averaged over the classes.

    Args:
        y_true: 0 or 1 for each prediction, or class numbers.
        y_pred: Probabilities. A flat array is one class.
        class_axis: The axis of `y_pred` that holds the classes. None pools all elements.
    """
    register_with_keras()
    return _overlap_loss(y_true, y_pred, class_axis, 0.5)


def soft_iou_loss(y_true: Any, y_pred: Any, class_axis: int | None = None) -> Any:
    """One minus the batch's intersection over union.

    Args:
        y_true: 0 or 1 for each prediction, or class numbers if `class_axis` is given.
        y_pred: Probabilities.
        class_axis: The axis of `y_pred` that holds classes to average over. None pools all elements.
    """
    register_with_keras()
    return _overlap_loss(y_true, y_pred, class_axis, 1.0)


def register_with_keras() -> None:
    """Lets a model that was compiled with one of these losses be saved and loaded, without importing Keras."""
    if running_engine() is not None:
        return
    saving = getattr(sys.modules.get("keras"), "saving", None)
    if hasattr(saving, "register_keras_serializable"):
        for loss in (soft_f1_loss, soft_iou_loss):
            saving.register_keras_serializable("gradmend.surrogates")(loss)  # type: ignore[union-attr]


@differentiable
def _overlap_loss(y_true: Any, y_pred: Any, class_axis: int | None, error_weight: float) -> Any:
    labels, predictions = floats(y_true), floats(y_pred)
    if labels.ndim == predictions.ndim + 1:
        labels = np.squeeze(labels, -1)
    if labels.ndim == predictions.ndim - 1:
        labels = np.expand_dims(labels, -1 if class_axis is None else class_axis)
    if class_axis is None or predictions.ndim < 2:
        _check_shapes(labels, predictions)
        labels, predictions = labels[..., None], predictions[..., None]
    else:
        labels, predictions = np.moveaxis(labels, class_axis, -1), np.moveaxis(predictions, class_axis, -1)
        if labels.shape[-1] == 1 and predictions.shape[-1] != 1:
            labels = floats(labels == np.arange(predictions.shape[-1]))
        _check_shapes(labels, predictions)
    samples = tuple(range(predictions.ndim - 1))
    hits, present = np.sum(labels * predictions, axis=samples), np.sum(labels, axis=samples)
    errors = present + np.sum(predictions, axis=samples) - 2 * hits
    # A class that the batch lacks counts as one hit, so that its false alarms still have a gradient.
    hits = np.where(present == 0, 1.0, hits)
    return 1 - np.mean(hits / (hits + error_weight * errors))


def _check_shapes(labels: Any, predictions: Any) -> None:
    """Broadcasting would pair each label with predictions that are not its own."""
    differ = labels.ndim != predictions.ndim
    for a, b in zip(labels.shape, predictions.shape):  # noqa: B905
        differ = differ or (isinstance(a, int) and isinstance(b, int) and a != b)
    if differ:
        raise ValueError(
            f"labels of shape {labels.shape} do not fit predictions of shape {predictions.shape}; "
            "for class numbers, give class_axis"
        )


register_with_keras()
