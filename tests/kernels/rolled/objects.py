"""Python's own objects and tools. Each public function takes `x` of shape (n, 3) and `w` of shape (3,)."""

import bisect
import itertools
import operator
from types import SimpleNamespace

import numpy as np


def sorted_by_an_item_getter(x, w):
    o = [(r @ w, i) for i, r in enumerate(x)]
    o.sort(key=operator.itemgetter(0))
    return np.array([a * i for a, i in o[:2]])


def bisected_grid(x, w):
    g = [-1.0, 0.0, 1.0]
    return sum((w[min(bisect.bisect_right(g, v), 2)] * v for v in x[:, 0]))


def state_in_a_namespace(x, w):
    s = SimpleNamespace(h=w, n=0)
    for r in x:
        s.h = np.tanh(s.h + r)
        s.n += 1
    return s.h / s.n


def ordered_pairs(x, w):
    total = 0.0
    for a, b in itertools.permutations(range(len(x)), 2):
        if x[a, 0] > 0:
            total += np.sin(x[a] @ w - 2 * x[b, 1])
    for a, b, c in itertools.combinations(x[:, 0], 3):
        total += a * b * b * np.sin(c)
    return total + sum((a[0] * b[1] for a, b in itertools.combinations_with_replacement(x, 2)))


def table_of_functions(x, w):
    total = 0.0
    for row in x:
        kind = "up" if row[0] > 0 else "down"
        payoff = {"up": lambda s: max(s - w[0], 0), "down": lambda s: w[1] * s}[kind]
        total += payoff(row[1]) * {"up": w[2], "down": 2.0}[kind] + [np.sin, np.cos, abs][np.argmax(row)](row @ w)
    return total


def diagonal_updated_through_flat(x, w):
    k = x.T @ x
    k.flat[::4] += w
    return k


class _Doubled:
    def __init__(self, value):
        self._value = value

    @property
    def value(self):
        return self._value / 2

    @value.setter
    def value(self, new):
        self._value = new * 2

    def __getitem__(self, key):
        return self._value[key].copy()

    def __setitem__(self, key, new):
        self._value[key] = new


def updated_through_methods(x, w):
    held = _Doubled(x * 1.0)
    held.value += w
    held[0] *= w
    return held.value
