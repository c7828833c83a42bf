"""The network inputs for forecasting a panel's grid indices from a number of steps earlier.

The network predicts the residual of an exponential-smoothing baseline, in units of that baseline's
expected error. This normalizes series of any level, scale and season.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..._utils.types import Array
from ..core.ensemble import CHUNK_ROW_COUNT
from ..preprocessing.category_masking import mask_rare_categories
from ..preprocessing.vocabulary import UNKNOWN
from .encoder import LONG_SEASON_LENGTH, RECENT_LAG_COUNT, SEASONAL_LAG_COUNT, SeriesEncoder
from .events import Effects, combine_effects, compute_intensities, get_slopes
from .panel import Panel

_RECENT_COVARIATE_LAG_COUNT, _SEASONAL_COVARIATE_LAG_COUNT = 7, 4
# After this many consecutive missing values, the lags end at the last observed value.
_MIN_SKIPPED_MISSING_STEPS = 7
_MAX_STEP_CARDINALITY = 64
# Added to the history in training. Exact values would let the network identify dates and series.
_HISTORY_NOISE_STD = 0.2
# Targets are clipped to the first. An outlier beyond the second is no real tail, and counts as 0.
_MAX_TARGET, _MAX_OUTLIER_TARGET = 30, 1000
# The error of a forecast includes at least this fraction of its drift.
_MIN_DRIFT_ERROR_FRACTION = 0.15
# An event that lowers the target leaves at least this much scale, so the network can correct it.
_MIN_SCALE_FACTOR = 0.25


class OutputScaling(NamedTuple):
    """Arrays of shape [row], or [row, event], that map network outputs to forecasts."""

    baseline: Array  # for a cold-start row, the level from the ColdStartModel
    scale: Array
    is_cold_start: Array
    floor: Array
    interval_factor: Array  # widens the intervals after a longer gap than those of training
    event_slopes: Array
    event_intensities: Array


class Batch(NamedTuple):
    """Network inputs of shape [row, feature], or [row, time, feature] for the LSTM."""

    cats: Array
    nums: Array
    scaling: OutputScaling


class FeatureSource(NamedTuple):
    """The origin of one network input."""

    column: str
    encoded_index: int  # its index in the codes or the numbers of the column's encoder


class _FeatureBlock(NamedTuple):
    """Adjacent network inputs, with their sources."""

    values: Array
    # Repeated along the last axis of `values`. If empty, the source is the target's history.
    sources: Sequence[FeatureSource] = ()
    # In a sequence, `sources` applies to the last time step, and the others count as history.
    is_last_step_only: bool = False
    is_noisy: bool = False  # noisy blocks come before all others


class _HistoryWindow(NamedTuple):
    """For each row, the readable grid indices: from `starts` to `origins`, inclusive."""

    origins: Array
    starts: Array
    scale: Array

    def get_lag_indices(self, anchors: Array, lags: Array) -> Array:
        """Returns `anchors - lags`, of shape [row, lag], with -1 outside the window."""
        indices = anchors[:, None] - lags
        indices[(indices < self.starts[:, None]) | (indices > self.origins[:, None])] = -1
        return indices

    def read_scaled(self, values: Array, indices: Array, center: Array) -> tuple[Array, Array]:
        """Returns `(values[indices] - center) / scale`, and the mask of its missing values."""
        scaled = values.take(indices)
        scaled -= center[:, None]
        scaled /= self.scale[:, None]
        scaled[indices < 0] = 0
        return scaled, np.isnan(scaled)


class FeatureBuilder:
    """Builds batches from one panel.

    Row i of a batch forecasts `grid_indices[i]` from the cutoff `steps_ahead[i]` steps before it.
    """

    def __init__(self, encoder: SeriesEncoder, panel: Panel) -> None:
        self.encoder, self.panel = encoder, panel
        seasons, covariates = encoder.seasons, encoder.covariates
        future = covariates.future.read_grid(panel, include_future=True)
        series_keys = covariates.compute_series_keys(panel)
        event_inputs = encoder.series_medians.append_ratios(
            panel, series_keys, future.take(slice(-1))
        )
        self._intensities = compute_intensities(encoder.events, event_inputs)
        self._slopes = get_slopes(encoder.events, series_keys)
        self._first_changes = panel.find_first_changes()
        slopes = self._get_event_slopes(panel.series_indices, np.arange(len(panel)))
        effects = combine_effects(encoder.events, self._intensities, slopes)
        self._event_free_values = effects.remove_from(panel.values, encoder.cold_start_model.floor)
        self.smoothing_states = encoder.smoother.compute_states(
            self._event_free_values, panel.bounds, seasons
        )
        self._history_values = self.smoothing_states["value"].copy()  # without outliers
        self._id_codes = covariates.encode_ids(panel)
        self._static = covariates.encode_static(panel)
        attributes = covariates.encode_attributes(panel, self._static)
        self._cold_start_levels = encoder.cold_start_model.predict_levels(attributes)
        self._future = covariates.future.encode_grid(panel, future)
        self._past = covariates.past.encode_grid(panel, covariates.past.read_grid(panel))
        self._calendar_rows, self._calendar, cardinalities = covariates.encode_calendar(panel)
        self._mask_rates = covariates.compute_mask_rates()
        step_cardinality = min(encoder.horizon, _MAX_STEP_CARDINALITY)
        self.cardinalities = [*map(len, self._mask_rates), *cardinalities, step_cardinality]
        self._noise_buffer = np.empty(0, np.float32)

        source_columns = {
            "id": (encoder.roles.ids, []),
            "static": covariates.static.get_source_columns(),
            "future": covariates.future.get_source_columns(),
            "past": covariates.past.get_source_columns(),
            "calendar": tuple([encoder.roles.time] * array.shape[1] for array in self._calendar),
        }
        self._code_sources, self._numeric_sources = {}, {}
        for role, (code_columns, numeric_columns) in source_columns.items():
            self._code_sources[role] = _enumerate_sources(code_columns)
            self._numeric_sources[role] = _enumerate_sources(numeric_columns)

    def build_batch(
        self,
        grid_indices: Array,
        steps_ahead: Array,
        rng: np.random.Generator | None = None,
        force_cold_start: Array | bool = False,
    ) -> Batch:
        """Returns the network inputs and the output scaling.

        Args:
            grid_indices: [row], the grid indices to forecast.
            steps_ahead: [row], each forecast's distance from its cutoff.
            rng: in training, the generator for category masking and history noise.
            force_cold_start: [row], the rows that get no history.
        """
        code_blocks, numeric_blocks, scaling = self._build_blocks(
            grid_indices, steps_ahead, force_cold_start
        )
        cats = np.hstack([block.values for block in code_blocks])
        nums = np.concatenate([block.values for block in numeric_blocks], -1, dtype=np.float32)
        if rng is not None:
            maskable = cats[:, : len(self._mask_rates)]
            maskable[:] = mask_rare_categories(maskable, self._mask_rates, rng)
            noisy_width = sum(block.values.shape[-1] for block in numeric_blocks if block.is_noisy)
            if noisy_width:
                noisy = nums[:, :noisy_width]
                noisy += self._sample_noise(noisy.size, rng).reshape(noisy.shape)
        if self.encoder.uses_paper_architecture:
            cats = cats[:, None].repeat(nums.shape[1], 1)
        return Batch(cats, nums, scaling)

    def iterate_batches(self, grid_indices: Array, steps_ahead: Array) -> Iterator[Batch]:
        """Yields at least one batch, each of at most CHUNK_ROW_COUNT rows."""
        for start in range(0, max(len(grid_indices), 1), CHUNK_ROW_COUNT):
            chunk = slice(start, start + CHUNK_ROW_COUNT)
            yield self.build_batch(grid_indices[chunk], steps_ahead[chunk])

    def get_feature_sources(self) -> tuple[list[FeatureSource], list[FeatureSource]]:
        """Returns the source of each element of a flattened row of `cats`, and of `nums`.

        The lags of future covariates count as the target's history, which they account for.
        """
        code_blocks, numeric_blocks, _ = self._build_blocks(np.array([0]), np.array([1]), False)
        history_source = FeatureSource(self.encoder.roles.target, 0)
        time_step_count = 1
        if self.encoder.uses_paper_architecture:
            time_step_count = numeric_blocks[0].values.shape[1]

        def expand_sources(blocks: list[_FeatureBlock]) -> list[FeatureSource]:
            sources = []
            for time_step in range(1, time_step_count + 1):
                for block in blocks:
                    is_history = block.is_last_step_only and time_step < time_step_count
                    pattern = [history_source] if is_history or not block.sources else block.sources
                    sources += list(pattern) * (block.values.shape[-1] // len(pattern))
            return sources

        return expand_sources(code_blocks), expand_sources(numeric_blocks)

    def encode_targets(self, scaling: OutputScaling, grid_indices: Array) -> Array:
        """Returns the values at `grid_indices` as network targets, of shape [row, 1]."""
        _, baseline, scale = self._apply_events(scaling)
        residuals: Array = self.panel.values[grid_indices] - baseline
        targets = residuals / np.where(scale > 0, scale, np.inf)
        corrections = self._history_values[grid_indices] - self._event_free_values[grid_indices]
        is_outlier = np.abs(corrections) > 0
        targets[is_outlier & (np.abs(targets) > _MAX_OUTLIER_TARGET)] = 0
        z_scores = self.encoder.cold_start_model.standardize(
            self._event_free_values[grid_indices], scaling.baseline
        )
        targets[scaling.is_cold_start] = np.nan_to_num(z_scores[scaling.is_cold_start])
        return targets.clip(-_MAX_TARGET, _MAX_TARGET).astype(np.float32)[:, None]

    def decode_outputs(
        self, scaling: OutputScaling, outputs: Array, has_quantiles: bool = False
    ) -> Array:
        """Inverts `encode_targets`, for `outputs` of shape [row, output].

        With `has_quantiles`, the outputs after the first are its quantiles.
        """
        effects, baseline, scale = self._apply_events(scaling)
        forecasts, is_cold_start = baseline + scale * outputs.T, scaling.is_cold_start
        if has_quantiles:
            spreads: Array = forecasts - forecasts[0]
            forecasts += (scaling.interval_factor - 1) * spreads
        cold_start_values = np.zeros_like(outputs)
        cold_start_values[is_cold_start] = self.encoder.cold_start_model.unstandardize(
            outputs[is_cold_start], scaling.baseline[is_cold_start, None]
        )
        forecasts = np.where(is_cold_start, effects.apply_to(cold_start_values.T), forecasts)
        # An event may lower a counter's increments, so only a floor of 0 applies during one.
        has_event = (scaling.event_intensities != 0).any(1)
        floors = np.where(has_event, scaling.floor.clip(max=0), scaling.floor)
        return np.maximum(forecasts, floors).T

    def compute_error_scales(self, scaling: OutputScaling) -> Array:
        """Returns the target's change for a unit output. It is 0 in closures and cold starts."""
        return self._apply_events(scaling)[2]

    def _apply_events(self, scaling: OutputScaling) -> tuple[Effects, Array, Array]:
        """Returns the effects of the rows' events, and the baseline and the scale with them."""
        effects = combine_effects(
            self.encoder.events, scaling.event_intensities, scaling.event_slopes
        )
        scale_factors = np.where(effects.factors > 0, effects.factors.clip(_MIN_SCALE_FACTOR), 0)
        return effects, effects.apply_to(scaling.baseline), scaling.scale * scale_factors

    def compute_naive_forecasts(self, grid_indices: Array, steps_ahead: Array) -> Array:
        """Returns the seasonal naive forecasts.

        Where that value is missing, uses the last observed value, or else the cold-start level.
        """
        panel, origins = self.panel, grid_indices - steps_ahead
        levels = self._cold_start_levels[panel.series_indices[grid_indices]]
        forecasts = self.encoder.cold_start_model.unstandardize(np.zeros(1), levels)
        observed_indices = np.where(np.isnan(panel.values), -1, np.arange(len(panel)))
        last_observed = np.maximum.accumulate(observed_indices)
        latest_indices = np.where(origins < 0, -1, last_observed[origins.clip(0)])
        seasonal_indices = _find_latest_in_phase(grid_indices, origins, self.encoder.seasons[0])
        for indices in (latest_indices, seasonal_indices):
            values = panel.values[indices.clip(0)]
            is_observed = (indices >= panel.get_series_starts(grid_indices)) & ~np.isnan(values)
            forecasts[is_observed] = values[is_observed]
        return forecasts

    def _build_blocks(
        self, grid_indices: Array, steps_ahead: Array, force_cold_start: Array | bool
    ) -> tuple[list[_FeatureBlock], list[_FeatureBlock], OutputScaling]:
        """Returns the categorical blocks, the numeric blocks and the output scaling."""
        encoder, series_indices = self.encoder, self.panel.series_indices[grid_indices]
        origins, series_starts = grid_indices - steps_ahead, self.panel.bounds[series_indices]
        missing_steps = self.smoothing_states["missing_step_count"][origins.clip(0)].astype(
            np.int64
        )
        skips_missing = (missing_steps >= _MIN_SKIPPED_MISSING_STEPS) & (origins >= series_starts)
        origins = origins - np.where(skips_missing, missing_steps, 0)
        state = self.smoothing_states.take(origins, mode="clip")
        is_cold_start: Array = np.isnan(state["level"])
        is_cold_start |= origins < series_starts
        is_cold_start |= force_cold_start
        state[is_cold_start] = 0
        series_starts = series_starts + state["discarded_step_count"].astype(np.int64)

        patterns = self._get_seasonal_patterns(grid_indices, origins, series_starts)
        patterns = patterns * state["size"][:, None]
        steps_since_observed = grid_indices - origins + state["missing_step_count"]
        drift = state["drifts"][:, -1] * steps_since_observed
        # The network cannot extrapolate to a longer gap, so only the baseline and intervals do.
        trained_steps = np.minimum(steps_since_observed, steps_ahead + encoder.max_trained_gap)
        error_growth = _compute_error_growth(state, trained_steps)
        correction = state["drift_fraction"] * drift + state["strength"] * patterns[:, 0]
        if encoder.uses_paper_architecture:
            correction = 0
        baseline = state["level"] + state["error"] * correction
        scale = state["error"] * error_growth
        drift_per_step: Array = state["drift_fraction"] * state["drifts"][:, -1]
        gap_drift = drift_per_step * (steps_since_observed - trained_steps)
        trained_baseline = baseline - state["error"] * gap_drift
        window = _HistoryWindow(
            origins,
            starts=np.where(is_cold_start, origins + 1, series_starts),
            scale=np.where(scale > 0, scale, np.inf),
        )

        calendar = self._calendar_rows[grid_indices]
        code_sources, numeric_sources = self._code_sources, self._numeric_sources
        id_codes = np.where(is_cold_start[:, None], UNKNOWN, self._id_codes.take(series_indices, 0))
        past_codes = self._past.codes.take(np.where(is_cold_start, -1, origins), 0)
        step_indices: Array = steps_ahead - 1
        step_codes = step_indices * self.cardinalities[-1] // encoder.horizon
        horizon_fractions: Array = steps_ahead / encoder.horizon
        step_features: list[Array] = [2 * horizon_fractions - 1, 3 * is_cold_start]
        code_blocks = [
            _FeatureBlock(id_codes, code_sources["id"]),
            _FeatureBlock(self._static.codes.take(series_indices, 0), code_sources["static"]),
            _FeatureBlock(self._future.codes.take(grid_indices, 0), code_sources["future"]),
            _FeatureBlock(past_codes, code_sources["past"]),
            _FeatureBlock(self._calendar.codes.take(calendar, 0), code_sources["calendar"]),
            _FeatureBlock(step_codes.astype(np.int32)[:, None]),
        ]
        context_blocks = [
            _FeatureBlock(self._static.numbers.take(series_indices, 0), numeric_sources["static"]),
            _FeatureBlock(self._calendar.numbers.take(calendar, 0), numeric_sources["calendar"]),
            _FeatureBlock(np.stack(step_features, 1)),
        ]
        if encoder.uses_paper_architecture:
            blocks = self._build_sequence_blocks(window, grid_indices, state, context_blocks)
        else:
            blocks = self._build_lag_blocks(
                window, grid_indices, state, trained_baseline, patterns, trained_steps, error_growth
            )
            blocks += context_blocks
        scaling = OutputScaling(
            np.where(is_cold_start, self._cold_start_levels[series_indices], baseline),
            scale,
            is_cold_start,
            np.where(is_cold_start, encoder.cold_start_model.floor, state["floor"]),
            _compute_error_growth(state, steps_since_observed) / error_growth,
            self._get_event_slopes(
                series_indices, np.where(is_cold_start, len(self.panel), origins)
            ),
            self._intensities[grid_indices],
        )
        return code_blocks, blocks, scaling

    def _get_event_slopes(self, series_indices: Array, origins: Array) -> Array:
        """Returns shape [row, event]. Only closures affect a series that has been constant."""
        is_closure = np.array(
            [event.effect_type == "closure" for event in self.encoder.events], bool
        )
        has_changed = origins >= self._first_changes[series_indices]
        return self._slopes[series_indices] * (has_changed[:, None] | is_closure)

    def _get_seasonal_patterns(
        self, grid_indices: Array, origins: Array, series_starts: Array
    ) -> Array:
        season = self.encoder.seasons[0]
        # The smoother uses a centered window, so it stores a phase's pattern half a season later.
        indices = _find_latest_in_phase(grid_indices + season // 2, origins, season)
        patterns = self.smoothing_states["patterns"][indices.clip(0)]
        return patterns * (indices >= series_starts)[:, None]

    def _build_lag_blocks(
        self,
        window: _HistoryWindow,
        grid_indices: Array,
        state: Array,
        baseline: Array,
        patterns: Array,
        step_counts: Array,
        error_growth: Array,
    ) -> list[_FeatureBlock]:
        """Returns the feedforward network's history and covariate lags, of shape [row, feature]."""
        origins, target_values = window.origins, self._history_values
        recent_indices = window.get_lag_indices(origins, np.arange(RECENT_LAG_COUNT))
        target_lags = [window.read_scaled(target_values, recent_indices, state["level"])]
        components: list[Array] = [
            state["levels"],
            state["drifts"] * step_counts[:, None],
            patterns,
            patterns * state["strength"][:, None],
        ]
        smoothed = [np.hstack(components) / error_growth[:, None]]
        covariate_indices = [recent_indices[:, :_RECENT_COVARIATE_LAG_COUNT]]
        for season_index, season in enumerate(self.encoder.seasons):
            anchors = _find_latest_in_phase(grid_indices, origins, season)
            lag_count = SEASONAL_LAG_COUNT if season < LONG_SEASON_LENGTH else 1
            # The two neighbors of the anchor, then the anchor and its seasonal lags.
            lags = np.array([1, -1, *range(0, lag_count * season, season)])
            lag_indices = window.get_lag_indices(anchors, lags)
            target_lags.append(window.read_scaled(target_values, lag_indices, baseline))
            in_phase_indices = lag_indices[:, 2:]
            covariate_indices.append(in_phase_indices[:, :_SEASONAL_COVARIATE_LAG_COUNT])
            anchor_state = self.smoothing_states.take(in_phase_indices[:, 0])
            means = anchor_state["phase_means"][:, season_index] * anchor_state["error"][:, None]
            means = means + anchor_state["level"][:, None]
            scaled_means = (means - baseline[:, None]) / window.scale[:, None]
            anchor_features = np.column_stack([scaled_means, anchor_state["residual"]])
            smoothed.append(np.where(in_phase_indices[:, :1] < 0, 0, anchor_features))
        scaled_lags, missing_masks = zip(*target_lags, strict=True)
        history = np.hstack([*scaled_lags, *smoothed], dtype=np.float32)
        statistics = [state["summary_features"], 2 * state["strength"] - 1, 2 * state["gain"] - 1]

        has_previous = grid_indices > self.panel.get_series_starts(grid_indices)
        previous_indices = np.where(has_previous, grid_indices - 1, -1)
        # The shortest lag that is known at every step of the horizon.
        horizon_indices = window.get_lag_indices(grid_indices, np.array([self.encoder.horizon]))
        past_indices = np.hstack([covariate_indices[0], horizon_indices])
        future_indices = np.column_stack([*covariate_indices, previous_indices])
        return [
            _FeatureBlock(_soft_clip(history), is_noisy=True),
            _FeatureBlock(np.column_stack(statistics), is_noisy=True),
            *(_FeatureBlock(mask) for mask in missing_masks if self.encoder.has_missing),
            _FeatureBlock(
                _gather_flat(self._past.numbers, past_indices), self._numeric_sources["past"]
            ),
            _FeatureBlock(_gather_flat(self._future.numbers, future_indices)),
            _FeatureBlock(
                self._future.numbers.take(grid_indices, 0), self._numeric_sources["future"]
            ),
        ]

    def _build_sequence_blocks(
        self,
        window: _HistoryWindow,
        grid_indices: Array,
        state: Array,
        context_blocks: list[_FeatureBlock],
    ) -> list[_FeatureBlock]:
        """Returns the LSTM's blocks, of shape [row, time, feature].

        Future covariates are shifted, so that the last time step has those of the forecast time.
        """
        length = int(np.clip(2 * self.encoder.seasons[0], 28, 168))
        indices = window.get_lag_indices(window.origins, np.arange(length)[::-1])
        shifts = grid_indices - window.origins
        shifted_indices: Array = indices + shifts[:, None]
        shifted_indices[indices < 0] = -1
        shifted_indices[:, -1] = grid_indices
        values, missing_mask = window.read_scaled(self._history_values, indices, state["level"])
        return [
            _FeatureBlock(_soft_clip(values)[..., None]),
            _FeatureBlock(missing_mask[..., None]),
            _FeatureBlock(self._past.numbers.take(indices, 0), self._numeric_sources["past"]),
            _FeatureBlock(
                self._future.numbers.take(shifted_indices, 0),
                self._numeric_sources["future"],
                is_last_step_only=True,
            ),
            *(
                _FeatureBlock(block.values[:, None].repeat(length, 1), block.sources)
                for block in context_blocks
            ),
        ]

    def _sample_noise(self, size: int, rng: np.random.Generator) -> Array:
        """Returns a random slice of a buffer: new samples would cost as much as the features."""
        if len(self._noise_buffer) < 2 * size:
            samples = np.random.default_rng(0).standard_normal(2 * size, np.float32)
            self._noise_buffer = _HISTORY_NOISE_STD * samples
        return self._noise_buffer[rng.integers(size) :][:size]


def _compute_error_growth(state: Array, step_counts: Array) -> Array:
    """Returns the expected error `step_counts` after the last value, in one-step errors."""
    drift_error_fraction = np.maximum(1 - state["drift_fraction"], _MIN_DRIFT_ERROR_FRACTION)
    drift_error = drift_error_fraction * (state["drifts"][:, -1] * step_counts)
    squared_gain: Array = state["gain"] ** 2
    level_variance: Array = (step_counts - 1) * squared_gain
    drift_variance: Array = drift_error**2
    variance: Array = 1 + level_variance + drift_variance
    return np.sqrt(variance)


def _enumerate_sources(columns: list[str]) -> list[FeatureSource]:
    return [FeatureSource(column, index) for index, column in enumerate(columns)]


def _find_latest_in_phase(grid_indices: Array, origins: Array, season: int) -> Array:
    """Returns the last index up to `origins` that is congruent to `grid_indices` mod `season`."""
    lags: Array = (origins - grid_indices) % season
    return origins - lags


def _gather_flat(table: Array, indices: Array) -> Array:
    """Returns `table[indices]`, reshaped from [row, lag, column] to [row, lag * column]."""
    return table.take(indices, 0).reshape(len(indices), indices.shape[1] * table.shape[1])


def _soft_clip(values: Array) -> Array:
    """Computes x / (x^2 + 16)^(1/4) in place: linear near 0, a square root beyond, 0 for NaN."""
    np.clip(values, -1e6, 1e6, out=values)
    divisor = np.square(values)
    divisor += 16
    values /= np.sqrt(np.sqrt(divisor, out=divisor), out=divisor)
    values[np.isnan(values)] = 0
    return values
