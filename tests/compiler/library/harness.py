"""Runs one-line cases of library calls, on both engines, against the real library and finite differences.

A case is statements separated by `;`, of which the last is the result. Its arguments are the names from `ARRAYS` that
it mentions. A leading `!` marks one that needs values, so that only the recorded route can run it. A leading `~`
marks one whose precision the real library picks erratically, where ours is at least as wide.
"""

import ast
import itertools
import linecache
import warnings

import numpy as np
import pytest

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.tracing import Facts, Request, capture, capture_graph
from tests.compiler.python.helper import value_and_gradient, weights_like
from tests.compiler.reference import evaluate

_rng = np.random.default_rng(7)
_square = _rng.normal(size=(4, 4))
ARRAYS = {
    "c": np.array(0.7),
    "k": _rng.normal(size=3),
    "q": _rng.normal(size=4) * [-1, 1, -1, -1],
    "v": _rng.normal(size=6),
    "w": _rng.normal(size=6),
    "p": _rng.uniform(0.1, 0.9, 6),
    "r": _rng.uniform(0.1, 0.9, 6),
    "sig": _rng.normal(size=70),
    "m": _rng.normal(size=(4, 5)),
    "n": _rng.normal(size=(4, 5)),
    "s": _rng.normal(size=(4, 4)),
    "spd": _square @ _square.T + np.eye(4),
    "img": _rng.normal(size=(7, 8)),
    "t": _rng.normal(size=(3, 4, 5)),
    "i": np.array([4, 0, 2, 2, 5, 1]),
    "j": np.array([3, -1, 7, 2, -6, 1]),
    "lab": np.array([2, 0, 4, 2]),
}
HEADER = """
import cmath, math, statistics
import numpy as np
from numpy import linalg as la
from numpy.lib.stride_tricks import as_strided, sliding_window_view

def parts(result):
    if isinstance(result, (tuple, list)):
        return [part for each in result for part in parts(each)]
    result = np.asarray(result)
    return [result.real, result.imag] if result.dtype.kind == "c" else [result]
"""
_numbers = itertools.count()


def cases(table, **options):
    """Each line of `table`, once for every combination of the `{options}` that it mentions.

    Of many combinations, every other one is left to the slow tests.
    """
    lines = []
    for line in filter(None, map(str.strip, table.splitlines())):
        used = [name for name in options if f"{{{name}}}" in line]
        combinations = list(itertools.product(*(options[name] for name in used)))
        for number, values in enumerate(combinations):
            text = line
            for name, value in zip(used, values, strict=True):
                text = text.replace(f"{{{name}}}", str(value))
            lines.append(pytest.param(text, marks=[pytest.mark.slow] * (len(combinations) > 3 and number % 2)))
    return pytest.mark.parametrize("case", lines, ids=lambda line: line[:90])


def function_of(case, imports=""):
    """The case as a function with source text, and its arguments."""
    *steps, result = (step.strip() for step in case.lstrip("!~").split(";"))
    mentioned = {node.id for node in ast.walk(ast.parse(case.lstrip("!~").strip())) if isinstance(node, ast.Name)}
    names = [name for name in ARRAYS if name in mentioned]
    body = "".join(f"    {step}\n" for step in steps)
    source = f"{imports}\n{HEADER}\ndef case({', '.join(names)}):\n{body}    return parts(({result}))\n"
    source += "def dtypes(*args):\n    return [part.dtype.name for part in case(*args)]\n"
    filename, scope = f"<case {next(_numbers)}>", {"__name__": "case"}
    linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
    exec(compile(source, filename, "exec"), scope)
    return scope["case"], [ARRAYS[name].copy() for name in names]


def assert_same(got, wanted, tolerance=1e-8):
    assert [each.shape for each in got] == [each.shape for each in wanted]
    for ours, theirs in zip(got, wanted, strict=True):
        assert ours.dtype.kind.replace("u", "i") == theirs.dtype.kind.replace("u", "i")
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance / 100)


def assert_slopes(gradients, run, args, step=1e-6):
    """`run` gives the outputs for any arguments. Outputs that are not finite have no slope."""
    rng, outputs = np.random.default_rng(0), run(args)
    places = [place for place, arg in enumerate(args) if arg.dtype.kind == "f"]
    for place, gradient in zip(places, gradients, strict=True):
        direction = rng.normal(size=gradient.shape)
        above, below = (
            run([np.asarray(arg + by * direction) if at == place else arg for at, arg in enumerate(args)])
            for by in (step, -step)
        )
        slope = sum(
            np.sum((a - b) * weight) / (2 * step)
            for a, b, weight in zip(above, below, weights_like(outputs), strict=True)
            if a.dtype.kind == "f"
        )
        if np.isfinite(slope):
            np.testing.assert_allclose(np.sum(gradient * direction), slope, rtol=2e-5, atol=2e-6)


def assert_same_precision(dtypes, args):
    """Given float32, each float result is as wide as the real library's."""
    singles = [arg.astype(np.float32) if arg.dtype.kind == "f" else arg for arg in args]
    ours = capture(Request(dtypes, singles, {}), Facts()).structure
    with warnings.catch_warnings(action="ignore"):
        theirs = dtypes(*singles)
    assert [name for name in ours if "float" in name] == [name for name in theirs if "float" in name]


def check(case, imports="", tensor=np.asarray, tolerance=1e-8):
    """`tensor` makes the arguments of the undecorated call. The result is the graph, if the case compiles."""
    function, args = function_of(case, imports)

    def truth(values):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return function(*(tensor(value.copy()) for value in values))

    wanted = truth(args)
    outputs, gradients = value_and_gradient(function, *args)
    assert_same(outputs, wanted, tolerance)
    with np.errstate(invalid="ignore"):
        assert_slopes(gradients, truth, args)
    if case.startswith("!"):
        with pytest.raises(Unsupported):
            capture_graph(function, *args)
        return None
    graph, arrays, sizes = capture_graph(function, *args)
    # The arguments that were written follow the results.
    assert_same(evaluate(graph, arrays, sizes)[: len(wanted)], wanted, tolerance)
    if tensor is np.asarray and not case.startswith("~"):
        assert_same_precision(function.__globals__["dtypes"], args)
    return graph
