"""Rejection of times that would put the forecasts at wrong times."""

import numpy as np
import pandas as pd

from ..._utils.types import Array

_MIN_TYPO_GAP = pd.Timedelta(days=300)
# An isolated time is this many typical intervals away from the others.
_MIN_TYPO_INTERVAL_RATIO = 10
# This many times at each end may be isolated, or this fraction if their gap exceeds the rest.
_MAX_ISOLATED_COUNT, _MAX_ISOLATED_FRACTION = 3, 0.1
_MIN_INTEGER_TIME_COUNT = 10
# The last period of a year, month, week or day.
_LAST_PERIOD_NUMBERS = (2, 3, 4, 6, 7, 12, 13, 23, 24, 26, 28, 29, 30, 31, 52, 53, 365, 366)


def check_no_isolated_times(times: pd.Index, column: str) -> None:
    """Raises ValueError if the first or last few `times` are far from the rest, as typos are."""
    times = times.unique().sort_values()
    is_date = isinstance(times, pd.DatetimeIndex)
    if len(times) < (3 if is_date else _MIN_INTEGER_TIME_COUNT):
        return
    positions = (times.asi8 if is_date else times.to_numpy()).astype(float)
    gaps = np.diff(positions)
    # Gap i follows time i. The times on its shorter side are the candidates.
    before_counts = np.arange(1, len(times))
    is_trailing = before_counts > len(times) / 2
    isolated_counts = np.where(is_trailing, len(times) - before_counts, before_counts)
    other_spans = np.where(
        is_trailing, positions[:-1] - positions[0], positions[-1] - positions[1:]
    )
    is_isolated = (gaps > other_spans) & (isolated_counts <= _MAX_ISOLATED_FRACTION * len(times))
    is_long = gaps >= _MIN_TYPO_INTERVAL_RATIO * np.quantile(gaps, 0.9, method="lower")
    if is_date:
        is_long &= gaps >= _MIN_TYPO_GAP / pd.Timedelta(1, times.unit)
    if is_date or 1900 <= np.median(positions) <= 2100:
        is_isolated |= isolated_counts <= min(_MAX_ISOLATED_COUNT, len(times) / 3)
    if (is_typo := is_isolated & is_long).any():
        index = np.where(is_typo, gaps, 0).argmax()
        pair = [str(time).removesuffix(" 00:00:00") for time in times[index : index + 2]]
        time, neighbor = pair[::-1] if is_trailing[index] else pair
        raise ValueError(
            f"the time column {column!r} has {time}, far from the other times, of which the "
            f"nearest is {neighbor}: correct or remove that row, or if it is right, add rows "
            "with an empty target for the times between them"
        )


def check_not_period_codes(times: Array, column: str) -> None:
    """Raises ValueError if integer `times` are codes such as 20234, which 20241 follows."""
    times = np.unique(times)
    is_code = bool(
        np.isin(times % 10, (1, 2, 3, 4)).all() and 19001 <= times[0] <= times[-1] < 21000
    )
    for base in (10, 100, 1000):
        cycles, periods = np.divmod(times, base)
        wraps = np.flatnonzero(np.diff(cycles) == 1)
        if len(wraps) and periods.min() <= 1 and periods.max() in _LAST_PERIOD_NUMBERS:
            # Nearly every cycle ends at the last period, or that of a short month, and restarts.
            is_wrap = (periods[wraps] >= 0.9 * periods.max()) & (periods[wraps + 1] <= 1)
            is_consecutive: Array = np.diff(times) == 1
            is_code |= bool(is_wrap.mean() >= 0.75 and is_consecutive.mean() >= 0.4)
    if is_code:
        raise ValueError(
            f"the time column {column!r} seems to hold period codes, such as a year and a quarter "
            f"in {times[-1]}: write them as dates, such as 2023-Q4, or if they count steps, pass "
            "`frequency=1`"
        )
