import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

import deepembed_ext as de
from deepembed_ext import _C
from deepembed_ext.fusion import make_unfused_copy

from .backends import InstructionSet
from .helpers import make_backend_fixture, make_random_cats, randomize_norms

backend = make_backend_fixture([*map(InstructionSet, _C.supported_isas())])

NETWORKS = {
    "dnn": de.DeepEmbeddedDNN,
    "lstm": de.DeepEmbeddedLSTM,
    "deep gru": partial(de.DeepEmbeddedLSTM, lstm_layers=3, cell="gru"),
    "cnn": de.DeepEmbeddedCNN,
}


def assert_matches_network(predictor, net, *inputs):
    unfused_net = make_unfused_copy(net).eval().requires_grad_(False)
    torch_result = unfused_net(*inputs)
    exact = unfused_net.double()(*(x.double() if x.is_floating_point() else x for x in inputs))
    actual = predictor(*(x.numpy() for x in inputs))
    assert actual.dtype == np.float32 and actual.shape == exact.shape
    tolerance = 2 * (torch_result - exact).abs().max() + 2e-6 * max(exact.abs().max(), 1)
    assert (torch.from_numpy(actual) - exact).abs().max() <= tolerance


@pytest.mark.parametrize("make_network", NETWORKS.values(), ids=NETWORKS)
@pytest.mark.parametrize("seed", range(10))
def test_equals_the_network_in_eval_mode(backend, make_network, seed):
    rng = random.Random(seed)
    cardinalities, numeric_count = rng.choice([([40, 3, 9], 2), ([], 3), ([7], 0), ([5], 150)])
    hidden, layers = rng.choice([1, 7, 32, 33, 130]), rng.choice([0, 1, 3])
    net = randomize_norms(
        make_network(
            cardinalities, numeric_count, hidden, layers=layers, out_features=rng.choice([1, 24])
        )
    )
    predictor = de.freeze(net)
    for row_count in (1, 2, 3, 150):
        shape = (row_count, rng.choice([1, 2, 11]))[: len(net.input_axes)]
        assert_matches_network(
            predictor,
            net,
            make_random_cats(cardinalities, *shape),
            torch.randn(*shape, numeric_count),
        )
    assert net.training


def test_lengths(backend):
    net = de.DeepEmbeddedLSTM([5], 2, 12, lstm_layers=2)
    inputs = make_random_cats([5], 300, 6), torch.randn(300, 6, 2), torch.randint(1, 7, (300,))
    assert_matches_network(de.freeze(net), net, *inputs)


def test_any_layout_dtype_or_empty_batch():
    predictor = de.freeze(de.DeepEmbeddedDNN([5, 4], 3))
    cats, nums = make_random_cats([5, 4], 9).numpy(), np.random.default_rng(0).normal(size=(9, 3))
    expected = predictor(cats, nums.astype(np.float32))
    assert np.array_equal(predictor(np.asfortranarray(cats, np.uint8), nums.tolist()), expected)
    assert np.array_equal(predictor(cats[::-1], nums[::-1])[::-1], expected)
    assert predictor(cats[:0], nums[:0]).shape == (0, 1)


def test_later_training_does_not_affect_the_predictor():
    net, cats = de.DeepEmbeddedDNN([5], 0), make_random_cats([5], 20)
    predictor = de.freeze(net)
    expected = predictor(cats.numpy())
    de.fit(net, cats, torch.randn(20), epochs=1)
    del net
    assert np.array_equal(predictor(cats.numpy()), expected)


def test_concurrent_calls():
    predictor = de.freeze(de.DeepEmbeddedLSTM([5], 2))
    requests = [
        (make_random_cats([5], row_count, 9).numpy(), torch.randn(row_count, 9, 2).numpy())
        for row_count in range(1, 80)
    ]
    expected = [predictor(*request) for request in requests]
    with ThreadPoolExecutor(6) as pool:
        actual = list(pool.map(lambda request: predictor(*request), requests * 3))
    assert all(map(np.array_equal, actual, expected * 3))


CATS, NUMS = np.zeros((400, 3, 2), np.int64), np.zeros((400, 3, 1))


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ((CATS + np.array([0, 4]), NUMS), IndexError, "column 1 holds index 4"),
        ((CATS + 0.5, NUMS), TypeError, "cats must hold integers"),
        ((CATS, NUMS.astype(str)), TypeError, "nums must hold numbers"),
        ((CATS[:, 0], NUMS), ValueError, r"\(batch, steps, 2\), but has \(400, 2\)"),
        ((CATS, None), ValueError, "nums .* is None"),
        ((CATS, NUMS[1:]), ValueError, "same shape"),
        ((CATS[:, :0], NUMS[:, :0]), ValueError, "at least one step"),
        ((CATS, NUMS, [3] * 399 + [4]), ValueError, r"lengths\[399\] is 4"),
        ((CATS, NUMS, [3]), ValueError, "each row"),
    ],
)
def test_invalid_input_raises_and_the_next_call_succeeds(inputs, error, message):
    predictor = de.freeze(de.DeepEmbeddedLSTM([5, 4], 1))
    with pytest.raises(error, match=message):
        predictor(*inputs)
    assert np.isfinite(predictor(CATS, NUMS)).all()


@pytest.mark.parametrize(
    ("modify", "component"),
    [
        (lambda net: net.head[1].register_forward_hook(print), "head"),
        (lambda net: net.head.append(torch.nn.Sigmoid()), "head"),
        (
            lambda net: setattr(net, "recurrent", de.nn.LSTM(32, 16, bidirectional=True)),
            "recurrent",
        ),
        (lambda net: setattr(net, "projection", torch.nn.Linear(9, 32)), "sizes"),
        (lambda net: net.head.__setitem__(0, torch.nn.Linear(64, 32)), "sizes"),
    ],
)
def test_a_modified_network_raises_value_error(modify, component):
    net = de.DeepEmbeddedLSTM([5], 1)
    modify(net)
    with pytest.raises(ValueError, match=component):
        de.freeze(net)
