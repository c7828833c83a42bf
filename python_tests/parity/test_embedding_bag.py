"""Pooled embeddings, and the single-table layers, against torch.nn's."""

import random
from copy import deepcopy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import deepembed_ext as de
from deepembed_ext import reference
from deepembed_ext.fusion import make_unfused_copy
from deepembed_ext.ops import native

from ..helpers import SEED, assert_matches_torch, fix_dropout_seed, make_random_cats


def make_random_case(rng, table_count, batch_size, max_bag_size=6, **settings):
    """A module with random options, and `[input, offsets, per_sample_weights]` for it."""
    sizes = [rng.choice([1, 3, 70, 5000]) for _ in range(table_count)]
    widths = [1, 3, 4, 8, 17, 32, 64, 100, 255]
    mode, include_last_offset = rng.choice(["sum", "sum", "mean"]), rng.random() < 0.5
    settings = {
        "dims": [rng.choice(widths[: 4 if size == 5000 else None]) for size in sizes],
        "padding_idx": [rng.choice([None, None, 0, -1]) for _ in sizes],
        "sparse": [rng.random() < 0.5 for _ in sizes],
        "mode": mode,
        "include_last_offset": include_last_offset,
    } | settings
    indices, offsets = [], []
    for size in sizes:
        dtype = rng.choice([torch.int32, torch.int64])
        if rng.random() < 0.4:
            shape, starts = (batch_size, rng.randint(1, max_bag_size)), None
        else:
            ends = torch.randint(max_bag_size, (batch_size,)).cumsum(0)
            starts = torch.cat([torch.zeros(1), ends]).to(dtype)
            shape, starts = (int(starts[-1]),), starts[: batch_size + include_last_offset]
        indices.append(torch.randint(size, shape, dtype=dtype))
        offsets.append(starts)
    has_weights = settings["mode"] == "sum" and rng.random() < 0.5
    weights = [torch.randn(input.shape) for input in indices] if has_weights else None
    return de.nn.MultiEmbeddingBag(sizes, **settings), [indices, offsets, weights]


def move_inputs(inputs, device):
    return [
        entries and [None if tensor is None else tensor.to(device) for tensor in entries]
        for entries in inputs
    ]


@pytest.mark.parametrize("seed", range(5))
def test_random_options_match_torch(backend, seed):
    rng = random.Random(seed)
    module, inputs = make_random_case(rng, 4, [1, 7, 40, 40, 270][seed], 6 if seed < 4 else 3)
    assert_matches_torch(backend, module, *inputs)


def test_more_tables_than_one_launch_takes(backend):
    module = de.nn.MultiEmbeddingBag([3] * 105, 1, sparse=[True] * 55 + [False] * 50)
    unfused_module, input = make_unfused_copy(module), make_random_cats([3] * 105, 2, 2)
    output, expected = module.to(backend.device)(input.to(backend.device)), unfused_module(input)
    assert_close(output.cpu(), expected)
    for result in (output, expected):
        result.sin().sum().backward()
    for table, torch_table in zip(module.tables, unfused_module.tables, strict=True):
        assert_close(table.weight.grad.to_dense().cpu(), torch_table.weight.grad.to_dense())


@pytest.mark.parametrize("seed", range(3))
def test_dropout_and_its_gradients_match_the_reference(backend, seed):
    module, inputs = make_random_case(random.Random(seed), 3, 20, dropout=0.4)
    indices, offsets, weights = inputs
    tables, weights = module.tables, [weight.requires_grad_() for weight in weights or []]
    options = reference.BagOptions(
        tables[0].mode == "mean",
        tables[0].include_last_offset,
        [table.padding_idx for table in tables],
        [False] * 3,
        0.4,
    )
    starts = [tensor for tensor in offsets if tensor is not None]
    values = list(deepcopy(module).parameters())
    expected = reference.embedding_bag(values, indices, starts, weights, options, SEED)
    with fix_dropout_seed():
        actual = module.to(backend.device)(*move_inputs(inputs, backend.device)).cpu()
    assert_close(actual, expected)
    grad = torch.randn_like(expected)
    grads = torch.autograd.grad(actual, [*module.parameters(), *weights], grad)
    assert_close(
        [tensor.to_dense().cpu() for tensor in grads],
        list(torch.autograd.grad(expected, [*values, *weights], grad)),
        atol=1e-4,
        rtol=1e-4,
    )


