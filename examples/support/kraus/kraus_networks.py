"""Kraus et al.'s networks, all trained with the same settings.

Each `run_*` function fits on its `samples` and returns predictions for the test rows.
"""

from collections.abc import Callable
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor, nn

import deepembed_ext as de

from .samples import Samples

HIDDEN_SIZE, FACTOR_COUNT, LEARNING_RATE, MAX_EPOCHS = 64, 4, 5e-3, 30
InputGetter = Callable[[np.ndarray], tuple]


class OneHotNetwork(nn.Module):
    """ReLU layers on one-hot inputs, with the first layer computed as a sum of embeddings."""

    def __init__(self, cardinalities: list[int], n_numeric: int, depth: int) -> None:
        super().__init__()
        self.register_buffer("offsets", torch.tensor([0, *accumulate(cardinalities[:-1])]))
        self.one_hot = nn.Embedding(sum(cardinalities), HIDDEN_SIZE)
        nn.init.normal_(self.one_hot.weight, std=0.05)
        self.numeric = nn.Linear(n_numeric, HIDDEN_SIZE)
        self.layers = nn.Sequential()
        for width in [*[HIDDEN_SIZE] * (depth - 1), 1]:
            self.layers.extend([nn.ReLU(), nn.Linear(HIDDEN_SIZE, width)])

    def forward(self, cats: Tensor, nums: Tensor) -> Tensor:
        return self.layers(self.one_hot(cats + self.offsets).sum(1) + self.numeric(nums))


class FactorizationMachine(nn.Module):
    """A weight and a factor vector per category. Dot products of factors model interactions."""

    def __init__(self, cardinalities: list[int], n_numeric: int) -> None:
        super().__init__()
        self.embedding = de.nn.MultiEmbedding(cardinalities, 1 + FACTOR_COUNT)
        for table in self.embedding.parameters():
            nn.init.normal_(table, std=0.05)
        self.numeric = nn.Linear(n_numeric, 1)

    def forward(self, cats: Tensor, nums: Tensor) -> Tensor:
        weights, factors = (
            self.embedding(cats).unflatten(1, (-1, 1 + FACTOR_COUNT)).tensor_split([1], 2)
        )
        interactions = (factors.sum(1).square() - factors.square().sum(1)).sum(1, keepdim=True) / 2
        return self.numeric(nums) + weights.sum(1) + interactions


def _train(network: nn.Module, samples: Samples, get_inputs: InputGetter) -> float:
    """Trains `network`, restores its best epoch's weights and returns that validation loss."""
    row_count, target = len(samples.train), samples.target
    if samples.is_binary:  # initialize the output bias to the base rate
        output_layer = [layer for layer in network.modules() if isinstance(layer, nn.Linear)][-1]
        base_rate = torch.tensor(target[samples.train].mean())
        nn.init.constant_(output_layer.bias, base_rate.logit().item())
    trainable_parameters = [weights for weights in network.parameters() if weights.requires_grad]
    history = de.fit(
        network,
        get_inputs(samples.train),
        target[samples.train],
        validation=(get_inputs(samples.validation), target[samples.validation]),
        loss="cross_entropy" if samples.is_binary else "mse",
        # Small tables need more epochs.
        epochs=int(np.clip(round(2500 / row_count**0.5), 3, MAX_EPOCHS)),
        batch_size=256 if row_count > 10_000 else 64,
        optimizer=torch.optim.AdamW(trainable_parameters, LEARNING_RATE, fused=True),
        schedule="one_cycle",
    )
    return min(history.validation_loss)


def _predict(network: nn.Module, samples: Samples, get_inputs: InputGetter) -> np.ndarray:
    outputs = de.predict(network, get_inputs(samples.test))[:, 0]
    return (outputs.sigmoid() if samples.is_binary else outputs).numpy()


def _get_flat_shape(samples: Samples) -> tuple[list[int], int]:
    return samples.cardinalities, samples.get_flat_inputs(samples.train[:1])[1].shape[1]


def run_default_dnn(samples: Samples, depths: tuple[int, ...] = (2, 3)) -> np.ndarray:
    """Runs a OneHotNetwork for each of `depths`, and selects one by validation loss."""
    torch.manual_seed(0)
    networks = (OneHotNetwork(*_get_flat_shape(samples), depth) for depth in depths)
    best_network = min(
        networks, key=lambda network: _train(network, samples, samples.get_flat_inputs)
    )
    return _predict(best_network, samples, samples.get_flat_inputs)


def run_single_layer(samples: Samples) -> np.ndarray:
    return run_default_dnn(samples, depths=(1,))


def run_deep_embedded(
    samples: Samples, embedding: de.nn.MultiEmbedding | None = None, unfused: bool = False
) -> np.ndarray:
    """Runs the paper's LSTM for series, or its DNN for tables.

    `embedding` replaces the network's embedding layer. `unfused` runs PyTorch's modules instead of
    the fused ones.
    """
    torch.manual_seed(0)
    network_class = de.DeepEmbeddedLSTM if samples.window else de.DeepEmbeddedDNN
    dims = None if embedding is None else embedding.dims
    network = network_class(samples.cardinalities, samples.nums.shape[1], dims=dims)
    if embedding is not None:
        network.embedding = embedding
    network = de.unfuse(network) if unfused else network
    get_inputs = samples.get_sequence_inputs if samples.window else samples.get_flat_inputs
    _train(network, samples, get_inputs)
    return _predict(network, samples, get_inputs)


def run_without_embedding_dropout(samples: Samples) -> np.ndarray:
    torch.manual_seed(0)  # the same initial weights as with dropout
    return run_deep_embedded(samples, de.nn.MultiEmbedding(samples.cardinalities, dropout=0.0))


def run_factorization_machine(samples: Samples) -> np.ndarray:
    """Trains a factorization machine, then the network on its frozen embeddings."""
    torch.manual_seed(0)
    machine = FactorizationMachine(*_get_flat_shape(samples))
    _train(machine, samples, samples.get_flat_inputs)
    return run_deep_embedded(samples, machine.embedding.requires_grad_(False))
