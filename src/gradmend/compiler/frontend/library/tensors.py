"""The attributes, indices and operands of a traced array that stands for a framework's tensor."""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import numpy as np

from gradmend.compiler import trees
from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.dialect import Dialect, ambiguity
from gradmend.compiler.frontend.dtypes import HALF_INPUT, defaulting_to
from gradmend.compiler.frontend.engine import engine
from gradmend.compiler.frontend.library import indexing
from gradmend.compiler.frontend.library.registry import METHODS, Implementation, property_named
from gradmend.compiler.frontend.library.values import Traced, as_view, asarray, cast, copy
from gradmend.compiler.frontend.surface import Surface, in_dialect, mapped_arrays
from gradmend.compiler.ir.types import FLOAT64

_LEAVING = ("numpy", "item", "tolist")


def attribute(x: Traced, name: str) -> Any:
    """None if neither the library nor the framework has it."""
    dialect, getter = x.dialect, property_named(name)
    if getter and name in dialect.methods and not dialect.is_certain:
        raise engine().refuse(ambiguity(f"`.{name}` {dialect.differences[name].meaning}"))
    if getter is not None and name not in dialect.methods:
        return in_dialect(dialect, getter(x._in_dialect(None)))
    if name in _LEAVING or not (name in METHODS or name in dialect.methods or dialect.untranslated(name)):
        return None

    def method(x: Traced, /, *args: Any, **kwargs: Any) -> Any:
        return _called(name, x, args, kwargs)

    method.__name__ = name
    return MethodType(method, x)


def _called(name: str, x: Traced, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    dialect = x.dialect
    difference = None if dialect.is_certain else dialect.differences.get(name)
    if difference is not None and difference.applies(x._in_dialect(None), *args, **kwargs):
        raise engine().refuse(ambiguity(f"`.{name}` {difference.meaning}"))
    ours, theirs, untranslated = METHODS.get(name), dialect.methods.get(name), dialect.untranslated(name)
    function = _either(ours, theirs) if ours and theirs and not dialect.is_certain else theirs or ours
    if function is not None:
        try:
            result = _as_framework(dialect, function, x, *args, **kwargs)
            if not dialect.is_certain and name in dialect.views:
                result = as_view(result, x)
            return in_dialect(dialect, result)
        except Unsupported as gap:
            is_numpys = not dialect.is_certain and hasattr(np.ndarray, name)
            if untranslated is None or is_numpys or type(gap) is not Unsupported:
                raise
    return untranslated(x, *args, **kwargs)


def _as_framework(dialect: Dialect, function: Implementation, /, *args: Any, **kwargs: Any) -> Any:
    if not dialect.is_certain:
        return function(*args, **kwargs)
    is_double = any(_is_double(dialect, each) for each in trees.leaves((args, kwargs)))
    with defaulting_to(FLOAT64 if is_double else dialect.default_float()):
        return mapped_arrays(dialect.narrowed, function(*args, **kwargs))


def _is_double(dialect: Dialect, value: Any) -> bool:
    """An array or a dtype beside which Python's numbers must keep all their digits."""
    if isinstance(value, (Surface, np.ndarray)):
        return value.dtype in (np.float64, np.complex128) and not getattr(value, "weak", False)
    if value is float:
        return dialect.python_float == FLOAT64
    is_dtype = isinstance(value, (type, str, np.dtype)) or type(value).__name__.lower() == "dtype"
    return is_dtype and ("float64" in str(value) or "complex128" in str(value))


def _is_callback(value: Any) -> bool:
    return callable(value) and not isinstance(value, type)


def translated(dialect: Dialect, function: Implementation, /, *args: Any, **kwargs: Any) -> Any:
    """Calls the library's version of one of the framework's functions."""
    if any(map(_is_callback, (*args, *kwargs.values()))):
        # The user's own code follows, and is given tensors.
        result = function(*in_dialect(dialect, args), **{key: in_dialect(dialect, kwargs[key]) for key in kwargs})
    else:
        result = _as_framework(dialect, function, *args, **kwargs)
    return frozen(dialect, result) if dialect.is_immutable else in_dialect(dialect, result)


def frozen(dialect: Dialect, result: Any) -> Any:
    """`result` as tensors that share no memory with an array that may change."""
    is_fixed = not engine().may_assign_variables
    shared = mapped_arrays(lambda x: x if (x.immutable and is_fixed) or x.listed_sizes else copy(x), result)
    return in_dialect(dialect, shared)


def _either(ours: Implementation, theirs: Implementation) -> Implementation:
    """NumPy's method, or the framework's for arguments that only it takes."""

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return ours(*args, **kwargs)
        except (TypeError, ValueError, Unsupported) as refusal:
            if isinstance(refusal, Unsupported) and type(refusal) is not Unsupported:
                raise
            try:
                return theirs(*args, **kwargs)
            except (TypeError, ValueError, Unsupported):
                raise refusal from None

    return call


def dtype_of(x: Traced) -> Any:
    """`x.dtype` as the user's code sees it."""
    if x.dialect is None or not x.dialect.is_certain:
        return x.dtype
    half = engine().reading.dtypes.get(HALF_INPUT) if x.dtype is HALF_INPUT else None
    return x.dialect.own_dtype(x.dtype) if half is None else half


def _indexed(x: Traced, key: Any) -> tuple[Traced, Any]:
    array, own_key, difference = x.dialect.indexing(x, key)
    if difference and not x.dialect.is_certain:
        raise engine().refuse(ambiguity(difference))
    return (array, own_key) if x.dialect.is_certain else (x, key)


def read(x: Traced, key: Any) -> Traced:
    array, key = _indexed(x, key)
    plain = array._in_dialect(None)
    if x.dialect.is_immutable:
        part = indexing.read(plain, key)
        is_snapshot = x.dialect.is_certain and part.shape and engine().may_assign_variables
        return in_dialect(x.dialect, part._copied() if is_snapshot else part)
    part = indexing.read(plain, key, copies_element=False)._in_dialect(x.dialect)
    return part if part.shape else part._as_element()


def write(x: Traced, key: Any, value: Any) -> None:
    # An immutable tensor takes no assignment, so the index can only be NumPy's.
    indexing.write(*((x, key) if x.dialect.is_immutable else _indexed(x, key)), in_dialect(None, value))


def operated(dialect: Dialect, function: Callable[..., Traced], *operands: Any) -> Traced:
    """An operator, with the framework's promotion."""
    if not dialect.is_certain:
        return function(*in_dialect(None, operands))._in_dialect(dialect)
    operands = tuple(map(partial(_promoted, dialect), operands, reversed(operands)))
    is_double = any(_is_double(dialect, each) for each in operands)
    with defaulting_to(FLOAT64 if is_double else dialect.default_float(in_operator=True)):
        return function(*in_dialect(None, operands))._in_dialect(dialect)


def _promoted(dialect: Dialect, value: Any, other: Any) -> Any:
    if not isinstance(value, (Surface, np.ndarray, np.generic)) or getattr(other, "dialect", None) is None:
        return value
    x = asarray(value)
    is_alike = x.dtype.kind == other.dtype.kind and x.dtype != other.dtype and not x.weak
    return cast(x, other.dtype) if is_alike and dialect.yields(x, other) else x
