"""Tangents, Hessian-vector products and batches in machine code, for the sample kernels and for random programs.

Tangents are judged by finite differences of plain NumPy, and second derivatives by those of the gradient.
"""

import numpy as np
import pytest

from gradmend.compiler.backends.cpu import Program
from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.tracing import capture_graph
from tests.compiler.oracle import KERNELS, loaded, plainly
from tests.compiler.programs import generate, judge
from tests.frameworks.drivers import weighed, weights_for

PATHS = {path.stem: path for path in sorted([*KERNELS.glob("*.py"), *KERNELS.glob("extra/*.py")])}
QUICK = ("core_softdtw", "implied_vol_newton", "kabsch_rmsd")
STEP = 1e-6


def quick_share(cases, quick):
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in cases]


def assert_close(found, expected, tolerance):
    found, expected = (np.concatenate([np.ravel(part) for part in each]) for each in (found, expected))
    assert np.linalg.norm(found - expected) <= tolerance * (0.1 + np.linalg.norm(expected))


def check_derivatives(function, arrays, directions):
    graph, inputs, sizes = capture_graph(function, *arrays)
    places = [len(sizes) + next(n for n, each in enumerate(inputs) if each is array) for array in arrays]
    program, count = Program(graph).jvp(places).wrt(places), len(graph.outputs)

    def moved(by):
        return [array + by * along for array, along in zip(arrays, directions, strict=True)]

    def pulled_back(by, of_tangents):
        given = dict(enumerate([*map(np.asarray, sizes), *inputs])) | dict(zip(places, moved(by), strict=True))
        outputs, pullback = program([*given.values(), *directions])
        gradients = pullback([weights_for(y.shape) * ((n >= count) == of_tangents) for n, y in enumerate(outputs)])
        return outputs[count:], [gradients[place].copy() for place in places]

    tangents, product = pulled_back(0, True)
    slope = (weighed(plainly(function, moved(STEP))) - weighed(plainly(function, moved(-STEP)))) / (2 * STEP)
    assert_close([weighed(tangents)], [slope], 1e-4)
    above, below = (pulled_back(by, False)[1] for by in (STEP, -STEP))
    assert_close(product, [(a - b) / (2 * STEP) for a, b in zip(above, below, strict=True)], 1e-4)


@pytest.mark.parametrize("name", quick_share(PATHS, QUICK))
def test_kernel(name):
    module, rng = loaded(PATHS[name]), np.random.default_rng(1)
    args = module.inputs(rng, 1)

    def function(*arrays):
        return module.kernel(*(dict(enumerate(args)) | dict(zip(module.WRT, arrays, strict=True))).values())

    arrays = [np.asarray(args[place], float) for place in module.WRT]
    check_derivatives(function, arrays, [rng.normal(size=array.shape) for array in arrays])


@pytest.mark.parametrize("seed", quick_share(range(40), range(3)))
def test_random_program(seed):
    function = judge.compiled(generate.program(seed))
    for case in judge.cases(function, seed)[:1]:
        try:
            check_derivatives(function, case.arrays, case.directions)
            graph, (x, *others), sizes = capture_graph(function, *case.arrays)
            rows = np.stack([x, x + 1e-3 * case.directions[0]])
            found, _ = Program(graph).vmap([len(sizes)]).wrt(())([*map(np.asarray, (2, *sizes)), rows, *others])
        except Unsupported as refusal:
            pytest.skip(str(refusal))
        for row, each in enumerate(rows):
            expected = plainly(function, [each, *case.arrays[1:]])
            assert_close([output[row] for output in found[: len(expected)]], expected, 1e-7)
