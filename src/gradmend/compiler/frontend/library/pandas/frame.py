"""A `DataFrame` with traced columns."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from gradmend.compiler.errors import NeedsValue, Unsupported
from gradmend.compiler.frontend.engine import engine
from gradmend.compiler.frontend.library import prelude
from gradmend.compiler.frontend.library.arithmetic import isnan
from gradmend.compiler.frontend.library.axes import rank_of
from gradmend.compiler.frontend.library.constants import Constant, require_own, unwrapped, wrapped
from gradmend.compiler.frontend.library.joining import stack
from gradmend.compiler.frontend.library.pandas.labelled import Labelled, joined
from gradmend.compiler.frontend.library.pandas.rows import Record, Row, RowIterator, element
from gradmend.compiler.frontend.library.pandas.series import Series, is_numeric, position
from gradmend.compiler.frontend.library.pandas.statistics import REDUCTIONS
from gradmend.compiler.frontend.library.registry import guarded, only
from gradmend.compiler.frontend.library.values import Traced, asarray, copy
from gradmend.compiler.frontend.models import Model, Rows, lifted

# One that holds no numbers stays real.
Column = Any


def column_of(value: Any, index: pd.Index) -> Column:
    """A new column from what may be assigned to one."""
    if isinstance(value, Series):
        return value._aligned_to(index).copy()
    try:
        real = pd.DataFrame(index=index).assign(column=unwrapped(value))["column"]
    except NeedsValue:
        return Series(copy(value), index)
    return Series.of(real) if is_numeric(real) else real


class Frame(Labelled):
    ndim = 2
    _columns: dict[Any, Column]

    def __init__(self, columns: dict[Any, Column], index: pd.Index) -> None:
        """It takes the columns for its own."""
        super().__init__(index)
        vars(self)["_columns"] = columns

    @classmethod
    def of(cls, real: pd.DataFrame) -> Frame:
        if not real.columns.is_unique or real.columns.nlevels > 1:
            raise Unsupported("the columns of a data frame need plain names that do not repeat")
        return cls({name: Series.of(each) if is_numeric(each) else each for name, each in real.items()}, real.index)

    def _real(self) -> pd.DataFrame:
        return pd.DataFrame(unwrapped(self._columns), self._index)

    def _specimen(self) -> pd.DataFrame:
        return pd.DataFrame(index=self._index[:0], columns=list(self._columns))

    def _numeric(self) -> dict[Any, Series]:
        for name, column in self._columns.items():
            if not isinstance(column, Series):
                raise Unsupported(f"the column {name!r} does not hold plain numbers")
        return self._columns

    def _as_array(self) -> Traced:
        return stack([column._values for column in self._numeric().values()], 1)

    def _iterated(self) -> tuple[Any, ...]:
        return tuple(self._columns)

    def __iter__(self) -> Any:
        return iter(self._columns)

    def _each(self, function: Callable[[Series], Series]) -> Frame:
        columns = {name: function(column) for name, column in self._numeric().items()}
        return Frame(columns, next(iter(columns.values()), self)._index)

    def _taken(self, places: np.ndarray, index: pd.Index, fill: Any = np.nan) -> Frame:
        def taken(column: Column) -> Column:
            if isinstance(column, Series):
                return column._taken(places, index, fill)
            return pd.Series(column.array.take(places, allow_fill=True), index)

        return Frame({name: taken(column) for name, column in self._columns.items()}, index)

    def copy(self, deep: bool = True) -> Frame:
        return Frame({name: column.copy() for name, column in self._columns.items()}, self._index)

    def _mapped(self, function: Callable[..., Traced], *operands: Any) -> Frame:
        operands = tuple(map(lifted, operands))
        labelled = [each for each in operands if isinstance(each, Labelled)]
        index = joined([each._index for each in labelled if isinstance(each, Frame)])
        names = joined([pd.Index(list(each._columns)) if isinstance(each, Frame) else each._index for each in labelled])
        blank = Series(asarray(np.full(len(index), np.nan)), index)

        def part(operand: Any, place: int) -> Any:
            if isinstance(operand, Frame):
                return operand._numeric().get(names[place], blank)._aligned_to(index)
            if isinstance(operand, Series):
                return operand._aligned_to(names)._values[place]
            array = asarray(operand)
            return array[..., place if array.shape[-1] != 1 else 0] if array.shape else operand

        found = (blank._mapped(function, *(part(each, place) for each in operands)) for place in range(len(names)))
        return Frame(dict(zip(names, found, strict=True)), index)

    def _column(self, name: Any) -> Any:
        column = self._columns[name]
        if not isinstance(column, Series):
            return wrapped(column.rename(name))
        return Series(copy(column._values), self._index, name, column._gaps)

    def __getitem__(self, key: Any) -> Any:
        key = unwrapped(key)
        if pd.api.types.is_hashable(key) and not isinstance(key, slice):
            return self._column(key)
        if isinstance(key, slice) or np.asarray(key).dtype == bool:
            return self._selected(lambda numbers: numbers[key])
        return Frame({name: self._columns[name].copy() for name in key}, self._index)

    def __setitem__(self, key: Any, value: Any) -> None:
        require_own(self)
        if not self._columns and not len(self._index) and rank_of(value):
            vars(self)["_index"] = getattr(lifted(value), "_index", pd.RangeIndex(len(value)))
        if isinstance(key, list):
            parts = lifted(value)._columns.values() if isinstance(lifted(value), Frame) else asarray(value).T
            self._columns.update({name: column_of(part, self._index) for name, part in zip(key, parts, strict=True)})
        else:
            only("assignment to a data frame: whether the key is a name", isinstance(key, (str, int)), True)
            self._columns[key] = column_of(value, self._index)

    def __getattr__(self, name: str) -> Any:
        is_column = not name.startswith("_") and name in self._columns and not hasattr(pd.DataFrame, name)
        return self._column(name) if is_column else super().__getattr__(name)

    def _names(self, kind: str, key: Any) -> Any:
        found = getattr(pd.Series(list(self._columns), list(self._columns), object), kind)[unwrapped(key)]
        return list(found) if isinstance(found, pd.Series) else found

    def _read(self, kind: str, key: Any) -> Any:
        rows, names = (key[0], self._names(kind, key[1])) if isinstance(key, tuple) else (key, list(self._columns))
        if not isinstance(names, list):
            column = self._columns[names]
            if isinstance(column, Series):
                return column._read(kind, rows)
            place = position(kind, self._index, rows)
            return getattr(wrapped(column), kind)[rows] if place is None else element(column, place)
        part = Frame({name: self._columns[name] for name in names}, self._index)
        if (place := position(kind, self._index, rows)) is None:
            found = getattr(self._numbers(), kind)[unwrapped(rows)]
            if isinstance(found, pd.Series):
                return part._selected(lambda _: found)
            place = int(found)
        return Row(part.copy(), place)

    def _write(self, kind: str, key: Any, value: Any) -> None:
        if not isinstance(key, tuple):
            raise Unsupported("a whole row of a data frame is assigned")
        if kind == "loc" and isinstance(key[1], str) and key[1] not in self._columns:
            self[key[1]] = np.nan
        name = self._names(kind, key[1])
        if isinstance(name, list) or not isinstance(self._columns[name], Series):
            raise Unsupported("`loc` and `iloc` can assign to one column of numbers at a time")
        self._columns[name]._write(kind, key[0], value)

    columns = property(lambda self: Constant(pd.Index(list(self._columns))))
    shape = property(lambda self: (len(self), len(self._columns)))

    def items(self) -> tuple[Any, ...]:
        return tuple((name, self._column(name)) for name in self._columns)

    def assign(self, **columns: Any) -> Frame:
        result = self.copy()
        for name, value in columns.items():
            result[name] = engine().call(value, result) if callable(value) and not isinstance(value, Model) else value
        return result

    def drop(self, labels: Any = None, *, axis: Any = 0, columns: Any = None) -> Frame:
        if columns is None and axis in (0, "index"):
            return self._selected(lambda numbers: numbers.drop(unwrapped(labels)))
        return self[list(pd.Index(list(self._columns)).drop(unwrapped(labels if columns is None else columns)))]

    def rename(self, *, columns: dict[Any, Any]) -> Frame:
        return Frame({columns.get(name, name): each.copy() for name, each in self._columns.items()}, self._index)

    def _relabelled(self, index: pd.Index) -> Frame:
        return self._taken(np.arange(len(self)), index)

    def set_index(self, keys: Any) -> Frame:
        names = keys if isinstance(keys, list) else [keys]
        return self.drop(columns=names)._relabelled(self[names]._real().set_index(keys).index)

    def reset_index(self, *, drop: bool = False) -> Frame:
        labels = Frame.of(pd.DataFrame(index=self._index).reset_index(drop=drop))
        return Frame(labels._columns | self._relabelled(labels._index)._columns, labels._index)

    def sort_values(self, by: Any, *, ascending: Any = True) -> Frame:
        keys = self[by if isinstance(by, list) else [by]]._real().reset_index(drop=True)
        places = keys.sort_values(by, ascending=ascending).index.to_numpy()
        return self._taken(places, self._index[places])

    def dropna(self, *, subset: Any = None) -> Frame:
        names = self._columns if subset is None else subset if isinstance(subset, list) else [subset]
        columns = (self._columns[name] for name in names)
        missing = [each._missing() if isinstance(each, Series) else each.isna().to_numpy() for each in columns]
        return self._selected(lambda numbers: numbers[~np.any(missing, 0)])

    def ffill(self) -> Frame:
        return self._each(Series.ffill)

    def bfill(self) -> Frame:
        return self._each(Series.bfill)

    def interpolate(self, method: str = "linear") -> Frame:
        return self._each(lambda column: column.interpolate(method))

    def _reduced(self, name: str, *args: Any, axis: Any = 0, numeric_only: bool = False, **options: Any) -> Any:
        if args and name != "quantile":
            axis, args = args[0], ()
        part = self[[key for key, each in self._columns.items() if isinstance(each, Series) or not numeric_only]]
        values = part._as_array()
        values = values.reshape(-1) if axis is None else values.T if axis in (0, "index") else values
        found = guarded(REDUCTIONS[name], name)(values, ~isnan(values), *args, **options)
        return (
            found
            if axis is None
            else Series(found, pd.Index(list(part._columns)) if axis in (0, "index") else self._index)
        )

    def _scanned(self, name: str, axis: Any = 0) -> Frame:
        only(f"{name}: axis", axis, 0, "index")
        return self._each(lambda column: column._scanned(name))

    def dot(self, other: Any) -> Series:
        vector = (
            found._aligned_to(pd.Index(list(self._columns))) if isinstance(found := lifted(other), Series) else other
        )
        only("dot: the number of axes of the second operand", asarray(vector).ndim, 1)
        return Series(self._as_array() @ asarray(vector), self._index)

    __matmul__ = dot

    def apply(self, func: Any, axis: Any = 0, *, args: tuple[Any, ...] = ()) -> Any:
        if axis in (1, "columns"):
            found = engine().call(prelude.each, lambda place: engine().call(func, Row(self, place), *args), len(self))
            return Series(asarray(found), self._index)
        results = {name: engine().call(func, column, *args) for name, column in self.items()}
        if all(isinstance(lifted(each), Series) for each in results.values()):
            return Frame({name: column_of(each, self._index) for name, each in results.items()}, self._index)
        return Series(asarray(list(results.values())), pd.Index(list(results)))

    def itertuples(self, index: bool = True, name: Any = "Pandas") -> RowIterator:
        frame = self.copy()
        if index:
            frame = Frame({"Index": column_of(self._index.to_series(), self._index), **frame._columns}, self._index)
        return RowIterator(Rows(len(self), partial(Record, frame)))

    def iterrows(self) -> RowIterator:
        frame, labels = self.copy(), column_of(self._index.to_series(), self._index)

        def pair(place: Any) -> tuple[Any, Row]:
            return element(labels, place), Row(frame, place)

        return RowIterator(Rows(len(self), pair))
