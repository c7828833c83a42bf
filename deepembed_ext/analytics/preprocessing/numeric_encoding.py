"""Encodes numeric columns as z-scores and bin indices."""

from dataclasses import dataclass, replace

import numpy as np

from ..._utils.types import Array
from .rare_categories import MIN_DISTINCT_ROWS
from .vocabulary import UNKNOWN

# Soft clipping approaches this bound, so that one outlier cannot dominate a batch.
_SOFT_LIMIT = 3.0
# In typical deviations from the median. For a normal distribution, it is 6.7 standard deviations.
_OUTLIER_DEVIATIONS = 10
_MAX_OUTLIER_FRACTION = 0.1
# A robust std does not bound the z-score of an outlier, so this does.
_ROBUST_Z_LIMIT = 30.0


def compute_inlier_range(values: Array) -> tuple[float, float]:
    """Returns the bounds outside which an element of `values`, which are finite, is an outlier.

    The typical deviation ignores values equal to the median. Otherwise it would be 0 for a rare
    flag or a zero-inflated column, and all of their information would count as outliers.
    """
    median = np.quantile(values, 0.5, method="lower")
    deviations = np.sort(np.abs(values - median))
    nonzero_deviations = deviations[np.searchsorted(deviations, 0, "right") :]
    if not len(nonzero_deviations):
        return float(median), float(median)
    # A repeated sentinel can outnumber a flag's nonzero rows, but is only one distinct value.
    distinct_deviations = nonzero_deviations[np.diff(nonzero_deviations, prepend=0) > 0]
    typical_deviation = min(
        candidates[(len(candidates) - 1) // 2]
        for candidates in (nonzero_deviations, distinct_deviations)
    )
    max_outlier_count = int(_MAX_OUTLIER_FRACTION * len(values))
    # The second term keeps a large cluster of distant values, with a margin for its own spread.
    half_width = max(
        _OUTLIER_DEVIATIONS * typical_deviation, 2 * deviations[-1 - max_outlier_count]
    )
    return float(median - half_width), float(median + half_width)


def _select_finite(values: Array) -> Array:
    """Returns float64 values whose squares do not overflow."""
    return values[np.isfinite(values)].astype(np.float64).clip(-1e150, 1e150)


@dataclass
class Scaler:
    """The mean and standard deviation of a column."""

    mean: float
    std: float  # 0 for a constant column
    z_limit: float = 1e9  # z-scores are clipped to this magnitude

    @classmethod
    def fit(cls, values: Array) -> "Scaler":
        """Fits to `values`, shape [row_count], without their outliers, such as a sentinel 9999."""
        inliers = _select_finite(values)
        if len(inliers):
            lower_bound, upper_bound = compute_inlier_range(inliers)
            inliers = inliers[(lower_bound <= inliers) & (inliers <= upper_bound)]
        return replace(cls.from_moments(inliers), z_limit=_ROBUST_Z_LIMIT)

    @classmethod
    def from_moments(cls, values: Array) -> "Scaler":
        """Fits to all finite elements of `values`, shape [row_count]."""
        finite_values = _select_finite(values)
        if len(finite_values) == 0 or finite_values.min() == finite_values.max():
            return cls(float(finite_values[:1].sum()), 0.0)
        return cls(float(finite_values.mean()), float(finite_values.std()))

    def standardize(self, values: Array) -> Array:
        """Returns `values` standardized, as float32, with 0 where they are NaN."""
        if not self.std:
            return np.zeros(len(values), np.float32)
        clip_limit = self.z_limit * self.std
        z_scores = ((values - self.mean).clip(-clip_limit, clip_limit) / self.std).astype(
            np.float32
        )
        z_scores[np.isnan(z_scores)] = 0
        return z_scores

    def standardize_and_clip(self, values: Array) -> Array:
        """Standardizes `values`, then clips them smoothly to (-3, 3)."""
        z_scores = self.standardize(values)
        return z_scores / np.sqrt(1 + np.square(z_scores / _SOFT_LIMIT))


@dataclass
class Knots:
    """Divides a column into intervals with about equal row counts.

    Attributes:
        values: The interval boundaries, in ascending order.
        counts: The number of rows nearest to each knot.
        has_missing: Whether the column had NaN.
    """

    values: Array
    counts: Array
    has_missing: bool

    @classmethod
    def fit(cls, values: Array, interval_count: int) -> "Knots":
        """Fits at most `interval_count` + 1 knots to `values`, shape [row_count]."""
        finite_values = np.sort(values[np.isfinite(values)])
        distinct_values, counts = np.unique(finite_values, return_counts=True)
        if len(distinct_values) > interval_count + 1:
            # A value's weight is capped at half an interval, or many knots would coincide on it.
            cumulative_weights = np.minimum(counts, counts.sum() / interval_count / 2).cumsum()
            inner_indices = np.searchsorted(
                cumulative_weights, np.linspace(0, cumulative_weights[-1], interval_count + 1)[1:-1]
            )
            distinct_values = np.unique(distinct_values[[0, *inner_indices, -1]])
        # A rare value could identify its row, so its knot is the mean of the adjacent rows.
        starts, ends = (
            np.searchsorted(finite_values, distinct_values, side) for side in ("left", "right")
        )
        for index in np.flatnonzero(ends - starts < MIN_DISTINCT_ROWS):
            start = max(min(starts[index] - 1, len(finite_values) - MIN_DISTINCT_ROWS), 0)
            window = finite_values[start : start + MIN_DISTINCT_ROWS]
            distinct_values[index] = (window / len(window)).sum()
        distinct_values = np.unique(distinct_values)
        knots = cls(
            distinct_values if len(distinct_values) else np.zeros(1),
            counts,
            bool(np.isnan(values).any()),
        )
        knots.counts = np.bincount(knots.assign_bins(values), minlength=len(knots))[1:]
        return knots

    def __len__(self) -> int:
        """The number of bins, the one for missing values included."""
        return len(self.values) + 1

    def assign_bins(self, values: Array) -> Array:
        """Returns 1 + the index of the nearest knot to each of `values`, or UNKNOWN for NaN.

        Bins are centered on knots, so that rounding never moves a frequent value to another bin.
        """
        positions = np.interp(values, self.values, np.arange(len(self.values))).astype(np.float32)
        return np.where(np.isnan(values), UNKNOWN, positions + 1.5).astype(np.int32)
