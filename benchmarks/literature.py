"""Five textbook functions, written as their papers state them, with value plus gradient against plain NumPy's value."""

import math
import time

import numpy as np
from rich.console import Console
from rich.table import Table

import gradmend
from benchmarks.kernels import milliseconds, tensorflow_step


def smith_waterman(scores, gap):
    """Local alignment with a linear gap penalty, after Smith and Waterman (1981). Gives each pair's best score."""
    out = np.zeros(len(scores), scores.dtype)
    for n, pair in enumerate(scores):
        table = np.zeros((pair.shape[0] + 1, pair.shape[1] + 1), scores.dtype)
        for i in range(1, table.shape[0]):
            for j in range(1, table.shape[1]):
                matched = table[i - 1, j - 1] + pair[i - 1, j - 1]
                table[i, j] = max(0, matched, table[i - 1, j] - gap[0], table[i, j - 1] - gap[0])
        out[n] = table.max()
    return out


def kuramoto(phases, frequencies):
    """Oscillators that all pull on one another, after Kuramoto (1975). Gives the order parameter at each step."""
    order = []
    for _ in range(50):
        pull = np.zeros_like(phases)
        for i in range(len(phases)):
            pull[i] = np.sin(phases - phases[i]).mean()
        phases = phases + 0.05 * (frequencies + 1.5 * pull)
        order.append(math.hypot(np.cos(phases).mean(), np.sin(phases).mean()))
    return np.array(order, phases.dtype)


def least_mean_squares(signals, rate):
    """An adaptive filter of sixteen taps that predicts the next sample, after Widrow and Hoff (1960)."""
    errors = np.zeros_like(signals)
    for n, signal in enumerate(signals):
        weights = np.zeros(16, signals.dtype)
        for t in range(16, len(signal)):
            recent = signal[t - 16 : t]
            errors[n, t] = signal[t] - weights @ recent
            weights += rate[0] * errors[n, t] * recent
    return errors


def shrinkage_steps(observed, dictionary):
    """Sixteen steps of iterative soft thresholding, after Daubechies, Defrise and De Mol (2004)."""
    code = np.zeros((len(observed), len(dictionary)), observed.dtype)
    for _ in range(16):
        code = code + 0.1 * (observed - code @ dictionary) @ dictionary.T
        code = np.sign(code) * np.maximum(np.abs(code) - 0.01, 0)
    return code


def neighbour_embedding(points, affinities):
    """Each point's share of the cost of t-SNE, after van der Maaten and Hinton (2008)."""
    closeness = 1 / (1 + np.sum((points[:, None] - points[None]) ** 2, -1))
    np.fill_diagonal(closeness, 0)
    shares = np.maximum(closeness / closeness.sum(), 1e-12)
    return np.sum(affinities * np.log(affinities / shares), 1)


def cases():
    rng = np.random.default_rng(0)
    given = {
        smith_waterman: (rng.normal(size=(32, 100, 100)) - 0.5, [0.7]),
        kuramoto: (6 * rng.random(200), rng.normal(size=200)),
        least_mean_squares: (rng.normal(size=(32, 2000)), [0.01]),
        shrinkage_steps: (rng.normal(size=(256, 128)), rng.normal(size=(512, 128)) / 16),
        neighbour_embedding: (rng.normal(size=(1500, 2)), (0.01 + rng.random((1500, 1500))) / 1e6),
    }
    return {function: [np.float32(array) for array in arrays] for function, arrays in given.items()}


def seconds(function, *args):
    start = time.perf_counter()
    result = function(*args)
    return time.perf_counter() - start, result


def main():
    table = Table("Function", "NumPy's value, ms", "Value and gradient, ms", "Speed-up", "First call, s")
    tensorflow_step(lambda x: x, [np.ones(1, np.float32)], np.ones(1, np.float32))()
    for function, arrays in cases().items():
        plain, wanted = min((seconds(function, *arrays) for _ in range(3)), key=lambda run: run[0])
        step = tensorflow_step(gradmend.differentiable(function), arrays, np.ones_like(wanted))
        first, (value, *_) = seconds(step)
        np.testing.assert_allclose(value, wanted, 1e-3, 1e-5)
        (ms,) = milliseconds({function: step}).values()
        table.add_row(function.__name__, f"{1e3 * plain:.1f}", f"{ms:.2f}", f"{1e3 * plain / ms:.1f}x", f"{first:.1f}")
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
