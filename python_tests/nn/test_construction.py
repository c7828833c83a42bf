from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import deepembed_ext as de
from deepembed_ext.fusion import make_unfused_copy

from ..layer_cases import LAYER_CASES, get_first_output


@pytest.mark.parametrize(
    ("construct", "message"),
    [
        (lambda: de.nn.MultiEmbedding([3, 0]), "table 1"),
        (lambda: de.nn.MultiEmbedding([3], [2, 2]), "dims has 2"),
        (lambda: de.nn.MultiEmbedding([3], dropout=2), "dropout"),
        (lambda: de.nn.MultiEmbedding([3], padding_idx=3), "padding_idx"),
        (lambda: de.nn.MultiEmbedding.from_torch([nn.Embedding(3, 2, max_norm=1)]), "max_norm"),
        (lambda: de.nn.MultiEmbedding.from_torch([nn.Linear(3, 2)]), "nn.Embedding"),
        (lambda: de.nn.BatchNormHead(3, 8, 1), "list of widths"),
        (lambda: de.nn.BatchNormHead(3, [0], 1), "positive"),
        (
            lambda: de.nn.BatchNormHead.from_torch(nn.Sequential(nn.Linear(2, 2), nn.Tanh())),
            "layer 1",
        ),
        (lambda: de.nn.LSTM(3, 4, activation="elu"), "activation"),
        (lambda: de.DeepEmbeddedDNN([], 0), "at least one column"),
        (lambda: de.DeepEmbeddedDNN([2], 0, layers=-1), "layers"),
        (lambda: de.DeepEmbeddedLSTM([2], 0, cell="rnn"), "cell"),
        (lambda: de.DeepEmbeddedCNN([2], 0, conv_layers=0), "conv_layers"),
        (lambda: de.DeepEmbeddedCNN([2], 0, kernel_size=0), "kernel_size"),
    ],
)
def test_invalid_constructor_arguments_raise(construct, message):
    with pytest.raises((ValueError, TypeError), match=message):
        construct()


def test_numpy_sizes_are_accepted():
    assert de.DeepEmbeddedDNN(np.array([16, 90]), np.int64(2)).embedding.dims == [2, 4]


def test_from_torch_shares_parameters_and_keys():
    table = nn.Embedding(5, 2)
    assert de.nn.MultiEmbedding.from_torch([table]).tables[0].weight is table.weight
    layers = OrderedDict(a=nn.Linear(3, 4), b=nn.ReLU(), c=nn.BatchNorm1d(4), d=nn.Linear(4, 1))
    torch_head = nn.Sequential(layers).eval()
    head = de.nn.BatchNormHead.from_torch(torch_head)
    assert head.a.weight is torch_head.a.weight and list(head.state_dict()) == list(
        torch_head.state_dict()
    )
    input = torch.randn(5, 3)
    torch.testing.assert_close(head(input), torch_head(input))
    torch.testing.assert_close(head[:3](input), torch_head[:3](input))


def test_a_hook_added_after_construction_is_called():
    head, output_shapes = de.nn.BatchNormHead(3, [4, 5], 1), []
    head[4].register_forward_hook(lambda module, inputs, output: output_shapes.append(output.shape))
    head(torch.randn(6, 3))
    assert output_shapes == [(6, 5)]


@pytest.mark.parametrize("make_case", LAYER_CASES.values(), ids=LAYER_CASES)
def test_pruned_weights_stay_current(fallbacks, make_case):
    module, inputs = make_case(0.0)
    outputs = []
    for net in (make_unfused_copy(module), module):
        for layer in net.modules():
            for name, parameter in list(layer.named_parameters(recurse=False)):
                prune.l1_unstructured(layer, name, 0.3)
                parameter.data.mul_(0.5)
        outputs.append(get_first_output(net(*inputs)))
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hx": (torch.zeros(1, 3, 4),) * 2}, r"h0 must have shape \(1, 2, 4\)"),
        ({"hx": torch.zeros(1, 2, 4)}, "a pair"),
        ({"lengths": [1.5, 2]}, "integers"),
        ({"lengths": [1]}, r"lengths must have shape \[2\]"),
    ],
)
def test_invalid_recurrent_arguments_raise(options, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        de.nn.LSTM(3, 4)(torch.randn(5, 2, 3), **options)


@pytest.mark.parametrize("module", [de.nn.MultiEmbedding([3]), de.DeepEmbeddedDNN([3], 0)])
def test_a_numpy_input_raises_type_error(module):
    with pytest.raises(TypeError, match="cats must be a tensor, but is a ndarray"):
        module(np.zeros((2, 1), np.int64))
