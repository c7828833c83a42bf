"""Encodes a DataFrame's columns as category codes and numbers."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..._utils.types import Array
from ..parsing.type_inference import ColumnType
from .column_conversion import (
    get_timezone_name,
    infer_column_type,
    infer_day_first,
    to_dates,
    to_numbers,
)
from .dataframes import match_columns, require_columns
from .size_limits import check_limit
from .vocabulary import Vocabulary

DATE_PARTS = ("time", "month", "day", "day_of_week", "hour")
_MICROSECONDS_PER_DAY = 86_400e6
# A row of a category with this many rows would be unknown to a model trained on the other rows.
_MAX_RARE_COUNT = 3


class EncodedColumns(NamedTuple):
    """Category codes and numeric values, each of shape [row, column]."""

    codes: Array
    numbers: Array

    def take(self, rows: Array | slice) -> "EncodedColumns":
        """Selects `rows`: indices, a boolean mask or a slice."""
        return EncodedColumns(self.codes[rows], self.numbers[rows])


@dataclass
class Schema:
    """The fitted type of each column. Columns are sorted by name, so input order has no effect.

    Attributes:
        column_types: The type of every column.
        vocabularies: The categories of each text column.
        timezones: The time zone of each date column, or None if it is naive.
        day_first: The field order of each date column, if its training text determined one.
        missing_fractions: The fraction of the training rows in which each column was missing.
        rare_fractions: For each text column, the fraction of the training rows whose category was
            rare, which estimates how often a new row's category is unknown.
        discarded_columns: For each column that has no effect on predictions, the reason.
    """

    column_types: dict[str, ColumnType]
    vocabularies: dict[str, Vocabulary]
    timezones: dict[str, str | None]
    day_first: dict[str, bool | None]
    missing_fractions: dict[str, float]
    rare_fractions: dict[str, float]
    discarded_columns: dict[str, str]

    @classmethod
    def fit(
        cls,
        frame: pd.DataFrame,
        categorical: Iterable[str] = (),
        case_sensitive: bool | None = None,
    ) -> "Schema":
        """Infers the column types of `frame`. The columns in `categorical` are always text."""
        check_limit("columns", frame.shape[1], "select the columns that matter")
        categorical = list(categorical)
        column_types: dict[str, ColumnType] = {
            name: "text" if name in categorical else infer_column_type(frame[name])
            for name in sorted(frame.columns)
        }
        date_columns = [name for name in column_types if column_types[name] == "date"]
        schema = cls(
            column_types,
            {
                name: Vocabulary.fit(frame[name], case_sensitive)
                for name in column_types
                if column_types[name] == "text"
            },
            {name: get_timezone_name(to_dates(frame[name])) for name in date_columns},
            {name: infer_day_first(frame[name]) for name in date_columns},
            {},
            {},
            {},
        )
        for name, column_type in column_types.items():
            if column_type == "text":
                vocabulary = schema.vocabularies[name]
                missing_count = vocabulary.counts[np.array(vocabulary.labels, object) == ""].sum()
                schema.missing_fractions[name] = float(missing_count / max(len(frame), 1))
                rare_count = vocabulary.counts[vocabulary.counts <= _MAX_RARE_COUNT].sum()
                schema.rare_fractions[name] = float(rare_count / max(len(frame), 1))
                continue
            numbers = schema._convert_to_numbers(frame[name])[0]
            schema.missing_fractions[name] = float(np.isnan(numbers).sum() / max(len(frame), 1))
            if np.isnan(numbers).all():
                schema.discarded_columns[name] = "empty"
            elif (numbers == numbers[0]).all():
                schema.discarded_columns[name] = "constant"
        return schema

    @property
    def required_columns(self) -> list[str]:
        """The columns that `transform` needs. It reads any other as missing if it is absent."""
        return [name for name in self.column_types if name not in self.discarded_columns]

    @property
    def numeric_names(self) -> list[str]:
        """The name of each column of `transform(frame).numbers`."""
        number_columns = [
            name for name, column_type in self.column_types.items() if column_type == "number"
        ]
        return [
            *number_columns,
            *(f"{name}_{feature}" for name in self.timezones for feature in DATE_PARTS),
        ]

    def get_numeric_source_columns(self) -> list[str]:
        """Returns the source column of each column of `transform(frame).numbers`."""
        columns = [
            name for name, column_type in self.column_types.items() if column_type == "number"
        ]
        return columns + [name for name in self.timezones for _ in DATE_PARTS]

    def extend(self, frame: pd.DataFrame) -> "Schema":
        """Returns a copy whose vocabularies also count the categories in `frame`."""
        frame = self._add_discarded_columns(frame)
        vocabularies = {
            name: vocabulary if name in self.discarded_columns else vocabulary.extend(frame[name])
            for name, vocabulary in self.vocabularies.items()
        }
        return replace(self, vocabularies=vocabularies)

    def drop_identifier_labels(self, retained_columns: list[str]) -> "Schema":
        """Returns a copy without the labels of row-identifier columns, except `retained_columns`.

        Such labels have no predictive value, and may be personal data.
        """
        vocabularies, discarded_columns = dict(self.vocabularies), dict(self.discarded_columns)
        for name, vocabulary in vocabularies.items():
            label_counts = vocabulary.counts[np.array(vocabulary.labels, object) != ""]
            if name not in retained_columns and (label_counts == 1).sum() > max(
                0.9 * label_counts.sum(), 20
            ):
                vocabularies[name] = Vocabulary(vocabulary.is_text)
                discarded_columns[name] = "row identifier"
        return replace(self, vocabularies=vocabularies, discarded_columns=discarded_columns)

    def discard_columns(self, reasons: dict[str, str]) -> "Schema":
        """Returns a copy in which each text or number column in `reasons` has no categories."""
        vocabularies = self.vocabularies | {name: Vocabulary(False) for name in reasons}
        return replace(
            self,
            column_types=self.column_types | dict.fromkeys(reasons, "text"),
            vocabularies=dict(sorted(vocabularies.items())),
            discarded_columns=self.discarded_columns | reasons,
        )

    def transform(self, frame: pd.DataFrame) -> EncodedColumns:
        """Encodes `frame`. A date column gives one numeric column for each of DATE_PARTS."""
        frame = self._add_discarded_columns(frame)
        codes = [vocabulary.encode(frame[name]) for name, vocabulary in self.vocabularies.items()]
        numbers = [
            to_numbers(frame[name])
            for name, column_type in self.column_types.items()
            if column_type == "number"
        ]
        for name in self.timezones:
            numbers += self._convert_to_numbers(frame[name])
        return EncodedColumns(
            stack_columns(codes, len(frame), np.int32).T,
            stack_columns(numbers, len(frame), np.float64).T,
        )

    def _add_discarded_columns(self, frame: pd.DataFrame) -> pd.DataFrame:
        frame = match_columns(frame, self.column_types)
        require_columns(frame, self.required_columns)
        absent_names = [name for name in self.discarded_columns if name not in frame.columns]
        return frame.reindex(columns=[*frame.columns, *absent_names]) if absent_names else frame

    def _convert_to_numbers(self, values: pd.Series) -> list[Array]:
        """Returns one array for a numeric column, or one for each of DATE_PARTS."""
        if values.name not in self.timezones:
            return [to_numbers(values)]
        name = str(values.name)
        dates = to_dates(values, self.timezones[name], self.day_first[name]).tz_localize(None)
        return [
            np.where(dates.isna(), np.nan, dates.asi8 / _MICROSECONDS_PER_DAY),
            *(getattr(dates, feature).to_numpy(np.float64) for feature in DATE_PARTS[1:]),
        ]


def stack_columns(columns: list[Array], row_count: int, dtype: type) -> Array:
    """Stacks `columns` as `dtype`, with shape [column_count, row_count] even if there are none."""
    return np.array(columns, dtype).reshape(len(columns), row_count)
