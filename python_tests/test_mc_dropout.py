import subprocess
import sys
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import deepembed_ext as de
from deepembed_ext import mc_dropout
from deepembed_ext.fusion import make_unfused_copy


def make_inputs(row_count, *time_shape):
    return torch.randint(5, (row_count, *time_shape, 2)), torch.randn(row_count, *time_shape, 3)


@pytest.mark.parametrize(
    ("network_class", "time_shape"),
    [(de.DeepEmbeddedDNN, ()), (de.DeepEmbeddedLSTM, (4,)), (de.DeepEmbeddedCNN, (4,))],
)
def test_samples_have_the_moments_of_torch_dropout(network_class, time_shape):
    net, inputs, sample_count = (
        network_class([5, 5], 3, 8, dropout=0.3),
        make_inputs(3, *time_shape),
        4000,
    )
    samples = de.sample(net, inputs, sample_count)
    torch_module = make_unfused_copy(net).train()
    for module in torch_module.modules():
        if isinstance(module, nn.BatchNorm1d):
            module.eval()
    expected = torch_module(*(input.repeat_interleave(sample_count, 0) for input in inputs)).view(
        3, sample_count, 1
    )
    assert samples.shape == (sample_count, 3, 1) and not samples.requires_grad
    assert ((samples.mean(0) - expected.mean(1)).abs() < 0.1 * expected.std(1)).all()
    torch.testing.assert_close(samples.std(0), expected.std(1), rtol=0.1, atol=0)


@pytest.mark.parametrize("row_count", [0, 1, 20, 150])
def test_without_dropout_every_sample_equals_the_prediction(row_count, monkeypatch):
    monkeypatch.setattr(mc_dropout, "_MAX_BATCH_SIZE", 64)
    net, inputs = de.DeepEmbeddedDNN([5, 5], 3, out_features=2, dropout=0), make_inputs(row_count)
    expected = de.predict(net, inputs).expand(7, -1, -1)
    torch.testing.assert_close(de.sample(net, [input.numpy() for input in inputs], 7), expected)


def test_windows_and_absent_inputs():
    net, windows = de.DeepEmbeddedLSTM([], 1, dropout=0), de.Windows(torch.randn(9, 1), 4)
    torch.testing.assert_close(de.sample(net, (None, windows), 3)[2], net.eval()(None, windows[:]))


def test_functional_dropout_has_its_known_variance():
    class Sum(nn.Module):
        def forward(self, input):
            return F.dropout(input, 0.5, self.training).sum(1)

    samples = de.sample(Sum().eval(), torch.ones(1, 16), 5000)
    assert samples.mean() == pytest.approx(16, abs=0.2)
    assert samples.var() == pytest.approx(16, rel=0.1)


def test_the_network_is_unchanged_even_by_an_error():
    net, (cats, nums) = de.DeepEmbeddedDNN([5, 5], 3), make_inputs(8)
    net.embedding.eval()
    state, modes = deepcopy(net.state_dict()), [module.training for module in net.modules()]
    de.sample(net, (cats, nums))
    with pytest.raises(IndexError):
        de.sample(net, (cats + 5, nums))
    torch.testing.assert_close(net.state_dict(), state, rtol=0, atol=0)
    assert [module.training for module in net.modules()] == modes


def test_a_seed_reproduces_samples_and_preserves_the_global_rng_state():
    net, inputs = de.DeepEmbeddedDNN([5, 5], 3), make_inputs(8)
    state = torch.get_rng_state()
    first, repeated, other = (de.sample(net, inputs, seed=seed) for seed in (1, 1, 2))
    assert first.equal(repeated) and not first.equal(other)
    assert torch.get_rng_state().equal(state)
    assert not de.sample(net, inputs).equal(de.sample(net, inputs))


def test_invalid_arguments_raise_errors():
    with pytest.raises(ValueError, match="samples must be an integer"):
        de.sample(nn.Dropout(), torch.ones(2), 0)
    with pytest.raises(ValueError, match="only for a Forecaster"):
        de.sample(nn.Dropout(), torch.ones(2), future=1)
    with pytest.raises(TypeError, match="not a str"):
        de.sample("model.safetensors", torch.ones(2))


@pytest.mark.slow
def test_networks_and_bandits_need_no_extra():
    code = (
        "import sys, torch, deepembed_ext as de; de.BetaBandit(2)\n"
        "de.sample(de.DeepEmbeddedDNN([], 1), (None, torch.ones(2, 1)))\n"
        "assert not {'pandas', 'sklearn', 'optuna'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
