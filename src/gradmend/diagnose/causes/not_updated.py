"""Gradients are computed and the weights do not move."""

import numpy as np

from gradmend.diagnose import usage
from gradmend.diagnose.causes._cause import Cause
from gradmend.diagnose.flow import Cut, Fact, Stack
from gradmend.diagnose.history import Blame, History, Motion, Watcher
from gradmend.diagnose.recorder import Optimizer
from gradmend.diagnose.usage import Fate, Use

_NAME = "not-updated"
_LEAST_STEPS = 8
_GONE = 1e-4  # of the highest rate
_TINY_RATE = 1e-7
_FEW_MOVED = 0.1


class _Stillness(Watcher):
    def conclude(self, history: History) -> Blame | None:
        if history.looked_at < _LEAST_STEPS or history.looks < 3 or not history.fed or history.trained_elsewhere:
            return None
        optimizer, rates = history.optimizer, history.rates
        cut = None
        if optimizer is None or not optimizer.in_place or history.is_users:
            use = usage.of_gradient(history.stack)
            cut = _dropped(history, use)
            if optimizer is None and use.rate is not None and use.rate_value is not None:
                optimizer, rates = Optimizer((use.rate,)), [use.rate_value]
        if cut is None and optimizer is not None and rates:
            is_warming_up = len(rates) > 2 and rates[-1] > rates[len(rates) // 2] > rates[0]
            cut = _zero_rate(history, optimizer, rates) or _decayed_rate(history, optimizer)
            cut = cut or (None if is_warming_up else _too_small(history, optimizer, max(rates)))
        return None if cut is None else Blame(cut, [motion.source.name for motion in history.fed])


def _zero_rate(history: History, optimizer: Optimizer, rates: list[float]) -> Cut | None:
    if any(rates) or not _is_still(history):
        return None
    advice = "give it a rate above zero; a schedule that starts at zero must be stepped, and needs a length above zero"
    stack = optimizer.schedule or optimizer.made
    return Cut(_NAME, "rate", stack, "the rate is zero at every step", "", advice, facts={"kind": "zero-rate"})


def _decayed_rate(history: History, optimizer: Optimizer) -> Cut | None:
    """A schedule that ends at zero gets there in its last steps, not in its first half."""
    rates, losses = history.rates, history.losses
    if optimizer.follows_loss or not any(rates) or history.steps < 2 * _LEAST_STEPS:
        return None
    last = max(point.step for point in history.points if (point.rate or 0.0) > _GONE * max(rates))
    has_converged = bool(losses) and 0 <= losses[-1] < 0.01 * losses[0]
    is_moving = any(motion.speed > _GONE for motion in history.fed)  # the schedule may count something else
    if last > history.steps // 2 or has_converged or is_moving or rates[-1] > _GONE * max(rates):
        return None
    what, label = f"the rate is gone after {last} of {history.steps} steps", "this brings the rate to nothing"
    advice = "step a schedule that counts epochs once for each epoch, or give its lengths in batches"
    facts: dict[str, Fact] = {"kind": "decayed-rate", "step": history.stack[0], "steps": last} if history.stack else {}
    return Cut(_NAME, "schedule", optimizer.schedule or optimizer.made, what, label, advice, facts=facts)


def _too_small(history: History, optimizer: Optimizer, rate: float) -> Cut | None:
    if not rate:
        return None
    halves = [motion for motion in history.fed if "16" in motion.dtype]
    if 2 * len(halves) > len(history.fed) and (share := _share_moved(halves)) is not None:
        what = f"{halves[0].dtype} rounds away the updates of {1 - share:.0%} of the weights"
        label = f"a rate of {rate:.3g} moves a weight by less than its precision"
        advice = "keep the weights in float32 and compute in half precision (autocast, or bf16=True), or raise the rate"
        facts: dict[str, Fact] = {"kind": "precision", "rate": rate, "dtype": halves[0].dtype}
        return Cut(_NAME, "rate", optimizer.made, what, label, advice, facts=facts)
    if rate <= _TINY_RATE and all(motion.distance < 1e-4 for motion in history.fed if motion.first.any()):
        what, advice = f"a rate of {rate:.3g} is too low to matter", "raise it; 1e-3 is a usual start for Adam"
        return Cut(_NAME, "rate", optimizer.made, what, "", advice, facts={"kind": "tiny-rate", "rate": rate})
    return None


def _share_moved(motions: list[Motion]) -> float | None:
    """The share of elements that moved, if it is small and they lie nearest zero, where numbers are densest."""
    motions = [motion for motion in motions if motion.first.any()]
    if not motions:
        return None
    moved = np.concatenate([motion.first != motion.latest for motion in motions])
    small = np.concatenate([abs(motion.first) <= np.median(abs(motion.first)) for motion in motions])
    if not moved.any():
        return 0.0 if all(motion.is_still for motion in motions) or len(motions) > 4 else None
    is_rounding = moved.mean() < _FEW_MOVED and moved.sum() >= 8 and small[moved].mean() > 0.9
    return float(moved.mean()) if is_rounding else None


def _dropped(history: History, use: Use) -> Cut | None:
    """With no optimizer to show that training is meant, the source has to."""
    if not _is_still(history):
        return None
    if use.fate is Fate.DISCARDED:
        advice = "assign the new weights to the name that the next step reads"
        label = "the next step does not start from these weights"
        return Cut(_NAME, "update", use.stack, "the update is dropped", label, advice, facts={"kind": "dropped"})
    is_idle = use.fate is Fate.DROPPED or (use.fate is Fate.PRINTED and len(set(history.losses)) == 1)
    if is_idle and all(motion.source.key for motion in history.motions.values()):
        what, label = "the gradient is never applied", "nothing is updated with this"
        return Cut(_NAME, "gradient", use.stack, what, label, certain=False, facts={"kind": "unapplied"})
    return None


def _is_still(history: History) -> bool:
    return all(motion.is_still for motion in history.motions.values())


def stepped_late(stack: Stack, backward: Stack, passes: int) -> Cut:
    """For a step that comes after many gradients, each of which was cleared before the next."""
    what, label = f"only the last of {passes} gradients is applied", "this comes after the others were cleared"
    advice = "move step() into the loop, after backward(); to accumulate, call zero_grad() only after step()"
    facts: dict[str, Fact] = {"kind": "late-step"}
    facts.update(("backward", position) for position in backward[:1])
    return Cut(_NAME, "step", stack, what, label, advice, facts=facts)


def never_stepped(stack: Stack, optimizer: Stack) -> Cut:
    """For an optimizer whose parameters got gradients at `stack`."""
    what, advice = "the optimizer never steps", "call optimizer.step() after the backward pass"
    facts: dict[str, Fact] = {"kind": "no-step", **({"optimizer": optimizer[0]} if optimizer else {})}
    return Cut(_NAME, "step", stack, what, "no step() follows", advice, facts=facts)


CAUSE = Cause(
    name="not-updated",
    summary="gradients are computed and the weights do not move",
    what="no update is applied",
    label="the weights stay as they were",
    help="apply the gradients after each backward pass, and keep the result",
    explanation="""\
The optimizer never steps, or steps on gradients that were just cleared. In JAX the new parameters are returned and
dropped. The rate is zero, or a schedule that was meant for epochs is stepped at every batch. Or each update is smaller
than the gap between two `bfloat16` numbers, and is rounded away. There is no error. Gradients that are taken for
their own sake, as for a saliency map, are not reported.""",
    errors=(),
    broken="""\
import torch

torch.manual_seed(0)
x = torch.randn(32, 4)
y = x.sum(1, keepdim=True)
net = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
for step in range(30):
    optimizer.zero_grad()
    (net(x) - y).square().mean().backward()
""",
    mended="""\
import torch

torch.manual_seed(0)
x = torch.randn(32, 4)
y = x.sum(1, keepdim=True)
net = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
for step in range(30):
    optimizer.zero_grad()
    (net(x) - y).square().mean().backward()
    optimizer.step()
""",
    headline="{what}, so {whom} cannot learn",
    watcher=_Stillness,
)
