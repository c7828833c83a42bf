import random

import pytest
import torch

import deepembed_ext as de
from deepembed_ext import reference
from deepembed_ext.ops import native

from ..helpers import SEED, assert_matches_torch, fix_dropout_seed, make_random_cats


def call_reference(module, cats, nums):
    tables = [table.weight for table in module.tables]
    return reference.embedding(cats, nums, tables, SEED, module.dropout)


@pytest.mark.parametrize("seed", range(16))
def test_random_shapes(backend, seed):
    rng = random.Random(seed)
    cardinalities = [rng.choice([1, 2, 7, 300, 20_000]) for _ in range(rng.randint(1, 6))]
    dims = [rng.choice([1, 2, 3, 4, 5, 6, 7, 8, 9, 16, 33]) for _ in cardinalities]
    shape = rng.choice([(), (1,), (63,), (65,), (700,), (9, 31), (2, 3, 5)])
    module = de.nn.MultiEmbedding(cardinalities, dims, rng.choice([0, 0.3]))
    cats = make_random_cats(cardinalities, *shape, dtype=rng.choice([torch.int32, torch.int64]))
    nums = rng.choice([None, *(torch.randn(*shape, width) for width in (0, 1, 19))])
    with fix_dropout_seed():
        assert_matches_torch(
            backend, module, cats, nums, torch_module=module, torch_call=call_reference
        )


@pytest.mark.parametrize(
    ("cardinalities", "dims", "row_count"),
    [
        ([3, 50], 2, 0),
        ([3, 50], 2, 65_535),
        ([2, 70_000], 1, 65_537),
        ([300_000], 3, 500),
        ([5, 4000], 300, 40),
        ([4] * 200, 2, 20),
    ],
)
def test_extreme_sizes(backend, cardinalities, dims, row_count):
    module = de.nn.MultiEmbedding(cardinalities, dims)
    assert_matches_torch(
        backend, module, make_random_cats(cardinalities, row_count), torch.randn(row_count, 2)
    )


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize(
    ("cardinalities", "dims", "row_count"),
    [([3, 700], [2, 40], 1100), ([2, 30_000], [1, 9], 33_000)],
    ids=["sliced", "sorted"],
)
def test_hot_keys(backend, cardinalities, dims, row_count, index_dtype):
    module = de.nn.MultiEmbedding(cardinalities, dims, 0.3)
    cats = make_random_cats(cardinalities, row_count, dtype=index_dtype)
    cats[::3, 1], cats[1::7, 1], cats[2::50, 1] = 0, cardinalities[1] // 2, cardinalities[1] - 1
    with fix_dropout_seed():
        assert_matches_torch(
            backend, module, cats, None, torch_module=module, torch_call=call_reference
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_gradient_with_partial_sums(backend, dtype):
    module = de.nn.MultiEmbedding([3, 50], 2)
    assert_matches_torch(backend, module, make_random_cats([3, 50], 800), dtype=dtype)


@pytest.mark.parametrize("thread_count", [1, 3, 8])
def test_any_thread_count(backend, set_threads, thread_count):
    set_threads(thread_count)
    cardinalities = [200_000, 3, 1, 90_000]
    assert_matches_torch(
        backend, de.nn.MultiEmbedding(cardinalities, 3), make_random_cats(cardinalities, 3000)
    )


def test_only_numeric_columns(backend):
    module = de.nn.MultiEmbedding([], dropout=0.5)
    assert_matches_torch(backend, module, make_random_cats([], 5), torch.randn(5, 3))
    nums = torch.randn(5, 3, device=backend.device)
    assert torch.equal(module(None, nums), nums)


@pytest.mark.parametrize("sparse", [False, True, [True, False, False]])
@pytest.mark.parametrize("row_count", [0, 50])
def test_padding_and_sparse_gradients(backend, sparse, row_count):
    module = de.nn.MultiEmbedding([9, 4, 5], 3, padding_idx=[0, None, -1], sparse=sparse)
    cats = make_random_cats([9, 4, 5], row_count, 2)
    assert_matches_torch(backend, module, cats)
    module.to(backend.device)(cats.to(backend.device)).sum().backward()
    assert [table.weight.grad.is_sparse for table in module.tables] == [
        table.sparse for table in module.tables
    ]


def test_sparse_gradients_use_the_forward_mask(backend):
    module = de.nn.MultiEmbedding([9, 4], 3, 0.5, sparse=[False, True])
    with fix_dropout_seed():
        inputs = make_random_cats([9, 4], 50), None
        assert_matches_torch(
            backend, module, *inputs, torch_module=module, torch_call=call_reference
        )


def test_shared_and_frozen_tables(backend):
    shared, frozen = torch.nn.Embedding(5, 3), torch.nn.Embedding(4, 2).requires_grad_(False)
    module = de.nn.MultiEmbedding.from_torch([shared, frozen, shared])
    assert_matches_torch(backend, module, make_random_cats([5, 4, 5], 40))


@pytest.mark.parametrize("index", [-1, 4, 2**31, 2**32 + 1, -(2**63)])
def test_bad_index_names_its_column(backend, index):
    module = de.nn.MultiEmbedding([10, 4, 10]).to(backend.device)
    cats = make_random_cats([10, 4, 10], 3000).to(backend.device)
    invalid_cats = cats.clone()
    invalid_cats[2500, 1] = index
    with pytest.raises(IndexError, match=rf"column 1 holds index {index}, .* 0 to 3"):
        backend.check_data_errors(module(invalid_cats))
    grad = module(cats).detach()
    with pytest.raises(IndexError, match="column 1"):
        backend.check_data_errors(
            native.kernels.embedding_backward(
                grad, invalid_cats, [10, 4, 10], [2] * 3, [True] * 3, None, 0
            )
        )
    assert torch.equal(backend.check_data_errors(module(cats)), grad)


@pytest.mark.parametrize("index", [-1, 300_000])
def test_bad_index_is_detected_at_either_end_of_a_sorted_batch(backend, index):
    cats = make_random_cats([300_000], 33_000).to(backend.device)
    cats[20_000] = index
    grad = torch.ones(33_000, 1, device=backend.device)
    with pytest.raises(IndexError, match=f"column 0 holds index {index},"):
        backend.check_data_errors(
            native.kernels.embedding_backward(grad, cats, [300_000], [1], [True], None, 0)
        )


@pytest.mark.parametrize("dropout_rate", [0.1, 0.5, 1.0])
def test_dropout_is_independent_and_skips_numeric_columns(backend, dropout_rate):
    module = de.nn.MultiEmbedding([1, 1], 3, dropout_rate).to(backend.device)
    for table in module.tables:
        torch.nn.init.ones_(table.weight)
    cats = torch.zeros(4000, 2, 2, dtype=torch.int64, device=backend.device)
    nums = torch.ones(4000, 2, 1, device=backend.device)
    with torch.no_grad():
        outputs = torch.stack([module(cats, nums), module(cats, nums)], 1)
        assert module.eval()(cats, nums).eq(1).all()
    assert outputs[..., 6].eq(1).all()
    keep_mask = outputs[..., :6].flatten(1).ne(0).float()  # calls x steps x tables x columns
    assert (keep_mask.mean(0) - (1 - dropout_rate)).abs().max() < 0.035
    if dropout_rate < 1:
        assert outputs[..., :6].max().item() == pytest.approx(1 / (1 - dropout_rate))
        assert keep_mask.T.corrcoef().fill_diagonal_(0).abs().max() < 0.07
