"""The Python that people write. Each route gets it right or declines it, and the recorded route declines none."""

import numpy as np
import pytest

import gradmend
from gradmend.compiler.errors import NotDifferentiableError, Unsupported
from tests.compiler.oracle import ROUTES, check, idioms

IDIOMS = idioms()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", IDIOMS)
@pytest.mark.sampled(5)
def test_idiom(name, route):
    op = gradmend.differentiable(IDIOMS[name], route=route)
    for seed, rows in enumerate((5, 5, 2, 1)):
        rng = np.random.default_rng(seed)
        try:
            check(op, IDIOMS[name], [rng.normal(size=(rows, 3)), rng.normal(size=3)])
        except (NotDifferentiableError, Unsupported) as refusal:
            if route == "recorded":
                raise
            pytest.skip(f"declined: {refusal}")
