"""Turning what users pass into arrays: conversion, casting, promotion and broadcasting."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from gradmend import frameworks
from gradmend.compiler.errors import NeedsValue, Unsupported
from gradmend.compiler.frontend.array import Array
from gradmend.compiler.frontend.dtypes import BFLOAT16, common_type, default_float, real_type
from gradmend.compiler.frontend.engine import bind, engine, to_float
from gradmend.compiler.frontend.library.complex_pair import Complex
from gradmend.compiler.frontend.library.registry import ENTRIES
from gradmend.compiler.frontend.models import Model
from gradmend.compiler.frontend.surface import Surface
from gradmend.compiler.ir.ops.calls import Routine
from gradmend.compiler.ir.sizes import Dim, Shape, Sym, at_most
from gradmend.compiler.ir.types import FLOAT64, INT, held_as

# An `Array` or a `Complex`. Their methods come from tables, which a type checker cannot follow.
Traced: TypeAlias = Any

UINT = np.dtype(np.uint64)
_PYTHON_KINDS = {bool: "b", int: "i", float: "f", complex: "c"}
_PYTHON_TYPES: dict[str, Any] = {"b": bool, "i": int, "u": int, "f": float, "c": complex}
_CONVERSIONS = {"b": "to_bool", "i": "to_int", "u": "to_int", "f": "to_float64"}


def is_plain(x: Any) -> bool:
    """Whether NumPy itself can read `x`: it holds nothing traced, symbolic or of a framework."""
    if isinstance(x, (int, float, complex, str, bytes, np.generic, range, type(None))):
        return True
    if isinstance(x, (list, tuple)):
        return all(map(is_plain, x))
    if isinstance(x, np.ndarray):
        return x.dtype != object or all(map(is_plain, x.flat))
    if isinstance(x, Model):
        return not (x._is_traced or hasattr(x, "_as_array"))
    if isinstance(x, (Surface, Sym)) or hasattr(x, "_as_array") or frameworks.owner(x):
        return False
    return all(map(is_plain, x)) if isinstance(x, Sequence) else True


def asarray(x: Any) -> Traced:
    """`x` as an `Array` or a `Complex`, with no copy if it is one. Lists are stacked."""
    if isinstance(x, Surface):
        return x
    if type(x) in _PYTHON_KINDS or isinstance(x, Sym):
        return weakly(Complex(asarray(x.real), asarray(x.imag)) if isinstance(x, complex) else _lift_number(x))
    if hasattr(x, "_as_array"):
        return asarray(x._as_array())
    if is_plain(x):
        return _lift_plain(x)
    if isinstance(x, Model):
        raise Unsupported(f"a differentiated {type(x).__name__.strip('_')} cannot be used as an array")
    if isinstance(x, (Sequence, np.ndarray)):
        return ENTRIES["numpy"]["stack"](list(x))
    return engine().lift(x)


def _lift_number(x: Any) -> Array:
    return engine().lift(np.uint64(x) if type(x) is int and 2**63 <= x < 2**64 else x)


def _lift_plain(x: Any) -> Traced:
    if isinstance(x, np.ma.MaskedArray | np.matrix):
        raise Unsupported(f"{type(x).__name__} is not supported")
    values = x if isinstance(x, (np.ndarray, np.generic)) else np.asarray(x)
    if values.dtype == object and values.ndim:
        values = np.array(values.tolist())
    if values is not x and values.dtype.kind in "fc" and default_float() is not None:
        return cast(_lift_plain(values), common_type((), values.dtype.kind))
    if values.dtype.kind == "c":
        return Complex(engine().lift(values.real.copy()), engine().lift(values.imag.copy()))
    if values.dtype.kind not in "biuf":
        raise Unsupported(f"{type(x).__name__} is not an array of numbers")
    return engine().lift(values)


def weakly(fresh: Traced, weak: bool = True) -> Traced:
    """Marks a value that nobody else holds as a Python number."""
    fresh.weak = weak
    return fresh


def copy(x: Any) -> Traced:
    x = asarray(x)
    if x.weak and x.dtype.kind in "fc" and default_float() is not None:
        x = cast(x, common_type((), x.dtype.kind))
    return weakly(x._copied(), False)


def detached(x: Any) -> Traced:
    x = asarray(x)
    if isinstance(x, Complex):
        return x.map(detached)
    return bind("stop_gradient", x) if x.kind == "float" else copy(x)


def known(x: Any) -> np.ndarray | None:
    """The values of `x`, if they are at hand and carry no gradient."""
    if isinstance(x, Surface):
        return x._known()
    if isinstance(x, Sym):
        return None
    return np.asarray(x) if is_plain(x) else asarray(x)._known()


def needed(x: Any, purpose: str) -> np.ndarray:
    values = known(x)
    if values is None:
        raise NeedsValue(f"{purpose} depends on the data")
    return values


def sampled(x: Any, purpose: str) -> np.ndarray:
    """The values of `x` whatever its gradient, for a choice that small changes leave alone."""
    values = known(x)
    return needed(detached(x), purpose) if values is None else values


def as_dtype(spec: Any) -> np.dtype[Any]:
    """The dtype that stands for `spec`, which may be a framework's."""
    if spec is float or spec is complex:
        return common_type((), _PYTHON_KINDS[spec])
    if not isinstance(spec, np.dtype):
        module = type(spec).__module__.partition(".")[0]
        if module in frameworks.names() and not isinstance(spec, type):
            spec = getattr(spec, "name", None) or str(spec).rpartition(".")[2]
        spec = BFLOAT16 if isinstance(spec, str) and spec == "bfloat16" else np.dtype(spec)
    if spec.name == "bfloat16":
        return BFLOAT16
    if spec.kind not in "biufc" or real_type(spec).itemsize > 8:
        raise Unsupported(f"arrays of dtype {spec} are not supported")
    return spec if spec.isnative else spec.newbyteorder("=")


