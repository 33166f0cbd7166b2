"""Dense linear algebra as loops, which are then differentiated like any others."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gradmend.compiler.backends.cpu.failures import NO_PIVOT, NOT_POSITIVE_DEFINITE, SINGULAR
from gradmend.compiler.backends.loops.arrays import ARRAY_RULES, Lazy, copied, held_in, settled
from gradmend.compiler.backends.loops.builder import Builder
from gradmend.compiler.backends.loops.statements import Memory, Position, literal
from gradmend.compiler.ir.sizes import Dim

_LARGEST_BY_COFACTORS = 4


def _less_products(b: Builder, start: Any, count: Dim, factors: Callable[[Dim], tuple[Any, Any]]) -> Any:
    total = b.cell(start)
    with b.loop(count) as k:
        b.store(total, (), b.op("negative", b.op("multiply", *factors(k))), add=True)
    return b.load(total)


def _pivot(b: Builder, matrix: Memory, column: Dim, if_singular: int) -> Dim:
    largest, winner = b.cell(literal(-1, matrix.dtype)), b.cell(column)
    with b.loop(matrix.shape[0] - column) as below:
        size = b.op("absolute", b.load(matrix, (column + below, column)))
        with b.when(b.op("less", b.load(largest), size)):
            b.store(largest, (), size)
            b.store(winner, (), column + below)
    b.check(b.op("not_equal", b.load(largest), 0.0), if_singular)
    row: Dim = b.load(winner)
    return row


def _eliminate(b: Builder, if_singular: int, matrix: Memory, order: Memory | None = None) -> Any:
    """Gaussian elimination with row pivots, which leaves the LU factors. The rows of `order` are swapped alike.

    Gives the sign of the rows' permutation.
    """
    size, sign = matrix.shape[0], b.cell(one := literal(1, matrix.dtype))
    with b.loop(size) as k:
        pivot = _pivot(b, matrix, k, if_singular)
        b.store(sign, (), b.op("multiply", b.load(sign), b.op("where", b.op("equal", pivot, k), one, -1.0)))
        for memory in filter(None, (matrix, order)):
            with b.loops(memory.shape[1:]) as at:
                upper, lower = b.load(memory, (k, *at)), b.load(memory, (pivot, *at))
                b.store(memory, (k, *at), lower)
                b.store(memory, (pivot, *at), upper)
        with b.loop(size - k - 1) as below:
            row = k + 1 + below
            factor = b.op("divide", b.load(matrix, (row, k)), b.load(matrix, (k, k)))
            b.store(matrix, (row, k), factor)
            with b.loop(size - k - 1) as step:
                change = b.op("multiply", b.op("negative", factor), b.load(matrix, (k, k + 1 + step)))
                b.store(matrix, (row, k + 1 + step), change, add=True)
    return b.load(sign)


def _one_matrix(x: Lazy, batch: Position) -> Lazy:
    return x.view(x.shape[-2:], lambda at: x.at(batch + at))


def _constant(b: Builder, x: Lazy) -> Lazy:
    return x.view(x.shape, lambda at: b.op("stop_gradient", x.at(at)))


def _substituted(b: Builder, factors: Memory, order: Memory, right: Lazy, is_reversed: bool) -> Lazy:
    """The solution, from the LU factors. Each sum is kept in a register, or with `is_reversed`, in its reversal."""
    x = copied(b, right.view(right.shape, lambda at: right.at((b.load(order, at[:1]), at[1]))))
    size, columns = right.shape
    for is_upper in (False, True):

        def nth(n: Dim, is_upper: bool = is_upper) -> Dim:
            return size - 1 - n if is_upper else n

        with b.loops((columns, size)) as (column, done):
            row = nth(done)

            def pair(k: Dim, row: Dim = row, column: Dim = column) -> tuple[Any, Any]:
                return b.load(factors, (row, nth(k))), b.load(x, (nth(k), column))

            value = _less_products(b, b.load(x, (row, column)), 0 if is_reversed else done, pair)
            value = b.op("divide", value, b.load(factors, (row, row))) if is_upper else value
            b.store(x, (row, column), value)
            with b.loop(size - 1 - done if is_reversed else 0) as step:
                later = nth(done + 1 + step)
                change = b.op("multiply", value, b.load(factors, (later, row)))
                b.store(x, (later, column), b.op("negative", change), add=True)
    return held_in(b, x)


def _solve(b: Builder, a: Lazy, right: Lazy) -> Lazy:
    """The gradient is that of one step of refinement with the same factors, so nothing is factorised again."""
    a, right = (settled(b, x) if x.cost else x for x in (a, right))
    result = b.alloc(Memory(a.dtype, right.shape))
    with b.loops(right.shape[:-2]) as batch:
        matrix, sides = _one_matrix(a, batch), _one_matrix(right, batch)
        factors, order = copied(b, _constant(b, matrix)), copied(b, ARRAY_RULES["iota"](b, a.shape[-1]))
        _eliminate(b, SINGULAR, factors, order)
        x = _substituted(b, factors, order, _constant(b, sides), is_reversed=False)
        rest = copied(b, sides)
        with b.loops((*rest.shape, a.shape[-1])) as (i, j, k):
            b.store(rest, (i, j), b.op("multiply", matrix.at((i, k)), b.op("negative", x.at((k, j)))), add=True)
        step = _substituted(b, factors, order, held_in(b, rest), is_reversed=True)
        with b.loops(x.shape) as at:
            b.store(result, batch + at, b.op("straight_through", x.at(at), step.at(at)))
    return held_in(b, result)


def _cholesky(b: Builder, x: Lazy) -> Lazy:
    lower = b.alloc(Memory(x.dtype, x.shape))
    b.clear(lower)
    with b.loops(x.shape[:-1]) as (*batch, i):

        def rest(j: Dim) -> Any:
            start = x.at((*batch, i, j))
            return _less_products(b, start, j, lambda k: (b.load(lower, (*batch, i, k)), b.load(lower, (*batch, j, k))))

        with b.loop(i) as j:
            b.store(lower, (*batch, i, j), b.op("divide", rest(j), b.load(lower, (*batch, j, j))))
        square = rest(i)
        b.check(b.op("logical_not", b.op("less_equal", square, 0.0)), NOT_POSITIVE_DEFINITE)
        b.store(lower, (*batch, i, i), b.op("sqrt", square))
    return held_in(b, lower)


def _slogdet(b: Builder, x: Lazy) -> tuple[Lazy, Lazy]:
    signs, logs = (b.alloc(Memory(x.dtype, x.shape[:-2])) for _ in range(2))
    with b.loops(x.shape[:-2]) as batch:
        matrix = copied(b, _one_matrix(x, batch))
        sign, total = b.cell(_eliminate(b, NO_PIVOT, matrix)), b.cell(literal(0, x.dtype))
        with b.loop(x.shape[-1]) as k:
            pivot = b.load(matrix, (k, k))
            b.store(sign, (), b.op("multiply", b.load(sign), b.op("sign", pivot)))
            b.store(total, (), b.op("log", b.op("absolute", pivot)), add=True)
        b.store(signs, batch, b.load(sign))
        b.store(logs, batch, b.load(total))
    return held_in(b, signs), held_in(b, logs)


def _det(b: Builder, x: Lazy) -> Lazy:
    """A small one is by cofactors, which unlike elimination has the right derivative at a singular matrix."""
    if x.shape[-1] not in range(_LARGEST_BY_COFACTORS + 1):
        signs, logs = _slogdet(b, x)
        return settled(b, logs.view(logs.shape, lambda at: b.op("multiply", signs.at(at), b.op("exp", logs.at(at)))))
    x = settled(b, x) if x.cost else x

    def minor(batch: Position, columns: list[int]) -> Any:
        total = literal(not columns, x.dtype)
        for n, column in enumerate(columns):
            rest = minor(batch, columns[:n] + columns[n + 1 :])
            term = b.op("multiply", x.at((*batch, x.shape[-1] - len(columns), column)), rest)
            total = b.op("subtract" if n % 2 else "add", total, term) if n else term
        return total

    return settled(b, Lazy(x.shape[:-2], x.dtype, lambda batch: minor(batch, list(range(x.shape[-1])))))


ALGORITHMS: dict[str, Callable[..., Any]] = {
    "solve": _solve,
    "cholesky": _cholesky,
    "det": _det,
    "slogdet": _slogdet,
}
