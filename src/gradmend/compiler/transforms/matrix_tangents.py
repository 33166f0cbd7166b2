"""The forward rules of linear algebra and the FFT, in the graph's own ops.

Each takes a `Writer`, the operands, the results and a tangent for each operand, and gives the results' tangents.
"""

from __future__ import annotations

import math
import string
from collections.abc import Callable, Sequence
from functools import partial, reduce

from gradmend.compiler.ir.graph import Span, Value
from gradmend.compiler.ir.sizes import Dim, at_most
from gradmend.compiler.transforms.writer import Writer

Values = Sequence[Value]
_LARGEST_BY_ROWS = 4


def _product(emit: Writer, *matrices: Value) -> Value:
    batch = string.ascii_uppercase[: len(matrices[0].shape) - 2]
    return reduce(partial(emit, "contract", spec=f"{batch}ij,{batch}jk->{batch}ik"), matrices)


def _t(emit: Writer, x: Value) -> Value:
    rank = len(x.shape)
    return emit("transpose", x, axes=(*range(rank - 2), rank - 1, rank - 2))


def _as_row(emit: Writer, x: Value) -> Value:
    return emit.reshape(x, (*x.shape[:-1], 1, x.shape[-1]))


def _as_column(emit: Writer, x: Value) -> Value:
    return emit.reshape(x, (*x.shape, 1))


def _mask(emit: Writer, relation: str, size: Dim) -> Value:
    """Where the column stands in that relation to the row."""
    places = emit("iota", size=size)
    return emit(relation, places, _as_column(emit, places))


def _where(emit: Writer, relation: str, x: Value) -> Value:
    return emit("where", _mask(emit, relation, x.shape[-1]), x, emit.number(0, x.dtype))


def _diagonal(emit: Writer, x: Value) -> Value:
    return emit("reduce", _where(emit, "equal", x), how="sum", axes=(len(x.shape) - 1,))


def _identity_like(emit: Writer, x: Value) -> Value:
    return emit.broadcast(emit("where", _mask(emit, "equal", x.shape[-1]), *_numbers(emit, x, 1, 0)), x.shape)


def _numbers(emit: Writer, like: Value, *numbers: float) -> list[Value]:
    return [emit.number(number, like.dtype) for number in numbers]


def _inverse(emit: Writer, x: Value, is_singular: Value) -> Value:
    """NaN for each singular matrix, so that one of a batch does not spoil the others."""
    identity, is_singular = _identity_like(emit, x), emit.reshape(is_singular, (*is_singular.shape, 1, 1))
    inverse = emit("solve", emit("where", is_singular, identity, x), identity)
    return emit("where", is_singular, emit.number(math.nan, x.dtype), inverse)


def _triangular_inverse(emit: Writer, x: Value) -> Value:
    is_zero = emit("equal", _diagonal(emit, x), emit.number(0, x.dtype))
    return _inverse(emit, x, emit("reduce", is_zero, how="any", axes=(len(x.shape) - 2,)))


def _over(emit: Writer, x: Value, divisor: Value) -> Value:
    return emit("strong_multiply", x, emit("divide", emit.number(1, x.dtype), divisor))


def _over_gaps(emit: Writer, x: Value, values: Value, how: str = "subtract") -> Value:
    """`x[i, j] / (values[j] - values[i])`, and zero on the diagonal."""
    gaps = emit(how, _as_row(emit, values), _as_column(emit, values))
    gaps = emit("where", _mask(emit, "equal", x.shape[-1]), emit.number(1, x.dtype), gaps)
    return _over(emit, _where(emit, "not_equal", x), gaps)


def _solve(emit: Writer, operands: Values, results: Values, tangents: Values) -> Values:
    return [emit("solve", operands[0], emit("subtract", tangents[1], _product(emit, tangents[0], *results)))]


def _relative_change(emit: Writer, x: Value, tangent: Value, is_singular: Value) -> Value:
    """Of the determinant."""
    terms = emit("strong_multiply", tangent, _t(emit, _inverse(emit, x, is_singular)))
    return emit("reduce", terms, how="sum", axes=(len(x.shape) - 2, len(x.shape) - 1))


