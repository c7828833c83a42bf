"""Helpers that build small series and forecast them."""

import numpy as np
import pandas as pd

import deepembed_ext as de

from ..synthetic import FAST_PARAMETERS

# For the tests that do not depend on what a network learns.
MINIMAL_PARAMETERS = {**FAST_PARAMETERS, "epochs": 1, "hidden": 8}


def make_series(values, frequency="D", start="2022-01-03"):
    times = pd.date_range(start, periods=len(values), freq=frequency)
    return pd.DataFrame({"time": times, "y": np.asarray(values, float)})


def compute_forecast(history, horizon, future_rows=None, **settings):
    model = de.Forecaster(horizon, **FAST_PARAMETERS | settings).fit(history)
    return model.predict(history, future_rows)


def compute_mae(forecast, actual_rows):
    merged = forecast.merge(actual_rows)
    assert len(merged) == len(actual_rows)
    return (merged["forecast"] - merged["y"]).abs().mean()


def split_series(frame, horizon):
    is_future = frame["time"] >= frame["time"].drop_duplicates().sort_values().iloc[-horizon]
    return frame[~is_future].copy(), frame[is_future]
