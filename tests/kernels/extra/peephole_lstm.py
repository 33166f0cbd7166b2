"""Last hidden state and outputs of a peephole LSTM over padded sequences of different lengths."""
import numpy as np
from scipy.special import expit
KIND = "sequential"
WRT = (0, 1, 2, 3)


def step(x_t, state, params):
    h, c = state
    z = np.column_stack((x_t, h)).dot(params["W"]) + params["b"]
    i, f, g, o = np.split(z, 4, axis=1)
    p_i, p_f, p_o = params["peep"]
    c = expit(f + p_f * c + 1.0) * c + expit(i + p_i * c) * np.tanh(g)
    h = expit(o + p_o * c) * np.tanh(c)
    return h, c


def kernel(x, W, b, peep, lengths):
    params = dict(W=W, b=b, peep=peep)
    batch, T, _ = x.shape
    units = b.shape[0] // 4
    h, c = np.zeros((batch, units)), np.zeros((batch, units))
    outputs = np.zeros((T, batch, units))
    for t in range(lengths.max()):
        alive = t < lengths
        h_new, c_new = step(x[alive, t], (h[alive], c[alive]), params)
        h[alive] = h_new
        c[alive] = c_new
        outputs[t, alive] = h_new
    return h, outputs.swapaxes(0, 1)


def inputs(rng, scale):
    n, t, d, u = {1: (3, 5, 2, 3), 2: (2, 8, 3, 2), 3: (64, 200, 100, 128)}[scale]
    return (rng.normal(size=(n, t, d)), rng.normal(size=(d + u, 4 * u)) / np.sqrt(d + u),
            0.1 * rng.normal(size=4 * u), 0.3 * rng.normal(size=(3, u)), rng.integers(2, t + 1, n))
