"""Runs the models of Kraus et al.'s tables, timing each on one thread."""

import sys
from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from threadpoolctl import threadpool_limits

import deepembed_ext as de
from examples.support import boosting
from examples.support.cpu_timer import CpuTimer
from examples.support.data import SeriesTask, TableTask

from . import classical, kraus_networks, scoring
from .arma import forecast_arma
from .samples import Samples, SeriesSamples, build_table_samples

PROPOSED, FOREST = "Deep-embedded network", "Random forest"
MODELS: dict[str, Callable[[Samples], np.ndarray]] = {
    "Lasso": classical.run_lasso,
    "Ridge": classical.run_ridge,
    FOREST: classical.run_random_forest,
    "SVM": classical.run_svm,
    "Single-layer network": kraus_networks.run_single_layer,
    "Default DNN": kraus_networks.run_default_dnn,
    "Factorization machine": kraus_networks.run_factorization_machine,
    "No embedding dropout": kraus_networks.run_without_embedding_dropout,
    PROPOSED: kraus_networks.run_deep_embedded,
}
QUICK_SECONDS = 5  # the time_budget of de.Forecaster and de.Classifier under --quick


class ModelComparison:
    """Collects each model's test predictions and its CPU time to tune, fit and predict."""

    def __init__(self) -> None:
        self.predictions: dict[str, np.ndarray] = {}
        self.timer = CpuTimer()
        torch.set_num_threads(1)
        torch.optim.Adam([torch.zeros(1)])  # triggers Adam's lazy imports before any timing

    def run_model(self, name: str, model: Callable[..., np.ndarray], *arguments: object) -> None:
        """Times `model(*arguments)` and stores its result as `predictions[name]`."""
        with threadpool_limits(1), self.timer(name):
            self.predictions[name] = model(*arguments)
        print(f"{name}: {self.timer.seconds[name]:.1f} s", file=sys.stderr)

    def _add_seconds_column(self, scores: pd.DataFrame) -> pd.DataFrame:
        return scores.assign(seconds=pd.Series(self.timer.seconds))


class ForecastComparison(ModelComparison):
    """Tables 4 and 5 for a forecasting `task`. `quick` limits the Forecaster's time."""

    def __init__(self, task: SeriesTask, quick: bool = False) -> None:
        super().__init__()
        self.task, self.inputs = task, SeriesSamples(task)
        self.test = task.table[self.inputs.is_test]
        time_budget = QUICK_SECONDS if quick else None
        self.forecaster = de.Forecaster(
            **task.get_forecaster_args(), random_state=0, time_budget=time_budget
        )

    def run(self, arma_order: int) -> None:
        """Runs every model. `arma_order` is ARMA's number of lags."""
        task = self.task
        mean = task.table[task.target][~self.inputs.is_test].mean()
        self.run_model("Mean", np.full, len(self.test), mean)
        self.run_model("ARMA", self._run_arma, arma_order)
        for name, model in MODELS.items():
            self.run_model(name, self.forecast, model, self.inputs.samples)
        self.run_model("LightGBM", lambda: boosting.forecast_with_lightgbm(task).clip(0))
        self.run_model("de.Forecaster", self._run_estimator)

    def forecast(self, model: Callable[[Samples], np.ndarray], samples: Samples) -> np.ndarray:
        """Runs `model` on `samples` and returns its forecasts in the target's units."""
        return self.inputs.unscale(model(samples))

    def compute_scores(self, over: float, under: float) -> pd.DataFrame:
        """Returns a row per model. `over` and `under` are the costs per unit of error."""
        actual, days = self.test[self.task.target], self.test[self.task.time].dt.normalize()
        table = scoring.compute_forecast_scores(
            self.predictions, PROPOSED, actual, days, over, under
        )
        return self._add_seconds_column(table)

    def _run_arma(self, order: int) -> np.ndarray:
        inputs, horizon = self.inputs, self.task.horizon
        return inputs.unscale(
            forecast_arma(inputs.scaled, inputs.series, inputs.is_test, order, horizon)
        )

    def _run_estimator(self) -> np.ndarray:
        task = self.task
        self.forecaster.fit(task.table[~self.inputs.is_test])
        forecasts = self.forecaster.roll(task.table, task.start)
        keys = [name for name in (task.id, task.time) if name]
        return self.test[keys].merge(forecasts, "left", keys)["forecast"].to_numpy()


class RiskComparison(ModelComparison):
    """Table 6 for a classification `task`. `quick` limits the Classifier's time."""

    def __init__(self, task: TableTask, quick: bool = False) -> None:
        super().__init__()
        self.train, self.test = task.split()
        time_budget = QUICK_SECONDS if quick else None
        self.classifier = de.Classifier(task.categorical, 0, time_budget=time_budget)

    def run(self) -> None:
        """Runs every model."""
        samples, test_row_count = build_table_samples(self.train, self.test), len(self.test.target)
        self.run_model("Majority: flag nobody", np.zeros, test_row_count)
        self.run_model("Flag everyone", np.ones, test_row_count)
        for name, model in MODELS.items():
            self.run_model(name, model, samples)
        self.run_model("LightGBM", boosting.classify_with_lightgbm, self.train, self.test.features)
        self.run_model("de.Classifier", self._run_estimator)

    def compute_scores(self, false_positive: float, false_negative: float) -> pd.DataFrame:
        """Returns a row per model, given the cost of a `false_positive` and a `false_negative`."""
        costs = false_positive, false_negative
        table = scoring.compute_risk_scores(self.predictions, PROPOSED, self.test.target, *costs)
        return self._add_seconds_column(table)

    def _run_estimator(self) -> np.ndarray:
        self.classifier.fit(self.train.features, self.train.target)
        return self.classifier.predict_proba(self.test.features)[:, 1]
