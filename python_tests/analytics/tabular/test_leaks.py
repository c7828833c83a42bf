"""Leaks into validation scores, into features and into model files."""

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

import deepembed_ext as de
from deepembed_ext.analytics.files import ParquetParts
from deepembed_ext.analytics.preprocessing.schema import Schema
from deepembed_ext.analytics.tabular import dataset
from deepembed_ext.analytics.tabular.row_keys import DuplicatePolicy, hash_rows
from deepembed_ext.analytics.tuning.cross_validation import create_table_folds
from deepembed_ext.cli import main

from ..synthetic import FAST_PARAMETERS

pytestmark = pytest.mark.filterwarnings("error")


def make_noise(row_count, seed):
    values = np.random.default_rng(seed).normal(size=(row_count, 6))
    return pd.DataFrame(values, columns=list("abcdey"))


def make_visits(patient_count=120, seed=0):
    """Five rows for each patient. The features identify the patient, whose label is random."""
    patients = make_noise(patient_count, seed).assign(
        patient=np.arange(patient_count) + 1000 * seed
    )
    visits = pd.concat([patients.assign(y=patients["y"] > 0)] * 5, ignore_index=True)
    return visits.assign(pulse=np.random.default_rng(seed).normal(size=len(visits)))


def inspect_features(model, features, target):
    chunk = dataset.FitInputs(target, None, None, model.has_single_target).create_chunk(
        features, ()
    )
    return model.inspect_features(chunk)[0].discarded_columns


def test_duplicate_rows_do_not_leak_into_validation():
    model = de.Regressor(**FAST_PARAMETERS, quantiles=[0.1, 0.9])
    model.fit(pd.concat([make_noise(400, 0)] * 3), "y")
    test_rows = make_noise(3000, 1)
    assert model.held_out_scores_["RMSE"][0] > 0.8
    assert test_rows["y"].between(*model.predict_quantiles(test_rows).T).mean() > 0.7


def test_copies_in_a_streamed_file_do_not_leak(tmp_path, monkeypatch):
    monkeypatch.setattr(dataset, "MAX_SAMPLE_ROWS", 1200)
    monkeypatch.setattr(ParquetParts, "MAX_CHUNK_CELLS", 3000)
    pd.concat([make_noise(300, 0)] * 6).to_parquet(tmp_path / "rows.parquet", index=False)
    model = de.Regressor(**FAST_PARAMETERS).fit(tmp_path / "rows.parquet", "y")
    model_score, baseline_score = model.held_out_scores_["RMSE"]
    assert model_score > 0.9 * baseline_score


rng = np.random.default_rng(0)
NOISE = make_noise(400, 0)
GRID = pd.DataFrame(rng.integers(20, size=(400, 2)), columns=["a", "b"]).assign(y=NOISE["y"])
PRODUCTS = pd.DataFrame({"id": np.arange(100), "price": rng.random(100), "y": np.arange(100) % 2})


@pytest.mark.parametrize(
    ("rows", "copy_counts"),
    [
        (NOISE, rng.integers(1, 9, 400)),
        (NOISE.assign(y=NOISE["y"] > 0), 25),
        (NOISE.assign(y=NOISE["y"] > 1), np.where(NOISE["y"] > 1, 40, 1)),
        (GRID, rng.integers(1, 9, 400)),
        (GRID.assign(y=GRID["y"] > 0), 3),
        # These rows are equal by chance, and remain independent.
        (GRID.assign(a=GRID["a"] % 3, b=GRID["b"] % 4, y=GRID["y"] > 0), 1),
        (PRODUCTS.sample(3000, replace=True, random_state=0), 1),
    ],
)
def test_copies_share_an_identity_and_independent_rows_do_not(rows, copy_counts):
    copies = rows.iloc[np.arange(len(rows)).repeat(copy_counts)].astype(float)
    targets = copies.pop("y").to_numpy()[:, None]
    columns = Schema.fit(copies).transform(copies)
    policy = DuplicatePolicy.fit(columns, targets, hash_rows(columns))
    keys = policy.compute_keys(hash_rows(columns), targets, np.ones(len(copies)), None)
    assert len(set(keys.identities)) == len(set(keys.split_keys)) == len(rows)


