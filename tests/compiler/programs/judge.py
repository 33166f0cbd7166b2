"""Compares a route with plain NumPy in value, and with finite differences in gradient."""

import hashlib
import itertools
import linecache
import math
import textwrap
from typing import NamedTuple

import numpy as np

import gradmend
from gradmend.compiler.errors import NotDifferentiableError, Unsupported
from tests.compiler.oracle import listing, plainly
from tests.compiler.programs.generate import HELPERS
from tests.frameworks.drivers import value_and_gradient, weighed

RIGHT, DECLINED, WRONG, FAILED = "right", "declined", "wrong", "failed"


class TooSlow(BaseException):
    """No `Exception`, which the compiler would take for the program's own error and go on."""


class Case(NamedTuple):
    """Inputs, with NumPy's outputs and the slope of their weighted sum along each input's direction."""

    arrays: list
    outputs: list
    directions: list
    slope: float


def compiled(source):
    source = f"{source}\n{HELPERS}"
    filename = f"<program {hashlib.sha1(source.encode()).hexdigest()[:12]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    scope = {"np": np, "math": math, "__name__": "program"}
    exec(compile(source, filename, "exec"), scope)
    return scope["program"]


def _case(function, rng, n, m, k):
    """None where finite differences cannot be trusted: at a kink or a jump, or where values explode."""
    arrays = [0.8 * rng.normal(size=shape) for shape in ((n, m), (m, k), (m,))]
    directions = [rng.normal(size=array.shape) for array in arrays]

    def moved(by):
        return weighed(plainly(function, [a + by * along for a, along in zip(arrays, directions, strict=True)]))

    try:
        outputs = plainly(function, arrays)
        if not all(np.all(np.abs(output) < 1e3) for output in outputs):
            return None
        here, above, below = weighed(outputs), moved(1e-6), moved(-1e-6)
    except (OverflowError, ValueError):
        return None
    slope = (above - below) / 2e-6
    is_smooth = abs(above - 2 * here + below) / 1e-6 < 1e-4 * (1 + abs(slope)) and abs(slope) < 1e5
    return Case(arrays, outputs, directions, slope) if is_smooth else None


def cases(function, seed, large=False):
    """Up to two, with different values and batch sizes. Some sizes pass a vector's width and divide nothing."""
    rng = np.random.default_rng(seed)
    if large:
        # Enough work for tiles and threads.
        return list(filter(None, [_case(function, rng, *rng.choice([17, 32, 33, 41, 67], 3))]))
    sizes = rng.choice([1, 2, 3, 4, 5], 3, p=[0.08, 0.3, 0.32, 0.2, 0.1])
    if rng.random() < 0.4:
        sizes[rng.integers(3)] = rng.choice([9, 11, 17])
    # A batch as long as another first axis makes a graph of its own, and one compile for each program is enough.
    batches = [sizes[0]] * 4 if sizes[0] == sizes[1] else [n for n in (sizes[0], 3, 2, 4) if n != sizes[1]]
    found = (_case(function, rng, n, *sizes[1:]) for n in batches)
    return list(itertools.islice(filter(None, found), 2))


def _fault(case, outputs, gradients):
    for place, (got, wanted) in enumerate(zip(outputs, case.outputs, strict=True)):
        if got.shape != wanted.shape or not np.allclose(got, wanted, rtol=1e-7, atol=1e-8):
            return f"result {place} differs"
    terms = [gradient * along for gradient, along in zip(gradients, case.directions, strict=True)]
    claimed, size = sum(map(np.sum, terms)), np.sqrt(sum(np.sum(term**2) for term in terms))
    return None if abs(claimed - case.slope) <= 1e-4 * (0.1 + size) else f"slope {claimed}, not {case.slope}"


def verdict(function, tried, route, framework="torch", mode="eager"):
    """One of the four verdicts, and what to say about it."""
    op = listing(gradmend.differentiable(function, route=None if route == "auto" else route))

    def connected(x, w, v):
        # A program may ignore an input, and the drivers want a gradient for each.
        first, *others = op(x, w, v)
        return [first + 0 * (x[0, 0] + w[0, 0] + v[0]), *others]

    for case in tried:
        shapes = f"x {case.arrays[0].shape}, w {case.arrays[1].shape}"
        try:
            fault = _fault(case, *value_and_gradient(framework, connected, case.arrays, mode))
        except (Unsupported, NotDifferentiableError) as refusal:
            return DECLINED if route in ("tensor", "native") else FAILED, str(refusal)
        except (Exception, TooSlow) as error:
            return FAILED, f"{type(error).__name__}: {textwrap.shorten(str(error), 200)} ({shapes})"
        if fault:
            return WRONG, f"{fault} ({shapes})"
    return RIGHT, ""
