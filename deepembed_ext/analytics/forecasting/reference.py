"""The reference population of a Forecaster, and the flat inputs that it consists of."""

import numpy as np

from ..core.reference_population import SAMPLE_ROW_COUNT, ReferencePopulation, summarize_columns
from ..preprocessing.schema import EncodedColumns
from .covariates import collect_static_values
from .features import Batch, FeatureBuilder, FeatureSource, OutputScaling
from .forecast_set import ForecastSet

# The output scaling is appended to the numbers, so that it is replaced along with its source. This
# excludes its last two fields, which have a column for each event.
SCALING_FIELD_COUNT = len(OutputScaling._fields) - 2


def flatten_batch(batch: Batch) -> EncodedColumns:
    """Flattens each row, and appends the output scaling to its numbers."""
    row_count = len(batch.cats)
    numbers = np.column_stack([batch.nums.reshape(row_count, -1), *batch.scaling])
    return EncodedColumns(batch.cats.reshape(row_count, -1), numbers)


def get_flat_sources(features: FeatureBuilder) -> tuple[list[FeatureSource], list[FeatureSource]]:
    """Returns the source of each code and of each number that `flatten_batch` returns."""
    code_sources, numeric_sources = features.get_feature_sources()
    history_source = FeatureSource(features.encoder.roles.target, 0)
    events = features.encoder.events
    numeric_sources += [history_source] * (SCALING_FIELD_COUNT + len(events))
    schema = features.encoder.covariates.future.schema
    code_columns, numeric_columns = list(schema.vocabularies), schema.get_numeric_source_columns()
    ratio_indices = features.encoder.series_medians.column_indices
    numeric_columns = numeric_columns + [numeric_columns[index] for index in ratio_indices]
    for event in events:
        columns = code_columns if event.is_categorical else numeric_columns
        numeric_sources.append(FeatureSource(columns[event.column_index], 0))
    return code_sources, numeric_sources


def summarize_panel(forecast_set: ForecastSet) -> ReferencePopulation:
    """Summarizes forecasts of random observed values in the panel of `forecast_set`."""
    features, rng = forecast_set.features, np.random.default_rng(0)
    panel, covariates = features.panel, features.encoder.covariates
    observed_indices = np.flatnonzero(~np.isnan(panel.values))
    has_history = observed_indices > panel.get_series_starts(observed_indices)
    candidates = observed_indices[has_history] if has_history.any() else observed_indices
    grid_indices = rng.choice(candidates, min(len(candidates), SAMPLE_ROW_COUNT), replace=False)
    history_lengths = grid_indices - panel.get_series_starts(grid_indices)
    steps_ahead = rng.integers(history_lengths.clip(1, features.encoder.horizon)) + 1
    batch = features.build_batch(grid_indices, steps_ahead)

    series_indices = panel.series_indices[observed_indices]
    static_numbers = covariates.static.schema.transform(collect_static_values(panel)).numbers
    column_values = summarize_columns(covariates.static.schema, static_numbers[series_indices])
    for schema in (covariates.future.schema, covariates.past.schema):
        column_values |= summarize_columns(schema, schema.transform(panel.frames[0]).numbers)
    code_sources, numeric_sources = get_flat_sources(features)
    return ReferencePopulation.fit(
        flatten_batch(batch),
        ([source.column for source in code_sources], [source.column for source in numeric_sources]),
        forecast_set.predict_batch(batch)[:, 0],
        column_values,
        len(observed_indices),
    )
