"""What the kappa loss and the kappa metric share: their options, and how labels and outputs are read."""

import numbers
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from gradmend import frameworks

_POWERS = {None: 0, "linear": 1, "quadratic": 2}
_LABEL_FORMS = {
    "probabilities": " or one-hot rows",
    "cumulative": " or cumulative rows, which are ones followed by zeros",
    "regression": "",
}
_SLACK = 1e-2


def disagreement(num_classes: int, weights: str | None) -> np.ndarray:
    """The cost of each (true, predicted) pair of grades."""
    if isinstance(num_classes, bool) or not isinstance(num_classes, numbers.Integral) or num_classes < 2:
        raise ValueError(f"num_classes must be an integer of at least 2, not {num_classes!r}")
    if not (weights is None or isinstance(weights, str)) or weights not in _POWERS:
        raise ValueError(f"weights must be None, 'linear' or 'quadratic', not {weights!r}")
    distance = np.abs(np.subtract.outer(np.arange(num_classes), np.arange(num_classes)))
    return (distance > 0) * distance.astype(float) ** _POWERS[weights]


def backend_part(part: str) -> Any:
    return frameworks.load(keras.backend.backend(), part)


@dataclass(frozen=True)
class Batch:
    """Samples as rows, whatever the leading axes were."""

    truth: Any  # (samples, grades): one-hot, or the label's own probabilities
    outputs: Any  # (samples, columns)
    weight: Any  # (samples,); NaN where bad labels could not raise


