"""Negative mutual information of two images, from a joint histogram filled by linear interpolation between bins."""
import numpy as np
KIND = "parallel"
WRT = (0, 1)


def entropy(p):
    p = p[p > 0]
    return -np.sum(p * np.log2(p))


def kernel(moving, fixed, nbins=32):
    a = moving.flatten()
    b = fixed.flatten()
    # bring both to 0..nbins-1
    a = (a - a.min()) / (np.ptp(a) + 1e-3) * (nbins - 1)
    b = np.clip(b, 0, 0.999) * (nbins - 1)

    hist = np.zeros((nbins, nbins))
    for n in range(a.size):
        i, da = divmod(a[n], 1)
        j, db = divmod(b[n], 1)
        i = int(i)
        j = int(j)
        hist[i][j] += (1 - da) * (1 - db)
        hist[i + 1][j] += da * (1 - db)
        hist[i][j + 1] += (1 - da) * db
        hist[i + 1][j + 1] += da * db

    hist = hist / float(np.sum(hist))
    mi = entropy(hist.sum(axis=1)) + entropy(hist.sum(axis=0)) - entropy(hist)
    return -mi


def inputs(rng, scale):
    shape, nbins = {1: ((6, 6), 4), 2: ((5, 9), 6), 3: ((48, 64, 64), 32)}[scale]
    fixed = rng.uniform(0.02, 0.98, shape)
    return np.sin(3 * fixed) + 0.2 * rng.normal(size=shape), fixed, nbins
