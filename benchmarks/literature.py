"""Five textbook functions, written as their papers state them, with value plus gradient against plain NumPy's value."""

import time

import numpy as np
from rich.console import Console
from rich.table import Table

import gradmend
from benchmarks.kernels import milliseconds, tensorflow_step


def holt_winters(series, rates):
    """Forecasts one step ahead from a level, a trend and a season of 24 steps, after Winters (1960)."""
    alpha, beta, gamma = rates
    forecasts = np.zeros_like(series)
    for n, y in enumerate(series):
        level, trend = y[:24].mean(), 0.0
        season = list(y[:24] - level)
        for t in range(len(y)):
            usual = season[t % 24]
            forecasts[n, t] = level + trend + usual
            new = alpha * (y[t] - usual) + (1 - alpha) * (level + trend)
            trend = beta * (new - level) + (1 - beta) * trend
            season[t % 24] = gamma * (y[t] - new) + (1 - gamma) * usual
            level = new
    return forecasts


def transducer_loss(blanks, labels):
    """The negative log-likelihood of each sequence, summed over all alignments, after Graves (2012)."""
    losses = np.zeros(len(blanks), blanks.dtype)
    for n, (blank, label) in enumerate(zip(blanks, labels, strict=True)):
        paths = np.zeros_like(blank)
        for t in range(blank.shape[0]):
            for u in range(blank.shape[1]):
                if t > 0 and u > 0:
                    paths[t, u] = np.logaddexp(paths[t - 1, u] + blank[t - 1, u], paths[t, u - 1] + label[t, u - 1])
                elif t > 0:
                    paths[t, u] = paths[t - 1, u] + blank[t - 1, u]
                elif u > 0:
                    paths[t, u] = paths[t, u - 1] + label[t, u - 1]
        losses[n] = -paths[-1, -1] - blank[-1, -1]
    return losses


def lattice_boltzmann(density):
    """A hundred steps of a fluid on the D2Q9 lattice, after Qian, d'Humieres and Lallemand (1992)."""
    moves = [(0, 0), (1, 0), (0, 1), (-1, 0), (0, -1), (1, 1), (-1, 1), (-1, -1), (1, -1)]
    shares = [4 / 9] + [1 / 9] * 4 + [1 / 36] * 4
    f = np.stack([share * density for share in shares])
    for _ in range(100):
        for i, (cx, cy) in enumerate(moves):
            f[i] = np.roll(np.roll(f[i], cx, 0), cy, 1)
        rho = f.sum(0)
        ux = sum(f[i] * moves[i][0] for i in range(9)) / rho
        uy = sum(f[i] * moves[i][1] for i in range(9)) / rho
        for i, (cx, cy) in enumerate(moves):
            along = 3 * (cx * ux + cy * uy)
            f[i] += (shares[i] * rho * (1 + along + 0.5 * along**2 - 1.5 * (ux**2 + uy**2)) - f[i]) / 0.8
    return f.sum(0)


def spectral_normalisation(weights):
    """Divides by the largest singular value, found by power iteration, after Miyato and others (2018)."""
    u = np.ones(len(weights), weights.dtype)
    for _ in range(30):
        v = weights.T @ u
        v /= np.linalg.norm(v)
        u = weights @ v
        u /= np.linalg.norm(u)
    return weights / (u @ weights @ v)


def contrastive_loss(first, second):
    """Each view against its partner and all the others, after Chen, Kornblith, Norouzi and Hinton (2020)."""
    views, count = np.concatenate([first, second]), len(first)
    views = views / np.linalg.norm(views, axis=1, keepdims=True)
    likeness = np.exp(views @ views.T / 0.1)
    others = likeness[~np.eye(2 * count, dtype=bool)].reshape(2 * count, -1).sum(1)
    return -np.log(np.concatenate([np.diag(likeness, count), np.diag(likeness, -count)]) / others)


def cases():
    rng = np.random.default_rng(0)
    given = {
        holt_winters: (rng.normal(size=(128, 2000)), [0.15, 0.1, 0.2]),
        transducer_loss: rng.normal(size=(2, 16, 150, 40)) - 2,
        lattice_boltzmann: (1 + 0.1 * rng.random((96, 96)),),
        spectral_normalisation: (rng.normal(size=(512, 1024)) + 0.1,),
        contrastive_loss: rng.normal(size=(2, 512, 128)),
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
