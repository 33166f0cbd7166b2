"""Each elementwise primitive in machine code, against its NumPy meaning."""

import numpy as np
import pytest

from gradmend.compiler.backends import cpu
from gradmend.compiler.ir.graph import Graph, Op, Value
from gradmend.compiler.ir.ops.elementwise import ELEMENTWISE, result_dtype

ON_INTEGERS = {"bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift", "to_float32", "to_float64"}
ON_BOTH = {"add", "multiply", "floor_divide", "remainder", "absolute", "sign", "maximum", "less", "negative"}
ELSEWHERE = {"where", "logical_and", "logical_or", "logical_not", "to_int", "trigamma"}
EDGES = [0.0, 1.0, -1.0, 0.5, -2.5, 3.0, np.inf, -np.inf, np.nan, 1e-30, 1e30, -1e30, 88.0, -87.0, 700.0, 1e7]


def computed(names, arrays):
    inputs = [Value(array.shape, array.dtype) for array in arrays]
    rules = [ELEMENTWISE[name] for name in names]
    results = [Value(inputs[0].shape, result_dtype(name, inputs[0].dtype)) for name in names]
    body = [
        Op(n, tuple(inputs[: len(r.partials)]), (out,), {}) for n, r, out in zip(names, rules, results, strict=True)
    ]
    outputs, _ = cpu.compile_graph(Graph([], inputs, body, results, set(inputs)))(arrays)
    return zip(names, rules, outputs, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_floats_are_right_to_a_few_roundings(dtype):
    rng = np.random.default_rng(0)
    ordinary = rng.normal(size=(2, 2001)) * 10.0 ** rng.uniform(-4, 1.5, (2, 2001))
    arrays = list(np.hstack([ordinary, np.reshape(np.meshgrid(EDGES, EDGES), (2, -1))]).astype(dtype))
    names = sorted(n for n in set(ELEMENTWISE) - ON_INTEGERS - ELSEWHERE if cpu.supports(Op(n, (), (), {})))
    limits = np.finfo(dtype)
    for name, rule, got in computed(names, arrays):
        with np.errstate(all="ignore"):
            wanted = rule.numpy(*(np.float64(array) for array in arrays[: len(rule.partials)])).astype(got.dtype)
        # These have roots where no relative error holds, or SciPy itself is no closer.
        loose = name in ("gammaln", "digamma", "floor_divide", "ndtri", "erfc")
        compared = np.isfinite(arrays[0]) & (arrays[0] != 0) if name in ("gammaln", "digamma") else slice(None)
        relative, absolute = (500 * limits.eps,) * 2 if loose else (6 * limits.eps, 2 * limits.tiny)
        np.testing.assert_allclose(got[compared], wanted[compared], relative, absolute, err_msg=name)


def test_integers_follow_numpy_and_never_trap():
    values = [0, 1, -1, 7, -7, 3, 63, 64, 65, -(2**63), 2**63 - 1]
    arrays = list(np.reshape(np.meshgrid(values, values), (2, -1)))
    for name, rule, got in computed(sorted(ON_INTEGERS | ON_BOTH), arrays):
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(got, rule.numpy(*arrays[: len(rule.partials)]), name)
