"""Integers that are known only at run time: sizes, loop indices and what is computed from them.

A `Sym` is a polynomial over atoms. `==` compares structure, so it means "certainly equal"; `<`, `>`
and `bool` answer only what bounds can prove, and raise `NeedsValue` otherwise.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from numbers import Integral
from typing import Any, TypeAlias

from gradmend.compiler.errors import NeedsValue, Unsupported
from gradmend.compiler.ir.types import DType, kind_of

# Past the first intricacy, an integer is better computed once and given a name. Past the second, proofs take minutes.
INTRICATE, _MOST_INTRICATE = 16, 4000
_USUAL_DEGREE = 4


_serials = itertools.count(1)


class Value:
    """An array or a scalar. An integer scalar can be an atom of a `Sym`, with inclusive bounds."""

    __slots__ = ("dtype", "high", "is_buffer", "kind", "low", "order", "shape")

    def __init__(self, shape: Shape, dtype: DType, low: Dim | None = None, high: Dim | None = None) -> None:
        self.shape = shape
        self.dtype = dtype
        self.kind = kind_of(dtype)
        self.low = low
        self.high = high
        self.is_buffer = False
        self.order = (next(_serials), 0)

    def __repr__(self) -> str:
        return f"v{self.order[0]}"


@dataclass(frozen=True)
class Term:
    """An atom that no polynomial spells, such as `a // b`. `op` is a key of `TERMS`."""

    op: str
    a: Dim
    b: Dim

    def __post_init__(self) -> None:
        if self.intricacy > _MOST_INTRICATE:
            raise Unsupported("a size or an index is computed from itself too many times over")

    @cached_property
    def intricacy(self) -> int:
        return 1 + intricacy(self.a) + intricacy(self.b)

    @cached_property
    def values(self) -> dict[Value, None]:
        return dict.fromkeys((*values_in(self.a), *values_in(self.b)))

    @cached_property
    def order(self) -> tuple[Any, ...]:
        """Sorts after every atom that it is made of."""
        inner = [atom.order for side in (self.a, self.b) for atom in atoms(side)]
        latest = max(inner, default=(0, 0))
        return (latest[0], latest[1] + 1, self.op, _key(self.a), _key(self.b))


Atom: TypeAlias = "Value | Term"
Monomial: TypeAlias = "tuple[Atom, ...]"


class Sym:
    __slots__ = ("_hash", "terms")
    __array_ufunc__ = None

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sym) and self.terms == other.terms

    def __repr__(self) -> str:
        return spell(self, repr)

    def __add__(self, other: Any) -> Dim:
        if not is_dim(other):
            return NotImplemented
        terms = dict(self.terms)
        for monomial, factor in terms_of(other).items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return _normalised(terms)

    def __mul__(self, other: Any) -> Dim:
        if not is_dim(other):
            return NotImplemented
        if type(other) is int:
            return Sym({monomial: other * factor for monomial, factor in self.terms.items()}) if other else 0
        terms: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in terms_of(other).items():
                monomial = tuple(sorted(left + right, key=_order)) if left and right else left + right
                terms[monomial] = terms.get(monomial, 0) + a * b
        return _normalised(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Any) -> Dim:
        return self + other * -1 if is_dim(other) else NotImplemented

    def __rsub__(self, other: Any) -> Dim:
        return -self + other if is_dim(other) else NotImplemented

    def __floordiv__(self, other: Any) -> Dim:
        return floor_divide(self, other) if is_dim(other) else NotImplemented

    def __rfloordiv__(self, other: Any) -> Dim:
        return floor_divide(other, self) if is_dim(other) else NotImplemented

    def __mod__(self, other: Any) -> Dim:
        return remainder(self, other) if is_dim(other) else NotImplemented

    def __rmod__(self, other: Any) -> Dim:
        return remainder(other, self) if is_dim(other) else NotImplemented

    def __le__(self, other: Any) -> bool:
        return _decided(self, other) if is_dim(other) else NotImplemented

    def __ge__(self, other: Any) -> bool:
        return _decided(other, self) if is_dim(other) else NotImplemented

    def __lt__(self, other: Any) -> bool:
        return _decided(self + 1, other) if is_dim(other) else NotImplemented

    def __gt__(self, other: Any) -> bool:
        return _decided(other + 1, self) if is_dim(other) else NotImplemented

    def __bool__(self) -> bool:
        if at_most(1, self) or at_most(self, -1):
            return True
        raise _unknown(self)

    def __index__(self) -> int:
        value = pinned(self)
        if value is None:
            raise _unknown(self)
        return value


Dim: TypeAlias = "int | Sym"
Shape: TypeAlias = "tuple[Dim, ...]"


def _unknown(dim: Dim) -> NeedsValue:
    error = NeedsValue("Python needs the value of a size or index that is known only at run time")
    error.values = tuple(values_in(dim))
    return error


def pinned(dim: Dim) -> int | None:
    """The one value that the bounds of its atoms leave `dim`, if they do."""
    if not all(isinstance(value.low, int) and value.low == value.high for value in values_in(dim)):
        return None
    return int(evaluate(dim, lambda value: value.low, TERMS))


def _decided(a: Dim, b: Dim) -> bool:
    if at_most(a, b):
        return True
    if at_most(b + 1, a):
        return False
    raise _unknown(b - a)


def _order(atom: Atom) -> tuple[Any, ...]:
    return atom.order


def _key(dim: Dim) -> tuple[Any, ...]:
    return tuple(sorted((tuple(map(_order, monomial)), factor) for monomial, factor in terms_of(dim).items()))


def _normalised(terms: dict[Monomial, int]) -> Dim:
    terms = {monomial: factor for monomial, factor in terms.items() if factor}
    return Sym(terms) if any(terms) else terms.get((), 0)


def is_dim(value: Any) -> bool:
    return isinstance(value, (int, Sym, Integral))


@lru_cache(maxsize=4096)
def symbol(atom: Atom) -> Sym:
    return Sym({(atom,): 1})


def terms_of(dim: Dim) -> dict[Monomial, int]:
    return dim.terms if isinstance(dim, Sym) else {(): int(dim)}


def atoms(dim: Dim) -> set[Atom]:
    return {atom for monomial in dim.terms for atom in monomial} if isinstance(dim, Sym) else set()


def values_in(dim: Dim) -> Iterator[Value]:
    """Every IR value that `dim` is computed from."""
    for atom in sorted(atoms(dim), key=_order):
        if isinstance(atom, Term):
            yield from atom.values
        else:
            yield atom


def intricacy(dim: Dim) -> int:
    """The terms and high powers that it takes to spell `dim`. Each `rest = rest[1:]` or `k = k * k + 1` doubles it."""
    monomials = terms_of(dim)
    nested = sum(atom.intricacy for monomial in monomials for atom in monomial if isinstance(atom, Term))
    return nested + sum(max(len(monomial) - _USUAL_DEGREE, 0) ** 2 for monomial in monomials)


def product(dims: Shape) -> Dim:
    return reduce(operator.mul, dims, 1)


@lru_cache(maxsize=4096)
def linear_in(dim: Dim, atom: Atom) -> tuple[Dim, Dim] | None:
    """`(slope, rest)` with `dim == slope * atom + rest`, where neither part involves `atom`."""
    slope: dict[Monomial, int] = {}
    rest: dict[Monomial, int] = {}
    for monomial, factor in terms_of(dim).items():
        others = tuple(each for each in monomial if each != atom)
        nested = any(isinstance(each, Term) and atom in each.values for each in others)
        if nested or len(others) < len(monomial) - 1:
            return None
        (rest if len(others) == len(monomial) else slope)[others] = factor
    return _normalised(slope), _normalised(rest)


def evaluate(dim: Dim, lookup: Callable[[Value], Any], terms: Mapping[str, Callable[[Any, Any], Any]]) -> Any:
    """`dim` in any number system with `+` and `*`, given the value of each atom and the meaning of each term."""
    if not isinstance(dim, Sym):
        return dim
    done: dict[Term, Any] = {}

    def of(atom: Atom) -> Any:
        if not isinstance(atom, Term):
            return lookup(atom)
        if atom not in done:
            done[atom] = terms[atom.op](_summed(atom.a, of), _summed(atom.b, of))
        return done[atom]

    return _summed(dim, of)


@lru_cache(maxsize=4096)
def _in_order(dim: Sym) -> tuple[Monomial, ...]:
    return tuple(sorted(dim.terms, key=lambda monomial: tuple(map(_order, monomial))))


def _summed(dim: Dim, of: Callable[[Atom], Any]) -> Any:
    if not isinstance(dim, Sym):
        return dim
    parts = []
    for monomial in _in_order(dim):
        factor = dim.terms[monomial]
        factors = [*map(of, monomial), *([factor] if factor != 1 or not monomial else [])]
        parts.append(reduce(operator.mul, factors))
    return reduce(operator.add, parts)


def substitute(dim: Dim, replacements: Mapping[Value, Dim]) -> Dim:
    result: Dim = evaluate(dim, lambda value: replacements[value] if value in replacements else symbol(value), TERMS)
    return result


def spell(dim: Dim, name: Callable[[Value], str]) -> str:
    def of(atom: Atom) -> str:
        return f"{atom.op}({spell(atom.a, name)}, {spell(atom.b, name)})" if isinstance(atom, Term) else name(atom)

    terms = terms_of(dim)
    return " + ".join(
        "*".join([*([str(terms[monomial])] if terms[monomial] != 1 or not monomial else []), *map(of, monomial)])
        for monomial in sorted(terms, key=lambda monomial: tuple(map(_order, monomial)))
    )


def at_most(a: Dim, b: Dim) -> bool:
    """Whether `a <= b` follows from the atoms' bounds. False means "not known"."""
    gap = b - a
    if _never_negative(gap, 12):
        return True
    exact = pinned(gap)
    return exact is not None and exact >= 0


