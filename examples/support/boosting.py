"""LightGBM baselines. Early stopping on a tenth of the rows sets the tree count for a refit."""

import lightgbm
import numpy as np
import pandas as pd

from .data import SeriesTask, TableTask
from .lags import build_lag_features


def _fit_and_predict(
    objective: str,
    train: TableTask,
    is_validation: np.ndarray,
    test: pd.DataFrame,
    **settings: float,
) -> np.ndarray:
    category_dtypes = {
        name: pd.CategoricalDtype(train.features[name].dropna().unique())
        for name in train.categorical
    }

    def encode_features(features: pd.DataFrame) -> np.ndarray:
        codes = {
            name: dtype.categories.get_indexer(features[name])
            for name, dtype in category_dtypes.items()
        }
        return features.assign(**codes).to_numpy(np.float32)

    rows, target = encode_features(train.features), train.target.to_numpy()
    categorical_indices = [train.features.columns.get_loc(name) for name in category_dtypes]
    train_set = lightgbm.Dataset(
        rows[~is_validation], target[~is_validation], categorical_feature=categorical_indices
    )
    parameters = {"objective": objective, "learning_rate": 0.05, "verbose": -1, **settings}
    early_stopping_run = lightgbm.train(
        parameters,
        train_set,
        num_boost_round=2000,
        valid_sets=[train_set.create_valid(rows[is_validation], target[is_validation])],
        callbacks=[lightgbm.early_stopping(50, verbose=False)],
    )
    full_set = lightgbm.Dataset(rows, target, categorical_feature=categorical_indices)
    return lightgbm.train(parameters, full_set, early_stopping_run.best_iteration).predict(
        encode_features(test)
    )


def classify_with_lightgbm(train: TableTask, test: pd.DataFrame, seed: int = 0) -> np.ndarray:
    """Fits on `train` with `seed`, and returns the positive class's probability for `test`."""
    is_validation = np.random.default_rng(seed).random(len(train.target)) < 0.1
    return _fit_and_predict("binary", train, is_validation, test, seed=seed)


def forecast_with_lightgbm(task: SeriesTask, seed: int = 0) -> np.ndarray:
    """Returns forecasts from `task.start` onward. The latest training rows are for validation."""
    time, table = task.table[task.time], build_lag_features(task)
    is_test = (time >= task.start).to_numpy()
    is_validation = (time[~is_test] > time[~is_test].quantile(0.9)).to_numpy()
    train, test = table.take(~is_test), table.features[is_test]
    return _fit_and_predict(
        "l2", train, is_validation, test, num_leaves=63, feature_fraction=0.7, seed=seed
    )
