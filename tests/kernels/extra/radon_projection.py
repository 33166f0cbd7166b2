"""Parallel-beam sinogram of a square slice, sharing each pixel between its two nearest detector bins."""
import numpy as np
KIND = "parallel"
WRT = (0, 1)


def kernel(slice_, angles_deg):
    n = slice_.shape[0]
    n_det = int(np.ceil(np.sqrt(2) * n)) + 3
    axis = np.arange(n) - (n - 1) / 2
    X, Y = np.meshgrid(axis, axis[::-1])
    inside = X ** 2 + Y ** 2 <= (n / 2) ** 2
    xs, ys, mu = X[inside], Y[inside], slice_[inside]

    sino = np.zeros((angles_deg.size, n_det))
    for k, theta in enumerate(np.deg2rad(angles_deg)):
        t = xs * np.cos(theta) + ys * np.sin(theta) + n_det / 2 - 0.25
        lo = np.floor(t).astype(np.intp)
        frac = t - lo
        np.add.at(sino[k], lo, mu * (1 - frac))
        np.add.at(sino[k], lo + 1, mu * frac)
    return sino.T


def inputs(rng, scale):
    n, views = {1: (6, 4), 2: (9, 5), 3: (256, 180)}[scale]
    return rng.uniform(size=(n, n)), np.linspace(0, 180, views, endpoint=False) + rng.uniform(0.2, 0.8, views)
