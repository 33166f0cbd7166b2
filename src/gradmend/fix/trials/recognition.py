"""Tells which metric a function of (labels, predictions) computes, from its values on made-up batches."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gradmend import frameworks
from gradmend.fix import support
from gradmend.fix.trials.meter import Enough

Score = Callable[[np.ndarray, np.ndarray], float]
Batch = tuple[np.ndarray, np.ndarray]

_BATCHES, _ROWS = 5, 48
_TOLERANCE = 2e-3
_MOST_GRADES = 20


@dataclass(frozen=True)
class Metric:
    name: str
    loss: str
    """A template for the library's loss on `{0}`, the labels, and `{1}`, the predictions."""
    is_loss: bool = True
    """Whether the user's function falls as the metric rises."""
    swapped: bool = False
    """Whether it takes the predictions first."""


@dataclass(frozen=True)
class _Family:
    """Metrics that read labels and predictions in the same way."""

    sample: Callable[[np.random.Generator, int], Batch]
    members: list[tuple[Metric, Score]]


found: list[Metric] = []


def probe(function: Callable[..., Any]) -> Callable[..., Any]:
    """Tries the function at its first call on real tensors, and ends the run."""

    @functools.wraps(function)
    def probed(*args: Any, **kwargs: Any) -> Any:
        first = next((place for place, arg in enumerate(args) if hasattr(arg, "dtype") and hasattr(arg, "shape")), 0)
        pair, framework = args[first : first + 2], frameworks.first_owner(args)
        if framework is None or len(pair) < 2 or not all(hasattr(value, "shape") for value in pair):
            return function(*args, **kwargs)
        meter = support.meter(framework)
        arrays = [meter.array(value) if frameworks.owner(value) else value for value in pair]
        if arrays[0] is None or arrays[1] is None:
            return function(*args, **kwargs)

        def value_on(*batch: np.ndarray) -> float:
            given = [
                meter.tensor(a, b) if frameworks.owner(b) else a.astype(b.dtype)
                for a, b in zip(batch, pair, strict=True)
            ]
            result = function(*args[:first], *given, *args[first + 2 :], **kwargs)
            return float(np.asarray(meter.array(result) if frameworks.owner(result) else result).mean())

        found.extend(recognise(value_on, arrays[0], arrays[1]))
        swapped = recognise(lambda labels, predictions: value_on(predictions, labels), arrays[1], arrays[0])
        found.extend(replace(metric, swapped=True) for metric in swapped)
        raise Enough

    return probed


def recognise(function: Score, labels: np.ndarray, predictions: np.ndarray) -> Iterator[Metric]:
    """The metrics of which `function` is the value, or a constant minus the value. The arrays give the shapes."""
    if not np.array_equal(labels, np.round(labels)) or predictions.ndim == 0:
        return
    for family in _families(labels, predictions):
        for rows in (_ROWS, len(predictions)):  # Some functions have the batch size built in.
            generator = np.random.default_rng(0)
            batches = [family.sample(generator, rows) for _ in range(_BATCHES)]
            try:
                values = np.array([function(*batch) for batch in batches])
            except Exception:
                continue
            for metric, score in family.members:
                with np.errstate(all="ignore"):
                    scores = np.array([score(*batch) for batch in batches])
                for sign in (1, -1):
                    if np.ptp(scores) > 10 * _TOLERANCE and np.ptp(values + sign * scores) < _TOLERANCE:
                        yield replace(metric, is_loss=sign > 0)
            break