def typed(fresh: Array, dtype: np.dtype[Any]) -> Array:
    """Labels a fresh result whose values are known to fit `dtype`."""
    if dtype.kind in "iu":
        fresh.dtype = dtype
    return fresh


def wrapped(fresh: Array, dtype: np.dtype[Any]) -> Array:
    """A fresh result, with a narrow integer's wrap-around."""
    if dtype.kind in "iu" and dtype.itemsize < 8:
        lift, bits = engine().lift, 8 * dtype.itemsize
        if dtype.kind == "u":
            fresh = bind("bitwise_and", fresh, lift(2**bits - 1))
        else:
            half = lift(2 ** (bits - 1))
            fresh = bind("subtract", bind("bitwise_and", bind("add", fresh, half), lift(2**bits - 1)), half)
    return typed(fresh, dtype)


def as_kind(x: Any, kind: str) -> Traced:
    """`x` with NumPy's `kind` of dtype, such as "f". It is not copied if it has that already."""
    if type(x) in _PYTHON_KINDS and (kind == "c" or type(x) is not complex):
        return asarray(_PYTHON_TYPES[kind](x))
    x = asarray(x)
    have = x.dtype.kind
    if have == kind or (have in "iu" and kind in "iu"):
        return x
    if kind == "c":
        real = as_kind(x, "f")
        return Complex(real, real.imag)
    if have == "c":
        return x != 0 if kind == "b" else as_kind(x.real, kind)
    if kind == "f" and not x.weak and x.dtype != UINT:
        return to_float(x, as_dtype(float))
    result = bind(_CONVERSIONS[kind], x)
    if kind == "f" and x.dtype == UINT:
        # The upper half of uint64 is held as negative numbers.
        result = bind("where", result < 0, result + 2.0**64, result)
    return weakly(result, x.weak)


def cast(x: Any, spec: Any) -> Traced:
    """`x` with the dtype `spec`, copied only if that changes it."""
    x, dtype = asarray(x), as_dtype(spec)
    if dtype is x.dtype or (dtype == x.dtype and dtype.kind != "f"):
        return x
    if dtype.kind == "c":
        return Complex(*(fresh(cast(part, real_type(dtype)), part) for part in (x.real, x.imag)))
    if dtype.kind == "f":
        return to_float(as_kind(x, "f") if x.dtype == UINT else x.real, dtype)
    result = as_kind(x, dtype.kind)
    if result is x or x.dtype.kind == "c":
        result = copy(result)
    result.weak = False
    return typed(result, dtype) if np.can_cast(x.dtype, dtype) else wrapped(result, dtype)


