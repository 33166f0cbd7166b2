"""Python's builtins and iteration tools, on traced values. A rule gives `NotImplemented` to pass the call on."""

from __future__ import annotations

import ast
import collections
import copy
import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.library import asarray
from gradmend.compiler.frontend.library.scalar_math import scalar
from gradmend.compiler.frontend.library.values import as_python_int, cast, weakly
from gradmend.compiler.frontend.models import Model
from gradmend.compiler.frontend.origins import offers
from gradmend.compiler.frontend.surface import Surface
from gradmend.compiler.frontend.tracing import (
    chains,
    comparisons,
    iteration_tools,
    list_methods,
    objects,
    operators,
    outside,
    pools,
    prelude,
    subscripts,
    tables,
)
from gradmend.compiler.frontend.tracing.branches import select
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.choices import Callee
from gradmend.compiler.frontend.tracing.facts import CannotRoll
from gradmend.compiler.frontend.tracing.frames import value_of
from gradmend.compiler.frontend.tracing.functions import Stream
from gradmend.compiler.frontend.tracing.iteration import (
    Counted,
    Nested,
    Range,
    all_counted,
    combined,
    counted,
    items_of,
)
from gradmend.compiler.frontend.tracing.lists import Listed
from gradmend.compiler.frontend.tracing.rows import refers
from gradmend.compiler.frontend.tracing.truth import python_bool, truth_of
from gradmend.compiler.frontend.tracing.values import UNBOUND, Maybe, OneOf, is_scalar, is_traced, present, settled
from gradmend.compiler.ir import sizes
from gradmend.compiler.ir.sizes import Dim, Sym

_PYTHON_TYPES = {"b": bool, "i": int, "u": int, "f": float, "c": complex}
# What an array of each rank and kind may stand for.
_NARROWER: dict[tuple[int, str], tuple[type, ...]] = {(0, "f"): (bool, int), (0, "i"): (bool,), (1, "f"): (list,)}
_NO_DEFAULT = object()
_HOLDS_REFERENCES = "a deep copy is made of a dict, or of a list of objects or of lists that grow"
_STOPS_EARLY = "stops early"


