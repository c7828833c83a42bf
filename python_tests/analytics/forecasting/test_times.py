"""Pandas offsets, integer period codes and mistyped times."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from pandas.tseries import offsets
from pandas.tseries.holiday import USFederalHolidayCalendar

import deepembed_ext as de

from .series import MINIMAL_PARAMETERS, compute_forecast, make_series, split_series

pytestmark = pytest.mark.filterwarnings("error")
VALUES = np.random.default_rng(0).normal(100, 3, 76)


@pytest.mark.parametrize(
    ("frequency", "seasons"),
    [
        ("SMS", [24]),
        ("SME-10", [24]),
        ("bh", [8, 40]),
        ("WOM-3FRI", [12]),
        ("CBME", [12]),
        (offsets.BusinessHour(start=["08:00", "14:00"], end=["12:00", "16:00"]), [6, 30]),
        (offsets.CustomBusinessDay(weekmask="Sun Mon Wed", holidays=["2020-06-22"]), [3]),
        (offsets.CustomBusinessDay(calendar=USFederalHolidayCalendar()), [5]),
        (offsets.CustomBusinessHour(holidays=["2020-01-14"]), [8, 40]),
        (offsets.FY5253Quarter(weekday=5, startingMonth=1), [4]),
        (pd.DateOffset(months=1), [12]),
        (pd.Timedelta(hours=6), [4, 28]),
    ],
    ids=str,
)
def test_any_offset_continues_after_save_and_load(frequency, seasons, tmp_path):
    frame = make_series(VALUES, frequency, "2020-01-01")
    history, actual_rows = split_series(frame, 4)
    model = de.Forecaster(4, frequency=frequency, **MINIMAL_PARAMETERS).fit(history[9:])
    assert model.encoder_.seasons == seasons
    model.save(tmp_path / "model")
    loaded = de.load(tmp_path / "model")
    forecast = loaded.predict(history.drop(30))  # with times before those of training
    assert forecast["time"].tolist() == actual_rows["time"].tolist()
    assert loaded.fit(history).predict(history)["time"].tolist() == actual_rows["time"].tolist()


def test_time_off_the_offset_raises_value_error():
    history = make_series(VALUES, "SMS").replace(
        pd.Timestamp("2022-03-15"), pd.Timestamp("2022-03-16")
    )
    with pytest.raises(ValueError, match=r"2022-03-16 .* is off the grid"):
        compute_forecast(history, 4, frequency="SMS")


@pytest.mark.parametrize(
    "periods",
    [
        [year * 10 + quarter for year in range(2012, 2024) for quarter in (1, 2, 3, 4)],
        [year * 100 + quarter for year in range(2012, 2024) for quarter in (1, 2, 3, 4)],
        [year * 10 + half for year in range(12, 24) for half in (1, 2)],
        [20231, 20232, 20233, 20234],
        *(
            pd.date_range(end="2023-12-31", periods=count, freq=frequency)
            .strftime(code)
            .astype(int)
            for count, frequency, code in (
                (20, "MS", "%y%m"),
                (400, "D", "%Y%j"),
                (100, "D", "%y%m%d"),
                (100, "h", "%Y%m%d%H"),
            )
        ),
    ],
)
def test_period_codes_raise_value_error(periods):
    with pytest.raises(ValueError, match=r"'period'.*(codes|quarters|a number or a date)"):
        compute_forecast(pd.DataFrame({"period": periods, "y": 1.0}), 4, time="period")


@pytest.mark.parametrize(
    "times",
    [range(1990, 2024), range(20200, 20260), range(1, 400, 10), [*range(50), *range(80, 82)]],
)
def test_integer_steps_are_accepted(times):
    forecast = compute_forecast(pd.DataFrame({"time": times, "y": 1.0}), 1, **MINIMAL_PARAMETERS)
    assert forecast["time"][0] == 2 * times[-1] - times[-2]


@pytest.mark.parametrize(
    ("frequency", "year"),
    [("D", 2042), ("D", 2023), ("D", 2002), ("MS", 2042), ("h", 9999), ("bh", 9999)],
)
def test_mistyped_year_raises_value_error_before_the_grid_is_allocated(frequency, year):
    history = make_series(VALUES, frequency)
    model = de.Forecaster(2, frequency=frequency, **MINIMAL_PARAMETERS).fit(history)
    history.loc[40, "time"] = history["time"][40].replace(year=year)
    tracemalloc.start()
    try:
        for method in (model.fit, model.partial_fit, model.predict):
            with pytest.raises(ValueError, match=f"'time' has {year}-.* far from the other times"):
                method(history)
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


def test_mistyped_year_in_future_raises_value_error():
    history = make_series(VALUES)
    model = de.Forecaster(1, **MINIMAL_PARAMETERS).fit(history)
    with pytest.raises(ValueError, match="steps empty: check the times"):
        model.predict(history, pd.DataFrame({"time": ["9999-01-01"]}))


def test_mistyped_year_within_the_span_of_other_series_raises_value_error():
    short = make_series(VALUES).assign(id="short")
    history = pd.concat([short, make_series(np.ones(600)).assign(id="long")], ignore_index=True)
    history.loc[70, "time"] += pd.DateOffset(years=1)
    with pytest.raises(ValueError, match=r"year of series short at 2023-03-14 .* lacks 2022-03-14"):
        compute_forecast(history, 1, id="id")
    history.loc[70, "time"] += pd.DateOffset(months=1)  # a series that has resumed
    assert len(compute_forecast(history, 1, id="id", **MINIMAL_PARAMETERS)) == 2
