"""Compares an op with the undecorated program in value and effects, and with finite differences in gradient."""

import hashlib
import io
import itertools
import linecache
import math
import textwrap
from contextlib import redirect_stdout
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

import gradmend
from gradmend import frameworks
from gradmend.compiler.errors import NotDifferentiableError, Unsupported
from tests.compiler.oracle import flattened
from tests.compiler.programs import transforms
from tests.compiler.programs.generate import HELPERS
from tests.frameworks.drivers import imported, value_and_gradient, weighed

RIGHT, DECLINED, WRONG, FAILED = "right", "declined", "wrong", "failed"


class TooSlow(BaseException):
    """No `Exception`, which the compiler would take for the program's own error and go on."""


class Case(NamedTuple):
    """Inputs, with what the program gives and does, and the slope of the weighted outputs along the directions."""

    arrays: list
    outputs: list
    effects: tuple
    directions: list
    slope: float


def compiled(source, framework=None, is_smooth=False):
    """A program for a framework's tensors has that framework among its globals. A smooth one never rounds."""
    text = f"{source}\n{HELPERS}"
    filename = f"<program {hashlib.sha1(text.encode()).hexdigest()[:12]}>"
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    scope = {"np": np, "math": math, "__name__": "program"}
    scope["single"], scope["half"] = (np.float64, np.float64) if is_smooth else (np.float32, np.float16)
    if framework is not None:
        scope[framework] = module = imported(framework)
        scope["jnp"] = getattr(module, "numpy", None)
    exec(compile(text, filename, "exec"), scope)
    scope["program"].source, scope["program"].framework = source, framework
    return scope["program"]


class Run:
    """One call in fresh surroundings. What it leaves in `box` counts among its outputs."""

    def __init__(self, function, called=None):
        self.function, self.called = function, called or function

    def __call__(self, x, w, v):
        if self.function.__code__.co_argcount == 3:
            return flattened(self.called(x, w, v))
        x, w, v = x * 1, w * 1, v * 1
        self.box = SimpleNamespace(total=w[0, 0] * 0.5, h=v * 0.5, calls=0, rng=self.rng)
        results = flattened(self.called(x, w, v, self.box, 0.37, 3))
        # An immutable tensor that is written to is copied, and the program then returns it.
        written = results[-1] if self.hides_writes and self.function.source.endswith(" v,\n") else v
        total = self.box.total
        if frameworks.owner(total) == "tensorflow":  # It adds no double to a float32.
            total = imported("tensorflow").cast(total, w.dtype)
        return [*results, total + 0 * w[0, 0], self.box.h, written]

    def watched(self, action, hides_writes=False):
        """What `action` gives, and what the call printed, counted and left of the generators."""
        self.rng, self.box, self.hides_writes = np.random.default_rng(1), SimpleNamespace(calls=0), hides_writes
        np.random.seed(1)
        with redirect_stdout(io.StringIO()) as printed, np.errstate(all="ignore"):
            result = action(self)
        return result, (printed.getvalue(), int(self.box.calls), self.rng.random(), np.random.rand())


def _undecorated(function, arrays):
    def call(run):
        return [
            np.asarray(out).copy() for out in run(*(transforms.tensor(function.framework, each) for each in arrays))
        ]

    return Run(function).watched(call)


def _tolerances(function, dtype):
    """For the values and for the slope."""
    if "low = v.astype(half)" in function.source:
        return 5e-3, 3e-2
    is_single = dtype == np.float32 or "astype(single)" in function.source
    return 1e-4 if is_single else 1e-9, 3e-2 if "half" in function.source else 2e-3 if is_single else 1e-4


def _case(function, smooth, rng, dtype, n, m, k):
    """None where finite differences cannot be trusted: at a kink or a jump, or where values explode."""
    arrays = [(0.8 * rng.normal(size=shape)).astype(dtype) for shape in ((n, m), (m, k), (m,))]
    directions = [rng.normal(size=array.shape) for array in arrays]
    try:
        outputs, effects = _undecorated(function, arrays)
        if not all(np.all(np.abs(output) < 1e3) for output in outputs):
            return None
        near = [
            _undecorated(smooth, [a + by * along for a, along in zip(arrays, directions, strict=True)])[0]
            for by in (0, 1e-6, -1e-6)
        ]
    except (OverflowError, ValueError):
        return None
    here, above, below = map(weighed, near)
    slope = (above - below) / 2e-6
    is_smooth = abs(above - 2 * here + below) / 1e-6 < 1e-4 * (1 + abs(slope)) and abs(slope) < 1e5
    # Rounding must not have changed the path.
    is_steady = _differing(outputs, near[0], _tolerances(function, dtype)[1] / 20) is None
    return Case(arrays, outputs, effects, directions, slope) if is_smooth and is_steady else None


