"""The adapter of a Forecaster, which explains rolling forecasts.

An id, static or past column is the source of all its inputs, and a future column of its value at
the forecast time. The time column is the source of the calendar features. All other inputs belong
to the target: the series' history, with the lags of the future columns.
"""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from ..._utils.types import Array
from ..core.scores import Scores
from ..core.types import DataFrameLike
from ..forecasting.covariates import collect_static_values
from ..forecasting.encoder import SeriesEncoder
from ..forecasting.features import Batch, OutputScaling
from ..forecasting.reference import (
    SCALING_FIELD_COUNT,
    flatten_batch,
    get_flat_sources,
    summarize_panel,
)
from ..forecasting.time_column import TimeLike, convert_time_column, read_times
from ..preprocessing.dataframes import require_columns
from ..preprocessing.schema import EncodedColumns
from .adapter import ModelAdapter, convert_columns
from .protocols import ExplainableForecaster

# The default start leaves this fraction of the times, but at most about this many rows.
_SCORED_FRACTION, _MAX_SCORED_ROW_COUNT = 0.2, 60_000


class ForecastAdapter(ModelAdapter):
    model: ExplainableForecaster
    loss_name = "MAE"

    def __init__(
        self,
        model: ExplainableForecaster,
        data: DataFrameLike,
        start: TimeLike | None,
        sample_size: int,
        rng: np.random.Generator,
    ) -> None:
        self.model, self._covariates = model, model.encoder_.covariates
        roles = model.encoder_.roles
        frame = model.prepare_table(data)
        require_columns(frame, roles.columns)
        frame = convert_time_column(frame, roles.time, model.encoder_.calendar)
        start = _choose_start(model.encoder_, frame) if start is None else start
        start_text = str(start).removesuffix(" 00:00:00")
        forecasts = model.create_rolling_forecasts(frame, start)
        features, panel = forecasts.features, forecasts.features.panel
        is_observed = ~np.isnan(panel.values[forecasts.grid_indices])
        if not is_observed.any():
            raise ValueError(f"the data has no value of {roles.target!r} from {start_text} on")
        grid_indices = forecasts.grid_indices[is_observed]
        steps_ahead = forecasts.steps_ahead[is_observed]
        self._forecast_set = replace(forecasts, grid_indices=grid_indices, steps_ahead=steps_ahead)

        self.data_description = f"{len(grid_indices):,} forecasts from {start_text} on"
        self.output_name = f"forecast of {roles.target}"
        self.column_note = (
            f"{roles.target} stands for the series' history, and {roles.time} the calendar."
        )
        self.columns, self.id_columns = roles.columns, roles.ids
        column_types = model.get_column_types()
        settable_columns = [*roles.ids, *roles.static, *roles.future, *roles.past]
        self.column_types = {name: column_types[name] for name in settable_columns}

        sampled = rng.permutation(len(grid_indices))[:sample_size]
        grid_indices, steps_ahead = grid_indices[sampled], steps_ahead[sampled]
        batch = features.build_batch(grid_indices, steps_ahead)
        self._cats_shape, self._nums_shape = batch.cats.shape[1:], batch.nums.shape[1:]
        self.encoded_sample, self.targets = flatten_batch(batch), panel.values[grid_indices]
        # A format-1 file holds nothing about the histories, so all of the data stands in for them.
        self.reference = model.reference_ or summarize_panel(forecasts)
        self.schemas = [encoder.schema for encoder in self._covariates.encoders]
        covariates = self._gather_covariates(grid_indices, steps_ahead)
        self.sample = convert_columns(covariates, self.column_types, self.schemas)
        self.sample.insert(len(roles.ids), roles.time, panel.get_times(grid_indices))

        code_sources, numeric_sources = self._sources = get_flat_sources(features)
        get_column_indices = pd.Index(self.columns).get_indexer
        self.source_columns = (
            get_column_indices([source.column for source in code_sources]),
            get_column_indices([source.column for source in numeric_sources]),
        )

    def predict(self, inputs: EncodedColumns) -> Array:
        row_count = len(inputs.codes)
        event_count = len(self.model.encoder_.events)
        boundaries = np.cumsum([math.prod(self._nums_shape), SCALING_FIELD_COUNT, event_count])
        numbers, scaling_columns, slopes, intensities = np.split(inputs.numbers, boundaries, 1)
        baseline, scale, is_cold_start, floor, interval_factor = scaling_columns.T
        batch = Batch(
            inputs.codes.reshape(row_count, *self._cats_shape),
            numbers.astype(np.float32).reshape(row_count, *self._nums_shape),
            OutputScaling(
                baseline, scale, is_cold_start > 0, floor, interval_factor, slopes, intensities
            ),
        )
        return self._forecast_set.predict_batch(batch)[:, :1]

    def encode_column(self, column: str, values: pd.Series) -> EncodedColumns:
        encoders = self._covariates.encoders
        encoder = next(encoder for encoder in encoders if column in encoder.schema.column_types)
        template_indices = np.zeros(len(values), int)
        if self.column_types[column] == "number":
            # Relative features need a series, so they come from the row with the nearest value.
            distances = np.abs(values.to_numpy(float)[:, None] - self.sample[column].to_numpy())
            template_indices = np.nan_to_num(distances, nan=np.inf).argmin(1)
        frame = self.sample.iloc[template_indices].reset_index(drop=True)
        frame[column] = values
        inputs = self.encoded_sample.take(template_indices)
        for array, encoded, sources in zip(
            inputs, encoder.transform(frame), self._sources, strict=True
        ):
            for input_index, source in enumerate(sources):
                if source.column == column and source.encoded_index < encoded.shape[1]:
                    array[:, input_index] = encoded[:, source.encoded_index]
        if events := self.model.encoder_.events:
            future = self._covariates.future.schema.transform(frame)
            for input_index, event in enumerate(events, -len(events)):
                if event.is_categorical or event.column_index < future.numbers.shape[1]:
                    intensities = event.compute_intensities(future)
                else:  # a ratio to the series' median is a relative feature too
                    intensities = self.encoded_sample.numbers[template_indices, input_index]
                inputs.numbers[:, input_index] = intensities
        return inputs

    def compute_category_effects(self, column: str, codes: Array, row_count: int) -> Array:
        """An id's effect is the mean forecast of its series, whose level comes from the history."""
        if column not in self.id_columns:
            return super().compute_category_effects(column, codes, row_count)
        sums = np.bincount(self._encode_categories(column), self._forecast_set.forecasts[:, 0])
        return sums[codes] / self.count_categories(column)[codes]

    def get_embedding_mask(self, column: str) -> Array:
        if column not in self.id_columns:
            return super().get_embedding_mask(column)
        return self._covariates.get_embedding_mask(self.id_columns.index(column))

    def count_categories(self, column: str) -> Array:
        cardinality = len(self.get_vocabulary(column))
        return np.bincount(self._encode_categories(column), minlength=cardinality)

    def compute_scores(self) -> Scores:
        return self._forecast_set.compute_scores()

    def compute_loss(self, predictions: Array, targets: Array) -> float:
        return float(np.abs(predictions[:, 0] - targets).mean())

    @cached_property
    def _scored_covariates(self) -> pd.DataFrame:
        forecast_set = self._forecast_set
        return self._gather_covariates(forecast_set.grid_indices, forecast_set.steps_ahead)

    def _encode_categories(self, column: str) -> Array:
        return self.get_vocabulary(column).encode(self._scored_covariates[column])

    def _gather_covariates(self, grid_indices: Array, steps_ahead: Array) -> pd.DataFrame:
        """Returns each forecast's ids and covariates, with past covariates as of its cutoff."""
        panel = self._forecast_set.features.panel
        series_indices = panel.series_indices[grid_indices]
        rows = panel.frames[0].set_axis(panel.row_grid_indices)
        cutoffs = grid_indices - steps_ahead
        cutoffs[cutoffs < panel.bounds[series_indices]] = -1
        frames = [
            panel.ids.iloc[series_indices],
            collect_static_values(panel).iloc[series_indices],
            rows[panel.roles.future].reindex(grid_indices),
            rows[panel.roles.past].reindex(cutoffs),
        ]
        return pd.concat([frame.reset_index(drop=True) for frame in frames], axis=1)


def _choose_start(encoder: SeriesEncoder, frame: pd.DataFrame) -> TimeLike:
    """Returns the default `start`, which leaves at least one horizon to forecast if possible."""
    roles = encoder.roles
    observed_times = frame[roles.time][frame[roles.target].notna()]
    times = read_times(observed_times.drop_duplicates(), encoder.calendar).unique().sort_values()
    if len(times) < 2:
        raise ValueError(f"the data needs values of {roles.target!r} at two times or more")
    fraction = min(_SCORED_FRACTION, _MAX_SCORED_ROW_COUNT / len(observed_times))
    time_count = max(int(len(times) * fraction), encoder.horizon)
    return times[-min(time_count, len(times) - 1)]
