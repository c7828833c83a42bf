"""Encodes a table's rows for training: without outlying targets, and without rare categories."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from ..._utils.types import Array
from ..preprocessing.rare_categories import (
    MIN_DISTINCT_ROWS,
    DistinctRowCounter,
    drop_rare_categories,
)
from ..preprocessing.schema import EncodedColumns, Schema
from .dataset import TableChunk, TableData
from .row_keys import DuplicatePolicy, hash_rows
from .targets import Target

# Maps encoded targets, shape [row, target], to a factor on each row's weight.
type WeightFunction = Callable[[Array], Array | float]

# A column that has more categories than this, all of them rare, is discarded for later fits too.
_MAX_EXTENSIBLE_RARE_CATEGORIES = 20


class TableRows(NamedTuple):
    """Arrays whose first axis is the row. The last two are those of `RowKeys`."""

    codes: Array
    numbers: Array
    targets: Array
    weights: Array
    identities: Array
    split_keys: Array

    @property
    def columns(self) -> EncodedColumns:
        return EncodedColumns(self.codes, self.numbers)

    def select_rows(self, rows: Array | slice) -> Self:
        return type(self)(*(array[rows] for array in self))

    def map_codes(self, code_maps: list[Array]) -> Self:
        """`code_maps[column_index][code]` is the new code."""
        codes = np.empty_like(self.codes)
        for column_index, code_map in enumerate(code_maps):
            codes[:, column_index] = code_map[self.codes[:, column_index]]
        return self._replace(codes=codes)


@dataclass
class TrainingTable:
    schema: Schema
    sample: TableRows  # all rows, unless the table is streamed
    row_count: int
    has_groups: bool
    keeps_rare_categories: bool
    read_chunks: Callable[[], Iterator[TableRows]] | None = None
    eval_rows: TableRows | None = None


def encode_table(
    data: TableData,
    sample_columns: EncodedColumns,
    schema: Schema,
    previous_schema: Schema | None,
    target: Target,
    compute_weight_factors: WeightFunction,
    eval_chunk: TableChunk | None,
    keeps_rare_categories: bool,
) -> tuple[TrainingTable, EncodedColumns]:
    """Returns the table, and the columns of its sample with the codes of rare categories too.

    Args:
        data: The training data.
        sample_columns: The features of `data.sample`, encoded by `schema`.
        schema: A schema that has every category of `data`.
        previous_schema: In an incremental fit, the schema of the fitted model.
        target: The fitted target.
        compute_weight_factors: Applies `class_weight`.
        eval_chunk: The rows of `eval_set`.
        keeps_rare_categories: The estimator's `keep_rare_categories`.
    """
    sample_hashes, sample_targets = hash_rows(sample_columns), target.encode(data.sample.targets)
    policy = DuplicatePolicy.fit(sample_columns, sample_targets, sample_hashes)

    def create_rows(
        chunk: TableChunk, columns: EncodedColumns, feature_hashes: Array, targets: Array
    ) -> TableRows:
        weights = chunk.weights * compute_weight_factors(targets)
        keys = policy.compute_keys(
            feature_hashes, targets, weights, chunk.group_hashes, chunk.file_indices
        )
        rows = TableRows(*columns, targets, weights, *keys)
        is_inlier = target.find_inliers(chunk.targets)
        return rows if is_inlier.all() else rows.select_rows(is_inlier)

    def encode_chunk(chunk: TableChunk) -> TableRows:
        columns = schema.transform(chunk.features)
        return create_rows(chunk, columns, hash_rows(columns), target.encode(chunk.targets))

    sample = create_rows(data.sample, sample_columns, sample_hashes, sample_targets)
    read_chunks = data.read_chunks
    if keeps_rare_categories:
        frequent_masks = [np.ones(len(entry), bool) for entry in schema.vocabularies.values()]
    else:
        all_chunks = map(encode_chunk, read_chunks()) if read_chunks else None
        frequent_masks = _find_frequent_categories(schema, sample, all_chunks)
    reduced_schema, code_maps = _drop_rare_categories(schema, previous_schema, frequent_masks)
    table = TrainingTable(
        reduced_schema,
        sample.map_codes(code_maps),
        data.row_count - (len(sample_targets) - len(sample.targets)),
        data.sample.group_hashes is not None,
        keeps_rare_categories,
    )
    if read_chunks:
        table.read_chunks = lambda: (
            encode_chunk(chunk).map_codes(code_maps) for chunk in read_chunks()
        )
    if eval_chunk:
        eval_rows = encode_chunk(eval_chunk)
        if not policy.rows_recur:
            eval_rows = eval_rows.select_rows(~np.isin(eval_rows.identities, sample.identities))
        if not len(eval_rows.targets):
            raise ValueError(
                "every row of eval_set is a training row or has an outlying target: "
                "pass other rows, or omit eval_set"
            )
        table.eval_rows = eval_rows.map_codes(code_maps)
    return table, sample.columns


def _find_frequent_categories(
    schema: Schema, sample: TableRows, all_chunks: Iterator[TableRows] | None
) -> list[Array]:
    """Returns a mask over the codes of each column. `all_chunks` is read only if necessary."""
    vocabularies = schema.vocabularies.values()
    counters = [DistinctRowCounter(len(vocabulary)) for vocabulary in vocabularies]

    def count_rows(rows: TableRows) -> None:
        for counter, codes in zip(counters, rows.codes.T, strict=True):
            counter.add_rows(codes, rows.identities)

    count_rows(sample)
    if all_chunks and any(
        (~counter.is_frequent[1:] & (vocabulary.counts >= MIN_DISTINCT_ROWS)).any()
        for counter, vocabulary in zip(counters, vocabularies, strict=True)
    ):
        for rows in all_chunks:
            count_rows(rows)
    return [counter.is_frequent for counter in counters]


def _drop_rare_categories(
    schema: Schema, previous_schema: Schema | None, frequent_masks: list[Array]
) -> tuple[Schema, list[Array]]:
    """Returns the reduced schema, and for each column the new code of each old code."""
    vocabularies, discarded_columns, code_maps = {}, dict(schema.discarded_columns), []
    rare_fractions = dict(schema.rare_fractions)
    for (name, vocabulary), mask in zip(schema.vocabularies.items(), frequent_masks, strict=True):
        is_retained = mask.copy()
        is_retained[: len(previous_schema.vocabularies[name]) if previous_schema else 1] = True
        vocabularies[name] = drop_rare_categories(vocabulary, is_retained)
        code_maps.append((is_retained.cumsum() - 1) * is_retained)
        if vocabulary.labels and not previous_schema:  # the schema counted copies as distinct rows
            dropped_fraction = 1 - vocabularies[name].counts.sum() / vocabulary.counts.sum()
            rare_fractions[name] = max(rare_fractions[name], float(dropped_fraction))
        has_many_categories = len(vocabulary.labels) > _MAX_EXTENSIBLE_RARE_CATEGORIES
        if has_many_categories and not vocabularies[name].labels:
            discarded_columns[name] = f"no category has {MIN_DISTINCT_ROWS} distinct rows"
    return replace(
        schema,
        vocabularies=vocabularies,
        discarded_columns=discarded_columns,
        rare_fractions=rare_fractions,
    ), code_maps
