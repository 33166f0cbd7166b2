"""Jacobians with no framework, the memory of a long simulation, and what a staged graph pays to call a kernel.

Times are CPU times, so they count every thread.
"""

import os
import statistics
import sys
import time
import tracemalloc
from unittest import mock

import numpy as np
from rich.console import Console
from rich.table import Table

import gradmend
from benchmarks import kernels
from gradmend.compiler.transforms import checkpoints

ROUNDS, SECONDS_A_ROUND = 5, 0.1


def milliseconds(steps):
    """The median of each. They take turns, so that a change in the machine's load meets them all."""
    times = {name: [] for name in steps}
    for _ in range(ROUNDS):
        for name, step in steps.items():
            step()
            calls, start = 0, time.process_time()
            while (taken := time.process_time() - start) < SECONDS_A_ROUND:
                step()
                calls += 1
            times[name].append(1e3 * taken / calls)
    return {name: statistics.median(taken) for name, taken in times.items()}


def discharge(theta, rain, warmth):
    """A river's daily flow, from stores of snow, soil water and groundwater."""
    melt, thaw, capacity, shape, drying, leak, quick, slow, start, gain = theta
    snow, soil, upper, lower = 0.0, start * capacity, 0.0, 0.0
    flow = np.zeros(len(rain))
    for day in range(len(rain)):
        water = gain * rain[day]
        if warmth[day] < thaw:
            snow, water = snow + water, 0.0
        else:
            melted = min(snow, melt * (warmth[day] - thaw))
            snow, water = snow - melted, water + melted
        through = water * (soil / capacity) ** shape
        soil += water - through - drying * soil / capacity
        upper += through - (quick + leak) * upper
        lower += leak * upper - slow * lower
        flow[day] = quick * upper + slow * lower
    return flow


def jacobian_table():
    rng, theta = np.random.default_rng(0), np.array([2.5, 0.4, 160.0, 2.0, 3.0, 0.1, 0.3, 0.05, 0.5, 1.0])
    data = rng.exponential(3.0, 3650), 5 - 9 * np.cos(np.arange(3650) * 2 * np.pi / 365) + rng.normal(size=3650)

    def differences():
        here = discharge(theta, *data)
        return np.stack([(discharge(theta + step, *data) - here) / 1e-7 for step in 1e-7 * np.eye(10)], -1)

    def misfit(theta, *data):
        return ((discharge(theta, *data) - 2) ** 2).mean()

    jacobian, both, hessian = gradmend.jacobian(discharge), gradmend.value_and_grad(misfit), gradmend.hessian(misfit)
    if not np.allclose(jacobian(theta, *data), differences(), rtol=1e-3, atol=1e-3):
        raise SystemExit("the Jacobian is wrong")
    ms = milliseconds(
        {
            "Finite differences of plain Python": differences,
            "jacobian": lambda: jacobian(theta, *data),
            "The plain value alone": lambda: discharge(theta, *data),
            "value_and_grad of its misfit": lambda: both(theta, *data),
            "hessian of its misfit": lambda: hessian(theta, *data),
        }
    )
    table = Table("3,650 outputs of 10 parameters", "ms", "Speed-up over differences", title="No framework")
    for name, taken in ms.items():
        table.add_row(name, f"{taken:.2f}", f"{next(iter(ms.values())) / taken:.1f}x")
    return table


def evolve(x, steps):
    u = x.copy()
    for _ in range(steps):
        u[1:-1, 1:-1] += 0.1 * np.tanh(u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1])
    return (u * u).sum()


def _cost(function, x, steps):
    """Microseconds a step once its memory is at hand, and the peak in MiB."""
    tracemalloc.start()
    function(x, steps)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    start = time.process_time()
    function(x, steps)
    return 1e6 * (time.process_time() - start) / steps, peak / 2**20


def memory_table():
    x, rows = np.random.default_rng(0).normal(size=(64, 64)), {}
    gradmend.grad(evolve)(x, 20)
    rows["The value alone, 50,000 steps"] = _cost(gradmend.differentiable(evolve, route="native"), x, 50_000)
    rows["Value and gradient, 50,000 steps"] = _cost(gradmend.value_and_grad(evolve), x, 50_000)
    with mock.patch.object(checkpoints, "_LONG_RUN", sys.maxsize):
        rows["The same with no checkpoints, 4,000 steps"] = _cost(gradmend.value_and_grad(evolve), x, 4000)
    title = "A stencil on 32 KiB of state (targets: 256 MiB, and twice the time of a step with no checkpoints)"
    table = Table("Run", "µs a step", "Peak MiB", title=title)
    for name, (taken, peak) in rows.items():
        table.add_row(name, f"{taken:.1f}", f"{peak:.0f}")
    return table


def doubled(x):
    y = np.zeros(len(x), x.dtype)
    for i in range(len(x)):
        y[i] = x[i] + x[i]
    return y


def call_table():
    from gradmend.frameworks.jax import ffi
    from gradmend.frameworks.tensorflow import c_kernel

    table = Table("Kernel", "Framework", "As a C function", "As a callback", "Floor", title="µs a training step")
    tiny = doubled, [np.arange(64, dtype=np.float32)], np.ones(64, np.float32)
    l1, arrays = kernels.load("l1")
    for name, (kernel, *given) in {"64 additions": tiny, "l1": (l1, arrays, kernels.weights_for("l1", arrays))}.items():
        for framework, module in (("jax", ffi), ("tensorflow", c_kernel)):
            make, op = kernels.STEPS[framework], gradmend.differentiable(kernel, route="native")
            steps = {"direct": make(op, *given), "callback": make(op, *given)}
            steps["floor"] = (
                make(lambda x: x + x, *given) if kernel is doubled else kernels.machine_code_step("l1", 1)[0]
            )
            with mock.patch.object(module, "serves", return_value=False):
                steps["callback"]()
            table.add_row(name, framework, *(f"{1e3 * taken:.0f}" for taken in milliseconds(steps).values()))
    table.caption = "The floor is the framework's own addition, or the machine code called from Python."
    return table


def main():
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    for table in (jacobian_table, memory_table, call_table):
        Console(width=120).print(table())


if __name__ == "__main__":
    main()