def in_precision(x: Any, dtype: np.dtype[Any]) -> Traced:
    """`x` as floats with the precision of `dtype`. It stays real if it is."""
    if type(x) in (bool, int, float) and dtype.metadata is None:
        with np.errstate(over="ignore"):
            return engine().lift(real_type(dtype).type(x))
    x = asarray(x)
    x = cast(x, np.result_type(dtype, np.complex64) if isinstance(x, Complex) else real_type(dtype))
    return weakly(x._copied(), False) if x.weak else x


def strong(x: Traced) -> Traced:
    """`x` as one of NumPy's values, if it is a Python number."""
    return copy(x) if x.weak else x


def doubles(x: Any) -> Traced:
    """For what NumPy and SciPy compute in double precision, whatever they are given."""
    return in_precision(x, FLOAT64)


def as_python_int(x: Traced) -> Traced:
    """`int(x)`, of a real scalar."""
    return weakly(engine().truncated(x) if x.kind == "float" else copy(cast(x, INT)))


def contiguous(x: Traced) -> Traced:
    return Complex(*(part._packed() for part in x.parts)) if isinstance(x, Complex) else x._packed()


def fresh(result: Traced, *sources: Any) -> Traced:
    """`result`, copied if it is one of `sources` itself."""
    return copy(result) if any(result is source for source in sources) else result


def boxed(result: Traced, *sources: Any) -> Traced:
    """Marks what NumPy gives as an array even where it has no axes."""
    if not result.shape and all(result is not source for source in sources):
        result.is_boxed = True
    return result


def as_view(result: Traced, base: Traced) -> Traced:
    """Marks a copy of elements that NumPy would share with `base`."""
    if result is not base:
        for part, whole in zip(*(x.parts if isinstance(x, Complex) else (x,) for x in (result, base)), strict=True):
            part._stands_for_view_of(whole)
    return result


def inexact(x: Any) -> Traced:
    """`x` as floats, unless it is complex."""
    if type(x) in (bool, int, float):
        return as_kind(x, "f")
    x = asarray(x)
    return x if x.dtype.kind in "fc" else as_kind(x, "f")


def floats(x: Any) -> Traced:
    """As `inexact`, but never a Python number, so that operators on the result follow NumPy's rules."""
    return strong(inexact(x))


def real_only(x: Any, what: str) -> Traced:
    x = asarray(x)
    if isinstance(x, Complex):
        raise Unsupported(f"{what} of complex numbers is not supported")
    return x


def operand(x: Any) -> Any:
    """Python's numbers stay as they are, to be lifted once their kind is settled."""
    return x if type(x) in _PYTHON_KINDS else asarray(x)


def common_dtype(*operands: Any) -> np.dtype[Any]:
    """NumPy's promotion, for the results of `operand`."""
    arrays = [x for x in operands if isinstance(x, Surface)]
    weak = [_PYTHON_KINDS.get(type(x), "") for x in operands] + [x.dtype.kind for x in arrays if x.weak]
    return common_type([x.dtype for x in arrays if not x.weak], "".join(weak))


def promoted(*values: Any) -> tuple[list[Traced], np.dtype[Any]]:
    """The values in one kind and precision, and the dtype of a result made from them."""
    operands = [operand(x) for x in values]
    dtype = common_dtype(*operands)
    if dtype.kind in "fc":
        operands = [in_precision(x, dtype) for x in operands]
    return [as_kind(x, dtype.kind) for x in operands], dtype


def agreed(a: Dim, b: Dim, message: str) -> Dim:
    return a if a == b else engine().same_size(a, b, message)


def broadcast_shapes(*shapes: Shape) -> Shape:
    result: Shape = ()
    for shape in shapes:
        if shape and shape != result:
            result = _broadcast_pair(result, shape) if result else shape
    return result


