"""Decides from measured runs whether a patch does what it claims."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from gradmend.fix import slopes
from gradmend.fix.trials.meter import Measurement, Request, Source

_LOSS_TOLERANCE = 1e-4
_MOST_REQUESTS = 3
_LEAST_FALL = 0.1


@dataclass(frozen=True)
class Verdict:
    objection: str = ""
    evidence: tuple[str, ...] = ()
    slope_differs: bool = False
    """The gradient is not that of the loss, as when a second path is still cut."""


def prove(
    before: Measurement, after: Measurement, remeasure: slopes.Remeasure, *, same_loss: bool, exact: bool
) -> Verdict:
    if after.error or not after.requests:
        return Verdict(f"its gradients could not be measured: {after.error or 'it took none'}")
    # Nothing differs when the fault shows only in a compiled step, in the optimizer or late in training.
    present = [key for key, source in after.requests[0].sources.items() if source.gradient is not None]
    mended = mended_sources(before.requests, after.requests) or {0: present}
    if any(not np.isfinite(after.requests[index].sources[key].norm) for index, keys in mended.items() for key in keys):
        return Verdict("a gradient is not finite")
    if any(not np.isfinite(after.requests[index].loss) for index in mended):
        return Verdict("the loss is not finite")
    moving = {index: keys for index, keys in mended.items() if any(after.requests[index].sources[k].norm for k in keys)}
    if not moving:
        return Verdict("the gradients are still zero")
    count = max(map(len, moving.values()))
    evidence = [
        f"{count} {'source gets a finite gradient' if count == 1 else 'sources get finite gradients'}, not all zero"
    ]
    compared = list(zip(before.requests, after.requests[: min(mended) + 1], strict=False))
    change = next((pair for pair in compared if not _is_same_loss(*pair)), None)
    if change:
        which = "the first loss" if change is compared[0] else "a later loss"
        moved = f"{which} changes from {change[0].loss:.6g} to {change[1].loss:.6g}"
        if same_loss and np.isfinite(change[0].loss):  # A loss that was NaN has no value to keep.
            return Verdict(moved)
        evidence.append(moved)
    elif len(compared) > min(mended):
        evidence.append(f"the first loss is unchanged ({compared[-1][1].loss:.6g})")
    if exact:
        if (checked := _check_slopes(after, moving, remeasure)).objection:
            return checked
        evidence += checked.evidence
    return Verdict(evidence=tuple(evidence))


def mended_sources(before: Sequence[Request], after: Sequence[Request]) -> dict[int, list[Hashable]]:
    """The requests whose gradients the patch changed, each with the sources concerned, every source only once.

    After the first change the two runs part, so from there on only a source that had been starved counts.
    """
    found: dict[int, list[Hashable]] = {}
    proved: set[Hashable] = set()
    for index, request in enumerate(after):
        old = list(before[index].sources.values()) if index < len(before) else []
        keys = [key for key, source in request.sources.items() if source.gradient is not None and key not in proved]
        fed = {key for key, source in before[index].sources.items() if source.is_useful} if old else set()
        if found:
            keys = [key for key in keys if key not in fed]
        elif index and fed.issuperset(keys) and old and not _is_same_loss(before[index], request):
            break  # The patch has changed an update, and no gradient.
        else:
            keys = [key for key in keys if not any(_is_same_gradient(request.sources[key], other) for other in old)]
        if keys:
            found[index] = keys
            proved.update(key for key in keys if request.sources[key].is_useful)
    return found


def starves_everything(measurement: Measurement) -> bool:
    """Whether a request, or all that an optimizer holds, gets no useful gradient, which nobody does on purpose."""
    if not measurement.requests:
        return bool(measurement.error)
    fed = _fed(measurement)
    is_idle = (held and held.isdisjoint(set().union(*fed)) for held in measurement.requests[-1].optimizers)
    return not all(fed) or any(is_idle)


def starves_anything(measurement: Measurement) -> bool:
    asked = {key for request in measurement.requests for key in request.sources}
    return bool(asked.difference(*_fed(measurement)))


def _fed(measurement: Measurement) -> list[set[Hashable]]:
    return [{key for key, source in request.sources.items() if source.is_useful} for request in measurement.requests]


def _is_same_gradient(new: Source, old: Source) -> bool:
    if new.gradient is None or old.gradient is None or new.gradient.shape != old.gradient.shape:
        return False
    return bool(np.isfinite(old.norm) and np.linalg.norm(new.gradient - old.gradient) <= 1e-5 * old.norm)


def _is_same_loss(old: Request, new: Request) -> bool:
    tolerance = max(_LOSS_TOLERANCE, 4 * new.precision)
    return abs(old.loss - new.loss) <= tolerance * new.magnitude + new.precision


def _check_slopes(after: Measurement, mended: dict[int, list[Hashable]], remeasure: slopes.Remeasure) -> Verdict:
    """Checks every source. One that the patch leaves as it was may lie behind a deliberate stand-in, which is said."""
    checks, doubts = [], []
    for index in list(mended)[:_MOST_REQUESTS]:
        request = after.requests[index]
        every = [key for key, source in request.sources.items() if source.is_finite]
        found = slopes.check(index, request, every, remeasure)
        if found.objection and len(mended[index]) < len(every):
            doubts = ["this holds only for the sources that the patch changes, so check the others"]
            found = slopes.check(index, request, mended[index], remeasure)
        if found.objection:
            return Verdict(found.objection, slope_differs=True)
        checks.append(found)
    arithmetic = " in float64" if all(found.is_double for found in checks) else ""
    tolerance = np.format_float_positional(
        100 * max(found.tolerance for found in checks), 1, fractional=False, trim="-"
    )
    return Verdict(evidence=(f"the gradient agrees with finite differences{arithmetic}, to {tolerance}%", *doubts))


def prove_training(run: Measurement, must_learn: bool = False) -> Verdict:
    """For a patch to the update, which no gradient shows."""
    if run.error or len(run.requests) < 2:
        return Verdict(f"it could not be trained: {run.error or 'it took too few steps'}")
    losses = np.array([request.loss for request in run.requests])
    if not np.isfinite(losses).all():
        return Verdict("the loss is not finite")
    if not any(drift.any() for drift in run.drift.values()):
        return Verdict("the weights still do not move")
    span = max(len(losses) // 10, 1)
    start, end = losses[:span].mean(), losses[-span:].mean()
    if must_learn and start - end < _LEAST_FALL * abs(start):
        return Verdict(f"the loss only goes from {start:.4g} to {end:.4g}")
    return Verdict(evidence=(f"the weights move, and the loss goes from {start:.4g} to {end:.4g}",))


def keeps_first_gradient(before: Measurement, after: Measurement) -> bool:
    """For a patch to what is carried between steps, which must not cut anything within one."""
    if not (before.requests and after.requests):
        return True
    old, new = before.requests[0].sources, after.requests[0].sources
    return all(key in new and _is_same_gradient(new[key], source) for key, source in old.items() if source.is_useful)
