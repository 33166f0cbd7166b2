import numpy as np
import pandas as pd
import pytest

import gradmend
from gradmend.compiler.errors import NotDifferentiableError
from tests.compiler.science.checking import Cases

CASES = case = Cases()
RNG = np.random.default_rng(0)
N = 70
DAYS = pd.DataFrame(
    {"rain": RNG.gamma(2, 1, N), "temp": RNG.normal(8, 3, N), "site": RNG.choice(list("cab"), N)},
    index=pd.date_range("2001-01-20", periods=N),
)
DAYS["flow"] = np.where(RNG.random(N) < 0.2, np.nan, RNG.random(N))
PLAIN = DAYS.reset_index(drop=True)


@case(0.3, 2, quick=True)
def reductions_skip_nan(p):
    error = p[0] * DAYS["rain"] ** p[1] - DAYS.flow
    found = [
        error.sum(),
        error.mean(),
        error.std(),
        error.var(ddof=0),
        error.max(),
        error.median(),
        error.quantile(0.3),
    ]
    return [
        *found,
        np.std(error),
        np.mean(np.exp(-error)),
        error.corr(DAYS.temp),
        error.abs().cumsum().min(),
        error.count(),
    ]


@case(0.3, 2, quick=True)
def labels_align(p):
    a, b = pd.Series([1.0, 2.0, 3.0], index=[2, 1, 0]) * p[0], pd.Series(p[1] * np.arange(1.0, 4), index=[1, 2, 5])
    return np.concatenate(
        [(a * b).fillna(7).to_numpy(), a.add(b, fill_value=1).values, np.maximum(a, b).dropna().values]
    )


@case(0.3, 2, quick=True)
def windows(p):
    s = np.sin(p[0] * DAYS.temp) * p[1] + DAYS.flow
    found = [s.rolling(5, min_periods=3).mean(), s.rolling(4, 2, center=True).std(), s.rolling("3D").max()]
    found += [s.expanding().sum(), s.ewm(alpha=p[0]).mean(), s.ewm(span=p[1] * 3, adjust=False).mean()]
    return [each.fillna(0).to_numpy() for each in found]


@case(0.3, 2, quick=True)
def groups(p):
    frame = DAYS.assign(q=np.sin(p[0] * DAYS.rain) * p[1] + DAYS.flow)
    by_site = frame.groupby("site")["q"]
    found = [by_site.mean(), by_site.std(), frame.q.groupby(DAYS.index.month).sum(), frame["q"].resample("W").max()]
    found += [by_site.transform("mean"), by_site.cumsum().fillna(0), by_site.diff().dropna()]
    return np.concatenate([*found, frame.groupby("site").agg({"q": "sum", "rain": "mean"}).to_numpy().ravel()])


@case(0.3, 2)
def functions_of_groups_and_rows(p):
    frame = DAYS.assign(q=lambda d: d.rain * p[0])
    spread = frame.groupby("site").q.transform(lambda s: s - s.mean()) + frame.q.apply(lambda x: max(x, p[0]) * p[1])
    rows = DAYS.apply(lambda row: row["rain"] * p[0] if row.temp > 8 else p[1], axis=1)
    return spread + rows + frame.groupby("site")[["q", "temp"]].apply(lambda g: (g.q * g.temp).mean()).loc["a"]


@case(0.3, 2)
def selections(p):
    s = p[0] * DAYS.rain + p[1] * DAYS.flow
    found = [s.loc["2001-02"].ffill(), s.iloc[::7].interpolate(), s[DAYS.temp > 8], s.shift(2), s.diff().dropna()]
    found += [s.pct_change(), s.clip(lower=p[1] / 2), s.where(DAYS.site == "a", p[0]), s.tail(3), s.bfill()]
    return np.nan_to_num(np.concatenate(found))


