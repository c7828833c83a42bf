"""Selection of the forecasts to make, as arrays of grid indices and of steps ahead."""

import math

import numpy as np

from ..._utils.types import Array
from ..preprocessing.size_limits import check_limit
from .absent_rows import find_unscheduled_steps
from .panel import Panel
from .time_column import TimeLike, read_start


def index_next_steps(
    panel: Panel, horizon: int, omits_unscheduled: bool, lookahead: int = 0
) -> tuple[Array, Array]:
    """Returns the grid indices and steps ahead of the `horizon` steps after each series' cutoff.

    `panel` has `lookahead` more steps after those. A series with no scheduled step in its horizon
    starts at its first scheduled step in them.
    """
    steps_ahead = np.tile(np.arange(1, horizon + 1), panel.series_count)
    cutoffs = panel.bounds[1:] - (1 + horizon + lookahead)
    is_unscheduled = (
        find_unscheduled_steps(panel) if omits_unscheduled else np.zeros(len(panel), bool)
    )
    if lookahead:
        lookahead_indices = cutoffs[:, None] + np.arange(1, lookahead + 2)
        delays = is_unscheduled[lookahead_indices].argmin(1)
        cutoffs += np.where(delays < horizon, 0, delays)
    grid_indices = cutoffs.repeat(horizon) + steps_ahead
    is_requested = panel.row_counts[grid_indices] > 0
    # A `future` with every step of a series does not show which of them are scheduled.
    is_requested &= ~is_requested.reshape(-1, horizon).all(1).repeat(horizon) | (horizon == 1)
    is_retained = is_requested | ~is_unscheduled[grid_indices]
    grid_indices, steps_ahead = grid_indices[is_retained], steps_ahead[is_retained]
    if panel.roles.future and not (has_row := panel.row_counts[grid_indices] > 0).all():
        raise ValueError(
            f"future has no row for {panel.format_location(grid_indices[has_row.argmin()])}: "
            "add one, with empty cells if its covariates are not known"
        )
    return grid_indices, steps_ahead


def index_rolling_steps(
    panel: Panel, horizon: int, start: TimeLike, stride: int
) -> tuple[Array, Array]:
    """Returns the grid indices and steps ahead of the rows from `start` on.

    Cutoffs are `stride` steps apart. A row appears once for each cutoff within `horizon` of it.
    """
    calendar = panel.calendar
    start_time = read_start(start, calendar)
    start_position = calendar.to_positions(start_time)
    start_position = start_position + (calendar.to_times(start_position) < start_time)  # round up
    grid_indices = np.flatnonzero(panel.row_counts)
    offsets = (panel.get_positions(grid_indices) - start_position) // calendar.step
    grid_indices, offsets = grid_indices[offsets >= 0], offsets[offsets >= 0]
    cutoffs_per_row = math.ceil(horizon / stride)
    forecast_count = len(grid_indices) * cutoffs_per_row
    check_limit("time steps over all series", forecast_count, "use a longer step")
    min_steps_ahead: Array = offsets % stride + 1
    max_steps_ahead: Array = (offsets + 1).clip(max=horizon)
    cutoff_offsets: Array = np.arange(cutoffs_per_row) * stride
    steps_ahead = min_steps_ahead[:, None] + cutoff_offsets
    is_valid = steps_ahead <= max_steps_ahead[:, None]
    row_indices, cutoff_indices = np.nonzero(is_valid)
    return grid_indices[row_indices], steps_ahead[row_indices, cutoff_indices]


def argsort_forecasts(panel: Panel, grid_indices: Array, steps_ahead: Array) -> Array:
    """Returns the permutation that sorts forecasts by id, cutoff and time."""
    try:
        series_ranks = panel.ids.sort_values(panel.roles.ids).index.to_numpy().argsort()
    except TypeError:  # ids that mix text and numbers
        series_ranks = np.arange(len(panel.ids))
    cutoffs = grid_indices - steps_ahead
    return np.lexsort([grid_indices, cutoffs, series_ranks[panel.series_indices[grid_indices]]])