@pytest.mark.parametrize("estimator_class", [de.Classifier, de.Regressor])
@pytest.mark.parametrize("groups", [None, "patient"])
def test_tuning_folds_keep_copies_and_groups_together(estimator_class, groups):
    class RecordingEstimator(estimator_class):
        def fit(self, X, y, sample_weight=None, **options):
            self.training_values = set(X["a"])
            assert bool(options) == bool(groups)

        def scores(self, X, y):
            assert not self.training_values & set(X["a"])
            return len(X)

    rows = make_visits() if groups else make_visits().drop(columns="pulse")
    folds = create_table_folds(RecordingEstimator(), rows, "y", None, 3, 0, groups)
    assert [scorer(RecordingEstimator()) for scorer in folds.scorers] == [200] * 3


def test_target_column_is_not_a_feature():
    rows = make_noise(1000, 0)
    model = de.Regressor(**FAST_PARAMETERS).fit(rows, rows["y"])
    assert model.held_out_scores_["RMSE"][0] > 0.8
    np.testing.assert_array_equal(model.predict(rows.drop(columns="y")), model.predict(rows))


@pytest.mark.parametrize(
    ("estimator_class", "column", "target"),
    [
        (de.Regressor, NOISE["y"].round(4).mask(NOISE["a"] > 1), NOISE["y"].rename("total")),
        (de.Regressor, NOISE["y"], np.exp(NOISE["y"]).rename("leak")),
        (de.Classifier, NOISE["y"], (NOISE["y"] > 0).rename("leak")),
        (de.Classifier, np.where(NOISE["y"] > 0, "yes", "no"), NOISE["y"] > 0),
        (de.Regressor, 100 * NOISE["y"], NOISE["y"]),
        (de.Regressor, NOISE["y"], np.exp(NOISE["y"])),
        (de.Regressor, np.arange(400), np.sort(NOISE["y"])),
    ],
)
def test_ambiguous_leak_raises_value_error_unless_the_column_is_kept(
    estimator_class, column, target
):
    features = NOISE.drop(columns="y").assign(leak=column)
    with pytest.raises(ValueError, match=r"keep=\['leak'\]"):
        estimator_class().fit(features, target)
    assert not inspect_features(estimator_class(keep=["leak"]), features, target)


