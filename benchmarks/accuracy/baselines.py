"""Baseline models. CatBoost and neuralforecast are in the dependency group "baselines".

Each `run_*` function fits on its `task` with `seed`, and returns predictions for the test rows.
"""

from collections.abc import Callable

import numpy as np

from examples.support.boosting import classify_with_lightgbm, forecast_with_lightgbm
from examples.support.data import SeriesTask, TableTask

from .tasks import Task


def run_lightgbm(task: Task, seed: int) -> np.ndarray:
    if isinstance(task, SeriesTask):
        return forecast_with_lightgbm(task, seed)
    train, test = task.split()
    return classify_with_lightgbm(train, test.features, seed)


def run_catboost(task: TableTask, seed: int) -> np.ndarray:
    from catboost import CatBoostClassifier

    train, test = task.split()
    model = CatBoostClassifier(
        cat_features=task.categorical, random_seed=seed, verbose=False, allow_writing_files=False
    )
    return model.fit(train.features, train.target).predict_proba(test.features)[:, 1]


def run_nhits(task: SeriesTask, seed: int) -> np.ndarray:
    from neuralforecast import NeuralForecast
    from neuralforecast.models import NHITS

    column_names = {task.id: "unique_id", task.time: "ds", task.target: "y"}
    history = task.table[task.table[task.time] < task.start][list(column_names)].rename(
        columns=column_names
    )
    logging_options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    model = NHITS(
        task.horizon, 2 * task.horizon, random_seed=seed, accelerator="cpu", **logging_options
    )
    forecaster = NeuralForecast([model], freq=1)
    forecaster.fit(history)
    return forecaster.predict().sort_values(["unique_id", "ds"])["NHITS"].to_numpy()


def get_baselines(task: Task) -> dict[str, Callable[..., np.ndarray]]:
    """Returns the baselines that apply to `task`, by name."""
    if isinstance(task, TableTask):
        return {"LightGBM": run_lightgbm, "CatBoost": run_catboost}
    return {"NHITS": run_nhits} if task.season else {"LightGBM": run_lightgbm}
