"""A deep-embedded choice model: a softmax over the options on offer."""

import numpy as np
import torch
from torch import Tensor

import deepembed_ext as de

from .choices import ChoiceModel, Visits


class ChoiceNetwork(torch.nn.Module):
    """Utilities depend on the household and on all offers, so substitution is learned."""

    def __init__(self, cardinalities: tuple[int, ...], n_numeric: int, option_count: int) -> None:
        super().__init__()
        self.utilities = de.DeepEmbeddedDNN(
            cardinalities, n_numeric, layers=1, out_features=option_count, dropout=0.2, dims=8
        )
        # With the default std, a household with few purchases keeps its random embedding.
        for table in self.utilities.embedding.parameters():
            torch.nn.init.normal_(table, std=0.1)

    def forward(self, cats: Tensor, nums: Tensor, logit_mask: Tensor) -> Tensor:
        return self.utilities(cats, nums) + logit_mask


def fit(visits: Visits, epochs: int, ensemble_size: int = 1) -> ChoiceModel:
    """Trains `ensemble_size` networks on `visits` for `epochs`. The model averages them."""
    offer_mean = _get_offer_features(visits).mean(0)

    def get_inputs(rows: Visits) -> tuple[np.ndarray, ...]:
        # The logit mask is finite to keep the loss finite, but gives absent options probability 0.
        return (
            rows.cats,
            np.c_[rows.nums, _get_offer_features(rows) - offer_mean],
            np.where(rows.offered, 0, -1e4),
        )

    train_inputs = get_inputs(visits)
    shape = visits.cardinalities, train_inputs[1].shape[1], visits.offered.shape[1]
    networks = [ChoiceNetwork(*shape) for _ in range(ensemble_size)]
    for network in networks:
        de.fit(
            network,
            train_inputs,
            visits.choices,
            loss="cross_entropy",
            epochs=epochs,
            batch_size=128,
            lr=1e-2,
            weight_decay=0.1,
            schedule="one_cycle",
            replay=True,
            progress=False,
        )

    def predict(new_visits: Visits) -> np.ndarray:
        inputs = get_inputs(new_visits)
        return np.mean(
            [de.predict(network, inputs).double().softmax(1).numpy() for network in networks], 0
        )

    return predict


def _get_offer_features(visits: Visits) -> np.ndarray:
    return np.c_[visits.offered, visits.offered * visits.log_prices]
