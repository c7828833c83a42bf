import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import deepembed_ext as de
from deepembed_ext.analytics.core import serialization

from ..synthetic import FAST_PARAMETERS, ROLES, make_panel, make_table

X, Y = make_table(400)
SALES = make_panel(3, 210)
HISTORY = SALES[SALES["date"] < "2023-07-25"]
FUTURE = SALES[SALES["date"] >= "2023-07-25"]
SMALL_MODEL_PARAMETERS = {**FAST_PARAMETERS, "hidden": 8, "epochs": 3}
FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "format_1"


def fit_model(name):
    if name == "forecaster":
        return de.Forecaster(3, **ROLES, quantiles=[0.9], **SMALL_MODEL_PARAMETERS).fit(HISTORY)
    if name == "regressor":
        return de.Regressor(("shop",), quantiles=[0.9], **SMALL_MODEL_PARAMETERS).fit(X, Y)
    labels = np.array(["a", "b", "c"])[np.digitize(Y, [-1, 1])]
    return de.Classifier(["shop"], class_weight={"a": 2}, **SMALL_MODEL_PARAMETERS).fit(X, labels)


def compute_outputs(model):
    if isinstance(model, de.Forecaster):
        return model.predict(HISTORY, FUTURE)[["forecast", "q0.9"]].to_numpy()
    if isinstance(model, de.Regressor):
        return np.column_stack([model.predict(X[:10]), model.predict_quantiles(X[:10])])
    return model.predict_proba(X[:10])


@pytest.mark.parametrize("name", ["classifier", "regressor", "forecaster"])
def test_save_and_load_round_trip(name, tmp_path):
    model = fit_model(name)
    model.save(tmp_path / "model")
    loaded_model = de.load(tmp_path / "model")
    assert (
        loaded_model.get_params() == model.get_params()
        and vars(loaded_model).keys() == vars(model).keys()
    )
    np.testing.assert_array_equal(compute_outputs(loaded_model), compute_outputs(model))
    pd.testing.assert_frame_equal(loaded_model.learning_curves(), model.learning_curves())
    new_data = (HISTORY,) if name == "forecaster" else (X, model.predict(X))
    loaded_model.partial_fit(*new_data)
    model.partial_fit(*new_data)
    np.testing.assert_array_equal(compute_outputs(loaded_model), compute_outputs(model))


@pytest.mark.parametrize("name", ["classifier", "regressor", "forecaster"])
@pytest.mark.parametrize("version", range(1, serialization.FORMAT_VERSION + 1))
def test_files_of_each_format_reproduce_their_recorded_predictions(version, name):
    """These files, made by `fit_model` from synthetic data, must never be regenerated."""
    directory = Path(__file__).parents[1] / f"format_{version}"
    expected = json.loads((directory / "expected.json").read_text())[name]
    np.testing.assert_allclose(
        compute_outputs(de.load(directory / f"{name}.safetensors")), expected, 1e-4, 1e-5
    )


@pytest.mark.parametrize("name", ["classifier", "regressor", "forecaster"])
def test_migrated_format_1_model_round_trips_in_the_current_format(name, tmp_path):
    model = de.load(FORMAT_1_DIRECTORY / f"{name}.safetensors")
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(
        compute_outputs(de.load(tmp_path / "model")), compute_outputs(model)
    )


@pytest.mark.parametrize("name", ["classifier", "regressor", "forecaster"])
def test_format_1_model_explains_one_row(name):
    model = de.load(FORMAT_1_DIRECTORY / f"{name}.safetensors")
    if name == "forecaster":
        explanation = de.explain(model, HISTORY, start=HISTORY["date"].max(), rows=1)
    else:
        explanation = de.explain(model, X[:1])
    assert (explanation.importance(1).table["importance"].abs()[:2] > 0).all()


def test_any_changed_byte_raises_value_error(tmp_path):
    path = tmp_path / "model.safetensors"
    de.load(FORMAT_1_DIRECTORY / "regressor.safetensors").save(path)
    content = path.read_bytes()
    version_offset = content.index(b'format_version\\": 2') + len('format_version\\": ')
    offsets = np.random.default_rng(0).integers(len(content), size=60)
    for offset in (version_offset, len(content) - 1, *offsets):
        damaged_content = bytearray(content)
        damaged_content[offset] ^= 3  # turns version 2 into 1
        path.write_bytes(damaged_content)
        with pytest.raises(ValueError, match=r"model\.safetensors .* damaged"):
            de.load(path)


def test_unusual_names_labels_and_parameters_round_trip(tmp_path):
    rows = pd.DataFrame({"$record": np.arange(2400) % 1200, "a/b": "x", "a": np.arange(2400.0)})
    labels = pd.Series(pd.date_range("2024", periods=2)).repeat(1200)
    parameters = {
        **SMALL_MODEL_PARAMETERS,
        "random_state": np.random.RandomState(0),
        "checkpoint": tmp_path / "checkpoint",
    }
    model = de.Classifier(np.array(["$record"]), **parameters).fit(rows, labels)
    model.save(tmp_path / "model")
    loaded_model = de.load(tmp_path / "model")
    assert (
        loaded_model.predict(rows) == model.predict(rows)
    ).all() and loaded_model.checkpoint is None
    pd.testing.assert_frame_equal(loaded_model.embeddings("$record"), model.embeddings("$record"))


@pytest.mark.slow
def test_loads_in_a_fresh_process_without_a_gpu(tmp_path):
    model = (
        de.Regressor(**SMALL_MODEL_PARAMETERS).fit(np.eye(4), range(4)).set_params(device="cuda")
    )
    model.save(tmp_path / "model")
    code = "import sys, deepembed_ext as de; print(de.load(sys.argv[1]).predict([[0, 1, 0, 0]])[0])"
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    stdout = subprocess.check_output(
        [sys.executable, "-c", code, tmp_path / "model"], env=environment
    )
    assert float(stdout) == pytest.approx(model.predict(np.eye(4))[1], abs=1e-5)


def test_failed_save_preserves_the_existing_file(tmp_path, monkeypatch):
    model = de.load(FORMAT_1_DIRECTORY / "regressor.safetensors")
    (tmp_path / "model").write_text("existing")

    def fail_with_full_disk(tensors, path, metadata):
        path.write_text("partial")
        raise OSError("No space left")

    monkeypatch.setattr(serialization, "save_file", fail_with_full_disk)
    with pytest.raises(OSError, match="No space"):
        model.save(tmp_path / "model")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["existing"]


def test_foreign_damaged_and_newer_files_raise_value_error(tmp_path):
    path, released_path = tmp_path / "model", FORMAT_1_DIRECTORY / "regressor.safetensors"
    for content in (b"a,b\n1,2\n", released_path.read_bytes()[:-10]):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a deepembed_ext model, or is damaged"):
            de.load(path)
    with safe_open(released_path, "numpy") as file:
        header = json.loads(file.metadata()["deepembed_ext"])
    for header_update, message in (
        ({"format_version": serialization.FORMAT_VERSION + 1}, "newer release"),
        ({"model": "eval"}, "damaged"),
    ):
        save_file({}, path, {"deepembed_ext": json.dumps(header | header_update)})
        with pytest.raises(ValueError, match=message):
            de.load(path)
