"""The effects of the events that future covariates mark, such as closures and holidays.

A network learns little from a few rows, and a large effect distorts the smoother's state. So such
an effect is estimated directly, removed from the history, and applied to the forecast.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..._utils.types import Array
from ..preprocessing.schema import EncodedColumns

# Dividing a value by a smaller factor would amplify its noise, so the value counts as missing.
_MIN_INVERTIBLE_FACTOR = 0.25
# Only a closure gives a factor of exactly 0, which the network cannot correct.
_MIN_FACTOR = 1e-3


@dataclass
class Event:
    """The effect of one future covariate, which is `slope * intensity`.

    Attributes:
        is_categorical: whether `column_index` refers to the codes, rather than the numbers.
        column_index: the covariate's index in the result of `SeriesMedians.append_ratios`.
        value: the code or number that has intensity 1 or, with a `deviation_range`, intensity 0.
        deviation_range: if not None, the intensity is the number minus `value`, clipped to this.
        effect_type: "closure" sets the target to 0, "factor" multiplies it by 1 + the effect, and
            "offset" adds the effect to it.
        slope: the slope of most series.
        series_keys: the series with another slope, in ascending order.
        series_slopes: their slopes.
        deviation_threshold: a number within this distance of `value` has intensity 0.
    """

    is_categorical: bool
    column_index: int
    value: float
    deviation_range: list[float] | None
    effect_type: str
    slope: float
    series_keys: Array
    series_slopes: Array
    deviation_threshold: float = 0.0

    def compute_intensities(self, covariates: EncodedColumns) -> Array:
        """Returns the intensity in each row, which is 0 where the covariate is missing."""
        array = covariates.codes if self.is_categorical else covariates.numbers
        column = array[:, self.column_index]
        if self.deviation_range is None:
            return (column == self.value).astype(float)
        lower, upper = self.deviation_range
        deviations: Array = column - self.value
        is_event = np.abs(deviations) > self.deviation_threshold
        return np.where(is_event, deviations.clip(lower, upper), 0.0)

    def get_slopes(self, series_keys: Array) -> Array:
        """Returns the slope of each series."""
        slopes, has_slope = (
            np.full(len(series_keys), self.slope),
            np.isin(series_keys, self.series_keys),
        )
        slopes[has_slope] = self.series_slopes[
            self.series_keys.searchsorted(series_keys[has_slope])
        ]
        return slopes


class Effects(NamedTuple):
    """Arrays of shape [row]. A value is `factors * event_free_value + offsets`."""

    factors: Array
    offsets: Array

    def apply_to(self, values: Array) -> Array:
        """Adds the effects to event-free `values`, whose last axis is the row."""
        return self.factors * values + self.offsets

    def remove_from(self, values: Array, floor: float) -> Array:
        """Inverts `apply_to`, without taking a value below `floor`."""
        differences, lower_bounds = values - self.offsets, np.minimum(values, floor)
        divisors = np.where(self.factors < _MIN_INVERTIBLE_FACTOR, np.nan, self.factors)
        return np.maximum(differences, lower_bounds) / divisors


def compute_intensities(events: list[Event], covariates: EncodedColumns) -> Array:
    """Returns shape [row, event]."""
    columns = [event.compute_intensities(covariates) for event in events]
    return np.column_stack([np.empty((len(covariates.codes), 0)), *columns])


def get_slopes(events: list[Event], series_keys: Array) -> Array:
    """Returns shape [series, event]."""
    columns = [event.get_slopes(series_keys) for event in events]
    return np.column_stack([np.empty((len(series_keys), 0)), *columns])


def combine_effects(events: list[Event], intensities: Array, slopes: Array) -> Effects:
    """Returns the joint effect of `events`, from arrays of shape [row, event]."""
    factors, offsets = np.ones(len(intensities)), np.zeros(len(intensities))
    # Offsets come first, so that a closure also cancels them.
    for index in np.argsort([event.effect_type != "offset" for event in events], kind="stable"):
        effect_type, effects = events[index].effect_type, intensities[:, index] * slopes[:, index]
        if effect_type == "offset":
            offsets += effects
        elif effect_type == "factor":
            factors *= np.maximum(1 + effects, _MIN_FACTOR)
        else:
            factors, offsets = factors * (1 + effects), offsets * (1 + effects)
    return Effects(factors, offsets)
