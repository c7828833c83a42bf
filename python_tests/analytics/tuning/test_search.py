import gc
import time

import numpy as np
import pandas as pd
import pytest

import deepembed_ext as de
from deepembed_ext.analytics.tuning import search
from deepembed_ext.analytics.tuning.cross_validation import create_series_folds, create_table_folds
from deepembed_ext.cli import main

X = pd.DataFrame({"x": np.linspace(-1, 1, 120)})
Y = 3 * X["x"].rename("y")
SPACE = {"learning_rate": (1e-5, 1.0), "dropout": (0.0, 0.9)}


class QuadraticLossRegressor(de.Regressor):
    """Does not train. Its RMSE is minimal at learning_rate=0.01 and `optimal_dropout`."""

    fit_count = 0
    optimal_dropout = 0.6

    def fit(self, X, y, sample_weight=None):
        QuadraticLossRegressor.fit_count += 1
        if self.weight_decay > 10:
            raise FloatingPointError("diverged")
        return self

    def scores(self, X, y):
        error = (np.log10(self.learning_rate) + 2) ** 2
        error += 10 * (self.dropout - self.optimal_dropout) ** 2
        return {"RMSE": [error + X["x"].mean(), 1.0]}


@pytest.fixture(autouse=True)
def reset_fit_count():
    QuadraticLossRegressor.fit_count = 0


def test_gaussian_process_converges_to_the_optimum_of_the_observed_losses(monkeypatch):
    """Two searches differ only in their optimum, so random search would give identical trials."""
    model, proposals = QuadraticLossRegressor(learning_rate=0.01, dropout=0.1), []
    for optimal_dropout in (0.3, 0.6):
        monkeypatch.setattr(QuadraticLossRegressor, "optimal_dropout", optimal_dropout)
        result = de.tune(model, X, Y, space={"dropout": (0.0, 0.9)}, trials=9, refit=False)
        proposals.append(result.trials["dropout"].to_numpy())
        assert np.abs(proposals[-1][6:] - optimal_dropout).min() < 0.02
    np.testing.assert_array_equal(proposals[0][:6], proposals[1][:6])
    assert (proposals[0][6:] != proposals[1][6:]).all()


def test_search_starts_from_the_model_parameters_and_returns_a_copy():
    model = QuadraticLossRegressor(learning_rate=1e-4, dropout=0.1)
    result = de.tune(model, X, Y, space=SPACE, trials=4)
    assert result.trials.loc[0, ["learning_rate", "dropout"]].tolist() == [1e-4, 0.1]
    assert result.trials.loc[0, "score"] == pytest.approx(6.5)
    assert result.model.dropout == result.settings["dropout"] != model.dropout == 0.1


def test_search_prunes_poor_trials_and_continues_after_divergence():
    space = SPACE | {"weight_decay": [0.1, 0.2, 100]}
    result = de.tune(
        QuadraticLossRegressor(weight_decay=0.1), X, Y, space=space, sampler="random", refit=False
    )
    states = result.trials["state"]
    assert set(states) == {"complete", "pruned", "diverged"}
    assert (
        QuadraticLossRegressor.fit_count == result.trials["folds"].clip(1).sum() < 2 * len(states)
    )
    assert result.score == result.trials["score"].min()


