"""Conversion of a time column to dates or integers."""

import datetime as dt

import numpy as np
import pandas as pd

from ..parsing.date_ambiguity import check_no_compact_dates
from ..preprocessing.column_conversion import (
    infer_column_type,
    to_dates,
    to_labels,
    to_numbers,
)
from .time_grid import Calendar

type TimeLike = str | int | dt.date | np.datetime64 | np.integer | pd.Period

_YEAR_MONTH_PATTERN = r"(19|20)\d\d(0[1-9]|1[0-2])"
_YEAR_MONTH_DAY_PATTERN = _YEAR_MONTH_PATTERN + r"[0-3]\d"
_YEAR_QUARTER_PATTERN = r"(19|20)\d\d0[1-4]"
_YEAR_WEEK_PATTERN = r"(19|20)\d\d(0[1-9]|[1-4]\d|5[0-3])"


def read_times(values: pd.Series, calendar: Calendar | None = None) -> pd.Index:
    """Returns `values` as integers or as dates.

    A `calendar` sets which of the two, the time zone and the order of day and month. Without one,
    they are inferred from `values`.
    """
    _check_no_missing(values, values.name)
    if _is_integer_time(values) if calendar is None else calendar.unit == "number":
        return _read_integers(values)
    dates = to_dates(values, calendar.zone, calendar.day_first) if calendar else to_dates(values)
    _check_no_missing(dates, values.name)
    if calendar is None or (dates.tz is None) == (calendar.zone is None):
        return dates
    try:
        return dates.tz_localize(calendar.zone)
    except Exception as error:  # its type depends on the version of pandas
        raise ValueError(f"the time column {values.name!r} needs a time zone: {error}") from None


def read_start(start: TimeLike, calendar: Calendar) -> pd.Index:
    """Returns the argument `start` as an index of length 1."""
    return read_times(pd.Series([start], name="start"), calendar)


def convert_time_column(
    frame: pd.DataFrame, column: str, calendar: Calendar | None = None
) -> pd.DataFrame:
    """Returns `frame` with `column` converted by `read_times`, so no later step parses text.

    Datetime and period columns are left unchanged, because results take their dtype.
    """
    dtype = frame[column].dtype
    if frame.empty or dtype.kind == "M" or isinstance(dtype, pd.PeriodDtype):
        return frame
    converted = frame.copy(deep=False)
    converted[column] = read_times(frame[column], calendar)
    return converted


def match_time_dtype(times: pd.Index, input_times: pd.Series) -> pd.Index:
    """Converts `times` to the period frequency or the datetime resolution of `input_times`."""
    dtype = input_times.dtype
    if isinstance(dtype, pd.PeriodDtype):
        return times.to_period(dtype.freq)
    if dtype.kind == "M" and not isinstance(dtype, pd.ArrowDtype):
        return times.as_unit(input_times.dt.unit)
    return times


def _is_integer_time(values: pd.Series) -> bool:
    """Integers count steps, unless all of them are dates such as 202401 or 20240131."""
    if values.dtype.kind == "M":
        return False
    labels = pd.Series(to_labels(values)[1], dtype=object)

    def matches_all(pattern: str) -> bool:
        return bool(labels.str.fullmatch(pattern).all())

    if matches_all(_YEAR_QUARTER_PATTERN) and labels.str[:4].nunique() > 1:
        raise ValueError(
            f"the time column {values.name!r} could be quarters or months: "
            "write them as 2024-Q1 or 2024-01"
        )
    if matches_all(_YEAR_MONTH_PATTERN) or matches_all(_YEAR_MONTH_DAY_PATTERN):
        return False
    if matches_all(_YEAR_WEEK_PATTERN):
        raise ValueError(
            f"the time column {values.name!r} seems to be years and weeks: write them as 2024-W01"
        )
    check_no_compact_dates(labels.rename(values.name))
    return infer_column_type(values) == "number" or matches_all(r"-?\d+")


def _read_integers(values: pd.Series) -> pd.Index:
    if values.dtype.kind in "iu":
        return pd.Index(values.to_numpy(np.int64))
    numbers = to_numbers(values)
    if (is_fractional := numbers % 1 != 0).any():
        raise ValueError(
            f"the time column {values.name!r} must hold dates or integers, "
            f"but holds {numbers[is_fractional.argmax()]}"
        )
    return pd.Index(numbers.astype(np.int64))


def _check_no_missing(times: pd.Series | pd.Index, column: str) -> None:
    if (is_missing := times.isna()).any():
        raise ValueError(f"the time column {column!r} is missing in row {is_missing.argmax() + 1}")
