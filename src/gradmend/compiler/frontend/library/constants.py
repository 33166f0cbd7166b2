"""A real object of SciPy's or pandas' within a trace. It does the work itself until it meets a traced value."""

from __future__ import annotations

import operator
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from gradmend.compiler import trees
from gradmend.compiler.errors import NeedsValue, Unsupported
from gradmend.compiler.frontend.engine import engine
from gradmend.compiler.frontend.library.values import asarray
from gradmend.compiler.frontend.models import MissingAttribute, Model, lifted, modeller_of
from gradmend.compiler.frontend.surface import Surface
from gradmend.compiler.ir.sizes import Sym

ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
# They draw numbers, write files or change the object.
_WITH_EFFECTS = {"sample", "plot", "hist", "info", "pop", "insert", "update", "resize", "extend", "eval", "query"}
_EXPORTS = ("to_csv", "to_excel", "to_json", "to_pickle", "to_parquet", "to_hdf", "to_sql", "set_smoothing_factor")
# A compiled loop reads their items at a traced position.
_ITERATORS = ("itertuples", "iterrows")


def unwrapped(value: Any) -> Any:
    """`value` for the real library. Raises `NeedsValue` if it is traced."""

    def real(leaf: Any) -> Any:
        if isinstance(leaf, Model):
            return leaf._real()
        if isinstance(leaf, Surface):
            return np.array(leaf._needed(), leaf.dtype)[()]
        if isinstance(leaf, slice):
            return slice(*map(real, (leaf.start, leaf.stop, leaf.step)))
        if isinstance(leaf, list):
            return list(map(unwrapped, leaf))
        is_libraries = isinstance(leaf, (type, np.ufunc, type(np.sum))) or modeller_of(leaf) is not None
        if (callable(leaf) and not is_libraries) or hasattr(leaf, "_as_array") or hasattr(leaf, "_is_lazy"):
            raise NeedsValue("a function or a traced sequence is passed to code that cannot be followed")
        return operator.index(leaf) if isinstance(leaf, Sym) else leaf

    return trees.mapped(real, value)


def wrapped(result: Any) -> Any:
    """A new result of the real library, which the user's code may go on to change."""

    def wrap(leaf: Any) -> Any:
        if type(leaf) is np.ndarray and leaf.dtype.kind in "biufc" and leaf.flags.writeable and leaf.flags.owndata:
            return asarray(leaf)._copied()
        return leaf if modeller_of(leaf) is None else Constant(leaf, engine().scope)

    return trees.mapped(wrap, result)


def changeable(result: Any) -> Any:
    """As `wrapped`, but a series or a frame is held as traced arrays from the start, which a loop can write to."""
    with suppress(Unsupported):
        if hasattr(result, "iloc"):
            return lifted(result)
    return wrapped(result)


def require_own(model: Any) -> None:
    """Before a change to what a model is made of. That is no part of the graph, so no loop or branch can make it."""
    if model._scope is not engine().scope:
        raise Unsupported("a data frame or sparse matrix is changed inside a loop or branch, or outlives the call")


def updated(target: Any, result: Any) -> Any:
    """`target`, after an operator has changed it in place to `result`."""
    require_own(target)
    if hasattr(result, "_aligned_to"):
        result = result._aligned_to(lifted(target)._index)
    elif hasattr(result, "reindex_like"):
        result = result.reindex_like(target)
    if not isinstance(result, Model):
        return result
    vars(target).clear()
    vars(target).update(vars(result))
    target.__class__ = type(result)
    return target


class Constant(Model):
    def __init__(self, real: Any, scope: Any = None, lift: Callable[[], Any] | None = None) -> None:
        """`scope` is where it was made. `lift` gives its model, for a method or an indexer of another object."""
        vars(self).update(_object=real, _scope=scope, _lift=lift)

    @property
    def _is_traced(self) -> bool:
        return False

    def _real(self) -> Any:
        return self._object

    def _lifted(self) -> Any:
        return self._lift() if self._lift else lifted(self._object)

    def _iterated(self) -> Any:
        return self._lifted()._iterated() if hasattr(self._object, "iloc") else wrapped(tuple(self._object))

    def _become_model(self) -> None:
        updated(self, self._lifted())

    def __getattr__(self, name: str) -> Any:
        if name == "_as_array" and hasattr(self._object, "to_numpy"):
            return lambda: asarray(self._object.to_numpy())
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "copy" and hasattr(self._object, "iloc"):
            return lambda deep=True: changeable(self._object.copy())
        if name == "setdiag" or (name == "data" and self._scope is not None):
            self._become_model()
            return getattr(self, name)
        if name in _WITH_EFFECTS or name in _EXPORTS:
            raise Unsupported(f"`{name}` may have effects that compiled code would not repeat")
        if name in _ITERATORS:
            return getattr(self._lifted(), name)
        found = getattr(self._object, name)
        if name in ("loc", "iloc", "at", "iat"):
            return _Indexer(self, name)
        if callable(found) and modeller_of(found) is None and not isinstance(found, type):
            return Constant(found, lift=lambda: getattr(self._lifted(), name))
        if isinstance(found, np.ndarray):
            # The object itself would never see a traced value that was written there.
            found = found.view()
            found.flags.writeable = False
        return found if modeller_of(found) is None else Constant(found, engine().scope)

    def _assign(self, name: str, value: Any) -> None:
        self._become_model()
        self._assign(name, value)

    def _applied(self, action: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("inplace"):
            raise Unsupported("`inplace=True` is not supported: assign the result")
        try:
            plain_args, plain_kwargs = unwrapped((args, kwargs))
        except NeedsValue:
            return action(self._lifted(), *args, **kwargs)
        return wrapped(action(self._object, *plain_args, **plain_kwargs))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._applied(operator.call, *args, **kwargs)

    def __getitem__(self, key: Any) -> Any:
        return self._applied(operator.getitem, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._become_model()
        self[key] = value

    def __len__(self) -> int:
        return len(self._object)

    def __bool__(self) -> bool:
        return bool(self._object)

    def __iter__(self) -> Any:
        return map(wrapped, self._object)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self._object, dtype)


class _Indexer(Model):
    def __init__(self, owner: Constant, name: str) -> None:
        self._owner, self._name = owner, name

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(self._owner, Constant):
            return getattr(self._owner, self._name)[key]
        return self._owner._applied(lambda owner, at: getattr(owner, self._name)[at], key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(self._owner, Constant):
            self._owner._become_model()
        getattr(self._owner, self._name)[key] = value


def _operator(action: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: self._applied(action, *others)


def _reflected(action: Callable[..., Any], own: Any, other: Any) -> Any:
    return action(other, own)


for _name in (*ARITHMETIC, *COMPARISONS, "neg", "pos", "abs", "invert"):
    setattr(Constant, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
for _name in ARITHMETIC:
    setattr(Constant, f"__r{_name}__", _operator(partial(_reflected, getattr(operator, f"__{_name}__"))))


class Traceable(Model):
    """A model that may hold traced values. While it holds none, the real object does what it has no method for."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        try:
            return getattr(Constant(self._real(), engine().scope), name)
        except NeedsValue:
            raise MissingAttribute(f"`.{name}` of a differentiated {type(self).__name__} is not supported") from None
