from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import deepembed_ext as de
from deepembed_ext.nn.module_checks import is_static
from deepembed_ext.training import cpu_replay

from ..helpers import assert_matches_torch, make_random_cats, randomize_norms


def compute_explicitly(net, cats, nums):
    """Computes each convolution explicitly, as a sum over lagged steps."""
    features = net.projection(net.embedding(cats, nums))
    step_count = features.shape[1]
    for layer_index, (conv, norm) in enumerate(
        zip(net.convolutions[1::4], net.convolutions[3::4], strict=True)
    ):
        total = conv.bias
        for lag, weight in enumerate(conv.weight.flip(-1).unbind(-1)):
            total = (
                total + F.pad(features, (0, 0, lag * 2**layer_index, 0))[:, :step_count] @ weight.T
            )
        features = norm(total.relu().flatten(0, 1)).view_as(features)
    return net.head(torch.cat([features[:, -1], features.mean(1)], 1))


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize(
    ("cardinalities", "numeric_count", "step_count", "kernel_size"),
    [([9, 4], 2, 11, 3), ([], 3, 1, 2), ([9], 0, 4, 1)],
)
def test_convolutions_are_causal_and_dilated(
    fallbacks, cardinalities, numeric_count, step_count, kernel_size, training
):
    net = de.DeepEmbeddedCNN(
        cardinalities, numeric_count, 6, out_features=2, dropout=0, kernel_size=kernel_size
    )
    net = randomize_norms(net).double().train(training)
    inputs = (
        make_random_cats(cardinalities, 20, step_count),
        torch.randn(20, step_count, numeric_count).double(),
    )
    assert_close(net(*inputs), compute_explicitly(net, *inputs))


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize(
    ("hidden", "numeric_count", "batch_size", "step_count", "kernel_size"),
    [(8, 2, 30, 6, 3), (17, 30, 21, 1, 2), (5, 3, 25, 2, 4), (33, 2, 9, 21, 3), (3, 1, 7, 301, 5)],
)
def test_matches_the_unfused_network(
    backend, hidden, numeric_count, batch_size, step_count, kernel_size, training
):
    net = de.DeepEmbeddedCNN(
        [9, 4], numeric_count, hidden, 3, 0, dropout=0, kernel_size=kernel_size
    )
    inputs = (
        make_random_cats([9, 4], batch_size, step_count),
        torch.randn(batch_size, step_count, numeric_count),
    )
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert_matches_torch(backend, randomize_norms(net).train(training), *inputs)


def test_a_hooked_convolution_still_runs_its_hook():
    net, output_shapes = de.DeepEmbeddedCNN([], 2, 8), []
    net.convolutions[5].register_forward_hook(lambda *call: output_shapes.append(call[2].shape))
    net(None, torch.randn(3, 6, 2))
    assert output_shapes == [(3, 8, 6)]


def test_a_recorded_pass_replays():
    net, nums = de.DeepEmbeddedCNN([], 2, 8, dropout=0), torch.randn(2, 10, 6, 2)
    net_copy = deepcopy(net)
    assert is_static(net)
    replay = cpu_replay.Tape(lambda nums: [net(None, nums)])
    replay(nums[0])
    net_copy(None, nums[0])
    with torch.no_grad():
        assert_close(replay(nums[1])[0], net_copy(None, nums[1]))
    assert_close(net.state_dict(), net_copy.state_dict())


def test_learns_a_lagged_input(set_threads):
    set_threads(1)
    cats, nums = make_random_cats([4], 600, 8), torch.randn(600, 8, 1)
    target = nums[:, -3] + cats[:, -1] - 1.5
    net = de.DeepEmbeddedCNN([4], 1, 16, conv_layers=2, dropout=0)
    de.fit(net, (cats[:500], nums[:500]), target[:500], epochs=15, batch_size=50, lr=0.01)
    assert F.mse_loss(net.eval()(cats[500:], nums[500:]), target[500:]) < 0.1 * target.var()
