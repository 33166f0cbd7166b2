"""Loss and gradient grow from step to step."""

import math
from itertools import pairwise, takewhile
from statistics import median

from gradmend.diagnose import usage
from gradmend.diagnose.causes._cause import Cause
from gradmend.diagnose.flow import Cut, Fact
from gradmend.diagnose.history import Blame, History, Point, Watcher
from gradmend.diagnose.recorder import Request

_GROWTH = 1e3  # of the loss, over what it was before the climb
_RUNAWAY = 1e8
_STEEPER = 10.0  # the gradient must grow too
_SETTLING_STEPS = 16
_FAR = 0.99  # some weights must have moved by as much as their own size


class _Divergence(Watcher):
    """Training may recover from a spike, so only an overflow or a runaway is reported before the end."""

    def see(self, history: History, request: Request) -> Blame | None:
        last = history.points[-1]
        if not _is_finite(last):
            is_first = all(map(_is_finite, history.points[:-1]))
            return _blame(history) if is_first and _has_climbed(history.points[:-1], _GROWTH / 10, rises=1) else None
        is_far = (last.loss or 0.0) > _RUNAWAY * abs(history.points[0].loss or 0.0)
        return _blame(history) if is_far and _has_climbed(history.points, _RUNAWAY, rises=3) else None

    def conclude(self, history: History) -> Blame | None:
        points = list(takewhile(_is_finite, history.points))
        losses = [point.loss for point in points if point.loss is not None]
        if len(losses) < 4 or len(losses) < len(points) or losses[0] <= 0:
            return None
        top, end = losses.index(max(losses)), median(losses[-max(len(losses) // 4, 1) :])
        if end > losses[0] / 2 and _has_climbed(points[: top + 1], _GROWTH, rises=3):
            return _blame(history)
        # An adaptive optimizer's steps do not grow, but the first can be larger than the weights themselves.
        leaps = [motion.first_speed for motion in history.fed if motion.first_speed is not None]
        is_thrown = bool(leaps) and median(leaps) > 1 and max(losses[:_SETTLING_STEPS]) > 10 * losses[0]
        is_lost = history.steps >= _SETTLING_STEPS and end > losses[0] and history.optimizer is not None
        return _blame(history, certain=False) if is_thrown and is_lost else None


def _is_finite(point: Point) -> bool:
    return math.isfinite(point.norm) and math.isfinite(point.loss or 0.0)


def _has_climbed(points: list[Point], growth: float, rises: int) -> bool:
    """Whether the last loss is `growth` times the first ones, and was reached by at least `rises` steps up."""
    losses = [point.loss for point in points if point.loss is not None]
    climb = sum(1 for _ in takewhile(lambda pair: pair[0] > pair[1] > 0, pairwise(reversed(losses))))
    is_ragged = len(losses) > 8 and median(losses[-4:]) > growth * max(map(abs, losses[:4])) * 100
    if not (climb >= rises or is_ragged) or len(losses) < len(points):
        return False
    start = max(map(abs, losses[: min(max(len(losses) - climb, 1), 4)]))
    return start > 0 and losses[-1] > growth * start and max(p.norm for p in points[-4:]) > _STEEPER * points[0].norm


def _blame(history: History, certain: bool = True) -> Blame | None:
    optimizer, rates = history.optimizer, history.rates
    sized = [motion for motion in history.fed if motion.first.any() and len(motion.shape) > 1] or history.fed
    is_sweep = len(rates) > 4 and all(a < b for a, b in pairwise(rates)) and rates[-1] > 1e3 * rates[1]
    if all(motion.distance < _FAR for motion in sized) or is_sweep or (optimizer is not None and optimizer.maximizes):
        return None  # it is the loss itself that changed, or the growth is wanted
    facts: dict[str, Fact] = {"rate": max(rates)} if rates else {}
    if optimizer is not None and optimizer.made:
        stack = optimizer.made
    elif (use := usage.of_gradient(history.stack)).fate is usage.Fate.UPDATES:
        stack = (use.rate,) if use.rate else use.stack
    else:
        return None  # nothing shows that the loss is meant to fall
    moved = [name for name, motion in history.motions.items() if not motion.is_still]
    finite = [loss for loss in history.losses if math.isfinite(loss)]
    what = f"the loss grows from {finite[0]:.3g} to {max(finite):.3g}"
    label = f"a rate of {max(rates):.3g} makes each step overshoot" if rates else ""
    return Blame(Cut("exploding", "rate", stack, what, label, certain=certain, facts=facts), moved)


CAUSE = Cause(
    name="exploding",
    summary="loss and gradient grow from step to step",
    what="the loss grows",
    label="each step overshoots",
    help="lower the learning rate tenfold until the loss falls; scaling the inputs or clipping the gradient also helps",
    explanation="""\
When the rate is too high for the curvature of the loss, each step lands further from the minimum than the last. The
loss grows by a factor at every step, until something overflows and everything is NaN. The op that overflowed is not
at fault, so the finding names the line that sets the rate. Inputs or targets in the thousands have the same effect.""",
    errors=(
        "loss: inf",
        "loss: nan",
    ),
    broken="""\
import torch

torch.manual_seed(0)
x = torch.randn(32, 4)
y = x.sum(1, keepdim=True)
net = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(net.parameters(), lr=5.0)
for step in range(30):
    optimizer.zero_grad()
    (net(x) - y).square().mean().backward()
    optimizer.step()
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
    headline="{what}: training diverges",
    watcher=_Divergence,
    leads_to=("non-finite", "flat-region", "vanishing"),
)
