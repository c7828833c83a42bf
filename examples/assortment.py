"""Fit choice models, then select the assortment that maximizes revenue.

    python examples/assortment.py --data DIR [--quick]

Assortments are chosen in synthetic markets, where the optimum is known. DIR contains
margarine_choices.csv and margarine_households.csv, on which the models only predict purchases.
"""

import sys
from collections.abc import Iterable
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike

if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1]))  # for examples.support

from examples.support.arguments import parse_args
from examples.support.assortment import choice_network, logit, margarine, optimization, rankings
from examples.support.assortment.choices import (
    ChoiceModel,
    Visits,
    compute_clustered_std_error,
    compute_log_losses,
    predict_market_shares,
    tune_and_fit,
)
from examples.support.assortment.market import Market

PRODUCT_COUNT, CAPACITY, RANKING_COUNT = 10, 4, 12
TRAIN_ASSORTMENT_COUNT, TEST_ASSORTMENT_COUNT = 40, 200
PENALTIES, ID_PENALTIES = (0.1, 1, 10, 30, 100, 1000), (0.25, 0.5, 1)
DISCOUNTS = (0.1, 0.2, 0.3, 0.4)


def find_verified_optimum(model: rankings.Rankings, revenues: np.ndarray) -> np.ndarray:
    """Solves the integer program, and checks its optimum by enumeration."""
    best = optimization.find_best_assortment(model, revenues, CAPACITY)
    feasible = optimization.enumerate_assortments(PRODUCT_COUNT, CAPACITY)
    expected_revenues = model.predict_shares(np.r_[[best], feasible]) @ revenues
    if best[1:].sum() > CAPACITY or expected_revenues[0] < expected_revenues.max() - 1e-6:
        raise SystemExit("the integer program and enumeration disagree")
    return best


def evaluate_synthetic_market(seed: int, visit_count: int, epochs: tuple[int, ...]) -> pd.DataFrame:
    """Scores each model against the true model of one synthetic market."""
    market = Market(PRODUCT_COUNT, RANKING_COUNT, seed)
    true_model, revenues = market.true_model, market.revenues
    assortments = market.sample_assortments(TRAIN_ASSORTMENT_COUNT + TEST_ASSORTMENT_COUNT)
    train_assortments, test_assortments = np.split(assortments, [TRAIN_ASSORTMENT_COUNT])
    visits = market.simulate(train_assortments, visit_count)
    households = market.enumerate_households()
    feasible = optimization.enumerate_assortments(PRODUCT_COUNT, CAPACITY)
    sample = market.rng.choice(feasible, min(TRAIN_ASSORTMENT_COUNT, len(feasible)), replace=False)
    optimum = find_verified_optimum(true_model, revenues)
    max_revenue = true_model.predict_shares(optimum[None])[0] @ revenues

    def compute_revenue_percent(assortment: np.ndarray) -> float:
        return 100 * true_model.predict_shares(assortment[None])[0] @ revenues / max_revenue

    unique_visits, sales = visits.aggregate_sales(visits.offered)
    ranking_model = rankings.fit(unique_visits.offered, sales)
    logit_model, _ = tune_and_fit(logit.fit, PENALTIES, visits)
    network_model, _ = tune_and_fit(choice_network.fit, epochs, visits)
    models = {
        "logit": partial(predict_market_shares, logit_model, households),
        "rank-based": ranking_model.predict_shares,
        "network": partial(predict_market_shares, network_model, households),
    }
    highest_priced = feasible[np.argmax(feasible @ revenues)]
    scores = {"highest-priced products": {"enumerated %": compute_revenue_percent(highest_priced)}}
    true_shares = true_model.predict_shares(test_assortments)
    for name, predict_shares in models.items():
        if name == "rank-based":
            surrogate = ranking_model
        else:  # the integer program needs rankings, so fit them to this model's predictions
            surrogate = rankings.fit(sample, predict_shares(sample), tolerance=0.02)
        l1_errors = np.abs(predict_shares(test_assortments) - true_shares).sum(1)
        best_enumerated = feasible[np.argmax(predict_shares(feasible) @ revenues)]
        scores[name] = {
            "share error %": 50 * l1_errors.mean(),
            "program %": compute_revenue_percent(find_verified_optimum(surrogate, revenues)),
            "enumerated %": compute_revenue_percent(best_enumerated),
        }
    return pd.DataFrame(scores).T[list(scores["logit"])]


def compare_models(
    visits: Visits, penalties: Iterable[ArrayLike], epochs: tuple[int, ...], ensemble_size: int
) -> pd.DataFrame:
    """Scores each model on held-out purchases. Settings are chosen within the training rows."""
    train, test = visits.split()
    mean_shares = np.bincount(train.choices, minlength=train.offered.shape[1]) / len(train)
    models: dict[str, tuple[ChoiceModel, object]] = {
        "market shares": (lambda new_visits: new_visits.offered * mean_shares, ""),
        "logit": tune_and_fit(logit.fit, penalties, train),
        "rank-based": tune_and_fit(margarine.fit_rankings, DISCOUNTS, train),
        "network": tune_and_fit(
            partial(choice_network.fit, ensemble_size=ensemble_size), epochs, train
        ),
    }
    losses = {name: compute_log_losses(model, test) for name, (model, _) in models.items()}
    scores = {
        name: {
            "log loss": losses[name].mean(),
            "minus logit": (losses[name] - losses["logit"]).mean(),
            "std error": compute_clustered_std_error(
                losses[name] - losses["logit"], test.households
            ),
            "accuracy": np.mean(model(test).argmax(1) == test.choices),
            "setting": str(setting),
        }
        for name, (model, setting) in models.items()
    }
    return pd.DataFrame.from_dict(scores, "index")


def main() -> None:
    args = parse_args(__doc__)
    torch.manual_seed(0)
    purchases = margarine.load_visits(args.data)
    market_count, visit_count, ensemble_size = (1, 5_000, 1) if args.quick else (5, 20_000, 5)
    epochs = (2, 4, 8) if args.quick else (1, 2, 4, 8, 16)

    scores = pd.concat(
        evaluate_synthetic_market(seed, visit_count, epochs[2:]) for seed in range(market_count)
    )
    print(
        f"Synthetic markets: {market_count}, each with {visit_count:,} visits "
        f"to {TRAIN_ASSORTMENT_COUNT} assortments"
    )
    print("Total variation error on unseen assortments, and revenue as a percentage of the optimum")
    summary = scores.groupby(level=0, sort=False).agg(["mean", "min", "max"])
    print(summary.to_string(float_format="%.1f", na_rep=""))
    print("Every integer program's optimum agrees with enumeration.", flush=True)

    # An id has few purchases and an attribute has many, so they get separate penalties.
    attribute_penalty_count = len(purchases.cardinalities)
    penalties_with_ids = [
        (id_penalty, *[attribute_penalty] * attribute_penalty_count)
        for id_penalty, attribute_penalty in product(ID_PENALTIES, PENALTIES)
    ]
    for title, visits, penalties in [
        ("every fifth purchase, with household ids", purchases, penalties_with_ids),
        (
            "every fifth household, from its attributes",
            margarine.drop_household_ids(purchases),
            PENALTIES,
        ),
    ]:
        print(f"\nMargarine: {title}")
        print(
            compare_models(visits, penalties, epochs, ensemble_size).to_string(float_format="%.3f")
        )
    print("\nThe margarine data have no variation in assortment, so none is chosen from them.")


if __name__ == "__main__":
    main()
