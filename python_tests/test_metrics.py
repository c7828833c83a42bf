import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import signal, stats
from sklearn.metrics import roc_auc_score

from deepembed_ext import metrics


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_smape():
    assert metrics.smape([100, 0, 0, -1], [300, 0, 5, 1]) == (100 + 0 + 200 + 200) / 4
    assert metrics.smape(np.uint8([[100]]), np.uint8([[200]])) == pytest.approx(200 / 3)


def test_mase():
    history = [1, 5, 3, 9]
    assert metrics.mase([10, 10], [8, 14], history) == 3 / 4
    assert metrics.mase([10, 10], [8, 14], history, season=2) == 3 / 3


def test_asymmetric_cost():
    assert metrics.asymmetric_cost([10, 10, 10], [14, 7, 10], over=0.5, under=1) == 2 + 3


def test_pandas_series_are_aligned_by_position():
    assert metrics.smape(pd.Series([1, 2], [1, 0]), pd.Series([1, 2], dtype="Int64")) == 0


def test_gini_of_labels_is_twice_auc_minus_one_even_with_ties(rng):
    actual = rng.random(500) < 0.2
    score = np.round(actual + rng.normal(size=500))
    expected = 2 * roc_auc_score(actual, score) - 1
    assert metrics.normalized_gini(actual, score) == pytest.approx(expected)
    assert metrics.normalized_gini(actual, np.zeros(500)) == 0


def test_gini_of_amounts_is_the_ratio_of_lorenz_areas(rng):
    actual = rng.exponential(size=200)
    score = actual + rng.normal(size=200)

    def compute_lorenz_area(order):
        return np.sum(np.cumsum(actual[np.argsort(-order)]) / actual.sum() - np.r_[1:201] / 200)

    assert metrics.normalized_gini(actual, score) == pytest.approx(
        compute_lorenz_area(score) / compute_lorenz_area(actual)
    )


def test_misclassification_cost():
    actual, score = [0, 0, 1, 1], [0.1, 0.5, 0.3, 0.9]
    assert metrics.misclassification_cost(actual, score, 0.1, 10) == 10.1
    assert metrics.misclassification_cost(actual, score, 0.1, 10, threshold=0.3) == 0.1
    assert metrics.best_threshold(actual, score, 0.1, 10) == 0.3
    assert metrics.best_threshold(actual, score, 10, 0.1) == 0.9


@pytest.mark.parametrize("costs", [(0.1, 10), (1, 1), (1, 4), (50, 1)])
def test_best_threshold_has_the_minimum_cost(rng, costs):
    actual = rng.random(300) < 0.2
    score = np.round(actual + rng.normal(size=300), 1)
    best = metrics.best_threshold(actual, score, *costs)
    all_costs = [
        metrics.misclassification_cost(actual, score, *costs, threshold)
        for threshold in [*score, np.inf]
    ]
    assert metrics.misclassification_cost(actual, score, *costs, best) == min(all_costs)


def test_a_constant_score_gives_an_infinite_threshold():
    assert metrics.best_threshold([0, 1], [0.5, 0.5], 1, 2) == -np.inf
    assert metrics.best_threshold([0, 1], [0.5, 0.5], 2, 1) == np.inf


def test_paired_test_matches_scipy(rng):
    losses, baseline_losses = rng.random((2, 30))
    expected = stats.ttest_rel(losses, baseline_losses)
    assert metrics.paired_test(losses, baseline_losses) == pytest.approx(
        (np.mean(losses - baseline_losses), expected.statistic, expected.pvalue)
    )


@pytest.mark.parametrize(
    ("options", "lags"), [({}, 5), ({"horizon": 4}, 8), ({"lags": 2, "horizon": 9}, 2)]
)
def test_diebold_mariano_has_statsmodels_hac_variance(rng, options, lags):
    losses, baseline_losses = rng.random((2, 125)).cumsum(1)
    fit = sm.OLS(losses - baseline_losses, np.ones(125)).fit(
        cov_type="HAC", cov_kwds={"maxlags": lags, "use_correction": True}
    )
    result = metrics.diebold_mariano(losses, baseline_losses, **options)
    assert result.statistic == pytest.approx(fit.tvalues[0])


