"""Decides which rows are copies of each other, and which must be on one side of every split."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from pandas.util import hash_array
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ..._utils.types import Array
from ..preprocessing.schema import EncodedColumns

# Too few feature combinations to hold some out.
_MAX_UNSPLITTABLE_COMBINATIONS = 50
# Features are discrete if their independent combinations are at most this many times those seen.
_MAX_COMBINATION_RATIO = 4
# Features also recur by chance if they occur with this many different targets on average.
_MIN_TARGETS_PER_COMBINATION = 1.1
# A target is discrete if two random rows have the same value with this probability.
_MIN_TARGET_COLLISION_PROBABILITY = 0.02
# Among rows that can be equal by chance, more repetitions than this are not taken for copying.
_MAX_COPY_COUNT = 10


class RowKeys(NamedTuple):
    """uint64 arrays of shape [row]."""

    identities: Array  # equal for the copies of a row
    split_keys: Array  # equal for rows that must share a validation set or a fold


@dataclass
class DuplicatePolicy:
    """Whether equal rows of a table are copies, or independent rows that are equal by chance.

    Rows with equal features normally stay together. But a table of a few discrete columns has every
    combination many times, and holding out whole combinations would make them unlearnable.
    """

    features_recur: bool
    rows_recur: bool  # the targets are equal by chance too
    copy_count: int  # the greatest common divisor of the multiplicities of the rows

    @classmethod
    def fit(cls, columns: EncodedColumns, targets: Array, feature_hashes: Array) -> Self:
        """`targets` has shape [row, target], and `feature_hashes` is `hash_rows(columns)`."""
        combination_count = len(pd.unique(feature_hashes))
        if 2 * combination_count > len(feature_hashes):
            return cls(False, False, 1)
        target_hashes = hash_rows(targets)
        multiplicities = _count_values(feature_hashes ^ hash_array(target_hashes))
        common_divisor = int(np.gcd.reduce(multiplicities))
        has_few_combinations = combination_count <= _MAX_UNSPLITTABLE_COMBINATIONS
        is_frequent = np.median(multiplicities) > _MAX_COPY_COUNT * common_divisor or (
            has_few_combinations and np.median(multiplicities) > _MAX_COPY_COUNT
        )
        log_independent_count = -sum(
            np.log(_compute_collision_probability(column))
            for column in (*columns.codes.T, *columns.numbers.T)
        )
        features_recur = bool(
            is_frequent
            or has_few_combinations
            or log_independent_count <= np.log(_MAX_COMBINATION_RATIO * combination_count)
            or len(multiplicities) >= _MIN_TARGETS_PER_COMBINATION * combination_count
        )
        has_discrete_target = (
            _compute_collision_probability(target_hashes) >= _MIN_TARGET_COLLISION_PROBABILITY
        )
        return cls(
            features_recur,
            features_recur and bool(is_frequent or has_discrete_target),
            common_divisor if common_divisor <= _MAX_COPY_COUNT else 1,
        )

    def compute_keys(
        self,
        feature_hashes: Array,
        targets: Array,
        weights: Array,
        group_hashes: Array | None,
        file_indices: Array | None = None,
    ) -> RowKeys:
        """`file_indices` has the positions of the rows, if they are part of a streamed file."""
        identities = feature_hashes ^ hash_array(hash_rows(targets))
        if self.rows_recur and file_indices is not None:
            identities = hash_array(file_indices)
        elif self.rows_recur:
            # Numbering equal rows in order of weight and group makes the input order irrelevant.
            tie_breakers = hash_rows(weights[:, None])
            order = np.argsort(
                tie_breakers if group_hashes is None else tie_breakers ^ group_hashes
            )
            occurrences = np.empty(len(order), np.int64)
            occurrences[order] = pd.Series(order).groupby(identities[order], sort=False).cumcount()
            identities = hash_array(identities ^ hash_array(occurrences // self.copy_count))
        if group_hashes is None:
            return RowKeys(identities, identities if self.features_recur else feature_hashes)
        if file_indices is None:
            group_hashes = _merge_groups_with_copies(group_hashes, identities)
        return RowKeys(identities, group_hashes)


def _merge_groups_with_copies(group_hashes: Array, identities: Array) -> Array:
    """Gives one key to groups that share a row, unless that would merge most of the table."""
    group_indices, distinct_hashes = pd.factorize(group_hashes, sort=True)
    identity_indices, distinct_identities = pd.factorize(identities)
    if len(distinct_identities) == len(identities):
        return group_hashes
    node_count = len(distinct_hashes) + len(distinct_identities)
    edges = group_indices, len(distinct_hashes) + identity_indices
    graph = coo_array((np.ones(len(identities)), edges), shape=(node_count, node_count))
    components = connected_components(graph, directed=False)[1][group_indices]
    if 2 * np.bincount(components).max() > len(components):
        return group_hashes
    return pd.Series(group_hashes).groupby(components).transform("min").to_numpy()


def _count_values(values: Array) -> Array:
    return np.bincount(pd.factorize(values, use_na_sentinel=False)[0])


def _compute_collision_probability(values: Array) -> float:
    return float(np.square(_count_values(values) / len(values)).sum())


def hash_rows(rows: EncodedColumns | Array) -> Array:
    """Returns a uint64 hash of each row, which is equal for rows with equal values."""
    matrices = list(rows) if isinstance(rows, EncodedColumns) else [rows]
    hashes = np.zeros(len(matrices[0]), np.uint64)
    for matrix in matrices:
        for column in matrix.T:
            # Adding zero gives float64 and turns -0.0 into 0.0. nan_to_num unifies NaN payloads.
            normalized_column = np.nan_to_num(column + np.zeros(1), nan=-1e-300)
            hashes = hash_array(hashes ^ normalized_column.view(np.uint64))
    return hashes


def mark_first_occurrences(keys: Array) -> Array:
    """Returns a boolean mask that selects one element for each distinct value of `keys`."""
    return ~pd.Index(keys).duplicated()


def hash_to_unit_interval(keys: Array) -> Array:
    """Maps each integer key to a deterministic, uniformly distributed number in [0, 1)."""
    return hash_array(hash_array(keys.astype(np.uint64) + np.uint64(1))) / 2.0**64 % 1