def _broadcast_pair(a: Shape, b: Shape) -> Shape:
    rank = max(len(a), len(b))
    pairs = zip((1,) * (rank - len(a)) + a, (1,) * (rank - len(b)) + b, strict=True)
    return tuple(
        m if n == 1 or m == n else n if m == 1 else agreed(m, n, _mismatch("operands", a, b)) for m, n in pairs
    )


def shown(shape: Shape) -> str:
    return str(tuple("?" if isinstance(size, Sym) else size for size in shape)).replace("'", "")


def _mismatch(what: str, a: Shape, b: Shape) -> str:
    return f"{what} could not be broadcast together with shapes {shown(a)} {shown(b)}"


def check_fits(shape: Shape, target: Shape) -> None:
    """`shape` must broadcast to `target`."""
    if not shape or shape == target:
        return
    message = f"could not broadcast input array from shape {shown(shape)} into shape {shown(target)}"
    if len(shape) > len(target):
        raise ValueError(message)
    for size, wanted in zip(reversed(shape), reversed(target), strict=False):
        if size != 1:
            agreed(size, wanted, message)


def stretchable(x: Traced, *others: Shape) -> Traced:
    """`x`, ready to broadcast against `others`. The length of `a[:1]` is 1 or 0 while that of `a` is unknown."""
    for back, size in enumerate(reversed(x.shape), 1):
        is_unit = isinstance(size, Sym) and at_most(size, 1)
        if is_unit and any(len(shape) >= back and not at_most(shape[-back], 1) for shape in others):
            agreed(size, 1, "an empty array could not be broadcast")
            x = x[(..., 0, None, *[slice(None)] * (back - 1))]
    return x


def moved(name: str, x: Traced, *others: Array, **params: Any) -> Traced:
    """A primitive that only moves the elements of `x`."""
    if isinstance(x, Complex):
        return x.map(lambda part: bind(name, part, *others, **params))
    return typed(bind(name, x, *others, **params), x.dtype)


def called(routine: Routine, operands: Sequence[Array], *types: tuple[Shape, np.dtype[Any]]) -> list[Traced]:
    """The results of the `call` op, which has one of each type."""
    held = tuple((shape, held_as(dtype)) for shape, dtype in types)
    results = engine().apply("call", tuple(operands), {"routine": routine, "types": held})
    for result, (_, dtype) in zip(results, types, strict=True):
        result.dtype = dtype
    return results


def expanded(x: Any, shape: Shape) -> Traced:
    """`x` broadcast to `shape`. It is `x` itself if it has that shape."""
    x = stretchable(asarray(x), shape)
    check_fits(x.shape, shape)
    return x if x.shape == shape else moved("broadcast", x, shape=shape)


def pair(real: Any, imag: Any) -> Complex:
    """A `Complex` of two fresh parts, which need only broadcast."""
    (real, imag), _ = promoted(as_kind(real, "f"), as_kind(imag, "f"))
    shape = broadcast_shapes(real.shape, imag.shape)
    return Complex(expanded(real, shape), expanded(imag, shape))


def elementwise(name: str, *operands: Array) -> Array:
    """An elementwise primitive on operands of the right kinds."""
    shapes = [x.shape for x in operands]
    if any(isinstance(size, Sym) for shape in shapes for size in shape):
        operands = tuple(stretchable(x, *shapes) for x in operands)
    broadcast_shapes(*(x.shape for x in operands))
    result: Array = bind(name, *operands)
    return result


def primitive(name: str, *values: Any) -> Traced:
    """An elementwise primitive of real floats."""
    return elementwise(name, *(as_kind(real_only(inexact(x), name), "f") for x in values))


def select(condition: Any, a: Any, b: Any) -> Traced:
    """`np.where`."""
    condition = as_kind(condition, "b")
    (a, b), dtype = promoted(a, b)
    if dtype.kind == "c":
        return Complex(select(condition, a.real, b.real), select(condition, a.imag, b.imag))
    return typed(elementwise("where", condition, a, b), dtype)


def require(holds: Any, error: type[Exception], message: str) -> None:
    values = known(holds)
    if values is None:
        engine().require(holds, error, message)
    elif not values.all():
        raise error(message)