@case(0.3, 2, quick=True)
def new_columns(p):
    frame = DAYS.copy()
    frame["thaw"] = p[0] * (frame["temp"] - p[1]).clip(lower=0)
    frame["total"] = frame.thaw + frame.rain
    frame["total"] *= 2
    frame.loc[frame["site"] == "a", "thaw"] = p[1]
    numbers = frame[["thaw", "total", "flow"]]
    return ((numbers - numbers.mean()) / numbers.std()).sum(axis=1) + frame.dropna()["total"].sum()


@case(0.3, 2)
def frames_from_arrays(p):
    frame = pd.DataFrame({"a": p[0] * DAYS.rain.values, "b": np.arange(N) * p[1], "site": PLAIN.site})
    table = pd.DataFrame(np.outer(DAYS.temp, p), columns=["x", "y"])
    both = pd.concat([frame[["a", "b"]], table], axis=1)
    return (both * [1, 2, 3, 4]).sum(axis=1) + PLAIN[["rain", "temp"]] @ p + (PLAIN[["rain", "temp"]] * p).max().sum()


@case(0.3, 2, quick=True)
def loops_over_rows(p):
    total = 0.0
    for row in DAYS.itertuples():
        total = p[0] * total + row.rain
    for _, day in DAYS.iterrows():
        total = p[0] * total + day["temp"] / p[1]
    for rain, temp in zip(DAYS.rain, DAYS["temp"], strict=True):
        total = 0.9 * total + rain * temp
    for i in range(len(DAYS)):
        total = 0.9 * total + DAYS["rain"].iloc[i] + DAYS.iloc[i]["temp"] * PLAIN.loc[i, "rain"] + PLAIN.temp[i] * p[1]
    return total


@case(0.3, 2, quick=True)
def loops_over_dates_and_words(p):
    total = 0.0
    for row in DAYS.itertuples():
        total = p[0] * total + (row.rain if row.site == "a" else p[1] * row.Index.day)
    for date, day in DAYS.iterrows():
        total = 0.9 * total + day.temp * (p[1] if date.month < 3 else 1.0)
    return total


@case(0.3, 2)
def loops_that_write(p):
    frame, level = PLAIN.copy(), pd.Series(0.0, index=DAYS.index)
    frame["store"] = 0.0
    for i in range(1, len(frame)):
        frame.loc[i, "store"] = p[0] * frame.loc[i - 1, "store"] + frame.at[i, "rain"]
        level.iloc[i] = level.iloc[i - 1] / p[1] + 1
    return frame["store"].to_numpy() + level.to_numpy()


@case(0.3, 2, as_python=True)
def masks_that_depend_on_the_parameters(p):
    s = p[0] * DAYS.temp - p[1]
    return s[s > 0].mean() + s.sort_values().iloc[3]


@case.each()
def test_compiled(name, monkeypatch):
    case.check(name, monkeypatch)


@case.each(["reductions_skip_nan", "labels_align", "windows", "groups", "selections", "loops_over_rows"])
def test_in_a_function_that_cannot_be_compiled(name):
    case.check_recorded(name)


def test_a_frame_that_changes_between_calls_is_read_again():
    frame = PLAIN.copy()
    slope = gradmend.grad(lambda a: (a * frame["rain"]).sum())
    before = slope(1.0)
    frame.loc[3, "rain"] += 5
    assert slope(1.0) == pytest.approx(before + 5)


def test_a_frame_can_be_an_argument():
    slope = gradmend.grad(lambda a, frame: (a * frame.flow).mean())
    assert slope(1.0, DAYS) == pytest.approx(DAYS.flow.mean())
    assert slope(1.0, DAYS.iloc[:9]) == pytest.approx(DAYS.flow.iloc[:9].mean())


def test_a_method_without_a_rule_is_named():
    with pytest.raises(NotDifferentiableError, match=r"test_pandas.py:\d+.*`.kurt`"):
        gradmend.grad(lambda a: (a * DAYS.rain).kurt())(1.0)
