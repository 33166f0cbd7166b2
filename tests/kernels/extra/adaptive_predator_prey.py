"""Lotka-Volterra populations at given times, by adaptive Bogacki-Shampine steps and interpolation between them."""
import numpy as np
KIND = "growing"
WRT = (0, 1)


def lotka(t, y, a, b, c, d):
    prey, pred = y
    return np.array([a * prey - b * prey * pred, d * prey * pred - c * pred])


def rk23(f, t_span, y0, args=(), tol=1e-4):
    t, t_end = t_span
    ts, ys = [t], [y0]
    h = 0.1
    k1 = f(t, y0, *args)
    while t < t_end:
        y = ys[-1]
        k2 = f(t + h / 2, y + h / 2 * k1, *args)
        k3 = f(t + 0.75 * h, y + 0.75 * h * k2, *args)
        y_new = y + h * (2 * k1 + 3 * k2 + 4 * k3) / 9
        k4 = f(t + h, y_new, *args)
        err = np.linalg.norm(h * (-5 * k1 / 72 + k2 / 12 + k3 / 9 - k4 / 8) / (tol * (1 + np.abs(y))))
        if err <= 1:
            t += h
            ts.append(t)
            ys.append(y_new)
            k1 = k4
        h *= min(4.0, max(0.2, 0.85 * err ** (-1 / 3)))
    return np.array(ts), np.vstack(ys)


def kernel(rates, y0, t_obs, tol=1e-4):
    fits = []
    for theta, start in zip(rates, y0):
        ts, ys = rk23(lotka, (0.0, t_obs[-1]), start, args=tuple(theta), tol=tol)
        fits.append([np.interp(t_obs, ts, ys[:, s]) for s in range(ys.shape[1])])
    return np.asarray(fits).transpose(0, 2, 1)


def inputs(rng, scale):
    n, points, end, tol = {1: (2, 5, 2.0, 1e-3), 2: (3, 7, 3.0, 1e-3), 3: (32, 100, 15.0, 1e-6)}[scale]
    rates = np.array([1.5, 1.0, 3.0, 1.0]) * rng.uniform(0.8, 1.2, (n, 4))
    return rates, rng.uniform(0.8, 2.0, (n, 2)), np.linspace(0.2, end, points), tol
