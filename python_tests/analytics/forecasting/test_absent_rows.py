"""Times without a row, short histories and small updates."""

import copy

import numpy as np
import pandas as pd
import pytest

import deepembed_ext as de
from deepembed_ext.cli import main

from ..synthetic import FAST_PARAMETERS, ROLES, make_panel
from .series import MINIMAL_PARAMETERS, compute_forecast, make_series

pytestmark = pytest.mark.filterwarnings("error")
GRID = pd.DataFrame({"id": list("abcde")}).merge(make_series(np.zeros(300)), how="cross")
UNIFORM = np.random.default_rng(0).random(len(GRID))
COUNTS = GRID.assign(y=np.random.default_rng(0).poisson(0.3, len(GRID)))
ORDER_LINES = COUNTS[COUNTS["y"] > 0]
HOURS = make_series(np.random.default_rng(0).normal(100, 3, 24 * 42), "h")
SALES = make_panel(3, 200)


@pytest.mark.parametrize(
    "history",
    [
        ORDER_LINES,
        ORDER_LINES.assign(y=19.99 * ORDER_LINES["y"]),
        GRID.assign(y=np.random.default_rng(0).poisson(1.5, len(GRID))).query("y > 0"),
        GRID.assign(y=np.random.default_rng(1).lognormal(4, 1, len(GRID)))[UNIFORM < 0.7],
        GRID.assign(y=100 + UNIFORM)[UNIFORM < 0.2],
        GRID.assign(y=1)[UNIFORM < 0.02],
    ],
)
def test_order_lines_without_zero_days_raise_value_error(history):
    with pytest.raises(ValueError, match="missing='zero'"):
        compute_forecast(history, 14, id="id")


@pytest.mark.parametrize(
    "history",
    [
        GRID.assign(y=np.random.default_rng(1).normal(20, 3, len(GRID)))[UNIFORM < 0.6],
        COUNTS[UNIFORM < 0.5],
        COUNTS.assign(y=COUNTS["y"] + 1)[GRID["time"].dt.day_of_week.isin([0, 1, 3, 5])],
        COUNTS.assign(y=COUNTS["y"] + 1)[~GRID["time"].dt.month.between(3, 7)],
    ],
    ids=["far from zero", "has zeros", "closed weekdays", "long outage"],
)
def test_gaps_that_are_not_zeros_are_accepted(history):
    forecast = compute_forecast(history, 7, id="id", **MINIMAL_PARAMETERS)
    assert forecast["forecast"].mean() == pytest.approx(history["y"].mean(), abs=0.7)


def test_order_lines_without_zero_days_are_not_overforecast():
    forecast = compute_forecast(ORDER_LINES, 14, id="id", missing="zero")
    assert forecast["forecast"].mean() == pytest.approx(0.3, abs=0.15)


def test_missing_zero_equals_explicit_zero_rows():
    full = GRID.assign(
        y=np.where(UNIFORM < 0.6, 2, 0), size=GRID["id"] < "c", payday=GRID["time"].dt.day == 1
    )
    full.loc[(full["id"] == "e") & (full["time"] > "2022-03"), "y"] = 0
    full.loc[full["id"] == "a", "y"] = 3
    settings = {"static": "size", "future": "payday", **MINIMAL_PARAMETERS}
    expected, actual = (
        de.Forecaster(7, "id", missing="zero", **settings).backtest(rows, "2022-10-01")
        for rows in (full, full[full["y"] > 0].sample(frac=1, random_state=0))
    )
    pd.testing.assert_frame_equal(actual, expected, atol=0.02)


def test_missing_zero_rejects_a_future_covariate_that_the_absent_rows_lack():
    history = COUNTS.assign(promo=UNIFORM < 0.5).query("y > 0")
    with pytest.raises(ValueError, match="'promo' is not known at the times without a row"):
        de.Forecaster(7, "id", future="promo", missing="zero").fit(history)


@pytest.mark.parametrize(("missing", "start_count"), [("zero", 1), ("unknown", 4)])
def test_missing_flag_sets_where_forecasts_start(missing, start_count, tmp_path, capsys):
    ORDER_LINES.to_csv(tmp_path / "orders.csv", index=False)
    command = ["forecast", str(tmp_path / "orders.csv"), "--out", str(tmp_path / "out.csv")]
    command += ["--id", "id", "--time", "time", "--target", "y", "--horizon", "1", "--epochs", "1"]
    assert main(command) and "--missing zero" in capsys.readouterr().err
    assert main([*command, "--missing", missing]) == 0
    times = pd.read_csv(tmp_path / "out.csv", parse_dates=["time"])["time"]
    assert times.max() == ORDER_LINES["time"].max() + pd.Timedelta(days=1)
    assert times.nunique() == start_count


def test_forecast_omits_hours_outside_schedule():
    history = HOURS[HOURS["time"].dt.hour.between(9, 16)]
    forecast = compute_forecast(history, 24, **MINIMAL_PARAMETERS)
    assert forecast.loc[~forecast["time"].dt.hour.between(9, 16), "forecast"].sum() < 50
    assert len(forecast) == 8
    forecast = compute_forecast(history, 4, **MINIMAL_PARAMETERS)
    assert forecast["time"].dt.hour.tolist() == [9, 10, 11, 12]
    np.testing.assert_allclose(forecast["forecast"], 100, rtol=0.05)


@pytest.fixture(scope="module")
def model():
    forecaster = de.Forecaster(7, **ROLES, quantiles=[0.1, 0.9], **FAST_PARAMETERS)
    return forecaster.fit(SALES[SALES["date"] < "2023-06-05"])


def test_each_series_has_its_own_schedule_unless_future_requests_a_day(model):
    history, future = SALES[SALES["date"] < "2023-06-05"], SALES[SALES["date"] >= "2023-06-05"]
    history = history[(history["store"] != "s0") | (history["date"].dt.day_of_week != 2)]
    assert model.predict(history, future).groupby("store").size().tolist() == [6, 7, 7]
    history = history[(history["store"] != "s0") | (history["date"].dt.day_of_week != 3)]
    future = future[(future["store"] != "s0") | (future["date"].dt.day_of_week != 3)]
    assert model.predict(history, future)["date"][:6].dt.day_of_week.tolist() == [0, 1, 2, 4, 5, 6]


def test_update_on_one_week_preserves_the_intervals(model):
    updated = copy.deepcopy(model).partial_fit(
        SALES[SALES["date"].between("2023-06-05", "2023-06-11")]
    )
    width, updated_width = (
        (forecast["q0.9"] - forecast["q0.1"]).mean()
        for forecast in (fitted.roll(SALES, "2023-06-12") for fitted in (model, updated))
    )
    assert updated_width == pytest.approx(width, rel=0.15)


def test_truncated_history_of_a_known_series_raises_value_error(model):
    history = SALES[SALES["date"].between("2023-05-29", "2023-06-04")]
    future = SALES[SALES["date"] >= "2023-06-05"]
    with pytest.raises(ValueError, match=r"7 steps of series s0.* last 21 steps.*min_history=7"):
        model.predict(history, future)
    assert len(copy.copy(model).set_params(min_history=7).predict(history, future)) == 21