def _following(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: builder().call(function, *args, **kwargs)


def _range(*bounds: Any) -> Any:
    dims = [builder().as_dim(present(bound)) for bound in bounds]
    if not any(isinstance(dim, Sym) for dim in dims):
        return range(*dims)
    return Range(*((0, *dims, 1) if len(dims) == 1 else (*dims, 1)[:3]))


def _len(value: Any) -> Any:
    value = present(value)
    if isinstance(value, Surface) and value.shape:
        return value.shape[0]
    if isinstance(value, (Listed, Range)):
        return value.length if isinstance(value, Listed) else value.count
    found = objects.by_method("__len__", value)
    return len(value) if found is NotImplemented else found


def _enumerate(iterable: Any, start: Any = 0) -> Any:
    source = counted(iterable)
    if source is None:
        return builder().call(prelude.numbered, iterable, start)
    first = builder().as_dim(start)
    return combined([source], source.count, lambda at: (first + at, source.item(at)))


def _zip(*iterables: Any, strict: bool = False) -> Counted:
    sources = all_counted(iterables)
    counts = [source.count for source in sources] or [0]
    agree = functools.partial(builder().same_size, message="zip() arguments differ in length")
    count = functools.reduce(agree if strict else _shorter, counts)
    return combined(sources, count, lambda at: tuple(source.item(at) for source in sources))


def _shorter(a: Dim, b: Dim) -> Dim:
    return a if a == b else sizes.minimum(a, b)


def _reversed(iterable: Any) -> Counted:
    (source,) = all_counted([iterable])
    return combined([source], source.count, lambda at: source.item(source.count - 1 - at))


def _ndindex(*shape: Any) -> Nested:
    dims = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape
    return Nested(all_counted(map(_range, dims)))


def _ndenumerate(array: Any) -> Nested:
    array = asarray(array)
    return Nested(all_counted(map(_range, array.shape)), lambda at: (at, settled(array[at])))


def _getter(get: Callable[[Any, Any], Any], *keys: Any) -> Any:
    """`operator.itemgetter` and `operator.attrgetter`."""
    return functools.partial(_picked, get, keys)


def _picked(get: Callable[[Any, Any], Any], keys: tuple[Any, ...], target: Any) -> Any:
    found = tuple(get(target, key) for key in keys)
    return found if len(found) > 1 else found[0]


def _dotted(target: Any, path: str) -> Any:
    return functools.reduce(objects.get_attribute, path.split("."), target)


def _namespace(**attributes: Any) -> Any:
    made = objects.allocated_with_attributes(SimpleNamespace())
    for name, value in attributes.items():
        objects.set_attribute(made, name, value)
    return pools.admit(made)


def _list(iterable: Any = ()) -> Any:
    iterable = present(iterable)
    if isinstance(iterable, tuple) and not iterable:
        return chains.list_of(())
    if isinstance(iterable, Listed):
        return iterable[:]
    if isinstance(iterable, (tuple, list)) or (isinstance(iterable, range) and len(iterable) <= 64):
        return Listed(map(settled, iterable))
    return builder().call(prelude.gather, iterable)


def _extreme(kind: type, *args: Any, key: Any = None, default: Any = _NO_DEFAULT) -> Any:
    b, source = builder(), args if len(args) > 1 else present(args[0])
    source = source._iterated() if isinstance(source, Model) else source
    is_array = isinstance(source, Surface) or (offers(source, "_as_array") and not isinstance(source, Range))
    if key is None and default is _NO_DEFAULT and is_array and (array := asarray(source)).ndim == 1:
        # Python's answer with a NaN depends on where it stands.
        b.require(array == array, ValueError, "min() or max() is given a NaN", assumed=True)
        return settled(array.min() if kind is ast.Lt else array.max())
    if key is None and isinstance(source, (tuple, list)) and not is_array and source:
        return functools.reduce(functools.partial(_better, kind), source)
    best = b.call(prelude.extreme, source, key or operator.pos, operator.lt if kind is ast.Lt else operator.gt)
    if default is _NO_DEFAULT or not (best is None or isinstance(best, Maybe)):
        return present(best)[1]
    return default if best is None else select(best.tag, best.value[1], default)


def _better(kind: type, best: Any, other: Any) -> Any:
    best, other = present(best), present(other)
    if all(type(each) in (int, Sym) for each in (best, other)):
        return builder().abbreviated((sizes.minimum if kind is ast.Lt else sizes.maximum)(best, other))
    return select(truth_of(comparisons.compare(kind, other, best)), other, best)


def _guessing(function: Callable[..., Any], stopping: Callable[..., Any]) -> Callable[..., Any]:
    """For what Python cuts short. `function` takes every item, which vectorises, unless that could be noticed."""

    def run(iterable: Any) -> Any:
        b = builder()
        if b.facts.get(_STOPS_EARLY, key := b.key):
            return b.call(stopping, iterable)
        # A check on a later item may fail where Python would never have looked.
        b.assuming += 1
        result, has_effects = b.call_for_effects(function, iterable)
        b.assuming -= 1
        if has_effects:
            raise b.facts.restart_with(_STOPS_EARLY, key)
        return result

    return run


def _converter(kind: type) -> Callable[..., Any]:
    def convert(*args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or not is_traced(value := present(args[0])):
            return NotImplemented
        number = scalar(value).real
        return settled(as_python_int(number) if kind is int else weakly(cast(number, kind)._copied()))

    return convert


def _by_method(name: str) -> Callable[..., Any]:
    def run(value: Any, *args: Any, **kwargs: Any) -> Any:
        value = present(value)
        if isinstance(value, Model):
            return getattr(value, name)(*args)
        if not is_traced(value):
            return objects.by_method(name, value, *args)
        return settled(getattr(asarray(value), name)(*args, *kwargs.values()))

    return run


def _specimen(value: Any) -> Any:
    """A real object of the type that Python would see."""
    if isinstance(value, OneOf) and all(type(word) is str for word in value.words):
        return ""
    value = present(value)
    if isinstance(value, Sym):
        return 0
    if isinstance(value, Model):
        return value._specimen()
    if isinstance(value, tables.Table):
        return tables.specimen(value)
    if isinstance(value, (list_methods.Deque, list_methods.Unzipped)):
        return collections.deque() if isinstance(value, list_methods.Deque) else ()
    if not isinstance(value, Surface):
        return [] if isinstance(value, Listed) else range(0) if isinstance(value, Range) else value
    if value.dialect is not None:
        return value.dialect.specimen()
    if value.shape:
        return np.empty((0,) * len(value.shape), value.dtype)
    return _PYTHON_TYPES[value.dtype.kind]() if value.weak else value.dtype.type(0)


def _about_class(question: Callable[[Any], Any], value: Any) -> Any:
    """The answer must not hang on whether a float stands for an integer, or an array for an empty list."""
    answer = question(_specimen(value))
    if not isinstance(value, OneOf) and is_traced(value := present(value)):
        array = asarray(value)
        narrower = _NARROWER.get((array.ndim, array.dtype.kind), ())
        if any(question(kind()) != answer for kind in builder().widened_types.intersection(narrower)):
            raise CannotRoll("the class of a value may depend on the data or the iteration")
    return answer


def _hasattr(target: Any, name: str) -> Any:
    if outside.is_variable(target, name):
        entry = value_of(builder().outside.entry(outside.label_of(target, name)))
        return entry.tag if isinstance(entry, Maybe) and entry.absent is UNBOUND else entry is not UNBOUND
    specimen = _specimen(target)
    is_outside = specimen is target and id(target) not in builder().allocated and not offers(target, "_is_lazy")
    return objects.watched(hasattr, target, name) if is_outside else hasattr(specimen, name)


def _getattr(target: Any, name: str, default: Any = _NO_DEFAULT) -> Any:
    if default is not _NO_DEFAULT and not _hasattr(target, name):
        return default
    return objects.get_attribute(target, name)


def _next(iterator: Any, *default: Any) -> Any:
    if not isinstance(iterator, Stream):
        return NotImplemented
    first = _guessing(prelude.first_of, prelude.only_first_of)(iterator)
    if default and isinstance(first, Maybe):
        return select(first.tag, first.value[0], default[0])
    return default[0] if default and first is None else present(first)[0]


def _deep_copy(value: Any, copies: dict[int, Any]) -> Any:
    """What is held twice is copied once."""
    if isinstance(value, chains.Chain) and copies:
        raise CannotRoll(_HOLDS_REFERENCES)
    if id(value) not in copies:
        copies[id(value)], source = None, present(value)
        if isinstance(source, dict) or (isinstance(source, Listed) and source.is_staged and refers(source.item)):
            raise CannotRoll(_HOLDS_REFERENCES)
        if type(source) is Listed and not source.is_staged:
            copies[id(value)] = Listed([_deep_copy(item, copies) for item in source])
        else:
            copies[id(value)] = _copy(source)
    elif copies[id(value)] is None:
        raise Unsupported("a list that holds itself is copied")
    return copies[id(value)]


def _copy(value: Any) -> Any:
    value = present(value)
    if type(value) is Listed:
        return value[:]
    if isinstance(value, np.ndarray):
        return asarray(value)._copied()
    if isinstance(value, Surface) or is_scalar(value):
        return copy.copy(value) if isinstance(value, Surface) else value
    if type(value) is dict:
        return tables.dict_(value)
    raise Unsupported(f"a {type(value).__name__} is copied")


def _replaced(record: Any, /, **changes: Any) -> Any:
    """`dataclasses.replace`."""
    kept = [field.name for field in dataclasses.fields(record) if field.init and field.name not in changes]
    return builder().call(type(record), **{name: objects.get_attribute(record, name) for name in kept}, **changes)


def _reduce(function: Any, iterable: Any, *initial: Any) -> Any:
    return present(builder().call(prelude.fold if initial else prelude.fold_from_first, function, iterable, *initial))


def _of_gathered(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda items: builder().call(function, _list(items)) if isinstance(items, Stream) else NotImplemented


RULES: dict[Any, Callable[..., Any]] = {
    range: _range,
    len: _len,
    enumerate: _enumerate,
    zip: _zip,
    reversed: _reversed,
    list: _list,
    tuple: lambda iterable=(): items_of(iterable),
    **tables.RULES,
    slice: slice,
    sorted: list_methods.sorted_,
    collections.deque: list_methods.deque,
    next: _next,
    min: functools.partial(_extreme, ast.Lt),
    max: functools.partial(_extreme, ast.Gt),
    sum: _following(prelude.total),
    any: _guessing(prelude.any_of, prelude.any_until_true),
    all: _guessing(prelude.all_of, prelude.all_until_false),
    map: lambda function, *iterables: builder().call(prelude.mapped, function, _zip(*iterables)),
    filter: lambda function, iterable: builder().call(prelude.filtered, function or bool, iterable),
    bool: python_bool,
    int: _converter(int),
    float: _converter(float),
    abs: _by_method("__abs__"),
    round: _by_method("__round__"),
    pow: lambda base, exponent, mod=None: operators.binary("pow", base, exponent) if mod is None else NotImplemented,
    divmod: lambda a, b: (operators.binary("floordiv", a, b), operators.binary("mod", a, b)),
    isinstance: lambda value, kinds: _about_class(lambda each: isinstance(each, kinds), value),
    type: functools.partial(_about_class, type),
    callable: lambda value: isinstance(value, Callee) or callable(present(value)),
    hasattr: _hasattr,
    getattr: _getattr,
    setattr: objects.set_attribute,
    super: super,
    np.isscalar: lambda value: np.isscalar(_specimen(value)),
    np.ndindex: _ndindex,
    np.ndenumerate: _ndenumerate,
    math.prod: _following(prelude.product),
    math.fsum: _of_gathered(math.fsum),
    copy.copy: _copy,
    copy.deepcopy: lambda value: _deep_copy(value, {}),
    functools.reduce: _reduce,
    functools.partial: functools.partial,
    **iteration_tools.RULES,
    operator.itemgetter: functools.partial(_getter, subscripts.get_item),
    operator.attrgetter: functools.partial(_getter, _dotted),
    _picked: _picked,
    SimpleNamespace: _namespace,
    dataclasses.replace: _replaced,
    operator.getitem: subscripts.get_item,
    operator.index: lambda value: builder().as_dim(present(value)),
    operator.pos: lambda value: value,
    operator.neg: functools.partial(operators.unary, "neg"),
    **{
        getattr(operator, f"__{name}__"): functools.partial(operators.binary, name)
        for name in operators.BINARY.values()
    },
    **{
        getattr(operator, name): functools.partial(comparisons.compare, kind)
        for kind, name in comparisons.COMPARISONS.items()
    },
}
