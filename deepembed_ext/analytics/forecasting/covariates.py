"""Encoding of a panel's ids, covariates and calendar as category codes and floats."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from ..._utils.types import Array
from ..preprocessing.category_masking import compute_mask_rates
from ..preprocessing.numeric_encoding import Scaler
from ..preprocessing.rare_categories import drop_rare_categories, find_frequent_codes
from ..preprocessing.schema import EncodedColumns, Schema, stack_columns
from ..preprocessing.vocabulary import UNKNOWN, Vocabulary
from .panel import UNKNOWN_SERIES_KEY, Panel
from .relative_covariates import compute_relative_features, select_relative_columns

# With fewer rows, an id embedding would let the network memorize the series.
_MIN_ROWS_FOR_ID_EMBEDDING = 200
# An id with this many rows, or a static category with this many series, has a mask rate of 0.5.
_ID_MASK_PSEUDOCOUNT, _STATIC_MASK_PSEUDOCOUNT = 100, 0.25
_MAX_INDICATORS_PER_COLUMN = 6
_SENTINEL_Z_LIMIT_FACTOR = 5
_KEY_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass
class CovariateEncoder:
    """Encodes the covariates of one role: static, future or past."""

    schema: Schema
    scalers: list[Scaler]
    missing_indicator_columns: list[int]  # indices of the numeric columns that had NaN in training
    # For each categorical column, the codes with an indicator feature. Lags have no embeddings.
    indicator_codes: list[list[int]]
    relative_columns: list[int]  # indices of the numeric columns whose scale differs by series
    relative_scalers: list[Scaler]  # for each result of `compute_relative_features`

    @classmethod
    def fit(cls, panel: Panel, frame: pd.DataFrame, categorical: list[str], has_lags: bool) -> Self:
        """`frame` has a row for each row of the history if `has_lags`, or else for each series."""
        schema = Schema.fit(frame, categorical, panel.roles.case_sensitive)
        schema = _drop_rare_labels(schema.drop_identifier_labels(categorical), panel)
        numeric_columns = np.sort(schema.transform(frame).numbers.T)
        indicator_count = _MAX_INDICATORS_PER_COLUMN if has_lags else 0
        indicator_codes = []
        for vocabulary in schema.vocabularies.values():
            ranked_codes = np.argsort(-vocabulary.counts, kind="stable") + 1
            # The most frequent category is the reference level.
            indicator_codes.append(ranked_codes[1 : 1 + indicator_count].tolist())
        encoder = cls(
            schema,
            [Scaler.fit(column) for column in numeric_columns],
            [index for index, column in enumerate(numeric_columns) if np.isnan(column).any()],
            indicator_codes,
            [],
            [],
        )
        if has_lags and encoder.scalers and panel.series_count > 1:
            numbers = encoder.read_grid(panel).numbers[:-1]
            encoder.relative_columns = select_relative_columns(panel, numbers)
            features = compute_relative_features(panel, numbers[:, encoder.relative_columns])
            encoder.relative_scalers = list(map(Scaler.fit, features))
        return encoder

    def extend(self, panel: Panel, frame: pd.DataFrame) -> Self:
        """Returns a copy whose vocabularies include the categories of `frame`."""
        return replace(
            self, schema=_drop_rare_labels(self.schema.extend(frame), panel, self.schema)
        )

    def transform(self, frame: pd.DataFrame) -> EncodedColumns:
        """Returns codes, and as numbers the z-scores, missing indicators and code indicators."""
        return self._encode_columns(self.schema.transform(frame))

    def _encode_columns(self, columns: EncodedColumns) -> EncodedColumns:
        features = list(map(_standardize_covariate, self.scalers, columns.numbers.T))
        for index in self.missing_indicator_columns:
            features.append(2 * np.isnan(columns.numbers[:, index]))
        for codes, indicator_codes in zip(columns.codes.T, self.indicator_codes, strict=True):
            features += [2 * (codes == code) for code in indicator_codes]
        numbers = stack_columns(features, len(columns.codes), np.float32).T
        return EncodedColumns(columns.codes, numbers)

    def get_source_columns(self) -> tuple[list[str], list[str]]:
        """Returns the source column of each code and of each number that `encode_grid` returns."""
        categorical_columns = list(self.schema.vocabularies)
        sources = self.schema.get_numeric_source_columns()
        sources += [sources[index] for index in self.missing_indicator_columns]
        for name, indicator_codes in zip(categorical_columns, self.indicator_codes, strict=True):
            sources += [name] * len(indicator_codes)
        sources += [sources[index] for index in self.relative_columns for _ in range(2)]
        return categorical_columns, sources

    def read_grid(self, panel: Panel, include_future: bool = False) -> EncodedColumns:
        """Returns `Schema.transform`'s row for each grid index, then a row for index -1.

        Where there is no row, the codes are UNKNOWN and the numbers NaN.
        """
        codes = np.full((len(panel) + 1, len(self.schema.vocabularies)), UNKNOWN, np.int32)
        numbers = np.full((len(panel) + 1, len(self.scalers)), np.nan, order="F")
        for frame, _, grid_indices in panel.split_by_frame()[: 2 if include_future else 1]:
            codes[grid_indices], numbers[grid_indices] = self.schema.transform(frame)
        codes[-1], numbers[-1] = UNKNOWN, np.nan  # unused rows were written to index -1
        return EncodedColumns(codes, numbers)

    def encode_grid(self, panel: Panel, grid: EncodedColumns) -> EncodedColumns:
        """Encodes a result of `read_grid` as `transform` would, and appends relative features."""
        codes, numbers = self._encode_columns(grid)
        if self.relative_columns:
            features = compute_relative_features(panel, grid.numbers[:-1, self.relative_columns])
            scaled = list(map(Scaler.standardize_and_clip, self.relative_scalers, features))
            padded = np.pad(np.column_stack(scaled), ((0, 1), (0, 0)))
            numbers = np.hstack([numbers, padded])
        numbers = np.ascontiguousarray(numbers)
        numbers[np.append(panel.row_counts == 0, True)] = 0
        return EncodedColumns(codes, numbers)


def _standardize_covariate(scaler: Scaler, values: Array) -> Array:
    """A value far beyond the scaler's range, such as a sentinel 9999, counts as the mean."""
    deviations: Array = values - scaler.mean
    max_deviation = _SENTINEL_Z_LIMIT_FACTOR * scaler.z_limit * scaler.std
    is_sentinel = np.abs(deviations) > max_deviation
    is_sentinel &= np.isfinite(values)
    return scaler.standardize_and_clip(np.where(is_sentinel, np.nan, values))


