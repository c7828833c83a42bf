"""Each example on synthetic data whose best decision is known."""

import sys

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

from examples import active_learning, contextual_bandit, order_quantities
from examples.support import data


def test_orders_approach_the_newsvendors_optimum():
    rng, noise_std = np.random.default_rng(0), 100
    stores = pd.DataFrame({"Store": range(1, 31), "Assortment": "a"})
    stores["StoreType"] = np.where(stores["Store"] % 4 == 0, "large", "small")
    dates = pd.DataFrame({"Date": pd.date_range("2014-01-01", periods=500)})
    table = stores.merge(dates, how="cross")
    table["Sales"] = rng.normal(np.where(table["StoreType"] == "large", 5000, 2000), noise_std)
    static, start = ["StoreType", "Assortment"], dates["Date"][400]
    task = data.SeriesTask(table, start, 1, "Date", "Sales", "Store", static)
    costs, errors, segments = order_quantities.run_study(
        task, members=1, epochs=12, hidden=32
    ).values()
    point, _, quantile = costs["cost per store and day"]
    assert quantile == pytest.approx(1.5 * noise_std * norm.pdf(norm.ppf(2 / 3)), rel=0.06)
    assert point == pytest.approx(1.5 * noise_std * norm.pdf(0), rel=0.08)
    assert quantile < 0.96 * point
    assert costs["days covered"].iloc[2] == pytest.approx(2 / 3, abs=0.05)
    assert errors["the network, from attributes"] < errors["the median of all stores"] / 3
    assert segments["stores"].sum() == 27


def test_context_brings_regret_near_zero_where_it_decides_the_choice():
    labels = np.arange(448) % 3
    regrets = contextual_bandit.compute_regrets((labels[:, None], np.zeros((448, 1))), labels, 0)
    late_regret_rate = (regrets.iloc[-1] - regrets.iloc[-193]) / 192
    assert late_regret_rate[["random", "Thompson, no context"]].tolist() == pytest.approx(
        [2 / 3] * 2, abs=0.1
    )
    assert late_regret_rate[["Thompson, bootstrap members", "Thompson, dropout alone"]].max() < 0.03
    assert late_regret_rate["epsilon-greedy"] == pytest.approx(0.1 * 2 / 3, abs=0.04)


def test_variance_selection_finds_rare_categories():
    rng = np.random.default_rng(0)
    # 85% of rows are in two categories, which the first batch covers. The rest are in forty.
    categories = np.where(rng.random(4000) < 0.85, 0, 2 * rng.integers(1, 21, 4000))
    categories += rng.integers(2, size=4000)
    task = data.TableTask(
        pd.DataFrame({"category": categories}), pd.Series(categories % 2), ["category"]
    )
    variance_curve, random_curve = (
        active_learning.compute_learning_curve(task, by_variance, 150, 3, 0)
        for by_variance in (True, False)
    )
    assert variance_curve.loc[150].equals(random_curve.loc[150])
    assert variance_curve.loc[450, "accuracy"] > 0.99 > random_curve.loc[450, "accuracy"]


@pytest.mark.parametrize("example", [active_learning, contextual_bandit, order_quantities])
def test_missing_data_error_names_the_file(example, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["example", "--data", str(tmp_path), "--quick"])
    with pytest.raises(SystemExit, match=r"has no \w+\.csv"):
        example.main()
