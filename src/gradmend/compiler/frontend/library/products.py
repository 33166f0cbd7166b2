"""Sums of products, all of which become the `contract` primitive."""

from collections import Counter
from string import ascii_letters
from typing import Any

from gradmend.compiler.frontend.engine import bind
from gradmend.compiler.frontend.library.arithmetic import conjugate, multiply
from gradmend.compiler.frontend.library.axes import as_int, as_ints, flattened, one_axis, permuted, rank_of, reshaped
from gradmend.compiler.frontend.library.complex_pair import Complex
from gradmend.compiler.frontend.library.creation import iota
from gradmend.compiler.frontend.library.joining import stack
from gradmend.compiler.frontend.library.reductions import sum_
from gradmend.compiler.frontend.library.registry import followed_by, method, numpy
from gradmend.compiler.frontend.library.shapes import moveaxis
from gradmend.compiler.frontend.library.ufuncs import ufunc
from gradmend.compiler.frontend.library.values import (
    Traced,
    agreed,
    as_kind,
    as_view,
    asarray,
    cast,
    common_dtype,
    moved,
    promoted,
    shown,
)
from gradmend.compiler.ir.sizes import Dim, Sym, product

# An array, with a letter for each of its axes.
Labelled = tuple[Traced, str]


def _contract(a: Traced, b: Traced, spec: str) -> Traced:
    if isinstance(a, Complex) and isinstance(b, Complex):
        real = _contract(a.real, b.real, spec) - _contract(a.imag, b.imag, spec)
        return Complex(real, _contract(a.real, b.imag, spec) + _contract(a.imag, b.real, spec))
    if isinstance(a, Complex):
        return a.map(lambda part: _contract(part, b, spec))
    if isinstance(b, Complex):
        return b.map(lambda part: _contract(a, part, spec))
    (a, b), dtype = promoted(a, b)
    if dtype.kind == "b":
        a, b = as_kind(a, "i"), as_kind(b, "i")
    return cast(bind("contract", a, b, spec=spec), dtype)


def _without_repeats(x: Traced, letters: str) -> Labelled:
    """The diagonals that a repeated letter asks for."""
    for letter in [letter for letter, count in Counter(letters).items() if count > 1]:
        axes = [axis for axis, each in enumerate(letters) if each == letter]
        rest = [axis for axis, each in enumerate(letters) if each != letter]
        for axis in axes:
            agreed(x.shape[axis], x.shape[axes[0]], f"einsum: the axes named '{letter}' differ in size")
        x = as_view(moved("gather", permuted(x, axes + rest), *[iota(x.shape[axes[0]])] * len(axes)), x)
        letters = letter + letters.replace(letter, "")
    return x, letters


def _summed(term: Labelled, wanted: str) -> Labelled:
    """Sums over the letters that nothing else needs."""
    x, letters = term
    axes = tuple(axis for axis, letter in enumerate(letters) if letter not in wanted)
    return (sum_(x, axes, x.dtype), "".join(each for each in letters if each in wanted)) if axes else term


def _unbroadcast(terms: list[Labelled], may_broadcast: str) -> list[Labelled]:
    """Checks that the sizes agree, and drops the axes of size 1 that only broadcast."""
    sizes: dict[str, Dim] = {}
    for x, letters in terms:
        for letter, size in zip(letters, x.shape, strict=True):
            if letter not in sizes or (sizes[letter] == 1 and letter in may_broadcast):
                sizes[letter] = size
            elif sizes[letter] != size and (size != 1 or letter not in may_broadcast):
                agreed(sizes[letter], size, f"shapes {' and '.join(shown(x.shape) for x, _ in terms)} not aligned")
    result = []
    for x, letters in terms:
        kept = [
            (letter, size)
            for letter, size in zip(letters, x.shape, strict=True)
            if size != 1 or sizes[letter] == 1 or letter not in may_broadcast
        ]
        result.append((reshaped(x, tuple(size for _, size in kept)), "".join(letter for letter, _ in kept)))
    return result


