"""New arrays, and conversions between dtypes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradmend.compiler.frontend.engine import bind
from gradmend.compiler.frontend.library import arithmetic, rounding
from gradmend.compiler.frontend.library.axes import aligned, as_dim, as_shape, permuted, reshaped
from gradmend.compiler.frontend.library.complex_pair import Complex
from gradmend.compiler.frontend.library.precision import in_double
from gradmend.compiler.frontend.library.registry import method, numpy, only
from gradmend.compiler.frontend.library.values import (
    INT,
    Traced,
    as_dtype,
    as_kind,
    asarray,
    boxed,
    cast,
    common_dtype,
    contiguous,
    copy,
    expanded,
    fresh,
    in_precision,
    inexact,
    is_plain,
    known,
    operand,
    require,
    select,
)
from gradmend.compiler.ir.sizes import Dim, Shape, Sym, floor_divide, maximum


def iota(size: Dim) -> Traced:
    return bind("iota", size=size)


def _holds_numbers(dtype: Any) -> bool:
    try:
        return np.dtype(dtype).kind in "biufc"
    except TypeError:
        return True


def _converted(x: Any, dtype: Any) -> Traced:
    """`x` as a NumPy array, which is `x` itself if that is one with the right dtype."""
    x = asarray(x)
    x = vars(x).get("before_detach", x)
    result = x if dtype is None else cast(x, dtype)
    return copy(result) if result.weak or result.immutable or result.is_borrowed else result


@numpy("array")
def array(object: Any, dtype: Any = None, *, copy: Any = True, order: Any = "K", ndmin: int = 0) -> Any:
    only("array: order", order, "K", "C", "A", None)
    if is_plain(object) and not isinstance(object, np.ndarray):
        plain = np.array(object, dtype if isinstance(dtype, (type, str, np.dtype)) else None)
        if not _holds_numbers(plain.dtype):
            return np.array(plain, ndmin=ndmin)
        result = _converted(plain, dtype)
    else:
        source = object if isinstance(object, (list, tuple)) else asarray(object)
        result = _converted(source, dtype)
        result = fresh(result, source) if copy else result
    return boxed(reshaped(result, (1,) * (ndmin - result.ndim) + result.shape), object)


@numpy("asarray asanyarray")
def as_numpy(a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None) -> Any:
    return array(a, dtype, copy=copy, order=order)


@numpy()
def ascontiguousarray(a: Any, dtype: Any = None) -> Traced:
    return contiguous(array(a, dtype, copy=False, ndmin=1))


@method("copy")
@numpy("copy")
def copy_(a: Any, order: str = "K") -> Traced:
    only("copy: order", order, "K", "C", "A")
    return copy(a)


@method()
@numpy()
def astype(x: Any, dtype: Any, *, copy: bool = True, casting: str = "unsafe", order: str = "K") -> Traced:
    only("astype: casting", casting, "unsafe")
    return array(asarray(x), dtype, copy=copy, order=order)


def _scalar_type(dtype: Any) -> Callable[..., Traced]:
    return lambda value=0: array(value, dtype)


_SCALAR_TYPES = "bool_ int8 int16 int32 int64 intp uint8 uint16 uint32 uint64 float16 float32 float64 longdouble"
numpy.update({name: _scalar_type(getattr(np, name)) for name in f"{_SCALAR_TYPES} complex64 complex128".split()})


@numpy()
def full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Any:
    only("order", order, "C", "K", "A")
    sizes = as_shape(shape)
    if not _holds_numbers(dtype) or fill_value is None or isinstance(fill_value, str):
        return np.full(sizes, fill_value, dtype)
    value = asarray(fill_value) if dtype is None else cast(as_kind(fill_value, as_dtype(dtype).kind), dtype)
    return fresh(expanded(value, sizes), value)


@numpy()
def zeros(shape: Any, dtype: Any = float, order: str = "C") -> Any:
    if not _holds_numbers(dtype):
        return np.zeros(as_shape(shape), dtype)
    return full(shape, 0, float if dtype is None else dtype, order)


@numpy("empty ndarray")
def empty(shape: Any, dtype: Any = float, order: str = "C") -> Any:
    return zeros(shape, dtype, order) if _holds_numbers(dtype) else np.empty(as_shape(shape), dtype)


@numpy()
def ones(shape: Any, dtype: Any = float, order: str = "C") -> Traced:
    return full(shape, 1, float if dtype is None else dtype, order)


@numpy()
def full_like(a: Any, fill_value: Any, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Traced:
    a = asarray(a)
    return full(a.shape if shape is None else shape, fill_value, a.dtype if dtype is None else dtype, order)


@numpy("zeros_like empty_like")
def zeros_like(a: Any, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Traced:
    return full_like(a, 0, dtype, order, shape=shape)


@numpy()
def ones_like(a: Any, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Traced:
    return full_like(a, 1, dtype, order, shape=shape)


def _stepped(start: Any, step: Any, count: Dim) -> Traced:
    result = iota(count)
    result = result if type(step) is int and step == 1 else result * step
    return result if type(start) is int and start == 0 else result + start


def _python_number(x: Any) -> Any:
    values = None if isinstance(x, Sym) else known(x)
    return x if values is None else values.item()


@numpy()
def arange(start: Any = 0, stop: Any = None, step: Any = None, dtype: Any = None) -> Traced:
    start, stop = (0, start) if stop is None else (start, stop)
    bounds = [_python_number(x) for x in (start, stop, 1 if step is None else step)]
    if is_plain(bounds):
        steps = np.arange(*bounds)
        return _converted(steps, float if dtype is None and steps.dtype.kind == "f" else dtype)
    start, stop, step = bounds
    require(asarray(step) != 0, ZeroDivisionError, "division by zero")
    if common_dtype(*map(operand, bounds)).kind == "f":
        count = as_dim(cast(rounding.ceil(arithmetic.subtract(stop, start) / step), INT))
    else:
        start, stop, step = map(as_dim, bounds)
        count = (
            floor_divide(stop - start + step - 1, step) if step > 0 else floor_divide(start - stop - step - 1, -step)
        )
    result = _stepped(start, step, maximum(count, 0))
    return _converted(result, (float if result.kind == "float" else INT) if dtype is None else dtype)


@numpy()
def linspace(
    start: Any, stop: Any, num: Any = 50, endpoint: bool = True, retstep: bool = False, dtype: Any = None, axis: int = 0
) -> Any:
    (count,) = as_shape(num)
    start, stop = inexact(start), inexact(stop)
    step = arithmetic.divide(stop - start, maximum(count - 1 if endpoint else count, 1))
    places = aligned(iota(count), 0, step.ndim + 1)
    result = in_precision(places, common_dtype(start, stop)) * step + start
    if endpoint:
        result = select((places == count - 1) & (places > 0), stop, result)
    if dtype is not None:
        result = cast(rounding.floor(result) if as_dtype(dtype).kind in "iu" else result, dtype)
    order = list(range(1, result.ndim))
    order.insert(axis % result.ndim, 0)
    return (permuted(result, order), step) if retstep else permuted(result, order)


@numpy()
def logspace(start: Any, stop: Any, num: Any = 50, endpoint: bool = True, base: Any = 10.0, dtype: Any = None) -> Any:
    return _converted(base ** linspace(start, stop, num, endpoint), dtype)


@numpy.under(in_double)()
def geomspace(start: Any, stop: Any, num: Any = 50, endpoint: bool = True, dtype: Any = None) -> Traced:
    start = inexact(start)
    fractions = linspace(0.0, 1.0, num, endpoint)
    ratio = stop / start
    return _converted(start * ratio ** aligned(fractions, 0, ratio.ndim + 1), dtype)


def offsets(rows: Dim, columns: Dim) -> Traced:
    """For each element of a matrix, the diagonal that it is on."""
    return iota(columns) - reshaped(iota(rows), (rows, 1))


@numpy()
def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Traced:
    return cast(offsets(*as_shape((N, N if M is None else M))) == k, float if dtype is None else dtype)


@numpy()
def identity(n: Any, dtype: Any = float) -> Traced:
    return eye(n, dtype=dtype)


@numpy()
def tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Traced:
    return cast(offsets(*as_shape((N, N if M is None else M))) <= k, dtype)


@numpy()
def fromiter(iter: Any, dtype: Any, count: Any = -1) -> Traced:
    items = array(iter if hasattr(iter, "_as_array") else list(iter), dtype)
    return items if count == -1 else items[:count]


def _shape_of(a: Any) -> Shape:
    shape: Shape = np.shape(a) if is_plain(a) else asarray(a).shape
    return shape


def _dtype_of(x: Any) -> Any:
    return x if is_plain(x) else asarray(x).dtype


numpy.update(
    {
        "shape": _shape_of,
        "ndim": lambda a: len(_shape_of(a)),
        "size": lambda a, axis=None: asarray(a).size if axis is None else _shape_of(a)[axis],
        "isscalar": lambda x: np.isscalar(x) if is_plain(x) else not isinstance(x, (list, tuple)) and not _shape_of(x),
        "result_type": lambda *values: np.result_type(*map(_dtype_of, values)),
        "real_if_close": lambda a, tol=100: _real_if_close(asarray(a), tol),
    }
)


def _real_if_close(a: Traced, tolerance: float) -> Traced:
    if not isinstance(a, Complex):
        return a
    limit = float(np.finfo(a.dtype).eps) * tolerance if tolerance > 1 else tolerance
    return a.real if (abs(a.imag) < limit).all() else a
