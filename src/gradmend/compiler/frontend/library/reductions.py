"""Reductions and running totals."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradmend.compiler.frontend.engine import bind
from gradmend.compiler.frontend.library import arithmetic
from gradmend.compiler.frontend.library.axes import along, permuted, require_order, reshaped, some_axes, with_axis
from gradmend.compiler.frontend.library.complex_pair import Complex
from gradmend.compiler.frontend.library.creation import ones
from gradmend.compiler.frontend.library.joining import concatenate, stack
from gradmend.compiler.frontend.library.registry import followed_by, method, numpy
from gradmend.compiler.frontend.library.transcendental import log
from gradmend.compiler.frontend.library.values import (
    INT,
    UINT,
    Traced,
    as_dtype,
    as_kind,
    asarray,
    cast,
    copy,
    detached,
    expanded,
    in_precision,
    inexact,
    real_only,
    select,
    typed,
    weakly,
)
from gradmend.compiler.frontend.surface import Surface
from gradmend.compiler.ir.sizes import maximum, product

_COMBINE: dict[str, Callable[..., Traced]] = {
    "sum": arithmetic.add,
    "prod": arithmetic.multiply,
    "max": arithmetic.maximum,
    "min": arithmetic.minimum,
    "any": arithmetic.logical_or,
    "all": arithmetic.logical_and,
}
_NEUTRAL = {"sum": False, "prod": True, "any": False, "all": True}


def keeping(result: Traced, source: Traced, axes: tuple[int, ...], keepdims: Any) -> Traced:
    """The result of reducing `source`, with its axes put back if asked."""
    if not keepdims:
        return result
    return reshaped(result, tuple(1 if axis in axes else size for axis, size in enumerate(source.shape)))


def merged_last(x: Traced, axes: tuple[int, ...]) -> Traced:
    """`x` with `axes` made into one, at the end."""
    rest = [axis for axis in range(x.ndim) if axis not in axes]
    sizes = (*(x.shape[axis] for axis in rest), product(tuple(x.shape[axis] for axis in axes)))
    return reshaped(permuted(x, [*rest, *axes]), sizes)


def _accumulator(x: Traced, how: str, dtype: Any) -> tuple[Traced, np.dtype[Any]]:
    """`x` in the kind that `how` works in, and the result's dtype."""
    if how in ("any", "all"):
        return as_kind(x, "b"), np.dtype(bool)
    if dtype is not None:
        x, dtype = cast(x, dtype), as_dtype(dtype)
    elif how in ("sum", "prod") and x.dtype.kind in "biu":
        dtype = UINT if x.dtype.kind == "u" else INT
    else:
        dtype = x.dtype
    return as_kind(x, "i") if x.kind == "bool" else x, dtype


def _complex_product(x: Complex, axes: tuple[int, ...]) -> Traced:
    """By halves, so that the graph grows with the logarithm of the count."""
    factors = merged_last(x, axes)
    if factors.shape[-1] == 0:
        return ones(factors.shape[:-1], complex)
    while (count := int(factors.shape[-1])) > 1:
        half = count // 2
        factors = concatenate([factors[..., :half] * factors[..., half : 2 * half], factors[..., 2 * half :]], -1)
    return copy(factors[..., 0])


def _reduced(x: Traced, how: str, axes: tuple[int, ...]) -> Traced:
    if not axes:
        return copy(x)
    if isinstance(x, Complex) and how in ("sum", "prod"):
        return x.map(lambda part: _reduced(part, how, axes)) if how == "sum" else _complex_product(x, axes)
    return bind("reduce", real_only(x, how), how=how, axes=tuple(sorted(axes)))


def reduce(
    how: str, a: Any, axis: Any, dtype: Any = None, keepdims: Any = False, initial: Any = None, where: Any = True
) -> Traced:
    x, dtype = _accumulator(asarray(a), how, dtype)
    axes = some_axes(axis if x.shape else None, x.ndim)
    if where is not True:
        if how not in _NEUTRAL and initial is None:
            raise ValueError(f"{how} has no identity, so to use a where mask one has to specify 'initial'")
        x = select(where, x, _NEUTRAL.get(how, initial))
    if how not in _NEUTRAL and initial is not None:
        # The initial value joins the elements, so that there may be none of them.
        rows = merged_last(x, axes)
        first = expanded(cast(initial, x.dtype), (*rows.shape[:-1], 1))
        return keeping(cast(reduce(how, concatenate([first, rows], -1), -1), dtype), x, axes, keepdims)
    if how not in _NEUTRAL:
        for each in axes:
            require_order(1, x.shape[each], f"zero-size array to reduction operation {how} which has no identity")
    result = _reduced(x, how, axes)
    result = typed(result, dtype) if how not in _NEUTRAL and x.dtype == dtype else cast(result, dtype)
    return keeping(result if initial is None else _COMBINE[how](initial, result), x, axes, keepdims)


def _reduction(how: str, names: str) -> Callable[..., Traced]:
    def total(
        a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False, initial: Any = None, where: Any = True
    ) -> Traced:
        return reduce(how, a, axis, dtype, keepdims, initial, where)

    def other(a: Any, axis: Any = None, *, keepdims: Any = False, initial: Any = None, where: Any = True) -> Traced:
        return reduce(how, a, axis, None, keepdims, initial, where)

    function: Callable[..., Traced] = total if how in ("sum", "prod") else other
    return method(how)(numpy(names)(followed_by("out keepdims")(function)))


