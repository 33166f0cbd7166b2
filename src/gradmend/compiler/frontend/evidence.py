"""Looks through a function's text, and its helpers', for signs of the kind of array that it was written for.

It follows the tensors from name to name, and runs none of the user's code.
"""

from __future__ import annotations

import ast
import builtins
import inspect
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from gradmend import frameworks
from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend import origins
from gradmend.compiler.frontend.dialect import Dialect
from gradmend.compiler.frontend.source import Definition, definition_of, imported_by

# The attribute under which a function carries its `arrays=`.
TOLD = "_gradmend_arrays"
_PACKAGES = frozenset({*frameworks.names(), "keras", "tf_keras", "flax", "equinox", "haiku", "lightning"})
_CONVERTERS = {"array", "asarray", "asanyarray", "tensor", "as_tensor", "constant", "convert_to_tensor"}
_GIVE_NO_TENSOR = {"numpy", "item", "tolist", "shape", "ndim", "size", "dim", "numel", "get_shape"}
_KEEP_ITEMS = {"list", "tuple", "reversed", "sorted", "iter"}
_PICK_ITEMS = {"sum", "min", "max", "next"}


class Sign(Enum):
    # A method, keyword or function that takes tensors only.
    TENSOR_USE = auto()
    # What would raise on a tensor.
    NUMPY_USE = auto()
    # A function of NumPy's, which takes a tensor only while it is not differentiated.
    NUMPY_CALL = auto()
    FORWARD = auto()
    NO_FRAMEWORK = auto()


@dataclass(frozen=True)
class Held:
    """A tensor that the function met, or one made from it, inside `depth` containers."""

    depth: int = 0


@dataclass(eq=False)
class Known:
    value: Any


@dataclass(eq=False)
class Local:
    node: Definition
    scope: _Scope


# A tuple holds the facts of a Python tuple's items. None says nothing.
Fact = Held | Known | Local | tuple[Any, ...] | None
TENSOR = Held()


def told_by(function: Any) -> str | None:
    told = vars(function).get(TOLD) if isinstance(function, (FunctionType, partial)) else None
    return told_by(function.__func__) if isinstance(function, MethodType) else told


def signs_in(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], dialect: Dialect) -> set[Sign]:
    scan = _Scan(dialect)
    scan.follow(function, list(map(_fact_of, args)), {name: _fact_of(value) for name, value in kwargs.items()})
    return scan.signs if scan.has_begun else {Sign.NO_FRAMEWORK}


def _fact_of(value: Any, depth: int = 3) -> Fact:
    if frameworks.owner(value):
        return TENSOR
    if isinstance(value, (list, tuple, dict)) and value and depth:
        first = _fact_of(next(iter(value.values() if isinstance(value, dict) else value)), depth - 1)
        return _holding([first]) or Known(value)
    return Known(value)


def _holding(facts: Iterable[Fact]) -> Held | None:
    """A container of these."""
    held = (_holding(fact) if isinstance(fact, tuple) else fact for fact in facts)
    depths = [fact.depth for fact in held if isinstance(fact, Held)]
    return Held(max(depths) + 1) if depths else None


def _item_of(fact: Fact) -> Fact:
    fact = _holding(fact) if isinstance(fact, tuple) else fact
    if isinstance(fact, Known):
        # The first stands for them all. A framework has containers of its own, for layers and weights.
        items = fact.value
        if isinstance(items, (list, tuple, dict)) or origins.package_of(type(items)) in _PACKAGES:
            with suppress(TypeError, StopIteration):
                return _fact_of(next(iter(items.values() if hasattr(items, "keys") and len(items) else items[:1])))
    return Held(max(fact.depth - 1, 0)) if isinstance(fact, Held) else None


def _merged(a: Fact, b: Fact) -> Fact:
    return a if isinstance(a, Held) or b is None else b


def _attribute_of(owner: Any, name: str) -> Fact:
    found = inspect.getattr_static(owner, name, None)
    if isinstance(found, FunctionType) and not isinstance(owner, (type, ModuleType)):
        return Known(found if name in getattr(owner, "__dict__", ()) else MethodType(found, owner))
    if isinstance(found, staticmethod):
        return Known(found.__func__)
    getter = found.fget if isinstance(found, property) else getattr(type(owner), "__getattr__", None)
    if (found is None or isinstance(found, property)) and not origins.is_users(getter):
        # Modules load their parts, and layers their weights, through the framework's own code.
        with suppress(Exception):
            return _fact_of(getattr(owner, name))
    return None if isinstance(found, property) else _fact_of(found)


