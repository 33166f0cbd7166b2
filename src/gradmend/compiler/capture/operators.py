"""Python's operators and subscripts, on everything that a variable can hold."""

import ast
import functools
import operator
from collections.abc import Callable
from enum import Enum
from typing import Any

import numpy as np

from gradmend.compiler.capture import list_methods, objects, prelude, tables
from gradmend.compiler.capture.branches import Truth, branch, choose
from gradmend.compiler.capture.builder import builder
from gradmend.compiler.capture.chains import Chain
from gradmend.compiler.capture.choices import Callee, are_functions, chosen
from gradmend.compiler.capture.facts import CannotRoll
from gradmend.compiler.capture.iteration import Range
from gradmend.compiler.capture.lists import Listed
from gradmend.compiler.capture.objects import adopted, holds_traced, real
from gradmend.compiler.capture.pools import Row
from gradmend.compiler.capture.records import turn_to_pools
from gradmend.compiler.capture.rolled import SHORT
from gradmend.compiler.capture.truth import at_most, both, either, equal, negated, or_else, truth_of
from gradmend.compiler.capture.values import Maybe, OneOf, Widened, is_scalar, is_traced, is_word, present, settled
from gradmend.compiler.errors import NeedsValue, Unsupported
from gradmend.compiler.ir import sizes
from gradmend.compiler.ir.sizes import Dim, Sym
from gradmend.compiler.library import asarray
from gradmend.compiler.library.axes import as_dim
from gradmend.compiler.library.joining import concatenate
from gradmend.compiler.library.values import expanded
from gradmend.compiler.surface import Surface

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
COMPARISONS: dict[type, str] = {ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne"}
_OF_SIZES: dict[str, Callable[[Dim, Dim], Truth]] = {
    "lt": lambda a, b: at_most(a + 1, b),
    "le": at_most,
    "gt": lambda a, b: at_most(b + 1, a),
    "ge": lambda a, b: at_most(b, a),
    "eq": equal,
    "ne": lambda a, b: negated(equal(a, b)),
}
_LONGEST_PLAIN_LIST = 64
_ARITHMETIC = ("add", "sub", "mul", "truediv")


def _function(name: str) -> Callable[..., Any]:
    function: Callable[..., Any] = getattr(operator, f"__{name}__")
    return function


def _as_sizes(*values: Any) -> list[Dim]:
    """The values, if all are integers and some are symbolic."""
    if any(isinstance(each, Sym) for each in values) and all(isinstance(each, (int, Sym, np.int64)) for each in values):
        return [each if isinstance(each, Sym) else int(each) for each in values]
    return []


def _lifted(value: Any) -> Any:
    return asarray(value) if isinstance(value, Sym) or hasattr(value, "_as_array") else value


def _applied(name: str, a: Any, b: Any) -> Any:
    if is_traced(a) or is_traced(b):
        return settled(
            _function(name)(asarray(a) if isinstance(a, (np.ndarray, np.generic)) else _lifted(a), _lifted(b))
        )
    if any(isinstance(each, (np.ndarray, np.generic)) for each in (a, b)) and holds_traced((a, b)):
        return settled(_function(name)(asarray(a), asarray(b)))
    if isinstance(a, (Listed, str)) or isinstance(b, Listed):
        a, b = real(a), real(b)
        builder().guards.is_repeatable &= name != "mod"
    return adopted(_function(name)(a, b), (a, b))


def binary(name: str, a: Any, b: Any) -> Any:
    if name in _ARITHMETIC and (isinstance(a, Widened) or isinstance(b, Widened)):
        return _of_widened(name, a, b)
    a, b = present(a), present(b)
    dims = _as_sizes(a, b)
    if dims and (name in ("add", "sub", "mul") or (name in ("floordiv", "mod") and builder().proves(1, dims[1]))):
        return _function(name)(*dims)
    for sequence, other in ((a, b), (b, a)):
        repeats = name == "mul" and getattr(type(sequence), "__mul__", None) in (list.__mul__, tuple.__mul__)
        if repeats and is_scalar(other) and asarray(other).kind == "int":
            return _repeated(sequence, builder().as_dim(other))
    if name == "add" and isinstance(a, list) and isinstance(b, list):
        return _chained(a, b)
    if (result := objects.by_method(f"__{name}__", a, b)) is not NotImplemented:
        return result
    if (result := objects.by_method(f"__r{name}__", b, a)) is not NotImplemented:
        return result
    return _applied(name, a, b)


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
    if not any(part.is_staged for part in parts):
        return Listed([*a, *b])
    for part in parts:
        part.loans.before_copying()
    item = parts[0].layout().joined(parts[1].layout()).item  # type: ignore[attr-defined]
    lengths = [part.length for part in parts]
    columns = zip(*(part.columns_as(item, count) for part, count in zip(parts, lengths, strict=True)), strict=True)
    chained = Listed.of_columns(item, [concatenate(pieces) for pieces in columns], lengths[0] + lengths[1])
    chained.token.shares_rows = True
    chained.token.follow(parts[0].loans.leaders | parts[1].loans.leaders)
    for held in (each for part in parts if not part.is_staged for each in part):
        chained.loans.hold(held)
    return chained


def in_place(name: str, a: Any, b: Any) -> Any:
    if isinstance(a, Widened) and name in _ARITHMETIC and not a.array.immutable:
        result, array = binary(name, a, b), a.spend()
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
        return _function(f"i{name}")(a, _lifted(b))
    if isinstance(a, Listed) and name == "add":
        builder().call(a.extend, b)
        return a
    if (result := objects.by_method(f"__i{name}__", a, b)) is not NotImplemented:
        return result
    if hasattr(type(a), f"__i{name}__") and not isinstance(a, Surface):
        raise Unsupported(f"a {type(a).__name__} is changed in place, and may outlive the call")
    return binary(name, a, b)


def unary(name: str, value: Any) -> Any:
    value = present(value)
    if isinstance(value, Sym) and name in ("neg", "pos"):
        return -value if name == "neg" else value
    if (result := objects.by_method(f"__{name}__", value)) is not NotImplemented:
        return result
    return adopted(_function(name)(_lifted(value)), (value,))


def compare(kind: type, a: Any, b: Any) -> Any:
    if kind in (ast.Is, ast.IsNot):
        return _identical(a, b) if kind is ast.Is else negated(_identical(a, b))
    if kind in (ast.In, ast.NotIn):
        return _contains(present(b), a) if kind is ast.In else negated(_contains(present(b), a))
    name = COMPARISONS[kind]
    if name in ("eq", "ne") and (a is None or b is None) and (isinstance(a, Maybe) or isinstance(b, Maybe)):
        return compare(ast.Is if name == "eq" else ast.IsNot, a, b)
    for choice, word in ((a, b), (b, a)):
        if name in ("eq", "ne") and isinstance(choice, OneOf) and (is_word(word) or isinstance(word, OneOf)):
            return truth_of(choice.equals(word)) if name == "eq" else negated(truth_of(choice.equals(word)))
    a, b = present(a), present(b)
    if dims := _as_sizes(a, b):
        return _OF_SIZES[name](*dims)
    if any(isinstance(a, each) and isinstance(b, each) for each in (tuple, list)):
        if name in ("eq", "ne") and holds_traced((a, b)):
            return _all_equal(tuple(a), tuple(b)) if name == "eq" else negated(_all_equal(tuple(a), tuple(b)))
        if holds_traced((a, b)):
            return _ordered(kind, tuple(a), tuple(b))
        return _function(name)(real(a), real(b))
    if isinstance(a, dict) and holds_traced((a, b)):
        raise NeedsValue("dicts of traced values are compared")
    if name in ("eq", "ne") and any(
        isinstance(x, Sym) and not is_scalar(y) and not hasattr(y, "shape") for x, y in ((a, b), (b, a))
    ):
        return name == "ne"
    if (result := objects.by_method(f"__{name}__", a, b)) is not NotImplemented:
        return result
    if name in ("eq", "ne") and any(id(each) in builder().attributes for each in (a, b)) and not isinstance(a, dict):
        if any(type(each).__eq__ is not object.__eq__ for each in (a, b) if id(each) in builder().attributes):
            raise NeedsValue("objects that may hold traced values are compared")
        return compare(ast.Is if name == "eq" else ast.IsNot, a, b)
    return _applied(name, a, b)


def _same_record(a: Any, b: Any) -> Truth | None:
    """`a is b`, if either is an object that capture has copied or pooled."""
    fields = [builder().attributes.get(id(each.value if isinstance(each, Maybe) else each)) for each in (a, b)]
    if any(each is not None and each.is_copied for each in fields):
        raise turn_to_pools()
    if not any(isinstance(each, Row) for each in fields):
        return None
    one, other = (builder().attributes.get(id(present(each))) for each in (a, b))
    return isinstance(one, Row) and isinstance(other, Row) and one.pool is other.pool and equal(one.place, other.place)


def _identical(a: Any, b: Any) -> Truth:
    if isinstance(b, Maybe):
        a, b = b, a
    if isinstance(a, Maybe) and b is None:
        return negated(a.tag)
    if a is None or b is None or a is Ellipsis or b is Ellipsis:
        return a is b
    if any(isinstance(one, OneOf) and is_word(other) and not isinstance(other, str) for one, other in ((a, b), (b, a))):
        return compare(ast.Eq, a, b)
    if (same := _same_record(a, b)) is not None:
        return same
    a, b = (present(each) if isinstance(each, (Callee, Chain, Widened)) else each for each in (a, b))
    traced = [isinstance(each, (Surface, Sym, Maybe, OneOf, Listed)) for each in (a, b)]
    numeric = [isinstance(each, (int, float, str, np.ndarray, np.generic)) for each in (a, b)]
    if a is not b and any(traced) and all(map(operator.or_, traced, numeric)):
        raise Unsupported("`is` compares traced values")
    return a is b


def _all_equal(a: tuple[Any, ...], b: tuple[Any, ...]) -> Truth:
    if len(a) != len(b) or not a:
        return len(a) == len(b)
    return both(truth_of(compare(ast.Eq, a[0], b[0])), lambda: _all_equal(a[1:], b[1:]))


def _ordered(kind: type, a: tuple[Any, ...], b: tuple[Any, ...]) -> Truth:
    """The first items that differ decide."""
    if not (a and b):
        return _function(COMPARISONS[kind])(len(a), len(b))
    are_equal = truth_of(compare(ast.Eq, a[0], b[0]))
    return choose(are_equal, lambda: _ordered(kind, a[1:], b[1:]), lambda: truth_of(compare(kind, a[0], b[0])))


def _contains(container: Any, item: Any) -> Truth:
    if isinstance(container, Listed) and container.is_staged and isinstance(item, tuple):
        return truth_of(builder().call(prelude.holds, container, item))
    if isinstance(container, Surface) or (hasattr(container, "_as_array") and not isinstance(container, Range)):
        return truth_of((asarray(container) == _lifted(present(item))).any())
    if isinstance(container, (tuple, list)) and holds_traced((container, item)):
        return _any_equal(tuple(container), item)
    if (result := objects.by_method("__contains__", container, item)) is not NotImplemented:
        return truth_of(result)
    if isinstance(container, tables.Table):
        return truth_of(builder().call(prelude.holds, container, item))
    if isinstance(container, (range, Range)) and holds_traced((container, item)):
        return truth_of(builder().call(prelude.is_within, item, container.start, container.stop, container.step))
    tables.before_use(container, item)
    if isinstance(container, (dict, set, frozenset)) and _is_undecided(item) and len(container) <= SHORT:
        return _any_equal(tuple(container), item)
    return real(item) in container


def _any_equal(items: tuple[Any, ...], item: Any) -> Truth:
    if not items:
        return False
    return or_else(truth_of(compare(ast.Eq, items[0], item)), lambda: _any_equal(items[1:], item))


def _is_undecided(key: Any) -> bool:
    if isinstance(key, OneOf):
        return True
    if isinstance(key, Surface):
        return not key.shape and key.dtype.kind in "biu" and key._known() is None
    return isinstance(key, Sym) and sizes.pinned(key) is None


def _looked_up(table: dict[Any, Any], key: Any) -> Any:
    """A small dict's value for a word or an integer that is known only at run time."""
    kind = (str, Enum) if isinstance(key, OneOf) else (int, np.integer)
    if not 0 < len(table) <= SHORT or not all(isinstance(each, kind) for each in table):
        raise CannotRoll("a dict is read by a key that is known only at run time")
    cases = [(truth_of(compare(ast.Eq, key, each)), get_item(table, each)) for each in table]
    found = functools.reduce(either, (holds for holds, _ in cases))
    builder().require(builder().lift(found), KeyError, "a key is not in the dict", assumed=True)
    return chosen(cases)


def get_item(container: Any, key: Any) -> Any:
    container = present(container)
    if type(container) is dict:
        if not (_is_undecided(key) and 0 < len(container) <= SHORT):
            tables.before_use(container, key)
        if _is_undecided(key):
            return _looked_up(container, key)
    key = key if isinstance(container, tables.Table) else present(key)
    if isinstance(container, (tuple, list)) and _is_undecided(key) and are_functions(container):
        at = builder().position(as_dim(key), len(container))
        return chosen([(equal(at, place), function) for place, function in enumerate(container)])
    if isinstance(container, (range, Range)) and not isinstance(key, slice) and holds_traced((container, key)):
        count = len(container) if isinstance(container, range) else container.count
        return container.start + container.step * builder().position(key, count)
    if isinstance(container, (Surface, Listed)) or hasattr(container, "_as_array"):
        return settled(container[key])
    if (result := objects.by_method("__getitem__", container, key)) is not NotImplemented:
        return result
    if isinstance(container, dict) and (variable := objects.variable_for(container, real(key))):
        return variable[0].read(variable[1])
    if not holds_traced(key):
        found = container[real(key)]
        return adopted(found, (container,)) if isinstance(container, np.ndarray) else settled(found)
    if isinstance(container, np.ndarray):
        return settled(asarray(container)[key])
    if isinstance(container, (tuple, list)) and is_scalar(key) and sizes.pinned(builder().as_dim(key)) is None:
        return settled(Listed(map(settled, container))[key])
    if type(container).__module__.startswith("numpy") and (implementation := objects.indexer_of(container)):
        return settled(implementation(key))
    return settled(container[real(key)])


def set_item(container: Any, key: Any, value: Any) -> None:
    container = present(container)
    if type(container) is dict and isinstance(key, OneOf) and all(word in container for word in key.words):
        for word in key.words:
            with builder().within(word):
                branch(truth_of(key.equals(word)), functools.partial(set_item, container, word, value))
        return
    key = key if isinstance(key, OneOf) and isinstance(container, (dict, tables.Table)) else present(key)
    if type(container) is dict:
        tables.before_use(container, key, may_add=not holds_traced(key) and real(key) not in container)
    if isinstance(container, Listed) and isinstance(key, slice):
        list_methods.assign_slice(container, key, value)
    elif isinstance(container, Listed):
        container[key] = value
    elif isinstance(container, Surface) or hasattr(container, "_as_array"):
        container[key] = value.beside(container[key]) if isinstance(value, Widened) else present(value)
    elif isinstance(container, dict) and (variable := objects.variable_for(container, real(key))):
        variable[0].assign(variable[1], value)
    elif objects.by_method("__setitem__", container, key, value) is NotImplemented:
        with objects.changing(container):
            container[real(key)] = value


def delete_item(container: Any, key: Any) -> None:
    if isinstance(container, Listed):
        list_methods.delete(container, present(key))
    elif isinstance(container, dict):
        with objects.changing(container):
            del container[real(key)]
    else:
        raise CannotRoll(f"an item of a {type(container).__name__} is deleted")
