"""F1 and intersection over union, with probabilities in the place of hard predictions."""

import itertools
import sys
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np

from gradmend.compiler import differentiable
from gradmend.compiler.frontend.engine import running_engine
from gradmend.surrogates._common import floats

# Resizing or summing probabilities can round them a little past their bounds.
_SLACK = 1e-3
# The most frames between a Keras `Loss` and the function that it wraps, AutoGraph's included.
_KERAS_DEPTH = 12


def soft_f1_loss(y_true: Any, y_pred: Any, class_axis: int | None = -1, *, sample_weight: Any = None) -> Any:
    """One minus the batch's F1 score (the Dice coefficient), averaged over the classes.

    Args:
        y_true: 0 or 1 for each prediction, or class numbers.
        y_pred: Probabilities. A flat array is one class.
        class_axis: The axis of `y_pred` that holds the classes. None pools all elements.
        sample_weight: How much each sample counts. It lines up with the leading axes, leaving out the class axis.
    """
    register_with_keras()
    return _overlap_loss(y_true, y_pred, class_axis, 0.5, _weights(soft_f1_loss, sample_weight))


def soft_iou_loss(y_true: Any, y_pred: Any, class_axis: int | None = None, *, sample_weight: Any = None) -> Any:
    """One minus the batch's intersection over union.

    Args:
        y_true: 0 or 1 for each prediction, or class numbers if `class_axis` is given.
        y_pred: Probabilities.
        class_axis: The axis of `y_pred` that holds classes to average over. None pools all elements.
        sample_weight: As for `soft_f1_loss`.
    """
    register_with_keras()
    return _overlap_loss(y_true, y_pred, class_axis, 1.0, _weights(soft_iou_loss, sample_weight))


def register_with_keras() -> None:
    """Lets a model that was compiled with one of these losses be saved and loaded, without importing Keras."""
    if running_engine() is not None:
        return
    saving = getattr(sys.modules.get("keras"), "saving", None)
    if hasattr(saving, "register_keras_serializable"):
        for loss in (soft_f1_loss, soft_iou_loss):
            saving.register_keras_serializable("gradmend.surrogates")(loss)  # type: ignore[union-attr]


def _weights(loss: Callable[..., Any], sample_weight: Any) -> list[Any]:
    """Keras gives a loss function neither sample weights nor masks, and would only scale a whole batch's score by them.

    So they are read from the call of the `Loss` that wraps `loss`, if there is one.
    """
    weights = [sample_weight]
    if running_engine() is None and (keras := sys.modules.get("keras")):
        for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe()), _KERAS_DEPTH):
            if "sample_weight" in frame.f_code.co_varnames and "self" in frame.f_code.co_varnames:
                names = frame.f_locals
                if isinstance(names.get("self"), keras.Loss) and getattr(names["self"], "fn", None) is loss:
                    weights += [names.get("sample_weight"), names.get("in_mask")]
                    break
    return [weight for weight in weights if weight is not None]


@differentiable
def _overlap_loss(y_true: Any, y_pred: Any, class_axis: int | None, error_weight: float, weights: list[Any]) -> Any:
    labels, predictions, is_valid = _by_class(np.asarray(y_true), floats(y_pred), class_axis)
    weight = np.ones_like(predictions[..., :1])
    for factor in weights:
        weight = weight * _aligned(floats(factor, like=predictions), predictions.ndim)
    # A sample of weight zero is padding, and may hold anything.
    counts = weight != 0
    if np.any(counts & ~is_valid):
        raise ValueError(
            "soft F1 and IoU need labels from 0 to 1, or class numbers from 0 to one below the class count"
        )
    labels, predictions = np.where(counts, labels, 0.0), np.where(counts, predictions, 0.0)
    if np.any(np.abs(predictions - 0.5) > 0.5 + _SLACK):
        raise ValueError("soft F1 and IoU got predictions outside [0, 1]: end the model with a sigmoid or softmax")
    samples = tuple(range(predictions.ndim - 1))
    hits, present = np.sum(weight * labels * predictions, axis=samples), np.sum(weight * labels, axis=samples)
    errors = present + np.sum(weight * predictions, axis=samples) - 2 * hits
    scores = hits / np.where(present == 0, 1.0, hits + error_weight * errors)
    # A class that the labels lack scores 0, and counts as far as it is predicted: 0 if never, 1 if once in full.
    alarms = np.sum(predictions, axis=samples)
    shares = np.where(present == 0, alarms / (alarms + (1 - np.max(predictions, axis=samples))), 1.0)
    return np.sum(shares * (1 - scores)) / np.maximum(np.sum(shares), 1.0)


def _by_class(labels: Any, predictions: Any, class_axis: int | None) -> tuple[Any, Any, Any]:
    """Labels and predictions with the classes last, and which labels are in range."""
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
            matches = labels == np.arange(predictions.shape[-1])
            _check_shapes(matches, predictions)
            return floats(matches, like=predictions), predictions, np.any(matches, axis=-1, keepdims=True)
        _check_shapes(labels, predictions)
    labels = floats(labels, like=predictions)
    return labels, predictions, np.abs(labels - 0.5) <= 0.5 + _SLACK


def _aligned(weight: Any, rank: int) -> Any:
    if weight.ndim > rank or (weight.ndim == rank and weight.shape[-1] != 1):
        raise ValueError(f"soft F1 and IoU take one weight per sample, not weights of shape {weight.shape}")
    return weight[(..., *[None] * (rank - weight.ndim))]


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