def _imports_framework(function: FunctionType) -> bool:
    if not _PACKAGES.isdisjoint(imported_by(function.__code__)):
        return True
    named = (each for each in list(function.__globals__.values()) if isinstance(each, (ModuleType, type, FunctionType)))
    return any(origins.framework_of(each) or _package(each) in _PACKAGES for each in named)


def _package(value: Any) -> str:
    return value.__name__.partition(".")[0] if isinstance(value, ModuleType) else origins.package_of(value)


class _Scan:
    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self.signs: set[Sign] = set()
        self.has_begun = False
        self.results: dict[Any, Fact] = {}
        self.packages: set[str] = set()

    def follow(self, function: Any, args: list[Fact], kwargs: dict[str, Fact]) -> Fact:
        if told_by(function) is not None:
            return None
        if isinstance(function, partial):
            given = {name: _fact_of(value) for name, value in function.keywords.items()}
            return self.follow(function.func, [*map(_fact_of, function.args), *args], given | kwargs)
        if isinstance(function, MethodType):
            return self.follow(function.__func__, [Known(function.__self__), *args], kwargs)
        if not isinstance(function, FunctionType):
            if not self.has_begun and origins.framework_of(function):
                self.has_begun = True
                self.signs.add(Sign.FORWARD)
            method = type(function).__call__ if callable(function) else None
            return self.follow(method, [Known(function), *args], kwargs) if origins.is_users(method) else None
        if not self.has_begun:
            self.packages |= origins.followed_with(function)
        if not origins.is_users(function, self.packages):
            wrapped = vars(function).get("__wrapped__")
            return wrapped and self.follow(wrapped, args, kwargs)
        return self._into(function, args, kwargs)

    def _into(self, function: FunctionType, args: list[Fact], kwargs: dict[str, Fact]) -> Fact:
        receiver = args[0].value if args and isinstance(args[0], Known) else None
        if function.__name__ in ("forward", "call", "__call__") and origins.framework_of(receiver):
            self.signs.add(Sign.FORWARD)
        is_given_tensors = _holding([*args, *kwargs.values()]) and origins.package_of(function) != "gradmend"
        if (is_given_tensors or not self.has_begun) and not _imports_framework(function):
            self.signs.add(Sign.NO_FRAMEWORK)
        self.has_begun = True
        try:
            return self.run(definition_of(function.__code__), _Scope(self, function, {}), args, kwargs)
        except Unsupported:
            return None

    def run(self, node: Definition, outer: _Scope, args: list[Fact], kwargs: dict[str, Fact]) -> Fact:
        given = (*args, *kwargs.values())
        key = (node, id(outer.function), *(min(each.depth, 3) if isinstance(each, Held) else None for each in given))
        if key not in self.results:
            self.results[key] = None
            spec = node.args
            names = [each.arg for each in (*spec.posonlyargs, *spec.args)]
            bound = dict.fromkeys([*names, *(each.arg for each in spec.kwonlyargs)]) | dict(
                zip(names, args, strict=False)
            )
            if spec.vararg:
                bound[spec.vararg.arg] = tuple(args[len(names) :])
            scope = _Scope(self, outer.function, outer.names | bound | kwargs)
            scope.block([ast.Return(node.body)] if isinstance(node, ast.Lambda) else node.body)
            self.results[key] = scope.result
        return self.results[key]

    def use(self, name: str) -> None:
        """An attribute of a tensor is read."""
        # NumPy's `data` is raw memory, which no one computes with.
        if self.dialect.has(name) != (hasattr(np.ndarray, name) and name != "data"):
            self.signs.add(Sign.TENSOR_USE if self.dialect.has(name) else Sign.NUMPY_USE)

    def meet(self, value: Any) -> None:
        """A tensor, or its dtype, is given to or compared with `value`."""
        if origins.framework_of(value):
            self.signs.add(Sign.TENSOR_USE)
        elif origins.package_of(value) in ("numpy", "scipy") and not self.dialect.converts_to_numpy:
            self.signs.add(Sign.NUMPY_CALL)

    def method(self, name: str, keywords: Iterable[str]) -> None:
        self.use(name)
        if self.dialect.own_keywords.intersection(keywords) or name == "size":
            self.signs.add(Sign.TENSOR_USE)
        if self.dialect.numpy_keywords.intersection(keywords) and hasattr(np.ndarray, name):
            self.signs.add(Sign.NUMPY_USE)

    def call(self, function: Any, args: list[Fact], kwargs: dict[str, Fact]) -> Fact:
        name, first = origins.name_of(function), args[0] if args else None
        if getattr(builtins, name, None) is function:
            return self._builtin(name, args)
        if origins.package_of(function) not in ("numpy", "scipy") and not origins.framework_of(function):
            return self.follow(function, args, kwargs)
        if name == "from_numpy" and first == TENSOR:
            self.signs.add(Sign.NUMPY_USE)
        elif name not in _CONVERTERS and _holding([*args, *kwargs.values()]):
            self.meet(function)
        return Known(True) if name == "is_tensor" and first == TENSOR else None

    def _builtin(self, name: str, args: list[Fact]) -> Fact:
        first, last = (args[0], args[-1]) if args else (None, None)
        if name == "isinstance" and first == TENSOR:
            classes = [each.value for each in (last if isinstance(last, tuple) else (last,)) if isinstance(each, Known)]
            for each in filter(origins.framework_of, classes):
                self.meet(each)
            are_known = len(classes) == (len(last) if isinstance(last, tuple) else 1)
            are_classes = are_known and all(isinstance(each, type) for each in classes)
            return Known(not {*classes}.isdisjoint(self.dialect.tensor_class().__mro__)) if are_classes else None
        if name in ("zip", "enumerate"):
            # Unpacking an item of this gives the tuple's own facts.
            return Known(_Rows((None, _item_of(first)) if name == "enumerate" else tuple(map(_item_of, args))))
        if name in _PICK_ITEMS:
            return _item_of(first if len(args) == 1 or name in ("sum", "next") else tuple(args))
        return _holding([_item_of(first)]) if name in _KEEP_ITEMS else first if name == "abs" else None


