"""Kraus et al.'s baselines other than networks, each tuned on the validation rows.

Each `run_*` function fits on its `samples` and returns predictions for the test rows: probabilities
if the target is binary.
"""

from collections.abc import Iterable

import lightgbm
import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Lasso, LogisticRegression, Ridge
from sklearn.metrics import mean_squared_error, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC, LinearSVR

from .samples import Samples

MAX_LINEAR_ROWS, MAX_SVM_ROWS, LANDMARK_COUNT = 200_000, 50_000, 300
TREE_COUNT, TUNING_TREE_COUNT, MAX_LEAVES = 60, 10, 16_384


def _compute_validation_error(samples: Samples, outputs: np.ndarray) -> float:
    actual = samples.target[samples.validation]
    if samples.is_binary:
        return -roc_auc_score(actual, outputs)
    return mean_squared_error(actual, outputs)


def _predict_with_best_model(samples: Samples, models: Iterable[BaseEstimator]) -> np.ndarray:
    train, validation, test = map(
        samples.get_one_hot_inputs, (samples.train, samples.validation, samples.test)
    )

    def compute_outputs(model: BaseEstimator, rows: sparse.csr_matrix) -> np.ndarray:
        return model.decision_function(rows) if samples.is_binary else model.predict(rows)

    fitted = (model.fit(train, samples.target[samples.train]) for model in models)
    best_model = min(
        fitted,
        key=lambda model: _compute_validation_error(samples, compute_outputs(model, validation)),
    )
    if not samples.is_binary:
        return best_model.predict(test)
    if hasattr(best_model, "predict_proba"):
        return best_model.predict_proba(test)[:, 1]
    # Platt scaling: the costs need probabilities, and an SVM gives margins.
    platt = LogisticRegression(alpha=1e-4)
    platt.fit(compute_outputs(best_model, validation)[:, None], samples.target[samples.validation])
    return platt.predict_proba(compute_outputs(best_model, test)[:, None])[:, 1]


def run_lasso(samples: Samples) -> np.ndarray:
    if samples.is_binary:
        models = [LogisticRegression(alpha=alpha, l1_ratio=1) for alpha in (100, 10, 1)]
    else:
        models = [Lasso(alpha, tol=1e-3) for alpha in (1e-2, 1e-3, 1e-4)]
    return _predict_with_best_model(samples.subsample(MAX_LINEAR_ROWS), models)


def run_ridge(samples: Samples) -> np.ndarray:
    models = [
        LogisticRegression(alpha=alpha, max_iter=1000) if samples.is_binary else Ridge(alpha)
        for alpha in (1, 30, 1000)
    ]
    return _predict_with_best_model(samples.subsample(MAX_LINEAR_ROWS), models)


def run_svm(samples: Samples) -> np.ndarray:
    """Runs a linear SVM on Nystroem's approximation of a Gaussian kernel."""
    samples = samples.subsample(MAX_SVM_ROWS)
    column_count = sum(block.shape[1] for block in samples.get_flat_inputs(samples.train[:1]))
    models = [
        make_pipeline(
            Nystroem(gamma=scale / column_count, n_components=LANDMARK_COUNT, random_state=0),
            # Without class weights, the SVM predicts the majority class for every row.
            LinearSVC(C=0.1, class_weight="balanced", dual=False, tol=1e-3)
            if samples.is_binary
            else LinearSVR(C=1, epsilon=0.1, loss="squared_epsilon_insensitive", dual=False),
        )
        for scale in (0.2, 1)
    ]
    return _predict_with_best_model(samples, models)


def run_random_forest(samples: Samples) -> np.ndarray:
    """Runs LightGBM's random forest on all rows. Smaller forests select the leaf size."""
    train, validation, test = (
        np.hstack(samples.get_flat_inputs(rows), dtype=np.float32)
        for rows in (samples.train, samples.validation, samples.test)
    )
    binning = {"max_bin": 63, "feature_pre_filter": False, "verbose": -1}
    rows = lightgbm.Dataset(train, samples.target[samples.train], params=binning)

    def train_forest(leaf_size: int, tree_count: int) -> lightgbm.Booster:
        settings = {
            "boosting": "rf",
            "bagging_freq": 1,
            "bagging_fraction": 0.632,
            "feature_fraction_bynode": 1 / 3,
            "min_data_in_leaf": leaf_size,
            "num_leaves": int(np.clip(len(train) // leaf_size, 2, MAX_LEAVES)),
            "force_row_wise": True,
        }
        return lightgbm.train(binning | settings, rows, tree_count)

    leaf_sizes = (50, 200) if samples.is_binary else (3, 12)
    leaf_size = min(
        leaf_sizes,
        key=lambda size: _compute_validation_error(
            samples, train_forest(size, TUNING_TREE_COUNT).predict(validation)
        ),
    )
    return train_forest(leaf_size, TREE_COUNT).predict(test)
