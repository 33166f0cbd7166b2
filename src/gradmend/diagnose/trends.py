"""Keeps a history for each optimizer, and has each cause's watcher look at it."""

from collections import Counter
from collections.abc import Hashable

from gradmend.diagnose import causes
from gradmend.diagnose.findings import Findings
from gradmend.diagnose.history import Blame, History, Watcher
from gradmend.diagnose.optimizers import Optimizers
from gradmend.diagnose.recorder import Request
from gradmend.diagnose.search import Verdict

_MOST_HISTORIES = 64  # a script may make an optimizer for every example


class Trends:
    def __init__(self, findings: Findings, optimizers: Optimizers) -> None:
        self._findings, self._optimizers = findings, optimizers
        self._watched: dict[Hashable, tuple[History, list[Watcher]]] = {}

    def check(self, request: Request) -> History:
        key = request.optimizer or (request.stack, *(source.key for source in request.sources[:1]))
        if key not in self._watched:
            if len(self._watched) >= _MOST_HISTORIES:
                del self._watched[min(self._watched, key=lambda other: self._watched[other][0].steps)]
            kinds = (causes.named(name).watcher for name in causes.names())
            self._watched[key] = History(request, request.optimizer), [kind() for kind in kinds if kind]
        history, watchers = self._watched[key]
        history.optimizer = history.optimizer or self._optimizers.of(request.sources)
        history.add(request)
        for watcher in list(watchers) if request.weights else ():
            if self._report(history, watcher.see(history, request)):
                watchers.remove(watcher)
        return history

    def finish(self) -> None:
        motions = [motion for history, _ in self._watched.values() for motion in history.motions.values()]
        moved = Counter(motion.source.key for motion in motions if not motion.is_still and motion.source.key)
        for history, watchers in self._watched.values():
            own = history.motions.values()
            history.trained_elsewhere = any(moved[motion.source.key] > (not motion.is_still) for motion in own)
            for watcher in watchers:
                self._report(history, watcher.conclude(history))

    def stalled(self) -> int:
        """The most steps that any optimizer or line has taken with no gradient at all, and a loss left to lower."""
        histories = (history for history, _ in self._watched.values() if history.looks > 2 and any(history.losses))
        weighted = (history for history in histories if all(each.source.key for each in history.motions.values()))
        return max((each.steps for each in weighted if not any(point.norm for point in each.points)), default=0)

    def _report(self, history: History, blame: Blame | None) -> bool:
        if blame is not None:
            self._findings.add(Verdict(blame.cut, []), list(blame.names), len(history.motions))
        return blame is not None