@dataclass
class _Rows:
    """What `zip` and `enumerate` give."""

    row: tuple[Fact, ...]


class _Scope:
    def __init__(self, scan: _Scan, function: FunctionType, names: dict[str, Fact]) -> None:
        self.scan, self.function, self.names = scan, function, names
        self.result: Fact = None

    def block(self, nodes: Iterable[ast.AST]) -> None:
        for node in nodes:
            self.statement(node)

    def _either(self, *blocks: Sequence[ast.AST]) -> None:
        before, after = self.names, dict[str, Fact]()
        for block in blocks:
            self.names = dict(before)
            self.block(block)
            after |= {name: _merged(after.get(name), fact) for name, fact in self.names.items()}
        self.names = after

    def statement(self, node: ast.AST) -> None:
        match node:
            case ast.Assign(targets, value):
                fact = self.value(value)
                for each in targets:
                    self.assign(each, fact)
            case ast.AnnAssign(target, _, value) if value is not None:
                self.assign(target, self.value(value))
            case ast.AugAssign(target, _, value):
                self.value(value)
                self.assign(target, self.value(target))
            case ast.For(target, source, body, orelse):
                self.iterate(target, source)
                self._either(body, orelse)
            case ast.If(test, body, orelse):
                self._either(*self._taken(test, body, orelse))
            case ast.While(test, body, orelse):
                self._either([test, *body], orelse)
            case ast.Return(value) if value is not None:
                self.result = _merged(self.result, self.value(value))
            case ast.FunctionDef(name):
                self.names[name] = self.value(node)
            case ast.expr():
                self.value(node)
            case _:
                self.block(ast.iter_child_nodes(node))

    def _taken(self, test: ast.expr, then: Any, otherwise: Any) -> list[Any]:
        """Only a question about the tensor's class is answered. Other conditions may differ in the next call."""
        is_negated = isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not)
        asked = test.operand if isinstance(test, ast.UnaryOp) and is_negated else test
        answer = self.value(asked)
        if not isinstance(asked, ast.Call) or not isinstance(answer, Known) or type(answer.value) is not bool:
            return [then, otherwise]
        return [then if answer.value != is_negated else otherwise]

    def iterate(self, target: ast.expr, source: ast.expr) -> None:
        fact = self.value(source)
        self.assign(target, fact.value.row if isinstance(fact, Known) and type(fact.value) is _Rows else _item_of(fact))

    def assign(self, target: ast.expr, fact: Fact) -> None:
        match target:
            case ast.Name(name):
                self.names[name] = fact
            case ast.Tuple(items) | ast.List(items):
                is_matched = isinstance(fact, tuple) and len(fact) == len(items)
                for place, item in enumerate(items):
                    self.assign(item, fact[place] if isinstance(fact, tuple) and is_matched else _item_of(fact))
            case ast.Starred(inner):
                self.assign(inner, _holding([fact]))
            case ast.Subscript(container) if self.value(container) == TENSOR and self.scan.dialect.is_immutable:
                self.scan.signs.add(Sign.NUMPY_USE)

    def _named(self, name: str) -> Fact:
        if name in self.names:
            return self.names[name]
        cells = dict(zip(self.function.__code__.co_freevars, self.function.__closure__ or (), strict=True))
        with suppress(ValueError, AttributeError):
            scope = self.function.__globals__
            return _fact_of(
                cells[name].cell_contents
                if name in cells
                else scope[name]
                if name in scope
                else getattr(builtins, name)
            )
        return None

    def _attribute(self, owner: Fact, name: str) -> Fact:
        if owner != TENSOR:
            return _attribute_of(owner.value, name) if isinstance(owner, Known) else None
        self.scan.use(name)
        if name == "size" and not self.scan.dialect.is_immutable:
            self.scan.signs.add(Sign.NUMPY_USE)
        # A dtype or a device shows as much about the tensor as a list of it would.
        return None if name in _GIVE_NO_TENSOR else Held(1) if name in ("dtype", "device") else TENSOR

    def _call(self, node: ast.Call) -> Fact:
        args: list[Fact] = []
        for each in node.args:
            fact = self.value(each.value if isinstance(each, ast.Starred) else each)
            args += (fact if isinstance(fact, tuple) else [_item_of(fact)]) if isinstance(each, ast.Starred) else [fact]
        kwargs = {each.arg or "": self.value(each.value) for each in node.keywords}
        if not isinstance(node.func, ast.Attribute):
            callee = self.value(node.func)
        elif (owner := self.value(node.func.value)) == TENSOR:
            self.scan.method(node.func.attr, kwargs)
            return None if node.func.attr in _GIVE_NO_TENSOR else TENSOR
        else:
            if node.func.attr == "append" and isinstance(node.func.value, ast.Name) and _holding(args):
                self.names[node.func.value.id] = _holding(args) if not isinstance(owner, Known) else owner
            callee = self._attribute(owner, node.func.attr)
        if isinstance(callee, Local):
            return self.scan.run(callee.node, callee.scope, args, kwargs)
        return self.scan.call(callee.value, args, kwargs) if isinstance(callee, Known) else None

    def value(self, node: ast.AST) -> Fact:
        match node:
            case ast.Name(name):
                return self._named(name)
            case ast.Attribute(owner, name):
                return self._attribute(self.value(owner), name)
            case ast.Call():
                return self._call(node)
            case ast.Subscript(container, key):
                self.value(key)
                fact = self.value(container)
                return fact if isinstance(key, ast.Slice) and isinstance(fact, Held) else _item_of(fact)
            case ast.Lambda() | ast.FunctionDef():
                self.scan.run(node, self, [], {})
                return Local(node, self)
            case ast.IfExp(test, then, otherwise):
                facts = list(map(self.value, self._taken(test, then, otherwise)))
                return _merged(facts[0], facts[-1])
            case ast.NamedExpr(target, value):
                self.assign(target, fact := self.value(value))
                return fact
            case ast.ListComp(item, clauses) | ast.GeneratorExp(item, clauses) | ast.DictComp(_, item, clauses):
                inner = _Scope(self.scan, self.function, dict(self.names))
                for clause in clauses:
                    inner.iterate(clause.target, clause.iter)
                    inner.block(clause.ifs)
                return _holding([inner.value(item)])
        facts = [self.value(each) for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr)]
        if isinstance(node, (ast.Tuple, ast.List, ast.Dict)):
            return tuple(facts) if isinstance(node, ast.Tuple) else _holding(facts)
        if isinstance(node, ast.Compare) and Held(1) in facts:
            for each in (part for fact in facts for part in (fact if isinstance(fact, tuple) else (fact,))):
                self.scan.meet(each.value if isinstance(each, Known) else None)
        is_arithmetic = isinstance(node, (ast.BinOp, ast.UnaryOp, ast.Compare))
        return TENSOR if is_arithmetic and TENSOR in facts else None
