"""PyTorch's light path into machine code behaves as any op under autograd."""

import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import gradmend
from gradmend.compiler import state
from gradmend.compiler.routing.call import Call


def running(x):
    level, out = 0.0 * x[0], []
    for value in x:
        level = np.tanh(level + value)
        out.append(level)
    return np.stack(out), np.argmax(x)


def by_torch(x):
    level, out = 0.0, []
    for value in x:
        out.append(level := torch.tanh(level + value))
    return torch.stack(out), x.argmax()


OP = gradmend.differentiable(running, route="native")


@pytest.fixture
def x():
    return torch.linspace(-1, 1, 5, dtype=torch.float64).requires_grad_()


def test_a_graph_that_is_retained_serves_again_and_one_that_is_not_raises(x):
    loss = OP(x)[0].sum()
    wanted = torch.autograd.grad(by_torch(x)[0].sum(), x)
    for retain in (True, False):
        torch.testing.assert_close(torch.autograd.grad(loss, x, retain_graph=retain), wanted)
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_the_backward_pass_frees_the_tape(x):
    result = OP(x)[0]
    tape = weakref.ref(result.grad_fn.pullback)
    result.sum().backward()
    gc.collect()
    assert tape() is None


def test_an_input_that_has_changed_is_refused(x):
    given = x * 1
    result = OP(given)[0]
    given += 1
    with pytest.raises(RuntimeError, match="inplace"):
        result.sum().backward()


@pytest.mark.parametrize("transform", [torch.autograd.functional.hessian, torch.autograd.functional.jacobian])
def test_derivatives_of_the_backward_pass(x, transform):
    torch.testing.assert_close(*(transform(lambda x, f=f: f(x)[0].square().sum(), x) for f in (OP, by_torch)))


def test_a_backward_pass_under_vmap(x):
    def rows(function):
        result = function(x)[0]
        return torch.vmap(lambda seed: torch.autograd.grad(result, x, seed, retain_graph=True))(torch.eye(5).double())

    torch.testing.assert_close(rows(OP), rows(by_torch))


@pytest.mark.parametrize(
    ("route", "order"),
    [("native", "jacobian"), ("native", "hessian"), ("recorded", "jacobian"), ("tensor", "jacobian")],
)
def test_vectorised_derivatives(x, route, order):
    def derivative(function):
        outputs = (lambda x: function(x)[0]) if order == "jacobian" else lambda x: function(x)[0].square().sum()
        return getattr(torch.autograd.functional, order)(outputs, x, vectorize=True)

    torch.testing.assert_close(derivative(gradmend.differentiable(running, route=route)), derivative(by_torch))


def picked(x, places):
    total = 0.0
    for place in places:
        total = np.tanh(total + x[place])
    return total


def picked_by_torch(x, places):
    total = torch.zeros(())
    for place in places:
        total = torch.tanh(total + x[place])
    return total


PLACES = torch.tensor([0, 3, 3, 1, 4, 2, 0, 1, 1])
SETTINGS = {
    "plain": lambda f, x: torch.autograd.grad(f(x), x),
    "no gradient": lambda f, x: f(x.detach()),
    "a strided view": lambda f, x: torch.autograd.grad(f(x.repeat_interleave(2)[::2]), x),
    "vmap": lambda f, x: torch.vmap(f)(torch.stack([x, 2 * x])),
    "forward mode": lambda f, x: torch.func.jvp(f, (x,), (x,)),
    "a checkpoint": lambda f, x: torch.autograd.grad(checkpoint(f, x, use_reentrant=False), x),
    "a second derivative": lambda f, x: torch.autograd.functional.hessian(f, x),
    "two calls before one backward pass": lambda f, x: torch.autograd.grad(f(x + 1) * f(x + 2), x),
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_call_that_repeats_an_earlier_one_in_another_setting(x, setting):
    op = gradmend.differentiable(picked, route="native")
    for warm in (x, x * 1, x.detach()):
        op(warm, PLACES)
    found, wanted = (SETTINGS[setting](lambda x, f=f: f(x, PLACES), x) for f in (op, picked_by_torch))
    torch.testing.assert_close(found, wanted)


def test_a_repeated_call_is_not_routed_again_and_still_raises_the_functions_own_error(x, monkeypatch):
    op, routed, plan = gradmend.differentiable(picked), [], Call._plan
    monkeypatch.setattr(state, "_shadows", {})
    monkeypatch.setattr(Call, "_plan", lambda *args: routed.append(1) or plan(*args))
    for _ in range(3):
        op(x, PLACES)
    assert len(routed) == 1
    with pytest.raises(IndexError, match="out of bounds"):
        op(x, PLACES + 1)
    torch.testing.assert_close(op(x, PLACES), picked_by_torch(x, PLACES))


ON_TORCHS_THREADS = """
import os, numpy as np, torch, gradmend
from gradmend.compiler.backends.cpu import teams

@gradmend.differentiable(route="native")
def smoothed(x, places):
    for _ in range(9):
        x = np.tanh(x + x[::-1])
    return x[places]

def by_torch(x, places):
    for _ in range(9):
        x = torch.tanh(x + x.flip(0))
    return x[places]

passes, run = [], teams.Team.run
teams.Team.run = lambda *args: passes.append(1) or run(*args)
x, places = torch.randn(600, 200, dtype=torch.float64, requires_grad=True), torch.tensor([3, 599])
for threads in (2, 3, 1, 2):
    torch.set_num_threads(threads)
    wanted, found = (torch.autograd.grad(f(x, places).sum(), x) for f in (by_torch, smoothed))
    torch.testing.assert_close(found, wanted)
assert len(passes) == 6, passes
try:
    smoothed(x, places + 1)
except IndexError:
    if not os.fork():
        os._exit(0 if np.isfinite(smoothed(x.detach(), places).numpy()).all() else 1)
    print("child", os.wait()[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only GNU OpenMP is borrowed")
def test_large_operands_take_pytorchs_threads_but_not_in_a_forked_child(tmp_path):
    (script := tmp_path / "script.py").write_text(ON_TORCHS_THREADS)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=100, check=False)
    assert done.stdout == "child 0\n", done.stderr
