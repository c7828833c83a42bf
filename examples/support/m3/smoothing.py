"""Classical forecasts of one positive series, from statsmodels."""

import warnings

import numpy as np
from statsmodels.tools.sm_exceptions import ConvergenceWarning
from statsmodels.tsa.forecasting.theta import ThetaModel
from statsmodels.tsa.holtwinters import ExponentialSmoothing


def forecast_theta(history: np.ndarray, season: int, horizon: int) -> np.ndarray:
    """Forecasts `horizon` steps of `history`, whose period is `season`, by the Theta method."""
    return ThetaModel(history, period=season).fit().forecast(horizon).to_numpy()


def forecast_exponential_smoothing(history: np.ndarray, season: int, horizon: int) -> np.ndarray:
    """Forecasts `horizon` steps of `history` with the best of six models by AICc.

    The trend is absent, linear or damped, with or without a seasonal factor of period `season`.
    """
    # The optimizer may fail to converge or may overflow. Such fits are still compared by AICc.
    with warnings.catch_warnings(), np.errstate(invalid="ignore"):
        warnings.simplefilter("ignore", ConvergenceWarning)
        fits = [
            ExponentialSmoothing(
                history,
                trend=trend,
                damped_trend=damped,
                seasonal=seasonal,
                seasonal_periods=season,
            ).fit()
            for trend, damped in [(None, False), ("add", False), ("add", True)]
            for seasonal in (None, "mul")
        ]
    return min(fits, key=lambda fit: fit.aicc).forecast(horizon)
