import re

import numpy as np
import pandas as pd
import pytest
import torch

import deepembed_ext as de
from examples import m3_demand as study
from examples.support.m3 import series_networks as networks
from examples.support.m3 import smoothing
from examples.support.m3.decomposition import Decomposition

MONTHS = np.arange(114)
SEASONAL = 100 + 20 * np.sin(2 * np.pi * MONTHS / 12)


@pytest.fixture(autouse=True)
def one_thread(set_threads):
    set_threads(1)


def test_season_is_extrapolated_in_phase():
    decomposition = Decomposition(SEASONAL[None, :53], 12, 18)
    assert decomposition.baseline[0] == pytest.approx(SEASONAL[53:71], abs=1e-6)


def test_windows_and_recomposition():
    histories = SEASONAL[:48] + np.random.default_rng(0).normal(size=(2, 48))
    decomposition = Decomposition(histories, 12, 18)
    assert (decomposition.scaled.amin(1).tolist(), decomposition.scaled.amax(1).tolist()) == (
        [0, 0],
        [1, 1],
    )
    inputs, targets = decomposition.make_windows(6)
    assert inputs.shape == (48 - 6 - 18 + 1, 2, 6)
    assert torch.equal(torch.cat([inputs[-1], targets[-1]], 1), decomposition.scaled[:, -24:])
    remainder = decomposition.forecast(torch.nn.Identity(), lag_count=18) - decomposition.baseline
    assert np.corrcoef(remainder[1], (histories[1] - SEASONAL[:48])[-18:])[0, 1] > 0.7


@pytest.mark.parametrize("architecture", ["lstm", "feed-forward"])
def test_networks_learn_a_cycle_that_stl_leaves(architecture):
    values = SEASONAL + 10 * np.sin(2 * np.pi * MONTHS / np.array([[5], [7]]))
    decomposition = Decomposition(values[:, :96], 12, 18)
    network = networks.ReluLSTM(2, 18) if architecture == "lstm" else networks.FeedForward(2, 6, 18)
    networks.train(network, *decomposition.make_windows(6), step_count=200)
    stl_error, network_error = (
        np.abs(forecast - values[:, 96:]).mean(1)
        for forecast in (decomposition.baseline, decomposition.forecast(network, 6))
    )
    assert (network_error < 0.6 * stl_error).all()


def test_torch_training_matches_fused_training():
    inputs, targets = torch.rand(30, 3, 6), torch.rand(30, 3, 18)
    fused_network = networks.ReluLSTM(3, 18)
    torch_network = networks.TorchReluLSTM(fused_network)
    initial_output = fused_network(inputs).detach()
    networks.train(fused_network, inputs, targets, step_count=10)
    networks.train_with_torch(torch_network, inputs, targets, step_count=10)
    assert (fused_network(inputs) - initial_output).abs().max() > 0.05
    torch.testing.assert_close(fused_network(inputs), torch_network(inputs), atol=1e-4, rtol=0)


def test_series_in_a_group_train_independently():
    inputs, targets = torch.rand(30, 2, 6), torch.rand(30, 2, 18)
    outputs = []
    for scale in (torch.tensor([[1], [1]]), torch.tensor([[1], [-3]])):
        torch.manual_seed(1)
        network = networks.ReluLSTM(2, 18)
        networks.train(network, inputs * scale, targets * scale, step_count=10)
        outputs.append(network(inputs)[:, 0])
    assert torch.equal(*outputs)


@pytest.mark.parametrize(
    "method", [smoothing.forecast_theta, smoothing.forecast_exponential_smoothing]
)
def test_classical_methods_follow_a_season(method):
    history = SEASONAL[:60] + np.random.default_rng(0).normal(0, 0.2, 60)
    assert method(history, 12, 18) == pytest.approx(SEASONAL[60:78], rel=0.02)


def test_groups_contain_each_series_once(monkeypatch):
    monkeypatch.setattr(study, "GROUP_SIZE", 2)
    histories = {name: np.ones(length) for name, length in zip("abcd", [5, 6, 5, 5], strict=True)}
    assert list(study.group_by_length(histories)) == [["a", "c"], ["d"], ["b"]]


class StubForecaster:
    """Forecasts 10% too high, and returns its rows in reverse order."""

    def __init__(self, **kwargs):
        pass

    def backtest(self, table, start):
        return table[table["t"] >= start].assign(forecast=1.1 * table["value"])[::-1]


def test_study_does_not_train_on_test_rows(tmp_path, monkeypatch, capsys):
    rng, tables = np.random.default_rng(0), []
    for name, length in {"a": 48, "b": 53}.items():
        months = MONTHS[: length + 18]
        # The level doubles in the test rows, so a forecast without leakage is 50% too low.
        values = (SEASONAL[months] + rng.normal(size=len(months))) * (1 + (months >= length))
        split = np.where(months < length, "train", "test")
        columns = {"series": name, "category": "X", "t": months, "split": split, "value": values}
        tables.append(pd.DataFrame(columns))
    pd.concat(tables).to_csv(tmp_path / "m3_monthly.csv", index=False)
    monkeypatch.setattr(de, "Forecaster", StubForecaster)
    monkeypatch.setattr(study, "STEP_COUNT", 10)
    monkeypatch.setattr("sys.argv", ["m3_demand.py", "--data", str(tmp_path)])
    study.main()
    rows = re.findall(r"(?m)^(\S.*?) +(\d+\.\d{3}) +(\d+\.\d{3}) ", capsys.readouterr().out)
    scores = {name: (float(mape), float(smape)) for name, mape, smape in rows}
    assert scores.pop("Forecaster") == (10, 9.524)
    assert len(scores) == 9
    for name, pair in scores.items():
        assert pair == pytest.approx((50, 200 / 3), abs=2), name