def cases(function, seed, large=False, dtype=np.float64, count=2):
    """With different values and batch sizes. Some sizes pass a vector's width and divide nothing."""
    rng = np.random.default_rng(seed)
    smooth = compiled(function.source.replace(".float()", ".double()"), function.framework, is_smooth=True)
    if large:
        # Enough work for tiles and threads.
        shapes = [rng.choice([17, 32, 33, 41, 67], 3)]
    elif function.framework is not None:
        # JAX compiles each operation for each shape.
        shapes = [(3, 4, 2)] * 4
    else:
        sizes = rng.choice([1, 2, 3, 4, 5], 3, p=[0.08, 0.3, 0.32, 0.2, 0.1])
        if rng.random() < 0.4:
            sizes[rng.integers(3)] = rng.choice([9, 11, 17])
        # A batch as long as another first axis makes a graph of its own, and one compile for each program is enough.
        batches = [sizes[0]] * 4 if sizes[0] == sizes[1] else [n for n in (sizes[0], 3, 2, 4) if n != sizes[1]]
        shapes = [(n, *sizes[1:]) for n in batches]
    found = (_case(function, smooth, rng, dtype, *shape) for shape in shapes)
    return list(itertools.islice(filter(None, found), count))


def _differing(outputs, wanted, tolerance):
    for place, (got, each) in enumerate(zip(outputs, wanted, strict=True)):
        if got.shape != each.shape or not np.allclose(got, each, rtol=tolerance, atol=tolerance):
            return place
    return None


def _fault(function, op, case, framework, mode):
    def connected(run):
        def call(x, w, v):
            # A program may ignore an input, and the drivers want a gradient for each.
            first, *others = run(x, w, v)
            return [first + 0 * (x[0, 0] + w[0, 0] + v[0]), *others]

        if mode in transforms.MODES:
            return transforms.MODES[mode](framework, call, case)
        return value_and_gradient(framework, call, case.arrays, mode)

    (outputs, gradients), effects = Run(function, op).watched(connected, framework != "torch")
    close, steep = _tolerances(function, case.arrays[0].dtype)
    if (place := _differing(outputs, case.outputs, close)) is not None:
        return f"result {place} differs"
    if effects != case.effects:
        return f"the effects are {effects}, not {case.effects}"
    terms = [gradient * along for gradient, along in zip(gradients, case.directions, strict=True)]
    claimed, size = sum(map(np.sum, terms)), np.sqrt(sum(np.sum(term**2) for term in terms))
    return None if abs(claimed - case.slope) <= steep * (0.1 + size) else f"slope {claimed}, not {case.slope}"


def verdict(function, tried, route, framework="torch", mode="eager"):
    """One of the four verdicts, and what to say about it."""
    # Importing a framework draws from NumPy's generator.
    imported(framework)
    is_undecided = function.framework is not None and ".tanh(x)" not in function.source
    op = gradmend.differentiable(function, route=None if route == "auto" else route)
    for case in tried:
        shapes = f"x {case.arrays[0].shape}, w {case.arrays[1].shape}, {case.arrays[0].dtype}"
        try:
            fault = _fault(function, op, case, framework, mode)
        except (Unsupported, NotDifferentiableError) as refusal:
            may_decline = route in ("tensor", "native") or mode in transforms.MAY_DECLINE
            return DECLINED if may_decline or (is_undecided and "arrays=" in str(refusal)) else FAILED, str(refusal)
        except transforms.Inconsistent as error:
            fault = str(error)
        except (Exception, TooSlow) as error:
            if is_undecided and function.framework == "jax" and "out of bounds" in str(error):
                return DECLINED, str(error)
            return FAILED, f"{type(error).__name__}: {textwrap.shorten(str(error), 200)} ({shapes})"
        if fault:
            return WRONG, f"{fault} ({shapes})"
    return RIGHT, ""
