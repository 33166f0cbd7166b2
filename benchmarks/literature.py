"""Five textbook functions, written as their papers state them, with value plus gradient against plain NumPy's value."""

import math
import time

import numpy as np
from rich.console import Console
from rich.table import Table

import gradmend
from benchmarks.kernels import milliseconds, tensorflow_step


def garch_likelihood(returns, parameters):
    """GARCH(1, 1), after Bollerslev (1986)."""
    omega, alpha, beta = parameters
    out = np.zeros(len(returns), returns.dtype)
    for series in range(len(returns)):
        variance = np.var(returns[series])
        for value in returns[series]:
            out[series] -= 0.5 * (np.log(2 * np.pi * variance) + value**2 / variance)
            variance = omega + alpha * value**2 + beta * variance
    return out


def hmm_likelihood(emissions, transitions):
    """The scaled forward algorithm, after Rabiner (1989)."""
    out, states = np.zeros(len(emissions), emissions.dtype), len(transitions)
    for sequence in range(len(emissions)):
        belief = np.full(states, 1 / states, emissions.dtype)
        for seen in emissions[sequence]:
            following = np.zeros_like(belief)
            for j in range(states):
                for i in range(states):
                    following[j] += belief[i] * transitions[i, j]
                following[j] *= seen[j]
            out[sequence] += np.log(following.sum())
            belief = following / following.sum()
    return out


def bilateral_filter(image, widths):
    """After Tomasi and Manduchi (1998)."""
    out = np.zeros_like(image)
    rows, columns = image.shape
    for y in range(rows):
        for x in range(columns):
            total = weights = 0.0
            for v in range(max(y - 2, 0), min(y + 3, rows)):
                for u in range(max(x - 2, 0), min(x + 3, columns)):
                    distance = ((v - y) ** 2 + (u - x) ** 2) / widths[0] ** 2
                    weight = math.exp(-0.5 * (distance + (image[v, u] - image[y, x]) ** 2 / widths[1] ** 2))
                    total += weight * image[v, u]
                    weights += weight
            out[y, x] = total / weights
    return out


def volume_rendering(densities, colours):
    """Alpha compositing along rays, after Max (1995)."""
    depth = 0.05 * np.maximum(densities, 0)
    transmittance = np.exp(-(np.cumsum(depth, -1) - depth))
    weights = transmittance * (1 - np.exp(-depth))
    return np.sum(weights[..., None] * colours, -2)


def structural_similarity(first, second):
    """With a 3 x 3 window, after Wang, Bovik, Sheikh and Simoncelli (2004)."""

    def local_mean(x):
        rows = x[:, :-2] + x[:, 1:-1] + x[:, 2:]
        return (rows[:, :, :-2] + rows[:, :, 1:-1] + rows[:, :, 2:]) / 9

    a, b = local_mean(first), local_mean(second)
    variances = local_mean(first**2) - a**2 + local_mean(second**2) - b**2
    covariance = local_mean(first * second) - a * b
    return np.mean((2 * a * b + 1e-4) * (2 * covariance + 9e-4) / ((a**2 + b**2 + 1e-4) * (variances + 9e-4)), (1, 2))


def cases():
    rng = np.random.default_rng(0)
    given = {
        garch_likelihood: (rng.normal(size=(64, 2000)), [0.1, 0.1, 0.8]),
        hmm_likelihood: (rng.random((32, 200, 8)), rng.dirichlet(np.ones(8), 8)),
        bilateral_filter: (rng.random((128, 128)), [1.5, 0.2]),
        volume_rendering: (rng.normal(size=(8192, 128)), rng.random((8192, 128, 3))),
        structural_similarity: (rng.random((16, 256, 256)), rng.random((16, 256, 256))),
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
