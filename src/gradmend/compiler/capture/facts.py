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
CHANGES_PILES = "an array that grows is changed in place"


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
        self.revisions: dict[Key, int] = {}
        self.is_news = False
        self._would_vary = False

    def lets_lengths_vary(self) -> bool:
        self._would_vary = True
        return bool(self.get(VARYING))

    def turn_to_varying_lengths(self) -> bool:
        """Start afresh with `VARYING`, if that is new and could change anything."""
        if not self._would_vary or self.get(VARYING):
            return False
        self.known, self.revisions = {(VARYING,): True}, {}
        return True

    def named(self, key: Key) -> int:
        """A short name for a long key, the same in every pass."""
        return self._names.setdefault(key, len(self._names))

    def get(self, *key: Hashable) -> Any:
        return self.known.get(key)

    def learn(self, *key: Hashable, value: Any = True) -> None:
        """Note a fact. The pass goes on, to find more, and is then thrown away."""
        self.known[key] = value
        self.revisions[key] = self.revisions.get(key, 0) + 1
        self.is_news = True

    def times_learnt(self, *key: Hashable) -> int:
        return self.revisions.get(key, 0)

    def restart_with(self, *key: Hashable, value: Any = True) -> Restart:
        self.learn(*key, value=value)
        return Restart()
