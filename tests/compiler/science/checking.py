"""Tables of functions of one parameter vector, each compared with itself undecorated and with central differences."""

import numpy as np
import pytest

import gradmend
from gradmend.compiler.gradients import concrete


class Cases(dict):
    """By name: the function, and the point to check it at."""

    def __init__(self):
        super().__init__()
        self.quick, self.as_python = set(), set()

    def __call__(self, *point, quick=False, as_python=False):
        """Only the `quick` ones run by default. Those marked `as_python` cannot be compiled."""

        def add(function):
            self[function.__name__] = function, np.array(point, float)
            self.quick |= {function.__name__} if quick else set()
            self.as_python |= {function.__name__} if as_python else set()
            return function

        return add

    def each(self, names=None):
        marks = {name: () if name in self.quick else pytest.mark.slow for name in names or self}
        return pytest.mark.parametrize("name", [pytest.param(name, marks=mark) for name, mark in marks.items()])

    def check(self, name, monkeypatch):
        if name not in self.as_python:
            monkeypatch.setattr(concrete, "recorded", lambda *_: pytest.fail("it was not compiled"))
        function, point = self[name]
        compare(function, function, point)

    def check_recorded(self, name):
        function, point = self[name]

        def uncompiled(p):
            globals()
            return function(p)

        compare(uncompiled, function, point)


def differences(function, point, step=1e-5):
    columns = [np.subtract(function(point + d), function(point - d)) / (2 * step) for d in step * np.eye(len(point))]
    return np.stack(columns, -1)


def compare(function, reference, point, tolerance=2e-4):
    wanted = np.asarray(reference(point))
    weights = np.random.default_rng(0).normal(size=wanted.shape)

    def loss(p):
        value = np.asarray(function(p))
        return np.sum(weights * value), value

    (_, value), gradient = gradmend.value_and_grad(loss, has_aux=True)(point)
    np.testing.assert_allclose(value, wanted, 1e-6, 1e-8)
    slopes = differences(lambda p: np.sum(weights * np.asarray(reference(p))), point)
    np.testing.assert_allclose(gradient, slopes, tolerance, tolerance * abs(slopes).max())
