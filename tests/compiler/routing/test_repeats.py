"""A call skips capture only while everything that the function reads is as it was."""

import collections
import gc
import types
import weakref

import numpy as np
import pytest
import torch

import gradmend
from gradmend.compiler import state
from gradmend.compiler.routing import call

X = torch.arange(3.0, dtype=torch.float64)


@pytest.fixture
def captures(monkeypatch):
    seen, capture = [], call.capture
    # No call is repeated while an array that another test filled still carries a gradient.
    monkeypatch.setattr(state, "_shadows", {})
    monkeypatch.setattr(call, "capture", lambda *args: seen.append(1) or capture(*args))
    return seen


class Scaler:
    offset = 1.0

    def __init__(self):
        self.weight = torch.ones(3, dtype=torch.float64)
        self.table = np.ones(3)
        self.options = {"powers": [1, 2]}
        self.nested = types.SimpleNamespace(gain=2.0)

    def helper(self, x, shift=0.5):
        return x + shift

    @property
    def gain(self):
        return self.nested.gain

    def __call__(self, x, extra=(1.0,)):
        total = sum(np.sum(x**power) for power in self.options["powers"]) + sum(extra)
        return self.helper(x) * self.weight * self.table * self.gain + total + self.offset + getattr(self, "late", 0)


CHANGES = {
    "another tensor": lambda s, _: setattr(s, "weight", 2 * s.weight),
    "a tensor's values": lambda s, _: s.weight.mul_(3),
    "an array's values": lambda s, _: s.table.fill(4),
    "a nested list": lambda s, _: s.options["powers"].append(3),
    "behind a property": lambda s, _: setattr(s.nested, "gain", -0.5),
    "a new attribute": lambda s, _: setattr(s, "late", 7.0),
    "a class attribute": lambda _, patch: patch.setattr(Scaler, "offset", 9.0),
    "a method": lambda _, patch: patch.setattr(Scaler, "helper", lambda self, x: x * x),
    "a default": lambda _, patch: patch.setattr(Scaler.helper, "__defaults__", (8.0,)),
    "a function's code": lambda _, patch: patch.setattr(Scaler.helper, "__code__", (lambda self, x, y: x - y).__code__),
}


def plainly(scaler, *args):
    weight, scaler.weight = scaler.weight, scaler.weight.numpy()
    result = scaler(X.numpy(), *args)
    scaler.weight = weight
    return result


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen_and_no_change_costs_no_capture(change, captures, monkeypatch):
    scaler, op = Scaler(), gradmend.differentiable(Scaler.__call__, route="tensor")
    for _ in range(3):
        before = op(scaler, X)
    assert len(captures) == 1
    CHANGES[change](scaler, monkeypatch)
    assert not np.allclose(before, plainly(scaler))
    np.testing.assert_allclose(op(scaler, X), plainly(scaler))


def test_other_arguments_are_seen():
    scaler, op = Scaler(), gradmend.differentiable(Scaler.__call__, route="tensor")
    for extra in ((1.0,), (2.0,), [2.0], (2,), (2.0, 3.0)):
        np.testing.assert_allclose(op(scaler, X, extra), plainly(scaler, extra))


def test_one_tensor_passed_twice_is_not_taken_for_two():
    op = gradmend.differentiable(lambda a, b: a - 2 * b, route="tensor")
    np.testing.assert_allclose(op(X, X), -X)
    np.testing.assert_allclose(op(X, X + 1), -X - 2)


def test_an_argument_that_is_also_a_global_is_not_taken_for_it():
    op = gradmend.differentiable(lambda a: a - 2 * X, route="tensor")
    np.testing.assert_allclose(op(X), -X)
    np.testing.assert_allclose(op(X + 1), 1 - X)


def test_a_container_that_cannot_be_watched_is_read_at_each_call():
    recent = collections.deque([1.0])
    op = gradmend.differentiable(lambda a: a * recent[0])
    op(X)
    recent[0] = 5.0
    np.testing.assert_allclose(op(X), 5 * X)


def test_the_op_keeps_no_object_or_tensor_alive():
    scaler, x, op = Scaler(), X + 1, gradmend.differentiable(Scaler.__call__, route="tensor")
    op(scaler, x)
    kept = [weakref.ref(each) for each in (scaler, scaler.weight, x)]
    del scaler, x
    gc.collect()
    assert [each() for each in kept] == [None] * 3


def test_the_two_half_precisions_do_not_share_a_capture():
    weight = torch.nn.Parameter(torch.ones(3))
    op = gradmend.differentiable(lambda: weight * 0.3 + 1000.0, arrays="tensors")
    with_argument = gradmend.differentiable(lambda x: x * 0.3 + 1000.0, arrays="tensors")
    for dtype in (torch.float16, torch.bfloat16):
        weight.data = weight.data.to(dtype)
        for result in (op(), with_argument(weight)):
            torch.testing.assert_close(result, weight * 0.3 + 1000.0, rtol=0, atol=0)


def test_arguments_that_nest_otherwise_do_not_share_a_capture():
    op = gradmend.differentiable(lambda parts: sum(sum(part) * len(part) for part in parts))
    first, second = X * 2, X * 3
    assert op([[X, first], [second]]).tolist() == (9 * X).tolist()
    assert op([[X], [first, second]]).tolist() == (11 * X).tolist()
