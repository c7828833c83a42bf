"""Kraus et al.'s metrics for each model, with significance tests against a reference model."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.stats import rankdata
from sklearn.metrics import r2_score, roc_auc_score

from deepembed_ext import metrics

Predictions = dict[str, np.ndarray]


def compute_forecast_scores(
    forecasts: Predictions,
    reference: str,
    actual: ArrayLike,
    days: ArrayLike,
    over: float,
    under: float,
) -> pd.DataFrame:
    """Scores `forecasts` against `actual`, with p-values against the model named `reference`.

    `over` and `under` are the costs per unit of error. Errors within a day are correlated, so each
    distinct value of `days` is one period of the Diebold-Mariano tests.
    """
    actual = np.asarray(actual, float)
    reference_errors = np.abs(forecasts[reference] - actual)

    def score_model(forecast: np.ndarray) -> dict[str, float]:
        errors = np.abs(forecast - actual)
        return {
            "MSE": np.mean(errors**2),
            "MAE": np.mean(errors),
            "R2": r2_score(actual, forecast),
            "cost": metrics.asymmetric_cost(actual, forecast, over, under),
            "p, MSE": metrics.diebold_mariano(errors**2, reference_errors**2, time=days).p_value,
            "p, MAE": metrics.diebold_mariano(errors, reference_errors, time=days).p_value,
        }

    return pd.DataFrame({name: score_model(forecast) for name, forecast in forecasts.items()}).T


def compute_ranking_losses(actual: np.ndarray, score: np.ndarray) -> np.ndarray:
    """Returns per-row losses whose mean is 1 - AUC of `score` for the labels `actual`.

    A paired test of these losses is DeLong's test.
    """
    ranks, auc, losses = rankdata(score), roc_auc_score(actual, score), np.empty(len(actual))
    for label in (0, 1):
        has_label = actual == label
        other_class_below = (ranks[has_label] - rankdata(score[has_label])) / (~has_label).sum()
        concordance = other_class_below if label else 1 - other_class_below
        losses[has_label] = 1 - auc - (concordance - auc) / has_label.mean()
    return losses


def compute_risk_scores(
    probabilities: Predictions, reference: str, actual: ArrayLike, *costs: float
) -> pd.DataFrame:
    """Scores `probabilities` against `actual`, with p-values against the model `reference`.

    `costs` are those of a false positive and a false negative. The column "cost" uses the threshold
    that minimizes expected cost, which needs no tuning. "hindsight" optimizes the threshold on the
    test rows, so it is only a lower bound.
    """
    actual = np.asarray(actual)
    reference_losses = compute_ranking_losses(actual, probabilities[reference])

    def score_model(score: np.ndarray) -> dict[str, float]:
        thresholds = {
            "cost": costs[0] / sum(costs),
            "cost at 0.5": 0.5,
            "hindsight": metrics.best_threshold(actual, score, *costs),
        }
        return {
            "Gini": metrics.normalized_gini(actual, score),
            "AUC": roc_auc_score(actual, score),
            **{
                name: metrics.misclassification_cost(actual, score, *costs, threshold)
                for name, threshold in thresholds.items()
            },
            "p, AUC": metrics.paired_test(
                compute_ranking_losses(actual, score), reference_losses
            ).p_value,
        }

    return pd.DataFrame({name: score_model(score) for name, score in probabilities.items()}).T


def print_scores(title: str, scores: pd.DataFrame) -> None:
    """Prints `title`, then `scores` with fewer decimals for larger values."""

    def format_number(value: float) -> str:
        if abs(value) >= 1000:
            return f"{value:,.0f}"
        return f"{value:,.1f}" if abs(value) >= 100 else f"{value:,.3f}"

    print(f"\n{title}\n{scores.to_string(float_format=format_number)}", flush=True)
