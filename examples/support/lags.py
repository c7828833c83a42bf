"""Lag features, which turn a forecasting task with timestamps into a regression table."""

import numpy as np
import pandas as pd

from .data import SeriesTask, TableTask


def build_lag_features(task: SeriesTask) -> TableTask:
    """Returns one row per row of `task`, using only data known at the start of that day."""
    table = task.table
    time, target = table[task.time], table[task.target].astype(np.float32)
    series = table[task.id] if task.id else pd.Series(0, table.index)
    days = time.dt.normalize()
    time_of_day_keys = [series, time - days]

    features = table[[*([task.id] if task.id else []), *task.static, *task.future]].copy()
    for calendar_field in ("hour", "day_of_week", "day", "month", "day_of_year"):
        features[calendar_field] = getattr(time.dt, calendar_field)
    features["days since previous"] = days.groupby(time_of_day_keys).diff().dt.days

    # Lags at the same time of day: over previous days, then over previous weeks.
    for lag in range(1, 15):
        features[f"row {lag}"] = target.groupby(time_of_day_keys).shift(lag)
    weekday_keys = [*time_of_day_keys, time.dt.day_of_week]
    for lag in (1, 2, 3, 4):
        features[f"week {lag}"] = target.groupby(weekday_keys).shift(lag)
    for name, keys, window_lengths in (
        ("row", time_of_day_keys, (7, 28, 91)),
        ("week", weekday_keys, (4, 12)),
    ):
        previous_values = features[f"{name} 1"].groupby(keys)
        for window_length in window_lengths:
            means = previous_values.rolling(window_length, min_periods=1).mean()
            features[f"mean of {window_length} {name}s"] = means.droplevel(list(range(len(keys))))
    for name in task.future:
        features[f"{name}, row 1"] = table[name].groupby(time_of_day_keys).shift()
    if (time != days).any():
        daily = target.groupby([series, days]).agg(["mean", "last"]).groupby(level=0).shift()
        features[["yesterday", "latest"]] = daily.loc[zip(series, days, strict=True)].to_numpy()

    categorical = [*([task.id] if task.id else []), *features.select_dtypes(exclude="number")]
    return TableTask(features, target, list(dict.fromkeys(categorical)))
