"""Reading, assigning and deleting `container[key]`."""

import ast
import functools
from enum import Enum
from typing import Any

import numpy as np

from gradmend.compiler.frontend.library import asarray
from gradmend.compiler.frontend.library.axes import as_dim
from gradmend.compiler.frontend.models import Model
from gradmend.compiler.frontend.origins import offers
from gradmend.compiler.frontend.surface import Surface
from gradmend.compiler.frontend.tracing import list_methods, objects, tables
from gradmend.compiler.frontend.tracing.branches import branch
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.choices import are_functions, chosen
from gradmend.compiler.frontend.tracing.comparisons import compare, is_undecided
from gradmend.compiler.frontend.tracing.facts import CannotRoll
from gradmend.compiler.frontend.tracing.iteration import Range
from gradmend.compiler.frontend.tracing.lists import Listed
from gradmend.compiler.frontend.tracing.objects import adopted, holds_traced, real
from gradmend.compiler.frontend.tracing.open_loop import SHORT
from gradmend.compiler.frontend.tracing.truth import either, equal, truth_of
from gradmend.compiler.frontend.tracing.values import OneOf, Widened, is_scalar, present, settled
from gradmend.compiler.ir import sizes


def _looked_up(table: dict[Any, Any], key: Any) -> Any:
    """A small dict's value for a word or an integer that is known only at run time."""
    kind = (str, Enum) if isinstance(key, OneOf) else (int, np.integer)
    if not 0 < len(table) <= SHORT or not all(isinstance(each, kind) for each in table):
        raise CannotRoll("a dict is read by a key that is known only at run time")
    cases = [(truth_of(compare(ast.Eq, key, each)), get_item(table, each)) for each in table]
    found = functools.reduce(either, (holds for holds, _ in cases))
    builder().require(builder().lift(found), KeyError, "a key is not in the dict", assumed=True)
    return chosen(cases)


def _plain(key: Any) -> Any:
    return tuple(key) if isinstance(key, list_methods.Unzipped) else key


def get_item(container: Any, key: Any) -> Any:
    container, key = present(container), _plain(key)
    if isinstance(container, Model) and isinstance(key, Listed):
        key = list(key)
    if type(container) is dict:
        if not (is_undecided(key) and 0 < len(container) <= SHORT):
            tables.before_use(container, key)
        if is_undecided(key):
            return _looked_up(container, key)
    key = key if isinstance(container, tables.Table) else present(key)
    if isinstance(container, (tuple, list)) and is_undecided(key) and are_functions(container):
        at = builder().position(as_dim(key), len(container))
        return chosen([(equal(at, place), function) for place, function in enumerate(container)])
    if isinstance(container, (range, Range)) and not isinstance(key, slice) and holds_traced((container, key)):
        count = len(container) if isinstance(container, range) else container.count
        return container.start + container.step * builder().position(key, count)
    if isinstance(container, (Surface, Listed, Model)) or offers(container, "_as_array"):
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
    container, key = present(container), _plain(key)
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
    elif isinstance(container, (Surface, Model)) or offers(container, "_as_array"):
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
