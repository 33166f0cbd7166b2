"""From pandas' real objects to the library's, and the functions that make series and frames of traced values."""

import pickle
from typing import Any

import numpy as np
import pandas as pd

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.library.axes import rank_of
from gradmend.compiler.frontend.library.constants import unwrapped
from gradmend.compiler.frontend.library.joining import concatenate
from gradmend.compiler.frontend.library.pandas import windows
from gradmend.compiler.frontend.library.pandas.frame import Frame, column_of
from gradmend.compiler.frontend.library.pandas.labelled import Labelled, joined
from gradmend.compiler.frontend.library.pandas.series import Series
from gradmend.compiler.frontend.library.registry import Namespace, only
from gradmend.compiler.frontend.library.values import asarray, cast, copy
from gradmend.compiler.frontend.models import lifted

__all__ = ["contents_of", "is_modelled", "model_of", "windows"]
pandas = Namespace("pandas")


def is_modelled(value: Any) -> bool:
    return not (pd.api.types.is_scalar(value) or isinstance(value, (tuple, pd.api.extensions.ExtensionDtype)))


def model_of(real: Any) -> Any:
    if isinstance(real, (pd.Series, pd.DataFrame)):
        return (Series if real.ndim == 1 else Frame).of(real)
    if isinstance(real, pd.Index):
        return asarray(real.to_numpy())
    raise Unsupported(f"a {type(real).__name__} that was made from constants is given differentiated values")


def _contents(real: Any) -> Any:
    if isinstance(real, pd.RangeIndex):
        return real.start, real.stop, real.step
    if isinstance(real.dtype, np.dtype) and real.dtype != object:
        return real.dtype, real.values.tobytes()
    return pickle.dumps(real.values if isinstance(real, pd.MultiIndex) else real.array)


def contents_of(real: Any) -> list[Any]:
    if isinstance(real, pd.Index):
        return [_contents(real), tuple(real.names), getattr(real, "freq", None)]
    if isinstance(real, pd.Series):
        return [real.name, _contents(real), *contents_of(real.index)]
    if isinstance(real, pd.DataFrame):
        return [*((name, _contents(column)) for name, column in real.items()), *contents_of(real.index)]
    return []


def _index(given: Any) -> pd.Index | None:
    return None if given is None else pd.Series(index=unwrapped(given), dtype=float).index


@pandas("Series")
def series(data: Any, index: Any = None, dtype: Any = None, name: Any = None) -> Series:
    labels = _index(index)
    if isinstance(data, dict):
        data = Series(copy(list(data.values())), pd.Index(list(data)))
    if isinstance(data := lifted(data), Series):
        labels = data._index if labels is None else labels
        name, data = data.name if name is None else name, data._aligned_to(labels)
    values = copy(data) if dtype is None else copy(cast(data, dtype))
    labels = pd.RangeIndex(int(values.size)) if labels is None else labels
    if values.shape and values.shape != (len(labels),) and tuple(map(int, values.shape)) != (len(labels),):
        raise ValueError(f"Length of values does not match length of index ({len(labels)})")
    return Series(values, labels, name)


@pandas("DataFrame")
def data_frame(data: Any, index: Any = None, columns: Any = None) -> Frame:
    labels, names = _index(index), unwrapped(columns)
    if isinstance(data, list) and data and isinstance(data[0], dict):
        data = {name: asarray([row[name] for row in data]) for name in data[0]}
    if not isinstance(data, dict):
        only("DataFrame: whether its data has labels", isinstance(lifted(data), Labelled), False)
        table = asarray(data)
        table = table.T if table.ndim == 2 else table[None]
        data = dict(zip(range(len(table)) if names is None else names, table, strict=True))
    if labels is None:
        own = [unwrapped(each.index) for each in data.values() if hasattr(each, "iloc")]
        labels = joined(own) if own else pd.RangeIndex(max(len(each) for each in data.values() if rank_of(each)))
    return Frame({name: column_of(data[name], labels) for name in (data if names is None else names)}, labels)


@pandas()
def concat(objs: Any, *, axis: Any = 0, ignore_index: bool = False, keys: Any = None, join: str = "outer") -> Any:
    if isinstance(objs, dict):
        keys, objs = list(objs), list(objs.values())
    parts = list(map(lifted, objs))
    outlines = [pd.Series(index=part._index, dtype=float) for part in parts]
    if axis in (1, "columns"):
        index, columns, unnamed = (
            pd.concat(outlines, axis=1, join=join).index,
            dict[Any, Any](),
            iter(range(len(parts))),
        )
        for place, part in enumerate(parts):
            only("concat of data frames: keys", None if isinstance(part, Series) else keys, None)
            if isinstance(part, Series):
                name = place if ignore_index else keys[place] if keys is not None else part.name
                part = part.to_frame(next(unnamed) if name is None else name)
            only("concat: whether names repeat", columns.keys().isdisjoint(part._columns), True)
            columns |= part._aligned_to(index).copy()._columns
        return Frame(columns, index)
    index = pd.concat(outlines, ignore_index=ignore_index, keys=unwrapped(keys)).index

    def stacked(pieces: list[Series]) -> Series:
        gaps = np.concatenate([each._gaps for each in pieces])
        return Series(concatenate([each._values for each in pieces]), index, pieces[0].name, gaps)

    if all(isinstance(part, Series) for part in parts):
        return stacked(parts)
    only("concat: whether all have the same columns", len({frozenset(part._numeric()) for part in parts}), 1)
    return Frame({name: stacked([part._columns[name] for part in parts]) for name in parts[0]._columns}, index)


pandas.update({"isna isnull": lambda obj: obj != obj, "notna notnull": lambda obj: obj == obj})
