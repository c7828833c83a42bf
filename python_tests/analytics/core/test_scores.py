import numpy as np
import pytest

from deepembed_ext.analytics.core.scores import compute_class_scores, compute_error_scores


@pytest.mark.filterwarnings("error")
def test_class_scores_allow_absent_classes_and_zero_probabilities():
    probabilities = np.array([[0.5, 0.25, 0.25], [0.0, 1.0, 0.0]])
    scores = compute_class_scores(np.array([0, 0]), probabilities, np.array([0.2, 0.7, 0.1]))
    assert scores == {
        "accuracy": [0.5, 0.0],
        "log loss": pytest.approx([-np.log([0.5, 1e-15]).mean(), -np.log(0.2)]),
    }


def test_error_scores_list_the_model_before_the_baseline():
    scores = compute_error_scores(np.zeros(2), np.array([1.0, -7.0]), np.full(2, 2.0), " of y")
    assert scores == {"MAE of y": [4.0, 2.0], "RMSE of y": [5.0, 2.0]}
