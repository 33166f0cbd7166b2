"""What one pass over a function learns for the next.

A loop body is traced once, on guesses: a counter steps evenly, a sum keeps its type, a list is left
alone. Each guess is checked when the loop closes. A wrong one is noted here and the pass starts again,
so a fact can make a capture quicker or slower, but the graph that is kept never rests on a failed check.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any

from gradmend.compiler.errors import Unsupported

# A place in the run: the calls that led to an AST node, and the node.
Key = Hashable

UNROLLED, SHORT_ONES_UNROLLED = "unrolled", "short loops unrolled"
# The iterations of an unrolled loop share what is learnt in them, unless they prove too different.
APART = "iterations apart"
# The last resort: variables hold arrays whose length varies, and lists grow in loops that have no count.
VARYING = "lengths vary"
# After that: the objects that loops make are kept in pools.
POOLED = "objects are pooled"
# And if neither works: back to unrolling, at any length that is allowed.
_PATIENT = "patient"
# For each place that makes lists which have to be chains, the place that names their store.
CHAINS = "chains"
TABLE, VIEWS = "table", "items are views"
CHANGES_APPENDED = "an array that grows is changed in place"


class Restart(BaseException):
    """The pass has learnt something that makes going on pointless. Nothing but the driver catches it."""


class CannotRoll(Unsupported):
    """A loop cannot stay a loop, but unrolling it may help."""

    # The loop, where it has closed already. Otherwise it is one of those still open.
    loop: Any = None


class Unusable(ABC):
    """A stand-in that can be passed around, but must be resolved before it is computed with."""

    @abstractmethod
    def present(self) -> Any: ...


class Facts:
    def __init__(self, earlier: "Facts | None" = None) -> None:
        self.known: dict[Key, Any] = dict(earlier.known) if earlier else {}
        self._names: dict[Key, int] = dict(earlier._names) if earlier else {}
        # The lengths that looked like a batch's and are not.
        self.exact_sizes: set[int] = set(earlier.exact_sizes) if earlier else set()
        self.revisions: dict[Key, int] = {}
        self.has_changed = False
        self._would_vary = self._was_cut_short = False
        self.has_copied_records = False
        self.row_allocation_sites: dict[Key, list[Key]] = {}

    def lets_lengths_vary(self) -> bool:
        self._would_vary = True
        return bool(self.get(VARYING))

    def ask_for_chains(self, allocation_sites: list[Key]) -> None:
        """Starts again, if the lists that are made at those places can be chains of one store and are not yet."""
        noted = self.get(CHAINS) or {}
        stores = [noted.get(allocation_site, allocation_site) for allocation_site in allocation_sites]
        merged = dict.fromkeys(
            [*allocation_sites, *(allocation_site for allocation_site in noted if noted[allocation_site] in stores)],
            *stores[:1],
        )
        if self.lets_lengths_vary() and noted | merged != noted:
            tables = {key: fact for key, fact in self.known.items() if key[0] == TABLE}  # type: ignore[index]
            self.start_afresh(*filter(self.get, (VARYING, POOLED)))
            self.known.update(tables)
            raise self.restart_with(CHAINS, value=noted | merged)

    def cut_unrolling_short(self) -> bool:
        """Whether to leave a graph that is growing long, because a later resort may keep its loops."""
        is_cut = self._would_vary and not self.get(VARYING) and not self.get(_PATIENT)
        self._was_cut_short |= is_cut
        return is_cut

    def turn_to_next_resort(self) -> bool:
        """Start afresh in another way, if one is left that could change anything."""
        if self.get(_PATIENT):
            return False
        if self._would_vary and not self.get(VARYING):
            self.start_afresh(VARYING)
        elif self.has_copied_records and not self.get(POOLED):
            self.start_afresh(VARYING, POOLED)
        elif self._was_cut_short:
            self.start_afresh(_PATIENT)
        else:
            return False
        return True

    def start_afresh(self, *resorts: str) -> None:
        self.known, self.revisions, self.has_changed = {(each,): True for each in resorts}, {}, True

    def restart_with_exact(self, size: int) -> Restart:
        self.exact_sizes.add(size)
        self.start_afresh(*filter(self.get, (VARYING, POOLED, _PATIENT)))
        return Restart()

    def named(self, key: Key) -> int:
        """A short name for a long key, the same in every pass."""
        return self._names.setdefault(key, len(self._names))

    def get(self, *key: Hashable) -> Any:
        return self.known.get(key)

    def learn(self, *key: Hashable, value: Any = True) -> None:
        """Note a fact. The pass goes on, to find more, and is then thrown away."""
        self.known[key] = value
        self.revisions[key] = self.revisions.get(key, 0) + 1
        self.has_changed = True

    def times_learnt(self, *key: Hashable) -> int:
        return self.revisions.get(key, 0)

    def restart_with(self, *key: Hashable, value: Any = True) -> Restart:
        self.learn(*key, value=value)
        return Restart()
