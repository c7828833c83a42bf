"""Separates the erroneous values of a numeric target from its real tail.

An error is isolated: the gap below it is too wide for the tail of the other values. A long tail has
no such gap, and a second population has many rows or is identified by a feature.
"""

import re

import numpy as np

from ..._utils.types import Array
from ..preprocessing.schema import EncodedColumns

_MIN_INLIER_COUNT = 10  # of values that differ from the median
_MAX_OUTLIER_COUNT = 10  # excluding sentinels
_MAX_OUTLIER_FRACTION = 0.1
_MIN_GAP_RATIO = 5
# In a Pareto tail, the log ratio of the two largest values is exponentially distributed, with the
# Hill estimate as its mean. It exceeds this multiple of the mean with a probability of 0.001.
_GAP_HILL_MULTIPLE = 7
_MIN_HILL_COUNT, _MAX_HILL_COUNT = 5, 50
_MIN_POPULATION_ROWS = 3
# Missing-value codes: repeated digits, the limits of integer types, and huge magnitudes.
_SENTINEL_PATTERN = re.compile(r"(\d)\1+|9{3,}\d|3276[78]|65535|214748364[78]|4294967295|\d{16,}")


def fit_inlier_bounds(values: Array, columns: EncodedColumns) -> tuple[float, float] | None:
    """Returns the range outside which a target value is an error, or None for too few `values`."""
    median = np.quantile(values, 0.5, method="lower")
    deviations = np.sort(np.abs(values[values != median] - median))
    if len(deviations) < _MIN_INLIER_COUNT:
        return None
    min_inlier_count = max(_MIN_INLIER_COUNT, len(deviations) - _MAX_OUTLIER_FRACTION * len(values))
    gap_indices = np.flatnonzero(deviations[1:] > _MIN_GAP_RATIO * deviations[:-1]) + 1
    for inlier_count in gap_indices[gap_indices >= min_inlier_count]:
        lower_bound, upper_bound = _extrapolate_bounds(median, deviations[:inlier_count])
        is_outlier = (values < lower_bound) | (values > upper_bound)
        if (
            is_outlier.sum() == len(deviations) - inlier_count
            and _count_non_sentinels(values[is_outlier]) <= _MAX_OUTLIER_COUNT
            and not _is_identified_by_feature(is_outlier, columns)
        ):
            return lower_bound, upper_bound
    return _extrapolate_bounds(median, deviations)


def _extrapolate_bounds(median: float, deviations: Array) -> tuple[float, float]:
    """Returns the range that further values can reach, given the sorted, positive `deviations`."""
    tail_count = np.clip(len(deviations) // 4, _MIN_HILL_COUNT, _MAX_HILL_COUNT)
    log_tail = np.log(deviations[-tail_count - 1 :])
    log_gap = max(np.log(_MIN_GAP_RATIO), _GAP_HILL_MULTIPLE * (log_tail[1:] - log_tail[0]).mean())
    half_width = np.exp(min(log_tail[-1] + log_gap, 700))
    # The bounds are stored, so they are rounded: otherwise they would reveal the extreme values.
    step = 2 ** np.floor(np.log2(half_width) - 2)
    return (
        float(np.floor((median - half_width) / step) * step),
        float(np.ceil((median + half_width) / step) * step),
    )


def _count_non_sentinels(values: Array) -> int:
    magnitudes, counts = np.unique(np.abs(values), return_counts=True)
    is_sentinel = [bool(_SENTINEL_PATTERN.fullmatch(str(int(value)))) for value in magnitudes]
    return int(counts[~np.array(is_sentinel)].sum())


def _is_identified_by_feature(is_selected: Array, columns: EncodedColumns) -> bool:
    """Whether the selected rows are at least half of one category, or of one numeric interval."""
    selected_count = is_selected.sum()
    if selected_count < _MIN_POPULATION_ROWS:
        return False
    for codes in columns.codes.T:
        selected_codes = np.unique(codes[is_selected])
        has_shared_codes = len(selected_codes) * _MIN_POPULATION_ROWS <= selected_count
        if has_shared_codes and np.isin(codes, selected_codes).sum() <= 2 * selected_count:
            return True
    for numbers in columns.numbers.T:
        selected = numbers[is_selected]
        interval_count = ((selected.min() <= numbers) & (numbers <= selected.max())).sum()
        if selected_count <= interval_count <= 2 * selected_count:
            return True
    return False
