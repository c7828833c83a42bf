"""Scores and significance tests that scikit-learn lacks. Arguments are aligned by position."""

import math
from numbers import Real
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

from ._utils.validation import check_count

__all__ = [
    "Comparison",
    "asymmetric_cost",
    "best_threshold",
    "diebold_mariano",
    "mase",
    "misclassification_cost",
    "normalized_gini",
    "paired_test",
    "smape",
]

FloatArray = NDArray[np.float64]


def smape(actual: ArrayLike, forecast: ArrayLike) -> float:
    """Computes the symmetric mean absolute percentage error.

    Args:
        actual: the observed values, of any shape.
        forecast: the forecasts, of the same shape.

    Returns:
        The mean of `200 * |actual - forecast| / (|actual| + |forecast|)`, from 0 to 200.
        A term in which both are zero counts as 0.
    """
    actual_values, forecast_values = _convert_pair(actual=actual, forecast=forecast)
    denominator = np.abs(actual_values) + np.abs(forecast_values)
    return float(
        200
        * np.mean(
            np.abs(actual_values - forecast_values) / np.where(denominator > 0, denominator, 1)
        )
    )


def mase(actual: ArrayLike, forecast: ArrayLike, history: ArrayLike, season: int = 1) -> float:
    """Computes the mean absolute scaled error of one series.

    Args:
        actual: the observed values, shape `[horizon]`.
        forecast: the forecasts, shape `[horizon]`.
        history: the values before the forecast, 1-D and longer than `season`.
        season: the lag of the seasonal naive forecast.

    Returns:
        The mean absolute error, divided by that of the seasonal naive forecast within `history`.
    """
    actual_values, forecast_values = _convert_pair(actual=actual, forecast=forecast)
    history_values = _convert_to_floats("history", history)
    if actual_values.ndim != 1 or history_values.ndim != 1:
        raise ValueError("mase scores one series: its arguments must be one-dimensional")
    check_count("season", season)
    if len(history_values) <= season:
        raise ValueError(
            f"history needs more than season={season} values, but has {len(history_values)}"
        )
    scale = np.mean(np.abs(history_values[season:] - history_values[:-season]))
    if scale == 0:
        raise ValueError(f"MASE is undefined: history repeats exactly with season={season}")
    return float(np.mean(np.abs(actual_values - forecast_values)) / scale)


def asymmetric_cost(actual: ArrayLike, forecast: ArrayLike, over: float, under: float) -> float:
    """Computes the cost of forecast errors, with a different unit cost in each direction.

    Args:
        actual: the observed values, of any shape.
        forecast: the forecasts, of the same shape.
        over: the cost of each unit by which `forecast` exceeds `actual`.
        under: the cost of each unit by which `actual` exceeds `forecast`.

    Returns:
        The total cost.
    """
    actual_values, forecast_values = _convert_pair(actual=actual, forecast=forecast)
    _check_costs(over=over, under=under)
    return float(
        np.sum(
            np.where(forecast_values > actual_values, over, under)
            * np.abs(forecast_values - actual_values)
        )
    )


def normalized_gini(actual: ArrayLike, score: ArrayLike) -> float:
    """Measures how well `score` ranks `actual`.

    Args:
        actual: amounts or 0/1 labels, shape `[row_count]`.
        score: the predictions, shape `[row_count]`. Ties get their mean rank, so the result does
            not depend on row order.

    Returns:
        1 for a perfect ranking and 0 for a random one. For 0/1 labels, it equals 2 AUC - 1.
    """
    actual_values, scores = _convert_1d_pair(actual=actual, score=score)
    if actual_values.min() == actual_values.max():
        raise ValueError("the Gini coefficient is undefined: actual has only one value")
    mean_rank = (len(actual_values) + 1) / 2
    return float(
        actual_values
        @ (stats.rankdata(scores) - mean_rank)
        / (actual_values @ (stats.rankdata(actual_values) - mean_rank))
    )