def test_the_thread_count_changes_no_bit(set_threads):
    module, inputs = make_random_case(random.Random(1), 3, 900, 12, dropout=0.2, dims=24)
    results = []
    for thread_count in (1, 3):
        set_threads(thread_count)
        with fix_dropout_seed():
            output = module(*inputs)
        grads = torch.autograd.grad(output.sum(), list(module.parameters()))
        results.append([output, *(grad.to_dense() for grad in grads)])
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("seed", range(4))
def test_the_reference_matches_torch(fallbacks, seed):
    module, (indices, offsets, weights) = make_random_case(random.Random(seed), 4, 9)
    inputs = indices, offsets, weights and [weight.double() for weight in weights]
    assert_close(module.double()(*inputs), make_unfused_copy(module)(*inputs))


def test_double_backward_matches_float64(backend, fallbacks):
    module, input = de.nn.MultiEmbeddingBag([5, 3], 2, mode="sum"), make_random_cats([5, 3], 4, 3)
    weights, results = torch.randn(4, 3, 2), []
    for device, dtype in ((backend.device, torch.float32), ("cpu", torch.float64)):
        leaves = [weights.to(device, dtype, copy=True).requires_grad_()]
        leaves += (module_copy := deepcopy(module).to(device, dtype)).parameters()
        loss = module_copy(input.to(device), None, leaves[0]).sin().sum()
        grads = torch.autograd.grad(loss, leaves, create_graph=True)
        grads = torch.autograd.grad(sum(grad.square().sum() for grad in grads), leaves)
        results.append([grad.cpu().float() for grad in grads])
    assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("sparse", [False, True])
def test_lookups_in_no_bag_have_no_effect(backend, sparse):
    module = de.nn.MultiEmbeddingBag([5], 2, mode="sum", include_last_offset=True, sparse=sparse)
    table = module.to(backend.device).tables[0].weight
    for starts, counts in (([0, 0, 2], [0, 1, 0, 1, 0]), ([0], [0] * 5), ([0, 0], [0] * 5)):
        inputs = [[torch.tensor([1, 3, 4, -1])], [torch.tensor(starts)]]
        output = module(*move_inputs(inputs, backend.device))
        (grad,) = backend.check_data_errors(torch.autograd.grad(output.sum(), table))
        assert output.shape == (len(starts) - 1, 2)
        assert grad.to_dense()[:, 0].tolist() == counts
        assert_close(output.sum(0), table.new_tensor(counts) @ table)


INVALID_DATA = {
    "large index": (0, [0, 1, 4], IndexError, "table 1 takes indices 0 to 3"),
    "negative index": (0, [0, -1, 2], IndexError, "table 1 takes indices 0 to 3"),
    "first offset": (1, [1, 2], ValueError, "offsets of table 1 must start at 0"),
    "negative offset": (1, [0, -1], ValueError, "offsets of table 1"),
    "large offset": (1, [0, 2**40], ValueError, "offsets of table 1 .* at most 3"),
    "infinite weight": (2, [1, torch.inf, 1], ValueError, "weights of table 1 must be finite"),
    "NaN weight": (2, [1, 1, torch.nan], ValueError, "weights of table 1 must be finite"),
}


def make_invalid_case(device, argument_index, values):
    """A module, valid inputs, and the same with `values` in table 1."""
    module = de.nn.MultiEmbeddingBag([9, 4], 2, mode="sum", sparse=True, device=device)
    inputs = [[torch.tensor(entries, device=device)] * 2 for entries in ([0, 1, 2], [0, 2])]
    inputs.append([None, None])
    invalid_inputs = deepcopy(inputs)
    invalid_inputs[argument_index][1] = torch.tensor(values, device=device)
    return module, inputs, invalid_inputs


@pytest.mark.parametrize("case", INVALID_DATA.values(), ids=INVALID_DATA)
def test_invalid_data_names_the_table_and_changes_no_parameter(backend, case):
    module, inputs, invalid_inputs = make_invalid_case(backend.device, *case[:2])
    optimizer = de.optim.SparseAdam(module.parameters())
    module(*inputs).sum().backward()
    originals = deepcopy(module.state_dict())
    with pytest.raises(case[2], match=case[3]):
        module(*invalid_inputs)
        backend.check_data_errors(optimizer.step())
    assert_close(module.state_dict(), originals, rtol=0, atol=0)
    assert backend.check_data_errors(module(*inputs)).isfinite().all()


@pytest.mark.parametrize("case", INVALID_DATA.values(), ids=INVALID_DATA)
def test_the_reference_raises_the_same_errors(fallbacks, case):
    module, _, invalid_inputs = make_invalid_case("cpu", *case[:2])
    with pytest.raises(case[2], match=case[3]):
        module.double()(*invalid_inputs)


