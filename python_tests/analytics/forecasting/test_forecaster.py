import pickle
from unittest.mock import Mock

import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.figure import Figure
from sklearn.base import clone

import deepembed_ext as de
from deepembed_ext.analytics.forecasting.smoother import Smoother
from deepembed_ext.analytics.preprocessing import column_conversion

from ..synthetic import FAST_PARAMETERS, ROLES, make_panel
from .series import MINIMAL_PARAMETERS

pytestmark = pytest.mark.filterwarnings("error")
DATA = make_panel()
START = pd.Timestamp("2023-07-24")
HISTORY = DATA[DATA["date"] < START]
FUTURE = DATA[DATA["date"] >= START].drop(columns="sales")


@pytest.fixture(scope="module")
def model():
    return de.Forecaster(7, **ROLES, quantiles=[0.1, 0.5, 0.9], **FAST_PARAMETERS).fit(HISTORY)


def compute_relative_error(forecasts):
    rows = forecasts[["store", "date", "forecast"]].merge(DATA)
    return np.mean(np.abs(rows["forecast"] / rows["sales"] - 1))


def test_forecasts_are_accurate_and_intervals_are_calibrated(model):
    result = model.roll(DATA, START, step=1)
    assert list(result) == ["store", "date", "forecast", "q0.1", "q0.5", "q0.9", "cutoff", "sales"]
    assert compute_relative_error(result) < 0.06
    assert (result["q0.1"] <= result["q0.5"]).all() and (result["q0.5"] <= result["q0.9"]).all()
    assert result["sales"].between(result["q0.1"], result["q0.9"]).mean() == pytest.approx(
        0.8, abs=0.1
    )
    model_mae, naive_mae = model.scores(DATA, START)["MAE"]
    weekly_differences = DATA.groupby("store")["sales"].diff(7)[DATA["date"] >= START]
    assert naive_mae == pytest.approx(weekly_differences.abs().mean())
    assert model_mae < naive_mae / 3


def test_plain_network_is_an_lstm():
    model = de.Forecaster(7, **ROLES, **FAST_PARAMETERS, network="plain", hidden=16, epochs=25)
    model.fit(HISTORY)
    assert type(model.ensemble_.networks[0]) is de.DeepEmbeddedLSTM
    assert compute_relative_error(model.predict(HISTORY, FUTURE)) < 0.12


def test_backtest_equals_predict_at_each_cutoff():
    data = DATA.assign(visits=DATA["sales"].round(-1), mood=np.where(DATA["promo"], "up", "flat"))
    data = data.sample(frac=0.9, random_state=0)
    unfitted = de.Forecaster(
        7, **{**ROLES, "future": []}, past=["visits", "mood"], **MINIMAL_PARAMETERS
    )
    result = unfitted.backtest(data, "2023-07-24", step=5)
    assert not hasattr(unfitted, "ensemble_")
    fitted = clone(unfitted).fit(data[data["date"] < START])
    for cutoff in result["cutoff"].unique()[[0, 2]]:
        future = FUTURE[FUTURE["date"] > cutoff]
        expected = fitted.predict(data[data["date"] <= cutoff], future)
        rows = result[result["cutoff"] == cutoff].merge(expected, on=["store", "date"], how="left")
        np.testing.assert_array_equal(rows["forecast_x"], rows["forecast_y"])
    assert result["cutoff"].min() == START - pd.Timedelta(days=1)


@pytest.mark.parametrize("method", ["fit", "backtest"])
def test_text_times_are_converted_once(method, monkeypatch):
    parse_dates = Mock(wraps=column_conversion.parse_dates)
    monkeypatch.setattr(column_conversion, "parse_dates", parse_dates)
    data = DATA.assign(date=DATA["date"].dt.strftime("%d/%m/%Y"))
    original = data.copy()
    column_conversion.infer_day_first(data["date"])
    order_detection_count = parse_dates.call_count
    parse_dates.reset_mock()
    model = de.Forecaster(7, **ROLES, **MINIMAL_PARAMETERS)
    getattr(model, method)(data, *([START] if method == "backtest" else []))
    assert parse_dates.call_count == order_detection_count + 1 <= 3
    pd.testing.assert_frame_equal(data, original)


def test_table_and_scores_share_one_forward_pass(model, monkeypatch):
    expected_table, expected_scores = model.roll(DATA, START), model.scores(DATA, START)
    compute_outputs = Mock(wraps=model.ensemble_.compute_outputs)
    monkeypatch.setattr(type(model.ensemble_), "compute_outputs", compute_outputs)
    forecasts = model.create_rolling_forecasts(DATA, START)
    pd.testing.assert_frame_equal(forecasts.to_frame(include_actuals=True), expected_table)
    assert forecasts.compute_scores() == expected_scores
    compute_outputs.assert_called_once()


