"""Random numbers. They are drawn while tracing, in the order that Python would draw them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gradmend.compiler.frontend.library.values import weakly
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.facts import CannotRoll
from gradmend.compiler.frontend.tracing.values import settled
from gradmend.compiler.ir import sizes

_MOST_DRAWS = 1_000_000


def drawn(generator: Any, draw: Callable[[], Any]) -> Any:
    """Inside loops, every iteration's draw is made now, and the loop indices pick one."""
    b = builder()
    home = b.born.get(id(generator), (None, b.regions[0]))[1]
    around = [region.construct for region in b.regions_inside(home)]
    if id(generator) not in b.born:
        b.effects.before_drawing(generator)
    if not around:
        return draw()
    counts = [None if each.count is None or each.can_stop else sizes.pinned(each.count) or None for each in around]
    if None in counts or math.prod(filter(None, counts)) > _MOST_DRAWS:
        raise CannotRoll("how many random numbers are drawn depends on the data")
    if id(generator) in around[0].generators:
        raise CannotRoll("random numbers are drawn at two places in one loop")
    around[0].generators.add(id(generator))
    draws = [draw() for _ in range(math.prod(filter(None, counts)))]
    if not isinstance(draws[0], (int, float, np.generic, np.ndarray)):
        raise CannotRoll("Python objects are drawn inside a loop")
    table = b.lift(np.reshape(draws, (*filter(None, counts), *np.shape(draws[0]))))
    for loop in around:
        assert loop.index is not None
        table = table.leading(sizes.symbol(loop.index))
    return settled(weakly(table._copied(), type(draws[0]) in (int, float)))
