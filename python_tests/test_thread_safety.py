"""`de.sample` and `de.predict` share a network, and torch's generator, with other threads."""

from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import pytest
import torch
from torch import nn

import deepembed_ext as de
from deepembed_ext._utils.private_rng import PrivateRng


class Interleaved(nn.Module):
    """An identity layer that runs `pending` functions in another thread during its forward pass."""

    def __init__(self):
        super().__init__()
        self.pending, self.results = [], []

    def forward(self, input):
        while self.pending:
            with ThreadPoolExecutor(1) as pool:
                self.results.append(pool.submit(self.pending.pop()).result())
        return input


class ClosureDropout(nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout = nn.Dropout()
        self.function = lambda input: self.dropout(input)

    def forward(self, input):
        return self.function(input)


def make_network():
    return nn.Sequential(Interleaved(), de.nn.BatchNormHead(3, [8], 4, 0.5), nn.Dropout())


def test_concurrent_sampling_leaves_eval_mode():
    net = de.DeepEmbeddedDNN([5], 3).eval()
    inputs = torch.randint(5, (300, 1)), torch.randn(300, 3)
    for _ in range(30):
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda _: de.sample(net, inputs, 20), range(2)))
        assert not any(module.training for module in net.modules())


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("name", ["predict", "sample"])
def test_neither_thread_changes_the_result_of_the_other(name, is_training, monkeypatch):
    net, inputs = make_network().train(is_training), torch.randn(6, 3)
    reference = deepcopy(net)
    functions = {
        "predict": lambda net: de.predict(net, inputs),
        "sample": lambda net: de.sample(net, inputs, 3, seed=1),
    }

    def use_network(net):
        results = [function(net) for function in functions.values()]
        modes = [module.training for module in net.modules()]
        net.train(not is_training)
        return results, modes, torch.rand(3)

    torch.manual_seed(0)
    expected = functions[name](reference), use_network(reference), torch.rand(3)
    torch.manual_seed(0)
    monkeypatch.setattr(Interleaved, "network", [net], raising=False)
    net[0].pending.append(lambda: use_network(Interleaved.network[0]))
    actual = functions[name](net), net[0].results[0], torch.rand(3)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert all(module.training != is_training for module in net.modules())


def test_a_module_that_cannot_be_aliased_gets_the_right_modes():
    net, inputs = ClosureDropout(), torch.ones(50, 4)
    expected = de.sample(net.eval(), inputs, 2, seed=0)
    assert expected.unique().tolist() == [0, 2]

    def check_results(_):
        assert de.predict(net, inputs).equal(inputs)
        assert de.sample(net, inputs, 2, seed=0).equal(expected)

    net.train()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(check_results, range(20)))
    assert all(module.training for module in net.modules())


def test_hooks_and_assigned_attributes_reach_the_network():
    net, outputs = nn.Linear(3, 1), {}
    net.register_forward_hook(lambda module, _, output: setattr(module, "output", output))
    assert de.predict(net, torch.ones(2, 3)).equal(net.output)
    net.eval().register_forward_hook(lambda module, _, output: outputs.update({module: output}))
    assert de.predict(net, torch.ones(2, 3)).equal(outputs[net])


@pytest.mark.parametrize("is_inference", [False, True])
def test_private_rng_equals_the_seeded_global_generator(is_inference):
    attention, lstm = nn.TransformerEncoderLayer(4, 2, 8), nn.LSTM(4, 4, 2, dropout=0.5)
    input = torch.randn(5, 3, 4)

    @torch.inference_mode(is_inference)
    def draw_values():
        dropped = torch.native_dropout(input, 0.5, True)
        return attention(input), lstm(input), torch.randn_like(input), torch.randperm(9), dropped

    torch.manual_seed(3)
    expected, state = draw_values(), torch.get_rng_state()
    with PrivateRng(3):
        torch.testing.assert_close(draw_values(), expected)
    assert torch.get_rng_state().equal(state)