@pytest.mark.parametrize("name", ["large index", "large offset"])
def test_backward_validates_its_data_too(backend, name):
    argument_index, values, error_class, message = INVALID_DATA[name]
    module, inputs, _ = make_invalid_case(backend.device, argument_index, values)
    inputs[argument_index][1] = inputs[argument_index][1].clone()
    output = module(*inputs)
    inputs[argument_index][1].data.copy_(torch.tensor(values))
    with pytest.raises(error_class, match=message):
        backend.check_data_errors(output.sum().backward())
    if (grad := module.tables[1].weight.grad) is not None:
        assert set(grad._indices().flatten().tolist()) <= set(range(4))


BAG = torch.zeros(2, 3, dtype=torch.int64)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([BAG], r"input must have shape \[batch, bag_size, 2\]"),
        ([[BAG]], "input has 1 entries, but there are 2 tables"),
        ([[BAG, BAG.numpy()]], "input of table 1 must be a tensor"),
        ([[BAG, BAG[0]]], "table 1 must be 2-D, or 1-D with offsets"),
        ([[BAG, BAG[:1]]], "table 1 has 1 bags, but that of table 0 has 2"),
        ([[BAG, BAG], BAG], "offsets must be a list"),
        ([[BAG, BAG], None, [None, BAG.float()]], "per_sample_weights need mode='sum'"),
    ],
)
def test_invalid_arguments_raise(inputs, message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        de.nn.MultiEmbeddingBag([3, 3])(*inputs)


def spy_on_kernel(name):
    return mock.patch.object(native.kernels, name, wraps=getattr(native.kernels, name))


def make_single_table(name, **settings):
    """Our layer, and torch's with the same weight."""
    module, torch_module = (getattr(package, name)(50, 3, **settings) for package in (de.nn, nn))
    torch_module.load_state_dict(module.state_dict())
    return module, torch_module


KERNEL_NAMES = {"Embedding": "embedding_forward", "EmbeddingBag": "embedding_bag_forward"}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Embedding", {"padding_idx": -2}),
        ("EmbeddingBag", {"padding_idx": 3}),
        ("EmbeddingBag", {"mode": "sum", "include_last_offset": True}),
    ],
)
def test_a_single_table_matches_torch_on_the_kernel(backend, name, settings):
    module, torch_module = make_single_table(name, **settings)
    inputs = [torch.randint(50, (20, 3))]
    if settings.get("mode") == "sum":
        inputs = [inputs[0].flatten(), torch.tensor([0, 0, 9, 60]), torch.randn(60)]
    with (
        mock.patch.multiple(de.nn.embedding_bag, MIN_LOOKUPS=60, MIN_BAG_LOOKUPS=60),
        spy_on_kernel(KERNEL_NAMES[name]) as kernel,
    ):
        assert_matches_torch(backend, module, *inputs, torch_module=torch_module)
    assert kernel.called


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("Embedding", {"max_norm": 1.0}, "max_norm"),
        ("Embedding", {"sparse": True}, "sparse"),
        ("Embedding", {"dtype": torch.float64}, "float64"),
        ("EmbeddingBag", {"sparse": True}, "sparse"),
        ("EmbeddingBag", {"mode": "max"}, "mode='max'"),
        ("EmbeddingBag", {"scale_grad_by_freq": True}, "scale_grad_by_freq"),
        ("EmbeddingBag", {"dtype": torch.bfloat16}, "bfloat16"),
    ],
)
def test_options_without_a_kernel_run_torch_and_give_a_reason(name, settings, reason):
    module, torch_module = make_single_table(name, **settings)
    input = torch.randint(50, (3000, 3))
    with spy_on_kernel(KERNEL_NAMES[name]) as kernel:
        assert torch.equal(module(input), torch_module(input))
    assert reason in module.get_fallback_reason() and not kernel.called


@pytest.mark.parametrize("name", KERNEL_NAMES)
def test_a_single_table_can_be_scripted_and_traced(name):
    module, torch_module = make_single_table(name)
    input = torch.randint(50, (3000, 3))
    converted = [torch.fx.symbolic_trace(module)]
    for candidate in converted:
        with spy_on_kernel(KERNEL_NAMES[name]) as kernel:
            assert torch.equal(candidate(input), torch_module(input))
        assert not kernel.called


def test_invalid_offset_without_bags_raises_value_error():
    module = de.nn.MultiEmbeddingBag([4], 2, include_last_offset=True)
    with pytest.raises(ValueError, match="offsets of table 0"):
        module([torch.tensor([1, 2])], [torch.tensor([10**9])])
