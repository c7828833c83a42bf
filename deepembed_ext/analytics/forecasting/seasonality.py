"""Selection of season lengths, from the calendar or from the autocorrelation."""

import numpy as np
from scipy import fft, signal

from .panel import Panel

_MAX_SERIES_COUNT, _MAX_STEP_COUNT, _MAX_LAG = 300, 3000, 400


def select_seasons(panel: Panel, requested_season: int | None) -> list[int]:
    """Returns one or two season lengths in steps, in ascending order. [1] means no season."""
    seasons = panel.calendar.get_seasons()
    if requested_season is not None:
        multiples = [
            season
            for season in seasons
            if season > requested_season and season % requested_season == 0
        ]
        seasons = [int(requested_season), *multiples[-1:]]
    elif panel.calendar.unit == "number":
        seasons = [detect_season(panel)]
    # An inferred season needs a series of more than 1.5 cycles.
    max_length = np.diff(panel.bounds).max()
    return [
        season for season in seasons if season == requested_season or 1.5 * season < max_length
    ] or [1]


def detect_season(panel: Panel) -> int:
    """Returns the lag of the first prominent peak of the mean autocorrelation, or 1."""
    weighted_sums, weights = np.zeros((2, _MAX_LAG + 2))
    for series in np.unique(np.linspace(0, panel.series_count - 1, _MAX_SERIES_COUNT).astype(int)):
        values = panel.values[panel.bounds[series] : panel.bounds[series + 1]][-_MAX_STEP_COUNT:]
        observed = np.flatnonzero(~np.isnan(values))
        if len(observed) < 8 or np.ptp(values[observed]) == 0:
            continue
        detrended = signal.detrend(np.interp(np.arange(len(values)), observed, values[observed]))
        lag_count = min(len(values) * 2 // 5, _MAX_LAG) + 2
        power_spectrum = np.abs(fft.rfft(detrended, 2 * len(detrended))) ** 2
        autocovariance = fft.irfft(power_spectrum)[:lag_count]
        weighted_sums[:lag_count] += autocovariance / max(autocovariance[0], 1e-300) * len(observed)
        weights[:lag_count] += len(observed)
    autocorrelation = (weighted_sums / np.maximum(weights, 1))[weights > weights[0] / 2]
    peaks, peak_properties = signal.find_peaks(autocorrelation, prominence=0)
    heights = autocorrelation[peaks] - autocorrelation[peak_properties["left_bases"]]
    if not len(peaks) or heights.max() < max(0.1, 5 / np.sqrt(weights[0])):
        return 1
    lag = int(peaks[heights >= 0.7 * heights.max()][0])
    return lag if autocorrelation[lag] > 0 else 1
