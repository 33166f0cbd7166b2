"""One row of a data frame, at a position that may be a loop's index."""

from __future__ import annotations

import operator
from functools import partialmethod
from typing import Any

import numpy as np
import pandas as pd

from gradmend.compiler.frontend.library.constants import COMPARISONS, unwrapped
from gradmend.compiler.frontend.library.joining import stack
from gradmend.compiler.frontend.library.pandas.labelled import Labelled
from gradmend.compiler.frontend.library.pandas.series import Series, is_numeric
from gradmend.compiler.frontend.library.values import Traced, asarray, copy, weakly
from gradmend.compiler.frontend.models import Model, Rows


def element(column: Any, place: Any) -> Any:
    if isinstance(column, Series):
        return column._values[place]
    return column.iloc[place] if isinstance(place, (int, np.integer)) else _Label(column, place)


class RowIterator(Model):
    def __init__(self, rows: Rows) -> None:
        self._rows = rows

    def _iterated(self) -> Rows:
        return self._rows

    def __iter__(self) -> Any:
        return map(self._rows.item, range(self._rows.length))


class _Label(Model):
    """A date or a word, at a position that is known only when the op runs. Its numeric properties are looked up."""

    def __init__(self, labels: pd.Series, place: Any) -> None:
        self._labels, self._place = pd.Index(labels), place

    def _real(self) -> Any:
        return self._labels[unwrapped(self._place)]

    def _among(self, values: Any) -> Traced:
        return weakly(copy(asarray(np.asarray(values))[self._place]))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        values: Any = getattr(self._labels, name, None)
        is_listed = (
            isinstance(values, (pd.Index, np.ndarray)) and is_numeric(values) and values.shape == self._labels.shape
        )
        return (
            self._among(values.astype(int) if values.dtype.kind == "i" else values)
            if is_listed
            else getattr(self._real(), name)
        )

    def _compared(self, name: str, other: Any) -> Traced:
        return self._among(getattr(operator, name)(self._labels, unwrapped(other)))

    def __bool__(self) -> bool:
        return bool(self._real())

    def __hash__(self) -> int:
        return hash(self._real())


for _name in COMPARISONS:
    setattr(_Label, f"__{_name}__", partialmethod(_Label._compared, _name))


class Record(Model):
    """What `itertuples` gives. A field is read when it is asked for, so only those used must be numbers."""

    def __init__(self, frame: Any, place: Any) -> None:
        self._frame, self._place = frame, place

    def _field(self, name: Any) -> Any:
        found = element(self._frame._columns[name], self._place)
        return weakly(copy(found)) if isinstance(self._frame._columns[name], Series) else found

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._frame._columns:
            raise AttributeError(name)
        return self._field(name)

    def __getitem__(self, key: Any) -> Any:
        names = list(self._frame._columns)[unwrapped(key)]
        return tuple(map(self._field, names)) if isinstance(key, slice) else self._field(names)

    def _iterated(self) -> tuple[Any, ...]:
        return tuple(map(self._field, self._frame._columns))

    def __iter__(self) -> Any:
        return iter(self._iterated())


class Row(Model):
    """One row as a series. It is put together only if more than single fields are asked for."""

    def __init__(self, frame: Any, place: Any) -> None:
        self._frame, self._place = frame, place

    def _lifted(self) -> Series:
        columns = self._frame._numeric()
        return Series(stack([element(each, self._place) for each in columns.values()]), pd.Index(list(columns)))

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, (str, int)):
            return element(self._frame._columns[key], self._place)
        return self._lifted()[key]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and name != "_as_array":
            raise AttributeError(name)
        if name == "name":
            return self._frame._index[unwrapped(self._place)]
        return (
            self[name]
            if name in self._frame._columns and not hasattr(pd.Series, name)
            else getattr(self._lifted(), name)
        )

    def _iterated(self) -> Any:
        return self._lifted()._iterated()

    def __iter__(self) -> Any:
        return iter(self._lifted())


for _name in vars(Labelled):
    if _name.strip("_").removeprefix("r") in ("add", "sub", "mul", "truediv", "pow", "neg") and _name.startswith("__"):
        setattr(Row, _name, lambda self, *others, name=_name: getattr(self._lifted(), name)(*others))
