"""`watch`, `assert_trainable` and `--steps` under PyTorch and JAX, and that watching changes nothing."""

import os
import re
import subprocess
import sys
import textwrap

import pytest

TORCH = """
import gradmend, numpy as np, torch
from torch import nn
torch.manual_seed(0)
x, y = torch.randn(16, 4), torch.randn(16, 1)
net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Tanh(), nn.Linear(8, 1))
nn.init.zeros_(net[4].weight)
optimizer = torch.optim.Adam(net.parameters())
def train(steps, after=lambda out: out):
    for step in range(steps):
        optimizer.zero_grad()
        ((after(net(x)) - y) ** 2).mean().backward()
        optimizer.step()
        print("step", step)
def weights():
    return [value.numpy().tobytes().hex() for value in net.state_dict().values()]
"""
JAX = """
import functools, gradmend, jax, jax.numpy as jnp, numpy as np
jax.config.update("jax_disable_most_optimizations", False)  # fusion is what could change the bits
x, y = np.random.default_rng(0).normal(size=(2, 16, 4)).astype("float32")
params = {"w": x[:4], "v": np.zeros((4, 4), "float32")}
def apply(params, x):
    return jnp.tanh(x @ params["w"]) @ params["v"]
@functools.partial(jax.jit, static_argnums=1)
def update(params, after):
    slopes = jax.grad(lambda p: jnp.mean((after(apply(p, x)) - y) ** 2))(params)
    return jax.tree.map(lambda p, slope: p - 0.1 * slope, params, slopes)
def train(steps, after=jnp.positive):
    global params
    for step in range(steps):
        params = update(params, after)
        print("step", step)
def weights():
    return [np.asarray(leaf).tobytes().hex() for leaf in params.values()]
"""
KERAS = """
import gradmend, keras, numpy as np
keras.utils.set_random_seed(0)
x, y = np.random.randn(16, 4).astype("float32"), np.random.randn(16, 1).astype("float32")
def model(activation):
    layers = keras.layers
    hidden = [layers.Dense(3, activation, name="hidden"), layers.BatchNormalization(), layers.Dropout(0.3)]
    made = keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(1)])
    made.compile("sgd", "mse")
    return made
"""
LOOPS = pytest.mark.parametrize(("framework", "prelude"), [("torch", TORCH), ("jax", JAX)], ids=["torch", "jax"])
HOOKED = {
    "torch": "[torch.autograd._engine_run_backward, vars(nn.Parameter)['__new__'], torch.optim.Optimizer.__init__,"
    " vars(torch.autograd.Function)['apply'], torch._C._len_torch_function_stack(), torch.overrides._push_mode]",
    "jax": "[jax._src.api.vjp, jax._src.pjit._run_python_pjit, jax._src.api._post_hook_state.value,"
    " jax._src.interpreters.ad.LinearizeTrace.process_primitive]",
}


@pytest.fixture
def plain(servers, tmp_path):
    """Runs a script that makes its own assertions."""

    def run(framework, prelude, body):
        result = servers(framework).run(tmp_path, prelude + textwrap.dedent(body), watched=False)
        assert result.status == 0, result.stderr
        assert "gradmend: warning" not in result.stderr

    return run


@LOOPS
def test_weights_are_bit_identical(servers, tmp_path, framework, prelude):
    text = prelude + "train(400)\nprint(weights())\n"
    watched, unwatched = (servers(framework).run(tmp_path, text, watched=flag) for flag in (True, False))
    assert watched.stdout == unwatched.stdout
    assert (watched.status, watched.report["steps"]) == (0, 400)


@pytest.mark.parametrize(
    ("framework", "text"),
    [
        ("torch", TORCH + "train(140)\nx[0, 0] = np.nan\ntrain(3)"),
        ("jax", JAX + "train(100)\nparams['w'] = params['w'] * np.nan\ntrain(3)"),
        ("jax", JAX + "for n in range(45):\n    jax.grad(lambda w: (w * (np.nan if n > 40 else 1)).sum())(x)"),
    ],
    ids=["torch", "jit", "eager jax"],
)
def test_nan_after_the_last_sampled_step_gets_no_all_clear(servers, tmp_path, framework, text):
    result = servers(framework).run(tmp_path, text)
    assert (result.status, result.report["complete"]) == (3, False)
    assert "NaN after the last step that was checked" in result.stderr


@LOOPS
def test_steps_option_stops_the_script(servers, tmp_path, framework, prelude):
    result = servers(framework).run(tmp_path, prelude + "train(50)\n", "--steps", "3")
    assert result.stdout.split("\n") == ["step 0", "step 1", "step 2", ""]
    assert result.status == 0


@LOOPS
def test_watch_sees_a_step_that_ran_before_it_and_leaves_no_hook(plain, framework, prelude):
    body = f"""
    def whole(out):
        return out.round()
    train(2, whole)
    before = {HOOKED[framework]}
    for _ in range(2):
        with gradmend.watch() as report:
            train(2, whole)
        assert [(f.cause, f.position.function) for f in report.findings] == [("discrete-op", "whole")], report
        assert before == {HOOKED[framework]}
    train(2, whole)
    assert report.steps == 2
    """
    plain(framework, prelude, body)