def _drop_rare_labels(schema: Schema, panel: Panel, previous: Schema | None = None) -> Schema:
    vocabularies = {
        name: _drop_rare_column_labels(
            vocabulary, panel, name, previous.vocabularies[name] if previous else None
        )
        for name, vocabulary in schema.vocabularies.items()
    }
    return replace(schema, vocabularies=vocabularies)


def _drop_rare_column_labels(
    vocabulary: Vocabulary, panel: Panel, name: str, previous: Vocabulary | None = None
) -> Vocabulary:
    """The rows of a panel are all distinct, because they differ in id or time."""
    if name in panel.roles.static:
        codes = vocabulary.encode(_collect_static_column(panel, name))[panel.row_series_indices]
    else:
        codes = vocabulary.encode(panel.frames[0][name])
    row_indices = np.arange(panel.input_row_count)
    is_frequent = find_frequent_codes(codes[row_indices], row_indices, len(vocabulary))
    return drop_rare_categories(vocabulary, is_frequent, previous)


def collect_static_values(panel: Panel) -> pd.DataFrame:
    """Returns the static columns, with one row for each series."""
    columns = {name: _collect_static_column(panel, name) for name in panel.roles.static}
    return pd.DataFrame(columns, range(panel.series_count))


def _collect_static_column(panel: Panel, name: str) -> pd.Series:
    history_column, *future_columns = (
        frame[name].set_axis(series_indices)
        for frame, series_indices, _ in panel.split_by_frame()
        if name in frame
    )
    observed = history_column.dropna()
    vocabulary = Vocabulary.fit(observed, panel.roles.case_sensitive)
    codes = pd.Series(vocabulary.encode(observed), observed.index)
    if (differs_from_first := codes != codes.groupby(level=0).transform("first")).any():
        series = panel.format_series(differs_from_first.idxmax())
        raise ValueError(
            f"the static column {name!r} varies within {series}: "
            "make it a future or a past covariate"
        )
    values = observed[~observed.index.duplicated()]
    for future_column in future_columns:
        new_values = future_column.dropna().drop(values.index, errors="ignore")
        if len(new_values):
            new_values = new_values[~new_values.index.duplicated()]
            values = pd.concat([values.astype(object), new_values.astype(object)])
    if not future_columns and history_column.index.nunique() < panel.series_count:
        raise ValueError(f"future has new series, so it needs their static column {name!r}")
    if values.dtype.kind in "iub":
        values = values.convert_dtypes()  # nullable, so that reindexing does not convert to float
    return values.reindex(range(panel.series_count))


