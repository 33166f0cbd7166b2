"""A limit on the work of all passes together. It counts steps, not seconds, so every machine takes the same route."""

from collections import Counter

from gradmend.compiler.errors import Site, Unsupported
from gradmend.compiler.frontend.tracing.builder import Builder

# Some ten seconds of tracing, and some minutes where the recorded route cannot stand in.
_STEPS, _PATIENT_STEPS = 200_000, 6_000_000


class Allowance:
    def __init__(self, is_patient: bool = True) -> None:
        self._left = _PATIENT_STEPS if is_patient else _STEPS
        self._remedy = "" if is_patient else ' (`route="native"` waits longer)'
        self._busiest: Site | None = None

    def charge(self, builder: Builder) -> None:
        """For a pass that is thrown away."""
        self._left -= builder.steps
        if self._left < 0:
            sites = Counter(op.site for op in builder.definitions.values())
            self._busiest = max(sites, key=sites.__getitem__, default=builder.site)

    def require_some_left(self) -> None:
        if self._left < 0:
            raise Unsupported(f"compiling takes too long{self._remedy}, and most of the work is", self._busiest)
