"""Monte Carlo dropout over the networks of an ensemble."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..._utils.types import Array
from ...mc_dropout import sample
from .ensemble import Ensemble
from .network_config import disable_output_dropout


def make_sampler(
    ensemble: Ensemble, has_numeric_target: bool, sample_count: int
) -> Callable[[Tensor, Tensor], Array]:
    """Returns a function from the networks' inputs to outputs of shape [sample, row, output]."""
    network_config = ensemble.network_config
    # Copies, because other threads may be predicting with `ensemble.networks`.
    networks = [network_config.restore_network(state) for state in ensemble.weights]
    if has_numeric_target:
        for network in networks:
            disable_output_dropout(network)
    # Round-robin from a random start, so that a single sample is not always from network 0.
    start_index = int(torch.randint(len(networks), ()))
    network_indices = (np.arange(sample_count) + start_index) % len(networks)

    def sample_outputs(cats: Tensor, nums: Tensor) -> Array:
        outputs = np.empty((sample_count, len(nums), network_config.output_count))
        with torch.autocast("cpu", enabled=False):
            for index, count in zip(*np.unique(network_indices, return_counts=True), strict=True):
                samples = sample(networks[index], (cats, nums), int(count))
                outputs[network_indices == index] = samples.numpy()
        return outputs

    return sample_outputs
