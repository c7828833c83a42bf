"""A synthetic stand-in for the training rows, which explanations use as their reference.

A model file may hold no training rows. So the rows are grouped into strata by their prediction, and
each column is sampled independently within a stratum, which keeps only the correlation between
columns that the prediction reflects. Each sampled number is then replaced by an aggregate of its
nearest neighbors.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ..._utils.types import Array
from ..preprocessing.schema import EncodedColumns, Schema

SAMPLE_ROW_COUNT = 2048  # the training rows that a population summarizes
POPULATION_ROW_COUNT = 256
_MIN_STRATUM_SIZE, _MAX_STRATUM_COUNT = 32, 16
_MAX_RANKED_OUTPUTS = 16
# A number is stored exactly only if `_MIN_SHARED_COUNT` of `_NEIGHBOR_COUNT` rows have it.
_NEIGHBOR_COUNT, _MIN_SHARED_COUNT = 5, 3
# With fewer distinct rows, duplicates are a property of discrete columns, and not copies.
_MIN_DISTINCT_ROW_COUNT = 50
_QUANTILE_COUNT, _MAX_DISCRETE_VALUE_COUNT = 100, 32
_MIN_FREQUENT_FRACTION = 0.05


@dataclass
class ReferencePopulation:
    codes: Array  # [row, categorical input]
    numbers: Array  # [row, numeric input]
    # By number or date column: its percentiles, and all frequent values of a discrete column.
    column_values: dict[str, Array]
    row_count: int  # of the training data

    @classmethod
    def fit(
        cls,
        sample: EncodedColumns,
        source_columns: tuple[list[str], list[str]],
        predictions: Array,
        column_values: dict[str, Array],
        row_count: int,
    ) -> Self:
        """Summarizes `sample`, a random sample of the training rows, with its `predictions`.

        `source_columns` names the column that each code and each number derives from.
        """
        rng, strata = np.random.default_rng(0), _assign_strata(predictions)
        size = min(POPULATION_ROW_COUNT, len(strata))
        positions = ((np.arange(size) + 0.5) * len(strata) / size).astype(int)
        candidates = sample.take(_find_neighbor_candidates(sample))
        codes, numbers = (np.empty((size, array.shape[1]), array.dtype) for array in sample)
        code_sources, numeric_sources = (np.array(names, str) for names in source_columns)
        for name in dict.fromkeys([*source_columns[0], *source_columns[1]]):
            is_code, is_number = code_sources == name, numeric_sources == name
            inputs, candidate_inputs = (
                np.hstack([rows.numbers[:, is_number], rows.codes[:, is_code]])
                for rows in (sample, candidates)
            )
            # Evenly spaced in each stratum's sorted values, and then shuffled within the stratum.
            row_indices = np.lexsort((inputs[:, 0], strata))[positions]
            row_indices = row_indices[np.lexsort((rng.random(size), strata[row_indices]))]
            codes[:, is_code] = sample.codes[:, is_code][row_indices]
            if is_number.any():
                aggregates = _aggregate_neighbors(inputs[row_indices], candidate_inputs)
                numbers[:, is_number] = aggregates[:, : is_number.sum()]
        return cls(codes, numbers, column_values, row_count)

    @property
    def inputs(self) -> EncodedColumns:
        return EncodedColumns(self.codes, self.numbers)

    def merge(self, other: Self) -> Self:
        """Returns the mixture of both populations, in proportion to their training row counts."""
        row_count = self.row_count + other.row_count

        def mix_rows(first: Array, second: Array, size: int) -> Array:
            first_size = round(size * self.row_count / row_count)
            selections = (first, first_size), (second, size - first_size)
            rng = np.random.default_rng(0)
            return np.concatenate(
                [rows[np.resize(rng.permutation(len(rows)), count)] for rows, count in selections]
            )

        column_values = {}
        for name, values in self.column_values.items():
            other_values = other.column_values[name]
            column_values[name] = np.union1d(values, other_values)
            if len(column_values[name]) > _MAX_DISCRETE_VALUE_COUNT and len(values) * len(
                other_values
            ):
                column_values[name] = np.sort(mix_rows(values, other_values, _QUANTILE_COUNT))
        return type(self)(
            mix_rows(self.codes, other.codes, POPULATION_ROW_COUNT),
            mix_rows(self.numbers, other.numbers, POPULATION_ROW_COUNT),
            column_values,
            row_count,
        )


def summarize_columns(schema: Schema, numbers: Array) -> dict[str, Array]:
    """Returns `ReferencePopulation.column_values` for `schema.transform(frame).numbers`."""
    column_values: dict[str, Array] = {}
    for name, column in zip(schema.get_numeric_source_columns(), numbers.T, strict=True):
        if name in column_values:  # the first number of a date column is its time
            continue
        values, counts = np.unique(column[np.isfinite(column)], return_counts=True)
        column_values[name] = values[counts >= _MIN_SHARED_COUNT]
        is_discrete = len(values) <= _MAX_DISCRETE_VALUE_COUNT and (
            2 * len(column_values[name]) >= len(values)
        )
        if not is_discrete:
            ranks = (np.arange(_QUANTILE_COUNT) + 0.5) * counts.sum() / _QUANTILE_COUNT
            quantiles = values[np.searchsorted(counts.cumsum(), ranks)]
            # Only a frequent value counts as shared, because a rare one may be a copied row.
            is_frequent = counts >= max(_MIN_FREQUENT_FRACTION * counts.sum(), _MIN_SHARED_COUNT)
            candidates = values.repeat(np.where(is_frequent, _MIN_SHARED_COUNT, 1))
            column_values[name] = np.sort(
                _aggregate_neighbors(quantiles[:, None], candidates[:, None])[:, 0]
            )
    return column_values


def _assign_strata(predictions: Array) -> Array:
    """Returns each row's stratum, by its rank on the first principal component of `predictions`."""
    outputs = np.nan_to_num(predictions.reshape(len(predictions), -1))
    outputs = outputs[:, np.argsort(outputs.std(0))[-_MAX_RANKED_OUTPUTS:]]
    scores = np.linalg.svd(outputs - outputs.mean(0), full_matrices=False)[0][:, 0]
    stratum_count = np.clip(len(scores) // _MIN_STRATUM_SIZE, 1, _MAX_STRATUM_COUNT)
    return scores.argsort(kind="stable").argsort() * stratum_count // len(scores)


def _find_neighbor_candidates(sample: EncodedColumns) -> Array:
    """Returns row indices without duplicates, because a mean of copies would equal the original."""
    row_indices = {row.tobytes(): index for index, row in enumerate(np.hstack(sample))}
    if len(row_indices) < _MIN_DISTINCT_ROW_COUNT:
        return np.arange(len(sample.codes))
    return np.fromiter(row_indices.values(), np.intp)


def _aggregate_neighbors(points: Array, candidates: Array) -> Array:
    """Replaces each finite element of `points` by an aggregate over its row's nearest `candidates`.

    The aggregate is the value that enough neighbors share, or else their mean.
    """
    neighbors = _find_neighbors(points, candidates)  # [point, neighbor, input]
    is_finite = np.isfinite(neighbors)
    weights = is_finite / is_finite.sum(1, keepdims=True).clip(1)
    means = (np.where(is_finite, neighbors, 0) * weights).sum(1)
    means = np.where((neighbors == neighbors.round()).all(1), means.round(), means)
    medians = np.sort(neighbors, 1)[:, neighbors.shape[1] // 2]
    is_shared = (neighbors == medians[:, None]).sum(1) >= _MIN_SHARED_COUNT
    return np.where(np.isfinite(points), np.where(is_shared, medians, means), points)


def _find_neighbors(points: Array, candidates: Array) -> Array:
    if points.shape[1] == 1:  # the adjacent values in sorted order
        values = np.sort(candidates[np.isfinite(candidates)])
        if not len(values):
            return points[:, None]
        count = min(_NEIGHBOR_COUNT, len(values))
        centers = sum(np.searchsorted(values, points, side) for side in ("left", "right")) - 1
        starts = np.clip(centers // 2 - count // 2, 0, len(values) - count)
        return values[starts + np.arange(count)][..., None]
    # Ranks, because outliers would dominate a distance between z-scores. NaN ranks last.
    sorted_columns = np.sort(candidates, 0).T
    point_ranks, candidate_ranks = (
        np.array(list(map(np.searchsorted, sorted_columns, rows.T)), np.float64).T
        for rows in (points, candidates)
    )
    distances = np.square(candidate_ranks).sum(1) - 2 * point_ranks @ candidate_ranks.T
    count = min(_NEIGHBOR_COUNT, len(candidates))
    return candidates[np.argpartition(distances, count - 1)[:, :count]]
