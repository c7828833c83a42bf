"""A fit's checkpoint outlives a failed write of its result."""

import errno
import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import deepembed_ext as de
from deepembed_ext.analytics.tuning import search
from deepembed_ext.cli import main
from deepembed_ext.training.step import Step

from ..synthetic import make_panel, make_table

SERIES_ARGUMENTS = "sales.csv --id store --time date --target sales --horizon 2"


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def forbid_training():
    return mock.patch.object(Step, "__call__", side_effect=AssertionError)


def test_the_checkpoint_is_deleted_only_by_a_successful_save():
    X, y = make_table(100)
    model = de.Regressor(members=2, epochs=1, hidden=8, checkpoint="checkpoint")
    expected = model.fit(X, y).predict(X)
    with pytest.raises(OSError):
        model.save("missing/model")
    with forbid_training():
        np.testing.assert_array_equal(model.fit(X, y).predict(X), expected)
    model.save("model")
    assert os.listdir() == ["model"]


def test_another_fit_replaces_a_finished_checkpoint():
    X, y = make_table(100)
    parameters = {"members": 1, "epochs": 1, "hidden": 8, "random_state": 0}
    first = de.Regressor(**parameters, checkpoint="checkpoint").fit(X, y)
    second = de.Regressor(**parameters, checkpoint="checkpoint").fit(X, -y)
    expected = de.Regressor(**parameters).fit(X, -y)
    np.testing.assert_equal(second.ensemble_.weights, expected.ensemble_.weights)
    first.save("model")
    assert Path("checkpoint").exists()
    with forbid_training(), pytest.raises(AssertionError):
        second.set_params(time_budget=100).fit(X, -y)


@pytest.mark.parametrize(
    "command",
    [
        f"fit {SERIES_ARGUMENTS} --out out.safetensors",
        f"forecast {SERIES_ARGUMENTS} --out out.csv",
        f"tune {SERIES_ARGUMENTS} --trials 1 --folds 1 --storage trials --out out.safetensors",
    ],
)
def test_a_command_resumes_after_a_failed_write(command, capsys, monkeypatch):
    make_panel(2, 40)[["store", "date", "sales"]].to_csv("sales.csv", index=False)
    arguments = f"{command} --members 1 --epochs 1 --checkpoint checkpoint".split()
    monkeypatch.setattr(search, "DEFAULT_SPACE", {"dropout": (0.0, 0.5)})
    replace = Path.replace

    def fail_for_output(source, destination):
        if destination.stem == "out":
            raise OSError(errno.ENOSPC, "No space left")
        return replace(source, destination)

    with mock.patch.object(Path, "replace", fail_for_output):
        assert main(arguments) == 1
    assert "No space left" in capsys.readouterr().err
    with forbid_training():
        assert main(arguments) == 0
    assert {path.stem for path in Path().iterdir()} - {"trials"} == {"sales", "out"}
