"""Random tangles of slices, joins and gathers, with the batch size known and unknown to the rewriting."""

import random

import pytest

from gradmend.compiler.backends.framework import lowering, plan
from tests.compiler.framework.support import check, normal
from tests.compiler.programs import judge

# Each keeps the shape (n, 4, 4).
STEPS = [
    "{a}[:, ::-1]",
    "{a}[::-1]",
    "{a}.transpose(0, 2, 1)",
    "{a}[:, {order}]",
    "{a}[:, :, {order}]",
    "{a}.reshape(-1, 16)[:, np.array({order} * 4) * 5].reshape(-1, 4, 4)",
    "np.concatenate([{a}[:, {k}:], {b}[:, :{k}]], 1)",
    "np.concatenate([{a}[:1], {b}[1:]])",
    "np.concatenate([{a}[:1, {order}], {a}[1:, {order}]])",
    "np.concatenate([{a}[1:], {b}[:1]])",
    "np.concatenate([{a}[0][{order}][None], {b}[1:]])",
    "np.pad({a}, ((0, 0), (1, 0), (0, 1)), constant_values={k})[:, :4, 1:]",
    "np.pad({a}, ((1, 0), (0, 0), (0, 0)))[:-1]",
    "np.where(np.array({order}) > 1, {a}, {b})",
    "np.where(np.array({order})[:, None] > 1, {a}, -np.inf).clip(-9, None)",
    "np.where(np.array({order}) > 0, {a}, {b}[0])",
    "np.broadcast_to({a}[:, {k}, None], {a}.shape)",
    "np.stack([{a}[:, k] for k in {order}], 2)",
    "{a}.copy(); {new}[:, ::2] = {b}[:, 1:3]",
    "{a}.copy(); {new}[:, {order}, {k}] = {b}[:, 0]",
    "{a}.copy(); {new}[-1, {k}] = {b}[0, 1]",
    "np.zeros_like(x); {new}[1:, :{k}] = {a}[:-1, :{k}]",
]


def tangle(seed):
    rng, names, lines = random.Random(seed), ["x"], []
    for n in range(rng.randint(3, 8)):
        choices = {"a": names[-1], "b": rng.choice(names), "k": rng.randint(1, 3), "order": rng.choices(range(4), k=4)}
        names.append(f"t{n}")
        lines.append(f"    t{n} = {rng.choice(STEPS).format(new=names[-1], **choices)}\n")
    return f"def program(x):\n{''.join(lines)}    return {names[-1]} @ x[0]\n"


@pytest.mark.parametrize("is_known", [True, False])
def test_tangles(is_known, monkeypatch):
    if not is_known:
        monkeypatch.setattr(lowering, "plan_for", lambda graph, sizes: plan.plan_for(graph, [None] * len(sizes)))
    for seed in range(60):
        source = tangle(seed)
        try:
            check(judge.compiled(source), normal((1 + seed % 5, 4, 4)))
        except Exception as error:
            raise AssertionError(source) from error
