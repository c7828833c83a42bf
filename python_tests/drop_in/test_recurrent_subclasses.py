"""`de.fuse` on subclasses of nn.LSTM and nn.GRU."""

import pickle
from abc import ABC
from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

import deepembed_ext as de

from .cases import count_kernel_calls, run_training_pass


class InheritingLSTM(nn.LSTM):
    pass


class ActivatedLSTM(nn.LSTM):
    """Its `activation` is not the cell's, as that of de.nn.LSTM is."""

    def __init__(self, *args):
        super().__init__(*args)
        self.activation = nn.PReLU()

    def forward(self, input):
        return self.activation(super(ActivatedLSTM, self).forward(input)[0])  # noqa: UP008


class PackingMixin(ABC, nn.RNNBase):
    """As in pytorch-forecasting, `super().forward` is called from a sibling of the torch class."""

    def forward(self, input, hx=None):
        packed = pack_padded_sequence(input, [2, 5], enforce_sorted=False)
        output, state = super().forward(packed, hx=hx)
        return output.data, state


class PackingGRU(PackingMixin, nn.GRU):
    pass


@pytest.mark.parametrize("layer_class", [InheritingLSTM, ActivatedLSTM, PackingGRU])
def test_a_subclass_runs_the_kernels_and_can_be_copied_and_unfused(layer_class):
    layer, inputs = layer_class(3, 4), [torch.randn(5, 2, 3)]
    expected = run_training_pass(layer, inputs)
    fused = de.fuse(de.fuse(deepcopy(layer)))
    for copy in (fused, deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert type(copy) is type(fused) and isinstance(copy, layer_class)
        assert_close(copy.state_dict(), layer.state_dict())
        with count_kernel_calls() as call_counts:
            assert_close(run_training_pass(copy, inputs), expected)
        assert call_counts["recurrent_forward"] == 1
    assert type(de.unfuse(fused)) is layer_class
    assert_close(run_training_pass(fused, inputs), expected, rtol=0, atol=0)


class ExplicitBaseLSTM(nn.LSTM):
    def forward(self, input):
        return nn.LSTM.forward(self, input)


class ComputedSuperLSTM(nn.LSTM):
    def forward(self, input):
        return super(type(self), self).forward(input)


class FlatWeightsLSTM(nn.LSTM):
    def forward(self, input):
        self._flat_weights[1] = 2 * self.weight_hh_l0
        return super().forward(input)


class PermutingLSTM(nn.LSTM):
    def permute_hidden(self, hx, permutation):
        return hx[::-1]


class FinalLSTM(nn.LSTM):
    def __init_subclass__(cls):
        raise TypeError("it is final")


@pytest.mark.parametrize(
    ("make_layer", "reason"),
    [
        (ExplicitBaseLSTM, "its forward does not call super().forward"),
        (ComputedSuperLSTM, "it passes a computed class to super"),
        (FlatWeightsLSTM, "it uses _flat_weights"),
        (PermutingLSTM, "it overrides permute_hidden"),
        (FinalLSTM, "its class cannot be subclassed (it is final)"),
        (lambda *sizes: weight_norm(nn.GRU(*sizes), "weight_hh_l0"), "it is parametrized"),
    ],
)
def test_a_subclass_whose_results_could_change_is_skipped(make_layer, reason, capsys):
    layer = make_layer(3, 4)
    layer_class = type(layer)
    assert type(de.fuse(layer, verbose=True)) is layer_class
    assert capsys.readouterr().out.endswith(f"skipped: {reason}\n")
