"""`bisect` and `heapq`, written as Python for capture to follow. They make the same comparisons as the originals."""

import bisect
import heapq
from collections.abc import Callable
from typing import Any

from gradmend.compiler.capture import prelude
from gradmend.compiler.capture.builder import builder


def _following(function: Callable[..., Any], *first: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: builder().call(function, *first, *args, **kwargs)


RULES: dict[Any, Callable[..., Any]] = {
    bisect.bisect_left: _following(prelude.bisect, False),
    bisect.bisect_right: _following(prelude.bisect, True),
    bisect.insort_left: _following(prelude.insort, False),
    bisect.insort_right: _following(prelude.insort, True),
    heapq.heappush: _following(prelude.heap_push),
    heapq.heappop: _following(prelude.heap_pop),
    heapq.heapreplace: _following(prelude.heap_replace),
    heapq.heappushpop: _following(prelude.heap_push_pop),
    heapq.heapify: _following(prelude.heapify),
    heapq.nsmallest: _following(prelude.first_sorted, False),
    heapq.nlargest: _following(prelude.first_sorted, True),
}
