"""Value plus gradient of the unchanged core kernels in float32, on each backend, beside their peers.

Also the time of a first call, and how time and memory grow with ten times the work.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from importlib import import_module

import numpy as np
from rich.console import Console
from rich.table import Table

import gradmend
from gradmend.compiler.backends import cpu
from gradmend.compiler.frontend import tracing

BACKENDS = ("tensorflow", "torch", "jax")
# The least speed, as a multiple of the peer's.
TARGETS = {"matmul": 1 / 1.2, "l1": 3, "maxplus": 3, "softdtw": 3, "biquad": 6}
ROUNDS, SECONDS_A_ROUND = 5, 0.12


def load(name):
    module = import_module(f"tests.kernels.core_{name}")
    return module.kernel, [np.float32(array) for array in module.inputs(np.random.default_rng(0), 3)]


def weights_for(name, arrays):
    rows = len(arrays[0])
    shape = {"softdtw": (rows,), "biquad": arrays[0].shape}.get(name, (rows, arrays[1].shape[-1]))
    return np.float32(np.random.default_rng(1).normal(size=shape))


def tensorflow_step(function, arrays, weights):
    import tensorflow as tf

    @tf.function(autograph=False)
    def step(weights, *tensors):
        with tf.GradientTape() as tape:
            tape.watch(tensors)
            out = function(*tensors)
        return out, *tape.gradient(out, tensors, output_gradients=weights)

    given = [tf.constant(array) for array in (weights, *arrays)]
    return lambda: step(*given)


def torch_step(function, arrays, weights):
    import torch

    tensors, seed = [torch.tensor(array, requires_grad=True) for array in arrays], torch.tensor(weights)

    def step():
        out = function(*tensors)
        return out.detach(), *torch.autograd.grad(out, tensors, seed)

    return step


def jax_step(function, arrays, weights):
    import jax

    @jax.jit
    def step(weights, *tensors):
        out, pullback = jax.vjp(function, *tensors)
        return out, *pullback(weights)

    given = [jax.numpy.asarray(array) for array in (weights, *arrays)]
    return lambda: jax.block_until_ready(step(*given))


STEPS = {"tensorflow": tensorflow_step, "torch": torch_step, "jax": jax_step}


def milliseconds(steps):
    """The median of each. They take turns, so that a change in the machine's load meets them all."""
    times = {name: [] for name in steps}
    for _ in range(ROUNDS):
        for name, step in steps.items():
            step()
            end = time.perf_counter() + SECONDS_A_ROUND
            while (start := time.perf_counter()) < end:
                step()
                times[name].append(time.perf_counter() - start)
    return {name: 1e3 * statistics.median(taken) for name, taken in times.items()}


def check(name, kernel, arrays, steps):
    """Every step gives the plain function's first row, and the same value and gradients as the others."""
    first_row = kernel(arrays[0][:1], arrays[1][:1] if name == "softdtw" else arrays[1])[0]
    results = {label: [np.asarray(part) for part in step()] for label, step in steps.items()}
    for label, parts in results.items():
        pairs = [(parts[0][0], first_row), *zip(parts, next(iter(results.values())), strict=True)]
        if not all(np.linalg.norm(got - wanted) <= 2e-3 * np.linalg.norm(wanted) for got, wanted in pairs):
            raise SystemExit(f"{name}: the result of {label} is wrong")


def speed_table():
    from benchmarks.jax_peers import PEERS

    table = Table(
        "Kernel", "Peer", "ms", *BACKENDS, "Target", title="Value plus gradient: ms, and speed-up over the peer"
    )
    for name, target in TARGETS.items():
        kernel, arrays = load(name)
        given = arrays, weights_for(name, arrays)
        steps = {backend: STEPS[backend](gradmend.differentiable(kernel), *given) for backend in BACKENDS}
        if name == "matmul":
            steps |= {f"{backend} matmul": STEPS[backend](lambda x, w: x @ w, *given) for backend in BACKENDS}
        steps |= {f"JAX {label}": jax_step(peer, *given) for label, peer in PEERS.get(name, {}).items()}
        check(name, kernel, arrays, steps)
        ms = milliseconds(steps)
        for place, peer in enumerate(label for label in steps if label not in BACKENDS):
            shown = [peer.startswith((backend, "JAX")) for backend in BACKENDS]
            cells = [f"{ms[b]:.2f} {ms[peer] / ms[b]:.2f}x" * show for b, show in zip(BACKENDS, shown, strict=True)]
            table.add_row(name, peer, f"{ms[peer]:.2f}", *cells, f"{target:.2g}x" * (place == 0 or name == "matmul"))
    return table


def first_calls():
    """Seconds for each kernel's first step under `tf.function`, tracing included."""
    tensorflow_step(lambda x: x, [np.ones(1, np.float32)], np.ones(1, np.float32))()
    seconds = {}
    for name in TARGETS:
        kernel, arrays = load(name)
        step = tensorflow_step(gradmend.differentiable(kernel), arrays, weights_for(name, arrays))
        start = time.perf_counter()
        step()
        seconds[name] = time.perf_counter() - start
    return seconds


def in_new_process(cache):
    environment = {**os.environ, "GRADMEND_CACHE_DIR": cache}
    command = [sys.executable, "-m", "benchmarks.kernels", "--first-calls"]
    return json.loads(subprocess.run(command, env=environment, capture_output=True, check=True).stdout.splitlines()[-1])


def machine_code_step(name, copies):
    """The generated code alone, on that many copies of the batch. Also its peak memory in MiB."""
    kernel, arrays = load(name)
    arrays = [np.concatenate([a] * copies) if n == 0 or name == "softdtw" else a for n, a in enumerate(arrays)]
    graph, arrays, sizes = tracing.capture_graph(kernel, *arrays, batch=True)
    function, weights = cpu.compile_graph(graph), weights_for(name, arrays)
    inputs = [*map(np.asarray, sizes), *arrays]

    def step():
        return function(inputs)[1]([weights])

    tracemalloc.start()
    step()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return step, peak / 2**20


def cost_table():
    with tempfile.TemporaryDirectory() as cache:
        cold, warm = in_new_process(cache), in_new_process(cache)
    columns = "First call, s", "From the cache, s", "Machine code, ms", "Ten times the batch", "MiB", "MiB, ten times"
    table = Table("Kernel", *columns, title="Compiling and scaling (targets: 10 s, 1 s, about 10x)")
    for name in TARGETS:
        cells = []
        if name != "matmul":
            (small, little), (large, much) = machine_code_step(name, 1), machine_code_step(name, 10)
            ms = milliseconds({1: small, 10: large})
            cells = [f"{ms[1]:.2f}", f"{ms[10] / ms[1]:.1f}x", f"{little:.1f}", f"{much:.1f}"]
        table.add_row(name, f"{cold[name]:.2f}", f"{warm[name]:.2f}", *cells)
    return table


def main():
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    for table in (speed_table, cost_table):
        Console(width=120).print(table())


if __name__ == "__main__":
    print(json.dumps(first_calls())) if "--first-calls" in sys.argv else main()
