"""Finds the value of a covariate beyond which the target has spikes.

Such spikes are an event. Otherwise the smoother would replace them as outliers.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from ..._utils.types import Array
from .events import Event

# In units of the series' median difference between the two neighbors of a value.
_MIN_SPIKE_HEIGHT = 5
_MAX_P_VALUE = 1e-3


def find_spikes(values: Array, before: Array, after: Array, series_indices: Array) -> Array:
    """Returns whether each value is far above or far below both of its neighbors."""
    lower, upper = np.fmin(before, after), np.fmax(before, after)
    heights = np.maximum(values - upper, lower - values)
    differences = pd.Series(before - after).abs()
    noise: Array = differences.groupby(series_indices).transform("median").to_numpy()
    return heights > _MIN_SPIKE_HEIGHT * noise


def generate_threshold_events(template: Event, numbers: Array, is_spike: Array) -> Iterator[Event]:
    """Yields a constant and a proportional effect for each tail of `numbers` that has spikes."""
    if not is_spike.any() or is_spike.mean() >= 0.5:
        return
    median = float(np.quantile(numbers, 0.5, method="lower"))
    spike_odds = float(is_spike.sum() / np.sum(~is_spike))
    for sign in (1, -1):
        deviations: Array = sign * (numbers - median)
        is_tail = deviations > 0
        levels, level_indices = np.unique(deviations[is_tail], return_inverse=True)
        scores = np.bincount(level_indices, np.where(is_spike[is_tail], 1, -1))
        # For each level, the spikes minus the other rows at that level or beyond.
        margins = scores[::-1].cumsum()[::-1]
        # If spikes are independent of `numbers`, a margin of m has probability `spike_odds**m`.
        if not len(margins) or spike_odds ** max(margins.max(), 0) > _MAX_P_VALUE:
            continue
        index = int(margins.argmax())
        last_normal = float(levels[index - 1]) if index else 0.0
        midpoint = (last_normal + float(levels[index])) / 2
        max_deviation = float(deviations[is_spike].max())
        for threshold, limit in ((midpoint, midpoint), (last_normal, max_deviation)):
            yield replace(
                template,
                value=median,
                deviation_range=sorted([0.0, sign * limit]),
                deviation_threshold=threshold,
            )
