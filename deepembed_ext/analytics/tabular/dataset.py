"""The training rows of a table: all in memory, or a sample and a reader for a large file."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from pandas.util import hash_array

from ..._utils.types import Array
from ..core.types import FeaturesLike, GroupsLike, TargetsLike, WeightsLike
from ..files import ColumnType, ParquetParts, ReadOptions
from ..files.totals import select_searched_columns
from ..parsing.labels import are_case_sensitive_codes, fold_label
from ..parsing.text_format import TextFormat
from ..preprocessing.column_conversion import to_labels
from ..preprocessing.dataframes import match_columns, require_columns, to_name_list
from ..preprocessing.file_limits import check_file_size
from ..preprocessing.total_rows import find_ordinary_rows
from .input_validation import (
    concatenate_chunks,
    iterate_chunks,
    open_parquet_input,
    to_feature_frame,
    to_labeled_data,
)
from .row_keys import hash_to_unit_interval

MAX_SAMPLE_ROWS = 1_000_000
MAX_SAMPLE_CELLS = 20_000_000
# Up to this total, integer weights repeat their rows, which is scikit-learn's definition of them.
_MAX_REPEATED_ROWS = 128
# Makes the sampling hash of a row index independent of its other hashes.
_SAMPLING_SALT = 2**40


class TableChunk(NamedTuple):
    features: pd.DataFrame
    targets: pd.DataFrame
    weights: Array
    group_hashes: Array | None = None
    file_indices: Array | None = None  # only for streamed data: the position of each row

    def select_rows(self, row_indices: Array) -> Self:
        return type(self)(
            self.features.iloc[row_indices].reset_index(drop=True),
            self.targets.iloc[row_indices].reset_index(drop=True),
            self.weights[row_indices],
            None if self.group_hashes is None else self.group_hashes[row_indices],
            None if self.file_indices is None else self.file_indices[row_indices],
        )


@dataclass
class FitInputs:
    """The arguments of `fit` other than `X`, which are values or the names of columns."""

    y: TargetsLike | None
    sample_weight: WeightsLike
    groups: GroupsLike
    has_single_target: bool
    keep_totals: bool = False

    def check_file_size(self, X: FeaturesLike) -> None:
        """Applies the size limits before `X` is read, if it is a path."""
        if isinstance(X, str | os.PathLike):
            arguments = (self.sample_weight, self.groups)
            unused_count = sum(isinstance(argument, str) for argument in arguments)
            if isinstance(self.y, str | list):
                unused_count += len(to_name_list(self.y))
            check_file_size(X, ReadOptions(), unused_count)

    def drop_total_rows(self, chunk: TableChunk) -> TableChunk:
        """Returns `chunk` without the rows that are sums of other rows, unless `keep_totals`."""
        if self.keep_totals:
            return chunk
        columns = select_searched_columns(chunk.features.columns)
        rows = find_ordinary_rows(pd.concat([chunk.features[columns], chunk.targets], axis=1))
        if rows is None:
            return chunk
        chunk = chunk.select_rows(rows)  # a label such as "Total" may have forced the dtype object
        return chunk._replace(
            features=chunk.features.infer_objects(), targets=chunk.targets.infer_objects()
        )

    def create_chunk(self, frame: pd.DataFrame, feature_names: Collection[str]) -> TableChunk:
        """A column that `groups` names is not a feature, unless it is in `feature_names`."""
        features, targets, weights = to_labeled_data(
            frame, self.y, self.sample_weight, self.has_single_target
        )
        groups = self.groups
        if groups is None:
            return TableChunk(features, targets, weights)
        if isinstance(groups, str):
            features = match_columns(features, [groups])
            require_columns(features, [groups], "groups names a column that X lacks: X")
            labels = features[groups]
            if groups not in feature_names:
                features = features.drop(columns=groups)
            if not features.shape[1]:
                raise ValueError("X has no column other than those named by y and groups")
        elif np.shape(groups) == (len(features),):
            labels = pd.Series(np.asarray(groups), name="groups")
        else:
            raise ValueError(
                f"groups must have shape ({len(features)},), but has {np.shape(groups)}"
            )
        return TableChunk(features, targets, weights, _hash_groups(labels))


def _hash_groups(values: pd.Series) -> Array:
    label_indices, labels = to_labels(values)
    if "" in labels:
        raise ValueError("groups has missing values: give every row a group")
    keys = labels if are_case_sensitive_codes(labels) else list(map(fold_label, labels))
    return hash_array(np.array(keys, object))[label_indices]


@dataclass
class TableData:
    """Training data without its zero-weight rows."""

    sample: TableChunk  # all rows, unless the data is streamed
    has_column_names: bool
    row_count: int
    read_chunks: Callable[[], Iterator[TableChunk]] | None = None  # only for streamed data

    @classmethod
    def from_inputs(
        cls,
        X: FeaturesLike,
        inputs: FitInputs,
        column_types: Mapping[str, ColumnType],
        min_row_count: int,
        text_formats: Mapping[str, TextFormat] | None = None,
    ) -> Self:
        if text_formats is None:  # a fitted model ignores extra columns
            inputs.check_file_size(X)
        if reader := open_parquet_input(X):
            max_row_count = min(MAX_SAMPLE_ROWS, MAX_SAMPLE_CELLS // len(reader.column_names))
            if (sample_fraction := max_row_count / reader.row_count) < 1:
                return cls._from_large_file(reader, inputs, column_types, sample_fraction)
        frame, has_column_names = to_feature_frame(
            concatenate_chunks(iterate_chunks(X, column_types, inputs.keep_totals, text_formats)),
            min_row_count,
        )
        data = inputs.drop_total_rows(inputs.create_chunk(frame, column_types))
        if not data.weights.any():
            raise ValueError("sample_weight must not be all zero")
        repeat_counts = data.weights > 0
        if data.weights.sum() <= _MAX_REPEATED_ROWS and not (data.weights % 1).any():
            repeat_counts, data = data.weights, data._replace(weights=np.ones(len(data.weights)))
        if (repeat_counts != 1).any():
            data = data.select_rows(
                np.repeat(np.arange(len(data.weights)), repeat_counts.astype(int))
            )
        return cls(data, has_column_names, len(data.weights))

    def map_features(self, function: Callable[[pd.DataFrame], pd.DataFrame]) -> Self:
        """Returns a copy with `function` applied to the features of the sample and each chunk."""

        def map_chunk(chunk: TableChunk) -> TableChunk:
            return chunk._replace(features=function(chunk.features))

        result = replace(self, sample=map_chunk(self.sample))
        if read_chunks := self.read_chunks:
            result.read_chunks = lambda: map(map_chunk, read_chunks())
        return result

    @classmethod
    def _from_large_file(
        cls,
        reader: ParquetParts,
        inputs: FitInputs,
        feature_names: Collection[str],
        sample_fraction: float,
    ) -> Self:
        if not isinstance(inputs.y, str | list) or not all(
            isinstance(argument, str | None) for argument in (inputs.sample_weight, inputs.groups)
        ):
            raise ValueError(
                "for a large file, y, sample_weight and groups must be names of its columns"
            )

        def read_chunks() -> Iterator[TableChunk]:
            rows_processed = 0
            for table in reader:
                chunk = inputs.create_chunk(table.values, feature_names)
                chunk = chunk._replace(file_indices=rows_processed + np.arange(len(chunk.weights)))
                rows_processed += len(chunk.weights)
                yield chunk.select_rows(np.flatnonzero(chunk.weights))

        sample_chunks, row_count = [], 0
        seen_labels: set[object] = set()
        for chunk in read_chunks():
            row_indices = row_count + np.arange(len(chunk.weights))
            is_selected = hash_to_unit_interval(row_indices + _SAMPLING_SALT) < sample_fraction
            if inputs.has_single_target:  # include the first row of each class, however rare
                labels = chunk.targets.iloc[:, 0].drop_duplicates()
                is_selected[labels.index[~labels.isin(seen_labels)]] = True
                seen_labels.update(labels.iloc[: max(MAX_SAMPLE_ROWS // 100 - len(seen_labels), 0)])
            sample_chunks.append(chunk.select_rows(np.flatnonzero(is_selected)))
            row_count += len(row_indices)
        features, targets, weights, group_hashes, file_indices = zip(*sample_chunks, strict=True)
        sample = TableChunk(
            pd.concat(features, ignore_index=True),
            pd.concat(targets, ignore_index=True),
            np.concatenate(weights),
            None if inputs.groups is None else np.concatenate(group_hashes),
            np.concatenate(file_indices),
        )
        return cls(sample, True, row_count, read_chunks)