def _families(labels: np.ndarray, predictions: np.ndarray) -> Iterator[_Family]:
    width = predictions.shape[-1] if predictions.ndim > 1 else 1
    if labels.size == predictions.size and np.isin(labels, (0, 1)).all():
        yield _masks(labels.shape[1:], predictions.shape[1:])
        if width > 1 and predictions.ndim == 2:
            yield _cumulative(width, skips_first=not labels[:, 0].all())
    if width > 1 and labels.size in (predictions.size, predictions.size // width):
        yield _classes(width, labels.shape[1:], predictions.shape[1:])
    if width == 1 and labels.size == predictions.size and 1 < labels.max() < _MOST_GRADES:
        for count in range(int(labels.max()) + 1, int(labels.max()) + 3):
            yield _grades(count, labels.shape[1:], predictions.shape[1:])


def _noisy(generator: np.random.Generator, truth: np.ndarray) -> np.ndarray:
    """Probabilities that agree with the 0/1 `truth` to a degree that differs from batch to batch."""
    return 1 / (1 + np.exp(-generator.uniform(0, 3) * (truth - 0.5) - generator.standard_normal(truth.shape)))


def _masks(label_shape: tuple[int, ...], shape: tuple[int, ...]) -> _Family:
    def sample(generator: np.random.Generator, rows: int) -> Batch:
        truth = generator.random((rows, *shape)) < generator.uniform(0.2, 0.7, shape[-1:])
        return truth.reshape(rows, *label_shape), _noisy(generator, truth)

    members = _overlaps(lambda labels, predictions: (labels.reshape(predictions.shape), predictions > 0.5), shape)
    if shape[-1:] in ((), (1,)) or len(shape) > 1:
        iou = members[-1][1]
        loss = "{gradmend}.surrogates.soft_iou_loss"
        both = f"({loss}({{0}}, {{1}}) + {loss}(1 - {{0}}, 1 - {{1}})) / 2"
        members.append((Metric("the mean IoU of both classes", both), lambda a, b: (iou(a, b) + iou(~a, 1 - b)) / 2))
    if shape in ((), (1,)):
        members += _kappas(2, "cumulative", lambda labels, predictions: (labels, predictions > 0.5))[:1]
    return _Family(sample, members)


def _classes(count: int, label_shape: tuple[int, ...], shape: tuple[int, ...]) -> _Family:
    def sample(generator: np.random.Generator, rows: int) -> Batch:
        truth = generator.integers(0, count, (rows, *shape[:-1]))
        one_hot = np.eye(count)[truth]
        odds = _noisy(generator, one_hot)
        return one_hot if label_shape == shape else truth.reshape(rows, *label_shape), odds / odds.sum(
            -1, keepdims=True
        )

    def grades(labels: np.ndarray, predictions: np.ndarray) -> Batch:
        return labels.argmax(-1) if label_shape == shape else labels.reshape(
            predictions.shape[:-1]
        ), predictions.argmax(-1)

    def one_hots(labels: np.ndarray, predictions: np.ndarray) -> Batch:
        truth, guess = grades(labels, predictions)
        return np.eye(count)[truth], np.eye(count)[guess]

    def accuracy(labels: np.ndarray, predictions: np.ndarray) -> float:
        return float(np.mean(np.equal(*grades(labels, predictions))))

    members = _kappas(count, "probabilities", grades)
    if label_shape == shape:  # Pooled over one-hot rows, F1 is the accuracy.
        members.append(
            (Metric("the accuracy", "{gradmend}.surrogates.soft_f1_loss({0}, {1}, class_axis=None)"), accuracy)
        )
    overlaps = _overlaps(one_hots, shape)
    return _Family(sample, members + (overlaps if label_shape == shape else overlaps[::2]))


def _cumulative(width: int, skips_first: bool) -> _Family:
    def sample(generator: np.random.Generator, rows: int) -> Batch:
        truth = np.arange(skips_first, width + skips_first) <= generator.integers(0, width + skips_first, (rows, 1))
        passed = -np.sort(-_noisy(generator, truth), axis=-1)
        passed[:, 0] = passed[:, 0] if skips_first else 0.9
        return truth, passed

    def grades(labels: np.ndarray, predictions: np.ndarray) -> Batch:
        return labels.sum(-1) - (not skips_first), (predictions > 0.5).sum(-1) - (not skips_first)

    return _Family(sample, _kappas(width + skips_first, "cumulative", grades))


def _grades(count: int, label_shape: tuple[int, ...], shape: tuple[int, ...]) -> _Family:
    def sample(generator: np.random.Generator, rows: int) -> Batch:
        truth = generator.integers(0, count, rows)
        guess = np.clip(truth + generator.normal(0, generator.uniform(0.3, 2), rows), 0, count - 1)
        return truth.reshape(rows, *label_shape), guess.reshape(rows, *shape)

    return _Family(sample, _kappas(count, "regression", lambda labels, predictions: (labels, predictions.round())))


def _kappas(count: int, encoding: str, grades: Callable[[np.ndarray, np.ndarray], Batch]) -> list[tuple[Metric, Score]]:
    def kappa(power: int, labels: np.ndarray, predictions: np.ndarray) -> float:
        truth, guess = (np.ravel(side).astype(int) for side in grades(labels, predictions))
        observed, by_chance = (
            np.mean((gap != 0) * np.abs(gap) ** power) for gap in (truth - guess, np.subtract.outer(truth, guess))
        )
        return float(1 - observed / by_chance)

    members: list[tuple[Metric, Score]] = []
    for power, weights in enumerate((None, "linear", "quadratic")):
        options = f', weights="{weights}"' * bool(weights) + f', encoding="{encoding}"' * (encoding != "probabilities")
        name = f"Cohen's kappa with {weights} weights" if weights else "Cohen's kappa"
        members.append(
            (
                Metric(name, f"{{gradmend}}.losses.CohenKappa({count}{options})({{0}}, {{1}})"),
                functools.partial(kappa, power),
            )
        )
    return members


def _overlaps(masks: Callable[[np.ndarray, np.ndarray], Batch], shape: tuple[int, ...]) -> list[tuple[Metric, Score]]:
    def overlap(error_weight: float, by_class: bool, labels: np.ndarray, predictions: np.ndarray) -> float:
        truth, guess = (
            side.reshape(-1, shape[-1] if by_class else 1).astype(bool) for side in masks(labels, predictions)
        )
        hits, errors = (truth & guess).sum(0), (truth ^ guess).sum(0)
        return float(np.mean(hits / np.maximum(hits + error_weight * errors, 1e-9)))

    members: list[tuple[Metric, Score]] = []
    has_classes = bool(shape) and shape[-1] > 1
    for name, function, error_weight, default in (
        ("F1", "soft_f1_loss", 0.5, True),
        ("IoU", "soft_iou_loss", 1.0, False),
    ):
        for by_class in (True, False) if has_classes else (False,):
            options = f", class_axis={-1 if by_class else None}" * (has_classes and by_class != default)
            metric = Metric(f"the {name} score", f"{{gradmend}}.surrogates.{function}({{0}}, {{1}}{options})")
            members.append((metric, functools.partial(overlap, error_weight, by_class)))
    return members
