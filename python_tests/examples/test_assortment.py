import sys
from dataclasses import replace
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.optimize import linprog
from scipy.special import softmax

from examples import assortment as study
from examples.support.assortment import (
    choice_network,
    choices,
    logit,
    margarine,
    optimization,
    rankings,
)
from examples.support.assortment.market import Market

# 75% of customers prefer product 1 and substitute product 2. The rest buy 1 or nothing.
TWO_RANKINGS = rankings.Rankings(np.array([[1, 2, 0], [1, 0, 2]]), np.array([0.75, 0.25]))
ASSORTMENTS = optimization.enumerate_assortments(2, 2)


def write_panel(directory, row_count=400):
    """Synthetic purchases from a logit: intercepts of 0, 0.5 and 1, and -3 on log price."""
    rng = np.random.default_rng(0)
    prices = rng.choice([0.5, 1, 1], (row_count, 3))
    utilities = np.array([0, 0.5, 1]) - 3 * np.log(prices) + rng.gumbel(size=prices.shape)
    purchases = pd.DataFrame(prices, columns=["PA", "PB", "PC"])
    purchases = purchases.assign(
        hhid=100 + np.arange(row_count) % 21, choice=utilities.argmax(1) + 1.0
    )
    purchases.to_csv(directory / "margarine_choices.csv", index=False)
    households = pd.DataFrame({"hhid": np.arange(120.0, 99, -1), "Income": np.arange(15, 36)})
    households = households.assign(Fam_Size=3, college=0, whtcollar=1, retired=0)
    households.to_csv(directory / "margarine_households.csv", index=False)
    return margarine.load_visits(directory)


def compute_true_probabilities(visits):
    return softmax(np.array([0, 0.5, 1]) - 3 * visits.log_prices, axis=1)


def test_shares_match_known_values():
    expected = [[1, 0, 0], [0.25, 0, 0.75], [0, 1, 0], [0, 1, 0]]
    assert TWO_RANKINGS.predict_shares(ASSORTMENTS) == pytest.approx(np.array(expected))


@pytest.mark.parametrize(
    ("revenue", "capacity", "expected"), [(2, 2, [1, 0, 1]), (1.2, 1, [1, 1, 0])]
)
def test_popular_product_is_dropped_only_if_revenue_increases(revenue, capacity, expected):
    revenues = np.array([0, 1, revenue])
    assert list(optimization.find_best_assortment(TWO_RANKINGS, revenues, capacity)) == expected


@pytest.mark.parametrize("capacity", [0, 1, 3, 7])
@pytest.mark.parametrize("seed", range(3))
def test_the_integer_program_agrees_with_enumeration(seed, capacity):
    market = Market(7, 20, seed)
    best = optimization.find_best_assortment(market.true_model, market.revenues, capacity)
    feasible = optimization.enumerate_assortments(7, capacity)
    expected_revenues = market.true_model.predict_shares(np.r_[[best], feasible]) @ market.revenues
    assert best[0] and best[1:].sum() <= capacity
    assert expected_revenues[0] == pytest.approx(expected_revenues[1:].max())


@pytest.mark.parametrize("always_offered_count", [0, 1, 2, 5])
def test_pricing_and_fitting_agree_with_enumeration(always_offered_count):
    rng = np.random.default_rng(always_offered_count)
    offered = rng.random((12, 5)) < 0.6
    offered[np.arange(12), np.arange(12) % 5] = offered[:, :always_offered_count] = True
    sales = rng.integers(1, 20, offered.shape) * offered * (rng.random(offered.shape) < 0.8)
    all_orders = np.array(list(permutations(range(5))))

    def compute_rewards(orders):
        return np.take_along_axis(sales, rankings.compute_choices(orders, offered), 1).sum(0)

    orders, total_rewards = rankings.find_best_rankings(offered, sales.astype(float))
    expected = compute_rewards(all_orders).reshape(5, -1).max(1)
    assert list(total_rewards) == list(compute_rewards(orders)) == list(expected)

    # The textbook program, with all 120 columns and both slacks.
    visit_counts = sales.sum(1, keepdims=True)
    one_hot_choices = np.eye(5)[rankings.compute_choices(all_orders, offered)]
    columns = (one_hot_choices * visit_counts[..., None]).transpose(0, 2, 1)
    is_weight = np.arange(240) < 120
    rows = np.r_[np.c_[columns.reshape(60, 120), np.eye(60), -np.eye(60)], [is_weight]]
    min_error = linprog(1.0 * ~is_weight, A_eq=rows, b_eq=np.r_[sales.ravel(), 1]).fun
    fitted = rankings.fit(offered, sales, tolerance=0).predict_shares(offered)
    assert np.abs(fitted * visit_counts - sales).sum() == pytest.approx(min_error, abs=1e-3)


def test_refit_weights_maximizes_the_likelihood():
    start = replace(TWO_RANKINGS, weights=np.array([1.0, 0]))
    model = rankings.refit_weights(
        start, ASSORTMENTS, 100 * TWO_RANKINGS.predict_shares(ASSORTMENTS), step_count=100
    )
    assert model.weights == pytest.approx(TWO_RANKINGS.weights)