class Grading:
    """Reads labels and model outputs in one encoding."""

    def __init__(self, num_classes: int, weights: str | None, encoding: str, from_logits: bool, dtype: str) -> None:
        self.costs = disagreement(num_classes, weights)
        if encoding not in _LABEL_FORMS:
            raise ValueError(f"encoding must be 'probabilities', 'cumulative' or 'regression', not {encoding!r}")
        if from_logits and encoding == "regression":
            raise ValueError("from_logits does not apply to encoding='regression', whose output is the grade itself")
        self.num_classes, self.weights, self.encoding = int(num_classes), weights, encoding
        self.from_logits = bool(from_logits)
        self.dtype = "float64" if dtype == "float64" else "float32"
        self._checks = backend_part("checks")
        self.replicas = backend_part("replicas")

    def config(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("num_classes", "weights", "encoding", "from_logits")}

    def tensor(self, value: Any) -> Any:
        return ops.cast(ops.convert_to_tensor(value, dtype=None if ops.is_tensor(value) else self.dtype), self.dtype)

    def read(self, y_true: Any, y_pred: Any, sample_weight: Any) -> Batch:
        mask = getattr(y_pred, "_keras_mask", None)
        labels, outputs = self.tensor(y_true), self.tensor(y_pred)
        if self.encoding == "regression" and not (len(outputs.shape) > 1 and outputs.shape[-1] == 1):
            self._check_regression_shapes(labels, outputs)
            outputs = ops.expand_dims(outputs, -1)
        elif len(outputs.shape) == 1 and self._widths() == (1, 2):
            outputs = ops.expand_dims(outputs, -1)
        if len(labels.shape) == len(outputs.shape) - 1:
            labels = ops.expand_dims(labels, -1)
        self._check_shapes(labels, outputs)
        weight = ops.ones_like(ops.stop_gradient(outputs[..., 0]))
        for factor in (sample_weight, mask):
            if factor is not None:
                weight = weight * _aligned(self.tensor(factor), len(weight.shape))
        weight = ops.reshape(weight, (-1,))
        outputs = ops.reshape(outputs, (-1, outputs.shape[-1]))
        truth, valid = self._truth(ops.reshape(labels, (-1, labels.shape[-1])))
        # A sample of weight zero is padding, and may hold anything.
        outputs = ops.where(ops.equal(weight, 0)[:, None], self.tensor(0.5), outputs)
        return Batch(truth, outputs, self._validated(weight, valid, outputs))

    def _widths(self) -> tuple[int, ...]:
        count = self.num_classes
        return {"probabilities": (count,), "cumulative": (count - 1, count), "regression": (1,)}[self.encoding]

    def _check_regression_shapes(self, labels: Any, outputs: Any) -> None:
        if len(outputs.shape) > 1 and tuple(labels.shape[1:]) not in (
            tuple(outputs.shape[1:]),
            (*outputs.shape[1:], 1),
        ):
            raise ValueError(
                f"CohenKappa with encoding='regression' needs one output per label, but the outputs have shape "
                f"{tuple(outputs.shape)} and the labels {tuple(labels.shape)}"
            )

    def _check_shapes(self, labels: Any, outputs: Any) -> None:
        widths = self._widths()
        if len(outputs.shape) < 2 or outputs.shape[-1] not in widths:
            raise ValueError(
                f"CohenKappa({self.num_classes}, encoding={self.encoding!r}) needs outputs with "
                f"{' or '.join(map(str, widths))} columns, but they have shape {tuple(outputs.shape)}"
            )
        rows = zip(labels.shape[:-1], outputs.shape[:-1], strict=False)
        if (
            len(labels.shape) != len(outputs.shape)
            or labels.shape[-1] not in (1, *widths)
            or any(a is not None and b is not None and a != b for a, b in rows)
        ):
            raise ValueError(
                f"{self._label_rule()}; labels of shape {tuple(labels.shape)} do not fit outputs of shape "
                f"{tuple(outputs.shape)}"
            )

    def _label_rule(self) -> str:
        return (
            f"CohenKappa({self.num_classes}, encoding={self.encoding!r}) needs labels that are whole grades "
            f"from 0 to {self.num_classes - 1}{_LABEL_FORMS[self.encoding]}"
        )

    def _truth(self, labels: Any) -> tuple[Any, Any]:
        """Each label as a row over the grades, and whether it is a label at all."""
        if labels.shape[-1] == 1:
            return self._grades_as_rows(labels)
        if self.encoding == "probabilities":
            valid = ops.logical_and(ops.min(labels, axis=1) >= 0, ops.abs(ops.sum(labels, axis=1) - 1) < _SLACK)
            return ops.where(valid[:, None], labels, 0.0), valid
        passed = ops.sum(labels, axis=1, keepdims=True)
        truth, valid = self._grades_as_rows(passed - (labels.shape[-1] - self.num_classes + 1))
        expected = self.tensor(self.tensor(np.arange(labels.shape[-1])) < passed)
        return truth, ops.logical_and(valid, ops.all(ops.equal(labels, expected), axis=1))

    def _grades_as_rows(self, grades: Any) -> tuple[Any, Any]:
        matches = ops.equal(grades, self.tensor(np.arange(self.num_classes)))
        return self.tensor(matches), ops.any(matches, axis=1)

    def _validated(self, weight: Any, valid: Any, outputs: Any) -> Any:
        padding = ops.equal(weight, 0)
        weight = self._checks.require(ops.all(ops.logical_or(valid, padding)), self._label_rule(), weight)
        if self.from_logits or self.encoding == "regression":
            return weight
        outside = ops.any(ops.abs(ops.stop_gradient(outputs) - 0.5) > 0.5 + _SLACK, axis=1)
        message = "CohenKappa got outputs outside [0, 1]: end the model with an activation, or pass from_logits=True"
        return self._checks.require(ops.logical_not(ops.any(outside)), message, weight)


def _aligned(weight: Any, rank: int) -> Any:
    """Sample weights line up with the leading axes, as in Keras."""
    if len(weight.shape) == rank + 1 and weight.shape[-1] == 1:
        return weight[..., 0]
    if len(weight.shape) > rank:
        raise ValueError(f"CohenKappa takes one weight per sample, not weights of shape {tuple(weight.shape)}")
    for _ in range(rank - len(weight.shape)):
        weight = ops.expand_dims(weight, -1)
    return weight
