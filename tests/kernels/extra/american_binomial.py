"""Prices and deltas of American calls and puts by backward induction on a Cox-Ross-Rubinstein tree."""
from math import exp, sqrt
import numpy as np
KIND = "sequential"
WRT = (0, 1, 2)


def crr(S0, K, T, r, sigma, N, option_type="put", q=0.03):
    dt = T / N
    u = exp(sigma * sqrt(dt))
    d = 1 / u
    p = (exp((r - q) * dt) - d) / (u - d)
    disc = exp(-r * dt)
    payoff = {"call": lambda s: max(s - K, 0), "put": lambda s: max(K - s, 0)}[option_type]

    V = np.zeros([N + 1, N + 1])
    for j in range(N + 1):
        V[N, j] = payoff(S0 * u ** j * d ** (N - j))
    for i in reversed(range(N)):
        for j in range(i + 1):
            hold = disc * (p * V[i + 1, j + 1] + (1 - p) * V[i + 1, j])
            V[i, j] = max(hold, payoff(S0 * u ** j * d ** (i - j)))
    return V[0, 0], (V[1, 1] - V[1, 0]) / (S0 * (u - d))


def kernel(vols, spot, rate, strikes, expiries, is_call, N=100):
    price = np.zeros_like(vols)
    delta = np.zeros_like(vols)
    for k in range(len(vols)):
        kind = "call" if is_call[k] else "put"
        price[k], delta[k] = crr(spot, strikes[k], expiries[k], rate, vols[k], N, option_type=kind)
    return price, delta


def inputs(rng, scale):
    n, steps = {1: (3, 6), 2: (4, 9), 3: (48, 128)}[scale]
    return (rng.uniform(0.15, 0.45, n), np.array(rng.uniform(95, 105)), np.array(0.05), rng.uniform(85, 115, n),
            rng.uniform(0.25, 2, n), np.arange(n) % 2 == 1, steps)
