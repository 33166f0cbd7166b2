"""The proof, on made-up runs of the loss sum(sin(w)) + 0.01 * sum(v**3)."""

import numpy as np
import pytest

from gradmend.fix.contest import winner
from gradmend.fix.proof import prove, prove_training
from gradmend.fix.trials.meter import Measurement, Request, Source

START = {"w": np.array([0.3, -1.2, 0.8]), "v": np.array([0.5, 0.9])}


def smooth(w, v):
    return np.sin(w).sum() + 0.01 * (v**3).sum()


def true_gradient(w, v):
    return {"w": np.cos(w), "v": 0.03 * v**2}


def scaled(w=1.0, v=1.0):
    return lambda **at: {"w": true_gradient(**at)["w"] * w, "v": true_gradient(**at)["v"] * v}


def run(gradient, at=START, loss=smooth, offset=0.0, dtype=np.float32, can_double=False):
    at = {name: value.astype(dtype) for name, value in at.items()}
    value = float(dtype(loss(**at))) + offset
    sources = {name: Source(gradient(**at)[name] if gradient else None, 1.0) for name in at}
    return Measurement([Request(value, abs(value), float(np.finfo(dtype).eps), sources, 0, [], can_double)])


def verdict(gradient, before=None, exact=True, same_loss=True, **options):
    def remeasure(nudge):
        at = {name: value + nudge.steps.get(name, 0) for name, value in START.items()}
        return run(gradient, at, dtype=np.float64 if nudge.is_double else np.float32, **options)

    before = before or run(None, loss=options.get("loss", smooth))
    return prove(before, run(gradient, **options), remeasure, same_loss=same_loss, exact=exact)


@pytest.mark.parametrize("can_double", [False, True])
def test_the_true_gradient_passes(can_double):
    found = verdict(true_gradient, can_double=can_double)
    assert not found.objection
    assert "agrees with finite differences" in found.evidence[-1] and ("float64" in found.evidence[-1]) == can_double


@pytest.mark.parametrize("wrong", [scaled(w=1.05), scaled(v=1.05), scaled(w=np.array([1, 0, 1]))])
def test_five_percent_in_any_source_or_one_element_fails_in_float32(wrong):
    assert verdict(wrong).slope_differs


@pytest.mark.parametrize("wrong", [scaled(w=1.0001), scaled(v=1.0001)])
def test_a_hundredth_of_a_percent_in_any_source_fails_in_float64(wrong):
    assert verdict(wrong, can_double=True).slope_differs


def test_a_kink_at_the_very_start_is_no_error():
    def loss(w, v):
        return smooth(w, v) + np.maximum(w - START["w"].astype(w.dtype), 0).sum()

    def gradient(w, v):
        return true_gradient(w, v) | {"w": np.cos(w) + (w > START["w"].astype(w.dtype))}

    assert not verdict(gradient, loss=loss, can_double=True).objection


def test_a_wrong_source_that_the_patch_does_not_change_is_left_out_of_the_claim():
    found = verdict(scaled(v=-1.0), before=run(scaled(w=0.0, v=-1.0)), can_double=True)
    assert not found.objection and "only for the sources that the patch changes" in found.evidence[-1]


def test_an_approximate_repair_makes_no_claim_about_the_slope():
    found = verdict(scaled(w=3.0), exact=False)
    assert not found.objection and not any("finite differences" in line for line in found.evidence)


def test_zero_and_non_finite_gradients_fail():
    assert verdict(scaled(0.0, 0.0), exact=False).objection == "the gradients are still zero"
    assert verdict(scaled(v=np.nan), exact=False).objection == "a gradient is not finite"


def test_a_changed_loss_fails_unless_the_repair_says_so():
    assert "the first loss changes" in verdict(true_gradient, offset=0.01).objection
    assert not verdict(true_gradient, offset=0.01, exact=False, same_loss=False).objection


def test_a_loss_that_was_nan_may_change():
    found = verdict(true_gradient, before=run(None, offset=np.nan))
    assert not found.objection and any("from nan" in line for line in found.evidence)


def test_a_run_that_fails_proves_nothing():
    failed = Measurement([], "ValueError: no")
    assert "ValueError" in prove(run(None), failed, lambda _: failed, same_loss=True, exact=True).objection
    assert "ValueError" in prove_training(failed).objection


def test_training_has_to_move_the_weights_and_stay_finite():
    def trained(last, drift, must_learn=False):
        return prove_training(
            Measurement([*run(None).requests, *run(None, offset=last).requests], "", {"w": drift}), must_learn
        )

    assert "only goes" in trained(-0.001, np.ones(3), True).objection
    assert not trained(-0.1, np.ones(3)).objection
    assert trained(0.0, np.zeros(3)).objection == "the weights still do not move"
    assert trained(np.inf, np.ones(3)).objection == "the loss is not finite"


@pytest.mark.parametrize(
    ("losses", "best"),
    [([0.5, 0.2], 1), ([0.21, 0.2], 0), ([np.nan, 1.5], 1), ([np.nan, np.nan], 0), ([np.inf, 0.9, 0.9], 1)],
)
def test_the_rival_that_learns_best_wins_and_a_near_tie_goes_to_the_first(losses, best):
    assert winner(1.0, losses) == best
