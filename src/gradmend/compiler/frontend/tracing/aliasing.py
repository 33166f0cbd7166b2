"""Checks that copying arrays round a loop does what Python's sharing of them would."""

from __future__ import annotations

from gradmend.compiler.frontend.tracing.facts import CannotRoll
from gradmend.compiler.frontend.tracing.regions import Region
from gradmend.compiler.frontend.tracing.storage import ALIASED, Storage


class Copy:
    """The arrays of a variable that is copied round a loop: before it, and at the top and the bottom of the body."""

    starts: list[Storage]
    loaded: list[Storage]
    ends: list[Storage]


def _family(storages: list[Storage]) -> set[Storage]:
    return {each for storage in storages for each in (storage, *storage.aliases)}


def _dependencies(storages: list[Storage]) -> set[Storage]:
    return {dependency for each in _family(storages) for dependency in each.dependencies}


def _older(storages: set[Storage], loop: Region) -> set[Storage]:
    return {each for each in storages if each.home.is_open and each.home.depth < loop.depth}


def check_iterations(copies: list[Copy], loop: Region) -> None:
    """Called at the bottom of the body."""
    starts = _older(_family([start for copy in copies for start in copy.starts]), loop)
    if any(each.was_written for copy in copies for each in _family(copy.loaded) - starts):
        _check_exclusive(copies, loop, starts)
    for copy in copies:
        # `previous = table[i]`: the next iteration must be done with it before it writes to the table.
        writes = [loop.written[each] for each in _family(copy.ends) | _dependencies(copy.ends) if each in loop.written]
        if writes and any(each.read_at >= min(writes) for each in _family(copy.loaded) - starts):
            raise CannotRoll(ALIASED)


def _check_exclusive(copies: list[Copy], loop: Region, starts: set[Storage]) -> None:
    """A carried array is changed in place, so at no time may another name share it."""
    changed = [copy for copy in copies if any(each.was_written for each in _family(copy.loaded) - starts)]
    feeding = _feeding(changed, copies)
    changes_items = any(each.has_changed_items for copy in changed for each in _family(copy.loaded))
    for copy in feeding:
        if changes_items and any(each.shares_rows for each in _family(copy.ends)):
            raise CannotRoll(ALIASED)
        if _older(_family(copy.ends), loop) - starts or any(each.has_escaped for each in _family(copy.ends)):
            raise CannotRoll(ALIASED)
        for other in copies:
            if other is not copy and (set(copy.ends) & _family(other.ends) or set(copy.starts) & _family(other.starts)):
                raise CannotRoll(ALIASED)
        for start in _family(copy.starts):
            if start.is_read_only or start.has_escaped:
                raise CannotRoll(ALIASED)
            if start.home.is_open and start.home.depth < loop.depth:
                start.go_stale(loop)


def _feeding(sinks: list[Copy], copies: list[Copy]) -> list[Copy]:
    """`sinks`, and the variables whose array can reach one of them, as in `old, new = new, old`."""
    found = list(sinks)
    for copy in found:
        found += [other for other in copies if other not in found and _family(copy.ends) & set(other.loaded)]
    return found


def alias_results(results: dict[Copy, list[Storage]], copies: list[Copy], loop: Region, surely_ran: bool) -> None:
    """Called after the loop, with the storages of what each variable now holds."""
    for copy, storages in results.items():
        ends = _family([end for each in _feeding([copy], copies) for end in each.ends])
        shared = _older(ends | (set() if surely_ran else _family(copy.starts)), loop)
        for other, theirs in results.items():
            shared |= set(theirs) if other is not copy and set(copy.ends) & _family(other.ends) else set()
        for storage in storages:
            storage.has_escaped |= any(each.has_escaped for each in ends)
            storage.shares_rows |= any(each.shares_rows for each in ends)
            storage.depend_on(_dependencies(list(ends)))
            for each in shared:
                if not each.is_stale:
                    storage.alias_with(each)
