"""The tasks of docs/data.md, and functions that run and score the estimators on them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import deepembed_ext as de
from examples.support import data
from examples.support.data import SeriesTask, TableTask

Task = TableTask | SeriesTask
TASKS: dict[str, Callable[[Path], Task]] = {
    "access": data.load_access,
    "bank": data.load_bank,
    "claims": data.load_claims,
    "load": data.load_bike_rentals,
    "m3": data.load_m3,
    "sales": data.load_sales,
    "sales+promo": partial(data.load_sales, promo=True),
}


def make_validation_task(task: Task) -> Task:
    """Splits `task`'s training rows again, so that design choices never use the test rows."""
    if isinstance(task, TableTask):
        return task.split()[0]
    time = task.table[task.time]
    start = task.start - (time.max() - task.start)
    start = start.normalize() if isinstance(start, pd.Timestamp) else start - 1
    return replace(task, table=task.table[time < task.start].reset_index(drop=True), start=start)


def run_deepembed(task: Task, seed: int, **settings: Any) -> np.ndarray | pd.DataFrame:
    """Fits an estimator with `seed` and `settings`. Returns probabilities or a backtest."""
    if isinstance(task, TableTask):
        train, test = task.split()
        model = de.Classifier(task.categorical, seed, **settings).fit(train.features, train.target)
        return model.predict_proba(test.features)[:, 1]
    model = de.Forecaster(**task.get_forecaster_args(), random_state=seed, **settings)
    return model.backtest(task.table, task.start)


def compute_scores(task: Task, result: np.ndarray | pd.DataFrame) -> dict[str, float]:
    """Scores `result`, a backtest or an array with `task`'s test rows in their order."""
    if isinstance(task, TableTask):
        actual = task.split()[1].target
        return {"AUC": roc_auc_score(actual, result), "total": result.mean() / actual.mean()}
    is_test = task.table[task.time] >= task.start
    actual, scores = task.table[task.target][is_test].to_numpy(), {}
    if isinstance(result, pd.DataFrame):
        assert np.array_equal(result[task.target], actual)
        if "q0.1" in result:
            scores["coverage"] = result[task.target].between(result["q0.1"], result["q0.9"]).mean()
        result = result["forecast"].to_numpy()
    if task.season is None:
        return {"MSE": np.mean((result - actual) ** 2), **scores}
    histories = task.table[~is_test].groupby(task.id)[task.target]
    rows = task.table[is_test].assign(forecast=result).groupby(task.id)
    mases = [
        de.metrics.mase(
            series_rows[task.target],
            series_rows["forecast"],
            histories.get_group(name),
            task.season,
        )
        for name, series_rows in rows
    ]
    return {"sMAPE": de.metrics.smape(actual, result), "MASE": np.mean(mases), **scores}
