"""Target encoding: the target mean and row count for each value of a column or column pair.

Embeddings overfit values that have few rows. These statistics do not, because those of a training
row are computed only from the other folds. A fitted model keeps only the totals over all folds, and
only for keys with at least 3 distinct rows.

`code_columns` is a list of integer arrays of shape [row], and `centered_targets` is [target, row].
"""

from dataclasses import dataclass, replace
from itertools import combinations
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from ..._utils.types import Array
from ..preprocessing.numeric_encoding import Scaler
from ..preprocessing.rare_categories import MIN_DISTINCT_ROWS

FOLD_COUNT = 8
# Scales totals to the counts seen in training. Otherwise every prediction would be biased.
_TRAINING_FRACTION = np.float32(1 - 1 / FOLD_COUNT)
# Each gives one smoothed mean, as if the value had this many more rows at the global mean.
_PRIOR_ROW_COUNTS = (1.0, 10.0)
_MAX_HIGH_CARDINALITY_PAIRS = 36
_MAX_SCREENED_PAIRS = 4
# Bounds the row count times the number of high-cardinality pairs.
_MAX_PAIR_ENTRIES = 8_000_000

_MAX_SCREENING_ROWS = 50_000
_MAX_SCREENING_COLUMNS = 40
_MAX_SCREENING_ENTRIES = 2e7  # the row count times the number of pairs
_SCREENING_PRIOR_ROW_COUNT = 20
_MIN_INTERACTION_Z_SCORE = 4
_BACKFITTING_PASS_COUNT = 3


class EncodingRows(NamedTuple):
    """What target statistics are computed from, apart from the codes."""

    centered_targets: Array
    folds: Array
    is_distinct: Array  # selects one copy of each row
    keeps_rare_keys: bool = False


@dataclass
class TargetEncoding:
    """Target statistics by key. A key is a code, or a pair of codes."""

    column_indices: list[int]  # one or two indices into `code_columns`
    keys: Array  # sorted
    totals: Array  # [1 + target, key]: the row count, then the sum of each centered target
    scalers: list[Scaler]  # one for each feature

    @classmethod
    def fit(
        cls, column_indices: list[int], code_columns: list[Array], rows: EncodingRows
    ) -> tuple[Self, Array]:
        """Returns the encoding and its out-of-fold totals, as `extend` does."""
        empty_totals = np.zeros((len(rows.centered_targets) + 1, 0), np.float32)
        encoding = cls(column_indices, np.zeros(0, np.int64), empty_totals, [])
        encoding, fold_totals = encoding.extend(code_columns, rows)
        first_rows = slice(_MAX_SCREENING_ROWS)
        features = encoding._compute_unscaled_features(
            [column[first_rows] for column in code_columns], rows.folds[first_rows], fold_totals
        )
        encoding.scalers = [Scaler.from_moments(feature) for feature in features]
        # A nearly constant log count varies only with the fold sizes. A std of 0 drops it.
        if encoding.scalers[-1].std < 0.2:
            encoding.scalers[-1].std = 0.0
        return encoding, fold_totals

    def extend(self, code_columns: list[Array], rows: EncodingRows) -> tuple[Self, Array]:
        """Returns a copy whose totals include `rows`, and the totals that exclude each fold.

        The latter have shape [1 + target, fold, key]. They are for training only, because a
        difference between them can be the target of one row.
        """
        indices, keys = pd.factorize(
            np.concatenate([self.keys, self._compute_keys(code_columns)]), sort=True
        )
        previous_indices, row_key_indices = np.split(indices, [len(self.keys)])
        distinct_counts = np.bincount(row_key_indices[rows.is_distinct], minlength=len(keys))
        is_retained = (distinct_counts >= MIN_DISTINCT_ROWS) | rows.keeps_rare_keys
        is_retained[previous_indices] = True
        new_indices, key_count = is_retained.cumsum() - 1, is_retained.sum()
        is_counted = is_retained[row_key_indices]
        cells = (rows.folds * key_count + new_indices[row_key_indices])[is_counted]
        fold_sums = np.array(
            [
                np.bincount(cells, values, FOLD_COUNT * key_count).reshape(FOLD_COUNT, key_count)
                for values in (None, *rows.centered_targets[:, is_counted])
            ],
            np.float32,
        )
        totals = fold_sums.sum(1)
        fold_totals = totals[:, None] - fold_sums
        totals[:, new_indices[previous_indices]] += self.totals
        fold_totals[..., new_indices[previous_indices]] += self.totals[:, None] * _TRAINING_FRACTION
        return replace(self, keys=keys[is_retained], totals=totals), fold_totals

    def transform(
        self,
        code_columns: list[Array],
        folds: Array | None = None,
        fold_totals: Array | None = None,
    ) -> list[Array]:
        """Returns standardized features. Training rows pass their folds, and `extend`'s totals."""
        features = self._compute_unscaled_features(code_columns, folds, fold_totals)
        return [
            scaler.standardize_and_clip(feature)
            for scaler, feature in zip(self.scalers, features, strict=True)
            if scaler.std
        ]

    def _compute_keys(self, code_columns: list[Array]) -> Array:
        keys = code_columns[self.column_indices[0]].astype(np.int64)
        if len(self.column_indices) == 1:
            return keys
        return keys << 28 | code_columns[self.column_indices[1]]  # codes are below 2**28

    def _compute_unscaled_features(
        self, code_columns: list[Array], folds: Array | None, fold_totals: Array | None
    ) -> list[Array]:
        """Returns the smoothed means of each target, then the log count."""
        row_indices, unique_keys = pd.factorize(self._compute_keys(code_columns))
        if not len(self.keys):
            totals = np.zeros((len(self.totals), len(row_indices)), np.float32)
        else:
            key_indices = np.searchsorted(self.keys, unique_keys).clip(max=len(self.keys) - 1)
            is_known = (self.keys[key_indices] == unique_keys)[row_indices]
            if fold_totals is None:
                totals = self.totals[:, key_indices[row_indices]] * _TRAINING_FRACTION
            else:
                totals = fold_totals[:, folds, key_indices[row_indices]]
            totals *= is_known
        row_counts, *target_sums = totals
        smoothed_means = [
            target_sum / (row_counts + prior_row_count)
            for target_sum in target_sums
            for prior_row_count in _PRIOR_ROW_COUNTS
        ]
        return [*smoothed_means, np.log1p(row_counts)]