def _cheapest_pair(terms: list[Labelled], wanted: str) -> tuple[int, int]:
    """The two terms whose product is smallest. A symbolic size counts as a typical batch."""
    sizes = {
        letter: 64 if isinstance(size, Sym) else size
        for x, letters in terms
        for letter, size in zip(letters, x.shape, strict=True)
    }

    def cost(places: tuple[int, int]) -> Dim:
        others = wanted + "".join(letters for place, (_, letters) in enumerate(terms) if place not in places)
        return product(tuple(sizes[letter] for letter in set(terms[places[0]][1] + terms[places[1]][1]) & set(others)))

    return min(((i, j) for j in range(len(terms)) for i in range(j)), key=cost)


def contracted(terms: list[Labelled], wanted: str, may_broadcast: str = "") -> Traced:
    """`einsum` of two or more labelled arrays."""
    terms = _unbroadcast(terms, may_broadcast)
    while len(terms) > 1:
        i, j = _cheapest_pair(terms, wanted) if len(terms) > 2 else (0, 1)
        second, first = terms.pop(j), terms.pop(i)
        later = wanted + "".join(letters for _, letters in terms)
        (a, left), (b, right) = _summed(first, later + second[1]), _summed(second, later + first[1])
        result = "".join(letter for letter in dict.fromkeys(left + right) if letter in later) if terms else wanted
        if set(left + right) == set(result):
            terms.append((multiply(_spread(a, left, result), _spread(b, right, result)), result))
        else:
            terms.append((_contract(a, b, f"{left},{right}->{result}"), result))
    return terms[0][0]


def _spread(x: Traced, letters: str, wanted: str) -> Traced:
    """`x` arranged to broadcast against an array labelled `wanted`."""
    x = permuted(x, [letters.index(letter) for letter in wanted if letter in letters])
    items = tuple(slice(None) if letter in letters else None for letter in wanted)
    return x if not letters or len(letters) == len(wanted) else x._sliced(items)


def _from_sublists(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    def spelt(sublist: Any) -> str:
        return "".join("..." if each is Ellipsis else sorted(ascii_letters)[each] for each in sublist)

    output = "->" + spelt(arguments[-1]) if len(arguments) % 2 else ""
    return ",".join(map(spelt, arguments[1::2])) + output, *arguments[:-1:2]


@numpy()
def einsum(*arguments: Any, optimize: Any = False, dtype: Any = None) -> Traced:
    spec, *values = arguments if isinstance(arguments[0], str) else _from_sublists(arguments)
    given, arrow, wanted = spec.replace(" ", "").partition("->")
    arrays = [asarray(x) if dtype is None else cast(x, dtype) for x in values]
    if len(arrays) != given.count(",") + 1:
        raise ValueError("einsum: the subscripts do not match the number of operands")
    spare = "".join(letter for letter in ascii_letters if letter not in spec)
    terms, widest = [], 0
    for x, letters in zip(arrays, given.split(","), strict=True):
        hidden = max(x.ndim - len(letters) + 3, 0) if "..." in letters else 0
        letters, widest = letters.replace("...", spare[:hidden][::-1]), max(widest, hidden)
        if len(letters) != x.ndim:
            raise ValueError(f"einsum: '{letters}' does not name the axes of an array of shape {shown(x.shape)}")
        terms.append(_without_repeats(x, letters))
    if not arrow:
        wanted = "..." + "".join(sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1))
    wanted = wanted.replace("...", spare[:widest][::-1])
    if len(set(wanted)) < len(wanted) or set(wanted) - {letter for _, letters in terms for letter in letters}:
        raise ValueError(f"einsum: the output subscripts of '{spec}' repeat, or never appear in an input")
    if len(terms) > 1:
        return contracted(terms, wanted, ascii_letters)
    x, letters = _summed(terms[0], wanted)
    return permuted(x, [letters.index(letter) for letter in wanted])


