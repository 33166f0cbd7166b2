"""Builtins that consume an iterable, written as Python for capture to follow. Their loops then roll like any other."""

from typing import Any


def gather(items: Any) -> Any:
    found = []
    for item in items:
        found.append(item)
    return found


def extend(target: Any, items: Any) -> None:
    for item in items:
        target.append(item)


def fold(function: Any, items: Any, initial: Any) -> Any:
    for item in items:
        initial = function(initial, item)
    return initial


def fold_from_first(function: Any, items: Any) -> Any:
    total = None
    for item in items:
        total = item if total is None else function(total, item)
    return total


def total(items: Any, start: Any = 0) -> Any:
    for item in items:
        start = start + item
    return start


def product(items: Any, *, start: Any = 1) -> Any:
    for item in items:
        start = start * item
    return start


def any_of(items: Any) -> Any:
    found = False
    for item in items:
        found = found | bool(item)
    return found


def all_of(items: Any) -> Any:
    holds = True
    for item in items:
        holds = holds & bool(item)
    return holds


def any_until_true(items: Any) -> Any:
    for item in items:  # noqa: SIM110
        if item:
            return True
    return False


def all_until_false(items: Any) -> Any:
    for item in items:  # noqa: SIM110
        if not item:
            return False
    return True


def extreme(items: Any, key: Any, is_better: Any) -> Any:
    best = None
    for item in items:
        score = key(item)
        if best is None or is_better(score, best[0]):
            best = (score, item)
    return best


def mapped(function: Any, rows: Any) -> Any:
    for row in rows:
        yield function(*row)


def filtered(function: Any, items: Any) -> Any:
    for item in items:
        if function(item):
            yield item


def numbered(items: Any, start: Any) -> Any:
    for item in items:
        yield start, item
        start = start + 1


def chained(*sources: Any) -> Any:
    for source in sources:
        yield from source


def accumulated(items: Any, function: Any, initial: Any) -> Any:
    if initial is not None:
        yield initial
    for item in items:
        initial = item if initial is None else function(initial, item)
        yield initial


def combinations(items: Any, r: Any, gap: Any, start: Any = 0, taken: Any = ()) -> Any:
    """With a `gap` of 0 an item may be taken again."""
    if r == 0:
        yield taken
    else:
        for place in range(start, len(items)):
            yield from combinations(items, r - 1, gap, place + gap, (*taken, items[place]))


def permutations(items: Any, r: Any, places: Any = (), taken: Any = ()) -> Any:
    if r == 0:
        yield taken
    else:
        for place in range(len(items)):
            if place not in places:
                yield from permutations(items, r - 1, (*places, place), (*taken, items[place]))


def picked(items: Any, places: Any) -> Any:
    for place in places:
        yield items[place]


def overwrite(target: Any, items: Any) -> None:
    for place, item in enumerate(items):
        target[place] = item


def first_of(items: Any) -> Any:
    first = None
    for item in items:
        if first is None:
            first = (item,)
    return first


def only_first_of(items: Any) -> Any:
    for item in items:
        return (item,)
    return None


def bisect(is_right: Any, a: Any, x: Any, lo: Any = 0, hi: Any = None, *, key: Any = None) -> Any:
    assert lo >= 0
    hi = len(a) if hi is None else hi
    while lo < hi:
        middle = (lo + hi) // 2
        item = a[middle] if key is None else key(a[middle])
        if x < item if is_right else not item < x:
            hi = middle
        else:
            lo = middle + 1
    return lo


def insort(is_right: Any, a: Any, x: Any, lo: Any = 0, hi: Any = None, *, key: Any = None) -> None:
    a.insert(bisect(is_right, a, x if key is None else key(x), lo, hi, key=key), x)


def _raise_in_heap(heap: Any, top: Any, place: Any, item: Any) -> None:
    while place > top and item < heap[(place - 1) // 2]:
        heap[place] = heap[(place - 1) // 2]
        place = (place - 1) // 2
    heap[place] = item


def _sink_in_heap(heap: Any, top: Any, item: Any) -> None:
    place = top
    while 2 * place + 1 < len(heap):
        child = 2 * place + 1
        if child + 1 < len(heap) and not heap[child] < heap[child + 1]:
            child += 1
        heap[place] = heap[child]
        place = child
    _raise_in_heap(heap, top, place, item)


def heap_push(heap: Any, item: Any) -> None:
    heap.append(item)
    _raise_in_heap(heap, 0, len(heap) - 1, item)


def heap_replace(heap: Any, item: Any) -> Any:
    least = heap[0]
    _sink_in_heap(heap, 0, item)
    return least


def heap_pop(heap: Any) -> Any:
    last = heap.pop()
    return heap_replace(heap, last) if heap else last


def heap_push_pop(heap: Any, item: Any) -> Any:
    return heap_replace(heap, item) if heap and heap[0] < item else item


def heapify(heap: Any) -> None:
    for place in range(len(heap) // 2 - 1, -1, -1):
        _sink_in_heap(heap, place, heap[place])


def first_sorted(reverse: Any, n: Any, iterable: Any, key: Any = None) -> Any:
    return sorted(iterable, key=key, reverse=reverse)[: max(n, 0)]


def holds(items: Any, sought: Any) -> Any:
    return any(item == sought for item in items)


def is_within(number: Any, start: Any, stop: Any, step: Any) -> Any:
    return (start <= number < stop if step > 0 else stop < number <= start) and (number - start) % step == 0


def chained_places(earlier: Any, last: Any, places: Any) -> None:
    for back in range(len(places)):
        places[len(places) - 1 - back] = last
        last = earlier[last]


def joined(join: Any, parts: Any, *args: Any, **kwargs: Any) -> Any:
    """For parts of uneven length."""
    whole = join((parts[0],), *args, **kwargs)
    for place in range(1, len(parts)):
        whole = join((whole, parts[place]), *args, **kwargs)
    return whole


def flattened(sources: Any) -> Any:
    for source in sources:
        yield from source


def count(items: Any, sought: Any) -> Any:
    return sum(int(item == sought) for item in items)


def rotate(items: Any, steps: Any) -> None:
    if items:
        before = items[:]
        for place in range(len(before)):
            items[place] = before[(place - steps) % len(before)]


def splice(target: Any, start: Any, size: Any, items: Any) -> None:
    if len(items) == size:
        for place, item in enumerate(items):
            target[start + place] = item
    else:
        del target[start : start + size]
        for place, item in enumerate(items):
            target.insert(start + place, item)
