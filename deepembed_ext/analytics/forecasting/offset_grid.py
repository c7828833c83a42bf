"""The times that an arbitrary pandas offset generates, such as business hours."""

import numpy as np
import pandas as pd
from pandas.tseries.offsets import BaseOffset

from ..._utils.types import Array

# An offset is applied one step at a time, so the distance from the origin needs a limit.
_MAX_STEP_COUNT = 500_000
_SAMPLE_STEP_COUNT = 50
_MICROSECONDS_PER_DAY = 86_400_000_000


class OffsetGrid:
    """Maps local times in microseconds to positions, which count steps from `origin`, and back.

    Attributes:
        median_interval: the typical length of a step, in microseconds.
    """

    def __init__(self, offset: BaseOffset, origin: int) -> None:
        self._offset = offset
        # The position of the first generated time, and the times. They are replaced together.
        self._generated: tuple[int, Array] = 0, np.array([origin])
        intervals = np.diff(self.to_times(np.arange(_SAMPLE_STEP_COUNT)))
        if intervals.min() <= 0:
            raise ValueError(f"frequency must advance the time, but is {offset!r}")
        self.median_interval, self._mean_interval = np.median(intervals), intervals.mean()

    def to_times(self, positions: Array) -> Array:
        """Returns the time at each position."""
        first, times = self._generate_times(positions.min(initial=0), positions.max(initial=0))
        return times[positions - first]

    def to_positions(self, times: Array) -> Array:
        """Returns the last position at or before each time."""
        first, grid = self._generated
        while len(times) and (times.min() < grid[0] or times.max() > grid[-1]):
            distances = np.array([grid[0] - times.min(), times.max() - grid[-1]]).clip(0)
            before, after = np.ceil(distances / self._mean_interval).astype(int)
            first, grid = self._generate_times(first - before, first + len(grid) - 1 + after)
        return first + grid.searchsorted(times, "right") - 1

    def count_cycle_steps(self) -> list[int]:
        """Returns the typical step counts of a day and a week, or for long steps of a year."""
        cycle_days = (1, 7) if self.median_interval < 7 * _MICROSECONDS_PER_DAY else (365.25,)
        origin, counts = self.to_times(np.zeros(1, int)), []
        for days in cycle_days:
            day_offsets: Array = np.arange(10) * days
            boundaries = origin + (day_offsets * _MICROSECONDS_PER_DAY).astype(np.int64)
            step_counts = np.diff(self.to_positions(boundaries - 1))
            counts.append(int(np.median(step_counts)))
        return counts

    def _generate_times(self, min_position: int, max_position: int) -> tuple[int, Array]:
        if max(-min_position, max_position) > _MAX_STEP_COUNT:
            raise ValueError(
                f"the times span over {_MAX_STEP_COUNT:,} steps of {self._offset.freqstr}: "
                "correct them, or use a longer frequency"
            )
        first, times = self._generated
        offset, earlier_times, later_times = self._offset, [], []
        time = pd.Timestamp(times[0], unit="us")
        for _ in range(first - min_position):
            # Subtraction can give a closing time, where addition gives the next opening time.
            time = time - offset - offset + offset
            earlier_times.append(time)
        time = pd.Timestamp(times[-1], unit="us")
        for _ in range(max_position + 1 - first - len(times)):
            time += offset
            later_times.append(time)
        if earlier_times or later_times:
            earlier, later = (
                pd.DatetimeIndex(timestamps).as_unit("us").asi8
                for timestamps in (earlier_times[::-1], later_times)
            )
            self._generated = first - len(earlier), np.concatenate([earlier, times, later])
        return self._generated
