"""Functions of the order of elements: which is largest, which bin each falls in."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradmend.compiler import differentiable
from gradmend.surrogates._common import check_count, check_temperature, constant, floats, joined, sigmoid

# Stands for an infinite score, such as a masked logit, so that differences stay finite in every dtype but float16.
_FAR = 1e30


def one_hot_argmax(x: Any, axis: int = -1, temperature: Any = 1.0) -> Any:
    """1 at the first largest element along `axis` and else 0, with the gradient of `softmax(x / temperature)`."""
    check_temperature(temperature)
    return _one_hot_argmax(x, axis, temperature)


def top_k(x: Any, k: int, axis: int = -1, temperature: Any = 1.0) -> Any:
    """A mask with 1 at the `k` largest elements along `axis`; the earlier of equal ones wins.

    The gradient is that of a sigmoid at the cut, which moves so that the mask's sum stays `k`.
    """
    check_count("k", k)
    check_temperature(temperature)
    return _top_k(x, int(k), axis, temperature)


def rank(x: Any, axis: int = -1, temperature: Any = 1.0) -> Any:
    """Each element's place in ascending order, from 0: `argsort(argsort(x))` as floats.

    The gradient is that of a sigmoid of every pair's difference, which takes memory for n x n elements.
    """
    check_temperature(temperature)
    return _rank(x, axis, temperature)


def histogram(
    x: Any,
    bins: int | Sequence[float] = 10,
    range: tuple[float, float] | None = None,
    axis: int | None = None,
    temperature: Any = 0.5,
) -> Any:
    """The counts of `np.histogram`, as floats. The gradient is that of a sigmoid at every edge.

    Args:
        bins: The edges, or the number of equal bins in `range`.
        axis: The axis to count along, which the bins replace. By default all elements are counted.
        temperature: In units of the mean bin width.
    """
    check_temperature(temperature)
    return _histogram(x, _edges(bins, range, str(getattr(x, "dtype", ""))), axis, temperature)


def _edges(bins: Any, bounds: tuple[float, float] | None, dtype: str) -> tuple[float, ...]:
    if isinstance(bins, numbers.Number):
        check_count("bins", bins)
        if bounds is None:
            raise ValueError("histogram needs range=(low, high) with a number of bins, or the edges as bins")
        edges = np.linspace(bounds[0], bounds[1], int(bins) + 1)  # type: ignore[call-overload]
    else:
        edges = np.asarray(bins, float)
    if edges.ndim != 1 or len(edges) < 2 or not np.isfinite(edges).all() or (np.diff(edges) <= 0).any():
        raise ValueError(f"histogram needs at least two finite edges in rising order, not {edges}")
    if "float32" not in dtype:
        return tuple(edges.tolist())
    # NumPy rounds equal bins to the dtype of the samples. Given edges stay exact, which is to round them inwards.
    rounded = edges.astype(np.float32)
    if not isinstance(bins, numbers.Number):
        inwards = np.append(np.ones(len(edges) - 1), -1)
        passed = (rounded - edges) * inwards < 0
        rounded = np.where(passed, np.nextafter(rounded, (inwards * np.inf).astype(np.float32)), rounded)
    return tuple(rounded.tolist())


def _finite(x: Any) -> Any:
    return np.minimum(np.maximum(x, -_FAR), _FAR)


def _places(x: Any) -> Any:
    return np.argsort(np.argsort(x, axis=-1, kind="stable"), axis=-1)


@differentiable
def _one_hot_argmax(x: Any, axis: int, temperature: Any) -> Any:
    x = np.moveaxis(floats(x), axis, -1)
    hard = np.argmax(x, axis=-1)[..., None] == np.arange(x.shape[-1])
    x = _finite(x)
    powers = np.exp((x - constant(np.max(x, axis=-1, keepdims=True))) / temperature)
    return np.moveaxis(joined(hard, powers / np.sum(powers, axis=-1, keepdims=True)), -1, axis)


@differentiable
def _top_k(x: Any, k: int, axis: int, temperature: Any) -> Any:
    x = np.moveaxis(floats(x), axis, -1)
    if isinstance(x.shape[-1], int) and k > x.shape[-1]:
        raise ValueError(f"top_k cannot pick {k} of {x.shape[-1]} elements")
    places, x = _places(-x), _finite(x)
    at_cut = (places == k - 1) | (places == k)
    cut = np.sum(np.where(at_cut, x, 0.0), axis=-1, keepdims=True) / 2
    shares = sigmoid((x - cut) / temperature)
    slopes = constant(shares * (1 - shares) / temperature)
    total = np.sum(slopes, axis=-1, keepdims=True)
    shift = np.sum(slopes * x, axis=-1, keepdims=True) / np.where(total > 0, total, 1.0)
    # With every element picked there is no cut, and nothing that a change of score could alter.
    slopes = slopes * np.any(places == k, axis=-1, keepdims=True)
    return np.moveaxis(joined(places < k, slopes * (x - shift)), -1, axis)


@differentiable
def _rank(x: Any, axis: int, temperature: Any) -> Any:
    x = np.moveaxis(floats(x), axis, -1)
    places, x = _places(x), _finite(x)
    above = sigmoid((x[..., :, None] - x[..., None, :]) / temperature)
    return np.moveaxis(joined(places, np.sum(above, axis=-1)), -1, axis)


@differentiable
def _histogram(x: Any, bounds: tuple[float, ...], axis: int | None, temperature: Any) -> Any:
    x = floats(x)
    samples = (np.ravel(x) if axis is None else np.moveaxis(x, axis, -1))[..., None]
    edges = np.array(bounds).astype(x.dtype)
    # The last bin includes its upper edge. Counting in integers keeps large counts exact.
    reached = np.sum(samples >= edges[:-1], axis=-2)
    passed = np.concatenate([reached, np.sum(samples > edges[-1], axis=-2)], axis=-1)
    width = (bounds[-1] - bounds[0]) / (len(bounds) - 1)
    soft = np.sum(sigmoid((samples - edges) / (width * temperature)), axis=-2)
    counts = joined(passed[..., :-1] - passed[..., 1:], soft[..., :-1] - soft[..., 1:])
    return counts if axis is None else np.moveaxis(counts, -1, axis)
