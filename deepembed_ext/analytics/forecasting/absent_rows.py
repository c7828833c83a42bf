"""The meaning of a time without a row: a zero, an unknown value, or a time outside the schedule."""

import numpy as np
import pandas as pd

from ..._utils.types import Array
from ..preprocessing.size_limits import check_limit
from .panel import Panel, Roles
from .time_column import match_time_dtype
from .time_grid import Calendar

MISSING_MODES = ("auto", "zero", "unknown")

# A phase is outside the schedule if chance would leave it empty with at most this probability.
_MAX_SCHEDULE_P_VALUE, _MAX_PRESENCE_RATE = 2e-3, 0.97
_MIN_GAP_COUNT = 10
# Gap rates below the first bound bias a forecast little. Those above the second are ambiguous
# even if the values are far from zero.
_MIN_AMBIGUOUS_GAP_RATE, _MAX_UNKNOWN_GAP_RATE = 0.1, 0.6
# A future covariate is carried forward if it changes in at most this fraction of the rows, or if
# at most this fraction of the rows need that.
_MAX_CARRIED_FRACTION = 0.1


def create_panel(
    roles: Roles,
    calendar: Calendar,
    history: pd.DataFrame,
    missing: str,
    future: pd.DataFrame | None = None,
    horizon: int = 0,
) -> Panel:
    """Returns the panel in which the times without a row have the meaning that `missing` gives."""
    if missing == "zero" and len(history):
        completed = _insert_zero_rows(Panel(roles, calendar, history, is_sparse=True))
        return Panel(roles, calendar, completed, future, horizon, input_row_count=len(history))
    panel = Panel(roles, calendar, history, future, horizon)
    if missing == "auto":
        _check_gaps_are_not_zeros(panel)
    return panel


def find_unscheduled_steps(panel: Panel) -> Array:
    """Returns, for each grid index, whether its series never has a value at that phase.

    The phases are the time of day, the time of the week and, for monthly steps, the month.
    """
    is_observed, series_indices = ~np.isnan(panel.values), panel.series_indices.astype(np.int64)
    is_history = np.arange(len(panel)) < panel.history_ends[series_indices]
    is_unscheduled = np.zeros(len(panel), bool)
    if is_observed[is_history].all():
        return is_unscheduled
    time_indices, positions = pd.factorize(panel.get_positions(np.arange(len(panel))))
    for phases in panel.calendar.compute_phases(panel.calendar.to_times(positions)):
        phase_indices, distinct_phases = pd.factorize(phases)
        groups = series_indices * len(distinct_phases) + phase_indices[time_indices]
        group_ids = np.arange(min(panel.series_count * len(distinct_phases), len(panel)))
        if groups.max() >= len(group_ids):  # the series are shorter than the cycle
            groups, group_ids = pd.factorize(groups)
        step_counts, value_counts = (
            np.bincount(groups[mask], minlength=len(group_ids))
            for mask in (is_history, is_observed)
        )
        group_series, is_empty = group_ids // len(distinct_phases), value_counts == 0
        scheduled_counts = np.bincount(group_series, step_counts * ~is_empty).clip(1)
        presence_rates = np.bincount(group_series, value_counts) / scheduled_counts
        log_absence_rates = np.log1p(-presence_rates.clip(max=_MAX_PRESENCE_RATE))
        log_p_values = step_counts * log_absence_rates[group_series]
        is_significant = log_p_values < np.log(_MAX_SCHEDULE_P_VALUE)
        is_unscheduled |= (is_empty & is_significant)[groups]
    return is_unscheduled


def find_longest_gap(panel: Panel) -> int:
    """Returns an upper bound of the number of consecutive unscheduled steps."""
    scheduled_indices = np.flatnonzero(~find_unscheduled_steps(panel))
    return int(np.diff(scheduled_indices).max(initial=1))


