"""What a series and a data frame share: arithmetic, and selections of rows that pandas works out on row numbers."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.engine import engine
from gradmend.compiler.frontend.library.constants import (
    ARITHMETIC,
    COMPARISONS,
    Constant,
    Traceable,
    unwrapped,
    updated,
)
from gradmend.compiler.frontend.library.pandas.statistics import REDUCTIONS, SCANS
from gradmend.compiler.frontend.library.registry import guarded
from gradmend.compiler.frontend.library.values import Traced
from gradmend.compiler.frontend.models import Model, lifted

_SELECTIONS = (
    "head",
    "tail",
    "sort_index",
    "reindex",
    "shift",
    "asfreq",
    "truncate",
    "take",
    "between_time",
    "at_time",
)
# NumPy hands these to the method of that name, with its own defaults.
_DELEGATED = {"amax": "max", "amin": "min", "around": "round"} | {
    name: name
    for name in (
        "argmax",
        "argmin",
        "sum",
        "prod",
        "mean",
        "std",
        "var",
        "max",
        "min",
        "cumsum",
        "cumprod",
        "clip",
        "round",
    )
}


class Labelled(Traceable):
    _index: pd.Index

    def __init__(self, index: pd.Index) -> None:
        vars(self).update(_index=index, _scope=engine().scope)

    def _taken(self, places: np.ndarray, index: pd.Index, fill: Any = np.nan) -> Any:
        """The rows at `places`, with `fill` where those are -1."""
        raise NotImplementedError

    def _mapped(self, function: Callable[..., Traced], *operands: Any) -> Any:
        """`function` of the aligned arrays of `operands`, of which this is one."""
        raise NotImplementedError

    def _selected(self, select: Callable[[pd.Series], pd.Series], fill: Any = np.nan) -> Any:
        found = select(self._numbers())
        return self._taken(found.fillna(-1).to_numpy(int), found.index, fill)

    def _numbers(self) -> pd.Series:
        return pd.Series(np.arange(len(self._index), dtype=float), self._index)

    def _aligned_to(self, index: pd.Index) -> Any:
        return self if self._index.equals(index) else self._selected(lambda numbers: numbers.reindex(index))

    def _under(self, function: Any, implementation: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        if isinstance(function, np.ufunc) and function.signature is None and function.nout == 1:
            return widest(args)._mapped(partial(implementation, **kwargs), *args)
        if name not in _DELEGATED or not isinstance(first := lifted(args[0]), Labelled):
            return NotImplemented
        if name in ("std", "var"):
            kwargs = {"ddof": 0} | kwargs
        if name in ("mean", "max", "min", "amax", "amin", "sum", "prod", "std", "var") and len(args) == 1:
            kwargs = {"axis": None} | kwargs
        return getattr(first, _DELEGATED[name])(*args[1:], **kwargs)

    def _as_array(self) -> Traced:
        raise NotImplementedError

    @property
    def index(self) -> Constant:
        return Constant(self._index)

    @property
    def values(self) -> Traced:
        return self._as_array()

    def to_numpy(self, dtype: Any = None, copy: bool = False) -> Traced:
        return self._as_array() if dtype is None else self._as_array().astype(dtype)

    def __len__(self) -> int:
        return len(self._index)

    def __bool__(self) -> bool:
        raise ValueError(f"The truth value of a {type(self).__name__} is ambiguous.")

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "__class__":
            raise Unsupported(f"`.{name}` of a {type(self).__name__} is assigned")
        object.__setattr__(self, name, value)

    loc = at = property(lambda self: Indexer(self, "loc"))
    iloc = iat = property(lambda self: Indexer(self, "iloc"))

    def copy(self, deep: bool = True) -> Any:
        return self._mapped(lambda x: x.copy(), self)

    def astype(self, dtype: Any) -> Any:
        return self._mapped(lambda x: x.astype(dtype), self)

    def abs(self) -> Any:
        return self._mapped(abs, self)

    def round(self, decimals: int = 0) -> Any:
        return self._mapped(lambda x: x.round(decimals), self)

    def isna(self) -> Any:
        return self._mapped(lambda x: x != x, self)

    def notna(self) -> Any:
        return self._mapped(lambda x: x == x, self)

    isnull, notnull = isna, notna

    def fillna(self, value: Any) -> Any:
        return self.where(self.notna(), value)

    def where(self, cond: Any, other: Any = np.nan) -> Any:
        cond, other = (self._reindexed(each) for each in (cond, other))
        return self._mapped(lambda x, holds, rest: np.where(holds == 1, x, rest), self, cond, other)

    def mask(self, cond: Any, other: Any = np.nan) -> Any:
        cond, other = (self._reindexed(each) for each in (cond, other))
        return self._mapped(lambda x, holds, rest: np.where(holds == 0, x, rest), self, cond, other)

    def clip(self, lower: Any = None, upper: Any = None) -> Any:
        low, high = -np.inf if lower is None else lower, np.inf if upper is None else upper
        bounds = map(self._reindexed, (low, high))
        return self._mapped(lambda x, a, b: np.where(x < a, a, np.where(x > b, b, x)), self, *bounds)

    def _reindexed(self, other: Any) -> Any:
        return found._aligned_to(self._index) if isinstance(found := lifted(other), Labelled) else other

    def diff(self, periods: int = 1) -> Any:
        return self - self.shift(periods)

    def pct_change(self, periods: int = 1, fill_method: None = None) -> Any:
        return self / self.shift(periods) - 1

    def pipe(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        return engine().call(func, self, *args, **kwargs)


def widest(operands: Any) -> Labelled:
    """The one that decides what kind of thing the result is."""
    return max((each for each in map(lifted, operands) if isinstance(each, Labelled)), key=lambda each: each.ndim)


def joined(indexes: list[pd.Index]) -> pd.Index:
    """The labels of a result, as pandas' own arithmetic orders them."""
    index = indexes[0]
    for other in indexes[1:]:
        if not index.equals(other):
            if not (index.is_unique and other.is_unique):
                raise Unsupported("labels that repeat cannot be aligned")
            index = pd.Series(0.0, index).align(pd.Series(0.0, other))[0].index
    return index


