"""Choice records, and the scoring and tuning of models that predict them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike


@dataclass(frozen=True)
class Visits:
    """One row per store visit. If no-purchase visits are recorded, they are option 0."""

    offered: np.ndarray  # [rows, options], boolean
    log_prices: np.ndarray  # [rows, options]
    choices: np.ndarray  # [rows]
    cats: np.ndarray  # [rows, N]: the household's categorical attributes
    nums: np.ndarray  # [rows, M]: its numeric attributes, scaled to about unit magnitude
    cardinalities: tuple[int, ...]
    households: np.ndarray  # [rows]: ids, from 0
    groups: np.ndarray  # [rows]: a split keeps each group together

    def __len__(self) -> int:
        return len(self.choices)

    def take(self, rows: ArrayLike) -> "Visits":
        """Returns the visits selected by `rows`, which are indices or a boolean mask."""
        arrays = {name: value for name, value in vars(self).items() if name != "cardinalities"}
        return replace(self, **{name: value[rows] for name, value in arrays.items()})

    def split(self) -> tuple["Visits", "Visits"]:
        """Returns the training rows and the test rows. Every fifth group is a test group."""
        is_test = np.unique(self.groups, return_inverse=True)[1] % 5 == 0
        return self.take(~is_test), self.take(is_test)

    def aggregate_sales(self, keys: np.ndarray) -> tuple["Visits", np.ndarray]:
        """Groups visits by row of `keys`. Returns a visit per group and sales [groups, options]."""
        _, first_rows, key_indices = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        sales = np.zeros((len(first_rows), self.offered.shape[1]))
        np.add.at(sales, (key_indices.ravel(), self.choices), 1)
        return self.take(first_rows), sales


# Returns each option's probability, shape [rows, options], without reading `choices`.
ChoiceModel = Callable[[Visits], np.ndarray]


def compute_log_losses(model: ChoiceModel, visits: Visits) -> np.ndarray:
    """Returns the negative log-likelihood under `model` of each choice in `visits`."""
    return -np.log(model(visits)[np.arange(len(visits)), visits.choices])


def tune_and_fit[Setting](
    fit: Callable[[Visits, Setting], ChoiceModel], settings: Iterable[Setting], visits: Visits
) -> tuple[ChoiceModel, Setting]:
    """Selects one of `settings` on a fifth of `visits`, then calls `fit` on all of them."""
    train, validation = visits.split()
    best_setting = min(
        settings, key=lambda setting: compute_log_losses(fit(train, setting), validation).mean()
    )
    return fit(visits, best_setting), best_setting


def predict_market_shares(
    model: ChoiceModel, visits: Visits, assortments: np.ndarray
) -> np.ndarray:
    """Returns `model`'s mean probabilities over `visits`, shape [assortments, options]."""
    repeated = visits.take(np.tile(np.arange(len(visits)), len(assortments)))
    predicted = model(replace(repeated, offered=np.repeat(assortments, len(visits), 0)))
    return predicted.reshape(len(assortments), len(visits), -1).mean(1)


def compute_clustered_std_error(values: np.ndarray, groups: np.ndarray) -> float:
    """Returns the standard error of the mean of `values`, clustered by `groups`."""
    cluster_sums = np.bincount(groups, values - values.mean())
    return float(np.linalg.norm(cluster_sums) / len(values))