def _never_negative(dim: Dim, fuel: int) -> bool:
    if not isinstance(dim, Sym):
        return dim >= 0
    # Bounds mention only earlier atoms, so removing the latest one always makes progress.
    atom = max(atoms(dim), key=_order)
    parts = linear_in(dim, atom)
    if parts is None or not fuel:
        return False
    slope, rest = parts
    rising = _never_negative(slope, fuel - 1)
    if not rising and not _never_negative(-slope, fuel - 1):
        return False

    def holds_at(bound: Dim | None) -> bool:
        return bound is not None and _never_negative(slope * bound + rest, fuel - 1)

    if not isinstance(atom, Term):
        return holds_at(atom.low if rising else atom.high)
    if atom.op in ("minimum", "maximum"):
        return (all if rising == (atom.op == "minimum") else any)(map(holds_at, (atom.a, atom.b)))
    if not _never_negative(atom.b - 1, fuel - 1):
        return False
    if atom.op == "remainder":
        return holds_at(0 if rising else atom.b - 1)
    if rising and _never_negative(atom.a, fuel - 1) and holds_at(0):
        return True
    scaled = atom.a - atom.b + 1 if rising else atom.a
    return _never_negative(slope * scaled + rest * atom.b + atom.b - 1, fuel - 1)


def minimum(a: Dim, b: Dim) -> Dim:
    return a if at_most(a, b) else b if at_most(b, a) else _extreme("minimum", a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    return b if at_most(a, b) else a if at_most(b, a) else _extreme("maximum", a, b)


def _extreme(op: str, a: Dim, b: Dim) -> Sym:
    return symbol(Term(op, *sorted((a, b), key=_key)))


def _split(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """`(whole, rest)` with `a == whole * b + rest`."""
    if len(terms_of(b)) != 1:
        return (1, 0) if a == b else (0, a)
    ((divisor, scale),) = terms_of(b).items()
    whole: dict[Monomial, int] = {}
    for monomial, factor in terms_of(a).items():
        if factor % scale == 0 and all(monomial.count(atom) >= divisor.count(atom) for atom in divisor):
            left = list(monomial)
            for atom in divisor:
                left.remove(atom)
            whole[tuple(left)] = factor // scale
    quotient = _normalised(whole)
    return quotient, a - quotient * b


def floor_divide(a: Dim, b: Dim) -> Dim:
    """Python's `//`. The caller rules out a zero divisor."""
    if not isinstance(a, Sym) and not isinstance(b, Sym):
        return int(a) // int(b)
    whole, rest = _split(a, b)
    if rest == 0 or (at_most(0, rest) and at_most(rest + 1, b)):
        return whole
    if isinstance(rest, int) and isinstance(b, int):
        return whole + rest // b
    return whole + symbol(Term("floor_divide", rest, b))


def remainder(a: Dim, b: Dim) -> Dim:
    """Python's `%`. The caller rules out a zero divisor."""
    if not isinstance(a, Sym) and not isinstance(b, Sym):
        return int(a) % int(b)
    _, rest = _split(a, b)
    if rest == 0 or (at_most(0, rest) and at_most(rest + 1, b)):
        return rest
    if isinstance(rest, int) and isinstance(b, int):
        return rest % b
    return symbol(Term("remainder", rest, b))


# Each is named after the elementwise primitive that computes it.
TERMS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "floor_divide": floor_divide,
    "remainder": remainder,
    "minimum": minimum,
    "maximum": maximum,
}