def test_forecasts_are_independent_of_row_order_library_and_other_series(model):
    expected = model.predict(HISTORY, FUTURE)
    assert expected["date"].tolist() == list(pd.date_range(START, periods=7)) * 6
    shuffled = [frame.sample(frac=1, random_state=0).iloc[:, ::-1] for frame in (HISTORY, FUTURE)]
    pd.testing.assert_frame_equal(model.predict(*shuffled), expected, check_exact=True)
    single_series = model.predict(
        *(frame[frame["store"] == "s3"].astype(str) for frame in (HISTORY, DATA))
    )
    np.testing.assert_allclose(single_series["forecast"], expected["forecast"][21:28], rtol=1e-12)
    polars_frames = [
        pl.from_pandas(frame).with_columns(pl.col("date").cast(pl.Date)) for frame in shuffled
    ]
    result = model.predict(*polars_frames)
    assert result["date"].dtype == pl.Date
    np.testing.assert_array_equal(result["forecast"], expected["forecast"])
    models = [
        de.Forecaster(7, **ROLES, **MINIMAL_PARAMETERS).fit(frame)
        for frame in (HISTORY, shuffled[0])
    ]
    np.testing.assert_array_equal(
        *(fitted.predict(HISTORY, FUTURE)["forecast"] for fitted in models)
    )


def test_date_without_a_row_is_treated_as_missing(model):
    is_retained = HISTORY["date"].dt.day % 5 != 2
    with_dropped_rows = model.predict(HISTORY[is_retained], FUTURE)
    assert compute_relative_error(with_dropped_rows) < 0.1
    with_nans = HISTORY.assign(
        sales=HISTORY["sales"].where(is_retained), promo=HISTORY["promo"].where(is_retained)
    )
    np.testing.assert_allclose(
        model.predict(with_nans, FUTURE)["forecast"], with_dropped_rows["forecast"], rtol=0.01
    )


def test_new_series_use_static_columns_or_a_short_history(model):
    future = FUTURE[FUTURE["store"] < "s2"].replace({"store": {"s0": "new0", "s1": "new1"}})
    means = model.predict(HISTORY, pd.concat([FUTURE, future])).groupby("store")["forecast"].mean()
    assert means["new0"] == pytest.approx(130, rel=0.5)
    assert means["new1"] == pytest.approx(1300, rel=0.5)
    short_history = HISTORY[HISTORY["store"] == "s0"].tail(2).assign(store="new0", sales=5000.0)
    forecasts = model.predict(short_history, future[future["store"] == "new0"])["forecast"]
    assert forecasts.between(2500, 10_000).all()


@pytest.mark.parametrize("level", [0.0, 42.0, -1e12])
def test_constant_series_stay_constant(model, level):
    result = model.predict(HISTORY.assign(sales=level), FUTURE)
    np.testing.assert_allclose(result[["forecast", "q0.1", "q0.9"]], level, rtol=1e-6)


def test_only_series_that_have_been_negative_are_forecast_negative():
    time = np.arange(60)
    noise = np.random.default_rng(0).normal(size=60)
    falling_series = [
        pd.DataFrame({"id": level, "time": time, "y": level - 5 * time + noise})
        for level in (100, 300)
    ]
    history = pd.concat(falling_series)
    result = (
        de.Forecaster(20, "id", quantiles=[0.05], **MINIMAL_PARAMETERS)
        .fit(history)
        .predict(history)
    )
    assert result["time"].tolist() == list(range(60, 80)) * 2
    assert result["forecast"][:20].max() < -150 and result["q0.05"][20:].min() == 0