def _check_gaps_are_not_zeros(panel: Panel) -> None:
    """Raises ValueError if the history looks like records of only the nonzero values."""
    values = panel.values[~np.isnan(panel.values)]
    history_step_count = (panel.history_ends - panel.bounds[:-1]).sum()
    if history_step_count - len(panel.frames[0]) < _MIN_GAP_COUNT or np.mean(values > 0) < 0.9:
        return
    # Runs are counted, rather than steps, so that one long outage is one gap.
    steps = np.flatnonzero(~find_unscheduled_steps(panel))
    steps = steps[steps < panel.history_ends[panel.series_indices[steps]]]
    has_row = panel.row_counts[steps] > 0
    precedes_step = has_row[:-1] & (np.diff(panel.series_indices[steps]) == 0)
    gap_count = int(np.count_nonzero(precedes_step & ~has_row[1:]))
    gap_rate = gap_count / max(int(precedes_step.sum()), 1)
    if gap_count < _MIN_GAP_COUNT or gap_rate < _MIN_AMBIGUOUS_GAP_RATE:
        return
    if np.mean(values == 0) > gap_rate / 10:
        return
    series = pd.Series(panel.values).dropna()
    series_indices = panel.series_indices[series.index]
    changes = series.groupby(series_indices).diff().abs()
    is_near_zero = series <= 2 * changes.groupby(series_indices).transform("mean")
    if gap_rate > _MAX_UNKNOWN_GAP_RATE or is_near_zero.mean() > gap_rate / 2:
        raise ValueError(
            f"{gap_rate:.0%} of the rows are followed by a time without a row, and "
            f"{panel.roles.target!r} has almost no zeros: pass `missing='zero'` if such a time "
            "means 0, as in order lines, or `missing='unknown'` if it was not measured"
        )


def _insert_zero_rows(panel: Panel) -> pd.DataFrame:
    """Returns the history, then a zero row for each other series and time of the table's span."""
    roles, history, step = panel.roles, panel.frames[0], panel.calendar.step
    series_indices, positions = (
        panel.row_series_indices,
        panel.get_positions(panel.row_grid_indices),
    )
    # Series may differ in phase, such as weeks that start on different days.
    min_position, max_position = int(positions.min()), int(positions.max())
    phases: Array = (panel.start_positions - min_position) % step
    first_positions: Array = phases + min_position
    spans: Array = max_position - first_positions
    lengths = spans // step + 1
    check_limit("time steps over all series", int(lengths.sum(dtype=float)), "use longer steps")
    starts = lengths.cumsum() - lengths
    grid = pd.DataFrame(
        {"series": np.repeat(np.arange(panel.series_count), lengths), "row": np.nan}
    )
    base_positions: Array = first_positions - starts * step
    grid["position"] = base_positions[grid["series"]] + grid.index * step
    offsets: Array = positions - first_positions[series_indices]
    input_indices = starts[series_indices] + offsets // step
    grid.loc[input_indices, "row"] = np.arange(len(history))
    rows_by_series = grid.groupby("series")["row"]
    grid["source_row"] = rows_by_series.ffill().fillna(rows_by_series.bfill()).astype(int)
    grid = grid.sort_values("row", kind="stable", ignore_index=True)
    is_input = grid["row"].notna()

    completed = history[roles.columns].iloc[grid["source_row"]].reset_index(drop=True)
    times = panel.calendar.to_times(grid["position"].to_numpy())
    completed[roles.time] = match_time_dtype(times, history[roles.time])
    input_values = panel.values[panel.row_grid_indices]
    completed[roles.target] = np.where(is_input, input_values[grid["source_row"]], 0.0)
    for name in roles.past:
        completed[name] = completed[name].where(is_input)
    for name in roles.future:
        completed[name] = history[name].iloc[_select_covariate_rows(panel, name, grid)].array
    return completed


def _select_covariate_rows(panel: Panel, name: str, grid: pd.DataFrame) -> Array:
    """Returns the input row that gives each row of `grid` its value of a future covariate.

    An empty value would reveal that the target is 0, so training needs the real one.
    """
    history, source_rows = panel.frames[0], grid["source_row"]
    rows = grid[: len(history)].assign(code=pd.factorize(history[name])[0])
    is_carried = grid["row"].isna()
    rows_by_time = rows.groupby("position")
    if rows_by_time["code"].nunique().max() == 1:  # such as a holiday, which all series share
        same_time_rows = grid["position"].map(rows_by_time["row"].first())
        source_rows, is_carried = same_time_rows.fillna(source_rows), same_time_rows.isna()
    changes = rows.sort_values("position").groupby("series")["code"].diff().fillna(0) != 0
    if min(is_carried.mean(), changes.mean()) > _MAX_CARRIED_FRACTION:
        raise ValueError(
            f"with `missing='zero'`, the future covariate {name!r} is not known at the times "
            f"without a row: add those rows, with {panel.roles.target!r} as 0, or omit {name!r}"
        )
    return source_rows.to_numpy(int)
