"""A `Series` of traced values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from gradmend.compiler.errors import NeedsValue, Unsupported
from gradmend.compiler.frontend.engine import engine
from gradmend.compiler.frontend.library import prelude
from gradmend.compiler.frontend.library.arithmetic import isnan
from gradmend.compiler.frontend.library.axes import rank_of
from gradmend.compiler.frontend.library.constants import unwrapped
from gradmend.compiler.frontend.library.creation import iota
from gradmend.compiler.frontend.library.pandas.labelled import Labelled, joined
from gradmend.compiler.frontend.library.pandas.statistics import REDUCTIONS, SCANS
from gradmend.compiler.frontend.library.registry import ENTRIES, guarded, only
from gradmend.compiler.frontend.library.sorting import argsort
from gradmend.compiler.frontend.library.transcendental import sqrt
from gradmend.compiler.frontend.library.values import (
    Traced,
    asarray,
    copy,
    expanded,
    floats,
    known,
    needed,
    require,
    select,
)
from gradmend.compiler.frontend.models import lifted
from gradmend.compiler.frontend.surface import Surface
from gradmend.compiler.ir.sizes import Sym


def is_numeric(real: Any) -> bool:
    return isinstance(real.dtype, np.dtype) and real.dtype.kind in "biuf"


def rows_of(x: Traced, places: np.ndarray, fill: Any = np.nan) -> Traced:
    if len(places) and places[0] >= 0 and (np.diff(places) == 1).all():
        return copy(x[places[0] : places[-1] + 1])
    return x[places] if (places >= 0).all() else select(places >= 0, x[np.maximum(places, 0)], fill)


def position(kind: str, index: pd.Index, key: Any) -> Any:
    """The row number of a key that is known only when the op runs. None for any other key."""
    if not (isinstance(key, Sym) or (isinstance(key, Surface) and key.kind == "int" and known(key) is None)):
        return None
    if kind == "iloc":
        return key
    if not (index.dtype.kind == "i" and len(index) and (np.diff(index) == 1).all()):
        raise NeedsValue("a label that is known only at run time needs an index of consecutive integers")
    require((asarray(key) >= int(index[0])) & (asarray(key) <= int(index[-1])), KeyError, "a label is not in the index")
    return key - int(index[0])


class Series(Labelled):
    ndim = 1
    _values: Traced
    # Where it is expected to be NaN. `dropna` goes by this, and checks it when the op runs.
    _gaps: np.ndarray

    def __init__(self, values: Any, index: pd.Index, name: Any = None, gaps: Any = False) -> None:
        """It takes `values` for its own."""
        super().__init__(index)
        values = expanded(values, (len(index),))._in_dialect(None)
        gaps = np.broadcast_to(gaps, len(index)) if (plain := known(values)) is None else plain != plain
        vars(self).update(_values=values, name=name, _gaps=gaps)

    @classmethod
    def of(cls, real: pd.Series) -> Series:
        if not is_numeric(real):
            raise Unsupported(f"a Series of dtype {real.dtype} cannot meet differentiated values")
        return cls(copy(real.to_numpy()), real.index, real.name)

    def _real(self) -> pd.Series:
        return pd.Series(np.array(needed(self._values, "a Series"), self._values.dtype), self._index, name=self.name)

    def _specimen(self) -> pd.Series:
        return self._numbers()

    def __contains__(self, label: Any) -> bool:
        return label in self._index

    def _as_array(self) -> Traced:
        return copy(self._values)

    _iterated = _as_array

    def __iter__(self) -> Any:
        return iter(self._as_array())

    def _with(self, values: Traced, gaps: Any = False) -> Series:
        return Series(values, self._index, self.name, gaps)

    def _taken(self, places: np.ndarray, index: pd.Index, fill: Any = np.nan) -> Series:
        gaps = np.append(self._gaps, fill is np.nan)[places]
        return Series(rows_of(self._values, places, fill), index, self.name, gaps)

    def _mapped(self, function: Callable[..., Traced], *operands: Any) -> Series:
        operands = tuple(map(lifted, operands))
        index = joined([each._index for each in operands if isinstance(each, Series)])
        operands = tuple(each._aligned_to(index) if isinstance(each, Series) else each for each in operands)
        own = [each for each in operands if isinstance(each, Series)]
        values = function(*(each._values if isinstance(each, Series) else each for each in operands))
        gaps = [each._gaps for each in own] + [np.isnan(x) for x in operands if isinstance(x, np.ndarray)]
        name = own[0].name if len({each.name for each in own}) == 1 else None
        return Series(copy(values), index, name, np.any(np.broadcast_arrays(*gaps), 0) & (values.kind == "float"))

    def _read(self, kind: str, key: Any) -> Any:
        if (place := position(kind, self._index, key)) is not None:
            return self._values[place]
        found = getattr(self._numbers(), kind)[unwrapped(key)] if kind else self._numbers()[unwrapped(key)]
        return self._selected(lambda _: found) if isinstance(found, pd.Series) else self._values[int(found)]

    def _write(self, kind: str, key: Any, value: Any) -> None:
        if self._values.kind != "float" and asarray(value).kind == "float":
            raise Unsupported("a float is stored in a column of integers. Create the column with 0.0, not 0")
        if isinstance(mask := lifted(key), Series) and mask._values.kind == "bool" and not rank_of(value):
            self._values[...] = select(mask._aligned_to(self._index)._values, value, self._values)
            return
        if (place := position(kind, self._index, key)) is None:
            try:
                found = getattr(self._numbers(), kind)[unwrapped(key)] if kind else self._numbers()[unwrapped(key)]
            except KeyError:
                raise Unsupported("a row is added by assignment") from None
            place = found.to_numpy(int) if isinstance(found, pd.Series) else int(found)
            if isinstance(other := lifted(value), Series) and isinstance(found, pd.Series):
                is_by_label = kind == "loc" or (not kind and not isinstance(key, slice))
                value = other._aligned_to(found.index) if is_by_label else other
        self._values[place] = asarray(value)

    def __getitem__(self, key: Any) -> Any:
        return self._read("", key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._write("", key, value)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and self._index.dtype.kind == "O" and name in self._index:
            return self[name]
        return super().__getattr__(name)

    shape = property(lambda self: (len(self),))
    size = property(len)
    dtype = property(lambda self: self._values.dtype)

    def tolist(self) -> list[Traced]:
        return list(self)

    to_list = tolist

    def item(self) -> Traced:
        return self._values.item()

    def rename(self, index: Any) -> Series:
        only("rename: whether it is given a name", isinstance(index, str), True)
        return Series(copy(self._values), self._index, index, self._gaps)

    def reset_index(self, *, drop: bool = False) -> Any:
        return (
            Series(copy(self._values), pd.RangeIndex(len(self)), self.name, self._gaps)
            if drop
            else self.to_frame().reset_index()
        )

    def to_frame(self, name: Any = None) -> Any:
        return ENTRIES["pandas"]["DataFrame"]({next(each for each in (name, self.name, 0) if each is not None): self})

    def _reduced(self, name: str, *args: Any, axis: Any = None, skipna: bool = True, **options: Any) -> Traced:
        options.pop("numeric_only", None)
        valid = ~isnan(self._values)
        found = guarded(REDUCTIONS[name], name)(
            self._values, valid, *(args if name == "quantile" else args[1:]), **options
        )
        return found if skipna else select(valid.all(), found, np.nan)

    def _scanned(self, name: str, axis: Any = None) -> Series:
        return self._with(SCANS[name](self._values), self._gaps)

    def any(self) -> Traced:
        return ((self._values != 0) & ~isnan(self._values)).any()

    def all(self) -> Traced:
        return (self._values != 0).all()

    def argmax(self) -> Traced:
        return select(isnan(self._values), -np.inf, self._values).argmax()

    def argmin(self) -> Traced:
        return self._with(-self._values).argmax()

    def _missing(self) -> np.ndarray:
        """Where it is NaN. If the guess fails, the call runs as Python, where that is known."""
        missing = isnan(self._values)
        if (found := known(missing)) is not None:
            return found
        require(missing == self._gaps, ValueError, "which values are NaN depends on the data")
        return self._gaps

    def dropna(self) -> Series:
        return self._selected(lambda numbers: numbers[~self._missing()])

    def ffill(self) -> Series:
        latest = np.maximum.accumulate(select(isnan(self._values), 0, iota(len(self))))
        return self._with(self._values[latest], np.logical_and.accumulate(self._gaps))

    def bfill(self) -> Series:
        return self._read("iloc", slice(None, None, -1)).ffill()._read("iloc", slice(None, None, -1))

    def interpolate(self, method: str = "linear") -> Series:
        only("interpolate: method", method, "linear", "time", "index", "values")
        missing = self._missing()
        x = np.arange(len(self)) if method == "linear" else self._index.to_numpy().astype(float)
        order = np.flatnonzero(~missing)[np.argsort(x[~missing])]
        leading = np.logical_and.accumulate(missing)
        return self._with(select(leading, np.nan, np.interp(x, x[order], self._values[order])), leading)

    def sort_values(self, *, ascending: bool = True, ignore_index: bool = False) -> Series:
        order = argsort(self._values if ascending else -self._values)
        if ignore_index:
            return Series(self._values[order], pd.RangeIndex(len(self)), self.name)
        places = needed(order, "the order of the labels")
        return self._taken(places, self._index[places])

    def apply(self, func: Any, args: tuple[Any, ...] = (), **kwargs: Any) -> Series:
        def element(place: Any) -> Any:
            return engine().call(func, self._values[place], *args, **kwargs)

        return self._with(asarray(engine().call(prelude.each, element, len(self))), self._gaps)

    def map(self, func: Any) -> Series:
        only("map: whether it is given a function", callable(func) and not hasattr(func, "index"), True)
        return self.apply(func)

    def dot(self, other: Any) -> Traced:
        return self._values @ asarray(self._reindexed(other))

    __matmul__ = dot

    def __rmatmul__(self, other: Any) -> Traced:
        return lifted(other).dot(self) if isinstance(lifted(other), Labelled) else asarray(other) @ self._values

    def _centred_with(self, other: Any) -> tuple[Any, Any]:
        """Both, without the rows that either lacks."""
        a, b = (
            self._mapped(lambda x, y: select(isnan(y), np.nan, floats(x)), *pair)
            for pair in ((self, other), (other, self))
        )
        return a - a.mean(), b - b.mean()

    def cov(self, other: Any, *, ddof: int = 1) -> Traced:
        a, b = self._centred_with(other)
        return (a * b).sum() / (a.count() - ddof)

    def corr(self, other: Any, method: str = "pearson") -> Traced:
        only("corr: method", method, "pearson")
        a, b = self._centred_with(other)
        return (a * b).sum() / sqrt((a * a).sum() * (b * b).sum())

    def autocorr(self, lag: int = 1) -> Traced:
        return self.corr(self.shift(lag))
