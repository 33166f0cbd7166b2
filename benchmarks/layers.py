"""The layers against Keras's own, and the lookup table against two `tf.gather` versions under XLA.

Each row is the value and both gradients of one layer, on TensorFlow.
"""

import os
import time
import tracemalloc

import keras
import numpy as np
import tensorflow as tf
from rich.console import Console
from rich.table import Table

import gradmend

RNG = np.random.default_rng(0)
BYTES = np.arange(256)
ROWS, TERMS, UNITS = 128, 784, 256


def three_loops(a, b):
    out = np.zeros((a.shape[0], b.shape[1]))
    for i in range(a.shape[0]):
        for j in range(b.shape[1]):
            for k in range(a.shape[1]):
                out[i, j] += a[i, k] * b[k, j]
    return out


def tables():
    bits, column = (BYTES[:, None] >> np.arange(8)) & 1, np.add.outer(np.arange(8), np.arange(8))
    return {
        "full rank": np.outer(BYTES, BYTES) + RNG.integers(0, 256, (256, 256)),
        "rank 8": bits @ ((column >= 8) << column) @ bits.T,
    }


def broadcast_gather(table, a, b):
    return tf.reduce_sum(tf.gather(table, 256 * a[:, :, None] + b[None]), axis=1)


def gather_over_k(table, a, b):
    def add(k, sums):
        return k + 1, sums + tf.gather(table, 256 * a[:, k, None] + b[None, k])

    return tf.while_loop(lambda k, _: k < TERMS, add, (0, tf.zeros((ROWS, UNITS), table.dtype)))[1]


class GatherDense(keras.layers.Dense):
    """The table layer as it is written by hand: quantise, look up, correct the offsets, pass the gradient through."""

    def __init__(self, table, look_up):
        super().__init__(UNITS)
        self.table, self.look_up = tf.constant(table.ravel(), tf.int32), look_up

    def call(self, x):
        (a, step_a, zero_a), (b, step_b, zero_b) = self.quantised(x), self.quantised(self.kernel)
        offsets = zero_b * tf.reduce_sum(a, 1, keepdims=True) + zero_a * tf.reduce_sum(b, 0) - TERMS * zero_a * zero_b
        value = tf.cast(self.look_up(self.table, a, b) - offsets, tf.float32) * step_a * step_b

        @tf.custom_gradient
        def as_a_product(x, kernel):
            return value, lambda up: (tf.matmul(up, kernel, transpose_b=True), tf.matmul(x, up, transpose_a=True))

        return as_a_product(x, tf.convert_to_tensor(self.kernel)) + self.bias

    def quantised(self, x):
        x = tf.stop_gradient(x)
        low, high = tf.minimum(tf.reduce_min(x), 0), tf.maximum(tf.reduce_max(x), 0)
        step = (high - low) / 255
        zero = tf.round(-low / step)
        return tf.cast(tf.clip_by_value(tf.round(x / step) + zero, 0, 255), tf.int32), step, tf.cast(zero, tf.int32)


def step_of(layer, x, weights, jit_compile=False):
    layer.build(x.shape)
    layer.set_weights(weights)
    x = tf.constant(x)

    @tf.function(jit_compile=jit_compile, autograph=False)
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x)
            loss = tf.reduce_sum(y * y)
        return y, *tape.gradient(loss, [x, layer.kernel])

    return lambda: [result.numpy() for result in step(x)]


def peak_rise(step):
    """In MiB: the most that TensorFlow held at once, plus the most that NumPy did."""
    tf.config.experimental.reset_memory_stats("CPU:0")
    before = tf.config.experimental.get_memory_info("CPU:0")["current"]
    tracemalloc.start()
    step()
    on_host = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    peak = tf.config.experimental.get_memory_info("CPU:0")["peak"]
    return f"{(peak - before + on_host) / 2**20:.0f}" if peak else "n/a"


def compare(table, title, steps, repeats=15):
    """Checks that all steps agree with the first, and adds their median times. They take turns, to share any noise."""
    expected, times = next(iter(steps.values()))(), {name: [] for name in steps}
    for name, step in steps.items():
        for got, wanted in zip(step(), expected, strict=True):
            np.testing.assert_allclose(got, wanted, atol=2e-3 * np.abs(wanted).max(), err_msg=name)
    for _ in range(repeats):
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            times[name].append(time.perf_counter() - start)
    medians = {name: 1000 * np.median(taken) for name, taken in times.items()}
    first = next(iter(medians.values()))
    for name, median in medians.items():
        table.add_row(title, name, f"{median:.2f}", f"{median / first:.2f}", peak_rise(steps[name]))
        title = ""
    table.add_section()


def normal(*shape):
    return np.float32(RNG.normal(size=shape))


def main():
    # TensorFlow counts host memory only with this allocator, which is its default on few processors.
    os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"
    table = Table("Work", "Layer", "ms", "Time / first", "MiB", title="Layers: value and gradients")
    x, weights = normal(ROWS, TERMS), [normal(TERMS, UNITS), normal(UNITS)]
    own, loops = keras.layers.Dense(UNITS), gradmend.layers.Dense(UNITS, matmul=three_loops)
    compare(table, "Dense 128x784x256", {"Keras": step_of(own, x, weights), "three loops": step_of(loops, x, weights)})
    images, filters = normal(32, 28, 28, 16), [normal(3, 3, 16, 32), normal(32)]
    own, loops = keras.layers.Conv2D(32, 3), gradmend.layers.Conv2D(32, 3, matmul=three_loops)
    steps = {"Keras": step_of(own, images, filters), "three loops": step_of(loops, images, filters)}
    # Not known for a true product, so this one unrolls its patches as any other arithmetic does.
    unrolled = gradmend.layers.Conv2D(32, 3, matmul=lambda a, b: three_loops(a, 2 * b) / 2)
    compare(table, "Conv2D 3x3, 32x28x28, 16 to 32", steps | {"unrolled": step_of(unrolled, images, filters)})
    for name, products in tables().items():
        multiplier = gradmend.layers.LookupTable(products, signed=False)
        steps = {
            "LookupTable": step_of(gradmend.layers.Dense(UNITS, multiply=multiplier), x, weights),
            "LookupTable, XLA": step_of(
                gradmend.layers.Dense(UNITS, multiply=multiplier), x, weights, jit_compile=True
            ),
            "tf.gather, broadcast": step_of(GatherDense(products, broadcast_gather), x, weights, jit_compile=True),
            "tf.gather, loop over k": step_of(GatherDense(products, gather_over_k), x, weights, jit_compile=True),
        }
        compare(table, f"Table of {name}, 128x784x256", steps)
    Console().print(table)


if __name__ == "__main__":
    main()