def misclassification_cost(
    actual: ArrayLike,
    score: ArrayLike,
    false_positive: float,
    false_negative: float,
    threshold: float = 0.5,
) -> float:
    """Computes the cost of predicting the positive class where `score >= threshold`.

    Args:
        actual: 0/1 or boolean labels, shape `[row_count]`.
        score: the predictions, shape `[row_count]`.
        false_positive: the cost of each false positive.
        false_negative: the cost of each false negative.
        threshold: the minimum score that is classified as positive.

    Returns:
        The total cost.
    """
    is_positive, scores = _convert_labels_and_scores(actual, score)
    _check_costs(false_positive=false_positive, false_negative=false_negative)
    if math.isnan(threshold):
        raise ValueError("threshold is NaN")
    is_flagged = scores >= threshold
    return float(
        false_positive * np.sum(is_flagged & ~is_positive)
        + false_negative * np.sum(~is_flagged & is_positive)
    )


def best_threshold(
    actual: ArrayLike, score: ArrayLike, false_positive: float, false_negative: float
) -> float:
    """Finds the threshold that minimizes `misclassification_cost`. Use it on validation rows.

    Args:
        actual: 0/1 or boolean labels, shape `[row_count]`.
        score: the predictions, shape `[row_count]`.
        false_positive: the cost of each false positive.
        false_negative: the cost of each false negative.

    Returns:
        One of the scores, -inf to classify every row as positive, or inf to classify none.
        Among thresholds of equal cost, the lowest.
    """
    is_positive, scores = _convert_labels_and_scores(actual, score)
    _check_costs(false_positive=false_positive, false_negative=false_negative)
    unique_scores, score_indices = np.unique(scores, return_inverse=True)
    false_negative_counts, true_negative_counts = (
        np.cumsum(np.bincount(score_indices[mask] + 1, minlength=len(unique_scores) + 1))
        for mask in (is_positive, ~is_positive)
    )
    costs = false_negative * false_negative_counts + false_positive * (
        true_negative_counts[-1] - true_negative_counts
    )
    return float(np.r_[-np.inf, unique_scores[1:], np.inf][np.argmin(costs)])


class Comparison(NamedTuple):
    """The result of `paired_test` or `diebold_mariano`.

    Attributes:
        difference: the mean of `losses - rival_losses`. Negative if the first model is better.
        statistic: the t statistic of `difference`.
        p_value: the two-sided p-value.
    """

    difference: float
    statistic: float
    p_value: float


def paired_test(losses: ArrayLike, rival_losses: ArrayLike) -> Comparison:
    """Runs Student's paired t-test on two models' losses for the same independent rows.

    Args:
        losses: the first model's loss on each row, shape `[row_count]`.
        rival_losses: the baseline model's loss on each row, shape `[row_count]`.

    Returns:
        A `Comparison` of the mean difference, t statistic and p-value.
    """
    return diebold_mariano(losses, rival_losses, lags=0)