def test_shuffled_dates_of_unequal_size_pool_as_in_statsmodels(rng):
    day = rng.integers(40, size=900)
    losses, baseline_losses = rng.random((2, 900)) + rng.random((2, 40))[:, day]
    fit = sm.OLS(losses - baseline_losses, np.ones(900)).fit(
        cov_type="hac-groupsum", cov_kwds={"time": day, "maxlags": 3, "use_correction": False}
    )
    dates = pd.Series(pd.Timestamp("2020-01-01") + pd.to_timedelta(day, "D"))
    for time in (day, dates, dates.dt.date, dates.dt.tz_localize("UTC")):
        result = metrics.diebold_mariano(losses, baseline_losses, time=time)
        assert result.difference == pytest.approx(np.mean(losses - baseline_losses))
        assert result.statistic == pytest.approx(fit.tvalues[0] * np.sqrt(39 / 40))


def test_serial_correlation_inflates_only_the_paired_tests_rejection_rate(rng):
    differences = signal.lfilter([1], [1, -0.5], rng.normal(size=(1000, 200)))
    paired_rejection_rate, robust_rejection_rate = (
        np.mean([test(row, np.zeros(200)).p_value < 0.05 for row in differences])
        for test in (metrics.paired_test, metrics.diebold_mariano)
    )
    assert paired_rejection_rate > 0.2
    assert 0.04 < robust_rejection_rate < 0.1


def test_loss_differences_with_zero_variance():
    assert metrics.paired_test([1, 2, 3], [1, 2, 3]) == (0, 0, 1)
    assert metrics.paired_test([1, 2, 3], [2, 3, 4]) == (-1, -np.inf, 0)


VALUES = [0, 1, 1, 0]


@pytest.mark.parametrize(
    ("function", "arguments", "options", "message"),
    [
        (metrics.smape, (VALUES, np.ones((4, 1))), {}, r"same shape, not \(4,\) and \(4, 1\)"),
        (metrics.smape, (VALUES, 1), {}, "same shape"),
        (metrics.smape, ([], []), {}, "actual is empty"),
        (metrics.smape, ([1, 2], [1, None]), {}, "forecast is NaN or infinite in 1 of its 2"),
        (metrics.smape, (["a"], [1]), {}, "actual must hold real numbers"),
        (metrics.smape, ([1], [1j]), {}, "forecast must hold real numbers"),
        (metrics.mase, (VALUES, VALUES, [VALUES, VALUES]), {}, "one series"),
        (metrics.mase, (VALUES, VALUES, VALUES, 4), {}, "more than season=4"),
        (metrics.mase, (VALUES, VALUES, VALUES, 0), {}, "season must be"),
        (metrics.mase, (VALUES, VALUES, VALUES, 1.5), {}, "season must be"),
        (metrics.mase, (VALUES, VALUES, [2, 2]), {}, "undefined"),
        (metrics.asymmetric_cost, (VALUES, VALUES, -1, 1), {}, "over must be"),
        (metrics.asymmetric_cost, (VALUES, VALUES, 1, VALUES), {}, "under must be"),
        (metrics.normalized_gini, ([1, 1], [0, 1]), {}, "only one value"),
        (metrics.normalized_gini, ([VALUES], [VALUES]), {}, "one-dimensional"),
        (metrics.best_threshold, ([1, 2], [0, 1], 1, 1), {}, "only 0 and 1"),
        (metrics.best_threshold, (VALUES, VALUES, np.nan, 1), {}, "false_positive must be"),
        (metrics.misclassification_cost, (VALUES, VALUES, 1, 1, np.nan), {}, "threshold is NaN"),
        (metrics.paired_test, ([1], [2]), {}, "at least 2 rows"),
        (metrics.diebold_mariano, (VALUES, VALUES), {"horizon": 18}, "at least 20 rows"),
        (metrics.diebold_mariano, (VALUES, VALUES), {"horizon": 0}, "horizon must be"),
        (metrics.diebold_mariano, (VALUES, VALUES), {"lags": -1}, "lags must be"),
        (metrics.diebold_mariano, (VALUES, VALUES), {"time": [7] * 4}, "but has 1"),
        (metrics.diebold_mariano, (VALUES, VALUES), {"time": [1, 2]}, "time has shape"),
        (metrics.diebold_mariano, (VALUES, VALUES), {"time": list("abcd")}, "text"),
        (metrics.diebold_mariano, (VALUES, VALUES), {"time": [1, 2, 3, None]}, "missing"),
        (metrics.diebold_mariano, (VALUES, VALUES), {"time": [1, 2, 3, np.nan]}, "missing"),
    ],
)
def test_invalid_input_raises_value_error(function, arguments, options, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments, **options)


@pytest.mark.slow
def test_torch_is_not_imported():
    code = "import sys, deepembed_ext.metrics; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
