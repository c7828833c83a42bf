"""Features of a numeric covariate relative to its earlier values in the same series.

One z-score over all series hides a change that is small beside the differences between them, such
as a discount on the cheapest item.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from ..._utils.types import Array
from ..preprocessing.schema import EncodedColumns
from .panel import UNKNOWN_SERIES_KEY, Panel
from .smoother import Smoother

# A column gets relative features if, in this fraction of the series in which it varies, its
# standard deviation is below this fraction of that over all series.
_MIN_SERIES_FRACTION, _MAX_STD_RATIO = 0.1, 0.4


@dataclass
class SeriesMedians:
    """Each series' median of the covariates whose scale differs, such as its regular price.

    They are stored, because a discount may fill most of a short history.

    Attributes:
        column_indices: the covariates' indices in the numbers of `Schema.transform`.
        series_keys: the known series, in ascending order.
        medians: [series, column].
    """

    column_indices: list[int]
    series_keys: Array
    medians: Array

    @classmethod
    def create_empty(cls, column_indices: list[int]) -> Self:
        return cls(column_indices, np.zeros(0, np.int64), np.zeros((0, len(column_indices))))

    def extend(self, panel: Panel, series_keys: Array, numbers: Array) -> Self:
        """Returns a copy that includes the series of `panel`. `numbers` is [grid, column]."""
        if not self.column_indices:
            return self
        is_known = series_keys != UNKNOWN_SERIES_KEY
        new_medians = self._compute_medians(panel, series_keys, numbers)[is_known]
        keys, indices = np.unique(np.r_[series_keys[is_known], self.series_keys], return_index=True)
        medians = np.vstack([new_medians, self.medians])[indices]
        return replace(self, series_keys=keys, medians=medians)

    def append_ratios(
        self, panel: Panel, series_keys: Array, grid: EncodedColumns
    ) -> EncodedColumns:
        """Appends to `grid` each covariate over its median, or NaN unless that is positive."""
        if not self.column_indices:
            return grid
        medians = self._compute_medians(panel, series_keys, grid.numbers)
        divisors = np.where(medians > 0, medians, np.nan)[panel.series_indices]
        ratios = _replace_extremes(grid.numbers[:, self.column_indices]) / divisors
        return EncodedColumns(grid.codes, np.hstack([grid.numbers, ratios]))

    def _compute_medians(self, panel: Panel, series_keys: Array, numbers: Array) -> Array:
        """Returns shape [series, column]. Medians that are not stored come from `numbers`."""
        medians: Array = (
            pd.DataFrame(self.medians, self.series_keys).reindex(series_keys).to_numpy()
        )
        is_missing = np.isnan(medians)
        rows = np.flatnonzero(is_missing.any(1)[panel.series_indices])
        values = pd.DataFrame(_replace_extremes(numbers[np.ix_(rows, self.column_indices)]))
        new_medians = values.groupby(panel.series_indices[rows]).quantile(0.5, "higher")
        return np.where(is_missing, new_medians.reindex(range(len(medians))).to_numpy(), medians)


def select_relative_columns(panel: Panel, numbers: Array) -> list[int]:
    """Returns the indices of the columns of `numbers`, [grid, column], whose scale differs."""
    selected_indices = []
    for index, column in enumerate(numbers.T):
        values = pd.Series(_replace_extremes(column))
        stds = values.groupby(panel.series_indices).std()
        is_flag = values.nunique() <= 2
        if (
            not is_flag
            and stds[stds > 0].quantile(_MIN_SERIES_FRACTION) < _MAX_STD_RATIO * values.std()
        ):
            selected_indices.append(index)
    return selected_indices


def compute_relative_features(panel: Panel, numbers: Array) -> list[Array]:
    """Returns two arrays of shape [grid] for each column of `numbers`.

    They are the deviation from the series' long-run level, in units of the series' typical
    magnitude and of its typical change. Each depends only on the values up to its own time.
    """
    features, smoother = [], Smoother(replaces_only_extremes=True, max_drift_fraction=0.5)
    for column in numbers.T:
        values = _replace_extremes(column)
        states = smoother.compute_states(values, panel.bounds, [1])
        errors = np.where(states["error"] > 0, states["error"], np.inf)
        residuals: Array = values - states["level"]
        deviations = residuals / errors - states["levels"][:, -1]
        features += [deviations / np.maximum(states["size"], 1e-9), deviations]
    return features


def _replace_extremes(values: Array) -> Array:
    """Replaces with NaN the values that are infinite, or whose square would be."""
    return np.where(np.abs(values) < 1e150, values, np.nan)
