"""A plot of one series' history, forecast and prediction intervals."""

import re

import numpy as np
import pandas as pd
from matplotlib import pyplot as plt
from matplotlib.axes import Axes

from ..preprocessing.column_conversion import to_numbers
from ..preprocessing.dataframes import require_columns
from ..preprocessing.vocabulary import Vocabulary
from .panel import Roles
from .time_column import read_times

_MIN_HISTORY_LENGTH, _HISTORY_STEPS_PER_FORECAST_STEP = 100, 4


def plot_forecast(
    roles: Roles, history: pd.DataFrame, forecast: pd.DataFrame, series: object, ax: Axes | None
) -> Axes:
    """Implements `Forecaster.plot`."""
    require_columns(history, [*roles.ids, roles.time, roles.target], "the history")
    require_columns(forecast, [*roles.ids, roles.time, "forecast"], "the forecast")
    if series is None:
        series = tuple(forecast[name].iloc[0] for name in roles.ids)
    id_values = series if isinstance(series, tuple) else (series,)
    if len(id_values) != len(roles.ids):
        raise ValueError(f"series needs a value for each of {roles.ids}, but is {series!r}")

    def select_series(frame: pd.DataFrame) -> pd.DataFrame:
        for name, id_value in zip(roles.ids, id_values, strict=True):
            vocabulary = Vocabulary.fit(frame[name], roles.case_sensitive)
            frame = frame[
                vocabulary.encode(frame[name]) == vocabulary.encode(pd.Series([id_value]))
            ]
        frame = frame.set_axis(read_times(frame[roles.time]))
        # Of overlapping backtest forecasts, the last has the latest cutoff.
        return frame[~frame.index.duplicated(keep="last")].sort_index()

    history, forecast = select_series(history), select_series(forecast)
    if forecast.empty:
        raise ValueError(f"the forecast has no series {series!r}")
    if len(history):
        length = max(_MIN_HISTORY_LENGTH, _HISTORY_STEPS_PER_FORECAST_STEP * len(forecast))
        history = history.iloc[max(np.sum(history.index < forecast.index[0]) - length, 0) :]

    ax = ax or plt.subplots(figsize=(9, 3.5), layout="constrained")[1]
    actual = to_numbers(history[roles.target])
    ax.plot(history.index, actual, color="0.25", linewidth=1, label="actual")
    marker = "o" if len(forecast) < 4 else None
    ax.plot(forecast.index, forecast["forecast"], color="C0", marker=marker, label="forecast")
    quantile_columns = [name for name in forecast if re.fullmatch(r"q0\.\d+", name)]
    quantile_columns.sort(key=lambda name: float(name[1:]))
    for index in range(len(quantile_columns) // 2):
        lower, upper = quantile_columns[index], quantile_columns[-1 - index]
        interval = forecast.index, forecast[lower], forecast[upper]
        draw_interval = ax.fill_between if len(forecast) > 1 else ax.vlines
        draw_interval(*interval, color="C0", alpha=0.2, label=f"{lower} to {upper}")
    # Ids and column names may contain "$", which must not be parsed as mathtext.
    ax.set_title(", ".join(map(str, id_values)), parse_math=False)
    ax.set_xlabel(roles.time, parse_math=False)
    ax.set_ylabel(roles.target, parse_math=False)
    ax.legend(frameon=False)
    return ax