@pytest.mark.parametrize(
    ("offered", "sales", "message"),
    [
        (ASSORTMENTS, np.ones((4, 3)), "not offered"),
        (ASSORTMENTS, np.zeros((4, 3)), "not all be 0"),
        (ASSORTMENTS, ASSORTMENTS * np.nan, "non-negative"),
        (ASSORTMENTS, np.ones((4, 2)), "shape"),
        (np.eye(17, dtype=bool), np.eye(17), "limit is 16"),
    ],
)
def test_invalid_sales_raise_value_error(offered, sales, message):
    with pytest.raises(ValueError, match=message):
        rankings.fit(offered, sales)


def test_rankings_recover_a_market_and_its_best_assortment():
    market = Market(6, 5, seed=0)
    train_assortments, test_assortments = np.split(market.sample_assortments(63), [40])
    visits = market.simulate(train_assortments, 40_000)
    unique_visits, sales = visits.aggregate_sales(visits.offered)
    model = rankings.fit(unique_visits.offered, sales)
    assert model.predict_shares(test_assortments) == pytest.approx(
        market.true_model.predict_shares(test_assortments), abs=0.04
    )
    actual, expected = (
        optimization.find_best_assortment(choice_model, market.revenues, 2)
        for choice_model in (model, market.true_model)
    )
    assert list(actual) == list(expected)


def test_network_recovers_each_household_type():
    torch.manual_seed(0)
    market = Market(4, 5, seed=0)
    assortments, households = market.sample_assortments(15), market.enumerate_households()
    model = choice_network.fit(market.simulate(assortments, 8_000), epochs=6)
    pooled_shares = market.true_model.predict_shares(assortments)
    household_probabilities = market.ranking_probabilities.reshape(len(households), -1)
    errors = []
    for index, probabilities in enumerate(household_probabilities):
        predicted = choices.predict_market_shares(model, households.take([index]), assortments)
        assert not predicted[~assortments].any()
        expected = rankings.Rankings(market.orders, probabilities).predict_shares(assortments)
        errors.append([np.abs(shares - expected).mean() for shares in (predicted, pooled_shares)])
    network_error, pooled_error = np.mean(errors, 0)
    assert network_error < pooled_error / 2


@pytest.mark.parametrize(("fit", "setting"), [(logit.fit, 1e4), (margarine.fit_rankings, 0.2)])
def test_a_known_response_to_price_is_recovered(tmp_path, fit, setting):
    visits = write_panel(tmp_path, 8_000)
    assert fit(visits, setting)(visits) == pytest.approx(
        compute_true_probabilities(visits), abs=0.05
    )


def test_households_are_joined_and_split_without_overlap(tmp_path):
    visits = write_panel(tmp_path)
    assert 25 * np.exp(visits.nums[:, 0]) == pytest.approx(35 - visits.households)
    train, test = margarine.drop_household_ids(visits).split()
    assert set(test.households) == {0, 5, 10, 15, 20}
    assert not set(train.households) & set(test.households)
    assert train.cats.shape[1] == visits.cats.shape[1] - 1


def test_tuning_scores_on_rows_that_it_did_not_fit(tmp_path):
    visits, sizes = write_panel(tmp_path), []

    def fit(train, memorize):
        sizes.append(len(train))
        if not memorize:
            return compute_true_probabilities
        return lambda new_visits: (
            0.01 + np.eye(3)[new_visits.choices] * np.isin(new_visits.groups, train.groups)[:, None]
        )

    assert choices.tune_and_fit(fit, [True, False], visits) == (compute_true_probabilities, False)
    assert sizes == [320, 320, 400]


def test_clustered_std_error_ignores_duplicated_rows():
    values, ids = np.array([1.0, -1, 1, -1]), np.arange(4)
    assert choices.compute_clustered_std_error(values.repeat(9), ids.repeat(9)) == pytest.approx(
        0.5
    )


def test_the_script_on_a_synthetic_panel(tmp_path, monkeypatch, capsys):
    write_panel(tmp_path)
    overrides = {
        "PRODUCT_COUNT": 5,
        "CAPACITY": 2,
        "TRAIN_ASSORTMENT_COUNT": 30,
        "TEST_ASSORTMENT_COUNT": 1,
        "PENALTIES": (100,),
    }
    for name, value in overrides.items():
        monkeypatch.setattr(study, name, value)
    monkeypatch.setattr(sys, "argv", ["assortment.py", "--data", str(tmp_path), "--quick"])
    study.main()
    lines = capsys.readouterr().out.splitlines()
    # With so few visits, only the correctly specified model reliably approaches the optimum.
    for name, min_percent in {"logit": 80, "rank-based": 95, "network": 80}.items():
        simulated, *margarine_rows = (line.split() for line in lines if line.startswith(name))
        assert float(simulated[4]) > min_percent  # percent of the best revenue
        assert [float(row[1]) < np.log(3) for row in margarine_rows] == [True, True]
    assert "no variation in assortment" in lines[-1]
