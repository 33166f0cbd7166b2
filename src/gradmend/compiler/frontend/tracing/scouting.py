"""Looks past an arm that cannot be traced yet, because it reads a list or dict that only later code fills.

A pass that leaves arms out can learn that such a list grows. Its graph is never kept.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import dropwhile

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.tracing.facts import Key
from gradmend.compiler.frontend.tracing.regions import Region

_MOST_IN_VAIN = 4


class Scouting:
    def __init__(self) -> None:
        # For each branch, the way that it is made to go.
        self.detours: dict[Key, bool] = {}
        self._in_vain: set[Key] = set()

    def goes_round(self, error: Exception, regions: Sequence[Region]) -> bool:
        """Whether the next pass will leave out the arm that `error` came from. `regions` were open then."""
        if isinstance(error, Unsupported) or len(self._in_vain) >= _MOST_IN_VAIN:
            return False
        for region in reversed([*dropwhile(lambda region: not region.construct.is_loop, regions)]):
            key = region.construct.key
            if region.arm is not None and key not in self._in_vain and key not in self.detours:
                self.detours[key] = not region.arm
                return True
        return False

    def end(self, has_learnt: bool) -> None:
        if not has_learnt:
            self._in_vain.update(self.detours)
        self.detours.clear()
