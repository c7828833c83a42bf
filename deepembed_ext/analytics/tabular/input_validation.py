"""Converts the `X`, `y` and `sample_weight` arguments of scikit-learn's methods to pandas."""

import os
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_array, column_or_1d

from ..._utils.types import Array
from ..core.types import FeaturesLike, TargetsLike, WeightsLike
from ..files import ColumnType, ParquetParts, ReadOptions, is_parquet, read_table
from ..parsing.text_format import TextFormat
from ..preprocessing.column_conversion import to_numbers
from ..preprocessing.dataframes import (
    is_dataframe,
    match_columns,
    require_columns,
    to_name_list,
    to_pandas,
)


class LabeledData(NamedTuple):
    features: pd.DataFrame
    targets: pd.DataFrame
    weights: Array


def open_parquet_input(X: FeaturesLike) -> ParquetParts | None:
    """Returns a chunked reader if `X` is Parquet data, and otherwise None."""
    if isinstance(X, str | os.PathLike) and is_parquet(X):
        return ParquetParts(X)
    return X if isinstance(X, ParquetParts) else None


def to_feature_frame(X: FeaturesLike, min_row_count: int = 0) -> tuple[pd.DataFrame, bool]:
    """Returns in-memory `X` as a DataFrame, and whether it had column names.

    Unnamed columns are named x0, x1 and so on.
    """
    if is_dataframe(X):
        frame = to_pandas(X, "X")
        has_default_columns = isinstance(X, pd.DataFrame) and X.columns.equals(
            pd.RangeIndex(X.shape[1])
        )
        has_column_names = not has_default_columns
        if len(frame) < min_row_count or not frame.shape[1]:
            raise ValueError(
                f"X needs at least {min_row_count} rows and 1 column, but has shape {frame.shape}"
            )
    else:
        # Without dtype=object, NumPy converts the numbers in a list that also has text to strings.
        array = check_array(
            np.array(X, object) if isinstance(X, list | tuple) else X,
            dtype=None,
            ensure_all_finite=False,
            ensure_min_samples=min_row_count,
            input_name="X",
        )
        frame, has_column_names = to_pandas(pd.DataFrame(array).infer_objects(), "X"), False
    if not has_column_names:
        frame.columns = pd.Index([f"x{index}" for index in range(frame.shape[1])], dtype=object)
    return frame, has_column_names


def iterate_chunks(
    X: FeaturesLike,
    column_types: Mapping[str, ColumnType | None],
    keep_totals: bool = False,
    text_formats: Mapping[str, TextFormat] | None = None,
) -> Iterable[FeaturesLike]:
    """Returns Parquet data in chunks of bounded size, and any other input as a single chunk."""
    if reader := open_parquet_input(X):
        return (table.values for table in reader)
    if not isinstance(X, str | os.PathLike):
        return [X]
    options = ReadOptions(keep_totals=keep_totals)
    return [read_table(X, column_types, options, text_formats=text_formats).values]


def concatenate_chunks(chunks: Iterable[FeaturesLike]) -> FeaturesLike:
    first_chunk, *other_chunks = chunks
    if not other_chunks:
        return first_chunk
    return pd.concat([first_chunk, *other_chunks], ignore_index=True)


def to_labeled_data(
    frame: pd.DataFrame, y: TargetsLike | None, sample_weight: WeightsLike, has_single_target: bool
) -> LabeledData:
    """`y` and `sample_weight` are values, or names of columns to remove from the features."""
    if y is None:
        raise ValueError("fitting requires y to be passed, but the target y is None")
    if _is_column_selection(y, frame):
        frame = match_columns(frame, to_name_list(y))
        require_columns(frame, to_name_list(y))
        frame, y = frame.drop(columns=y), frame[y]
    if isinstance(sample_weight, str):
        frame = match_columns(frame, [sample_weight])
        require_columns(frame, [sample_weight])
        frame, sample_weight = frame.drop(columns=sample_weight), to_numbers(frame[sample_weight])
    if not frame.shape[1]:
        raise ValueError("X has no column other than those named by y and sample_weight")
    targets = _to_target_frame(y, has_single_target)
    if len(targets) != len(frame):
        raise ValueError(f"X has {len(frame):,} rows, but y has {len(targets):,}")
    return LabeledData(frame, targets, _to_weight_array(sample_weight, len(frame)))


def _is_column_selection(y: TargetsLike, frame: pd.DataFrame) -> bool:
    """Whether `y` holds the names of the target columns, rather than their values."""
    if isinstance(y, list) and len(y) not in (0, len(frame)):
        return all(name in list(frame.columns) for name in y)
    return isinstance(y, str)


def _to_target_frame(y: TargetsLike, has_single_target: bool) -> pd.DataFrame:
    if isinstance(y, pd.Series):
        targets = to_pandas(y.to_frame("y" if y.name is None else y.name))
    elif is_dataframe(y):
        targets = to_pandas(y, "y")
    else:
        array = np.asarray(y)
        if has_single_target and array.ndim != 1:
            array = column_or_1d(array, warn=True)
        if array.ndim not in (1, 2) or array.dtype.kind == "c":
            raise ValueError(
                "y must be real, with one or two dimensions, "
                f"but has dtype {array.dtype} and shape {array.shape}"
            )
        targets = pd.DataFrame(array).infer_objects()
        name = getattr(y, "name", None) or "y"
        targets.columns = [name] if array.ndim == 1 else [f"y{index}" for index in targets]
    if has_single_target and targets.shape[1] != 1:
        raise ValueError(f"y must have one column, but has {targets.shape[1]}")
    return targets


def _to_weight_array(sample_weight: WeightsLike, row_count: int) -> Array:
    weights = np.array(1 if sample_weight is None else sample_weight, np.float64)
    if weights.ndim == 0:
        weights = np.full(row_count, weights)
    if weights.shape != (row_count,):
        raise ValueError(f"sample_weight must have shape ({row_count},), but has {weights.shape}")
    is_valid = np.isfinite(weights) & (weights >= 0)
    if not is_valid.all():
        raise ValueError(
            f"sample_weight must be finite and non-negative, but contains {weights[~is_valid][0]}"
        )
    return weights
