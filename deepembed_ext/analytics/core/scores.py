"""The scores of a model and of a naive baseline."""

import numpy as np
from sklearn.metrics import (
    accuracy_score,
    log_loss,
    mean_absolute_error,
    roc_auc_score,
    root_mean_squared_error,
)

from ..._utils.types import Array
from ...metrics import smape

# For each metric, [model score, baseline score].
Scores = dict[str, list[float]]


def compute_class_scores(class_indices: Array, probabilities: Array, class_priors: Array) -> Scores:
    """`probabilities` has shape [row, class]. The baseline predicts `class_priors` for each row."""
    predictions = probabilities, np.broadcast_to(class_priors, probabilities.shape)
    scores = {
        "accuracy": [
            float(accuracy_score(class_indices, prediction.argmax(1))) for prediction in predictions
        ],
        "log loss": [_compute_log_loss(class_indices, prediction) for prediction in predictions],
    }
    if len(class_priors) == 2 and class_indices.min() < class_indices.max():
        scores["AUC"] = [float(roc_auc_score(class_indices, probabilities[:, 1])), 0.5]
    return scores


def compute_error_scores(
    actual: Array, predicted: Array, baseline: Array, name_suffix: str = ""
) -> Scores:
    return {
        name + name_suffix: [float(metric(actual, predicted)), float(metric(actual, baseline))]
        for name, metric in (("MAE", mean_absolute_error), ("RMSE", root_mean_squared_error))
    }


def compute_forecast_scores(actual: Array, forecast: Array, baseline: Array) -> Scores:
    """Ignores the rows where `actual` is NaN. The result is empty if none remain."""
    is_observed = ~np.isnan(actual)
    if not is_observed.any():
        return {}
    actual, forecast, baseline = actual[is_observed], forecast[is_observed], baseline[is_observed]
    smape_scores = [smape(actual, forecast), smape(actual, baseline)]
    return compute_error_scores(actual, forecast, baseline) | {"sMAPE": smape_scores}


def _compute_log_loss(class_indices: Array, probabilities: Array) -> float:
    """Passes only the true class's probability, which avoids copies of shape [row, class]."""
    true_class_probabilities = probabilities[np.arange(len(class_indices)), class_indices]
    is_true_class = np.ones(len(class_indices), int)
    return float(log_loss(is_true_class, true_class_probabilities.clip(1e-15), labels=[0, 1]))
