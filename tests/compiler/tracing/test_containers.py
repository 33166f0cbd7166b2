"""Arrays and lists whose length varies, and Python's objects: each compiles with its loops, or is refused."""

import contextlib
import inspect

import numpy as np
import pytest

import gradmend
from gradmend.compiler import trees
from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.tracing import capture_graph, loops, room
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


COMPILED, SHARED = samples("lengths.py", "objects.py", "mixed.py"), samples("shared.py", "subtle.py")
# The tensor route takes seconds over loops that search.
SEARCHING = {
    *("suppression_by_a_filtered_list", "suppression_by_deleting", "nearest_removed_each_time", "path_traced_back"),
    *("shortest_paths_by_a_heap", "grid_of_cells", "sums_started_by_hand", "set_that_empties", "counted_without_end"),
}
# It also needs a bound on every length, and cannot warn from inside a loop.
HOST_ONLY = {*SEARCHING, "count_from_a_row_repeats_a_list", "warning_that_never_shows"}
CASES = [(name, route) for name in COMPILED for route in oracle.ROUTES if route != "tensor" or name not in HOST_ONLY]


def arguments(length, seed=0):
    rng = np.random.default_rng(length + seed)
    return rng.normal(size=(length, 3)), rng.normal(size=3)


def assert_agrees(got, function, args):
    for ours, wanted in zip(got, trees.leaves(function(*args)), strict=True):
        np.testing.assert_allclose(ours, wanted, atol=1e-12, strict=np.ndim(wanted) > 0)


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    """Short inputs stand for long ones. The tensor route copies a whole buffer at each write."""
    monkeypatch.setattr(loops, "MOST_UNROLLED", 4)
    monkeypatch.setattr(room, "_FEWEST_ROWS", 8)
    monkeypatch.setattr(room, "_MOST_ROWS", 8)


@pytest.mark.parametrize(("name", "route"), CASES)
@pytest.mark.sampled(6)
def test_compiles_without_unrolling_and_is_right(name, route):
    op = gradmend.differentiable(COMPILED[name], route=route)
    oracle.check(op, COMPILED[name], arguments(5))


@pytest.mark.parametrize("name", SHARED)
@pytest.mark.sampled(2)
def test_sharing_is_kept_or_refused(name):
    with contextlib.suppress(Unsupported):
        for seed in range(4):
            args = arguments(6, seed)
            assert_agrees(evaluate(*capture_graph(SHARED[name], *args)), SHARED[name], args)


def test_long_key_hashes_alike_whether_it_is_known_or_not(monkeypatch):
    def visited(x, w):
        seen = {(1,) * 9}
        return sum(row @ w for row in x if (int(row[0] > 0),) * 9 in seen)

    monkeypatch.setattr(loops, "MOST_UNROLLED", 12)
    args = arguments(20)
    assert_agrees(evaluate(*capture_graph(visited, *args)), visited, args)


def test_what_only_python_can_settle_fails_a_check():
    def dict_grows(x, w):
        table = {int(row[0] * 2): row[1] for row in x}
        for key in table:
            table[key + 50] = w[0]
        return sum(table.values())

    def set_grows(x, w):
        members = {int(abs(row[0])) for row in x}
        for key in members:
            members.add(key + 3)
        return w * len(members)

    def nan_sought(x, w):
        items = [row[0] * np.nan for row in x]
        return w * (items[3] in items)

    for function, error in ((dict_grows, RuntimeError), (set_grows, AssertionError), (nan_sought, ValueError)):
        captured = capture_graph(function, *arguments(6))
        with pytest.raises(error):
            evaluate(*captured)


def test_set_in_an_order_that_is_not_known_runs_as_python():
    def smoothed(x, w):
        total = 0.0
        for key in {int(value * 40) for value in x[:, 0]}:
            total = 0.5 * total + key * w[0]
        return total

    oracle.check(gradmend.differentiable(smoothed), smoothed, arguments(6))


@pytest.mark.parametrize(("framework", "mode"), [("torch", "eager"), ("jax", "staged")])
def test_list_that_outgrows_its_room_runs_as_python(framework, mode):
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
    for length in (4, 30):
        np.testing.assert_allclose(op(*arguments(length)), function(*arguments(length)))


def test_an_arm_that_cannot_be_traced_is_never_left_out():
    def misshapen(x, w):
        total = 0.0
        for row in x:
            total += row[:2] @ w if row[0] > 100 else row @ w
        return total

    with pytest.raises(Unsupported, match="ValueError"):
        capture_graph(misshapen, *arguments(20))


def test_a_count_that_is_held_as_a_float_does_not_scale_a_list():
    def repeated(x, w):
        state = [0.0, 1]
        for row in x:
            state[0] += row @ w
            state[1] += 1
        return np.prod([state[0]] * state[1])

    with pytest.raises(Unsupported, match="repeated"):
        capture_graph(repeated, *arguments(20))


def test_an_integer_that_single_precision_would_round_runs_as_python():
    def lowest_bits(x):
        rows = [[value, 2**24 + i] for i, value in enumerate(x)]
        return sum(value * (number % 2) for value, number in rows)

    import torch

    x = np.arange(40, dtype=np.float32)
    assert gradmend.differentiable(lowest_bits)(torch.tensor(x)) == lowest_bits(x)
