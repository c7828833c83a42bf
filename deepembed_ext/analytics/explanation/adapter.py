"""A model with a sample of rows, encoded once so that each method only recombines columns."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import pandas as pd

from ..._utils.types import Array
from ..core.reference_population import ReferencePopulation
from ..core.scores import Scores
from ..files import ColumnType
from ..preprocessing.column_conversion import to_dates, to_labels, to_numbers
from ..preprocessing.schema import EncodedColumns, Schema
from ..preprocessing.vocabulary import UNKNOWN, Vocabulary
from .protocols import ExplainableModel

_MAX_CELLS_PER_CHUNK = 1 << 21
_SECONDS_PER_DAY = 86_400


class InsufficientDataError(ValueError):
    """A column has too few values for a plot. A report omits that plot."""


class ModelAdapter(ABC):
    """One interface to table models and forecasters. Its length is the number of sampled rows."""

    model: ExplainableModel
    columns: list[str]  # the user's column names
    column_types: dict[str, ColumnType]  # of the columns that can be set to a value
    # For the codes and for the numbers: the index in `columns` of each input's source column.
    source_columns: tuple[Array, Array]
    encoded_sample: EncodedColumns  # shuffled, so that every prefix is a random sample
    sample: pd.DataFrame  # the same rows, as `convert_columns` returns them
    targets: Array | None  # of the same rows
    reference: ReferencePopulation  # the training population, encoded like `encoded_sample`
    schemas: list[Schema]  # of the columns in `column_types`
    output_name: str  # describes the explained output
    loss_name: str
    data_description: str  # such as "1,000 rows"
    id_columns: Sequence[str] = ()
    column_note = ""  # explains columns with a special meaning, for the report

    @abstractmethod
    def predict(self, inputs: EncodedColumns) -> Array:
        """Returns predictions of shape [row, output], with the explained output first."""

    @abstractmethod
    def encode_column(self, column: str, values: pd.Series) -> EncodedColumns:
        """Returns one row per value, in which only the inputs from `column` are meaningful."""

    @abstractmethod
    def count_categories(self, column: str) -> Array:
        """Returns the number of rows in the data for each code of `column`."""

    @abstractmethod
    def compute_scores(self) -> Scores:
        """Returns the scores of the model and its baseline on the data."""

    @abstractmethod
    def compute_loss(self, predictions: Array, targets: Array) -> float:
        """Returns the loss of a result of `predict`."""

    def __len__(self) -> int:
        return len(self.sample)

    def tabulate_scores(self, scores: Scores) -> pd.DataFrame:
        columns = ["model", self.model.BASELINE_NAME]
        return pd.DataFrame(list(scores.values()), list(scores), columns)

    def predict_with_replacements(
        self,
        row_indices: Array,
        donors: EncodedColumns,
        donor_indices: Array,
        column_masks: Array,
        mask_indices: Array,
        rows: EncodedColumns | None = None,
    ) -> Array:
        """Predicts for `rows`, by default the sampled rows, with some columns replaced.

        `column_masks` has shape [mask, column]. Prediction i is for row `row_indices[i]`, with the
        columns in mask `mask_indices[i]` copied from row `donor_indices[i]` of `donors`.
        """
        input_masks = [column_masks[:, sources] for sources in self.source_columns]
        chunk_size = max(_MAX_CELLS_PER_CHUNK // sum(map(len, self.source_columns)), 1)
        predictions = []
        for start in range(0, len(row_indices), chunk_size):
            chunk = slice(start, start + chunk_size)
            is_replaced = [masks[mask_indices[chunk]] for masks in input_masks]
            replacements = donors.take(donor_indices[chunk])
            originals = (rows or self.encoded_sample).take(row_indices[chunk])
            inputs = EncodedColumns(*map(np.where, is_replaced, replacements, originals))
            predictions.append(self.predict(inputs))
        return np.concatenate(predictions)

    def compute_mean_predictions(self, column: str, values: pd.Series, row_count: int) -> Array:
        """Sets `column` to each value in `row_count` rows, and returns the mean predictions."""
        shape = len(values), min(row_count, len(self))
        value_indices, row_indices = np.indices(shape).reshape(2, -1)
        column_masks = np.array([[name == column for name in self.columns]])
        donors = self.encode_column(column, values)
        predictions = self.predict_with_replacements(
            row_indices, donors, value_indices, column_masks, np.zeros_like(row_indices)
        )
        return predictions[:, 0].reshape(shape).mean(1)

    def compute_category_effects(self, column: str, codes: Array, row_count: int) -> Array:
        """Returns `compute_mean_predictions` for the categories with `codes`."""
        labels = self.get_vocabulary(column).labels
        values = pd.Series([labels[code - 1] for code in codes])
        return self.compute_mean_predictions(column, values, row_count)

    def get_vocabulary(self, column: str) -> Vocabulary:
        return self.model.get_embedded_columns()[column][1]

    def get_embedding_mask(self, column: str) -> Array:
        """Returns, for each code of `column`, whether it has an embedding."""
        return np.arange(len(self.get_vocabulary(column))) != UNKNOWN

    def rank_codes(self, column: str) -> Array:
        """Returns the known codes of `column` that occur in the data, by descending frequency."""
        return _rank_by_count(self.count_categories(column)[1:])

    def rank_training_codes(self, column: str) -> Array:
        """Returns the codes of `column`, by descending frequency in the training data."""
        return _rank_by_count(self.get_vocabulary(column).counts)

    def get_training_values(self, column: str) -> pd.Index:
        """Returns sorted values that represent a number or date column in the training data."""
        values = self.reference.column_values[column]
        if self.column_types[column] == "number":
            return pd.Index(values, name=column)
        timezone = next(s.timezones[column] for s in self.schemas if column in s.timezones)
        dates = pd.to_datetime((values * _SECONDS_PER_DAY).round().astype(np.int64), unit="s")
        is_daylight_time = np.zeros(len(dates), bool)
        return dates.tz_localize(timezone, is_daylight_time, "shift_forward").rename(column)


def _rank_by_count(counts: Array) -> Array:
    return np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)] + 1


def convert_columns(
    frame: pd.DataFrame, column_types: dict[str, ColumnType], schemas: list[Schema]
) -> pd.DataFrame:
    """Returns the columns as the model reads them: as labels, floats or dates."""

    def convert_column(name: str) -> Array | pd.Index:
        if column_types[name] == "text":
            label_indices, labels = to_labels(frame[name])
            return np.array(labels, object)[label_indices]
        if column_types[name] == "number":
            return to_numbers(frame[name])
        schema = next(schema for schema in schemas if name in schema.timezones)
        return to_dates(frame[name], schema.timezones[name], schema.day_first[name])

    return pd.DataFrame({name: convert_column(name) for name in column_types}, frame.index)
