"""A small instance of each layer and network, with inputs, as functions of the dropout rate."""

import torch

import deepembed_ext as de

from .helpers import make_random_cats, randomize_norms

CARDINALITIES = [30, 4, 7]


def _make_inputs(*shape):
    return [make_random_cats(CARDINALITIES, *shape), torch.randn(*shape, 2)]


def _make_recurrent_case(layer_class):
    return lambda dropout_rate: (
        layer_class(5, 12, 2, batch_first=True, dropout=dropout_rate),
        [torch.randn(9, 6, 5)],
    )


class _WeightedBags(torch.nn.Module):
    """Takes only tensors, as the shared tests require."""

    def __init__(self, dropout_rate):
        super().__init__()
        self.bags = de.nn.MultiEmbeddingBag(
            CARDINALITIES, dropout=dropout_rate, mode="sum", padding_idx=[None, 1, None]
        )

    def forward(self, input, weights):
        return self.bags(input, per_sample_weights=weights)


LAYER_CASES = {
    "embedding": lambda dropout_rate: (
        de.nn.MultiEmbedding(CARDINALITIES, dropout=dropout_rate),
        _make_inputs(11, 3),
    ),
    "embedding bag": lambda dropout_rate: (
        _WeightedBags(dropout_rate),
        [make_random_cats(CARDINALITIES, 11, 3), torch.randn(11, 3, 3)],
    ),
    "lstm": _make_recurrent_case(de.nn.LSTM),
    "gru": _make_recurrent_case(de.nn.GRU),
    "head": lambda dropout_rate: (
        randomize_norms(de.nn.BatchNormHead(6, [20, 9], 3, dropout_rate)),
        [torch.randn(40, 6)],
    ),
    "table network": lambda dropout_rate: (
        randomize_norms(de.DeepEmbeddedDNN(CARDINALITIES, 2, hidden=24, dropout=dropout_rate)),
        _make_inputs(50),
    ),
    "series network": lambda dropout_rate: (
        randomize_norms(
            de.DeepEmbeddedLSTM(CARDINALITIES, 2, hidden=16, out_features=2, dropout=dropout_rate)
        ),
        _make_inputs(30, 4),
    ),
    "convolutional network": lambda dropout_rate: (
        randomize_norms(
            de.DeepEmbeddedCNN(CARDINALITIES, 2, hidden=12, conv_layers=2, dropout=dropout_rate)
        ),
        _make_inputs(30, 4),
    ),
}


def get_first_output(result):
    return result[0] if isinstance(result, tuple) else result
