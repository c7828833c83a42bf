"""The fitted state, apart from the networks, that a Forecaster needs to build its features."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ..._utils.types import Array
from ..preprocessing.schema import EncodedColumns
from .cold_start import ColdStartModel
from .covariates import Covariates
from .event_estimation import EventEstimator
from .events import Event, combine_effects, compute_intensities, get_slopes
from .panel import UNKNOWN_SERIES_KEY, Panel, Roles
from .relative_covariates import SeriesMedians
from .seasonality import select_seasons
from .smoother import Smoother
from .time_grid import Calendar

RECENT_LAG_COUNT, SEASONAL_LAG_COUNT = 21, 6
# A season of at least this many steps gets one seasonal lag.
LONG_SEASON_LENGTH = 200


@dataclass
class SeriesEncoder:
    roles: Roles
    calendar: Calendar
    horizon: int
    seasons: list[int]  # one or two lengths in steps, in ascending order
    uses_paper_architecture: bool
    covariates: Covariates
    has_missing: bool  # whether the training target had missing values
    cold_start_model: ColdStartModel
    smoother: Smoother
    events: list[Event]
    series_medians: SeriesMedians  # of the future covariates
    omits_unscheduled: bool  # whether `predict` omits the phases at which a series has no values
    long_series_keys: Array  # the training series that had at least `min_history_length` steps
    max_trained_gap: float  # longer runs of missing values were rare in training
    value_count: int  # of the target, in `fit`

    @classmethod
    def fit(
        cls,
        panel: Panel,
        horizon: int,
        season: int | None,
        categorical: list[str],
        uses_paper_architecture: bool,
        loss: str,
    ) -> Self:
        value_count = len(panel.get_observed_values())
        covariates, seasons = Covariates.fit(panel, categorical), select_seasons(panel, season)
        attributes = covariates.encode_attributes(panel, covariates.encode_static(panel))
        series_keys, future = covariates.compute_series_keys(panel), _read_future(covariates, panel)
        medians = SeriesMedians.create_empty(covariates.future.relative_columns)
        medians = medians.extend(panel, series_keys, future.numbers)
        future = medians.append_ratios(panel, series_keys, future)
        estimator = EventEstimator(panel, future, series_keys, seasons[0])
        events = estimator.find_events(len(medians.column_indices))
        slopes = get_slopes(events, series_keys)[panel.series_indices]
        effects = combine_effects(events, compute_intensities(events, future), slopes)
        values = effects.remove_from(panel.values, -np.inf if (panel.values < 0).any() else 0)
        encoder = cls(
            panel.roles,
            panel.calendar,
            horizon,
            seasons,
            uses_paper_architecture,
            covariates,
            bool(np.isnan(values).any()),
            ColdStartModel.fit(values, panel.series_indices, attributes),
            Smoother(replaces_only_extremes=loss == "mse"),
            events,
            medians,
            omits_unscheduled=True,
            long_series_keys=np.zeros(0, np.int64),
            max_trained_gap=_compute_typical_max_gap(values, panel),
            value_count=value_count,
        )
        return encoder._add_long_series(panel, series_keys)

    @property
    def min_history_length(self) -> int:
        """The number of steps from which forecasts are about as accurate as from all of them."""
        short_seasons = [season for season in self.seasons if season < LONG_SEASON_LENGTH]
        return max(RECENT_LAG_COUNT, 2 * max(short_seasons, default=self.seasons[0]))

    def extend(self, panel: Panel) -> Self:
        """Returns a copy with the ids, categories and changed event effects of `panel`."""
        covariates = self.covariates.extend(panel)
        series_keys, future = covariates.compute_series_keys(panel), _read_future(covariates, panel)
        medians = self.series_medians.extend(panel, series_keys, future.numbers)
        future = medians.append_ratios(panel, series_keys, future)
        estimator = EventEstimator(panel, future, series_keys, self.seasons[0])
        events = estimator.update_events(self.events)
        encoder = replace(self, covariates=covariates, events=events, series_medians=medians)
        return encoder._add_long_series(panel, series_keys)

    def check_history_lengths(self, panel: Panel, min_length: int | None) -> None:
        """Raises ValueError if `panel` has too little of a series that was long in training."""
        min_length = self.min_history_length if min_length is None else min_length
        lengths = panel.history_ends - panel.bounds[:-1]
        is_truncated = lengths < min_length
        if is_truncated.any():
            is_truncated &= np.isin(
                self.covariates.compute_series_keys(panel), self.long_series_keys
            )
        if is_truncated.any():
            index = is_truncated.argmax()
            raise ValueError(
                f"the history has {lengths[index]} steps of {panel.format_series(index)}, which "
                f"was longer in training: pass at least its last {min_length} steps, or set "
                f"`min_history={lengths[index]}` to accept larger errors"
            )

    def _add_long_series(self, panel: Panel, series_keys: Array) -> Self:
        is_long = np.diff(panel.bounds) >= self.min_history_length
        new_keys = series_keys[is_long & (series_keys != UNKNOWN_SERIES_KEY)]
        return replace(self, long_series_keys=np.union1d(self.long_series_keys, new_keys))


def _compute_typical_max_gap(values: Array, panel: Panel) -> float:
    """Returns the 99th percentile of the number of missing steps directly before a value."""
    indices = np.flatnonzero(~np.isnan(values))
    gaps = (np.diff(indices) - 1)[np.diff(panel.series_indices[indices]) == 0]
    return float(np.quantile(gaps, 0.99)) if len(gaps) else 0.0


def _read_future(covariates: Covariates, panel: Panel) -> EncodedColumns:
    return covariates.future.read_grid(panel).take(slice(-1))
