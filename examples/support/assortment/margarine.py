"""Allenby and Rossi's margarine panel: prices vary, but every product is always on offer."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from examples.support.data import read_csv

from . import rankings
from .choices import ChoiceModel, Visits

CATEGORICAL = ["hhid", "Fam_Size", "college", "whtcollar", "retired"]


def load_visits(directory: Path) -> Visits:
    """Reads the purchases from `directory`. Categorical column 0 is the household id."""
    purchases = read_csv(directory, "margarine_choices")
    households = read_csv(directory, "margarine_households").astype({"hhid": int})
    table = purchases.merge(households, "left", on="hhid", validate="many_to_one")
    if table.isna().any(axis=None):
        raise SystemExit("a margarine purchase lacks a price, a choice or its household")
    prices = purchases.filter(regex="^P").to_numpy()
    cats = np.stack([table[name].factorize(sort=True)[0] for name in CATEGORICAL], 1)
    return Visits(
        offered=np.ones(prices.shape, bool),
        log_prices=np.log(prices),
        choices=table["choice"].to_numpy(int) - 1,
        cats=cats,
        nums=np.log(table[["Income", "Fam_Size"]].to_numpy() / [25, 3]),  # typical values
        cardinalities=tuple((cats.max(0) + 1).tolist()),
        households=cats[:, 0],
        groups=np.arange(len(table)),
    )


def drop_household_ids(visits: Visits) -> Visits:
    """Removes the id column from `visits` and splits by household, so test households are new."""
    cats, cardinalities = visits.cats[:, 1:], visits.cardinalities[1:]
    return replace(visits, cats=cats, cardinalities=cardinalities, groups=visits.households)


def fit_rankings(visits: Visits, discount: float, step_count: int = 100) -> ChoiceModel:
    """Fits `visits` with two options per product: regular, and `discount` below its median price.

    Discounts vary between visits. Without them, the one assortment would identify only the market
    shares. `step_count` is the number of expectation-maximization steps.
    """
    product_count = visits.offered.shape[1]
    discount_threshold = np.median(visits.log_prices, 0) + np.log(1 - discount)

    def add_discounted_options(rows: Visits) -> np.ndarray:
        return np.c_[rows.offered, rows.log_prices <= discount_threshold]

    offered = add_discounted_options(visits)
    is_discounted = offered[np.arange(len(visits)), product_count + visits.choices]
    expanded_visits = replace(
        visits, offered=offered, choices=visits.choices + product_count * is_discounted
    )
    unique_visits, sales = expanded_visits.aggregate_sales(offered)
    model = rankings.fit(unique_visits.offered, sales)
    model = rankings.refit_weights(model, unique_visits.offered, sales, step_count)

    def predict(new_visits: Visits) -> np.ndarray:
        shares = model.predict_shares(add_discounted_options(new_visits))
        return shares.reshape(-1, 2, product_count).sum(1)

    return predict