@dataclass
class Covariates:
    """The fitted encoders of the ids, the covariates and the calendar."""

    ids: list[Vocabulary]
    static: CovariateEncoder
    future: CovariateEncoder
    past: CovariateEncoder
    spans_years: bool  # whether the training data covered at least two years

    @classmethod
    def fit(cls, panel: Panel, categorical: list[str]) -> Self:
        roles, history = panel.roles, panel.frames[0]
        spans_years = False
        if panel.calendar.unit != "number":
            end_times = panel.get_times(np.concatenate([panel.bounds[:-1], panel.bounds[1:] - 1]))
            spans_years = end_times.max() - end_times.min() >= pd.Timedelta(days=730)
        return cls(
            [
                _drop_rare_column_labels(
                    Vocabulary.fit(history[name], roles.case_sensitive), panel, name
                )
                for name in roles.ids
            ],
            CovariateEncoder.fit(panel, collect_static_values(panel), categorical, has_lags=False),
            CovariateEncoder.fit(panel, history[roles.future], categorical, has_lags=True),
            CovariateEncoder.fit(panel, history[roles.past], categorical, has_lags=True),
            bool(spans_years),
        )

    @property
    def encoders(self) -> tuple[CovariateEncoder, ...]:
        return self.static, self.future, self.past

    def extend(self, panel: Panel) -> Self:
        """Returns a copy whose vocabularies include the ids and categories of `panel`."""
        history = panel.frames[0]
        id_vocabularies = zip(panel.roles.ids, self.ids, strict=True)
        return replace(
            self,
            static=self.static.extend(panel, collect_static_values(panel)),
            future=self.future.extend(panel, history),
            past=self.past.extend(panel, history),
            ids=[
                _drop_rare_column_labels(vocabulary.extend(history[name]), panel, name, vocabulary)
                for name, vocabulary in id_vocabularies
            ],
        )

    def get_vocabularies(self, id_columns: list[str]) -> dict[str, Vocabulary]:
        """Returns each embedded column's vocabulary, in the order of the embedding tables."""
        vocabularies = dict(zip(id_columns, self.ids, strict=True))
        for encoder in self.encoders:
            vocabularies |= encoder.schema.vocabularies
        return vocabularies

    def get_embedding_mask(self, id_index: int) -> Array:
        """Returns, for each code of id column `id_index`, whether it has an embedding."""
        return np.concatenate([[False], self.ids[id_index].counts >= _MIN_ROWS_FOR_ID_EMBEDDING])

    def compute_mask_rates(self) -> list[Array]:
        """Returns the masking probability of each code, in the order of `get_vocabularies`."""
        static = self.static.schema.vocabularies.values()
        time_varying = (self.future.schema.vocabularies | self.past.schema.vocabularies).values()
        return [
            *(
                compute_mask_rates(vocabulary.counts, _ID_MASK_PSEUDOCOUNT)
                for vocabulary in self.ids
            ),
            *(
                compute_mask_rates(vocabulary.counts, _STATIC_MASK_PSEUDOCOUNT)
                for vocabulary in static
            ),
            *(compute_mask_rates(vocabulary.counts) for vocabulary in time_varying),
        ]

    def encode_ids(self, panel: Panel) -> Array:
        """Returns codes of shape [series, id column], with UNKNOWN for ids without embeddings."""
        columns = [
            np.where(self.get_embedding_mask(id_index)[codes], codes, UNKNOWN)
            for id_index, codes in enumerate(self._encode_id_columns(panel))
        ]
        return stack_columns(columns, panel.series_count, np.int32).T.copy()

    def compute_series_keys(self, panel: Panel) -> Array:
        """Returns a hash of each series' id codes, which identifies it in any table."""
        keys, is_known = np.zeros(panel.series_count, np.uint64), np.ones(panel.series_count, bool)
        for codes in self._encode_id_columns(panel):
            keys = keys * _KEY_MULTIPLIER + codes.astype(np.uint64)
            is_known &= codes != UNKNOWN
        return np.where(is_known, keys.view(np.int64), UNKNOWN_SERIES_KEY)

    def encode_static(self, panel: Panel) -> EncodedColumns:
        """Returns the encoded static columns, with one row for each series."""
        static = self.static.transform(collect_static_values(panel))
        return EncodedColumns(*map(np.ascontiguousarray, static))

    def encode_attributes(self, panel: Panel, static: EncodedColumns) -> EncodedColumns:
        """Returns the cold-start inputs: `static`, and the components of a composite id."""
        id_codes = self._encode_id_columns(panel) if len(self.ids) > 1 else []
        return EncodedColumns(np.column_stack([static.codes, *id_codes]), static.numbers)

    def encode_calendar(self, panel: Panel) -> tuple[Array, EncodedColumns, list[int]]:
        """Encodes each distinct time once.

        Returns:
            The row of each grid index in the encoded times, the encoded times, and the
            cardinality of each of their categorical features.
        """
        calendar = panel.calendar
        row_indices, positions = pd.factorize(panel.get_positions(np.arange(len(panel))))
        times = calendar.to_times(positions)
        categories = calendar.encode_categories(times)
        fourier_terms = calendar.compute_fourier_terms(times, self.spans_years)
        encoded = EncodedColumns(
            stack_columns([codes for codes, _ in categories], len(times), np.int32).T.copy(),
            stack_columns(fourier_terms, len(times), np.float32).T.copy(),
        )
        return row_indices, encoded, [cardinality for _, cardinality in categories]

    def _encode_id_columns(self, panel: Panel) -> list[Array]:
        id_vocabularies = zip(panel.roles.ids, self.ids, strict=True)
        return [vocabulary.encode(panel.ids[name]) for name, vocabulary in id_vocabularies]