def diebold_mariano(
    losses: ArrayLike,
    rival_losses: ArrayLike,
    *,
    time: ArrayLike | None = None,
    horizon: int = 1,
    lags: int | None = None,
) -> Comparison:
    """Tests whether two forecasts have the same mean loss, allowing for serial correlation.

    Args:
        losses: the first model's loss on each row, shape `[row_count]`.
        rival_losses: the baseline model's loss on each row, shape `[row_count]`.
        time: each row's date or number. Rows with equal times are pooled into one period, because
            series are correlated. By default, rows are consecutive periods.
        horizon: the forecast horizon in periods, which sets the default of `lags`.
        lags: the number of lags of the Newey-West variance. By default `horizon - 1`, for errors
            with the same cutoff, plus the cube root of the number of periods.

    Returns:
        A `Comparison` of the mean difference, t statistic and p-value.
    """
    model_losses, baseline_losses = _convert_1d_pair(losses=losses, rival_losses=rival_losses)
    differences = model_losses - baseline_losses
    difference = float(differences.mean())
    # Sums weight each period by its row count, consistent with `difference`.
    period_sums = np.bincount(
        _compute_period_indices(time, len(differences)), differences - difference
    )
    period_count = len(period_sums)
    check_count("horizon", horizon)
    if lags is None:
        lags = horizon - 1 + int(np.cbrt(period_count))
    check_count("lags", lags, 0)
    if period_count < lags + 2:
        raise ValueError(
            f"the test needs at least {lags + 2} rows or dates, but has {period_count}"
        )

    # Squared moving sums are equivalent to Bartlett's weights, and cannot be negative.
    moving_sums = np.convolve(period_sums, np.ones(lags + 1))
    variance = moving_sums @ moving_sums / (lags + 1) * period_count / (period_count - 1)
    standard_error = math.sqrt(variance) / len(differences)
    if difference == 0:
        return Comparison(0.0, 0.0, 1.0)
    statistic = (
        difference / standard_error if standard_error else math.copysign(math.inf, difference)
    )
    # The equivalent degrees of freedom of that window: more lags give a noisier variance.
    degrees_of_freedom = (period_count - 1) / np.sum(
        (1 - np.abs(np.arange(-lags, lags + 1)) / (lags + 1)) ** 2
    )
    return Comparison(
        difference, statistic, float(2 * stats.t.sf(abs(statistic), degrees_of_freedom))
    )


def _compute_period_indices(time: ArrayLike | None, row_count: int) -> NDArray[np.intp]:
    """Returns each row's index among the distinct times."""
    if time is None:
        return np.arange(row_count)
    labels = np.asarray(time)
    if labels.shape != (row_count,):
        raise ValueError(f"time has shape {labels.shape}, but the losses have shape {(row_count,)}")
    if labels.dtype.kind in "OSU" and any(isinstance(label, str | bytes) for label in labels):
        raise ValueError("time holds text, which may not sort by date: pass dates or numbers")
    if np.any(labels != labels) or (labels.dtype.kind == "O" and None in labels):
        raise ValueError("time has missing values")
    return np.unique(labels, return_inverse=True)[1]


def _convert_to_floats(name: str, values: ArrayLike) -> FloatArray:
    try:
        array = np.asarray(values)
        if array.dtype.kind not in "biufO":
            raise TypeError(f"its type is {array.dtype}")
        array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold real numbers: {error}") from None
    if array.size == 0:
        raise ValueError(f"{name} is empty")
    if non_finite_count := np.count_nonzero(~np.isfinite(array)):
        raise ValueError(
            f"{name} is NaN or infinite in {non_finite_count} of its {array.size} values"
        )
    return array


def _convert_pair(**arguments: ArrayLike) -> tuple[FloatArray, FloatArray]:
    """Requires equal shapes, because [n] and [n, 1] would broadcast to a wrong score."""
    first, second = (_convert_to_floats(name, values) for name, values in arguments.items())
    if first.shape != second.shape:
        raise ValueError(
            f"{' and '.join(arguments)} must have the same shape, "
            f"not {first.shape} and {second.shape}"
        )
    return first, second


def _convert_1d_pair(**arguments: ArrayLike) -> tuple[FloatArray, FloatArray]:
    first, second = _convert_pair(**arguments)
    if first.ndim != 1:
        raise ValueError(f"{' and '.join(arguments)} must be one-dimensional, not {first.shape}")
    return first, second


def _convert_labels_and_scores(
    actual: ArrayLike, score: ArrayLike
) -> tuple[NDArray[np.bool_], FloatArray]:
    actual_values, scores = _convert_1d_pair(actual=actual, score=score)
    if not np.isin(actual_values, (0, 1)).all():
        raise ValueError("actual must hold only 0 and 1, or booleans")
    return actual_values == 1, scores


def _check_costs(**costs: object) -> None:
    for name, cost in costs.items():
        if not isinstance(cost, Real) or not 0 <= float(cost) < math.inf:
            raise ValueError(f"{name} must be a finite cost of at least 0, not {cost!r}")
