"""A quick share of the random programs. `python -m tests.compiler.programs` runs 20,000."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

import gradmend
from tests.compiler.programs import judge, trials
from tests.compiler.programs.shrink import shrunk
from tests.frameworks.drivers import FRAMEWORKS, imported

pytestmark = pytest.mark.filterwarnings("ignore::gradmend.compiler.errors.SlowRouteWarning")


@pytest.mark.parametrize(
    ("family", "frameworks", "count"),
    [
        ("loops", ["torch"], 8),
        ("effects", ["torch"], 14),
        ("torch", ["torch"], 10),
        ("jax", ["jax"], 2),
        *(pytest.param(family, FRAMEWORKS, 150, marks=pytest.mark.slow) for family in trials.FAMILIES),
    ],
)
def test_random_programs(family, frameworks, count):
    tally = Counter()
    for seed in range(count):
        trial = trials.drawn(seed, [family], frameworks)
        verdict, detail = trial.judged() or (judge.DECLINED, "")
        assert verdict in (judge.RIGHT, judge.DECLINED), f"{trial}: {detail}\n{trial.source}"
        tally[verdict] += 1
    assert tally[judge.RIGHT] >= count / 2


def test_a_stored_double_that_no_input_reaches():
    def storing(x, box):
        box.total = np.full((2, 3), 0.5)[int(x[0] * 5) % 2, 1]
        return x * 2

    tf, box = imported("tensorflow"), SimpleNamespace()
    gradmend.differentiable(storing, route="tensor", arrays="numpy")(tf.constant([0.3, 0.4]), box)
    assert float(box.total) == 0.5


@pytest.mark.parametrize(
    "effect", ["print(steps)", "box.calls += 1", "np.random.rand()", "box.total = v[0]", "v[0] = 0"]
)
def test_the_judge_sees_a_missing_effect(effect):
    source = "def program(x, w, v, box, rate, steps):\n    {}\n    return x * rate,\n"
    whole, flawed = (judge.compiled(source.format(line)) for line in (effect, "pass"))
    verdicts = [judge.verdict(each, judge.cases(whole, 0), "recorded")[0] for each in (whole, flawed)]
    assert verdicts == [judge.RIGHT, judge.WRONG]


def test_the_judge_sees_a_small_missing_term_and_shrinks_it():
    head = "def program(x, w, v):\n    s = np.sum(x * v)\n    for row in x:\n        s += row[0]\n"
    tail = "        s += 0.01 * w[0, 0] * row[0]\n    return s, v * 2\n"

    def is_caught(source):
        try:
            tried = judge.cases(judge.compiled(source), 0)
        except Exception:
            return False
        # Rounding to nine places keeps the value and loses the slope.
        flawed = judge.compiled(source.replace("w[0, 0]", "np.round(w[0, 0], 9)"))
        return judge.verdict(flawed, tried, "recorded")[0] == judge.WRONG

    assert is_caught(head + tail)
    assert "v * 2" not in shrunk(head + tail, is_caught)
