"""Comparisons, `is` and `in`, on everything that a variable can hold."""

import ast
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gradmend.compiler.errors import NeedsValue, Unsupported
from gradmend.compiler.frontend.library import asarray
from gradmend.compiler.frontend.models import Model
from gradmend.compiler.frontend.origins import offers
from gradmend.compiler.frontend.surface import Surface
from gradmend.compiler.frontend.tracing import list_methods, objects, prelude, tables
from gradmend.compiler.frontend.tracing.array_layouts import Number
from gradmend.compiler.frontend.tracing.branches import Truth, choose
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.chains import Chain
from gradmend.compiler.frontend.tracing.choices import Callee
from gradmend.compiler.frontend.tracing.iteration import Range
from gradmend.compiler.frontend.tracing.lists import Listed
from gradmend.compiler.frontend.tracing.objects import holds_traced, real
from gradmend.compiler.frontend.tracing.open_loop import SHORT
from gradmend.compiler.frontend.tracing.operators import applied, as_sizes, function_for, lifted
from gradmend.compiler.frontend.tracing.pools import Row
from gradmend.compiler.frontend.tracing.records import turn_to_pools
from gradmend.compiler.frontend.tracing.truth import at_most, both, equal, negated, or_else, python_bool, truth_of
from gradmend.compiler.frontend.tracing.values import Maybe, OneOf, Widened, is_scalar, is_word, present
from gradmend.compiler.ir import sizes
from gradmend.compiler.ir.sizes import Dim, Sym

COMPARISONS: dict[type, str] = {ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne"}
_OF_SIZES: dict[str, Callable[[Dim, Dim], Truth]] = {
    "lt": lambda a, b: at_most(a + 1, b),
    "le": at_most,
    "gt": lambda a, b: at_most(b + 1, a),
    "ge": lambda a, b: at_most(b, a),
    "eq": equal,
    "ne": lambda a, b: negated(equal(a, b)),
}
_REFLECTED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}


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
    if dims := as_sizes(a, b):
        return _OF_SIZES[name](*dims)
    if (result := _by_own_comparison(name, a, b)) is not NotImplemented:
        return result
    if isinstance(a, list_methods.Deque) != isinstance(b, list_methods.Deque):
        raise Unsupported("a deque is compared with something else")
    if any(isinstance(a, each) and isinstance(b, each) for each in (tuple, list)):
        if name in ("eq", "ne") and holds_traced((a, b)):
            return _all_equal(tuple(a), tuple(b)) if name == "eq" else negated(_all_equal(tuple(a), tuple(b)))
        if holds_traced((a, b)):
            return _ordered(kind, tuple(a), tuple(b))
        return function_for(name)(real(a), real(b))
    if isinstance(a, dict) and holds_traced((a, b)):
        raise NeedsValue("dicts of traced values are compared")
    if name in ("eq", "ne") and any(
        isinstance(x, Sym) and not is_scalar(y) and not hasattr(y, "shape") for x, y in ((a, b), (b, a))
    ):
        return name == "ne"
    made = [each for each in (a, b) if id(each) in builder().attributes]
    if made and not isinstance(a, dict):
        if name not in ("eq", "ne") or any(type(each).__eq__ is not object.__eq__ for each in made):
            raise NeedsValue("objects that may hold traced values are compared")
        return compare(ast.Is if name == "eq" else ast.IsNot, a, b)
    return applied(name, a, b)


def _by_own_comparison(name: str, a: Any, b: Any) -> Any:
    """By a method of the user's: `a`'s, or if `a` has none at all, the reflected one of `b`."""
    result = objects.by_method(f"__{name}__", a, b)
    if result is NotImplemented and (is_scalar(a) or getattr(type(a), f"__{name}__") is getattr(object, f"__{name}__")):
        return objects.by_method(f"__{_REFLECTED[name]}__", b, a)
    return result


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
    if isinstance(a, Maybe) and a is not b:
        return choose(a.tag, lambda: _identical(a.value, b), lambda: _identical(b, None))
    if a is None or b is None or a is Ellipsis or b is Ellipsis:
        return a is b
    if any(isinstance(one, OneOf) and is_word(other) and not isinstance(other, str) for one, other in ((a, b), (b, a))):
        return compare(ast.Eq, a, b)
    if (same := _same_record(a, b)) is not None:
        return same
    a, b = (present(each) if isinstance(each, (Callee, Chain, Widened)) else each for each in (a, b))
    traced = [
        isinstance(each, (Surface, Sym, OneOf, Listed)) or (isinstance(each, tuple) and holds_traced(each))
        for each in (a, b)
    ]
    numeric = [isinstance(each, (int, float, str, tuple, np.ndarray, np.generic)) for each in (a, b)]
    if a is not b and any(traced) and all(map(operator.or_, traced, numeric)):
        raise Unsupported("`is` compares traced values")
    return a is b


