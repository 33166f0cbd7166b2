"""Trains rival approximate patches briefly, to offer the one that learns best.

Rivals may each train on a loss of their own, so they are compared on the loss that the user wrote: the original
script is run with the weights that a rival has reached.
"""

from collections.abc import Sequence

import numpy as np

from gradmend.fix.trials.meter import Extent, Nudge
from gradmend.fix.trials.runner import Patched, Trials

_LEAD = 0.05
"""A later, and so less natural, patch has to gain this much more than an earlier one."""


def original_loss_after(trials: Trials, rival: Patched, request: int) -> float:
    """NaN if the rival cannot be trained, or the original gets to no loss."""
    run = trials.train(rival)
    if run.error or not run.drift:
        return np.nan
    judged = trials.measure({}, Extent(request + 1), Nudge(request, None, run.drift), hurry=True)
    return judged.requests[request].loss if len(judged.requests) > request else np.nan


def winner(start: float, losses: Sequence[float]) -> int:
    gains = np.nan_to_num(start - np.array(losses), nan=-np.inf, neginf=-np.inf)
    best = gains.max()
    return int(np.argmax(gains >= best - _LEAD * abs(best)))
