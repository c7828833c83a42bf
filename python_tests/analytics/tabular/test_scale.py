"""Streaming, distributed training, and resuming from checkpoints."""

import json
import os
import subprocess
import sys
import tempfile

import numpy as np
import pandas as pd
import pytest

import deepembed_ext as de
from deepembed_ext.analytics.files import ParquetParts
from deepembed_ext.analytics.tabular import batch_stream, dataset
from deepembed_ext.training import state
from deepembed_ext.training.step import Step

from ..synthetic import FAST_PARAMETERS, ROLES, make_panel, make_table

X_TEST, Y_TEST = make_table(500, seed=1)

# Fits on each file in its arguments, and prints the peak resident bytes so far after each fit.
# It reads VmHWM, because ru_maxrss would include the peak of the parent process.
PEAK_MEMORY_SCRIPT = """
import sys
from pathlib import Path
from unittest import mock

import deepembed_ext as de
from deepembed_ext.analytics.files import ParquetParts
from deepembed_ext.analytics.tabular import batch_stream, dataset

mock.patch.object(dataset, "MAX_SAMPLE_ROWS", 2000).start()
mock.patch.object(ParquetParts, "MAX_CHUNK_CELLS", 200_000).start()
mock.patch.object(batch_stream, "SHARD_BYTES", 2 << 20).start()
for path in sys.argv[1:]:
    de.Regressor(members=1, epochs=0.01, hidden=8, random_state=0).fit(path, "y")
    print(1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]))
"""


@pytest.fixture
def small_streaming_limits(monkeypatch, tmp_path):
    monkeypatch.setattr(dataset, "MAX_SAMPLE_ROWS", 2000)
    monkeypatch.setattr(ParquetParts, "MAX_CHUNK_CELLS", 12_000)
    monkeypatch.setattr(batch_stream, "SHARD_BYTES", 200_000)
    (shard_directory := tmp_path / "shards").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(shard_directory))
    yield
    assert list(shard_directory.iterdir()) == []


def test_streaming_a_sorted_file_retains_rare_classes_and_categories(
    small_streaming_limits, tmp_path
):
    rows, y = make_table(12_000)
    rows = rows.assign(y=np.where(y > 0, "up", "down"), w=1.0).sort_values("y")
    rows.iloc[-1, [0, 5]] = "Lima", "rare"
    rows.iloc[[0, 5000], 0] = "Lima"
    rows.iloc[[1, 5001, -2]] = rows.iloc[[1]].assign(city="Pune").iloc[[0, 0, 0]]
    rows.to_parquet(tmp_path / "rows.parquet", row_group_size=1000)
    model = de.Classifier(["shop"], **FAST_PARAMETERS, epochs=4).fit(
        tmp_path / "rows.parquet", "y", "w"
    )
    assert model.classes_.tolist() == ["down", "rare", "up"]
    assert set(model.embeddings("city").index) & {"Lima", "Pune"} == {"Lima"}
    assert model.score(X_TEST, np.where(Y_TEST > 0, "up", "down")) > 0.93
    np.testing.assert_array_equal(
        model.predict_proba(tmp_path / "rows.parquet"), model.predict_proba(rows)
    )


def test_a_finished_checkpoint_is_not_resumed_for_a_changed_streamed_row(
    small_streaming_limits, tmp_path, monkeypatch
):
    monkeypatch.setattr(dataset, "MAX_SAMPLE_ROWS", 50)
    rows, manifests = pd.DataFrame({"x": np.arange(2000.0) % 7, "y": np.arange(2000.0)}), []
    for value in (0.0, 0.5):
        rows.loc[1000, "x"] = value
        rows.to_parquet(tmp_path / "rows.parquet")
        model = de.Regressor(members=1, epochs=0.1, random_state=0, checkpoint=tmp_path)
        model.fit(tmp_path / "rows.parquet", "y")
        manifests.append(json.loads((tmp_path / "deepembed-fit.json").read_text()))
    assert manifests[0]["fingerprint"] != manifests[1]["fingerprint"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/status")
def test_resident_memory_does_not_grow_with_the_file(tmp_path, pytestconfig):
    rng, row_count = np.random.default_rng(0), 1_000_000
    rows = pd.DataFrame(rng.random((row_count, 7)), columns=list("abcdefy"))
    rows["city"] = pd.Categorical.from_codes(rng.integers(2, size=row_count), ["Lima", "Oslo"])
    paths = tmp_path / "small.parquet", tmp_path / "large.parquet"
    for path, file_rows in zip(paths, (rows[:200_000], rows), strict=True):
        file_rows.to_parquet(path, row_group_size=50_000, use_dictionary=False)
    stdout = subprocess.check_output(
        [sys.executable, "-c", PEAK_MEMORY_SCRIPT, *paths],
        cwd=pytestconfig.rootpath,
        env={**os.environ, "OMP_NUM_THREADS": "1", "TMPDIR": str(tmp_path)},
    )
    small_file_peak, large_file_peak = map(int, stdout.split())
    added_bytes = rows[200_000:].memory_usage().sum()
    assert large_file_peak - small_file_peak < added_bytes / 2


@pytest.mark.parametrize("estimator_name", ["regressor", "forecaster"])
def test_interrupted_fit_resumes_to_the_same_weights(estimator_name, tmp_path, monkeypatch):
    monkeypatch.setattr(state, "_MAX_CHECKPOINT_TIME_FRACTION", 1e9)
    if estimator_name == "regressor":
        model, data = de.Regressor(members=2, epochs=12), make_table(600)
    else:
        model = de.Forecaster(2, **ROLES, members=2, epochs=10, hidden=8)
        data = [make_panel(2, 60)]
    step_count, interrupted_step, run_step = 0, None, Step.__call__

    def count_and_run_step(*arguments):
        nonlocal step_count
        step_count += 1
        if step_count == interrupted_step:
            raise KeyboardInterrupt
        return run_step(*arguments)

    monkeypatch.setattr(Step, "__call__", count_and_run_step)
    model.set_params(random_state=np.random.RandomState(0)).fit(*data)
    expected_weights, full_step_count = model.ensemble_.weights, step_count

    step_count, interrupted_step = 0, full_step_count * 4 // 5
    model.set_params(random_state=np.random.RandomState(0), checkpoint=tmp_path / "checkpoint")
    with pytest.raises(KeyboardInterrupt):
        model.fit(*data)
    with pytest.raises(ValueError, match="other data or settings"):
        model.fit(data[0].assign(promo=0, price=0), *data[1:])

    step_count, interrupted_step = 0, None
    model.set_params(random_state=None).fit(*data)
    np.testing.assert_equal(model.ensemble_.weights, expected_weights)
    model.save(tmp_path / "model")
    assert step_count < full_step_count / 3 and list(tmp_path.iterdir()) == [tmp_path / "model"]


@pytest.mark.slow
def test_torchrun_trains_one_model_on_two_processes(tmp_path):
    rows, y = make_table(6001)
    rows.assign(y=y).to_parquet(tmp_path / "rows.parquet")
    command = (
        "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --local-addr 127.0.0.1 "
        "--rdzv-endpoint 127.0.0.1:0 -m deepembed_ext fit rows.parquet --target y --out model "
        "--categorical shop --members 2 --epochs 8 --checkpoint checkpoint --time-budget 1000"
    )
    result = subprocess.run(
        [sys.executable, *command.split()],
        cwd=tmp_path,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.stdout.count("Saved") == 1, result.stderr
    assert de.load(tmp_path / "model").score(X_TEST, Y_TEST) > 0.95
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "rows.parquet"]
