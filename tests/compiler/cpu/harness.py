"""Runs a NumPy function on the native route, with no framework."""

import math

import numpy as np

from gradmend.compiler.backends import cpu
from gradmend.compiler.backends.cpu import pipeline, program
from gradmend.compiler.backends.cpu.interface import Interface
from gradmend.compiler.backends.loops import products
from gradmend.compiler.backends.loops.reverse import preaccumulation, replays, sweep
from gradmend.compiler.backends.loops.schedule import columns, fission, overlaps, streams, strips, threads, vectors
from gradmend.compiler.backends.loops.schedule.plan import schedule
from gradmend.compiler.backends.loops.text import show
from gradmend.compiler.frontend import tracing
from tests.compiler.oracle import assert_right
from tests.frameworks.drivers import weights_for


def force_schedule(patch=setattr):
    """Every device of the schedule, even where the loops are too short to gain."""
    for name in ("_LEAST_PART", "_FOR_THREAD", "_FOR_BALANCE"):
        patch(threads, name, 1)
    for name in ("_LEAST_TILED", "_LEAST_REPEATED", "_SHORTEST_SPLIT", "_MERGING"):
        patch(vectors, name, 0)
    patch(vectors, "_MARGIN", 3)
    patch(vectors, "_LONG_CHAIN", 0)
    patch(threads, "_WHEN_AWAKE", 1)
    patch(preaccumulation, "_LEAST_WORK", 0)
    patch(sweep, "_LONG_TAPE", 0)
    patch(overlaps, "_FEWEST_VECTORS", 0)
    for name, value in (("_LEAST_SPARED", -math.inf), ("_MOST_LEFT", 2), ("_STEPS_AN_ELEMENT", math.inf)):
        patch(replays, name, value)
    patch(fission, "_STRIP", 8)
    patch(replays, "_LONG_ROW", 5)
    patch(replays, "_STRETCH", 20)
    patch(strips, "_SHORTEST_ROW", 0)
    patch(strips, "_STRIP", 17)
    patch(streams, "LEAST_STREAMED", 0)
    patch(streams, "_SHORTEST_ROW", 0)
    patch(program, "_FLOORS", (8,))
    patch(columns, "_STRIP", 4)
    patch(columns, "_LEAST_VOLUME", 0)
    patch(products, "_FEWEST_TERMS", 1)
    patch(products, "_SHORTEST_SIDE", 1)


def normal(*shapes, seed=0, dtype=np.float64):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape).astype(dtype) for shape in shapes]


def compiled(function, *arrays, batch=True):
    """The host function, and its inputs."""
    graph, given, sizes = tracing.capture_graph(function, *arrays, batch=batch)
    return cpu.compile_graph(graph), [*map(np.asarray, sizes), *given]


def run(kernel, inputs):
    outputs, pullback = kernel(inputs)
    gradients = pullback([weights_for(output.shape) for output in outputs])
    return outputs, [gradient for gradient in gradients if gradient is not None]


def value_and_gradient(function, *arrays):
    return run(*compiled(function, *arrays))


def check(function, *arrays):
    assert_right(function, arrays, *value_and_gradient(function, *arrays))


def single(array):
    return array.astype(np.float32) if array.dtype.kind == "f" else array


def scheduled(function, *arrays):
    """The forward and the backward pass as text, for a processor with 32 registers of 16 floats."""
    graph, _, _ = tracing.capture_graph(function, *map(single, arrays), batch=True)
    passes = pipeline.passes(Interface(graph))
    return [show(schedule(block, 16, 32)) for block in passes]
