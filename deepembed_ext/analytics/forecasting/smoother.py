"""The options of the exponential smoother in csrc/core/smoothing.h."""

from dataclasses import astuple, dataclass

from ..._utils.types import Array
from ...ops import native


@dataclass
class Smoother:
    """A model file stores these options, because the networks were trained on their results.

    Attributes:
        outlier_threshold: the minimum deviation of an outlier, in typical one-step errors.
        replaces_only_extremes: whether an outlier must also be several times the typical
            magnitude. Smaller spikes are then retained, as a forecast of the mean requires.
        max_drift_fraction: the fraction of the drift that is carried forward if it has persisted.
        bridges_gaps: whether drifts, levels and errors account for the time between two values.
        min_counter_increases: after this many increases and no decrease, a series is a counter,
            whose last value is a lower bound of its forecasts.
    """

    outlier_threshold: float = 10.0
    replaces_only_extremes: bool = False
    max_drift_fraction: float = 1.0
    bridges_gaps: bool = True
    min_counter_increases: float = 20.0

    def compute_states(self, values: Array, bounds: Array, seasons: list[int]) -> Array:
        """Returns the `State` at each of `values`. Series i is values[bounds[i]:bounds[i + 1]]."""
        return native.smooth_series(values, bounds, (seasons[0], seasons[-1]), *astuple(self))
