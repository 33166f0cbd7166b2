"""Runs a function on the tensor route, and shows the program that it becomes."""

from collections import Counter

import numpy as np

import gradmend
from gradmend.compiler.backends import framework as tensor
from gradmend.compiler.backends.framework import dialect
from gradmend.compiler.backends.framework.plan import plan_for
from gradmend.compiler.frontend.tracing import capture_graph
from gradmend.compiler.ir.graph import Op
from tests.compiler import oracle


def normal(*shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape) for shape in shapes]


def lowered(function):
    return gradmend.differentiable(function, route="tensor")


def check(function, arrays, framework="torch", mode="eager"):
    return oracle.check(lowered(function), function, arrays, framework, mode)


def ops_of(function, arrays):
    """With an unknown batch size."""
    graph, _, sizes = capture_graph(function, *arrays)
    return list(dialect.all_ops(plan_for(graph, [None] * len(sizes)).program))


def counts(function, arrays):
    return Counter(op.name for op in ops_of(function, arrays))


def grades(function, arrays):
    graph, _, _ = capture_graph(function, *arrays)
    return [tensor.judge(node, graph).grade for node in graph.body if not isinstance(node, Op)]


def cases():
    """A list, and a decorator that adds a function to it."""
    found = []
    return found, lambda function: found.append(function) or function


def named(function):
    return function.__name__
