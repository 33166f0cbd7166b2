"""NPBench's unchanged NumPy kernels beside its JAX ports: value plus gradient in float64, at the size "S".

    python -m benchmarks.npbench CHECKOUT [KERNEL ...]

CHECKOUT is a clone of https://github.com/spcl/npbench. A run of all kernels redraws docs/images/npbench.svg.
Under `taskset -c 0` it counts CPU time, which other programs disturb less.
"""

import json
import runpy
import statistics
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import jax
import matplotlib.pyplot as plt
import numpy as np
import torch

import gradmend
from gradmend.compiler.backends.cpu.availability import thread_count

CHART = Path(__file__).parents[1] / "docs" / "images" / "npbench.svg"
CLOCK = time.process_time if thread_count() == 1 else time.perf_counter


def listed(result):
    return [] if result is None else list(result) if isinstance(result, tuple) else [result]


def is_inexact(value):
    return isinstance(value, np.ndarray) and value.dtype.kind in "fc"


def agree(got, wanted):
    return np.shape(got) == np.shape(wanted) and np.linalg.norm(got - wanted) <= 1e-4 * np.linalg.norm(wanted)


class Case:
    """The loss is a fixed random projection of the results, and of the arguments that the kernel writes to."""

    def __init__(self, path):
        info = json.loads(path.read_text())["benchmark"]
        stem = path.parents[1] / "npbench" / "benchmarks" / info["relative_path"] / info["module_name"]
        self.load = lambda suffix, name=info["func_name"]: runpy.run_path(f"{stem}{suffix}.py")[name]
        self.has_port, data = Path(f"{stem}_jax.py").exists(), info["parameters"]["S"]
        if init := info.get("init"):
            made = self.load("", init["func_name"])(*(data[key] for key in init["input_args"]))
            data |= zip(init["output_args"], listed(made), strict=True)
        given = [data[key] for key in info["input_args"]]
        self.args = [np.asarray(a, np.result_type(a, np.float64)) if is_inexact(a) else a for a in given]
        self.sources = [place for place, each in enumerate(self.args) if is_inexact(each)]
        kernel, after = self.load("_numpy"), [np.copy(a) if isinstance(a, np.ndarray) else a for a in self.args]
        kept = {info["input_args"].index(key) for key in info["output_args"]}
        if self.sources and kernel(*after) is None:
            kept |= {place for place in self.sources if (after[place] != self.args[place]).any()}
        arrays, kept = [place for place, each in enumerate(given) if isinstance(each, np.ndarray)], sorted(kept)

        def function(*args):
            copies = [each.copy() if place in arrays else each for place, each in enumerate(args)]
            return listed(kernel(*copies)) + [copies[place] for place in kept]

        self.function, rng = function, np.random.default_rng(0)
        self.wanted = list(map(np.asarray, function(*self.args))) if self.sources else []
        self.weights = {n: rng.normal(size=x.shape).astype(x.dtype) for n, x in enumerate(self.wanted) if is_inexact(x)}

    def torch_step(self):
        args = [torch.tensor(a, requires_grad=is_inexact(a)) if isinstance(a, np.ndarray) else a for a in self.args]
        op, sources = gradmend.differentiable(self.function), [args[place] for place in self.sources]
        weights = {place: torch.as_tensor(each).ravel() for place, each in self.weights.items()}

        def step():
            outputs = op(*args)
            loss = sum(torch.vdot(each, outputs[place].ravel()).real for place, each in weights.items())
            return outputs, torch.autograd.grad(loss, sources, materialize_grads=True)

        return step

    def jax_step(self):
        """None if the port gives other values."""
        port = self.load("_jax")
        # Without its own `jit` the step counts are static, as reverse mode needs.
        port = getattr(port, "__wrapped__", port)
        port.__globals__["jnp"] = SimpleNamespace(**vars(jax.numpy) | {"float32": np.float64})
        args = [jax.numpy.asarray(each) if isinstance(each, np.ndarray) else each for each in self.args]

        def outputs(sources):
            return listed(port(*(sources.get(place, each) for place, each in enumerate(args))))

        def loss(sources, weights):
            results = outputs(sources)
            return sum(jax.numpy.vdot(each, results[place]).real for place, each in weights.items())

        sources, compiled = {place: args[place] for place in self.sources}, jax.jit(jax.value_and_grad(loss))
        weights = {
            place: jax.numpy.asarray(each)
            for place, result in enumerate(jax.jit(outputs)(sources))
            for n, each in self.weights.items()
            if agree(result, self.wanted[n])
        }
        return (lambda: jax.block_until_ready(compiled(sources, weights))) if weights else None


def least_seconds(step):
    """Of at least three calls, over a third of a second."""
    times = []
    while len(times) < 3 or sum(times) < 1 / 3:
        start = CLOCK()
        step()
        times.append(CLOCK() - start)
    return min(times)


def measured(case):
    """Seconds for the first call, for a later one, and for the port if it has a gradient."""
    step, start = case.torch_step(), CLOCK()
    outputs, _ = step()
    first = CLOCK() - start
    assert all(map(agree, (torch.as_tensor(each).numpy(force=True) for each in outputs), case.wanted))
    ours = least_seconds(step)
    try:
        peer = case.jax_step() if case.has_port else None
        return first, ours, peer and least_seconds(peer)
    except ValueError as refusal:
        if "Reverse-mode" not in str(refusal):
            raise
        return first, ours, None


def draw(speedups):
    names = sorted(speedups, key=speedups.get, reverse=True)
    ratios = np.array([speedups[name] for name in names])
    with plt.rc_context({"svg.fonttype": "none", "svg.hashsalt": "gradmend", "font.size": 8}):
        figure, axes = plt.subplots(figsize=(8, 3.6), layout="constrained")
        axes.bar(names, ratios - 1, bottom=1, color=np.where(ratios >= 1, "#2b6cb0", "#c05621"))
        axes.axhline(1, color="black", linewidth=0.6)
        axes.set(yscale="log", ylabel="Times as fast as the JAX port", xmargin=0.01)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.tick_params("x", rotation=90, length=0)
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(CHART, metadata={"Date": None})


def compare(checkout, *names):
    jax.config.update("jax_enable_x64", True)
    speedups = {}
    for path in sorted(Path(checkout).glob("bench_info/*.json")):
        if (not names or path.stem in names) and (case := Case(path)).sources:
            first, ours, peer = measured(case)
            speedups |= {path.stem: peer / ours} if peer else {}
            versus = f"{peer / ours:8.2f}x the port's speed" if peer else ""
            print(f"{path.stem:26}first call {first:4.1f} s {1e3 * ours:9.2f} ms{versus}", flush=True)
    print(f"Geometric mean of {len(speedups)}: {statistics.geometric_mean(speedups.values()):.2f}x")
    if not names:
        draw(speedups)


if __name__ == "__main__":
    compare(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
