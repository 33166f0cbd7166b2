"""`rolling`, `expanding`, `ewm`, `groupby` and `resample`. pandas says which rows belong together."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.engine import engine
from gradmend.compiler.frontend.library import prelude
from gradmend.compiler.frontend.library.arithmetic import isnan, maximum
from gradmend.compiler.frontend.library.constants import unwrapped
from gradmend.compiler.frontend.library.creation import iota, zeros
from gradmend.compiler.frontend.library.joining import concatenate, stack
from gradmend.compiler.frontend.library.pandas.frame import Frame
from gradmend.compiler.frontend.library.pandas.labelled import Labelled
from gradmend.compiler.frontend.library.pandas.series import Series, rows_of
from gradmend.compiler.frontend.library.pandas.statistics import REDUCTIONS, SCANS
from gradmend.compiler.frontend.library.registry import guarded, only
from gradmend.compiler.frontend.library.transcendental import expm1
from gradmend.compiler.frontend.library.values import Traced, asarray, doubles, require, select
from gradmend.compiler.frontend.models import MissingAttribute, Model

# From this width on, a sum over each window is a difference of running sums.
_WIDE = 128


class _Windows(Model):
    """Its methods apply to a series, or to each column of a frame."""

    _owner: Any

    def _on(self, owner: Any) -> Any:
        other = object.__new__(type(self))
        vars(other).update(vars(self), _owner=owner)
        return other

    def __getitem__(self, key: Any) -> Any:
        return self._on(self._owner[key])

    def _for_columns(self, function: Callable[[Series], Series]) -> Any:
        return function(self._owner) if isinstance(self._owner, Series) else self._owner._each(function)

    def _reduced(self, name: str, *args: Any, **options: Any) -> Any:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in REDUCTIONS:
            return partial(self._reduced, name)
        if name in getattr(self._owner, "_columns", ()):
            return self[name]
        raise MissingAttribute(f"`.{name}` of differentiated windows or groups is not supported")

    def agg(self, func: Any = None, **named: Any) -> Any:
        def one(source: Any, how: Any) -> Any:
            only("agg: whether each function is given by its name", isinstance(how, str), True)
            return getattr(source, how)()

        if isinstance(func, dict):
            columns = {name: one(self[name], how) for name, how in func.items()}
        elif isinstance(func, list) and isinstance(self._owner, Series):
            columns = {how: one(self, how) for how in func}
        elif func is None:
            columns = {
                key: one(self[how[0]], how[1]) if isinstance(how, tuple) else one(self, how)
                for key, how in named.items()
            }
        else:
            return one(self, func)
        return Frame(columns, next(iter(columns.values()))._index)

    aggregate = agg


class Rolling(_Windows):
    def __init__(self, kind: str, owner: Labelled, /, *args: Any, **kwargs: Any) -> None:
        args, kwargs = unwrapped((args, kwargs))
        for each in ("win_type", "on", "step"):
            only(f"{kind}: {each}", kwargs.get(each), None)
        self._owner, real = owner, getattr(owner._numbers(), kind)(*args, **kwargs)
        is_counted = isinstance(getattr(real, "window", None), (int, np.integer))
        self._least = real.min_periods if real.min_periods is not None else int(real.window) if is_counted else 1
        real.min_periods = 0
        self._starts, self._stops = real.min().fillna(0).to_numpy(int), real.max().fillna(-1).to_numpy(int) + 1

    def _sums(self, x: Traced) -> Traced:
        running = concatenate([zeros(1, x.dtype), x.cumsum()])
        return running[self._stops] - running[self._starts]

    def _reduced(self, name: str, *args: Any, **options: Any) -> Any:
        only("a rolling reduction", name, *REDUCTIONS.keys() - {"count", "sem", "prod"})
        starts, stops = self._starts, self._stops
        width = max(int((stops - starts).max(initial=1)), 1)

        def reduced(column: Series) -> Series:
            x = doubles(column._values)
            # pandas counts an infinity in a window as missing.
            present = abs(x) < np.inf
            if width > _WIDE and name in ("sum", "mean") and not (args or options):
                count, found = self._sums(present * 1), self._sums(select(present, x, 0.0))
                found = found if name == "sum" else select(count > 0, found / maximum(count, 1), np.nan)
            else:
                places = asarray(starts[:, None]) + iota(width)
                inside = places < stops[:, None]
                places = select(inside, places, 0)
                valid = inside & present[places]
                count, found = valid.sum(-1), guarded(REDUCTIONS[name], name)(x[places], valid, *args, **options)
            counts = np.append(0, np.cumsum(~column._gaps))
            least = max(self._least, 2 if name in ("std", "var") else name != "sum")
            return column._with(select(count >= self._least, found, np.nan), counts[stops] - counts[starts] < least)

        return self._for_columns(reduced)


class Exponential(_Windows):
    def __init__(
        self,
        owner: Labelled,
        com: Any = None,
        span: Any = None,
        halflife: Any = None,
        alpha: Any = None,
        min_periods: int = 0,
        adjust: bool = True,
    ) -> None:
        if sum(each is not None for each in (com, span, halflife, alpha)) != 1:
            raise ValueError("Must pass exactly one of com, span, halflife, or alpha")
        if halflife is not None:
            alpha = -expm1(np.log(0.5) / doubles(halflife))
        elif alpha is None:
            alpha = 1 / (1 + doubles(com)) if span is None else 2 / (doubles(span) + 1)
        self._owner, self._alpha, self._least, self._adjusts = owner, doubles(alpha), max(min_periods, 1), adjust
        require((self._alpha > 0) & (self._alpha <= 1), ValueError, "alpha must satisfy: 0 < alpha <= 1")

    def _reduced(self, name: str, *args: Any, **options: Any) -> Any:
        only("an exponentially weighted reduction", name, "mean")

        def mean(column: Series) -> Series:
            x, means = doubles(column._values), zeros(len(column))
            engine().call(prelude.weighted_means, x, self._alpha, self._adjusts, means)
            enough = (~isnan(x)).cumsum() >= self._least
            return column._with(select(enough, means, np.nan), np.cumsum(~column._gaps) < self._least)

        return self._for_columns(mean)


class Groups(_Windows):
    def __init__(self, kind: str, owner: Labelled, /, *args: Any, **kwargs: Any) -> None:
        args, kwargs = unwrapped((args, kwargs))
        self._keeps_labels, keys, names = kwargs.pop("as_index", True), pd.DataFrame(index=owner._index), list[Any]()
        if isinstance(owner, Frame):
            given = _column_keys(args[0] if args and kind == "groupby" else kwargs.get("by", kwargs.get("on")))
            names = [each for each in given if isinstance(each, (str, int)) and each in owner._columns]
            keys = owner[names]._real()
        numbers = getattr(keys.assign(**{"<row>": np.arange(len(keys))}), kind)(*args, **kwargs)["<row>"]
        self._owner, self._keys, self._labels = owner, names, numbers.size().index
        # Groups are numbered by their first rows, since empty ones have no number of pandas' own.
        firsts, owns = numbers.min().fillna(-1).to_numpy(int), numbers.transform("min")
        if not owns.index.equals(keys.index):
            raise Unsupported("resampling needs rows that are in the order of time")
        by_first = np.full(len(keys) + 1, -1)
        by_first[firsts[firsts >= 0]] = np.flatnonzero(firsts >= 0)
        self._codes = by_first[owns.fillna(-1).to_numpy(int)]
        self._ranks = pd.Series(self._codes).groupby(self._codes).cumcount().to_numpy()
        grouped = np.flatnonzero(self._codes >= 0)
        self._members = np.full((len(firsts), self._ranks[grouped].max(initial=0) + 1), -1)
        self._members[self._codes[grouped], self._ranks[grouped]] = grouped

    def _on(self, owner: Any) -> Any:
        other = super()._on(owner)
        other._keys = []
        return other

    def _for_columns(self, function: Callable[[Series], Series]) -> Any:
        return _Windows._for_columns(self._on(self._owner.drop(columns=self._keys)) if self._keys else self, function)

    def _table(self, column: Series) -> Traced:
        """A row for each group, filled up with NaN."""
        return select(self._members >= 0, column._values[np.maximum(self._members, 0)], np.nan)

    def _totals(self, column: Series, name: str, *args: Any, **options: Any) -> Traced:
        options.pop("numeric_only", None)
        values = column._values[np.maximum(self._members, 0)]
        return guarded(REDUCTIONS[name], name)(values, ~isnan(values) & (self._members >= 0), *args, **options)

    def _reduced(self, name: str, *args: Any, **options: Any) -> Any:
        def reduced(column: Series) -> Series:
            counts = (~np.append(column._gaps, True)[self._members]).sum(1)
            least = 0 if name in ("sum", "prod", "count") else 2 if name in ("std", "var", "sem") else 1
            return Series(self._totals(column, name, *args, **options), self._labels, column.name, counts < least)

        found = self._for_columns(reduced)
        return found if self._keeps_labels else found.reset_index()

    def transform(self, func: Any) -> Any:
        if callable(func):
            return self._for_columns(partial(self._transformed, func))
        if func not in REDUCTIONS:
            return getattr(self, func)()
        return self._for_columns(lambda column: column._with(rows_of(self._totals(column, func), self._codes)))

    def _parts(self, owner: Any) -> list[Any]:
        places = (row[row >= 0] for row in self._members)
        return [owner._taken(each, owner._index[each]) for each in places]

    def _transformed(self, function: Any, column: Series) -> Series:
        found = zeros(self._members.shape)
        for row, part in enumerate(self._parts(column)):
            found[row, : len(part)] = asarray(engine().call(function, part))
        return self._spread(column, found)

    def apply(self, func: Any, *args: Any, include_groups: bool = False) -> Series:
        owner = self._owner.drop(columns=self._keys) if self._keys else self._owner
        results = [asarray(engine().call(func, part, *args)) for part in self._parts(owner)]
        only("apply: whether each group gives one number", any(each.shape for each in results), False)
        return Series(stack(results), self._labels)

    def _spread(self, column: Series, table: Traced, gaps: Any = False) -> Series:
        found = table[np.maximum(self._codes, 0), np.where(self._codes >= 0, self._ranks, 0)]
        return column._with(select(self._codes >= 0, found, np.nan), gaps | (self._codes < 0))

    def _scanned(self, name: str) -> Any:
        return self._for_columns(lambda column: self._spread(column, SCANS[name](self._table(column)), column._gaps))

    def shift(self, periods: int = 1) -> Any:
        places = pd.Series(np.arange(len(self._codes))).groupby(self._codes).shift(periods).fillna(-1).to_numpy(int)
        return self._for_columns(lambda column: column._taken(np.where(self._codes < 0, -1, places), column._index))

    def diff(self, periods: int = 1) -> Any:
        return self._for_columns(lambda column: column) - self.shift(periods)

    def __iter__(self) -> Any:
        return iter(self._iterated())

    def _iterated(self) -> tuple[Any, ...]:
        return tuple(zip(self._labels, self._parts(self._owner), strict=True))


def _column_keys(keys: Any) -> list[Any]:
    return [
        getattr(each, "key", each) if isinstance(each, pd.Grouper) else each
        for each in (keys if isinstance(keys, list) else [keys])
    ]


def _method(make: Any, name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: guarded(make, name)(self, *args, **kwargs)


for _name in SCANS:
    setattr(Groups, _name, lambda self, name=_name: self._scanned(name))
for _name, _make in {
    "rolling": partial(Rolling, "rolling"),
    "expanding": partial(Rolling, "expanding"),
    "ewm": Exponential,
    "groupby": partial(Groups, "groupby"),
    "resample": partial(Groups, "resample"),
}.items():
    setattr(Labelled, _name, _method(_make, _name))
