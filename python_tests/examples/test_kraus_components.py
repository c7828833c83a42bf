import numpy as np
import pandas as pd
import pytest
import torch
from scipy.signal import lfilter

import deepembed_ext as de
from examples.support.data import SeriesTask, TableTask
from examples.support.kraus import arma, kraus_networks, scoring
from examples.support.kraus.samples import WINDOW, SeriesSamples, build_table_samples


@pytest.fixture(autouse=True)
def one_thread(set_threads):
    set_threads(1)


def make_hourly_task(values):
    table = pd.DataFrame({"hour": pd.date_range("2020-01-01", periods=len(values), freq="h")})
    return SeriesTask(table.assign(y=values), table["hour"].iloc[-72], 24, "hour", "y")


def test_inputs_exclude_the_forecast_day_and_later_days():
    values = np.random.default_rng(0).random(24 * 30)
    changed = np.concatenate([values[:-48], values[-48:] + 5])
    before, after = (
        SeriesSamples(make_hourly_task(series)).samples for series in (values, changed)
    )
    unaffected_rows = np.concatenate([before.train, before.validation, before.test[:48]])
    assert np.array_equal(
        before.get_flat_inputs(unaffected_rows)[1], after.get_flat_inputs(unaffected_rows)[1]
    )
    assert (before.nums[before.test[48:], 0] < after.nums[after.test[48:], 0]).all()


def test_windows_contain_the_same_hour_of_previous_days():
    values = np.arange(24.0 * 30)
    inputs = SeriesSamples(make_hourly_task(values))
    samples = inputs.samples
    assert inputs.unscale(samples.target[samples.test]) == pytest.approx(values[-72:])
    last = samples.test[-1:]
    lags = de.predict(torch.nn.Identity(), samples.get_sequence_inputs(last)[1])[0, :, 0].numpy()
    train_lags = values[:-96]  # the training rows' lags, which set the scale
    assert lags * train_lags.std(ddof=1) + train_lags.mean() == pytest.approx(
        values[23::24][-15:-1]
    )
    assert np.array_equal(samples.get_flat_inputs(last)[1][0, :-WINDOW:-1], lags[:-1])
    targets = [samples.target[rows] for rows in (samples.train, samples.validation, samples.test)]
    assert targets[0].max() < targets[1].min() and targets[1].max() < targets[2].min()


def test_short_series_exits():
    with pytest.raises(SystemExit, match="needs 14 days"):
        SeriesSamples(make_hourly_task(np.arange(24.0 * 10)))


def test_tables_are_scaled_by_training_rows_and_subsampled_proportionally():
    features = pd.DataFrame({"category": ["a", "b"] * 500, "x": np.arange(1000.0)})
    train, test = TableTask(features, features["x"] % 2, ["category"]).split()
    test.features = test.features.assign(x=train.features["x"].mean())
    samples = build_table_samples(train, test)
    assert samples.get_one_hot_inputs(samples.test[:2]).toarray().tolist() == [[0, 1, 0], [1, 0, 0]]
    half = samples.subsample(len(samples.train) // 2)
    assert set(half.train) < set(samples.train)
    assert len(half.validation) == pytest.approx(len(samples.validation) / 2, abs=1)


def test_arma_recovers_a_known_process_and_its_best_forecasts():
    noise = np.random.default_rng(0).normal(size=(2, 3000))
    values = lfilter([1, 0.5], [1, -0.7], noise)
    weights, theta = arma.fit_arma(list(values), order=1)
    assert [*weights, theta] == pytest.approx([0.7, 0.5], abs=0.03)

    series, is_test = np.repeat([0, 1], 3000), np.tile(np.arange(3000) >= 2990, 2)
    forecasts = arma.forecast_arma(values.ravel(), series, is_test, order=1, horizon=2)
    one_ahead = (values - noise)[:, 2990::2].ravel()
    assert forecasts[::2] == pytest.approx(one_ahead, abs=0.15)
    assert forecasts[1::2] == pytest.approx(0.7 * one_ahead, abs=0.15)


def test_the_factorization_machine_sums_every_pair():
    machine = kraus_networks.FactorizationMachine([2, 3, 4], 1)
    cats, nums = torch.tensor([[1, 2, 3]]), torch.ones(1, 1)
    a, b, c = machine.embedding(cats).view(3, -1)
    pairs = a[1:] @ b[1:] + a[1:] @ c[1:] + b[1:] @ c[1:]
    expected = machine.numeric(nums) + a[0] + b[0] + c[0] + pairs
    assert machine(cats, nums).item() == pytest.approx(expected.item(), abs=1e-6)


def test_forecast_scores():
    actual = np.tile([10.0, 20.0], 20)
    forecasts = {"high": actual + 2, "low": actual - np.tile([1, 2, 3, 2, 2], 8)}
    scores = scoring.compute_forecast_scores(forecasts, "high", actual, np.arange(40) // 2, 0.5, 1)
    assert scores.loc["high"].tolist() == pytest.approx([4, 2, 0.84, 40, 1, 1])
    assert scores.loc["low", ["MSE", "cost", "p, MAE"]].tolist() == pytest.approx([4.4, 80, 1])


def test_risk_scores():
    scores = {"model": np.array([0.005, 0.2, 0.6, 0.3, 0.7]), "nobody": np.zeros(5)}
    table = scoring.compute_risk_scores(scores, "model", [0, 0, 0, 1, 1], 0.1, 10)
    assert table.loc["model"].tolist() == pytest.approx([2 / 3, 5 / 6, 0.2, 10.1, 0.1, 1])
    assert table.loc["nobody"].tolist()[:5] == pytest.approx([0, 0.5, 20, 20, 0.3])


def test_ranking_losses_have_delongs_variance():
    rng = np.random.default_rng(0)
    actual = (rng.random(400) < 0.2).astype(int)
    score = np.round(actual + rng.normal(size=400))
    concordance = (1 + np.sign(score[actual == 1, None] - score[actual == 0])) / 2
    variance = sum(concordance.mean(axis).var() / concordance.shape[1 - axis] for axis in (0, 1))
    losses = scoring.compute_ranking_losses(actual, score)
    assert [losses.mean(), losses.var() / 400] == pytest.approx([1 - concordance.mean(), variance])
