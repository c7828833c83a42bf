"""Splitting a long table by time."""

import numpy as np
import pandas as pd

from ..preprocessing.column_conversion import get_timezone_name
from ..preprocessing.dataframes import require_columns
from .panel import Roles, assign_series_indices
from .time_checks import check_no_isolated_times
from .time_column import TimeLike, read_start, read_times
from .time_grid import Calendar


def split_at_start(
    frame: pd.DataFrame, time_column: str, start: TimeLike, day_first: bool | None
) -> tuple[pd.DataFrame, TimeLike]:
    """Returns the rows before `start`, and `start` converted to the type of the times.

    `day_first` is the order of day and month if `start` is ambiguous text.
    """
    times = read_times(frame[time_column])
    check_no_isolated_times(times, time_column)
    calendar = Calendar("number")
    if isinstance(times, pd.DatetimeIndex):
        calendar = Calendar("elapsed", zone=get_timezone_name(times), day_first=day_first)
    start_time = read_start(start, calendar)[0]
    is_before = np.asarray(times < start_time)
    if is_before.all() or not is_before.any():
        raise ValueError(f"start must be after {times.min()} and up to {times.max()}, not {start}")
    return frame[is_before], start_time


def split_history_and_future(
    frame: pd.DataFrame, roles: Roles
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Returns the rows up to each series' last observed target, and the rows after it."""
    require_columns(frame, [*roles.ids, roles.time, roles.target])
    time_ranks = pd.Series(pd.factorize(read_times(frame[roles.time]), sort=True)[0])
    observed_ranks = time_ranks.where(frame[roles.target].notna(), -1)
    series_indices = assign_series_indices([frame], roles)
    is_future = np.asarray(time_ranks > observed_ranks.groupby(series_indices).transform("max"))
    return frame[~is_future], frame[is_future]
