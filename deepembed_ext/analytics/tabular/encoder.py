"""Converts a table's category codes and numbers to the inputs of a DeepEmbeddedDNN."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from ..._utils.types import Array
from ..core.network_config import NetworkConfig
from ..core.training_config import TrainingConfig
from ..preprocessing.category_masking import compute_mask_rates, mask_rare_categories
from ..preprocessing.numeric_encoding import Knots, Scaler
from ..preprocessing.rare_categories import MIN_DISTINCT_ROWS
from ..preprocessing.schema import EncodedColumns, Schema, stack_columns
from ..preprocessing.vocabulary import UNKNOWN
from .target_encoding import EncodingRows, TargetEncoding, select_encoded_columns

# Limits on the number of intervals between knots: for one numeric column, and for all together.
_MAX_INTERVALS_PER_COLUMN = 32
_MAX_TOTAL_INTERVALS = 2048
_ROWS_PER_RECURRING_VALUE = 10
_MIN_TARGET_ENCODING_ROWS = 200
# A categorical column with more categories than this has high cardinality.
_MAX_LOW_CARDINALITY = 20
_FLOAT32_LIMIT = 3e38


@dataclass
class TableEncoder:
    schema: Schema
    uses_paper_architecture: bool
    scalers: list[Scaler]
    # The keys of both dictionaries are indices of numeric columns, as strings for JSON.
    knots: dict[str, Knots]
    recurring_values: dict[str, Array]  # of columns whose values repeat as category codes do
    target_encodings: list[TargetEncoding]

    @classmethod
    def fit(
        cls,
        schema: Schema,
        columns: EncodedColumns,
        rows: EncodingRows,
        uses_paper_architecture: bool,
    ) -> tuple[Self, list[Array]]:
        """Returns the encoder, and the out-of-fold totals of each of its target encodings."""
        distinct_columns = [
            # The mean of a nearly empty column would be the value of one row.
            values if np.isfinite(values).sum() >= MIN_DISTINCT_ROWS else np.full(1, np.nan)
            for values in columns.numbers.T[:, rows.is_distinct]
        ]
        scalers = [Scaler.fit(values) for values in distinct_columns]
        encoder, fold_totals = cls(schema, uses_paper_architecture, scalers, {}, {}, []), []
        if not uses_paper_architecture:
            encoder._fit_numeric_codes(distinct_columns)
            if len(rows.folds) >= _MIN_TARGET_ENCODING_ROWS:
                fold_totals = encoder._fit_target_encodings(columns, rows)
        return encoder, fold_totals

    def extend(
        self, schema: Schema, columns: EncodedColumns, rows: EncodingRows
    ) -> tuple[Self, list[Array]]:
        """Like `fit`, but adds categories and target statistics, and keeps scalers and knots."""
        code_columns = self._compute_code_columns(columns)
        results = [encoding.extend(code_columns, rows) for encoding in self.target_encodings]
        encodings = [encoding for encoding, _ in results]
        fold_totals = [totals for _, totals in results]
        return replace(self, schema=schema, target_encodings=encodings), fold_totals

    def transform(
        self,
        columns: EncodedColumns,
        folds: Array | None = None,
        fold_totals: list[Array] | None = None,
    ) -> tuple[Array, Array]:
        """Returns inputs of shapes [row, embedding table] and [row, numeric input].

        Training rows pass `folds` and `fold_totals`, so that their own fold is excluded.
        """
        row_count, code_columns = len(columns.codes), self._compute_code_columns(columns)
        scale = Scaler.standardize if self.uses_paper_architecture else Scaler.standardize_and_clip
        numeric_inputs = [*map(scale, self.scalers, columns.numbers.T)]
        if not numeric_inputs:  # a network needs at least one numeric input
            numeric_inputs = [np.zeros(row_count, np.float32)]
        for index, encoding in enumerate(self.target_encodings):
            totals = fold_totals[index] if fold_totals else None
            numeric_inputs += encoding.transform(code_columns, folds, totals)
        cats = stack_columns(code_columns[: len(self._code_counts)], row_count, np.int32)
        nums = stack_columns(numeric_inputs, row_count, np.float32)
        return cats.T.copy(), nums.T.copy()

    def mask_categories(self, cats: Array, rng: np.random.Generator) -> Array:
        return mask_rare_categories(cats, self._mask_rates, rng)

    def create_network_config(self, config: TrainingConfig, output_count: int) -> NetworkConfig:
        placeholder_row = EncodedColumns(
            np.full((1, len(self.schema.vocabularies)), UNKNOWN), np.zeros((1, len(self.scalers)))
        )
        _, nums = self.transform(placeholder_row)
        return NetworkConfig.create(
            architecture="dnn",
            cardinalities=[len(counts) + 1 for counts in self._code_counts],
            numeric_count=nums.shape[1],
            hidden_size=config.hidden_size,
            layer_count=config.layer_count,
            output_count=output_count,
            dropout=config.dropout,
            uses_paper_architecture=self.uses_paper_architecture,
        )

    @cached_property
    def _code_counts(self) -> list[Array]:
        """For each embedding table, the training row count of each code except UNKNOWN."""
        category_counts = [vocabulary.counts for vocabulary in self.schema.vocabularies.values()]
        return category_counts + [knots.counts for knots in self.knots.values()]

    @cached_property
    def _mask_rates(self) -> list[Array]:
        return [compute_mask_rates(counts) for counts in self._code_counts]

    def _fit_numeric_codes(self, distinct_columns: list[Array]) -> None:
        """Fills `knots` and `recurring_values` from the numeric columns of the distinct rows."""
        intervals_per_column = _MAX_TOTAL_INTERVALS // max(len(distinct_columns), 1)
        interval_count = max(min(_MAX_INTERVALS_PER_COLUMN, intervals_per_column), 2)
        for column_index, column in enumerate(distinct_columns):
            knots = Knots.fit(column, interval_count)
            if len(knots.values) + knots.has_missing > 1:
                self.knots[str(column_index)] = knots
            unique_values, counts = np.unique(
                column[np.abs(column) < _FLOAT32_LIMIT].astype(np.float32), return_counts=True
            )
            if interval_count + 1 < len(unique_values) < len(column) / _ROWS_PER_RECURRING_VALUE:
                self.recurring_values[str(column_index)] = unique_values[
                    counts >= MIN_DISTINCT_ROWS
                ]

    def _fit_target_encodings(self, columns: EncodedColumns, rows: EncodingRows) -> list[Array]:
        code_columns = self._compute_code_columns(columns)
        high_cardinality_indices = [
            column_index
            for column_index, vocabulary in enumerate(self.schema.vocabularies.values())
            if len(vocabulary) > _MAX_LOW_CARDINALITY + 1  # the length includes UNKNOWN
        ]
        first_recurring_index = len(code_columns) - len(self.recurring_values)
        recurring_indices = list(range(first_recurring_index, len(code_columns)))
        # Copies would make every pair of columns look like an interaction.
        results = [
            TargetEncoding.fit(column_indices, code_columns, rows)
            for column_indices in select_encoded_columns(
                [codes[rows.is_distinct] for codes in code_columns],
                high_cardinality_indices,
                recurring_indices,
                rows.centered_targets[:, rows.is_distinct],
            )
        ]
        self.target_encodings = [encoding for encoding, _ in results]
        return [fold_totals for _, fold_totals in results]

    def _compute_code_columns(self, columns: EncodedColumns) -> list[Array]:
        """Returns the category codes, then the bin codes, then the codes of recurring values."""
        bin_codes = [
            knots.assign_bins(columns.numbers[:, int(column_index)])
            for column_index, knots in self.knots.items()
        ]
        recurring_codes = [
            _encode_recurring_values(columns.numbers[:, int(column_index)], known_values)
            for column_index, known_values in self.recurring_values.items()
        ]
        return [*columns.codes.T, *bin_codes, *recurring_codes]


def _encode_recurring_values(values: Array, known_values: Array) -> Array:
    """Returns each value's position in `known_values` from 1, compared in float32, or UNKNOWN."""
    rounded_values = values.clip(-_FLOAT32_LIMIT, _FLOAT32_LIMIT).astype(np.float32)
    indices = pd.Index(known_values).get_indexer(rounded_values)
    return np.where(indices < 0, UNKNOWN, indices + 1)