def test_assert_trainable_on_a_module(plain):
    body = """
    import pytest
    net.eval()
    before, state = weights(), torch.get_rng_state()
    gradmend.assert_trainable(net, x)
    gradmend.assert_trainable(net, x.numpy(), y.numpy(), loss=nn.MSELoss())
    assert weights() == before and torch.equal(state, torch.get_rng_state())
    assert not net[1].training and all(p.grad is None for p in net.parameters())
    class Stopped(nn.Module):
        def forward(self, values):
            return values.detach()
    with pytest.raises(AssertionError, match=r"stop-gradient.*0.weight"):
        gradmend.assert_trainable(nn.Sequential(nn.Linear(4, 2), Stopped(), nn.Linear(2, 1)), x)
    with pytest.raises(AssertionError, match="discrete-op"):
        gradmend.assert_trainable(net, x, y, loss=lambda truth, out: (out.argmax(1) - truth) ** 2)
    with pytest.raises(AssertionError, match="no trainable parameters"):
        gradmend.assert_trainable(net.requires_grad_(False), x)
    """
    plain("torch", TORCH, body)


def test_assert_trainable_on_a_callable_tree(plain):
    body = """
    import pytest
    params = jax.tree.map(jnp.asarray, params)
    gradmend.assert_trainable(jax.tree_util.Partial(apply, params), x)
    with pytest.raises(AssertionError, match=r"discrete-op.*\\['w'\\]"):
        gradmend.assert_trainable(jax.tree_util.Partial(apply, params), x, y, loss=lambda y, out: jnp.round(out) - y)
    with pytest.raises(TypeError):
        gradmend.assert_trainable(apply, x)
    """
    plain("jax", JAX, body)


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_assert_trainable_on_a_keras_model(plain, framework):
    body = """
    import pytest
    healthy = model("tanh")
    before = [variable.numpy() for variable in healthy.variables]
    gradmend.assert_trainable(healthy, x, y)
    assert all(np.array_equal(value, variable.numpy()) for value, variable in zip(before, healthy.variables))
    with pytest.raises(AssertionError, match=r"discrete-op.*hidden/kernel"):
        gradmend.assert_trainable(model(lambda values: keras.ops.round(values)), x, y)
    """
    plain(framework, KERAS, body)


@LOOPS
def test_a_fault_in_the_recorder_leaves_training_alone(servers, tmp_path, framework, prelude):
    sabotage = "import gradmend.diagnose.flow as flow\nflow.Node.__init__ = None\n"
    text = prelude + "train(5)\nprint(weights())\n"
    watched = servers(framework).run(tmp_path, sabotage + text)
    assert watched.stdout == servers(framework).run(tmp_path, text, watched=False).stdout
    assert watched.stderr.count("gradmend: warning") == 1
    assert not watched.report["complete"]


@pytest.mark.parametrize("framework", ["torch", "jax"])
@pytest.mark.slow
def test_keras_is_hooked_when_it_is_the_one_that_imports_the_framework(tmp_path, framework):
    (tmp_path / "train.py").write_text(KERAS + "model(keras.ops.round).train_on_batch(x, y)\n")
    command = [sys.executable, "-m", "gradmend", "run", "train.py"]
    environment = {**os.environ, "KERAS_BACKEND": framework}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
    assert re.search(r"error\[discrete-op\].*hidden/kernel and .*hidden/bias", result.stderr), result.stderr
    assert "gradmend: warning" not in result.stderr


def test_jit_regains_its_fast_dispatch(servers, tmp_path):
    body = """
    import sys
    train(40)
    slow = []
    sys.setprofile(lambda frame, event, _: event == "call" and frame.f_code.co_name == "cache_miss" and slow.append(1))
    train(600)
    sys.setprofile(None)
    assert 1 <= len(slow) <= 6, len(slow)
    """
    result = servers("jax").run(tmp_path, JAX + textwrap.dedent(body))
    assert result.status == 0, result.stderr


def test_each_process_of_a_data_parallel_run_reports_a_cut_once(plain):
    body = """
    import multiprocessing, os
    def rank(number):
        store = f"file://{os.getcwd()}/store"
        torch.distributed.init_process_group("gloo", init_method=store, rank=number, world_size=2)
        global net
        net = nn.parallel.DistributedDataParallel(net)
        with gradmend.watch() as healthy:
            train(4)
        with gradmend.watch() as broken:
            train(4, torch.round)
        assert (healthy.findings, healthy.steps) == ([], 4)
        assert [finding.cause for finding in broken.findings] == ["discrete-op"]
    ranks = [multiprocessing.get_context("fork").Process(target=rank, args=(number,)) for number in range(2)]
    [process.start() for process in ranks]
    [process.join() for process in ranks]
    assert [process.exitcode for process in ranks] == [0, 0]
    """
    plain("torch", TORCH, body)


@LOOPS
def test_memory_is_flat(servers, tmp_path, framework, prelude):
    body = """
    import gc
    sizes = []
    for _ in range(3):
        train(600)
        gc.collect()
        sizes.append(len(gc.get_objects()))
    assert sizes[2] - sizes[1] < 300, sizes
    """
    result = servers(framework).run(tmp_path, prelude + textwrap.dedent(body))
    assert result.status == 0, result.stderr