def _same_item(a: Any, b: Any) -> Truth:
    """A container takes a NaN to equal itself if it is the same object, which only Python can tell."""
    floats = [each for each in (a, b) if isinstance(each, Surface) and not each.shape and each.dtype.kind == "f"]
    if floats and len(floats) + sum(isinstance(each, float) and math.isnan(each) for each in (a, b)) == 2:
        x, y = asarray(a), asarray(b)
        builder().require((x == x) | (y == y), ValueError, "a NaN is compared with a NaN", assumed=True)
    return truth_of(compare(ast.Eq, a, b))


def _all_equal(a: tuple[Any, ...], b: tuple[Any, ...]) -> Truth:
    if len(a) != len(b) or not a:
        return len(a) == len(b)
    return both(_same_item(a[0], b[0]), lambda: _all_equal(a[1:], b[1:]))


def _ordered(kind: type, a: tuple[Any, ...], b: tuple[Any, ...]) -> Truth:
    """The first items that differ decide."""
    if not (a and b):
        return function_for(COMPARISONS[kind])(len(a), len(b))
    are_equal = _same_item(a[0], b[0])
    return choose(are_equal, lambda: _ordered(kind, a[1:], b[1:]), lambda: truth_of(compare(kind, a[0], b[0])))


def _contains(container: Any, item: Any) -> Truth:
    if isinstance(container, Model):
        return real(item) in container._specimen()
    if id(container) in builder().dict_views:
        return _any_equal(tuple(objects.up_to_date(container)), item)
    if isinstance(container, Listed) and container.is_staged and not _are_numbers(container, item):
        return truth_of(builder().call(prelude.holds, container, item))
    if isinstance(container, Listed) and container.is_staged and (sought := asarray(item)).dtype.kind == "f":
        # Python finds a NaN if it is the same object.
        items = asarray(container)
        builder().require((sought == sought) | (items == items).all(), ValueError, "a NaN is sought", assumed=True)
    if isinstance(container, Surface) or (offers(container, "_as_array") and not isinstance(container, Range)):
        return python_bool((asarray(container) == lifted(present(item))).any())
    if isinstance(container, (tuple, list)) and holds_traced((container, item)):
        return _any_equal(tuple(container), item)
    if (result := objects.by_method("__contains__", container, item)) is not NotImplemented:
        return truth_of(result)
    if isinstance(container, tables.Table):
        return truth_of(builder().call(prelude.holds, container, item))
    if isinstance(container, (range, Range)) and holds_traced((container, item)):
        return truth_of(builder().call(prelude.is_within, item, container.start, container.stop, container.step))
    tables.before_use(container, item)
    if isinstance(container, (dict, set, frozenset)) and is_undecided(item) and len(container) <= SHORT:
        return _any_equal(tuple(container), item)
    return real(item) in container


def _are_numbers(container: Listed, item: Any) -> bool:
    return isinstance(container.item, Number) and not container.item.shape and is_scalar(item)


def _any_equal(items: tuple[Any, ...], item: Any) -> Truth:
    if not items:
        return False
    return or_else(_same_item(items[0], item), lambda: _any_equal(items[1:], item))


def is_undecided(key: Any) -> bool:
    if isinstance(key, OneOf):
        return True
    if isinstance(key, Surface):
        return not key.shape and key.dtype.kind in "biu" and key._known() is None
    return isinstance(key, Sym) and sizes.pinned(key) is None
