"""Guesses at sizes that are known only at run time. They steer choices and never affect results."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from gradmend.compiler.backends.loops.statements import For
from gradmend.compiler.ir import bounds
from gradmend.compiler.ir.graph import Value
from gradmend.compiler.ir.sizes import Dim, Shape, evaluate

_TYPICAL_SIZE = 128
_TYPICAL_DATA = 16
# A size that is known to be at least many times this is guessed that many times larger.
_SMALL_BOUND = 64
_TERMS: dict[str, Callable[[Any, Any], Any]] = {
    "floor_divide": lambda a, b: a / (b or 1),
    "remainder": lambda a, b: operator.truediv(b, 2),
    "minimum": min,
    "maximum": max,
}


@lru_cache(maxsize=4096)
def guess(dim: Dim, size: int = _TYPICAL_SIZE) -> float:
    def typical(value: Value) -> float:
        if value.high is not None:
            return guess(value.high, size) / 2
        return _TYPICAL_DATA if value.low is None else size * max(1, guess(value.low) / _SMALL_BOUND)

    return max(float(evaluate(dim, typical, _TERMS)), 0.0)


# Unlike the rest of this module, it is certain. Bounds no longer change once a graph is captured.
constant_bound = lru_cache(maxsize=4096)(bounds.constant_bound)


def _extent(dim: Dim, size: int = _TYPICAL_SIZE) -> float:
    bound = None if isinstance(dim, int) else constant_bound(dim)
    return max(guess(dim, size) if bound is None else min(guess(dim, size), bound), 1.0)


def volume(shape: Shape, size: int = _TYPICAL_SIZE) -> float:
    return math.prod(_extent(dim, size) for dim in shape)


def trips(loop: For) -> float:
    count = _TYPICAL_DATA if loop.count is None else _extent(loop.count)
    return min(count, 4 * _TYPICAL_DATA) if loop.running else count
