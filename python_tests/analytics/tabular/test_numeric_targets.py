"""Outlying and long-tailed regression targets."""

import numpy as np
import pandas as pd
import pytest

import deepembed_ext as de
from deepembed_ext.analytics.preprocessing.schema import EncodedColumns
from deepembed_ext.analytics.tabular.targets import NumericTarget

from ..synthetic import FAST_PARAMETERS

pytestmark = pytest.mark.filterwarnings("error")
rng = np.random.default_rng(0)
X = rng.random(2000)
IS_RARE = np.arange(2000) % 400 == 0
LINEAR = 100 + 150 * X + rng.normal(0, 2, 2000)
LOGNORMAL = rng.lognormal(5, 1, 2000)
CLAIMS = (rng.random(2000) < 0.1) * 1000 * (1 + rng.pareto(1.2, 2000))


def fit_target(values, feature=X):
    columns = EncodedColumns(np.zeros((len(values), 0), np.int32), feature[:, None] * 1.0)
    targets = pd.DataFrame({"y": values})
    return NumericTarget.fit(targets, columns, None, "auto", "drop").extend(targets)


@pytest.mark.parametrize(
    ("values", "errors"),
    [
        (LINEAR, [999_999]),
        (LINEAR, [-999] * 60 + [9999] * 40),
        (LINEAR, [18_250, 2.1e6, -4e4]),
        (LOGNORMAL, [999_999]),
        (np.ceil(5 * X), [99, 99]),
    ],
)
def test_isolated_targets_are_dropped(values, errors):
    target = fit_target(np.concatenate([errors, values[len(errors) :]]))
    assert target.outlier_count == len(errors)
    assert target.scalers[0].mean == pytest.approx(values[len(errors) :].mean())


@pytest.mark.parametrize(
    ("values", "feature"),
    [
        (CLAIMS, X),
        (rng.standard_t(2, 2000), X),
        (IS_RARE * 1e5, X),
        (LINEAR + 1e5 * IS_RARE, IS_RARE),
        (np.where(np.arange(2000) % 50, LINEAR, 1e4 * LINEAR), X),
    ],
    ids=["Pareto", "Student", "rare payout", "flagged rows", "second population"],
)
def test_real_tails_are_kept(values, feature):
    assert fit_target(values, feature).outlier_count == 0


@pytest.mark.parametrize(
    ("values", "has_log_link"),
    [
        (LOGNORMAL, True),
        (CLAIMS, True),
        (np.where(IS_RARE, -20, LOGNORMAL), True),
        (LOGNORMAL**0.4 * np.where(X < 0.03, 1, 1000), True),
        (LINEAR, False),
        (LINEAR - LINEAR.min(), False),
        (LOGNORMAL - 200, False),
        (rng.poisson(0.1, 2000), False),
    ],
)
def test_link_follows_the_target(values, has_log_link):
    assert bool(fit_target(values, np.where(X < 0.03, -1, X)).log_links[0]) == has_log_link


def test_regressor_tolerates_one_large_target():
    """Targets are 100 to 250, apart from one training value of 999,999."""
    rng = np.random.default_rng(0)
    features = pd.DataFrame(rng.uniform(0, 10, (1500, 2)), columns=["width", "height"])
    target = 100 + 10 * features["width"] + 5 * features["height"] + rng.normal(0, 2, 1500)
    target[3] = 999_999
    model = de.Regressor(**FAST_PARAMETERS, epochs=10).fit(features[:1000], target[:1000])
    for rows in (slice(3, 4), slice(0, 8), slice(0, 200)):
        assert np.median(np.abs(model.predict(features[1000:]) - target[1000:])) < 15
        model.partial_fit(features[rows], target[rows])
    assert np.median(np.abs(model.predict(features[1000:]) - target[1000:])) < 15
    model.set_params(outliers="keep", link="identity").fit(features[:1000], target[:1000])
    assert model.target_.outlier_count == 0 and model.predict(features[:1000]).mean() > 1000


def test_regressor_predicts_positive_values_for_lognormal_target():
    """The target is positive and log-linear in two features, with 20% noise."""
    rng = np.random.default_rng(0)
    features = pd.DataFrame(rng.uniform(0, 10, (3000, 2)), columns=["size", "quality"])
    target = np.exp(features["size"] + 0.3 * features["quality"] + rng.normal(0, 0.2, 3000))
    model = de.Regressor(**FAST_PARAMETERS, epochs=15).fit(features[:2000], target[:2000])
    predictions = model.predict(features[2000:])
    assert (predictions == 0).mean() < 0.01
    assert np.median(np.abs(predictions / target[2000:] - 1)) < 0.4


def test_log_link_gives_unbiased_means_and_quantiles_with_zeros_and_currencies(tmp_path):
    rng = np.random.default_rng(0)
    rates = pd.Series({"EUR": 1.0, "JPY": 150.0, "IDR": 17_000.0})
    rows = pd.DataFrame({"currency": rng.choice(rates.index, 12_000, p=[0.6, 0.3, 0.1])})
    rows["is_free"] = rng.random(len(rows)) < 0.5
    scales = 20 * rates[rows["currency"]].to_numpy()
    paid_fractions = np.where(rows["is_free"], 0.3, 1)
    costs = scales * rng.lognormal(0, 0.8, len(rows)) * (rng.random(len(rows)) < paid_fractions)
    targets = pd.DataFrame({"cost": costs, "rating": rng.normal(size=len(rows))})
    model = de.Regressor(quantiles=[0.1, 0.9], **FAST_PARAMETERS).fit(rows[:6000], targets[:6000])
    model.save(tmp_path / "model")
    means, lower, upper = de.load(tmp_path / "model").predictions(rows)[:, 0].T
    true_means = scales * paid_fractions * np.exp(0.8**2 / 2)
    np.testing.assert_allclose(pd.Series(means / true_means).groupby(scales).mean(), 1, atol=0.15)
    assert not lower[rows["is_free"]].any()
    assert (costs <= upper)[6000:].mean() == pytest.approx(0.9, abs=0.03)
    assert (costs < lower)[~rows["is_free"]].mean() == pytest.approx(0.1, abs=0.04)
    errors = np.abs(means - costs)
    assert model.scores(rows, targets)["MAE of cost"][0] == pytest.approx(errors.mean(), rel=1e-4)


@pytest.mark.parametrize("link", ["log", "identity"])
def test_claim_totals_and_high_quantiles_are_preserved(link):
    model = de.Regressor(quantiles=[0.97], link=link, **FAST_PARAMETERS).fit(X[:, None], CLAIMS)
    means, upper = model.predictions(X[:, None])[:, 0].T
    assert means.sum() == pytest.approx(CLAIMS.sum(), rel=1e-3)
    assert np.mean(upper >= CLAIMS) == pytest.approx(0.97, abs=0.015)
