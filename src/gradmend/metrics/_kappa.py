"""Cohen's kappa, exactly, over a stream of batches."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from gradmend._kappa import Grading


@keras.saving.register_keras_serializable("gradmend.metrics")
class CohenKappa(keras.metrics.Metric):
    """Cohen's kappa of everything seen since the last reset, across all replicas.

    It is 0 where kappa is undefined: before any sample, or when all labels and predictions are one grade.

    Args:
        num_classes: The number of grades, which run from 0.
        weights: None, "linear" or "quadratic": how much more a distant miss costs.
        encoding: What the model outputs: "probabilities" (one column per grade), "cumulative"
            (one sigmoid per level passed, in `num_classes` columns or one fewer) or "regression".
        from_logits: Whether the outputs come before their softmax or sigmoid.
        cut_points: For "regression", the outputs at which grades 1, 2, ... begin. The default is 0.5, 1.5, ...
    """

    def __init__(
        self,
        num_classes: int,
        weights: str | None = None,
        encoding: str = "probabilities",
        from_logits: bool = False,
        *,
        cut_points: Sequence[float] | None = None,
        name: str = "cohen_kappa",
        dtype: Any = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        self._grading = Grading(num_classes, weights, encoding, from_logits, self.dtype)
        self._cut_points = None if cut_points is None else _checked_cut_points(cut_points, self._grading)
        self._confusion = self.add_variable(
            shape=self._grading.costs.shape, initializer="zeros", dtype=self._grading.dtype, name="confusion"
        )
        self._direction = "up"  # Lets EarlyStopping and ModelCheckpoint work with mode="auto".

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        grading = self._grading
        batch = grading.read(y_true, y_pred, sample_weight)
        outputs = ops.stop_gradient(batch.outputs)
        truth = ops.one_hot(ops.argmax(batch.truth, axis=1), grading.num_classes, dtype=grading.dtype)
        predicted = ops.one_hot(self._grades(outputs), grading.num_classes, dtype=grading.dtype)
        # A NaN output has no grade, and must not pass for grade 0.
        weight = ops.where(ops.any(ops.isnan(outputs), axis=1), np.nan, batch.weight)
        # Summed elementwise, because an accelerator's matmul rounds its inputs.
        self._confusion.assign_add(ops.sum((truth * weight[:, None])[:, :, None] * predicted[:, None, :], axis=0))

    def result(self) -> Any:
        grading = self._grading
        confusion = grading.tensor(self._confusion.value)
        if grading.replicas.count() > 1:
            confusion = grading.replicas.total(confusion)
        shares = ops.divide_no_nan(confusion, ops.sum(confusion))
        costs = grading.tensor(grading.costs)
        chance = ops.sum(costs * ops.sum(shares, axis=1)[:, None] * ops.sum(shares, axis=0)[None, :])
        return ops.cast(ops.divide_no_nan(chance - ops.sum(costs * shares), chance), self.dtype)

    def get_config(self) -> dict[str, Any]:
        cut_points = None if self._cut_points is None else self._cut_points.tolist()
        return {**super().get_config(), **self._grading.config(), "cut_points": cut_points}

    def _grades(self, outputs: Any) -> Any:
        grading = self._grading
        if grading.encoding == "probabilities":
            return ops.argmax(outputs, axis=1)
        if grading.encoding == "regression":
            cuts = np.arange(grading.num_classes - 1) + 0.5 if self._cut_points is None else self._cut_points
            return ops.sum(ops.cast(outputs >= grading.tensor(cuts), "int32"), axis=1)
        passed = ops.sum(ops.cast(outputs >= (0.0 if grading.from_logits else 0.5), "int32"), axis=1)
        return ops.maximum(passed - (outputs.shape[-1] - grading.num_classes + 1), 0)


def _checked_cut_points(cut_points: Sequence[float], grading: Grading) -> np.ndarray:
    if grading.encoding != "regression":
        raise ValueError(f"cut_points apply to encoding='regression', not {grading.encoding!r}")
    cuts = np.array(cut_points, dtype=float)
    if cuts.shape != (grading.num_classes - 1,) or not np.isfinite(cuts).all() or (np.diff(cuts) < 0).any():
        raise ValueError(f"cut_points must be {grading.num_classes - 1} finite numbers in rising order, not {cuts}")
    return cuts