def test_missing_steps_before_the_forecast_extend_the_trend_and_widen_the_interval():
    rows = pd.DataFrame({"id": np.arange(2000) // 200, "time": np.arange(2000) % 200})
    rows["y"] = rows["time"] + np.random.default_rng(0).normal(size=2000)
    history = rows[rows["time"] < 150]
    model = de.Forecaster(5, "id", quantiles=[0.1, 0.9], random_state=0).fit(history)
    without_gap, after_gap = (
        model.predict(history, rows[rows["time"] >= start]) for start in (150, 180)
    )
    assert after_gap["forecast"].mean() == pytest.approx(182, abs=10)
    assert (after_gap["q0.9"] - after_gap["q0.1"]).mean() > 3 * (
        without_gap["q0.9"] - without_gap["q0.1"]
    ).mean()


def test_cold_start_uses_id_components_and_the_fitted_date_order():
    days = pd.date_range("2024-05-01", "2024-06-01").strftime("%d/%m/%Y")
    index = pd.MultiIndex.from_product([[1, 3], range(6), days], names=["store", "item", "time"])
    rows = index.to_frame(index=False).assign(y=lambda frame: 10.0 ** frame["store"])
    future = pd.DataFrame({"store": [1, 3], "item": 99, "time": "02/06/2024"})
    result = (
        de.Forecaster(1, ["store", "item"], **MINIMAL_PARAMETERS).fit(rows).predict(rows, future)
    )
    np.testing.assert_allclose(result["forecast"], 10.0 ** result["store"], rtol=0.2)
    assert set(result["time"]) == {pd.Timestamp("2024-06-02")}


def test_intermittent_demand_is_forecast_at_its_mean():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"id": np.arange(3000) // 150, "time": np.arange(3000) % 150})
    rows["y"] = 10.0 * (rng.random(3000) < 0.2)
    result = de.Forecaster(4, "id", **FAST_PARAMETERS, epochs=10).fit(rows).predict(rows)
    assert result["forecast"].mean() == pytest.approx(2, abs=0.5)


def test_a_past_covariate_that_leads_the_target_is_used():
    lead = np.random.default_rng(0).normal(size=1503)
    rows = pd.DataFrame({"time": range(1500), "lead": lead[3:], "y": lead[:-3]})
    result = de.Forecaster(3, past="lead", **FAST_PARAMETERS).backtest(rows, 1400)
    assert np.mean((result["forecast"] - result["y"]) ** 2) < 0.2


@pytest.mark.parametrize("season", [1, 5, 24])
def test_season_is_detected_for_integer_times(season):
    noise = np.random.default_rng(0).normal(size=400)
    values = 0.05 * np.arange(400) + 2 * np.sin(2 * np.pi * np.arange(400) / season) + noise
    rows = pd.DataFrame({"time": np.arange(400) * 10, "y": values})
    assert de.Forecaster(2, **MINIMAL_PARAMETERS).fit(rows).encoder_.seasons == [season]


def test_smoothing_recovers_level_and_pattern_and_is_causal():
    pattern = np.tile([0.2, -0.1, 0.0, -0.1], 50)
    states = Smoother().compute_states(100 * (1 + pattern), [0, 200], (4, 4))
    assert states["level"][-1] == pytest.approx(100, abs=1)
    np.testing.assert_allclose(states["patterns"][-4:, 0], np.roll(pattern[:4], 2), atol=1e-6)
    concatenated_states = Smoother().compute_states(
        np.r_[5, 7, 100 * (1 + pattern[:90])], [0, 2, 2, 92], (4, 4)
    )
    np.testing.assert_array_equal(concatenated_states[2:], states[:90])
    with pytest.raises(ValueError, match="bounds"):
        Smoother().compute_states(pattern, [0, 201], (4, 4))


@pytest.mark.parametrize(
    ("frequency", "start", "zone"),
    [
        ("MS", "2020-01-01", None),
        ("ME", "2020-06-30", None),
        ("BME", "2020-01-31", None),
        ("BMS", "2020-01-01", None),
        ("QE-NOV", "2010-02-28", None),
        ("YS", "1980-01-01", None),
        ("W-THU", "2020-04-02", None),
        ("2W-SUN", "2019-01-06", None),
        ("B", "2024-01-03", None),
        ("D", "2024-01-18", None),
        ("D", "2024-02-18 09:30", "Europe/Berlin"),
        ("h", "2024-10-25 08:00", "Europe/Berlin"),
        ("15min", "2024-03-09 15:00", "America/New_York"),
    ],
)
@pytest.mark.parametrize("passes_frequency", [False, True])
def test_forecast_dates_continue_the_frequency(frequency, start, zone, passes_frequency):
    dates = pd.date_range(start, periods=48, freq=frequency, tz=zone)
    history = pd.DataFrame({"time": dates[:40], "y": np.arange(40.0)}).drop([3, 17])
    model = de.Forecaster(
        8, frequency=frequency if passes_frequency else None, **MINIMAL_PARAMETERS
    )
    assert model.fit(history).predict(history)["time"].tolist() == dates[40:].tolist()


@pytest.mark.parametrize(("frequency", "date_format"), [("MS", "%Y%m"), ("D", "%Y%m%d")])
def test_integer_dates_in_the_index_continue_into_the_next_year(frequency, date_format):
    dates = pd.date_range(end="2024-01-01", periods=30, freq=frequency)
    history = pd.DataFrame({"y": 1.0}, dates[:-1].strftime(date_format).astype(int).rename("time"))
    assert (
        de.Forecaster(1, **MINIMAL_PARAMETERS).fit(history).predict(history)["time"][0] == dates[-1]
    )


@pytest.mark.parametrize("frequency", ["W", "MS"])
def test_off_grid_date_or_lower_frequency_raises_value_error(frequency, model):
    dates = pd.Series(pd.date_range("2020-01-01", periods=15, freq=frequency))
    rows = HISTORY[:15].assign(date=dates)
    with pytest.raises(ValueError, match="steps apart, but the frequency is a step of 1 day"):
        model.predict(rows, FUTURE)
    rows.loc[4, "date"] += pd.Timedelta(days=2)
    with pytest.raises(ValueError, match=f"{rows['date'][4]} is off"):
        clone(model).fit(rows)


def test_periods_and_composite_ids_keep_their_types():
    months = pd.period_range("2020-01", periods=26, freq="M")
    rows = pd.DataFrame({"a": [10, 2, 2], "b": list("xyx")}).merge(
        pd.DataFrame({"time": months[:24], "y": 1.0}), "cross"
    )
    result = de.Forecaster(2, ["a", "b"], **MINIMAL_PARAMETERS).fit(rows).predict(rows)
    assert result.iloc[::2, :3].to_numpy().tolist() == [
        [*series_id, months[24]] for series_id in ((2, "x"), (2, "y"), (10, "x"))
    ]


def test_continued_training_adds_series_and_learns_a_changed_effect(model):
    changed = DATA.assign(
        sales=DATA["sales"] / (1 + 1.5 * DATA["promo"]), store=DATA["store"] + "b"
    )
    updated = pickle.loads(pickle.dumps(model)).partial_fit(changed[changed["date"] < START])
    original_mae = model.scores(changed, START)["MAE"][0]
    assert updated.scores(changed, START)["MAE"][0] < original_mae / 3
    assert len(updated.embeddings("store")) == 12


def test_plot_shows_history_forecast_and_interval(model):
    forecast = model.predict(HISTORY, FUTURE)
    axes = model.plot(HISTORY, forecast, series="s1", ax=Figure().subplots())
    plotted_history, plotted_forecast = (line.get_ydata() for line in axes.lines)
    np.testing.assert_array_equal(
        plotted_history, HISTORY[HISTORY["store"] == "s1"]["sales"][-100:]
    )
    np.testing.assert_array_equal(plotted_forecast, forecast["forecast"][7:14])
    assert axes.collections[0].get_label() == "q0.1 to q0.9"


@pytest.mark.parametrize(
    ("parameters", "rows", "message"),
    [
        ({}, pd.concat([HISTORY, HISTORY[5:6]]), "series s0 at 2023-01-07 has 2 rows"),
        ({"id": None, "static": []}, HISTORY, "set id to the series column"),
        ({}, HISTORY.assign(date=HISTORY["date"].mask(HISTORY.index == 2)), "missing in row 3"),
        (
            {},
            HISTORY.replace(pd.Timestamp("2023-02-01"), pd.Timestamp("2023-02-01 05:00")),
            "05:00",
        ),
        ({"frequency": "W"}, HISTORY, "not at regular steps of W"),
        ({"frequency": "often"}, HISTORY, "frequency must be"),
        ({"static": ["promo"], "future": []}, HISTORY, "'promo' varies within series s0"),
        ({"past": ["promo"]}, HISTORY, "more than one role"),
        ({"past": ["rain"]}, HISTORY, "no column 'rain'"),
        ({}, HISTORY.assign(sales=np.inf), "infinite in series s0"),
        ({}, HISTORY.assign(sales=np.nan), "at least two values"),
        ({}, HISTORY.assign(store=None), "'store' is missing"),
        ({}, HISTORY[:3].assign(date=[202351, 202352, 202401]), "2024-W01"),
        ({"horizon": 10**6}, HISTORY, "over the limit"),
        ({}, HISTORY[:3].assign(date=[1, 2, 10**12]), "check the times of series s0"),
    ],
)
def test_invalid_history_raises_value_error(parameters, rows, message):
    with pytest.raises(ValueError, match=message):
        de.Forecaster(**{"horizon": 7, **ROLES, **parameters}).fit(rows)


@pytest.mark.parametrize(
    ("future", "message"),
    [
        (None, r"pass future, with \['promo'\]"),
        (FUTURE[FUTURE["date"] != "2023-07-26"], "no row for series s0 at 2023-07-26"),
        (FUTURE[FUTURE["store"] != "s2"], "no row for series s2"),
        (
            FUTURE.assign(date=FUTURE["date"] + pd.Timedelta(hours=1)),
            "off the model's steps of 1 day",
        ),
        (
            pd.concat([FUTURE, FUTURE[:7].assign(store="new")]).drop(columns="size"),
            "static column 'size'",
        ),
    ],
)
def test_invalid_future_raises_value_error(model, future, message):
    with pytest.raises(ValueError, match=message):
        model.predict(HISTORY, future)
