"""Outliers are ignored, while real spikes, level shifts and trends are followed."""

import numpy as np
import pandas as pd
import pytest

import deepembed_ext as de
from deepembed_ext.analytics.forecasting.smoother import Smoother

from ..synthetic import FAST_PARAMETERS
from .series import compute_forecast, compute_mae, make_series, split_series

pytestmark = pytest.mark.filterwarnings("error")
STEPS = np.arange(214)
NOISE = np.random.default_rng(0).normal(size=214)
HISTORY, ACTUAL_ROWS = split_series(
    make_series(1000 + 200 * np.sin(STEPS * 2 * np.pi / 7) + 30 * NOISE), 14
)


def replace_values(indices, value):
    return HISTORY.assign(y=HISTORY["y"].mask(HISTORY.index.isin(indices), value))


def compute_states(values):
    return Smoother().compute_states(values, [0, len(values)], [7])


@pytest.fixture(scope="module")
def model():
    """Trained with one value of 200,000 five days before the cutoff."""
    history = replace_values([195], 200_000)
    return de.Forecaster(14, quantiles=[0.1, 0.9], **FAST_PARAMETERS).fit(history)


def test_forecast_ignores_recent_target_outlier(model):
    forecast = model.predict(replace_values([195], 200_000))
    assert compute_mae(forecast, ACTUAL_ROWS) < 150, forecast["forecast"].round().tolist()


@pytest.mark.parametrize(
    ("indices", "value"),
    [
        ([199], 1e5),
        ([199], 0),
        ([198], 3000),
        ([0], 1e6),
        ([3, 99, 197], -9999),
        ([190, 191, 192], 1e6),
    ],
)
def test_outliers_change_neither_forecast_nor_interval(model, indices, value):
    forecast = model.predict(replace_values(indices, value))
    assert compute_mae(forecast, ACTUAL_ROWS) < 40
    assert (forecast["q0.9"] - forecast["q0.1"]).between(40, 150).all()


def test_level_follows_a_shift_after_three_steps():
    levels = compute_states(HISTORY["y"].to_numpy() + 1000 * (HISTORY.index >= 197))["level"]
    np.testing.assert_allclose(levels[-3:], [1000, 1000, 2000], rtol=0.1)


@pytest.mark.parametrize(
    "values",
    [
        100 + NOISE + 5000 * (STEPS % 7 == 6),
        100 + NOISE + 5000 * (STEPS % 30 == 10),
        100 + NOISE + 300 * (NOISE > 1.5),
        np.where(NOISE > 1.2, 10.0 + STEPS % 13, 0),
        np.cumsum(1.0 + 60 * (STEPS == 200)),
    ],
    ids=["weekly", "monthly", "irregular", "intermittent", "counter"],
)
def test_real_spikes_are_retained(values):
    np.testing.assert_array_equal(compute_states(values)["value"][120:], values[120:])


def test_outlier_detection_is_causal():
    values = replace_values([1, 20, 21, 22, 40], 5e4)["y"].to_numpy()
    states = compute_states(values)
    for length in range(1, 45):
        assert compute_states(values[:length]).tobytes() == states[:length].tobytes()


def test_forecast_uses_price_despite_sentinel():
    rng = np.random.default_rng(0)
    price = rng.uniform(5, 15, 314)
    frame = make_series(300 - 15 * price + rng.normal(0, 3, 314)).assign(price=price)
    history, actual_rows = split_series(frame, 14)
    history.loc[[20, 298], "price"] = 9999
    forecast = compute_forecast(history, 14, actual_rows.drop(columns="y"), future=["price"])
    assert compute_mae(forecast, actual_rows) < 12


def test_forecast_of_counter_continues_from_last_value():
    history = make_series(50_000 + np.cumsum(np.random.default_rng(0).poisson(20, 120)))
    forecasts = [compute_forecast(history, 14, random_state=seed) for seed in range(3)]
    first_increments = [
        forecast["forecast"].iloc[0] - history["y"].iloc[-1] for forecast in forecasts
    ]
    np.testing.assert_allclose(first_increments, 20, atol=10)


def test_counter_is_never_forecast_below_its_last_value(model):
    history = make_series(np.cumsum(NOISE > 0.5))
    assert model.predict(history)["q0.1"].min() >= history["y"].iloc[-1]


def test_trend_is_not_overshot_after_a_gap():
    rows = make_series(1000 + 5 * STEPS + 3 * NOISE)
    model = de.Forecaster(14, **FAST_PARAMETERS).fit(rows[:120])
    for history in (rows[:120], pd.concat([rows[:120], rows[197:200]])):
        assert compute_mae(model.predict(history, rows[200:]), rows[200:]) < 20  # it rose by 400


def test_outlier_does_not_raise_the_mean_of_intermittent_demand():
    history = make_series(np.where(STEPS == 211, 99_999, NOISE > 0.5))
    assert compute_forecast(history, 7)["forecast"].mean() == pytest.approx(0.3, abs=0.15)
