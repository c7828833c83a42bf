import math

import pytest
import torch
import torch.nn.functional as F

import deepembed_ext as de

from ..backends import BACKENDS, TF32_BACKENDS
from ..helpers import assert_matches_torch, make_backend_fixture, make_random_cats, randomize_norms

backend = make_backend_fixture([*BACKENDS, *TF32_BACKENDS])


def run_algorithm_1(net, cats, nums):
    """The paper's algorithm, computed explicitly from the network's weights, without dropout."""
    weights = dict(net.named_parameters())

    def apply_linear(name, features):
        return F.linear(features, weights[f"{name}.weight"], weights[f"{name}.bias"])

    embeddings = [
        weights[f"embedding.tables.{column}.weight"][cats[..., column]]
        for column in range(cats.shape[-1])
    ]
    features = apply_linear("projection", torch.cat([*embeddings, nums], -1))
    if features.dim() == 3:
        features = net.recurrent(features)[0][:, -1]
    for index in range(0, len(net.head) - 2, 3):
        features = net.head[index + 2](apply_linear(f"head.{index}", features).relu())
    return apply_linear(f"head.{len(net.head) - 1}", features)


# Few rows or many columns leave the projection unfolded.
@pytest.mark.parametrize(
    ("cardinalities", "numeric_count", "row_count"),
    [([20, 3], 2, 120), ([20, 3], 60, 20), ([], 3, 60), ([9], 0, 60)],
)
@pytest.mark.parametrize(
    ("network_class", "options", "step_shape"),
    [
        (de.DeepEmbeddedDNN, {"layers": 2}, ()),
        (de.DeepEmbeddedDNN, {"layers": 0}, ()),
        (de.DeepEmbeddedLSTM, {"lstm_layers": 2}, (3,)),
        (de.DeepEmbeddedLSTM, {"cell": "gru", "layers": 0}, (3,)),
    ],
)
def test_networks_follow_algorithm_1(
    backend, network_class, options, step_shape, cardinalities, numeric_count, row_count
):
    net = randomize_norms(
        network_class(cardinalities, numeric_count, 21, out_features=3, dropout=0, **options)
    )
    inputs = (
        make_random_cats(cardinalities, row_count, *step_shape),
        torch.randn(row_count, *step_shape, numeric_count),
    )
    assert_matches_torch(backend, net, *inputs, torch_call=run_algorithm_1)


def test_lengths_select_the_last_step_of_each_row(backend):
    net = de.DeepEmbeddedLSTM([6], 2, hidden=9, dropout=0)
    inputs = make_random_cats([6], 30, 5), torch.randn(30, 5, 2), torch.randint(1, 6, (30,))
    assert_matches_torch(backend, net, *inputs)


def test_default_widths_and_dropout_sites():
    net = de.DeepEmbeddedDNN([1, 16, 17, 81, 1115], 2, dropout=0.25)
    assert net.embedding.dims == [1, 2, 3, 3, math.ceil(1115**0.25)]
    assert net.embedding.dropout == net.head[-2].p == 0.25
