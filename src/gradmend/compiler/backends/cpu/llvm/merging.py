"""Picks the winner among lanes that have each searched their own iterations."""

import math

from gradmend.compiler.backends.cpu.llvm.assembly import Reg
from gradmend.compiler.backends.loops.schedule.searches import Search


def _across(how: str, vector: Reg) -> Reg:
    return vector.code.call(f"llvm.vector.reduce.{how}.{vector.suffix}", vector.element, 1, vector)


def winning_iteration(search: Search, best: Reg, found_at: Reg) -> Reg:
    """`found_at` is the iteration in which each lane last stored. Like it, the result is -1 if none did."""
    code, stored = best.code, found_at >= 0
    is_nan = stored & best.differs(best)
    has_nan = code.any(is_nan)
    worst = -math.inf if search.is_for_largest else math.inf
    extreme = _across("fmax" if search.is_for_largest else "fmin", (stored & ~is_nan).pick(best, worst))
    rivals = has_nan.pick(is_nan, stored & best.equals(extreme))
    # Read as unsigned, -1 is the largest.
    places = rivals.pick(found_at, -1)
    first, last = _across("umin", places), _across("smax", places)
    return has_nan.pick(last if search.prefers_last_nan else first, last if search.prefers_last else first)
