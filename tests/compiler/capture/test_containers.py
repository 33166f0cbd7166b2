"""Arrays and lists whose length varies, and Python's objects: each compiles to a small graph, or is refused."""

import inspect

import numpy as np
import pytest

import gradmend
from gradmend.compiler import trees
from gradmend.compiler.capture import capture_graph, room
from gradmend.compiler.errors import NotDifferentiableError, Unsupported
from gradmend.compiler.ir.graph import walk
from tests.compiler import oracle
from tests.compiler.reference import evaluate


def samples(*files):
    modules = [oracle.loaded(oracle.KERNELS / "rolled" / file) for file in files]
    return {
        name: function
        for module in modules
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if name[0] != "_" and function.__module__ == module.__name__
    }


COMPILED, SHARED = samples("lengths.py", "objects.py"), samples("shared.py")


def arguments(length, seed=0):
    rng = np.random.default_rng(length + seed)
    return rng.normal(size=(length, 3)), rng.normal(size=3)


def assert_graph_agrees(function, args):
    got = evaluate(*capture_graph(function, *args))
    for ours, wanted in zip(got, trees.leaves(function(*args)), strict=True):
        np.testing.assert_allclose(ours, wanted, atol=1e-12, strict=np.ndim(wanted) > 0)


@pytest.fixture
def little_room(monkeypatch):
    """The tensor route copies a whole buffer at each write."""
    monkeypatch.setattr(room, "_FEWEST_ROWS", 8)
    monkeypatch.setattr(room, "_MOST_ROWS", 8)


@pytest.mark.parametrize("name", COMPILED)
def test_graph_is_small_and_right(name):
    graph, _, _ = capture_graph(COMPILED[name], *arguments(600))
    assert len(list(walk(graph.body))) < 400
    assert_graph_agrees(COMPILED[name], arguments(18))


@pytest.mark.parametrize("route", oracle.ROUTES)
@pytest.mark.parametrize("name", COMPILED)
def test_gradient_is_right(name, route, little_room):
    op = gradmend.differentiable(COMPILED[name], route=route)
    try:
        oracle.check(op, COMPILED[name], arguments(7))
    except NotDifferentiableError as refusal:
        if route != "tensor" or "has no bound" not in str(refusal):
            raise


@pytest.mark.parametrize("name", SHARED)
def test_sharing_is_kept_or_refused(name):
    for seed in range(2):
        try:
            assert_graph_agrees(SHARED[name], arguments(6, seed))
        except Unsupported:
            break
    oracle.check(gradmend.differentiable(SHARED[name]), SHARED[name], arguments(6))


@pytest.mark.parametrize(("framework", "mode"), [("torch", "eager"), ("jax", "staged")])
def test_list_that_outgrows_its_room_runs_as_python(framework, mode, little_room):
    def halvings(x):
        seen = [x]
        while seen[-1] > 1e-3:
            seen.append(seen[-1] * 0.9)
        return np.sum(np.sqrt(seen))

    op = gradmend.differentiable(halvings)
    for start in (1.2e-3, 5.0):
        oracle.check(op, halvings, [np.array(start)], framework, mode)
    with pytest.raises(ValueError, match="outgrows"):
        evaluate(*capture_graph(halvings, np.array(5.0)))


def test_what_a_short_call_unrolled_does_not_hold_back_a_long_one():
    function = COMPILED["shorter_at_each_step"]
    op = gradmend.differentiable(function, route="native")
    for length in (5, 600):
        np.testing.assert_allclose(op(*arguments(length)), function(*arguments(length)))
