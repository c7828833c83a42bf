"""Rare events, closures, and covariates whose scale differs between series."""

import numpy as np
import pandas as pd
import pytest

import deepembed_ext as de

from ..synthetic import FAST_PARAMETERS
from .series import MINIMAL_PARAMETERS, compute_forecast, compute_mae, make_series, split_series

pytestmark = pytest.mark.filterwarnings("error")
DAYS = make_series(np.random.default_rng(0).normal(0, 3, 1461), start="2020-01-01")
IS_EVENT = (DAYS["time"].dt.month == 12) & (DAYS["time"].dt.day == 25)


@pytest.mark.parametrize(
    ("flags", "level"),
    [(IS_EVENT.astype(int), 100), (IS_EVENT, 100), (np.where(IS_EVENT, "fair", None), 0)],
)
def test_forecast_applies_annual_event_flag(flags, level):
    frame = DAYS.assign(event=flags, y=DAYS["y"] + np.where(IS_EVENT, 500, level))
    history, future_rows = split_series(frame, 10)
    forecast = compute_forecast(
        history, 10, future_rows.drop(columns="y"), future=["event"], **MINIMAL_PARAMETERS
    )
    assert forecast.set_index("time").loc["2023-12-25", "forecast"] == pytest.approx(500, rel=0.3)
    assert compute_mae(forecast, future_rows) < 6


def test_event_effects_differ_by_series_and_are_saved_and_explained(tmp_path):
    frame = pd.concat(
        DAYS.assign(
            id=level, event=IS_EVENT * 1, y=level * (1 + uplift * IS_EVENT + DAYS["y"] / 100)
        )
        for level, uplift in ((10, 4), (100, 1), (1000, 0))
    )
    history, future_rows = split_series(frame, 10)
    de.Forecaster(10, "id", future="event", **MINIMAL_PARAMETERS).fit(history).save(
        tmp_path / "model"
    )
    model = de.load(tmp_path / "model")
    forecast = model.predict(history, future_rows)
    np.testing.assert_allclose(forecast["forecast"], future_rows["y"], rtol=0.12)
    curve = de.explain(model, frame, start="2023-12-25", rows=21).partial_dependence("event").table
    assert curve["prediction"][1] - curve["prediction"][0] == pytest.approx(140 / 3, rel=0.3)


@pytest.mark.parametrize("closed_fraction", [0.02, 0.2, 0.6])
def test_closed_days_are_zero(closed_fraction):
    is_open = np.random.default_rng(0).random(400) > closed_fraction
    is_open[[-5, -4]] = False, True
    frame = make_series(is_open * (5000 + 100 * DAYS["y"][:400])).assign(open=is_open * 1)
    history, future_rows = split_series(frame, 7)
    forecast = compute_forecast(
        history, 7, future_rows, future="open", quantiles=[0.9], **MINIMAL_PARAMETERS
    )
    assert (forecast.loc[~is_open[-7:], ["forecast", "q0.9"]] == 0).all(axis=None)
    np.testing.assert_allclose(forecast["forecast"][is_open[-7:]], 5000, rtol=0.1)


@pytest.mark.parametrize(
    "values", [100 + DAYS["y"], 100 + DAYS["y"].abs().cumsum(), (DAYS["y"] > 2) * 1.0]
)
def test_unrelated_flags_are_not_events(values):
    rng = np.random.default_rng(0)
    flags = {f"flag{index}": (rng.random(1461) < 0.002 * 2**index) * 1 for index in range(8)}
    frame = DAYS.assign(y=values, late=DAYS.index > 1000, **flags)
    model = de.Forecaster(1, future=["late", *flags], **MINIMAL_PARAMETERS).fit(frame)
    assert model.encoder_.events == []


def test_forecast_uses_discounts_at_every_price_level():
    rng = np.random.default_rng(0)
    frames = []
    for item, regular_price in enumerate([1, 3, 10, 30, 100, 1000]):
        is_discounted = rng.random(134) < 0.5
        frame = make_series(100 + 100 * is_discounted + rng.normal(0, 3, 134))
        frames.append(frame.assign(item=item, price=regular_price * (1 - 0.2 * is_discounted)))
    data = pd.concat(frames, ignore_index=True)
    history, actual_rows = split_series(data, 14)
    model = de.Forecaster(14, "item", future=["price"], **FAST_PARAMETERS).fit(history)
    assert compute_mae(model.predict(history, actual_rows.drop(columns="y")), actual_rows) < 15
    explanation = de.explain(model, data, rows=100)
    assert explanation.importance().table.index[0] == "price"
    curve = explanation.partial_dependence("price").table["prediction"]
    assert curve[0.8] - curve[1] > 50


