"""Python's arithmetic and bitwise operators, on everything that a variable can hold."""

import ast
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.library import asarray
from gradmend.compiler.frontend.library.constants import updated
from gradmend.compiler.frontend.library.joining import concatenate
from gradmend.compiler.frontend.library.values import as_kind, expanded
from gradmend.compiler.frontend.models import Model
from gradmend.compiler.frontend.origins import offers
from gradmend.compiler.frontend.surface import Surface, in_dialect
from gradmend.compiler.frontend.tracing import list_methods, objects
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.chains import Chain
from gradmend.compiler.frontend.tracing.facts import CannotRoll
from gradmend.compiler.frontend.tracing.lists import Listed
from gradmend.compiler.frontend.tracing.objects import adopted, holds_traced, real
from gradmend.compiler.frontend.tracing.overflow import power_as_float, require_fit
from gradmend.compiler.frontend.tracing.values import Widened, is_scalar, is_traced, present, settled
from gradmend.compiler.ir import sizes
from gradmend.compiler.ir.sizes import Dim, Sym

BINARY: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.LShift: "lshift",
    ast.RShift: "rshift",
}
UNARY: dict[type, str] = {ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert"}
_LONGEST_PLAIN_LIST = 64
_LIST_OR_ARRAY = "a list is added to what may be a list or an array"
_ARITHMETIC = ("add", "sub", "mul", "truediv")


def function_for(name: str) -> Callable[..., Any]:
    function: Callable[..., Any] = getattr(operator, f"__{name}__")
    return function


def as_sizes(*values: Any) -> list[Dim]:
    """The values, if all are integers and some are symbolic."""
    if any(isinstance(each, Sym) for each in values) and all(isinstance(each, (int, Sym, np.int64)) for each in values):
        return [each if isinstance(each, Sym) else int(each) for each in values]
    return []


def lifted(value: Any) -> Any:
    is_array = isinstance(value, Sym) or (offers(value, "_as_array") and not isinstance(value, Model))
    return asarray(value) if is_array else value


def applied(name: str, a: Any, b: Any) -> Any:
    if isinstance(a, Model) or isinstance(b, Model):
        builder().has_many_small_ops = True
        return settled(function_for(name)(*in_dialect(None, (lifted(a), lifted(b)))))
    if is_traced(a) or is_traced(b):
        return settled(
            function_for(name)(asarray(a) if isinstance(a, (np.ndarray, np.generic)) else lifted(a), lifted(b))
        )
    if any(isinstance(each, (np.ndarray, np.generic)) for each in (a, b)) and holds_traced((a, b)):
        return settled(function_for(name)(asarray(a), asarray(b)))
    if isinstance(a, (Listed, str)) or isinstance(b, Listed):
        a, b = real(a), real(b)
        builder().guards.is_repeatable &= name != "mod"
    return adopted(function_for(name)(a, b), (a, b))


def _require_settled_bools(*operands: Any) -> None:
    """For `~True` and `True + True`, which are integers in Python and bools in NumPy."""
    flags = [each for each in operands if not isinstance(each, bool)]
    are_flags = all(isinstance(each, Surface) and not each.shape and each.dtype.kind == "b" for each in flags)
    if are_flags and not all(flag.weak for flag in flags):
        builder().refuse_if_widened({"Bb"}, "arithmetic is done on a bool that may be Python's or NumPy's")


def binary(name: str, a: Any, b: Any) -> Any:
    if name in _ARITHMETIC and (isinstance(a, Widened) or isinstance(b, Widened)):
        return _of_widened(name, a, b)
    a, b = present(a), present(b)
    if isinstance(a, list_methods.Deque) or isinstance(b, list_methods.Deque):
        raise Unsupported("an operator is applied to a deque")
    if (
        name == "add"
        and list in builder().widened_types
        and {isinstance(a, list), isinstance(b, list)} == {True, False}
    ):
        raise CannotRoll(_LIST_OR_ARRAY)
    if name == "pow" and (power := power_as_float(a, b)) is not None:
        return power
    require_fit(name, a, b)
    if name == "add":
        _require_settled_bools(a, b)
    dims = as_sizes(a, b)
    if dims and (name in ("add", "sub", "mul") or (name in ("floordiv", "mod") and builder().proves(1, dims[1]))):
        return builder().abbreviated(function_for(name)(*dims))
    for sequence, other in ((a, b), (b, a)):
        repeats = name == "mul" and getattr(type(sequence), "__mul__", None) in (list.__mul__, tuple.__mul__)
        if repeats and is_scalar(other) and not getattr(other, "is_boxed", False):
            if (times := asarray(other)).kind == "int" or (times.kind == "bool" and times.weak):
                return _repeated(sequence, builder().as_dim(settled(as_kind(other, "i"))))
            builder().refuse_if_widened({"bf", "if", "uf"}, "a list is repeated by a count that may be a float")
    if name == "add" and isinstance(a, list) and isinstance(b, list):
        return _chained(a, b)
    if (result := objects.by_method(f"__{name}__", a, b)) is not NotImplemented:
        return result
    if (result := objects.by_method(f"__r{name}__", b, a)) is not NotImplemented:
        return result
    return applied(name, a, b)


def _of_widened(name: str, a: Any, b: Any) -> Any:
    widened = [each for each in (a, b) if isinstance(each, Widened)]
    operands = [each.array if isinstance(each, Widened) else each for each in (a, b)]
    if len(widened) == 2 and a.array.shape == b.array.shape:
        return Widened(a.is_array | b.is_array, binary(name, *operands))
    if any(is_scalar(each) and asarray(each).dtype.kind != "c" for each in (a, b)):
        return Widened(widened[0].is_array, binary(name, *operands))
    return binary(name, a.beside(b), b) if isinstance(a, Widened) else binary(name, a, b.beside(a))


def _repeated(sequence: Any, times: Dim) -> Any:
    items = tuple(sequence)
    is_long = isinstance(times, Sym) or times > _LONGEST_PLAIN_LIST
    if isinstance(sequence, list) and len(items) == 1 and is_scalar(items[0]) and is_long:
        count = sizes.maximum(times, 0)
        return Listed.of_columns(Listed(items).layout().item, [expanded(items[0], (count,))], count)
    repeated = items * operator.index(times)
    return Listed(repeated) if isinstance(sequence, list) else repeated


def _chained(a: Any, b: Any) -> Listed:
    parts = [each if isinstance(each, Listed) else Listed(each) for each in (a, b)]
    if all(not part.is_staged or part.places for part in parts):
        return Listed([*a, *b])
    for part in parts:
        part.item_aliases.before_copying()
    item = parts[0].layout().joined(parts[1].layout()).item  # type: ignore[attr-defined]
    lengths = [part.length for part in parts]
    columns = zip(*(part.columns_as(item, count) for part, count in zip(parts, lengths, strict=True)), strict=True)
    chained = Listed.of_columns(item, [concatenate(pieces) for pieces in columns], lengths[0] + lengths[1])
    chained.token.shares_rows = True
    chained.token.depend_on(parts[0].item_aliases.dependencies | parts[1].item_aliases.dependencies)
    for held in (each for part in parts if not part.is_staged for each in part):
        chained.item_aliases.hold(held)
    return chained


def in_place(name: str, a: Any, b: Any) -> Any:
    if isinstance(a, Widened) and name in _ARITHMETIC and not a.array.immutable:
        result, array = binary(name, a, b), a.spend()
        if not isinstance(result, Widened) and result.shape != array.shape:
            raise CannotRoll("a sum that may be a scalar or an array gains an axis")
        array[...] = result.array if isinstance(result, Widened) else result
        return Widened(result.is_array, array) if isinstance(result, Widened) else array
    if name in _ARITHMETIC and (isinstance(a, Widened) or (isinstance(b, Widened) and is_scalar(a))):
        return binary(name, a, b)
    if isinstance(b, Widened) and name in _ARITHMETIC:
        b = b.beside(a)
    if isinstance(a, Chain) and name == "add":
        a.extend(b)
        return a
    a, b = present(a), present(b)
    if isinstance(a, Surface) and a.shape:
        if isinstance(b, list) and list in builder().widened_types:
            raise CannotRoll(_LIST_OR_ARRAY)
        return function_for(f"i{name}")(a, lifted(b))
    if isinstance(a, Listed) and name == "add":
        builder().call(a.extend, b)
        return a
    if (result := objects.by_method(f"__i{name}__", a, b)) is not NotImplemented:
        return result
    if isinstance(a, np.ndarray):
        builder().ask_to_write(a)
    if isinstance(a, Model):
        return updated(a, binary(name, a, b))
    if hasattr(type(a), f"__i{name}__") and not isinstance(a, Surface):
        raise Unsupported(f"a {type(a).__name__} is changed in place, and may outlive the call")
    return binary(name, a, b)


def unary(name: str, value: Any) -> Any:
    value = present(value)
    if isinstance(value, Sym) and name in ("neg", "pos"):
        return -value if name == "neg" else value
    if name == "invert":
        _require_settled_bools(value)
    if (result := objects.by_method(f"__{name}__", value)) is not NotImplemented:
        return result
    return adopted(function_for(name)(lifted(value)), (value,))
