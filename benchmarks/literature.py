"""Five textbook functions, written as their papers state them, with value plus gradient against plain NumPy's value."""

import math
import time

import numpy as np
from rich.console import Console
from rich.table import Table

import gradmend
from benchmarks.kernels import milliseconds, tensorflow_step


def holt_winters(series, rates):
    """Additive seasons of twelve steps, after Winters (1960). Gives the squared error of the one-step forecasts."""
    alpha, beta, gamma = rates
    out = np.zeros(len(series), series.dtype)
    for n in range(len(series)):
        level, trend = series[n, :12].mean(), 0.0
        season = series[n, :12] - level
        for t in range(12, series.shape[1]):
            out[n] += (series[n, t] - level - trend - season[t % 12]) ** 2
            previous = level
            level = alpha * (series[n, t] - season[t % 12]) + (1 - alpha) * (level + trend)
            trend = beta * (level - previous) + (1 - beta) * trend
            season[t % 12] = gamma * (series[n, t] - level) + (1 - gamma) * season[t % 12]
    return out


def hawkes_likelihood(gaps, parameters):
    """A self-exciting process with exponential decay, after Ozaki (1979)."""
    base, jump, decay = parameters
    out = np.zeros(len(gaps), gaps.dtype)
    for n in range(len(gaps)):
        excitement = 0.0
        for gap in gaps[n]:
            fading = math.exp(-decay * gap)
            out[n] -= base * gap + jump / decay * (1 + excitement) * (1 - fading)
            excitement = fading * (1 + excitement)
            out[n] += math.log(base + jump * excitement)
    return out


def morse_energy(positions, parameters):
    """Pairs of atoms within a cut-off in a periodic box, with the potential of Morse (1929)."""
    depth, stiffness, rest = parameters
    out = np.zeros(len(positions), positions.dtype)
    for i in range(len(positions)):
        for j in range(i):
            offset = positions[i] - positions[j]
            offset -= 6 * np.round(offset / 6)
            distance = np.sqrt(np.sum(offset**2))
            if distance < 3:
                out[i] += depth * (1 - np.exp(-stiffness * (distance - rest))) ** 2
    return out


def anisotropic_diffusion(images, scale):
    """Four steps, after Perona and Malik (1990)."""
    for _ in range(4):
        down, across = np.diff(images, axis=1), np.diff(images, axis=2)
        down, across = down / (1 + (down / scale) ** 2), across / (1 + (across / scale) ** 2)
        inflow = down[:, 1:, 1:-1] - down[:, :-1, 1:-1] + across[:, 1:-1, 1:] - across[:, 1:-1, :-1]
        images = images.copy()
        images[:, 1:-1, 1:-1] += 0.2 * inflow
    return images


def generalised_overlap(first, second):
    """For every pair of boxes, after Rezatofighi and others (2019). A box is its corner and its size."""
    low, other_low = first[:, None, :2], second[None, :, :2]
    high, other_high = low + first[:, None, 2:], other_low + second[None, :, 2:]
    common = np.prod(np.clip(np.minimum(high, other_high) - np.maximum(low, other_low), 0, None), -1)
    union = np.prod(first[:, 2:], -1)[:, None] + np.prod(second[:, 2:], -1) - common
    hull = np.prod(np.maximum(high, other_high) - np.minimum(low, other_low), -1)
    return common / union - (hull - union) / hull


def cases():
    rng = np.random.default_rng(0)
    given = {
        holt_winters: (rng.normal(size=(64, 1200)), [0.3, 0.05, 0.2]),
        hawkes_likelihood: (rng.exponential(size=(64, 2000)), [0.5, 0.8, 1.6]),
        morse_energy: (6 * rng.random((256, 3)), [1.0, 1.2, 1.1]),
        anisotropic_diffusion: (rng.random((16, 256, 256)), [0.3]),
        generalised_overlap: (0.1 + rng.random((600, 4)), 0.1 + rng.random((600, 4))),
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
