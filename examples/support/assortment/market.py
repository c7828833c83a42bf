"""A synthetic market with a known choice model."""

import numpy as np
from scipy.special import softmax

from .choices import Visits
from .rankings import Rankings, compute_choices

REGION_COUNT, INCOMES = 4, np.linspace(-1.5, 1.5, 5)


class Market:
    """Each customer follows one ranking, with probabilities that depend on region and income."""

    def __init__(self, product_count: int, ranking_count: int, seed: int) -> None:
        self.rng = rng = np.random.default_rng(seed)
        self.revenues = np.r_[0, np.sort(rng.uniform(1, 4, product_count))]
        # Expensive products tend to rank lower, so offering only those is not optimal.
        utilities = rng.gumbel(size=(ranking_count, 1 + product_count)) - 0.5 * self.revenues
        self.orders = np.argsort(-utilities)
        region_effects = rng.normal(size=(REGION_COUNT, 1, ranking_count))
        income_effects = rng.normal(size=ranking_count)
        self.ranking_probabilities = softmax(
            region_effects + INCOMES[:, None] * income_effects, axis=2
        )
        self.true_model = Rankings(self.orders, self.ranking_probabilities.mean((0, 1)))

    def sample_assortments(self, count: int) -> np.ndarray:
        """Samples `count` distinct non-empty assortments uniformly, shape [count, options]."""
        product_count = len(self.revenues) - 1
        codes = 1 + self.rng.choice(2**product_count - 1, count, replace=False)
        return np.c_[np.ones(count), codes[:, None] >> np.arange(product_count) & 1].astype(bool)

    def simulate(self, assortments: np.ndarray, count: int) -> Visits:
        """Simulates `count` visits, each by a new household to one of `assortments`."""
        assortment_indices = self.rng.integers(len(assortments), size=count)
        region, income = self.rng.integers([REGION_COUNT, len(INCOMES)], size=(count, 2)).T
        ranking = self.rng.multinomial(1, self.ranking_probabilities[region, income]).argmax(1)
        choices = compute_choices(self.orders, assortments)[assortment_indices, ranking]
        return _make_visits(assortments[assortment_indices], choices, region, income)

    def enumerate_households(self) -> Visits:
        """Returns one visit per (region, income) pair. All pairs are equally frequent."""
        region, income = np.indices(self.ranking_probabilities.shape[:2]).reshape(2, -1)
        offered = np.ones((len(region), len(self.revenues)), bool)
        return _make_visits(offered, np.zeros_like(region), region, income)


def _make_visits(
    offered: np.ndarray, choices: np.ndarray, region: np.ndarray, income: np.ndarray
) -> Visits:
    """Prices are constant, so log prices are 0."""
    prices = np.zeros(offered.shape)
    cats, nums = region[:, None], INCOMES[income, None]
    ids = np.arange(len(choices))
    return Visits(offered, prices, choices, cats, nums, (REGION_COUNT,), households=ids, groups=ids)
