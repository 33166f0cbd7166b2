"""Bounds on a size in terms of chosen values alone."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

from gradmend.compiler.ir.sizes import (
    Dim,
    Term,
    Value,
    at_most,
    atoms,
    floor_divide,
    linear_in,
    maximum,
    minimum,
    symbol,
    values_in,
)


def upper_bound(dim: Dim, is_fixed: Callable[[Value], bool]) -> Dim | None:
    """A bound on `dim` made only of the values that `is_fixed` accepts, or None if there is none."""
    loose = [atom for atom in atoms(dim) if not all(map(is_fixed, values_in(symbol(atom))))]
    if not loose:
        return dim
    atom = max(loose, key=lambda each: each.order)
    parts = linear_in(dim, atom)
    if parts is None:
        return None
    slope, rest = parts
    rising = at_most(0, slope)
    if not rising and not at_most(slope, 0):
        return None

    def at(bound: Dim | None) -> Dim | None:
        return None if bound is None else upper_bound(slope * bound + rest, is_fixed)

    if not isinstance(atom, Term):
        return at(atom.high if rising else atom.low)
    if atom.op in ("minimum", "maximum"):
        found = [bound for bound in map(at, (atom.a, atom.b)) if bound is not None]
        if rising == (atom.op == "maximum"):
            return maximum(*found) if len(found) == 2 else None
        return reduce(minimum, found) if found else None
    if not at_most(1, atom.b):
        return None
    if atom.op == "remainder":
        return at(atom.b - 1 if rising else 0)
    reach = upper_bound(atom.a if rising else -atom.a, is_fixed)
    if reach is None or not all(map(is_fixed, values_in(atom.b))):
        return None
    return at(floor_divide(reach if rising else -reach, atom.b))


def constant_bound(dim: Dim) -> int | None:
    bound = upper_bound(dim, lambda _: False)
    return bound if isinstance(bound, int) else None