sum_ = _reduction("sum", "sum")
prod = _reduction("prod", "prod")
max_ = _reduction("max", "max amax")
min_ = _reduction("min", "min amin")
any_ = _reduction("any", "any")
all_ = _reduction("all", "all")


def _position(how: str) -> Callable[..., Traced]:
    def function(a: Any, axis: Any = None, *, keepdims: Any = False) -> Traced:
        a = real_only(a, f"arg{how}")
        x, along_axis = with_axis(as_kind(a, "i") if a.kind == "bool" else a, axis)
        require_order(1, x.shape[along_axis], f"attempt to get arg{how} of an empty sequence")
        return keeping(bind("argreduce", x, how=how, axis=along_axis), a, some_axes(axis, a.ndim), keepdims)

    return method(f"arg{how}")(numpy(f"arg{how}")(function))


argmax, argmin = _position("max"), _position("min")


def _count(x: Traced, axis: Any, keepdims: Any, where: Any) -> Any:
    if where is True:
        return product(tuple(x.shape[each] for each in some_axes(axis, x.ndim)))
    return sum_(expanded(where, x.shape), axis, keepdims=keepdims)


def _divisor(count: Any, x: Traced) -> Any:
    return in_precision(count, x.dtype) if isinstance(count, Surface) else count


@method()
@numpy()
@followed_by("out keepdims")
def mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False, where: Any = True) -> Traced:
    x = inexact(a)
    result = sum_(x, axis, keepdims=keepdims, where=where) / _divisor(_count(x, axis, keepdims, where), x)
    return result if dtype is None else cast(result, dtype)


@method()
@numpy()
@followed_by("out ddof keepdims")
def var(
    a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: Any = False, where: Any = True
) -> Traced:
    x = inexact(a)
    deviations = x - mean(x, axis, keepdims=axis is not None, where=where)
    squares = arithmetic.squared_magnitude(deviations if where is True else select(where, deviations, 0.0))
    count = _count(x, axis, keepdims, where)
    if where is True and isinstance(ddof, int):
        freedom = maximum(count - ddof, 0)
    else:
        freedom = arithmetic.maximum(arithmetic.subtract(count, ddof), 0)
    result = sum_(squares, axis, keepdims=keepdims) / _divisor(freedom, x)
    return result if dtype is None else cast(result, dtype)


@method()
@numpy()
@followed_by("out ddof keepdims")
def std(
    a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: Any = False, where: Any = True
) -> Traced:
    return arithmetic.root_of_squares(var(a, axis, dtype, ddof=ddof, keepdims=keepdims, where=where))


@method()
@numpy()
def ptp(a: Any, axis: Any = None, *, keepdims: Any = False) -> Traced:
    a = asarray(a)
    return max_(a, axis, keepdims=keepdims) - min_(a, axis, keepdims=keepdims)


@numpy()
def count_nonzero(a: Any, axis: Any = None, *, keepdims: Any = False) -> Traced:
    return sum_(as_kind(a, "b"), axis, keepdims=keepdims)


def logsumexp(a: Any, axis: Any = None, keepdims: Any = False) -> Traced:
    x = inexact(a)
    shift = finite_peak(x, axis)
    total = sum_(bind("exp", real_only(x - shift, "logsumexp")), axis, keepdims=keepdims)
    # With nothing but -inf to sum, the result is -inf and no input can move it.
    nothing = total == 0
    return select(nothing, -np.inf, log(select(nothing, 1.0, total))) + reshaped(shift, total.shape)


def finite_peak(x: Traced, axis: Any) -> Traced:
    """A constant to take from `x` so that its exponential cannot overflow."""
    peak = max_(detached(x), axis, keepdims=True)
    return select(arithmetic.isfinite(peak), peak, 0.0)


def folded(combine: Callable[[Any, Any], Traced], x: Traced, axis: int) -> list[Traced]:
    """Each running result along an axis, unrolled. For what no `scan` primitive covers."""
    results: list[Traced] = []
    for place in range(x.shape[axis]):
        item = along(x, axis, place)
        results.append(combine(results[-1], item) if results else item)
    return results


def accumulate(how: str, a: Any, axis: Any, dtype: Any = None) -> Traced:
    x, axis = with_axis(a, axis)
    x, dtype = _accumulator(x, how, dtype)
    if isinstance(x, Complex) and how == "sum":
        return x.map(lambda part: accumulate(how, part, axis))
    if isinstance(x, Complex):
        return stack(folded(_COMBINE[how], x, axis), axis)
    scanned = {"any": "max", "all": "min"}.get(how, how)
    return cast(bind("scan", as_kind(x, "i") if x.kind == "bool" else x, how=scanned, axis=axis), dtype)


@method()
@numpy()
@followed_by("out")
def cumsum(a: Any, axis: Any = None, dtype: Any = None) -> Traced:
    return accumulate("sum", a, axis, dtype)


@method()
@numpy()
@followed_by("out")
def cumprod(a: Any, axis: Any = None, dtype: Any = None) -> Traced:
    return accumulate("prod", a, axis, dtype)


@numpy()
def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Traced:
    return weakly(all_(arithmetic.isclose(a, b, rtol, atol, equal_nan)))


@numpy()
def array_equal(a1: Any, a2: Any) -> Any:
    a, b = asarray(a1), asarray(a2)
    if a.ndim != b.ndim or any(m != n and (m < n or m > n) for m, n in zip(a.shape, b.shape, strict=True)):
        return False
    return weakly(all_(a == b))