@ufunc("matmul linalg.matmul")
def matmul(a: Any, b: Any) -> Traced:
    a, b = asarray(a), asarray(b)
    if not a.shape or not b.shape:
        raise ValueError("matmul: an operand does not have enough dimensions")
    batch = ascii_letters[11 : 9 + max(a.ndim, b.ndim)]
    left = (batch + "ik")[-a.ndim :]
    right = (batch + "kj")[-b.ndim :] if b.ndim > 1 else "k"
    return contracted([(a, left), (b, right)], batch + "i" * (a.ndim > 1) + "j" * (b.ndim > 1), batch)


@numpy("tensordot linalg.tensordot")
def tensordot(a: Any, b: Any, axes: Any = 2) -> Traced:
    a, b = asarray(a), asarray(b)
    if isinstance(axes, (list, tuple)) or rank_of(axes):
        mine, theirs = map(as_ints, axes)
    else:
        mine, theirs = tuple(range(-as_int(axes), 0)), tuple(range(as_int(axes)))
    left, right = ascii_letters[: a.ndim], list(ascii_letters[a.ndim : a.ndim + b.ndim])
    for own, other in zip(mine, theirs, strict=True):
        right[one_axis(other, b.ndim)] = left[one_axis(own, a.ndim)]
    letters = left + "".join(right)
    return contracted([(a, left), (b, "".join(right))], "".join(each for each in letters if letters.count(each) == 1))


@method()
@numpy()
@followed_by("out")
def dot(a: Any, b: Any) -> Traced:
    a, b = asarray(a), asarray(b)
    return tensordot(a, b, (-1, max(b.ndim - 2, 0))) if a.shape and b.shape else multiply(a, b)


@numpy()
def inner(a: Any, b: Any) -> Traced:
    a, b = asarray(a), asarray(b)
    return tensordot(a, b, (-1, -1)) if a.shape and b.shape else multiply(a, b)


def conjugated(x: Any) -> Traced:
    """The conjugate, with no copy of a real array."""
    x = asarray(x)
    return conjugate(x) if isinstance(x, Complex) else x


@numpy()
def vdot(a: Any, b: Any) -> Traced:
    return dot(conjugated(flattened(asarray(a))), flattened(asarray(b)))


@numpy("vecdot linalg.vecdot")
def vecdot(a: Any, b: Any, *, axis: Any = -1) -> Traced:
    return einsum("...i,...i->...", moveaxis(conjugated(a), axis, -1), moveaxis(b, axis, -1))


@numpy("outer linalg.outer")
def outer(a: Any, b: Any) -> Traced:
    return flattened(asarray(a))[:, None] * flattened(asarray(b))


@numpy()
def kron(a: Any, b: Any) -> Traced:
    a, b = asarray(a), asarray(b)
    rank = max(a.ndim, b.ndim)
    left, right = ((1,) * (rank - x.ndim) + x.shape for x in (a, b))
    blocks = multiply(reshaped(a, sum(((n, 1) for n in left), ())), reshaped(b, sum(((1, n) for n in right), ())))
    return reshaped(blocks, tuple(m * n for m, n in zip(left, right, strict=True)))


@numpy("cross linalg.cross")
def cross(a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None) -> Traced:
    if axis is not None:
        axisa = axisb = axisc = axis
    u, v = list(moveaxis(a, axisa, 0)), list(moveaxis(b, axisb, 0))
    if len(u) not in (2, 3) or len(v) not in (2, 3):
        raise ValueError("incompatible dimensions for cross product (dimension must be 2 or 3)")
    last = u[0] * v[1] - u[1] * v[0]
    if len(u) == len(v) == 2:
        return last
    zero = cast(0, common_dtype(last))
    u, v = [*u, zero], [*v, zero]
    return stack([u[1] * v[2] - u[2] * v[1], u[2] * v[0] - u[0] * v[2], last], axisc)


numpy.update(
    {
        "matvec": lambda a, b: einsum("...ij,...j->...i", a, b),
        "vecmat": lambda a, b: einsum("...i,...ij->...j", conjugated(a), b),
    }
)
