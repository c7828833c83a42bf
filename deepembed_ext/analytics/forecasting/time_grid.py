"""The regular grid of times that a table's rows lie on."""

import datetime as dt
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from pandas.tseries import offsets
from pandas.tseries.frequencies import to_offset

from ..._utils.types import Array
from ..core.offsets import decode_offset, encode_offset
from ..preprocessing.column_conversion import get_timezone_name
from .offset_grid import OffsetGrid

type Frequency = str | int | offsets.BaseOffset | dt.timedelta | None

_MICROSECONDS_PER_DAY = 86_400_000_000
_REFERENCE_MONDAY = np.datetime64("1970-01-05")
# The step is the shortest interval that makes up at least this fraction of all intervals.
_MIN_STEP_FRACTION = 0.05
_MAX_SEASON_LENGTH = 2016  # one week of 5-minute steps
_MONTHS_PER_OFFSET = {"Month": 1, "Quarter": 3, "Year": 12}
_NUMPY_DTYPES = {"clock": "M8[us]", "day": "M8[D]", "month": "M8[M]"}


@dataclass
class Calendar:
    """Maps times to integer positions, which count `unit`s, and back.

    The unit "elapsed" counts UTC microseconds, so it is uniform across a daylight-saving change.
    The unit "clock", and all longer units, follow local time. The unit "offset" counts the steps of
    a pandas offset that no other unit can represent.
    """

    unit: str  # number, elapsed, clock, day, business day, month or offset
    step: int = 1  # the rows of a series are multiples of this many positions apart
    zone: str | None = None
    time_of_day: int = 0  # in microseconds
    day: int = 1  # of the month, clamped to the month's length
    roll: str | None = None  # direction from a weekend to a business day: forward or backward
    day_first: bool | None = None  # the order of day and month in text times
    offset: offsets.BaseOffset | None = None
    origin: int = 0  # the local time of the offset's position 0, in microseconds

    @classmethod
    def infer(
        cls, times: pd.Index, series_indices: Array, frequency: Frequency, column: str
    ) -> Self:
        """Returns the first candidate calendar whose grid contains all of `times`.

        Args:
            times: the time of each row, in any order.
            series_indices: the series of each row.
            frequency: the user's frequency, or None to infer it.
            column: the name of the time column, for error messages.
        """
        order = np.lexsort([times.asi8 if times.dtype.kind == "M" else times, series_indices])
        times, is_same_series = times[order], np.diff(series_indices[order]) == 0
        problem = "has too few rows in a series to show its frequency: pass frequency="
        min_off_grid_count = len(times) + 1
        for calendar in cls._generate_candidates(times, frequency):
            positions = calendar.to_positions(times)
            intervals = np.diff(positions)[is_same_series]
            is_between_positions = calendar.to_times(positions) != times
            for step in [calendar.step] if frequency else calendar._propose_steps(intervals):
                calendar.step = step
                is_off_grid = np.array(is_between_positions)
                is_off_grid[1:][is_same_series] |= intervals % step != 0
                if not is_off_grid.any():
                    return calendar
                if is_off_grid.sum() < min_off_grid_count:
                    min_off_grid_count = int(is_off_grid.sum())
                    problem = (
                        f"is not at regular steps of {frequency or calendar}: "
                        f"{times[is_off_grid.argmax()]} is off the grid. "
                        "Correct it, resample the data, or pass frequency=, with "
                        "`missing='zero'` if a time without a row means 0"
                    )
        if str(getattr(times, "tz", None)) == "UTC":
            problem += ". If these are local dates with changing UTC offsets, remove the offsets"
        raise ValueError(f"the time column {column!r} {problem}")

    def _propose_steps(self, intervals: Array) -> list[int]:
        lengths, counts = np.unique(intervals[intervals > 0], return_counts=True)
        if not len(lengths):
            return []
        is_frequent = counts >= min(_MIN_STEP_FRACTION * counts.sum(), counts.max())
        steps = [int(lengths[is_frequent][0]), int(lengths[counts.argmax()])]
        # A short series may have no two consecutive rows, so use the greatest common divisor.
        if len(intervals) < 1 / _MIN_STEP_FRACTION and self.unit in ("month", "number"):
            steps = [int(np.gcd.reduce(lengths))]
        return [step for step in steps if step == 1 or self.unit != "business day"]

    @classmethod
    def _generate_candidates(cls, times: pd.Index, frequency: Frequency) -> Iterator[Self]:
        """Yields calendars from the longest unit to the shortest."""
        if not isinstance(times, pd.DatetimeIndex):
            step_text = "1" if frequency is None else str(frequency)
            if not (step_text.isdecimal() and int(step_text)):
                raise ValueError(
                    f"frequency must be a positive integer for integer times, but is {frequency!r}"
                )
            yield cls("number", int(step_text))
            return
        local_times = times.unique().tz_localize(None)
        time_of_day = int(local_times.asi8[0] % _MICROSECONDS_PER_DAY)
        daily = cls("day", 1, get_timezone_name(times), time_of_day)
        monthly = [
            replace(daily, unit="month", day=int(local_times.day.max())),
            replace(daily, unit="month", day=31),
            replace(daily, unit="month", day=int(np.median(local_times.day))),
            replace(daily, unit="month", day=1, roll="forward"),
            replace(daily, unit="month", day=31, roll="backward"),
        ]
        if local_times.is_month_end.all():
            monthly = [calendar for calendar in monthly if calendar.day == 31]
        candidates = [
            *monthly,
            replace(daily, unit="business day"),
            daily,
            replace(daily, unit="elapsed", time_of_day=0),
            replace(daily, unit="clock", time_of_day=0),
        ]
        if frequency is not None:
            offset = _parse_frequency(frequency)
            units, step = _find_units(offset)
            if not units:
                origin = offset.rollforward(local_times.min()).as_unit("us").asm8.view("i8")
                yield cls("offset", 1, daily.zone, offset=offset, origin=int(origin))
            yield from (
                replace(calendar, step=step) for calendar in candidates if calendar.unit in units
            )
        elif local_times.max() - local_times.min() < pd.Timedelta(days=7):
            # Less than one week cannot show that weekends are excluded.
            yield from (calendar for calendar in candidates if calendar.unit != "business day")
        else:
            yield from candidates

    @cached_property
    def _offset_grid(self) -> OffsetGrid:
        return OffsetGrid(self.offset, self.origin)

    @property
    def _feature_unit(self) -> str:
        """The unit whose calendar features apply."""
        if self.unit != "offset":
            return self.unit
        days = self._offset_grid.median_interval / _MICROSECONDS_PER_DAY
        return "clock" if days < 1 else "day" if days < 7 else "month"

    def __str__(self) -> str:
        if self.offset is not None:
            return str(self.offset.freqstr)
        if self.unit in ("elapsed", "clock"):
            return str(pd.Timedelta(microseconds=self.step)).removesuffix(" 00:00:00")
        if self.unit == "number":
            return str(self.step)
        return f"{self.step} {self.unit}{'s' if self.step > 1 else ''}"

    def to_positions(self, times: pd.Index) -> Array:
        """Returns the position of each time. An off-grid time gets an adjacent position."""
        if self.unit == "number":
            return times.to_numpy()
        if self.unit == "elapsed":
            return times.asi8
        local_times = times.tz_localize(None).to_numpy()
        if self.unit == "offset":
            return self._offset_grid.to_positions(local_times.astype("M8[us]").view("i8"))
        if self.unit == "business day":
            return np.busday_count(_REFERENCE_MONDAY, local_times.astype("M8[D]"))
        return local_times.astype(_NUMPY_DTYPES[self.unit]).view("i8")

    def to_times(self, positions: Array) -> pd.Index:
        """Returns the time of each position."""
        if self.unit == "number":
            return pd.Index(positions)
        if self.unit == "business day":
            local_times = np.busday_offset(_REFERENCE_MONDAY, positions)
        elif self.unit == "offset":
            local_times = self._offset_grid.to_times(positions).astype("M8[us]")
        elif self.unit == "month":
            first_days = positions.astype("M8[M]").astype("M8[D]")
            last_days = (positions + 1).astype("M8[M]").astype("M8[D]") - np.timedelta64(1, "D")
            nominal_days: Array = first_days + np.timedelta64(self.day - 1, "D")
            local_times = np.minimum(nominal_days, last_days)
            if self.roll:
                local_times = np.busday_offset(local_times, 0, self.roll)  # type: ignore[call-overload]
        else:
            local_times = positions.astype("M8[D]" if self.unit == "day" else "M8[us]")
        time_of_day = np.timedelta64(self.time_of_day, "us")
        dates = pd.DatetimeIndex(local_times.astype("M8[us]") + time_of_day)
        if self.zone is None:
            return dates
        if self.unit == "elapsed":
            return dates.tz_localize("UTC").tz_convert(self.zone)
        return dates.tz_localize(
            self.zone, ambiguous=np.ones(len(dates), bool), nonexistent="shift_forward"
        )

    def get_seasons(self) -> list[int]:
        """Returns the lengths, in steps, of up to two calendar cycles, in ascending order."""
        day = _MICROSECONDS_PER_DAY
        cycle_lengths = {
            "number": [],
            "day": [7, 364],
            "business day": [5, 260],
            "month": [12],
        }.get(self.unit, [day // 1440, day // 24, day, 7 * day])
        if self.unit == "offset":
            cycle_lengths = sorted(set(self._offset_grid.count_cycle_steps()))
        seasons = [length // self.step for length in cycle_lengths if length % self.step == 0]
        return [season for season in seasons if 1 < season <= _MAX_SEASON_LENGTH][-2:]

    def compute_phases(self, times: pd.Index) -> list[Array]:
        """Returns the phase of each time in each cycle that an opening schedule could follow."""
        if self.unit == "number":
            return []
        if self._feature_unit == "month":
            return [times.month.to_numpy()]
        local_times = times.tz_localize(None).as_unit("us").asi8
        cycle_days = (7,) if self._feature_unit in ("day", "business day") else (1, 7)
        return [local_times % (days * _MICROSECONDS_PER_DAY) for days in cycle_days]

    def encode_categories(self, times: pd.Index) -> list[tuple[Array, int]]:
        """Returns (codes, cardinality) for each categorical calendar feature of `times`."""
        if self._feature_unit == "month":
            return [(times.month.to_numpy() - 1, 12)] if self.step < 12 else []
        if self.unit == "number" or (self.unit == "day" and self.step % 7 == 0):
            return []
        weekday, hour = times.day_of_week.to_numpy(), times.hour.to_numpy()
        if self._feature_unit in ("day", "business day"):
            return [(weekday, 7)]
        return [(weekday, 7), (hour, 24), (weekday * 24 + hour, 168)]

    def compute_fourier_terms(self, times: pd.Index, spans_years: bool) -> list[Array]:
        """Returns smooth features of the day of the month and, if `spans_years`, of the year.

        Embeddings of these would let the network memorize dates. The last two features measure
        proximity to the start and to the end of the month.
        """
        if self._feature_unit not in ("day", "business day"):
            return []
        day, month_length = times.day.to_numpy(), times.days_in_month.to_numpy()
        phases = [(day - 1) / month_length]
        if spans_years:
            phases.append(times.day_of_year.to_numpy() / 365.25)
        terms = [
            function(2 * np.pi * harmonic * phase)
            for phase in phases
            for harmonic in (1, 2)
            for function in (np.sin, np.cos)
        ]
        start_exponents, end_exponents = (1 - day) / 2, (day - month_length) / 2
        return [*terms, np.exp(start_exponents), np.exp(end_exponents)]


def _parse_frequency(frequency: Frequency) -> offsets.BaseOffset:
    try:
        offset = to_offset(frequency)
    except (TypeError, ValueError):
        offset = None
    if offset is None or offset.n <= 0 or (isinstance(offset, offsets.Nano) and offset.n % 1000):
        raise ValueError(
            "frequency must be a positive pandas offset, such as '15min', 'B', 'W' or 'SMS', "
            f"but is {frequency!r}"
        )
    return decode_offset(encode_offset(offset))  # raises now if a model file cannot store it


def _find_units(offset: offsets.BaseOffset) -> tuple[list[str], int]:
    """Returns the units, other than "offset", that can represent `offset`, and its step in them."""
    name = type(offset).__name__.removeprefix("Business").removeprefix("B")
    if month_count := _MONTHS_PER_OFFSET.get(name.removesuffix("Begin").removesuffix("End")):
        return ["month"], month_count * offset.n
    if isinstance(offset, offsets.Day | offsets.Week):
        return ["day"], offset.n * (7 if isinstance(offset, offsets.Week) else 1)
    if type(offset) is offsets.BusinessDay:
        return ["business day"], offset.n
    if isinstance(offset, offsets.Tick):
        return ["elapsed", "clock"], offset.nanos // 1000
    return [], 1