class Indexer(Model):
    def __init__(self, owner: Any, kind: str) -> None:
        self._owner, self._kind = owner, kind

    def __getitem__(self, key: Any) -> Any:
        return self._owner._read(self._kind, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._owner._write(self._kind, key, value)


def _selection(name: str) -> Callable[..., Any]:
    def method(self: Labelled, *args: Any, fill_value: Any = np.nan, **kwargs: Any) -> Any:
        if kwargs.keys() & {"axis", "columns", "inplace"}:
            raise Unsupported(f"this form of `{name}` is not supported")
        return self._selected(lambda numbers: getattr(numbers, name)(*unwrapped(args), **unwrapped(kwargs)), fill_value)

    return method


def _binary(name: str, is_reflected: bool) -> Callable[..., Any]:
    action = getattr(operator, f"__{name}__")

    def method(self: Labelled, other: Any) -> Any:
        operands = (other, self) if is_reflected else (self, other)
        if (
            name in COMPARISONS
            and isinstance(found := lifted(other), type(self))
            and not found._index.equals(self._index)
        ):
            raise ValueError("Can only compare identically-labeled objects")
        return widest(operands)._mapped(action, *operands)

    return method


def _named(name: str, is_reflected: bool) -> Callable[..., Any]:
    """`add` and its like, which take `fill_value` and `axis`."""
    action = getattr(operator, f"__{name}__")

    def method(self: Any, other: Any, axis: Any = None, *, fill_value: Any = None) -> Any:
        def combined(a: Any, b: Any) -> Traced:
            if fill_value is not None:
                a, b = np.where((a != a) & (b == b), fill_value, a), np.where((b != b) & (a == a), fill_value, b)
            return action(b, a) if is_reflected else action(a, b)

        if axis in (0, "index") and self.ndim == 2 and getattr(other, "ndim", 1) == 1:
            return self._each(lambda column: column._mapped(combined, column, other))
        return widest((self, other))._mapped(combined, self, other)

    return method


def _delegating(via: str, name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: guarded(getattr(self, via), name)(name, *args, **kwargs)


for _name in _SELECTIONS:
    setattr(Labelled, _name, _selection(_name))
for _name in (*ARITHMETIC, *COMPARISONS):
    if _name != "matmul":
        setattr(Labelled, f"__{_name}__", _binary(_name, False))
        setattr(Labelled, f"__r{_name}__", _binary(_name, True))
for _name, _spellings in {
    "add": "add",
    "sub": "sub subtract",
    "mul": "mul multiply",
    "truediv": "div divide truediv",
    "pow": "pow",
}.items():
    for _spelling in _spellings.split():
        setattr(Labelled, _spelling, _named(_name, False))
        setattr(Labelled, f"r{_spelling}", _named(_name, True))
for _name in ("neg", "pos", "abs", "invert"):
    setattr(Labelled, f"__{_name}__", lambda self, name=_name: self._mapped(getattr(operator, name), self))
for _name in REDUCTIONS.keys() - {"first", "last"}:
    setattr(Labelled, _name, _delegating("_reduced", _name))
for _name in SCANS:
    setattr(Labelled, _name, _delegating("_scanned", _name))
for _name in ("add", "sub", "mul", "truediv", "pow"):
    setattr(
        Labelled, f"__i{_name}__", lambda self, other, name=_name: updated(self, getattr(operator, name)(self, other))
    )
