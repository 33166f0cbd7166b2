"""Each primitive's pullback against finite differences."""

import numpy as np
import pytest

from gradmend.compiler.ir.ops.elementwise import ELEMENTWISE
from gradmend.compiler.ir.ops.pullbacks import PULLBACKS, pullback
from gradmend.compiler.ir.ops.structural import compute

RNG = np.random.default_rng(0)
CUBE, SQUARES = RNG.normal(size=(2, 3, 4)), RNG.normal(size=(2, 3, 3))
WITH_ZEROS = np.where(RNG.random(CUBE.shape) < 0.3, 0.0, CUBE)
POSITIVE_DEFINITE = SQUARES @ SQUARES.transpose(0, 2, 1) + np.eye(3)
CASES = [
    ("alloc", [CUBE[0, :, :1]], {"shape": (2, 3, 4)}),
    ("broadcast", [CUBE[:, :1]], {"shape": (5, 2, 3, 4)}),
    ("reshape", [CUBE], {"shape": (6, 4)}),
    ("transpose", [CUBE], {"axes": (1, 2, 0)}),
    ("concatenate", [CUBE, CUBE[..., :0], SQUARES], {"axis": 2}),
    *[("reduce", [CUBE], {"how": how, "axes": (0, 2)}) for how in ("sum", "prod", "max", "min")],
    *[("scan", [CUBE], {"how": how, "axis": 1}) for how in ("sum", "prod", "max", "min")],
    ("reduce", [WITH_ZEROS], {"how": "prod", "axes": (1,)}),
    ("scan", [WITH_ZEROS], {"how": "prod", "axis": 2}),
    ("contract", [SQUARES, CUBE], {"spec": "bij,bjk->kbi"}),
    ("solve", [SQUARES, CUBE], {}),
    ("det", [SQUARES], {}),
    ("det", [np.array([[1.0, 2.0], [2.0, 4.0]])], {}),
    ("slogdet", [SQUARES], {}),
    ("cholesky", [POSITIVE_DEFINITE], {}),
    ("eigh", [POSITIVE_DEFINITE], {}),
    *[(name, [matrix], {}) for name in ("svd", "qr") for matrix in (SQUARES, CUBE, CUBE.transpose(0, 2, 1))],
    ("fft", [CUBE], {}),
    ("fft", [CUBE[..., 1:]], {}),
    ("fft", [CUBE, CUBE[::-1]], {}),
    *[("fft", [CUBE, CUBE[::-1]], {"real_size": 2 * CUBE.shape[-1] - less}) for less in (1, 2)],
]
for name, rule in ELEMENTWISE.items():
    if any(rule.partials) and not name.startswith(("where", "straight_through", "trigamma", "round_", "to_float32")):
        operands = [RNG.uniform(0.1, 0.9, shape) + (name == "arccosh") for shape in [(3, 1), (4,)]]
        CASES.append((name, operands[: len(rule.partials)], {}))


def test_every_pullback_has_a_case():
    assert set(PULLBACKS) <= {name for name, _, _ in CASES}


@pytest.mark.parametrize(("name", "operands", "params"), CASES, ids=[case[0] for case in CASES])
def test_pullback(name, operands, params):
    rng = np.random.default_rng(1)
    results = compute(name, operands, params)
    cotangents = [rng.normal(size=result.shape) for result in results]
    directions = [rng.normal(size=operand.shape) for operand in operands]
    if name in ("cholesky", "eigh"):
        directions = [directions[0] + directions[0].transpose(0, 2, 1)]

    def moved(by):
        shifted = [operand + by * along for operand, along in zip(operands, directions, strict=True)]
        return sum(np.sum(g * y) for g, y in zip(cotangents, compute(name, shifted, params), strict=True))

    with np.errstate(all="ignore"):
        gradients = pullback(name, cotangents, results, operands, params, [True] * len(operands))
    claimed = sum(np.sum(g * along) for g, along in zip(gradients, directions, strict=True) if g is not None)
    assert claimed == pytest.approx((moved(1e-6) - moved(-1e-6)) / 2e-6, rel=1e-5, abs=1e-7)
