"""Decides which steps of a long run have their gradients looked at."""

import math
from dataclasses import replace

from gradmend.diagnose.recorder import Request
from gradmend.diagnose.session import Session

FIRST_STEPS = 16  # the most that are recorded op by op unasked, so that an early NaN is traced to its op
_LEAST_RECORDED = 3
_CHEAP_OPS, _DEAR_OPS = 500, 30_000
_EVERY_STEP_UNTIL = 128
_STRIDE = 31  # a prime, so that the samples do not keep time with tasks that take turns
_SAMPLES_A_STRIDE, _WIDEST = 4, 8  # the gap between samples grows while nothing changes
_MOST_WISHES = 200  # for recordings, which may never show what the judge is after


class Pace:
    """Checks every early step, then samples, and looks at every step again when a gradient goes missing."""

    def __init__(self, session: Session, every_step_until: int = _EVERY_STEP_UNTIL, stride: int = _STRIDE) -> None:
        self._session = session
        self._close_look, self._stride = every_step_until, stride
        self._left = every_step_until
        self._skipped = self._calm = 0
        self._gap = stride - 1
        self._last: Request | None = None
        self._troubled: set[int] = set()
        self._wishes = 0
        self.checks = 0

    def is_due(self) -> bool:
        return self._left > 0 or self._skipped >= self._gap or self._session.step_limit is not None

    def wants_recording(self, ops: int) -> bool:
        """Whether the next step is worth recording unasked, when `ops` have been recorded so far."""
        return self.checks < (FIRST_STEPS if ops < _CHEAP_OPS else _LEAST_RECORDED if ops < _DEAR_OPS else 2)

    def skip(self) -> None:
        self._skipped += 1

    def check(self, request: Request) -> bool:
        """True if the next step should be recorded in full."""
        self.flush()
        self.checks += 1
        wanted = self._session.check(request) and self._wishes < _MOST_WISHES
        self._wishes += wanted
        troubled = {index for index, norm in enumerate(request.norms) if not norm or not math.isfinite(norm)}
        self._left = self._close_look if troubled - self._troubled else max(self._left - 1, int(wanted))
        self._troubled, self._calm = troubled, 0 if self._left else self._calm + 1
        self._gap = (self._stride - 1) * min(1 + self._calm // _SAMPLES_A_STRIDE, _WIDEST)
        self._last = replace(request, flow=lambda: None, measure=lambda: None, failed=False, has_new_cuts=False)
        self._last.loss, self._last.weights, self._last.carried = None, None, ()
        return wanted

    def flush(self) -> None:
        """Count the steps that were skipped as being like the last one that was checked."""
        skipped, self._skipped = self._skipped, 0
        if skipped and self._last is not None:
            self._session.check(replace(self._last, steps=skipped * self._last.steps))
