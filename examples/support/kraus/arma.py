"""One ARMA(p, 1) model for all series, by conditional least squares.

Kraus et al. fit a single model of 50 or 100 parameters, an order at which a state-space fit is very
slow. The coefficients are unconstrained, so the model also covers ARIMA(p - 1, 1, 1).
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.optimize import minimize_scalar
from scipy.signal import lfilter


def _invert_moving_average(values: np.ndarray, theta: float) -> np.ndarray:
    """Filters out the MA(1) term with coefficient `theta`, leaving a pure autoregression."""
    return lfilter([1], [1, theta], values.astype(float))


def fit_arma(histories: list[np.ndarray], order: int) -> tuple[np.ndarray, float]:
    """Fits centered `histories`. Returns `order` AR coefficients, oldest first, and the MA one."""

    def solve_autoregression(theta: float) -> tuple[np.ndarray, float]:
        gram = np.zeros((order + 1, order + 1))
        for history in histories:
            if len(history) > order:
                rows = sliding_window_view(_invert_moving_average(history, theta), order + 1)
                rows = np.ascontiguousarray(rows)
                gram += rows.T @ rows
        weights = np.linalg.lstsq(gram[:-1, :-1], gram[:-1, -1], rcond=None)[0]
        return weights, gram[-1, -1] - weights @ gram[:-1, -1]

    search_options = {"bounds": (-0.99, 0.99), "options": {"xatol": 0.01}}
    theta = minimize_scalar(lambda theta: solve_autoregression(theta)[1], **search_options).x
    return solve_autoregression(theta)[0], theta


def forecast_arma(
    values: np.ndarray, series: np.ndarray, is_test: np.ndarray, order: int, horizon: int
) -> np.ndarray:
    """Fits ARMA(`order`, 1) and forecasts the rows where `is_test`, `horizon` steps at a time.

    `values` are centered, `series` gives each row's series id, and each series' rows are in time
    order.
    """
    groups = [np.flatnonzero(series == name) for name in np.unique(series)]
    weights, theta = fit_arma([values[rows[~is_test[rows]]] for rows in groups], order)
    forecasts = np.zeros(len(values))
    for rows in groups:
        padded = np.pad(_invert_moving_average(values[rows], theta), (order, 0))
        test_indices = np.flatnonzero(is_test[rows])
        paths = sliding_window_view(padded, order)[test_indices[::horizon]]
        for _ in range(horizon):
            paths = np.column_stack([paths, paths[:, -order:] @ weights])
        horizon_forecasts = paths[:, order:] + theta * paths[:, order - 1 : -1]
        forecasts[rows[test_indices]] = horizon_forecasts.ravel()[: len(test_indices)]
    return forecasts[is_test]
