"""Code written for torch.nn's LSTM and GRU runs unchanged on the fused layers."""

import warnings
from copy import deepcopy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import PackedSequence, pack_sequence
from torch.testing import assert_close

import deepembed_ext as de

from ..helpers import make_random_state
from .cases import run_training_pass

CLASS_NAMES = pytest.mark.parametrize("class_name", ["LSTM", "GRU"])


def make_layer_pair(class_name, *arguments, **options):
    """A fused layer and a torch.nn layer, initialized from the same seed."""
    layers = []
    for namespace in (de.nn, nn):
        torch.manual_seed(0)
        layers.append(getattr(namespace, class_name)(*arguments, **options))
    return layers


def assert_same_results(layers, inputs, call=lambda layer, *inputs: layer(*inputs)):
    assert_close(
        *(
            run_training_pass(layer, inputs, lambda *inputs, layer=layer: call(layer, *inputs))
            for layer in layers
        )
    )


@CLASS_NAMES
@pytest.mark.parametrize("bias", [True, False])
def test_positional_arguments_and_state_dicts(class_name, bias):
    fused_layer, torch_layer = make_layer_pair(class_name, 3, 5, 2, bias, True, 0.25, True)
    assert repr(fused_layer) == repr(torch_layer) and list(fused_layer.state_dict()) == list(
        torch_layer.state_dict()
    )
    assert_close(fused_layer.all_weights, torch_layer.all_weights, rtol=0, atol=0)
    for source, target, assign in (
        (fused_layer, torch_layer, False),
        (torch_layer, fused_layer, False),
        (torch_layer, fused_layer, True),
    ):
        source.reset_parameters()
        state = {key: tensor.clone() for key, tensor in source.state_dict().items()}
        target.load_state_dict(state, strict=True, assign=assign)
        assert_same_results([fused_layer.eval(), torch_layer.eval()], [torch.randn(4, 6, 3)])


@CLASS_NAMES
def test_dropout_between_layers_uses_the_torch_mask(class_name):
    assert_same_results(make_layer_pair(class_name, 3, 5, 3, dropout=0.4), [torch.randn(4, 6, 3)])


@CLASS_NAMES
@pytest.mark.parametrize("batch_shape", [(), (6,)], ids=["unbatched", "batched"])
def test_keywords(class_name, batch_shape):
    def call(layer, input, state):
        return layer(input=input, hx=state if class_name == "GRU" else [state, 2 * state])

    assert_same_results(
        make_layer_pair(class_name, 3, 5),
        [torch.randn(4, *batch_shape, 3), torch.randn(1, *batch_shape, 5)],
        call,
    )


@CLASS_NAMES
@pytest.mark.parametrize("layer_count", [1, 2])
def test_truncated_backpropagation_detaches_the_state_in_place(class_name, layer_count):
    layers, chunks = make_layer_pair(class_name, 3, 5, layer_count), torch.randn(3, 4, 6, 3)
    for layer in layers:
        state = None
        for chunk in chunks:
            output, state = layer(chunk, state)
            output.sum().backward()
            for tensor in [state] if class_name == "GRU" else state:
                tensor.detach_()
    assert_close(*([parameter.grad for parameter in layer.parameters()] for layer in layers))


@CLASS_NAMES
def test_last_only_output_and_state_share_a_version_counter(class_name):
    output, state = getattr(de.nn, class_name)(3, 5)(torch.randn(4, 6, 3), last_only=True)
    loss = output.square().sum()
    h_n = state if class_name == "GRU" else state[0]
    assert not h_n._is_view()
    h_n.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def call_on_packed(layer, *rows):
    output, state = layer(pack_sequence(rows, enforce_sorted=False))
    return nn.utils.rnn.unpack_sequence(output), state


@CLASS_NAMES
def test_packed_input(class_name):
    rows = [torch.randn(step_count, 3) for step_count in (2, 5, 1)]
    assert_same_results(
        make_layer_pair(class_name, 3, 5, 2, bidirectional=True), rows, call_on_packed
    )


@pytest.mark.parametrize("bias", [True, False])
def test_proj_size(fallbacks, bias):
    layers = make_layer_pair("LSTM", 3, 5, 2, bias, False, 0.0, True, 2)
    assert_same_results(layers, [torch.randn(4, 6, 3)])
    assert_same_results(
        layers, [torch.randn(step_count, 3) for step_count in (2, 5)], call_on_packed
    )
    input = torch.randn(4, 2, 3)
    assert_close(layers[0](input, lengths=[4, 4]), layers[1](input))


@CLASS_NAMES
def test_device_and_dtype(fallbacks, class_name):
    assert_same_results(
        make_layer_pair(class_name, 3, 5, dtype=torch.float64), [torch.randn(4, 2, 3).double()]
    )
    fused_layer, torch_layer = (
        getattr(de.nn, class_name)(3, 5, device="meta"),
        make_layer_pair(class_name, 3, 5)[1],
    )
    assert fused_layer(torch.empty(4, 2, 3, device="meta"))[0].shape == (4, 2, 5)
    fused_layer.to_empty(device="cpu").load_state_dict(torch_layer.state_dict())
    assert_same_results([fused_layer, torch_layer], [torch.randn(4, 2, 3)])


@CLASS_NAMES
@pytest.mark.parametrize(
    "reparametrize",
    [nn.utils.weight_norm, parametrizations.weight_norm, parametrizations.orthogonal],
    ids=["weight_norm hook", "weight_norm", "orthogonal"],
)
def test_reparametrized_weights_follow_their_sources(class_name, reparametrize):
    layers = make_layer_pair(class_name, 3, 5)
    for layer in layers:
        torch.manual_seed(0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            reparametrize(layer, "weight_hh_l0")
    for _ in range(2):
        assert_same_results(layers, [torch.randn(4, 6, 3)])
        for layer in layers:
            torch.optim.SGD(layer.parameters(), 0.5).step()


@pytest.mark.parametrize(
    ("class_name", "options"),
    [("GRU", {"proj_size": 2}), ("LSTM", {"proj_size": 5}), ("LSTM", {"dropout": 2})],
)
def test_arguments_that_torch_rejects_raise_value_error(class_name, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        getattr(de.nn, class_name)(3, 5, **options)


@pytest.mark.parametrize("layer_class", [torch.nn.LSTM, torch.nn.GRU])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("order", [None, [2, 0, 1]], ids=["sorted", "unsorted"])
def test_packed_sequences_of_equal_length(layer_class, batch_first, order):
    torch_layer = layer_class(2, 4, 2, batch_first=batch_first, bidirectional=True)
    layer, state = de.fuse(deepcopy(torch_layer)), make_random_state(torch_layer, 3)
    order = None if order is None else torch.tensor(order)

    def call_layer(layer, data, **options):
        return layer(PackedSequence(data, torch.full((5,), 3), order), state, **options)

    def run_layer(layer, data):
        output, final_state = call_layer(layer, data)
        return output.data, final_state

    inputs = [torch.randn(15, 2)]
    expected = run_training_pass(torch_layer, inputs, partial(run_layer, torch_layer))
    assert_close(run_training_pass(layer, inputs, partial(run_layer, layer)), expected)
    h_n = expected["outputs"][1]
    assert_close(call_layer(layer, *inputs, last_only=True)[0], torch.cat([h_n[-2], h_n[-1]], 1))