@pytest.mark.parametrize("shape", ["step", "proportional", "negative", "mostly_zero"])
def test_forecast_retains_spikes_that_a_continuous_covariate_explains(shape):
    rng = np.random.default_rng(0)
    is_spike = rng.random(400) < 0.015
    is_spike[-3] = True
    spend = np.where(is_spike, rng.uniform(60, 140, 400), rng.uniform(0, 10, 400))
    if shape == "mostly_zero":
        spend *= is_spike | (rng.random(400) < 0.3)
    effects = 4 * spend if shape == "proportional" else 400 * is_spike
    frame = make_series(100 + effects + DAYS["y"][:400])
    history, actual_rows = split_series(
        frame.assign(spend=-spend if shape == "negative" else spend), 7
    )
    forecast = compute_forecast(
        history, 7, actual_rows.drop(columns="y"), future="spend", **MINIMAL_PARAMETERS
    )
    assert forecast["forecast"].iloc[-3] == pytest.approx(actual_rows["y"].iloc[-3], rel=0.1)
    np.testing.assert_allclose(forecast["forecast"], actual_rows["y"], rtol=0.25)


@pytest.mark.parametrize("spike_fraction", [0, 0.02, 0.2])
def test_unrelated_continuous_covariates_are_not_events(spike_fraction):
    rng = np.random.default_rng(0)
    covariates = {f"number{index}": rng.lognormal(size=1461) for index in range(8)}
    frame = DAYS.assign(y=DAYS["y"] + 400 * (rng.random(1461) < spike_fraction), **covariates)
    model = de.Forecaster(1, future=list(covariates), **MINIMAL_PARAMETERS).fit(frame)
    assert model.encoder_.events == []


def test_forecast_applies_rare_discounts_at_every_price_level(tmp_path):
    rng = np.random.default_rng(0)
    frames = []
    for item, regular_price in enumerate([1, 3, 10, 30, 100, 1000, 55]):
        is_discounted = rng.random(200) < 0.1
        is_discounted[-3] = True
        if item == 0:
            is_discounted[-21:-7] = True
        frame = make_series(100 + 100 * is_discounted + rng.normal(0, 3, 200))
        frames.append(frame.assign(item=item, price=regular_price * (1 - 0.2 * is_discounted)))
    history, actual_rows = split_series(pd.concat(frames, ignore_index=True), 7)
    model = de.Forecaster(7, "item", future="price", **MINIMAL_PARAMETERS)
    model.fit(history[history["item"] < 5]).partial_fit(history[history["item"] == 5])
    model.save(tmp_path / "model")
    # Item 6 is new, and item 0 is discounted in most of these rows.
    recent_rows = history.groupby("item").tail(21)
    forecast = de.load(tmp_path / "model").predict(recent_rows, actual_rows.drop(columns="y"))
    np.testing.assert_allclose(
        forecast["forecast"], np.where(actual_rows["y"] > 150, 200, 100), rtol=0.06
    )
    curve = de.explain(model, history, rows=100).partial_dependence("price").table["prediction"]
    assert curve[0.8] - curve[1] == pytest.approx(100, rel=0.2)


@pytest.mark.parametrize("missing", ["unknown", "zero"])
def test_saved_model_has_no_label_with_fewer_than_three_rows(missing, tmp_path):
    def make_rows(prefix):
        frame = DAYS[:60].assign(
            id=f"{prefix}-store", region=f"{prefix}-north", note="none", sky="sun"
        )
        frame.loc[:1, "note"] = frame.loc[:1, "sky"] = f"{prefix}-secret"
        frame.loc[10:12, "note"] = f"{prefix}-fair"
        return pd.concat(
            [frame, frame[-2:].assign(id=f"{prefix}-secret", region=f"{prefix}-secret")]
        )

    roles = {"static": "region", "future": "note", "past": "sky", "missing": missing}
    model = de.Forecaster(1, "id", **roles, **MINIMAL_PARAMETERS).fit(make_rows("old"))
    model.partial_fit(make_rows("new")).save(tmp_path / "model")
    content = (tmp_path / "model").read_bytes()
    assert b"secret" not in content
    assert all(label in content for label in (b"old-fair", b"new-fair", b"new-store", b"old-north"))
