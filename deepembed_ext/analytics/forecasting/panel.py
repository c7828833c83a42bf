"""The series of a long table, concatenated on their time grids."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from ..._utils.types import Array
from ..preprocessing.column_conversion import infer_day_first, to_numbers
from ..preprocessing.dataframes import require_columns
from ..preprocessing.size_limits import check_limit
from ..preprocessing.vocabulary import Vocabulary
from .time_checks import check_no_isolated_times, check_not_period_codes
from .time_column import convert_time_column, read_times
from .time_grid import Calendar, Frequency

# Beyond every real position, with room to add or subtract a step without overflow.
_INFINITE_POSITION = np.iinfo(np.int64).max // 2
_MAX_TARGET_MAGNITUDE = 1e150  # its square is still finite
# A grid of over this many steps may have at most this many for each row.
_MAX_UNCHECKED_STEP_COUNT, _MAX_STEPS_PER_ROW = 1_000_000, 1000
_MIN_TYPO_GAP_STEPS, _MAX_TYPO_ABSENT_FRACTION = 10, 0.05
# The key of a series with an id that the model has not stored.
UNKNOWN_SERIES_KEY = -1


@dataclass
class Roles:
    """The column names of a long table, by role."""

    ids: list[str]
    time: str
    target: str
    static: list[str]
    future: list[str]
    past: list[str]
    case_sensitive: bool | None = None  # for ids and categories

    def __post_init__(self) -> None:
        names = pd.Index(self.columns)
        if names.has_duplicates:
            raise ValueError(f"column {names[names.duplicated()][0]!r} has more than one role")
        check_limit("columns", len(names), "select the covariates that matter")

    @property
    def columns(self) -> list[str]:
        return [*self.ids, self.time, self.target, *self.static, *self.future, *self.past]


def assign_series_indices(frames: list[pd.DataFrame], roles: Roles) -> Array:
    """Returns the series index of each row of `frames`. Indices do not depend on row order."""
    series_indices = np.zeros(sum(map(len, frames)), np.int64)
    first_nonempty = next((frame for frame in frames if len(frame)), frames[0])
    for name in roles.ids:
        vocabulary = Vocabulary.fit(first_nonempty[name], roles.case_sensitive)
        for frame in frames[1:]:
            vocabulary = vocabulary.extend(frame[name])
        if "" in vocabulary.labels:
            raise ValueError(f"the id column {name!r} is missing in some rows")
        codes = np.concatenate([vocabulary.encode(frame[name]) for frame in frames])
        series_indices = pd.factorize(series_indices * len(vocabulary) + codes, sort=True)[0]
    return series_indices


def infer_calendar(
    roles: Roles, history: pd.DataFrame, frequency: Frequency, is_sparse: bool
) -> tuple[Calendar, pd.DataFrame]:
    """Returns the calendar of `history`, and `history` with its times converted.

    If `is_sparse`, no one series need show the frequency, so the times of all are pooled.
    """
    require_columns(history, roles.columns, "the history")
    if history.empty:
        raise ValueError("the history has no rows")
    day_first = infer_day_first(history[roles.time])
    history = convert_time_column(history, roles.time)
    times = read_times(history[roles.time])
    if frequency is None and not isinstance(times, pd.DatetimeIndex):
        check_not_period_codes(times.unique().to_numpy(), roles.time)
    check_no_isolated_times(times, roles.time)
    series_indices = assign_series_indices([history], roles)
    if is_sparse and frequency is None:
        series_indices = np.zeros_like(series_indices)
    calendar = Calendar.infer(times, series_indices, frequency, roles.time)
    return replace(calendar, day_first=day_first), history


class Panel:
    """All series in one flat grid, with one grid index for each time step of each series.

    With a `horizon`, each series has that many more steps after its history, which the rows of
    `future` fill. With `is_sparse`, regular gaps between the rows are not an error.

    Attributes:
        frames: `history` and, if there is one, `future`.
        input_row_count: the number of leading rows of `history` that are the user's.
        row_series_indices: [row], the series of each row of `frames`.
        row_grid_indices: [row], the grid index of each row, or -1 for an unused row of `future`.
        start_positions: [series], the calendar position of each series' first step.
        bounds: [series + 1]. Series i has the grid indices from bounds[i] to bounds[i + 1].
        history_ends: [series], one past the grid index of each series' last row of `history`.
        series_indices: [grid], the series of each grid index.
        row_counts: [grid], 1 where a row exists and 0 elsewhere.
        values: [grid], the target, with NaN where it is missing.
    """

    def __init__(
        self,
        roles: Roles,
        calendar: Calendar,
        history: pd.DataFrame,
        future: pd.DataFrame | None = None,
        horizon: int = 0,
        *,
        is_sparse: bool = False,
        input_row_count: int | None = None,
    ) -> None:
        self.input_row_count = input_row_count or len(history)
        self.roles, self.calendar = roles, calendar
        self.frames = [history] if future is None else [history, future]
        require_columns(history, roles.columns, "the history")
        if future is not None:
            require_columns(future, [*roles.ids, roles.time, *roles.future], "future")
        self.row_series_indices = assign_series_indices(self.frames, roles)
        if not len(self.row_series_indices):
            raise ValueError("the history has no rows")
        self.series_count = int(self.row_series_indices.max()) + 1
        self.start_positions, self.bounds, self.row_grid_indices = self._compute_layout(horizon)
        self.series_indices = np.repeat(
            np.arange(self.series_count, dtype=np.int32), np.diff(self.bounds)
        )
        used_indices = self.row_grid_indices[self.row_grid_indices >= 0]
        self.row_counts = np.bincount(used_indices, minlength=len(self)).astype(np.int32)
        self._check_no_duplicates()
        history_indices = self.row_grid_indices[: len(history)]
        self.history_ends = self.bounds[:-1].copy()
        np.maximum.at(self.history_ends, self.series_indices[history_indices], history_indices + 1)
        if not is_sparse:
            sorted_indices = np.sort(history_indices)
            self._check_frequency(sorted_indices)
            self._check_last_years(sorted_indices)
        self.values = np.full(len(self), np.nan)
        self.values[history_indices] = to_numbers(history[roles.target])
        if (is_infinite := np.abs(self.values) > _MAX_TARGET_MAGNITUDE).any():
            location = self.format_location(is_infinite.argmax())
            raise ValueError(f"{roles.target!r} is infinite in {location}")

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def _compute_layout(self, horizon: int) -> tuple[Array, Array, Array]:
        """Returns `start_positions`, `bounds` and `row_grid_indices`."""
        calendar, step, row_series = self.calendar, self.calendar.step, self.row_series_indices
        positions = np.concatenate([self._read_positions(frame) for frame in self.frames])
        is_history = np.arange(len(positions)) < len(self.frames[0])

        def reduce_by_series(function: np.ufunc, row_mask: Array, initial: int) -> Array:
            result = np.full(self.series_count, initial)
            function.at(result, row_series[row_mask], positions[row_mask])
            return result

        history_starts = reduce_by_series(np.minimum, is_history, _INFINITE_POSITION)
        history_ends = reduce_by_series(np.maximum, is_history, -_INFINITE_POSITION)
        is_after_history = positions > history_ends[row_series]
        future_starts = reduce_by_series(np.minimum, is_after_history, _INFINITE_POSITION)
        # Steps between a series' history and its future rows are missing values.
        cutoffs = np.where(future_starts < _INFINITE_POSITION, future_starts - step, history_ends)
        start_positions = np.minimum(history_starts, cutoffs + step)
        offsets, remainders = np.divmod(positions - start_positions[row_series], step)
        spans: Array = cutoffs - start_positions
        step_counts: Array = spans // step
        lengths = step_counts + (1 + horizon)
        is_in_range = offsets < lengths[row_series]
        is_used = is_history | (is_after_history & is_in_range)
        if (is_off_grid := is_used & (remainders != 0)).any():
            row = is_off_grid.argmax()
            time = calendar.to_times(positions[[row]])[0]
            raise ValueError(
                f"{self.format_series(row_series[row])} has {time}, "
                f"which is off its steps of {calendar}"
            )
        longest = self.format_series(int(lengths.argmax()))
        advice = f"check the times of {longest}, which spans {lengths.max():,} steps of {calendar}"
        check_limit("time steps over all series", int(lengths.sum(dtype=float)), advice)
        gap_count = lengths.sum() - horizon * self.series_count - len(positions)
        if gap_count > max(_MAX_UNCHECKED_STEP_COUNT, _MAX_STEPS_PER_ROW * len(positions)):
            raise ValueError(f"{len(positions):,} rows leave {gap_count:,} steps empty: {advice}")
        bounds = np.concatenate([[0], lengths.cumsum()])
        return start_positions, bounds, np.where(is_used, bounds[row_series] + offsets, -1)

    def _read_positions(self, frame: pd.DataFrame) -> Array:
        column = self.roles.time
        codes, unique_times = pd.factorize(frame[column], use_na_sentinel=False)
        # With a missing time, pass the full column so that the error names the right row.
        values = frame[column] if unique_times.hasnans else pd.Series(unique_times, name=column)
        times = read_times(values, self.calendar)
        if frame is self.frames[0]:
            check_no_isolated_times(times, column)
        positions = self.calendar.to_positions(times)
        if (is_off_grid := np.asarray(self.calendar.to_times(positions) != times)).any():
            raise ValueError(
                f"the time column {column!r} has {times[is_off_grid.argmax()]}, "
                f"which is off the model's steps of {self.calendar}"
            )
        return positions[codes]

    def _check_no_duplicates(self) -> None:
        grid_index = self.row_counts.argmax()
        if (row_count := self.row_counts[grid_index]) > 1:
            advice = "remove the duplicates or sum them"
            if not self.roles.ids:
                advice += ", or set id to the series column"
            elif not self.roles.case_sensitive:
                advice += ", or pass `case_sensitive=True` if letter case distinguishes the ids"
            raise ValueError(f"{self.format_location(grid_index)} has {row_count} rows: {advice}")

    def _check_frequency(self, sorted_indices: Array) -> None:
        """Rejects data of a lower frequency, such as weekly rows on a daily grid."""
        intervals = np.diff(sorted_indices)[np.diff(self.series_indices[sorted_indices]) == 0]
        if len(intervals) >= 5 and intervals.min() > max(1, 0.85 * intervals.max()):
            raise ValueError(
                f"the rows of {self.roles.time!r} are about {intervals.min()} steps apart, "
                f"but the frequency is a step of {self.calendar}"
            )

    def _check_last_years(self, sorted_indices: Array) -> None:
        """Rejects a last row whose year is mistyped, even if other series have rows near it."""
        if self.calendar.unit == "number":
            return
        is_last = np.diff(self.series_indices[sorted_indices], append=-1) != 0
        is_last_interval = is_last[1:] & ~is_last[:-1]
        is_long = np.diff(sorted_indices) > _MIN_TYPO_GAP_STEPS
        is_gap = is_long & is_last_interval
        for previous, last in zip(
            sorted_indices[:-1][is_gap], sorted_indices[1:][is_gap], strict=True
        ):
            indices = np.arange(int(self.get_series_starts(last)), int(previous) + 2)
            is_absent = self.row_counts[indices] == 0
            # In a nearly complete series, one absent row on the same day is no coincidence.
            if is_absent.mean() < _MAX_TYPO_ABSENT_FRACTION:
                times = self.get_times(np.append(indices[is_absent], last))
                is_match = times[:-1].strftime("%m%d%H%M%S") == times[-1].strftime("%m%d%H%M%S")
                if is_match.any():
                    raise ValueError(
                        f"the year of {self.format_location(last)} seems mistyped, because "
                        f"{self.roles.time!r} lacks {times[is_match.argmax()].date()}: correct it, "
                        "or add that row with an empty target"
                    )

    def get_observed_values(self) -> Array:
        """Returns the target values that are not missing."""
        values = self.values[~np.isnan(self.values)]
        if len(values) < 2:
            raise ValueError(f"the target {self.roles.target!r} needs at least two values")
        return values

    def find_first_changes(self) -> Array:
        """Returns the grid index at which each series' value first changes, or else `len(self)`."""
        indices = np.flatnonzero(~np.isnan(self.values))
        is_change = np.diff(self.values[indices]) != 0
        is_change &= np.diff(self.series_indices[indices]) == 0
        change_indices, first_changes = (
            indices[1:][is_change],
            np.full(self.series_count, len(self)),
        )
        np.minimum.at(first_changes, self.series_indices[change_indices], change_indices)
        return first_changes

    def get_series_starts(self, grid_indices: Array) -> Array:
        """Returns the first grid index of the series that contains each of `grid_indices`."""
        return self.bounds[self.series_indices[grid_indices]]

    def get_positions(self, grid_indices: Array, series_indices: Array | None = None) -> Array:
        """Returns calendar positions. With `series_indices`, indices may be outside the series."""
        if series_indices is None:
            series_indices = self.series_indices[grid_indices]
        offsets = grid_indices - self.bounds[series_indices]
        return self.start_positions[series_indices] + offsets * self.calendar.step

    def get_times(self, grid_indices: Array, series_indices: Array | None = None) -> pd.Index:
        """Returns the times at `get_positions`."""
        return self.calendar.to_times(self.get_positions(grid_indices, series_indices))

    @cached_property
    def ids(self) -> pd.DataFrame:
        """The id columns, with one row for each series and the values of the input."""
        first_rows = np.unique(self.row_series_indices, return_index=True)[1]
        id_frames, offset = [], 0
        for frame in self.frames:
            is_in_frame = (first_rows >= offset) & (first_rows < offset + len(frame))
            series = np.flatnonzero(is_in_frame)
            if len(series):
                id_rows = frame[self.roles.ids].iloc[first_rows[series] - offset]
                id_frames.append(id_rows.set_axis(series))
            offset += len(frame)
        return pd.concat(id_frames).sort_index()

    def format_series(self, series_index: int | np.integer) -> str:
        """Names a series in an error message."""
        if not self.roles.ids:
            return "the series"
        return f"series {', '.join(map(str, self.ids.iloc[series_index]))}"

    def format_location(self, grid_index: int | np.integer) -> str:
        """Names the series and time of `grid_index` in an error message."""
        time = str(self.get_times(np.array([grid_index]))[0]).removesuffix(" 00:00:00")
        return f"{self.format_series(self.series_indices[grid_index])} at {time}"

    def split_by_frame(self) -> list[tuple[pd.DataFrame, Array, Array]]:
        """Returns each of `frames` with the series indices and the grid indices of its rows."""
        boundary = [len(self.frames[0])]
        series_indices = np.split(self.row_series_indices, boundary)
        grid_indices = np.split(self.row_grid_indices, boundary)
        return list(zip(self.frames, series_indices, grid_indices, strict=False))