def test_resumed_search_equals_an_uninterrupted_one(tmp_path, monkeypatch):
    arguments = {"space": SPACE, "trials": 7, "refit": False}
    expected, expected_fit_count = (
        de.tune(QuadraticLossRegressor(), X, Y, **arguments),
        QuadraticLossRegressor.fit_count,
    )
    arguments["storage"] = tmp_path / "trials.db"
    QuadraticLossRegressor.fit_count, compute_scores = 0, QuadraticLossRegressor.scores

    def score_or_interrupt(*arguments):
        if QuadraticLossRegressor.fit_count == 7:
            raise KeyboardInterrupt
        return compute_scores(*arguments)

    monkeypatch.setattr(QuadraticLossRegressor, "scores", score_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        de.tune(QuadraticLossRegressor(), X, Y, **arguments)
    pd.testing.assert_frame_equal(
        de.tune(QuadraticLossRegressor(), X, Y, **arguments).trials, expected.trials
    )
    assert QuadraticLossRegressor.fit_count == expected_fit_count + 1
    assert len(de.tune(QuadraticLossRegressor(), X, -Y, **arguments | {"trials": 1}).trials) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["trials.db"]


def test_time_budget_ends_the_search(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", lambda: 10.0 * QuadraticLossRegressor.fit_count)
    assert len(de.tune(QuadraticLossRegressor(), X, Y, time_budget=75, refit=False).trials) == 2
    with pytest.raises(ValueError, match="no trial ended in 15 s"):
        de.tune(QuadraticLossRegressor(), X, Y, time_budget=15)


def test_forecast_folds_train_only_on_rows_before_their_validation_window():
    recorded_times = []

    class RecordingForecaster(de.Forecaster):
        def fit(self, history):
            recorded_times.append(history["time"].max())

        def scores(self, data, start, step=None):
            recorded_times.extend([start, data["time"].max()])

    rows = pd.DataFrame({"time": range(100), "y": 1.0}).sample(frac=1, random_state=0)
    for scorer in create_series_folds(RecordingForecaster(4), rows, 2).scorers:
        scorer(RecordingForecaster(4))
    assert recorded_times == [91, 92, 99, 83, 84, 91]
    with pytest.raises(ValueError, match="too few for 3 folds"):
        de.tune(de.Forecaster(30), rows)


def test_regression_folds_partition_the_rows_by_seed():
    class RecordingRegressor(de.Regressor):
        def fit(self, X, y, sample_weight=None):
            self.train_indices = set(X.index)

        def scores(self, X, y):
            assert self.train_indices == set(range(120)) - set(X.index)
            return list(X.index)

    def get_validation_indices(seed):
        folds = create_table_folds(RecordingRegressor(), X, Y, None, 3, seed)
        return [scorer(RecordingRegressor()) for scorer in folds.scorers]

    indices = get_validation_indices(0)
    assert np.shape(indices) == (3, 40) and sorted(np.ravel(indices)) == list(range(120))
    assert get_validation_indices(0) == indices != get_validation_indices(2**40)


def test_more_folds_than_rows_in_any_class_raises_value_error():
    with pytest.raises(ValueError, match="folds is 3, but the largest class of y has 2 rows"):
        de.tune(de.Classifier(), X, np.arange(120) // 2)


@pytest.mark.filterwarnings("error")
def test_every_training_fold_contains_every_class():
    class RecordingClassifier(de.Classifier):
        def fit(self, X, y, sample_weight=None):
            self.train_indices = set(X.index)
            assert y.iloc[:, 0].nunique() == 3

        def scores(self, X, y):
            assert not self.train_indices & set(X.index)
            return list(X.index)

    folds = create_table_folds(
        RecordingClassifier(), X, ["one"] + ["two"] * 2 + ["many"] * 117, None, 3, 0
    )
    assert sorted(row for scorer in folds.scorers for row in scorer(RecordingClassifier())) == list(
        range(1, 120)
    )


def test_search_improves_the_learning_rate_of_a_real_model():
    model = de.Classifier(members=1, epochs=60, hidden=8, learning_rate=1e-7, random_state=0)
    space = {"learning_rate": (1e-7, 0.1)}
    result = de.tune(model, X, Y > 0, space=space, trials=6, folds=2, metric="accuracy")
    assert result.settings["learning_rate"] > 1e-4 and result.score > 0.9
    assert result.model.score(X, Y > 0) > 0.9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"space": {"dropout": (0.0, 2.0)}}, "dropout must be"),
        ({"space": {"width": (1, 2)}}, "width"),
        ({"space": {"hidden": 3}}, "list of choices"),
        ({"metric": "AUC"}, "RMSE"),
        ({"folds": 1}, "at least 2"),
        ({"time_budget": 0}, "positive"),
        ({"sampler": "grid"}, "'gp' or 'random'"),
    ],
)
def test_invalid_arguments_raise_value_error(arguments, message):
    with pytest.raises(ValueError, match=message):
        de.tune(QuadraticLossRegressor(), X, Y, **arguments)


@pytest.mark.parametrize("forecast_args", [[], ["--time", "day", "--horizon", "2"]])
def test_command_saves_the_best_model(forecast_args, tmp_path, capsys):
    data_path, model_path = tmp_path / "data.csv", tmp_path / "model.safetensors"
    X.assign(y=Y, day=pd.date_range("2024-01-01", periods=120)).to_csv(data_path, index=False)
    command = ["tune", str(data_path), "--target", "y", *forecast_args]
    command += ["--trials", "2", "--folds", "2", "--members", "1", "--epochs", "3"]
    assert main([*command, "--out", str(model_path)]) == 0
    output, model = capsys.readouterr(), de.load(model_path)
    assert f"learning_rate={model.learning_rate:.4g}," in output.out and not output.err
    assert isinstance(model, de.Forecaster if forecast_args else de.Regressor)
    original_bytes = data_path.read_bytes()
    assert main([*command, "--storage", str(data_path)]) == 1
    assert (
        "cannot keep the trials" in capsys.readouterr().err
        and data_path.read_bytes() == original_bytes
    )


@pytest.mark.filterwarnings("error")
def test_invalid_storage_file_leaves_no_open_connection(tmp_path):
    (tmp_path / "trials.db").write_text("not a database")
    with pytest.raises(ValueError, match="cannot keep the trials"):
        de.tune(QuadraticLossRegressor(), X, Y, storage=tmp_path / "trials.db")
    gc.collect()  # an open connection raises a ResourceWarning here


@pytest.mark.parametrize("name", ["a?b=c#d %41 100%;é.db", ":memory:"])
def test_storage_is_exactly_the_named_file(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for expected_trial_count in (0, 1):
        with search._open_study(name, "study") as study:
            assert len(study.trials) == expected_trial_count
            study.tell(study.ask(), 0)
    assert [path.name for path in tmp_path.iterdir()] == [name]
