"""Infers whether a column of text holds numbers, dates or categories, in files and DataFrames."""

from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa

from .dates import looks_like_dates
from .numbers import match_regex
from .text_column import EXACT_INTEGER_LIMIT, TextColumn
from .units import is_currency

ColumnType = Literal["number", "text", "date"]

_DIGITS_PATTERN = r"^[+-]?\d+$"
_MAX_MIXED_UNITS, _MAX_SIZE_LABELS = 5, 20


def infer_text_type(column: TextColumn, date_format: str | None = None) -> ColumnType:
    """Infers the type of a column of text.

    Args:
        column: The text.
        date_format: A `strptime` format. A column that is written in it holds dates.

    Returns:
        The type. "number" includes a numeric column with a few invalid values, so that converting
        it reports them, where "text" would silently make every number a category.
    """
    dictionary = column.dictionary
    present_indices = np.flatnonzero(column.is_present)
    if not len(present_indices):
        return "number" if dictionary.null_count == len(dictionary) else "text"
    sample_indices = present_indices[:: len(present_indices) // 100 + 1]
    if looks_like_dates(dictionary.take(sample_indices).to_pandas(), date_format):
        return "date"

    numbers = np.fmin(*column.numbers_by_decimal.values())
    is_number = ~np.isnan(numbers)
    is_invalid = column.is_present & ~is_number
    if column.units and _are_labels_with_units(column, bool(is_invalid.any())):
        return "text"
    if not (numbers[np.isfinite(numbers)] % 1).any():
        # Integers are codes if conversion would lose leading zeros or trailing digits.
        inexact_values = dictionary.filter(pa.array(np.abs(numbers) >= EXACT_INTEGER_LIMIT))
        has_leading_zero = match_regex(dictionary, r"^0\d+$").any()
        if has_leading_zero or match_regex(inexact_values, _DIGITS_PATTERN).any():
            return "text"
    if not is_invalid.any():
        return "number"

    # A mix such as 0, a, b and c is categorical: it has few distinct numbers per invalid value.
    number_count, invalid_count = is_number[column.codes].sum(), is_invalid[column.codes].sum()
    has_few_invalid_rows = number_count >= 3 and invalid_count <= max(1, number_count / 9)
    distinct_invalid_count = len(dictionary.filter(pa.array(is_invalid)).unique())
    distinct_ratio = len(pd.unique(numbers[is_number])) / distinct_invalid_count
    return "number" if distinct_ratio > (1 if has_few_invalid_rows else 20) else "text"


def _are_labels_with_units(column: TextColumn, has_invalid_values: bool) -> bool:
    """Mixed units are an error in amounts, but not in labels such as "1 TB" or "12 Broadway"."""
    unit_count = len(column.units)
    if is_currency(pa.array(column.units)).mean() > 0.5:
        return False
    has_few_values = len(column.dictionary.unique()) <= _MAX_SIZE_LABELS
    return unit_count > _MAX_MIXED_UNITS or (
        has_few_values and (unit_count > 1 or has_invalid_values)
    )
