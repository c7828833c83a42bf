"""Finds the events of a panel, by comparing their rows with the nearest rows without them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from ..._utils.types import Array
from ..preprocessing.schema import EncodedColumns
from ..preprocessing.vocabulary import UNKNOWN
from .events import Event, combine_effects
from .panel import UNKNOWN_SERIES_KEY, Panel
from .spike_thresholds import find_spikes, generate_threshold_events

_MAX_CATEGORIES_PER_COLUMN, _MAX_EVENT_COUNT = 40, 32
_MAX_EVENT_ROW_COUNT, _MAX_NOISE_ROW_COUNT = 50_000, 2000
_MIN_ROW_COUNT = 2
# With more frequent discounts, the median of some series would be the discounted price.
_MAX_RATIO_EVENT_FRACTION = 1 / 3
# A reference value is at most this many seasons away or, in another phase, this many steps.
_MAX_REFERENCE_SEASONS, _MAX_REFERENCE_STEPS = 3, 14
# In units of the mean absolute noise. It is about four standard errors of a median.
_SIGNIFICANCE_THRESHOLD = 6
# An event must reduce the error in its rows to this fraction. Smaller effects are the network's.
_MAX_ERROR_RATIO = 0.6
# Errors are capped at this quantile, so that outliers do not determine their mean.
_ERROR_CAP_QUANTILE = 0.97
_MIN_CLOSURE_ZERO_FRACTION, _MAX_CLOSURE_P_VALUE = 0.995, 2e-3
_TEMPLATE = Event(True, 0, 0, None, "closure", -1.0, np.zeros(0, np.int64), np.zeros(0))


class EventEstimator:
    """Estimates events one at a time, each from the values without the previous events.

    Args:
        panel: the training panel.
        covariates: the future covariates at each grid index, with their ratios appended.
        series_keys: [series], the key of each series.
        season: the shortest season length.
    """

    def __init__(
        self, panel: Panel, covariates: EncodedColumns, series_keys: Array, season: int
    ) -> None:
        self._panel, self._covariates = panel, covariates
        self._series_keys, self._season = series_keys, season
        self._values = panel.values
        self._magnitudes = self._average_by_series(np.abs(panel.values))

    def find_events(self, ratio_count: int) -> list[Event]:
        """Returns the closures, then the other events in descending order of importance.

        The last `ratio_count` numbers of the covariates are ratios to a series' median.
        """
        events: list[Event] = []
        closures: list[Event] = []
        candidates: list[Event] = []
        for event in self._generate_candidates(ratio_count):
            (closures if event.effect_type == "closure" else candidates).append(event)
        # The largest comes first, so a holiday is no closure if `open` already accounts for it.
        closures = [closure for closure in closures if self._is_closure(closure)]
        closures.sort(key=lambda event: -event.compute_intensities(self._covariates).sum())
        for closure in closures:
            if self._is_closure(closure):
                events.append(self._remove_event(closure))
        candidates += self._generate_threshold_candidates()
        while candidates and len(events) < _MAX_EVENT_COUNT:
            estimates = filter(None, map(self._estimate_effect, candidates))
            candidates = [event for _, event in sorted(estimates, key=lambda pair: pair[0])]
            if candidates:
                events.append(self._remove_event(candidates.pop()))
        return events

    def update_events(self, events: list[Event]) -> list[Event]:
        """Returns `events`, with new slopes where this panel contradicts theirs."""
        updated_events = []
        for event in events:
            estimate = None if event.effect_type == "closure" else self._fit_slopes(event)
            updated_events.append(self._remove_event(estimate[1] if estimate else event))
        return updated_events

    def _generate_candidates(self, ratio_count: int) -> Iterator[Event]:
        is_observed = ~np.isnan(self._values)
        for index, codes in enumerate(self._covariates.codes.T):
            counts = np.bincount(codes[is_observed])
            ranked_codes = np.argsort(-counts, kind="stable")[:_MAX_CATEGORIES_PER_COLUMN]
            for code in ranked_codes[ranked_codes != UNKNOWN].tolist():
                event = replace(_TEMPLATE, column_index=index, value=code)
                yield event
                if code != ranked_codes[0]:
                    yield replace(event, effect_type="factor")
        for index, numbers in enumerate(self._covariates.numbers.T):
            numbers = numbers[is_observed & np.isfinite(numbers)]
            if not len(numbers):
                continue
            event = replace(_TEMPLATE, is_categorical=False, column_index=index)
            for value in sorted({0.0, 1.0, float(numbers.min()), float(numbers.max())}):
                yield replace(event, value=value)
            mode = float(np.quantile(numbers, 0.5, method="lower"))
            deviations = numbers[numbers != mode] - mode
            is_ratio = index >= self._covariates.numbers.shape[1] - ratio_count
            max_fraction = _MAX_RATIO_EVENT_FRACTION if is_ratio else 0.5
            if 0 < len(deviations) <= max_fraction * len(numbers):
                # These quantiles exclude the extreme values, which may be outliers.
                lower = min(float(np.quantile(deviations, 0.02, method="higher")), 0.0)
                upper = max(float(np.quantile(deviations, 0.98, method="lower")), 0.0)
                yield replace(
                    event, value=mode, deviation_range=[lower, upper], effect_type="factor"
                )

    def _generate_threshold_candidates(self) -> Iterator[Event]:
        columns = {
            index: numbers
            for index, numbers in enumerate(self._covariates.numbers.T)
            if pd.Series(numbers).nunique() > 2
        }
        if not columns:
            return
        rows = np.flatnonzero(~np.isnan(self._values))
        before, after = (
            self._find_nearest(self._values, rows, stride, _MAX_REFERENCE_SEASONS)[0]
            for stride in (-self._season, self._season)
        )
        is_spike = find_spikes(self._values[rows], before, after, self._panel.series_indices[rows])
        for index, numbers in columns.items():
            event = replace(
                _TEMPLATE, is_categorical=False, column_index=index, effect_type="factor"
            )
            is_finite = np.isfinite(numbers[rows])
            yield from generate_threshold_events(
                event, numbers[rows[is_finite]], is_spike[is_finite]
            )

    def _remove_event(self, event: Event) -> Event:
        intensities = event.compute_intensities(self._covariates)
        slopes = event.get_slopes(self._series_keys)[self._panel.series_indices]
        effects = combine_effects([event], intensities[:, None], slopes[:, None])
        self._values = effects.remove_from(self._values, -np.inf)
        return event

    def _is_closure(self, event: Event) -> bool:
        """Whether the target is 0 in the event's rows, which the other rows make improbable."""
        is_event = (event.compute_intensities(self._covariates) != 0) & ~np.isnan(self._values)
        if not is_event.any() or np.mean(self._values[is_event] == 0) < _MIN_CLOSURE_ZERO_FRACTION:
            return False
        is_excluded = is_event | np.isnan(self._values)
        is_nonzero = np.where(is_excluded, np.nan, self._values != 0)
        zero_rates = 1 - self._average_by_series(is_nonzero).clip(max=0.9)
        log_p_value = np.log(zero_rates)[self._panel.series_indices[is_event]].sum()
        return bool(log_p_value < np.log(_MAX_CLOSURE_P_VALUE))

    def _estimate_effect(self, event: Event) -> tuple[float, Event] | None:
        """Returns the better of a factor and an offset, with its error reduction."""
        event = replace(event, slope=0.0, series_keys=np.zeros(0, np.int64))
        return self._fit_slopes(event, ("factor", "offset"))

    def _fit_slopes(
        self, event: Event, effect_types: tuple[str, ...] = ()
    ) -> tuple[float, Event] | None:
        """Returns the error reduction and `event` with new slopes, or None if they gain little."""
        intensities = event.compute_intensities(self._covariates)
        event_free_values = np.where(intensities == 0, self._values, np.nan)
        rows, references = self._find_references(
            event_free_values, intensities != 0, _MAX_EVENT_ROW_COUNT
        )
        noise_rows, noise_references = self._find_references(
            event_free_values, intensities == 0, _MAX_NOISE_ROW_COUNT
        )
        if min(len(rows), len(noise_rows)) < _MIN_ROW_COUNT:
            return None
        series_indices = self._panel.series_indices[rows]
        keys, magnitudes = self._series_keys[series_indices], self._magnitudes[series_indices]
        noise_magnitudes = self._magnitudes[self._panel.series_indices[noise_rows]]
        noise = _compute_capped_mean(
            (self._values[noise_rows] - noise_references) / noise_magnitudes
        )
        deviations, positions = self._values[rows] - references, self._panel.get_positions(rows)

        best_estimate = None
        for effect_type in effect_types or (event.effect_type,):
            regressors = intensities[rows]
            if effect_type == "factor":
                if np.mean(np.r_[references, noise_references] > 0) < 0.75:
                    continue
                regressors = regressors * references
            with np.errstate(divide="ignore", invalid="ignore"):
                samples = pd.DataFrame(
                    {
                        "key": keys,
                        "position": positions,
                        "slope": deviations / regressors,
                        "noise": noise * magnitudes / np.abs(regressors),
                    }
                )
            estimate = _select_slopes(
                replace(event, effect_type=effect_type), samples[regressors != 0]
            )
            previous_errors, errors = (
                (deviations - regressors * candidate.get_slopes(keys)) / magnitudes
                for candidate in (event, estimate)
            )
            previous_error = _compute_capped_mean(previous_errors)
            error = _compute_capped_mean(errors, previous_errors)
            reduction = (previous_error - error) * len(rows)
            # A factor is preferred, because it also applies at other levels.
            is_best = best_estimate is None or reduction > 1.1 * best_estimate[0]
            if error < _MAX_ERROR_RATIO * previous_error and is_best:
                best_estimate = reduction, estimate
        return best_estimate

    def _find_references(
        self, event_free_values: Array, row_mask: Array, max_row_count: int
    ) -> tuple[Array, Array]:
        """Returns grid indices from `row_mask`, and the interpolated event-free values there."""
        is_observed = ~np.isnan(self._values)
        rows = np.flatnonzero(row_mask & is_observed)
        rows = rows[self._magnitudes[self._panel.series_indices[rows]] > 0]
        if len(rows) > max_row_count:
            rows = np.random.default_rng(0).choice(rows, max_row_count, replace=False)
        references = np.full(len(rows), np.nan)
        for stride, count in ((self._season, _MAX_REFERENCE_SEASONS), (1, _MAX_REFERENCE_STEPS)):
            is_pending = np.isnan(references)
            (before, distances_before), (after, distances_after) = (
                self._find_nearest(event_free_values, rows[is_pending], direction * stride, count)
                for direction in (-1, 1)
            )
            weights = distances_before / (distances_before + distances_after)
            changes: Array = after - before
            references[is_pending] = before + weights * changes
        return rows[~np.isnan(references)], references[~np.isnan(references)]

    def _find_nearest(
        self, values: Array, rows: Array, stride: int, count: int
    ) -> tuple[Array, Array]:
        """Returns the first value within `count` strides of each row, or NaN, and its distance."""
        series_indices = self._panel.series_indices[rows]
        starts, ends = self._panel.bounds[series_indices], self._panel.bounds[series_indices + 1]
        nearest, distances = np.full(len(rows), np.nan), np.ones(len(rows))
        for distance in range(1, count + 1):
            indices = rows + distance * stride
            is_in_series = (indices >= starts) & (indices < ends)
            is_pending = np.isnan(nearest) & is_in_series
            nearest[is_pending], distances[is_pending] = values[indices[is_pending]], distance
        return nearest, distances

    def _average_by_series(self, values: Array) -> Array:
        """Ignores NaN. A series with no other value gets 0."""
        is_present, starts = ~np.isnan(values), self._panel.bounds[:-1]
        sums = np.add.reduceat(np.where(is_present, values, 0), starts)
        return sums / np.add.reduceat(is_present, starts, dtype=int).clip(1)


