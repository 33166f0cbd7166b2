"""`itertools`, `bisect` and `heapq` on traced values. A rule gives `NotImplemented` to pass the call on."""

import bisect
import functools
import heapq
import itertools
import operator
from collections.abc import Callable
from typing import Any

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.library.values import copy
from gradmend.compiler.frontend.surface import Surface
from gradmend.compiler.frontend.tracing import prelude
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.functions import Stream
from gradmend.compiler.frontend.tracing.iteration import (
    Counted,
    Nested,
    Range,
    all_counted,
    combined,
    counted,
    items_of,
    read_ahead,
)
from gradmend.compiler.frontend.tracing.lists import Listed
from gradmend.compiler.frontend.tracing.objects import allocated, real
from gradmend.compiler.frontend.tracing.open_loop import SHORT
from gradmend.compiler.frontend.tracing.values import present
from gradmend.compiler.ir import sizes

_DEEPEST_CHOICE = 4


def _following(function: Callable[..., Any], *first: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: builder().call(function, *first, *args, **kwargs)


def _pairwise(iterable: Any) -> Counted:
    (source,) = map(read_ahead, all_counted([iterable]))
    return combined([source], sizes.maximum(source.count - 1, 0), lambda at: (source.item(at), source.item(at + 1)))


def _choices(function: Any, iterable: Any, r: Any = None) -> Any:
    """`itertools.combinations` and its like, as `r` loops."""
    b, items, r = builder(), present(iterable), real(r)
    if isinstance(items, (Counted, Listed)):
        items = b.call(list, items)
    is_numbers = isinstance(items, (range, Range, Surface)) or (isinstance(items, Listed) and items.is_staged)
    is_few = is_numbers and isinstance(count := b.call(len, items), int) and count ** (r or 0) <= SHORT
    if not is_numbers or is_few or r is None or not 0 < r <= _DEEPEST_CHOICE:
        return allocated(function(items_of(items), r))
    if isinstance(items, Surface) and len(items.shape) == 1:
        # Python takes the elements now, and later writes do not reach them.
        items = copy(items)
    if function is itertools.permutations:
        return b.call(prelude.permutations, items, r)
    return b.call(prelude.combinations, items, r, int(function is itertools.combinations))


def _sliced(iterable: Any, *bounds: Any) -> Any:
    """`itertools.islice` of a sequence."""
    b, items = builder(), present(iterable)
    if isinstance(items, Stream):
        raise Unsupported("a generator is cut short by `islice`")
    if not isinstance(items, (Surface, Listed, range, Range)) or (source := counted(items)) is None:
        return NotImplemented
    given = slice(*bounds)
    start, step = (b.as_dim(bound) for bound in (0 if given.start is None else given.start, real(given.step) or 1))
    stop = source.count if given.stop is None else b.as_dim(given.stop)
    for bound in (start, stop, step):
        b.require_at_most(0, bound, ValueError, "a bound of islice is negative", assumed=True)
    count = Range(start, sizes.minimum(stop, source.count), step).count
    return combined([source], count, lambda at: source.item(start + step * at))


RULES: dict[Any, Callable[..., Any]] = {
    itertools.product: lambda *iterables, repeat=1: Nested([*map(read_ahead, all_counted(iterables))] * repeat),
    itertools.pairwise: _pairwise,
    **{
        function: functools.partial(_choices, function)
        for function in (itertools.combinations, itertools.combinations_with_replacement, itertools.permutations)
    },
    itertools.chain: _following(prelude.chained),
    itertools.accumulate: lambda items, func=operator.add, *, initial=None: builder().call(
        prelude.accumulated, items, func, initial
    ),
    itertools.chain.from_iterable: _following(prelude.flattened),
    itertools.starmap: _following(prelude.mapped),
    itertools.islice: _sliced,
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