@pytest.mark.parametrize("name", ["id", "CustomerID", "IDpol", "order_no", "Unnamed: 0", "record"])
def test_integer_row_id_is_discarded(name):
    features = NOISE.drop(columns="y").assign(**{name: 7000 + np.arange(400)})
    features, labels = pd.concat([features] * 2), np.tile(np.arange(400) // 150, 2)
    assert inspect_features(de.Classifier(), features, labels) == {name: "row identifier"}


def test_integer_measurements_and_strong_features_are_not_discarded():
    features = NOISE.assign(
        year=1600 + np.arange(400),
        mileage=rng.choice(200_000, 400, replace=False),
        shop_id=np.arange(400) % 80,
        paid=rng.permutation(400),
    )
    for target in (np.sort(NOISE["y"]), 2 * features["mileage"], 3 * features["paid"] + 1):
        assert not inspect_features(de.Regressor(), features.drop(columns="y"), np.array(target))
    assert not inspect_features(de.Classifier(), features, np.array(features["mileage"] > 9e4))


def test_scores_cover_unseen_entities_by_default():
    model = de.Classifier(**FAST_PARAMETERS, learning_rate=0.03, layers=1)
    scores = model.fit(make_visits(), "y").held_out_scores_
    assert scores["accuracy"][0] > 0.85 and scores["accuracy on unseen patient"][0] < 0.75


def test_scores_cover_the_latest_dates_by_default_and_ignore_smooth_integers():
    rows = make_noise(300, 0).assign(age=np.arange(300) % 60)
    rows["date"] = pd.date_range("2024-01-01", periods=300)
    rows["y"] += 0.2 * rows["age"] + 30 * (np.arange(300) / 300) ** 4
    scores = de.Regressor(**FAST_PARAMETERS).fit(rows, "y").held_out_scores_
    assert list(scores) == ["MAE", "RMSE", "MAE on latest date", "RMSE on latest date"]
    assert scores["RMSE on latest date"][0] > 3 * scores["RMSE"][0]


def test_groups_are_not_split_and_are_not_a_feature():
    model = de.Classifier(**FAST_PARAMETERS).fit(make_visits(), "y", groups="patient")
    assert model.held_out_scores_["accuracy"][0] < 0.75 and "patient" not in model.columns_
    with pytest.raises(ValueError, match=r"groups must have shape \(600,\)"):
        model.fit(make_visits(), "y", groups=[1, 2])


def test_eval_set_gives_the_held_out_scores_without_training_rows():
    rows, eval_rows = make_visits(), make_visits(40, seed=1)
    model = de.Classifier(**FAST_PARAMETERS)
    model.fit(rows, "y", eval_set=(pd.concat([eval_rows, rows[:100]]), "y"))
    assert model.held_out_scores_ == model.scores(eval_rows, "y")
    assert model.learning_curves()["validation_loss"].notna().all()
    with pytest.raises(ValueError, match="every row of eval_set is a training row"):
        model.fit(rows, "y", eval_set=[(rows, "y")])


def test_fit_command_takes_groups_and_an_eval_set(tmp_path, capsys):
    paths = [str(tmp_path / name) for name in ("train.csv", "eval.csv", "model.safetensors")]
    rows = make_visits().assign(y=np.append(make_noise(599, 2)["y"], 999_999))
    rows[100:].to_csv(paths[0], index=False)
    rows[:100].to_csv(paths[1], index=False)
    command = ["fit", paths[0], "--eval-set", paths[1], "--out", paths[2], "--target", "y"]
    assert main([*command, "--groups", "patient", "--members", "1", "--epochs", "1"]) == 0
    assert "outlying target" in capsys.readouterr().out
    model = de.load(paths[2])
    assert "patient" not in model.columns_
    assert model.held_out_scores_["MAE"] == pytest.approx(model.scores(rows[:100], "y")["MAE"])


def test_model_file_omits_individuals(tmp_path):
    rng = np.random.default_rng(0)
    people = pd.DataFrame({"email": [f"person{index}@example.com" for index in range(900)]})
    people["team"], people["site"] = rng.integers(300, size=900), rng.integers(25, size=900)
    people["bonus"], people["salary"] = rng.normal(size=900), rng.normal(50_000, 9000, 900)
    model = de.Regressor(["team", "site"], **FAST_PARAMETERS, epochs=1)
    model.fit(pd.concat([people[:800], *[people[:120]] * 3]), "salary")
    model.partial_fit(pd.concat([people[800:]] * 3), "salary").save(tmp_path / "model")
    assert b"@example.com" not in (tmp_path / "model").read_bytes()
    assert people["team"].value_counts()[model.embeddings("team").index].min() >= 3
    stored_values = np.concatenate(
        [array.ravel() for array in load_file(tmp_path / "model").values()]
    )
    assert not np.isin(people[["bonus", "salary"]], stored_values).any()
    encodings = model.encoder_.target_encodings
    code_columns = list(model.encoder_.schema.transform(people).codes.T)
    for encoding in encodings:
        if max(encoding.column_indices) < len(code_columns):
            row_counts = pd.Series(encoding._compute_keys(code_columns)).value_counts()
            assert row_counts.reindex(encoding.keys).min() >= 3
    model.set_params(keep_rare_categories=True).fit(people, "salary")
    assert len(model.embeddings("team")) == people["team"].nunique()