def _compute_capped_mean(errors: Array, cap_errors: Array | None = None) -> float:
    """Returns the mean of |errors|, capped at a quantile of |cap_errors|, by default their own."""
    cap_errors = errors if cap_errors is None else cap_errors
    cap = np.quantile(np.abs(cap_errors), _ERROR_CAP_QUANTILE, method="lower")
    magnitudes: Array = np.abs(errors)
    return float(magnitudes.clip(max=float(cap)).mean())


def _select_slopes(event: Event, samples: pd.DataFrame) -> Event:
    """Returns `event` with the median slopes of `samples`, where they differ significantly.

    Each sample is one row's series key, position, slope, and the noise of that slope.
    """

    def summarize_groups(groups: Array, prior_slopes: Array | float) -> pd.DataFrame:
        grouped = samples.assign(change=samples["slope"] - prior_slopes).groupby(groups)
        summary = grouped[["slope", "noise"]].median()
        # Rows of the same time have correlated noise, so they count once.
        counts = grouped["position"].nunique()
        # Of two middle values, the smaller must be significant: the other may be an outlier.
        lower, upper = (grouped["change"].quantile(0.5, side) for side in ("lower", "higher"))
        change = np.maximum(lower, -upper)
        is_significant = change * np.sqrt(counts) > _SIGNIFICANCE_THRESHOLD * summary["noise"]
        return summary.loc[is_significant & (counts >= _MIN_ROW_COUNT), "slope"]

    keys = samples["key"].to_numpy()
    common_slopes = summarize_groups(np.zeros(len(samples)), event.get_slopes(keys))
    if len(common_slopes):
        event = replace(event, slope=float(common_slopes.iloc[0]))
    slopes = summarize_groups(keys, event.get_slopes(keys)).drop(
        UNKNOWN_SERIES_KEY, errors="ignore"
    )
    previous_slopes = pd.Series(event.get_slopes(event.series_keys), event.series_keys)
    slopes = slopes.combine_first(previous_slopes).sort_index() if len(previous_slopes) else slopes
    return replace(
        event, series_keys=slopes.index.to_numpy(np.int64), series_slopes=slopes.to_numpy(float)
    )