def select_encoded_columns(
    code_columns: list[Array],
    high_cardinality_indices: list[int],
    unpaired_indices: list[int],
    centered_targets: Array,
) -> list[list[int]]:
    """Returns the `column_indices` of each target encoding.

    These are each high-cardinality column, each column of `unpaired_indices`, pairs of
    high-cardinality columns, and the other pairs with the strongest interactions.
    """
    target_count, row_count = centered_targets.shape
    pairable_indices = [
        index for index in range(len(code_columns)) if index not in unpaired_indices
    ]
    z_scores = _score_interactions(code_columns, pairable_indices, centered_targets[0])
    high_cardinality_pairs, screened_pairs = [], []
    for pair in sorted(z_scores, key=lambda pair: -z_scores[pair]):
        if set(pair) <= set(high_cardinality_indices):
            high_cardinality_pairs.append(list(pair))
        elif z_scores[pair] > _MIN_INTERACTION_Z_SCORE:
            screened_pairs.append(list(pair))
    pair_budget = min(_MAX_HIGH_CARDINALITY_PAIRS // target_count, _MAX_PAIR_ENTRIES // row_count)
    return [
        *([index] for index in (*high_cardinality_indices, *unpaired_indices)),
        *high_cardinality_pairs[: min(max(pair_budget, 1), _MAX_HIGH_CARDINALITY_PAIRS)],
        *screened_pairs[:_MAX_SCREENED_PAIRS],
    ]


def _score_interactions(
    code_columns: list[Array], column_indices: list[int], centered_target: Array
) -> dict[tuple[int, int], float]:
    """Returns a z-score for the interaction of each column pair.

    It measures how an additive model's residuals correlate among rows with the same pair of codes.
    """
    codes = {
        index: pd.factorize(code_columns[index][:_MAX_SCREENING_ROWS])[0]
        for index in column_indices
    }
    effects, residuals = fit_additive_model(
        codes, centered_target[:_MAX_SCREENING_ROWS], _SCREENING_PRIOR_ROW_COUNT
    )
    # If there are many columns, only those with the largest main effects are paired.
    max_column_count = min(
        _MAX_SCREENING_COLUMNS, int(np.sqrt(2 * _MAX_SCREENING_ENTRIES / len(residuals)))
    )
    ranked_indices = sorted(column_indices, key=lambda index: -effects[index][codes[index]].var())
    squared_residuals = np.square(residuals)
    residual_powers = residuals, squared_residuals, np.square(squared_residuals)
    z_scores = {}
    for first_index, second_index in combinations(sorted(ranked_indices[:max_column_count]), 2):
        pair_codes = codes[first_index] * len(effects[second_index]) + codes[second_index]
        if len(effects[first_index]) * len(effects[second_index]) > len(residuals):
            pair_codes = pd.factorize(pair_codes)[0]  # keeps the results of bincount small
        weights = 1 / (np.bincount(pair_codes) + _SCREENING_PRIOR_ROW_COUNT)
        sums, square_sums, fourth_power_sums = (
            np.bincount(pair_codes, power) for power in residual_powers
        )
        # sums**2 - square_sums adds the products of the residuals of all distinct rows in a group.
        statistic = ((sums**2 - square_sums) * weights).sum()
        variance = 2 * ((square_sums**2 - fourth_power_sums) * weights**2).sum()
        z_scores[first_index, second_index] = float(statistic / np.sqrt(abs(variance) + 1e-9))
    return z_scores


def fit_additive_model(
    codes: dict[int, Array], centered_target: Array, prior_row_count: float
) -> tuple[dict[int, Array], Array]:
    """Returns the shrunken effect of each code of each column, and the residuals."""
    residuals = centered_target.astype(np.float64)
    inverse_counts = {
        index: 1 / (np.bincount(column) + prior_row_count) for index, column in codes.items()
    }
    effects = {index: np.zeros(len(inverse_counts[index])) for index in codes}
    for _ in range(_BACKFITTING_PASS_COUNT):
        for index, column in codes.items():
            residuals += effects[index][column]
            effects[index] = np.bincount(column, residuals) * inverse_counts[index]
            residuals -= effects[index][column]
    return effects, residuals