def _det(emit: Writer, operands: Values, results: Values, tangents: Values) -> Values:
    (x,), (y,), (tangent,) = operands, results, tangents
    size = x.shape[-1]
    if isinstance(size, int) and size <= _LARGEST_BY_ROWS:
        # A determinant is linear in each row, which holds at a singular matrix too.
        rows = _as_column(emit, emit("iota", size=size))
        changed = (emit("where", emit("equal", rows, *_numbers(emit, rows, row)), tangent, x) for row in range(size))
        return [reduce(partial(emit, "add"), (emit("det", each) for each in changed), emit.zeros(y.shape, y.dtype))]
    is_singular = emit("equal", y, emit.number(0, y.dtype))
    emit.op(
        "require", emit("logical_not", is_singular), error=ValueError, message="a determinant is zero", assumed=True
    )
    return [emit("multiply", y, _relative_change(emit, x, tangent, is_singular))]


def _slogdet(emit: Writer, operands: Values, results: Values, tangents: Values) -> Values:
    sign = results[0]
    is_singular = emit("equal", sign, emit.number(0, sign.dtype))
    return [emit.zeros(sign.shape, sign.dtype), _relative_change(emit, operands[0], tangents[0], is_singular)]


def _cholesky(emit: Writer, operands: Values, results: Values, tangents: Values) -> Values:
    (lower,) = results
    inverse = emit("solve", lower, _identity_like(emit, lower))
    inner = _product(emit, inverse, *tangents, _t(emit, inverse))
    halved = emit("multiply", _where(emit, "equal", inner), emit.number(0.5, lower.dtype))
    return [_product(emit, lower, emit("add", _where(emit, "less", inner), halved))]


def _eigh(emit: Writer, operands: Values, results: Values, tangents: Values) -> Values:
    values, vectors = results
    inner = _product(emit, _t(emit, vectors), *tangents, vectors)
    return [_diagonal(emit, inner), _product(emit, vectors, _over_gaps(emit, inner, values))]


def _svd(emit: Writer, operands: Values, results: Values, tangents: Values) -> Values:
    (u, s, vh), (tangent,) = results, tangents
    v, half = _t(emit, vh), emit.number(0.5, s.dtype)
    inner = _product(emit, _t(emit, u), tangent, v)
    even, odd = (emit("multiply", emit(how, inner, _t(emit, inner)), half) for how in ("add", "subtract"))
    even, odd = _over_gaps(emit, even, s), _over_gaps(emit, odd, s, "add")
    left, right = _product(emit, u, emit("add", even, odd)), _product(emit, v, emit("subtract", even, odd))
    rows, columns = tangent.shape[-2:]
    if not at_most(rows, columns):
        outside = emit("subtract", _product(emit, tangent, v), _product(emit, u, inner))
        left = emit("add", left, _over(emit, outside, _as_row(emit, s)))
    if not at_most(columns, rows):
        outside = emit("subtract", _product(emit, _t(emit, tangent), u), _product(emit, v, _t(emit, inner)))
        right = emit("add", right, _over(emit, outside, _as_row(emit, s)))
    return [left, _diagonal(emit, inner), _t(emit, right)]


def _qr(emit: Writer, operands: Values, results: Values, tangents: Values) -> Values:
    (x,), (q, r), (tangent,) = operands, results, tangents
    square = Span(0, 1, q.shape[-1])
    scaled = _product(emit, emit.load(tangent, -1, square), _triangular_inverse(emit, emit.load(r, -1, square)))
    inner = _product(emit, _t(emit, q), scaled)
    below = _where(emit, "less", inner)
    turn = emit("subtract", emit("subtract", below, _t(emit, below)), inner)
    of_q = emit("add", _product(emit, q, turn), scaled)
    of_r = emit("add", _product(emit, _t(emit, of_q), x), _product(emit, _t(emit, q), tangent))
    is_upper = emit("less_equal", _as_column(emit, emit("iota", size=r.shape[-2])), emit("iota", size=r.shape[-1]))
    return [of_q, emit("where", is_upper, of_r, emit.number(0, r.dtype))]


def _fft(emit: Writer, operands: Values, results: Values, tangents: Values) -> Values:
    return emit.op("fft", *tangents, **({"real_size": results[0].shape[-1]} if len(results) == 1 else {}))


MATRIX_TANGENTS: dict[str, Callable[[Writer, Values, Values, Values], Values]] = {
    "solve": _solve,
    "det": _det,
    "slogdet": _slogdet,
    "cholesky": _cholesky,
    "eigh": _eigh,
    "svd": _svd,
    "qr": _qr,
    "fft": _fft,
}
