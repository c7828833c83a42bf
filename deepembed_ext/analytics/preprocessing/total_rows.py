"""Drops the rows of totals and subtotals from a DataFrame of training data."""

import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from ..._utils.data_warning import DataWarning
from ..._utils.types import Array
from ..files.totals import exclude_aggregate_series, find_total_rows, select_searched_columns
from ..parsing.text_column import TextColumn
from .column_conversion import to_text_column


def find_frame_totals(frame: pd.DataFrame, series_columns: Sequence[str] = ()) -> Array:
    """Returns the indices of the rows that are sums of others. See `exclude_aggregate_series`."""

    def convert_column(values: pd.Series) -> pd.Series | TextColumn:
        values = values.infer_objects()
        is_text = values.dtype.kind == "O" and infer_dtype(values) != "categorical"
        return to_text_column(values) if is_text else values

    indices = select_searched_columns(range(frame.shape[1]))
    total_rows = find_total_rows([convert_column(frame.iloc[:, index]) for index in indices])
    return exclude_aggregate_series(total_rows, frame, series_columns)


def find_ordinary_rows(frame: pd.DataFrame, series_columns: Sequence[str] = ()) -> Array | None:
    """Returns the indices of the rows that are not totals and warns, or None if all are."""
    total_rows = find_frame_totals(frame, series_columns)
    if not len(total_rows):
        return None
    warnings.warn(
        f"dropped rows of totals ({len(total_rows):,}, the first is row {total_rows[0] + 1:,}), "
        "which are sums of other rows; to train on them, pass `keep_totals=True`",
        DataWarning,
        stacklevel=2,
    )
    return np.delete(np.arange(len(frame)), total_rows)
